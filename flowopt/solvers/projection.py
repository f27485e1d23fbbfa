"""Minimizing a strictly convex function, less <theta, w>, over a region."""

from __future__ import annotations

import math
from typing import NamedTuple

from flowopt.kernels.blocks import Layout
from flowopt.kernels.chains import chain, copying
from flowopt.kernels.pointers import Floats, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.bounds import Bounded
from flowopt.solvers.convex import Bounds, Convex, Curvature
from flowopt.solvers.direct import on_hyperplane
from flowopt.solvers.equalities import on_equalities
from flowopt.solvers.functions import QuadraticModel
from flowopt.solvers.level import Level, within_level
from flowopt.solvers.rows import Rows


class Region(NamedTuple):
    """A convex set: bounds of shape (d,), with either equalities or a level. By default it is everything."""

    rows: Rows | None = None
    bounds: Bounds | None = None
    level: Level | None = None

    @property
    def is_one_row(self) -> bool:
        return self.rows is not None and self.rows.count == 1 and self.bounds is None


def projection(function: Convex, region: Region, layout: Layout) -> Routine:
    """`routine(w, theta)`: the minimizer of `function - <theta, w>` over the region, or NaN if there is none.

    What `w` holds on entry is a guess, or NaN. `theta` becomes the function's gradient at `w`. The routine
    takes one lane, unless the function is separable and the region has nothing but bounds.
    """
    bounds = region.bounds
    if bounds is not None and not bounds.move:
        floor, ceiling = (side.repeat(layout.stride) for side in bounds[:2])
        bounds = bounds._replace(floor=floor, ceiling=ceiling)
    if region.level is not None:
        return within_level(function, region.level, bounds, layout)
    inner = Bounded(function, bounds, layout)
    return inner.less_multipliers(inner.inverse if region.rows is None else on_equalities(inner, region.rows))


def metric_projection(curvature: Curvature, region: Region, layout: Layout) -> Routine:
    """`routine(u, w)`: `u` becomes its projection on the region, in the metric at `w`."""
    if region.rows is not None and region.is_one_row:
        return on_hyperplane(curvature.solve(layout), region.rows.first, region.rows.target[0], layout)
    if curvature.separable and region.bounds is not None and region.rows is region.level is None:
        floor, ceiling = (side.repeat(layout.stride) for side in region.bounds[:2])
        return _clamp(floor=floor, ceiling=ceiling, size=len(floor))
    base, theta = layout.block(), layout.block()
    quadratic = QuadraticModel(curvature, base, base)
    gradient, project, copy = quadratic.gradient(layout), projection(quadratic, region, layout), copying(layout.d)
    return chain(lambda u, w: [(copy, base, w), (gradient, theta, u), (copy, u, base), (project, u, theta)])


@routine
def _clamp(_: int, u: Floats, *, floor: Floats, ceiling: Floats, size: int) -> None:
    for k in range(size):
        # An infinite step is a breakdown, which no bound may hide.
        x = where(abs(u[k]) < math.inf, u[k], math.nan)
        u[k] = where(x < floor[k], floor[k], where(x > ceiling[k], ceiling[k], x))
