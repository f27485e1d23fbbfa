"""The one loop under every scheme. It owns the step sizes, saving, averaging and the statuses.

A scheme supplies `advance(state, w, total, step)`, which moves the lanes by one step and adds to `total` the
points where it took gradients, times the step. It leaves a lane that it cannot move not finite. The state is
theta or, for a scheme in primal coordinates, the new point before it is checked.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flowopt.dynamics.arguments import LAST_ONLY, SAVE_LESS
from flowopt.dynamics.status import DIVERGED, LEFT_DOMAIN, MAX_STEPS
from flowopt.dynamics.steps import Plan
from flowopt.dynamics.trajectory import Record
from flowopt.kernels import threads
from flowopt.kernels.blocks import Layout, count_broken, fill, lane_magnitude, padded, put_lane, take_lane
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, Ints, advance_counter, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.kernels.threads import NEXT_BLOCK, STOP
from flowopt.memory import require_memory

_PROGRESS = threads.DONE
# A run that breaks down this far out has overflowed, whatever the immediate cause.
_FAR = 1e100


class Lanes:
    """What the driver shares with the routines of one thread."""

    def __init__(self, layout: Layout, starts_on_face: bool = False) -> None:
        self.layout = layout
        # Whether a run starts on a face where the metric is infinite, so that standing there is no breakdown.
        self.starts_on_face = starts_on_face
        # The run in each lane, and the count of steps that they have all taken.
        self.run = np.zeros(layout.stride, np.int64)
        self.clock = np.zeros(1, np.int64)
        # Why a lane is not finite, if `advance` knows better than the driver.
        self.status = np.zeros(layout.stride, np.int64)
        # An `advance` for one lane may put work off until `settle(state, w, total)`. The driver then looks
        # at the point only to save it, or after `advance` has raised the alarm.
        self.settle: Routine | None = None
        self.alarm = np.zeros(1, np.int64)


@dataclass
class Job:
    """A batch of runs."""

    name: str
    bind_advance: Callable[[Lanes], Routine]
    # The check of the objective's domain: see `Smooth.inside`.
    bind_inside: Callable[[Layout], Routine | None]
    layout: Layout
    plan: Plan
    every: int
    # The distinct starts (any, d), their mirror images if those are the state, and the start of each run.
    w0: np.ndarray
    theta0: np.ndarray | None
    origin: np.ndarray
    starts_on_face: bool = False
    # A quicker way to take many constant steps, given a layout and the cell for their count: see `euler_leap`.
    bind_leap: Callable[[Layout, np.ndarray], Routine | None] = lambda *_: None


def drive(job: Job, only: np.ndarray | None = None) -> Record:
    """Take all the runs, or `only` some of them, which leaves the rest of the record unset."""
    plan, layout, every = job.plan, job.layout, job.every
    runs, d = len(job.origin), layout.d
    length = plan.lengths(every)
    slots = int(length.max(initial=1))
    is_dual = job.theta0 is not None
    what = f"A history of {runs:,} by {slots:,} points in {d:,} coordinates"
    require_memory(runs * (slots * ((1 + is_dual) * d + 2.0) + 2.0 * d), what, SAVE_LESS)

    w = np.empty((runs, slots, d))
    theta = np.empty((runs, slots, d)) if is_dual else None
    totals, status, taken = np.empty((runs, d)), np.zeros(runs, np.int64), np.zeros(runs, np.int64)
    # With the longest runs first, the lanes of a block end together, and those that do not are at its front.
    order = np.argsort(-plan.count, kind="stable")
    order = order if only is None else order[np.isin(order, only)]

    def bind(control: np.ndarray) -> Routine:
        lanes, number = Lanes(layout, job.starts_on_face), np.zeros(1)
        return _drive(
            advance=job.bind_advance(lanes),
            leap=job.bind_leap(layout, number),
            number=number,
            settle=lanes.settle,
            alarm=lanes.alarm,
            inside=job.bind_inside(layout),
            schedule=plan.schedule and plan.schedule.bind(),
            control=control,
            order=order,
            origin=job.origin,
            w0=job.w0,
            state0=job.w0 if job.theta0 is None else job.theta0,
            scales=plan.scale,
            counts=plan.count,
            lasts=plan.last,
            limit=plan.limit,
            every=every,
            slots=slots,
            saved_w=w,
            saved_state=w if theta is None else theta,
            is_dual=is_dual,
            totals=totals,
            statuses=status,
            taken=taken,
            run=lanes.run,
            clock=lanes.clock,
            status=lanes.status,
            live=np.zeros(layout.stride, np.int64),
            blocks=layout.block(4),
            rows=layout.rows(3),
            runs=len(order),
            d=d,
            stride=layout.stride,
        )

    threads.run_workers(
        bind,
        blocks=-(-len(order) // layout.stride),
        calls=float(plan.count.max(initial=0)),
        description=job.name,
        total=float(plan.count.sum(dtype=float)),
    )
    start = job.w0[job.origin]
    return Record(
        t=plan.saved_times(every),
        w=w,
        theta=theta,
        length=length,
        status=status,
        stopped_at=plan.times(taken[:, None])[:, 0],
        steps=taken,
        start=start,
        step=None if plan.schedule else plan.scale,
        average=totals / plan.end[:, None] if plan.count.all() else start,
    )


@inlined
def _save(
    saved_w: Floats,
    saved_state: Floats,
    place: int,
    w: Floats,
    state: Floats,
    is_dual: bool,
    lane: int,
    d: int,
    stride: int,
) -> None:
    take_lane(at(saved_w, place * d), w, lane, d, stride)
    if is_dual:
        take_lane(at(saved_state, place * d), state, lane, d, stride)


@routine
def _drive(
    _: int,
    *,
    advance: Routine,
    leap: Routine | None,
    number: Floats,
    settle: Routine | None,
    alarm: Ints,
    inside: Routine | None,
    schedule: Routine | None,
    control: Ints,
    order: Ints,
    origin: Ints,
    w0: Floats,
    state0: Floats,
    scales: Floats,
    counts: Ints,
    lasts: Floats,
    limit: int,
    every: int,
    slots: int,
    saved_w: Floats,
    saved_state: Floats,
    is_dual: bool,
    totals: Floats,
    statuses: Ints,
    taken: Ints,
    run: Ints,
    clock: Ints,
    status: Ints,
    live: Ints,
    blocks: Floats,
    rows: Floats,
    runs: int,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    state, w, total = blocks, at(blocks, size), at(blocks, 2 * size)
    checked = at(blocks, 3 * size) if inside else w
    step, scale, factor = rows, at(rows, stride), at(rows, 2 * stride)
    # If every point is saved, attending to the lanes for each would take longer than the steps.
    saves_in_passing = every == 1 and not (settle or leap)
    burst = 4096 if settle else max(1, min(4096, (2**27 if leap else 2**20) // size))

    while True:
        first = advance_counter(at(control, NEXT_BLOCK), stride)
        if first >= runs:
            return
        n = min(stride, runs - first)
        fill(total, 0.0, size)
        for lane in range(padded(n, stride)):
            run[lane] = order[first + min(lane, n - 1)]
            live[lane], status[lane] = lane < n, 0
            step[lane] = scale[lane] = scales[run[lane]]
            put_lane(w, lane, at(w0, origin[run[lane]] * d), d, stride)
            put_lane(state, lane, at(state0, origin[run[lane]] * d), d, stride)

        k = slot = broken = no_leap_before = 0
        while n:
            # Attend to the lanes: save points, retire runs, shorten last steps, and see when to do so again.
            pause, is_due = min(limit, k + burst), False
            if saves_in_passing:
                slot, is_due = k, True
            elif every != LAST_ONLY:
                slot += k > slot * every
                is_due = k == slot * every
                pause = min(pause, (slot + is_due) * every)
            if settle and k and (broken or is_due or k == min(limit, counts[run[0]])):
                call(settle, 1, state, w, total)
            width, n, is_last = padded(n, stride), 0, False
            for lane in range(width):
                index = run[lane]
                has_broken = broken and not lane_magnitude(checked, lane, d, stride) < math.inf
                if live[lane]:
                    outcome, ends = 0, k == counts[index]
                    if has_broken:
                        reach = lane_magnitude(state, lane, d, stride)
                        far = reach > _FAR or lane_magnitude(w, lane, d, stride) == math.inf
                        outcome = status[lane] or (DIVERGED if far else LEFT_DOMAIN)
                    elif k == limit and not ends:
                        outcome = MAX_STEPS
                    unsaved = slot
                    if not has_broken and (is_due or ends):
                        # A run that has ended repeats its last point to the end of the history.
                        unsaved = slots if ends else slot + 1
                        for place in range(index * slots + slot, index * slots + unsaved):
                            _save(saved_w, saved_state, place, w, state, is_dual, lane, d, stride)
                    if outcome:
                        for place in range((index * slots + unsaved) * d, (index + 1) * slots * d):
                            saved_w[place] = saved_state[place] = math.nan
                        fill(at(totals, index * d), math.nan, d)
                    elif ends:
                        take_lane(at(totals, index * d), total, lane, d, stride)
                    if outcome or ends:
                        live[lane], statuses[index], taken[index] = 0, outcome, k - has_broken
                    else:
                        n = lane + 1
                        pause = min(pause, max(k + 1, counts[index] - 1))
                        if k + 1 == counts[index]:
                            step[lane], is_last = lasts[index], True
                if not live[lane]:
                    # An idle lane stands still at a good point, where it raises no alarm.
                    step[lane] = scale[lane] = 0.0
                    if has_broken:
                        put_lane(w, lane, at(w0, origin[index] * d), d, stride)
                        put_lane(state, lane, at(state0, origin[index] * d), d, stride)

            begin, width, broken = k, padded(n, stride), 0
            if control[STOP]:
                return
            if leap and n and pause - k > 2 and k >= no_leap_before:
                number[0] = pause - k
                call(leap, width, state, w, total, step)
                k, no_leap_before = k + int(number[0]), pause
            while n and k < pause and not (broken or control[STOP]):
                if schedule and not is_last:
                    number[0] = k + 1
                    call(schedule, 1, factor, number)
                    for lane in range(width):
                        step[lane] = scale[lane] * factor[0]
                clock[0] = k
                call(advance, width, state, w, total, step)
                if inside:
                    call(inside, width, checked, w)
                broken = alarm[0] if settle else count_broken(checked, width, d, stride)
                k += 1
                if saves_in_passing and k < pause and not broken:
                    for lane in range(n):
                        if live[lane]:
                            _save(saved_w, saved_state, run[lane] * slots + k, w, state, is_dual, lane, d, stride)
            if k - begin > 1 or d > 64 or k % 64 == 0:
                advance_counter(at(control, _PROGRESS), n * (k - begin if k - begin > 1 or d > 64 else 64))
