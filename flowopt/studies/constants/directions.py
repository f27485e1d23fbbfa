"""The worst direction at a point, in a given norm, among those that keep to some equalities."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.arrays import read_array, symmetrized
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.model.constrained import restrict
from flowopt.model.constraints import Affine
from flowopt.model.points import Coordinates
from flowopt.potentials import p_norm
from flowopt.solvers.norm import read_p

_STARTS = 16
_POWER_ITERATIONS = 60


class Directions:
    """The vectors orthogonal to `normals` (m, d). Each method takes a batch, and gives vectors (count, d)."""

    def __init__(self, norm: Any, normals: np.ndarray, coordinates: Coordinates) -> None:
        from scipy.linalg import null_space

        d = normals.shape[1]
        self._normals, self._basis = normals, null_space(normals) if len(normals) else np.eye(d)
        if not self._basis.size:
            raise ValueError("The region is a single point, so there is no direction to measure along.")
        # A matrix norm is the 2-norm of `w @ root`.
        self._p, self._root = _read_norm(norm, d, coordinates)
        if self._p == 2:
            self._basis = self._basis @ np.linalg.inv(np.linalg.qr(self._root.T @ self._basis, mode="r"))

    def length(self, u: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.norm(u @ self._root, self._p, axis=-1))

    def flattest(self, hessians: np.ndarray) -> np.ndarray:
        """Where u'Hu is least for its length. For most p that is a hard problem, and this a local answer."""
        whitened = self._whitened(hessians)
        if self._p == 2:
            return self._unit(whitened[:, :, 0])
        # The least is at u = M s, for the s of the dual unit ball that makes s'Ms greatest.
        inverse = whitened @ whitened.swapaxes(1, 2)
        if self._p == np.inf:
            return self._unit(inverse[np.arange(len(inverse)), np.einsum("kii->ki", inverse).argmax(axis=1)])
        u = np.random.default_rng(0).normal(size=(len(inverse), _STARTS, inverse.shape[1]))
        u[:, 0] = whitened[:, :, 0]
        for _ in range(2 + _POWER_ITERATIONS * (self._p > 1)):
            slopes = np.sign(u) * np.abs(self._unit(u)) ** (self._p - 1)
            u = slopes @ inverse
        gains = self.length(u) ** 2 / (u * slopes).sum(axis=-1)
        return self._unit(u[np.arange(len(u)), np.nan_to_num(gains, posinf=0).argmax(axis=1)])

    def most_curved(self, numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
        """Where the ratio of two quadratic forms is greatest."""
        whitened = self._whitened(denominators)
        scaled = numerators / np.abs(numerators).max(axis=(1, 2), keepdims=True).clip(1e-300)
        top = np.linalg.eigh(whitened.swapaxes(1, 2) @ scaled @ whitened)[1][:, :, -1:]
        return self._unit((whitened @ top)[:, :, 0])

    def steepest(self, gradients: np.ndarray) -> np.ndarray:
        """Where <g, u> is greatest for its length."""
        p, d = self._p, gradients.shape[1]
        g = gradients / np.abs(gradients).max(axis=1, keepdims=True).clip(1e-300)
        if p == 2:
            u = g @ self._basis @ self._basis.T
        elif not len(self._normals):
            u = np.sign(g) * (np.abs(g) == 1 if p == 1 else np.abs(g) ** (1 / (p - 1)))
        elif p in (1, np.inf):
            u = np.array([*map(self._steepest_corner, g)])
        else:
            u = apply(restrict(p_norm(p), Affine(self._normals, 0), d).mirror, Layout(d), d, g)
        return self._unit(np.where(np.abs(u).max(axis=1, keepdims=True) > 0, u, self._basis[:, 0]))

    def _steepest_corner(self, g: np.ndarray) -> np.ndarray:
        from scipy.optimize import linprog

        # The unknowns are the positive and the negative part.
        total = {"A_ub": np.ones((1, 2 * len(g))), "b_ub": [1]} if self._p == 1 else {}
        rows = np.hstack([self._normals, -self._normals])
        parts = linprog(np.append(-g, g), A_eq=rows, b_eq=np.zeros(len(rows)), bounds=(0, 1), **total).x
        return np.asarray(parts[: len(g)] - parts[len(g) :])

    def _whitened(self, hessians: np.ndarray) -> np.ndarray:
        """Bases (count, d, k) in which each matrix is a multiple of the identity, flattest vector first."""
        curvatures, vectors = np.linalg.eigh(self._basis.T @ hessians @ self._basis)
        curvatures = np.maximum(curvatures, 1e-18 * np.abs(curvatures[:, -1:]) + 1e-300)
        return np.asarray(self._basis @ vectors * np.sqrt(curvatures[:, :1] / curvatures)[:, None])

    def _unit(self, u: np.ndarray) -> np.ndarray:
        if len(self._normals):
            # What is left of a cancellation need not keep to the equalities.
            u = u @ np.linalg.pinv(self._basis).T @ self._basis.T
        u = u / np.abs(u).max(axis=-1, keepdims=True)
        return np.asarray(u / self.length(u)[..., None])


def _read_norm(norm: Any, d: int, coordinates: Coordinates) -> tuple[float, np.ndarray]:
    if (p := read_p(norm)) is not None:
        return p, np.eye(d)
    if np.shape(norm) == (d, d):
        given = read_array(norm.toarray() if hasattr(norm, "toarray") else norm, "norm")
        matrix = symmetrized(coordinates.square(given.array, given.labels, "norm"), given.rounding)
        if matrix is not None and np.linalg.eigvalsh(matrix)[0] > 0:
            return 2.0, np.linalg.cholesky(matrix)
    raise ValueError(f"norm must be p >= 1, inf, or a symmetric positive definite {d} by {d} matrix.")
