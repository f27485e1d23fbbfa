"""The safeguarded scalar root: Newton's method inside a bracket. It inverts a separable gradient, a block at once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowopt.kernels.blocks import Layout
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.search import EPSILON, HUGE, LEAST

# Bisection over the bit pattern needs 64 at most, and Newton's steps can take turns with it.
_ITERATIONS, _USUAL_ITERATIONS = 400, 8
# In place of the last move: this element is solved.
_SOLVED = -1.0


def bracketed_inverse(
    gradient: Routine,
    solve: Routine,
    low: np.ndarray,
    high: np.ndarray,
    centre: np.ndarray,
    layout: Layout,
    *,
    has_kinks: bool = True,
) -> Routine:
    """`routine(w, theta)`, which is NaN unless the gradient there meets theta, or jumps across it at a kink."""
    # A residual that is allowed whatever theta is, since the gradient's own terms may cancel.
    slack = np.full(layout.d * layout.stride, np.inf)
    if not has_kinks:
        gradient(layout.stride, slack, centre.repeat(layout.stride))
        slack = 1e-12 * np.nan_to_num(abs(slack), posinf=0)
    extent = {"low": low, "high": high, "centre": centre}
    invert = _invert(gradient=gradient, solve=solve, slack=slack, work=layout.block(7), **extent, **layout._asdict())
    invert.size *= _USUAL_ITERATIONS
    return invert


@inlined
def _rank(x: float) -> int:
    """The position of a float among all floats."""
    bits: Any = np.float64(abs(x)).view(np.int64)
    return -bits if x < 0 else bits


@inlined
def _unrank(position: int) -> float:
    return math.copysign(np.int64(abs(position)).view(np.float64), position)


@inlined
def next_trial(x: float, correction: float, below: float, above: float, last_move: float, reach: float) -> float:
    """One turn from an end `x` of a bracket: Newton's point if that is making progress, and otherwise a safe one."""
    upward = x == below
    limit = min(above, x + reach) if upward else max(below, x - reach)
    trial = x - correction
    if trial == x:
        trial = _unrank(_rank(x) + (1 if upward else -1))
    if min(x, limit) < trial < max(x, limit) and abs(trial - x) < 0.4 * last_move:
        return trial
    if limit != below and limit != above:
        return limit
    return 0.0 if below < 0.0 < above else _unrank(_rank(below) + (_rank(above) - _rank(below)) // 2)


@routine
def _invert(
    n: int,
    w: Floats,
    theta: Floats,
    *,
    gradient: Routine,
    solve: Routine,
    slack: Floats,
    low: Floats,
    high: Floats,
    centre: Floats,
    work: Floats,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    residual, correction, below, above = work, at(work, size), at(work, 2 * size), at(work, 3 * size)
    last_move, last_error, opposite = at(work, 4 * size), at(work, 5 * size), at(work, 6 * size)
    for i in range(d):
        for k in range(i * stride, i * stride + n):
            below[k], above[k], last_move[k], last_error[k] = low[i], high[i], math.inf, math.nan
            if not low[i] < w[k] < high[i]:
                w[k] = centre[i]
            if theta[k] != theta[k]:
                w[k], last_move[k] = math.nan, _SOLVED

    for _ in range(_ITERATIONS):
        call(gradient, n, residual, w)
        for k in range(size):
            residual[k] -= theta[k]
        call(solve, n, correction, w, residual)
        unsolved = 0
        for i in range(d):
            for k in range(i * stride, i * stride + n):
                x, error, move = w[k], residual[k], last_move[k]
                if move == _SOLVED:
                    continue
                last_move[k] = _SOLVED
                if x == low[i] or x == high[i]:
                    # The bracket closed on an edge. Beyond a finite slope there, theta is out of range.
                    # An edge that is no float shows an infinite slope only by how fast the slope grows.
                    inward = 1.0 if x == low[i] else -1.0
                    is_steep = 0.0 < -inward * (error + theta[k]) * correction[k] / error < 1e-12 * abs(x)
                    if inward * error > 4 * EPSILON * abs(theta[k]) and not is_steep:
                        w[k] = math.nan
                    continue
                room = min(abs(x), x - low[i], high[i] - x)
                # A small correction counts only if the last move bears out the curvature behind it.
                converging = abs(correction[k]) < min(1e-11 * room, 1e-3 * move)
                if converging:
                    secant = abs(error / (error - last_error[k])) * move
                    converging = 0.5 * secant < abs(correction[k]) < 2.0 * secant
                if converging or abs(error) <= EPSILON * abs(theta[k]) < math.inf:
                    w[k] = x - correction[k] if converging else x
                    continue
                if error != error and x == 0.0:
                    # The floats beside 0 tell whether a 0/0 there is a kink that holds theta.
                    if above[k] > LEAST or below[k] < -LEAST:
                        w[k], last_move[k] = LEAST if above[k] > LEAST else -LEAST, math.inf
                        unsolved += 1
                    elif not abs(last_error[k] - opposite[k]) < math.inf:
                        w[k] = math.nan
                    continue
                # Where the gradient cannot be evaluated, the way back is towards the centre.
                if error != error:
                    error = math.inf if x > centre[i] else -math.inf
                if (error > 0.0) != (last_error[k] > 0.0):
                    opposite[k] = last_error[k]
                last_error[k] = error
                if error > 0.0:
                    above[k] = x
                else:
                    below[k] = x
                if _rank(above[k]) > _rank(below[k]) + 1:
                    # The bracket grows gradually, since far out a formula's rounding can give the wrong sign.
                    reach = min((2.0 + abs(x)) * math.sqrt(2.0 + abs(x)), HUGE - abs(x))
                    w[k] = next_trial(x, correction[k], below[k], above[k], move, reach)
                elif below[k] == low[i] or above[k] == high[i]:
                    w[k] = low[i] if below[k] == low[i] else high[i]
                else:
                    w[k] = 0.0 if below[k] == 0.0 or above[k] == 0.0 else x
                    # A formula that overflows inside changes sign too, but not between two finite values.
                    is_jump = abs(error - opposite[k]) < math.inf and (abs(error) <= slack[k] or abs(x) < 1e-300)
                    if not (is_jump or abs(error) <= 1e-9 * abs(theta[k]) or 0.0 < abs(correction[k]) < 1e-12 * abs(x)):
                        w[k] = math.nan
                    continue
                if abs(w[k]) >= HUGE:
                    w[k] = math.nan
                else:
                    last_move[k] = abs(w[k] - x)
                    unsolved += 1
        if not unsolved:
            return
    for k in range(size):
        if last_move[k] != _SOLVED:
            w[k] = math.nan
