"""A problem as the limit of smooth, unconstrained ones, as a parameter `mu` falls from 1 to 0.

Kinks are smoothed, the domains have logarithmic barriers, and the constraint is a penalty, so that no search needs a
feasible start or an interior. A proximal term gives even a flat or unbounded problem one minimizer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import null_space

from flowopt.learning.minimizer.feasible import FeasibleSet
from flowopt.learning.minimizer.functions import Function, Linear, Sum
from flowopt.learning.minimizer.newton import LARGEST_DENSE, Hessian, Iterate

# The proximal term's weight at mu = 1, as a share of the objective's curvature.
PROXIMAL = 1e-4


@dataclass(frozen=True)
class Subproblem:
    """A smooth function, plus a proximal term about `anchor`, plus the penalties of a constraint.

    An equality c = 0 costs c^2 / (2 delta), and an inequality as in `_penalty`. Delta is the dual regularization.
    """

    smooth: Sum
    anchor: np.ndarray
    proximal: np.ndarray
    # The weight of the inequalities' barriers.
    barrier: float = 0.0
    # (matrix, target, delta) for each system of equalities.
    equalities: Sequence[tuple[Any, np.ndarray, np.ndarray]] = ()
    # (coordinate, sign, bound, length, delta). Beyond its length, a bound attracts more than it repels.
    bounds: tuple[np.ndarray, ...] = ()
    # (measure, bound, delta)
    level: tuple[Function, float, float] | None = None
    # The active set, as a mask. These coordinates do not move.
    active: np.ndarray | bool = False

    def __call__(self, w: np.ndarray) -> Iterate:
        gradient, diagonal, grams = self.proximal * (move := w - self.anchor), self.proximal, []
        value = self.smooth.value(w) + gradient @ move / 2
        for matrix, target, delta in self.equalities:
            multipliers = (excess := matrix @ w - target) / delta
            value, gradient = value + multipliers @ excess / 2, gradient + multipliers @ matrix
            grams.append((matrix, 1 / delta))
        if self.bounds:
            coordinate, sign, bound, length, delta = self.bounds
            cost, multipliers, curvatures = _penalty(sign * (w[coordinate] - bound), delta, self.barrier)
            value += cost + self.barrier * ((sign / length) @ w[coordinate])
            gradient = gradient + np.bincount(coordinate, sign * (self.barrier / length - multipliers), len(w))
            diagonal = diagonal + np.bincount(coordinate, curvatures, len(w))
        if self.level:
            measure, most, own = self.level
            cost, multipliers, curvatures = _penalty(np.array([most - measure.value(w)]), own, self.barrier)
            normal = measure.gradient(w) if np.isfinite(cost) else w * np.nan
            value, gradient = value + cost, gradient + multipliers * normal
            grams.append((normal[None], curvatures))

        def full_gradient() -> np.ndarray:
            total = self.smooth.gradient(w) + gradient
            total[self.active] = 0
            return total

        def hessian() -> Hessian:
            total = self.smooth.hessian(w).plus(Hessian(diagonal, tuple(grams)))
            total.diagonal[self.active] = 1e300
            return total.plus(measure.hessian(w, multipliers[0])) if self.level else total

        return Iterate(w, float(value), full_gradient, hessian)


def _penalty(c: np.ndarray, delta: Any, barrier: float) -> tuple[float, np.ndarray, np.ndarray]:
    """For c >= 0: the least of (c - s)^2 / (2 delta) - barrier log(s), its KKT multipliers and curvatures."""
    larger = (abs(c) + np.sqrt(c**2 + 4 * delta * barrier)) / 2
    s = np.where(c > 0, larger, delta * barrier / larger)
    multipliers = barrier / s
    return (delta * multipliers**2 / 2 - barrier * np.log(s)).sum(), multipliers, 1 / (delta + s / multipliers)


class Scales(NamedTuple):
    """The problem's own units, measured at one point. Nothing else in the search has any."""

    value: float
    # (d,): how far each coordinate must move to change the objective by `value`.
    lengths: np.ndarray
    # (d,): the objective's typical slopes, and those of its kinks alone.
    rates: np.ndarray
    jumps: np.ndarray
    # The widths of the kinks at mu = 1: those of the objective, of psi, and of the constraint's measure.
    widths: tuple[np.ndarray, np.ndarray, np.ndarray]
    # How much the constraint's measure varies.
    measure: float
    # The smoothed objective's curvature, which weighs a move by what it does to the objective.
    hessian: Hessian

    def share(self, w: np.ndarray) -> float:
        """How small a point is beside the lengths, which an outlier or a constant inflates. At most 1."""
        return min(max(float((abs(w) / self.lengths).max()), 1e-10), 1.0)


