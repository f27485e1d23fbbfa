"""The inverse of a gradient whose point is closer to an edge in several coordinates than floats can tell.

Beside x + y = 1, the entropy of 1 - x - y has no slope beyond 37. The point for a larger theta is then the
minimizer over the domain less a sliver, which is a problem with one inequality.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import Layout, copy, fill
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.convex import Bounds, Convex
from flowopt.solvers.functions import Measure, Penalized
from flowopt.solvers.level import Level, within_level

# As a share of the centre's distance from the edge.
_SLIVER = 1e-11


def up_to_edges(
    function: Convex, inverse: Routine, nearness: Measure, layout: Layout, bounds: Bounds | None = None
) -> Routine:
    """`routine(w, theta)`, where `nearness` is negative in the domain and 0 on its edge.

    Theta keeps its multiplier, so that a run comes back from the edge when it should. It loses those of the
    `bounds`, to which `inverse` must keep too.
    """
    centre, depth = function.extent(layout.d).centre, np.empty(1)
    nearness.value(layout)(1, depth, centre)
    searched = Penalized(function, nearness, layout.rows())
    return _up_to_edges(
        inverse=inverse,
        within_sliver=within_level(searched, Level(nearness, _SLIVER * depth[0]), bounds, layout),
        normal=nearness.gradient(layout) if bounds else None,
        floor=bounds.floor if bounds else centre,
        ceiling=bounds.ceiling if bounds else centre,
        gradient=function.gradient(layout),
        centre=centre,
        work=layout.rows(2 * layout.d + 3),
        d=layout.d,
    )


@routine
def _up_to_edges(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    inverse: Routine,
    within_sliver: Routine,
    normal: Routine | None,
    floor: Floats,
    ceiling: Floats,
    gradient: Routine,
    centre: Floats,
    work: Floats,
    d: int,
) -> None:
    point, slope, outward = work, at(work, d), at(work, 2 * d)
    copy(point, w, d)
    copy(slope, theta, d)
    call(inverse, 1, w, theta)
    if abs(w[0]) < math.inf:
        return
    copy(w, point, d)
    copy(theta, slope, d)
    call(within_sliver, 1, w, slope)
    if normal:
        call(normal, 1, point, w)
        along = square = 0.0
        for i in range(d):
            if floor[i] < w[i] < ceiling[i]:
                along, square = along + point[i] * (theta[i] - slope[i]), square + point[i] ** 2
        for i in range(d):
            theta[i] = slope[i] + along / (square + 1e-300) * point[i]
    # Unless the slope grows without bound, at least as a logarithm does, this theta has no point.
    for k in range(3):
        for i in range(d):
            point[i] = w[i] + _SLIVER * 100.0 ** (k + 1) * (centre[i] - w[i])
        call(gradient, 1, slope, point)
        outward[k] = 0.0
        for i in range(d):
            outward[k] += slope[i] * (w[i] - centre[i])
    if not outward[0] - outward[1] > 0.98 * (outward[1] - outward[2]):
        fill(w, math.nan, d)
