"""The root z of a monotone map whose unknown is a mirror image, such as z + G(point of z) - theta, for one lane.

The point turns with z along curves, on which a line search would crawl. So Newton's method takes full steps, and where
it fails, pseudo-transient continuation brings it closer: each stage adds `ridge * (z - the last stage's root)`.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import copy, count_broken, fill, lane_magnitude
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.search import EPSILON

_STAGES, _LARGEST_RIDGE = 300, 1e40


def newton_root(residual: Routine, direction: Routine, ridge: np.ndarray, d: int, iterations: int = 15) -> Routine:
    """`routine(z, w, anchor)`: the root of one stage and its point, from those given. The point is NaN if it fails.

    `residual(out, z, w)` finds the point too. `direction(out, z, w, r)` solves with the Jacobian plus the `ridge` (1,).
    Two more entries of its result are the step's relative size, and the size below which that may be only noise.
    """
    work = np.zeros(2 * d + 2)
    return _newton(residual=residual, direction=direction, ridge=ridge, iterations=iterations, work=work, d=d)


def continued(newton: Routine, ridge: np.ndarray, d: int) -> Routine:
    """`routine(z, w)`: the root by as many stages of a `newton_root` as it takes."""
    return _continuation(newton=newton, ridge=ridge, work=np.zeros(2 * d), d=d)


@inlined
def residual_norm(residual: Floats, w: Floats, d: int) -> float:
    """It is infinite where the point or the residual is not finite."""
    return math.inf if count_broken(w, 1, d, 1) + count_broken(residual, 1, d, 1) else lane_magnitude(residual, 0, d, 1)


@routine
def _newton(
    _: int,
    z: Floats,
    w: Floats,
    anchor: Floats,
    *,
    residual: Routine,
    direction: Routine,
    ridge: Floats,
    iterations: int,
    work: Floats,
    d: int,
) -> None:
    r, step, first, setbacks = work, at(work, d), math.inf, 0
    step[d] = math.inf
    for iteration in range(iterations):
        call(residual, 1, r, z, w)
        for i in range(d * (ridge[0] > 0.0)):
            r[i] += ridge[0] * (z[i] - anchor[i])
        error, previous = residual_norm(r, w, d), step[d]
        first = where(iteration == 0, error, first)
        if not error <= 1e3 * first < math.inf:
            break
        if error <= where(ridge[0] > 0.0, 1e-3 * first, 0.0):
            return
        call(direction, 1, step, z, w, r)
        if step[d] <= 2 * EPSILON or 0.5 * previous < step[d] <= step[d + 1]:
            return
        setbacks += not step[d] < 0.999 * previous
        if setbacks > 3:
            break
        for i in range(d):
            z[i] -= step[i]
    fill(w, math.nan, d)


@routine
def _continuation(_: int, z: Floats, w: Floats, *, newton: Routine, ridge: Floats, work: Floats, d: int) -> None:
    anchor, point = work, at(work, d)
    copy(anchor, z, d)
    copy(point, w, d)
    for _ in range(_STAGES):
        call(newton, 1, z, w, anchor)
        if w[0] != w[0]:
            copy(z, anchor, d)
            copy(w, point, d)
            ridge[0] = max(30.0 * ridge[0], 1.0)
        elif ridge[0] == 0.0:
            return
        else:
            copy(anchor, z, d)
            copy(point, w, d)
            ridge[0] = where(ridge[0] < 0.1, 0.0, ridge[0] / 5.0)
        if ridge[0] > _LARGEST_RIDGE:
            break
    ridge[0] = 0.0
    fill(w, math.nan, d)
