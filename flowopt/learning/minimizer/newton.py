"""Newton's method with a line search, for a smooth term."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flowopt.learning.minimizer.terms import Term

_ITERATIONS = 200
_LOOSE = 40
_TRIALS = 100
# Shares of the scale: a gain below the first is rounding, and values are trusted to the second.
_ROUNDING, _TRUSTED = 1e-15, 1e-10


class Descent(NamedTuple):
    w: np.ndarray
    iterations: int
    converged: bool


def descend(
    term: Term, w: np.ndarray, tolerance: float, scale: float, rounding: float = 0.0, most: int = _ITERATIONS
) -> Descent:
    """Step from `w` until a step would gain less than `tolerance`, as a share of `scale`.

    `rounding` is how much the value varies within the rounding of a point, if that is known.
    """
    value, gradient, previous = term.value(w), term.gradient(w), math.inf
    trusted, least = _TRUSTED * scale + rounding, _ROUNDING * scale + rounding / 10
    for iteration in range(1, most + 1):
        direction = term.hessian(w).descent(gradient)
        gain = -float(gradient @ direction)
        if not abs(gain) < math.inf:
            break
        # Loose searches zigzag across a narrow valley, as far from the data under Huber's loss. Exact ones land in it.
        level = abs(gain) * (0.3 if iteration < _LOOSE else 1e-6)
        if (found := _search(term, w, direction, value + trusted + 1e-14 * abs(value), level)) is None:
            return Descent(w, iteration, gain <= trusted)
        is_stuck = previous / 4 < gain < least or (abs(direction) <= 1e-15 * abs(w)).all()
        w, value, gradient = found
        if gain <= tolerance * scale or is_stuck:
            return Descent(w, iteration, True)
        previous = gain
    return Descent(w, iteration, False)


def _search(
    term: Term, w: np.ndarray, direction: np.ndarray, highest: float, level: float
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """A point on a ray whose slope is within `level` of 0, or else the last that falls, with its value and gradient.

    Slopes guide the search, because they keep their digits long after differences of values have lost theirs.
    """
    length, short, long, best = 1.0, 0.0, math.inf, None
    for _ in range(_TRIALS):
        point = w + length * direction
        slope, value = math.inf, term.value(point)
        if -math.inf < value <= highest:
            gradient = term.gradient(point)
            slope = float(gradient @ direction)
        if abs(slope) <= level:
            return point, value, gradient
        if slope < 0:
            short, best = length, (point, value, gradient)
        else:
            long = length
        if long - short <= 1e-12 * short or short > 1e6:
            break
        middle = (short + long) / 2 if long < 1e3 * short else math.sqrt(short) * math.sqrt(long)
        length = 2 * length if long == math.inf else middle if short else long * min(0.5, 100 * long)
    return best
