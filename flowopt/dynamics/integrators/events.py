"""Ending each step at the next event, where the field changes. Every integrator locates events by `aim`.

An event has a slack, which is positive until it happens. A step may end with it below zero by an allowance.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from flowopt.kernels.blocks import Layout, copy
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.model.faces import Faces
from flowopt.solvers.search import EPSILON

# So many parts of one step are enough to find any graze.
_MOST_PARTS = 200
# A shorter step than this share of the time cannot be told from none.
_RESOLUTION = 8 * EPSILON


def stopping_at_events(
    attempt: Routine,
    faces: Faces,
    layout: Layout,
    state: np.ndarray,
    w: np.ndarray,
    samples: np.ndarray,
    is_cut: np.ndarray,
) -> Routine:
    """An `attempt` from `state`, which turns down a step that passes an event and aims the next one at that.

    The given one leaves its point in `w`, and in `samples` its middle and end before any projection, and its `on_w`.
    The row `is_cut` tells whether an event decided the step's length or its fate.
    """
    return _attempt(
        attempt=attempt,
        update=faces.update,
        slacks=faces.slacks,
        allowance=faces.allowance,
        aim=_aim(count=faces.count, stride=layout.stride),
        state=state,
        new_w=w,
        samples=samples,
        is_cut=is_cut,
        w=layout.block(),
        found=layout.rows(4 * faces.count),
        rows=layout.rows(4),
        count=faces.count,
        **layout._asdict(),
    )


def first_event(
    slacks: Callable[[float], np.ndarray], allowance: Callable[[float], np.ndarray], start: float, end: float
) -> float | None:
    """The time of the first event along a step's dense output, given the slacks at a time and a part's allowance."""
    at_start, step, share = slacks(start), end - start, np.empty(1)
    aim = _aim(count=len(at_start), stride=1)
    for _ in range(_MOST_PARTS):
        stop = min(start + max(step, _RESOLUTION * end), end)
        found = np.array([at_start, slacks((start + stop) / 2), slacks(stop), allowance(stop - start)])
        aim(1, share, found)
        if share[0] < 1 and step > _RESOLUTION * end:
            step = (stop - start) * share[0]
        elif not (found[2] > -0.1 * found[3]).all():
            return stop
        elif stop == end:
            return None
        else:
            start, at_start, step = stop, found[2], (stop - start) * min(share[0] - 1, 4)
    return start


@routine
def _aim(n: int, share: Floats, found: Floats, *, count: int, stride: int) -> None:
    """`found` has the slacks at a step's start, middle and end, and their allowances.

    A share below 1 turns the step down, and is the one to try. Any other is where the next event is expected.
    """
    size = count * stride
    for lane in range(n):
        share[lane] = math.inf
    for j in range(count):
        for lane in range(n):
            k = j * stride + lane
            half = 0.5 * found[3 * size + k]
            # The target is the middle of the allowance.
            start, middle, end = max(found[k], 0.0) + half, found[size + k] + half, found[2 * size + k] + half
            bend = start + end - 2.0 * middle
            slope = (end - start - 2.0 * bend) / start
            # The first zero of the parabola through the three.
            zero = 2.0 / (math.sqrt(slope * slope - 8.0 * bend / start) - slope)
            zero = where(zero > 0.0, zero, math.inf)
            # One that starts on its face has no slope yet, so a zero of the parabola says little.
            is_leaving = start <= 3.0 * half
            has_passed = not min(middle, end) + 0.0 * (middle + end) >= -half
            # It can dip below zero and be back within the step, so a step in which it may have turned is halved.
            may_dip = (4.0 * bend > abs(end - start)) & (bend > min(start, middle, end) + half) & ~is_leaving
            shorter = where(zero < 1.0, where(is_leaving, max(zero, 0.1), min(zero, 0.999)), 0.5)
            ahead = where((end > half) & (zero > 1.0) & ~is_leaving, zero, math.inf)
            own = where(has_passed, shorter, where(may_dip, min(shorter, 0.5), ahead))
            share[lane] = where((own < share[lane]) & (found[k] < math.inf), own, share[lane])


@routine
def _attempt(
    n: int,
    step: Floats,
    left: Floats,
    error: Floats,
    t: Floats,
    *,
    attempt: Routine,
    update: Routine,
    slacks: Routine,
    allowance: Routine,
    aim: Routine,
    state: Floats,
    new_w: Floats,
    samples: Floats,
    is_cut: Floats,
    w: Floats,
    found: Floats,
    rows: Floats,
    count: int,
    d: int,
    stride: int,
) -> None:
    size, part = d * stride, count * stride
    # The step that ends at the next event, and the one that the error allowed before events cut it short.
    aimed, allowed, share, limit = rows, at(rows, stride), at(rows, 2 * stride), at(rows, 3 * stride)
    copy(w, new_w, size)
    call(update, n, found, state, w, step)
    for lane in range(n):
        if step[lane] == 0.0:
            aimed[lane], allowed[lane] = math.inf, 0.0
        longest = max(step[lane], allowed[lane])
        # The last stages of a long step stray, and would feel the face. A short step then covers the rest.
        reach = max(aimed[lane] * where(aimed[lane] > 0.05 * longest, 0.98, 1.0), _RESOLUTION * t[lane])
        if allowed[lane]:
            error[lane] = 2.0  # The field may have changed, so the last step says nothing of its stiffness.
        step[lane], limit[lane], allowed[lane] = longest, min(left[lane], reach), where(reach < longest, longest, 0.0)
    call(attempt, n, step, limit, error)
    call(slacks, n, at(found, part), samples, w)
    call(slacks, n, at(found, 2 * part), at(samples, size), w)
    call(allowance, n, at(found, 3 * part), w, at(samples, 2 * size), step)
    call(aim, n, share, found)
    for lane in range(n):
        aimed[lane], is_cut[lane] = math.inf, allowed[lane] != 0.0
        if share[lane] < 1.0 and step[lane] > _RESOLUTION * t[lane] and 0.0 <= error[lane] < math.inf:
            aimed[lane], error[lane], is_cut[lane] = share[lane] * step[lane], 2.0, 1.0
        elif not error[lane] <= 1.0:
            allowed[lane] = 0.0
        elif share[lane] > 1.0:
            aimed[lane] = (share[lane] - 1.0) * step[lane]
