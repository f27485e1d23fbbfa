"""One step of an explicit Runge-Kutta tableau. With Euler's, it is MD in dual coordinates and NGD in primal."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flowopt.dynamics.status import SINGULAR
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.kernels.blocks import add_scaled, copy, count_broken, lane_magnitude
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, Ints, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.space import Space
from flowopt.solvers.search import EPSILON

_UNDERFLOW = 1e-300
# With a gradient and a point below this size, an infinite velocity is the metric's doing and no overflow.
_MODEST = 1e50


class Tableau(NamedTuple):
    """The stages' weights `a` (stages, stages), strictly lower triangular, and the step's weights `b`."""

    a: np.ndarray
    b: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        """The weights that lead to each stage after the first, and then to the new point."""
        return np.vstack([self.a[1:], self.b])


def dual_step(tableau: Tableau, space: Space, gradient: Routine, lanes: Lanes, *, lazy: bool = False) -> Routine:
    """If `lazy`, projections do not feed back into the sum of the gradients: that is dual averaging."""
    layout, stages = lanes.layout, len(tableau.b)
    return _dual_step(
        gradient=gradient,
        mirror=space.mirror(layout),
        weights=tableau.rows,
        slopes=layout.block(stages),
        work=layout.block(int(stages > 1 or lazy)),
        clock=lanes.clock,
        lazy=lazy,
        stages=stages,
        d=layout.d,
        stride=layout.stride,
    )


def primal_step(tableau: Tableau, space: Space, gradient: Routine, lanes: Lanes) -> Routine:
    layout, stages = lanes.layout, len(tableau.b)
    return _primal_step(
        gradient=gradient,
        # For one stage, the projection of the step does the same.
        reduce=space.reduce(layout, layout.rows(layout.d + 1)) if stages > 1 else None,
        solve=space.geometry.routines.solve(layout),
        project=space.project_step(layout),
        interior=space.geometry.routines.interior(layout, closed=lanes.starts_on_face),
        weights=tableau.rows,
        slopes=layout.block(stages),
        work=layout.block(2),
        status=lanes.status,
        stages=stages,
        d=layout.d,
        stride=layout.stride,
    )


@inlined
def _descend(
    state: Floats, weights: Floats, count: int, slopes: Floats, step: Floats, n: int, d: int, stride: int
) -> None:
    for j in range(count):
        if weights[j]:
            add_scaled(state, -weights[j], step, at(slopes, j * d * stride), n, d, stride)


@routine
def _dual_step(
    n: int,
    theta: Floats,
    w: Floats,
    total: Floats,
    step: Floats,
    *,
    gradient: Routine,
    mirror: Routine,
    weights: Floats,
    slopes: Floats,
    work: Floats,
    clock: Ints,
    lazy: bool,
    stages: int,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    if lazy and clock[0]:
        copy(theta, work, size)
    for stage in range(stages):
        call(gradient, n, at(slopes, stage * size), w)
        add_scaled(total, weights[(stages - 1) * stages + stage], step, w, n, d, stride)
        moved = theta
        if stage + 1 < stages:
            moved = work
            copy(moved, theta, size)
        _descend(moved, at(weights, stage * stages), stage + 1, slopes, step, n, d, stride)
        if lazy:
            copy(work, theta, size)
        call(mirror, n, w, moved)
        if stage + 1 < stages and count_broken(w, n, d, stride):
            # A gradient that does not depend on the point would hide this.
            for lane in range(n):
                if not lane_magnitude(w, lane, d, stride) < math.inf:
                    theta[lane] = math.nan


@routine
def _primal_step(
    n: int,
    state: Floats,
    w: Floats,
    total: Floats,
    step: Floats,
    *,
    gradient: Routine,
    reduce: Routine | None,
    solve: Routine,
    project: Routine | None,
    interior: Routine | None,
    weights: Floats,
    slopes: Floats,
    work: Floats,
    status: Ints,
    stages: int,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    g, base = work, at(work, size)
    copy(base, w, size)
    for stage in range(stages):
        slope = at(slopes, stage * size)
        call(gradient, n, g, w)
        if reduce:
            call(reduce, n, g, w)
        call(solve, n, slope, w, g)
        add_scaled(total, weights[(stages - 1) * stages + stage], step, w, n, d, stride)
        if stage:
            copy(state, base, size)
        _descend(state, at(weights, stage * stages), stage + 1, slopes, step, n, d, stride)
        if project and stage + 1 == stages:
            call(project, n, state, base)
        if interior:
            call(interior, n, w, state)
        else:
            copy(w, state, size)
        if not count_broken(w, n, d, stride):
            continue

        for lane in range(n):
            is_modest = lane_magnitude(g, lane, d, stride) + lane_magnitude(base, lane, d, stride) < _MODEST
            if is_modest and not lane_magnitude(slope, lane, d, stride) < math.inf:
                status[lane] = SINGULAR
            if not lane_magnitude(w, lane, d, stride) < math.inf:
                # A coordinate that converges to an edge must not land on it by rounding alone.
                for k in range(lane, size, stride):
                    move, meant = state[k] - base[k], 0.0
                    for j in range(stage + 1):
                        meant -= step[lane] * weights[stage * stages + j] * slopes[j * size + k]
                    if abs(move) + abs(base[k]) <= _UNDERFLOW:
                        state[k] = base[k]
                    elif abs(meant) < abs(move) <= 1e-9 * abs(base[k]):
                        state[k] -= math.copysign(0.6 * EPSILON * base[k], move)
        if interior:
            call(interior, n, w, state)
