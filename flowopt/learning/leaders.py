"""The leaders: the minimizers of the losses so far, with or without a penalty."""

from __future__ import annotations

import numpy as np

from flowopt.learning.errors import NoMinimizerError
from flowopt.learning.minimizer.feasible import FeasibleSet
from flowopt.learning.minimizer.functions import is_linear
from flowopt.learning.minimizer.minimizer import Minimizer
from flowopt.model.data import DataRoutines
from flowopt.model.problem import Problem
from flowopt.progress import progress

# Weights of the objective against psi that stand for no penalty at all.
_HEAVY, _HEAVIER = 2.0**20, 2.0**27


def leaders(problem: Problem, rows: DataRoutines, feasible: FeasibleSet, weights: np.ndarray) -> np.ndarray:
    """For k = 1, ..., n, the minimizer of the first k losses plus `weights[k - 1] * psi`: (n, d).

    The weights are all positive or all 0. Psi breaks ties.
    """
    count, d = len(weights), len(feasible.low)
    if not count:
        return np.empty((0, d))
    w = _of_linear_losses(rows, feasible, weights) if is_linear(rows) else np.full((count, d), np.nan)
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


def _of_linear_losses(rows: DataRoutines, feasible: FeasibleSet, weights: np.ndarray) -> np.ndarray:
    slopes = rows.gradients(np.zeros(len(feasible.low)), slice(len(weights)))
    sums = slopes.cumsum(axis=0)
    if weights[0]:
        return feasible.mirror(-sums / weights[:, None])
    # Losses that cancel, as 0.1 + 0.2 - 0.3 does, are a tie.
    sums[abs(sums) <= 1e-15 * abs(slopes).cumsum(axis=0)] = 0
    return _unpenalized(feasible, sums)


def _unpenalized(feasible: FeasibleSet, slopes: np.ndarray) -> np.ndarray:
    """The minimizers (count, d) of <slope, w> with the least psi, or NaN where they do not show.

    They are the limit of the mirror map along -slope, which it reaches, or nearly, at a finite distance.
    """
    if feasible.equalities is not None and len(feasible.equalities[1]) > 1:
        return np.full(slopes.shape, np.nan)  # So far out, several multipliers are slow to find.
    largest = abs(slopes).max(axis=1, keepdims=True)
    downhill = -slopes / np.where(largest, largest, 1)
    # A slope that is tiny beside another would seem to have had its effect, and so would one that psi outweighs.
    downhill[((downhill != 0) & (abs(downhill) < 1e-9)).any(axis=1)] = np.nan
    least = feasible.mirror(np.zeros((1, slopes.shape[1])))
    unit = max(1.0, np.nan_to_num(abs(feasible.dual(least)), posinf=0).max())
    near, far = (feasible.mirror(weight * unit * downhill) for weight in (_HEAVY, _HEAVIER))
    with np.errstate(invalid="ignore"):
        change = abs(far - near).max(axis=1, keepdims=True)
    size = np.fmin(*(abs(points).max(axis=1, keepdims=True) for points in (near, near - least)))
    # Where both are at the limit, the nearer has less rounding.
    return np.where(change < 1e-7 * size, near, np.where(change <= 1e-5 * size, far, np.nan))
