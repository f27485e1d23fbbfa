"""The flow together with a small change of it, as one system. It takes only products with Hessians."""

from __future__ import annotations

import numpy as np

from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.integrators.integrate import points_of
from flowopt.dynamics.jacobian import flow_jacobian, push_forward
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
        self._flow, self._d = GradientFlow(problem), d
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

    def _source(self, half: Layout) -> Routine | None:
        """`routine(out, w, rate)`"""
        return None

    def point_layout(self, layout: Layout) -> Layout:
        return layout._replace(d=self._d)

    def view(self, layout: Layout) -> Routine:
        half = self.point_layout(layout)
        return _view(view=self._flow.view(half), push=self._push(half), size=half.d * half.stride)

    def rate(self, layout: Layout, faces: Faces | None = None) -> Routine:
        half = self.point_layout(layout)
        return _rate(
            flow=self._flow.rate(half),
            jacobian=flow_jacobian(self.problem, half),
            source=self._source(half),
            view=_view(view=None, push=self._push(half), size=half.d * half.stride),
            memory=self.memory,
            lag=self.lag,
            work=half.block(),
            size=half.d * half.stride,
        )

    def _push(self, half: Layout) -> Routine | None:
        return push_forward(self.problem, half) if self.is_dual else None


@routine
def _view(n: int, w: Floats, state: Floats, *, view: Routine | None, push: Routine | None, size: int) -> None:
    if view:
        call(view, n, w, state)
    copy(at(w, size), at(state, size), size)
    if push:
        call(push, n, at(w, size), w, at(state, size))


@routine
def _rate(
    n: int,
    rate: Floats,
    state: Floats,
    w: Floats,
    *,
    flow: Routine,
    jacobian: Routine,
    source: Routine | None,
    view: Routine,
    memory: float,
    lag: float,
    work: Floats,
    size: int,
) -> None:
    tangent, change = at(state, size), at(rate, size)
    call(flow, n, rate, state, w)
    call(view, n, w, state)
    for k in range(size):
        work[k] = memory * tangent[k] - lag * rate[k]
    call(jacobian, n, change, w, work)
    if source:
        call(source, n, work, w, rate)
        for k in range(size):
            change[k] += work[k]
