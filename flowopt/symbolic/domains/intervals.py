"""Inequalities in one variable, solved by undoing one function at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
import sympy as sp

from flowopt.symbolic.calculus import partial
from flowopt.symbolic.domains.requirements import margin
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.formula import Values

Interval = tuple[sp.Expr, sp.Expr]

LINE: Interval = (-sp.oo, sp.oo)
_POSITIVE: Interval = (sp.S.Zero, sp.oo)
_NEGATIVE: Interval = (-sp.oo, sp.S.Zero)
_LARGEST_FACTORED_DEGREE = 6
# Increasing functions: their ranges and their inverses.
_INCREASING: dict[type, tuple[Interval, Callable[[sp.Expr], sp.Expr]]] = {
    sp.exp: (_POSITIVE, lambda y: -sp.oo if y == 0 else sp.log(y)),
    sp.log: (LINE, sp.exp),
    sp.sinh: (LINE, sp.asinh),
    sp.asinh: (LINE, sp.sinh),
    sp.tanh: ((sp.S.NegativeOne, sp.S.One), sp.atanh),
    sp.atanh: (LINE, sp.tanh),
    sp.asin: ((-sp.pi / 2, sp.pi / 2), sp.sin),
    sp.atan: ((-sp.pi / 2, sp.pi / 2), lambda y: y * sp.oo if abs(y) == sp.pi / 2 else sp.tan(y)),
}


class _NoRuleError(Exception):
    """No rule undoes this expression."""


class RealLine:
    """Sets of values of one variable, as ordered lists of intervals. Single points are left out.

    The ends are expressions in the parameters, whose values settle all signs and comparisons.
    """

    def __init__(self, variable: sp.Symbol, values: Values) -> None:
        self._variable = variable
        self._values = values
        self._numbers: dict[sp.Expr, Any] = {}

    def solve(self, condition: sp.Expr) -> list[Interval] | None:
        """Where `condition >= 0`, or None if no rule applies."""
        try:
            return self._union(self._preimage(condition, _POSITIVE))
        except _NoRuleError:
            return None

    def intersection(self, sets: Iterable[list[Interval]]) -> list[Interval]:
        def meet(first: list[Interval], second: list[Interval]) -> list[Interval]:
            pairs = [(self._greater(a, c), self._lesser(b, d)) for a, b in first for c, d in second]
            return [(low, high) for low, high in pairs if not self._at_most(high, low)]

        return reduce(meet, sets, [LINE])

    def hull(self, intervals: list[Interval]) -> Interval:
        """The least interval that holds them all. For none it is (oo, -oo)."""
        lows, highs = [low for low, _ in intervals], [high for _, high in intervals]
        return reduce(self._lesser, lows, sp.oo), reduce(self._greater, highs, -sp.oo)

    def number(self, constant: sp.Expr) -> Any:
        if constant not in self._numbers:
            simple = constant.is_Number
            self._numbers[constant] = float(constant) if simple else evaluate(constant, self._values)
        return self._numbers[constant]

    def _at_most(self, a: sp.Expr, b: sp.Expr) -> bool:
        return bool(np.all(self.number(a) <= self.number(b)))

    def _lesser(self, a: sp.Expr, b: sp.Expr) -> sp.Expr:
        return a if self._at_most(a, b) else b if self._at_most(b, a) else sp.Min(a, b, evaluate=False)

    def _greater(self, a: sp.Expr, b: sp.Expr) -> sp.Expr:
        return a if self._at_most(b, a) else b if self._at_most(a, b) else sp.Max(a, b, evaluate=False)

    def _sign(self, constant: sp.Expr) -> int:
        for sign in (1, -1):
            if np.all((sign * self.number(constant) > 0) & np.isfinite(self.number(constant))):
                return sign
        raise _NoRuleError

    def _union(self, intervals: list[Interval]) -> list[Interval]:
        merged: list[Interval] = []
        for low, high in sorted(intervals, key=lambda interval: np.min(self.number(interval[0]))):
            if merged and self._at_most(low, merged[-1][1]):
                merged[-1] = self.hull([merged[-1], (low, high)])
            else:
                merged.append((low, high))
        return merged

    def _preimage(self, node: sp.Expr, target: Interval) -> list[Interval]:
        if node == self._variable:
            return [target]
        if not node.has(self._variable):
            if self._at_most(target[0], node) and self._at_most(node, target[1]):
                return [LINE]
            if self._at_most(node, target[0]) or self._at_most(target[1], node):
                return []
            raise _NoRuleError
        if node.is_Add or node.is_Mul:
            constant, varying = node.as_independent(self._variable, as_Add=node.is_Add)
            if constant == node.identity:
                return self._of_polynomial(node, target) if node.is_Add else self._of_product(node, target)
            if node.is_Add:
                return self._preimage(varying, _mapped(target, lambda end: end - constant))
            return self._preimage(varying, self._divided(target, constant))
        if isinstance(node, sp.Max | sp.Min | sp.Piecewise):
            return self._of_branches(node, target)
        inner, targets = self._undo(node, target)
        return [interval for inner_target in targets for interval in self._preimage(inner, inner_target)]

    def _divided(self, target: Interval, constant: sp.Expr) -> Interval:
        sign = self._sign(constant)
        return _mapped(target if sign > 0 else _mirrored(target), lambda end: sign * end / constant)

    def _undo(self, node: sp.Expr, target: Interval) -> tuple[sp.Expr, list[Interval]]:
        """The argument of a function, and where it must lie."""
        inner = node.args[0]
        if type(node) in _INCREASING:
            reach, inverse = _INCREASING[type(node)]
            return inner, [(inverse(a), inverse(b)) for a, b in self.intersection([[target], [reach]])]
        if isinstance(node, sp.Abs | sp.cosh):
            least, inverse = (sp.S.Zero, sp.Id) if isinstance(node, sp.Abs) else (sp.S.One, sp.acosh)
            right = [_mapped(part, inverse) for part in self.intersection([[target], [(least, sp.oo)]])]
            return inner, [*map(_mirrored, right), *right]
        if node.is_Pow and not node.base.has(self._variable):
            return sp.exp(node.exp * sp.log(node.base), evaluate=False), [target]
        if not node.is_Pow or node.exp.has(self._variable):
            raise _NoRuleError
        right = self._roots(target, node.exp)
        parity = np.unique(self.number(node.exp) % 2).tolist()
        left = right if parity == [0] else self._roots(_mirrored(target), node.exp) if parity == [1] else []
        return inner, [*map(_mirrored, left), *right]

    def _roots(self, target: Interval, exponent: sp.Expr) -> list[Interval]:
        """The positive numbers whose power lies in the target."""
        sign = self._sign(exponent)

        def root(end: sp.Expr) -> sp.Expr:
            if end == 0 or end is sp.oo:
                return sp.oo if (end is sp.oo) == (sign > 0) else sp.S.Zero
            return end ** (1 / exponent)

        parts = self.intersection([[target], [_POSITIVE]])
        return [(root(a), root(b)) if sign > 0 else (root(b), root(a)) for a, b in parts]

    def _of_polynomial(self, node: sp.Expr, target: Interval) -> list[Interval]:
        x = self._variable
        if not node.is_polynomial(x):
            raise _NoRuleError
        slope = partial(node, x)
        curvature = partial(slope, x)
        if not curvature.has(x):
            offset, tilt = node.xreplace({x: sp.S.Zero}), slope.xreplace({x: sp.S.Zero})
            if curvature == 0:
                return self._preimage(tilt * x + offset, target)
            return self._preimage(
                curvature / 2 * (x + tilt / curvature) ** 2 + offset - tilt**2 / curvature / 2, target
            )
        end, side = (target[0], _POSITIVE) if target[1] is sp.oo else (target[1], _NEGATIVE)
        monomials = [term.as_coeff_exponent(x) for term in sp.Add.make_args(node - end)]
        if set(target) & set(LINE) and all(c.is_Rational and n <= _LARGEST_FACTORED_DEGREE for c, n in monomials):
            factored = sp.factor(node - end)
            if not factored.as_coeff_Mul()[1].is_Add:
                return self._preimage(factored, side)
        raise _NoRuleError

    def _of_product(self, node: sp.Expr, target: Interval) -> list[Interval]:
        if target not in (_POSITIVE, _NEGATIVE):
            raise _NoRuleError
        above: list[Interval] = [LINE]
        below: list[Interval] = []
        for factor in node.args:
            up, down = self._preimage(factor, _POSITIVE), self._preimage(factor, _NEGATIVE)
            above, below = (
                self._union(self.intersection([above, a]) + self.intersection([below, b]))
                for a, b in ((up, down), (down, up))
            )
        return above if target == _POSITIVE else below

    def _of_branches(self, node: sp.Expr, target: Interval) -> list[Interval]:
        if isinstance(node, sp.Piecewise):
            found: list[Interval] = []
            remaining = [LINE]
            for piece, truth in node.args:
                inside = [remaining, self._preimage(margin(truth), _POSITIVE), self._preimage(piece, target)]
                found += self.intersection(inside)
                remaining = self.intersection([remaining, self._preimage(margin(truth, False), _POSITIVE)])
            return found
        # The extremum is in the target when one argument is, and none is beyond it.
        allowed = (-sp.oo, target[1]) if isinstance(node, sp.Max) else (target[0], sp.oo)
        one = self._union([interval for part in node.args for interval in self._preimage(part, target)])
        limits = [] if allowed == LINE else [self._union(self._preimage(part, allowed)) for part in node.args]
        return self.intersection([one, *limits])


def _mirrored(interval: Interval) -> Interval:
    return -interval[1], -interval[0]


def _mapped(interval: Interval, increasing: Callable[[sp.Expr], sp.Expr]) -> Interval:
    """The image under a function that keeps infinite ends."""
    low, high = (end if end in LINE else increasing(end) for end in interval)
    return low, high
