"""Blocks: how points lie in memory, and the loops over them that all routines share.

A block holds one point in each lane, coordinate by coordinate: coordinate `i` of a lane is at
`i * stride + lane`. With a stride of `LANES`, loops vectorize across the lanes. With a stride of 1 a block is a
plain vector, and they vectorize along it.
"""

import math
from typing import NamedTuple

import numpy as np

from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, Ints, add_to, at, larger, prefetch
from flowopt.kernels.routine import address_of

LANES = 64
# The floats in a cache line, and in the widest vector register.
VECTOR = 8
_FEWEST_IN_LANES = 4
_LONGEST_IN_LANES = 64
_LONGEST_WITH_MATRICES = 10_000


class Layout(NamedTuple):
    """The shape of a block of points."""

    d: int
    stride: int = 1

    @classmethod
    def suited_to(cls, count: int, d: int, in_lanes: bool, *, has_matrices: bool = False) -> "Layout":
        """The faster layout for `count` points. Long vectors gain from lanes only by sharing a matrix."""
        longest = _LONGEST_WITH_MATRICES if has_matrices else _LONGEST_IN_LANES
        return cls(d, LANES if in_lanes and count >= _FEWEST_IN_LANES and d <= longest else 1)

    def block(self, count: int = 1) -> np.ndarray:
        """Zeroed memory for `count` blocks, one after another."""
        return self.rows(self.d * count)

    def rows(self, count: int = 1) -> np.ndarray:
        """Zeroed memory for `count` numbers in each lane, aligned so that no vector straddles cache lines."""
        size = count * self.stride
        if size < 2 * VECTOR:
            return np.zeros(size or 1)[:size]
        memory = np.zeros(size + VECTOR)
        start = -(address_of(memory) // memory.itemsize) % VECTOR
        return memory[start : start + size]


@inlined
def padded(n: int, stride: int) -> int:
    """The count of lanes to work on: whole vectors, so that no scalar remainder loop runs."""
    return min(stride, (n + VECTOR - 1) // VECTOR * VECTOR)


@inlined
def copy(out: Floats, source: Floats, count: int) -> None:
    for k in range(count):
        out[k] = source[k]


@inlined
def fill(out: Floats, value: float, count: int) -> None:
    for k in range(count):
        out[k] = value


@inlined
def dot(first: Floats, second: Floats, count: int) -> float:
    total = 0.0
    for k in range(count):
        total = add_to(total, first[k] * second[k])
    return total


@inlined
def lane_dots(out: Floats, first: Floats, second: Floats, n: int, d: int, stride: int) -> None:
    if stride == 1:
        out[0] = dot(first, second, d)
    else:
        fill(out, 0.0, n)
        for i in range(d):
            for lane in range(n):
                out[lane] += first[i * LANES + lane] * second[i * LANES + lane]


@inlined
def add_scaled(out: Floats, factor: float, scale: Floats, block: Floats, n: int, d: int, stride: int) -> None:
    """`out += factor * scale * block`, with a `scale` for each lane."""
    if stride == 1:
        weight = factor * scale[0]
        for i in range(d):
            out[i] += weight * block[i]
    else:
        for i in range(d):
            for lane in range(n):
                out[i * LANES + lane] += factor * scale[lane] * block[i * LANES + lane]


@inlined
def count_broken(block: Floats, n: int, d: int, stride: int) -> int:
    """How many of the block's numbers are not finite."""
    count = 0
    rows, width = (1, d) if stride == 1 else (d, n)
    for i in range(rows):
        for k in range(width):
            count += not abs(block[i * LANES + k]) < math.inf
    return count


@inlined
def lane_magnitude(block: Floats, lane: int, d: int, stride: int) -> float:
    """The largest absolute coordinate of a lane. It is infinite if any is, and otherwise NaN if any is."""
    largest = 0.0
    for i in range(d):
        size = abs(block[i * stride + lane])
        if size == math.inf:
            return size
        if size > largest or size != size:
            largest = size
    return largest


@inlined
def put_lane(block: Floats, lane: int, point: Floats, d: int, stride: int) -> None:
    if stride == 1:
        copy(block, point, d)
    else:
        for i in range(d):
            block[i * LANES + lane] = point[i]


@inlined
def take_lane(point: Floats, block: Floats, lane: int, d: int, stride: int) -> None:
    if stride == 1:
        copy(point, block, d)
    else:
        for i in range(d):
            point[i] = block[i * LANES + lane]


@inlined
def take_lanes(points: Floats, places: Ints, block: Floats, n: int, d: int, stride: int) -> None:
    """Each lane to its place among some points, unless that is negative."""
    if stride == 1:
        copy(at(points, places[0] * d), block, d * (places[0] >= 0))
    elif d:
        for i in range(d):
            for lane in range(n):
                if places[lane] >= 0:
                    points[places[lane] * d + i] = block[i * LANES + lane]
        # Each lane writes its own history, and the processor does not foresee so many streams.
        for lane in range(n):
            prefetch(at(points, (places[lane] + 1) * d + 2 * VECTOR))


@inlined
def lane_maxima(out: Floats, block: Floats, n: int, d: int, stride: int) -> None:
    """The largest coordinate of each lane, or NaN if any is."""
    if stride == 1:
        largest = block[0]
        for i in range(1, d):
            largest = larger(largest, block[i])
        out[0] = largest
    else:
        copy(out, block, n)
        for i in range(1, d):
            for lane in range(n):
                out[lane] = larger(out[lane], block[i * LANES + lane])
