"""Routines that only call others in turn. One compiled loop serves them all, so a new chain compiles nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from flowopt.kernels.blocks import Layout, copy, fill
from flowopt.kernels.pointers import BLOCKS, Floats, Ints, at, call
from flowopt.kernels.routine import Routine, address_of, routine
from flowopt.symbolic.formula import Block

# A chain's table begins with the addresses of its blocks, and 0. Each call then has a row: its routine and, for each
# of its blocks, one of those addresses and an offset from it in bytes.
_HEAD, _ROW = BLOCKS + 1, 1 + 2 * BLOCKS


class _Argument(NamedTuple):
    """One of a chain's own blocks. As with an array, `block[k:]` is its part from k on."""

    position: int
    offset: int = 0

    def __getitem__(self, part: Any) -> Any:
        return _Argument(self.position, self.offset + 8 * part.start)


_ARGUMENTS = tuple(map(_Argument, range(BLOCKS)))


def chain(calls: Callable[..., Iterable[tuple[Any, ...]]]) -> Routine:
    """A routine from a function of its blocks, which lists each `(routine, *blocks)` to call. None is skipped.

    The blocks of a call may also be arrays, as in `chain(lambda out, _, u: [(solve, out, base, u)])`.
    """
    table, used = [0] * _HEAD, {}
    for inner, *blocks in calls(*_ARGUMENTS[: calls.__code__.co_argcount]):
        if inner:
            used[id(inner)] = inner
            table.append(inner.frame)
            for block in blocks:
                if isinstance(block, _Argument):
                    table += block.position, block.offset
                else:
                    used[id(block)] = block
                    table += BLOCKS, address_of(block)
            table += (BLOCKS, 0) * (BLOCKS - len(blocks))
    return _call_in_turn(*used.values(), table=np.array(table, np.int64), size=len(table))


def blockwise(blocks: Sequence[Block], binders: Sequence[Callable[[Layout], Any]], layout: Layout) -> Any:
    """Routines side by side, each on its own range of the coordinates of points. None if no binder gives any."""
    stride = layout.stride
    parts = [
        (bind(Layout(block.size, stride)), block.start * stride) for block, bind in zip(blocks, binders, strict=True)
    ]
    if not any(own for own, _ in parts):
        return None
    return chain(lambda a, b, c: [(own, a[start:], b[start:], c[start:]) for own, start in parts])


# These have no memory of their own, so all threads share them.


@lru_cache(maxsize=256)
def copying(size: int) -> Routine:
    """`routine(out, x)` for so many numbers."""
    return _copy(size=size)


@lru_cache(maxsize=256)
def filling(value: float, size: int) -> Routine:
    """`routine(out)`"""
    return _fill(value=value, size=size)


@lru_cache(maxsize=256)
def combining(a: float, b: float, size: int) -> Routine:
    """`routine(out, x, y)`: `out = a * x + b * y`."""
    return _combine(a=a, b=b, size=size)


@routine
def _call_in_turn(n: int, a: int, b: int, c: int, d: int, *, table: Ints, size: int) -> None:
    table[0], table[1], table[2], table[3] = a, b, c, d
    for start in range(_HEAD, size, _ROW):
        row = at(table, start)
        call(row[0], n, table[row[1]] + row[2], table[row[3]] + row[4], table[row[5]] + row[6], table[row[7]] + row[8])


@routine
def _copy(_: int, out: Floats, x: Floats, *, size: int) -> None:
    copy(out, x, size)


@routine
def _fill(_: int, out: Floats, *, value: float, size: int) -> None:
    fill(out, value, size)


@routine
def _combine(_: int, out: Floats, x: Floats, y: Floats, *, a: float, b: float, size: int) -> None:
    for k in range(size):
        out[k] = a * x[k] + b * y[k]
