"""The test that every inverse must pass: round trips from both sides, and silence outside the range.

A point that float64 confirms needs nothing more. Any other is judged in high precision.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import Matrix, Vector
from flowopt.symbolic.domains.chart import Chart, show
from flowopt.symbolic.evaluate import axis_lengths
from flowopt.symbolic.formula import DIMENSION, Values
from flowopt.symbolic.inverse.components import Component, Inverse
from flowopt.symbolic.terms import affine
from flowopt.symbolic.trees import switching_nodes, trigger

DIGITS = 100
_TOLERANCE = 1e-11
# An inverse with a matrix rests on a second matrix, which is its inverse only to rounding.
_MATRIX_TOLERANCE = 1e-7
_LARGEST_DUAL = 1e30
# Far below float64's resolution, and far above that of `DIGITS`.
_TINY = 1e-40
# High precision takes this many elements in all, from the points that float64 leaves open.
_MOST_ELEMENTS = 1000
_MOST_DIRECTIONS = 12
FEW_ELEMENTS = 3
_MOST_CORNERS = 24
_OFFSETS = np.array([0.0, *(sign * size for size in (1e-7, 1e-2, 0.7, 30) for sign in (1, -1))])
_SIZES = np.array([sign * size for size in (1e-9, 1e-3, 0.3, 0.9, 1.3, 2, 3.5, 5, 7, 20, 1e3, 1e9) for sign in (1, -1)])


class Verifier:
    """A component's gradient at sample points, of which the first is central."""

    def __init__(self, component: Component, chart: Chart, points: np.ndarray) -> None:
        self.component, self.chart = component, chart
        self.has_matrix = any(isinstance(s, Matrix) for entry in component.gradient for s in entry.free_symbols)
        special = np.vstack(
            [
                np.outer([0.0, 1.0, -1.0], np.ones(chart.dimension)),
                _around_breakpoints(component.gradient, component.variables, chart, points[0]),
            ]
        )
        points = np.vstack([points, special[chart.satisfies(component.conditions, special)]])
        thetas = self.chart.table(component.gradient, points)
        usable = (abs(thetas) < _LARGEST_DUAL * np.fmax(1, abs(thetas[0]))).all(axis=1)
        self.points, self.thetas = points[usable], thetas[usable]

    def fault(self, inverse: Inverse) -> str | None:
        """What shows the inverse to be wrong, or None."""
        return self.fault_inside(inverse) or self.fault_outside(inverse)

    @np.errstate(all="ignore")
    def fault_inside(self, inverse: Inverse) -> str | None:
        """The same, within the gradient's range."""
        points = self.points[~self._round_trips(inverse, self.points, None)[0]]
        if len(points):
            points = subsampled(points, points.size)
            returned, thetas = self._round_trips(inverse, points, None if self.has_matrix else DIGITS)
            points, thetas = points[~returned], thetas[~returned]
        if len(points):
            # Where the gradient has saturated, no precision brings the point back. A little way in, it must.
            nudged = thetas + _TINY * (self.thetas[0] - thetas)
            solves = self._solves(inverse, nudged, None if self.has_matrix else DIGITS)[0]
            if not solves.all():
                k = int(solves.argmin())
                return f"at {self.chart.describe(points[k])}, {self._outcome(inverse, thetas[k])}"
        # A narrowed domain's image need not be convex, so there a result may lie outside the domain.
        unsolved = self._unsolved(inverse, convex_combinations(self.thetas), excuse_domain=self.chart.dimension > 1)
        return self._outcome(inverse, unsolved[0]) + ", whose gradient is not that" if len(unsolved) else None

    @np.errstate(all="ignore")
    def fault_outside(self, inverse: Inverse) -> str | None:
        """The same, for any dual point: a result that is not caught must be right."""
        corners = _around_breakpoints(
            (*inverse.expressions, *inverse.conditions), self.component.duals, self.chart, self.thetas[0]
        )
        unsolved = self._unsolved(inverse, np.vstack([_anywhere(self.thetas), corners]), excuse_all=True)
        return self._outcome(inverse, unsolved[0]) + ", whose gradient is not that" if len(unsolved) else None

    def at_duals(self, expressions: Sequence[sp.Expr], thetas: np.ndarray, digits: int | None = None) -> np.ndarray:
        """`Chart.table` for expressions in the dual variables."""
        return self.chart.table(expressions, thetas, digits, self.component.duals)

    def _round_trips(self, inverse: Inverse, points: np.ndarray, digits: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Whether each point comes back, and its gradient."""
        thetas = self.chart.table(self.component.gradient, points, digits)
        back, allowed = self._apply(inverse, thetas, digits)
        return allowed & self._agree(back, points, _TINY if digits else 0), thetas

    def _apply(self, inverse: Inverse, thetas: np.ndarray, digits: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The primal points, and whether each is finite and meets the inverse's conditions."""
        values = self.at_duals((*inverse.expressions, *inverse.conditions), thetas, digits)
        points, conditions = np.split(values, [self.chart.dimension], axis=1)
        return points, _all(abs(points) < np.inf) & _all(conditions >= 0)

    def _solves(self, inverse: Inverse, thetas: np.ndarray, digits: int | None) -> tuple[np.ndarray, ...]:
        """Whether each dual point's result is right, is allowed by the inverse, and is in the domain."""
        points, allowed = self._apply(inverse, thetas, digits)
        values = self.chart.table((*self.component.gradient, *self.component.conditions), points, digits)
        slopes, gaps = np.split(values, [self.chart.dimension], axis=1)
        inside = _all(gaps >= 0)
        right = self._agree(slopes, thetas, 1e-3 * _TOLERANCE * abs(self.thetas[0]))
        if digits:
            # On the edge to all digits, the gradient tells nothing.
            right |= ~_all(abs(gaps) > _TINY**2)
            if (unclear := allowed & inside & ~right).any():
                right[unclear] = self._is_subgradient(points[unclear], thetas[unclear])
        return allowed & inside & right, allowed, inside

    def _unsolved(
        self, inverse: Inverse, thetas: np.ndarray, *, excuse_domain: bool = False, excuse_all: bool = False
    ) -> np.ndarray:
        for digits in (None,) if self.has_matrix else (None, DIGITS):
            if len(thetas := subsampled(thetas, thetas.size) if digits else thetas):
                right, allowed, inside = self._solves(inverse, thetas, digits)
                excused = ~(allowed & inside) if excuse_all else allowed & ~inside & excuse_domain
                thetas = thetas[~(right | excused)]
        return thetas

    def _is_subgradient(self, points: np.ndarray, thetas: np.ndarray) -> np.ndarray:
        """Whether theta lies between the slopes just below and just above each point, as it may at a kink."""
        dimension = self.chart.dimension
        directions = np.eye(dimension) if dimension <= _MOST_DIRECTIONS else np.ones((1, dimension))
        reach = _TINY * np.where(points == 0, 1, abs(points))
        between_slopes = np.ones(len(points), dtype=bool)
        for direction in (*directions, *-directions):
            slopes = self.chart.table(self.component.gradient, points + reach * direction, DIGITS)
            between_slopes &= _all(~((thetas - slopes) * direction > _TOLERANCE * abs(thetas)))
        return between_slopes

    def _agree(self, found: np.ndarray, wanted: np.ndarray, floor: Any) -> np.ndarray:
        if self.has_matrix:
            return _all(abs(found - wanted) <= _MATRIX_TOLERANCE * (1 + abs(wanted).max(axis=1, keepdims=True)))
        return _all(abs(found - wanted) <= _TOLERANCE * abs(wanted) + floor)

    def _outcome(self, inverse: Inverse, theta: np.ndarray) -> str:
        theta = theta.astype(float)
        point = self.at_duals(inverse.expressions, theta[None])[0]
        return f"for the dual point {show(theta)} it gives {show(point)}"


def subsampled(rows: np.ndarray, elements: int) -> np.ndarray:
    """As many of the rows as high precision has time for."""
    return rows[:: 1 + elements // _MOST_ELEMENTS]


def _all(truths: np.ndarray) -> np.ndarray:
    return np.asarray(truths.astype(bool).all(axis=1))


def few_elements(values: Values) -> Values:
    """The values of a smaller problem like this one, which keeps the extreme elements of each array."""
    if any(isinstance(symbol, Matrix) for symbol in values) or axis_lengths(values).get(DIMENSION, 0) <= FEW_ELEMENTS:
        return values
    arrays = {s: value for s, value in values.items() if isinstance(s, Vector) and s.axis == DIMENSION}
    kept = {int(k) for a in arrays.values() for k in (a.argmin(), a.argmax(), abs(a).argmin())}
    indices = sorted(kept.union(range(FEW_ELEMENTS - len(kept) + 1) if kept else range(FEW_ELEMENTS)))
    return {**values, DIMENSION: len(indices), **{symbol: a[indices] for symbol, a in arrays.items()}}


def _around_breakpoints(
    expressions: Sequence[sp.Expr], symbols: Sequence[sp.Symbol], chart: Chart, center: np.ndarray
) -> np.ndarray:
    """Points at and on both sides of each place where the expressions change their formula: (n, d)."""
    rows = [np.empty((0, len(center)))]
    at = chart.at(center[None])
    for switch in switching_nodes(sp.Tuple(*expressions), *symbols)[:_MOST_CORNERS]:
        own = (level := trigger(switch)).free_symbols.intersection(symbols)
        if len(own) != 1 or (line := affine(level, symbol := own.pop())) is None:
            continue
        corner = np.ravel(at(-line[1] / line[0]))
        points = np.tile(center, (len(_OFFSETS), 1))
        columns = slice(None) if chart.is_vector else [symbols.index(symbol)]
        points[:, columns] = corner + _OFFSETS[:, None] * np.where(corner == 0, 1, abs(corner))
        rows.append(points)
    return np.vstack(rows)


def convex_combinations(thetas: np.ndarray) -> np.ndarray:
    """Dual points well inside the convex hull of the given ones, of which the first is central."""
    # Beside a far larger point, the center's share would be lost to rounding.
    thetas = thetas[abs(thetas).max(axis=1) <= 1e9 * abs(thetas[0]).max() + 1e3]
    rows = [0.6 * thetas[1:] + 0.4 * thetas[0], 0.3 * thetas[1:-1] + 0.6 * thetas[2:] + 0.1 * thetas[0]]
    if thetas.shape[1] == 1:
        rows.append(np.array([[v] for v in (-1.0, 0.0, 1.0) if thetas.min() + 0.01 < v < thetas.max() - 0.01]))
    return np.vstack([row.reshape(-1, thetas.shape[1]) for row in rows])


def _anywhere(thetas: np.ndarray) -> np.ndarray:
    """Dual points of all sizes and signs, and mirror images of the given ones in the edges of their range."""
    center, dimension = thetas[0], thetas.shape[1]
    mirrored = [2 * edge - thetas[::2] for edge in (thetas.min(axis=0), thetas.max(axis=0))]
    whole = np.vstack([np.tile(_SIZES[:, None], dimension), -thetas[::2], 2 * thetas[1::2] - center, *mirrored])
    if dimension == 1:
        return whole
    # One coordinate at a time too, since one that is caught would hide another that is not.
    single = np.arange(len(whole))[:, None] // 2 % dimension == np.arange(dimension)
    return np.vstack([whole, np.where(single, whole, center)])
