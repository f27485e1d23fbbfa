"""Points as users give them: checked once, named in errors, and returned in the shape that they came in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from flowopt.arrays import Given, read_array
from flowopt.errors import DomainError
from flowopt.labels import Length, agree, as_labels, is_default, labels_along, listed
from flowopt.symbolic.formula import Block, packed
from flowopt.symbolic.reading.inputs import by_name
from flowopt.symbolic.reading.syntax import plain_name


def as_floats(given: Any, name: str) -> np.ndarray:
    """Real numbers that go by position, as a new float64 array."""
    if isinstance(given, Mapping):
        raise ValueError(f"{name} must be a real number or a rectangular array of them, not a mapping.")
    return read_array(given, name).array.copy()


class Coordinates(NamedTuple):
    """The coordinates of a model."""

    # The named variables in order, or the one vector variable.
    names: Sequence[str]
    is_vector: bool
    # None if any dimension will do. A `Length`, if labelled arrays name the entries of the vector.
    dimension: int | None
    # The variables, if they have shapes. Their lengths may be labelled.
    blocks: tuple[Block, ...] = ()
    # Those that are symmetric matrices.
    symmetric: tuple[Block, ...] = ()

    @property
    def as_blocks(self) -> tuple[Block, ...]:
        """The variables with their shapes, in any form. There are none for a vector of unknown length."""
        if self.blocks or (self.is_vector and not self.dimension):
            return self.blocks
        return packed((name, (self.dimension or 0,) * self.is_vector) for name in self.names)

    @property
    def labels(self) -> Any:
        """The labels of a vector's entries in order, as a pandas Index, if its arrays have any."""
        return labels_along(self.dimension)

    @property
    def is_packed(self) -> bool:
        """Whether it has blocks that are not just one vector."""
        return [len(block.shape) for block in self.blocks] not in ([], [1])

    @property
    def matrix(self) -> tuple[int, ...]:
        """The shape of its one variable, if that is a matrix, or else ()."""
        return self.blocks[0].shape if [len(block.shape) for block in self.blocks] == [2] else ()

    def of(self, block: Block) -> Coordinates:
        """Those of one of its blocks, alone."""
        if len(block.shape) == 2:
            return Coordinates([block.name], True, block.size, (block._replace(start=0),))
        is_all = self.is_vector and not self.is_packed
        return Coordinates([block.name], True, self.dimension if is_all else (*block.shape, 1)[0])

    def including(self, block: Block, own: Coordinates) -> Coordinates:
        """With any labels that the coordinates of one block have."""
        if own.labels is not None and self.is_vector and not self.is_packed:
            return self._replace(dimension=own.dimension)
        shape: Any = own.matrix or (own.dimension,)
        labelled = block._replace(shape=shape) if shape == block.shape else block
        return self._replace(blocks=tuple(labelled if each == block else each for each in self.blocks))

    def match_side(self, block: Block, k: int, labels: Any, who: str) -> tuple[Coordinates, np.ndarray | None]:
        """`match` for one axis of one block."""
        block = self.blocks[self.blocks.index(block)]
        shared, (_, order) = agree([(f"the variable {block.name!r}", labels_along(block.shape[k])), (who, labels)])
        shape = tuple(Length.of(n, shared) if j == k else n for j, n in enumerate(block.shape))
        blocks = tuple(each._replace(shape=shape) if each == block else each for each in self.blocks)
        return self._replace(blocks=blocks), order

    def _entry_names(self, like: Any) -> list[Any] | None:
        """A name for each coordinate of the blocks: as w[0] if those are the names in `like`, or else by their labels.

        None if there are no labels.
        """
        places = [*map(self.label, range(self.dimension or 0))]
        if {*places} == {*like}:
            return places
        names: list[Any] = []
        for block in self.blocks:
            own = [None if (side := labels_along(n)) is None or is_default(side) else side for n in block.shape]
            if all(side is None for side in own):
                names += places[block.span]
            else:
                entries = (range(n) if side is None else side for n, side in zip(block.shape, own, strict=True))
                names += list(product(*entries) if len(own) == 2 else next(entries))
        return None if names == places else names

    def twins(self, d: int) -> np.ndarray:
        """For each coordinate, the one that it equals: across the diagonal of a symmetric matrix, or else itself."""
        twins = np.arange(d)
        for block in self.symmetric:
            twins[block.span] = twins[block.span].reshape(block.shape).T.ravel()
        return twins

    def symmetry(self, d: int) -> Any:
        """The sparse rows (any, d) of the equalities X[i, j] - X[j, i] = 0."""
        from scipy.sparse import eye_array

        units, twins = eye_array(d, format="csr"), self.twins(d)
        upper = np.flatnonzero(twins > np.arange(d))
        return units[upper] - units[twins[upper]]

    def label(self, i: int) -> str:
        for name, start, shape in (block for block in self.blocks if i < block.span.stop):
            return name + (str([*map(int, np.unravel_index(i - start, shape))]) if shape else "")
        return f"{self.names[0]}[{i}]" if self.is_vector else self.names[i]

    def match(self, labels: Any, who: str) -> tuple[Coordinates, np.ndarray | None]:
        """These coordinates, labelled so if they had no labels, and the order in which to take what is labelled so."""
        if labels is None:
            return self, None
        if self.is_packed and not is_default(labels) and (names := self._entry_names(labels)):
            return self, agree([("the coordinates", as_labels(names)), (who, labels)])[1][1]
        own = self.labels if self.is_vector else as_labels(self.names)
        if not self.is_vector and labels.dtype.kind == "O":
            # A dual point may also be labelled by the dual variables, as theta_x.
            duals = {f"{who}_{name}": name for name in self.names if f"{who}_{name}" not in self.names}
            labels = as_labels([duals.get(name, name) for name in map(plain_name, labels)])
        shared, (_, order) = agree([("the coordinates", own), (who, labels)])
        if self.is_vector and self.dimension in (None, len(shared)):
            return self._replace(dimension=Length.of(len(shared), shared)), order
        return self, order

    def square(self, matrix: np.ndarray, labels: Sequence[Any], who: str) -> np.ndarray:
        """A matrix (d, d) in the order of these coordinates. Labels on one axis stand for both."""
        shared, (_, columns) = agree([(f"the rows of {who}", labels[0]), ("its columns", labels[1])])
        matrix = matrix if columns is None else matrix[:, columns]
        order = self.match(shared, who)[1]
        return matrix if order is None else matrix[np.ix_(order, order)]

    def __str__(self) -> str:
        if self.is_packed or (self.blocks and self.labels is None):
            return ", ".join(map(str, self.blocks))
        if self.is_vector:
            shown = "" if self.labels is None or is_default(self.labels) else f" ({listed(self.labels)})"
            return self.names[0] + ("" if self.dimension is None else f" in R^{self.dimension}{shown}")
        names = self.names if len(self.names) <= 12 else [*self.names[:3], "...", self.names[-1]]
        return ", ".join(names)


