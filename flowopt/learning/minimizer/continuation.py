"""Continuation: the path of a relaxation's minimizers while mu falls to 0, and its limit."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flowopt.learning.errors import ConvergenceError, NoMinimizerError
from flowopt.learning.minimizer.newton import newton
from flowopt.learning.minimizer.relaxation import Relaxation

# The path is judged from the first mu on, and ends at the second.
_FINE, _FINEST = 1.1e-8, 1.1e-14
# The relative change at which it has converged, and the most that may be left where rounding ends it.
_CONVERGED, _ACCEPTABLE = 1e-9, 1e-7
# Relative to a coordinate's own length: distances that the path does not resolve.
_UNRESOLVED = 1e-11

UNBOUNDED = (
    "The objective has no minimizer that float64 can show: it keeps falling as w moves off to infinity, as "
    "the logistic loss does on separable data, or a linear loss with no constraint. Give a penalty above 0, "
    "or a bounded constraint such as Ball(radius)."
)
_TOO_WEAK = (
    "The penalized objective has no minimizer that float64 can show: it keeps falling as w moves off to "
    "infinity. Give a larger penalty, a potential that grows faster, or a bounded constraint."
)
STALLED = (
    "The search for a minimizer did not converge. Write any kink in a formula with abs, max or min, and any "
    "edge of its domain as the constraint. Otherwise centre and scale the data, or give a larger penalty."
)


class PathPoint(NamedTuple):
    """The minimizer at one mu."""

    mu: float
    w: np.ndarray
    # The exact value.
    value: float


def follow(relaxation: Relaxation, w: np.ndarray, mu: float) -> list[PathPoint]:
    """The minimizers from this mu down, until they converge. `w` is strictly inside the domains."""
    path: list[PathPoint] = []
    scales, share = relaxation.scales, 1.0
    while True:
        relaxed = relaxation.at(mu, anchor=w)
        start = relaxed(w)
        if len(path) > 1 and (predicted := relaxed(_extrapolate(path, mu).w)).value < start.value:
            start = predicted
        accuracy = 1e-7 * mu / share, scales.value * share, relaxation.rounding
        w, iterations, converged = newton(relaxed, start, *accuracy, has_curved_boundary=relaxed.level is not None)
        point = PathPoint(mu, w, relaxation.exact.value(w))
        if not converged:
            if not relaxation.penalty and (
                _is_diverging(relaxation, path) or _is_diverging(relaxation, [*path, point])
            ):
                raise NoMinimizerError(UNBOUNDED)
            break
        path.append(point)
        share = scales.share(w)
        is_last = mu < _FINEST * share
        if len(path) == 1 and mu < _FINE * share and relaxation.penalty and not relaxation.needs_continuation:
            return [point, point._replace(mu=mu / 100)]  # Only a proximal term is left, and it is negligible.
        if mu < _FINE * share and len(path) > 1:
            if _has_converged(relaxation, path):
                return path
            if (is_last or not relaxation.penalty) and _is_diverging(relaxation, path):
                raise NoMinimizerError(_TOO_WEAK if relaxation.penalty else UNBOUNDED)
        if is_last:
            break
        mu /= 100 if iterations <= 3 or not relaxation.needs_continuation else 10
    if len(path) > 1 and path[-1].mu < _FINE and _changes(relaxation, path)[1] <= _ACCEPTABLE:
        return path
    raise ConvergenceError(STALLED)


def limit_of(relaxation: Relaxation, path: list[PathPoint]) -> np.ndarray:
    """The path's limit (d,), with the coordinates that tend to a bound or to 0 put there."""
    before, last = path[-2:]
    feasible, scales = relaxation.feasible, relaxation.scales
    close = _UNRESOLVED * scales.share(last.w) * scales.lengths
    limit = np.clip(_extrapolate(path, 0.0).w, feasible.low, feasible.high)
    snapped = feasible.snap(limit, lambda x: (abs(last.w - x) < abs(before.w - x) / 2) & (abs(limit - x) <= close))
    candidates = [snapped, limit]
    is_at_edge = (np.minimum(limit - feasible.low, feasible.high - limit) < 1e4 * close).any()
    if is_at_edge and relaxation.penalty and not relaxation.has_kinks:
        # The barrier shows only that a weight is tiny. The mirror map gives its digits.
        mirrored = feasible.mirror(-relaxation.objective.gradient(limit)[None] / relaxation.penalty)[0]
        if (abs(mirrored - limit) <= close).all():
            candidates.insert(0, mirrored)
    allowed = last.value + 2 * abs(last.value - before.value) + 1e-13 * (scales.value + abs(last.value))
    fallback = np.clip(last.w, feasible.low, feasible.high)
    w = next((w for w in candidates if relaxation.exact.value(w) <= allowed), fallback)
    restored = feasible.restore(w)
    if not ((abs(restored - w) <= 1e-7 * scales.lengths).all() and _is_exact_at_zero_width(relaxation, w)):
        raise ConvergenceError(STALLED)
    return restored


