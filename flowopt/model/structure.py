"""A problem in two parts: the structure on which its graphs depend, and the values that they are bound to."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from flowopt.kernels.graph import Name, Part, axis_name
from flowopt.model.block_space import BlockSpace
from flowopt.model.data import DataRoutines
from flowopt.model.geometry_kernels import MetricKernels, PotentialKernels
from flowopt.model.kernels import SmoothKernels
from flowopt.model.mirror import MirrorMap
from flowopt.model.problem import Problem
from flowopt.model.routines import FormulaRoutines
from flowopt.model.softmax import with_softmax
from flowopt.model.space import Space
from flowopt.symbolic.arrays import Axis, Matrix
from flowopt.symbolic.formula import DIMENSION, Block, Values
from flowopt.symbolic.selections import completed, symmetric_part

# Up to this many named variables, a graph is written out and keeps the point in registers.
MOST_UNROLLED = 64
# The same for the length of an array, where a batch is large enough to repay code of its own.
_LONGEST_UNROLLED = 12


class Structure(NamedTuple):
    """All that a graph depends on. Problems that differ only in their values share it, and so their code."""

    geometry: PotentialKernels | MetricKernels
    # None if the objective is known only by its routines.
    objective: SmoothKernels | None
    # The count of coordinates, if they are written out.
    d: int | None
    has_domain: bool
    has_constraint: bool
    has_equalities: bool
    # Whether the projection is a rescaling: see `Space.softmax`.
    is_softmax: bool
    # The blocks that are symmetric matrices.
    symmetric: tuple[Block, ...] = ()
    # For `Graph`, if other axes than the coordinates are written out.
    lengths: tuple[tuple[Name, int], ...] = ()
    dense: tuple[Name, ...] = ()
    # Then, if each block has a mirror map in closed form: its size, its potential, and whether it takes a softmax.
    parts: tuple[tuple[int, PotentialKernels, bool], ...] = ()

    @classmethod
    def of(cls, problem: Problem, d: int, *, is_sampled: bool = False) -> Structure:
        space, routines = problem._space, problem.objective._routines
        kernels = routines.kernels if isinstance(routines, FormulaRoutines) else None
        has_domain = bool(kernels and kernels.margins)
        if isinstance(routines, DataRoutines):
            kernels = None if is_sampled else routines.kernels.mean
            has_domain |= bool(routines.kernels.conditions) and not is_sampled
        unrolled = d if not problem._coordinates.is_vector and d <= MOST_UNROLLED else None
        flags = has_domain, space.is_restricted, space.has_equalities, space.softmax is not None
        return cls(problem.geometry.kernels, kernels, unrolled, *flags, problem.geometry._symmetric)

    def written_out(self, problem: Problem, d: int) -> Structure:
        """With short arrays in registers, as named variables are. Its code depends on the lengths."""
        if d > _LONGEST_UNROLLED or self.objective is None:
            return self
        lengths, dense = [], []
        for owner, values in values_of(problem).items():
            for key, value in completed({DIMENSION: d, **values}).items():
                if isinstance(key, Axis) and value <= _LONGEST_UNROLLED:
                    lengths.append((axis_name(owner, key), int(value)))
                dense += [Name(owner, key)] * (type(key) is Matrix and isinstance(value, np.ndarray))
        parts = [
            (space.dimension, space.geometry.kernels, space.softmax is not None) for space in _closed_parts(problem)
        ]
        return self._replace(d=d, lengths=tuple(lengths), dense=tuple(dense), parts=tuple(parts))  # type: ignore[arg-type]


def _closed_parts(problem: Problem) -> Sequence[Space]:
    """The spaces of the blocks, if each has its mirror map in closed form."""
    geometry, space = problem.geometry, problem._space
    if isinstance(space, BlockSpace):
        spaces = space.spaces
    elif isinstance(geometry, MirrorMap) and geometry._parts and not space.is_restricted:
        spaces = [*map(Space, geometry._parts, (block.size for block in geometry._formula.blocks))]
    else:
        return ()
    is_closed = all(
        getattr(own.geometry.kernels, "inverse", None) and (own.softmax or not own.is_restricted) for own in spaces
    )
    return spaces if is_closed else ()


def block_owner(k: int) -> Part:
    return Part(f"block {k}")


@lru_cache(maxsize=16)
def _symmetry(blocks: tuple[Block, ...], d: int) -> Values:
    return completed({DIMENSION: d, symmetric_part(blocks): None})


def values_of(problem: Problem) -> dict[str, Values]:
    """The values of the parameters in a graph of `Maps`, by their owner."""
    routines = problem.objective._routines
    is_mean = isinstance(routines, DataRoutines) and routines.kernels.mean is not None
    return {
        "geometry": with_softmax(problem.geometry._values, problem._space.softmax),
        "objective": routines.of_all_rows if is_mean else problem.objective._values,  # type: ignore[attr-defined]
        **(
            {"symmetry": _symmetry(blocks, problem._space.dimension)} if (blocks := problem.geometry._symmetric) else {}
        ),
        **{
            block_owner(k): with_softmax({**space.geometry._values, DIMENSION: space.dimension}, space.softmax)
            for k, space in enumerate(_closed_parts(problem))
        },
    }
