"""Minimizing under linear equalities: Newton's method on their KKT multipliers, for one lane.

The multipliers are taken off theta as they are found, so each iteration refines the one before. That is how
(1e17, 1e17, 0) comes to (1/2, 1/2, 0), although no float is the right multiplier. `newton_inverse` on the dual would
have to hold their sum in a float.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import copy, count_broken, dot, fill, lane_magnitude
from flowopt.kernels.pointers import Floats, add_to, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.bounds import Bounded
from flowopt.solvers.dual import InDual
from flowopt.solvers.rows import Rows
from flowopt.solvers.search import HUGE, TRIALS, line_search

# The relative excess that is accepted at once when it stops shrinking, and the most that ever is.
_ROUNDING = 1e-14
_NOISE = 1e-10
# Each stage can double a barrier's slope, so these span the floats.
_STAGES = 2500


def on_equalities(inner: Bounded, rows: Rows, *, may_vanish: bool = False) -> Routine:
    """`routine(w, theta)`: the minimizer on the rows. Their multipliers are taken off `theta`.

    One that `may_vanish`, as a velocity does at a vertex, sets no scale, so its excess is also judged by the first.
    """
    function, layout, m = inner.function, inner.layout, rows.count
    d, solve, gradient = layout.d, inner.curvature.solve(layout), function.gradient(layout)
    multipliers, (low, high, centre) = rows.multipliers(inner.curvature, solve), function.extent(d)
    dual = {"inverse": inner.inverse, "excess": rows.excess(), "combine": rows.combine(), "multipliers": multipliers}
    blur = function.blur(layout) if isinstance(function, InDual) else solve
    newton = _dual_newton(blur=blur, work=np.zeros(3 * d + 3 * m), share=_ROUNDING * may_vanish, m=m, d=d, **dual)
    reduce = rows.reduce(solve, multipliers)
    solver = _continuation(newton=newton, gradient=gradient, reduce=reduce, centre=centre, work=np.zeros(5 * d), d=d)
    if m > 1 or not function.separable:
        return solver
    floor, ceiling = inner.bounds[:2] if inner.bounds else (low, high)
    face = {"row": rows.first, "floor": floor, "ceiling": ceiling}
    return _predictor(then=solver, gradient=gradient, solve=function.solve(layout), work=np.zeros(2 * d), d=d, **face)


@routine
def _predictor(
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
def _dual_newton(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    inverse: Routine,
    excess: Routine,
    combine: Routine,
    multipliers: Routine,
    blur: Routine,
    work: Floats,
    share: float,
    m: int,
    d: int,
) -> None:
    move, trial, guess = work, at(work, d), at(work, 2 * d)
    y, r, scale = at(work, 3 * d), at(work, 3 * d + m), at(work, 3 * d + 2 * m)
    call(inverse, 1, w, theta)
    call(excess, 1, r, scale, w)
    previous, tolerance, changes = math.inf, _ROUNDING, 1
    negligible = share * lane_magnitude(r, 0, m, 1)
    for iteration in range(300 + 30 * m):
        size = lane_magnitude(r, 0, m, 1)
        if not size < math.inf or count_broken(w, 1, d, 1):
            break
        if size <= negligible:
            return
        if size > 0.5 * previous:
            # The point is known no better than the rounding of theta allows.
            call(blur, 1, move, w, theta)
            reach, relative = lane_magnitude(w, 0, d, 1), 0.0
            if not count_broken(move, 1, d, 1):
                reach = max(reach, lane_magnitude(move, 0, d, 1))
            for j in range(m):
                relative = max(relative, abs(r[j]) / (scale[j] + reach))
            if relative <= min(tolerance, _NOISE):
                return
            if relative <= _NOISE:
                tolerance *= 10.0
            elif not changes:
                break
        previous = size
        call(multipliers, 1, y, w, r)
        if count_broken(y, 1, m, 1) or not dot(y, r, m) > 0.0:
            copy(y, r, m)

        call(combine, 1, move, y)
        copy(guess, w, d)
        largest, is_close = lane_magnitude(y, 0, m, 1), True
        for j in range(m):
            y[j] /= largest
            is_close &= abs(r[j]) <= _ROUNDING * scale[j]
        # Going past the dual's top is safe unless it could cycle, or would round away what theta holds.
        may_pass = iteration < 20 and largest <= 10.0 * lane_magnitude(theta, 0, d, 1)
        first, length, short, long = dot(y, r, m), 1.0, 0.0, math.inf
        for attempt in range(TRIALS):
            for i in range(d):
                trial[i] = theta[i] - length * move[i]
            call(inverse, 1, w, trial)
            call(excess, 1, r, scale, w)
            slope = -dot(y, r, m) / first
            if count_broken(r, 1, m, 1) or count_broken(w, 1, d, 1):
                slope = math.inf
                copy(w, guess, d)
            # The dual can be almost level for long, so only Newton's own step is judged by its slope alone.
            level = 100.0 if is_close else where(attempt == 0 and (may_pass or slope < 0.0), 0.2, 0.0)
            is_done, length, short, long = line_search(length, slope, short, long, level, 0.5, math.nan)
            if is_done:
                break
        if short == HUGE:
            break  # The dual has no top: no point meets the rows.
        changes = 0
        for i in range(d):
            changes += trial[i] != theta[i]
        copy(theta, trial, d)
    fill(w, math.nan, d)


@routine
def _continuation(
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
        # Take off the target the multipliers that are predicted, twice, since it may be huge.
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
