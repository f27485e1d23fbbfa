"""The places at which a formula may have a kink or a narrow dent."""

from collections.abc import Sequence
from functools import lru_cache

import sympy as sp

from flowopt.symbolic.arrays import Total, outer_contractions
from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.domains.requirements import vanishing_factors

# Each argument of a long max or min is compared with this many others.
_RIVALS = 8


@lru_cache(maxsize=1024)
def switches(expression: sp.Expr, variables: tuple[sp.Symbol, ...]) -> tuple[sp.Expr, ...]:
    """Expressions at whose zeros the formula changes from one smooth branch to another."""
    found = []
    for node in _nodes(expression):
        if isinstance(node, sp.Abs | sp.sign):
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
        if isinstance(node, sp.Pow | sp.Function | sp.Max | sp.Min) and not isinstance(node, sp.Piecewise | Total):
            for factor in (f for argument in node.args for f in vanishing_factors(argument)):
                is_offset = factor.is_Add and Ranges().sign(factor)
                found += vanishing_factors(factor.as_independent(*variables)[1]) if is_offset else [factor]
    return _varying([place for place in found if not place.is_Symbol], variables)


def _nodes(expression: sp.Expr) -> list[sp.Basic]:
    return list(dict.fromkeys(sp.preorder_traversal(expression)))


def _varying(expressions: Sequence[sp.Expr], variables: tuple[sp.Symbol, ...]) -> tuple[sp.Expr, ...]:
    return tuple(e for e in dict.fromkeys(expressions) if not e.free_symbols.isdisjoint(variables))
