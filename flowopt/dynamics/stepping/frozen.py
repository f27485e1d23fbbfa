"""Mirror descent under a metric that has no potential: the flow of a frozen gradient, for one step's time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowopt.dynamics.integrators import compiled
from flowopt.dynamics.integrators.dop853 import dop853
from flowopt.dynamics.integrators.segment import STUCK, Options, Request, Runs, Segment
from flowopt.dynamics.status import FAILED
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.dynamics.stepping.step import Recipe
from flowopt.dynamics.system import GradientFlow, with_features
from flowopt.kernels.blocks import Layout, copy, take_lanes
from flowopt.kernels.chains import chain, copying
from flowopt.kernels.graph import Argument, Value
from flowopt.kernels.pointers import Floats, Ints, call
from flowopt.kernels.routine import Routine, routine
from flowopt.kernels.threads import NEXT_BLOCK, new_control
from flowopt.model.maps import Maps
from flowopt.model.problem import Problem
from flowopt.symbolic.rules.reader import read_rule

# The step is solved to rounding, relative to each coordinate.
_OPTIONS = Options("compiled", rtol=1e-13, atol=1e-280, max_steps=20_000)


class _FrozenFlow(GradientFlow):
    def __init__(self, problem: Problem, g: np.ndarray) -> None:
        super().__init__(problem)
        self._g = g
        self.is_dual = self.sticks = False

    def force(self, layout: Layout) -> Routine:
        return chain(lambda out: [(copying(len(self._g)), out, self._g)])

    def watched(self, d: int) -> list[Any]:
        return with_features([self.problem.geometry._routines])


def frozen(maps: Maps, _name: str, move: Value) -> Value:
    """Where the flow of a constant gradient leads from the present point in the time 1."""
    return maps.graph.call("frozen", Argument(maps.point, True), Argument(move))[0]


FROZEN = Recipe(
    read_rule("w = frozen(step*grad(w))", None, None, is_flow=False, solvers=["frozen"])[0],
    solvers=frozen,
    is_closed=True,
)


def frozen_flow(problem: Problem, lanes: Lanes) -> Routine:
    """`routine(w, gradient)`"""
    layout = lanes.layout
    d, stride = layout
    g, control = layout.block(), new_control()
    starts, ends, segment = np.zeros((stride, d)), np.zeros(stride), Segment.empty(stride, 0, d)
    method = dop853(_FrozenFlow(problem, g), layout, _OPTIONS, dense=False)
    runs = Runs(starts, starts, np.ones(stride))
    return _flow(
        integrate=compiled.bind(method, layout, runs, ends, Request(0), _OPTIONS, compiled.ENDLESS, segment, control),
        control=control,
        g=g,
        starts=starts,
        in_order=np.arange(stride, dtype=np.int64),
        ends=ends,
        arrivals=segment.last_state,
        outcomes=segment.outcome,
        status=lanes.status,
        d=d,
        stride=stride,
    )


@routine
def _flow(
    n: int,
    w: Floats,
    gradient: Floats,
    *,
    integrate: Routine,
    control: Ints,
    g: Floats,
    starts: Floats,
    in_order: Ints,
    ends: Floats,
    arrivals: Floats,
    outcomes: Ints,
    status: Ints,
    d: int,
    stride: int,
) -> None:
    copy(g, gradient, d * stride)
    take_lanes(starts, in_order, w, stride, d, stride)
    for lane in range(stride):
        # A lane that has broken down would take hundreds of attempts in each step to fail again.
        ends[lane] = lane < n and abs(w[lane]) < math.inf
    control[NEXT_BLOCK] = 0
    call(integrate, 0)
    for i in range(d):
        for lane in range(n):
            w[i * stride + lane] = arrivals[lane * d + i]
    for lane in range(n):
        if outcomes[lane] or not ends[lane]:
            w[lane] = math.nan
            status[lane] = 0 if outcomes[lane] == STUCK else FAILED
