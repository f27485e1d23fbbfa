"""Points where the gradient is zero only because a term has faded below the rounding of the others."""

from __future__ import annotations

import numpy as np

from flowopt.model.problem import Problem
from flowopt.model.routines import FormulaRoutines, hessians
from flowopt.symbolic.evaluate import evaluator_at
from flowopt.symbolic.features import FADED

_LARGEST = 200
_FLAT = 1e-14


def is_on_a_plateau(problem: Problem, w: np.ndarray) -> bool:
    """Whether the objective is flat in a direction along which such a term changes, so that the flow goes on."""
    objective, routines = problem.objective, problem.objective._routines
    if not (type(routines) is FormulaRoutines and routines.kernels.features.exponents and len(w) <= _LARGEST):
        return False
    if not routines.is_gradient:
        return False
    low, high = problem.geometry.bounds(len(w))
    length = 1e-6 * (np.abs(w).max() or 1.0)
    if problem.constraint is not None or np.minimum(w - low, high - w).min() < length:
        return False  # An edge may be what holds it.

    def exponents(points: np.ndarray) -> np.ndarray:
        evaluate = evaluator_at(objective._formula, objective._values, points)
        return np.column_stack([evaluate(u) for u in routines.kernels.features.exponents])

    (here,) = exponents(w[None])
    is_faded = (np.abs(here) > FADED) & np.isfinite(here)
    if not is_faded.any() or not np.isfinite(hessian := hessians(routines.product, w[None], in_lanes=False)[0]).all():
        return False
    scale = np.sqrt(np.abs(hessian.diagonal())) + 1e-100
    curvatures, directions = np.linalg.eigh(hessian / scale / scale[:, None])
    flat = directions.T[np.abs(curvatures) <= _FLAT] / scale
    moves = length * flat / np.abs(flat).max(axis=1, keepdims=True, initial=0)
    changes = exponents(w + moves) - here
    way, term = np.nonzero((np.abs(changes) > 1e-10 * np.abs(here)) & is_faded)
    # Where such a term is back, the objective differs, unless the direction is a symmetry as that of softmax is.
    back = -(here[term] / changes[way, term])[:, None] * moves[way]
    points = w + np.vstack([0 * w, back, 2 * back])
    values = objective._values_at(points)
    return not (np.abs(values - values[0]) <= _FLAT * (np.abs(values[0]) + np.abs(points).sum(axis=1))).all()
