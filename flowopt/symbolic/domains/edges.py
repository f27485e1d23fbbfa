"""Allowing for rounding at the edges of a domain. Far out in theta, the exact point is closer to one than that."""

from __future__ import annotations

from collections.abc import Sequence

import sympy as sp

from flowopt.symbolic.arrays import Total
from flowopt.symbolic.functions import Group, WrightOmega

_SLACK = sp.Float(1e-14)


def with_slack(condition: sp.Expr, margin: sp.Expr) -> sp.Expr:
    """The stable form `margin` of a condition, loosened by its rounding."""
    if not condition.is_Add:
        return margin
    # On the edge the terms balance, so any one of them, the simplest, gives their size.
    return Group(margin) + _SLACK * sp.Abs(condition.args[0], evaluate=False)


def within_bounds(variables: Sequence[sp.Symbol], conditions: Sequence[sp.Expr]) -> list[sp.Expr]:
    """The coordinates, each put back within those conditions that are plain bounds on it, such as w >= 2."""
    points = dict(zip(variables, variables, strict=True))
    for condition in conditions:
        if condition.is_Add and len(involved := condition.free_symbols & points.keys()) == 1:
            w = involved.pop()
            for extreme, bound in ((sp.Max, w - condition), (sp.Min, w + condition)):
                if not bound.has(w):
                    points[w] = extreme(points[w], bound, evaluate=False)
    return list(points.values())


def is_well_conditioned(inverse: sp.Expr, theta: Sequence[sp.Symbol]) -> bool:
    """Whether a formula plainly keeps the relative accuracy of theta: no sum cancels, and no range ends."""
    if inverse.is_Atom or not inverse.has(*theta) or isinstance(inverse, sp.exp | sp.sinh | WrightOmega):
        return True
    parts = inverse.args[:1] if inverse.is_Pow or isinstance(inverse, Total) else inverse.args
    if inverse.is_Add or isinstance(inverse, Total):
        is_sound = all(part.is_nonnegative or (part.is_Pow and part.base.is_nonnegative) for part in parts)
    else:
        is_sound = inverse.is_Mul or inverse.is_Pow or isinstance(inverse, sp.Abs | sp.sign)
    return is_sound and all(is_well_conditioned(part, theta) for part in parts)
