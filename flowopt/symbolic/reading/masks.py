"""Hide subexpressions from SymPy behind symbols, and put them back without evaluating anything."""

from __future__ import annotations

from functools import cmp_to_key

import sympy as sp

from flowopt.symbolic.arrays import Vector, axis_of


class Masks:
    """The real symbols that stand for hidden expressions."""

    def __init__(self) -> None:
        self._masks: dict[sp.Expr, sp.Symbol] = {}
        self._revealed: dict[sp.Basic, sp.Basic] = {}

    def hide(self, expression: sp.Expr, **assumptions: bool) -> sp.Symbol:
        if expression not in self._masks:
            # No formula's text can spell this name.
            name, axis = f"<mask {len(self._masks)}>", axis_of(expression)
            mask = Vector(name, axis, **assumptions) if axis else sp.Symbol(name, real=True, **assumptions)
            self._masks[expression] = mask
            self._revealed[mask] = self.reveal(expression)
        return self._masks[expression]

    def reveal(self, node: sp.Basic) -> sp.Basic:
        if not self._masks:
            return node
        if node not in self._revealed:
            args = [self.reveal(arg) for arg in node.args]
            self._revealed[node] = node if tuple(args) == node.args else _held(node, args)
        return self._revealed[node]


def _held(node: sp.Basic, args: list[sp.Basic]) -> sp.Basic:
    if isinstance(node, sp.Tuple | sp.And | sp.Or):
        return node.func(*args)
    if node.is_Add or node.is_Mul:
        # The order that evaluation gives, so that equal expressions compare equal.
        start = int(args[0].is_Number)
        args[start:] = sorted(args[start:], key=cmp_to_key(sp.Basic.compare))
    return node.func(*args, evaluate=False)
