"""Simplification that is exact on the domain, in bounded time."""

from __future__ import annotations

from collections.abc import Set
from typing import TYPE_CHECKING

import sympy as sp

if TYPE_CHECKING:
    from flowopt.symbolic.domain import Domain


def tidy(expression: sp.Expr, positive: Set[sp.Symbol], domain: Domain | None = None) -> sp.Expr:
    """A shorter expression with the same values."""
    return sp.powsimp(expression, combine="exp")
