"""The sign of an expression, as far as its structure and some known inequalities prove it."""

from __future__ import annotations

from collections.abc import Iterable

import sympy as sp

from flowopt.symbolic.arrays import Total
from flowopt.symbolic.functions import WrightOmega

_NON_NEGATIVE = (sp.exp, sp.cosh, sp.Abs, sp.acos, sp.acosh, sp.erfc, WrightOmega)
_SIGN_KEEPING = (sp.sign, sp.sinh, sp.asinh, sp.tanh, sp.atanh, sp.asin, sp.atan, sp.erf, Total)


class Signs:
    """Gives 1 for `>= 0`, -1 for `<= 0`, 0 for zero itself and None for unknown."""

    def __init__(self, non_negative: Iterable[sp.Expr] = ()) -> None:
        self._found: dict[sp.Expr, int | None] = {}
        # For each term, the known expressions that hold it, each with the term's coefficient there.
        self._known: dict[sp.Expr, list[tuple[sp.Expr, sp.Expr]]] = {}
        for expression in non_negative:
            self.assume(expression)

    def assume(self, non_negative: sp.Expr) -> None:
        self._found.clear()
        for term in sp.Add.make_args(non_negative):
            coefficient, rest = term.as_coeff_Mul()
            if rest != 1:
                self._known.setdefault(rest, []).append((non_negative, coefficient))

    def sign(self, expression: sp.Expr) -> int | None:
        if expression not in self._found:
            # Unknown while it is being worked out, since known inequalities can lead in a circle.
            self._found[expression] = None
            self._found[expression] = self._deduce(expression)
        return self._found[expression]

    def _deduce(self, node: sp.Expr) -> int | None:
        if node.is_number:
            return 0 if node.is_zero else 1 if node.is_positive else -1 if node.is_negative else None
        return self._by_structure(node) or self._by_comparison(node)

    def _by_structure(self, node: sp.Expr) -> int | None:
        if node.is_Add:
            if len(node.args) == 2 and node.args[0] == -1 and isinstance(node.args[1], sp.exp):
                return self.sign(node.args[1].exp)
            return self._shared(node.args)
        if node.is_Mul:
            signs = [self.sign(factor) for factor in node.args]
            return None if None in signs else (-1) ** signs.count(-1)
        if node.is_Pow:
            if node.exp.is_Integer:
                return self.sign(node.base) if node.exp % 2 else 1
            return 1 if node.exp.is_Rational or self.sign(node.base) == 1 else None
        if isinstance(node, _NON_NEGATIVE) or (node.is_Symbol and node.is_nonnegative):
            return 1
        if isinstance(node, _SIGN_KEEPING) or (isinstance(node, sp.LambertW) and len(node.args) == 1):
            return self.sign(node.args[0])
        if isinstance(node, sp.log):
            return self.sign(node.args[0] - 1)
        if isinstance(node, sp.Max | sp.Min):
            side = 1 if isinstance(node, sp.Max) else -1
            return side if any(self.sign(a) in (0, side) for a in node.args) else self._shared(node.args)
        if isinstance(node, sp.Piecewise):
            return self._shared(piece for piece, _ in node.args)
        return None

    def _by_comparison(self, node: sp.Expr) -> int | None:
        """The sign of a multiple of a known expression, plus terms of the same sign."""
        tried = set()
        for term in sp.Add.make_args(node):
            coefficient, rest = term.as_coeff_Mul()
            for known, its_coefficient in self._known.get(rest, ()):
                if known in tried:
                    continue
                tried.add(known)
                ratio = coefficient / its_coefficient
                remainder = sp.Add.make_args(node - ratio * known)
                if not any(map(self._leads_on, remainder)) and (sign := self._shared((ratio, *remainder))):
                    return sign
        return None

    def _leads_on(self, term: sp.Expr) -> bool:
        """Whether a term's sign would rest on yet another inequality of several terms."""
        known = self._known.get(term.as_coeff_Mul()[1], ())
        return bool(known) and all(expression.is_Add for expression, _ in known)

    def _shared(self, expressions: Iterable[sp.Expr]) -> int | None:
        shared = 0
        for sign in map(self.sign, expressions):
            if sign is None or sign * shared < 0:
                return None
            shared = sign or shared
        return shared
