"""Work against precision: what it costs each scheme to follow the flow to a given accuracy.

The error is the final distance to the flow, as a root mean square over random starts. The figure counts work
in gradients, which is the same on every machine. The table also has the seconds for all the starts.
"""

import matplotlib.pyplot as plt
import numpy as np

import flowopt as fo

report = fo.Report(__file__, __doc__)

problem = fo.Problem("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2")
horizon = 1
starts = np.random.default_rng(0).uniform(0.3, 1.0, (64 if report.quick else 1024, 2))
schemes = ["mirror_descent", "natural_gradient", "mirror_prox", "heun_dual", "rk4_dual"]
steps = horizon / 2.0 ** np.arange(6, 12 if report.quick else 14)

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

figure, ax = plt.subplots(figsize=(7, 5), layout="constrained")
study.plot("gradients", ax=ax)
ax.set_title("For the same work, a higher order buys many more digits")
report.save(table, figure)
