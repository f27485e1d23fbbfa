"""Points as users give them: checked once, named in errors, and returned in the shape that they came in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


def as_floats(given: Any, name: str) -> np.ndarray:
    """Real numbers as a float64 array."""
    try:
        array = np.asarray(given)
        if given is None or array.dtype.kind in "USc":
            raise TypeError
        return array.astype(float, copy=False)
    except (TypeError, ValueError, OverflowError):
        shown = repr(given)
        raise ValueError(
            f"{name} must be a real number or a rectangular array of them, not {shown[:60]}{'...' * (len(shown) > 60)}."
        ) from None


class Coordinates(NamedTuple):
    """The coordinates of a model."""

    # The named variables in order, or the one vector variable.
    names: Sequence[str]
    is_vector: bool
    # None if any dimension will do.
    dimension: int | None

    def label(self, i: int) -> str:
        return f"{self.names[0]}[{i}]" if self.is_vector else self.names[i]

    def __str__(self) -> str:
        if self.is_vector:
            return self.names[0] + ("" if self.dimension is None else f" in R^{self.dimension}")
        names = self.names if len(self.names) <= 12 else [*self.names[:3], "...", self.names[-1]]
        return ", ".join(names)


class Points:
    """An array-like of points: `rows` (count, d), from a `batch` of any shape."""

    def __init__(self, given: Any, coordinates: Coordinates, name: str) -> None:
        array = as_floats(given, name)
        self.coordinates, self.name = coordinates, name
        self.is_bare = array.ndim == 0
        self.batch = array.shape[:-1]
        self.d = 1 if self.is_bare else array.shape[-1]
        if self.d == 0 or coordinates.dimension not in (None, self.d):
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


def first_broken(results: np.ndarray) -> tuple[int, list[int]] | None:
    """The first row that is not finite, and its entries that are not."""
    finite = np.isfinite(results)
    if finite.all():
        return None
    finite = finite.reshape(len(results), -1)
    row = int(finite.all(axis=1).argmin())
    return row, np.flatnonzero(~finite[row]).tolist()
