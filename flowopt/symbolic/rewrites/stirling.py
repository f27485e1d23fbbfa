"""Sums of loggamma and polygamma functions, whose leading terms cancel at large arguments.

Stirling's series splits each function into a logarithm or a power, and a much smaller rest. The logarithms and
powers are then measured from the largest argument, through differences of the arguments that cancel exactly.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import sympy as sp

from flowopt.symbolic.arrays import Axis, Largest, Total, axis_of
from flowopt.symbolic.calculus import partial
from flowopt.symbolic.functions import Expm1, Group, IfPositive, LogRatio, Polynomial
from flowopt.symbolic.terms import add_up, coefficient, distributed, greatest, grouped, log, powers, summand_of
from flowopt.symbolic.trees import remembered, substitution, symbols_of

# Past this argument, plus twice a polygamma's order, so many terms of the series are exact to rounding.
_LARGE, _TERMS = 10, 10
# Each argument of a group is compared with every other.
_LARGEST_GROUP = 16


class GammaTerm(NamedTuple):
    """A term `add_up(weight * function, axis)`, whose function is of the gamma family, a logarithm or a power."""

    term: sp.Expr
    weight: sp.Expr
    function: sp.Expr
    axis: Axis | None

    @property
    def argument(self) -> sp.Expr:
        return self.function.base if self.function.is_Pow else self.function.args[-1]

    @property
    def is_gamma(self) -> bool:
        return isinstance(self.function, sp.loggamma | sp.polygamma)

    @property
    def leading(self) -> tuple[int, sp.Expr]:
        """(n, p), where the leading term is p*u**-n for an argument u, or p*log(u) if n is 0."""
        if isinstance(self.function, sp.polygamma) and (n := int(self.function.args[0])):
            return n, -((-1) ** n) * sp.factorial(n - 1) * self.weight
        if isinstance(self.function, sp.loggamma):
            return 0, self.weight * self.argument
        return -int(self.function.exp) if self.function.is_Pow else 0, self.weight

    def terms_of(self, value: sp.Expr) -> sp.Expr:
        """`add_up` for each term of the value, so that SymPy can cancel them."""
        return sp.Add(*(add_up(part, self.axis) for part in sp.Add.make_args(distributed(value))))


def cancelling_groups(node: sp.Add) -> list[list[GammaTerm]]:
    """The sets of terms that hold a gamma function, and whose leading terms may cancel."""
    found = _terms(node)
    gammas = [symbols_of(term.argument) for term in found if term.is_gamma]
    terms = [term for term in found if any(symbols_of(term.argument) & symbols for symbols in gammas)]
    # A term goes with the simplest argument of the other sign that holds it, as x and y do with x + y.
    keys = [(symbols_of(term.argument), coefficient(term.term) > 0) for term in terms]
    wider = [min((s for s, sign in keys if s > own and sign != mine), key=len, default=None) for own, mine in keys]
    groups = defaultdict(list)
    for term, (own, _), other in zip(terms, keys, wider, strict=True):
        groups[own if other is None or own in wider else other].append(term)
    full, lone = sp.sift(groups, lambda symbols: _cancels(groups[symbols]), binary=True)
    joined = defaultdict(list, {symbols: groups[symbols] for symbols in full})
    for symbols in lone:
        joined[next((other for other in full if other & symbols), None)] += groups[symbols]
    return [group for group in joined.values() if len(group) <= _LARGEST_GROUP and _cancels(group)]


@remembered
def _terms(node: sp.Expr) -> list[GammaTerm]:
    return [*filter(None, map(_read, sp.Add.make_args(node)))] if node.has(sp.loggamma, sp.polygamma) else []


def _read(term: sp.Expr) -> GammaTerm | None:
    body, axis = summand_of(term, lambda total: total.has(sp.loggamma, sp.polygamma))
    factors = [factor for factor in sp.Mul.make_args(body) if symbols_of(factor)]
    functions = (
        [f for f in factors if isinstance(f, sp.loggamma | sp.polygamma)]
        or [f for f in factors if isinstance(f, sp.log)]
        or [f for f in factors if f.is_Pow and f.exp.is_Integer and f.exp < 0]
    )
    return GammaTerm(term, body / functions[0], functions[0], axis) if len(functions) == 1 else None


def _cancels(group: list[GammaTerm]) -> bool:
    """Whether two functions of one kind have opposite signs, or two leading terms have opposite parts."""
    signs = defaultdict(set)
    for term in group:
        n, p = term.leading
        for part in sp.Add.make_args(term.terms_of(p)):
            signs[n, frozenset(powers(part).items())].add(coefficient(part) > 0)
        if term.is_gamma:
            signs[term.function.func, term.function.args[:-1]].add(coefficient(term.term) > 0)
    # The terms inside a Total are measured from scalars outside it.
    outside = {axis_of(term.argument) for term in group if term.axis is None}
    has_reference = outside == {None} or all(term.axis is None for term in group)
    return has_reference and any(term.is_gamma for term in group) and any(len(both) > 1 for both in signs.values())


def in_one_total(node: sp.Add) -> sp.Expr | None:
    """sum(loggamma(u)) - sum(loggamma(v)) as one sum, in which the two meet element by element."""
    terms = [term for term in _terms(node) if term.axis is not None and term.is_gamma]
    if len({coefficient(term.term) > 0 for term in terms}) < 2 or len({term.axis for term in terms}) > 1:
        return None
    body = sp.Add(*(term.weight * term.function for term in terms))
    return node - sp.Add(*(term.term for term in terms)) + Total(body, terms[0].axis)


def by_stirling(node: sp.Add) -> sp.Expr | None:
    """The sum in a form that keeps its digits at large arguments, if it has terms that cancel there."""
    if (joined := in_one_total(node)) is not None:
        return joined
    if not (groups := cancelling_groups(node)):
        return None
    terms = [term for group in groups for term in group]
    others = node - sp.Add(*(term.term for term in terms))
    arguments = [term.argument for term in terms if term.axis is None]
    is_large = sp.Min(greatest(*arguments) - _LARGE, *arguments, evaluate=False)
    linear = (term.terms_of(term.leading[1]) for term in terms if isinstance(term.function, sp.loggamma))
    rests = (add_up(term.weight * _rest(term.function), term.axis) for term in terms if term.is_gamma)
    far = sp.Add(grouped(others - sp.Add(*linear)), *map(_leading_terms, groups), *rests)
    # The brackets keep this rule from applying again.
    plain = (add_up(term.weight * Group(term.function), term.axis) for term in terms)
    return IfPositive(is_large, far, sp.Add(others, *plain))


def _leading_terms(group: list[GammaTerm]) -> sp.Expr:
    # In 2*x + 1 beside x, the factor 2 comes out.
    scales, shapes = zip(*(term.argument.as_coeff_Add()[1].as_content_primitive() for term in group), strict=True)
    scales = scales if len(set(shapes)) == 1 else (sp.S.One,) * len(group)
    references = [term.argument / k for term, k in zip(group, scales, strict=True) if term.axis is None]
    top, parts, constant = greatest(*references), [], sp.S.Zero
    weights: dict[int, sp.Expr] = defaultdict(int)
    for term, scale in zip(group, scales, strict=True):
        (n, p), u = term.leading, term.argument / scale
        ratio = LogRatio(u, top, -greatest(*(_difference(v, u) for v in references)))
        parts.append(add_up(-p * (scale * u) ** -n * Expm1(n * ratio) if n else p * ratio, term.axis))
        weights[n] += term.terms_of(p / scale**n)
        constant += 0 if n else term.terms_of(p * sp.log(scale))
    return sp.Add(*parts, grouped(constant), *(p * (top**-n if n else log(top)) for n, p in weights.items()))


def _difference(v: sp.Expr, u: sp.Expr) -> sp.Expr:
    """v - u. In sum(w) - w, the largest element is left out of the sum, where it would round the others away."""
    for total in sp.Add.make_args(v):
        if isinstance(total, Total) and not (gap := v - total + total.operand - u).has(w := total.operand):
            top = Largest(w, total.args[1])
            below, ties = (total.with_operand(IfPositive(top - grouped(w), *pair)) for pair in ((w, 0), (0, 1)))
            return gap + Group(top - grouped(w)) + below + top * (ties - 1)
    return v - u


def _rest(function: sp.Expr) -> sp.Expr:
    """A function less its leading term, and for loggamma(u) less -u."""
    u, x = function.args[-1], sp.Dummy(real=True)
    order = int(function.args[0]) + 1 if isinstance(function, sp.polygamma) else 0
    leading, series = x * sp.log(x) - x, (sp.log(2 * sp.pi) - sp.log(x)) / 2
    for _ in range(order):
        leading, series = partial(leading, x), partial(series, x)
    numbers = (sp.bernoulli(k) / (k * (k - 1)) * sp.ff(1 - k, order) for k in range(2, 2 * _TERMS + 1, 2))
    series += Polynomial(x**-2, *numbers) / x ** (order + 1)
    leading, series = map(substitution({x: grouped(u)}), (leading, series))
    return IfPositive(u - _LARGE - 2 * order, series, Group(function) - leading)
