"""Empirical risk minimization, and how much one row moves it."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.dynamics.arguments import require_rows
from flowopt.learning.errors import NoMinimizerError
from flowopt.learning.minimizer.minimizer import Minimizer
from flowopt.model.points import as_floats
from flowopt.model.problem import Problem
from flowopt.progress import progress


def erm(problem: Problem, penalty: float = 0.0, *, w0: Any = None) -> np.ndarray:
    """The minimizer of objective + penalty * psi, over the constraint and the closure of psi's domain.

    The objective may have kinks, such as those of the hinge loss or of an l1 term. Of several minimizers, the
    one with the least psi is returned.

    Parameters
    ----------
    problem : Problem
        With data or without.
    penalty : float
    w0 : array-like (d,), optional
        A start. It is needed if no array fixes d, and for an objective that is not convex: the result is then
        a local minimizer.

    Returns
    -------
    ndarray (d,)

    Raises
    ------
    NoMinimizerError
        If the objective keeps falling towards infinity.
    ConvergenceError
        If the search cannot show that it has ended at a minimizer.

    Examples
    --------
    >>> import flowopt as fo
    >>> erm(fo.Problem("x^2/2 + y^2/2", "abs(x + y - 2)")).round(9)
    array([1., 1.])
    """
    weight = _read_penalty(penalty)
    return Minimizer(problem, weight, w0)(problem.objective._routines, weight)


def stability(problem: Problem, penalty: float) -> float:
    """The leave-one-out stability of `erm` with this penalty, on the problem's own rows.

    It is the mean over the rows of f(w_without, z) - f(w, z), where w is `erm` on all m rows and w_without
    is `erm` with the same penalty on the m - 1 rows other than z. It is at most `bounds.rerm_stability`. In
    expectation, the risk of the rule on m - 1 rows is its training loss on m rows plus this stability.
    It is infinite if a row's loss is not finite at the point learned without it.
    """
    weight, rows = _read_penalty(penalty), require_rows(problem, "stability leaves out one row at a time")
    if rows.count < 2:
        raise ValueError("stability leaves out one row at a time, so it needs at least two.")
    minimize = Minimizer(problem, weight)
    w = minimize(rows, weight)
    without = np.empty((rows.count, len(w)))
    with progress("leaving one out", rows.count) as report:
        for i in range(rows.count):
            try:
                without[i] = minimize(rows.subset(np.arange(rows.count) != i), weight, near=w)
            except NoMinimizerError as error:
                raise NoMinimizerError(f"Row {i} cannot be left out. {error}") from None
            report(i + 1)
    changes = rows.losses(without) - rows.losses(w)
    return float(np.where(np.isnan(changes), np.inf, changes).mean())


def _read_penalty(penalty: Any) -> float:
    weight = as_floats(penalty, "penalty")
    if weight.ndim or not 0 <= weight < np.inf:
        raise ValueError(f"penalty must be one finite number that is not negative, not {penalty!r}.")
    return float(weight)
