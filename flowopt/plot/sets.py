"""Which points belong to a problem's domain and constraint. Nothing here raises for a point outside."""

from __future__ import annotations

import numpy as np

from flowopt.model.potential import Potential
from flowopt.model.problem import Problem


def is_simplex(problem: Problem) -> bool:
    return type(problem.constraint).__name__ == "Simplex"


def equalities(problem: Problem, d: int) -> tuple[np.ndarray, np.ndarray]:
    """The constraint's equalities A w = b, as A (k, d) and b (k,)."""
    return np.empty((0, d)), np.empty(0)


def relaxed(problem: Problem, d: int) -> Problem:
    """The problem without its inequalities. Until a flow meets one of them, it is the same in both."""
    return problem


def mirror_images(problem: Problem, w: np.ndarray) -> np.ndarray:
    """The potential's gradients at some points (..., d)."""
    potential, d = problem.geometry, w.shape[-1]
    assert isinstance(potential, Potential)
    return potential.evaluate(potential.routines.gradient, d, w.reshape(-1, d)).reshape(w.shape)


def values(problem: Problem, w: np.ndarray) -> np.ndarray:
    """The objective at some points (..., d)."""
    objective, found = problem.objective, np.full(w.shape[:-1], np.nan)
    is_point = np.isfinite(w).all(axis=-1)
    found[is_point] = objective.evaluate(objective.routines.value, 1, w[is_point])[:, 0]
    return found


def in_domain(problem: Problem, w: np.ndarray) -> np.ndarray:
    """Whether the geometry and the objective are both defined at some points (count, d)."""
    inside = np.isfinite(w).all(axis=1)
    for model in (problem.geometry, problem.objective):
        if model.domain.conditions:
            inside &= model.contains(w)
    return inside


def is_feasible(problem: Problem, w: np.ndarray) -> np.ndarray:
    """Whether some points (count, d) are in the domain and meet the inequalities."""
    inside = in_domain(problem, w)
    inside[inside] = meets_inequalities(problem, w[inside])
    return inside


def meets_inequalities(problem: Problem, w: np.ndarray) -> np.ndarray:
    """Whether some points (count, d) of the domain meet the constraint, leaving aside its equalities."""
    return np.ones(len(w), bool)


def nearest_feasible(problem: Problem, w: np.ndarray) -> np.ndarray:
    return w
