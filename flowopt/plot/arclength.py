"""The flow at unit speed on the screen. It has the flow's own paths, and evenly spaced points along them."""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics import compiled
from flowopt.dynamics.segment import Options, Request
from flowopt.dynamics.system import GradientFlow
from flowopt.kernels.blocks import Layout
from flowopt.kernels.pointers import Floats, call
from flowopt.kernels.routine import Routine, routine
from flowopt.plot import sets
from flowopt.plot.plane import Plane
from flowopt.plot.window import Window

# At a minimizer the direction jumps, and the steps shrink for ever. So a line ends after this many.
_MOST_STEPS = 80
_RTOL = 1e-5


def follow_lines(
    plane: Plane, window: Window, states: np.ndarray, lengths: np.ndarray, sign: float
) -> np.ndarray:
    """The points (count, len(lengths), d) at some distances along the flows from some states, or NaN.

    Distances are in the window's unit coordinates. With a `sign` of -1, they are against the flow.
    """
    system = _UnitSpeedFlow(plane, window, sign)
    atol = 1e-12 if plane.is_dual or window.log.any() else 1e-3 * _RTOL * window.span.min()
    options = Options("compiled", _RTOL * min(1, _magnification(window) ** -1), atol, _MOST_STEPS)
    segment = compiled.integrate(system, states, Request(lengths[-1], lengths), options, patience=2**61)
    return np.where(np.arange(len(lengths))[:, None] < segment.count[:, None, None], segment.w, np.nan)


def _magnification(window: Window) -> float:
    """How many times larger the coordinates are than their changes across the window."""
    size = np.where(window.log, 1, np.maximum(np.abs(window.low), np.abs(window.high)))
    return float((size / window.span).max())


class _UnitSpeedFlow(GradientFlow):
    def __init__(self, plane: Plane, window: Window, sign: float) -> None:
        super().__init__(sets.relaxed(plane.problem, plane.d))
        self._plane, self._window, self._sign = plane, window, sign

    def rate(self, layout: Layout, held: np.ndarray) -> Routine:
        needs_solve = self.is_dual and not self._plane.is_dual
        return _unit_rate(
            inner=super().rate(layout, held),
            solve=self.problem.geometry.routines.solve(layout) if needs_solve else None,
            velocity=layout.block(),
            matrix=np.ascontiguousarray(self._plane.matrix),
            spans=self._window.span,
            logs=self._window.log.astype(float),
            is_dual=self._plane.is_dual,
            sign=self._sign,
            d=layout.d,
            stride=layout.stride,
        )


@routine
def _unit_rate(
    n: int,
    rate: Floats,
    state: Floats,
    w: Floats,
    *,
    inner: Routine,
    solve: Routine | None,
    velocity: Floats,
    matrix: Floats,
    spans: Floats,
    logs: Floats,
    is_dual: bool,
    sign: float,
    d: int,
    stride: int,
) -> None:
    call(inner, n, rate, state, w)
    if solve:
        call(solve, n, velocity, w, rate)
    moving, drawn = velocity if solve else rate, state if is_dual else w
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
