"""Minimizing under linear equalities: Newton's method on their multipliers, for one lane.

The multipliers are taken off theta as they are found, so each iteration refines the one before. That is how
(1e17, 1e17, 0) comes to (1/2, 1/2, 0), although no float is the right multiplier.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import copy, count_broken, dot, fill, lane_magnitude
from flowopt.kernels.pointers import Floats, add_to, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.bounds import Bounded
from flowopt.solvers.rows import Rows
from flowopt.solvers.search import HUGE, TRIALS, next_length

# The relative excess that is accepted at once when it stops shrinking, and the most that ever is.
_ROUNDING = 1e-14
_NOISE = 1e-10
# Each stage can double a barrier's slope, so these span the floats.
_STAGES = 2500


def balance(inner: Bounded, rows: Rows) -> Routine:
    """`routine(w, theta)`: the minimizer on the rows. Their multipliers are taken off `theta`."""
    layout, m = inner.layout, rows.count
    d, solve, excess = layout.d, inner.curvature.solve(layout), rows.excess()
    multipliers = rows.multipliers(inner.curvature, solve)
    shared = {"inverse": inner.inverse, "excess": excess, "m": m, "d": d}
    newton = _newton(
        search=_search(combine=rows.combine(), work=np.zeros(3 * d), **shared),
        multipliers=multipliers,
        solve=solve,
        work=np.zeros(d + 3 * m + 2),
        **shared,
    )
    continued = _continued(
        newton=newton,
        gradient=inner.function.gradient(layout),
        reduce=rows.reduce(solve, multipliers),
        centre=inner.function.extent(d).centre,
        work=np.zeros(5 * d),
        d=d,
    )
    if m > 1 or not inner.function.separable:
        return continued
    floor, ceiling = inner.bounds[:2] if inner.bounds else inner.function.extent(d)[:2]
    return _foreseen(
        then=continued,
        gradient=inner.function.gradient(layout),
        solve=inner.function.solve(layout),
        row=rows.first,
        floor=floor,
        ceiling=ceiling,
        work=np.zeros(2 * d),
        d=d,
    )


@routine
def _foreseen(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    then: Routine,
    gradient: Routine,
    solve: Routine,
    row: Floats,
    floor: Floats,
    ceiling: Floats,
    work: Floats,
    d: int,
) -> None:
    """Begin with the one multiplier that would be right, to first order, on the face of the guess."""
    slope, image = work, at(work, d)
    call(gradient, 1, slope, w)
    call(solve, 1, image, w, row)
    drift, square = 0.0, 0.0
    for i in range(d):
        term = image[i] * (theta[i] - slope[i])
        counts = (floor[i] < w[i]) & (w[i] < ceiling[i]) & (abs(term) < math.inf)
        drift = add_to(drift, where(counts, term, 0.0))
        square = add_to(square, where(counts, image[i] * row[i], 0.0))
    multiplier = drift / square
    if abs(multiplier) < math.inf:
        for i in range(d):
            theta[i] -= multiplier * row[i]
    call(then, 1, w, theta)


@routine
def _newton(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    inverse: Routine,
    excess: Routine,
    search: Routine,
    multipliers: Routine,
    solve: Routine,
    work: Floats,
    m: int,
    d: int,
) -> None:
    y, r, scale, moved, spread = work, at(work, m), at(work, 2 * m), at(work, 3 * m), at(work, 3 * m + 1)
    call(inverse, 1, w, theta)
    call(excess, 1, r, scale, w)
    previous, tolerance, moved[0] = math.inf, _ROUNDING, 1.0
    for iteration in range(300 + 30 * m):
        size = lane_magnitude(r, 0, m, 1)
        if not size < math.inf or count_broken(w, 1, d, 1):
            break
        if size == 0.0:
            return
        if size > 0.5 * previous:
            # The point is known no better than the rounding of theta allows.
            call(solve, 1, spread, w, theta)
            reach, relative = lane_magnitude(w, 0, d, 1), 0.0
            if not count_broken(spread, 1, d, 1):
                reach = max(reach, lane_magnitude(spread, 0, d, 1))
            for j in range(m):
                relative = max(relative, abs(r[j]) / (scale[j] + reach))
            if relative <= min(tolerance, _NOISE):
                return
            if relative <= _NOISE:
                tolerance *= 10.0
            elif not moved[0]:
                break
        previous = size
        call(multipliers, 1, y, w, r)
        if count_broken(y, 1, m, 1) or not dot(y, r, m) > 0.0:
            copy(y, r, m)
        call(search, iteration, w, theta, y, moved)
    fill(w, math.nan, d)


@routine
def _search(
    iteration: int,
    w: Floats,
    theta: Floats,
    y: Floats,
    moved: Floats,
    *,
    inverse: Routine,
    excess: Routine,
    combine: Routine,
    work: Floats,
    m: int,
    d: int,
) -> None:
    """Climb the dual along `y`, after which lie the excess and its scale. These are kept up to date."""
    r, scale = at(y, m), at(y, 2 * m)
    move, trial, guess = work, at(work, d), at(work, 2 * d)
    call(combine, 1, move, y)
    copy(guess, w, d)
    size, is_close = lane_magnitude(y, 0, m, 1), True
    for j in range(m):
        y[j] /= size
        is_close &= abs(r[j]) <= _ROUNDING * scale[j]
    first = dot(y, r, m)
    # Going past the top is safe unless it could cycle, or would round away what theta holds.
    may_pass = iteration < 20 and size <= 10.0 * lane_magnitude(theta, 0, d, 1)

    length, short, long = 1.0, 0.0, math.inf
    for attempt in range(TRIALS):
        for i in range(d):
            trial[i] = theta[i] - length * move[i]
        call(inverse, 1, w, trial)
        call(excess, 1, r, scale, w)
        left = dot(y, r, m) / first
        if count_broken(r, 1, m, 1) or count_broken(w, 1, d, 1):
            left = -math.inf
            copy(w, guess, d)
        if length == short or left == 0.0 or (is_close and abs(left) < 100.0):
            break
        if attempt == 0 and where(may_pass, -0.2, 0.0) <= left <= 0.2:
            break
        short, long = (length, long) if left > 0.0 else (short, length)
        if -0.1 <= left <= 0.5 and long <= 2.0 * short:
            break
        length = next_length(short, long)
    changes = 0
    for i in range(d):
        changes += trial[i] != theta[i]
    moved[0] = changes
    copy(theta, trial, d)
    if short == HUGE:
        w[0] = math.nan  # The dual has no top: no point meets the rows.


@routine
def _continued(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    newton: Routine,
    gradient: Routine,
    reduce: Routine,
    centre: Floats,
    work: Floats,
    d: int,
) -> None:
    """Newton's method needs a theta in the gradient's range. If this is not, approach it from one that is."""
    if count_broken(theta, 1, d, 1):
        fill(w, math.nan, d)
        return
    target, reached, gap, guess = work, at(work, d), at(work, 2 * d), at(work, 3 * d)
    reduced = at(work, 4 * d)
    copy(target, theta, d)
    copy(guess, w, d)
    call(newton, 1, w, theta)
    if w[0] == w[0]:
        return

    call(gradient, 1, theta, guess)
    if count_broken(theta, 1, d, 1) or count_broken(guess, 1, d, 1):
        copy(guess, centre, d)
        call(gradient, 1, theta, guess)
    copy(w, guess, d)
    call(newton, 1, w, theta)
    for _ in range(_STAGES):
        if w[0] != w[0]:
            return
        copy(reached, theta, d)
        copy(guess, w, d)
        # Take off the target the multipliers that are foreseen, twice, since it may be huge.
        for _ in range(2):
            for i in range(d):
                gap[i] = reduced[i] = target[i] - reached[i]
            call(reduce, 1, reduced, w)
            if not count_broken(reduced, 1, d, 1):
                for i in range(d):
                    target[i] -= gap[i] - reduced[i]
        share = 1.0
        while True:
            changes = 0
            for i in range(d):
                theta[i] = where(share == 1.0, target[i], reached[i] + share * (target[i] - reached[i]))
                changes += abs(theta[i] - reached[i]) > _ROUNDING * abs(reached[i])
            if share == 0.0 or (share < 1.0 and not changes):
                return
            copy(w, guess, d)
            call(newton, 1, w, theta)
            if w[0] == w[0]:
                break
            share *= max(min(0.5, share), 0.05)
        if share == 1.0:
            return
    fill(w, math.nan, d)
