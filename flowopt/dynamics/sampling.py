"""Which rows a stochastic run sees.

The rows of a repeat form one stream, and step k takes the k-th `batch_size` of them. The row at any position
is a hash of the repeat's key and of that position, so it depends on no scheme, thread or layout.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numba import int64, uint64

from flowopt.dynamics.arguments import require_rows, whole_number
from flowopt.dynamics.record import Record
from flowopt.dynamics.status import DONE, LEFT_DOMAIN
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.dynamics.steps import StepPlan
from flowopt.kernels.blocks import Layout, copy
from flowopt.kernels.gather import NEXT, SOON, ChosenRows, new_rows
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Ints, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.memory import require_memory
from flowopt.model.data import DataRoutines, Sample
from flowopt.model.problem import Problem

_RULES = ("uniform", "shuffle", "one_pass")
# Rows are drawn for this many positions at once, and so many more are known in time to prefetch them.
_WINDOW, _AHEAD = 252, 4
# A Feistel network mixes so few rows badly, and they are shuffled exactly.
_FEW_ROWS = 32


@dataclass(frozen=True)
class Streams:
    """The leading axis that `repeats` adds to a batch, if any, and a key for each repeat."""

    shape: tuple[int, ...]
    keys: np.ndarray


@dataclass(frozen=True)
class Sampling(Streams):
    """The checked keywords of a run that samples rows."""

    data: DataRoutines
    batch_size: int
    rule: str

    @property
    def default_steps(self) -> int | None:
        """The steps of a whole pass. Rows that do not fill a last batch are left out."""
        return max(self.data.count // self.batch_size, 1) if self.rule == "one_pass" else None

    def require_rows_for(self, plan: StepPlan) -> None:
        """Raise if one pass does not hold the rows that the steps need."""
        steps, count = min(int(plan.count.max()), plan.limit), self.data.count
        if self.rule == "one_pass" and steps * self.batch_size > count:
            column = self.data.kernels.formula.columns[0].name
            raise ValueError(
                f"One pass of {steps:,} steps with batch_size={self.batch_size} needs "
                f"{steps * self.batch_size:,} rows, but data column {column!r} has {count:,}, so row {count} "
                "is missing. Ask for less, or use sampling='shuffle'."
            )

    def check_ends(self, problem: Problem, record: Record, plan: StepPlan) -> None:
        """Fail the runs that end outside the domain of any row. The steps looked only at their samples."""
        if not self.data.kernels.conditions:
            return
        ends = problem.objective._evaluate(partial(self.data.mean, "inside"), record.w.shape[2], record.w[:, -1])
        is_outside = np.isnan(ends).any(axis=1) & (record.status == DONE)
        is_end = is_outside[:, None] & (np.arange(record.w.shape[1]) >= record.length[:, None] - 1)
        for array, where in (
            (record.w, is_end),
            (record.theta, is_end),
            (record.declared, is_end),
            (record.average, is_outside),
        ):
            if array is not None:
                array[where] = np.nan
        record.status[is_outside] = LEFT_DOMAIN
        record.steps -= is_outside
        record.stopped_at = plan.times(record.steps[:, None])[:, 0]

    def layout(self, problem: Problem, runs: int, d: int) -> Layout:
        """Lanes share no matrix of data, as each has its own rows, and they would make sparse rows dense."""
        in_lanes = runs > 1 and not self.data.is_sparse and problem._space.in_lanes
        return Layout.suited_to(runs, d, in_lanes, has_matrices=problem.geometry._has_matrices)

    def sample(self, lanes: Lanes, runs: int) -> Sample:
        """The sample of each lane at the current step, in a batch of this many runs in all."""
        stride, count = lanes.layout.stride, self.data.count
        rows, window = new_rows(stride), np.zeros((_WINDOW + _AHEAD) * stride, np.int64)
        keys = np.zeros(stride, np.int64)
        shared = {"window": window, "count": count, "stride": stride}
        if self.rule == "one_pass":
            draw = _in_order(**shared)
        elif self.rule == "uniform":
            draw = _uniform(keys=keys, **shared)
        else:
            draw = _shuffled(keys=keys, epoch_keys=np.zeros_like(window), bits=count.bit_length() // 2, **shared)
        choose = _choose(
            draw=draw,
            window=window,
            start=np.zeros(1, np.int64),
            rows=rows,
            keys=keys,
            repeat_keys=self.keys,
            runs_in_repeat=runs // len(self.keys),
            run=lanes.run,
            clock=lanes.clock,
            batch_size=self.batch_size,
            stride=stride,
        )
        return Sample(self.data, ChosenRows(self.batch_size, choose, rows))


def read_sampling(problem: Problem, batch_size: Any, sampling: Any, seed: Any, repeats: Any) -> Sampling | None:
    """Check the keywords of `run`. None stands for a run on the whole objective."""
    if not isinstance(sampling, str) or sampling not in _RULES:
        raise ValueError(f"sampling must be 'uniform', 'shuffle' or 'one_pass', not {sampling!r}.")
    if batch_size is None:
        given = {"sampling": sampling != "uniform", "seed": seed is not None, "repeats": repeats is not None}
        for name in filter(given.get, given):
            raise ValueError(
                f"{name}= is for stochastic runs, and without batch_size= each step uses all rows. "
                f"Give batch_size=, or leave out {name}=."
            )
        return None
    data = require_rows(problem, "batch_size= samples rows")
    size = whole_number(batch_size, "batch_size")
    width = sum(column[0].size for column in data.columns if isinstance(column, np.ndarray))
    require_memory(size * (4.0 + width), f"A sample of {size:,} rows", "Take a smaller batch_size.")
    streams = read_streams(seed, repeats)
    return Sampling(streams.shape, streams.keys, data, size, sampling)


def read_streams(seed: Any, repeats: Any) -> Streams:
    shape = () if repeats is None else (whole_number(repeats, "repeats"),)
    require_memory(8.0 * math.prod(shape), f"{math.prod(shape):,} repeats", "Ask for fewer.")
    root = _generator(seed).integers(2**63)
    # The first keys are the same however many follow.
    return Streams(shape, np.random.PCG64(root).random_raw(math.prod(shape)).view(np.int64))


def shared_seed(seed: Any) -> int:
    """A seed that gives the same samples each time it is used, as None and a Generator would not."""
    return int(seed if isinstance(seed, int | np.integer) else _generator(seed).integers(2**62))


def _generator(seed: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ValueError(
            f"seed must be a whole number that is not negative, a NumPy Generator or None, not {seed!r}."
        ) from None


@inlined
def split_mix(key: int, counter: int) -> int:
    """The output of the SplitMix64 generator at any count."""
    z = uint64(key) + uint64(counter) * uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64(z ^ (z >> uint64(31)))


@inlined
def _below(count: int, bits: int) -> int:
    """One of 0, ..., count - 1, each with the same probability to within 2^-53."""
    return int64(int64(uint64(bits) >> uint64(11)) * 2.0**-53 * count)


@inlined
def _swap_about(places: Ints, keys: Ints, n: int, count: int) -> None:
    """Follow each place through the swaps of Fisher and Yates that its key chooses."""
    for last in range(1, count):
        for k in range(n):
            place, other = places[k], _below(last + 1, split_mix(keys[k], last))
            places[k] = place + (last - other) * (int(place == other) - int(place == last))


@inlined
def _scramble(places: Ints, keys: Ints, n: int, count: int, bits: int) -> None:
    """Send each place through its key's Feistel network, on a grid 2^bits wide that holds the rows."""
    mask, height = (1 << bits) - 1, ((count - 1) >> bits) + 1
    for turn in range(3 if bits > 5 else 5):
        for k in range(n):
            high = places[k] >> bits
            low = (places[k] ^ split_mix(keys[k], 16 * high + 2 * turn)) & mask
            high += _below(height, split_mix(keys[k], 16 * low + 2 * turn + 1))
            places[k] = (high - height * (high >= height)) << bits | low


