"""One of each model and result, and all that can be seen of them. As a script, it writes them to files:

    PYTHONPATH=<a checkout> python tests/storage/samples.py <name>

<name>.pkl.gz is a table of them, <name>.joblib holds a few, and <name>.json.gz has what that checkout saw in them.
"unversioned" was written by commit bf86d3d. Files stay as they are: a new format gets new ones.
"""

import gzip
import json
import sys
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import sympy as sp
from scipy import optimize, sparse

import flowopt as fo

FOLDER = Path(__file__).parent / "files"
W, STARTS = [0.3, 0.7], [[0.3, 0.7], [0.6, 0.4], [0.5, 0.5]]
X, Y = np.array([[1, 2], [3, -1], [0, 1], [2, 2], [-1, 1], [1, 0.0]]), np.array([1, 0, 2, 1, 1, 0.5])


def samples():
    entropy, rows = fo.potentials.entropy(), fo.Objective("(dot(x, w) - y)^2/2", data={"x": X, "y": Y})
    valley = fo.Problem("x*log(x) + y*log(y)", "(1 - x)^2 + a*(y - x^2)^2", params={"a": 2})
    metric = fo.Metric([["a/y^2", 0], [0, "1/y^2"]], variables="x, y", params={"a": 2}, domain={"y": (0, None)})
    fit, logistic = fo.Problem(entropy, rows), fo.Problem("w*log(w) - w", "(w - 1)^2/2")
    simplex, x = fo.Problem(entropy, rows, fo.Simplex()), sp.Symbol("x", positive=True)
    ralston = fo.RungeKutta(([[0, 0], [2 / 3, 0]], [1 / 4, 3 / 4]), "primal", name="ralston")
    delta = fo.SteepestDescent(delta="c*(x*log(x/x_old) - x + x_old)", params={"c": 2}, name="kl")
    named = ["mirror_descent", "natural_gradient", "mirror_prox", "proximal_point", "dual_averaging"]
    steps, sampled = [0.04, 0.02, 0.01, 0.005], {"batch_size": 2, "seed": 1, "repeats": 3}
    batch = fo.run(valley, "mirror_descent", np.array(STARTS)[:, None], [0.1, 0.05], t=0.3)
    modified = fo.modified_flow(valley, "mirror_descent", STARTS, 0.5, step=[0.1, 0.05, 0.1])
    study = fo.compare(valley, STARTS, 0.4, step=steps, schemes=[*named, ralston])
    made = {
        "potential": valley.geometry,
        "potential with options": fo.Potential("x^p/p + y^2/2", params={"p": 3}, domain={"x": (0, 5)}),
        "potential with inverse": fo.Potential("sum(cosh(w))", inverse_gradient="asinh(theta)"),
        "potential with matrix": fo.potentials.mahalanobis(sparse.csr_array([[2.0, 1], [1, 3]])),
        "potential from sympy": fo.Potential(x**3 + sp.Symbol("y") ** 2),
        "metric": metric,
        "objective": fo.Objective("max(x, y)^2 + abs(x - 1) + where(x > y, x^2, y^2)"),
        "objective with data": rows,
        "objective on rows": rows.on_rows([0, 2]),
        "objective with sparse data": rows.with_data(x=sparse.csr_array(X)),
        "objective with transpose": fo.Objective("sum((A.T @ (A @ w))^2)", params={"A": X}),
        "objective from functions": fo.Objective.from_functions(optimize.rosen, optimize.rosen_der),
        "simplex": fo.Simplex(),
        "affine": fo.Affine([[1, 1], [2, 2]], [1, 2]),
        "box": fo.Box([0, 0.5], 1),
        "ball": fo.Ball(1, p=1.5),
        "problem": valley,
        "problem in two sets": fo.Problem(entropy, rows, [fo.Affine([1, 1], 1), fo.Box(0.1, 0.8)]),
        "problem in a sublevel set": fo.Problem(entropy, rows, fo.Sublevel(-1)),
        "schedule": fo.Schedule([0.1, 0.05, 0.02]),
        "schedule by formula": fo.mirror_descent(valley, W, "0.1/sqrt(k)", steps=3).step,
        "scheme": ralston,
        "scheme by name": fo.RungeKutta("heun"),
        "scheme in a norm": fo.SteepestDescent("inf"),
        "scheme with matrix": fo.SteepestDescent(np.array([[2.0, 1], [1, 3]])),
        "scheme with delta": delta,
        "flow": fo.flow(valley, W, 1),
        "flow by Radau": fo.flow(valley, W, [0.5, 1], method="Radau", rtol=1e-10),
        "flow batch": fo.flow(simplex, STARTS, [0.5, 1]),
        "flow in a metric": fo.flow(fo.Problem(metric, valley.objective), W, 1, save="last"),
        "run batch": batch,
        "run selected": batch[1, 0],
        "run with delta": fo.run(valley, delta, W, 0.1, steps=3),
        "run by formula": fo.natural_gradient(valley, W, "0.1/sqrt(k)", steps=3),
        "run by schedule": fo.run(valley, "proximal_point", W, fo.Schedule([0.1, 0.05])),
        "run sampled": fo.mirror_descent(simplex, W, 0.1, steps=4, **sampled),
        "run broken": fo.natural_gradient(logistic, [[0.5], [3]], 1, steps=3),
        "modified": fo.modified_flow(valley, ralston, W, 0.5, step=0.1, terms=2),
        "modified batch": modified,
        "modified selected": modified[1:],
        "study": study,
        "study selected": study[1],
        "study exact": fo.compare(fo.Problem("w*log(w)", "w"), 1.0, 1, step=steps, norm="bregman"),
        "study final": fo.compare(valley, W, 0.4, step=steps, norm="objective", at="final"),
        "study sampled": fo.compare(fit, W, 0.2, step=steps, **sampled),
        "bifurcation": fo.bifurcation(logistic, "natural_gradient", 0.5, [1.5, 2.2, 2.5, 3.5], steps=400),
        "bifurcation dual": fo.bifurcation(logistic, "mirror_descent", 0.5, [1.5, 2.2], steps=400),
        "modulus": fo.strong_convexity(entropy, fo.Simplex(), 1, dimension=2),
        "play": fo.learning.online(simplex, "mirror_descent", 0.1),
        "play unseen": fo.learning.online(simplex, "linearized_ftrl", 0.1),
        "function": fo.mirror_descent,
    }
    if hasattr(fo, "restore"):  # what came with the versioned format
        labelled = rows.with_data(x=pd.DataFrame(X, columns=pd.Index(["b", "a"], object)))
        made["problem with labels"] = fo.Problem(entropy, labelled, fo.Box(np.float32(0), {"a": 0.7, "b": 2}))
        made["flow on a face"] = fo.flow(fit, [0, 1], [0.5, 1])
    # These are saved with all that they compute on demand, and the others without.
    for name in ("study final", "bifurcation", "play"):
        observe(name, made[name])
    return made


