"""Bisection and Newton's method in NumPy, for many points at once."""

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


def newton(
    linearize: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]],
    points: np.ndarray,
    iterations: int,
    tolerance: float = 0.0,
    rise: float = 1.0,
) -> np.ndarray:
    """Where damped steps from some points (count, k) lead: to roots, or as close to them as they can come.

    `linearize(points, rows)` gives the sizes of the residuals and Newton's steps, for the rows that are unsolved.
    A step is shortened if it multiplies that size by `rise` or more.
    """
    best, moves, rows = points.copy(), np.zeros(points.shape), np.arange(len(points))
    least, damping = np.full(len(points), np.inf), np.ones(len(points))
    for _ in range(iterations):
        errors, steps = linearize(points := best[rows] + damping[rows, None] * moves[rows], rows)
        better = rows[is_better := errors < rise * least[rows]]
        best[better], least[better] = points[is_better], errors[is_better]
        moves[better] = np.nan_to_num(steps[is_better], posinf=0, neginf=0)
        damping[rows] = np.where(is_better, 1.0, damping[rows] / 4)
        is_moving = (abs(damping[:, None] * moves) > 1e-15 * abs(best)).any(axis=1) & (damping > 1e-3)
        if not len(rows := np.flatnonzero(is_moving & (least > tolerance))):
            break
    return best
