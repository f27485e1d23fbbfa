"""What a problem is at many points at once. Nothing here raises for a point that is outside its domain."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from flowopt.kernels.blocks import Layout
from flowopt.model.constrained import ConstrainedSpace
from flowopt.model.constraints import Affine, Simplex
from flowopt.model.intersections import PerBlock, box_of, parts_of
from flowopt.model.points import Points
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem


def is_simplex(problem: Problem) -> bool:
    return parts_of(problem.constraint) == (Simplex(),)


def simplex_sizes(problem: Problem) -> list[int]:
    """The lengths of the blocks, if each is on a simplex of its own."""
    constraint = problem.constraint
    if isinstance(constraint, PerBlock) and [*constraint.values()] == [Simplex()] * len(constraint.blocks):
        return [block.size for block in constraint.blocks]
    return []


def is_descent(problem: Problem) -> bool:
    """Whether the flow descends an objective. That of an `Operator` or a `Game` need not."""
    return problem.objective._routines.is_gradient


def freedom(problem: Problem, d: int) -> int:
    """How many of the d coordinates the equalities and symmetry leave free."""
    return int((problem._coordinates.twins(d) >= np.arange(d)).sum()) - len(problem._space.equalities(d)[1])


def equalities(problem: Problem, d: int) -> tuple[np.ndarray, np.ndarray]:
    """The independent equalities A w = b of the constraint and of symmetry, as a dense A (k, d) and b (k,)."""
    (a, b), coordinates = problem._space.equalities(d), problem._coordinates
    symmetry = coordinates.symmetry(d).toarray() if coordinates.symmetric else np.empty((0, d))
    return np.vstack([a if isinstance(a, np.ndarray) else a.toarray(), symmetry]), np.append(b, np.zeros(len(symmetry)))


@lru_cache(maxsize=1)
def relaxed(problem: Problem, d: int) -> Problem:
    """The problem without its inequalities. Until a flow meets one of them, it is the same in both."""
    if not problem._space.has_inequalities:
        return problem
    a, b = problem._space.equalities(d)
    return Problem(problem.geometry, problem.objective, Affine(a, b) if len(b) else None)


def mirror_images(problem: Problem, w: np.ndarray) -> np.ndarray:
    """The potential's gradients at some points (..., d)."""
    assert isinstance(problem.geometry, Potential)
    return problem.geometry._gradients_at(w)


def preimages(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """The points (count, d) that have some mirror images, or NaN."""
    geometry = problem.geometry
    assert isinstance(geometry, Potential)
    return geometry._evaluate(geometry._routines.inverse, theta.shape[1], theta)


def values(problem: Problem, w: np.ndarray) -> np.ndarray:
    """The objective at some points (..., d)."""
    objective, found = problem.objective, np.full(w.shape[:-1], np.nan)
    is_point = _are_finite(w)
    found[is_point] = objective._values_at(w[is_point])
    return found


def in_domain(problem: Problem, w: np.ndarray) -> np.ndarray:
    """Whether the geometry and the objective are both defined at some points (count, d)."""
    inside = _are_finite(w)
    for model in (problem.geometry, problem.objective):
        if model.domain.conditions:
            inside[inside] = model.contains(w.compress(inside, axis=0))
    return inside


def is_feasible(problem: Problem, w: np.ndarray) -> np.ndarray:
    """Whether some points (count, d) are in the domain and meet the inequalities."""
    inside = in_domain(problem, w)
    if problem.constraint is not None:
        inside[inside] = meets_inequalities(problem, w.compress(inside, axis=0))
    return inside


def can_start(problem: Problem, w: np.ndarray) -> np.ndarray:
    """Whether some points (count, d) are feasible, and not on an edge where the geometry is infinite."""
    can = is_feasible(problem, w)
    if isinstance(problem.geometry, Potential):
        can &= np.isfinite(mirror_images(problem, w)).all(axis=1)
    return can


def meets_inequalities(problem: Problem, w: np.ndarray) -> np.ndarray:
    """Whether some points (count, d) of the domain meet the constraint, leaving aside its equalities."""
    space = problem._space
    if not isinstance(space, ConstrainedSpace):
        return np.ones(len(w), bool)
    if (box := box_of(space.parts)) is not None:
        return np.asarray(box.contains(w))
    return np.ones(len(w), bool) if isinstance(space.parts[0], Affine) else space.contains(w)


def nearest_feasible(problem: Problem, w: np.ndarray) -> np.ndarray:
    """The projection of a point (d,) on the constraint, in the problem's own geometry."""
    space, points = problem._space, Points(w, problem._coordinates, "the start")
    if not isinstance(space, ConstrainedSpace) or space.contains(points.rows)[0]:
        return w
    if isinstance(problem.geometry, Potential):
        return np.asarray(space.project(points)[0])
    projected = w.copy()
    if project := space.project_step(Layout(len(w))):
        project(1, projected, w.copy())
    return projected


def _are_finite(w: np.ndarray) -> np.ndarray:
    """Which points (..., d) are. Usually all are, which is far quicker to see than a reduction along each."""
    is_finite = np.isfinite(w)
    return np.ones(w.shape[:-1], bool) if is_finite.all() else np.asarray(is_finite.all(axis=-1))
