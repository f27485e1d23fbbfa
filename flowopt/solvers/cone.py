"""The multipliers that keep a flow's velocity within equalities, and in the tangent cone of the faces that it is on."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flowopt.kernels.blocks import Layout, dot, fill
from flowopt.kernels.chains import chain, combining, copying, filling
from flowopt.kernels.pointers import Floats, Ints, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.bounds import Bounded
from flowopt.solvers.bracketed import next_trial
from flowopt.solvers.convex import Bounds, Curvature
from flowopt.solvers.direct import on_hyperplane
from flowopt.solvers.equalities import on_equalities
from flowopt.solvers.functions import QuadraticModel
from flowopt.solvers.rows import Rows
from flowopt.solvers.search import EPSILON

_ITERATIONS = 100


class _Disjoint(NamedTuple):
    """m rows that share no coordinate: a block of their coefficients, and the number of each coordinate's row."""

    row: Floats
    numbers: Ints
    m: int
    d: int
    stride: int

    @classmethod
    def of(cls, rows: Rows, layout: Layout) -> _Disjoint:
        assert rows.disjoint is not None
        return cls(rows.disjoint[0].repeat(layout.stride), rows.disjoint[1], rows.count, *layout)


def reduce(curvature: Curvature, rows: Rows, layout: Layout, ridge: float) -> Routine:
    """`routine(g, w)`: add to `g` the multipliers of the equalities."""
    solve = curvature.solve(layout)
    if rows.count == 1:
        return on_hyperplane(solve, rows.first, None, layout)
    if ridge and not curvature.is_quadratic:
        return rows.reduce_smoothly(curvature, solve, ridge)
    return rows.reduce(solve, rows.multipliers(curvature, solve))


def multipliers(curvature: Curvature, rows: Rows, layout: Layout) -> Routine:
    """`routine(shift, w, down, up)`: the combination of the rows at which the velocity keeps to them.

    The metric is diagonal. A coordinate falls if its force `down` exceeds the shift, and rises if `up` is below that.
    Only disjoint rows take lanes.
    """
    d, solve = layout.d, curvature.solve(layout)
    if rows.disjoint:
        return _of_disjoint_rows(solve=solve, work=layout.rows(d + 6 * rows.count), rows=_Disjoint.of(rows, layout))
    base, forces = layout.block(), layout.block(2)
    inner = Bounded(
        QuadraticModel(curvature, base, layout.block()), Bounds(*np.outer([-np.inf, np.inf], np.ones(d))), layout
    )
    inner.inverse = _velocity(solve=solve, base=base, forces=forces, free=inner.free, pull=layout.block(), d=d)
    solver = on_equalities(inner, Rows(rows.matrix, np.zeros(rows.count)))
    velocity, copy, clear = layout.block(), copying(d), filling(0.0, d)
    return chain(
        lambda shift, w, down, up: [
            *((copy, base, w), (copy, forces, down), (copy, forces[d:], up), (clear, shift), (clear, velocity)),
            (solver, velocity, shift),
            (combining(1, 0, d), shift, shift, velocity),  # NaN if it has failed.
        ]
    )


def on_level(curvature: Curvature, outward: Routine, is_held: np.ndarray, d: int) -> Routine:
    """`multipliers` for one lane and a smooth inequality, whose normal is the row for as long as it `is_held`."""
    row, layout = np.zeros(d), Layout(d)
    rows = _Disjoint(row, np.zeros(d, np.int64), 1, *layout)
    inner = _of_disjoint_rows(solve=curvature.solve(layout), work=layout.rows(d + 6), rows=rows)
    return _of_level(inner=inner, outward=outward, is_held=is_held, row=row, d=d)


def onto_rows(place: Routine, solve: Routine, rows: Rows, box: np.ndarray, layout: Layout, *, is_dual: bool) -> Routine:
    """`place(w, state)` for disjoint rows that the state nearly meets. It moves only strictly between two blocks."""
    work = layout.rows(layout.d + 3 * rows.count)
    return _onto_rows(
        place=place,
        solve=solve,
        box=box,
        is_dual=is_dual,
        target=rows.target,
        work=work,
        rows=_Disjoint.of(rows, layout),
    )


def coupled(curvature: Curvature, rows: Rows | None, free: np.ndarray, drag: np.ndarray) -> Routine:
    """`multipliers` for one lane and any metric, with all coordinates held but the `free` ones.

    `drag` becomes the force that the others' motion exerts on those, which is a part of their shift.
    """
    layout = Layout(len(drag))
    base, ends = layout.block(), layout.block(2)
    inner = Bounded(
        QuadraticModel(curvature, base, layout.block()), Bounds(ends[: layout.d], ends[layout.d :], move=True), layout
    )
    solver = on_equalities(inner, Rows(rows.matrix, np.zeros(rows.count)), may_vanish=True) if rows else inner.inverse
    momentum = inner.function.gradient(layout)
    return _coupled(
        solver=solver, momentum=momentum, base=base, ends=ends, free=free, drag=drag, v=layout.block(), d=layout.d
    )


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
    free: Floats,
    drag: Floats,
    v: Floats,
    d: int,
) -> None:
    for i in range(d):
        is_held = not free[i]
        ends[i], ends[d + i] = where(is_held, 0.0, -math.inf), where(is_held, 0.0, math.inf)
        base[i], v[i], shift[i] = w[i], 0.0, where(is_held, 0.0, -down[i])
    call(solver, 1, v, shift)
    call(momentum, 1, drag, v)
    for i in range(d):
        drag[i] = -drag[i]
        shift[i] += where(free[i] != 0.0, down[i], drag[i])


