"""Check parameters and data, and copy them into the layout that kernels read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowopt.errors import FormulaError
from flowopt.symbolic.reading.syntax import plain_name


def by_name(given: Any, keyword: str) -> dict[str, Any]:
    """A mapping, or the columns of a DataFrame, under the plain spellings of its keys."""
    if given is None:
        return {}
    if not hasattr(given, "items"):
        raise FormulaError(f"{keyword}= must map names to values, as in {{'x': ...}}, not be a {type(given).__name__}.")
    named = {}
    for key, value in given.items():
        if (name := plain_name(key)) in named:
            raise FormulaError(f"{keyword}= gives {name!r} twice.")
        named[name] = value
    return named


def parameter(name: str, value: Any) -> Any:
    """A float, a vector, or a dense or CSR matrix."""
    array = _float_array(f"Parameter {name!r}", value, ("index",), ("row", "column"))
    return float(array) if array.ndim == 0 else array


def column(name: str, value: Any) -> Any:
    """An array of shape (m,), or a dense or CSR one of shape (m, k)."""
    array = _float_array(f"Data column {name!r}", value, ("row",), ("row", "entry"))
    if array.ndim == 0:
        raise FormulaError(f"Data column {name!r} is one number. Give a value for each row, or put it in params=.")
    return array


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


def _float_array(subject: str, value: Any, *position_words: tuple[str, ...]) -> Any:
    is_sparse = hasattr(value, "tocsr")
    if is_sparse and value.ndim != 2:
        value, is_sparse = value.toarray(), False
    array: Any = _sparse(subject, value) if is_sparse else _dense(subject, value)
    if array.ndim > 2:
        raise FormulaError(f"{subject} has shape {array.shape}. Give at most two dimensions.")
    if 0 in array.shape:
        raise FormulaError(f"{subject} is empty, with shape {array.shape}.")
    entries = array.data if is_sparse else array.reshape(-1)
    if not (finite := np.isfinite(entries)).all():
        first = int(finite.argmin())
        position = [axis[first] for axis in array.tocoo().coords] if is_sparse else np.unravel_index(first, array.shape)
        words = position_words[array.ndim - 1]
        where = ",".join(f" {word} {index}" for word, index in zip(words, position, strict=False))
        raise FormulaError(f"{subject} is {entries[first]}{' at' * bool(where)}{where}. Give only finite numbers.")
    return array


def _dense(subject: str, value: Any) -> np.ndarray:
    try:
        array = np.asanyarray(value)
        if array.dtype.kind == "O":
            if hasattr(value, "isna"):  # pandas marks missing values with an object that has no float
                array = np.where(np.asarray(value.isna()), np.nan, array)
        elif array.dtype.kind not in "biuf":
            raise TypeError(f"its type is {array.dtype.name}")
        return np.array(np.ma.filled(array.astype(np.float64, copy=False), np.nan), order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise FormulaError(f"{subject} must be a real number or a rectangular array of them: {error}.") from None


def _sparse(subject: str, value: Any) -> Any:
    from scipy.sparse import csr_array

    if value.dtype.kind not in "biuf":
        raise FormulaError(f"{subject} must hold real numbers: its type is {value.dtype.name}.")
    array = csr_array(value.astype(np.float64))
    array.sum_duplicates()
    array.indices, array.indptr = array.indices.astype(np.int64), array.indptr.astype(np.int64)
    return array
