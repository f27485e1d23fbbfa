"""Minimizing within one convex inequality: an exact line search on the dual, for its multiplier, for one lane."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flowopt.kernels.blocks import Layout, copy, count_broken, fill, lane_magnitude
from flowopt.kernels.chains import chain
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.bounds import Bounded
from flowopt.solvers.convex import Bounds, Convex, Extent
from flowopt.solvers.dual import InDual
from flowopt.solvers.functions import Measure, Penalized
from flowopt.solvers.norm import PNorm, sparse_inverse
from flowopt.solvers.search import EPSILON, HUGE, TRIALS, line_search

# Where the multiplier is too large for a float to resolve, each round finds 16 more of its digits.
_ROUNDS = 25


class Level(NamedTuple):
    """The points at which a measure is at most `bound`."""

    measure: Measure
    bound: float
    # The measure's domain, if it has one.
    extent: Extent | None = None


def within_level(function: Convex, level: Level, bounds: Bounds | None, layout: Layout) -> Routine:
    """`routine(w, theta)`: the minimizer within the level and the bounds, and the gradient there."""
    d, weight, measure = layout.d, layout.rows(), level.measure
    plain = inner = Bounded(function, bounds, layout)
    if measure is function:
        relax = _scaled(inverse=inner.inverse, weight=weight, d=d)
    elif isinstance(measure, PNorm) and measure.p == 1:
        inner, relax = sparse_inverse(function, measure, weight, bounds, layout)
    else:
        inner = Bounded(Penalized(function, measure, weight, level.extent), bounds, layout)
        penalized = inner.function
        is_known = isinstance(penalized, InDual) and measure is function.mirror_map
        outward = penalized.gradient_of_map() if is_known else measure.gradient(layout)  # type: ignore[attr-defined]
        relax = chain(lambda w, normal, theta: [(inner.inverse, w, theta), (outward, normal, w)])
    shared = {"value": measure.value(layout), "weight": weight, "bound": level.bound, "d": d}
    blur = inner.function.blur(layout) if isinstance(inner.function, InDual) and measure is not function else None
    return _within_level(
        plain=plain.less_multipliers(plain.inverse),
        root=_root(relax=relax, is_norm=isinstance(measure, PNorm), blur=blur, work=np.zeros(2 * d + 1), **shared),
        gradient=function.gradient(layout),
        outward=measure.gradient(layout),
        free=inner.free,
        centre=inner.function.extent(d).centre,
        work=np.zeros(4 * d + 1),
        **shared,
    )


@routine
def _scaled(_: int, w: Floats, normal: Floats, theta: Floats, *, inverse: Routine, weight: Floats, d: int) -> None:
    for i in range(d):
        normal[i] = theta[i] / (1.0 + weight[0])
    call(inverse, 1, w, normal)


@routine
def _within_level(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    plain: Routine,
    root: Routine,
    value: Routine,
    gradient: Routine,
    outward: Routine,
    weight: Floats,
    bound: float,
    free: Floats,
    centre: Floats,
    work: Floats,
    d: int,
) -> None:
    guess, given, normal, slope, excess = work, at(work, d), at(work, 2 * d), at(work, 3 * d), at(work, 4 * d)
    copy(guess, w, d)
    for _ in range(_ROUNDS):
        if count_broken(theta, 1, d, 1):
            break
        copy(given, theta, d)
        call(plain, 1, w, theta)
        call(value, 1, excess, w)
        if excess[0] <= bound:
            return
        excess[0] -= bound

        # The multiplier that best explains theta at the last answer is the unit of the search.
        if count_broken(guess, 1, d, 1):
            copy(guess, centre if count_broken(w, 1, d, 1) else w, d)
        call(gradient, 1, slope, guess)
        call(outward, 1, normal, guess)
        along, square = 0.0, 0.0
        for i in range(d):
            if abs(slope[i]) + abs(normal[i]) < math.inf:
                along += normal[i] * (given[i] - slope[i])
                square += normal[i] * normal[i]
        scale = lane_magnitude(given, 0, d, 1) / lane_magnitude(normal, 0, d, 1)
        weight[0] = along / square
        if not 1e-14 * scale < weight[0] < HUGE:
            weight[0] = where(1e-100 < scale < HUGE, scale, 1.0)
        copy(w, guess, d)
        call(root, 1, w, normal, given, excess)

        call(gradient, 1, slope, w)
        rounding = 1e-12 * lane_magnitude(given, 0, d, 1)
        for i in range(d):
            # The difference survives underflow, and the gradient survives cancellation.
            rest = given[i] - weight[0] * normal[i]
            agrees = abs(slope[i] - rest) <= rounding
            theta[i] = where(agrees or free[i] == 0.0, slope[i], rest)
        if excess[0] == 0.0:
            return
        fill(guess, math.nan, d)
    fill(w, math.nan, d)


@routine
def _root(
    _: int,
    w: Floats,
    normal: Floats,
    theta: Floats,
    excess: Floats,
    *,
    relax: Routine,
    value: Routine,
    weight: Floats,
    bound: float,
    is_norm: bool,
    blur: Routine | None,
    work: Floats,
    d: int,
) -> None:
    """Secants guide the search. `excess` comes in as that of weight 0, and goes out as 0 if all is well."""
    guess, found, spread = work, at(work, d), at(work, d + 1)
    copy(guess, w, d)
    unit, length, short, long = weight[0], 1.0, 0.0, math.inf
    last_length, last, best = 0.0, excess[0], math.inf
    for _ in range(3 * TRIALS):
        weight[0] = length * unit
        call(relax, 1, w, normal, theta)
        call(value, 1, found, w)
        error, scale = found[0] - bound, abs(bound)
        excess[0] = error
        if count_broken(w, 1, d, 1):
            if length != short:
                copy(w, guess, d)
        else:
            copy(guess, w, d)
            for i in range(d):
                scale += where(w[i] != 0.0, abs(normal[i] * w[i]), 0.0)
        if is_norm:
            scale = 2.0 * bound  # The normal is that of its power, which far outside would excuse any error.
        if blur:
            call(blur, 1, spread, w)
            scale *= 1.0 + 0.1 * spread[0] / lane_magnitude(w, 0, d, 1)
        is_stalled = not abs(error) < 0.5 * best
        tolerance = 1e-11 if length == short else 1e-13 if is_stalled else EPSILON
        if abs(error) <= tolerance * scale < math.inf:
            excess[0] = 0.0
            return
        secant = math.nan if is_stalled else length - error * (length - last_length) / (error - last)
        last_length, last, best = length, error, min(best, abs(error))
        is_done, length, short, long = line_search(length, where(error < 0.0, 1.0, -1.0), short, long, 0.0, 0.0, secant)
        if is_done or not length * unit < HUGE:
            break
    if long == math.inf or short == 0.0:
        normal[0] = math.nan  # No multiplier serves, so another round would find none.
        w[0] = math.nan
