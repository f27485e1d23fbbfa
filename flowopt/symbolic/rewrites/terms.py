"""Cheap ways to take expressions apart and put them together, without SymPy's assumptions."""

from __future__ import annotations

from itertools import product

import sympy as sp

from flowopt.symbolic.functions import Group, IfPositive
from flowopt.symbolic.trees import Rewrite, with_arguments

# Longer sums are not searched for the terms that cancel a sigmoid or a logarithm's asymptote.
SEARCHED_TERMS = 12


def rebuild(node: sp.Expr, rewrite: Rewrite) -> sp.Expr:
    """A node with its arguments rewritten. Conditions stay as they were typed."""
    if isinstance(node, sp.Piecewise):
        return sp.Piecewise(*((rewrite(piece), condition) for piece, condition in node.args), evaluate=False)
    return with_arguments(node, tuple(map(rewrite, node.args)))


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
