"""A closed form in float64: whether it keeps its digits, and what must allow for its rounding at a domain's edge."""

from __future__ import annotations

from collections.abc import Sequence, Set

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import Total, outer_contractions
from flowopt.symbolic.functions import Group, WrightOmega
from flowopt.symbolic.inverse.verification import DIGITS, Verifier, subsampled
from flowopt.symbolic.rewrites.stabilize import stabilize

# In units of the result's size plus its change with theta's last digits.
_TOLERANCE = 2e-12
_UNDERFLOW = 1e-290
_PERTURBATION = 2.0**-46
# Dual values far beyond the verifier's, where a form may yet cancel or overflow, and the digits that they need.
_EXTREMES = np.outer([1, -1], [1e-200, 1e-12, 600, 1e12, 1e200]).reshape(-1, 1)
_EXTREME_DIGITS = 500
_SLACK = sp.Float(1e-14)


def keeps_its_digits(
    expressions: Sequence[sp.Expr], verifier: Verifier, positive: Set[sp.Symbol], near: np.ndarray | None = None
) -> bool:
    """Whether stabilized expressions in the duals are as accurate as their conditioning allows.

    One that is not is shown, but not compiled.
    `near` holds values, one row for each of the verifier's points, that need no second look if they come out.
    """
    stable = [stabilize(expression, frozenset(positive)) for expression in expressions]
    extremes = _EXTREMES.repeat(verifier.thetas.shape[1], axis=1)
    return _agree(stable, expressions, verifier, verifier.thetas, DIGITS, near) and (
        _is_coupled(verifier) or _agree(stable, expressions, verifier, extremes, _EXTREME_DIGITS)
    )


def _is_coupled(verifier: Verifier) -> bool:
    return len(verifier.component.variables) > 1 or bool(outer_contractions(sp.Tuple(*verifier.component.gradient)))


@np.errstate(all="ignore")
def _agree(
    stable: Sequence[sp.Expr],
    expressions: Sequence[sp.Expr],
    verifier: Verifier,
    thetas: np.ndarray,
    digits: int,
    near: np.ndarray | None = None,
) -> bool:
    found = verifier.at_duals(stable, thetas)
    if near is not None:
        unclear = ~(abs(found - near) <= _TOLERANCE * abs(near)).all(axis=1)
        found, thetas = found[unclear], thetas[unclear]
    if not len(thetas):
        return True
    kept = subsampled(np.arange(len(thetas)), thetas.size)
    found, thetas = found[kept], thetas[kept]
    exact = verifier.at_duals(expressions, thetas, digits).astype(float)
    # Past an overflow, or at the edge of the range, there is nothing to keep.
    unclear = np.isfinite(exact).all(axis=1)
    for directions in (0, 1, -1, (-1) ** np.arange(thetas.shape[1])):
        found, thetas, exact = found[unclear], thetas[unclear], exact[unclear]
        moved = exact
        if np.any(directions):
            moved = verifier.at_duals(expressions, thetas * (1 + _PERTURBATION * directions), digits)
        size = abs(exact) + abs(moved - exact).astype(float) / _PERTURBATION
        size = size.max(axis=1, keepdims=True) if _is_coupled(verifier) else size
        unclear = ~((abs(found - exact) <= _TOLERANCE * size + _UNDERFLOW) | ~np.isfinite(size)).all(axis=1)
        if not unclear.any():
            return True
    return False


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


def with_slack(condition: sp.Expr, margin: sp.Expr) -> sp.Expr:
    """The stable form `margin` of a condition, loosened by its rounding: a large theta maps closer to the edge."""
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
