"""Sums of loggamma and polygamma functions, whose leading terms cancel at large arguments.

Stirling's series splits each function into a logarithm or a power, and a much smaller rest. The logarithms and
powers are then measured from the largest argument, through differences of the arguments that cancel exactly.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import sympy as sp

from flowopt.symbolic.arrays import ApplyTransposed, Axis, Largest, Total, axis_of
from flowopt.symbolic.calculus import partial
from flowopt.symbolic.functions import Expm1, Group, IfPositive, LogRatio, Polynomial
from flowopt.symbolic.terms import (
    add_up,
    coefficient,
    distributed,
    greatest,
    grouped,
    log,
    powers,
    summand_of,
    total_size,
    totals_joined,
)
from flowopt.symbolic.trees import remembered, substitution, symbols_of

_GAMMAS = (sp.loggamma, sp.polygamma)
# Past this argument, plus twice a polygamma's order, so many terms of the series are exact to rounding.
_LARGE, _TERMS = 10, 10
# Each argument of a group is compared with every other.
_LARGEST_GROUP = 16


class GammaTerm(NamedTuple):
    """A term `add_up(weight * function, axis)`, whose function is of the gamma family, a logarithm or a power."""

    # As it stands in the sum, where it may be several terms.
    term: sp.Expr
    weight: sp.Expr
    function: sp.Expr
    axis: Axis | None

    @property
    def argument(self) -> sp.Expr:
        return self.function.base if self.function.is_Pow else self.function.args[-1]

    @property
    def is_gamma(self) -> bool:
        return isinstance(self.function, _GAMMAS)

    @property
    def is_negative(self) -> bool:
        return self.weight.could_extract_minus_sign()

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


def cancelling_groups(node: sp.Expr) -> list[list[GammaTerm]]:
    """The sets of terms that hold a gamma function, and whose leading terms may cancel."""
    terms = _terms(node)
    groups = sp.sift(terms, lambda term: symbols_of(term.argument))
    # Each argument is paired with the widest that it holds and that has the other sign, as n + x + y is with x + y.
    unpaired = sorted(groups, key=len, reverse=True)
    while unpaired:
        own = unpaired.pop(0)
        if partners := [other for other in unpaired if other < own and _cancels(groups[own] + groups[other])]:
            # Of equally wide ones, sum(w + c) takes sum(w) before w + c.
            partner = max(partners, key=lambda other: (len(other), any(isinstance(s, Axis) for s in other)))
            unpaired.remove(partner)
            groups[own] += groups.pop(partner)
    paired = [symbols for symbols, group in groups.items() if _cancels(group)]

    def home(symbols: frozenset[sp.Symbol]) -> frozenset[sp.Symbol] | None:
        hosts = [symbols] if symbols in paired else [other for other in paired if other & symbols]
        return max(hosts, key=lambda other: len(other & symbols), default=None)

    joined = ([term for symbols in keys for term in groups[symbols]] for keys in sp.sift(groups, home).values())
    return [*filter(_cancels, joined)]


@remembered
def _terms(node: sp.Expr) -> list[GammaTerm]:
    """The gamma functions, and the logarithms and powers that share a symbol with one. Each comes once."""
    found: dict[tuple[sp.Expr, Axis | None], GammaTerm] = {}
    for term in sp.Add.make_args(node) if node.has(*_GAMMAS) else ():
        body, axis = summand_of(term, lambda total: total.has(*_GAMMAS))
        factors = [factor for factor in sp.Mul.make_args(body) if symbols_of(factor)]
        functions = (
            [f for f in factors if isinstance(f, _GAMMAS)]
            or [f for f in factors if isinstance(f, sp.log)]
            or [f for f in factors if f.is_Pow and f.exp.is_Integer and f.exp < 0]
        )
        if len(functions) == 1:
            old = found.get(key := (functions[0], axis), GammaTerm(sp.S.Zero, sp.S.Zero, *key))
            found[key] = old._replace(term=old.term + term, weight=old.weight + body / functions[0])
    symbols = frozenset().union(*(symbols_of(term.argument) for term in found.values() if term.is_gamma))
    return [term for term in found.values() if symbols_of(term.argument) & symbols]


def _cancels(group: list[GammaTerm]) -> bool:
    """Whether two functions of one kind have opposite signs, or two leading terms have opposite parts."""
    # The terms inside a Total are measured from scalars outside it.
    outside = {axis_of(term.argument) for term in group if term.axis is None}
    has_reference = outside == {None} or all(term.axis is None for term in group)
    if not (has_reference and 1 < len(group) <= _LARGEST_GROUP and any(term.is_gamma for term in group)):
        return False
    signs = defaultdict(set)
    for term in group:
        n, p = term.leading
        for part in sp.Add.make_args(term.terms_of(p)):
            signs[n, frozenset(powers(part).items())].add(coefficient(part) < 0)
        if term.is_gamma:
            signs[term.function.func, term.function.args[:-1]].add(term.is_negative)
    return any(len(both) > 1 for both in signs.values())


def in_one_contraction(node: sp.Add) -> sp.Expr | None:
    """sum(loggamma(u)) - sum(loggamma(v)) as one sum, where the two meet element by element. So too under A.T."""
    alike: dict[sp.Basic, dict[sp.Expr, sp.Expr]] = defaultdict(dict)
    for term in (term for term in node.args if term.has(*_GAMMAS)):
        for factor in sp.Mul.make_args(term):
            if isinstance(factor, Total | ApplyTransposed) and axis_of(term / factor) is None:
                alike[factor.args[1] if isinstance(factor, Total) else factor.matrix][term] = factor
    for factors in alike.values():
        if len({coefficient(term) > 0 for term in factors}) > 1:
            body = sp.Add(*(term / factor * factor.operand for term, factor in factors.items()))
            return node - sp.Add(*factors) + next(iter(factors.values())).with_operand(body)
    return None


def by_stirling(node: sp.Add) -> sp.Expr | None:
    """The sum in a form that keeps its digits at large arguments, if it has terms that cancel there."""
    if (joined := in_one_contraction(node)) is not None:
        return joined
    if not (groups := cancelling_groups(node)):
        return None
    terms = [term for group in groups for term in group]
    others = node - sp.Add(*(term.term for term in terms))
    arguments = [term.argument for term in terms if term.axis is None]
    is_large = sp.Min(greatest(*arguments) - _LARGE, *arguments, evaluate=False)
    linear = (term.terms_of(term.leading[1]) for term in terms if isinstance(term.function, sp.loggamma))
    rests = (add_up(term.weight * _rest(term.function), term.axis) for term in terms if term.is_gamma)
    leading = sp.Add(*(parts := [part for group in groups for part in _leading_terms(group)]))
    if len(groups) > 1 and _cancels(terms):
        # Which arguments are close depends on which symbols are large, so the form with the smaller terms is taken.
        together = _leading_terms(terms)
        leading = IfPositive(total_size(parts) - total_size(together), sp.Add(*together), leading)
    far = sp.Add(grouped(others - sp.Add(*linear)), leading, *rests)
    # The brackets keep this rule from applying again.
    plain = (add_up(term.weight * Group(term.function), term.axis) for term in terms)
    return IfPositive(is_large, far, sp.Add(others, *plain))


def _leading_terms(group: list[GammaTerm]) -> list[sp.Expr]:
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
    return [*parts, grouped(constant), *(grouped(p) * (top**-n if n else log(top)) for n, p in weights.items())]


def _difference(v: sp.Expr, u: sp.Expr) -> sp.Expr:
    """v - u. In sum(w) - w, the largest element is left out of the sum, where it would round the others away."""
    for total in sp.Add.make_args(v):
        if isinstance(total, Total) and not (gap := v - total + total.operand - u).has(w := total.operand):
            top = Largest(w, total.args[1])
            below, ties = (total.with_operand(IfPositive(top - grouped(w), *pair)) for pair in ((w, 0), (0, 1)))
            return gap + Group(top - grouped(w)) + below + top * (ties - 1)
    return totals_joined(v - u)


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
