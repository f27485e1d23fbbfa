"""A `constraint=` argument: one set, two that intersect, or some for each block of the variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowopt.model.constraints import Affine, Ball, Box, Constraint, Simplex, Sublevel
from flowopt.model.points import Coordinates
from flowopt.symbolic.formula import Block
from flowopt.symbolic.reading.inputs import by_name


@dataclass(frozen=True, repr=False)
class OnBlock(Constraint):
    """A set for one block, which no bounds or equalities on the whole point express."""

    inner: Constraint
    block: Block

    def __repr__(self) -> str:
        return f"{self.inner} on the block {self.block.name!r}"


class PerBlock(dict[str, Any]):
    """A `constraint=` argument for some of the blocks, by name. `parts` are its sets for the whole point."""

    def __init__(self, given: Mapping[Any, Any], coordinates: Coordinates) -> None:
        super().__init__(by_name(given, "constraint"))
        self.blocks = blocks = coordinates.as_blocks
        for name in sorted(self.keys() - {block.name for block in blocks}):
            remedy = f"They are {coordinates}." if blocks else "Give their shapes, as in variables={'x': 3, 'y': 4}."
            raise ValueError(f"The constraint names {name!r}, which is not one of the variables. {remedy}")
        for block in (block for block in blocks if block.name in self):
            name, own = block.name, coordinates.of(block)
            labelled, self[name] = matched(self[name], own)
            coordinates = coordinates.including(block, labelled)
            for part in (part for part in parts_of(self[name]) if part.dimension not in (None, own.dimension)):
                raise ValueError(f"{part} is for {part.dimension} coordinates, but {name!r} has {own.dimension}.")
        # With any labels that the sets add.
        self.coordinates = coordinates
        sets = {block: parts_of(self.get(block.name)) for block in blocks}
        self.parts = _on_whole_point(sets) if len(blocks) > 1 else sum(sets.values(), ())


def _on_whole_point(sets: Mapping[Block, Sequence[Constraint]]) -> tuple[Constraint, ...]:
    from scipy.sparse import block_diag, csr_array

    rows, targets = zip(*(equalities_of(parts, block.size) for block, parts in sets.items()), strict=True)
    boxes = [(box_of(parts) or Box(None, None), block.size) for block, parts in sets.items()]
    ends = [np.concatenate([np.full(size, getattr(box, end)) for box, size in boxes]) for end in ("low", "high")]
    levels = [
        OnBlock(part, block)
        for block, parts in sets.items()
        for part in parts
        if isinstance(part, Sublevel) or (isinstance(part, Ball) and part.p < np.inf)
    ]
    matrix = block_diag([*map(csr_array, rows)], format="csr")
    affine = [Affine(matrix, np.concatenate(targets))] if any(map(len, targets)) else []
    return (*affine, *[Box(*ends)] * bool(np.isfinite(ends).any()), *levels)


def equalities_of(parts: Sequence[Constraint], d: int) -> tuple[Any, np.ndarray]:
    """Independent rows `(A, b)`. A is sparse if it was given so."""
    for part in parts:
        if isinstance(part, Affine):
            return part._independent
    count = sum(isinstance(part, Simplex) for part in parts)
    return np.ones((count, d)), np.ones(count)


def box_of(parts: Sequence[Constraint]) -> Box | None:
    """The bounds that the sets put on single coordinates."""
    for part in parts:
        if isinstance(part, Box):
            return part
        if isinstance(part, Simplex):
            return Box(0, np.inf)
        if isinstance(part, Ball) and part.p == np.inf:
            return Box(-part.radius, part.radius)
        if isinstance(part, Ball) and part.p == 1:
            return Box(-np.inf, np.inf)  # As on the simplex, the domain's edges are then faces too.
    return None


def parts_of(constraint: Any) -> tuple[Constraint, ...]:
    """The sets in a `constraint=` argument: none, one, or an `Affine` and a `Box`."""
    if isinstance(constraint, PerBlock):
        return constraint.parts
    parts = () if constraint is None else tuple(constraint) if isinstance(constraint, list | tuple) else (constraint,)
    for part in parts:
        if not isinstance(part, Constraint):
            raise TypeError(
                "A constraint is Simplex(), Affine(A, b), Box(low, high), Ball(radius, p) or "
                f"Sublevel(bound), not {part!r}."
            )
    if len(parts) > 1 and (len(parts) > 2 or {*map(type, parts)} != {Affine, Box}):
        raise ValueError(f"Only one Affine and one Box can be combined, not {list(parts)}.")
    if len({part.dimension for part in parts} - {None}) > 1:
        raise ValueError(f"{parts[0]} and {parts[1]} are for different numbers of coordinates.")
    return parts


def matched(constraint: Any, coordinates: Coordinates) -> tuple[Coordinates, Any]:
    """`Constraint._matched` for a `constraint=` argument."""
    if isinstance(constraint, Mapping):
        sets = PerBlock(constraint, coordinates)
        return sets.coordinates, sets
    parts = list(parts_of(constraint))
    for k, part in enumerate(parts):
        coordinates, parts[k] = part._matched(coordinates)
    return coordinates, parts if isinstance(constraint, list | tuple) else next(iter(parts), None)
