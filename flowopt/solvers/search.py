"""Where to look next in a search along a line, over the whole range of the floats."""

import math
from typing import Any

import numpy as np

from flowopt.kernels.jit import inlined

EPSILON = 2.0**-52
HUGE = 1e308
# Enough for `next_length` to reach any float and to close a bracket on it.
TRIALS = 100


@inlined
def rank(x: float) -> int:
    """The position of a float among all floats."""
    bits: Any = np.float64(abs(x)).view(np.int64)
    return -bits if x < 0 else bits


@inlined
def unrank(position: int) -> float:
    return math.copysign(np.int64(abs(position)).view(np.float64), position)


@inlined
def between(below: float, above: float) -> float:
    """The float that halves the count of floats in an interval."""
    if below < 0.0 < above:
        return 0.0
    return unrank(rank(below) + (rank(above) - rank(below)) // 2)


@inlined
def next_length(short: float, long: float) -> float:
    """The next trial of a search that began at 1, with the bracket (0, inf). If none is left, `short`."""
    if long == math.inf:
        return min(short * max(2.0, short), HUGE)
    if short == 0.0 and long > 1e-150:
        return long * min(0.5, long)
    return between(short, long)
