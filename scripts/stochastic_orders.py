"""Stochastic orders: how fast runs on sampled gradients approach the flow on all the rows.

With independent rows, a run is within sqrt(step) of the flow, and the mean of many runs within step. Shuffling
cancels the noise over each epoch, so that single runs have order 1 too.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import flowopt as fo

report = fo.Report(__file__, __doc__)

z = np.random.default_rng(0).normal(1, 0.3, 8)
problem = fo.Problem("w*log(w) - w", fo.Objective("(w - z)^2/2", data={"z": z}))
start, horizon = 0.1, 3
steps = 2.0 ** -np.arange(3, 8 if report.quick else 10)
repeats = 10_000 if report.quick else 50_000
samplings = {"uniform": "independent rows", "shuffle": "shuffled epochs"}


def measure(sampling):
    noise = {"batch_size": 1, "sampling": sampling, "repeats": repeats, "seed": 0}
    return {"study": fo.compare(problem, start, horizon, step=steps, **noise)}


studies = fo.sweep(measure, {"sampling": samplings}).set_index("sampling").study
table = pd.concat(
    study.table()
    .drop(columns="seconds")
    .assign(
        sampling=sampling,
        order=lambda rows, study=study: rows.scheme.map(study.order),
        mean_order=lambda rows, study=study: rows.scheme.map(study.mean_order),
    )
    for sampling, study in studies.items()
)

figure, axes = plt.subplots(1, 2, figsize=(11, 5), sharey=True, layout="constrained")
for ax, (sampling, study) in zip(axes, studies.items(), strict=True):
    study.plot(ax=ax, predicted=False)
    ax.legend(loc="lower right", fontsize="small")
    ax.set_title(samplings[sampling])
    ax.label_outer()
figure.suptitle("Independent samples halve the order; averaging the runs or shuffling restores it")
report.save(table, figure)
