"""A problem's constraint, taken apart for its penalties, and the box that holds all of its points."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import require_problem
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.learning.minimizer.functions import Function
from flowopt.model.constrained import ConstrainedSpace
from flowopt.model.objective import Objective
from flowopt.model.pointwise import Pointwise
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.potentials import euclidean
from flowopt.solvers.convex import Bounds
from flowopt.solvers.norm import PNorm
from flowopt.solvers.projection import projection

# A sparse matrix with fewer entries than this, zeros included, is quicker as a dense one.
_SMALL = 10**5


def require_potential(problem: Problem) -> Potential:
    if not isinstance(psi := require_problem(problem).geometry, Potential):
        raise TypeError("Learning rules are defined by a potential, and a Metric has none. Give a Potential.")
    return psi


def require_dimension(problem: Problem) -> int:
    if (d := problem._coordinates.dimension) is None:
        raise ValueError("No array fixes the problem's dimension. Name the variables, or give erm a point as w0=.")
    return d


class FeasibleSet:
    """Where the minimizers of a problem in d coordinates may lie.

    Attributes
    ----------
    equalities : (matrix, target) or None
    sides : (coordinate, sign, bound), each of shape (n,)
        The finite bounds: `sign * (w[coordinate] - bound) >= 0`.
    measure, bound
        A function or None, and the most that it may be.
    is_strictly_convex : bool
        Whether there is a measure, and it is strictly convex.
    low, high, reach : (d,)
        The box of the constraint and of the domains, and how much a coordinate can vary.
    """

    def __init__(self, problem: Problem, d: int) -> None:
        self._psi, self._layout = require_potential(problem)._routines, Layout(d)
        self._space, self._region, self._rng = problem._space, problem._space.region(d), np.random.default_rng(0)
        rows, bounds, level = self._region
        self.equalities = None
        if rows is not None:
            self.equalities = (_dense(rows.matrix) if rows.count * d <= _SMALL else rows.matrix, rows.target)
        floor, ceiling = (np.full(d, -np.inf), np.full(d, np.inf)) if bounds is None else bounds[:2]
        ends = np.concatenate([floor, ceiling])
        finite = np.flatnonzero(np.isfinite(ends))
        self.sides = (finite % d, np.where(finite < d, 1.0, -1.0), ends[finite])

        (low, high), extent = problem.objective.bounds(d), self._psi.extent(d)
        self.low, self.high = np.max([floor, low, extent.low], 0), np.min([ceiling, high, extent.high], 0)
        self.reach = np.where(self.low < self.high, self.high - self.low, np.inf)

        self.measure = None if level is None else Function(self._psi, d)
        self.is_strictly_convex = level is not None
        self.bound = 1.0 if level is None else level.bound
        if level is not None and isinstance(ball := level.measure, PNorm):
            formula = "sum(w^2)/radius^2" if ball.p == 2 else "sum(abs(w/radius)^p)"
            self.measure = Function(Objective(formula, params={"radius": ball.radius, "p": ball.p})._routines, d)
            self.reach, self.is_strictly_convex = np.minimum(self.reach, ball.radius), ball.p > 1

    @property
    def is_bounded(self) -> bool:
        """Whether the set is plainly bounded, so that a convex objective has a minimizer in it."""
        rows = self.equalities and self.equalities[0]
        is_simplex = rows is not None and rows.shape[0] == 1 and rows.min() > 0 and np.isfinite(self.low).all()
        return bool(is_simplex or self.measure is not None or np.isfinite(self.reach).all())

    @property
    def is_box(self) -> bool:
        return self.equalities is None and self.measure is None

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Whether each of some points (count, d) is in the box and meets the constraint."""
        inside = ((self.low <= points) & (points <= self.high)).all(axis=1)
        return inside & self._space.contains(points) if isinstance(self._space, ConstrainedSpace) else inside

    def inside(self, w: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """A point (d,) if it is feasible, and otherwise one between the nearest that is and `origin`."""
        nearest = self.restore(w)
        return w if (nearest == w).all() else nearest + self._rng.random() ** 2 * (origin - nearest)

    def tangential(self, vectors: np.ndarray) -> np.ndarray:
        """The parts of vectors (..., d) that keep the equalities."""
        return vectors if self.equalities is None else vectors - vectors @ self.normals @ self.normals.T

    @cached_property
    def normals(self) -> np.ndarray:
        """Orthonormal columns (d, m) that span the equalities' rows."""
        assert self.equalities is not None
        return np.linalg.qr(_dense(self.equalities[0]).T)[0]

    def restore(self, w: np.ndarray) -> np.ndarray:
        """A point (d,) if it is feasible up to rounding, and otherwise the nearest that is."""
        matrix, target = self.equalities or (np.empty((0, len(w))), 0)
        meets_equalities = (abs(matrix @ w - target) <= 1e-14 * (abs(matrix) @ abs(w))).all()
        return w if meets_equalities and self.contains(w[None])[0] else self.nearest(w)

    def nearest(self, w: np.ndarray) -> np.ndarray:
        """The Euclidean projection, since a point may be on an edge where psi has no gradient."""
        if self.is_box:
            return np.clip(w, self.low, self.high)
        return self._projection(w)

    @cached_property
    def _projection(self) -> Pointwise:
        region = self._region._replace(bounds=Bounds(self.low, self.high))
        return Pointwise(projection(euclidean()._routines, region, self._layout), self._layout.d)

    def snap(self, w: np.ndarray, is_near: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A point (d,) with those coordinates put on 0 or on a bound that `is_near` marks for it."""
        for end in (np.clip(0.0, self.low, self.high), self.low, self.high):
            w = np.where(np.isfinite(end) & is_near(end), end, w)
        return w

    def mirror(self, theta: np.ndarray) -> np.ndarray:
        """The minimizers (count, d) of psi - <theta, w> over the constraint, with NaN where none is found."""
        return apply(self._space.mirror, self._layout, self._layout.d, theta)

    def project(self, w: np.ndarray) -> np.ndarray:
        """The Bregman projection of a point (d,), or NaN."""
        return self.mirror(self.dual(w[None]))[0] if self._space.has_constraint else w

    def dual(self, w: np.ndarray) -> np.ndarray:
        """Psi's gradients at some points (count, d)."""
        return apply(self._psi.gradient, self._layout, self._layout.d, w)


def _dense(matrix: Any) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
