"""Check parameters and data, and copy them into the layout that kernels read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import sympy as sp

from flowopt.arrays import Given, read_array
from flowopt.errors import FormulaError
from flowopt.labels import Length, agree, labels_along, names_in
from flowopt.symbolic.arrays import Axis, Matrix, Vector
from flowopt.symbolic.formula import DIMENSION, ROWS, Values
from flowopt.symbolic.reading.syntax import plain_name
from flowopt.symbolic.selections import Selection, completed, coordinate_axes, pending, sliced_axes


def by_name(given: Any, keyword: str) -> dict[str, Any]:
    """A mapping, or the columns of a table, under the plain spellings of its keys."""
    if given is None:
        return {}
    if (keys := given.keys() if hasattr(given, "items") else names_in(given)) is None:
        raise FormulaError(f"{keyword}= must map names to values, as in {{'x': ...}}, not be a {type(given).__name__}.")
    named = {}
    for key in keys:
        if (name := plain_name(key)) in named:
            raise FormulaError(f"{keyword}= gives {name!r} twice.")
        named[name] = getattr(given, key) if isinstance(given, tuple) else given[key]
    return named


def parameter(name: str, value: Any) -> Given:
    """A number, a vector, or a dense or CSR matrix."""
    return _float_array(f"Parameter {name!r}", value, ("index",), ("row", "column"))


def column(name: str, value: Any) -> Given:
    """An array of shape (m,), or a dense or CSR one of shape (m, k)."""
    found = _float_array(f"Data column {name!r}", value, ("row",), ("row", "entry"))
    if found.array.ndim == 0:
        raise FormulaError(f"Data column {name!r} is one number. Give a value for each row, or put it in params=.")
    return found


def axes_of(symbol: sp.Symbol, columns: Sequence[sp.Symbol] = ()) -> tuple[Axis, ...]:
    """The axes of a symbol's value."""
    return (ROWS,) * (symbol in columns) + (symbol.axes if isinstance(symbol, Vector | Matrix) else ())


def aligned(new: Mapping[sp.Symbol, Given], lengths: Values, columns: Sequence[sp.Symbol], old: Values) -> Values:
    """Copies of the new arrays, matched by label with one another and with the `old` values, and labelled `lengths`."""
    values: dict[sp.Symbol, Any] = {symbol: found.array for symbol, found in new.items()}
    kept = {axis for symbol in old.keys() - new.keys() if old[symbol] is not None for axis in axes_of(symbol, columns)}
    # The coordinates keep their meaning even if every array along them is replaced.
    kept |= {axis for axis in coordinate_axes(old) if isinstance(old.get(axis), Length)}
    for axis, length in lengths.items():
        places = [(symbol, k) for symbol in new for k, own in enumerate(axes_of(symbol, columns)) if own == axis]
        claims = [(repr(symbol.name), new[symbol].labels[k]) for symbol, k in places]
        if old.get(axis) == length and axis in kept:
            claims.insert(0, ("the values so far", labels_along(old[axis])))
        with _as_formula_error():
            labels, orders = agree(claims)
        values[axis] = Length.of(length, labels)
        for (symbol, k), order in zip(places, orders[len(orders) - len(places) :], strict=True):
            if order is not None:
                values[symbol] = _taken(values[symbol], order, k)
    for symbol, found in new.items():
        if not found.array.ndim:
            values[symbol] = float(found.array)
        elif values[symbol] is found.array and isinstance(found.array, np.ndarray):
            values[symbol] = found.array.copy()
    return values


def reordered(
    values: Values, columns: Sequence[sp.Symbol], order: np.ndarray, labels: Any, along: Axis = DIMENSION
) -> Values:
    """The values with the entries along an axis of the variables in another order, in which they have these labels."""
    is_sliced = any(along in pair for pair in sliced_axes(values))
    if is_sliced or (along == DIMENSION and any(isinstance(key, Selection) and along in key.axes for key in values)):
        raise FormulaError("The formula takes coordinates by position, so give all labelled arrays in one order.")
    moved = {**pending(values), along: Length.of(len(order), labels)}
    for symbol in [symbol for symbol, value in moved.items() if value is not None]:
        for k, axis in enumerate(axes_of(symbol, columns)):
            if axis == along:
                moved[symbol] = _taken(moved[symbol], order, k)
    return completed(moved)


def count_rows(columns: Mapping[str, Any]) -> int:
    """The length that all data columns share."""
    lengths = {name: array.shape[0] for name, array in columns.items()}
    shortest, longest = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
    if lengths[shortest] != lengths[longest]:
        raise FormulaError(
            f"Data column {shortest!r} has {lengths[shortest]} rows but {longest!r} has {lengths[longest]}, "
            f"so row {lengths[shortest]} is incomplete. Give every column the same rows."
        )
    return lengths[shortest]


@contextmanager
def _as_formula_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise FormulaError(str(error)) from None


def _float_array(subject: str, value: Any, *position_words: tuple[str, ...]) -> Given:
    if isinstance(value, Given):
        return value
    is_sparse = hasattr(value, "tocsr")
    if is_sparse and value.ndim != 2:
        value, is_sparse = value.toarray(), False
    with _as_formula_error():
        found = Given(_sparse(subject, value), (None, None)) if is_sparse else read_array(value, subject)
    array: Any = found.array
    if array.ndim > 2:
        raise FormulaError(f"{subject} has shape {array.shape}. Give at most two dimensions.")
    if 0 in array.shape:
        raise FormulaError(f"{subject} is empty, with shape {array.shape}.")
    entries = array.data if is_sparse else array
    if not (finite := np.isfinite(entries)).all():
        first = int(finite.argmin())
        position = [axis[first] for axis in array.tocoo().coords] if is_sparse else np.unravel_index(first, array.shape)
        words = position_words[array.ndim - 1]
        where = ",".join(f" {word} {index}" for word, index in zip(words, position, strict=False))
        raise FormulaError(f"{subject} is {entries.flat[first]}{' at' * bool(where)}{where}. Give only finite numbers.")
    return found


def _taken(array: Any, order: np.ndarray, axis: int) -> Any:
    if isinstance(array, np.ndarray):
        return array.take(order, axis)
    return _sparse("A matrix", array[:, order] if axis else array[order])


def _sparse(subject: str, value: Any) -> Any:
    from scipy.sparse import csr_array

    if value.dtype.kind not in "biuf":
        raise FormulaError(f"{subject} must hold real numbers: its type is {value.dtype.name}.")
    array = csr_array(value.astype(np.float64))
    array.sum_duplicates()
    array.indices, array.indptr = array.indices.astype(np.int64), array.indptr.astype(np.int64)
    return array
