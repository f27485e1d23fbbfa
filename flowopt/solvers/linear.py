"""Solving with a symmetric matrix that is known only by its products: each gives `routine(out, w, g)`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowopt.kernels.blocks import Layout, copy, count_broken, dot, fill, lane_magnitude
from flowopt.kernels.jit import inlined
from flowopt.kernels.matrices import Csr, fortran_address, fortran_integers
from flowopt.kernels.pointers import Floats, Ints, at, call, call_address, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.search import HUGE

# Beyond these dimensions, with a preconditioner and without, factoring a matrix costs more than iterating.
ALWAYS_DENSE = 100
LARGEST_DENSE = 600
_RESIDUAL = 1e-14
# The share of its diagonal entry below which a pivot is only rounding.
_LEAST_PIVOT = 1e-14


def diagonal(product: Routine, layout: Layout, *, is_root: bool = False) -> Routine:
    ones = layout.block()
    ones[:] = 1
    return _diagonal(product=product, ones=ones, size=len(ones), is_root=is_root)


def cholesky(
    product: Routine,
    d: int,
    varying: Sequence[np.ndarray],
    *,
    is_constant: bool,
    order: int = 0,
    ridge: float = 0.0,
    is_root: bool = False,
) -> Routine:
    """For one lane. The factor is kept until the `varying` arrays change, or the point if it matters.

    If it `is_root`, it multiplies by the factor and does not solve.
    With an `order` of its own, the matrix need only be semidefinite: its diagonal is raised by the share `ridge`, and
    the solution is long in its null space.
    """
    point, m = np.zeros(d), order or d
    return _cholesky(
        product=product,
        changed=watch([*varying, *([] if is_constant else [point])]),
        stale=np.ones(1),
        lapack=0 if order else fortran_address("lapack", "dpotrf"),
        arguments=fortran_integers("U", m, 0),
        ridge=ridge,
        is_root=is_root,
        factor=np.zeros(m * m + m),
        point=point,
        m=m,
        d=d,
    )


def conjugate_gradients(product: Routine, preconditioner: Routine | None, d: int) -> Routine:
    """For one lane, in memory proportional to d."""
    return _conjugate_gradients(product=product, preconditioner=preconditioner, work=np.zeros(4 * d), d=d)


def watch(arrays: Sequence[np.ndarray]) -> Routine | None:
    """`routine(stale)` sets `stale[0]` to 1 if any of the arrays has changed since the last call, so that
    factors can be kept until then."""
    chain = None
    for array in arrays:
        chain = _watch(array=array, seen=np.full_like(array, np.nan), size=array.size, others=chain)
    return chain


class SparseFactors:
    """A constant sparse positive definite matrix, factored once."""

    def __init__(self, matrix: Any) -> None:
        from scipy.sparse import tril
        from scipy.sparse.linalg import splu

        # Without pivoting, U is D L' and rows and columns share one permutation.
        factors = splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        self._lower, self._d = Csr.of(tril(factors.L, -1, format="csr")), matrix.shape[0]
        self._pivots, self._position = factors.U.diagonal(), factors.perm_c.astype(np.int64)

    def solve(self) -> Routine:
        work = np.zeros(self._d)
        return _substitute(lower=self._lower, pivots=self._pivots, position=self._position, work=work, d=self._d)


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


@routine
def _diagonal(
    n: int, out: Floats, w: Floats, g: Floats, *, product: Routine, ones: Floats, size: int, is_root: bool
) -> None:
    call(product, n, out, w, ones)
    for k in range(size):
        out[k] = g[k] * math.sqrt(out[k]) if is_root else g[k] / out[k]


@inlined
def _forward(x: Floats, factor: Floats, count: int, m: int) -> None:
    for i in range(count):
        x[i] = (x[i] - dot(at(factor, i * m), x, i)) / factor[i * m + i]


@routine
def _cholesky(
    _: int,
    out: Floats,
    w: Floats,
    g: Floats,
    *,
    product: Routine,
    changed: Routine | None,
    stale: Floats,
    lapack: int,
    arguments: Ints,
    ridge: float,
    is_root: bool,
    factor: Floats,
    point: Floats,
    m: int,
    d: int,
) -> None:
    order, failure, unit = at(arguments, 1), at(arguments, 2), at(factor, m * m)
    if changed:
        copy(point, w, d)
        call(changed, 1, stale)
    if stale[0]:
        largest = 0.0
        for i in range(m):
            unit[i] = 1.0
            call(product, 1, at(factor, i * m), w, unit)
            unit[i] = 0.0
            factor[i * m + i] *= 1.0 + ridge
            largest = max(largest, factor[i * m + i])
        for i in range(m):
            row = at(factor, i * m)
            if not lapack:  # It would stop at a pivot of 0.
                _forward(row, factor, i, m)
                pivot = row[i] - dot(row, row, i)
                least = _LEAST_PIVOT * where(row[i] > 0.0, row[i], largest) if largest else 1.0
                row[i] = math.sqrt(where(pivot < least, least, pivot))
            elif row[i] == math.inf:
                # A coordinate of infinite curvature does not move, whatever it is coupled to.
                for j in range(m):
                    row[j] = factor[j * m + i] = 0.0
                row[i] = HUGE
        if lapack:
            call_address(lapack, arguments, order, factor, order, failure)
            if failure[0] or count_broken(factor, 1, m * m, 1):
                fill(out, math.nan, m)
                return
        stale[0] = 0.0
    if is_root:
        for i in range(m):
            out[i] = dot(at(factor, i * m), g, i + 1)
        return
    copy(out, g, m)
    _forward(out, factor, m, m)
    for i in range(m - 1, -1, -1):
        out[i] = x = out[i] / factor[i * m + i]
        for k in range(i):
            out[k] -= factor[i * m + k] * x


@inlined
def iterate_conjugate_gradients(
    product: Routine, precondition: Routine | None, out: Floats, w: Floats, g: Floats, work: Floats, d: int, width: int
) -> bool:
    """Says whether it has converged. `work` has 2 (d + width) entries, and is left with the residual in its first d.

    A preconditioner may give more than d entries, up to a `width`. The directions and `out` then have them too.
    """
    residual, image, direction = work, at(work, d), at(work, 2 * d)
    scaled = at(direction, width) if precondition else residual
    fill(out, 0.0, width)
    fill(direction, 0.0, width)
    # The squares of a very large or very small right side would be out of range.
    unit = max(lane_magnitude(g, 0, d, 1), 1e-300)
    for i in range(d):
        residual[i] = g[i] / unit
    first = previous = size = math.inf
    for iteration in range(20 * d):
        if precondition:
            call(precondition, 1, scaled, w, residual)
        size = dot(residual, scaled, d)
        first = where(iteration == 0, size, first)
        if not size > _RESIDUAL**2 * first:
            break
        for i in range(width):
            direction[i] = scaled[i] + size / previous * direction[i]
        call(product, 1, image, w, direction)
        for i in range(d):
            # A coordinate of infinite curvature does not move, and its product is infinity times zero.
            image[i] = where((direction[i] == 0.0) & (image[i] != image[i]), 0.0, image[i])
        length = size / dot(direction, image, d)
        if not 0.0 < length < math.inf:
            break
        for i in range(width):
            out[i] += length * direction[i] * unit
        for i in range(d):
            residual[i] -= length * image[i]
        previous = size
    for i in range(d):
        residual[i] *= unit
    return size <= _RESIDUAL**2 * first < math.inf


@routine
def _conjugate_gradients(
    _: int, out: Floats, w: Floats, g: Floats, *, product: Routine, preconditioner: Routine | None, work: Floats, d: int
) -> None:
    if not iterate_conjugate_gradients(product, preconditioner, out, w, g, work, d, d):
        fill(out, math.nan, d)


@routine
def _substitute(
    _: int, out: Floats, w: Floats, g: Floats, *, lower: Csr, pivots: Floats, position: Ints, work: Floats, d: int
) -> None:
    starts, indices, entries = lower
    for i in range(d):
        work[position[i]] = g[i]
    for i in range(d):
        for k in range(starts[i], starts[i + 1]):
            work[i] -= entries[k] * work[indices[k]]
    for i in range(d):
        work[i] /= pivots[i]
    for i in range(d - 1, -1, -1):
        for k in range(starts[i], starts[i + 1]):
            work[indices[k]] -= entries[k] * work[i]
    for i in range(d):
        out[i] = work[position[i]]
