"""The functions that flowopt adds to SymPy's."""

from __future__ import annotations

from typing import Any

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

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return self / (1 + self)

    def _eval_mpmath(self) -> tuple[Any, tuple[sp.Expr, ...]]:
        return self.in_mpmath, self.args

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        power = "" if exp is None else f"^{{{exp}}}"
        return rf"\omega{power}\left({printer._print(self.args[0])}\right)"
