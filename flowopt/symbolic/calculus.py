"""Derivatives of real expressions, in both forms.

SymPy's `diff` works over the complex numbers, writes `p*w**p/w` for a power, puts Dirac deltas at kinks and
revisits shared subexpressions. These rules give derivatives that can be evaluated wherever they exist, and
a subgradient at a kink.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import sympy as sp

from flowopt.symbolic.arrays import (
    CONTRACTIONS,
    Apply,
    ApplyTransposed,
    Derivative,
    Map,
    Operation,
    Total,
    Vector,
    axis_of,
    contractions_of,
    operand_axis,
)
from flowopt.symbolic.functions import IfPositive
from flowopt.symbolic.reading.elementwise import COMPLEX_PARTS, spelled_out
from flowopt.symbolic.trees import product, remembered, symbols_of


def partial(expression: sp.Expr, leaf: sp.Expr) -> sp.Expr:
    """The elementwise derivative by a symbol or a contraction, with all other contractions held fixed."""
    return _derivative({leaf: sp.S.One}, through_contractions=False)(expression)


@lru_cache(maxsize=1024)
def second_partial(expression: sp.Expr, leaf: sp.Expr) -> sp.Expr:
    return partial(partial(expression, leaf), leaf)


def directional(expression: sp.Expr, direction: Mapping[sp.Symbol, sp.Expr]) -> sp.Expr:
    """The rate of change of an expression when each symbol moves at the given rate."""
    return _derivative(direction, through_contractions=True)(expression)


def directionals(expressions: Sequence[sp.Expr], direction: Mapping[sp.Symbol, sp.Expr]) -> list[sp.Expr]:
    """`directional` for several expressions, which share the work on their common parts."""
    return [*map(_derivative(direction, through_contractions=True), expressions)]


def gradient(expression: sp.Expr, variables: Sequence[sp.Symbol]) -> tuple[sp.Expr, ...]:
    """One entry for each named variable, or the typical entry for a Vector."""
    if isinstance(variables[0], Vector):
        return (_pull_back(expression, sp.S.One, variables[0]),)
    entries = jacobian([expression], variables)
    return tuple(entries.get((0, j), sp.S.Zero) for j in range(len(variables)))


def jacobian(
    expressions: Sequence[sp.Expr], variables: Sequence[sp.Symbol], *, lower: bool = False
) -> dict[tuple[int, int], sp.Expr]:
    """The non-zero entries by (row, column), for named variables. `lower` stops at the diagonal."""
    column_of = {variable: j for j, variable in enumerate(variables)}
    by = [_derivative({variable: sp.S.One}, through_contractions=True) for variable in variables]
    terms: dict[tuple[int, int], list[sp.Expr]] = {}
    for i, expression in enumerate(expressions):
        # Term by term, so that a long sum of local terms costs time in proportion to its length.
        for term in sp.Add.make_args(expression):
            for j in (column_of[symbol] for symbol in symbols_of(term) if symbol in column_of):
                if j <= i or not lower:
                    terms.setdefault((i, j), []).append(by[j](term))
    sums = {position: sp.Add(*parts) for position, parts in sorted(terms.items())}
    return {position: entry for position, entry in sums.items() if entry != 0}


def _pull_back(expression: sp.Expr, weight: sp.Expr, variable: Vector) -> sp.Expr:
    """The gradient of sum(weight * expression) with the weight held fixed: reverse-mode differentiation."""
    terms = [weight * partial(expression, variable)]
    for node in contractions_of(expression, variable):
        inner = weight * partial(expression, node)
        if isinstance(node, Apply):
            inner = ApplyTransposed(node.matrix, inner)
        elif isinstance(node, ApplyTransposed):
            inner = Apply(node.matrix, inner)
        elif axis_of(node) is None and (axis := axis_of(expression)) is not None:
            inner = Total(inner, axis)
        if isinstance(node, Operation):
            parts = [*zip(node.operands, node.pull_back(inner), node.operand_axes, strict=True)]
        else:
            parts = [(node.operand, inner, operand_axis(node))]
        for operand, own, axis in parts:
            terms.append(_pull_back(operand, Total(own, axis) if axis_of(operand) is None else own, variable))
    return sp.Add(*terms)


def _derivative(rates: Mapping[sp.Expr, sp.Expr], *, through_contractions: bool) -> Derivative:
    known = dict(rates)
    moving = frozenset().union(*map(symbols_of, rates))

    def derive(node: sp.Expr) -> sp.Expr:
        if node not in known:
            if node.is_Atom:
                return sp.S.Zero
            if node.is_Add:
                terms = _terms_by_symbol(node)
                known[node] = sp.Add(*map(derive, {term for symbol in moving & terms.keys() for term in terms[symbol]}))
            elif isinstance(node, Map):
                known[node] = node.change(derive) if through_contractions else sp.S.Zero
            elif isinstance(node, CONTRACTIONS):
                known[node] = node.with_operand(derive(node.operand)) if through_contractions else sp.S.Zero
            else:
                known[node] = _chain_rule(node, derive)
        return known[node]

    return derive


@remembered
def _terms_by_symbol(total: sp.Add) -> dict[sp.Symbol, list[sp.Expr]]:
    terms: dict[sp.Symbol, list[sp.Expr]] = {}
    for term in total.args:
        for symbol in symbols_of(term):
            terms.setdefault(symbol, []).append(term)
    return terms


def _chain_rule(node: sp.Expr, derive: Derivative) -> sp.Expr:
    if isinstance(node, sp.Piecewise):
        return _branches([(derive(piece), condition) for piece, condition in node.args])
    if isinstance(node, IfPositive):
        chosen, otherwise = map(derive, node.args[1:])
        return chosen if chosen == otherwise else IfPositive(node.args[0], chosen, otherwise)
    if isinstance(node, sp.sign | sp.floor):
        return sp.S.Zero
    if isinstance(node, sp.Max | sp.Min):
        return _extremum_rule(node, derive)
    if type(node).__name__ in COMPLEX_PARTS:
        return derive(spelled_out(node))
    rates = [derive(argument) for argument in node.args]
    return sp.Add(*(_product(*slope(node, k), rate) for k, rate in enumerate(rates) if rate != 0))


def slope(node: sp.Expr, position: int) -> tuple[sp.Expr, ...]:
    """The factors of a node's derivative by one of its arguments."""
    if node.is_Mul:
        return node.args[:position] + node.args[position + 1 :]
    if node.is_Pow:
        base, exponent = node.args
        return (node, sp.log(base)) if position else (exponent, base ** (exponent - 1))
    if isinstance(node, sp.Abs):
        return (sp.sign(node.args[0]),)
    return (node.fdiff(position + 1),)


