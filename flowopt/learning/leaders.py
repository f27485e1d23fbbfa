"""The leaders: the minimizers of the losses so far, with or without a penalty."""

from __future__ import annotations

import numpy as np

from flowopt.learning.errors import NoMinimizerError
from flowopt.learning.minimizer.limits import Limits
from flowopt.learning.minimizer.linear import is_linear, unpenalized
from flowopt.learning.minimizer.minimizer import Minimizer
from flowopt.model.data import DataRoutines
from flowopt.model.problem import Problem
from flowopt.progress import progress


def leaders(problem: Problem, rows: DataRoutines, limits: Limits, weights: np.ndarray) -> np.ndarray:
    """For k = 1, ..., n, the minimizer of the first k losses plus `weights[k - 1] * psi`: (n, d).

    The weights are all positive or all 0. Psi breaks ties.
    """
    count, d = len(weights), len(limits.low)
    if not count:
        return np.empty((0, d))
    w = _of_linear_losses(rows, limits, weights) if is_linear(rows) else np.full((count, d), np.nan)
    if len(unknown := np.flatnonzero(~np.isfinite(w).all(axis=1))):
        minimize = Minimizer(problem, weights[-1] / count)
        with progress("following the leader", count) as report:
            for k in unknown.tolist():
                near = w[k - 1] if k else None
                # A loss that is already least at the leader does not move it.
                if k and weights[k] == weights[k - 1] and not rows.gradients(w[k - 1], k).any():
                    w[k] = near
                    continue
                try:
                    w[k] = minimize(rows.subset(slice(k + 1)), weights[k] / (k + 1), near)
                except NoMinimizerError as error:
                    advice = "" if weights[k] else " The rule 'ftrl' adds such a penalty."
                    raise NoMinimizerError(f"There is no leader after round {k + 1}. {error}{advice}") from None
                report(k + 1)
    return w


def _of_linear_losses(rows: DataRoutines, limits: Limits, weights: np.ndarray) -> np.ndarray:
    slopes = rows.gradients(np.zeros(len(limits.low)), slice(len(weights)))
    sums = slopes.cumsum(axis=0)
    if weights[0]:
        return limits.mirror(-sums / weights[:, None])
    # Losses that cancel, as 0.1 + 0.2 - 0.3 does, are a tie.
    sums[abs(sums) <= 1e-15 * abs(slopes).cumsum(axis=0)] = 0
    return unpenalized(limits, sums)
