"""Newton's method with a line search, for a smooth term."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flowopt.learning.minimizer.terms import Term

_ITERATIONS = 200
_TRIALS = 100
# Shares of the scale: a gain below the first is rounding, and values are trusted to the second.
_ROUNDING, _TRUSTED = 1e-15, 1e-10


class Descent(NamedTuple):
    w: np.ndarray
    iterations: int
    converged: bool


def descend(term: Term, w: np.ndarray, tolerance: float, scale: float) -> Descent:
    """Step from `w` until a step would gain less than `tolerance`, as a share of `scale`."""
    value, gradient, previous = term.value(w), term.gradient(w), math.inf
    for iteration in range(1, _ITERATIONS + 1):
        direction = term.hessian(w).descent(gradient)
        gain = -float(gradient @ direction)
        if not abs(gain) < math.inf:
            break
        if (found := _search(term, w, direction, value, gain, _TRUSTED * scale + 1e-14 * abs(value))) is None:
            return Descent(w, iteration, gain <= _TRUSTED * scale)
        is_stuck = previous / 4 < gain < _ROUNDING * scale or (abs(direction) <= 1e-15 * abs(w)).all()
        w, value, gradient = found
        if gain <= tolerance * scale or is_stuck:
            return Descent(w, iteration, True)
        previous = gain
    return Descent(w, iteration, False)


def _search(
    term: Term, w: np.ndarray, direction: np.ndarray, start: float, gain: float, noise: float
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """A point near the least on a ray, with its value and gradient.

    Slopes guide the search, because they keep their digits long after differences of values have lost theirs.
    """
    length, short, long, best = 1.0, 0.0, math.inf, None
    for _ in range(_TRIALS):
        point = w + length * direction
        slope, value = math.inf, term.value(point)
        if -math.inf < value <= start + noise:
            gradient = term.gradient(point)
            slope = float(gradient @ direction)
        if abs(slope) <= 0.3 * abs(gain):
            return point, value, gradient
        if slope < 0:
            short, best = length, (point, value, gradient)
        else:
            long = length
        if long - short <= 0.01 * short or short > 1e6:
            break
        length = 2 * length if long == math.inf else (short + long) / 2 if short else long * min(0.5, 100 * long)
    return best
