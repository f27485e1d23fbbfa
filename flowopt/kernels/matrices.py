"""A constant matrix times a block, as a routine: BLAS if it is dense, a loop over its entries if sparse."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba.extending import get_cython_function_address

from flowopt.kernels.blocks import LANES, copy, dot, fill
from flowopt.kernels.pointers import Floats, Ints, at, call_address
from flowopt.kernels.routine import Routine, routine

# Below this many entries, a call to BLAS costs more than the arithmetic.
_SMALL = 1024


class Csr(NamedTuple):
    """The arrays of a matrix in compressed sparse rows."""

    starts: Ints
    indices: Ints
    entries: Floats

    @classmethod
    def of(cls, matrix: Any) -> Csr:
        return cls(np.asarray(matrix.indptr, np.int64), np.asarray(matrix.indices, np.int64), matrix.data)


@cache
def fortran_address(library: str, name: str) -> int:
    """The address of a subroutine in SciPy's "blas" or "lapack"."""
    return int(get_cython_function_address(f"scipy.linalg.cython_{library}", name))


def fortran_integers(*values: int | str) -> np.ndarray:
    """Integers and letters for Fortran to read by reference: each is in the low bytes of its own slot."""
    return np.array([ord(value) if isinstance(value, str) else value for value in values], np.int64)


def multiply(matrix: Any, transposed: bool, stride: int) -> Routine:
    """`routine(out, block)` sets `out` to `matrix @ block`, or to `matrix.T @ block`."""
    rows, columns = matrix.shape
    shape = {"rows": rows, "columns": columns, "transposed": transposed}
    if hasattr(matrix, "first_taken"):
        return _slice(
            start=matrix.first_taken * stride, size=rows * stride, whole=columns * stride, transposed=transposed
        )
    if not isinstance(matrix, np.ndarray):
        return _sparse(matrix=Csr.of(matrix), stride=stride, **shape)
    if stride == 1 and matrix.size < _SMALL:
        return _small(matrix=matrix, **shape)
    # Fortran sees the transpose of each array.
    constants = np.array([1.0, 0.0])
    if stride == 1:
        sizes = fortran_integers("N" if transposed else "T", columns, rows, 1)
        return _gemv(gemv=fortran_address("blas", "dgemv"), matrix=matrix, sizes=sizes, constants=constants)
    out_rows, in_rows = (columns, rows) if transposed else (rows, columns)
    sizes = fortran_integers("N", "T" if transposed else "N", 0, out_rows, in_rows, LANES, columns)
    return _gemm(gemm=fortran_address("blas", "dgemm"), matrix=matrix, sizes=sizes, constants=constants)


@routine
def _gemv(_: int, out: Floats, x: Floats, *, gemv: int, matrix: Floats, sizes: Ints, constants: Floats) -> None:
    mode, m, n, step = sizes, at(sizes, 1), at(sizes, 2), at(sizes, 3)
    call_address(gemv, mode, m, n, constants, matrix, m, x, step, at(constants, 1), out, step)


@routine
def _gemm(n: int, out: Floats, x: Floats, *, gemm: int, matrix: Floats, sizes: Ints, constants: Floats) -> None:
    sizes[2] = n
    plain, mode, lanes, out_rows, in_rows = sizes, at(sizes, 1), at(sizes, 2), at(sizes, 3), at(sizes, 4)
    stride, columns, one, zero = at(sizes, 5), at(sizes, 6), constants, at(constants, 1)
    call_address(gemm, plain, mode, lanes, out_rows, in_rows, one, x, stride, matrix, columns, zero, out, stride)


@routine
def _slice(_: int, out: Floats, x: Floats, *, start: int, size: int, whole: int, transposed: bool) -> None:
    if transposed:
        fill(out, 0.0, start)
        copy(at(out, start), x, size)
        fill(at(out, start + size), 0.0, whole - start - size)
    else:
        copy(out, at(x, start), size)


@routine
def _small(_: int, out: Floats, x: Floats, *, matrix: Floats, rows: int, columns: int, transposed: bool) -> None:
    if transposed:
        fill(out, 0.0, columns)
    for i in range(rows):
        if transposed:
            weight = x[i]
            for j in range(columns):
                out[j] += weight * matrix[i * columns + j]
        else:
            out[i] = dot(at(matrix, i * columns), x, columns)


@routine
def _sparse(
    n: int, out: Floats, x: Floats, *, matrix: Csr, rows: int, columns: int, transposed: bool, stride: int
) -> None:
    starts, indices, entries = matrix
    fill(out, 0.0, (columns if transposed else rows) * stride)
    for i in range(rows):
        if stride > 1:
            for k in range(starts[i], starts[i + 1]):
                target, source = (indices[k], i) if transposed else (i, indices[k])
                entry = entries[k]
                for lane in range(n):
                    out[target * LANES + lane] += entry * x[source * LANES + lane]
        elif transposed:
            weight = x[i]
            for k in range(starts[i], starts[i + 1]):
                out[indices[k]] += entries[k] * weight
        else:
            total = 0.0
            for k in range(starts[i], starts[i + 1]):
                total += entries[k] * x[indices[k]]
            out[i] = total
