"""The flow within a region: the faces that it holds, and its velocity's projection on their tangent cone.

`active_set` has a row for each coordinate, which says which of its bounds are held, and then a row for the level.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import Layout, add_scaled, copy
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.bounds import Bounds
from flowopt.solvers.convex import Curvature
from flowopt.solvers.direct import lane_dots, slide
from flowopt.solvers.functions import Frozen
from flowopt.solvers.level import Level
from flowopt.solvers.projection import Region, projection
from flowopt.solvers.rows import Rows

_FLOOR, _CEILING, _BOTH = 1.0, 2.0, 3.0
# A point this close to a level, relatively, lies on it.
_ON_LEVEL = 1e-12


def reduce(
    curvature: Curvature, region: Region, layout: Layout, active_set: np.ndarray, ridge: float
) -> Routine | None:
    """`routine(g, w)`: add to `g` the multipliers of the equalities and of the held faces."""
    if region.level is not None:
        return _against_level(curvature, region.level, layout, active_set, layout.rows())
    if region.bounds is not None:
        return _against_bounds(curvature, region.rows, layout, active_set, layout.block())
    if region.rows is None:
        return None
    solve = curvature.solve(layout)
    if region.is_one_row:
        return slide(solve, region.rows.first, None, layout)
    if ridge and not curvature.is_quadratic:
        return region.rows.reduce_smoothly(curvature, solve, ridge)
    return region.rows.reduce(solve, region.rows.multipliers(curvature, solve))


def update_active_set(curvature: Curvature, region: Region, layout: Layout, active_set: np.ndarray) -> Routine | None:
    """`routine(w, g)`: hold the faces that `w` lies on, and the held ones that `g` still presses against."""
    if (level := region.level) is not None:
        force = layout.rows()
        return _hold_level(
            reduce=_against_level(curvature, level, layout, active_set, force),
            value=level.measure.value(layout),
            outward=level.measure.gradient(layout),
            bound=level.bound,
            active_set=active_set,
            force=force,
            work=layout.rows(layout.d + 2),
            **layout._asdict(),
        )
    if region.bounds is None:
        return None
    velocity = layout.block()
    return _hold_bounds(
        reduce=_against_bounds(curvature, region.rows, layout, active_set, velocity),
        floor=region.bounds.floor.repeat(layout.stride),
        ceiling=region.bounds.ceiling.repeat(layout.stride),
        active_set=active_set,
        velocity=velocity,
        reduced=layout.block(),
        size=len(velocity),
    )


def _against_bounds(
    curvature: Curvature, rows: Rows | None, layout: Layout, active_set: np.ndarray, velocity: np.ndarray
) -> Routine:
    """The velocity minimizes <g, v> + v'Hv/2 over the cone, which is one more projection."""
    base, bounds = layout.block(), Bounds(layout.block(), layout.block(), move=True)
    cone = Region(rows and Rows(rows.matrix, np.zeros(rows.count)), bounds)
    return _reduce_bounds(
        project=projection(Frozen(curvature, base, layout.block()), cone, layout),
        base=base,
        floor=bounds.floor,
        ceiling=bounds.ceiling,
        active_set=active_set,
        velocity=velocity,
        size=len(base),
    )


def _against_level(
    curvature: Curvature, level: Level, layout: Layout, active_set: np.ndarray, force: np.ndarray
) -> Routine:
    return _reduce_level(
        outward=level.measure.gradient(layout),
        solve=curvature.solve(layout),
        active_set=active_set,
        force=force,
        work=layout.rows(2 * layout.d + 1),
        **layout._asdict(),
    )


@routine
def _reduce_bounds(
    n: int,
    g: Floats,
    w: Floats,
    *,
    project: Routine,
    base: Floats,
    floor: Floats,
    ceiling: Floats,
    active_set: Floats,
    velocity: Floats,
    size: int,
) -> None:
    for k in range(size):
        floor[k] = where((active_set[k] == _FLOOR) | (active_set[k] == _BOTH), 0.0, -math.inf)
        ceiling[k] = where(active_set[k] >= _CEILING, 0.0, math.inf)
        base[k], velocity[k], g[k] = w[k], 0.0, -g[k]
    call(project, n, velocity, g)
    for k in range(size):
        g[k] = where(w[k] == w[k], -g[k], math.nan)


@routine
def _hold_bounds(
    n: int,
    w: Floats,
    g: Floats,
    *,
    reduce: Routine,
    floor: Floats,
    ceiling: Floats,
    active_set: Floats,
    velocity: Floats,
    reduced: Floats,
    size: int,
) -> None:
    copy(reduced, g, size)
    call(reduce, n, reduced, w)
    for k in range(size):
        touched = where(w[k] <= floor[k], _FLOOR, 0.0) + where(w[k] >= ceiling[k], _CEILING, 0.0)
        active_set[k] = where((touched == 0.0) & (velocity[k] == 0.0), active_set[k], touched)


@routine
def _reduce_level(
    n: int,
    g: Floats,
    w: Floats,
    *,
    outward: Routine,
    solve: Routine,
    active_set: Floats,
    force: Floats,
    work: Floats,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    normal, image, square = work, at(work, size), at(work, 2 * size)
    call(outward, n, normal, w)
    for k in range(size):
        normal[k] = where(abs(normal[k]) < math.inf, normal[k], 0.0)  # A weight has underflowed.
    call(solve, n, image, w, normal)
    lane_dots(square, normal, image, n, d, stride)
    lane_dots(force, g, image, n, d, stride)
    for lane in range(n):
        pressing = -force[lane] / square[lane]
        force[lane] = where((active_set[size + lane] != 0.0) & (pressing > 0.0), pressing, 0.0)
    add_scaled(g, 1.0, force, normal, n, d, stride)


@routine
def _hold_level(
    n: int,
    w: Floats,
    g: Floats,
    *,
    reduce: Routine,
    value: Routine,
    outward: Routine,
    bound: float,
    active_set: Floats,
    force: Floats,
    work: Floats,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    measured, reach = at(work, size), at(work, size + stride)
    copy(work, g, size)
    call(reduce, n, work, w)
    call(value, n, measured, w)
    call(outward, n, work, w)
    lane_dots(reach, work, w, n, d, stride)
    for lane in range(n):
        scale = abs(bound) + where(abs(reach[lane]) < math.inf, abs(reach[lane]), 0.0)
        lies_on = measured[lane] >= bound - _ON_LEVEL * scale
        active_set[size + lane] = where(lies_on | (force[lane] > 0.0), 1.0, 0.0)
