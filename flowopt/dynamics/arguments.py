"""Checks of the arguments that flows and schemes share."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from flowopt.model.points import as_floats
from flowopt.model.problem import Problem

# For `save`: keep the last point alone.
LAST_ONLY = 0
SAVE_LESS = "Pass save='last', or save=n to keep every n-th point."


def require_problem(problem: Any) -> Problem:
    if not isinstance(problem, Problem):
        raise TypeError(
            f"The first argument must be a Problem, not a {type(problem).__name__}. "
            "Make one with Problem(potential, objective)."
        )
    return problem


def whole_number(given: Any, name: str, least: int = 1) -> int:
    """A count, which may be written as a float such as 1e6."""
    is_real = isinstance(given, numbers.Real) and not isinstance(given, bool)
    if not (is_real and least <= given < 2**62 and given == int(given)):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {given!r}.")
    return int(given)


def save_interval(save: Any) -> int:
    """Every how many points one is kept, or LAST_ONLY."""
    if not isinstance(save, str):
        return whole_number(save, "save, unless it is 'all' or 'last',")
    if save not in ("all", "last"):
        raise ValueError(f"save must be 'all', 'last' or a whole number, not {save!r}.")
    return 1 if save == "all" else LAST_ONLY


def positive_number(given: Any, name: str) -> float:
    if np.ndim(given) or not 0 < as_floats(given, name) < np.inf:
        raise ValueError(f"{name} must be one positive, finite number, not {given!r}.")
    return float(given)
