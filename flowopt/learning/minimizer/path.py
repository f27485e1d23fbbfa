"""Following the minimizers of a relaxed problem while its softness falls to 0."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flowopt.learning.errors import ConvergenceError, NoMinimizerError
from flowopt.learning.minimizer.newton import descend
from flowopt.learning.minimizer.relaxation import Relaxation
from flowopt.learning.minimizer.terms import Sum

# The path is judged from the first softness on, and ends at the second.
_FINE, _FINEST = 1.1e-8, 1.1e-14
# The relative change at which it has settled, and the most that may be left where rounding ends it.
_SETTLED, _ACCEPTABLE = 1e-9, 1e-7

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


class Stop(NamedTuple):
    softness: float
    w: np.ndarray
    # The exact value.
    value: float


def follow(relaxation: Relaxation, w: np.ndarray, softness: float) -> list[Stop]:
    """The minimizers from this softness down, until they settle. `w` is strictly inside the domains."""
    stops: list[Stop] = []
    scales, share = relaxation.scales, 1.0
    while True:
        relaxed = relaxation.at(softness, anchor=w)
        if len(stops) > 1 and relaxed.value(guess := extrapolate(stops, softness).w) < relaxed.value(w):
            w = guess
        w, iterations, converged = descend(
            relaxed, w, 1e-7 * softness / share, scales.value * share, relaxation.rounding
        )
        stop = Stop(softness, w, relaxation.exact.value(w))
        if not converged:
            if not relaxation.penalty and (_is_escaping(relaxation, stops) or _is_escaping(relaxation, [*stops, stop])):
                raise NoMinimizerError(UNBOUNDED)
            break
        stops.append(stop)
        share = scales.share(w)
        is_last = softness < _FINEST * share
        if softness < _FINE * share and len(stops) > 1:
            if _has_settled(relaxation, stops):
                return stops
            if (is_last or not relaxation.penalty) and _is_escaping(relaxation, stops):
                raise NoMinimizerError(_TOO_WEAK if relaxation.penalty else UNBOUNDED)
        if is_last:
            break
        softness /= 100 if iterations <= 3 or not relaxation.is_sharp else 10
    if len(stops) > 1 and stops[-1].softness < _FINE and _changes(relaxation, stops)[1] <= _ACCEPTABLE:
        return stops
    raise ConvergenceError(STALLED)


def extrapolate(stops: list[Stop], softness: float) -> Stop:
    """The stop at another softness, on the line through the last two."""
    before, last = stops[-2:]
    rate = (softness - last.softness) / (last.softness - before.softness)
    return Stop(softness, last.w + rate * (last.w - before.w), last.value + rate * (last.value - before.value))


def _has_settled(relaxation: Relaxation, stops: list[Stop]) -> bool:
    """Whether the stops agree, or else the limits that they point to."""
    if max(_changes(relaxation, stops)) <= _SETTLED:
        return True
    if len(stops) < 3:
        return False
    limits = [extrapolate(stops[:-1], 0.0), extrapolate(stops, 0.0)]
    return max(_changes(relaxation, limits)) <= _SETTLED / 100


def _changes(relaxation: Relaxation, stops: list[Stop]) -> tuple[float, float]:
    """The last changes of the point and of the value, relative to their sizes."""
    (before, last), scales = stops[-2:], relaxation.scales
    size = scales.bend.norm(last.w) + 1e-3 * scales.share(last.w) * math.sqrt(scales.value)
    return (
        scales.bend.norm(last.w - before.w) / size,
        abs(last.value - before.value) / (abs(last.value) + 1e-2 * scales.value),
    )


def _is_escaping(relaxation: Relaxation, stops: list[Stop]) -> bool:
    """Whether the value plunges without slowing, or the point drifts without slowing to where all is flat."""
    if len(stops) < 3 or relaxation.limits.is_bounded:
        return False
    scales, (before, last) = relaxation.scales, stops[-2:]
    legs = [(a, b, math.log(a.softness / b.softness)) for a, b in pairwise(stops[-4:])]
    if before.value - last.value > 1e3 * scales.value:
        return _keeps_up([(a.value - b.value) / span for a, b, span in legs])
    move, bend = last.w - before.w, scales.bend
    return (
        _changes(relaxation, stops)[0] > 1e-5
        and _keeps_up([bend.norm(b.w - a.w) / span for a, b, span in legs])
        and Sum(relaxation.rounded(*scales.widths[:2])).hessian(last.w).norm(move) < 1e-3 * bend.norm(move)
    )


def _keeps_up(speeds: list[float]) -> bool:
    return all(later > 0.8 * earlier > 0 for earlier, later in pairwise(speeds))
