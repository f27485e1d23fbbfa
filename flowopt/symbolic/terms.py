"""Sums and products, taken apart and put together without the cost of SymPy's assumptions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product

import sympy as sp

from flowopt.symbolic.arrays import Axis, Total, axis_of, outer_contractions
from flowopt.symbolic.functions import Group, IfPositive

# Longer sums are not searched for the terms that cancel a sigmoid or a logarithm's asymptote.
SEARCHED_TERMS = 12


def powers(term: sp.Expr) -> dict[sp.Expr, sp.Expr]:
    """A product as {base: exponent}, without its rational coefficient. exp(u) is a base."""
    factors: dict[sp.Expr, sp.Expr] = {}
    for factor in sp.Mul.make_args(term):
        if not factor.is_Rational:
            base, exponent = factor.args if factor.is_Pow else (factor, sp.S.One)
            factors[base] = factors[base] + exponent if base in factors else exponent
    return factors


def without(term: sp.Expr, *bases: sp.Expr) -> sp.Expr:
    """A product without the powers of some bases. Dividing would not cancel symbolic exponents."""
    return coefficient(term) * multiply({b: e for b, e in powers(term).items() if b not in bases})


def multiply(factors: dict[sp.Expr, sp.Expr]) -> sp.Expr:
    return sp.Mul(*(base**exponent for base, exponent in factors.items()))


def coefficient(term: sp.Expr) -> sp.Rational:
    return term.as_coeff_Mul(rational=True)[0]


def common_factor(expression: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """A sum as (the factors that all its terms have, the rest)."""
    terms = [sp.Mul.make_args(term) for term in sp.Add.make_args(expression)]
    shared = set(terms[0]).intersection(*terms[1:])
    if not shared:
        return sp.S.One, expression
    return sp.Mul(*shared), sp.Add(*(sp.Mul(*(f for f in term if f not in shared)) for term in terms))


def exponentials_apart(term: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """(u, rest) with term = exp(u)*rest, where no factor of the rest is an exponential."""
    exponentials, others = sp.sift(sp.Mul.make_args(term), lambda factor: isinstance(factor, sp.exp), binary=True)
    return sp.Add(*(factor.args[0] for factor in exponentials)), sp.Mul(*others)


def summand_of(term: sp.Expr, is_wanted: Callable[[sp.Expr], bool] = bool) -> tuple[sp.Expr, Axis | None]:
    """(body, axis) for a scalar multiple of one wanted `Total`, and (term, None) for any other term."""
    totals = [factor for factor in sp.Mul.make_args(term) if isinstance(factor, Total) and is_wanted(factor)]
    if len(totals) != 1 or axis_of(term) is not None:
        return term, None
    return term / totals[0] * totals[0].operand, totals[0].args[1]


def add_up(body: sp.Expr, axis: Axis | None) -> sp.Expr:
    return body if axis is None else Total(body, axis)


def by_axis(expression: sp.Expr) -> dict[Axis | None, sp.Expr]:
    """The bodies of a sum's terms, added for each axis. A term with different contractions stays whole."""
    bodies: dict[Axis | None, list[sp.Expr]] = {}
    for term in sp.Add.make_args(expression):
        body, axis = summand_of(term) if len(outer_contractions(term)) == 1 else (term, None)
        bodies.setdefault(axis, []).append(body)
    return {axis: sp.Add(*parts) for axis, parts in bodies.items()}


def totals_joined(expression: sp.Expr) -> sp.Expr:
    """A sum with one `Total` for each axis."""
    return sp.Add(*(add_up(body, axis) for axis, body in by_axis(expression).items()))


def distributed(expression: sp.Expr) -> sp.Expr:
    """Each term multiplied out by one level, where that gives only a few terms."""
    return sp.Add(*map(_distributed_term, sp.Add.make_args(expression)))


