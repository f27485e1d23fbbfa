"""Derivatives at the points where branches meet.

Each kink on its own takes the mean of its slopes. Where several switch together, only the whole formula may
have a derivative, so all of them must take the same side.
"""

from __future__ import annotations

from collections import Counter

import sympy as sp

from flowopt.symbolic.calculus import partial
from flowopt.symbolic.formula import Formula
from flowopt.symbolic.functions import IfPositive
from flowopt.symbolic.terms import magnitude
from flowopt.symbolic.trees import SWITCHES, remembered, symbols_of, trigger, with_arguments


def at_ties(derivative: sp.Expr, formula: Formula, order: int) -> sp.Expr:
    """A derivative of a formula, as its limit where switches tie together. A slope is the mean of both limits."""
    if not (shared := _shared_switches(formula, order)):
        return derivative
    sides = {_from_one_side(derivative, shared, side): None for side in ((1, -1) if order == 1 else (1,))}
    limit = sp.Add(*sides) / len(sides)
    # A point with a branch of its own may have no limit, as 0 has none for the slope of x^2*sin(1/x).
    has_points = limit != derivative and formula.expression.has(sp.Eq, sp.Ne)
    return IfPositive(magnitude(limit) + 1, limit, derivative) if has_points else limit


@remembered
def _shared_switches(formula: Formula, order: int) -> frozenset[sp.Expr]:
    """The switches that may tie together, each signed so that it rises with its first variable."""
    variables = frozenset(formula.variables)
    switches = []
    for node, count in _switching(formula.expression).items():
        # Slopes are linear in each kink's share, so only a condition can leave them wrong.
        if (moving := symbols_of(node) & variables) and (order > 1 or node.is_Relational):
            gap, w = _gap(node), min(moving, key=str)
            switch = -gap if (partial(gap, w) or gap.as_coeff_Add()[1]).could_extract_minus_sign() else gap
            is_twofold = node.func in (sp.Eq, sp.Ne) or (order > 1 and sum(arg.has(w) for arg in node.args) > 1)
            # A switch on another, as in abs(w) < 1, is taken to lie elsewhere.
            key = moving if order > 1 and not _switching(gap) else switch
            switches += [(switch, key)] * (2 if is_twofold else min(count, 2))
    counts = Counter(key for _, key in switches)
    return frozenset(switch for switch, key in switches if counts[key] > 1)


@remembered
def _switching(node: sp.Basic) -> Counter[sp.Basic]:
    found = Counter([node] if isinstance(node, SWITCHES) else [])
    for argument in node.args:
        found.update(_switching(argument))
    return found


def _gap(node: sp.Basic) -> sp.Expr:
    """The `trigger`, without a positive factor."""
    return trigger(node).as_content_primitive()[1]


@remembered
def _from_one_side(node: sp.Basic, shared: frozenset[sp.Expr], side: int) -> sp.Basic:
    new = with_arguments(node, [_from_one_side(argument, shared, side) for argument in node.args])
    if not isinstance(node, sp.sign | sp.Rel) or shared.isdisjoint([gap := _gap(node), -gap]):
        return new
    rises = side * gap in shared
    if isinstance(node, sp.sign):
        return IfPositive(-new.args[0], -1, 1) if rises else IfPositive(new.args[0], 1, -1)
    if isinstance(node, sp.Eq | sp.Ne):
        return sp.S(isinstance(node, sp.Ne))
    greater, less = (sp.Ge, sp.Lt) if rises else (sp.Gt, sp.Le)
    return (greater if isinstance(node, sp.Gt | sp.Ge) else less)(*new.args, evaluate=False)
