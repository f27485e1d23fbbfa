"""The flow at unit speed on the screen. It has the flow's own paths, and evenly spaced points along them."""

from __future__ import annotations

import numpy as np

from flowopt.dynamics.integrators import compiled
from flowopt.dynamics.integrators.segment import THRIFTY, Options, Request, Runs
from flowopt.dynamics.status import MAX_STEPS
from flowopt.dynamics.unit_speed import UnitSpeedFlow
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
    problem, n = sets.relaxed(plane.problem, plane.d), len(lengths)
    system = UnitSpeedFlow(problem, plane.matrix, window.span, window.log, sign, is_dual=plane.is_dual)
    if system.is_dual == plane.is_dual:
        states = plane.origin + seeds @ plane.basis
    else:
        states = plane.lift(seeds) if plane.is_dual else sets.mirror_images(plane.problem, plane.lift(seeds))
    atol = 1e-12 if plane.is_dual or window.log.any() else 1e-3 * _RTOL * window.span.min()
    options = Options(THRIFTY, _RTOL / _magnification(window), atol, _STEPS, checks_rounding=False)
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
