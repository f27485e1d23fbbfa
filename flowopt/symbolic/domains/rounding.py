"""How far the computed value of an expression can be trusted."""

from __future__ import annotations

from typing import Any

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import CONTRACTIONS, Matrix
from flowopt.symbolic.evaluate import Evaluator
from flowopt.symbolic.formula import Values


class Rounding(Evaluator):
    """An evaluator that also tells how much has cancelled."""

    def __init__(self, values: Values, digits: int | None = None) -> None:
        super().__init__(values, digits)
        self._sizes: dict[sp.Basic, np.ndarray] = {}

    def size(self, expression: sp.Expr) -> Any:
        """What the magnitude would be if no terms cancelled. The rounding error is a few ulps of this."""
        with np.errstate(all="ignore"):
            return self._shaped(self._size(expression), expression)

    def decades(self) -> np.ndarray:
        """How many powers of ten from 1 the float64 results so far have strayed, at each point.

        Terms differ by at most twice this, which bounds the digits that can cancel.
        """
        most = np.zeros(self._batch)
        with np.errstate(all="ignore"):
            for node, value in self._known.items():
                if isinstance(node, sp.exp | sp.tanh | sp.coth):
                    strayed = abs(self._known[node.args[0]])
                elif node.is_Pow:
                    strayed = _decades(self._known[node.base]) * abs(self._known[node.exp])
                else:
                    strayed = _decades(value)
                most = np.fmax(most, np.fmax.reduce(strayed, axis=-1))
        return most

    def _size(self, node: sp.Basic) -> np.ndarray:
        if node not in self._sizes:
            self._sizes[node] = self._find_size(node)
        return self._sizes[node]

    def _find_size(self, node: sp.Basic) -> np.ndarray:
        if node.is_Add:
            return self._call("Add", *map(self._size, node.args))
        if node.is_Mul:
            first, *rest = node.args
            value, size = abs(self._walk(first)), self._size(first)
            for factor in rest:
                other = abs(self._walk(factor))
                value, size = value * other, np.maximum(size * other, value * self._size(factor))
            return size
        if isinstance(node, sp.Piecewise):
            return self._select(node, self._size)
        if isinstance(node, CONTRACTIONS):
            matrix = abs(self._values[node.args[0]]) if isinstance(node.args[0], Matrix) else None
            return self._contract(node, self._size(node.operand), matrix)
        # A logarithm near zero has the rounding error of its argument, which is near one.
        return abs(self._walk(node)) + int(isinstance(node, sp.log | sp.loggamma))


def _decades(value: np.ndarray) -> np.ndarray:
    return abs(np.log10(np.where(value == 0, 1.0, abs(value))))