@routine
def _onto_rows(
    n: int,
    w: Floats,
    state: Floats,
    *,
    place: Routine,
    solve: Routine,
    box: Floats,
    is_dual: bool,
    target: Floats,
    work: Floats,
    rows: _Disjoint,
) -> None:
    """The field keeps the equalities, so a projection in the metric, refined, has only a step's error to take off."""
    row, numbers, m, d, stride = rows
    size, part = d * stride, m * stride
    image, excess, square, scale = work, at(work, size), at(work, size + part), at(work, size + 2 * part)
    for turn in range(4):
        call(place, n, w, state)
        call(solve, n, image, w, row)
        fill(excess, 0.0, 3 * part)
        for i in range(d):
            own = numbers[i] * stride
            for lane in range(n):
                k, j = i * stride + lane, own + lane
                image[k] = where((box[k] < state[k]) & (state[k] < box[size + k]), image[k], 0.0)
                excess[j] += row[k] * w[k]
                square[j] += row[k] * image[k]
                scale[j] += abs(row[k]) * (abs(w[k]) + abs(image[k] * state[k] * is_dual))
        unmet = 0
        for number in range(m):
            for j in range(number * stride, number * stride + n):
                gap = excess[j] - target[number]
                is_off = (abs(gap) > (2 + math.sqrt(d)) * EPSILON * scale[j]) & (square[j] > 0.0)
                excess[j] = where(is_off, gap / square[j], 0.0)
                unmet += is_off
        if turn == 3 or not unmet:
            return
        for i in range(d):
            own = numbers[i] * stride
            for lane in range(n):
                k, j = i * stride + lane, own + lane
                is_free = (box[k] < state[k]) & (state[k] < box[size + k]) & (excess[j] != 0.0) & (row[k] != 0.0)
                state[k] -= where(is_free, excess[j] * where(is_dual, row[k], image[k]), 0.0)


@routine
def _of_disjoint_rows(
    n: int, shift: Floats, w: Floats, down: Floats, up: Floats, *, solve: Routine, work: Floats, rows: _Disjoint
) -> None:
    """The root of each row's drift, which is piecewise linear in its multiplier."""
    row, numbers, m, d, stride = rows
    part = m * stride
    y, least, most, drift = work, at(work, part), at(work, 2 * part), at(work, 3 * part)
    slope, scale, image = at(work, 4 * part), at(work, 5 * part), at(work, 6 * part)
    call(solve, n, image, w, row)
    for j in range(part):
        y[j], least[j], most[j] = 0.0, -math.inf, math.inf
    for _ in range(_ITERATIONS):
        fill(drift, 0.0, 3 * part)
        for i in range(d):
            own = numbers[i] * stride
            for lane in range(n):
                k, j = i * stride + lane, own + lane
                shift[k] = y[j] * row[k]
                is_held = (down[k] <= shift[k]) & (shift[k] <= up[k]) & (down[k] < up[k])
                weight = where(is_held | (row[k] == 0.0), 0.0, image[k])
                force = where(weight == 0.0, 0.0, where(down[k] > shift[k], down[k], up[k]))
                drift[j] += weight * (force - shift[k])
                slope[j] += weight * row[k]
                scale[j] += abs(weight) * (abs(force) + abs(shift[k]))
        unmet = 0
        for j in range(part):
            is_off = abs(drift[j]) > (2 + math.sqrt(d)) * EPSILON * scale[j]
            least[j], most[j] = where(drift[j] > 0.0, y[j], least[j]), where(drift[j] < 0.0, y[j], most[j])
            trial = next_trial(y[j], -drift[j] / slope[j], least[j], most[j], math.inf, math.inf)
            is_off &= (least[j] < trial) & (trial < most[j])
            y[j] = where(is_off, trial, y[j])
            unmet += is_off
        if not unmet:
            return


@routine
def _of_level(
    _: int,
    shift: Floats,
    w: Floats,
    down: Floats,
    up: Floats,
    *,
    inner: Routine,
    outward: Routine,
    is_held: Floats,
    row: Floats,
    d: int,
) -> None:
    call(outward, 1, row, w)
    for i in range(d):
        row[i] = where(abs(row[i]) < math.inf, row[i] * is_held[0], 0.0)
    call(inner, 1, shift, w, down, up)
    # An inequality pushes one way only.
    fill(shift, 0.0, d * (dot(shift, row, d) > 0.0))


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
