"""Fetching chosen rows of data, dense or sparse, to where a kernel reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flowopt.kernels.blocks import LANES, VECTOR, Layout, copy, fill
from flowopt.kernels.jit import inlined
from flowopt.kernels.matrices import Csr
from flowopt.kernels.pointers import Floats, Ints, at, call, prefetch
from flowopt.kernels.routine import Routine, routine

# The hardware follows a long row by itself, once it has been shown this many numbers.
_MOST_PREFETCHED = 64
# The places before a selection's `rows` name the first lane's next row, and one that will soon follow.
NEXT, SOON = -1, -2


class ChosenRows(NamedTuple):
    """`size` rows for each lane. `choose(j)` writes the j-th of each lane to `rows`."""

    size: int
    choose: Routine
    rows: np.ndarray

    @classmethod
    def listed(cls, chosen: np.ndarray, stride: int = 1) -> ChosenRows:
        """The same rows for all lanes."""
        rows = new_rows(stride)
        return cls(len(chosen), _listed(chosen=chosen, last=len(chosen) - 1, rows=rows, stride=stride), rows)


def new_rows(stride: int) -> np.ndarray:
    return np.zeros(stride - SOON, np.int64)[-SOON:]


def gather_row(columns: Sequence[Any], rows: np.ndarray, stride: int) -> tuple[Routine, np.ndarray]:
    """`routine(n)`, and the block that it fills with each lane's row: one column after another, all dense."""
    widths = [int(np.prod(column.shape[1:])) for column in columns]
    block = Layout(sum(widths), stride).block()
    chain = None
    for column, target in zip(columns, np.split(block, np.cumsum(widths) * stride), strict=False):
        place = {"target": target, "rows": rows, "width": len(target) // stride, "stride": stride}
        if isinstance(column, np.ndarray):
            chain = _dense(source=column, slot=np.zeros(1, np.int64), following=chain, **place)
        else:
            chain = _scatter(source=Csr.of(column), following=chain, **place)
    assert chain is not None
    return chain, block


def gather_batch(columns: Sequence[Any], selection: ChosenRows) -> tuple[Routine, list[Any]]:
    """`routine(1)`, and the columns of `selection.size` rows that it fills. Sparse ones stay sparse."""
    count, choose, rows = selection
    slot, chain, batches = np.zeros(1, np.int64), None, []
    for column in columns:
        shape = (count, *column.shape[1:])
        if isinstance(column, np.ndarray):
            batch: Any = np.zeros(shape)
            width = batch.size // count
            chain = _dense(source=column, target=batch, rows=rows, slot=slot, width=width, stride=1, following=chain)
        else:
            room = count * int(np.diff(column.indptr).max())
            batch = _SparseRows(np.zeros(count + 1, np.int64), np.zeros(room, np.int64), np.zeros(room), shape)
            chain = _append(source=Csr.of(column), target=Csr.of(batch), rows=rows, slot=slot, following=chain)
        batches.append(batch)
    return _each(choose=choose, gather=chain, slot=slot, count=count), batches


class _SparseRows(NamedTuple):
    """A CSR matrix with room to spare, which SciPy's would trim."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    shape: tuple[int, ...]


@inlined
def prefetch_span(start: Floats, length: int) -> None:
    for k in range(0, min(length, _MOST_PREFETCHED), VECTOR):
        prefetch(at(start, k))
    prefetch(at(start, length - 1))


@routine
def _listed(j: int, *, chosen: Ints, last: int, rows: Ints, stride: int) -> None:
    fill(rows, chosen[j], stride)
    rows[NEXT] = rows[SOON] = chosen[min(j + 1, last)]


@routine
def _each(_: int, *, choose: Routine, gather: Routine, slot: Ints, count: int) -> None:
    for j in range(count):
        slot[0] = j
        call(choose, j)
        call(gather, 1)


@routine
def _dense(
    n: int,
    *,
    source: Floats,
    target: Floats,
    rows: Ints,
    slot: Ints,
    width: int,
    stride: int,
    following: Routine | None,
) -> None:
    if stride == 1:
        prefetch_span(at(source, rows[SOON] * width), width)
        copy(at(target, slot[0] * width), at(source, rows[0] * width), width)
    else:
        # Four lanes at a time, whose places in the target are neighbours.
        for lane in range(0, n, 4):
            a, b = at(source, rows[lane] * width), at(source, rows[lane + 1] * width)
            c, e = at(source, rows[lane + 2] * width), at(source, rows[lane + 3] * width)
            for i in range(width):
                place = at(target, i * LANES + lane)
                place[0], place[1], place[2], place[3] = a[i], b[i], c[i], e[i]
    if following:
        call(following, n)


@routine
def _scatter(
    n: int, *, source: Csr, target: Floats, rows: Ints, width: int, stride: int, following: Routine | None
) -> None:
    starts, indices, entries = source
    fill(target, 0.0, width * stride)
    for lane in range(n):
        for k in range(starts[rows[lane]], starts[rows[lane] + 1]):
            target[indices[k] * stride + lane] = entries[k]
    if following:
        call(following, n)


@routine
def _append(n: int, *, source: Csr, target: Csr, rows: Ints, slot: Ints, following: Routine | None) -> None:
    old, new = source.starts[rows[0]], target.starts[slot[0]]
    length = source.starts[rows[0] + 1] - old
    for k in range(length):
        target.indices[new + k], target.entries[new + k] = source.indices[old + k], source.entries[old + k]
    target.starts[slot[0] + 1] = new + length
    if following:
        call(following, n)