def _distributed_term(term: sp.Expr) -> sp.Expr:
    choices, count = [], 1
    for factor in sp.Mul.make_args(term):
        squared = factor.is_Pow and factor.base.is_Add and factor.exp == 2
        for part in [factor.base] * 2 if squared else [factor]:
            choices.append(sp.Add.make_args(part))
            count *= len(choices[-1])
    return sp.Add(*(sp.Mul(*choice) for choice in product(*choices))) if 1 < count <= 16 else term


def grouped(expression: sp.Expr) -> sp.Expr:
    """An expression that will be computed as a whole, whatever it is then added to or multiplied by."""
    return Group(expression) if expression.is_Add or expression.is_Mul else expression


def magnitude(expression: sp.Expr) -> sp.Expr:
    return sp.Abs(expression, evaluate=expression.is_Number or isinstance(expression, sp.Abs))


def total_size(terms: Sequence[sp.Expr]) -> sp.Expr:
    return Group(sp.Add(*map(magnitude, terms)))


def unsigned(expression: sp.Expr) -> sp.Expr:
    return expression.args[0] if isinstance(expression, sp.Abs) else expression


def greatest(*candidates: sp.Expr) -> sp.Expr:
    distinct = dict.fromkeys(candidates)
    return sp.Max(*distinct, evaluate=False) if len(distinct) > 1 else candidates[0]


def least(a: sp.Expr, b: sp.Expr) -> sp.Expr:
    """The smaller, or `a` if either is NaN. SymPy's Min would walk through all of both."""
    return IfPositive(grouped(a) - grouped(b), b, a)


def exp(argument: sp.Expr) -> sp.Expr:
    return sp.S.One if argument == 0 else sp.exp(argument, evaluate=False)


def log(argument: sp.Expr) -> sp.Expr:
    return sp.S.Zero if argument == 1 else sp.log(argument, evaluate=False)


def split(expression: sp.Expr, x: sp.Expr, kind: type[sp.Add | sp.Mul]) -> tuple[sp.Expr, sp.Expr]:
    """A sum or a product as (the part without x, the part with it)."""
    varying, constant = sp.sift(kind.make_args(expression), lambda part: part.has(x), binary=True)
    return kind(*constant), kind(*varying)


def collect(expression: sp.Expr, *unknowns: sp.Expr) -> dict[sp.Expr, sp.Expr]:
    """The expression as a linear combination: {a part with unknowns, or 1: its coefficient}."""
    found: dict[sp.Expr, list[sp.Expr]] = {}
    pending = [(sp.S.One, expression)]
    while pending:
        scale, part = pending.pop()
        for term in sp.Add.make_args(part):
            varying, constant = sp.sift(sp.Mul.make_args(term), lambda f: f.has(*unknowns), binary=True)
            if len(varying) == 1 and varying[0].is_Add:
                pending.append((sp.Mul(scale, *constant), varying[0]))
            else:
                found.setdefault(sp.Mul(*varying), []).append(sp.Mul(scale, *constant))
    sums = {part: sp.Add(*coefficients) for part, coefficients in found.items()}
    return {part: coefficient for part, coefficient in sums.items() if coefficient != 0}


def combine(terms: dict[sp.Expr, sp.Expr]) -> sp.Expr:
    return sp.Add(*(coefficient * part for part, coefficient in terms.items()))


def affine(expression: sp.Expr, x: sp.Expr) -> tuple[sp.Expr, sp.Expr] | None:
    """The (a, b) of a*x + b, if the expression is that with a non-zero a."""
    terms = collect(expression, x)
    return (terms[x], terms.get(sp.S.One, sp.S.Zero)) if terms.keys() - {sp.S.One} == {x} else None


def exponent_of(node: sp.Expr, x: sp.Symbol) -> sp.Expr | None:
    """The t of a node that is exp(t)."""
    base, exponent = node.as_base_exp()
    return exponent * sp.log(base) if exponent.has(x) and not base.has(x) else None
