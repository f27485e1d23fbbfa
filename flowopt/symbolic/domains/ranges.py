"""Sign rules: interval arithmetic that encloses the real values of an expression."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import reduce

import numpy as np
import sympy as sp

from flowopt.symbolic.arithmetic import Float64
from flowopt.symbolic.arrays import Axis, Largest, Total, Vector
from flowopt.symbolic.formula import Values

Range = tuple[float, float]

_INF = math.inf
_LINE = (-_INF, _INF)
# Monotone functions, and where they are real.
_MONOTONE: dict[str, Range] = {
    **dict.fromkeys(("exp", "sinh", "tanh", "asinh", "atan", "erf", "erfc", "sign", "WrightOmega"), _LINE),
    **dict.fromkeys(("asin", "acos", "atanh"), (-1, 1)),
    "log": (0, _INF),
    "acosh": (1, _INF),
}


class Ranges:
    """Encloses expressions, given the values of some symbols and the ranges of others. The rest are free."""

    def __init__(self, values: Values | None = None, box: Mapping[sp.Symbol, Range] | None = None) -> None:
        self._values = values or {}
        self._known: dict[sp.Basic, Range] = dict(box or {})

    def __call__(self, node: sp.Basic) -> Range:
        if node not in self._known:
            with np.errstate(all="ignore"):
                low, high = self._enclose(node)
            self._known[node] = (float(low), float(high)) if low <= high else _LINE
        return self._known[node]

    def sign(self, node: sp.Basic) -> int:
        """1 if the expression is never negative, -1 if it is never positive, and 0 if neither is shown."""
        low, high = self(node)
        return 1 if low >= 0 else -1 if high <= 0 else 0

    def assume_nonnegative(self, node: sp.Basic) -> None:
        low, high = self(node)
        self._known[node] = (max(low, 0.0), high)
        self._known[-node] = (-high, min(-low, 0.0))

    def is_nonzero(self, node: sp.Basic) -> bool:
        low, high = self(node)
        return low > 0 or high < 0

    def _enclose(self, node: sp.Basic) -> Range:
        if node.is_Symbol:
            if self._values.get(node) is not None and (isinstance(node, Vector) or np.ndim(self._values[node]) == 0):
                return np.min(self._values[node]), np.max(self._values[node])
            return (1, _INF) if isinstance(node, Axis) else _LINE
        if node.is_Atom:
            return (Float64().number(node),) * 2
        if isinstance(node, sp.Piecewise):
            lows, highs = zip(*(self(piece) for piece, _ in node.args), strict=True)
            return min(lows), max(highs)
        parts = [self(argument) for argument in node.args]
        if node.is_Mul or isinstance(node, Total):
            return reduce(_times, parts)
        if node.is_Add and len(parts) == 2:
            # A root such as sqrt(u^2 + 1) outweighs u.
            for root, other in (node.args, node.args[::-1]):
                if (
                    root.is_Pow
                    and root.exp == sp.S.Half
                    and other**2 in root.base.args
                    and root.base.is_Add
                    and self.sign(root.base - other**2) > 0
                ):
                    return max(0.0, parts[0][0] + parts[1][0]), _INF
        if node.is_Add or isinstance(node, sp.Max | sp.Min):
            combine = sum if node.is_Add else max if isinstance(node, sp.Max) else min
            return combine(low for low, _ in parts), combine(high for _, high in parts)
        if node.is_Pow:
            return _power(*parts)
        if isinstance(node, Largest):
            return parts[0]
        if isinstance(node, sp.polygamma) and node.args[0].is_positive and parts[1][0] >= 0:
            return (0, _INF) if node.args[0].is_odd else (-_INF, 0)
        return _function(type(node).__name__, parts[0])


def _times(first: Range, second: Range) -> Range:
    corners = [a * b if a and b else 0.0 for a in first for b in second]
    return min(corners), max(corners)


def _power(base: Range, exponent: Range) -> Range:
    low, high = base
    if exponent[0] != exponent[1] or exponent[0] % 1:
        # Parameters in the exponent may be whole numbers, which a negative base allows.
        if low < 0 and exponent[0] != exponent[1]:
            return _LINE
        corners = np.power([[max(low, 0.0)], [max(high, 0.0)]], exponent)
        return corners.min(), corners.max()
    n = exponent[0]
    if n % 2 == 0:
        low, high = _function("Abs", base)
    elif n < 0 and low < 0 < high:
        return _LINE
    ends = np.power([low or 0.0, high or -0.0], n)
    return ends.min(), ends.max()


def _function(name: str, argument: Range) -> Range:
    low, high = argument
    if name == "Abs":
        return max(low, -high, 0.0), max(-low, high)
    if name == "cosh":
        return tuple(np.cosh(_function("Abs", argument)))
    if name in ("sin", "cos"):
        if not high - low < 2 * math.pi:
            return -1, 1
        turns = np.arange(math.ceil(low / (math.pi / 2)), math.floor(high / (math.pi / 2)) + 1, dtype=float)
        heights = np.round(getattr(np, name)([low, high, *(turns * (math.pi / 2))]), 15)
        return heights.min(), heights.max()
    if name in _MONOTONE and (function := Float64().function(name)):
        ends = function(np.clip(argument, *_MONOTONE[name]))
        return ends.min(), ends.max()
    return _LINE
