"""The multipliers that keep a flow's velocity within equalities, and in the tangent cone of the faces that it is on."""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import Layout, copy, fill
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.bounds import Bounded, Bounds
from flowopt.solvers.convex import Curvature
from flowopt.solvers.direct import slide
from flowopt.solvers.equalities import on_equalities
from flowopt.solvers.functions import Frozen
from flowopt.solvers.rows import Rows
from flowopt.solvers.search import EPSILON

_ITERATIONS = 100


def reduce(curvature: Curvature, rows: Rows, layout: Layout, ridge: float) -> Routine:
    """`routine(g, w)`: add to `g` the multipliers of the equalities."""
    solve = curvature.solve(layout)
    if rows.count == 1:
        return slide(solve, rows.first, None, layout)
    if ridge and not curvature.is_quadratic:
        return rows.reduce_smoothly(curvature, solve, ridge)
    return rows.reduce(solve, rows.multipliers(curvature, solve))


def multipliers(curvature: Curvature, rows: Rows, layout: Layout) -> Routine:
    """`routine(shift, w, down, up)`: the combination of the rows at which the velocity keeps to them.

    The metric is diagonal. A coordinate falls if its force `down` exceeds the shift, and rises if `up` is below that.
    Only one row takes lanes.
    """
    d, solve = layout.d, curvature.solve(layout)
    if rows.count == 1:
        return _of_one_row(
            solve=solve, row=rows.first.repeat(layout.stride), work=layout.rows(d + 6), **layout._asdict()
        )
    base, forces = layout.block(), layout.block(2)
    inner = Bounded(Frozen(curvature, base, layout.block()), Bounds(*np.outer([-np.inf, np.inf], np.ones(d))), layout)
    inner.inverse = _velocity(solve=solve, base=base, forces=forces, free=inner.free, pull=layout.block(), d=d)
    solver = on_equalities(inner, Rows(rows.matrix, np.zeros(rows.count)))
    return _of_rows(solver=solver, base=base, forces=forces, velocity=layout.block(), d=d)


def coupled(curvature: Curvature, rows: Rows | None, drag: np.ndarray) -> Routine:
    """`multipliers` for one lane and any metric, which takes a coordinate with two forces to be held.

    `drag` becomes the force that the others' motion exerts on those, which is a part of their shift.
    """
    layout = Layout(len(drag))
    base, ends = layout.block(), layout.block(2)
    inner = Bounded(
        Frozen(curvature, base, layout.block()), Bounds(ends[: layout.d], ends[layout.d :], move=True), layout
    )
    solver = on_equalities(inner, Rows(rows.matrix, np.zeros(rows.count))) if rows else inner.inverse
    momentum = inner.function.gradient(layout)
    return _coupled(solver=solver, momentum=momentum, base=base, ends=ends, drag=drag, v=layout.block(), d=layout.d)


@routine
def _coupled(
    _: int,
    shift: Floats,
    w: Floats,
    down: Floats,
    up: Floats,
    *,
    solver: Routine,
    momentum: Routine,
    base: Floats,
    ends: Floats,
    drag: Floats,
    v: Floats,
    d: int,
) -> None:
    for i in range(d):
        is_held = down[i] < up[i]
        ends[i], ends[d + i] = where(is_held, 0.0, -math.inf), where(is_held, 0.0, math.inf)
        base[i], v[i], shift[i] = w[i], 0.0, where(is_held, 0.0, -down[i])
    call(solver, 1, v, shift)
    call(momentum, 1, drag, v)
    for i in range(d):
        drag[i] = -drag[i]
        shift[i] += where(down[i] < up[i], drag[i], down[i])


@routine
def _of_one_row(
    n: int,
    shift: Floats,
    w: Floats,
    down: Floats,
    up: Floats,
    *,
    solve: Routine,
    row: Floats,
    work: Floats,
    d: int,
    stride: int,
) -> None:
    """Newton's method in a bracket, for a drift that is piecewise linear in the multiplier."""
    y, least, most, drift = work, at(work, stride), at(work, 2 * stride), at(work, 3 * stride)
    slope, scale, image = at(work, 4 * stride), at(work, 5 * stride), at(work, 6 * stride)
    call(solve, n, image, w, row)
    for lane in range(n):
        y[lane], least[lane], most[lane] = 0.0, -math.inf, math.inf
    for _ in range(_ITERATIONS):
        fill(drift, 0.0, 3 * stride)
        for i in range(d):
            for lane in range(n):
                k = i * stride + lane
                shift[k] = y[lane] * row[k]
                force = where(down[k] > shift[k], down[k], up[k])
                weight = where((down[k] <= shift[k]) & (shift[k] <= up[k]) & (down[k] < up[k]), 0.0, image[k])
                force = where(weight == 0.0, 0.0, force)
                drift[lane] += weight * (force - shift[k])
                slope[lane] += weight * row[k]
                scale[lane] += abs(weight) * (abs(force) + abs(shift[k]))
        unmet = 0
        for lane in range(n):
            is_off = abs(drift[lane]) > (2 + math.sqrt(d)) * EPSILON * scale[lane]
            least[lane] = where(drift[lane] > 0.0, y[lane], least[lane])
            most[lane] = where(drift[lane] < 0.0, y[lane], most[lane])
            trial = y[lane] + drift[lane] / slope[lane]
            trial = where((least[lane] < trial) & (trial < most[lane]), trial, 0.5 * (least[lane] + most[lane]))
            is_off &= (least[lane] < trial) & (trial < most[lane])
            y[lane] = where(is_off, trial, y[lane])
            unmet += is_off
        if not unmet:
            return


@routine
def _velocity(
    _: int,
    v: Floats,
    shift: Floats,
    *,
    solve: Routine,
    base: Floats,
    forces: Floats,
    free: Floats,
    pull: Floats,
    d: int,
) -> None:
    for i in range(d):
        down, up = forces[i], forces[d + i]
        free[i] = not (down <= shift[i] <= up and down < up)
        pull[i] = where(free[i] != 0.0, shift[i] - where(down > shift[i], down, up), 0.0)
    call(solve, 1, v, base, pull)
    for i in range(d):
        v[i] = where(free[i] != 0.0, v[i], 0.0)


@routine
def _of_rows(
    _: int,
    shift: Floats,
    w: Floats,
    down: Floats,
    up: Floats,
    *,
    solver: Routine,
    base: Floats,
    forces: Floats,
    velocity: Floats,
    d: int,
) -> None:
    copy(base, w, d)
    copy(forces, down, d)
    copy(at(forces, d), up, d)
    fill(shift, 0.0, d)
    fill(velocity, 0.0, d)
    call(solver, 1, velocity, shift)
    for i in range(d):
        shift[i] += 0.0 * velocity[i]
