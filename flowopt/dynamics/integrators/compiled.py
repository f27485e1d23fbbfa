"""The compiled integrator: many runs at once, each lane taking up the next run as soon as it is free."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import SAVE_LESS
from flowopt.dynamics.integrators.dop853 import dop853
from flowopt.dynamics.integrators.review import COARSE
from flowopt.dynamics.integrators.segment import STIFF, STUCK, Method, Options, Request, Runs, Segment
from flowopt.dynamics.integrators.taylor import may_have_series, taylor_method, taylor_program
from flowopt.dynamics.integrators.tolerance import begin_scales
from flowopt.dynamics.status import DONE, IMPRECISE, MAX_STEPS
from flowopt.dynamics.system import System
from flowopt.kernels import team, threads
from flowopt.kernels.blocks import Layout, copy, padded, put_lane, take_lane, take_lanes
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, Ints, advance_counter, at, call, where
from flowopt.kernels.program import Program
from flowopt.kernels.routine import Routine, routine
from flowopt.kernels.threads import NEXT_BLOCK, STOP
from flowopt.memory import require_memory
from flowopt.solvers.search import EPSILON

_PROGRESS = threads.DONE
# Every so many attempts, a run's pace is compared with the steps that it may still take.
_WINDOW = 256
# The patience of a run that has no stiff solver to go to.
ENDLESS = 2**61
_FIRST_CAPACITY = 96
_LONGEST_IN_CACHE = 2**19
# So many runs repay compiling a Taylor step at the default tolerance. At a tighter one, DOP853 takes more steps.
FEWEST_FOR_TAYLOR, _DEFAULT_RTOL = 256, 1e-9
# So do fewer runs, if they turn out to need this many steps between them.
_STEPS_FOR_TAYLOR = 30_000


def integrate(system: System, starts: Runs, request: Request, options: Options, patience: int) -> Segment:
    """Integrate some runs. One that would need over `patience` steps is STIFF.

    The choice of the method depends on nothing but these arguments, so neither do the results.
    """
    runs, d = starts.states.shape

    def attempt(chosen: Any, patience: int, program: Program | None) -> Segment:
        return _by_method(system, starts.select(chosen), request, options, patience, program)

    def taylor() -> Program | None:
        return taylor_program(system, d, options, is_dense=request.times is not None)

    work = runs * max((_DEFAULT_RTOL / options.rtol) ** (1 / 8), options.method == "auto")
    if options.method == "compiled" or work >= FEWEST_FOR_TAYLOR:
        segment, taken = attempt(slice(None), patience, program := taylor()), np.arange(runs)
    else:
        brief = min(patience, _STEPS_FOR_TAYLOR // runs) if may_have_series(system, d) else patience
        segment, program = attempt(slice(None), brief, None), None
        is_hopeless = (segment.steps * request.end > patience * segment.last_t) & (patience <= options.max_steps)
        if brief < patience and (taken := np.flatnonzero((segment.outcome == STIFF) & ~is_hopeless)).size:
            segment.put(taken, attempt(taken, patience, program := taylor()))
    # A series can overflow where the field does not, as beside an edge.
    if program and (again := taken[(segment.outcome[taken] != DONE) & (segment.outcome[taken] != STIFF)]).size:
        segment.put(again, attempt(again, patience, None))
    return segment


def _by_method(
    system: System, starts: Runs, request: Request, options: Options, patience: int, taylor: Program | None
) -> Segment:
    runs, d = starts.states.shape
    capacity = len(request.times) if request.times is not None else _FIRST_CAPACITY * request.every_step
    layout, ends = system.moving_layout(runs, d), np.full(runs, request.end)
    dense, pool, lent = request.times is not None, system.problem._pool, []
    key = system.key and (system.key, layout, options, dense, taylor)

    def worker(control: np.ndarray) -> Routine:
        make = partial(taylor_method, taylor) if taylor else dop853
        lent.append(pool.take(key) or make(system, layout, options, dense=dense))
        return bind(lent[-1], layout, starts, ends, request, options, patience, segment, control)

    while True:
        require_memory(runs * capacity * (2.0 * d + 1), f"The steps of {runs:,} flows", SAVE_LESS)
        segment = Segment.empty(runs, capacity, d)
        # One thread combines the stages. While its cache holds them, sharing the field only moves them to and fro.
        with team.paused() if team.SHORTEST_SHARED <= d < _LONGEST_IN_CACHE else nullcontext():
            blocks, calls = -(-runs // layout.stride), min(patience, options.max_steps, 1000)
            threads.run_workers(worker, blocks=blocks, calls=calls, description="flow", total=runs * 1000)
        while lent:
            method = lent.pop()
            pool.give(key, method, method.attempt.size)
        segment.count[segment.outcome == STIFF] = 0
        if segment.count.max() <= capacity:
            return segment
        # How many steps there are is known only now.
        capacity = int(segment.count.max())


def bind(
    method: Method,
    layout: Layout,
    starts: Runs,
    ends: np.ndarray,
    request: Request,
    options: Options,
    patience: int,
    segment: Segment,
    control: np.ndarray,
) -> Routine:
    """A worker that fills in a segment. If there are lanes for all, each run is in the lane of its number."""
    times = np.empty(0) if request.times is None else request.times
    return _integrate(
        method=method,
        starts=starts,
        segment=segment,
        control=control,
        ends=ends,
        times=np.append(times, np.inf),
        outputs=len(times),
        every_step=request.every_step,
        max_steps=options.max_steps,
        patience=patience,
        capacity=segment.t.shape[1],
        blocks=layout.block(3 if len(times) else 1),
        rows=layout.rows(11),
        tallies=np.zeros(4 * layout.stride, np.int64),
        runs=len(starts.states),
        **layout._asdict(),
    )


@inlined
def _keep(segment: Segment, places: Ints, w: Floats, state: Floats, n: int, d: int, stride: int) -> None:
    take_lanes(segment.w, places, w, n, d, stride)
    take_lanes(segment.state, places, state, n, d, stride)


@routine
def _integrate(
    _: int,
    *,
    method: Method,
    starts: Runs,
    segment: Segment,
    control: Ints,
    ends: Floats,
    times: Floats,
    outputs: int,
    every_step: bool,
    max_steps: int,
    patience: int,
    capacity: int,
    blocks: Floats,
    rows: Floats,
    tallies: Ints,
    runs: int,
    d: int,
    stride: int,
) -> None:
    size, state, new_state, new_w = d * stride, method.state, method.new_state, method.new_w
    w, between_w, between_state = blocks, at(blocks, size), at(blocks, 2 * size)
    t, step, left, error = rows, at(rows, stride), at(rows, 2 * stride), at(rows, 3 * stride)
    end, fraction, window_start = at(rows, 4 * stride), at(rows, 5 * stride), at(rows, 6 * stride)
    taken, attempts, unusual = at(rows, 7 * stride), at(rows, 8 * stride), at(rows, 9 * stride)
    # The next time to keep, and where a point goes.
    due, places = at(rows, 10 * stride), at(tallies, 3 * stride)
    run, count, reported = tallies, at(tallies, stride), at(tallies, 2 * stride)
    # Runs are claimed a few at a time, so that threads seldom meet.
    share = 16 if runs > 1024 else runs if runs <= stride else 1
    next_run = last_run = progress = n = 0
    has_room = True
    for lane in range(stride):
        run[lane], due[lane] = -1, math.inf
        t[lane] = end[lane] = left[lane] = 0.0
        put_lane(state, lane, starts.states, d, stride)

    while not control[STOP]:
        for lane in range(stride * has_room):
            if run[lane] >= 0 or next_run >= runs:
                continue
            if next_run == last_run:
                next_run = advance_counter(at(control, NEXT_BLOCK), share)
                last_run = next_run + share
            if next_run < runs:
                run[lane], next_run, n = next_run, next_run + 1, max(n, lane + 1)
                t[lane] = step[lane] = window_start[lane] = taken[lane] = attempts[lane] = 0.0
                count[lane], reported[lane], due[lane] = 0, 0, times[0]
                left[lane] = end[lane] = ends[run[lane]]
                first, unit = run[lane] * d, starts.units[run[lane]]
                for i in range(d):
                    k = i * stride + lane
                    state[k], w[k], new_w[k] = starts.states[first + i], math.nan, math.nan
                    begin_scales(method.scales, k, starts.origins[first + i], unit, method.first_reach, size)
        has_room = False
        while n and run[n - 1] < 0:
            n -= 1
        if not n:
            return
        width = padded(n, stride)
        call(method.attempt, width, step, left, error, t)

        is_extended = False
        while outputs:
            pending = 0
            for lane in range(n):
                ahead, is_last = due[lane] - t[lane], (step[lane] == left[lane]) | (t[lane] + step[lane] >= end[lane])
                is_due = (error[lane] <= 1.0) & (ahead < math.inf) & ((ahead <= step[lane]) | is_last)
                fraction[lane] = where(is_due, where(ahead > 0.0, ahead / step[lane], 0.0), -1.0)
                pending += is_due
            if not pending:
                break
            if not is_extended:
                if method.extend:
                    call(method.extend, width, between_w, between_state)
                copy(between_w, new_w, size)
                is_extended = True
            call(method.interpolate, width, between_w, between_state, fraction)
            for lane in range(n):
                places[lane] = run[lane] * capacity + count[lane] if fraction[lane] >= 0.0 else -1
                count[lane] += fraction[lane] >= 0.0
                if fraction[lane] >= 0.0:
                    due[lane] = times[count[lane]]
            _keep(segment, places, between_w, between_state, n, d, stride)

        for i in range(d):
            for lane in range(width):
                k, accepted = i * stride + lane, error[lane] <= 1.0
                state[k], w[k] = where(accepted, new_state[k], state[k]), where(accepted, new_w[k], w[k])

        for lane in range(width):
            reached = where(step[lane] == left[lane], end[lane], t[lane] + step[lane])
            t[lane] = where(error[lane] <= 1.0, reached, t[lane])
            left[lane] = end[lane] - t[lane]
            growth = 0.9 / math.sqrt(math.sqrt(math.sqrt(error[lane])))
            step[lane] *= where(growth > 0.2, min(growth, 10.0), 0.2)
            taken[lane] += error[lane] <= 1.0
            attempts[lane] += 1.0 - method.is_cut[lane]  # A step that an event cuts short is no sign of stiffness.
            is_routine = (left[lane] > 0.0) & (step[lane] > EPSILON * t[lane] + 1e-300)
            is_routine &= (taken[lane] < max_steps) & (attempts[lane] < _WINDOW) & (error[lane] != COARSE)
            unusual[lane] = where(is_routine, d > 64, 1.0)

        if every_step:
            for lane in range(n):
                is_kept, places[lane] = run[lane] >= 0 and error[lane] <= 1.0, -1
                if is_kept and count[lane] < capacity:
                    places[lane] = run[lane] * capacity + count[lane]
                    segment.t[places[lane]] = t[lane]
                count[lane] += is_kept
            _keep(segment, places, w, state, n, d, stride)

        for lane in range(n):
            if not unusual[lane] or run[lane] < 0:
                continue
            index, outcome = run[lane], -1
            if error[lane] == COARSE:
                outcome = IMPRECISE
            elif left[lane] <= 0.0:
                outcome = DONE
            elif not step[lane] > EPSILON * t[lane] + 1e-300:
                outcome = STUCK
            elif taken[lane] >= max_steps:
                outcome = STIFF if patience <= max_steps else MAX_STEPS
            elif attempts[lane] == _WINDOW:
                pace = (t[lane] - window_start[lane]) / _WINDOW
                if window_start[lane] and left[lane] > pace * patience and patience <= max_steps:
                    outcome = STIFF
                window_start[lane], attempts[lane] = t[lane], 0.0
            done = 1000 if outcome >= 0 else int(1000 * t[lane] / end[lane])
            progress, reported[lane] = progress + done - reported[lane], done
            if outcome >= 0:
                segment.outcome[index], segment.steps[index] = outcome, int(taken[lane])
                segment.count[index], segment.last_t[index] = count[lane], t[lane]
                take_lane(at(segment.last_w, index * d), w, lane, d, stride)
                take_lane(at(segment.last_state, index * d), state, lane, d, stride)
                run[lane], end[lane], left[lane], due[lane], has_room = -1, t[lane], 0.0, math.inf, True
        if progress > 20 * runs:
            advance_counter(at(control, _PROGRESS), progress)
            progress = 0
