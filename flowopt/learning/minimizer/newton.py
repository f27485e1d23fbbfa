"""Newton's method for a smooth function whose value is known, and whose Hessian may be indefinite or sparse.

The compiled method of `solvers` has only gradients and Hessian-vector products, and needs strict convexity.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from flowopt.solvers.search import TRIALS, line_search

_search = inspect.unwrap(line_search)

# Beyond this dimension, no matrix is formed.
LARGEST_DENSE = 3000
# A share of the diagonal that keeps rounding from making a singular matrix indefinite.
_SHIFT = 1e-14
# Rows that weigh less than this share of the heaviest change nothing that a factorization can see.
_NEGLIGIBLE = 1e-15
_MANY_ENTRIES, _ROWS_AT_ONCE, _FEW_ROWS = 10_000, 1024, 100
_ITERATIONS, _INEXACT = 200, 40
# Shares of the scale: a gain below the first is rounding, and values are trusted to the second.
_ROUNDING, _TRUSTED = 1e-15, 1e-10


class Iterate(NamedTuple):
    """A function at the point `w`. Its derivatives are computed when asked for."""

    w: np.ndarray
    # NaN or infinite outside the domain.
    value: float
    gradient: Callable[[], np.ndarray]
    hessian: Callable[[], Hessian]


def newton(
    function: Callable[[np.ndarray], Iterate],
    here: Iterate,
    tolerance: float,
    scale: float,
    rounding: float = 0.0,
    most: int = _ITERATIONS,
    has_curved_boundary: bool = False,
) -> tuple[np.ndarray, int, bool]:
    """Step until Newton's decrement is below `tolerance * scale`: the point, the steps, and whether it converged.

    `rounding` is how much the value varies within the rounding of a point, if that is known.
    """
    gradient, previous = here.gradient(), math.inf
    trusted, least = _TRUSTED * scale + rounding, _ROUNDING * scale + rounding / 10
    for iteration in range(1, most + 1):
        w, direction = here.w, here.hessian().step(gradient)
        decrement, highest = -float(gradient @ direction), here.value + trusted + 1e-14 * abs(here.value)
        if not abs(decrement) < math.inf:
            break
        # Inexact searches zigzag across a narrow valley, as under Huber's loss far from the data.
        # Exact ones only creep along a curved boundary, so there they come later.
        is_exact = iteration >= _INEXACT * (1 + 2 * has_curved_boundary)
        level = abs(decrement) * (1e-6 if is_exact else 0.3)
        # Along so short a step, a search would only follow the rounding of the slopes.
        is_last = abs(decrement) <= tolerance * scale and (abs(direction) <= 1e-10 * abs(w)).all()
        length, short, long = 1.0, 0.0, math.inf
        for _ in range(TRIALS):
            trial, slope = function(w + length * direction), math.inf
            if -math.inf < trial.value <= highest:
                if is_last and length == 1:
                    return trial.w, iteration, True
                after = trial.gradient()
                if (slope := float(after @ direction)) <= level:
                    here, gradient = trial, after
            # Longer strides could pass a whole valley, unless the function is convex.
            doubled = 2 * length if length >= 1 else math.nan
            is_done, length, short, long = _search(length, slope, short, long, level, 0.0, doubled)
            if is_done or long - short <= (1e-12 if is_exact else 0.01) * short or short > 1e6:
                break
        if here.w is w:
            return w, iteration, decrement <= trusted
        is_stuck = previous / 4 < decrement < least or (abs(direction) <= 1e-15 * abs(w)).all()
        if decrement <= tolerance * scale or is_stuck:
            return here.w, iteration, True
        previous = decrement
    return here.w, iteration, False


class Hessian(NamedTuple):
    """`diag(diagonal)`, plus `A' diag(weights) A` for each of `grams`, plus the linear maps in `others`."""

    diagonal: np.ndarray
    grams: tuple[tuple[Any, np.ndarray], ...] = ()
    others: tuple[Callable[[np.ndarray], np.ndarray], ...] = ()

    def plus(self, other: Hessian) -> Hessian:
        return Hessian(self.diagonal + other.diagonal, self.grams + other.grams, self.others + other.others)

    def times(self, u: np.ndarray) -> np.ndarray:
        product = self.diagonal * u
        for matrix, weights in self.grams:
            product += (weights * (matrix @ u)) @ matrix
        for other in self.others:
            product += other(u)
        return product

    def norm(self, u: np.ndarray) -> float:
        return float(np.sqrt(abs(u @ self.times(u))))

    def dense(self) -> np.ndarray:
        total = np.diag(self.diagonal)
        for matrix, weights in self.grams:
            total += _gram(matrix, weights)
        for other in self.others:
            total += [other(unit) for unit in np.eye(len(total))]
        return total

    def full_diagonal(self) -> np.ndarray:
        """The diagonal. In many dimensions, that of `others` is only estimated."""
        d = len(self.diagonal)
        total = self.diagonal + sum(_gram_diagonal(matrix, weights) for matrix, weights in self.grams)
        if not self.others:
            return total
        if d <= LARGEST_DENSE:
            return total + Hessian(np.zeros(d), others=self.others).dense().diagonal()
        signs = np.random.default_rng(0).choice([-1.0, 1.0], d)
        return total + sum(signs @ other(signs) for other in self.others) / d

    def step(self, gradient: np.ndarray) -> np.ndarray:
        """Newton's step. Where the curvature is negative, it still leads downhill and away from a saddle."""
        if not self.grams and not self.others and (self.diagonal > 0).all():
            return -gradient / self.diagonal
        if len(gradient) > LARGEST_DENSE:
            return self._inexact_step(gradient)
        matrix, scale = equilibrated(self.dense())
        if not np.isfinite(matrix).all():
            return gradient * np.nan
        matrix.flat[:: len(matrix) + 1] += _SHIFT
        _, solution, failed = lapack.dposv(matrix, gradient * scale)
        if failed:
            curvatures, directions = np.linalg.eigh(matrix)
            solution = directions @ ((gradient * scale) @ directions / np.maximum(abs(curvatures), _SHIFT))
            away = directions[:, 0]
            if curvatures[0] < -1e-6 and abs(away @ solution) <= 1e-8 * abs(solution).max():
                solution += away * np.copysign(1e-3, away @ solution)
        return -solution * scale

    def _inexact_step(self, gradient: np.ndarray) -> np.ndarray:
        if len(self.grams) == 1 and not self.others and (least := self.diagonal.min()) > 0:
            ((matrix, weights),) = self.grams
            most_rows = len(gradient) if least > 1e-3 * self.diagonal.max() else _FEW_ROWS
            if matrix.shape[0] < most_rows and weights.min() >= 0:
                return self._by_woodbury(gradient, matrix[weights > 0], weights[weights > 0])
        return -_conjugate_gradients(self.times, abs(self.full_diagonal()), gradient, 1e-4)

    def _by_woodbury(self, gradient: np.ndarray, matrix: Any, weights: np.ndarray) -> np.ndarray:
        """Woodbury's formula. Its system stays well conditioned while some rows grow stiff, as at kinks."""
        root, inverse, transposed = np.sqrt(weights), 1 / self.diagonal, matrix.T
        multipliers = _conjugate_gradients(
            lambda u: u + root * (matrix @ (inverse * (transposed @ (root * u)))),
            1 + weights * _gram_diagonal(transposed, inverse),
            root * (matrix @ (inverse * gradient)),
            1e-14,
        )
        return inverse * (transposed @ (root * multipliers) - gradient)


