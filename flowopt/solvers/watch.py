"""Noticing that arrays have changed, so that what was computed from them can be kept until they do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flowopt.kernels.blocks import copy
from flowopt.kernels.pointers import Floats, call
from flowopt.kernels.routine import Routine, routine


def watch(arrays: Sequence[np.ndarray]) -> Routine | None:
    """`routine(stale)` sets `stale[0]` to 1 if any of the arrays has changed since the last call."""
    chain = None
    for array in arrays:
        chain = _watch(array=array, seen=np.full_like(array, np.nan), size=array.size, others=chain)
    return chain


@routine
def _watch(n: int, stale: Floats, *, array: Floats, seen: Floats, size: int, others: Routine | None) -> None:
    changes = 0
    for k in range(size):
        changes += array[k] != seen[k]
    if changes:
        stale[0] = 1.0
        copy(seen, array, size)
    if others:
        call(others, n, stale)
