"""Expressions as functions of arrays of points, the same way for both forms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.roots import newton
from flowopt.symbolic.arrays import Total, Vector, axis_of
from flowopt.symbolic.calculus import gradient, jacobian
from flowopt.symbolic.evaluate import Evaluator, axis_lengths
from flowopt.symbolic.formula import Values
from flowopt.symbolic.selections import completed

_NEWTON_STEPS = 40
_SHOWN_COORDINATES = 6


class Chart:
    """Variables and the values of everything else. Points have the shape (n, d)."""

    def __init__(self, variables: tuple[sp.Symbol, ...], values: Values, dimension: int | None = None) -> None:
        self.variables = variables
        self.is_vector = isinstance(variables[0], Vector)
        self.lengths = axis_lengths(values)
        if self.is_vector and variables[0].axis not in self.lengths:
            if dimension is None:
                raise ValueError("No array fixes the dimension of this formula, so it must be given.")
            self.lengths[variables[0].axis] = dimension
        self.dimension = self.lengths[variables[0].axis] if self.is_vector else len(variables)
        self.values = dict(completed({**values, **self.lengths}))
        self.lengths = axis_lengths(self.values)
        # The most elements that an expression has at one point.
        self.width = max([self.dimension, *self.lengths.values()])

    def bind(self, points: np.ndarray, symbols: Sequence[sp.Symbol] = ()) -> dict[sp.Symbol, Any]:
        """The coordinates as values of the variables, or of other symbols like them."""
        coordinates = [points] if self.is_vector else np.moveaxis(points, -1, 0)
        return dict(zip(symbols or self.variables, coordinates, strict=True))

    def at(self, points: np.ndarray, digits: int | None = None) -> Evaluator:
        return Evaluator(self.values | self.bind(points), digits)

    def table(
        self,
        expressions: Iterable[sp.Expr],
        points: np.ndarray,
        digits: int | None = None,
        symbols: Sequence[sp.Symbol] = (),
    ) -> np.ndarray:
        """All elements of all the expressions, side by side: (n, k). The points may be of other `symbols`."""
        at = Evaluator(self.values | self.bind(points, symbols), digits)
        return np.column_stack([np.empty((len(points), 0)), *map(at, expressions)])

    def satisfies(self, conditions: Iterable[sp.Expr], points: np.ndarray) -> np.ndarray:
        """Whether all conditions are strictly positive: (n,)."""
        return np.asarray((self.table(conditions, points) > 0).all(axis=1))

    def linearized(self, expression: sp.Expr, points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An expression's elements (n, k), and the gradient (n, d) of their sum under the weights (n, k)."""
        weight, entries = _weighted_gradient(expression, self.variables)
        weighting = {weight: weights if isinstance(weight, Vector) else weights[:, 0]}
        at = Evaluator(self.values | self.bind(points) | weighting)
        result = np.zeros(points.shape)
        for column, entry in entries:
            value = at(entry)
            result[:, column] = value[:, None] if self.is_vector and value.ndim == 1 else value
        return at(expression).reshape(weights.shape), result

    def nearest_zeros(
        self, expression: sp.Expr, points: np.ndarray, rng: np.random.Generator, steps: int = _NEWTON_STEPS
    ) -> np.ndarray:
        """Where Newton's method from each point comes closest to a zero of one element of the expression."""
        axis = axis_of(expression)
        length = 1 if axis is None else self.lengths[axis]
        chosen = np.arange(length) == rng.integers(length, size=(len(points), 1))

        def linearize(points: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            elements, slope = self.linearized(expression, points, chosen[rows])
            residual = elements[chosen[rows]]
            return abs(residual), -(residual / (slope**2).sum(axis=1))[:, None] * slope

        return newton(linearize, points, steps)

    def describe(self, point: np.ndarray) -> str:
        """A point as a message shows it."""
        if self.is_vector:
            return f"{self.variables[0]} = {show(point)}"
        if self.dimension > _SHOWN_COORDINATES:
            return f"({self.variables[0]}, ..., {self.variables[-1]}) = {show(point)}"
        return ", ".join(f"{variable} = {x + 0.0:.10g}" for variable, x in zip(self.variables, point, strict=True))


def show(vector: np.ndarray, digits: int = 10) -> str:
    shown = [f"{x + 0.0:.{digits}g}" for x in vector[:_SHOWN_COORDINATES]]
    return f"({', '.join(shown)}{', ...' if len(vector) > _SHOWN_COORDINATES else ''})"


@lru_cache(maxsize=1024)
def _weighted_gradient(
    expression: sp.Expr, variables: tuple[sp.Symbol, ...]
) -> tuple[sp.Symbol, list[tuple[int | slice, sp.Expr]]]:
    axis = axis_of(expression)
    weight = sp.Dummy("weight", real=True) if axis is None else Vector("<weight>", axis)
    if isinstance(variables[0], Vector):
        total = weight * expression if axis is None else Total(weight * expression, axis)
        return weight, [(slice(None), gradient(total, variables)[0])]
    total = expression if axis is None else Total(weight * expression, axis)
    scale = weight if axis is None else sp.S.One
    return weight, [(j, scale * entry) for (_, j), entry in jacobian([total], variables).items()]
