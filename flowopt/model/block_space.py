"""A geometry within a constraint for each block of the variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from flowopt.kernels.blocks import Layout
from flowopt.kernels.chains import blockwise
from flowopt.kernels.routine import Routine
from flowopt.model.constrained import ConstrainedSpace, restrict
from flowopt.model.intersections import PerBlock
from flowopt.model.metric import Metric
from flowopt.model.mirror import MirrorMap
from flowopt.model.points import Coordinates, Points
from flowopt.model.space import Space
from flowopt.symbolic.formula import Block


def space_of(geometry: MirrorMap | Metric, constraint: Any, dimension: int | None) -> Space:
    """`restrict`, but block by block if the constraint is given so and the geometry allows it."""
    if isinstance(constraint, PerBlock) and constraint.parts and isinstance(geometry, MirrorMap):
        parts = [geometry._part(block) for block in constraint.blocks]
        if None not in parts:
            return BlockSpace(geometry, constraint, parts)  # type: ignore[arg-type]
    return restrict(geometry, constraint, dimension)


class BlockSpace(ConstrainedSpace):
    """Each block is projected alone, so a product of simplices under entropy costs a softmax for each."""

    softmax = None

    def __init__(self, geometry: MirrorMap, constraint: PerBlock, parts: Sequence[MirrorMap]) -> None:
        self.blocks, self.spaces = constraint.blocks, []
        for block, part in zip(self.blocks, parts, strict=True):
            try:
                self.spaces.append(restrict(part, constraint.get(block.name), block.size))
            except ValueError as error:
                raise type(error)(f"In the block {block.name!r}: {error}") from None
        self._describe(geometry, constraint.parts, self.blocks[-1].span.stop)
        for flag in ("has_equalities", "has_inequalities", "is_restricted"):
            setattr(self, flag, any(getattr(space, flag) for space in self.spaces))

    @property
    def in_lanes(self) -> bool:
        return all(space.in_lanes for space in self.spaces)

    def contains(self, rows: np.ndarray, rounding: float = 0.0) -> np.ndarray:
        inside = [space.contains(rows[:, block.span], rounding) for block, space in self._constrained]
        return np.asarray(np.logical_and.reduce(inside))

    def settle(self, points: Points) -> None:
        for block, space in self._constrained:
            space.settle(_within(points, block))

    def require_feasible(self, points: Points) -> None:
        for block, space in self._constrained:
            space.require_feasible(_within(points, block))

    def require_flow(self) -> None:
        for space in self.spaces:
            space.require_flow()
        self.region(self._d)

    def mirror(self, layout: Layout) -> Routine:
        return self._each(lambda space: space.mirror, layout)

    def mirror_to_edges(self, layout: Layout) -> Routine:
        return self._each(lambda space: getattr(space, "mirror_to_edges", space.mirror), layout)

    def project_step(self, layout: Layout) -> Routine | None:
        return self._each(lambda space: space.project_step, layout)

    def reduce(self, layout: Layout, ridge: float = 0.0) -> Routine | None:
        return self._each(lambda space: partial(space.reduce, ridge=ridge), layout)

    def _each(self, binder: Callable[[Space], Any], layout: Layout) -> Routine:
        return blockwise(self.blocks, [*map(binder, self.spaces)], layout)

    @property
    def _constrained(self) -> list[tuple[Block, ConstrainedSpace]]:
        pairs = zip(self.blocks, self.spaces, strict=True)
        return [(block, space) for block, space in pairs if isinstance(space, ConstrainedSpace)]


def _within(points: Points, block: Block) -> Points:
    """A view of one block of some points."""
    view = copy(points)
    view.rows, view.d = points.rows[:, block.span], block.size
    view.coordinates = Coordinates([block.name], True, block.size, (block._replace(start=0),))
    return view
