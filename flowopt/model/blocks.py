"""A sum of potentials, one for each block of the variables.

Its formulas are those of the parts, moved to their blocks. Its routines are the parts' own, side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.kernels.blocks import Layout
from flowopt.kernels.chains import blockwise
from flowopt.kernels.routine import Routine
from flowopt.model.geometry_kernels import PotentialKernels
from flowopt.model.mirror import MirrorMap
from flowopt.model.routines import PotentialRoutines
from flowopt.solvers.bounds import WithinBounds
from flowopt.solvers.convex import Bounds, Extent
from flowopt.symbolic.arrays import UNIT, ApplyTransposed, Axis, Grid, Operation, Vector, sides
from flowopt.symbolic.derivation import Derivation
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.evaluate import axis_lengths
from flowopt.symbolic.formula import DIMENSION, Block, Formula, Values
from flowopt.symbolic.selections import (
    Entries,
    Selection,
    block_selection,
    block_selections,
    completed,
    packed_vector,
    renamed,
    selected,
)
from flowopt.symbolic.trees import substitution, symbols_of

_DIRECTION = Vector("[v]", DIMENSION)


class _Embedding:
    """Moves the expressions of one part to its block. `taken` are the names of parameters that it must not use."""

    def __init__(self, block: Block, kernels: PotentialKernels, taken: Iterable[str]) -> None:
        self.block, self.kernels = block, kernels
        self._names = {name: f"{name}_{block.name}" for name in taken}
        self._own = Grid.of(*(Axis(f"{'nk'[k]}_{block.name}") for k in range(len(block.shape))))

    def symbol(self, symbol: sp.Symbol) -> sp.Symbol:
        axes = {axis for own in getattr(symbol, "axes", [symbol]) if isinstance(own, Axis) for axis in sides(own)}
        moved = {axis: Axis(f"{axis} of {self.block.name}") for axis in axes}
        names = self._names
        if isinstance(symbol, Selection) and symbol.recipe[0] == "block" and len(self.kernels.formula.blocks) == 1:
            # The part's one variable is the block, whatever the part calls it.
            names = {symbol.name: block_selection(Block(self.block.name, *symbol.recipe[2:]), UNIT).name}
        return renamed(symbol, names, moved | {DIMENSION: self._own})

    @cached_property
    def selections(self) -> list[Selection]:
        """One for each of the part's variables."""
        (name, start, shape), variables = self.block, self.kernels.variables
        if self.kernels.formula.is_vector:
            return [block_selection(self.block, self._own)]
        names = [name + (str(list(index)) if shape else "") for index in np.ndindex(shape)]
        return [block_selection(Block(names[i], start + i, ()), UNIT) for i in range(len(variables))]

    def __call__(self, expression: sp.Expr, *points: tuple[Sequence[sp.Symbol], sp.Symbol]) -> sp.Expr:
        """With each of the part's points taken from the whole one that is paired with it."""
        known = {symbol: self.symbol(symbol) for symbol in symbols_of(expression)}
        for own, whole in points:
            known |= {x: selected(selection, whole) for x, selection in zip(own, self.selections, strict=True)}
        return substitution(known)(expression)


class BlockKernels(PotentialKernels):
    def __init__(self, parts: Sequence[_Embedding]) -> None:
        blocks = tuple(part.block for part in parts)
        self.parts, self.variables = parts, (packed_vector(blocks),)
        parameters = dict.fromkeys(part.symbol(p) for part in parts for p in part.kernels.formula.parameters)
        expression = sp.Add(*self._each(lambda kernels: [kernels.formula.expression]))
        self.formula = formula = Formula(expression, self.variables, tuple(parameters), blocks=blocks)
        conditions, closed, beyond = (
            self._each(lambda kernels, name=name: getattr(kernels.domain, name))  # type: ignore[misc]
            for name in ("conditions", "closed", "beyond_bounds")
        )
        domain = Domain(conditions, self.variables, frozenset(closed), bounding=frozenset(conditions) - {*beyond})
        positive = frozenset(part.symbol(p) for part in parts for p in part.kernels.derivation.positive)
        super().__init__(Derivation.given(formula, domain, positive, self._placed(lambda kernels: kernels.slopes)))

    def _each(self, expressions: Callable[[Any], Iterable[sp.Expr]]) -> tuple[sp.Expr, ...]:
        return tuple(self._moved(part, e) for part in self.parts for e in expressions(part.kernels))

    def _moved(self, part: _Embedding, expression: sp.Expr) -> sp.Expr:
        return part(expression, (part.kernels.variables, self.variables[0]), (part.kernels.direction, _DIRECTION))

    def _placed(self, entries: Callable[[Any], Sequence[sp.Expr]]) -> tuple[sp.Expr]:
        terms = (
            ApplyTransposed(selection, self._moved(part, entry))
            for part in self.parts
            for selection, entry in zip(part.selections, entries(part.kernels), strict=True)
        )
        return (sp.Add(*terms),)

    @cached_property
    def regular(self) -> BlockKernels:
        if all(part.kernels.regular is part.kernels for part in self.parts):
            return self
        return BlockKernels([_Embedding(part.block, part.kernels.regular, part._names) for part in self.parts])

    @cached_property
    def direction(self) -> tuple[sp.Symbol, ...]:
        return (_DIRECTION,)

    @cached_property
    def rates(self) -> Sequence[sp.Expr]:
        return self._placed(lambda kernels: kernels.rates)

    @cached_property
    def margins(self) -> list[sp.Expr]:
        return list(self._each(lambda kernels: kernels.margins))

    @cached_property
    def may_saturate(self) -> bool:
        return any(part.kernels.may_saturate for part in self.parts)


