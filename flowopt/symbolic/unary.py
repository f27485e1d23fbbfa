"""Functions of one argument that no rule looks into, so that the chain rule stays outside their branches."""

from __future__ import annotations

from typing import ClassVar

import sympy as sp

from flowopt.symbolic.calculus import partial
from flowopt.symbolic.functions import Stable
from flowopt.symbolic.trees import remembered, substitution

# No name of a user's has brackets.
ARGUMENT = sp.Symbol("[argument]", real=True)


class Unary(Stable):
    """The function that takes `ARGUMENT` to `body`."""

    body: ClassVar[sp.Expr]
    is_real = True

    def plain(self) -> sp.Expr:
        return substitution({ARGUMENT: self.args[0]})(self.body)

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return unary(partial(self.body, ARGUMENT), self.args[0])


def unary(body: sp.Expr, argument: sp.Expr) -> sp.Expr:
    return body if body.is_Number else _head(body)(argument)


@remembered
def _head(body: sp.Expr) -> type[Unary]:
    # SymPy orders terms by the names of their heads, so each head needs its own.
    return sp.FunctionClass(f"Unary[{sp.srepr(body, order='none')}]", (Unary,), {"body": body})
