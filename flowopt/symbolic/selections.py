"""Blocks, slices and matrices in the vector form.

A matrix is its typical element along a `Grid`, flattened by rows. Whatever only moves elements, as a slice or a
transpose does, is a product with a constant sparse matrix, so derivatives, domains and kernels need no rule for it.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.memory import require_memory
from flowopt.symbolic.arrays import UNIT, Apply, Axis, Grid, Matrix, Total, Vector, axis_of, sides
from flowopt.symbolic.formula import DIMENSION, Block, Values
from flowopt.symbolic.trees import find

# For each axis, a position or the (start, stop, step) of a slice.
Key = tuple[int | tuple[int | None, int | None, int | None], ...]
WHOLE = (None, None, None)


class Selection(Matrix):
    """A matrix that follows from the shapes alone. Its name spells its recipe, which is one of:

    ("block", name, start, shape), ("index", key), ("transpose",), ("diagonal",), and ("symmetric", starts, sides),
    which replaces some square blocks by their symmetric parts. With "mirrored" it transposes them.
    """

    __slots__ = ()

    @classmethod
    def of(cls, result: Axis, operand: Axis, *recipe: Any) -> Selection:
        return cls(repr(recipe), result, operand)

    @property
    def recipe(self) -> tuple[Any, ...]:
        return _recipe(self.name)

    def matrix_for(self, shape: Sequence[int]) -> Any:
        """In CSR form, for an operand of this shape."""
        return _matrix(self.name, tuple(shape))[0]

    def spelled(self, operand: str, *, transposed: bool) -> str:
        kind, *details = self.recipe
        if kind in ("symmetric", "mirrored", "transpose", "diagonal"):
            return {"transpose": f"{operand}.T", "diagonal": f"diag({operand})"}.get(kind, operand)
        place = details[0] if kind == "block" else spell_key(details[0])
        return f"placed({operand}, {place})" if transposed else place if kind == "block" else operand + place


class Entries(Vector):
    """`Entries(name, grid)`: the typical element of the constant `Matrix` of that name."""

    __slots__ = ()


def packed_vector(blocks: Sequence[Block]) -> Vector:
    """The variable that holds some blocks. No formula can spell its name."""
    return Vector(f"({', '.join(block.name for block in blocks)})", DIMENSION)


def block_selection(block: Block, axis: Axis) -> Selection:
    return Selection.of(axis, DIMENSION, "block", block.name, block.start, tuple(map(int, block.shape)))


def block_selections(values: Values) -> list[Selection]:
    """Those of a formula's blocks, in order. There are none if its one block is the vector itself."""
    found = [key for key in values if isinstance(key, Selection) and key.recipe[0] == "block"]
    return sorted(found, key=lambda selection: selection.recipe[2])


def block_axes(values: Values, blocks: Sequence[Block]) -> list[tuple[Axis, Block, int]]:
    """The axes of a formula that lie along some blocks: each with its block, and which side of that it is."""
    places = {(block.start, block.shape): block for block in blocks}
    found = ((key, places.get(key.recipe[2:])) for key in block_selections(values))
    return [(axis, block, k) for key, block in found if block for k, axis in enumerate(sides(key.axes[0]))]


def sliced_axes(values: Values) -> Iterator[tuple[Axis, Axis]]:
    """For each axis that a slice or an index cuts, that axis and what is left of it. One position leaves `UNIT`."""
    for key in (key for key in values if isinstance(key, Selection) and key.recipe[0] == "index"):
        results = iter(sides(key.axes[0]))
        for axis, part in zip(sides(key.axes[1]), key.recipe[1], strict=False):
            result = UNIT if isinstance(part, int) else next(results)
            if part != WHOLE:
                yield axis, result


def coordinate_axes(values: Values) -> set[Axis]:
    """Those along which the variables lie, or slices of them."""
    found = {DIMENSION, *(axis for key in block_selections(values) for axis in sides(key.axes[0]))}
    for axis, result in sliced_axes(values):
        if axis in found:
            found.add(result)
    return found


def symmetric_part(blocks: Sequence[Block], kind: str = "symmetric") -> Selection:
    """It replaces some square blocks of a point by their symmetric parts, or if "mirrored" by their transposes."""
    starts, lengths = zip(*((block.start, int(block.shape[0])) for block in blocks), strict=True)
    return Selection.of(DIMENSION, DIMENSION, kind, starts, lengths)


def selected(selection: Selection, operand: sp.Expr) -> sp.Expr:
    """The typical element of what is selected. One element is a scalar."""
    image = Apply(selection, operand)
    return Total(image, UNIT) if selection.axes[0] == UNIT else image


def spell_key(key: Key) -> str:
    def spelled(part: Any) -> str:
        ends = ["" if end is None else str(end) for end in part] if isinstance(part, tuple) else [str(part)]
        return ":".join(ends).removesuffix(":" * (isinstance(part, tuple) and part[2] is None))

    return f"[{', '.join(map(spelled, key))}]"


def derived_in(*expressions: sp.Basic) -> dict[sp.Symbol, None]:
    """The symbols whose values `completed` finds, each after those that it needs."""
    nodes = find(sp.Tuple(*expressions), lambda _: True)
    # A selection comes before its operand among the arguments, but needs its length.
    selections = [node.args[0] for node in nodes if node.args and isinstance(node.args[0], Selection)]
    axes = [*map(axis_of, nodes), *nodes, *(axis for selection in selections for axis in selection.axes)]
    entries = [node for node in nodes if isinstance(node, Entries)]
    return dict.fromkeys([*selections, *entries, *(axis for axis in axes if isinstance(axis, Grid))])


