"""A formula once it has been read: an expression, and what each of its symbols is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import sympy as sp

from flowopt.symbolic.arrays import Axis, Vector

# A float for each Symbol, a float64 array for each Vector, a dense or CSR array for each Matrix,
# and an int for each Axis whose length is known. What follows from a length that is not yet known is None.
Values: TypeAlias = Mapping[sp.Symbol, Any]

# The axis of the variable, in every vector-form formula.
DIMENSION = Axis("d")
# The count of data rows.
ROWS = Axis("m")


class Block(NamedTuple):
    """A variable with a shape, among the coordinates of a point."""

    name: str
    start: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    def __str__(self) -> str:
        return self.name + (f" in R^{'x'.join(map(str, self.shape))}" if self.shape else "")


def packed(shapes: Iterable[tuple[str, tuple[int, ...]]]) -> tuple[Block, ...]:
    """Blocks with these names and shapes, one after another."""
    blocks: list[Block] = []
    for name, shape in shapes:
        blocks.append(Block(name, blocks[-1].span.stop if blocks else 0, shape))
    return tuple(blocks)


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
    # The variables that were declared with shapes. The one Vector holds them all.
    blocks: tuple[Block, ...] = ()
    # For an operator, what takes the gradient's place: an entry for each of `variables`.
    field: tuple[sp.Expr, ...] = ()
    # Whether the expression is its value, as a game's payoff is, and the variables that maximize that.
    has_value: bool = True
    maximized: tuple[str, ...] = ()
    # The axes of the result, where that need not be a scalar.
    shape: tuple[Axis, ...] = ()

    @property
    def is_vector(self) -> bool:
        return len(self.variables) == 1 and isinstance(self.variables[0], Vector)
