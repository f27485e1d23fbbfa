"""Splitting a potential into parts that share no variable, and finding its notable places."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

import sympy as sp

from flowopt.symbolic.arrays import Total, Vector, contractions_of, is_elementwise, outer_contractions
from flowopt.symbolic.calculus import partial
from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.domains.requirements import vanishing_factors

# Each argument of a long max or min is compared with this many others.
_RIVALS = 8


@lru_cache(maxsize=256)
def independent_blocks(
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


@lru_cache(maxsize=1024)
def switches(expression: sp.Expr, variables: tuple[sp.Symbol, ...]) -> tuple[sp.Expr, ...]:
    """Expressions at whose zeros the formula changes from one smooth branch to another."""
    found = []
    for node in _nodes(expression):
        if isinstance(node, sp.Abs | sp.sign | sp.atan2):
            found.append(node.args[0])
        elif isinstance(node, sp.Rel):
            found.append(node.lhs - node.rhs)
        elif isinstance(node, sp.Max | sp.Min):
            found += [a - b for k, a in enumerate(node.args) for b in node.args[max(0, k - _RIVALS) : k]]
        elif node.is_Pow and not node.exp.is_Integer:
            # A root of a square has a corner.
            found += [] if outer_contractions(node.base) else [node.base]
        elif isinstance(node, sp.asin | sp.acos) and node.has(sp.sin, sp.cos):
            found.append(1 - node.args[0] ** 2)
    return _varying([factor for switch in found for factor in vanishing_factors(switch)], variables)


@lru_cache(maxsize=1024)
def landmarks(expression: sp.Expr, variables: tuple[sp.Symbol, ...]) -> tuple[sp.Expr, ...]:
    """The arguments of functions and powers. A narrow feature lies where one of them is small."""
    found = []
    for node in _nodes(expression):
        if (node.is_Pow or node.is_Function) and not isinstance(node, sp.Piecewise | Total):
            for factor in (f for argument in node.args for f in vanishing_factors(argument)):
                is_offset = factor.is_Add and Ranges().sign(factor)
                found += vanishing_factors(factor.as_independent(*variables)[1]) if is_offset else [factor]
    return _varying([place for place in found if not place.is_Symbol], variables)


def _nodes(expression: sp.Expr) -> list[sp.Basic]:
    return list(dict.fromkeys(sp.preorder_traversal(expression)))


def _varying(expressions: Sequence[sp.Expr], variables: tuple[sp.Symbol, ...]) -> tuple[sp.Expr, ...]:
    return tuple(e for e in dict.fromkeys(expressions) if not e.free_symbols.isdisjoint(variables))
