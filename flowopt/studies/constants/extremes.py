"""Searching a region for the point and the direction at which a ratio is greatest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.model.base import Model
from flowopt.model.constraints import Affine, Sublevel
from flowopt.model.intersections import box_of, parts_of
from flowopt.model.points import Coordinates
from flowopt.model.potential import Potential
from flowopt.model.region import region_of
from flowopt.model.routines import domain_extent
from flowopt.potentials import euclidean
from flowopt.roots import bisect
from flowopt.solvers.convex import Bounds
from flowopt.solvers.projection import projection

Ratio = Callable[[np.ndarray, np.ndarray], np.ndarray]
Chooser = Callable[[np.ndarray], np.ndarray]

_SAMPLES = 300
_CLIMBERS = 4
_CLIMBS = 80
_CHORDS, _HALVINGS = 24, 96
# Matrices are taken this far inside the region, relatively, since on its edge they may be infinite.
_INSET = 1e-10
# An unbounded region is searched to this many times the size of its centre.
_FAR = 1e12


class SearchRegion:
    """The part of a region that lies in the domains of some models. Spectral potentials keep it to symmetric matrices.

    Attributes
    ----------
    normals : (m, d)
        Those of all its equalities.
    """

    def __init__(self, models: Sequence[Model[Any]], region: Any, coordinates: Coordinates, d: int) -> None:
        parts, plane = parts_of(region), euclidean()
        if blocks := coordinates.symmetric:
            parts = tuple(part._on_symmetric(blocks) if isinstance(part, Affine) else part for part in parts)
        self._d, self._twins, self._rng = d, coordinates.twins(d), np.random.default_rng(0)
        self._with_domains = [model for model in models if model.domain.conditions and not model._formula.columns]
        is_sublevel = any(isinstance(part, Sublevel) for part in parts)
        if is_sublevel and not isinstance(models[0], Potential):
            raise ValueError("Sublevel bounds a potential, and there is none here. Use another set.")
        found = region_of(models[0] if is_sublevel else plane, parts, d)  # type: ignore[arg-type]

        box = box_of(parts)
        low, high = np.full(d, box.low if box else -np.inf), np.full(d, box.high if box else np.inf)
        low, high = np.maximum(low, low[self._twins]), np.minimum(high, high[self._twins])
        unit = np.eye(d)
        fixed = np.vstack([unit[low == high], (unit - unit[self._twins])[self._twins > np.arange(d)]])
        self.normals = fixed if found.rows is None else np.vstack([found.rows.matrix @ unit, fixed])
        anchor = np.zeros(d)
        for model in reversed(self._with_domains):
            extent = domain_extent(model.kernels, model._values, d)
            low, high, anchor = np.maximum(low, extent.low), np.minimum(high, extent.high), extent.centre
        if np.isfinite([low, high]).any() and not is_sublevel:
            found = found._replace(bounds=Bounds(low, high))
        self._bind = lambda layout: projection(plane._routines, found, layout)
        self._samples = self._sample(anchor) if (low <= high).all() else np.empty((0, d))
        if not len(self._samples):
            raise ValueError(f"No point of the region {region} was found in the domain.")
        moderate = self._samples[np.argsort(np.abs(self._samples - anchor).max(axis=1))]
        self._centre = moderate[: 1 + len(moderate) // 2].mean(axis=0)
        self._far = _FAR * (1 + np.abs(self._centre).max())

    def maximize(self, ratio: Ratio, choose: Chooser, mean: Ratio) -> tuple[float, np.ndarray, np.ndarray]:
        """The greatest `ratio(w, u)`, with its w and u. `choose(w)` gives each point's best u.

        `mean(a, b)` is the ratio's mean along the chord from a to b.
        """
        with np.errstate(all="ignore"):
            samples = np.vstack([self._samples, self._along_chords(mean)])
            u = choose(self._inset(samples))
            values = self._best_of(ratio, samples, u)[0]
            starts = np.argsort(-values, kind="stable")[:_CLIMBERS]
            ends = [self._climb(ratio, choose, samples[k], u[k]) for k in starts]
            value, w, u = max(ends, key=lambda end: end[0])
            if value == -np.inf:
                raise ValueError("The derivatives are not finite anywhere in the region.")
            nearer = self._centre + 1e-3 * (w - self._centre)
            # It is still growing where the search of an unbounded region ends.
            if np.abs(w).max() > 1e-2 * self._far and value > 1.1 * ratio(nearer[None], u[None])[0] > 0:
                value = np.inf
        return float(value), w, u

    def _project(self, points: np.ndarray) -> np.ndarray:
        """The nearest points of the region, less those outside a domain."""
        w = apply(self._bind, Layout(self._d), self._d, (points + points[:, self._twins]) / 2)
        w = w[np.isfinite(w).all(axis=1)]
        for model in self._with_domains:
            if len(w):
                w = w[np.isfinite(model._evaluate(model._domain_routines.closure, self._d, w)).all(axis=1)]
        return w

    def _sample(self, anchor: np.ndarray) -> np.ndarray:
        """Points on the surface, at all scales, and between those."""
        rng, count = self._rng, min(_SAMPLES, 4000 // self._d)
        scales = 10 ** np.append(rng.uniform(-2, 1, count // 2), rng.uniform(-6, 6, count - count // 2))
        spread = np.vstack([anchor, anchor + scales[:, None] * rng.normal(size=(count, self._d))])
        if not len(outer := self._project(spread)):
            return outer
        first, second = rng.choice(outer, (2, count))
        return np.vstack([outer, self._project(first + rng.uniform(size=(count, 1)) * (second - first))])

    def _along_chords(self, mean: Ratio) -> np.ndarray:
        """Where the halves with the greater mean lead. A chord feels a peak that is far from every sample."""
        reach = np.geomspace(1 / _FAR, 1e-3, _CHORDS)[:, None] * self._far * self._rng.normal(size=(_CHORDS, self._d))
        ends = self._inset(self._project(self._centre + np.vstack([reach, -reach[::-1]])))
        a, b = (np.vstack([self._centre, side[: len(ends) // 2]]) for side in (ends, ends[::-1]))
        halves = ((b - a) / 2**k for k in range(1, _HALVINGS + 1))

        def is_second_greater(middle: np.ndarray) -> np.ndarray:
            half = next(halves)
            means = mean(np.vstack([middle - half, middle]), np.vstack([middle, middle + half]))
            return np.less_equal(*np.split(np.nan_to_num(means, nan=-np.inf), 2))

        return self._project(bisect(is_second_greater, a, b, _HALVINGS))

    def _inset(self, w: np.ndarray) -> np.ndarray:
        return w + _INSET * (self._centre - w)

    def _best_of(self, ratio: Ratio, w: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each point, the greater ratio of its own and its inset's, and the point that has it."""
        points = np.array([w, self._inset(w)])
        values = np.array([ratio(rows, np.broadcast_to(u, w.shape)) for rows in points])
        values[np.isnan(values)] = -np.inf
        return values.max(axis=0), points[values.argmax(axis=0), np.arange(len(w))]

    def _climb(self, ratio: Ratio, choose: Chooser, w: np.ndarray, u: np.ndarray) -> tuple[Any, ...]:
        """Improve the point and the direction in turn."""
        (value,), (w,) = self._best_of(ratio, w[None], u)
        former, lengths = w, 2.0 ** np.append(np.arange(-50, -20, 2), np.arange(-20, 12))[:, None]
        for _ in range(_CLIMBS):
            if not np.isfinite(value):
                break
            inside, size = self._inset(w), np.abs(w).max() + np.abs(w - self._centre).max() or 1.0
            # Far from the origin, the last moves tell better than the point's size how fast the ratio changes.
            widths = 1e-5 * np.maximum(np.abs(inside), 1e-7 * size)
            steps = np.diag(np.clip(np.abs(w - former).max() or np.inf, 1e-9 * widths, widths))
            ahead, behind = (ratio(inside + side, np.broadcast_to(u, side.shape)) for side in (steps, -steps))
            slope = np.nan_to_num((ahead - behind) / steps.diagonal(), posinf=0, neginf=0)
            # Beside the gradient: the way that it came, which follows a valley, and a random way.
            ways = [slope / np.abs(slope).max(), (w - former) / size, self._rng.normal(size=self._d)]
            trials = self._project(np.vstack([w, *(w + size * lengths * way for way in ways)]))
            trials = np.vstack([w, trials[np.abs(trials).max(axis=1) <= self._far]])
            values, points = self._best_of(ratio, trials, u)
            gain, former = values.max() - value, (former + w) / 2
            value, w = values.max(), points[values.argmax()]
            turned = choose(self._inset(w[None]))[0]
            (other,), (point,) = self._best_of(ratio, w[None], turned)
            if other > value:
                gain, value, w, u = gain + other - value, other, point, turned
            if not gain > 1e-11 * abs(value):
                break
        return value, w, u
