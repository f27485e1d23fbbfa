"""Checks of the arguments that flows and schemes share."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from flowopt.model.data import DataRoutines
from flowopt.model.points import as_floats
from flowopt.model.problem import Problem

# For `save`: keep the last point alone.
LAST_ONLY = 0
SAVE_LESS = "Pass save='last', or save=n to keep every n-th point."


def require_gradient(model: Any, purpose: str) -> None:
    """Raise if a model is an `Operator` or a `Game`."""
    if not getattr(model._routines, "is_gradient", True):
        raise ValueError(
            f"{purpose}, and the field of this {type(model).__name__} is not a gradient. Give an Objective."
        )


def require_problem(problem: Any) -> Problem:
    if not isinstance(problem, Problem):
        raise TypeError(
            f"The first argument must be a Problem, not a {type(problem).__name__}. "
            "Make one with Problem(potential, objective)."
        )
    return problem


def require_rows(problem: Problem, reason: str) -> DataRoutines:
    """The objective's data, which are needed for the given reason."""
    if not isinstance(rows := require_problem(problem).objective._routines, DataRoutines):
        raise ValueError(
            f"{reason}, but there are no rows without data, and this objective has none. "
            "Write it as the loss of one row, as in Objective('(dot(x, w) - y)^2', data={'x': X, 'y': y})."
        )
    return rows


def one_start(problem: Problem, w0: Any) -> np.ndarray:
    """A single start (d,), where a batch will not do."""
    starts = require_problem(problem)._starts(w0)
    if starts.batch:
        raise ValueError(f"w0 must be one point, not a batch of shape {starts.batch}. Take one start at a time.")
    return starts.rows[0]


def read_name(given: Any) -> str | None:
    if given is not None and not (isinstance(given, str) and given.strip()):
        raise ValueError(f"name must be some text, such as 'my run', not {given!r}.")
    return given


def plain_spelling(given: Any) -> str | None:
    """The name of a scheme or a rule as tables spell it: "Mirror descent" is "mirror_descent"."""
    return given.strip().lower().replace("-", "_").replace(" ", "_") if isinstance(given, str) else None


def whole_number(given: Any, name: str, least: int = 1) -> int:
    """A count, which may be written as a float such as 1e6."""
    is_real = isinstance(given, numbers.Real) and not isinstance(given, bool)
    if not (is_real and least <= given < np.inf and given == int(given)):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {given!r}.")
    if given >= 2**62:
        raise ValueError(f"{name} is too large to count to. Give a number below 2**62, which is about 4.6e18.")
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