def _product(*factors: sp.Expr) -> sp.Expr:
    """A product in which sign(u)**2 is 1, so that abs(w)**p keeps its curvature at 0."""
    return product(
        *(
            factor.base ** (factor.exp % 2)
            if factor.is_Pow and isinstance(factor.base, sp.sign) and factor.exp.is_Integer
            else factor
            for factor in sp.Mul.make_args(product(*factors))
        )
    )


def _extremum_rule(node: sp.Expr, derive: Derivative) -> sp.Expr:
    """The slope of the winner. Two that tie share it, which agrees with sign(0) = 0 for max(w, -w)."""
    beats, reaches = (sp.Gt, sp.Ge) if isinstance(node, sp.Max) else (sp.Lt, sp.Le)
    *others, last = node.args
    if len(others) > 1:
        winners = [(derive(other), reaches(other, node, evaluate=False)) for other in others]
        return _branches([*winners, (derive(last), sp.true)])
    first = others[0]
    return _branches(
        [
            (derive(first), beats(first, last, evaluate=False)),
            (derive(last), beats(last, first, evaluate=False)),
            ((derive(first) + derive(last)) / 2, sp.true),
        ]
    )


def _branches(pieces: list[tuple[sp.Expr, sp.Basic]]) -> sp.Expr:
    if len({piece for piece, _ in pieces}) == 1:
        return pieces[0][0]
    return sp.Piecewise(*pieces, evaluate=False)