def observe(name, it):
    """What the documented members give, as lists and numbers."""
    return json.loads(json.dumps(_members(name.split()[0], it), default=lambda array: np.asarray(array).tolist()))


def _get(it, names):
    return {name: getattr(it, name) for name in names.split() if hasattr(it, name)}


def _members(kind, it):
    def run(problem=None, scheme="mirror_descent", step=0.1):
        problem = problem or fo.Problem("x*log(x) + y*log(y)", "(1 - x)^2 + a*(y - x^2)^2", params={"a": 2})
        return fo.run(problem, scheme, W, step, steps=3).w

    match kind:
        case "potential":
            maps = [it(W), it.gradient(W), it.hessian(W), it.inverse_gradient(W), it.conjugate(W)]
            return [*maps, it.divergence(W, STARTS), it.contains([[-1, 1], [6, 1]]), sorted(it.params), repr(it)]
        case "metric":
            return [it(W), it.is_hessian, it.with_params(a=3)(W), it.contains([1, -1]), repr(it)]
        case "objective":
            return [it(W), it.gradient(W), repr(it)]
        case "simplex" | "affine" | "box" | "ball":
            return [it.contains([W, [0.6, 0.4], [2, 2]]), repr(it)]
        case "problem":
            return [it.field(W), run(it), it.params, repr(it)]
        case "schedule":
            return [run(step=it), repr(it)]
        case "scheme":
            return [run(scheme=it), it.name, it.order]
        case "function":
            return it is fo.mirror_descent
        case "flow" | "run" | "modified":
            seen = _get(it, "name batch t w final length steps stopped_at ok status dual value average")
            seen |= {"step": repr(it.step), "between": it([0.07, 0.12])}
            return seen | ({"last": _members(kind, it[-1])} if it.batch else {})
        case "study":
            seen = _get(it, "step t batch error status order exact converges predicted spread standard_error")
            seen |= _get(it, "mean_error mean_order order_standard_error" + " predicted_spread" * it._is_stochastic)
            seen["table"] = it.table()[["scheme", "step", "error", "gradients"]].to_dict("list")
            return seen | ({"last": _get(it[-1], "error status predicted")} if it.batch else {})
        case "bifurcation":
            return _get(it, "name step steps points ok status period lyapunov doublings")
        case "modulus":
            return [float(it), it.value, it.witness, it.direction]
        case "play":
            return _get(it, "rule w losses average best regret regrets") | {"against": it.regrets_against(W)}
    raise KeyError(kind)


if __name__ == "__main__":
    warnings.simplefilter("ignore", fo.RunWarning)
    made, stem = samples(), FOLDER / sys.argv[1]
    cells = np.fromiter(made.values(), object)[:, None]
    pd.DataFrame(cells, pd.Index(made, object), pd.Index(["cell"], object)).to_pickle(f"{stem}.pkl.gz")
    joblib.dump({name: made[name] for name in ("run sampled", "modified batch", "study final")}, f"{stem}.joblib", 3)
    seen = {name: observe(name, it) for name, it in made.items()}
    Path(f"{stem}.json.gz").write_bytes(gzip.compress(json.dumps(seen).encode(), mtime=0))
