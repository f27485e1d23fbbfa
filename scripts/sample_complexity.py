"""Sample complexity by geometry: how many rows one pass of mirror descent needs to learn a sparse target.

The d features are random signs and y = <x, target>, so the risk of w is |w - target|^2 / 2. A learner is done
when that has fallen to a hundredth of the risk of w = 0. Each geometry gets the best of the same step sizes.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np

import flowopt as fo

report = fo.Report(__file__, __doc__)

geometries = {
    "Euclidean": lambda d: (fo.potentials.euclidean(), None),
    "p-norm, p = 1 + 1/log d": lambda d: (fo.potentials.p_norm(1 + 1 / np.log(d)), None),
    "entropy, on the simplex": lambda d: (fo.potentials.entropy(), fo.Simplex()),
}
dimensions = 4 ** np.arange(2, 5) if report.quick else 2 ** np.arange(4, 11)
steps = 2.0 ** np.arange(-11, 2)


def samples_needed(geometry, d, seed):
    target = np.append([0.5, 0.3, 0.2], np.zeros(d - 3))
    X = np.random.default_rng([d, seed]).choice([-1.0, 1.0], size=(6 * d + 500, d))
    loss = fo.Objective("(dot(x, w) - y)^2/2", data={"x": X, "y": X @ target})
    psi, constraint = geometries[geometry](d)
    problem = fo.Problem(psi, loss, constraint)

    w0 = np.full(d, 1 / d)
    for m in np.geomspace(16, len(X), 60).astype(int):
        with warnings.catch_warnings(action="ignore", category=fo.RunWarning):  # the largest steps diverge
            w = fo.mirror_descent(problem, w0, steps, steps=m, batch_size=1, sampling="one_pass", save="last").final
        if np.any(((w - target).clip(-1, 1) ** 2).sum(axis=-1) <= target @ target / 100):
            return {"samples": m}
    return {"samples": np.inf}


grid = {"geometry": geometries, "d": dimensions, "seed": range(3 if report.quick else 8)}
runs = fo.sweep(samples_needed, grid)
table = runs.groupby(["geometry", "d"]).samples.agg(samples="mean", standard_error="sem")

figure, ax = plt.subplots(figsize=(7.5, 5), layout="constrained")
for geometry, color, marker in zip(geometries, ["#332288", "#44AA99", "#CC6677"], "os^", strict=True):
    rows = table.loc[geometry]
    ax.errorbar(rows.index, rows.samples, rows.standard_error, color=color, marker=marker, label=geometry)
ax.plot(dimensions, 4.6 * dimensions, "k--", linewidth=1, label="4.6 d")
ax.plot(dimensions, 14 * np.log(dimensions), "k:", linewidth=1, label="14 log d")
ax.set(xscale="log", yscale="log", xlabel="dimension d", ylabel="samples needed")
ax.set_xticks(dimensions, dimensions)
ax.set_xticks([], minor=True)
ax.set_title("For a sparse target, the right geometry turns d samples into log d")
ax.legend()
report.save(table, figure)