def _conjugate_gradients(
    times: Callable[[np.ndarray], np.ndarray], diagonal: np.ndarray, right: np.ndarray, tolerance: float
) -> np.ndarray:
    from scipy.sparse.linalg import LinearOperator, cg

    scale = np.where(diagonal > 0, diagonal, 1) ** -0.5
    scaled = LinearOperator(right.shape * 2, lambda u: scale * times(scale * u) + _SHIFT * u, dtype=float)
    return scale * cg(scaled, right * scale, rtol=tolerance, maxiter=1000)[0]


def equilibrated(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`scale * matrix * scale` with a diagonal of size 1, and `scale`. The coordinates' units drop out."""
    diagonal = abs(matrix.diagonal())
    scale = np.where(diagonal > 0, diagonal, 1) ** -0.5
    return matrix * scale * scale[:, None], scale


def _gram_diagonal(matrix: Any, weights: np.ndarray) -> np.ndarray:
    if isinstance(matrix, np.ndarray):
        return np.einsum("i,ij,ij->j", weights, matrix, matrix)
    return weights @ (matrix * matrix)


def _gram(matrix: Any, weights: np.ndarray) -> np.ndarray:
    if not isinstance(matrix, np.ndarray):
        return (matrix.T @ (matrix * weights[:, None])).toarray()
    if matrix.size < _MANY_ENTRIES or not weights.min() >= -_NEGLIGIBLE * weights.max():
        return (matrix.T * weights) @ matrix
    kept, d = np.flatnonzero(weights > _NEGLIGIBLE * weights.max()), matrix.shape[1]
    upper = np.zeros((d, d), order="F")
    for start in range(0, len(kept), _ROWS_AT_ONCE):
        chosen = kept[start : start + _ROWS_AT_ONCE]
        rows = matrix[chosen]
        rows *= np.sqrt(weights[chosen])[:, None]
        # The kernels use SciPy's BLAS. NumPy's has threads of its own, which would contend with those.
        upper = blas.dsyrk(1.0, rows.T, 1.0, upper, overwrite_c=True)
    return upper + np.triu(upper, 1).T
