"""A user's own inverse: tested like a derived one, and fenced in to the gradient's range."""

from __future__ import annotations

from collections.abc import Iterator

import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.formula import Values
from flowopt.symbolic.functions import Group
from flowopt.symbolic.inverse.block import Inverse
from flowopt.symbolic.inverse.search import find_inverse
from flowopt.symbolic.inverse.verification import Trial
from flowopt.symbolic.trees import find, substitution

_RESIDUAL = sp.Rational(1, 10**8)


def accept_inverse(expressions: tuple[sp.Expr, ...], trial: Trial, domain: Domain, values: Values) -> Inverse:
    """The expressions with the conditions that they need. Raises FormulaError if they are wrong."""
    fault = trial.fault_inside(Inverse(expressions))
    if fault is None:
        for conditions in _fences(expressions, trial, domain, values):
            if (fault := trial.fault(inverse := Inverse(expressions, conditions))) is None:
                return inverse
    raise FormulaError(
        f"inverse_gradient= is not the inverse of the potential's gradient: {fault}. "
        "Correct it, or leave it out to have it derived."
    )


def _fences(
    expressions: tuple[sp.Expr, ...], trial: Trial, domain: Domain, values: Values
) -> Iterator[tuple[sp.Expr, ...]]:
    """Sets of conditions that may do, the cheapest first."""
    block = trial.block
    # A periodic function can come back into the domain anywhere, between any points that are tested.
    if not find(sp.Tuple(*expressions), lambda node: isinstance(node, sp.sin | sp.cos | sp.tan)):
        yield ()
    if (derived := find_inverse(trial, values).inverse) is not None and derived.conditions:
        yield derived.conditions
    if len(block.variables) == 1:
        (w,), (theta,), (slope,) = block.variables, block.duals, block.gradient
        ends = [slope.xreplace({w: end}) for end in domain.bounds(w)]
        gaps = [theta - ends[0], ends[1] - theta]
        if finite := [gap for gap in gaps if not gap.has(sp.oo, -sp.oo, sp.zoo, sp.nan, sp.AccumBounds)]:
            yield tuple(finite)
    # Held as they are, since simplifying would make the two sides equal.
    held = {w: Group(expression) for w, expression in zip(block.variables, expressions, strict=True)}
    slopes = map(substitution(held), block.gradient)
    yield tuple(
        _RESIDUAL * (1 + sp.Abs(theta)) - sp.Abs(slope - theta, evaluate=False)
        for slope, theta in zip(slopes, block.duals, strict=True)
    )
