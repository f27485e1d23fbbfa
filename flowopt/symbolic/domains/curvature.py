"""The least curvature of a formula at points, as a share of what it would be if nothing cancelled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import Matrix, Operation, Vector
from flowopt.symbolic.calculus import directional, gradient, partial
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.domains.rounding import Rounding
from flowopt.symbolic.trees import find

_LARGEST_DENSE = 2000
# Sums alone give a diagonal plus a low rank, which the search finishes in a few steps.
_LARGEST_DENSE_OF_SUMS = 300
_DENSE_ELEMENTS = 4 * 10**6
# The most elements, over all iterations, that a search without a Hessian visits at one point.
_SEARCH_WORK = 5 * 10**7
_SEARCH_STEPS = 500
_LONG_SUM = 8


class ScaledHessian:
    """The second derivatives of an expression, through products of its Hessian with directions.

    `completed(points, hessians)` gives other matrices (n, d, d) to judge, wherever matrices are formed.
    """

    def __init__(self, expression: sp.Expr, chart: Chart, completed: Callable[..., np.ndarray] | None = None) -> None:
        self._completed = completed
        self.chart = chart
        self.expression = expression
        self._rates = _rates(chart.variables)
        self._products = _hessian_products(expression, chart.variables)
        has_matrices = expression.has(Operation) or any(isinstance(symbol, Matrix) for symbol in chart.values)
        is_low_rank = chart.is_vector and not has_matrices
        largest = _LARGEST_DENSE_OF_SUMS if is_low_rank else _LARGEST_DENSE
        self.is_dense = chart.dimension <= largest and chart.dimension * chart.width <= max(
            [_DENSE_ELEMENTS, *(np.size(value) for value in chart.values.values())]
        )
        self.elements = chart.width + sum(v.size for s, v in chart.values.items() if isinstance(s, Matrix))

    @property
    def is_constant(self) -> bool:
        return not any(product.has(*self.chart.variables) for product in self._products)

    def least(self, points: np.ndarray) -> np.ndarray:
        """The least eigenvalue (n,) of the scaled Hessian, at most about 1; NaN where float64 overflows."""
        if not self.is_dense:
            return np.array([self._search(point)[0] for point in points])
        matrices, _ = self._scaled_hessians(points)
        finite = np.isfinite(matrices).all(axis=(1, 2))
        least = np.full(len(points), np.nan)
        least[finite] = np.linalg.eigvalsh(matrices[finite])[:, 0]
        return least

    def direction(self, point: np.ndarray) -> np.ndarray:
        """The direction (d,) of least curvature, whose largest entry is 1."""
        if self.is_dense:
            matrices, scales = self._scaled_hessians(point[None])
            direction = np.linalg.eigh(np.nan_to_num(matrices[0]))[1][:, 0] / scales[0]
        else:
            direction = self._search(point)[1]
        return direction / direction[abs(direction).argmax()]

    def least_precisely(self, point: np.ndarray, digits: int, fixed: Sequence[int] = ()) -> Any:
        """A number with the sign of the least eigenvalue: zero if 70% of the digits cancel.

        Directions that move the `fixed` coordinates do not count.
        """
        free = np.delete(np.arange(len(point)), list(fixed))
        matrix = self._scaled_hessians(point[None], digits)[0][0][np.ix_(free, free)]
        least = np.inf
        while len(matrix):
            k = matrix.diagonal().argmax()
            pivot, rest = matrix[k, k], np.arange(len(matrix)) != k
            if any(x != x for x in matrix.flat):
                return np.nan
            if pivot * 10 ** (7 * digits // 10) <= 1:
                # With no positive diagonal left, any entry that is not zero shows negative curvature.
                largest = abs(matrix).max()
                return -largest if largest * 10 ** (7 * digits // 10) > 1 else 0
            least = min(least, pivot)
            matrix = matrix[rest][:, rest] - np.outer(matrix[rest, k], matrix[rest, k]) / pivot
        return least

    def along(self, point: np.ndarray, direction: np.ndarray, digits: int | None = None) -> Any:
        """The curvature along one direction, as a share of its size."""
        product, size = self._apply(point, direction, digits)
        total = abs(direction) @ size
        return direction @ product / total if total else 0.0

    def decades(self, points: np.ndarray) -> np.ndarray:
        """See `Rounding.decades`: (n,)."""
        at = self.moving(points, np.ones(self.chart.dimension))
        for product in self._products:
            at(product)
        return at.decades()

    def moving(self, points: np.ndarray, directions: np.ndarray, digits: int | None = None) -> Rounding:
        """An evaluator for the products, and for `slope`."""
        chart = self.chart
        return Rounding(chart.values | chart.bind(points) | chart.bind(directions, self._rates), digits)

    @property
    def slope(self) -> sp.Expr:
        """The derivative along a direction."""
        return _slope(self.expression, self.chart.variables)

    def _apply(self, points: np.ndarray, directions: np.ndarray, digits: int | None = None) -> list[np.ndarray]:
        """Hessians times directions, and the sizes of those products."""
        at = self.moving(points, directions, digits)
        shape = np.broadcast_shapes(points.shape, directions.shape)
        return [
            np.broadcast_to(
                np.stack([of(product) for product in self._products], axis=-1).reshape(*shape[:-1], -1), shape
            )
            for of in (at, at.size)
        ]

    def _scaled_hessians(self, points: np.ndarray, digits: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        hessians, sizes = self._apply(points[:, None], np.eye(self.chart.dimension), digits)
        if self._completed is not None:
            hessians = self._completed(points, hessians)
            sizes = np.maximum(sizes, abs(hessians))
        scales = sizes.diagonal(axis1=1, axis2=2) ** 0.5
        scales = np.where(scales == 0, 1, scales)
        return hessians / scales[:, :, None] / scales[:, None, :], scales

    def _search(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Conjugate gradients, whose directions turn towards any that has no positive curvature."""
        ones = np.ones_like(point)
        product, scale = self._apply(point, ones)
        if not np.isfinite(scale).all():
            return np.nan, ones
        # Equal entries are the usual flat direction, as of a graph's Laplacian.
        best = (product.sum() / scale.sum() if scale.any() else 0.0, ones)
        if self.chart.is_vector:
            # With its own diagonal as the scale, diagonal plus rank r takes r + 1 steps.
            diagonal = abs(self.moving(point, ones)(partial(self._products[0], self._rates[0])))
            scale = np.where(diagonal > 0, diagonal, scale)
        scale = np.where(scale > 0, scale, 1.0)
        residual = np.sqrt(scale) * np.random.default_rng(0).standard_normal(len(point))
        direction = residual / scale
        error = residual @ direction
        for _ in range(min(_SEARCH_STEPS, max(10, _SEARCH_WORK // self.elements))):
            product = np.broadcast_to(self._product(point, direction), point.shape)
            curvature = direction @ product
            if (share := curvature / (direction**2 @ scale)) < best[0]:
                best = (share, direction)
            if not share > 1e-15 or error < 1e-12:
                break
            residual = residual - error / curvature * product
            error, previous = residual @ (residual / scale), error
            direction = residual / scale + error / previous * direction
        return best

    def _product(self, point: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return np.hstack(list(map(self.moving(point, direction), self._products)))


@lru_cache(maxsize=1024)
def _rates(variables: tuple[sp.Symbol, ...]) -> tuple[sp.Symbol, ...]:
    return tuple(
        Vector("<rate>", v.axis) if isinstance(v, Vector) else sp.Symbol(f"<rate of {v}>", real=True) for v in variables
    )


@lru_cache(maxsize=1024)
def _slope(expression: sp.Expr, variables: tuple[sp.Symbol, ...]) -> sp.Expr:
    return directional(expression, dict(zip(variables, _rates(variables), strict=True)))


@lru_cache(maxsize=1024)
def _hessian_products(expression: sp.Expr, variables: tuple[sp.Symbol, ...]) -> tuple[sp.Expr, ...]:
    rates = dict(zip(variables, _rates(variables), strict=True))
    # A long sum recurs in every entry of the gradient, so it is differentiated once beforehand.
    for node in find(expression, lambda node: node.is_Add and len(node.args) > _LONG_SUM and node is not expression):
        rates[node] = directional(node, rates)
    return tuple(directional(entry, rates) for entry in gradient(expression, variables))
