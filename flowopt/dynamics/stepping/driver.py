"""The one loop under every scheme. It owns the step sizes, saving, averaging and the statuses.

A scheme supplies `advance(new, old, lanes, shared)`, as `step.py` describes it. That leaves a lane which it cannot move
not finite. If it can take many steps at once, and one of them fails, they are thrown away and taken one by one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flowopt.dynamics.arguments import LAST_ONLY, SAVE_LESS
from flowopt.dynamics.record import Record
from flowopt.dynamics.status import DIVERGED, LEFT_DOMAIN, MAX_STEPS
from flowopt.dynamics.stepping.step import ALARM, CLOCK, COUNT, SIZE, TIME
from flowopt.dynamics.steps import StepPlan
from flowopt.kernels import threads
from flowopt.kernels.blocks import Layout, fill, lane_magnitude, padded, put_lane, take_lane, take_lanes
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, Ints, advance_counter, at, call
from flowopt.kernels.pool import Pool
from flowopt.kernels.routine import Routine, routine
from flowopt.kernels.threads import NEXT_BLOCK, STOP
from flowopt.memory import require_memory

_PROGRESS = threads.DONE
# A run that breaks down this far out has overflowed, whatever the immediate cause.
_FAR = 1e100
# So many runs repay code for the very lengths of short arrays.
_LARGE = 256
# The driver's rows: each lane's constant step or factor, a step's fourth block, and the schedule's present step.
_SCALE, _SHARED, _FACTOR = 3, 4, 6


class Lanes:
    """What the driver shares with the routines of one thread."""

    # The run in each lane, whether it is still going, and the count of steps that they have all taken.
    run: Ints
    live: Ints
    clock: Ints
    # Why a lane is not finite, if `advance` knows better than the driver.
    status: Ints
    # Where each lane's point is to be saved.
    places: Ints
    # A step's third block, which the driver's own rows follow.
    numbers: Floats

    def __init__(self, layout: Layout, runs: int, *, has_average: bool = True) -> None:
        self.layout, self.count, self.has_average = layout, min(runs, layout.stride), has_average
        self.is_large = runs >= _LARGE and layout.stride > 1
        self.run, self.live, self.status, self.places = np.zeros((4, layout.stride), np.int64)
        self.clock, self.numbers = np.zeros(1, np.int64), layout.rows(_FACTOR + 1)


class Stepper(NamedTuple):
    """The routines of one thread."""

    advance: Routine
    # Whether it can take many steps in one call.
    is_fused: bool = False
    # Takes the same blocks, and gives the declared states their first values.
    begin: Routine | None = None
    # `routine(new, old)`: a second look at a step that has raised the alarm.
    review: Routine | None = None
    # An `advance` for one lane that works in place may put work off until `settle(block)`.
    settle: Routine | None = None
    is_in_place: bool = False


@dataclass
class Job:
    """A batch of runs."""

    name: str
    bind: Callable[[Lanes], Stepper]
    layout: Layout
    plan: StepPlan
    every: int
    # The distinct starts (any, d), their mirror images if those are the state, and the start of each run.
    w0: np.ndarray
    theta0: np.ndarray | None
    origin: np.ndarray
    # The rows that the declared states take, and their values (any, rows) at the starts, unless `begin` gives them.
    rows: int = 0
    declared0: np.ndarray | None = None
    # How many steps the rule takes to have gone before.
    elapsed: int = 0
    # If not, the record has only the times at which the runs end.
    has_times: bool = True
    has_average: bool = True
    # Whether the record has theta, if that is the state.
    has_theta: bool = True
    # Where its routines are kept between calls, and all that they depend on beside the problem and the layout.
    pool: tuple[Pool, Hashable] | None = None


class _Starts(NamedTuple):
    # The runs in the order in which they are taken, and the start of each.
    order: Ints
    runs: int
    origin: Ints
    w: Floats
    carrier: Floats
    declared: Floats
    # If not, `begin` gives the declared states.
    is_given: bool


class _Steps(NamedTuple):
    """As in `StepPlan` and `Job`."""

    scale: Floats
    count: Ints
    last: Floats
    limit: int
    schedule: Routine | None
    elapsed: int


class _Results(NamedTuple):
    # For each run and each of its slots: a point, and so many entries of theta and of the declared states.
    w: Floats
    theta: Floats
    declared: Floats
    duals: int
    rows: int
    slots: int
    every: int
    # For each run: so many entries of its sum for the average, its status, and its count of steps.
    totals: Floats
    summed: int
    status: Ints
    taken: Ints


def drive(job: Job, only: np.ndarray | None = None) -> Record:
    """Take all the runs, or `only` some of them. For a run that broke down, `average` is its last good point."""
    plan, layout, every = job.plan, job.layout, job.every
    runs, d = len(job.origin), layout.d
    length = plan.lengths(every)
    slots = int(length.max(initial=1))
    is_dual = job.theta0 is not None and job.has_theta
    what = f"A history of {runs:,} by {slots:,} points in {d:,} coordinates"
    require_memory(runs * (slots * ((1 + is_dual) * d + job.rows + 2.0) + 2.0 * d), what, SAVE_LESS)

    w, theta, declared = (np.empty((runs, slots, rows)) for rows in (d, d * is_dual, job.rows))
    totals, status, taken = np.empty((runs, d * job.has_average)), np.zeros(runs, np.int64), np.zeros(runs, np.int64)
    # With the longest runs first, the lanes of a block end together, and those that do not are at its front.
    order = np.argsort(-plan.count, kind="stable")
    order = order if only is None else order[np.isin(order, only)]

    pool, key = job.pool or (Pool(), None)
    key, runners = (key, layout, min(len(order), _LARGE)), []

    carrier0, declared0 = (job.w0 if given is None else given for given in (job.theta0, job.declared0))
    starts = _Starts(order, len(order), job.origin, job.w0, carrier0, declared0, job.declared0 is not None)
    results = _Results(w, theta, declared, d * is_dual, job.rows, slots, every, totals, totals.shape[1], status, taken)

    def bind(control: np.ndarray) -> Routine:
        runners.append(runner := pool.take(key) or _runner(job, len(order)))
        schedule = plan.schedule._bind() if plan.schedule else None
        steps = _Steps(plan.scale, plan.count, plan.last, plan.limit, schedule, job.elapsed)
        return _drive(**runner, starts=starts, steps=steps, results=results, control=control)

    threads.run_workers(
        bind,
        blocks=-(-len(order) // layout.stride),
        calls=float(plan.count.max(initial=0)),
        description=job.name,
        total=float(plan.count.sum(dtype=float)),
    )
    for runner in runners:
        pool.give(key, runner, runner["stepper"].advance.size + 2 * len(runner["block"]))
    start = job.w0 if runs == len(job.w0) == 1 else job.w0[job.origin]
    if plan.count.all():
        totals /= np.where(status, 1.0, plan.end)[:, None]
    return Record(
        t=plan.saved_times(every if job.has_times else LAST_ONLY),
        w=w,
        theta=theta if is_dual else None,
        length=length,
        status=status,
        stopped_at=plan.times(taken[:, None])[:, 0],
        steps=taken,
        start=start,
        step=None if plan.schedule else plan.scale,
        average=(totals if plan.count.all() else start.copy()) if job.has_average else None,
        declared=declared if job.rows else None,
    )


def _runner(job: Job, runs: int) -> dict[str, Any]:
    """The driver's settings that serve any number of calls: the routines and the memory of one thread."""
    layout, lanes = job.layout, Lanes(job.layout, runs, has_average=job.has_average)
    stepper, rows = job.bind(lanes), (2 + job.has_average) * layout.d + job.rows
    block = layout.rows(rows)
    other = block if stepper.is_in_place else layout.rows(rows)
    return {"stepper": stepper, "lanes": lanes, "block": block, "other": other, **layout._asdict()}


