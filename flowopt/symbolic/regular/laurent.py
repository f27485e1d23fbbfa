"""Laurent series with numbers for coefficients, each computed when it is first asked for.

SymPy's `series` takes seconds for a few terms, and 40 are needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, reduce
from typing import Any

import sympy as sp

from flowopt.symbolic.arithmetic import precise
from flowopt.symbolic.calculus import slope
from flowopt.symbolic.terms import log, unsigned
from flowopt.symbolic.unary import ARGUMENT

WAVES = (sp.sin, sp.cos, sp.tan)
GAMMAS = (sp.gamma, sp.loggamma, sp.polygamma)

DIGITS = 90
# A sum that is this small beside its terms is 0.
_NOISE = 1e-65
_HIGHEST_ORDER = 16


class NoSeriesError(Exception):
    """The expression has a kink, a branch point or an essential singularity, or is not real."""


class LaurentSeries:
    """`logs*log(|t|)` plus the sum of `self[n]*t**n`, which has no terms below `start`."""

    def __init__(self, start: int, term: Callable[[int], Any], logs: Any = 0) -> None:
        self.start, self.logs = start, logs
        self._term = term
        self._known: list[Any] = []

    def __getitem__(self, n: int) -> Any:
        while self.start + len(self._known) <= n:
            self._known.append(self._term(self.start + len(self._known)))
        return self._known[n - self.start] if n >= self.start else 0

    @property
    def order(self) -> int:
        """The lowest power that is present."""
        for n in range(self.start, self.start + _HIGHEST_ORDER):
            if self[n]:
                return n
        raise NoSeriesError

    @property
    def is_finite(self) -> bool:
        return not any(self[n] for n in range(self.start, 0))


class LaurentExpansion:
    """The series of expressions in `ARGUMENT`, which is `center + t`."""

    def __init__(self, center: sp.Expr) -> None:
        self._arithmetic = precise(DIGITS)
        self._context = self._arithmetic.context
        c = self._arithmetic.number(center)
        self._argument = LaurentSeries(0, lambda n: (c, 1, 0)[min(n, 2)])
        self.of = cache(self._series)

    def _series(self, node: sp.Expr) -> LaurentSeries:
        if node == ARGUMENT:
            return self._argument
        if node.is_number:
            value = self._finite(self._arithmetic.number(node))
            return LaurentSeries(0, lambda n: 0 if n else value)
        if node.is_Add:
            parts = [*map(self.of, node.args)]
            start, logs = min(part.start for part in parts), self._sum(part.logs for part in parts)
            return LaurentSeries(start, lambda n: self._sum(part[n] for part in parts), logs)
        if node.is_Mul:
            constant, rest = node.as_independent(ARGUMENT)
            scale, series = self.of(constant)[0], reduce(self._product, map(self.of, sp.Mul.make_args(rest)))
            return LaurentSeries(series.start, lambda n: scale * series[n], scale * series.logs)
        if node.is_Pow and node.exp == 2:
            # The slope of tan is such a square, and is needed before its order can be known.
            return self._product(self.of(node.base), self.of(node.base))
        if node.is_Pow and node.exp.is_number:
            return self._power(self._laurent(self.of(node.base)), self._arithmetic.number(node.exp))
        if node.is_Pow:
            return self.of(sp.exp(node.exp * sp.log(node.base), evaluate=False))
        if isinstance(node, sp.log):
            return self._logarithm(self._laurent(self.of(unsigned(node.args[0]))))
        if isinstance(node, sp.Abs | sp.sign):
            inner = self._laurent(self.of(node.args[0]))
            if inner.order % 2:
                raise NoSeriesError
            return self.of(
                int(self._context.sign(inner[inner.order])) * (node.args[0] if node.func == sp.Abs else sp.S.One)
            )
        return self._function(node)

    def _sum(self, terms: Iterable[Any]) -> Any:
        terms = [term for term in terms if term]
        total = self._context.fsum(terms)
        return total if abs(total) > _NOISE * self._context.fsum(terms, absolute=True) else 0

    def _finite(self, value: Any) -> Any:
        if not self._context.isfinite(value):
            raise NoSeriesError
        return value

    def _laurent(self, series: LaurentSeries) -> LaurentSeries:
        if series.logs:
            raise NoSeriesError
        return series

    def _product(self, a: LaurentSeries, b: LaurentSeries) -> LaurentSeries:
        i, j = self._laurent(a).start, self._laurent(b).start
        return LaurentSeries(i + j, lambda n: self._sum(a[k] * b[n - k] for k in range(i, n - j + 1) if a[k]))

    def _power(self, base: LaurentSeries, p: Any) -> LaurentSeries:
        """By J. C. P. Miller's recurrence."""
        low = base.order
        first, start = self._context.mpf(base[low]), int(low * p)
        if not self._context.isint(p) and (first < 0 or low % 2 or low * p % 2):
            raise NoSeriesError

        def term(n: int) -> Any:
            if not (m := n - start):
                return first**p
            terms = ((k * p + k - m) * base[low + k] * series[n - k] for k in range(1, m + 1) if base[low + k])
            return self._sum(terms) / (m * first)

        series = LaurentSeries(start, term)
        return series

    def _logarithm(self, u: LaurentSeries) -> LaurentSeries:
        low = u.order

        def term(n: int) -> Any:
            if not n:
                return self._context.log(abs(u[low])) if self._sum([abs(u[low]), -1]) else 0
            return self._sum([n * u[low + n], *(-k * series[k] * u[low + n - k] for k in range(1, n))]) / (n * u[low])

        series = LaurentSeries(0, term, low)
        return series

    def _function(self, node: sp.Expr) -> LaurentSeries:
        """f(u), as the integral of f'(u) du."""
        function = self._arithmetic.function(type(node).__name__)
        varying = [k for k, argument in enumerate(node.args) if not argument.is_number]
        if function is None or len(varying) != 1 or isinstance(node, sp.Max | sp.Min):
            raise NoSeriesError
        if not (u := self._laurent(self.of(node.args[varying[0]]))).is_finite:
            raise NoSeriesError
        if isinstance(node, GAMMAS) and -_HIGHEST_ORDER < u[0] <= 0 and self._context.isint(u[0]):
            return self.of(_raised(node))
        value = self._finite(function(*(self._context.mpf(self.of(argument)[0]) for argument in node.args)))
        # SymPy's slope of W is 0/0 at 0.
        rate = sp.exp(-node) / (1 + node) if isinstance(node, sp.LambertW) else sp.Mul(*slope(node, varying[0]))

        def term(n: int) -> Any:
            if not n:
                return 0 if isinstance(node, WAVES) and abs(value) < _NOISE else value
            if not (outer := self._laurent(self.of(rate))).is_finite:
                raise NoSeriesError
            return self._sum(k * u[k] * outer[n - k] for k in range(1, n + 1) if u[k]) / n

        return LaurentSeries(0, term)


def _raised(node: sp.Expr) -> sp.Expr:
    """A gamma function by its recurrence, which brings out the pole."""
    *orders, u = node.args
    higher = node.func(*orders, u + 1, evaluate=False)
    if orders:
        return higher - sp.factorial(*orders) / u / (-u) ** orders[0]
    return higher / u if isinstance(node, sp.gamma) else higher - log(u)
