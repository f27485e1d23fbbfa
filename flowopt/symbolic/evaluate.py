"""The value of an expression, found by walking its tree. This serves checks; runs use compiled kernels.

Values may have leading batch axes, which broadcast: (...) for a Symbol and (..., length) for a Vector.
A result has the shape (...) if its expression is a scalar, and (..., length) if it varies along an axis.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import sympy as sp

from flowopt.symbolic.arithmetic import Float64, Precise, precise
from flowopt.symbolic.arrays import (
    CONTRACTIONS,
    Apply,
    Axis,
    Matrix,
    Operation,
    Reduction,
    Total,
    Vector,
    axis_of,
    operand_axis,
)
from flowopt.symbolic.formula import Formula, Values
from flowopt.symbolic.reading.elementwise import spelled_out
from flowopt.symbolic.selections import completed, is_complete

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "And": lambda *truths: reduce(np.logical_and, truths),
    "Or": lambda *truths: reduce(np.logical_or, truths),
    "Not": np.logical_not,
    "ITE": np.where,
}


def evaluate(expression: sp.Basic, values: Values) -> np.ndarray:
    """An expression in float64 over a batch of points, quietly NaN where it is not real."""
    return Evaluator(values)(expression)


def axis_lengths(values: Values) -> dict[Axis, int]:
    """The length of each axis that the values fix."""
    lengths = {symbol: int(value) for symbol, value in values.items() if isinstance(symbol, Axis) and value}
    for symbol, value in values.items():
        if isinstance(symbol, Vector | Matrix) and value is not None:
            lengths.update(zip(reversed(symbol.axes), reversed(np.shape(value)), strict=False))
    return lengths


class Evaluator:
    """Evaluates any number of expressions at the same values, sharing their common parts.

    It works in float64, or in mpmath if `digits` is given.
    """

    def __init__(self, values: Values, digits: int | None = None) -> None:
        self._arithmetic: Float64 | Precise = Float64() if digits is None else precise(digits)
        self._values = values = values if is_complete(values) else completed({**values, **axis_lengths(values)})
        self._lengths = axis_lengths(values)
        shapes = {
            np.shape(value)[: -1 if isinstance(symbol, Vector) else None]
            for symbol, value in values.items()
            if not isinstance(symbol, Matrix)
        }
        self._batch = np.broadcast_shapes(*shapes)
        # Every entry has a last axis for the elements, of length 1 for a scalar.
        self._known: dict[sp.Basic, np.ndarray] = {}

    def __call__(self, expression: sp.Basic) -> Any:
        with np.errstate(all="ignore"):
            return self._shaped(self._walk(expression), expression)

    def _shaped(self, value: np.ndarray, expression: sp.Basic) -> Any:
        axis = axis_of(expression)
        shape = (*self._batch, 1 if axis is None else self._lengths[axis])
        value = np.array(np.broadcast_to(value, shape))
        return value[..., 0][()] if axis is None else value

    def _walk(self, node: sp.Basic) -> np.ndarray:
        value = self._known.get(node)
        if value is None:
            value = self._known[node] = self._leaf(node) if node.is_Atom else self._branch(node)
        return value

    def _leaf(self, node: sp.Basic) -> np.ndarray:
        if node is sp.true or node is sp.false:
            return np.array([bool(node)])
        if not node.is_Symbol:
            return np.array([self._arithmetic.number(node)])
        value = self._arithmetic.array(self._lengths[node] if node in self._lengths else self._values[node])
        return value if isinstance(node, Vector) else value[..., None]

    def _branch(self, node: sp.Basic) -> np.ndarray:
        if isinstance(node, CONTRACTIONS):
            return self._contract(node, self._walk(node.operand), self._values.get(node.args[0]))
        if isinstance(node, Operation):
            operands = map(self._whole, map(self._walk, node.operands), node.operand_axes)
            return node.compute([int(self._lengths.get(key, key)) for key in node.settings], *operands)
        if isinstance(node, sp.Piecewise):
            return self._select(node, self._walk)
        name = type(node).__name__
        if name not in _OPERATORS and self._arithmetic.function(name) is None:
            return self._walk(node.plain() if hasattr(node, "plain") else spelled_out(node))
        return self._call(name, *map(self._walk, node.args))

    def _call(self, name: str, *arguments: np.ndarray) -> np.ndarray:
        function: Any = _OPERATORS.get(name) or self._arithmetic.function(name)
        return function(*arguments)

    def _select(self, node: sp.Piecewise, of_piece: Callable[[sp.Expr], np.ndarray]) -> np.ndarray:
        value = np.array([self._arithmetic.nan])
        for piece, condition in reversed(node.args):
            value = np.where(self._walk(condition), of_piece(piece), value)
        return value

    def _contract(self, node: sp.Expr, operand: np.ndarray, matrix: Any) -> np.ndarray:
        operand = self._whole(operand, operand_axis(node))
        *batch, length = operand.shape
        if isinstance(node, Reduction):
            return (np.sum if isinstance(node, Total) else np.max)(operand, axis=-1, keepdims=True)
        rows = self._arithmetic.product(matrix if isinstance(node, Apply) else matrix.T, operand.reshape(-1, length))
        return rows.reshape(*batch, rows.shape[-1])

    def _whole(self, operand: np.ndarray, axis: Axis) -> np.ndarray:
        return np.broadcast_to(operand, (*operand.shape[:-1], self._lengths[axis]))


def evaluator_at(formula: Formula, values: Values, points: np.ndarray) -> Evaluator:
    """For expressions in a formula's variables, at some points (..., d)."""
    columns = [points] if formula.is_vector else np.moveaxis(points, -1, 0)
    return Evaluator({**values, **dict(zip(formula.variables, columns, strict=True))})
