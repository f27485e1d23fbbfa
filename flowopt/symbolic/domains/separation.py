"""Splitting a potential into parts that share no variable."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import sympy as sp

from flowopt.symbolic.arrays import Total, Vector, contractions_of, is_elementwise
from flowopt.symbolic.calculus import partial


@lru_cache(maxsize=256)
def independent_parts(
    expression: sp.Expr, variables: tuple[sp.Symbol, ...], links: tuple[sp.Expr, ...]
) -> list[tuple[sp.Expr, tuple[sp.Symbol, ...]]]:
    """A sum as (part, its variables), where neither a term nor one of `links` joins two parts."""
    group = {variable: frozenset([variable]) for variable in variables}
    terms = {term: term.free_symbols & group.keys() for term in _terms(expression, frozenset(variables))}
    for symbols in (*terms.values(), *(link.free_symbols & group.keys() for link in links)):
        joined = frozenset().union(*{group[symbol] for symbol in symbols})
        group.update(dict.fromkeys(joined, joined))
    parts: dict[frozenset[sp.Symbol], list[sp.Expr]] = {group[variable]: [] for variable in variables}
    if len(parts) == 1:
        return [(expression, variables)]
    for term in _terms(expression, frozenset(variables)):
        parts[group[next(iter(terms[term]), variables[0])]].append(term)
    return [(sp.Add(*part), tuple(v for v in variables if v in members)) for members, part in parts.items()]


def _terms(expression: sp.Expr, variables: frozenset[sp.Symbol]) -> Iterator[sp.Expr]:
    """The terms of a sum, with constant factors multiplied in."""
    for term in sp.Add.make_args(expression):
        varying, constant = sp.sift(sp.Mul.make_args(term), lambda f: bool(f.free_symbols & variables), binary=True)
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
