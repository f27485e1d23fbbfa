"""A search for evidence that an objective is not convex over the constraint."""

from __future__ import annotations

import numpy as np

from flowopt.learning.minimizer.relaxation import Relaxation
from flowopt.learning.minimizer.terms import Compiled

_PROBES = 24


def seems_convex(relaxation: Relaxation) -> bool:
    """Whether the objective is above its tangent planes at seeded points, near and far. It is no proof."""
    origin, limits, scales, exact = relaxation.origin, relaxation.limits, relaxation.scales, relaxation.exact
    noise = np.random.default_rng(0).standard_normal((_PROBES, len(origin))) / len(origin) ** 0.5
    points = origin + scales.lengths * noise * np.geomspace(0.03, 100, _PROBES)[:, None]
    room = [0.99 * (side - origin) for side in (limits.low, limits.high)]
    points = limits.project(np.vstack([origin, origin + np.clip(points - origin, *room)]))
    points = points[np.isfinite(points).all(axis=1)]
    points = points[np.isfinite([Compiled(relaxation.psi, len(origin)).value(w) for w in points])]
    values = np.array([exact.value(w) for w in points])
    for w, value in zip(points, values, strict=True):
        slope = exact.gradient(w)
        rounding = 1e-8 * (abs(values) + abs(value) + scales.value + (abs(points) + abs(w)) @ abs(slope))
        if (values < value + (points - w) @ slope - rounding).any():
            return False
    return True
