"""Linear objectives, whose minimizers are values of the compiled mirror map."""

from __future__ import annotations

import numpy as np

from flowopt.learning.minimizer.limits import Limits
from flowopt.model.data import DataRoutines
from flowopt.model.routines import FormulaRoutines, Smooth

# Weights of the objective against psi that stand for no penalty at all.
_HEAVY, _HEAVIER = 2.0**20, 2.0**27


def is_linear(objective: Smooth) -> bool:
    """Whether it is linear, with no edge to its domain."""
    if not isinstance(objective, FormulaRoutines) or objective.kernels.domain.conditions:
        return False
    if isinstance(objective, DataRoutines) and objective.kernels.conditions:
        return False
    return not any(slope.has(*objective.kernels.variables) for slope in objective.kernels.slopes)


def unpenalized(limits: Limits, slopes: np.ndarray) -> np.ndarray:
    """The minimizers (count, d) of <slope, w> with the least psi, or NaN where they do not show.

    They are the limit of the mirror map along -slope, which it reaches, or nearly, at a finite distance.
    """
    if limits.equalities is not None and len(limits.equalities[1]) > 1:
        return np.full(slopes.shape, np.nan)  # So far out, several multipliers are slow to find.
    largest = abs(slopes).max(axis=1, keepdims=True)
    downhill = -slopes / np.where(largest, largest, 1)
    # A slope that is tiny beside another would seem to have had its effect, and so would one that psi outweighs.
    downhill[((downhill != 0) & (abs(downhill) < 1e-9)).any(axis=1)] = np.nan
    least = limits.mirror(np.zeros((1, slopes.shape[1])))
    unit = max(1.0, np.nan_to_num(abs(limits.dual(least)), posinf=0).max())
    near, far = (limits.mirror(weight * unit * downhill) for weight in (_HEAVY, _HEAVIER))
    with np.errstate(invalid="ignore"):
        change = abs(far - near).max(axis=1, keepdims=True)
    size = np.fmin(*(abs(points).max(axis=1, keepdims=True) for points in (near, near - least)))
    # Where both are at the limit, the nearer has less rounding.
    return np.where(change < 1e-7 * size, near, np.where(change <= 1e-5 * size, far, np.nan))
