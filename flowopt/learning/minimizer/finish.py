"""From the end of a path to the minimizer itself, which may lie exactly on a kink or an edge."""

from __future__ import annotations

import numpy as np

from flowopt.learning.errors import ConvergenceError
from flowopt.learning.minimizer.path import STALLED, Stop, extrapolate
from flowopt.learning.minimizer.relaxation import Relaxation
from flowopt.learning.minimizer.terms import Compiled, Sum

# Relative to a coordinate's own length: distances that the path does not resolve.
_UNRESOLVED = 1e-11


def finish(relaxation: Relaxation, stops: list[Stop]) -> np.ndarray:
    """The path's limit (d,), with the coordinates that tend to a bound or to 0 put there."""
    before, last = stops[-2:]
    limits, scales = relaxation.limits, relaxation.scales
    close = _UNRESOLVED * scales.share(last.w) * scales.lengths
    snapped = limit = np.clip(extrapolate(stops, 0.0).w, limits.low, limits.high)
    for end in (np.clip(0.0, limits.low, limits.high), limits.low, limits.high):
        is_nearing = abs(last.w - end) < abs(before.w - end) / 2
        snapped = np.where(is_nearing & (abs(limit - end) <= close), end, snapped)
    candidates = [snapped, limit]
    is_at_edge = (np.minimum(limit - limits.low, limits.high - limit) < 1e4 * close).any()
    if is_at_edge and relaxation.penalty and not relaxation.has_kinks:
        # The barrier shows only that a weight is tiny. The mirror map gives its digits.
        slope = Compiled(relaxation.objective, len(limit)).gradient(limit)
        mirrored = limits.mirror(-slope[None] / relaxation.penalty)[0]
        if (abs(mirrored - limit) <= close).all():
            candidates.insert(0, mirrored)
    allowed = last.value + 2 * abs(last.value - before.value) + 1e-13 * (scales.value + abs(last.value))
    fallback = np.clip(last.w, limits.low, limits.high)
    w = next((w for w in candidates if relaxation.exact.value(w) <= allowed), fallback)
    feasible = limits.restore(w)
    if not ((abs(feasible - w) <= 1e-7 * scales.lengths).all() and _is_faithful(relaxation, w)):
        raise ConvergenceError(STALLED)
    return feasible


def _is_faithful(relaxation: Relaxation, w: np.ndarray) -> bool:
    """Whether the rounded formulas are the user's at width 0. Branches that overlap oddly may not be."""
    if not relaxation.has_kinks:
        return True
    own, of_psi, _ = relaxation.scales.widths
    exact, sharp = relaxation.exact.value(w), Sum(relaxation.rounded(0 * own, 0 * of_psi)).value(w)
    return not abs(sharp - exact) > 1e-9 * (abs(exact) + relaxation.scales.value)
