"""The KKT conditions at a point: which constraints are active, and how far it is from a minimizer."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from flowopt.arrays import generic_weights
from flowopt.kernels.batch import Binder
from flowopt.kernels.blocks import Layout
from flowopt.memory import require_memory
from flowopt.model.kinks import Kinks
from flowopt.model.pointwise import Pointwise
from flowopt.model.problem import Problem
from flowopt.model.region import nearest_edges
from flowopt.solvers.norm import PNorm

# Relative to its size, a distance from a face that counts as none. The same goes for a multiplier.
_NEGLIGIBLE = 1e-9
# A coordinate's size says how it is rounded, and not how far it can move. So only this share of it counts.
SIZE_SHARE = 1e-4


def at_point(bind: Binder, w: np.ndarray) -> Any:
    """A routine of the point `w` (d,) and perhaps of one more vector, as a function of that vector."""
    return partial(Pointwise(bind(Layout(len(w))), len(w)), w)


class Optimality:
    """The conditions at a point `w` (d,) within the constraint, with coordinates of about the size `scale`.

    With the objective's `kinks` in single coordinates, those hold the point as faces do.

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

    def __init__(self, problem: Problem, w: np.ndarray, scale: float, kinks: Kinks | None = None) -> None:
        objective = problem.objective._routines
        self.problem, self.w, self.scale, self.kinks = problem, w, scale, kinks
        self.region, self.hessian = problem._space.region(len(w)), at_point(objective.product, w)
        edge, inward = nearest_edges(problem.geometry, w)
        floor, ceiling = self.region.bounds[:2] if self.region.bounds else (-np.inf, np.inf)
        # The origin has no size of its own.
        at_origin = (np.abs(w) <= _NEGLIGIBLE * scale) | (np.abs(w).max() < 1e-3 * scale)
        self.sizes = np.where(at_origin, np.minimum(scale, ceiling - floor), SIZE_SHARE * np.abs(w))
        reach = _NEGLIGIBLE * self.sizes
        g, slack = at_point(objective.gradient, w)(), np.zeros(len(w))
        if kinks and (on_kink := (np.abs(kinks.places - w) <= reach).any(axis=0)).any():
            # The subdifferential is g give or take the slack.
            ahead, behind = (at_point(objective.gradient, w + side * reach * on_kink)() for side in (2, -2))
            g, slack = (ahead + behind) / 2, on_kink * (ahead - behind) / 2
        self.gradient, is_stuck = g, slack > 0
        bending = np.nan_to_num(np.abs(self.hessian(self.sizes * generic_weights(len(w)))), posinf=0)
        # Each coordinate has its own unit of force, unless a constraint passes forces between them.
        is_coupled = self.region.rows is not None or self.region.level
        self.unit = float(np.abs(g).max() + bending.max())
        units = self.unit if is_coupled else np.abs(g) + bending + _NEGLIGIBLE * np.abs(g).max()

        self.on_face, self.on_edge = np.minimum(w - floor, ceiling - w) <= reach, np.abs(w - edge) <= reach
        is_low = (w - floor <= reach) | (self.on_edge & (inward > 0))
        is_high = (ceiling - w <= reach) | (self.on_edge & (inward < 0))
        side, is_fixed = 1.0 * is_low - is_high, is_low & is_high

        self.normals, power = self._normals(side)
        # At the corners of a ball, the curvature is infinite.
        on_corner = (power < 2) & (np.abs(w) <= reach) & (side == 0)
        multipliers = _multipliers(self.normals, g, side, on_corner | is_fixed | is_stuck, self.unit)
        self.multiplier = 0.0
        if self.region.level and len(multipliers):
            if multipliers[0] * np.abs(self.normals).max() > _NEGLIGIBLE * self.unit:
                self.multiplier = float(multipliers[0])
            else:
                self.normals, multipliers, on_corner = self.normals[:0], multipliers[:0], on_corner & False
        self.force = g + multipliers @ self.normals
        self.is_on_curved_face = self.multiplier > 0 and power != 1

        if power == 1 and self.multiplier:
            slack += on_corner * self.multiplier * np.abs(self.normals).max()
        self.residual = np.where((side * self.force > 0) | is_fixed, 0.0, self.force - self.force.clip(-slack, slack))
        self.error = float(np.abs(self.residual).max() / (self.unit or 1))
        self.free = ~((side * self.force > (_NEGLIGIBLE + 10 * self.error) * units) | on_corner | is_fixed | is_stuck)

    def _normals(self, side: np.ndarray) -> tuple[np.ndarray, float]:
        """The gradients (k, d) of the equalities or of a level that is reached, and a ball's p or else 2."""
        rows, _, level = self.region
        if rows is not None:
            require_memory(4.0 * rows.count * rows.d, "The equalities as a dense matrix", "Use fewer.")
            return rows.matrix if isinstance(rows.matrix, np.ndarray) else rows.matrix.toarray(), 2
        if level and level.bound - at_point(level.measure.value, self.w)()[0] <= _NEGLIGIBLE * (abs(level.bound) or 1):
            normal = at_point(level.measure.gradient, self.w + 1e-300 * side)()
            return normal[None], level.measure.p if isinstance(level.measure, PNorm) else 2
        return np.zeros((0, len(self.w))), 2

    def lagrangian_hessian(self, sign: float) -> Any:
        """The product with the Lagrangian's Hessian. What a step takes implicitly counts with a `sign`: the curved
        face, and the terms with kinks."""
        terms = []
        if self.is_on_curved_face and self.region.level:
            terms.append((sign * self.multiplier, at_point(self.region.level.measure.product, self.w)))
        if self.kinks:
            terms.append((sign - 1, at_point(self.kinks.kinked.product, self.w)))
        return lambda u: sum((weight * product(u) for weight, product in terms), self.hessian(u))

    @property
    def is_held(self) -> bool:
        """Whether any constraint or edge takes a direction away."""
        return bool(len(self.normals)) or not self.free.all()

    @property
    def is_on_kink(self) -> bool:
        """Whether the objective's gradient jumps here, along the free coordinates."""
        objective = self.problem.objective._routines
        if not objective.has_kinks:
            return False
        direction = self.sizes * self.free * generic_weights(len(self.w))

        def jump(length: float) -> float:
            ahead, behind = (at_point(objective.gradient, self.w + x * direction)() for x in (length, -length))
            return float(np.abs(ahead - behind).max())

        # At the origin the sizes are a guess, so a far shorter length is tried too.
        return any(jump(length) > max(0.5 * jump(100 * length), 1e3 * length * self.unit) for length in (1e-9, 1e-30))


