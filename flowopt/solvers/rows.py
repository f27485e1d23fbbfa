"""Linear equalities A w = b, for one lane: how far a point is from them, and their multipliers."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from flowopt.kernels.blocks import Layout, copy
from flowopt.kernels.matrices import multiply
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.convex import Curvature
from flowopt.solvers.linear import cholesky
from flowopt.solvers.search import EPSILON


class Rows:
    """Independent equalities, from a dense or CSR matrix. Each is scaled, exactly, to entries of about 1."""

    def __init__(self, matrix: Any, target: np.ndarray) -> None:
        is_dense = isinstance(matrix, np.ndarray)
        largest = abs(matrix).max(axis=1)
        scale = np.ldexp(2.0, -np.frexp(largest if is_dense else largest.toarray().ravel())[1])
        scaled = matrix * scale[:, None]
        self.matrix = np.ascontiguousarray(scaled) if is_dense else scaled.tocsr()
        self.target = target * scale
        self.count, self.d = matrix.shape
        self._absolute = abs(self.matrix)

    @property
    def first(self) -> np.ndarray:
        """The first row, of shape (d,)."""
        return self.matrix.T @ np.eye(1, self.count)[0]

    @cached_property
    def disjoint(self) -> tuple[np.ndarray, np.ndarray] | None:
        """If no two rows share a coordinate: the coefficient of each coordinate (d,), and the number of its row."""
        ones, is_used = np.ones(self.count), (self.matrix != 0).T
        if (is_used @ ones).max() > 1:
            return None
        return self.matrix.T @ ones, (is_used @ np.arange(self.count)).astype(np.int64)

    def combine(self) -> Routine:
        """`routine(out, y)`: A'y."""
        return multiply(self.matrix, True, 1)

    def excess(self) -> Routine:
        """`routine(excess, scale, w)`: A w - b, or 0 where that is only rounding, and |A| |w| + |b|."""
        return _excess(
            apply=multiply(self.matrix, False, 1),
            apply_absolute=multiply(self._absolute, False, 1),
            target=self.target,
            sizes=np.zeros(self.d),
            m=self.count,
            d=self.d,
        )

    def multipliers(self, curvature: Curvature | None, solve: Routine, ridge: float = 0.0) -> Routine:
        """`routine(y, w, r)` solves with the KKT matrix's Schur complement: A H^-1 A' y = r.

        Where that is singular, y is long in its null space. `ridge` is as for `cholesky`.
        With no curvature, H is constant.
        """
        d, apply = self.d, multiply(self.matrix, False, 1)
        image = _image(combine=self.combine(), solve=solve, apply=apply, work=np.zeros(2 * d), d=d)
        varying, is_constant = (curvature.varying, curvature.is_quadratic) if curvature else ((), True)
        return cholesky(image, d, varying, is_constant=is_constant, order=self.count, ridge=ridge)

    def reduce_smoothly(self, curvature: Curvature, solve: Routine, ridge: float) -> Routine:
        """`reduce`, roughly, where weights may vanish. Of a combination of rows it still leaves nothing."""
        return self.reduce(solve, self.multipliers(curvature, solve, ridge), self.reduce_orthogonally())

    def reduce_orthogonally(self) -> Routine:
        """`reduce` in the Euclidean metric."""
        same = _same(d=self.d)
        return self.reduce(same, self.multipliers(None, same))

    def reduce(self, solve: Routine, multipliers: Routine, first: Routine | None = None) -> Routine:
        """`routine(g, w)`: take from `g` the combination of rows that leaves A H^-1 g = 0."""
        return _reduce(
            first=first,
            solve=solve,
            apply=multiply(self.matrix, False, 1),
            multipliers=multipliers,
            combine=self.combine(),
            work=Layout(self.d + 2 * self.count).block(),
            m=self.count,
            d=self.d,
        )


@routine
def _excess(
    _: int,
    excess: Floats,
    scale: Floats,
    w: Floats,
    *,
    apply: Routine,
    apply_absolute: Routine,
    target: Floats,
    sizes: Floats,
    m: int,
    d: int,
) -> None:
    for i in range(d):
        sizes[i] = abs(w[i])
    call(apply, 1, excess, w)
    call(apply_absolute, 1, scale, sizes)
    for j in range(m):
        scale[j] += abs(target[j])
        gap = excess[j] - target[j]
        excess[j] = where(abs(gap) < EPSILON * (1 + math.sqrt(d) / 16) * scale[j], 0.0, gap)


@routine
def _same(_: int, out: Floats, w: Floats, u: Floats, *, d: int) -> None:
    copy(out, u, d)


@routine
def _image(
    _: int, out: Floats, w: Floats, y: Floats, *, combine: Routine, solve: Routine, apply: Routine, work: Floats, d: int
) -> None:
    call(combine, 1, work, y)
    call(solve, 1, at(work, d), w, work)
    call(apply, 1, out, at(work, d))


@routine
def _reduce(
    _: int,
    g: Floats,
    w: Floats,
    *,
    first: Routine | None,
    solve: Routine,
    apply: Routine,
    multipliers: Routine,
    combine: Routine,
    work: Floats,
    m: int,
    d: int,
) -> None:
    drift, y = at(work, d), at(work, d + m)
    if first:
        call(first, 1, g, w)
    # Further passes win back the digits that the normal equations lose.
    for _ in range(1 if m == 1 else 3):
        call(solve, 1, work, w, g)
        call(apply, 1, drift, work)
        call(multipliers, 1, y, w, drift)
        call(combine, 1, work, y)
        for i in range(d):
            g[i] -= work[i]
