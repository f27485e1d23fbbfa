"""The eigenvalues of H^-1 B along some constraints: the extreme ones of a symmetric B, or all of any other."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal, null_space

from flowopt.memory import require_memory
from flowopt.solvers.bounds import Restricted
from flowopt.solvers.convex import Curvature
from flowopt.studies.orbits.kkt import at_point

Product = Callable[[np.ndarray], np.ndarray]

# With eigenvalues crowded at the top, the relative error is about the inverse square of the count.
_MOST_ITERATIONS = 1024


class ReducedMetric:
    """The metric at `w`, for motions in the `free` coordinates that are orthogonal to some `normals` (k, d)."""

    def __init__(self, curvature: Curvature, w: np.ndarray, free: np.ndarray, normals: np.ndarray) -> None:
        self.free, self.normals, self.is_diagonal = free, np.where(free, normals, 0), curvature.separable
        self.product = at_point(curvature.product, w)
        # The inverse of the metric's block for the free coordinates.
        self.solve = at_point((curvature if free.all() else Restricted(curvature, free * 1.0)).solve, w)
        self._images = np.reshape([*map(self.solve, self.normals)], normals.shape)
        schur = self._images @ self.normals.T
        self._inverse = np.linalg.pinv(schur, hermitian=True) if np.isfinite(schur).all() else schur * np.nan

    def reduce(self, force: np.ndarray) -> np.ndarray:
        """A force with the multipliers added that keep its motion orthogonal to the normals."""
        for _ in range(2 if len(self.normals) else 0):
            force = force - (self._inverse @ (self._images @ force)) @ self.normals
        return force


def extreme_eigenvalues(product: Product, metric: ReducedMetric) -> tuple[float, float]:
    """The least and the largest, by Lanczos iteration. They are 0 if no direction is left, and NaN if H is singular."""
    free = metric.free

    def along(force: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """A force less its normal part, the motion that it causes, and its length in the inverse metric."""
        motion = metric.solve(force := metric.reduce(force))
        return force, motion, np.sqrt(np.abs(force @ motion))

    # Scaled by the metric, the start has a fair share of every eigenvector.
    start = np.random.default_rng(0).standard_normal(len(free)) * free
    if metric.is_diagonal:
        start *= np.sqrt(np.where(free, metric.product(free * 1.0), 0))
    force, motion, length = along(start)
    if length <= 1e-10 * np.sqrt(np.abs(start @ metric.solve(start))):
        return 0.0, 0.0
    diagonal: list[float] = []
    beside: list[float] = []
    before, found = 0 * start, (np.nan, np.nan)
    for count in range(1, _MOST_ITERATIONS + 1):
        force, motion = force / length, motion / length
        image = np.where(free, product(motion), 0)
        diagonal.append(motion @ image)
        before, (force, motion, length) = force, along(image - diagonal[-1] * force - length * before)
        if not np.isfinite(length):
            return np.nan, np.nan
        is_complete = length <= 1e-13 * np.abs(diagonal).max()
        if is_complete or (count >= 16 and count.bit_count() == 1):
            values = eigvalsh_tridiagonal(np.array(diagonal), np.array(beside))
            earlier, found = found, (values[0], values[-1])
            if is_complete or abs(found[1] - earlier[1]) <= 1e-13 * count**3 * np.abs(found).max():
                break
        beside.append(length)
    return found


def all_eigenvalues(product: Product, metric: ReducedMetric) -> np.ndarray:
    """Those that are not 0, one of each conjugate pair. They are NaN if H is singular."""
    free = metric.free
    matrix, gram = (dense(each, len(free))[np.ix_(free, free)] for each in (product, metric.product))
    try:
        # In these coordinates H is the identity, so a rotation's matrix stays skew.
        basis = np.linalg.inv(np.linalg.cholesky(gram)).T
        basis = basis @ null_space(metric.normals[:, free] @ basis)
        values = np.linalg.eigvals(basis.T @ matrix @ basis)
    except np.linalg.LinAlgError:
        return np.array([np.nan])
    size = np.abs(values).max(initial=0)
    values = values[(np.abs(values) > 1e-7 * size) & (values.imag >= 0)]
    return np.where(np.abs(values.real) < 1e-10 * size, 0, values.real) + 1j * values.imag


def dense(product: Product, d: int) -> np.ndarray:
    require_memory(8.0 * d**2, "The Jacobian of an operator as a dense matrix", "Use fewer coordinates.")
    return np.array([*map(product, np.eye(d))]).T
