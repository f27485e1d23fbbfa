"""Splitting a potential into parts that share no variable."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import sympy as sp

from flowopt.symbolic.arrays import Total, Vector, contractions_of, is_elementwise
from flowopt.symbolic.calculus import partial
from flowopt.symbolic.trees import symbols_of


class Part(NamedTuple):
    """Some terms of a sum, with the variables and the links that are theirs alone."""

    expression: sp.Expr
    variables: tuple[sp.Symbol, ...]
    links: tuple[sp.Expr, ...]


@lru_cache(maxsize=256)
def independent_parts(expression: sp.Expr, variables: tuple[sp.Symbol, ...], links: tuple[sp.Expr, ...]) -> list[Part]:
    """The parts of a sum, where neither a term nor one of `links` joins two of them."""
    moving, group = frozenset(variables), {variable: frozenset([variable]) for variable in variables}
    terms = [*_terms(expression, moving)]
    for node in (*terms, *links):
        joined = frozenset().union(*{group[symbol] for symbol in symbols_of(node) & moving})
        group.update(dict.fromkeys(joined, joined))

    def group_of(node: sp.Expr) -> frozenset[sp.Symbol] | None:
        return next((group[symbol] for symbol in symbols_of(node) & moving), None)

    # Constant terms go with the first variable.
    terms_of = sp.sift(terms, lambda term: group_of(term) or group[variables[0]])
    groups, links_of = sp.sift(variables, group.get), sp.sift(links, group_of)
    return [
        Part(sp.Add(*terms_of[members]) if len(groups) > 1 else expression, tuple(own), tuple(links_of[members]))
        for members, own in groups.items()
    ]


def _terms(expression: sp.Expr, variables: frozenset[sp.Symbol]) -> Iterator[sp.Expr]:
    """The terms of a sum, with constant factors multiplied in."""
    for term in sp.Add.make_args(expression):
        varying, constant = sp.sift(sp.Mul.make_args(term), lambda f: bool(symbols_of(f) & variables), binary=True)
        if len(varying) == 1 and varying[0].is_Add:
            yield from (sp.Mul(*constant, inner) for inner in _terms(varying[0], variables))
        else:
            yield term


@lru_cache(maxsize=256)
def summand(expression: sp.Expr, variable: Vector) -> sp.Expr | None:
    """The f of a vector form that is sum(f(w)) plus a constant, or None for any other."""
    terms = []
    for node in contractions_of(expression, variable):
        weight = partial(expression, node)
        is_plain = isinstance(node, Total) and is_elementwise(node.operand, variable)
        if not is_plain or weight.has(variable):
            return None
        terms.append(weight * node.operand)
    return sp.Add(*terms)
