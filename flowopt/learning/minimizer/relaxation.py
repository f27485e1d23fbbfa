"""A problem as the limit of smooth, unconstrained ones, whose softness falls from 1 to 0."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flowopt.learning.minimizer.hessian import Hessian
from flowopt.learning.minimizer.limits import Limits
from flowopt.learning.minimizer.rounded import barriers, count_kinks, fit_widths, rounded
from flowopt.learning.minimizer.terms import Compiled, Sum, Term, Tether
from flowopt.learning.minimizer.walls import Ceiling, Planes, Sides
from flowopt.model.routines import Smooth

# The tether's stiffness at softness 1, as a share of the objective's curvature.
_TETHER = 1e-4


class Scales(NamedTuple):
    """The problem's own units, measured at one point. Nothing else in the search has any."""

    value: float
    # (d,): how far each coordinate must move to change the objective by `value`.
    lengths: np.ndarray
    # (d,): the objective's typical slopes, and those of its kinks alone.
    rates: np.ndarray
    jumps: np.ndarray
    # The widths of the kinks at softness 1: those of the objective, of psi, and of the constraint's measure.
    widths: tuple[np.ndarray, np.ndarray, np.ndarray]
    # How much the constraint's measure varies.
    measure: float
    # The rounded objective's curvature, which weighs a move by what it does to the objective.
    bend: Hessian

    def share(self, w: np.ndarray) -> float:
        """How small a point is beside the lengths, which an outlier or a constant inflates. At most 1."""
        return min(max(float((abs(w) / self.lengths).max()), 1e-10), 1.0)


@dataclass(frozen=True)
class Relaxation:
    """`objective + penalty * psi` within limits and within both domains."""

    objective: Smooth
    psi: Smooth
    penalty: float
    limits: Limits
    # A point (d,) strictly inside both domains.
    origin: np.ndarray
    # Scales from a similar problem, which then need not be measured again.
    known: Scales | None = None
    # More equalities: a matrix and its target.
    held: tuple[np.ndarray, np.ndarray] | None = None
    # The change of value that sets the scales. By default, the size of the value at the origin.
    height: float | None = None
    # How much the value varies within the rounding of a point near the origin, if that is known.
    rounding: float = 0.0
    # Whether it is not convex, so that a path must keep near its start.
    is_local: bool = False

    @cached_property
    def exact(self) -> Sum:
        return Sum(self.rounded(np.empty(0), np.empty(0)))

    @cached_property
    def has_kinks(self) -> bool:
        return bool(count_kinks(self.objective) or (self.penalty and count_kinks(self.psi)))

    @cached_property
    def is_sharp(self) -> bool:
        """Whether softness changes more than the tether."""
        return self.has_kinks or len(self.at(1.0, self.origin).terms) > len(self.exact.terms) + 1

    def rounded(self, widths: np.ndarray, psi_widths: np.ndarray) -> list[Compiled]:
        d = len(self.origin)
        penalty = [rounded(self.psi, psi_widths, d, self.penalty)] if self.penalty else []
        return [rounded(self.objective, widths, d), *penalty]

    def at(self, softness: float, anchor: np.ndarray) -> Sum:
        """Kinks are rounded, edges repel, the constraint gives way, and a tether pulls towards `anchor`."""
        scales, limits, d = self.scales, self.limits, len(anchor)
        own, of_psi, of_measure = (softness * widths for widths in scales.widths)
        push, give = softness * scales.value, softness / scales.value
        terms: list[Term] = [
            *self.rounded(own, of_psi),
            *barriers([self.objective, self.psi], d, push),
            Tether(anchor, _TETHER * push / scales.lengths**2),
            *(Planes(matrix, target, give * spread) for matrix, target, spread in self._equalities),
        ]
        if len(coordinate := limits.sides[0]):
            terms.append(Sides(*limits.sides, scales.lengths[coordinate], give, push))
        if limits.measure is not None:
            measure = rounded(limits.measure, of_measure, d)
            terms.append(Ceiling(measure, limits.bound, give * scales.measure**2, push))
        return Sum(terms)

    @cached_property
    def _equalities(self) -> list[tuple[Any, np.ndarray, np.ndarray]]:
        """Matrices, their targets, and the squares by which their rows vary."""
        given = filter(None, [self.limits.equalities, self.held])
        return [(matrix, target, (matrix * matrix) @ self.scales.lengths**2) for matrix, target in given]

    @cached_property
    def scales(self) -> Scales:
        if self.known is not None:
            return self.known
        w, limits = self.origin, self.limits
        slope = abs(np.nan_to_num(self.exact.gradient(w), posinf=0, neginf=0))
        value = float(abs(self.exact.value(w)) + slope @ abs(w) or slope @ np.nan_to_num(limits.reach, posinf=1) or 1)
        value = self.height or value
        own = fit_widths(self.objective, w, value)
        of_psi = fit_widths(self.psi, w, value / self.penalty) if self.penalty else np.empty(0)
        smooth = Sum(self.rounded(own, of_psi))
        bend = smooth.hessian(w)
        diagonal = bend.entries_on_diagonal()
        rate = abs(smooth.gradient(w)) + np.sqrt(value) * np.sqrt(abs(diagonal))
        of_kinks = diagonal - np.nan_to_num(self.exact.hessian(w).entries_on_diagonal()) if self.has_kinks else 0 * w
        is_measured = (rate > 0) & (rate < np.inf)
        jumps = np.where(is_measured, np.fmin(rate, np.sqrt(value) * np.sqrt(abs(of_kinks))), 0)
        unmeasured = value / rate[is_measured].min() if self.height and is_measured.any() else 1.0
        lengths = np.minimum(np.where(is_measured, value / rate, unmeasured), limits.reach)
        if limits.equalities is not None and limits.equalities[1].any() and w.any():
            # Equalities tie a coordinate that costs little to the others.
            lengths = np.minimum(lengths, 10 * abs(w).sum())
        of_measure, variation = np.empty(0), 1.0
        if limits.measure is not None:
            variation = abs(limits.bound) + abs(Compiled(limits.measure, len(w)).value(w)) or 1.0
            of_measure = fit_widths(limits.measure, w, variation / 4)
        return Scales(value, lengths, rate, jumps, (own, of_psi, of_measure), variation, bend)
