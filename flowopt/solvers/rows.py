"""Linear equalities A w = b, for one lane: how far a point is from them, and their multipliers."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from flowopt.kernels.blocks import Layout
from flowopt.kernels.chains import chain, combining, copying
from flowopt.kernels.matrices import multiply
from flowopt.kernels.pointers import Floats, call, where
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
            apply=self._apply(),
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
        (force, move), combine, apply = np.zeros((2, self.d)), self.combine(), self._apply()
        image = chain(lambda out, w, y: [(combine, force, y), (solve, move, w, force), (apply, out, move)])
        varying, is_constant = (curvature.varying, curvature.is_quadratic) if curvature else ((), True)
        return cholesky(image, self.d, varying, is_constant=is_constant, order=self.count, ridge=ridge)

    def reduce_smoothly(self, curvature: Curvature, solve: Routine, ridge: float) -> Routine:
        """`reduce`, roughly, where weights may vanish. Of a combination of rows it still leaves nothing."""
        return self.reduce(solve, self.multipliers(curvature, solve, ridge), self.reduce_orthogonally())

    def reduce_orthogonally(self) -> Routine:
        """`reduce` in the Euclidean metric."""
        same = chain(lambda out, _, u: [(copying(self.d), out, u)])
        return self.reduce(same, self.multipliers(None, same))

    def reduce(self, solve: Routine, multipliers: Routine, first: Routine | None = None) -> Routine:
        """`routine(g, w)`: take from `g` the combination of rows that leaves A H^-1 g = 0."""
        work, (drift, y) = Layout(self.d).block(), np.zeros((2, self.count))
        apply, combine, subtract = self._apply(), self.combine(), combining(1, -1, self.d)

        def calls(g: Any, w: Any) -> list[tuple[Any, ...]]:
            find = [(solve, work, w, g), (apply, drift, work), (multipliers, y, w, drift), (combine, work, y)]
            # Further passes win back the digits that the normal equations lose.
            return [(first, g, w), *[*find, (subtract, g, g, work)] * (1 if self.count == 1 else 3)]

        return chain(calls)

    def _apply(self) -> Routine:
        return multiply(self.matrix, False, 1)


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
