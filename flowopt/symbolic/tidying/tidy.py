"""Simplification that is exact on the domain, in bounded time.

One pass from the leaves up. A rule that multiplies anything out sees only small subexpressions, and its
result is kept only if it is shorter.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING

import sympy as sp

from flowopt.symbolic.terms import common_factor
from flowopt.symbolic.tidying.fractions import lowest_terms
from flowopt.symbolic.tidying.identities import cancel, exponential, logarithm, merge_terms
from flowopt.symbolic.tidying.powers import absolute, power, product, signum, without_common_numbers
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.trees import size, with_arguments

if TYPE_CHECKING:
    from flowopt.symbolic.domains.domain import Domain

_FUNCTIONS = {sp.exp: exponential, sp.log: logarithm, sp.Abs: absolute, sp.sign: signum}
# Each pass spends this many attempts on cancelling, at a millisecond or two each.
_ATTEMPTS = 400
_LARGEST_CANCELLED = 100


def tidy(expression: sp.Expr, positive: Set[sp.Symbol], domain: Domain | None = None) -> sp.Expr:
    """A shorter expression with the same values.

    Parameters
    ----------
    expression : sympy.Expr
        In real symbols, in either form.
    positive : set of sympy.Symbol
        Symbols whose sign the result may rely on.
    domain : Domain, optional
        Where the result has to agree with `expression`. It may be defined in more places.
    """
    return tidy_all([expression], positive, domain)[0]


def tidy_all(
    expressions: Iterable[sp.Expr], positive: Set[sp.Symbol], domain: Domain | None = None
) -> tuple[sp.Expr, ...]:
    """`tidy` for several expressions, which share the work on their common parts."""
    return tuple(map(Tidier(Signs([*positive, *(domain.conditions if domain else ())])), expressions))


class Tidier:
    """Tidies expressions under some signs, putting `replacements` in on the way."""

    def __init__(self, signs: Signs, replacements: Mapping[sp.Expr, sp.Expr] | None = None) -> None:
        self._signs = signs
        self._done: dict[sp.Basic, sp.Basic] = dict(replacements or {})
        self._attempts = _ATTEMPTS

    def __call__(self, node: sp.Basic) -> sp.Expr:
        if node not in self._done:
            if node.is_Atom:
                return node
            arguments = tuple(map(self, node.args))
            try:
                self._done[node] = self._rebuild(node, arguments)
            except OverflowError:
                is_safe = node.is_Pow or arguments == node.args
                self._done[node] = with_arguments(node, arguments) if is_safe else node.func(*arguments, evaluate=False)
        return self._done[node]

    def _rebuild(self, node: sp.Basic, arguments: tuple[sp.Expr, ...]) -> sp.Basic:
        if node.is_Add:
            return self._sum(merge_terms(node if arguments == node.args else sp.Add(*arguments)))
        if node.is_Mul:
            result = without_common_numbers(product(arguments, self._signs))
            return self._cancel(result) if _has_sums_to_cancel(result) else result
        if node.is_Pow:
            return self._power(*arguments)
        if node.func in _FUNCTIONS:
            return _FUNCTIONS[node.func](arguments[0], self._signs)
        if arguments == node.args:
            return node
        # SymPy's own simplification of these can take long.
        if isinstance(node, sp.Piecewise | sp.Max | sp.Min):
            return node.func(*arguments, evaluate=False)
        return node.func(*arguments)

    def _power(self, base: sp.Expr, exponent: sp.Expr) -> sp.Expr:
        exponent = lowest_terms(exponent)
        plain = power(base, exponent, self._signs)
        if not base.is_Add or exponent.is_Integer:
            return plain
        content, primitive = base.primitive()
        factor, rest = common_factor(primitive)
        if content * factor == 1 or self._signs.sign(factor) != 1:
            return plain
        apart = [power(part, exponent, self._signs) for part in (content * factor, rest)]
        return min(plain, product(apart, self._signs), key=size)

    def _sum(self, total: sp.Expr) -> sp.Expr:
        """Cancels among the terms that have the same functions as factors, and then among all."""
        if not total.is_Add or not any(map(_has_sum, total.args)):
            return total
        groups = sp.sift(total.args, _functions).values()
        if len(groups) > 1:
            total = sp.Add(*(self._sum(sp.Add(*terms)) for terms in groups))
        return self._cancel(total)

    def _cancel(self, expression: sp.Expr) -> sp.Expr:
        if not self._attempts or size(expression) > _LARGEST_CANCELLED:
            return expression
        if not (_repeats_a_symbol(expression) or _adds_a_fraction(expression)):
            return expression
        self._attempts -= 1
        return cancel(expression, self._signs)


def _has_sum(term: sp.Expr) -> bool:
    return any(factor.as_base_exp()[0].is_Add for factor in sp.Mul.make_args(term))


def _has_sums_to_cancel(term: sp.Expr) -> bool:
    return term.is_Mul and _has_sum(term) and any(f.is_Pow and f.exp.is_negative for f in term.args)


def _functions(term: sp.Expr) -> frozenset[sp.Expr]:
    bases = (factor.as_base_exp()[0] for factor in sp.Mul.make_args(term))
    return frozenset(base for base in bases if base.is_Function and not base.is_number)


def _adds_a_fraction(expression: sp.Expr) -> bool:
    factors = (factor for term in expression.args for factor in sp.Mul.make_args(term))
    return expression.is_Add and any(f.is_Pow and f.base.is_Add and f.exp.is_negative for f in factors)


def _repeats_a_symbol(expression: sp.Expr) -> bool:
    parts = [argument.free_symbols for argument in expression.args]
    return sum(map(len, parts)) > len(set().union(*parts))
