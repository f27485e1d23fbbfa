"""The record of an online game, and its regret."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from flowopt.arrays import read_only
from flowopt.learning.empirical import erm
from flowopt.learning.errors import ConvergenceError
from flowopt.model.data import DataRoutines
from flowopt.model.problem import Problem
from flowopt.stored import Stored


class Play(Stored):
    """What an online rule played. All that needs the best fixed point is computed when first asked for.

    Attributes
    ----------
    rule : str
    w : ndarray (m, d)
        The point played in each round. It is NaN from where a run broke down.
    losses : ndarray (m,)
        The loss of each round's row at its point.
    average : ndarray (d,)
        The mean of the points played: the answer of the online-to-batch conversion.
    """

    def __init__(self, problem: Problem, rule: str, w: np.ndarray) -> None:
        self.problem, self.rule, self.w = problem, rule, read_only(w)
        self.losses = read_only(self._rows.losses(w))
        self.average = read_only(w.mean(axis=0))

    @cached_property
    def best(self) -> np.ndarray:
        """The best fixed point (d,) in hindsight, over the constraint."""
        try:
            return read_only(erm(self.problem))
        except (ValueError, ConvergenceError) as error:
            raise type(error)(
                f"Regret is measured against the best fixed point, and none was found. {error} "
                "For the regret against a point of your own, use .regrets_against(point)."
            ) from None

    @property
    def regret(self) -> float:
        """The average regret: the mean of the losses, less that of the best fixed point."""
        return float(self.regrets[-1])

    @cached_property
    def regrets(self) -> np.ndarray:
        """The average regret (m,) after each round, against the point that is best over all the rounds."""
        return read_only(self._regrets(self.best))

    def regrets_against(self, point: Any) -> np.ndarray:
        """The average regret (m,) after each round, against any fixed point (d,) of the constraint."""
        points = self.problem._starts(point, "point")
        if points.batch:
            raise ValueError(f"point must be one point, but has the batch shape {points.batch}.")
        return self._regrets(points.rows[0])

    def plot(self, ax: Any = None) -> Any:
        """Draw the average regret against the round. Pass the result as `ax` to add another rule."""
        from flowopt.plot.regret import regret_curve

        return regret_curve(self.rule, self.regrets, ax)

    def __repr__(self) -> str:
        try:
            regret = f"average regret {self.regret:.4g}"
        except (ValueError, ConvergenceError):
            regret = "no best fixed point"
        rounds, d = self.w.shape
        return f"<Play of {self.rule}: {rounds:,} rounds in R^{d}, mean loss {self.losses.mean():.4g}, {regret}>"

    @property
    def _rows(self) -> DataRoutines:
        rows = self.problem.objective._routines
        assert isinstance(rows, DataRoutines)
        return rows

    def _regrets(self, point: np.ndarray) -> np.ndarray:
        return (self.losses - self._rows.losses(point)).cumsum() / np.arange(1, len(self.w) + 1)
