"""Choices at run time between two forms of one quantity, by how much each of them cancels."""

from __future__ import annotations

import sympy as sp

from flowopt.symbolic.functions import IfPositive
from flowopt.symbolic.terms import grouped, least, magnitude, total_size

# A bound on the rounding error of a few operations, relative to their operands.
_ROUNDING = sp.Rational(1, 2**46)


def improves(estimate: sp.Expr, known: sp.Expr, size: sp.Expr) -> sp.Expr:
    """Positive where `known`, from terms of that size, has cancelled, and `estimate` fits its rounding."""
    return least(_ROUNDING * size - magnitude(estimate - known), size / 256 - magnitude(known))


def better_sum(derived: list[sp.Expr], plain: list[sp.Expr]) -> sp.Expr:
    """The sum of the derived terms, unless they are not finite, or cancel and exceed the plain ones."""
    total, size = sp.Add(*map(grouped, derived)), total_size(derived)
    otherwise = IfPositive(total_size(plain) - size, total, sp.Add(*plain))
    return IfPositive(magnitude(total) - size / 16, total, otherwise)
