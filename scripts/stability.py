"""Stability and bifurcation: where mirror descent and natural gradient descent end, as the step grows.

Under entropy, with F = (w - 1)^2/2, the first is the Ricker map and the second the logistic map. For each step,
the table has the orbit's period (0 in chaos or after a breakdown) and its Lyapunov exponent.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import flowopt as fo

report = fo.Report(__file__, __doc__)

problem = fo.Problem("w*log(w) - w", "(w - 1)^2/2")
start, minimizer = 0.37, 1.0
schemes = ["mirror_descent", "natural_gradient"]
steps = np.linspace(1.7, 3.2, 301 if report.quick else 3001)

figure, axes = plt.subplots(
    2, len(schemes), figsize=(11, 6), sharex=True, sharey="row", height_ratios=(5, 2), layout="constrained"
)
tables = []
for scheme, (orbits, exponents) in zip(schemes, axes.T, strict=True):
    critical = fo.critical_step(problem, scheme, minimizer)
    diagram = fo.bifurcation(problem, scheme, start, steps)
    columns = {
        "scheme": scheme,
        "critical_step": critical,
        "step": diagram.step,
        "status": diagram.status,
        "period": diagram.period,
        "lyapunov": diagram.lyapunov,
    }
    tables.append(pd.DataFrame(columns))

    diagram.plot(ax=(orbits, exponents))
    orbits.axvline(critical, color="black", linewidth=1, label=f"critical step: {critical:.4g}")
    orbits.legend(loc="upper left", framealpha=1)
    orbits.label_outer()
    exponents.label_outer()

figure.suptitle("Both lose the minimizer at the same step, but natural gradient turns chaotic sooner")
report.save(pd.concat(tables), figure)
