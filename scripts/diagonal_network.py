"""A diagonal network at large steps: they lead SGD nearer to a sparse solution, and gradient descent away from it.

The weights are u^2 - v^2. The flow keeps each product u v, and ends at the solution of least hyperbolic entropy with
the scales 2 u v: the smaller a product, the more its weight costs. Finite steps shrink the products where gradients are
large. For gradient descent that is on the true weights, and for SGD it is everywhere.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import flowopt as fo

report = fo.Report(__file__, __doc__)

m, d = (20, 40) if report.quick else (40, 100)
X = np.random.default_rng(0).normal(size=(m, d))
truth = np.append([1, -1, 0.5], np.zeros(d - 3))
alpha, horizon = 0.1, 300

loss = fo.Objective("(dot(x, u^2 - v^2) - y)^2/2", variables={"u": d, "v": d}, data={"x": X, "y": X @ truth})
problem = fo.Problem(fo.potentials.euclidean(), loss)
start = {"u": np.full(d, alpha), "v": np.full(d, alpha)}

flow = fo.flow(problem, start, horizon, save="last")
# Past this step, the solution that the flow finds is unstable, and gradient descent must find a flatter one.
critical = 2 / np.linalg.eigvalsh(loss.hessian(flow.final))[-1]
shares = np.linspace(0.05, 1, 4 if report.quick else 20)
runs = {
    "gradient descent": fo.mirror_descent(problem, start, 1.3 * critical * shares, t=horizon, save="last"),
    "SGD": fo.mirror_descent(problem, start, 0.6 * critical * shares, t=horizon, save="last", batch_size=4, seed=0),
}


def measure(run):
    left = run.evaluate("u*v")[..., -1, :] / alpha**2
    return {
        "distance": run.evaluate("norm(u^2 - v^2 - truth)", {"truth": truth})[..., -1],
        "left_on_support": left[..., truth != 0].mean(axis=-1),
        "left_elsewhere": left[..., truth == 0].mean(axis=-1),
        "loss": run.value[..., -1],
    }


table = pd.concat(pd.DataFrame({"method": name, "step": run.step, **measure(run)}) for name, run in runs.items())

figure, (ends, products) = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
ends.axhline(measure(flow)["distance"], color="black", label="flow")
for name, rows in table.groupby("method", sort=False):
    (line,) = ends.plot(rows.step, rows.distance, "o-", markersize=4, label=name)
    products.plot(rows.step, rows.left_on_support, color=line.get_color(), label=f"{name}, true weights")
    products.plot(rows.step, rows.left_elsewhere, "--", color=line.get_color(), label=f"{name}, others")
ends.axvline(critical, color="gray", linestyle=":", label="critical step")
ends.set(xlabel="step size", ylabel="distance to the sparse solution", title="Large steps help only SGD")
products.set(xlabel="step size", ylabel="mean u·v at the end, over that at the start", ylim=(0, 1.02))
products.set_title("Gradient descent makes the true weights costly")
ends.legend()
products.legend(loc="lower right", fontsize="small")
report.save(table, figure)
