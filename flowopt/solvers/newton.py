"""The inverse of a coupled gradient: Newton's method, damped by a search on the slope alone."""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import Layout, copy, count_broken, dot, fill, lane_magnitude
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, call
from flowopt.kernels.routine import Routine, routine

_EPSILON = 2.0**-52
# The closest that a coordinate comes to a bound at zero. Its reciprocal must not overflow.
_TINY = 1e-300
_ITERATIONS = 1000
_TRIALS = 200


def newton_inverse(
    gradient: Routine, solve: Routine, low: np.ndarray, high: np.ndarray, centre: np.ndarray, layout: Layout
) -> Routine:
    """`routine(w, theta)`, for one lane."""
    scratch = {name: layout.block() for name in ("residual", "direction", "trial", "trial_residual")}
    return _invert(gradient=gradient, solve=solve, low=low, high=high, centre=centre, d=layout.d, **scratch)


@inlined
def _gap(bound: float) -> float:
    return max(_TINY, _EPSILON * abs(bound))


@inlined
def _move(x: float, change: float, low: float, high: float) -> tuple[float, float]:
    """A coordinate after a change that bends away from its bounds, and the share of its speed that is left.

    A weight can then shrink by many orders of magnitude in one step, without holding the others back.
    """
    bound = low if change < 0 else high
    room = abs(x - bound)
    if abs(change) <= 0.5 * room:
        return x + change, 1.0
    share = math.exp(1.0 - 2.0 * abs(change) / room)
    left = 0.5 * room * share
    if left <= _gap(bound):
        return bound - math.copysign(_gap(bound), change), 0.0
    return bound - math.copysign(left, change), share


@inlined
def _is_pinned(x: float, residual: float, low: float, high: float) -> bool:
    """Whether a coordinate is as close to a bound as floats allow, and is pushed further."""
    bound = low if residual > 0 else high
    return abs(x - bound) <= 2 * _gap(bound) < math.inf


@inlined
def _evaluate(gradient: Routine, residual: Floats, w: Floats, theta: Floats, d: int) -> bool:
    call(gradient, 1, residual, w)
    for i in range(d):
        residual[i] -= theta[i]
    return count_broken(residual, 1, d, 1) == 0


@routine
def _invert(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    gradient: Routine,
    solve: Routine,
    low: Floats,
    high: Floats,
    centre: Floats,
    residual: Floats,
    direction: Floats,
    trial: Floats,
    trial_residual: Floats,
    d: int,
) -> None:
    if not _evaluate(gradient, residual, w, theta, d):
        copy(w, centre, d)
        if not _evaluate(gradient, residual, w, theta, d):
            fill(w, math.nan, d)
            return

    previous, solved = math.inf, False
    for _ in range(_ITERATIONS):
        unmet = 0
        for i in range(d):
            if _is_pinned(w[i], residual[i], low[i], high[i]):
                residual[i] = 0.0
            unmet += abs(residual[i]) > _EPSILON * abs(theta[i])
        if not unmet:
            solved = True
            break
        call(solve, 1, direction, w, residual)
        descent = dot(residual, direction, d)
        if not 0.0 < descent < math.inf and lane_magnitude(residual, 0, d, 1) > 1e-150:
            copy(direction, residual, d)  # The Hessian is singular or infinite just here.
            descent = dot(residual, direction, d)

        # The step's size, relative to the point and to the room left before each bound.
        size, scale = 0.0, lane_magnitude(w, 0, d, 1)
        for i in range(d):
            room = max(min(scale, w[i] - low[i], high[i] - w[i]), 1e7 * _EPSILON * abs(w[i]))
            size = max(size, abs(direction[i]) / room)
        # Beside a barrier the steps are tiny too, but the residual is not.
        close = lane_magnitude(residual, 0, d, 1) <= 1e-4 * lane_magnitude(theta, 0, d, 1) + 1e-12
        if close and (size < 4 * _EPSILON or 0.5 * previous < size < 1e-7):
            solved = True
            break
        previous = size

        # Along the path the function is convex, so its slope says on which side the minimum lies.
        length, short, long, accepted = 1.0, 0.0, math.inf, False
        for _ in range(_TRIALS):
            for i in range(d):
                trial[i] = _move(w[i], -length * direction[i], low[i], high[i])[0]
            slope = math.inf
            if _evaluate(gradient, trial_residual, trial, theta, d):
                slope = 0.0
                for i in range(d):
                    share = _move(w[i], -length * direction[i], low[i], high[i])[1]
                    slope -= trial_residual[i] * direction[i] * share
            settled = slope < math.inf and close and size < 1e-7
            if settled or (slope <= 0.3 * descent and (slope >= -0.7 * descent or long <= 2 * length)):
                accepted = True
                break
            if slope < 0.0:
                short = length
            else:
                long = length
            if long == math.inf:
                length *= 4.0
            else:
                length = 0.5 * (short + long) if short else long * min(0.5, max(long, 1e-3))
        if not accepted:
            solved = close and scale < 1e-7  # At the origin, rounding has no scale to be measured by.
            break
        copy(w, trial, d)
        copy(residual, trial_residual, d)

    # A pinned coordinate has underflowed if the slope at its bound is infinite. If not, theta is out of range.
    if solved and _evaluate(gradient, residual, w, theta, d):
        for i in range(d):
            if _is_pinned(w[i], residual[i], low[i], high[i]) and abs(residual[i]) > 1e-9 * (1 + abs(theta[i])):
                copy(trial, w, d)
                trial[i] = low[i] if residual[i] > 0 else high[i]
                solved = not _evaluate(gradient, trial_residual, trial, theta, d)
                break
    if not solved:
        fill(w, math.nan, d)
