"""Implicit bias across beta: which solution of an underdetermined X w = y hyperbolic entropy picks.

From w = 0, the flow and mirror descent end at the Bregman projection of 0 on the solutions. That is the one
of least l2 norm for a large beta, and of least l1 norm for a small one. Natural gradient descent misses it.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import linprog

import flowopt as fo

report = fo.Report(__file__, __doc__)

m, d = (20, 40) if report.quick else (40, 100)
X = np.random.default_rng(0).normal(size=(m, d)) / np.sqrt(m)
y = X[:, :3] @ [1, -1, 0.5]
least_l2 = np.linalg.pinv(X) @ y
least_l1 = np.subtract(*linprog(np.ones(2 * d), A_eq=np.hstack([X, -X]), b_eq=y).x.reshape(2, d))

squares = fo.Objective("sum((X @ w - y)^2)/2", params={"X": X, "y": y})
w0 = np.zeros(d)
methods = ["flow", "mirror_descent", "natural_gradient"]
betas = np.logspace(-3, 1, 5) if report.quick else np.logspace(-4, 1, 16)


def solve(method, beta):
    psi = fo.potentials.hyperbolic(beta)
    problem = fo.Problem(psi, squares)
    if method == "flow":
        w = fo.flow(problem, w0, t=np.inf).final
    else:
        # The inverse Hessian is sqrt(w^2 + beta^2), and the weights near zero move at a rate of about beta.
        step = 1 / (np.linalg.norm(X, 2) ** 2 * np.hypot(1, beta))
        w = fo.run(problem, method, w0, step, t=1000 + 50 / beta, save="last").final
    return {
        "l1_norm": np.linalg.norm(w, 1),
        "residual": np.linalg.norm(X @ w - y),
        "from_projection": np.linalg.norm(w - psi.project(w0, fo.Affine(X, y))),
    }


table = fo.sweep(solve, {"method": methods, "beta": betas})

figure, (norms, misses) = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
for method, size in zip(methods, (10, 6, 3), strict=True):
    rows = table[table.method == method]
    norms.semilogx(rows.beta, rows.l1_norm, markersize=size, **fo.plot.look(method))
    misses.loglog(rows.beta, rows.from_projection, **fo.plot.look(method))
for w, name, dashes in [(least_l2, r"$\ell_2$", "--"), (least_l1, r"$\ell_1$", ":")]:
    norms.axhline(np.linalg.norm(w, 1), color="gray", linestyle=dashes, label=f"solution of least {name} norm")
norms.set(xlabel="β", ylabel=r"$\ell_1$ norm of the end point", title="A small β picks the sparse solution")
misses.set(xlabel="β", ylabel="distance to the Bregman projection")
misses.set_title("Only natural gradient misses the projection")
misses.legend(*norms.get_legend_handles_labels(), loc="center left", bbox_to_anchor=(0, 0.58))
report.save(table, figure)
