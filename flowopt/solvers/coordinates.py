"""The inverse of a coupled gradient that jumps along single coordinates: coordinate descent.

Newton's method cannot rest on a kink, but a bracket can. Where each kink belongs to one coordinate, a point that
no coordinate can improve is the answer.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import Layout, copy, count_broken, fill, lane_magnitude
from flowopt.kernels.pointers import Floats, Ints, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.bracketed import bracketed_inverse
from flowopt.solvers.linear import diagonal
from flowopt.solvers.newton import SearchBox

_SWEEPS = 20_000
# A sweep evaluates the whole gradient many times for each coordinate.
_MOST_COORDINATES = 1000


def coordinate_descent(newton: Routine, gradient: Routine, product: Routine, box: SearchBox) -> Routine:
    """`routine(w, theta)`, for one lane. It finishes or replaces the work of `newton`, whose `box` this is."""
    d, line = len(box.low), Layout(1)
    if d > _MOST_COORDINATES:
        return newton
    shared = {"point": np.zeros(d), "index": np.zeros(1, np.int64)}
    slope, curvature = (_along(whole=f, unit=np.zeros(d), image=np.zeros(d), **shared) for f in (gradient, product))
    extent = np.zeros(3)
    solve_one = bracketed_inverse(slope, diagonal(curvature, line), extent[:1], extent[1:2], extent[2:], line)
    return _sweep(newton=newton, gradient=gradient, solve_one=solve_one, extent=extent, d=d, box=box, **shared)


@routine
def _along(
    _: int, out: Floats, x: Floats, *, whole: Routine, point: Floats, index: Ints, unit: Floats, image: Floats
) -> None:
    i = index[0]
    point[i], unit[i] = x[0], 1.0
    call(whole, 1, image, point, unit)
    out[0], unit[i] = image[i], 0.0


@routine
def _sweep(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    newton: Routine,
    gradient: Routine,
    solve_one: Routine,
    extent: Floats,
    box: SearchBox,
    point: Floats,
    index: Ints,
    d: int,
) -> None:
    low, high, centre, floor, ceiling, free = box
    copy(point, centre if count_broken(w, 1, d, 1) else w, d)
    call(newton, 1, w, theta)
    if count_broken(w, 1, d, 1):
        copy(w, point, d)
    else:
        call(gradient, 1, point, w)
        unmet, least = 0, min(lane_magnitude(theta, 0, d, 1), 1.0)
        for i in range(d):
            unmet += free[i] and not abs(point[i] - theta[i]) <= 1e-12 * max(abs(theta[i]), least)
        if not unmet:
            return
    copy(point, w, d)
    moved = math.inf
    for sweep in range(_SWEEPS):
        moved, last = 0.0, moved
        for i in range(d):
            before = w[i]
            index[0], extent[0], extent[1] = i, low[i], high[i]
            extent[2] = before if low[i] < before < high[i] else centre[i]
            call(solve_one, 1, at(w, i), at(theta, i))
            free[i] = 1.0 if floor[i] < w[i] < ceiling[i] else 0.0
            if w[i] == w[i]:
                w[i] = min(max(w[i], floor[i]), ceiling[i])
            point[i], moved = w[i], max(moved, abs(w[i] - before))
        if count_broken(w, 1, d, 1):
            break
        # The slower the sweeps converge, the more rounding they gather.
        # Beside a large coordinate, the small ones go on for as long as they gain.
        size = lane_magnitude(w, 0, d, 1)
        if moved <= (1e-15 + 1e-17 * sweep) * (size if moved >= last else min(size, 1.0)):
            return
    fill(w, math.nan, d)
