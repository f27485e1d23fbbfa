"""Seeded points strictly inside a domain."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import sympy as sp

from flowopt.roots import bisect
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.domains.domain import Domain, EmptyDomainError
from flowopt.symbolic.formula import Formula, Values

_BISECTIONS = 20
_HALVINGS = 40
_GOLDEN = (5**0.5 - 1) / 2


def sample_points(
    formula: Formula, values: Values, domain: Domain, count: int, dimension: int | None = None
) -> np.ndarray:
    """Points strictly inside the domain at which the formula is finite: (count, d).

    The first is central. The others spread over signs, over scales up to 1e-6 and 1e6, and towards the edges,
    and the earlier ones are the more moderate. `dimension` is for a vector form that no array fixes.
    """
    chart = Chart(formula.variables, values, dimension)
    expression = formula.expression
    has_value = isinstance(expression, sp.Expr) and not expression.is_Matrix and not formula.columns
    region = Sampler(chart, domain, expression if has_value else None)
    return np.vstack([region.center, region.spread(count - 1, decades=6)])


class Sampler:
    """A domain in numbers: its box, a central point, and a source of other points.

    Given a `formula`, the points keep to where that is finite, if the center can.
    """

    def __init__(
        self, chart: Chart, domain: Domain, formula: sp.Expr | None = None, center: np.ndarray | None = None
    ) -> None:
        self.chart = chart
        self.domain = replace(domain, variables=chart.variables, values=chart.values)
        self.low, self.high = self.domain.box(chart.dimension)
        self.rng = np.random.default_rng(0)
        self._formula = formula
        with np.errstate(all="ignore"):
            center = self._find_center() if center is None and np.all(self.low < self.high) else center
        if center is None:
            raise EmptyDomainError(domain)
        self.center = center

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Whether each point is strictly inside: (n,)."""
        inside = ((self.low < points) & (points < self.high)).all(axis=1)
        inside &= self.chart.satisfies(self.domain.conditions, points)
        return inside if self._formula is None else inside & np.isfinite(self.chart.at(points)(self._formula))

    def spread(self, count: int, decades: float) -> np.ndarray:
        """Points whose scales grow from about 1 to `10**±decades`: (count, d)."""
        rng, shape = self.rng, (count, self.chart.dimension)
        if not count:
            return np.empty(shape)
        reach = np.geomspace(min(0.5, decades), decades, max(count, 4))[:count, None]
        # Some points have one scale or one sign for all their coordinates.
        mixing = rng.choice([0.0, 1.0], (count, 1))
        exponent = reach * (mixing * rng.uniform(-1, 1, shape) + (1 - mixing) * rng.uniform(-1, 1, (count, 1)))
        size = 10**exponent * rng.uniform(0.5, 1.5, shape)
        upward = rng.random(shape) < rng.choice([0.5, 0.5, 0.5, 0.5, 0.0, 1.0], (count, 1))
        origin = np.zeros((1, shape[1]))
        around_origin = np.all(self.chart.table(self.domain.conditions, origin) >= 0) & (np.arange(count) % 2 == 1)
        start = np.where(around_origin[:, None] & (self.low < 0) & (self.high > 0), 0.0, self.center)
        with np.errstate(all="ignore"):
            unit = np.minimum(np.maximum(1, abs(start) / 1024), (self.high - self.low) / 2)
            points = start + np.where(upward, unit, -unit) * size
            # A step past an end becomes an approach to it.
            edge = np.where(upward, self.high, self.low)
            approach = edge + (start - edge) * (edge - start) / (points - start)
            points = np.where((self.low < points) & (points < self.high), points, approach)
            return self._pulled_inside(points, 10 ** (-reach[:, 0] * rng.random(count)))

    def _pulled_inside(self, points: np.ndarray, gap: np.ndarray) -> np.ndarray:
        """Moves outside points towards the center, to a share `gap` of the way in from the edge."""
        outside = ~self.contains(points)
        if not outside.any():
            return points
        rays = points[outside] - self.center

        def along(log_share: np.ndarray) -> np.ndarray:
            return self.center + np.exp(log_share)[:, None] * rays

        near = -50 - np.log1p(abs(rays).max(axis=1, keepdims=True))
        near = bisect(lambda shares: self.contains(along(shares[:, 0])), near, 0 * near, _BISECTIONS)[:, 0]
        pulled = along(near + np.log1p(-gap[outside]))
        for fallback in (along(near), self.center):
            pulled = np.where(self.contains(pulled)[:, None], pulled, fallback)
        points[outside] = pulled
        return points

    def _find_center(self) -> np.ndarray | None:
        # Zero and equal coordinates are avoided: that is where Hessians are singular or infinite.
        generic = 0.5 + 0.125 * (np.arange(self.chart.dimension) * _GOLDEN % 1)
        corner = np.clip(0.0, self.low, self.high)
        room = np.minimum(np.maximum(1, abs(corner) / 1024), self.high / 2 - self.low / 2)
        guess, mirrored = (np.clip(sign * generic, self.low + room, self.high - room) for sign in (1, -1))
        center = self._shrunk(guess, corner)
        if center is not None:
            return center
        formula, self._formula = self._formula, None
        center = self._shrunk(guess, corner)
        if center is None and self.domain.beyond_bounds:
            scattered = np.clip(self.rng.normal(0, 3, len(guess)), self.low + room / 2, self.high - room / 2)
            found = map(self._phase_one, (guess, mirrored, scattered))
            center = next((point for point in found if point is not None), None)
        if center is not None and formula is not None and np.isfinite(self.chart.at(center[None])(formula)):
            self._formula = formula
        return center

    def _shrunk(self, guess: np.ndarray, corner: np.ndarray) -> np.ndarray | None:
        """A point with room around it on the way from a guess to the corner of the box."""
        if not self.domain.beyond_bounds and self.contains(guess[None])[0]:
            return guess
        shares = 0.5 ** np.arange(_HALVINGS)[:, None]
        for batch in np.array_split(shares, min(_HALVINGS, 1 + self.chart.width // 2000)):
            inside = self.contains(corner + batch * (guess - corner))
            if inside.any():
                points = corner + batch[inside.argmax()] * shares[:3] * (guess - corner)
                slack = np.minimum(self.chart.table(self.domain.conditions, points), 1)
                return points[np.where(self.contains(points), np.log(slack).sum(axis=1), -np.inf).argmax()]
        return None

    def _phase_one(self, start: np.ndarray) -> np.ndarray | None:
        """Minimizes the violation of a margin from every edge, for less and less margin."""
        from scipy.optimize import minimize

        effort = max(10, min(300, 10**7 // self.chart.width))
        options = {"maxfun": effort, "maxiter": effort, "ftol": 1e-12, "gtol": 0, "maxcor": 5 if effort < 100 else 20}
        point, distance, last = start, 1.0, np.inf
        for _ in range(_HALVINGS // 2):
            result = minimize(
                self._violation(point, distance), np.zeros_like(point), jac=True, method="L-BFGS-B", options=options
            )
            point = point + distance * result.x
            if self.contains(point[None])[0]:
                return self._drawn_back(point, start)
            # Violations that dwarf the distance and no longer fall will not vanish.
            violation = result.fun * distance**2
            if not np.isfinite(violation) or (result.fun > 1e4 * self.chart.width and violation > 0.9 * last):
                break
            distance, last = distance / 6, violation
        return None

    def _drawn_back(self, point: np.ndarray, start: np.ndarray) -> np.ndarray:
        """Undoes a push that went far for little gain, as under a condition that levels off."""
        enough = self.chart.table(self.domain.conditions, point[None]) / 2
        for _ in range(_HALVINGS):
            nearer = (start + point) / 2
            if not np.all(self.chart.table(self.domain.conditions, nearer[None]) > enough):
                break
            point = nearer
        return point

    def _violation(self, start: np.ndarray, distance: float) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        """The squared violation and its gradient, by the move from `start` in units of `distance`."""
        chart, conditions = self.chart, self.domain.conditions
        # How much each condition changes over that distance.
        nearby = chart.at(start + distance * self.rng.standard_normal((8, len(start))))
        spreads = [np.std(nearby(condition).reshape(8, -1), axis=0) for condition in conditions]
        units = [np.where(spread > 0, spread, distance) for spread in spreads]

        def violation(move: np.ndarray) -> tuple[float, np.ndarray]:
            point = (start + distance * move)[None]
            at, total, slope = chart.at(point), 0.0, np.zeros_like(move)
            for condition, unit in zip(conditions, units, strict=True):
                short = np.fmax(1 - at(condition).reshape(1, -1) / unit, 0)
                if short.any():
                    total += (short**2).sum() / 2
                    slope -= distance * np.nan_to_num(chart.linearized(condition, point, short / unit)[1][0])
            return total, slope

        return violation
