"""Orders across geometries: one objective and four schemes, under six potentials.

Each scheme's distance to the flow is about C * step^p. The table has the fitted order p and the constant C.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import flowopt as fo

report = fo.Report(__file__, __doc__)

objective = "(x - 0.8)^2 + 2*(y - x^2)^2"
start, horizon = [0.3, 0.9], 2
potentials = {
    "Euclidean": "(x^2 + y^2)/2",
    "entropy": "x*log(x) + y*log(y)",
    "Burg": "-log(x) - log(y)",
    "Fermi–Dirac": "x*log(x) + (1 - x)*log(1 - x) + y*log(y) + (1 - y)*log(1 - y)",
    "Hellinger": "-sqrt(1 - x^2) - sqrt(1 - y^2)",
    "coupled barrier": "-log(x) - log(y) - log(2 - x - y)",
}
geometries = list(potentials)[: 3 if report.quick else None]
schemes = ["mirror_descent", "natural_gradient", "heun_dual", "rk4_dual"]


def measure(geometry):
    problem = fo.Problem(potentials[geometry], objective)
    return {"study": fo.compare(problem, start, horizon, schemes=schemes)}


studies = fo.sweep(measure, {"geometry": geometries}).set_index("geometry").study
table = pd.DataFrame(
    {
        "geometry": geometry,
        "scheme": scheme,
        "order": order,
        "constant": np.median(study.error[scheme] / study.step ** np.round(order or np.nan)),
    }
    for geometry, study in studies.items()
    for scheme, order in study.order.items()
)

rows = len(geometries) // 3
figure, axes = plt.subplots(rows, 3, figsize=(13, 0.6 + 3.8 * rows), sharey=True, layout="constrained")
for ax, (geometry, study) in zip(axes.flat, studies.items(), strict=True):
    study.plot(ax=ax, predicted=False)
    ax.set(title=geometry, ylim=(1e-17, 1))
    ax.legend(loc="lower right")
for ax in axes[..., 1:].flat:
    ax.set_ylabel("")
figure.suptitle("The scheme sets the order, and the geometry only the constant")
report.save(table, figure)
