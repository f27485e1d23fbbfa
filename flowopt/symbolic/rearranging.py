"""A formula as a function of more variables than its own, or of the same in another order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy as sp

from flowopt.symbolic.arrays import UNIT, ApplyTransposed, Axis
from flowopt.symbolic.formula import DIMENSION, Block, Formula, Values
from flowopt.symbolic.selections import block_selection, block_selections, completed, packed_vector, renamed, selected
from flowopt.symbolic.trees import substitution


def rearranged(
    formula: Formula, values: Values, own: Sequence[Block], blocks: Sequence[Block]
) -> tuple[Formula, Values]:
    """`own` are its variables in any form, and `blocks` include them by name."""
    w, old, places = packed_vector(blocks), block_selections(values), {block.name: block for block in blocks}
    # A lone vector gives up the axis of the coordinates.
    axes = {DIMENSION: Axis(f"n_{own[0].name}")} if formula.is_vector and not old else {}
    along = [selection.axes[0] for selection in old] or [axes.get(DIMENSION, UNIT)] * len(own)
    new = [block_selection(places[block.name], axis) for block, axis in zip(own, along, strict=True)]
    symbols = {symbol: renamed(symbol, {}, axes) for symbol in values} | dict(zip(old, new, strict=False))
    points = [w] if old else [selected(selection, w) for selection in new]
    move = substitution(symbols | dict(zip(formula.variables, points, strict=True)))
    field = [*map(move, formula.field)]
    if field and not old:
        field = [sp.Add(*map(ApplyTransposed, new, field))]
    groups: Any = {name: tuple(map(move, getattr(formula, name))) for name in ("parameters", "columns", "assumed")}
    moved = replace(formula, expression=move(formula.expression), variables=(w,), field=tuple(field), **groups)
    values = {**{symbols[symbol]: value for symbol, value in values.items()}, **dict.fromkeys(new)}
    return replace(moved, blocks=tuple(blocks)), completed({**values, DIMENSION: blocks[-1].span.stop})
