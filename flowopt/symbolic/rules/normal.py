"""A normal form for formulas in the problem's maps, in which terms that cancel do so.

It is a sum of products of vectors, each with a coefficient in the parameters and the time.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, reduce
from typing import TypeAlias

import sympy as sp

from flowopt.errors import TooLargeError
from flowopt.symbolic.arrays import CONTRACTIONS, split_scalar_factor
from flowopt.symbolic.rules.maps import Dual, Grad, Multilinear, Primal, Solve
from flowopt.symbolic.trees import symbols_of

MAX_TERMS = 3000
_HIGHEST_EXPANDED = 6

Terms: TypeAlias = dict[sp.Expr, sp.Expr]


class NormalForm:
    """`constants` are the symbols of the coefficients. Unless `is_projected`, `Solve` undoes the metric in full."""

    def __init__(self, constants: Iterable[sp.Symbol], *, is_projected: bool = False) -> None:
        self._constants, self._is_projected = frozenset(constants), is_projected
        self.terms = cache(self._terms)
        self._work = 0

    def __call__(self, expression: sp.Expr) -> sp.Expr:
        return sp.Add(*(coefficient * product for product, coefficient in self.terms(expression).items()))

    def _terms(self, node: sp.Expr) -> Terms:
        if self._is_coefficient(node):
            return self._sum([(sp.S.One, _factored(node))])
        if node.is_Add:
            return self._sum(pair for term in node.args for pair in self.terms(term).items())
        if node.is_Mul:
            return reduce(self._product, map(self.terms, node.args))
        if node.is_Pow and node.exp.is_Integer and 1 < node.exp <= _HIGHEST_EXPANDED:
            return reduce(self._product, [self.terms(node.base)] * node.exp)
        if isinstance(node, Multilinear):
            return self._linear(node.args[1:], lambda *vectors: self._applied(node.func, self(node.args[0]), vectors))
        if isinstance(node, CONTRACTIONS):
            return self._linear([node.operand], node.with_operand)
        if node.args and isinstance(node, sp.Expr) and not isinstance(node, sp.Piecewise):
            node = node.func(*map(self, node.args))
        if isinstance(node, Primal) and isinstance(inner := node.args[0], Dual) and len(inner.args) == 1:
            return self.terms(inner.args[0])
        return self._sum([self._split(node)])

    def _applied(self, head: type, x: sp.Expr, vectors: tuple[sp.Expr, ...]) -> sp.Expr:
        if head is Dual and not vectors and isinstance(x, Primal):
            return x.args[0]
        inverse: dict[type, type] = {Dual: Solve} if self._is_projected else {Dual: Solve, Solve: Dual}
        if len(vectors) == 1 and vectors[0].func is inverse.get(head) and vectors[0].args[:-1] == (x,):
            return vectors[0].args[1]
        # A metric need not be symmetric in the vector that it acts on and the directions of its derivatives.
        fixed = int(head is not Grad)
        return head(x, *vectors[:fixed], *sorted(vectors[fixed:], key=sp.default_sort_key))

    def _linear(self, vectors: Iterable[sp.Expr], apply: Callable[..., sp.Expr]) -> Terms:
        pairs = []
        for chosen in itertools.product(*(self.terms(vector).items() for vector in vectors)):
            numbers, parts = (
                zip(*(split_scalar_factor(product) for product, _ in chosen), strict=True) if chosen else ((), ())
            )
            weight, applied = sp.Mul(*(coefficient for _, coefficient in chosen)), apply(*parts)
            inner = self.terms(applied) if applied.is_Add else dict([self._split(applied)])
            pairs += [(sp.Mul(*numbers) * product, weight * own) for product, own in inner.items()]
            self._count(1)
        return self._sum(pairs)

    def _product(self, first: Terms, second: Terms) -> Terms:
        self._count(len(first) * len(second))
        pairs = ((self._split(a * b), x * y) for a, x in first.items() for b, y in second.items())
        return self._sum((product, own * weight) for (product, own), weight in pairs)

    def _is_coefficient(self, node: sp.Expr) -> bool:
        return symbols_of(node) <= self._constants and not node.has(Multilinear, Primal)

    def _split(self, term: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
        """(the product, its coefficient)"""
        fixed, moving = sp.sift(sp.Mul.make_args(term), self._is_coefficient, binary=True)
        return _with_signs_merged(sp.Mul(*moving)), sp.Mul(*fixed)

    def _sum(self, pairs: Iterable[tuple[sp.Expr, sp.Expr]]) -> Terms:
        groups = defaultdict(list)
        for product, coefficient in pairs:
            groups[product].append(coefficient)
        sums = {product: _factored(sp.Add(*parts)) if len(parts) > 1 else parts[0] for product, parts in groups.items()}
        return {product: coefficient for product, coefficient in sums.items() if coefficient != 0}

    def _count(self, products: int) -> None:
        self._work += products
        if self._work > 10 * MAX_TERMS:
            raise TooLargeError(f"This equation would have over {MAX_TERMS:,} terms. Ask for fewer powers of the step.")


def _with_signs_merged(product: sp.Expr) -> sp.Expr:
    """u*sign(u) and u^2/abs(u) are abs(u), which is also finite at 0."""
    powers = product.as_powers_dict()
    for u in {base.args[0] for base in powers if isinstance(base, sp.Abs | sp.sign)}:
        parts = u, sp.Abs(u, evaluate=False), sp.sign(u, evaluate=False)
        plain, size, sign = (sp.S(powers.get(part, 0)) for part in parts)
        if plain.is_Integer and sign.is_Integer and size.is_Rational and sum(map(bool, (plain, size, sign))) > 1:
            size, is_odd = size + plain, (plain + sign) % 2
            powers |= zip(parts, (1, size - 1, 0) if is_odd and size >= 1 else (0, size, is_odd), strict=True)
            product = sp.Mul(*(base**power for base, power in powers.items()))
    return product


@cache
def _factored(coefficient: sp.Expr) -> sp.Expr:
    return sp.factor(coefficient) if coefficient.has(sp.Add) else coefficient
