"""The gradient flow at unit speed in a plane: the same paths, with their length in the place of time."""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics.system import GradientFlow
from flowopt.kernels.blocks import Layout
from flowopt.kernels.pointers import Floats, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.faces import Faces
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem


class UnitSpeedFlow(GradientFlow):
    """The `matrix` (2, d) takes the point, or theta if the plane `is_dual`, to two axes. Their units are `spans`, of
    the logarithm where `logs` says so. A `sign` of -1 goes against the flow."""

    def __init__(
        self, problem: Problem, matrix: np.ndarray, spans: np.ndarray, logs: np.ndarray, sign: float, *, is_dual: bool
    ) -> None:
        super().__init__(problem)
        self._plane = {"matrix": np.ascontiguousarray(matrix), "spans": spans, "logs": logs.astype(float)}
        self.sticks = sign > 0
        self._sign, self._is_plane_dual = sign, is_dual
        if isinstance(problem.geometry, Potential) and problem.geometry.kernels.inverse is None:
            # A numerical inverse costs far more than a picture's accuracy needs.
            self.is_dual = is_dual and bool(logs.any())
        elif self.may_saturate and not is_dual and self.in_primal_coordinates():
            self.is_dual = False

    def rate(self, layout: Layout, faces: Faces | None = None) -> Routine:
        routines = self.problem.geometry._routines
        convert = routines.solve if self.is_dual else routines.product
        return _unit_rate(
            inner=super().rate(layout, faces),
            convert=None if self.is_dual == self._is_plane_dual else convert(layout),
            velocity=layout.block(),
            is_dual=self._is_plane_dual,
            sign=self._sign,
            d=layout.d,
            stride=layout.stride,
            **self._plane,
        )


@routine
def _unit_rate(
    n: int,
    rate: Floats,
    state: Floats,
    w: Floats,
    *,
    inner: Routine,
    convert: Routine | None,
    velocity: Floats,
    matrix: Floats,
    spans: Floats,
    logs: Floats,
    is_dual: bool,
    sign: float,
    d: int,
    stride: int,
) -> None:
    """`convert` takes the state's rate to that of the coordinates that are drawn."""
    call(inner, n, rate, state, w)
    if convert:
        call(convert, n, velocity, w, rate)
    moving, drawn = velocity if convert else rate, state if is_dual else w
    for lane in range(n):
        square = 0.0
        for axis in range(2):
            change = position = 0.0
            for i in range(d):
                change += matrix[axis * d + i] * moving[i * stride + lane]
                position += matrix[axis * d + i] * drawn[i * stride + lane]
            square += (change / (spans[axis] * (position if logs[axis] else 1.0))) ** 2
        factor = sign / math.sqrt(square)
        for i in range(d):
            rate[i * stride + lane] *= factor