def _multipliers(normals: np.ndarray, g: np.ndarray, side: np.ndarray, is_held: np.ndarray, unit: float) -> np.ndarray:
    """Those (k,) that balance `g` between the bounds. `side` is 1 on a lower bound and -1 on an upper one."""
    inner, bound = (side == 0) & ~is_held, side != 0
    if not (np.isfinite(g).all() and np.isfinite(normals).all()):
        return np.zeros(len(normals))
    found, _, rank, _ = np.linalg.lstsq(normals[:, inner].T, -g[inner])
    if rank == len(normals) or not (bound.any() and unit):
        return found
    from scipy.optimize import linprog
    from scipy.sparse import eye_array, hstack

    # At a vertex they are not unique. Choose ones that press the most coordinates against their bounds.
    spare = np.linalg.eigh(normals[:, inner] @ normals[:, inner].T)[1][:, : len(normals) - rank].T
    count = int(bound.sum())
    shift = linprog(
        np.append(np.zeros(len(spare)), -np.ones(count)),
        hstack([-(spare @ normals * side)[:, bound].T, eye_array(count)]),
        ((g + found @ normals) * side)[bound] / unit,
        bounds=[(None, None)] * len(spare) + [(0, 1e-4)] * count,
    ).x
    return found if shift is None else found + unit * shift[: len(spare)] @ spare