class Points:
    """An array-like of points: `rows` (count, d), from a `batch` of any shape."""

    # The relative rounding of the type that they came in, if it is coarser than float64.
    rounding = 0.0

    def __init__(self, given: Any, coordinates: Coordinates, name: str) -> None:
        is_by_block = isinstance(given, Mapping) and _is_by_block(given, coordinates)
        found = _joined(given, coordinates, name) if is_by_block else read_array(given, name)
        # The shape of one point, if it came as a matrix.
        self.matrix = coordinates.matrix
        if self.matrix and found.array.shape[-2:] == self.matrix and not is_by_block:
            found = _joined({coordinates.blocks[0].name: given}, coordinates, name)
        else:
            self.matrix = ()
        self.is_bare = found.array.ndim == 0
        labels = None if self.is_bare else found.labels[-1]
        self.coordinates, order = _by_place(coordinates, labels).match(labels, name)
        array, self.name, self.rounding = found.in_order(order), name, found.rounding
        self.batch = array.shape[:-1]
        self.d = 1 if self.is_bare else array.shape[-1]
        if self.d == 0 or coordinates.dimension not in (None, self.d):
            self.coordinates = coordinates
            raise ValueError(self._wrong_length(array.shape))
        self.rows = array.reshape(-1, self.d)
        for block in coordinates.symmetric:
            self._symmetrize(block)

    def _symmetrize(self, block: Block) -> None:
        x = self.rows[:, block.span].reshape(-1, *block.shape)
        with np.errstate(all="ignore"):
            # A mirror image may be nothing but rounding, as the logarithm of the identity is.
            size = np.abs(x).max(axis=(1, 2), keepdims=True) + 1e-5 * (self.name == "theta")
            for row, i, j in np.argwhere(np.abs(x - x.swapaxes(1, 2)) > (1e-9 + 8 * self.rounding) * size)[:1]:
                n = block.shape[0]
                shown = self.describe(row, [block.start + i * n + j, block.start + j * n + i])
                raise DomainError(f"{shown}, so {block.name} is not symmetric. Give ({block.name} + {block.name}.T)/2.")
            self.rows = self.rows.copy()
            self.rows[:, block.span] = (x / 2 + x.swapaxes(1, 2) / 2).reshape(-1, block.size)

    def _wrong_length(self, shape: tuple[int, ...]) -> str:
        dimension = self.coordinates.dimension
        wanted = "at least one coordinate" if dimension is None else f"{dimension} coordinate{'s' * (dimension != 1)}"
        remedy = "The last axis holds the coordinates of one point."
        if len(self.coordinates.blocks) > 1:
            remedy = "Give a dict with an array for each of them."
        if dimension == 1:
            remedy = f"For a batch of points, give {self.name} the shape (n, 1)."
        return f"{self.name} has shape {shape}, but a point has {wanted} ({self.coordinates}). {remedy}"

    def restore(self, results: np.ndarray) -> Any:
        """Results (count, ...) in the shape of the batch. For a bare number, a bare number."""
        shape = self.matrix if self.matrix and results.ndim == 2 else results.shape[1:]
        return results.ravel()[0] if self.is_bare else results.reshape(self.batch + shape)[()]

    def describe(self, row: int, only: Sequence[int] | None = None) -> str:
        """A row for an error message, such as "w0[3] has x = -1"."""
        index = [int(i) for i in np.unravel_index(row, self.batch)] if self.batch else ""
        shown = range(self.d) if only is None else only
        listed = ", ".join(f"{self.coordinates.label(i)} = {self.rows[row, i]:.15g}" for i in shown[:6])
        return f"{self.name}{index} has {listed}{', ...' * (len(shown) > 6)}"