@dataclass(frozen=True)
class Relaxation:
    """`objective + penalty * psi` within the constraint and within both domains."""

    objective: Function
    psi: Function
    penalty: float
    feasible: FeasibleSet
    # A point (d,) strictly inside both domains.
    origin: np.ndarray
    # Scales from a similar problem, which then need not be measured again.
    known: Scales | None = None
    # More equalities: a matrix and its target.
    fixed: tuple[np.ndarray, np.ndarray] | None = None
    # The change of value that sets the scales. By default, the size of the value at the origin.
    height: float | None = None
    # How much the value varies within the rounding of a point near the origin, if that is known.
    rounding: float = 0.0
    # Whether it is not convex, so that a path must keep near its start.
    is_local: bool = False
    # The equalities times their multipliers, which is 0 on the constraint.
    lagrange: Linear | None = None

    @cached_property
    def exact(self) -> Sum:
        return Sum((1, self.objective), (self.penalty, self.psi), (1, self.lagrange))

    @cached_property
    def has_kinks(self) -> bool:
        return bool(self.objective.kinks or (self.penalty and self.psi.kinks))

    @cached_property
    def needs_continuation(self) -> bool:
        """Whether mu changes more than the proximal term."""
        has_penalties = self._equalities or len(self.feasible.sides[0]) or self.feasible.measure
        return bool(self.has_kinks or has_penalties or self.objective.barrier or self.psi.barrier)

    def smoothed(self, widths: np.ndarray, psi_widths: np.ndarray, barrier: float = 0.0) -> Sum:
        terms = (1, self.objective.smoothed(widths)), (self.penalty, self.psi.smoothed(psi_widths))
        return Sum(*terms, (1, self.lagrange), (barrier, self.objective.barrier), (barrier, self.psi.barrier))

    def lagrangian(self, w: np.ndarray) -> Relaxation | None:
        """The same problem without the slope that the equalities take up at `w`, if that hides a far gentler one."""
        free = np.minimum(w - self.feasible.low, self.feasible.high - w) > 1e-14 * abs(w).max()
        if self.feasible.equalities is None or self.has_kinks or len(w) > LARGEST_DENSE or not free.any():
            return None
        plain, normals = self.exact, self.feasible.normals
        gradient, hessian = plain.gradient(w)[free], plain.hessian(w).dense()[np.ix_(free, free)]
        if not np.isfinite(hessian + gradient).all():
            return None
        along, size = null_space(normals[free].T), abs(gradient).max()
        curvature = np.linalg.eigvalsh(along.T @ hessian @ along).min(initial=np.inf)
        residual = abs(gradient @ along).max(initial=0) / size
        # With no curvature and no slope along the equalities, all that would be left is rounding.
        has_more = curvature > 1e-12 * hessian.max() or residual > 1e-13
        if not (has_more and residual < 1e-6 and curvature * abs(w).max() < 1e-3 * size):
            return None
        slope = normals @ np.linalg.lstsq(normals[free], -gradient)[0]
        return replace(self, known=self.scales, lagrange=Linear(slope, w))

    def at(self, mu: float, anchor: np.ndarray) -> Subproblem:
        scales, feasible, measure = self.scales, self.feasible, self.feasible.measure
        own, of_psi, of_measure = (mu * widths for widths in scales.widths)
        barrier, delta, lengths = mu * scales.value, mu / scales.value, scales.lengths[feasible.sides[0]]
        return Subproblem(
            self.smoothed(own, of_psi, barrier),
            anchor,
            PROXIMAL * barrier / scales.lengths**2,
            barrier,
            [(matrix, target, delta * spread) for matrix, target, spread in self._equalities],
            (*feasible.sides, lengths, delta * lengths**2) if len(lengths) else (),
            (measure.smoothed(of_measure), feasible.bound, delta * scales.measure**2) if measure else None,
        )

    @cached_property
    def _equalities(self) -> list[tuple[Any, np.ndarray, np.ndarray]]:
        """Matrices, their targets, and the squares by which their rows vary."""
        given = filter(None, [self.feasible.equalities, self.fixed])
        return [(matrix, target, (matrix * matrix) @ self.scales.lengths**2) for matrix, target in given]

    @cached_property
    def scales(self) -> Scales:
        if self.known is not None:
            return self.known
        w, feasible = self.origin, self.feasible
        slope = abs(np.nan_to_num(self.exact.gradient(w), posinf=0, neginf=0))
        value = float(abs(self.exact.value(w)) + slope @ abs(w) or slope @ np.nan_to_num(feasible.reach, posinf=1) or 1)
        value = self.height or value
        own = self.objective.fit_widths(w, value)
        of_psi = self.psi.fit_widths(w, value / self.penalty) if self.penalty else np.empty(0)
        smooth = self.smoothed(own, of_psi)
        hessian = smooth.hessian(w)
        diagonal = hessian.full_diagonal()
        rate = abs(smooth.gradient(w)) + np.sqrt(value) * np.sqrt(abs(diagonal))
        of_kinks = diagonal - np.nan_to_num(self.exact.hessian(w).full_diagonal()) if self.has_kinks else 0 * w
        is_measured = (rate > 0) & (rate < np.inf)
        jumps = np.where(is_measured, np.fmin(rate, np.sqrt(value) * np.sqrt(abs(of_kinks))), 0)
        unmeasured = value / rate[is_measured].min() if self.height and is_measured.any() else 1.0
        lengths = np.minimum(np.where(is_measured, value / rate, unmeasured), feasible.reach)
        if feasible.equalities is not None and feasible.equalities[1].any() and w.any():
            # Equalities tie a coordinate that costs little to the others.
            lengths = np.minimum(lengths, 10 * abs(w).sum())
        of_measure, variation = np.empty(0), 1.0
        if feasible.measure is not None:
            variation = abs(feasible.bound) + abs(feasible.measure.value(w)) or 1.0
            of_measure = feasible.measure.fit_widths(w, variation / 4)
        return Scales(value, lengths, rate, jumps, (own, of_psi, of_measure), variation, hessian)
