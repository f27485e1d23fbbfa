"""The optimality conditions at a point: which constraints hold it, and how far it is from being a minimizer."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.kernels.batch import Binder
from flowopt.kernels.blocks import Layout
from flowopt.memory import require_memory
from flowopt.model.problem import Problem
from flowopt.solvers.norm import Norm
from flowopt.studies.edges import nearest_edges

# Relative to the point, a distance from a face that counts as none. The same goes for a multiplier.
_NEGLIGIBLE = 1e-9


def at_point(bind: Binder, w: np.ndarray) -> Any:
    """A routine of the point `w` (d,) and perhaps of one more vector, as a function of that vector."""
    routine = bind(Layout(len(w)))

    def evaluate(u: np.ndarray = w) -> np.ndarray:
        out = np.full(len(w), np.nan)
        routine(1, out, w, np.ascontiguousarray(u, float))
        return out

    return evaluate


class Optimality:
    """The conditions at a point `w` (d,) within the constraint, whose coordinates are of the order of `scale`.

    Attributes
    ----------
    free : (d,)
        Which coordinates no face or edge holds with a positive multiplier.
    normals : (k, d)
        The gradients of the equalities, and of the curved inequality if its `multiplier` is positive.
    force : (d,)
        The objective's gradient with their multipliers added.
    residual : (d,)
        What of that force nothing opposes.
    error : float
        The largest residual, relative to the gradients nearby.
    """

    def __init__(self, problem: Problem, w: np.ndarray, scale: float) -> None:
        d, objective = len(w), problem.objective.routines
        self.problem, self.w, self.scale = problem, w, scale
        self.region = region = problem.space.region(d)
        self.hessian = at_point(objective.product, w)
        g = at_point(objective.gradient, w)()
        bending = np.abs(self.hessian(np.random.default_rng(0).uniform(0.5, 1, d) * np.maximum(abs(w), scale * (w == 0))))
        self.unit = float(np.abs(g).max() + bending.max(where=np.isfinite(bending), initial=0))

        edge, inward = nearest_edges(problem.geometry, w)
        floor, ceiling = region.bounds[:2] if region.bounds else (-np.inf, np.inf)
        reach = _NEGLIGIBLE * scale
        self.on_face = (w - floor <= reach) | (ceiling - w <= reach)
        self.on_edge = np.abs(w - edge) <= reach
        is_low, is_high = (
            (gap <= reach) | (self.on_edge & (inward == sign)) for gap, sign in ((w - floor, 1), (ceiling - w, -1))
        )
        level = region.level
        on_level = level is not None and at_point(level.measure.value, w)()[0] >= level.bound - _NEGLIGIBLE * (
            abs(level.bound) or 1
        )
        # At the corners of a ball, the curvature is infinite.
        power = level.measure.p if level and on_level and isinstance(level.measure, Norm) else 2
        on_corner = (power < 2) & (np.abs(w) <= reach) & ~(is_low | is_high)
        inner = ~(is_low | is_high | on_corner)

        self.normals, self.multiplier = np.zeros((0, d)), 0.0
        if region.rows is not None:
            require_memory(4.0 * region.rows.count * d, "The equalities as a dense matrix", "Use fewer.")
            self.normals = _dense(region.rows.matrix)
        elif level and on_level:
            self.normals = at_point(level.measure.gradient, w + 1e-300 * (1 * is_low - is_high))()[None]
        multipliers = np.linalg.lstsq(self.normals[:, inner].T, -g[inner])[0]
        if on_level:
            if multipliers[0] * np.abs(self.normals[0, inner]).max(initial=0) > _NEGLIGIBLE * self.unit:
                self.multiplier = float(multipliers[0])
            else:
                self.normals, multipliers, on_corner = self.normals[:0], multipliers[:0], on_corner & False
        self.force = force = g + multipliers @ self.normals
        self.is_curved = self.multiplier > 0 and power != 1

        self.residual = np.where((is_low & (force > 0)) | (is_high & (force < 0)), 0.0, force)
        if power == 1 and self.multiplier:
            slack = self.multiplier * np.abs(self.normals).max()
            self.residual[on_corner] = np.maximum(np.abs(force[on_corner]) - slack, 0)
        self.error = float(np.abs(self.residual).max() / (self.unit or 1))
        is_pressed = (is_low | is_high) & (np.abs(force) > _NEGLIGIBLE * self.unit)
        self.free = ~(is_pressed | on_corner | (is_low & is_high))

    def curving(self, sign: float) -> Any:
        """The product with Hess F, plus `sign` times the multiplier times the Hessian of the curved face."""
        if not (self.is_curved and self.region.level):
            return self.hessian
        face = at_point(self.region.level.measure.product, self.w)
        return lambda u: self.hessian(u) + sign * self.multiplier * face(u)

    @property
    def is_on_kink(self) -> bool:
        """Whether the objective's gradient jumps here, along the free coordinates."""
        objective = self.problem.objective.routines
        if not objective.has_kinks:
            return False
        direction = self.scale * self.free * np.random.default_rng(0).uniform(0.5, 1, len(self.w))

        def jump(length: float) -> float:
            ahead, behind = (at_point(objective.gradient, self.w + x * direction)() for x in (length, -length))
            return float(np.abs(ahead - behind).max())

        return jump(1e-9) > max(0.5 * jump(1e-7), 1e-6 * self.unit)


def _dense(matrix: Any) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