@routine
def _choose(
    j: int,
    *,
    draw: Routine,
    window: Ints,
    start: Ints,
    rows: Ints,
    keys: Ints,
    repeat_keys: Ints,
    runs_in_repeat: int,
    run: Ints,
    clock: Ints,
    batch_size: int,
    stride: int,
) -> None:
    position = clock[0] * batch_size + j
    if position == 0:  # The lanes hold new runs.
        for lane in range(stride):
            keys[lane] = repeat_keys[run[lane] // runs_in_repeat]
    if position == 0 or not 0 <= position - start[0] < _WINDOW:
        start[0] = position
        call(draw, position)
    drawn = at(window, (position - start[0]) * stride)
    if stride == 1:
        rows[0] = drawn[0]
    else:
        copy(rows, drawn, stride)
    rows[NEXT], rows[SOON] = drawn[stride], drawn[_AHEAD * stride]


@routine
def _in_order(start: int, *, window: Ints, count: int, stride: int) -> None:
    for k in range(_WINDOW + _AHEAD):
        for lane in range(stride):
            window[k * stride + lane] = min(start + k, count - 1)


@routine
def _uniform(start: int, *, window: Ints, keys: Ints, count: int, stride: int) -> None:
    for k in range(_WINDOW + _AHEAD):
        for lane in range(stride):
            window[k * stride + lane] = _below(count, split_mix(keys[lane], start + k))


@routine
def _shuffled(start: int, *, window: Ints, keys: Ints, epoch_keys: Ints, count: int, bits: int, stride: int) -> None:
    size = (_WINDOW + _AHEAD) * stride
    epoch, place = divmod(start, count)
    for first in range(0, size, stride):
        for lane in range(stride):
            window[first + lane], epoch_keys[first + lane] = place, split_mix(keys[lane], epoch)
        epoch, place = (epoch + 1, 0) if place + 1 == count else (epoch, place + 1)
    if count <= _FEW_ROWS:
        _swap_about(window, epoch_keys, size, count)
        return
    _scramble(window, epoch_keys, size, count, bits)
    for k in range(size):
        while window[k] >= count:  # The cycle leads back to a row.
            _scramble(at(window, k), at(epoch_keys, k), 1, count, bits)
