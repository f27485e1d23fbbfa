"""Put the labelled arrays of a formula in the order of some coordinates."""

from __future__ import annotations

from flowopt.errors import FormulaError
from flowopt.labels import labels_along
from flowopt.model.points import Coordinates
from flowopt.symbolic.formula import DIMENSION, Formula, Values
from flowopt.symbolic.reading.inputs import reordered
from flowopt.symbolic.selections import block_axes


def in_order_of(coordinates: Coordinates, formula: Formula, values: Values, who: str) -> tuple[Coordinates, Values]:
    """The coordinates with any labels that the values add, and the values: the same object if they were in order."""
    labels = labels_along(values.get(DIMENSION)) if formula.is_vector else None
    coordinates, order = coordinates.match(labels, who)
    if order is not None:
        values = reordered(values, formula.columns, order, labels[order])  # type: ignore[index]
    shared = [found for found in block_axes(values, coordinates.blocks) if labels_along(values[found[0]]) is not None]
    for axis, block, k in shared:
        labels = labels_along(values[axis])
        if (order := coordinates.match_side(block, k, labels, who)[1]) is not None:
            values = reordered(values, formula.columns, order, labels[order], axis)
    # Several blocks may lie along one axis, so its order is known only now.
    for axis, block, k in shared:
        coordinates, order = coordinates.match_side(block, k, labels_along(values[axis]), who)
        if order is not None:
            raise FormulaError(
                f"In {who}, {block.name!r} meets an axis that has the same labels in another order. "
                "Give all labelled arrays in one order."
            )
    return coordinates, values