@inlined
def _load(block: Floats, lanes: Lanes, starts: _Starts, first: int, n: int, rows: int, d: int, stride: int) -> None:
    """Put n runs in the lanes. Any spare lanes repeat the last of them."""
    for lane in range(stride):
        lanes.run[lane] = starts.order[first + min(lane, n - 1)]
        lanes.live[lane], lanes.status[lane], start = lane < n, 0, starts.origin[lanes.run[lane]]
        put_lane(block, lane, at(starts.w, start * d), d, stride)
        put_lane(at(block, d * stride), lane, at(starts.carrier, start * d), d, stride)
        put_lane(at(block, 2 * d * stride), lane, at(starts.declared, start * rows), rows * starts.is_given, stride)


@inlined
def _save(results: _Results, places: Ints, block: Floats, n: int, d: int, stride: int) -> None:
    take_lanes(results.w, places, block, n, d, stride)
    take_lanes(results.theta, places, at(block, d * stride), n, results.duals, stride)
    take_lanes(results.declared, places, at(block, 2 * d * stride), n, results.rows, stride)


@inlined
def _blank(results: _Results, place: int, count: int, d: int) -> None:
    for history, size in ((results.w, d), (results.theta, results.duals), (results.declared, results.rows)):
        fill(at(history, place * size), math.nan, count * size)


@inlined
def _breakdown(block: Floats, lanes: Lanes, lane: int, d: int, stride: int) -> int:
    """The status of a lane whose point is not finite, and otherwise 0."""
    size = lane_magnitude(block, lane, d, stride)
    if size < math.inf:
        return 0
    is_far = size == math.inf or lane_magnitude(at(block, d * stride), lane, d, stride) > _FAR
    return lanes.status[lane] or (DIVERGED if is_far else LEFT_DOMAIN)


@inlined
def _is_alarmed(alarm: Floats, live: Ints, n: int) -> bool:
    count = 0
    for lane in range(n):
        count += live[lane] & (alarm[lane] != 0.0)
    return count > 0


