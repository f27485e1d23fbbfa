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
from flowopt.dynamics.status import DIVERGED, LEFT_DOMAIN, MAX_STEPS
from flowopt.dynamics.stepping.step import ALARM, CLOCK, COUNT, SIZE, TIME
from flowopt.dynamics.steps import StepPlan
from flowopt.dynamics.trajectory import Record
from flowopt.kernels import threads
from flowopt.kernels.blocks import Layout, fill, lane_magnitude, padded, put_lane, take_lane
from flowopt.kernels.jit import inlined
from flowopt.kernels.kept import Kept
from flowopt.kernels.pointers import Floats, Ints, advance_counter, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.kernels.threads import NEXT_BLOCK, STOP
from flowopt.memory import require_memory

_PROGRESS = threads.DONE
# A run that breaks down this far out has overflowed, whatever the immediate cause.
_FAR = 1e100
# So many runs repay code for the very lengths of short arrays.
_LARGE = 256


class Lanes:
    """What the driver shares with the routines of one thread."""

    def __init__(self, layout: Layout, runs: int, *, has_average: bool = True) -> None:
        self.layout, self.count, self.has_average = layout, min(runs, layout.stride), has_average
        self.is_large = runs >= _LARGE and layout.stride > 1
        # The run in each lane, and the count of steps that they have all taken.
        self.run = np.zeros(layout.stride, np.int64)
        self.clock = np.zeros(1, np.int64)
        # Why a lane is not finite, if `advance` knows better than the driver.
        self.status = np.zeros(layout.stride, np.int64)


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
    # Where its routines are kept between calls, and all that they depend on beside the problem and the layout.
    kept: tuple[Kept, Hashable] | None = None