def _is_exact_at_zero_width(relaxation: Relaxation, w: np.ndarray) -> bool:
    """Whether the smoothed formulas are the user's at width 0. Branches that overlap oddly may not be."""
    if not relaxation.has_kinks:
        return True
    own, of_psi, _ = relaxation.scales.widths
    exact, smoothed = relaxation.exact.value(w), relaxation.smoothed(0 * own, 0 * of_psi).value(w)
    return not abs(smoothed - exact) > 1e-9 * (abs(exact) + relaxation.scales.value)


def _extrapolate(path: list[PathPoint], mu: float) -> PathPoint:
    """The point at another mu, on the line through the last two."""
    before, last = path[-2:]
    rate = (mu - last.mu) / (last.mu - before.mu)
    return PathPoint(mu, last.w + rate * (last.w - before.w), last.value + rate * (last.value - before.value))


def _has_converged(relaxation: Relaxation, path: list[PathPoint]) -> bool:
    """Whether the last points agree, or else the limits that they point to."""
    if max(_changes(relaxation, path)) <= _CONVERGED:
        return True
    if len(path) < 3:
        return False
    limits = [_extrapolate(path[:-1], 0.0), _extrapolate(path, 0.0)]
    return max(_changes(relaxation, limits)) <= _CONVERGED / 100


def _changes(relaxation: Relaxation, path: list[PathPoint]) -> tuple[float, float]:
    """The last changes of the point and of the value, relative to their sizes."""
    (before, last), scales = path[-2:], relaxation.scales
    size = scales.hessian.norm(last.w) + 1e-3 * scales.share(last.w) * math.sqrt(scales.value)
    return (
        scales.hessian.norm(last.w - before.w) / size,
        abs(last.value - before.value) / (abs(last.value) + 1e-2 * scales.value),
    )


def _is_diverging(relaxation: Relaxation, path: list[PathPoint]) -> bool:
    """Whether the value plunges without slowing, or the point drifts without slowing to where all is flat."""
    if len(path) < 3 or relaxation.feasible.is_bounded:
        return False
    scales, (before, last) = relaxation.scales, path[-2:]
    legs = [(a, b, math.log(a.mu / b.mu)) for a, b in pairwise(path[-4:])]
    if before.value - last.value > 1e3 * scales.value:
        return _is_not_slowing([(a.value - b.value) / span for a, b, span in legs])
    move, hessian = last.w - before.w, scales.hessian
    return (
        _changes(relaxation, path)[0] > 1e-5
        and _is_not_slowing([hessian.norm(b.w - a.w) / span for a, b, span in legs])
        and relaxation.smoothed(*scales.widths[:2]).hessian(last.w).norm(move) < 1e-3 * hessian.norm(move)
    )


def _is_not_slowing(speeds: list[float]) -> bool:
    return all(later > 0.8 * earlier > 0 for earlier, later in pairwise(speeds))