def _is_by_block(given: Mapping[Any, Any], coordinates: Coordinates) -> bool:
    """Whether a mapping's keys name variables with shapes, and not single coordinates."""
    if _is_one_vector(coordinates):
        is_named = [*map(plain_name, given)] == coordinates.names and coordinates.is_vector
        return is_named and (coordinates.labels is None or len(coordinates.labels) > 1)
    if len(given) != coordinates.dimension:
        return True
    labels = () if coordinates.labels is None else coordinates.labels
    return {*given} not in ({*labels}, {*(coordinates._entry_names(given) or ())})


def _is_one_vector(coordinates: Coordinates) -> bool:
    """Whether there are no blocks, or just one whose labels are those of the whole point."""
    return not coordinates.blocks or (coordinates.labels is not None and not coordinates.is_packed)


def _joined(given: Mapping[Any, Any], coordinates: Coordinates, name: str) -> Given:
    """A dict of blocks as one array. Their leading axes broadcast."""
    if _is_one_vector(coordinates):
        return read_array(next(iter(given.values())), name)
    parts, arrays, rounding = by_name(given, name), [], 0.0
    for key in sorted(parts.keys() ^ {block.name for block in coordinates.blocks}, key=lambda key: (key in parts, key)):
        fault = f"has {key!r}, which is not a variable" if key in parts else f"lacks the block {key!r}"
        raise ValueError(f"{name} {fault}. Give exactly these: {coordinates}.")
    for block in coordinates.blocks:
        found, rank = read_array(parts[block.name], who := f"{name}[{block.name!r}]"), len(block.shape)
        array, rounding = found.array, max(rounding, found.rounding)
        if array.shape[array.ndim - rank :] == block.shape:
            for k, length in enumerate(block.shape, start=-rank):
                order = agree([("the formula's arrays", labels_along(length)), (who, found.labels[k])])[1][1]
                array = array if order is None else array.take(order, k)
        elif rank == 2 and array.shape[-1:] == (block.size,):
            rank, array = 1, found.in_order(coordinates.of(block).match(found.labels[-1], who)[1])
        else:
            remedy = f"Give np.full({block.shape}, ...)." if not array.ndim else "Axes in front of those are a batch."
            raise ValueError(f"{who} has shape {array.shape}, but {block.name!r} has shape {block.shape}. {remedy}")
        arrays.append(array.reshape(*array.shape[: array.ndim - rank], block.size))
    batches = [array.shape[:-1] for array in arrays]
    try:
        batch = np.broadcast_shapes(*batches)
    except ValueError:
        shown = ", ".join(f"{block.name!r} {own}" for block, own in zip(coordinates.blocks, batches, strict=True))
        raise ValueError(f"The blocks of {name} have batch shapes that do not broadcast: {shown}.") from None
    whole = np.concatenate([np.broadcast_to(array, (*batch, array.shape[-1])) for array in arrays], axis=-1)
    return Given(whole, (None,) * whole.ndim, rounding)


def _by_place(coordinates: Coordinates, labels: Any) -> Coordinates:
    """A vector without labels takes 0, 1, ... or w[0], w[1], ..., if a point has those in some order."""
    if labels is None or not coordinates.is_vector or coordinates.labels is not None:
        return coordinates
    places = range(len(labels))
    own = as_labels([*map(coordinates.label, places)] if coordinates.label(0) in labels else places)
    return coordinates.match(own, "")[0] if own.difference(labels.to_flat_index(), sort=False).empty else coordinates


def first_broken(results: np.ndarray) -> tuple[int, list[int]] | None:
    """The first row that is not finite, and its entries that are not."""
    finite = np.isfinite(results)
    if np.count_nonzero(finite) == finite.size:
        return None
    finite = finite.reshape(len(results), -1)
    row = int(finite.all(axis=1).argmin())
    return row, np.flatnonzero(~finite[row]).tolist()
