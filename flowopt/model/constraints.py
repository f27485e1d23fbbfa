"""The sets that a problem can be constrained to."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from flowopt.arrays import Given, read_array, read_only, rounding_of
from flowopt.labels import Length, agree, labels_along
from flowopt.model.points import Coordinates, Points
from flowopt.solvers.norm import read_p
from flowopt.stored import Stored
from flowopt.symbolic.formula import Block
from flowopt.symbolic.selections import symmetric_part

# How far outside a set, relatively, rounding may leave a point.
TOLERANCE = 1e-9
# Each step factors a dense matrix with a row and a column for each equality.
MOST_ROWS = 5000
_LARGEST_DENSE_RANK = 10**7


class Constraint(Stored):
    """A closed convex set."""

    # The number of coordinates, if its arrays fix it: a `Length`, if they are labelled.
    dimension: int | None = None
    # The relative rounding of the type that its numbers came in, if that is coarser than float64.
    _rounding = 0.0
    # That of its arrays, if they are for a matrix. Its lengths may be labelled.
    _shape: tuple[int, ...] = ()

    def contains(self, w: Any) -> Any:
        """Whether `w` (..., d) is in the set up to the rounding of their types, as booleans of shape (...)."""
        points = Points(
            w, Coordinates(["w"], True, self.dimension, (Block("w", 0, self._shape),) * bool(self._shape)), "w"
        )
        return points.restore(self._includes(points.rows, max(points.rounding, self._rounding)))

    def _includes(self, rows: np.ndarray, rounding: float = 0.0) -> np.ndarray:
        """`contains` for points (count, d), up to float64's rounding and this much more."""
        with np.errstate(all="ignore"):
            return np.asarray(self._holds(rows, rounding) & np.isfinite(rows).all(axis=1))

    def _holds(self, rows: np.ndarray, rounding: float) -> np.ndarray:
        raise TypeError(f"{self} depends on the potential. Compare psi(w) with its bound.")

    def _matched(self, coordinates: Coordinates) -> tuple[Coordinates, Self]:
        """`coordinates.match` for the labels of this set's arrays, and the set with its coordinates in that order."""
        labels = labels_along(self.dimension)
        coordinates, order = coordinates.match(labels, f"the {type(self).__name__}")
        if order is None:
            return coordinates, self
        moved = copy.copy(self)
        _assign(moved, dimension=Length.of(len(order), labels[order]), **self._in_order(order))
        return coordinates, moved

    def _in_order(self, order: np.ndarray) -> dict[str, Any]:
        raise NotImplementedError

    def _on_symmetric(self, blocks: Sequence[Block]) -> Constraint:
        """The same set where some blocks are symmetric matrices, in a form that treats X[i, j] as X[j, i]."""
        return self


@dataclass(frozen=True)
class Simplex(Constraint):
    """The points with no negative coordinate and the sum 1."""

    def _holds(self, rows: np.ndarray, rounding: float) -> np.ndarray:
        return (rows.min(axis=1) >= -TOLERANCE - rounding) & (np.abs(rows.sum(axis=1) - 1) <= TOLERANCE + rounding)

    def _on_symmetric(self, blocks: Sequence[Block]) -> Constraint:
        return Box(0, None)._on_symmetric(blocks)


