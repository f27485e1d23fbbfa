"""The KKT conditions at a point, and the refinement of a rounded minimizer until they hold."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from flowopt.arrays import generic_weights
from flowopt.dynamics.names import as_scheme
from flowopt.kernels.batch import Binder
from flowopt.kernels.blocks import Layout
from flowopt.memory import require_memory
from flowopt.model.constraints import Affine, Box
from flowopt.model.intersections import parts_of
from flowopt.model.kinks import Kinks
from flowopt.model.points import Points, first_broken
from flowopt.model.pointwise import Pointwise
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.region import nearest_edges
from flowopt.potentials import euclidean
from flowopt.solvers.norm import PNorm
from flowopt.studies.orbits.stepmap import StepMap

# Relative to its size, a distance from a face that counts as none. The same goes for a multiplier.
_NEGLIGIBLE = 1e-9
# A coordinate's size says how it is rounded, and not how far it can move. So only this share of it counts.
_SIZE_SHARE = 1e-4
# How far a minimizer may be off: what rounding to three digits, or to three decimals, can do.
_DIGITS, _DECIMALS = 6e-3, 6e-4
# The relative residuals at which refining stops, and beyond which it has failed.
_EXACT, _ACCEPTED = 1e-11, 1e-7 / _SIZE_SHARE


def at_point(bind: Binder, w: np.ndarray) -> Any:
    """A routine of the point `w` (d,) and perhaps of one more vector, as a function of that vector."""
    return partial(Pointwise(bind(Layout(len(w))), len(w)), w)


class KKT:
    """The conditions at a point `w` (d,) within the constraint, with coordinates of about the size `scale`.

    With the objective's `kinks` in single coordinates, those hold the point as faces do.

    Attributes
    ----------
    free : (d,)
        Which coordinates no face or edge holds with a positive multiplier.
    normals : (k, d)
        The gradients of the equalities, and of the curved inequality if its `multiplier` is positive.
    lagrangian_gradient : (d,)
        The objective's gradient with their multipliers added.
    residual : (d,)
        What is left of that after the multipliers of the bounds, and the best subgradient at a kink.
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
        self.sizes = np.where(at_origin, np.minimum(scale, ceiling - floor), _SIZE_SHARE * np.abs(w))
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
        self.lagrangian_gradient = force = g + multipliers @ self.normals
        self.is_on_curved_face = self.multiplier > 0 and power != 1

        if power == 1 and self.multiplier:
            slack += on_corner * self.multiplier * np.abs(self.normals).max()
        self.residual = np.where((side * force > 0) | is_fixed, 0.0, force - force.clip(-slack, slack))
        self.error = float(np.abs(self.residual).max() / (self.unit or 1))
        self.free = ~((side * force > (_NEGLIGIBLE + 10 * self.error) * units) | on_corner | is_fixed | is_stuck)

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
    def is_constrained(self) -> bool:
        """Whether any constraint or edge is active, and so takes a direction away."""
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


def refined(problem: Problem, points: Points, row: int, kinks: Kinks | None) -> KKT:
    """The conditions at the minimizer that a row stands for."""
    given, violation = points.rows[row].copy(), _violation(problem, points, row)
    first = KKT(problem, given, float(np.abs(given).max()) or 1.0, kinks)
    best = None if violation or math.isnan(first.error) else first
    tolerance = _DIGITS * np.abs(given) + _DECIMALS * max(first.scale, 1)
    candidates = takewhile(lambda w: (np.abs(w - given) <= tolerance).all(), _proximal_points(first))
    while (best is None or best.error > _EXACT) and (w := next(candidates, None)) is not None:
        found = KKT(problem, w, first.scale, kinks)
        if found.error < (best.error if best else math.inf):
            best = found
    if best is None and violation:
        raise violation
    if best and best.is_on_kink:
        raise ValueError(
            f"{points.describe(row)}, which is on a kink of the objective. There is no critical step: "
            "explicit schemes jitter around a kink at every step size. Use proximal_gradient, or a schedule."
        )
    if best is None or best.error > _ACCEPTED:
        shown = np.array2string(first.residual, formatter={"float": "{:.3g}".format}, threshold=8)
        is_gradient = problem.objective._routines.is_gradient
        what = "a minimizer" if is_gradient else "an equilibrium"
        how = "flow(problem, w0, t=inf)" if is_gradient else "run(problem, 'mirror_prox', ...)"
        raise ValueError(
            f"{points.describe(row)}, which is not {what}: the residual of the optimality conditions is "
            f"{shown}. Find one with {how}.final."
        )
    return best


def _proximal_points(start: KKT) -> Iterator[np.ndarray]:
    """The points that ever longer proximal steps lead to."""
    problem, given = start.problem, start.w
    edge, inward = nearest_edges(problem.geometry, given)
    inside = np.where(inward * (given - edge) > 0, given, edge + inward * 1e-8 * start.sizes)
    if not isinstance(problem.geometry, Potential):
        # Any potential leads to the same minimizers, if it is kept to the metric's domain.
        parts = [*parts_of(problem.constraint)]
        if all(isinstance(part, Affine) for part in parts):
            parts.append(Box(*problem.geometry.bounds(len(given))))
        problem = Problem(euclidean(), problem.objective, parts)
    stepmap = StepMap.starting_at(
        problem, as_scheme("proximal_point"), Points(inside, problem._coordinates, "minimizer")
    )
    # A run from a state starts by projecting it, which a rounded point needs.
    states = stepmap.state0
    usual = _SIZE_SHARE * (np.abs(states).max() or 1.0) / (start.unit if 0 < start.unit < math.inf else 1)
    for step in usual * np.geomspace(1e-2, 1e18, 21):
        if not first_broken(moved := stepmap.after(states, np.array([step]), 3)):
            yield stepmap.points(states := moved)[0]


def _violation(problem: Problem, points: Points, row: int) -> ValueError | None:
    """Why a row is outside a domain or the constraint, if it is."""
    try:
        problem._starts(points.rows[row], points.name)
    except ValueError as error:
        return error
    return None
