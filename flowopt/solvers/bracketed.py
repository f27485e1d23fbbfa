"""The safeguarded scalar root: Newton's method inside a bracket. It inverts a separable gradient, a block at once."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from flowopt.kernels.blocks import Layout
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, Ints, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.search import EPSILON, HUGE, LEAST

# Bisection over the bit pattern needs 64 at most, and Newton's steps can take turns with it.
_ITERATIONS, _USUAL_ITERATIONS = 400, 8
# In place of the last move: this element is solved.
_SOLVED = -1.0
# From so many elements in a row, the usual turns are taken in vectors. For fewer, predicted branches are faster.
_WIDE = 32


class _Search(NamedTuple):
    """The blocks of a search for many roots at once."""

    residual: Floats
    correction: Floats
    below: Floats
    above: Floats
    last_move: Floats
    last_error: Floats
    # The last error of the other sign.
    opposite: Floats
    # Whether the element has just had its turn in a vector.
    has_moved: Floats
    # Not a block: how many have, and how many are unsolved.
    counts: Ints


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
    """`routine(w, theta)`, which is NaN unless the gradient there meets theta, or jumps across it at a kink.

    The `centre` may be a block, with a point for each lane.
    """
    if len(centre) < layout.d * layout.stride:
        centre = centre.repeat(layout.stride)
    # A residual that is allowed whatever theta is, since the gradient's own terms may cancel.
    slack = np.full(layout.d * layout.stride, np.inf)
    if not has_kinks:
        gradient(layout.stride, slack, centre)
        slack = 1e-12 * np.nan_to_num(abs(slack), posinf=0)
    search = _Search._make([*layout.block(8).reshape(8, -1), np.zeros(2, np.int64)])
    shared = {"search": search, "low": low, "high": high, **layout._asdict()}
    usual = _usual_turns(**shared) if max(layout) >= _WIDE else None
    invert = _invert(gradient=gradient, solve=solve, usual=usual, slack=slack, centre=centre, **shared)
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
def _limit(x: float, below: float, above: float, reach: float) -> float:
    """The furthest that a turn may go from an end `x` of a bracket."""
    return min(above, x + reach) if x == below else max(below, x - reach)


@inlined
def _is_progress(x: float, trial: float, limit: float, last_move: float) -> bool:
    return (min(x, limit) < trial) & (trial < max(x, limit)) & (abs(trial - x) < 0.4 * last_move)


@inlined
def next_trial(x: float, correction: float, below: float, above: float, last_move: float, reach: float) -> float:
    """One turn from an end `x` of a bracket: Newton's point if that is making progress, and otherwise a safe one."""
    trial, limit = x - correction, _limit(x, below, above, reach)
    if trial == x:
        trial = _unrank(_rank(x) + (1 if x == below else -1))
    if _is_progress(x, trial, limit, last_move):
        return trial
    if limit != below and limit != above:
        return limit
    return 0.0 if below < 0.0 < above else _unrank(_rank(below) + (_rank(above) - _rank(below)) // 2)


@inlined
def _reach(x: float) -> float:
    """A bracket grows gradually, since far out a formula's rounding can give the wrong sign."""
    return min((2.0 + abs(x)) * math.sqrt(2.0 + abs(x)), HUGE - abs(x))


@inlined
def _converges(search: _Search, k: int, x: float, low: float, high: float) -> bool:
    """A small correction counts only if the last move bears out the curvature behind it."""
    error, size, move = search.residual[k], abs(search.correction[k]), search.last_move[k]
    room, secant = min(abs(x), x - low, high - x), abs(error / (error - search.last_error[k])) * move
    return (size < min(1e-11 * room, 1e-3 * move)) & (0.5 * secant < size) & (size < 2.0 * secant)


@inlined
def _is_met(error: float, theta: float) -> bool:
    return (abs(error) <= EPSILON * abs(theta)) & (abs(theta) < math.inf)


@inlined
def _usual_turn(w: Floats, theta: Floats, search: _Search, k: int, low: float, high: float) -> tuple[bool, bool]:
    """Without a branch, end a search or go to Newton's point. Gives whether it went there, and is still unsolved."""
    x, error, move, last_error = w[k], search.residual[k], search.last_move[k], search.last_error[k]
    is_inside, trial = (move != _SOLVED) & (x != low) & (x != high), x - search.correction[k]
    converges = is_inside & _converges(search, k, x, low, high)
    ends = converges | (is_inside & _is_met(error, theta[k]))
    below, above = where(error > 0.0, search.below[k], x), where(error > 0.0, x, search.above[k])
    moves = is_inside & (not ends) & (error == error) & _is_progress(x, trial, _limit(x, below, above, _reach(x)), move)
    search.below[k], search.above[k] = where(moves, below, search.below[k]), where(moves, above, search.above[k])
    search.opposite[k] = where(moves & ((error > 0.0) != (last_error > 0.0)), last_error, search.opposite[k])
    search.last_error[k], w[k] = where(moves, error, last_error), where(moves | converges, trial, x)
    search.last_move[k], search.has_moved[k] = where(ends, _SOLVED, where(moves, abs(trial - x), move)), moves
    return moves, (move != _SOLVED) & (not ends)


@routine
def _usual_turns(
    n: int, w: Floats, theta: Floats, *, search: _Search, low: Floats, high: Floats, d: int, stride: int
) -> None:
    moved = unsolved = 0
    if stride == 1:
        for i in range(d):
            moves, is_open = _usual_turn(w, theta, search, i, low[i], high[i])
            moved, unsolved = moved + moves, unsolved + is_open
    else:
        for i in range(d):
            least, most = low[i], high[i]
            for k in range(i * stride, i * stride + n):
                moves, is_open = _usual_turn(w, theta, search, k, least, most)
                moved, unsolved = moved + moves, unsolved + is_open
    search.counts[0], search.counts[1] = moved, unsolved


@routine
def _invert(
    n: int,
    w: Floats,
    theta: Floats,
    *,
    gradient: Routine,
    solve: Routine,
    usual: Routine | None,
    slack: Floats,
    low: Floats,
    high: Floats,
    centre: Floats,
    search: _Search,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    residual, correction, below, above, last_move, last_error, opposite, has_moved, counts = search
    is_wide = usual != 0 and (stride == 1 or n >= _WIDE)
    for i in range(d):
        for k in range(i * stride, i * stride + n):
            below[k], above[k], last_move[k], last_error[k] = low[i], high[i], math.inf, math.nan
            if not low[i] < w[k] < high[i]:
                w[k] = centre[k]
            if theta[k] != theta[k]:
                w[k], last_move[k] = math.nan, _SOLVED

    for _ in range(_ITERATIONS):
        call(gradient, n, residual, w)
        for k in range(size):
            residual[k] -= theta[k]
        call(solve, n, correction, w, residual)
        unsolved = 0
        if is_wide:
            call(usual, n, w, theta)
            unsolved = counts[0]
        for i in range(0 if is_wide and unsolved == counts[1] else d):
            for k in range(i * stride, i * stride + n):
                x, error, move = w[k], residual[k], last_move[k]
                if move == _SOLVED or (is_wide and has_moved[k]):
                    continue
                converges, last_move[k] = _converges(search, k, x, low[i], high[i]), _SOLVED
                if x == low[i] or x == high[i]:
                    # The bracket closed on an edge. Beyond a finite slope there, theta is out of range.
                    # An edge that is no float shows an infinite slope only by how fast the slope grows.
                    inward = 1.0 if x == low[i] else -1.0
                    is_steep = 0.0 < -inward * (error + theta[k]) * correction[k] / error < 1e-12 * abs(x)
                    if inward * error > 4 * EPSILON * abs(theta[k]) and not is_steep:
                        w[k] = math.nan
                    continue
                if converges or _is_met(error, theta[k]):
                    w[k] = x - correction[k] if converges else x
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
                    error = math.inf if x > centre[k] else -math.inf
                if (error > 0.0) != (last_error[k] > 0.0):
                    opposite[k] = last_error[k]
                last_error[k] = error
                if error > 0.0:
                    above[k] = x
                else:
                    below[k] = x
                if _rank(above[k]) > _rank(below[k]) + 1:
                    w[k] = next_trial(x, correction[k], below[k], above[k], move, _reach(x))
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
