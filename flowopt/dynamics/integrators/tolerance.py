"""How much error a step may make. Every integrator takes its tolerances from here.

They are on the point w, coordinate by coordinate. By default they do not depend on the units or the origin: atol
shrinks with a coordinate that has always been small, and rtol with one that has moved little for its size. An
absolute tolerance on theta says little about w, so an error of the state is judged by how far it moves the point.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics.integrators.segment import Options, Runs
from flowopt.dynamics.system import System
from flowopt.kernels.blocks import Layout, copy, lane_magnitude
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.search import EPSILON

# The blocks of a run's scales: its start; the size of each coordinate there; how far each has been from it; the
# largest size of the state; and how many times tighter than atol it is held, less 1.
ORIGIN, SIZE, REACH, PEAK, DEPTH = range(5)
# That of a coordinate that may grow back.
_DEEPEST = 1e100
# rtol holds in full for a coordinate that has moved by this share of its size.
_MOVED = 1e-3
# Coordinates are nudged in this many groups, so that in few dimensions each is nudged alone.
_GROUPS = 4
_ROUNDS = 30


class Tolerance:
    """The tolerances of the lanes of one thread, `safety` times tighter than the options."""

    rtol: float
    atol: float
    scales: Floats

    def __init__(self, system: System, layout: Layout, options: Options, safety: float) -> None:
        self._system, self._layout = system, layout
        self.rtol, self.atol = max(safety * options.rtol, EPSILON), safety * options.atol
        self.scales = layout.block(5).reshape(5, -1)
        if options.is_relative:
            self.scales[DEPTH].reshape(layout.d, -1)[system.may_regrow(layout.d)] = _DEEPEST
        self.first_reach = 0.0 if options.is_relative else math.inf

    def begin(self, runs: Runs) -> None:
        """`begin_scales`, for a layout of one lane and one run."""
        origin = runs.origins[0]
        self.scales[ORIGIN], self.scales[SIZE] = origin, np.where(origin, np.abs(origin), runs.units[0])
        self.scales[REACH], self.scales[PEAK] = self.first_reach, 0.0

    def on_state(self, view: Routine | None = None) -> Routine:
        """`routine(allowed, state, w, on_w)` for one lane: how far each coordinate of the state may be off.

        It also does what `view` does, and remembers the point. On entry, `allowed` holds the last answer, or NaN.
        It is NaN on return if the state is outside the domain.
        """
        problem, d = self._system.problem, self._layout.d
        groups = 1 if problem.geometry._routines.separable and not problem._space.has_constraint else min(d, _GROUPS)
        spread = 4.0 * EPSILON * (len(problem._space.equalities(self._system.point_layout(self._layout).d)[1]) > 1)
        view, work = view or self._system.view(self._layout), self._layout.block(2)
        return _on_state(view=view, tolerance=self, work=work, groups=groups, spread=spread, d=d)


@inlined
def begin_scales(scales: Floats, k: int, origin: float, unit: float, reach: float, size: int) -> None:
    """Those of one element of a block, at the start of a run."""
    scales[ORIGIN * size + k], scales[SIZE * size + k] = origin, where(origin != 0.0, abs(origin), unit)
    scales[REACH * size + k], scales[PEAK * size + k] = reach, 0.0


@inlined
def remember(tolerance: Tolerance, state: Floats, w: Floats, size: int) -> None:
    """Take note of a point on the path."""
    scales = tolerance.scales
    origin, reach, peak = at(scales, ORIGIN * size), at(scales, REACH * size), at(scales, PEAK * size)
    for k in range(size):
        reach[k] = max(reach[k], abs(w[k] - origin[k]))
    for k in range(size):
        peak[k] = max(peak[k], abs(state[k]))


@inlined
def point_tolerances(out: Floats, tolerance: Tolerance, w: Floats, size: int) -> None:
    rtol, atol, scales = tolerance.rtol, tolerance.atol, tolerance.scales
    origin, first, known = at(scales, ORIGIN * size), at(scales, SIZE * size), at(scales, REACH * size)
    depth = at(scales, DEPTH * size)
    for k in range(size):
        reach = max(known[k], abs(w[k] - origin[k]))
        relative = min(rtol * abs(w[k]), rtol / _MOVED * reach + 50 * EPSILON * abs(w[k]))
        out[k] = atol * min(1.0, first[k] + reach) / (1.0 + depth[k]) + relative + 1e-300


@inlined
def own_tolerance(tolerance: Tolerance, peak: float) -> float:
    """The state has a tolerance of its own, since w may have underflowed or be resting at a kink."""
    return tolerance.atol + tolerance.rtol * (1.0 + 0.1 * peak)


def allowed_errors(system: System, runs: Runs, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """The tolerances (count, d) on some states, and on their points. No coordinate is followed below atol."""
    d = runs.states.shape[1]
    tolerance = Tolerance(system, Layout(d), options, 1.0)
    tolerance.scales[DEPTH] = 0.0
    allowed, on_w = np.full((2, *runs.states.shape), np.nan)
    own = Runs(runs.states.copy(), *map(np.ascontiguousarray, runs[1:]))
    find, w, reach = tolerance.on_state(), np.empty(d), tolerance.first_reach
    _for_each_run(find=find, runs=own, scales=tolerance.scales, reach=reach, w=w, d=d)(len(allowed), allowed, on_w)
    return allowed, on_w


@routine
def _for_each_run(
    n: int, allowed: Floats, on_w: Floats, *, find: Routine, runs: Runs, scales: Floats, reach: float, w: Floats, d: int
) -> None:
    for run in range(n):
        for i in range(d):
            begin_scales(scales, i, runs.origins[run * d + i], runs.units[run], reach, d)
            w[i] = math.nan
        call(find, 1, at(allowed, run * d), at(runs.states, run * d), w, at(on_w, run * d))


@routine
def _on_state(
    _: int,
    allowed: Floats,
    state: Floats,
    w: Floats,
    on_w: Floats,
    *,
    view: Routine,
    tolerance: Tolerance,
    work: Floats,
    groups: int,
    spread: float,
    d: int,
) -> None:
    nudged, moved = work, at(work, d)
    call(view, 1, w, state)
    for i in range(d):
        if not abs(w[i]) + abs(state[i]) < math.inf:
            allowed[0] = math.nan
            return
    remember(tolerance, state, w, d)
    point_tolerances(on_w, tolerance, w, d)
    # A projection spreads the rounding of the largest coordinate over the others.
    shared = min(spread * lane_magnitude(state, 0, d, 1), 0.1 * tolerance.rtol)
    for i in range(d):
        loosest = own_tolerance(tolerance, tolerance.scales[PEAK * d + i])
        allowed[i] = min(8.0 * allowed[i], loosest) if allowed[i] > 0.0 else loosest

    for group in range(groups):
        for turn in range(_ROUNDS):
            copy(nudged, state, d)
            copy(moved, w, d)
            for i in range(group, d, groups):
                nudged[i] += allowed[i] if turn % 2 == 0 else -allowed[i]
            call(view, 1, moved, nudged)
            spill = 0.0
            for i in range(d):
                moved[i] = abs(moved[i] - w[i]) / on_w[i]
                if i % groups != group and moved[i] > spill:
                    spill = moved[i]
            is_settled = True
            for i in range(group, d, groups):
                # Off the edge of the domain, the other direction is tried before the nudge shrinks.
                excess = max(moved[i], spill) if moved[i] == moved[i] else 1e3 if turn % 2 else math.nan
                tightest = 4.0 * EPSILON * abs(state[i]) + shared + 1e-300
                if excess > 1.0:
                    allowed[i] = max(allowed[i] / excess, tightest)
                if not excess <= 16.0 and allowed[i] > tightest:
                    is_settled = False
            if is_settled:
                break
