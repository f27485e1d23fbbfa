"""Applying a routine to many points."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from flowopt.kernels.blocks import Layout, padded, put_lane, take_lane
from flowopt.kernels.pointers import Floats, Ints, advance_counter, at, call
from flowopt.kernels.pool import Pool
from flowopt.kernels.routine import Routine, routine
from flowopt.kernels.threads import DONE, NEXT_BLOCK, STOP, run_workers

Binder = Callable[[Layout], Routine]

_TILE = 512


def apply(bind: Binder, layout: Layout, length: int, *inputs: np.ndarray, pool: Pool | None = None) -> np.ndarray:
    """Run `routine(out, *inputs)` on each row of one or two (count, d) arrays, giving (count, length).

    `out` is NaN on entry, which tells an iterative routine that there is no earlier answer to start from.
    """
    first, second = (np.ascontiguousarray(inputs[k], float) for k in (0, -1))
    count = len(first)
    out = np.empty((count, length))
    if count == 1 and layout.stride == 1:
        alone = (pool and pool.take((bind, layout))) or bind(layout)
        if not alone.is_function:
            out.fill(np.nan)
            first, second = first.copy(), second.copy()
        alone(1, out, first, second)
        if pool:
            pool.give((bind, layout), alone, alone.size)
    elif count:
        out.fill(np.nan)
        run_workers(
            lambda control: _apply_to_rows(
                inner=bind(layout),
                control=control,
                results=out,
                first_rows=first,
                second_rows=second,
                count=count,
                length=length,
                d=layout.d,
                stride=layout.stride,
                out=layout.rows(length),
                first=layout.block(),
                second=layout.block(),
            ),
            blocks=-(-count // layout.stride),
            calls=1,
            description="evaluating",
            total=count,
        )
    return out


@routine
def _apply_to_rows(
    _: int,
    *,
    inner: Routine,
    control: Ints,
    results: Floats,
    first_rows: Floats,
    second_rows: Floats,
    count: int,
    length: int,
    d: int,
    stride: int,
    out: Floats,
    first: Floats,
    second: Floats,
) -> None:
    share = 64 if count > 4096 else stride  # Threads would contend for single rows.
    while not control[STOP]:
        begin = advance_counter(at(control, NEXT_BLOCK), share)
        if begin >= count:
            return
        for start in range(begin, min(begin + share, count), stride):
            n = min(stride, count - start)
            for lane in range(padded(n, stride)):
                row = start + min(lane, n - 1)
                put_lane(first, lane, at(first_rows, row * d), d, stride)
                put_lane(second, lane, at(second_rows, row * d), d, stride)
                put_lane(out, lane, at(results, row * length), length, stride)
            call(inner, padded(n, stride), out, first, second)
            for lane in range(n):
                take_lane(at(results, (start + lane) * length), out, lane, length, stride)
        advance_counter(at(control, DONE), share)


def distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The 2-norms (...) between two arrays of points of one shape (..., d), for a small d."""
    out = np.empty(first.shape[:-1])
    _distances(d=first.shape[-1])(out.size, out, *(np.ascontiguousarray(each, float) for each in (first, second)))
    return out


@routine
def _distances(count: int, out: Floats, first: Floats, second: Floats, *, d: int) -> None:
    for start in range(0, count, _TILE):
        rows = range(start, min(start + _TILE, count))
        for row in rows:
            out[row] = 0.0
        for i in range(d):
            for row in rows:
                out[row] += (first[row * d + i] - second[row * d + i]) ** 2
        for row in rows:
            out[row] = math.sqrt(out[row])