@routine
def _drive(
    _: int,
    *,
    stepper: Stepper,
    lanes: Lanes,
    starts: _Starts,
    steps: _Steps,
    results: _Results,
    control: Ints,
    block: Floats,
    other: Floats,
    d: int,
    stride: int,
) -> None:
    run, live, numbers, schedule, every = lanes.run, lanes.live, lanes.numbers, steps.schedule, results.every
    alarm, step, time = at(numbers, ALARM * stride), at(numbers, SIZE * stride), at(numbers, TIME * stride)
    scale, shared, factor = at(numbers, _SCALE * stride), at(numbers, _SHARED * stride), at(numbers, _FACTOR * stride)
    slots, places, total = results.slots, lanes.places, (2 * d + results.rows) * stride
    # If every point is saved, attending to the lanes for each would take longer than the steps.
    saves_in_passing = every == 1 and not stepper.settle
    takes_many = stepper.is_fused and not (schedule or saves_in_passing)
    burst = 4096 if stepper.settle else max(1, min(4096, (2**27 if stepper.is_fused else 2**20) // (d * stride)))
    while True:
        first = advance_counter(at(control, NEXT_BLOCK), stride)
        if first >= starts.runs:
            return
        n = min(stride, starts.runs - first)
        _load(block, lanes, starts, first, n, results.rows, d, stride)
        fill(at(block, total), 0.0, results.summed * stride)
        for lane in range(stride):
            step[lane] = scale[lane] = steps.scale[run[lane]]
            time[lane] = steps.elapsed * scale[lane]
        k = slot = single_until = 0
        is_broken, lanes.clock[0], shared[CLOCK] = False, 0, steps.elapsed
        if stepper.begin and not starts.is_given:
            if schedule:
                shared[COUNT] = 1.0
                call(schedule, 1, factor, shared)
                fill(step, factor[0], stride)
            call(stepper.begin, padded(n, stride), block, block, numbers, shared)
        while n:
            # Attend to the lanes: save points, retire runs, shorten last steps, and see when to do so again.
            pause, is_due = min(steps.limit, k + burst), False
            if saves_in_passing:
                slot, is_due = k, True
            elif every != LAST_ONLY:
                slot += k > slot * every
                is_due = k == slot * every
                pause = min(pause, (slot + is_due) * every)
            if stepper.settle and k and (is_broken or is_due or k == min(steps.limit, steps.count[run[0]])):
                call(stepper.settle, 1, block)
            width, n, is_last = n, 0, False
            for lane in range(width):
                if not live[lane]:
                    continue
                index, ends, unsaved = run[lane], k == steps.count[run[lane]], slot
                breakdown = _breakdown(block, lanes, lane, d, stride) if is_broken else 0
                outcome = breakdown or MAX_STEPS * (k == steps.limit and not ends)
                if not breakdown and (is_due or ends):
                    # A run that has ended repeats its last point to the end of the history.
                    unsaved = slots if ends else slot + 1
                    for place in range(index * slots + slot, index * slots + unsaved):
                        places[0] = place
                        _save(results, places, at(block, lane), 1, d, stride)
                if outcome:
                    _blank(results, index * slots + unsaved, slots - unsaved, d)
                if outcome or ends:
                    kept = other if outcome else at(block, total)
                    take_lane(at(results.totals, index * d), kept, lane, results.summed, stride)
                    live[lane], results.status[index], results.taken[index] = 0, outcome, k - (breakdown > 0)
                    step[lane] = scale[lane] = 0.0
                else:
                    n, is_short = lane + 1, steps.last[index] != scale[lane] or schedule != 0
                    pause = min(pause, max(k + 1, steps.count[index] - is_short))
                    if k + 1 == steps.count[index]:
                        step[lane], is_last = steps.last[index], True
            begun, width, is_broken = k, padded(n, stride), False
            while n and k < pause and not (is_broken or control[STOP]):
                count = pause - k if takes_many and k >= single_until else 1
                if schedule and not is_last:
                    shared[COUNT] = k + 1
                    call(schedule, 1, factor, shared)
                    for lane in range(width):
                        step[lane] = scale[lane] * factor[0]
                lanes.clock[0], shared[COUNT], shared[CLOCK] = k, count, steps.elapsed + k
                call(stepper.advance, width, other, block, numbers, shared)
                is_broken = _is_alarmed(alarm, live, n)
                if is_broken and count > 1:
                    is_broken, single_until = False, pause
                    continue
                if is_broken and stepper.review:
                    call(stepper.review, width, other, block)
                block, other, k = other, block, k + count
                for lane in range(width):
                    time[lane] = time[lane] + step[lane] if schedule else (steps.elapsed + k) * scale[lane]
                if saves_in_passing and k < pause and not is_broken:
                    for lane in range(n):
                        places[lane] = run[lane] * slots + k if live[lane] else -1
                    _save(results, places, block, n, d, stride)
            if control[STOP]:
                return
            if k - begun > 1 or d > 64 or k % 64 == 0:
                advance_counter(at(control, _PROGRESS), n * (k - begun if k - begun > 1 or d > 64 else 64))
