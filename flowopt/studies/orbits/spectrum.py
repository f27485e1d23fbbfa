"""The eigenvalues of H^-1 B along some constraints: the extreme ones of a symmetric B, or all of any other."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from flowopt.memory import require_memory
from flowopt.solvers.convex import Curvature
from flowopt.studies.orbits.optimality import at_point

Product = Callable[[np.ndarray], np.ndarray]

# With eigenvalues crowded at the top, the relative error is about the inverse square of the count.
_MOST_ITERATIONS = 1024


def extreme_eigenvalues(
    product: Product, curvature: Curvature, w: np.ndarray, free: np.ndarray, normals: np.ndarray
) -> tuple[float, float]:
    """The least and the largest, by Lanczos iteration, in the `free` coordinates and orthogonal to `normals`.

    They are 0 if no direction is left, and NaN if H is singular at `w`.
    """
    from scipy.linalg import eigvalsh_tridiagonal

    solve, normals = _free_solver(curvature, w, free), np.where(free, normals, 0)
    leans = np.array([*map(solve, normals)]).reshape(normals.shape)
    if not np.isfinite(leans).all():
        return np.nan, np.nan
    inverse = np.linalg.pinv(leans @ normals.T, hermitian=True)

    def along(force: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """A force less its normal part, the motion that it causes, and its length in the inverse metric."""
        for _ in range(2 if len(normals) else 0):
            force = force - (inverse @ (leans @ force)) @ normals
        motion = solve(force)
        return force, motion, np.sqrt(np.abs(force @ motion))

    # Scaled by the metric, the start has a fair share of every eigenvector.
    start = np.random.default_rng(0).standard_normal(len(w)) * free
    if curvature.separable:
        start *= np.sqrt(np.where(free, at_point(curvature.product, w)(free * 1.0), 0))
    force, motion, length = along(start)
    if length <= 1e-10 * np.sqrt(np.abs(start @ solve(start))):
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


def all_eigenvalues(
    product: Product, curvature: Curvature, w: np.ndarray, free: np.ndarray, normals: np.ndarray
) -> np.ndarray:
    """Those that are not 0, one of each conjugate pair. They are NaN if H is singular at `w`."""
    from scipy.linalg import null_space

    matrix, metric = (dense(each, free) for each in (product, at_point(curvature.product, w)))
    try:
        # In these coordinates H is the identity, so a rotation's matrix stays skew.
        basis = np.linalg.inv(np.linalg.cholesky(metric)).T
        basis = basis @ null_space(normals[:, free] @ basis)
        values = np.linalg.eigvals(basis.T @ matrix @ basis)
    except np.linalg.LinAlgError:
        return np.array([np.nan])
    size = np.abs(values).max(initial=0)
    values = values[(np.abs(values) > 1e-7 * size) & (values.imag >= 0)]
    return np.where(np.abs(values.real) < 1e-10 * size, 0, values.real) + 1j * values.imag


def dense(product: Product, free: np.ndarray) -> np.ndarray:
    """The block of a matrix for the free coordinates."""
    require_memory(8.0 * free.sum() ** 2, "The Jacobian of an operator as a dense matrix", "Use fewer coordinates.")
    columns = [product(1.0 * (np.arange(len(free)) == i))[free] for i in np.flatnonzero(free)]
    return np.reshape(columns, (len(columns),) * 2).T


def _free_solver(curvature: Curvature, w: np.ndarray, free: np.ndarray) -> Product:
    """Division by the block of the matrix at `w` for the free coordinates, of a vector that has no others."""
    if curvature.separable or free.all():
        solve = at_point(curvature.solve, w)
        return lambda g: np.where(free, solve(g), 0)
    from scipy.sparse.linalg import LinearOperator, cg

    product = at_point(curvature.product, w)
    block = LinearOperator((len(w), len(w)), lambda u: np.where(free, product(u), 0), dtype=float)
    return lambda g: cg(block, g, rtol=1e-14)[0]
