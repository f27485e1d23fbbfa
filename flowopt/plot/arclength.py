"""The flow at unit speed on the screen. It has the flow's own paths, and evenly spaced points along them."""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics.integrators import compiled
from flowopt.dynamics.integrators.segment import Options, Request, Runs
from flowopt.dynamics.status import MAX_STEPS
from flowopt.dynamics.system import GradientFlow
from flowopt.kernels.blocks import Layout
from flowopt.kernels.pointers import Floats, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.potential import Potential
from flowopt.plot import sets
from flowopt.plot.plane import Plane
from flowopt.plot.window import Window

# At a minimizer the direction jumps, and the steps shrink for ever. So lines are integrated in rounds of a
# few steps, and one that gets nowhere in a round ends there.
_ROUNDS, _STEPS = 8, 16
_RTOL = 3e-4


def follow_lines(
    plane: Plane, window: Window, seeds: np.ndarray, lengths: np.ndarray, sign: float
) -> tuple[np.ndarray, np.ndarray]:
    """Positions (count, n, 2) and points (count, n, d) along the flows from `seeds` (count, 2), and then NaN.

    They are about as far apart as the n `lengths`, in unit coordinates. A `sign` of -1 goes against the flow.
    """
    system, n = _UnitSpeedFlow(plane, window, sign), len(lengths)
    if system.is_dual == plane.is_dual:
        states = plane.origin + seeds @ plane.basis
    else:
        states = plane.lift(seeds) if plane.is_dual else sets.mirror_images(plane.problem, plane.lift(seeds))
    atol = 1e-12 if plane.is_dual or window.log.any() else 1e-3 * _RTOL * window.span.min()
    options = Options("compiled", _RTOL / _magnification(window), atol, _STEPS, checks_rounding=False)
    w, theta = np.full((2, len(seeds), n, plane.d), np.nan)
    moving, filled = np.arange(len(seeds)), np.zeros(len(seeds), int)
    for _ in range(_ROUNDS):
        runs = Runs(states, states, np.ones(len(states)))
        part = compiled.integrate(system, runs, Request(lengths[-1], lengths), options, patience=compiled.ENDLESS)
        line, place = np.nonzero(np.arange(n) < np.minimum(part.count, n - filled)[:, None])
        at = moving[line], filled[line] + place
        w[at], theta[at] = part.w[line, place], part.state[line, place]
        goes_on = (part.outcome == MAX_STEPS) & (part.count > 0) & (filled + part.count < n)
        moving, filled, states = moving[goes_on], (filled + part.count)[goes_on], part.last_state[goes_on]
        if not len(moving):
            break
    # Where w has rounded to an edge, theta cannot be found from it.
    return plane.project(theta) if plane.is_dual and system.is_dual else plane.place(w), w


def _magnification(window: Window) -> float:
    """How many times larger the coordinates are than their changes across the window."""
    size = np.where(window.log, 1, np.maximum(np.abs(window.low), np.abs(window.high)))
    return float((size / window.span).max(initial=1))


class _UnitSpeedFlow(GradientFlow):
    def __init__(self, plane: Plane, window: Window, sign: float) -> None:
        super().__init__(sets.relaxed(plane.problem, plane.d))
        self._plane, self._window, self._sign = plane, window, sign
        geometry = plane.problem.geometry
        if isinstance(geometry, Potential) and geometry.kernels.inverse is None:
            # A numerical inverse costs far more than a picture's accuracy needs.
            self.is_dual = plane.is_dual and bool(window.log.any())
        elif self.may_saturate and not plane.is_dual and self.in_primal_coordinates():
            self.is_dual = False

    def rate(self, layout: Layout, held: np.ndarray) -> Routine:
        routines = self.problem.geometry._routines
        convert = routines.solve if self.is_dual else routines.product
        return _unit_rate(
            inner=super().rate(layout, held),
            convert=None if self.is_dual == self._plane.is_dual else convert(layout),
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
