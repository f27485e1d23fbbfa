"""Mirror descent under a metric that has no potential: the flow of a frozen gradient, for one step's time."""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics.integrators import compiled
from flowopt.dynamics.integrators.segment import STUCK, Options, Request, Runs, Segment
from flowopt.dynamics.status import FAILED
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.dynamics.system import GradientFlow, surveys
from flowopt.kernels.blocks import Layout, add_scaled, copy, put_lane, take_lane
from flowopt.kernels.pointers import Floats, Ints, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.kernels.threads import NEXT_BLOCK, new_control
from flowopt.model.problem import Problem

# The step is solved to rounding, relative to each coordinate.
_OPTIONS = Options("compiled", rtol=1e-13, atol=1e-280, max_steps=20_000)


class _FrozenFlow(GradientFlow):
    def __init__(self, problem: Problem, g: np.ndarray) -> None:
        super().__init__(problem)
        self._g = g
        self.is_dual = False

    def gradient(self, layout: Layout) -> Routine:
        return _constant(value=self._g, size=len(self._g))

    def surveys(self, layout: Layout) -> list[Routine]:
        return surveys([self.problem.geometry.routines], layout)


def frozen_gradient_step(problem: Problem, gradient: Routine, lanes: Lanes) -> Routine:
    layout = lanes.layout
    d, stride = layout
    g, control = layout.block(), new_control()
    starts, ends, segment = np.zeros((stride, d)), np.zeros(stride), Segment.empty(stride, 0, d)
    system, runs = _FrozenFlow(problem, g), Runs(starts, starts, np.ones(stride))
    return _step(
        gradient=gradient,
        integrate=compiled.bind(system, layout, runs, ends, Request(0), _OPTIONS, compiled.ENDLESS, segment, control),
        control=control,
        g=g,
        starts=starts,
        ends=ends,
        arrivals=segment.last_state,
        outcomes=segment.outcome,
        status=lanes.status,
        d=d,
        stride=stride,
    )


@routine
def _constant(_: int, out: Floats, *, value: Floats, size: int) -> None:
    copy(out, value, size)


@routine
def _step(
    n: int,
    state: Floats,
    w: Floats,
    total: Floats,
    step: Floats,
    *,
    gradient: Routine,
    integrate: Routine,
    control: Ints,
    g: Floats,
    starts: Floats,
    ends: Floats,
    arrivals: Floats,
    outcomes: Ints,
    status: Ints,
    d: int,
    stride: int,
) -> None:
    call(gradient, n, g, w)
    add_scaled(total, 1.0, step, w, n, d, stride)
    for lane in range(stride):
        take_lane(at(starts, lane * d), w, lane, d, stride)
        ends[lane] = step[lane] if lane < n else 0.0
    control[NEXT_BLOCK] = 0
    call(integrate, 0)
    for lane in range(n):
        put_lane(state, lane, at(arrivals, lane * d), d, stride)
        put_lane(w, lane, at(arrivals, lane * d), d, stride)
        if outcomes[lane]:
            w[lane] = math.nan
            status[lane] = 0 if outcomes[lane] == STUCK else FAILED
