"""A geometry within a constraint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from flowopt.errors import DomainError
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.kernels.routine import Routine
from flowopt.model.constraints import TOLERANCE, Ball, Box, Constraint, Simplex, Sublevel, onto
from flowopt.model.intersections import box_of, equalities_of, parts_of
from flowopt.model.metric import Metric
from flowopt.model.mirror import MirrorMap
from flowopt.model.points import Points, first_broken
from flowopt.model.region import margins, missed, region_of
from flowopt.model.softmax import softmax_program, with_softmax
from flowopt.model.space import Space
from flowopt.model.symmetry import exponential_rate, is_isotropic
from flowopt.solvers import cone, direct
from flowopt.solvers.convex import Bounds
from flowopt.solvers.projection import Region, metric_projection, projection

# Where nothing fixes the dimension, all coordinates are alike, and any dimension shows the structure.
_ANY_DIMENSION = 3


def restrict(geometry: MirrorMap | Metric, constraint: Any, dimension: int | None) -> Space:
    """The space of a geometry under a `constraint=` argument. `dimension` is the models', or None."""
    parts = parts_of(constraint)
    return ConstrainedSpace(geometry, parts, dimension) if parts else Space(geometry, dimension)


class ConstrainedSpace(Space):
    """A geometry within some sets."""

    has_constraint = True

    def __init__(self, geometry: MirrorMap | Metric, parts: Sequence[Constraint], dimension: int | None) -> None:
        for part in parts:
            if dimension is not None and part.dimension not in (None, dimension):
                raise ValueError(f"{part} is for {part.dimension} coordinates, but a point has {dimension}.")
            dimension = dimension or part.dimension
        self._describe(geometry, parts, dimension)
        region = self.region(self._d)
        self.has_equalities, self.is_restricted = region.rows is not None, any(region)
        self.has_inequalities = region.bounds is not None or region.level is not None
        if dimension is not None:
            self._require_some_point(dimension)

    def _describe(self, geometry: MirrorMap | Metric, parts: Sequence[Constraint], dimension: int | None) -> None:
        Space.__init__(self, geometry, dimension)
        self.parts = [part._on_symmetric(geometry._symmetric) for part in parts] if geometry._symmetric else parts
        self._name, self._d = " and ".join(map(str, parts)), dimension or _ANY_DIMENSION
        self._regions: dict[int, Region] = {}

    def region(self, d: int) -> Region:
        if d not in self._regions:
            self._regions[d] = region_of(self.geometry, self.parts, d)
        return self._regions[d]

    def equalities(self, d: int) -> tuple[Any, np.ndarray]:
        return equalities_of(self.parts, d)

    @property
    def in_lanes(self) -> bool:
        region, routines = self.region(self._d), self.geometry._routines
        if region.level is not None:
            return self._round_radius is not None
        if region.rows is not None:
            return self.softmax is not None or (
                region.is_one_row and isinstance(self.geometry, Metric) and routines.in_lanes
            )
        return routines.in_lanes and (region.bounds is None or routines.separable)

    def contains(self, rows: np.ndarray, rounding: float = 0.0) -> np.ndarray:
        """Whether each of some points (count, d) meets the constraint, up to float64's rounding and this much more."""
        inside = np.ones(len(rows), bool)
        for part in self.parts:
            if isinstance(part, Sublevel) and isinstance(psi := self.geometry, MirrorMap):
                slopes = np.nan_to_num(psi._gradients_at(rows), posinf=0, neginf=0)
                slack = (TOLERANCE + rounding) * (abs(part.bound) + np.abs(slopes * rows).sum(axis=1))
                inside &= psi._values_at(rows) <= part.bound + slack
            else:
                inside &= part._includes(rows, rounding)
        return inside

    def settle(self, points: Points) -> None:
        if not (rounding := max(points.rounding, *(part._rounding for part in self.parts))):
            return
        is_near = self.contains(points.rows, rounding) & ~self.contains(points.rows)
        if not is_near.any():
            return
        w, first, box = points.rows[is_near], self.parts[0], box_of(self.parts) or Box(None, None)
        w = w.clip(box.low, box.high)
        matrix, target = self.equalities(points.d)
        if isinstance(first, Simplex):
            w /= w.sum(axis=1, keepdims=True)
        elif isinstance(first, Ball):
            w /= np.linalg.norm(w / first.radius, first.p, axis=1, keepdims=True).clip(1)
        elif isinstance(first, Sublevel):
            w = self.project(Points(w, points.coordinates, points.name))
        elif len(target):
            # A coordinate that is zero or on an edge stays there, which may decide the whole path.
            low, high = self.geometry.bounds(points.d)
            room = np.minimum.reduce([np.abs(w), w - np.maximum(low, box.low), np.minimum(high, box.high) - w]).clip(0)
            w = np.array([onto(matrix, target, *pair) for pair in zip(w, room, strict=True)])
        points.rows[is_near] = w

    def require_feasible(self, points: Points) -> None:
        if not (inside := self.contains(points.rows)).all():
            self._require_some_point(points.d)
            row = int(inside.argmin())
            raise DomainError(
                f"{points.describe(row)}, which is outside the constraint {self._name}. "
                f"Give a point in it, such as potential.project({points.name}, constraint)."
            )

    def require_flow(self) -> None:
        region, first = self.region(self._d), self.parts[0]
        if isinstance(first, Ball) and first.p == 1:
            case = f"in {first}, whose surface has corners"
        elif region.bounds is not None and not self.is_diagonal:
            case = f"in {self._name} when the Hessian or metric is not diagonal"
        else:
            return
        raise ValueError(
            f"The flow is not supported {case}. Under inequalities it takes a diagonal Hessian with Box or "
            "Simplex, or one smooth inequality. Mirror descent with a small step follows the same path."
        )

    def mirror(self, layout: Layout) -> Routine:
        assert isinstance(self.geometry, MirrorMap)
        d, routines = layout.d, self.geometry._routines
        if self.softmax is not None:
            values = {"geometry": with_softmax(self.geometry._values, self.softmax)}
            return softmax_program(self.geometry.kernels).bind(values, layout)
        if self._direct_mirror is not None:
            return self._direct_mirror(layout)
        if self._round_radius is not None:
            return direct.in_ball(routines.inverse(layout), self._round_radius, layout)
        project, (rows, bounds, level) = projection(routines, self.region(d), layout), self.region(d)
        return routines.up_to_edges(project, layout, bounds) if bounds and rows is level is None else project

    def mirror_to_edges(self, layout: Layout) -> Routine:
        """`mirror` for one lane, where an edge of the domain with a finite slope is a face too."""
        assert isinstance(self.geometry, MirrorMap)
        region = region_of(self.geometry, [*self.parts, Box(-np.inf, np.inf)], layout.d)
        if region.bounds is None:
            return self.mirror(layout)
        return projection(self.geometry._routines, region, layout)

    def project(self, points: Points) -> np.ndarray:
        """The Bregman projections (count, d) of some points."""
        assert isinstance(self.geometry, MirrorMap)
        results = apply(self.mirror_to_edges, Layout(points.d), points.d, self.geometry._to_dual(points))
        if broken := first_broken(results):
            raise DomainError(f"{points.describe(broken[0])}, and no projection of it on {self._name} was found.")
        return results

    def project_step(self, layout: Layout) -> Routine | None:
        if self._round_radius is not None:
            return direct.in_ball(None, self._round_radius, layout)
        region = self.region(layout.d)
        return metric_projection(self.geometry._routines, region, layout) if any(region) else None

    def reduce(self, layout: Layout, ridge: float = 0.0) -> Routine | None:
        rows = self.region(layout.d).rows
        if rows and ridge and self.geometry._symmetric:
            # The curvature is mere noise where eigenvalues are below the rounding of the entries.
            return rows.reduce_orthogonally()
        return cone.reduce(self.geometry._routines, rows, layout, ridge) if rows else None

    @cached_property
    def softmax(self) -> tuple[float, float] | None:  # type: ignore[override]
        region = self.region(self._d)
        if region.rows is None or not region.is_one_row:
            return None
        row = region.rows.first
        is_sum = (row == row[0]).all() and row[0] * region.rows.target[0] > 0
        rate = exponential_rate(self.geometry, self._d) if is_sum else None
        return None if rate is None else (rate, float(region.rows.target[0] / row[0]))

    @cached_property
    def _direct_mirror(self) -> Callable[[Layout], Routine] | None:
        assert isinstance(self.geometry, MirrorMap)
        return self.geometry._direct_mirror(self.parts)

    @cached_property
    def _round_radius(self) -> float | None:
        """The radius, if the constraint is a 2-norm ball in an isotropic geometry."""
        for part in self.parts:
            if isinstance(part, Ball) and part.p == 2 and is_isotropic(self.geometry, self._d):
                return part.radius
        return None

    def _require_some_point(self, d: int) -> None:
        """Raise unless the constraint meets the inside of the domain."""
        geometry, region = self.geometry, self.region(d)
        if region.rows is None and region.level is None:
            return
        routines = geometry._routines
        low, high, centre = routines.extent(d)
        easy = np.array([centre, np.full(d, 1 / d), np.zeros(d)])
        if any(self.contains(point[None])[0] and (margins(geometry, point) > 0).all() for point in easy):
            return
        layout, found = Layout(d), centre.copy()
        if isinstance(geometry, MirrorMap):
            theta = apply(geometry._routines.gradient, layout, d, centre[None])[0]
            self.mirror_to_edges(layout)(1, found, theta)
        else:
            box = box_of(self.parts) or Box(-np.inf, np.inf)
            closure = Bounds(np.maximum(low, box.low), np.minimum(high, box.high))
            metric_projection(routines, region._replace(bounds=closure), layout)(1, found, centre)
        if not np.isfinite(found).all() or self._only_touches(found):
            raise missed(geometry, self.parts)

    def _only_touches(self, w: np.ndarray) -> bool:
        """Whether the equalities cannot tell `w` from a point on an edge that is not part of the domain."""
        low, high, _ = self.geometry._routines.extent(len(w))
        near = 1e-12 * np.abs(w).max()
        limit = np.where(w - low < near, low, np.where(high - w < near, high, w))
        matrix, target = self.equalities(len(w))
        is_limit = (np.abs(matrix @ limit - target) <= 1e-13 * (abs(matrix) @ np.abs(limit))).all()
        return bool(len(target) and (limit != w).any() and is_limit and not self.geometry.contains(limit))