def pending(values: Values) -> dict[sp.Symbol, Any]:
    """The values, without what `completed` has found."""
    derived = Selection | Entries | Grid
    arrays = [key for key in values if isinstance(key, Vector | Matrix) and not isinstance(key, derived)]
    given = {DIMENSION, *(side for array in arrays for axis in array.axes for side in sides(axis))}
    found = {result for axis, result in sliced_axes(values) if result not in (axis, UNIT)} - given
    return {key: None if isinstance(key, derived) else value for key, value in values.items() if key not in found}


def stated_lengths(values: Values) -> Iterator[tuple[Axis, int, str]]:
    """What the blocks' shapes claim of their axes, with the words for it."""
    for key in block_selections(values):
        _, name, _, shape = key.recipe
        for axis, length, words in zip(sides(key.axes[0]), shape, side_words(shape), strict=True):
            yield axis, length, f"{name!r} has {words}"


def side_words(shape: Sequence[int]) -> list[str]:
    """The words for each length of a vector or a matrix."""
    if len(shape) == 1:
        return [f"length {shape[0]}"]
    return [f"{n} {word}{'s' * (n != 1)}" for n, word in zip(shape, ("row", "column"), strict=False)]


def is_complete(values: Values) -> bool:
    return all(value is not None for value in values.values())


def completed(values: Values) -> Values:
    """The values, with each None replaced as far as the known lengths allow."""
    if is_complete(values):
        return values
    values = {**values, UNIT: 1}
    for key in [key for key, value in values.items() if value is None]:
        shape: Any = tuple(map(values.get, sides(key if isinstance(key, Grid) else key.axes[-1])))
        if None in shape:
            continue
        if isinstance(key, Grid):
            values[key] = math.prod(shape)
        elif isinstance(key, Entries):
            values[key] = _flattened(values[Matrix(key.name, *key.axis.axes)], key.name)
        else:
            values[key], result = _matrix(key.name, tuple(map(int, shape)))
            _claim(values, key, shape, result)
    return values


def _claim(values: dict[sp.Symbol, Any], key: Selection, shape: tuple[int, ...], result: tuple[int, ...]) -> None:
    axes = sides(key.axes[0])
    for axis, length in zip(axes, result, strict=True) if len(axes) == len(result) else ():
        if values.setdefault(axis, length) != length:
            raise FormulaError(
                f"Lengths do not match: {key.spelled('', transposed=False)} takes {length} of {_size(shape)}, but "
                f"the formula needs {values[axis]} there. Check the slice, and the lengths of the arrays and the point."
            )


def _flattened(matrix: Any, name: str) -> np.ndarray:
    if not isinstance(matrix, np.ndarray):
        require_memory(math.prod(matrix.shape), f"All the entries of {name!r}", f"Apply it to vectors: {name} @ v.")
        matrix = matrix.toarray()
    return matrix.ravel()


@lru_cache(maxsize=1024)
def _recipe(name: str) -> tuple[Any, ...]:
    return tuple(ast.literal_eval(name))


@lru_cache(maxsize=32)
def _matrix(name: str, shape: tuple[int, ...]) -> tuple[Any, tuple[int, ...]]:
    """A selection from an array of some shape in CSR form, and the shape of what it selects."""
    from scipy.sparse import csr_array, eye_array

    size, (kind, *details) = math.prod(shape), _recipe(name)
    require_memory(4.0 * size, f"An array of {_size(shape)}", "Use smaller shapes.")
    taken = _positions(np.arange(size).reshape(shape), kind, *details)
    matrix = csr_array((np.ones(taken.size), taken.ravel(), np.arange(taken.size + 1)), shape=(taken.size, size))
    if kind == "symmetric":
        matrix = (matrix + eye_array(size, format="csr")) / 2
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    if kind != "symmetric" and (np.diff(matrix.indices) == 1).all():
        matrix.first_taken = int(matrix.indices[0])  # Kernels then only copy.
    return matrix, taken.shape


def _positions(places: np.ndarray, kind: str, *details: Any) -> np.ndarray:
    if kind == "block":
        return places[Block(*details).span].reshape(details[-1])
    if kind in ("symmetric", "mirrored"):
        for start, n in zip(*details, strict=True):
            places[start : start + n * n] = places[start : start + n * n].reshape(n, n).T.flatten()
        return places
    if kind != "index":
        return places.T if kind == "transpose" else places.diagonal()
    key: Any = tuple(slice(*part) if isinstance(part, tuple) else part for part in details[0])
    fits = all(isinstance(part, slice) or -n <= part < n for part, n in zip(key, places.shape, strict=False))
    if not fits or not places[key].size:
        raise FormulaError(
            f"{spell_key(details[0])} {'takes none of' if fits else 'is out of range for'} {_size(places.shape)}. "
            "Positions count from 0. Check it, and the lengths of the arrays and the point."
        )
    return np.asarray(places[key])


def _size(shape: tuple[int, ...]) -> str:
    return f"{' by '.join(map(str, shape))} element{'s' * (shape != (1,))}"


def renamed(symbol: sp.Symbol, names: Mapping[str, str], axes: Mapping[Axis, Axis]) -> sp.Symbol:
    """The same kind of symbol under another name, or along other axes."""
    if symbol in axes:
        return axes[symbol]
    own = [renamed(axis, {}, axes) for axis in getattr(symbol, "axes", ())]
    if isinstance(symbol, Axis):
        return Grid.of(*own) if own else symbol
    return type(symbol)(names.get(symbol.name, symbol.name), *own, **symbol._assumptions_orig)
