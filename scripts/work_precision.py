"""Work against precision: what it costs each scheme to follow the flow to a given accuracy.

The work is counted in gradients, and timed for a batch of random starts. The error is the root mean square,
over the starts, of the final distance to the flow.
"""

import matplotlib.pyplot as plt
import numpy as np

import flowopt as fo

report = fo.Report(__file__, __doc__)

problem = fo.Problem("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2")
horizon = 1
starts = np.random.default_rng(0).uniform(0.3, 1.0, (64 if report.quick else 4096, 2))
schemes = ["mirror_descent", "natural_gradient", "mirror_prox", "heun_dual", "rk4_dual"]
steps = horizon / 2.0 ** np.arange(5, 12)

study = fo.compare(problem, starts, horizon, step=steps, schemes=schemes, at="final")
table = (
    study.table()
    .groupby(["scheme", "step"], sort=False)
    .agg(
        error=("error", lambda error: np.sqrt(np.mean(error.to_numpy() ** 2))),
        gradients=("gradients", "first"),
        seconds=("seconds", "first"),
    )
)

figure, (counted, timed) = plt.subplots(1, 2, figsize=(10, 4.6), sharey=True, layout="constrained")
study.plot("gradients", ax=counted)
study.plot("seconds", ax=timed)
timed.set(xlabel=f"seconds for {len(starts):,} runs", ylabel="")
timed.get_legend().remove()
figure.suptitle("For the same work, a higher order buys many more digits")
report.save(table, figure)
