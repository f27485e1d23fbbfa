"""Whether a rule can tell theta from theta plus a multiplier of some equalities. Its series assumes that it cannot."""

from __future__ import annotations

import sympy as sp

from flowopt.symbolic.arrays import axis_of
from flowopt.symbolic.rules.maps import THETA, Dual, Primal, Solve, W
from flowopt.symbolic.rules.rule import Rule


def sees_multipliers(rule: Rule, terms: int) -> bool:
    """Whether that spoils the equation with so many terms. The limit is spoilt only through a state."""
    # The names whose values have a part along the normals that a projection changes.
    carriers, is_seen = {THETA}, False

    def carries(node: sp.Basic) -> bool:
        nonlocal is_seen
        inner = [*map(carries, node.args)]
        if isinstance(node, Primal | Solve):
            is_seen |= any(inner[:-1])
            return False
        is_scaling = node.is_Mul and sum(bool(axis_of(factor)) for factor in node.args) == 1
        is_seen |= any(inner) and not (node.is_Add or is_scaling)
        return node in carriers or any(inner) or (isinstance(node, Dual) and len(node.args) == 1)

    for target, formula, _ in rule.lines * (1 + len(rule.states)):
        if carries(formula):
            is_seen |= target == W
            carriers |= {target} - {W}
    return is_seen and (terms > 0 or any(line.target in carriers for line in rule.states))