def drive(job: Job, only: np.ndarray | None = None) -> Record:
    """Take all the runs, or `only` some of them. For a run that broke down, `average` is its last good point."""
    plan, layout, every = job.plan, job.layout, job.every
    runs, d = len(job.origin), layout.d
    length = plan.lengths(every)
    slots = int(length.max(initial=1))
    is_dual = job.theta0 is not None
    what = f"A history of {runs:,} by {slots:,} points in {d:,} coordinates"
    require_memory(runs * (slots * ((1 + is_dual) * d + job.rows + 2.0) + 2.0 * d), what, SAVE_LESS)

    w, theta, declared = (np.empty((runs, slots, rows)) for rows in (d, d * is_dual, job.rows))
    totals, status, taken = np.empty((runs, d * job.has_average)), np.zeros(runs, np.int64), np.zeros(runs, np.int64)
    # With the longest runs first, the lanes of a block end together, and those that do not are at its front.
    order = np.argsort(-plan.count, kind="stable")
    order = order if only is None else order[np.isin(order, only)]

    kept, key = job.kept or (Kept(), None)
    key, runners = (key, layout, min(len(order), _LARGE)), []

    def bind(control: np.ndarray) -> Routine:
        runners.append(runner := kept.take(key) or _runner(job, len(order)))
        return _drive(
            **runner,
            schedule=plan.schedule and plan.schedule._bind(),
            control=control,
            order=order,
            origin=job.origin,
            w0=job.w0,
            carrier0=job.w0 if job.theta0 is None else job.theta0,
            declared0=job.w0 if job.declared0 is None else job.declared0,
            is_given=job.declared0 is not None,
            scales=plan.scale,
            counts=plan.count,
            lasts=plan.last,
            limit=plan.limit,
            elapsed=job.elapsed,
            every=every,
            slots=slots,
            saved_w=w,
            saved_theta=theta,
            saved_declared=declared,
            duals=d * is_dual,
            rows=job.rows,
            totals=totals,
            statuses=status,
            taken=taken,
            summed=totals.shape[1],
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
    for runner in runners:
        kept.give(key, runner, runner["advance"].size + 2 * len(runner["first_block"]))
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
    settings, rows = job.bind(lanes)._asdict(), (2 + job.has_average) * layout.d + job.rows
    settings["first_block"] = block = layout.rows(rows)
    settings["second_block"] = block if settings.pop("is_in_place") else layout.rows(rows)
    settings |= {"run": lanes.run, "clock": lanes.clock, "status": lanes.status}
    return settings | {"live": np.zeros(layout.stride, np.int64), "numbers": layout.rows(8)}


@inlined
def _save(saved: tuple[Floats, ...], place: int, block: Floats, lane: int, sizes: tuple[int, ...], stride: int) -> None:
    take_lane(at(saved[0], place * sizes[0]), block, lane, sizes[0], stride)
    if sizes[1]:
        take_lane(at(saved[1], place * sizes[1]), at(block, sizes[0] * stride), lane, sizes[1], stride)
    if sizes[2]:
        take_lane(at(saved[2], place * sizes[2]), at(block, 2 * sizes[0] * stride), lane, sizes[2], stride)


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
    advance: Routine,
    is_fused: bool,
    begin: Routine | None,
    review: Routine | None,
    settle: Routine | None,
    schedule: Routine | None,
    control: Ints,
    order: Ints,
    origin: Ints,
    w0: Floats,
    carrier0: Floats,
    declared0: Floats,
    is_given: bool,
    scales: Floats,
    counts: Ints,
    lasts: Floats,
    limit: int,
    elapsed: int,
    every: int,
    slots: int,
    saved_w: Floats,
    saved_theta: Floats,
    saved_declared: Floats,
    duals: int,
    rows: int,
    totals: Floats,
    summed: int,
    statuses: Ints,
    taken: Ints,
    run: Ints,
    clock: Ints,
    status: Ints,
    live: Ints,
    first_block: Floats,
    second_block: Floats,
    numbers: Floats,
    runs: int,
    d: int,
    stride: int,
) -> None:
    size, total = d * stride, (2 * d + rows) * stride
    saved, sizes, block, other = (saved_w, saved_theta, saved_declared), (d, duals, rows), first_block, second_block
    alarm, step, time = at(numbers, ALARM * stride), at(numbers, SIZE * stride), at(numbers, TIME * stride)
    scale, shared, factor = at(numbers, 3 * stride), at(numbers, 4 * stride), at(numbers, 6 * stride)
    # If every point is saved, attending to the lanes for each would take longer than the steps.
    saves_in_passing = every == 1 and not settle
    burst = 4096 if settle else max(1, min(4096, (2**27 if is_fused else 2**20) // size))

    while True:
        first = advance_counter(at(control, NEXT_BLOCK), stride)
        if first >= runs:
            return
        n = min(stride, runs - first)
        fill(at(block, total), 0.0, summed * stride)
        for lane in range(stride):
            run[lane] = order[first + min(lane, n - 1)]
            live[lane], status[lane], start = lane < n, 0, origin[run[lane]]
            step[lane] = scale[lane] = scales[run[lane]]
            time[lane] = elapsed * scale[lane]
            put_lane(block, lane, at(w0, start * d), d, stride)
            put_lane(at(block, size), lane, at(carrier0, start * d), d, stride)
            put_lane(at(block, 2 * size), lane, at(declared0, start * rows), rows * is_given, stride)

        k = slot = single_until = 0
        is_broken, clock[0], shared[CLOCK] = False, 0, elapsed
        if begin and not is_given:
            if schedule:
                shared[COUNT] = 1.0
                call(schedule, 1, factor, shared)
                fill(step, factor[0], stride)
            call(begin, padded(n, stride), block, block, numbers, shared)
        while n:
            # Attend to the lanes: save points, retire runs, shorten last steps, and see when to do so again.
            pause, is_due = min(limit, k + burst), False
            if saves_in_passing:
                slot, is_due = k, True
            elif every != LAST_ONLY:
                slot += k > slot * every
                is_due = k == slot * every
                pause = min(pause, (slot + is_due) * every)
            if settle and k and (is_broken or is_due or k == min(limit, counts[run[0]])):
                call(settle, 1, block)
            width, n, is_last = n, 0, False
            for lane in range(width):
                if not live[lane]:
                    continue
                index, outcome, ends = run[lane], 0, k == counts[run[lane]]
                has_broken = is_broken and not lane_magnitude(block, lane, d, stride) < math.inf
                if has_broken:
                    reach = lane_magnitude(at(block, size), lane, d, stride)
                    far = reach > _FAR or lane_magnitude(block, lane, d, stride) == math.inf
                    outcome = status[lane] or (DIVERGED if far else LEFT_DOMAIN)
                elif k == limit and not ends:
                    outcome = MAX_STEPS
                unsaved = slot
                if not has_broken and (is_due or ends):
                    # A run that has ended repeats its last point to the end of the history.
                    unsaved = slots if ends else slot + 1
                    for place in range(index * slots + slot, index * slots + unsaved):
                        _save(saved, place, block, lane, sizes, stride)
                for part in range(3 * (outcome > 0)):
                    fill(
                        at(saved[part], (index * slots + unsaved) * sizes[part]),
                        math.nan,
                        (slots - unsaved) * sizes[part],
                    )
                if outcome or ends:
                    take_lane(at(totals, index * d), other if outcome else at(block, total), lane, summed, stride)
                    live[lane], statuses[index], taken[index] = 0, outcome, k - has_broken
                    step[lane] = scale[lane] = 0.0
                else:
                    n = lane + 1
                    is_short = lasts[index] != scale[lane] or schedule != 0
                    pause = min(pause, max(k + 1, counts[index] - is_short))
                    if k + 1 == counts[index]:
                        step[lane], is_last = lasts[index], True

            begun, width, is_broken = k, padded(n, stride), False
            while n and k < pause and not (is_broken or control[STOP]):
                count = pause - k if is_fused and k >= single_until and not (schedule or saves_in_passing) else 1
                if schedule and not is_last:
                    shared[COUNT] = k + 1
                    call(schedule, 1, factor, shared)
                    for lane in range(width):
                        step[lane] = scale[lane] * factor[0]
                clock[0], shared[COUNT], shared[CLOCK] = k, count, elapsed + k
                call(advance, width, other, block, numbers, shared)
                is_broken = _is_alarmed(alarm, live, n)
                if is_broken and count > 1:
                    is_broken, single_until = False, pause
                    continue
                if is_broken and review:
                    call(review, width, other, block)
                block, other, k = other, block, k + count
                for lane in range(width):
                    time[lane] = time[lane] + step[lane] if schedule else (elapsed + k) * scale[lane]
                if saves_in_passing and k < pause and not is_broken:
                    for lane in range(n):
                        if live[lane]:
                            _save(saved, run[lane] * slots + k, block, lane, sizes, stride)
            if control[STOP]:
                return
            if k - begun > 1 or d > 64 or k % 64 == 0:
                advance_counter(at(control, _PROGRESS), n * (k - begun if k - begun > 1 or d > 64 else 64))
