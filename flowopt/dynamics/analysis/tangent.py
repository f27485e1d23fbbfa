"""The flow together with a small change of it, as one system. It takes only products with Hessians."""

from __future__ import annotations

import numpy as np

from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.integrators.integrate import points_of
from flowopt.dynamics.system import GradientFlow, System
from flowopt.kernels.blocks import Layout, copy
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.faces import Faces
from flowopt.model.points import Coordinates, Points
from flowopt.model.problem import Problem

_RTOL = 1e-7


class Tangent(System):
    """The flow's state, and then a tangent u to it, with u' = J (memory u - lag state') + source.

    J is the derivative of the state's velocity. The point is w, and then the change of w that u stands for.
    """

    memory: float
    lag: float

    def __init__(self, problem: Problem, d: int) -> None:
        super().__init__(problem)
        self._flow, self._half = GradientFlow(problem), Layout(d)
        self.is_dual = self._flow.is_dual
        self._flow.sticks = False
        self._flow.ridge = 1e-4  # A source sees the multipliers that are left in the rate.

    def follow(self, w0: np.ndarray, times: np.ndarray) -> list[np.ndarray]:
        """The two halves (runs, len(times), d) of the points."""
        states = self._flow.initial_state(Points(w0, self.problem._coordinates, "w0"))
        self._states = np.hstack([states, self._initial_tangent(states)])
        pairs = Points(points_of(self, self._states), Coordinates(["w"], True, None), "w0")
        return np.split(follow(self, pairs, times, flow_options(rtol=_RTOL)).w, 2, axis=-1)

    def initial_state(self, starts: Points) -> np.ndarray:
        return self._states

    def _initial_tangent(self, states: np.ndarray) -> np.ndarray:
        return np.zeros_like(states)

    def _source(self) -> Routine | None:
        """`routine(out, w, rate)`"""
        return None

    def layout(self, count: int, d: int) -> Layout:
        return Layout(d)

    def point_layout(self, layout: Layout) -> Layout:
        return self._half

    def view(self, layout: Layout) -> Routine:
        half = self._half
        return _view(view=self._flow.view(half), push=self._push() if self.is_dual else None, d=half.d)

    def rate(self, layout: Layout, faces: Faces | None = None) -> Routine:
        half = self._half
        return _rate(
            flow=self._flow.rate(half),
            jacobian=self._flow.jacobian(half.d),
            push=self._push() if self.is_dual else None,
            source=self._source(),
            memory=self.memory,
            lag=self.lag,
            work=half.block(),
            d=half.d,
        )

    def _push(self) -> Routine:
        """`routine(e, w, tangent)`: the change of w that a change of theta causes."""
        half, space = self._half, self.problem._space
        return _push(reduce=space.reduce(half), solve=space.geometry._routines.solve(half), work=half.block(), d=half.d)


@routine
def _push(
    _: int, e: Floats, w: Floats, tangent: Floats, *, reduce: Routine | None, solve: Routine, work: Floats, d: int
) -> None:
    copy(work, tangent, d)
    if reduce:
        call(reduce, 1, work, w)
    call(solve, 1, e, w, work)


@routine
def _view(_: int, w: Floats, state: Floats, *, view: Routine, push: Routine | None, d: int) -> None:
    call(view, 1, w, state)
    copy(at(w, d), at(state, d), d)
    if push:
        call(push, 1, at(w, d), w, at(state, d))


@routine
def _rate(
    _: int,
    rate: Floats,
    state: Floats,
    w: Floats,
    *,
    flow: Routine,
    jacobian: Routine,
    push: Routine | None,
    source: Routine | None,
    memory: float,
    lag: float,
    work: Floats,
    d: int,
) -> None:
    tangent, change = at(state, d), at(rate, d)
    call(flow, 1, rate, state, w)
    copy(at(w, d), tangent, d)
    if push:
        call(push, 1, at(w, d), w, tangent)
    for i in range(d):
        work[i] = memory * tangent[i] - lag * rate[i]
    call(jacobian, 1, change, w, work)
    if source:
        call(source, 1, work, w, rate)
        for i in range(d):
            change[i] += work[i]
