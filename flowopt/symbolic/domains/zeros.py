"""The expressions at whose zeros a formula may change its sign, have a kink, or bend within a narrow range."""

from collections.abc import Sequence
from functools import lru_cache

import sympy as sp

from flowopt.symbolic.arrays import Total, outer_contractions
from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.trees import SWITCHES, triggers

# Each argument of a long max or min is compared with this many others.
_RIVALS = 8


def sign_factors(expression: sp.Expr) -> list[sp.Expr]:
    """Factors whose product has the sign of the expression, wherever that is real and not zero."""
    if expression.is_Mul:
        return [factor for part in expression.args for factor in sign_factors(part)]
    if expression.is_Pow and expression.exp.is_odd:
        return sign_factors(expression.base)
    if isinstance(expression, sp.sinh | sp.tanh | sp.asinh | sp.atan | sp.erf):
        return sign_factors(expression.args[0])
    if isinstance(expression, sp.tan | sp.cot):
        return [sp.sin(expression.args[0]), sp.cos(expression.args[0])]
    return [expression]


def vanishing_factors(expression: sp.Expr) -> list[sp.Expr]:
    """The simplest expressions whose zeros are the zeros and poles of this one."""
    found = []
    for factor in sign_factors(expression):
        if factor.is_Pow or isinstance(factor, sp.Abs):
            found += vanishing_factors(factor.args[0])
        elif (half := _half_angle(factor)) is not None:
            found.append(half)
        elif not isinstance(factor, sp.exp):
            found.append(factor)
    return found


def _half_angle(expression: sp.Expr) -> sp.Expr | None:
    """A wave that changes sign where 1 ± cos(u) or 1 ± sin(u) only touches zero."""
    constant, rest = expression.as_coeff_Add()
    size, wave = rest.as_coeff_Mul()
    if not isinstance(wave, sp.cos | sp.sin) or abs(constant) != abs(size):
        return None
    angle = wave.args[0] - (sp.pi / 2 if isinstance(wave, sp.sin) else 0)
    return (sp.cos if constant == size else sp.sin)(angle / 2)


@lru_cache(maxsize=1024)
def switches(expression: sp.Expr, variables: tuple[sp.Symbol, ...]) -> tuple[sp.Expr, ...]:
    """Expressions at whose zeros the formula changes from one smooth branch to another."""
    found = []
    for node in _nodes(expression):
        if isinstance(node, SWITCHES):
            found += triggers(node, _RIVALS)
        elif node.is_Pow and not node.exp.is_Integer:
            # A root of a square has a corner.
            found += [] if outer_contractions(node.base) else [node.base]
        elif isinstance(node, sp.asin | sp.acos) and node.has(sp.sin, sp.cos):
            found.append(1 - node.args[0] ** 2)
    return _varying([factor for switch in found for factor in vanishing_factors(switch)], variables)


@lru_cache(maxsize=1024)
def inner_arguments(expression: sp.Expr, variables: tuple[sp.Symbol, ...]) -> tuple[sp.Expr, ...]:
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
