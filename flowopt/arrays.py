"""Arrays as people hold them: in any container, with labels or masks, and in any precision."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from flowopt.labels import agree, labels_of, names_in

# How far, relatively, a few operations in each type may leave a number. That of float64 is allowed for everywhere.
_ROUNDING = {"float32": 4 * 2.0**-23, "float16": 4 * 2.0**-10, "bfloat16": 4 * 2.0**-7}
_PLAIN = {float, int, bool, np.float64, np.int64}


class Given(NamedTuple):
    """Real numbers, with what their container knew of them."""

    # In float64. It may be the user's own memory.
    array: np.ndarray
    # For each axis, a pandas Index or None.
    labels: tuple[Any, ...]
    # The relative rounding of a type that is coarser than float64, or 0.
    rounding: float = 0.0

    def in_order(self, order: np.ndarray | None, axis: int = -1) -> np.ndarray:
        return self.array if order is None else self.array.take(order, axis)


def read_array(given: Any, name: str) -> Given:
    """Any array-like of real numbers. The keys of a mapping and the fields of a record label its last axis."""
    if isinstance(given, float) or (type(given) is np.ndarray and given.dtype == float):
        return Given(array := np.asarray(given), (None,) * array.ndim)
    if isinstance(given, np.ma.MaskedArray) and (mask := np.ma.getmaskarray(given)).view(bool).any():
        place = f" at {np.argwhere(mask)[0].tolist()}" if mask.ndim else ""
        raise ValueError(f"{name} is masked{place}. Give a number there, as with .filled(), or leave that part out.")
    if isinstance(given, Mapping) or getattr(getattr(given, "dtype", None), "names", None):
        keys = names_in(given) or []
        found = _stack([read_array(given[key], f"{name}[{key!r}]") for key in keys], name, -1)
    elif isinstance(given, list | tuple) and not _is_plain(given):
        found = _stack([read_array(item, f"{name}[{i}]") for i, item in enumerate(given)], name, 0)
    else:
        array, rounding = _numbers(given, name)
        found = Given(array, (None,) * array.ndim, rounding)
        if type(given) in (int, list, tuple):
            return found
    own = labels_of(given, found.array.ndim)
    return found._replace(labels=tuple(a if a is not None else b for a, b in zip(own, found.labels, strict=True)))


def rounding_of(*types: Any) -> float:
    """The relative rounding of the coarsest of some dtypes, or 0 if none is coarser than float64."""
    return max((_ROUNDING.get(str(kind).lower(), 0.0) for kind in types), default=0.0)


@lru_cache(maxsize=4)
def generic_weights(d: int) -> np.ndarray:
    """Numbers between 1/2 and 1 that no structure of a problem can cancel."""
    return read_only(np.random.default_rng(0).uniform(0.5, 1, d))


def generic_signs(d: int) -> np.ndarray:
    """The same with alternating signs, which make a direction that is far from the sum of the coordinates."""
    return generic_weights(d) * (1 - 2 * (np.arange(d) % 2))


def read_only(array: Any) -> Any:
    """A view of a dense or CSR array, through which it cannot be changed. Anything else is returned as it is."""
    if isinstance(array, np.ndarray):
        array = array.view()
        array.setflags(write=False)
    elif hasattr(array, "indptr"):
        array = copy.copy(array)
        array.data, array.indices, array.indptr = map(read_only, (array.data, array.indices, array.indptr))
    return array


def symmetrized(matrix: np.ndarray, rounding: float) -> np.ndarray | None:
    """The symmetric matrix that a square one is to within rounding, or None."""
    roots = np.sqrt(np.abs(matrix.diagonal()))
    # An inverse or a product of several is further from symmetry than a few roundings.
    is_symmetric = np.abs(matrix - matrix.T) <= (1e-9 + 8 * rounding) * np.outer(roots, roots)
    return (matrix + matrix.T) / 2 if is_symmetric.all() else None


def _numbers(given: Any, name: str) -> tuple[np.ndarray, float]:
    try:
        array = np.asarray(given)
        if given is None or array.dtype.kind in "USTcMm":
            raise TypeError
        if array.dtype.kind == "O" and hasattr(given, "isna"):  # pandas marks what is missing with no float
            array = np.where(np.asarray(given.isna()), np.nan, array)
        rounding = rounding_of(array.dtype) if array.itemsize < 8 else 0.0
        if array.ndim == 2 and hasattr(given, "dtypes"):  # The columns of a table may differ.
            rounding = rounding_of(*set(given.dtypes))
        return array.astype(float, copy=False), rounding
    except (TypeError, ValueError, OverflowError):
        shown = repr(given)
        raise _not_rectangular(name, shown[:60] + "..." * (len(shown) > 60)) from None


def _not_rectangular(name: str, what: str) -> ValueError:
    return ValueError(f"{name} must be a real number or a rectangular array of them, not {what}.")


def _is_plain(items: Sequence[Any]) -> bool:
    """Whether nested lists hold bare numbers only. NumPy would drop the labels, masks and types of anything else."""
    while (kinds := set(map(type, items))) and kinds <= {list, tuple}:
        items = list(chain.from_iterable(items))
    return kinds <= _PLAIN


def _stack(parts: list[Given], name: str, axis: int) -> Given:
    """Parts of one shape along a new first or last axis, matched by their labels."""
    if len(shapes := {part.array.shape for part in parts}) != 1:
        raise _not_rectangular(name, f"parts of the shapes {sorted(shapes)[:6]}")
    arrays, labels = [part.array for part in parts], []
    for k in range(arrays[0].ndim):
        shared, orders = agree([(f"part {i} of {name}", part.labels[k]) for i, part in enumerate(parts)])
        arrays = [array if order is None else array.take(order, k) for array, order in zip(arrays, orders, strict=True)]
        labels.append(shared)
    labels.insert(len(labels) if axis else 0, None)
    return Given(np.stack(arrays, axis), tuple(labels), max(part.rounding for part in parts))
