"""One-pass SGD against ERM and regularized ERM, on logistic regression, each tuned as its guarantee asks.

The population is a large finite set of rows, so the risk and its least value are known exactly. Each learner
sees m rows drawn from it. The table has the mean excess risk over such samples, and the guarantee.
"""

import matplotlib.pyplot as plt
import numpy as np

import flowopt as fo

report = fo.Report(__file__, __doc__)
erm, bounds = fo.learning.erm, fo.learning.bounds

size, d = 10_000, 20
rng = np.random.default_rng(0)
X = rng.normal(size=(size, d)) / np.arange(1, d + 1)
X /= np.linalg.norm(X, axis=1, keepdims=True)
y = np.sign(X[:, :4].sum(axis=1) * 2 + rng.logistic(size=size))
risk = fo.Objective("log(1 + exp(-y*dot(x, w)))", data={"x": X, "y": y})

psi = fo.potentials.euclidean()
best = erm(fo.Problem(psi, risk))
B, G = np.linalg.norm(best), 1  # rows of length 1 make the loss 1-Lipschitz
methods = {"sgd": "one-pass SGD, averaged", "erm": "ERM in the ball", "rerm": "regularized ERM"}


def learn(method, m, seed):
    sample = risk.on_rows(np.random.default_rng([m, seed]).integers(size, size=m))
    problem = fo.Problem(psi, sample)
    if method == "sgd":
        step = bounds.sgd_step(radius=B, lipschitz=G, steps=m)
        run = fo.mirror_descent(problem, np.zeros(d), step, batch_size=1, sampling="one_pass", save="last")
        w, bound = run.average, bounds.sgd_excess(radius=B, lipschitz=G, samples=m)
    elif method == "erm":
        w = erm(fo.Problem(psi, sample, fo.Ball(B)))
        bound = bounds.erm_excess(radius=B, lipschitz=G, samples=m)
    else:
        known = {"lipschitz": G, "psi_range": B**2 / 2, "samples": m}
        w, bound = erm(problem, bounds.rerm_penalty(**known)), bounds.rerm_excess(**known)
    return {"excess": risk(w) - risk(best), "bound": bound}


sizes = 4 ** np.arange(2, 6) if report.quick else 2 ** np.arange(4, 13)
runs = fo.sweep(learn, {"method": methods, "m": sizes, "seed": range(4 if report.quick else 20)})
table = runs.groupby(["method", "m"]).agg(
    excess=("excess", "mean"), standard_error=("excess", "sem"), bound=("bound", "first")
)

figure, ax = plt.subplots(figsize=(7.5, 5), layout="constrained")
for (method, label), color, marker in zip(methods.items(), ["#0072B2", "#882255", "#44AA99"], "os^", strict=True):
    rows = table.loc[method]
    ax.errorbar(rows.index, rows.excess, rows.standard_error, color=color, marker=marker, label=label)
ax.plot(sizes, table.bound["sgd"], "k--", label=r"guarantee of SGD, $BG/\sqrt{m}$")
ax.plot(sizes, table.bound["erm"], "k:", label=r"guarantee of both ERMs, $2BG/\sqrt{m}$")
ax.set(xscale="log", yscale="log", xlabel="samples m", ylabel="excess risk")
ax.set_title("One pass of SGD lands between the two ERMs, and all keep their guarantees")
ax.legend()
report.save(table, figure)