@dataclass(frozen=True, eq=False, repr=False)
class Affine(Constraint):
    """The points with ``A @ w = b``.

    Parameters
    ----------
    A : array or SciPy sparse matrix (m, d), or one row (d,)
        Rows may be redundant.
    b : array (m,), or one number for all rows
    """

    A: Any
    b: Any
    # `(A, b)` without the rows that follow from the others.
    _independent: tuple[Any, np.ndarray] = field(init=False)

    def __post_init__(self) -> None:
        if hasattr(self.A, "tocsr"):
            from scipy.sparse import csr_array

            matrix = csr_array(self.A.reshape(-1, self.A.shape[-1]), copy=True)
            matrix.sum_duplicates()
            entries = matrix.data = read_array(matrix.data, "A").array
            a = Given(matrix, (None, None), rounding_of(self.A.dtype))
        else:
            a = read_array(self.A, "A")
            entries = matrix = np.array(a.array, order="C", ndmin=2)
        *_, row_labels, labels = None, None, *a.labels
        target = (b := read_array(self.b, "b")).array
        if matrix.ndim != 2 or not matrix.shape[1] or target.shape not in ((), matrix.shape[:1]):
            raise ValueError(
                f"Affine needs A of shape (m, d) and b of shape (m,), not {matrix.shape} and {target.shape}."
            )
        if not (np.isfinite(entries).all() and np.isfinite(target).all()):
            raise ValueError("Every entry of Affine's A and b must be a finite number.")
        if min(matrix.shape) > MOST_ROWS:
            raise ValueError(f"Affine takes up to {MOST_ROWS:,} equalities, not {matrix.shape[0]:,}.")
        target = b.in_order(agree([("A's rows", row_labels), *(("b", own) for own in b.labels)])[1][-1])
        _assign(self, A=matrix, b=np.full(matrix.shape[:1], target), _rounding=max(a.rounding, b.rounding))
        _assign(self, dimension=Length.of(matrix.shape[1], labels), _independent=self._independent_rows(a.rounding))

    def _independent_rows(self, blur: float) -> tuple[Any, np.ndarray]:
        """`blur` is the rounding of A, within which a row follows from the others."""
        from scipy.linalg import qr, solve_triangular

        m, d = self.A.shape
        if not m:
            return self.A, self.b
        if blur:  # Rows of one length have pivots that are relative to each.
            largest = np.sqrt((self.A**2).sum(axis=1))
        else:
            largest = abs(self.A).max(axis=1)
            largest = largest if isinstance(self.A, np.ndarray) else largest.toarray().ravel()
        scale = 1 / np.where(largest, largest, 1)
        columns, target = (self.A * scale[:, None]).T, self.b * scale
        if not isinstance(columns, np.ndarray):
            if m * d > _LARGEST_DENSE_RANK and m <= d:
                # The Gram matrix has the same dependencies, and is small.
                columns, blur = columns.T @ columns, blur**2
            columns = columns.toarray()
        triangle, order = qr(columns, mode="r", pivoting=True)
        rank = int((np.abs(triangle.diagonal()) > max(1e-12, blur) * abs(triangle[0, 0])).sum())
        kept, dropped = order[:rank], order[rank:]
        mix = solve_triangular(triangle[:rank, :rank], triangle[:rank, rank:])
        noise = (TOLERANCE + blur) * np.abs(mix).max(axis=0, initial=0)
        allowed = noise * np.abs(target[kept]).sum()
        allowed += self._rounding * (np.abs(target[kept]) @ np.abs(mix) + np.abs(target[dropped]))
        if (wrong := np.abs(target[kept] @ mix - target[dropped]) > allowed).any():
            raise ValueError(f"The affine set is empty: row {dropped[wrong][0]} of A @ w = b contradicts the others.")
        if rank == m:
            return self.A, self.b
        b = self.b
        if self._rounding:
            # All rows share the discrepancy, as a small one that bore it alone would lose its digits.
            relations = np.vstack([mix * (np.abs(mix) > noise), -np.eye(m - rank)]).T[:, np.argsort(order)]
            b = onto(relations, 0, target, np.abs(target)) / scale
        return self.A[np.sort(kept)], b[np.sort(kept)]

    def _holds(self, rows: np.ndarray, rounding: float) -> np.ndarray:
        matrix, target = self._independent if self._rounding else (self.A, self.b)
        sizes = abs(matrix)
        # The second term is the rounding of coordinates that ought to be zero.
        slack = (TOLERANCE + rounding) * np.abs(rows) @ sizes.T
        slack += 1e-3 * TOLERANCE * np.abs(rows).max(axis=1)[:, None] * sizes.sum(axis=1)
        return np.asarray((np.abs(rows @ matrix.T - target) <= slack).all(axis=1))

    def _in_order(self, order: np.ndarray) -> dict[str, Any]:
        matrix, target = self._independent
        return {"A": self.A.take(order, 1), "_independent": (matrix.take(order, 1), target)}

    def _on_symmetric(self, blocks: Sequence[Block]) -> Constraint:
        average = symmetric_part(blocks).matrix_for(self.A.shape[1:])
        moved = Affine(self._independent[0] @ average, self._independent[1])
        _assign(moved, _rounding=self._rounding)
        return moved

    def __repr__(self) -> str:
        return f"Affine(A={_shown(self.A)}, b={_shown(self.b)})"