class BlockRoutines(PotentialRoutines):
    def __init__(self, kernels: BlockKernels, values: Values, parts: Sequence[PotentialRoutines]) -> None:
        super().__init__(kernels, values)
        self._parts, self._blocks = parts, kernels.formula.blocks

    @property
    def in_lanes(self) -> bool:
        return all(part.in_lanes for part in self._parts)

    @property
    def separable(self) -> bool:
        return all(part.separable for part in self._parts)

    @property
    def has_closed_inverse(self) -> bool:
        return all(part.has_closed_inverse for part in self._parts)

    def gradient(self, layout: Layout) -> Routine:
        return blockwise(self._blocks, [part.gradient for part in self._parts], layout)

    def product(self, layout: Layout) -> Routine:
        return blockwise(self._blocks, [part.product for part in self._parts], layout)

    def solve(self, layout: Layout) -> Routine:
        return blockwise(self._blocks, [part.solve for part in self._parts], layout)

    def inverse(self, layout: Layout) -> Routine:
        return blockwise(self._blocks, [part.inverse for part in self._parts], layout)

    def root(self, layout: Layout) -> Routine:
        return blockwise(self._blocks, [part.root for part in self._parts], layout)

    @property
    def mirror_map(self) -> BlockRoutines | None:
        return self if any(part.mirror_map for part in self._parts) else None

    def within(self, bounds: Bounds, free: np.ndarray) -> BlockRoutines | None:
        parts: list[Any] = []
        for part, block in zip(self._parts, self._blocks, strict=True):
            span = block.span
            own = Bounds(
                bounds.floor[span], bounds.ceiling[span], start=None if bounds.start is None else bounds.start[span]
            )
            is_bounded = np.isfinite(own[:2]).any()
            if is_bounded and part.mirror_map:
                return None
            parts.append(WithinBounds(part, own, free[span]) if is_bounded else part)
        return BlockRoutines(self.kernels, self.values, parts)  # type: ignore[arg-type]

    def conjugate_product(self, layout: Layout) -> Routine:
        return blockwise(self._blocks, [part.conjugate_product for part in self._parts], layout)

    def preconditioner(self, layout: Layout) -> Routine:
        return self.solve(layout)

    def extent(self, d: int) -> Extent:
        extents = [part.extent(block.size) for part, block in zip(self._parts, self._blocks, strict=True)]
        return Extent(*map(np.concatenate, zip(*extents, strict=True)))


def joined(blocks: Sequence[Block], parts: Sequence[MirrorMap]) -> BlockRoutines:
    """The routines of a sum of potentials, which hold its kernels and its values."""
    names = [name for part in parts for name in part.params]
    taken = frozenset(name for name in names if names.count(name) > 1 or name in (block.name for block in blocks))
    kernels = _kernels(tuple(blocks), tuple(part.kernels for part in parts), taken)
    values: dict[sp.Symbol, Any] = {DIMENSION: blocks[-1].span.stop}
    for part, embedding in zip(parts, kernels.parts, strict=True):
        own = completed({DIMENSION: embedding.block.size, **part._values})
        values |= {embedding.symbol(symbol): value for symbol, value in own.items()}
        values |= dict.fromkeys(embedding.selections)
    return BlockRoutines(kernels, completed(values), [part._routines for part in parts])


@lru_cache(maxsize=64)
def _kernels(blocks: tuple[Block, ...], parts: tuple[PotentialKernels, ...], taken: frozenset[str]) -> BlockKernels:
    return BlockKernels([_Embedding(*pair, taken) for pair in zip(blocks, parts, strict=True)])


def separated(formula: Formula, values: Values, narrow: Any) -> list[tuple[Any, ...]] | None:
    """The states of potentials in the plain forms, one for each block, if the formula is a sum of such."""
    if not (selections := block_selections(values)):
        return None
    if isinstance(narrow, Mapping) and (unknown := narrow.keys() - {block.name for block in formula.blocks}):
        raise FormulaError(f"domain= names {min(map(str, unknown))}, which is not one of the variables.")
    terms, states = sp.Add.make_args(formula.expression), []
    if any(term.has(Operation) or len(term.atoms(Selection)) > 1 for term in (*terms, *formula.assumed)):
        return None
    for k, selection in enumerate(selections):
        (_, name, _, shape), axis = selection.recipe, selection.axes[0]
        own = sp.Add(*(term for term in terms if term.has(selection) or not (k or term.has(Selection))))
        assumed = [margin for margin in formula.assumed if margin.has(selection)]
        plain = {symbol: _plain(symbol, axis) for symbol in symbols_of(sp.Tuple(own, *assumed)) if symbol in values}
        plain.pop(selection, None)
        variable = Vector(name, DIMENSION) if shape else sp.Symbol(name, real=True)
        move = substitution(plain | {selected(selection, *formula.variables): variable})
        parameters = tuple(sorted((new for new in plain.values() if not isinstance(new, Axis)), key=str))
        its_values = {new: values[old] for old, new in plain.items()} | ({DIMENSION: values[axis]} if shape else {})
        its_values |= axis_lengths(its_values)
        its_narrow = narrow.get(name) if isinstance(narrow, Mapping) else narrow
        states.append(
            (Formula(move(own), (variable,), parameters, (), tuple(map(move, assumed))), its_values, its_narrow, None)
        )
    return states


def _plain(symbol: sp.Symbol, axis: Axis) -> sp.Symbol:
    """With a block's axis as that of the coordinates."""
    moved = renamed(symbol, {}, {} if axis == UNIT else {axis: DIMENSION})
    return Vector(moved.name, moved.axis) if isinstance(moved, Entries) else moved
