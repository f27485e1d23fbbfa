"""Removable singularities that are no function of one argument, such as that of (exp(a*x) - cos(y*x))/x.

Where t vanishes, each part of the formula is written as a power of t times a factor that does not. The
factor of a sum comes from divided differences, which are functions of one argument again.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache

import sympy as sp
from numpy.polynomial.legendre import leggauss

from flowopt.symbolic.calculus import partial
from flowopt.symbolic.regular.laurent import NoSeriesError
from flowopt.symbolic.terms import exp, greatest, log, magnitude
from flowopt.symbolic.trees import substitution, symbols_of, with_arguments
from flowopt.symbolic.unary import ARGUMENT

_HIGHEST_ORDER = 6
_NODES = 10
# A higher power takes the binomial theorem, and not the product rule for each of its factors.
_LONGEST_PRODUCT = 64
# Functions that have no addition theorem to use, but no singularity near the real line either. loggamma has one at 0.
_WITHOUT_THEOREM = (sp.tanh, sp.atan, sp.asinh, sp.erf, sp.erfc, sp.loggamma)
_STEP = sp.Symbol("[step]", real=True)


class _Remainder(sp.Function):
    """`_Remainder(f, n, step)`: the Taylor series of f in `_STEP` from its term n on, divided by step**n."""


class RemovablePole:
    """An expression whose outermost operation removes a pole at `ARGUMENT` = 0. Any other raises `NoSeriesError`."""

    def __init__(self, expression: sp.Expr) -> None:
        # The form serves while each of these is below 1.
        self._sizes: list[sp.Expr] = []
        self._at_zero = cache(self._value)
        self._split = cache(self._factored)
        self._difference = cache(self._divided)
        self._order, self._factor = self._split(expression)
        parts = sp.Mul.make_args(expression.args[0]) if isinstance(expression, sp.log) else expression.args
        if self._order < 0 or all(self._carried(part)[0] >= 0 for part in parts):
            raise NoSeriesError

    def written(self, function: Callable[[sp.Expr, sp.Expr], sp.Expr]) -> tuple[sp.Expr, sp.Expr]:
        """The form, and a test that is positive where it serves. `function(body, u)` writes a function of u."""

        def write(node: sp.Expr) -> sp.Expr:
            if not isinstance(node, _Remainder):
                return with_arguments(node, [*map(write, node.args)])
            f, n, step = node.args
            body = (f - sp.Add(*(_coefficient(f, k) * _STEP**k for k in range(n)))) / _STEP**n
            # Logarithms and powers must keep away from their branch point.
            reach = sp.S.Half if f.is_Pow or f.func == sp.log else 2
            self._sizes.append((step := write(step)) / reach)
            return function(body.xreplace({_STEP: ARGUMENT}), step)

        form = ARGUMENT**self._order * write(self._factor)
        return form, 1 - greatest(*[magnitude(write(size)) for size in self._sizes] or [sp.S.Zero])

    def _factored(self, node: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
        if ARGUMENT not in symbols_of(node):
            return sp.S.Zero, node
        if node == ARGUMENT:
            return sp.S.One, sp.S.One
        if node.is_Pow and not node.exp.is_Number:
            return self._split(exp(node.exp * log(node.base)))
        if node.is_Pow:
            order, factor = self._split(node.base)
            if order and not node.exp.is_Integer:
                raise NoSeriesError
            return order * node.exp, factor**node.exp
        if not all(isinstance(argument, sp.Expr) for argument in node.args):
            raise NoSeriesError
        orders, factors = zip(*map(self._carried if node.is_Mul else self._split, node.args), strict=True)
        if node.is_Mul:
            return sum(orders), sp.Mul(*factors)
        order = min(orders) if node.is_Add else sp.S.Zero
        if min(orders) < order:
            raise NoSeriesError
        factor = with_arguments(node, [ARGUMENT ** (k - order) * f for k, f in zip(orders, factors, strict=True)])
        for extra in range(_HIGHEST_ORDER):
            if sp.expand(sp.numer(sp.together(self._at_zero(factor)))) != 0:
                return order + extra, factor
            factor = self._difference(factor)
        raise NoSeriesError

    def _carried(self, factor: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
        """A factor such as abs(t) or log(t) stays as it is."""
        with suppress(NoSeriesError):
            return self._split(factor)
        return sp.S.Zero, factor

    def _value(self, node: sp.Expr) -> sp.Expr:
        if ARGUMENT not in symbols_of(node):
            return node
        if isinstance(node, _Remainder):
            return _coefficient(*node.args[:2])
        value = sp.S.Zero if node == ARGUMENT else node.func(*map(self._at_zero, node.args))
        if value.has(sp.zoo, sp.oo, -sp.oo, sp.nan, sp.I):
            raise NoSeriesError
        return value

    def _divided(self, node: sp.Expr) -> sp.Expr:
        """(node - its value at 0)/ARGUMENT."""
        if node == ARGUMENT or ARGUMENT not in symbols_of(node):
            return sp.S(int(node == ARGUMENT))
        if node.is_Add:
            return sp.Add(*map(self._difference, node.args))
        if node.is_Pow and node.exp.is_Integer and node.exp > 0 and self._at_zero(node.base) == 0:
            return self._difference(node.base) * node.base ** (node.exp - 1)
        if node.is_Mul or (node.is_Pow and node.exp.is_Integer and 0 < node.exp <= _LONGEST_PRODUCT):
            a, b = node.as_two_terms() if node.is_Mul else (node.base, node.base ** (node.exp - 1))
            return self._difference(a) * b + self._at_zero(a) * self._difference(b)
        if node.is_Pow and node.exp.is_Integer and node.exp < 0:
            return -self._difference(1 / node) * node * self._at_zero(node)
        if isinstance(node, _Remainder):
            f, n, step = node.args
            return _Remainder(f, n + 1, step) * self._difference(step)
        if isinstance(node, sp.Abs | sp.sign) or len(node.args) > 1 + node.is_Pow:
            raise NoSeriesError
        start, rate = self._at_zero(node.args[0]), self._difference(node.args[0])
        if isinstance(node, _WITHOUT_THEOREM) and not start.is_number:
            return rate * self._mean_slope(node.func, start, ARGUMENT * rate)
        if node.is_Pow or isinstance(node, sp.log):
            if start == 0:
                raise NoSeriesError
            rate /= start
        return sp.Add(*(weight * _Remainder(f, 1, ARGUMENT * rate) * rate for weight, f in self._added(node, start)))

    def _mean_slope(self, f: type[sp.Function], start: sp.Expr, step: sp.Expr) -> sp.Expr:
        """By Gauss's rule, for a step that is short beside the distance to a singularity."""
        self._sizes.append(2 * step / start if f == sp.loggamma else 2 * step)
        slope, nodes = partial(f(_STEP), _STEP), zip(*leggauss(_NODES), strict=True)
        rule = {sp.Rational((1 + t) / 2): sp.Rational(weight) for t, weight in nodes}
        values = (weight * substitution({_STEP: start + t * step})(slope) for t, weight in rule.items())
        return sp.Add(*values) / sum(rule.values())

    def _added(self, node: sp.Expr, start: sp.Expr) -> list[tuple[sp.Expr, sp.Expr]]:
        """The addition theorem of a function: but for a constant, it is the sum of these weights times f(step)."""
        value = self._at_zero(node)
        if node.is_Pow or isinstance(node, sp.log):
            return [(value, (1 + _STEP) ** node.exp) if node.is_Pow else (sp.S.One, sp.log(1 + _STEP))]
        if start.is_number:
            return [(sp.S.One, node.func(start + _STEP))]
        if isinstance(node, sp.exp):
            return [(value, sp.exp(_STEP))]
        for even, odd in ((sp.cos, sp.sin), (sp.cosh, sp.sinh)):
            if isinstance(node, even | odd):
                return [(value, even(_STEP)), (node.func(start, evaluate=False).fdiff(), odd(_STEP))]
        raise NoSeriesError


def _coefficient(f: sp.Expr, n: int) -> sp.Expr:
    for k in range(n):
        f = partial(f, _STEP) / (k + 1)
    return f.xreplace({_STEP: sp.S.Zero})
