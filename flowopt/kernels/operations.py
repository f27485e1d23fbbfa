"""The routines under `symbolic/operations.py`: BLAS and LAPACK for matrices, which lie in a block row by row."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from flowopt.kernels.blocks import LANES, count_broken, fill, put_lane, take_lane
from flowopt.kernels.matrices import fortran_address, fortran_integers
from flowopt.kernels.pointers import Floats, Ints, at, call, call_address, larger
from flowopt.kernels.routine import Routine, routine

# Below this many multiplications, a call to BLAS costs more than they do.
_SMALL = 256
# It stands for a pivot of zero, which then cancels between the determinant and the inverse.
_TINY = 2.0**-300


def matrix_product(stride: int, m: int, k: int, n: int, first: int, second: int) -> Routine:
    """`routine(out, a, b)`: the product of an m by k and a k by n matrix, either of which may lie transposed."""
    if stride > 1 or m * k * n < _SMALL:
        steps = np.array([*((1, m) if first else (k, 1)), *((1, k) if second else (n, 1))], np.int64)
        product = _by_loops(steps=steps * stride, m=m, k=k, n=n, stride=stride)
    else:
        # Fortran sees the transpose of each array, so the factors change places.
        sizes = fortran_integers("NT"[second], "NT"[first], n, m, k, k if second else n, m if first else k)
        product = _by_gemm(gemm=fortran_address("blas", "dgemm"), sizes=sizes, constants=np.array([1.0, 0.0]))
    product.size += m * k * n * stride // 8
    return product


def inverse(stride: int, n: int, *, is_adjugate: bool = False) -> Routine:
    """`routine(out, size, sign, x)`: the transposed inverse, and the determinant's log magnitude and sign.

    The adjugate form gives the cofactors and the determinant itself.
    """
    lapack = {name: fortran_address("lapack", f"d{name}") for name in ("getrf", "getri")}
    memory = {"integers": fortran_integers(n, 64 * n, 0), "pivots": np.zeros(n, np.int64), "work": np.zeros(64 * n)}
    one = _inverse(**lapack, **memory, n=n, is_adjugate=is_adjugate)
    one.size += n**3 // 2
    return lane_by_lane(one, stride, n * n, 1, 1, n * n)


def eigen(stride: int, n: int) -> Routine:
    """`routine(vectors, values, x)` for the symmetric part of x. The vectors are rows, and the values rise."""
    floats, integers = 1 + 6 * n + 2 * n * n + 64 * n, 3 + 5 * n
    sizes, memory = fortran_integers("V", "L", n, floats, integers, 0), np.zeros(integers, np.int64)
    one = _eigen(syevd=fortran_address("lapack", "dsyevd"), sizes=sizes, work=np.zeros(floats), memory=memory, n=n)
    one.size += 10 * n**3 + 1000
    return lane_by_lane(one, stride, n * n, n, n * n)


def lane_by_lane(one: Routine, stride: int, *lengths: int) -> Routine:
    """A routine for one lane, made to take many. Its blocks have these lengths, and only the last is read."""
    if stride == 1:
        return one
    sizes = np.array([*lengths, *[0] * (4 - len(lengths))], np.int64)
    many = _lane_by_lane(one=one, sizes=sizes, last=len(lengths) - 1, work=np.zeros(sum(lengths)))
    many.size *= stride
    return many


def others(stride: int, d: int, *, order: int = 0) -> Routine:
    """`routine(out, v, *directions)`: the product of all other elements, or its derivative along up to two vectors."""
    return _others(before=np.zeros(4 * d), order=order, d=d, stride=stride)


def peak(stride: int, rows: int, columns: int, axis: int) -> Routine:
    """`routine(out, x)`: the maxima of a matrix along axis 0 or 1."""
    return _peak(rows=rows, columns=columns, axis=axis, stride=stride)


# Each takes the stride, and then the settings of its node.
BINDERS: dict[str, Callable[..., Routine]] = {
    "matmul": matrix_product,
    "peak": peak,
    "inverse": inverse,
    "adjugate": partial(inverse, is_adjugate=True),
    "eigen": eigen,
    **{"others" + "'" * order: partial(others, order=order) for order in range(3)},
}


@routine
def _by_gemm(_: int, out: Floats, a: Floats, b: Floats, *, gemm: int, sizes: Ints, constants: Floats) -> None:
    n, m, k, one, zero = at(sizes, 2), at(sizes, 3), at(sizes, 4), constants, at(constants, 1)
    call_address(gemm, sizes, at(sizes, 1), n, m, k, one, b, at(sizes, 5), a, at(sizes, 6), zero, out, n)


@routine
def _by_loops(
    lanes: int, out: Floats, a: Floats, b: Floats, *, steps: Ints, m: int, k: int, n: int, stride: int
) -> None:
    fill(out, 0.0, m * n * stride)
    for i in range(m):
        for j in range(n):
            entry = at(out, (i * n + j) * stride)
            for inner in range(k):
                left, right = at(a, i * steps[0] + inner * steps[1]), at(b, inner * steps[2] + j * steps[3])
                if stride == 1:
                    entry[0] += left[0] * right[0]
                else:
                    for lane in range(lanes):
                        entry[lane] += left[lane] * right[lane]


@routine
def _peak(lanes: int, out: Floats, x: Floats, *, rows: int, columns: int, axis: int, stride: int) -> None:
    fill(out, -math.inf, (rows if axis else columns) * stride)
    for i in range(rows):
        for j in range(columns):
            entry, peak = at(x, (i * columns + j) * stride), at(out, (i if axis else j) * stride)
            for lane in range(lanes):
                peak[lane] = larger(peak[lane], entry[lane])


@routine
def _inverse(
    _: int,
    out: Floats,
    size: Floats,
    sign: Floats,
    x: Floats,
    *,
    getrf: int,
    getri: int,
    integers: Ints,
    pivots: Ints,
    work: Floats,
    n: int,
    is_adjugate: bool,
) -> None:
    for i in range(n):
        for j in range(n):
            out[j * n + i] = x[i * n + j]
    call_address(getrf, integers, integers, out, integers, pivots, at(integers, 2))
    logarithm, determinant, parity, is_singular = 0.0, 1.0, 1.0, False
    for i in range(n):
        is_singular |= out[i * n + i] == 0.0
        pivot = out[i * n + i] = out[i * n + i] or _TINY
        # LAPACK's integers have 32 bits, and count from 1.
        pivot *= 1.0 if (pivots[i >> 1] >> 32 * (i & 1)) & 0xFFFFFFFF == i + 1 else -1.0
        logarithm += math.log(abs(pivot))
        determinant *= pivot
        parity *= math.copysign(1.0, pivot)
    call_address(getri, integers, out, integers, pivots, work, at(integers, 1), at(integers, 2))
    factor = determinant if is_adjugate else math.nan if is_singular else 1.0
    for k in range(n * n):
        out[k] *= factor
    sign[0] = 0.0 if is_singular else parity
    if is_adjugate:
        size[0] = 0.0 if is_singular else determinant
    else:
        size[0] = -math.inf if is_singular else logarithm if parity > 0 else math.nan


@routine
def _eigen(
    _: int, vectors: Floats, values: Floats, x: Floats, *, syevd: int, sizes: Ints, work: Floats, memory: Ints, n: int
) -> None:
    for i in range(n):
        for j in range(i, n):
            vectors[i * n + j] = 0.5 * x[i * n + j] + 0.5 * x[j * n + i]
    side, info = at(sizes, 2), at(sizes, 5)
    info[0] = count_broken(x, 1, n * n, 1)
    if not info[0]:
        call_address(
            syevd, sizes, at(sizes, 1), side, vectors, side, values, work, at(sizes, 3), memory, at(sizes, 4), info
        )
    if info[0]:
        fill(vectors, math.nan, n * n)
        fill(values, math.nan, n)


@routine
def _lane_by_lane(
    n: int, a: Floats, b: Floats, c: Floats, d: Floats, *, one: Routine, sizes: Ints, last: int, work: Floats
) -> None:
    blocks = a, b, c, d
    own = work, at(work, sizes[0]), at(work, sizes[0] + sizes[1]), at(work, sizes[0] + sizes[1] + sizes[2])
    for lane in range(n):
        take_lane(own[last], blocks[last], lane, sizes[last], LANES)
        call(one, 1, own[0], own[1], own[2], own[3])
        for k in range(last):
            put_lane(blocks[k], lane, own[k], sizes[k], LANES)


@routine
def _others(
    n: int, out: Floats, v: Floats, a: Floats, b: Floats, *, before: Floats, order: int, d: int, stride: int
) -> None:
    """Products from both ends, which need no division. Each carries its derivatives along a, b and both."""
    for lane in range(n):
        for is_back in range(2):
            p, pa, pb, pab = 1.0, 0.0, 0.0, 0.0
            for count in range(d):
                i = d - 1 - count if is_back else count
                k, q = i * stride + lane, at(before, 4 * i)
                if not is_back:
                    q[0], q[1], q[2], q[3] = p, pa, pb, pab
                elif order == 2:
                    out[k] = q[0] * pab + q[1] * pb + q[2] * pa + q[3] * p
                else:
                    out[k] = q[0] * pa + q[1] * p if order else q[0] * p
                x, xa, xb = v[k], a[k] if order else 0.0, b[k] if order == 2 else 0.0
                p, pa, pb, pab = p * x, pa * x + p * xa, pb * x + p * xb, pab * x + pa * xb + pb * xa
