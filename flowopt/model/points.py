"""Points as users give them: checked once, named in errors, and returned in the shape that they came in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowopt.arrays import read_array
from flowopt.labels import Length, agree, as_labels, is_default, labels_along, listed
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

    @property
    def labels(self) -> Any:
        """The labels of a vector's entries in order, as a pandas Index, if its arrays have any."""
        return labels_along(self.dimension)

    def label(self, i: int) -> str:
        return f"{self.names[0]}[{i}]" if self.is_vector else self.names[i]

    def match(self, labels: Any, who: str) -> tuple[Coordinates, np.ndarray | None]:
        """These coordinates, labelled so if they had no labels, and the order in which to take what is labelled so."""
        if labels is None:
            return self, None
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
        found = read_array(given, name)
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

    def _wrong_length(self, shape: tuple[int, ...]) -> str:
        dimension = self.coordinates.dimension
        wanted = "at least one coordinate" if dimension is None else f"{dimension} coordinate{'s' * (dimension != 1)}"
        remedy = "The last axis holds the coordinates of one point."
        if dimension == 1:
            remedy = f"For a batch of points, give {self.name} the shape (n, 1)."
        return f"{self.name} has shape {shape}, but a point has {wanted} ({self.coordinates}). {remedy}"

    def restore(self, results: np.ndarray) -> Any:
        """Results (count, ...) in the shape of the batch. For a bare number, a bare number."""
        return results.ravel()[0] if self.is_bare else results.reshape(self.batch + results.shape[1:])[()]

    def describe(self, row: int, only: Sequence[int] | None = None) -> str:
        """A row for an error message, such as "w0[3] has x = -1"."""
        index = [int(i) for i in np.unravel_index(row, self.batch)] if self.batch else ""
        shown = range(self.d) if only is None else only
        listed = ", ".join(f"{self.coordinates.label(i)} = {self.rows[row, i]:.15g}" for i in shown[:6])
        return f"{self.name}{index} has {listed}{', ...' * (len(shown) > 6)}"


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
    if finite.all():
        return None
    finite = finite.reshape(len(results), -1)
    row = int(finite.all(axis=1).argmin())
    return row, np.flatnonzero(~finite[row]).tolist()
