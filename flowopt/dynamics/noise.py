"""The random numbers under a rule's `noise()`. As with samples of rows, each is a hash of a key and a position."""

from __future__ import annotations

import numpy as np
from numba import int64, uint64

from flowopt.dynamics.sampling import Streams, split_mix
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.kernels.blocks import LANES
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, Ints
from flowopt.kernels.routine import Routine, routine


def uniforms(streams: Streams, lanes: Lanes, runs: int, number: int) -> Routine:
    """`routine(first, second)`: two points that are uniform in (0, 1), for the rule's `noise()` of this number."""
    return _uniforms(
        repeat_keys=streams.keys,
        runs_in_repeat=runs // len(streams.keys),
        run=lanes.run,
        clock=lanes.clock,
        keys=np.zeros(lanes.layout.stride, np.int64),
        number=number,
        **lanes.layout._asdict(),
    )


@inlined
def _uniform(key: int, position: int) -> float:
    return (int64(uint64(split_mix(key, position)) >> uint64(12)) + 0.5) * 2.0**-52


@routine
def _uniforms(
    n: int,
    first: Floats,
    second: Floats,
    *,
    repeat_keys: Ints,
    runs_in_repeat: int,
    run: Ints,
    clock: Ints,
    keys: Ints,
    number: int,
    d: int,
    stride: int,
) -> None:
    if clock[0] == 0:  # The lanes hold new runs. Samples of rows take the positions from 0 up.
        for lane in range(stride):
            keys[lane] = split_mix(repeat_keys[run[lane] // runs_in_repeat], -1 - number)
    start = 2 * d * clock[0]
    if stride == 1:
        for i in range(d):
            first[i], second[i] = _uniform(keys[0], start + i), _uniform(keys[0], start + d + i)
    else:
        for i in range(d):
            for lane in range(n):
                first[i * LANES + lane] = _uniform(keys[lane], start + i)
                second[i * LANES + lane] = _uniform(keys[lane], start + d + i)
