"""A constraint as the solvers see it in one geometry: only the inequalities that its domain leaves to do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.model.constraints import Ball, Box, Constraint, Sublevel
from flowopt.model.intersections import OnBlock, box_of, equalities_of
from flowopt.model.metric import Metric
from flowopt.model.mirror import MirrorMap
from flowopt.solvers.convex import Bounds
from flowopt.solvers.level import Level
from flowopt.solvers.norm import PNorm
from flowopt.solvers.projection import Region
from flowopt.solvers.rows import Rows

# Up to this dimension each edge of a coupled domain is probed alone, and beyond it half of them at once.
_LARGEST_PROBED_SINGLY = 200
# Up to this one, a linear program for each bound finds whether a polytope makes it redundant.
_LARGEST_POLYTOPE = 50


def region_of(geometry: MirrorMap | Metric, parts: Sequence[Constraint], d: int) -> Region:
    matrix, target = equalities_of(parts, d)
    level, box = None, box_of(parts)
    for part in parts:
        if isinstance(part, OnBlock):
            raise ValueError(
                f"{part} serves explicit schemes, in a geometry that is a sum over the blocks. For the flow and for "
                "implicit steps, bound that block with a Box, or all of the point with one set."
            )
        if isinstance(part, Ball) and part.p < np.inf:
            level = Level(PNorm(part.radius, part.p), 1.0)
        if isinstance(part, Sublevel):
            if not isinstance(geometry, MirrorMap):
                raise ValueError("Sublevel bounds the potential, and a Metric has none. Use another set.")
            level = Level(geometry._routines, part.bound, geometry._routines.extent(d))
    bounds = _bounds(geometry, parts, box, d) if box else None
    return Region(Rows(matrix, target) if len(target) else None, bounds, level)


def missed(geometry: MirrorMap | Metric, parts: Sequence[Constraint]) -> ValueError:
    """The error for sets that have no point in common with the inside of the domain."""
    where = f" inside the geometry's domain ({geometry.domain})" if geometry.domain.conditions else ""
    return ValueError(f"The constraint is empty: no point{where} lies in {' and '.join(map(str, parts))}.")


def margins(geometry: MirrorMap | Metric, w: np.ndarray) -> np.ndarray:
    """The values at one point of the domain's conditions, which are all positive inside it."""
    return np.nan_to_num(np.hstack([np.empty((1, 0)), *geometry._margins(w[None])])[0], nan=-1e10)


def nearest_edges(geometry: MirrorMap | Metric, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For points (..., d): each coordinate's nearer bound in the domain, or an infinity, and the sign that leads in."""
    low, high = geometry.bounds(w.shape[-1])
    is_low = w - low <= high - w
    return np.where(is_low, low, high), np.where(is_low, 1.0, -1.0)


def _bounds(geometry: MirrorMap | Metric, parts: Sequence[Constraint], box: Box, d: int) -> Bounds | None:
    low, high, centre = geometry._routines.extent(d)
    floor, ceiling = np.maximum(low, box.low), np.minimum(high, box.high)
    is_open_below = _is_open(geometry, centre, low, floor == low)
    is_open_above = _is_open(geometry, centre, high, ceiling == high)
    if ((floor > ceiling) | ((floor == ceiling) & (is_open_below | is_open_above))).any():
        raise missed(geometry, parts)
    start = None
    if geometry.domain.beyond_bounds:
        start = _inner_point(geometry, centre, floor, ceiling)
        if start is None:
            raise missed(geometry, parts)
        is_open_below |= _is_beyond_polytope(geometry, centre, floor, -1)
        is_open_above |= _is_beyond_polytope(geometry, centre, ceiling, 1)
    floor[is_open_below], ceiling[is_open_above] = -np.inf, np.inf
    return Bounds(floor, ceiling, start=start) if np.isfinite([floor, ceiling]).any() else None


def _is_open(geometry: MirrorMap | Metric, centre: np.ndarray, edges: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """For the coordinates asked about, whether the gradient, or a Metric, is infinite at this edge."""
    d = len(centre)
    asked = asked & np.isfinite(edges)
    if not asked.any():
        return asked
    groups = np.arange(d) % (d if d <= _LARGEST_PROBED_SINGLY else 2)
    points = np.where((groups == np.arange(groups.max() + 1)[:, None]) & asked, edges, centre)
    return asked & _is_infinite(geometry, points)[groups, np.arange(d)]


def _is_infinite(geometry: MirrorMap | Metric, points: np.ndarray) -> np.ndarray:
    d = points.shape[1]
    probe: Any = geometry._routines.gradient if isinstance(geometry, MirrorMap) else geometry._routines.interior
    return ~np.isfinite(apply(probe, Layout(d), d, points))


def _is_beyond_polytope(geometry: MirrorMap | Metric, centre: np.ndarray, bounds: np.ndarray, side: int) -> np.ndarray:
    """Which of the lower (-1) or upper (1) bounds no path reaches, as the domain's planes come first."""
    from scipy.optimize import linprog

    d = len(centre)
    beyond = np.zeros(d, bool)
    if d > _LARGEST_POLYTOPE:
        return beyond
    room, move = margins(geometry, centre), 10 * np.random.default_rng(0).normal(size=d)
    rows = np.array([room - margins(geometry, centre + unit) for unit in np.eye(d)]).T
    # Leaving out the curved conditions only makes the domain larger.
    is_plane = np.isclose(margins(geometry, centre + move), room - rows @ move, rtol=1e-10, atol=0)
    for i in np.flatnonzero(np.isfinite(bounds)):
        found = linprog(-side * np.eye(d)[i], rows[is_plane], room[is_plane], bounds=(None, None))
        if found.success:
            corner = centre + found.x
            gap, rounding = side * (bounds[i] - corner[i]), 1e-12 * abs(found.x[i])
            corner[i] = bounds[i]
            beyond[i] = gap >= -rounding and _is_infinite(geometry, corner[None]).any()
    return beyond


def _inner_point(
    geometry: MirrorMap | Metric, centre: np.ndarray, floor: np.ndarray, ceiling: np.ndarray
) -> np.ndarray | None:
    """A point of a box that is inside a domain which is no box."""
    start = np.clip(centre, floor, ceiling)
    if margins(geometry, start).min() <= 0:
        from scipy.optimize import minimize

        # The last unknown is the least margin, in units of the centre's.
        units = margins(geometry, centre)
        found = minimize(
            lambda x: -x[-1],
            np.append(start, (margins(geometry, start) / units).min()),
            jac=lambda x: -np.eye(1, len(x), len(x) - 1)[0],
            method="SLSQP",
            bounds=[*zip(floor, ceiling, strict=True), (None, 1)],
            constraints={"type": "ineq", "fun": lambda x: margins(geometry, x[:-1]) / units - x[-1]},
        )
        start = np.clip(found.x[:-1], floor, ceiling)
    return start if margins(geometry, start).min() > 0 else None
