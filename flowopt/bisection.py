"""Bisection on a test that has no slope, for many points at once."""

from collections.abc import Callable

import numpy as np


def bisect(
    is_inside: Callable[[np.ndarray], np.ndarray], good: np.ndarray, bad: np.ndarray, halvings: int
) -> np.ndarray:
    """The last points (count, k) that pass the test on the ways from `good` ones to `bad` ones."""
    for _ in range(halvings):
        middle = (good + bad) / 2
        passes = is_inside(middle)[:, None]
        good, bad = np.where(passes, middle, good), np.where(passes, bad, middle)
    return good
