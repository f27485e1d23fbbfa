"""The inverse of a coupled gradient: a damped, projected Newton method with an active set."""

from __future__ import annotations

import math
from typing import NamedTuple

from flowopt.kernels.blocks import Layout, copy, count_broken, dot, fill, lane_magnitude
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.search import EPSILON, HUGE, TRIALS, line_search

# The closest that a coordinate comes to an edge at zero. Its reciprocal must not overflow.
_TINY = 1e-300
_ITERATIONS = 1000


class SearchBox(NamedTuple):
    """Where a search may go. Each has the shape (d,)."""

    # The domain's own edges, which are approached and never reached, and a point to start from.
    low: Floats
    high: Floats
    centre: Floats
    # A constraint's bounds, which are active for as long as the gradient presses against them.
    floor: Floats
    ceiling: Floats
    # The search sets it to 0 on the active set, and to 1 elsewhere.
    free: Floats


def newton_inverse(gradient: Routine, solve: Routine, box: SearchBox, layout: Layout) -> Routine:
    """`routine(w, theta)`, for one lane. `solve` must keep to the coordinates that are `free`."""
    return _invert(gradient=gradient, solve=solve, box=box, work=layout.block(6), d=layout.d)


@inlined
def _gap(edge: float) -> float:
    return max(_TINY, EPSILON * abs(edge))


@inlined
def _move(x: float, change: float, low: float, high: float, floor: float, ceiling: float) -> float:
    """A coordinate after a change that stops at a bound, and bends away from an edge.

    A weight can then shrink by many orders of magnitude in one step, without holding the others back.
    """
    edge, bound = (low, floor) if change < 0 else (high, ceiling)
    room = abs(x - edge)
    if abs(change) <= 0.5 * room or abs(bound) < math.inf:
        return min(max(x + change, floor), ceiling)
    left = 0.5 * room * math.exp(0.5 - abs(change) / room)
    return edge - math.copysign(max(left, _gap(edge)), change)


@inlined
def _is_pinned(x: float, residual: float, low: float, high: float) -> bool:
    """Whether a coordinate is as close to an edge as floats allow, and is pushed further."""
    edge = low if residual > 0 else high
    return abs(x - edge) <= 2 * _gap(edge) < math.inf


@inlined
def _evaluate(gradient: Routine, residual: Floats, w: Floats, theta: Floats, d: int) -> bool:
    call(gradient, 1, residual, w)
    for i in range(d):
        residual[i] -= theta[i]
    return count_broken(residual, 1, d, 1) == 0


