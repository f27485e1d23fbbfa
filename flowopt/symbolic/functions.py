"""The functions that flowopt adds to SymPy's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import mpmath
import sympy as sp


class WrightOmega(sp.Function):
    """The solution w of w + log(w) = x: `LambertW(exp(x))` without the overflow."""

    nargs = 1
    is_real = True
    is_positive = True

    @classmethod
    def eval(cls, x: sp.Expr) -> sp.Expr | None:
        return {sp.S.One: sp.S.One, sp.oo: sp.oo, -sp.oo: sp.S.Zero}.get(x)

    @staticmethod
    def in_mpmath(x: Any) -> Any:
        return mpmath.lambertw(mpmath.exp(x))

    @staticmethod
    def _imp_(x: Any) -> Any:
        """What a user's `lambdify` calls."""
        from scipy.special import wrightomega

        return WrightOmega.in_mpmath(x) if isinstance(x, mpmath.mpf) else wrightomega(x)

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return self / (1 + self)

    def _eval_mpmath(self) -> tuple[Any, tuple[sp.Expr, ...]]:
        return self.in_mpmath, self.args

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        power = "" if exp is None else f"^{{{exp}}}"
        return rf"\omega{power}\left({printer._print(self.args[0])}\right)"


class Stable(sp.Function):
    """A function that kernels compute more accurately than its definition. SymPy leaves it as it stands."""

    # The same value in SymPy's own functions.
    definition: ClassVar[Callable[..., sp.Expr]]

    def plain(self) -> sp.Expr:
        return type(self).definition(*self.args)

    def _eval_evalf(self, prec: int) -> sp.Expr:
        return self.plain()._eval_evalf(prec)


def _stable(name: str, definition: Callable[..., sp.Expr]) -> Any:
    return sp.FunctionClass(name, (Stable,), {"definition": staticmethod(definition), "__module__": __name__})


Log1p = _stable("Log1p", lambda x: sp.log(1 + x))
Expm1 = _stable("Expm1", lambda x: sp.exp(x) - 1)
ExpRemainder = _stable("ExpRemainder", lambda x: sp.exp(x) - 1 - x)
# The third argument is a - b, in a form that does not cancel.
LogRatio = _stable("LogRatio", lambda a, b, difference: sp.log(a) - sp.log(b))
Softplus = _stable("Softplus", lambda x: sp.log(1 + sp.exp(x)))
Sigmoid = _stable("Sigmoid", lambda x: 1 / (1 + sp.exp(-x)))
Hypot = _stable("Hypot", lambda a, b: sp.sqrt(a**2 + b**2))
# A product that is 0 wherever its first factor is, even if the other is infinite or NaN.
Times = _stable("Times", lambda factor, other: factor if factor.is_zero else factor * other)
# `otherwise` also serves a test that is NaN.
IfPositive = _stable("IfPositive", lambda test, chosen, otherwise: sp.Piecewise((chosen, test > 0), (otherwise, True)))
# Brackets that SymPy cannot open.
Group = _stable("Group", lambda x: x)
Group.fdiff = lambda self, argindex=1: sp.S.One


class HeldExp(Stable):
    """An exponential that no rule moves into a denominator, where it could overflow."""

    definition = sp.exp

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return self


class ErfcTail(Stable):
    """`ErfcTail(n, z)`: derivative n of u*exp(u^2)*erfc(u) by z = 1/u^2, over (-1)^n n!. It serves past u = 2."""

    # The midpoint rule for its integral over t is exact to rounding there: (t^2, weight).
    nodes = tuple((t * t, math.exp(-t * t) / math.tau) for t in ((k + 0.5) / 4 for k in range(28)))

    @staticmethod
    def definition(n: sp.Expr, z: sp.Expr) -> sp.Expr:
        return sp.Add(*(weight * s**n / (1 + s * z) ** (n + 1) for s, weight in ErfcTail.nodes))

    def fdiff(self, argindex: int = 2) -> sp.Expr:
        n, z = self.args
        return -(n + 1) * ErfcTail(n + 1, z)


class Polynomial(Stable):
    """`Polynomial(x, c0, c1, ...)` with numbers for coefficients, which compiles as one operation."""

    definition = staticmethod(lambda x, *coefficients: sp.Add(*(c * x**n for n, c in enumerate(coefficients))))

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        x, _, *rest = self.args
        return Polynomial(x, *(n * c for n, c in enumerate(rest, start=1))) if len(rest) > 1 else sp.Add(*rest)
