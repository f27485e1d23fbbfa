"""Labels, such as a Series' index. Arrays that meet along an axis are matched by label, where they have labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np


class Length(int):
    """The length of an axis, with the labels of its entries as a pandas Index."""

    labels: Any

    @staticmethod
    def of(length: int, labels: Any) -> int:
        """A plain number, if there are no labels."""
        if labels is None:
            return int(length)
        labelled = Length(length)
        labelled.labels = labels
        return labelled


def labels_along(length: int | None) -> Any:
    return length.labels if isinstance(length, Length) else None


def as_labels(names: Any) -> Any:
    import pandas as pd

    return pd.Index(names)


def names_in(given: Any) -> list[Any] | None:
    """The keys of a mapping, the fields of a record, or the columns of a table."""
    if isinstance(given, Mapping):
        return list(given)
    for owner, member in (("dtype", "names"), ("", "_fields"), ("", "column_names"), ("", "columns")):
        if (names := getattr(getattr(given, owner, given), member, None)) is not None:
            return list(names)
    return None


def labels_of(given: Any, ndim: int) -> list[Any]:
    """For each axis of an array-like, its labels or None."""
    if hasattr(given, "iloc"):
        return list(given.axes)
    if hasattr(given, "indexes") and not isinstance(given, Mapping):  # xarray
        return [given.indexes.get(dimension) for dimension in given.dims]
    labels = [None] * ndim
    # Polars makes up these names for a table that has none.
    if (names := names_in(given)) and names != [f"column_{i}" for i in range(len(names))]:
        labels[0 if isinstance(given, tuple) else -1] = as_labels(names)
    return labels


def agree(claims: Sequence[tuple[str, Any]]) -> tuple[Any, list[np.ndarray | None]]:
    """The labels of one axis, from (whose they are, labels or None) for each array along it.

    They are the first that are given. For each array there is also the order in which to take its entries, which is
    None if it is their own.
    """
    if any(labels is not None and labels.dtype.kind not in "iu" for _, labels in claims):
        # Beside real labels, pandas' default of 0, 1, 2, ... only says that there are none.
        claims = [(who, None if labels is None or is_default(labels) else labels) for who, labels in claims]
    first, shared = next((claim for claim in claims if claim[1] is not None), ("", None))
    orders = [None if labels is None else _order(who, labels, first, shared) for who, labels in claims]
    moved = [who for (who, _), order in zip(claims, orders, strict=True) if order is not None]
    if moved and (bare := [who for who, labels in claims if labels is None]):
        raise ValueError(
            f"The labels of {first} and of {moved[0]} are in different orders, and there are none on {bare[0]} to "
            "say which it follows. Label it too, or put them all in one order."
        )
    return shared, orders


def is_default(labels: Any) -> bool:
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))


def _order(who: str, labels: Any, owner: str, wanted: Any) -> np.ndarray | None:
    if labels.equals(wanted):
        return None
    if len(labels) == len(wanted) and labels.is_unique and wanted.is_unique:
        order = labels.to_flat_index().get_indexer(wanted.to_flat_index())
        if (order >= 0).all():
            return np.asarray(order)
    fault = f"some are repeated, and those of {who} are not as those of {owner}"
    for name, own, other, others in ((owner, wanted, who, labels), (who, labels, owner, wanted)):
        known = set(others)
        for extra in islice((label for label in own if label not in known), 1):
            fault = f"{extra!r} is among those of {name}, but not of {other} ({listed(others)})"
    raise ValueError(f"Labels conflict: {fault}. Give the same labels, or plain arrays to match by position.")


def listed(labels: Any) -> str:
    return ", ".join(map(repr, labels[:6].tolist())) + ", ..." * (len(labels) > 6)