@dataclass(frozen=True, eq=False, repr=False)
class Box(Constraint):
    """The points with ``low <= w <= high``. Each end is a number or an array, and may be infinite.

    An array has the shape (d,), or that of a matrix variable. `low` and `high` hold it flattened by rows.
    """

    low: Any
    high: Any

    def __post_init__(self) -> None:
        lows = read_array(-np.inf if self.low is None else self.low, "low")
        highs = read_array(np.inf if self.high is None else self.high, "high")
        shapes = {lows.array.shape, highs.array.shape} - {()}
        if len(shapes) > 1 or any(len(shape) > 2 or 0 in shape for shape in shapes):
            raise ValueError(
                "Box needs numbers, or arrays of one shape: (d,) or that of a matrix variable. "
                f"These have the shapes {lows.array.shape} and {highs.array.shape}."
            )
        low, high, sides = lows.array, highs.array, []
        for k, length in enumerate(max(shapes, default=())):
            claims = [(name, end.labels[k] if end.labels else None) for name, end in (("low", lows), ("high", highs))]
            labels, (_, order) = agree(claims)
            high = high if order is None else high.take(order, k)
            sides.append(Length.of(length, labels))
        low, high = (end.flatten() if end.ndim else end for end in (low, high))
        if np.isnan(low).any() or np.isnan(high).any():
            raise ValueError("A box's ends cannot be NaN. For no bound, give -inf or inf.")
        if (empty := (low > high) | (low == np.inf) | (high == -np.inf)).any():
            place = f" in coordinate {empty.argmax()}" if shapes else ""
            raise ValueError(f"The box is empty: no number lies between low and high{place}.")
        _assign(self, low=low if low.ndim else float(low), high=high if high.ndim else float(high))
        if len(sides) == 2:
            _assign(self, _shape=tuple(sides))
        dimension = sides[0] * sides[1] if self._shape else next(iter(sides), None)
        _assign(self, dimension=dimension, _rounding=max(lows.rounding, highs.rounding))

    def _matched(self, coordinates: Coordinates) -> tuple[Coordinates, Self]:
        if not self._shape:
            return super()._matched(coordinates)
        if coordinates.matrix != self._shape:
            raise ValueError(
                f"The Box has bounds of shape {self._shape}, but they are for {coordinates}. Give them the shape of "
                "a matrix variable or of a point. For one block of several, give a dict of constraints."
            )
        places = np.arange(self.dimension or 0).reshape(self._shape)
        for k, length in enumerate(self._shape):
            coordinates, order = coordinates.match_side(coordinates.blocks[0], k, labels_along(length), "the Box")
            places = places if order is None else places.take(order, k)
        moved = copy.copy(self)
        _assign(moved, _shape=coordinates.matrix, **self._in_order(places.ravel()))
        return coordinates, moved

    def _holds(self, rows: np.ndarray, rounding: float) -> np.ndarray:
        slack = 1e-3 * TOLERANCE * np.abs(rows).max(axis=1, keepdims=True)
        if rounding:
            slack = slack + rounding * np.abs(rows)
        return np.asarray(((rows + slack >= self.low) & (rows - slack <= self.high)).all(axis=1))

    def _in_order(self, order: np.ndarray) -> dict[str, Any]:
        return {name: end[order] for name, end in (("low", self.low), ("high", self.high)) if np.ndim(end)}

    def _on_symmetric(self, blocks: Sequence[Block]) -> Constraint:
        for block in blocks:
            if any(np.isfinite(end[block.span] if np.ndim(end) else end).any() for end in (self.low, self.high)):
                raise ValueError(
                    f"The entries of the symmetric matrix {block.name} cannot be bounded. For density matrices, "
                    f"fix the trace with Affine(np.eye({block.shape[0]}).ravel(), 1)."
                )
        return self

    def __repr__(self) -> str:
        low, high = (end.reshape(self._shape or -1) if np.ndim(end) else end for end in (self.low, self.high))
        return f"Box({_shown(low)}, {_shown(high)})"


@dataclass(frozen=True, repr=False)
class Ball(Constraint):
    """The points whose p-norm is at most `radius`, for any p >= 1 or inf."""

    radius: float
    p: float = 2

    def __post_init__(self) -> None:
        if not (isinstance(self.radius, numbers.Real) and 0 < float(self.radius) < np.inf):
            raise ValueError(f"A ball's radius must be one positive, finite number, not {self.radius!r}.")
        if (p := read_p(self.p)) is None:
            raise ValueError(f"A ball needs p >= 1 or inf, not {self.p!r}: otherwise it is not convex.")
        _assign(self, radius=float(self.radius), p=p, _rounding=read_array(self.radius, "radius").rounding)

    def _holds(self, rows: np.ndarray, rounding: float) -> np.ndarray:
        return np.asarray(np.linalg.norm(rows / self.radius, self.p, axis=1) <= 1 + TOLERANCE + rounding)

    def __repr__(self) -> str:
        return f"Ball({_shown(self.radius)}{'' if self.p == 2 else f', p={_shown(self.p)}'})"


@dataclass(frozen=True, repr=False)
class Sublevel(Constraint):
    """The points at which the potential is at most `bound`."""

    bound: float

    def __post_init__(self) -> None:
        if not (isinstance(self.bound, numbers.Real) and np.isfinite(float(self.bound))):
            raise ValueError(f"Sublevel's bound must be one finite number, not {self.bound!r}.")
        _assign(self, bound=float(self.bound), _rounding=read_array(self.bound, "bound").rounding)

    def __repr__(self) -> str:
        return f"Sublevel({_shown(self.bound)})"


def onto(matrix: Any, target: Any, w: np.ndarray, room: np.ndarray) -> np.ndarray:
    """The point u near `w` with `matrix @ u = target`, where each coordinate moves in proportion to its `room`."""
    weighted = matrix * room
    gram = weighted @ matrix.T
    gram = gram if isinstance(gram, np.ndarray) else gram.toarray()
    scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    multipliers = np.linalg.lstsq(gram / np.outer(scale, scale), (target - matrix @ w) / scale)[0] / scale
    return np.asarray(w + weighted.T @ multipliers)


def _assign(constraint: Constraint, **fields: Any) -> None:
    for name, value in fields.items():
        value = tuple(map(read_only, value)) if isinstance(value, tuple) else read_only(value)
        object.__setattr__(constraint, name, value)


def _shown(value: Any) -> str:
    if not np.ndim(value):
        return f"{value:.15g}"
    if not isinstance(value, np.ndarray) or value.size > 12:
        return f"<{' by '.join(map(str, value.shape))} array>"
    return f"[{', '.join(map(_shown, value))}]"
