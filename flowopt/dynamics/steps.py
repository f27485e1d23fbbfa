"""Step sizes: constant, by a formula or from a list, and how many of them reach a horizon."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.arrays import read_only
from flowopt.dynamics.arguments import LAST_ONLY, whole_number
from flowopt.kernels.blocks import Layout
from flowopt.kernels.kernel import Kernel
from flowopt.kernels.pointers import Floats
from flowopt.kernels.routine import Routine, routine
from flowopt.model.points import as_floats
from flowopt.progress import progress
from flowopt.stored import Stored
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.reading.reader import read

# The most steps of a run, which take hours at the very best, and of all the runs of a batch.
MAX_STEPS, MAX_BATCH_STEPS = 10**12, 10**15
# A schedule's sum may never reach the horizon, so by default it stops much sooner.
MAX_SCHEDULED_STEPS = 1_000_000
# A horizon this close to a whole number of steps is that many steps: 0.3 / 0.1 is not quite 3.
_SLACK = 1e-12
_CHUNK = 2**16


class Schedule(Stored):
    """Step sizes that are listed one by one, as in ``Schedule([0.5, 0.25, 0.125])``."""

    def __init__(self, values: Any) -> None:
        self.values = read_only(as_floats(values, "A schedule"))
        if self.values.ndim != 1 or not self.values.size:
            raise ValueError(f"A schedule is a list of step sizes, but this has shape {self.values.shape}.")
        _require_positive(self.values, "Each step of a schedule")

    def __repr__(self) -> str:
        return f"Schedule({np.array2string(self.values, separator=', ', threshold=6)})"

    @property
    def _most(self) -> float:
        return len(self.values)

    def _sizes(self, start: int, stop: int) -> np.ndarray:
        """The sizes of the steps k = start + 1, ..., stop."""
        return self.values[start:stop]

    def _bind(self) -> Routine:
        """`routine(size, k)`"""
        return _look_up(values=self.values)

    def _running_sums(self, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """In chunks, so that memory does not grow: (start, the times after steps start, start + 1, ...)."""
        elapsed = lost = 0.0
        with progress("schedule", stop) as report:
            for start in range(0, stop, _CHUNK):
                terms = np.append(elapsed, self._sizes(start, min(start + _CHUNK, stop)))
                with np.errstate(all="ignore"):
                    sums = np.cumsum(terms)
                    # Knuth's two-sum gives what each addition lost to rounding.
                    added = np.diff(sums)
                    losses = np.cumsum(np.append(lost, (sums[:-1] - (sums[1:] - added)) + (terms[1:] - added)))
                elapsed, lost = sums[-1], losses[-1]
                report(start)
                yield start, np.where(np.isfinite(losses), sums + losses, sums)


class _FormulaSchedule(Schedule):
    _most = np.inf

    def __init__(self, source: Any) -> None:
        formula, _ = read(source, variables="k")
        self._expression, (self._k,) = formula.expression, formula.variables

    def __repr__(self) -> str:
        return repr(str(self._expression))

    def _sizes(self, start: int, stop: int) -> np.ndarray:
        return np.broadcast_to(evaluate(self._expression, {self._k: np.arange(start + 1.0, stop + 1)}), stop - start)

    def _bind(self) -> Routine:
        return _schedule_kernel(self._expression, self._k).bind({}, Layout(1))


@lru_cache(maxsize=64)
def _schedule_kernel(expression: sp.Expr, k: sp.Symbol) -> Kernel:
    return Kernel("step", [[k]], [expression])


@routine
def _look_up(_: int, size: Floats, k: Floats, *, values: Floats) -> None:
    size[0] = values[int(k[0]) - 1]


@dataclass
class StepPlan:
    """The steps of a batch of runs. The arrays have the batch's shape until `flatten`."""

    # The constant step, or the factor 1 on the schedule.
    scale: np.ndarray
    schedule: Schedule | None
    count: np.ndarray
    # The size of the last step, and the time after it.
    last: np.ndarray
    end: np.ndarray
    # Runs stop after this many steps, even short of their count.
    limit: int

    def flatten(self, batch: tuple[int, ...]) -> StepPlan:
        scale, count, last, end = (
            np.full(batch, array).ravel() for array in (self.scale, self.count, self.last, self.end)
        )
        if (total := np.minimum(count, self.limit).sum(dtype=float)) > MAX_BATCH_STEPS:
            raise ValueError(
                f"These {len(count):,} runs would take {total:.3g} steps in all, and the limit is "
                f"{MAX_BATCH_STEPS:.0e}. Take fewer runs, or fewer steps."
            )
        return StepPlan(scale, self.schedule, count, last, end, self.limit)

    def lengths(self, every: int) -> np.ndarray:
        """How many points each run saves."""
        return np.ones(len(self.count), np.int64) if every == LAST_ONLY else -(-self.count // every) + 1

    def saved_times(self, every: int) -> np.ndarray:
        """The times (runs, n) of the saved points. Runs with the same steps share one row of memory."""
        if len(self.count) > 1 and self.scale.min() == self.scale.max():
            first = StepPlan(self.scale[:1], self.schedule, self.count[:1], self.last[:1], self.end[:1], self.limit)
            (row,) = first.saved_times(every)
            return np.broadcast_to(row, (len(self.count), len(row)))
        slots = np.arange(self.lengths(every).max(initial=1))
        return self.times(self.count[:, None] if every == LAST_ONLY else slots[None] * every)

    def times(self, taken: np.ndarray) -> np.ndarray:
        """The times after some numbers of steps, of shape (runs, any) or broadcasting to it."""
        elapsed = taken * 1.0
        if self.schedule is not None:
            for start, sums in self.schedule._running_sums(min(taken.max(initial=0), self.count.max(initial=0) - 1)):
                inside = (start <= taken) & (taken < start + len(sums))
                elapsed[inside] = sums[taken[inside] - start]
        times = elapsed * self.scale[:, None]
        np.copyto(times, self.end[:, None], where=taken >= self.count[:, None])
        return times


def plan_steps(step: Any, steps: Any, t: Any, max_steps: Any, *, one_start: bool) -> StepPlan:
    """Check a run's `step`, `steps`, `t` and `max_steps`."""
    if steps is None and t is None and isinstance(step, Schedule):
        steps = step._most
    if (steps is None) == (t is None):
        raise ValueError("Give either steps=, the number of steps, or t=, the time to reach, and not both.")
    count = None if steps is None else whole_number(steps, "steps", least=0)
    horizon = None if t is None else _horizon(t)
    limit = None if max_steps is None else whole_number(max_steps, "max_steps")
    _require_an_end(count or 0, limit, "Ask for fewer steps.")
    if isinstance(step, str | Schedule) or (isinstance(step, sp.Basic) and step.free_symbols):
        return _scheduled(step if isinstance(step, Schedule) else _FormulaSchedule(step), count, horizon, limit)

    size = as_floats(step, "step")
    _require_positive(size, "step")
    if one_start and size.shape == (count,):
        raise ValueError(
            f"step has {count} entries and steps={count}, which could mean two things. For one run with these "
            "steps in turn, pass step=Schedule(values). For a batch with one run each, pass w0=[w0]."
        )
    with np.errstate(over="ignore"):
        exact = (horizon or 0) / size
    _require_an_end(exact.max() * (1 - _SLACK), limit, "Take a larger step or a shorter time.")
    limit = min(limit or MAX_STEPS, MAX_STEPS)
    if horizon is None:
        return StepPlan(size, None, np.array(min(count or 0, limit + 1)), size, size * count, limit)
    counts = np.minimum(np.ceil(exact * (1 - _SLACK)), limit + 1)
    last = np.where(abs(counts - exact) <= _SLACK * exact, size, horizon - (counts - 1) * size)
    return StepPlan(size, None, counts.astype(np.int64), last, np.array(horizon), limit)


def _scheduled(schedule: Schedule, count: int | None, horizon: float | None, limit: int | None) -> StepPlan:
    limit = min(limit or int(min(schedule._most, MAX_SCHEDULED_STEPS if count is None else MAX_STEPS)), MAX_STEPS)
    is_listed = isinstance(schedule._most, int)
    if is_listed and ((count or 0) > schedule._most or (horizon or 0) * (1 - _SLACK) > schedule.values.sum()):
        raise ValueError(
            f"The schedule has only {schedule._most} steps, which reach t = {schedule.values.sum():.6g}. "
            "Give a longer one, or ask for less."
        )
    target = np.inf if horizon is None else horizon * (1 - _SLACK)
    taken, before, after = 0, 0.0, 0.0
    for start, sums in schedule._running_sums(int(min(schedule._most, limit if count is None else min(count, limit)))):
        reached = int(np.append(sums >= target, True).argmax())
        used = min(reached, len(sums) - 1)
        sizes = schedule._sizes(start, start + used)
        for k in np.flatnonzero(~((sizes >= 0) & (sizes < np.inf)) | (sums[1 : used + 1] <= 0))[:1]:
            raise ValueError(f"The step {schedule!r} is {sizes[k]:g} at k = {start + k + 1}. It must be positive.")
        taken, before, after = start + used, sums[max(used - 1, 0)], sums[used]
        if after >= target:
            break
    last = float(schedule._sizes(taken - 1, taken)[0]) if taken else 0.0
    if horizon is not None and after * (1 - _SLACK) > horizon:
        last = horizon - before
    is_cut_short = after < target if count is None else taken < count
    end = after if horizon is None else horizon
    return StepPlan(np.array(1.0), schedule, np.array(taken + is_cut_short), np.array(last), np.array(end), limit)


def _require_an_end(count: float, limit: int | None, remedy: str) -> None:
    if min(count, limit or np.inf) > MAX_STEPS:
        raise ValueError(
            f"A run would take {count:.3g} steps, and the limit is {MAX_STEPS:.0e}, even with save='last'. {remedy}"
        )


def _horizon(t: Any) -> float:
    horizon = as_floats(t, "t")
    if horizon.ndim or not 0 <= horizon < np.inf:
        raise ValueError(
            f"For a scheme, t must be one finite time that is not negative, not {t!r}. "
            "For points at other times, call the trajectory with them."
        )
    return float(horizon)


def _require_positive(sizes: np.ndarray, name: str) -> None:
    if not sizes.size:
        raise ValueError("step is empty. Give at least one step size.")
    if not (sizes.min() > 0 and sizes.max() < np.inf):
        bad = sizes[~((sizes > 0) & (sizes < np.inf))].flat[0]
        raise ValueError(f"{name} must be positive and finite, not {bad:g}.")