@inlined
def _meets(gradient: Routine, residual: Floats, w: Floats, theta: Floats, floor: float, work: Floats, d: int) -> bool:
    """Whether each entry of the residual is small beside its own theta, or beside what rounding `w` does to it."""
    excess, nearby, shaken = work, at(work, d), at(work, 2 * d)
    for i in range(d):
        excess[i] = abs(residual[i]) - 1e-9 * abs(theta[i]) - floor
    for shake in range(5):
        unmet = 0
        for i in range(d):
            unmet += excess[i] > 0.0
        if not unmet or shake == 4:
            break
        for i in range(d):
            nearby[i] = w[i] * (
                1.0 + (1 - 2 * (shake % 2)) * 1e-12 * ((i * 0.618 + 0.3) * (1 + shake // 2) % 1.0 - 0.5)
            )
        if _evaluate(gradient, shaken, nearby, theta, d):
            for i in range(d):
                excess[i] -= abs(shaken[i] - residual[i])
    return not unmet


@inlined
def _step(gradient: Routine, w: Floats, theta: Floats, box: SearchBox, work: Floats, d: int) -> None:
    """Move `w` against the direction in `work`, and update the residual there. Slopes are taken along chords."""
    residual, direction, trial, after = work, at(work, d), at(work, 3 * d), at(work, 4 * d)
    low, high, _, floor, ceiling, _ = box
    reach, first_bound = lane_magnitude(direction, 0, d, 1), math.inf
    for i in range(d):
        distance = (w[i] - where(direction[i] > 0.0, floor[i], ceiling[i])) / direction[i]
        if distance > 0.0:
            first_bound = min(first_bound, distance * (1.0 + 1e-12))

    length, short, long = 1.0, 0.0, math.inf
    for _ in range(TRIALS):
        for i in range(d):
            trial[i] = _move(w[i], -length * direction[i], low[i], high[i], floor[i], ceiling[i])
        is_finite = _evaluate(gradient, after, trial, theta, d)
        descent, slope, unbent = 0.0, 0.0, 0.0
        for i in range(d):
            # Moves at the level of rounding would drown those of the tiny coordinates.
            if abs(trial[i] - w[i]) > 1e-14 * abs(w[i]):
                chord = (trial[i] - w[i]) / length / reach
                descent -= residual[i] * chord
                slope += after[i] * chord
                if chord * direction[i] < 0.0 and abs(chord) * reach > 0.5 * abs(direction[i]):
                    unbent += after[i] * chord
        if not (is_finite and descent >= 0.0 and slope <= 0.3 * descent):
            slope = math.inf
        elif length == first_bound or (descent == slope == 0.0 and long == math.inf):
            slope = 0.0
        else:
            # Going further gains only by the coordinates that still move freely.
            slope = min(unbent / descent, 0.0) if descent else -1.0
        is_done, length, short, long = line_search(length, slope, short, long, 0.3, math.inf, math.nan)
        if is_done:
            break
        # A search that skipped the first bound would only ever creep up on it.
        if length < first_bound < long < math.inf:
            length = first_bound
    if not is_finite or short == HUGE:
        w[0] = math.nan
    else:
        copy(w, trial, d)
        copy(residual, after, d)


@routine
def _invert(
    _: int, w: Floats, theta: Floats, *, gradient: Routine, solve: Routine, box: SearchBox, work: Floats, d: int
) -> None:
    low, high, centre, floor, ceiling, free = box
    residual, direction, before = work, at(work, d), at(work, 2 * d)
    started = False
    for guess in (w, centre):
        if not started and not count_broken(guess, 1, d, 1):
            for i in range(d):
                x = guess[i]
                if x <= low[i] or x >= high[i]:
                    edge, inward = (low[i], 1.0) if x <= low[i] else (high[i], -1.0)
                    x = edge if edge in (floor[i], ceiling[i]) else edge + inward * _gap(edge)
                w[i] = min(max(x, floor[i]), ceiling[i])
            started = _evaluate(gradient, residual, w, theta, d)

    best, tolerance, idle, polished, solved = math.inf, 1e-14, 0, 0, False
    for iteration in range(_ITERATIONS + d if started else 0):
        unmet, coarse, pull = 0, 0, 0.0
        for i in range(d):
            is_active = w[i] == (floor[i] if residual[i] > 0.0 else ceiling[i])
            free[i] = where(is_active, 0.0, 1.0)
            if is_active or _is_pinned(w[i], residual[i], low[i], high[i]):
                residual[i] = 0.0
            else:
                pull = max(pull, abs(theta[i]))
            unmet += abs(residual[i]) > EPSILON * abs(theta[i])
            coarse += abs(residual[i]) > (1e-12 if iteration < _ITERATIONS // 2 else 1e-10) * abs(theta[i])
        # Where the Hessian is singular to rounding, the steps never become small, and may only zigzag.
        polished += not coarse
        if not unmet or polished > 10:
            solved = True
            break
        call(solve, 1, direction, w, residual)
        if count_broken(direction, 1, d, 1) or dot(direction, residual, d) < 0.0:
            copy(direction, residual, d)  # The Hessian is singular just here, if only to rounding.

        # The step's size, relative to the point and to the room left before each edge.
        size, scale = 0.0, max(lane_magnitude(w, 0, d, 1), _TINY)
        for i in range(d):
            if direction[i] == 0.0 and residual[i] != 0.0 and w[i] == 0.0:
                direction[i] = math.copysign(_TINY, residual[i])  # Its curvature is infinite.
            if residual[i] == 0.0 and _is_pinned(w[i], low[i] + high[i] - 2 * w[i], low[i], high[i]):
                direction[i] = 0.0  # The others' pull must not lift it off its edge.
            room = max(min(scale, w[i] - low[i], high[i] - w[i]), 1e7 * EPSILON * abs(w[i]), _TINY)
            size = max(size, abs(direction[i]) / room)
        # Beside a barrier or a cusp the steps are tiny too, so the residual must have stopped shrinking.
        error = lane_magnitude(residual, 0, d, 1)
        if size < 1e-7 or scale < 1e-7:
            is_stalled = error > 0.9 * best
            tolerance = min(tolerance * where(is_stalled, 10.0, 1.0), 1e-4)
            if (
                error <= tolerance * pull + where(is_stalled and tolerance > 1e-12, 1e-12, 0.0)
                and (size < 1e-14 or (is_stalled and (size < 1e-7 or tolerance == 1e-4)))
                and _meets(gradient, residual, w, theta, 1e-12 + 1e-9 * min(pull, 1.0), at(work, 3 * d), d)
            ):
                # The noise of one slope can mislead the line search about the others, so the last step is a full one.
                for i in range(d):
                    before[i] = _move(w[i], -direction[i] * free[i], low[i], high[i], floor[i], ceiling[i])
                if is_stalled and _evaluate(gradient, residual, before, theta, d):
                    copy(w, before, d * (lane_magnitude(residual, 0, d, 1) < error / 2))
                solved = True
                break
            best = min(best, error)
        else:
            best = math.inf
        copy(before, w, d)
        _step(gradient, w, theta, box, work, d)
        moves = 0
        for i in range(d):
            moves += w[i] != before[i]
        idle = 0 if moves else idle + 1
        if idle > 15 or count_broken(w, 1, d, 1):
            break

    # A pinned coordinate has underflowed if the slope at its edge is infinite. If not, theta is out of range.
    if solved and _evaluate(gradient, residual, w, theta, d):
        for i in range(d):
            is_far = free[i] and abs(residual[i]) > 1e-9 * (1 + abs(theta[i]))
            if is_far and _is_pinned(w[i], residual[i], low[i], high[i]):
                copy(before, w, d)
                before[i] = low[i] if residual[i] > 0 else high[i]
                solved = not _evaluate(gradient, direction, before, theta, d)
                break
    if not solved:
        fill(w, math.nan, d)
