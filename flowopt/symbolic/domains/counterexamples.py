"""The search for a point that shows a formula not to be strictly convex.

float64 finds the suspects and mpmath confirms them. What cannot be confirmed is not held against the formula.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import Matrix
from flowopt.symbolic.domains.chart import show
from flowopt.symbolic.domains.curvature import ScaledHessian
from flowopt.symbolic.domains.sampling import Sampler
from flowopt.symbolic.domains.zeros import inner_arguments, switches

# Scaled curvatures beyond this are not due to rounding in float64.
_CLEAR = 1e-10
# Jumps below this share are the rounding of a formula's own decimal constants.
_JUMP = 1e-12
# The limits within which mpmath decides: the numbers' distance from 1, the variables and the data.
_DECADES = 60
_PRECISE_DIMENSION = 10
_PRECISE_ELEMENTS = 20_000
_MOST_POINTS = 500
_POINT_BUDGET = 2 * 10**6
_MOST_SWITCHES = 256
_MOST_ARGUMENTS = 24
_CONFIRMATIONS = 4


class CounterexampleSearch:
    """Searches an expression in a region. Each method yields descriptions of those it confirms."""

    def __init__(self, expression: sp.Expr, region: Sampler) -> None:
        self._expression = expression
        self._region = region
        self._chart = chart = region.chart
        fewest = 3 if chart.width < _POINT_BUDGET // 10 else 1
        self._count = int(np.clip(_POINT_BUDGET // (chart.dimension * chart.width), fewest, _MOST_POINTS))
        # A matrix of floats that is singular up to rounding counts as singular.
        has_matrix = any(isinstance(symbol, Matrix) for symbol in chart.values)
        self._is_small = chart.width <= _PRECISE_DIMENSION and not has_matrix

    @cached_property
    def _curvature(self) -> ScaledHessian:
        return ScaledHessian(self._expression, self._chart)

    @cached_property
    def _starts(self) -> np.ndarray:
        return self._region.spread(min(24, max(1, _POINT_BUDGET // (10 * self._chart.width))), decades=3)

    def counterexamples(self, switches: Sequence[sp.Expr], inner_arguments: Sequence[sp.Expr]) -> Iterator[str]:
        """Branches change at the zeros of `switches`, and narrow features lie at those of `inner_arguments`."""
        yield from self._not_real()
        switches = switches[:_MOST_SWITCHES]
        for switch in switches:
            yield from self._discontinuities(*self._crossings(switch))
        points = self._points([*switches, *inner_arguments][:_MOST_ARGUMENTS])
        least = self._curvature.least(points)
        if self._is_small and not self._curvature.is_constant:
            points, least = self._with_descents(points, least)
        yield from self._negative_curvatures(points, least)
        yield from self._zero_curvatures(points, least, switches)
        if self._is_small and self._chart.dimension > 1:
            yield from self._flat_planes()

    def suspects(
        self, feasible: Callable[[np.ndarray], np.ndarray], completed: Callable[..., np.ndarray]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Points and directions (d,) along which it seems not to be convex, for a caller that can confirm them.

        `feasible` moves points (n, d) to where they count, and `completed` is as for `ScaledHessian`.
        """
        elements = self._chart.dimension * self._chart.width
        self._count = int(np.clip(_POINT_BUDGET // (20 * elements), 16 if elements < 10**5 else 4, _MOST_POINTS // 4))
        kinks, places = (kind(self._expression, self._chart.variables) for kind in (switches, inner_arguments))
        for switch in kinks[:_MOST_SWITCHES]:
            before, after = self._crossings(switch)
            faults = np.flatnonzero(np.any(self._chord_faults(before, after), axis=0))
            chosen = faults[_evenly(len(faults), _CONFIRMATIONS)]
            yield from zip(feasible(before[chosen]), (after - before)[chosen], strict=True)
        curvature = ScaledHessian(self._expression, self._chart, completed)
        points = feasible(self._points([*dict.fromkeys(kinks + places)][:_MOST_ARGUMENTS], is_completed=True))
        least = curvature.least(points)
        order = least.argsort()[: np.count_nonzero(least < -1e-14)]
        for point in points[order[_evenly(len(order), 2 * _CONFIRMATIONS)]]:
            yield point, curvature.direction(point)

    def is_convex_across(self, separator: sp.Expr) -> bool:
        """Whether the zeros of `separator` are no obstacle, as at a removable singularity."""
        before, after = self._crossings(separator)
        is_finite = np.isfinite(self._chart.at(np.stack([before, after]))(self._expression)).all(axis=0)
        return is_finite.any() and not any(self._discontinuities(before, after))

    def _not_real(self) -> Iterator[str]:
        center = self._region.center
        # The center itself may be a removable singularity.
        beside = center + 1e-3 * (self._starts[0] - center)
        if np.isfinite(self._chart.at(np.stack([center, beside]))(self._expression)).any():
            return
        if self._curvature.elements <= _PRECISE_ELEMENTS:
            value = self._chart.at(center, 30)(self._expression)
            if value - value == 0:
                return
        yield f"it has no finite real value at {self._chart.describe(center)}"

    def _crossings(self, switch: sp.Expr) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of close points on the two sides of a zero."""
        zeros = self._chart.nearest_zeros(switch, self._starts, self._region.rng)
        ways = zeros - self._starts
        lengths = abs(ways).max(axis=1, keepdims=True)
        scales = np.minimum(lengths, 1) + abs(zeros * (ways != 0)).max(axis=1, keepdims=True)
        shares = [1e-10, 1e-7, 1e-4] if len(zeros) > 1 else [1e-7]
        steps = np.multiply.outer(shares, ways / lengths * scales)
        before, after = ((zeros + sign * steps).reshape(-1, self._chart.dimension) for sign in (-1, 1))
        inside = self._region.contains(before) & self._region.contains(after)
        return before[inside], after[inside]

    def _discontinuities(self, before: np.ndarray, after: np.ndarray) -> Iterator[str]:
        suspects = np.flatnonzero(np.any(self._chord_faults(before, after), axis=0))
        digits = 80 if self._curvature.elements <= _PRECISE_ELEMENTS else None
        for k in suspects[_evenly(len(suspects), _CONFIRMATIONS)]:
            jumps, bends = self._chord_faults(before[[k]], after[[k]], digits)
            if jumps[0] or bends[0]:
                place = self._chart.describe((before[k] + after[k]) / 2)
                yield f"it jumps at {place}" if jumps[0] else f"its slope drops at {place}"

    def _chord_faults(self, before: np.ndarray, after: np.ndarray, digits: int | None = None) -> list[np.ndarray]:
        """Whether the chord's slope is not between those at its ends, and whether these are out of order."""
        at = self._curvature.moving(np.stack([before, after]), after - before, digits)
        value, slope = at(self._expression), at(self._curvature.slope)
        slope_error = _JUMP * at.size(self._curvature.slope).sum(axis=0)
        error = _JUMP * at.size(self._expression).sum(axis=0) + slope_error
        rise = value[1] - value[0]
        jumps = (rise < slope.min(axis=0) - error) | (rise > slope.max(axis=0) + error)
        return [jumps, slope[1] < slope[0] - slope_error]

    def _points(self, inner_arguments: Sequence[sp.Expr], *, is_completed: bool = False) -> np.ndarray:
        region, rng, count = self._region, self._region.rng, self._count
        if self._curvature.is_constant and not (inner_arguments or is_completed):
            return self._starts[:1]
        groups = [
            region.spread(count - count // 5, decades=16 if count > 10 else 3),
            region.spread(count // 5, decades=100),
        ]
        share = max(count // 2 // max(len(inner_arguments), 1), min(count // 4, 100) if self._is_small else 0)
        for argument in inner_arguments if share else ():
            zeros = self._chart.nearest_zeros(argument, self._starts, rng)
            chosen = rng.integers(len(zeros), size=share)
            scales = rng.choice([-1, 1], share) * np.geomspace(1, 1e-12, share)
            offsets = scales[:, None] * (self._starts - zeros)[chosen]
            points = zeros[chosen] + offsets
            distinct = abs(offsets).max(axis=1) > 1e-13 * abs(points).max(axis=1)
            groups.append(points[distinct & region.contains(points)])
        return np.vstack(groups)

    def _with_descents(self, points: np.ndarray, least: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Adds the ends of random descents of the curvature, from its lowest point at each scale."""
        low = np.flatnonzero((least > _CLEAR) & (least < 0.1))
        if not len(low) or np.any(least < -1e-3):
            return points, least
        low = low[least[low].argsort()]
        scale = np.clip(np.round(2 * np.log10(abs(points[low]).max(axis=1))), -8, 8)
        seeds = low[np.unique(scale * np.sign(points[low, 0] + 0.0) + 100 * (scale < 0), return_index=True)[1]]
        best, lowest = points[seeds], least[seeds]
        rows = np.arange(len(seeds))
        for radius in 0.3 ** np.arange(1, 8):
            trials = best * (1 + radius * self._region.rng.standard_normal((8, *best.shape)))
            flat = trials.reshape(-1, best.shape[1])
            found = np.where(self._region.contains(flat), self._curvature.least(flat), np.inf)
            found = np.nan_to_num(found, nan=np.inf).reshape(8, -1)
            winner = found.argmin(axis=0)
            better = found[winner, rows] < lowest
            best[better], lowest[better] = trials[winner, rows][better], found[winner, rows][better]
        return np.vstack([points, best]), np.hstack([least, lowest])

    def _negative_curvatures(self, points: np.ndarray, least: np.ndarray) -> Iterator[str]:
        suspects = points[least < -_CLEAR]
        if len(suspects):
            decades = self._curvature.decades(suspects)
            # The most moderate make the best examples, but may all be due to one rounding fault.
            order = _moderate_first(decades)
            for k in order[_evenly(len(order), 2 * _CONFIRMATIONS)]:
                if self._curves_down(suspects[k], decades[k]):
                    yield self._described("curves downward", suspects[k])
        unclear = points[~(abs(least) > _CLEAR)]
        if self._is_small and len(unclear):
            decades = self._curvature.decades(unclear)
            order = decades.argsort()[: np.count_nonzero(decades < _DECADES)]
            for k in order[_evenly(len(order), _CONFIRMATIONS)]:
                if self._curvature.least_precisely(unclear[k], _digits(decades[k])) < 0:
                    yield self._described("curves downward", unclear[k])

    def _curves_down(self, point: np.ndarray, decades: float) -> bool:
        if self._is_small:
            return self._curvature.least_precisely(point, _digits(decades)) < 0
        digits = _digits(decades) if self._curvature.elements <= _PRECISE_ELEMENTS else None
        share = self._curvature.along(point, self._curvature.direction(point), digits)
        return share < -1e-14 if digits else share < -_CLEAR and decades < _DECADES

    def _zero_curvatures(self, points: np.ndarray, least: np.ndarray, switches: Sequence[sp.Expr]) -> Iterator[str]:
        """Between switches the formula is analytic, so it is singular either all over or almost nowhere."""
        if np.all(least > _CLEAR):
            return
        decades = self._curvature.decades(points)
        # Far out, a term that underflows can fail to cancel another.
        curved = (least > _CLEAR) & (decades < 2 * _DECADES)
        moderate = decades <= max(8, decades.min())
        if not self._is_small:
            curved |= moderate & (least > 4 * np.finfo(float).eps * min(self._chart.dimension, 1000))
        signs = np.packbits(self._chart.table(switches, points) > 0, axis=1)
        cells = np.unique(signs, axis=0, return_inverse=True)[1].ravel()
        decidable = decades < _DECADES if self._is_small else moderate & (abs(least) <= _CLEAR)
        suspects = np.flatnonzero(decidable & ~np.isin(cells, cells[curved]))
        suspects = suspects[_moderate_first(decades[suspects])]
        for cell in list(dict.fromkeys(cells[suspects]))[:_CONFIRMATIONS]:
            tried = suspects[cells[suspects] == cell][:2]
            precise = (self._curvature.least_precisely(points[k], _digits(decades[k])) for k in tried)
            if not self._is_small or all(value == 0 for value in precise):
                yield self._described("has no curvature", points[tried[0]])

    def _flat_planes(self) -> Iterator[str]:
        """Flat directions that exist only where a coordinate is zero, as in x^2/y + x^2."""
        planes = self._starts[:2] * (1 - np.eye(self._chart.dimension)[:, None])
        points = planes.reshape(-1, self._chart.dimension)
        is_suspect = self._region.contains(points) & (abs(self._curvature.least(points)) <= _CLEAR)
        for j in np.flatnonzero(is_suspect.reshape(-1, 2).all(axis=1)).tolist():
            if all(
                decades < _DECADES and self._curvature.least_precisely(point, _digits(decades), [j]) == 0
                for point, decades in zip(planes[j], self._curvature.decades(planes[j]), strict=True)
            ):
                yield self._described("has no curvature", planes[j, 0])

    def _described(self, fault: str, point: np.ndarray) -> str:
        text = f"it {fault} at {self._chart.describe(point)}"
        if self._chart.dimension == 1:
            return text
        return f"{text} in the direction {show(self._curvature.direction(point).round(6), digits=3)}"


def _digits(decades: float) -> int:
    # In steps of 50, since each precision has its own context and its own cached constants.
    return 50 * int(2 + 3 * min(decades, _DECADES) // 50)


def _moderate_first(decades: np.ndarray) -> np.ndarray:
    return np.floor(np.minimum(decades, 1e9) / 3).argsort(kind="stable")


def _evenly(length: int, count: int) -> np.ndarray:
    return np.linspace(0, length - 1, min(length, count)).astype(int)
