"""Momentum's implicit regularization: how much more than gradient descent it prefers flat minima.

Every point with x y = 1 minimizes (x y - 1)^2/2, and the flattest is x = y. The flow keeps x^2 - y^2, so whatever
a scheme takes off it is the work of its finite steps. The table has that drop as measured, and as the scheme's
modified equation predicts it.
"""

import matplotlib.pyplot as plt
import numpy as np

import flowopt as fo

report = fo.Report(__file__, __doc__)

problem = fo.Problem("x^2/2 + y^2/2", "(x*y - 1)^2/2")
start = np.array([2.0, 0.1])
schemes = {"heavy_ball": fo.schemes.heavy_ball, "nesterov": fo.schemes.nesterov}
betas = np.linspace(0, 0.9, 4 if report.quick else 10)
# Momentum goes 1/(1 - beta) times as fast. So steps and times shrink by that factor, and every run has the same path.
stride, horizon = 2e-4, 1.5


def drop(run):
    """How much of x^2 - y^2 is gone, at each saved point."""
    return (start**2 - run.w**2) @ [1, -1]


def runs(scheme, beta):
    rule, step = schemes[scheme](beta), stride * (1 - beta)
    iterates = fo.run(problem, rule, start, step, t=horizon * (1 - beta), save=150)
    return iterates, fo.modified_flow(problem, rule, start, iterates.t, step=step)


def measure(scheme, beta):
    iterates, modified = runs(scheme, beta)
    return {"measured": drop(iterates)[-1], "predicted": drop(modified)[-1]}


table = fo.sweep(measure, {"scheme": list(schemes), "beta": betas})

figure, (paths, ends) = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
for beta in 0.8, 0.5, 0:
    iterates, modified = runs("heavy_ball", beta)
    times = iterates.t[1:] / (1 - beta)
    (line,) = paths.plot(times, drop(modified)[1:])
    paths.plot(times, drop(iterates)[1:], "o", color=line.get_color(), markersize=3, label=f"heavy ball, β = {beta}")
paths.set(xlabel="time along the gradient flow", ylabel="drop in x² − y²", title="Dots are measured, lines predicted")
paths.legend()
for scheme, rows in table.groupby("scheme"):
    look, plain = fo.plot.look(scheme), rows.measured.iloc[0]
    ends.semilogy(rows.beta, rows.measured / plain, linestyle="none", **look)
    ends.semilogy(rows.beta, rows.predicted / plain, color=look["color"])
ends.set(
    xlabel="β", ylabel="final drop, over that of gradient descent", title="Momentum multiplies the pull to flatness"
)
ends.set_yticks([1, 2, 5, 10, 20], [1, 2, 5, 10, 20])
ends.legend()
report.save(table, figure)
