"""The flow together with a small change of it, as one system. It takes only products with Hessians."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.jacobian import flow_jacobian, push_forward
from flowopt.dynamics.system import GradientFlow, System
from flowopt.kernels.blocks import Layout
from flowopt.kernels.chains import chain, combining, copying
from flowopt.kernels.routine import Routine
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
        pairs = Points(self.points_at(self._states), Coordinates(["w"], True, None), "w0")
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
        return chain(lambda w, state: [(self._flow.view(half), w, state), self._change_of_point(half, w, state)])

    def rate(self, layout: Layout, faces: Faces | None = None) -> Routine:
        half = self.point_layout(layout)
        source, work, size = self._source(half), half.block(), half.d * half.stride
        return chain(
            lambda rate, state, w: [
                (self._flow.rate(half), rate, state, w),
                self._change_of_point(half, w, state),
                (combining(self.memory, -self.lag, size), work, state[size:], rate),
                (flow_jacobian(self.problem, half), rate[size:], w, work),
                (source, work, w, rate),
                (source and combining(1, 1, size), rate[size:], rate[size:], work),
            ]
        )

    def _change_of_point(self, half: Layout, w: Any, state: Any) -> tuple[Any, ...]:
        """The call that gives the second half of `w`."""
        size, push = half.d * half.stride, self._push(half)
        return (push, w[size:], w, state[size:]) if push else (copying(size), w[size:], state[size:])

    def _push(self, half: Layout) -> Routine | None:
        return push_forward(self.problem, half) if self.is_dual else None
