"""A formula once it has been read: an expression, and what each of its symbols is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy as sp

from flowopt.symbolic.arrays import Axis, Vector

# A float for each Symbol, a float64 array for each Vector, a dense or CSR array for each Matrix,
# and an int for each Axis whose length is known.
Values: TypeAlias = Mapping[sp.Symbol, Any]

# The axis of the variable, in every vector-form formula.
DIMENSION = Axis("d")
# The count of data rows.
ROWS = Axis("m")


@dataclass(frozen=True)
class Formula:
    """A scalar expression in real symbols, with exact numbers only."""

    expression: sp.Expr
    # Symbols in the user's order, or one Vector along DIMENSION.
    variables: tuple[sp.Symbol, ...]
    # Run-time arguments: Symbol, Vector or Matrix.
    parameters: tuple[sp.Symbol, ...] = ()
    # The fields of one row of data: Symbol or Vector.
    columns: tuple[sp.Symbol, ...] = ()
    # Expressions that SymPy's assumptions declared non-negative, such as x for Symbol("x", positive=True).
    assumed: tuple[sp.Expr, ...] = ()

    @property
    def is_vector(self) -> bool:
        return len(self.variables) == 1 and isinstance(self.variables[0], Vector)
