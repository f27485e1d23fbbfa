"""The sets that a problem can be constrained to."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from flowopt.model.points import as_floats
from flowopt.solvers.norm import read_p

# How far outside a set, relatively, rounding may leave a point.
TOLERANCE = 1e-9
# Each step factors a dense matrix with a row and a column for each equality.
MOST_ROWS = 5000
_LARGEST_DENSE_RANK = 10**7


class Constraint:
    """A closed convex set."""

    @property
    def dimension(self) -> int | None:
        """The number of coordinates, if its arrays fix it."""
        return None

    def contains(self, w: Any) -> Any:
        """Whether `w` (..., d) is in the set up to rounding, as booleans of shape (...)."""
        points = np.atleast_1d(as_floats(w, "w"))
        if self.dimension not in (None, points.shape[-1]):
            raise ValueError(f"w has {points.shape[-1]} coordinates, but {self} is for {self.dimension}.")
        rows = points.reshape(-1, points.shape[-1])
        with np.errstate(all="ignore"):
            return (self._holds(rows) & np.isfinite(rows).all(axis=1)).reshape(points.shape[:-1])[()]

    def _holds(self, rows: np.ndarray) -> np.ndarray:
        raise TypeError(f"{self} depends on the potential. Compare psi(w) with its bound.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Simplex(Constraint):
    """The points with no negative coordinate and the sum 1."""

    def _holds(self, rows: np.ndarray) -> np.ndarray:
        return (rows.min(axis=1) >= -TOLERANCE) & (np.abs(rows.sum(axis=1) - 1) <= TOLERANCE)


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

    def __post_init__(self) -> None:
        if hasattr(self.A, "tocsr"):
            from scipy.sparse import csr_array

            matrix = csr_array(self.A.reshape(-1, self.A.shape[-1]), copy=True)
            matrix.sum_duplicates()
            entries = matrix.data = _frozen(matrix.data, "A")
        else:
            entries = matrix = np.atleast_2d(_frozen(self.A, "A"))
        target = as_floats(self.b, "b")
        if matrix.ndim != 2 or not matrix.shape[1] or target.shape not in ((), matrix.shape[:1]):
            raise ValueError(
                f"Affine needs A of shape (m, d) and b of shape (m,), not {matrix.shape} and {target.shape}."
            )
        if not (np.isfinite(entries).all() and np.isfinite(target).all()):
            raise ValueError("Every entry of Affine's A and b must be a finite number.")
        if min(matrix.shape) > MOST_ROWS:
            raise ValueError(f"Affine takes up to {MOST_ROWS:,} equalities, not {matrix.shape[0]:,}.")
        _assign(self, A=matrix, b=_frozen(np.broadcast_to(target, matrix.shape[:1]), "b"))
        self.independent  # noqa: B018

    @property
    def dimension(self) -> int:
        return int(self.A.shape[1])

    @cached_property
    def independent(self) -> tuple[Any, np.ndarray]:
        """`(A, b)` without the rows that follow from the others."""
        from scipy.linalg import qr, solve_triangular

        m, d = self.A.shape
        if not m:
            return self.A, self.b
        largest = abs(self.A).max(axis=1)
        largest = largest if isinstance(self.A, np.ndarray) else largest.toarray().ravel()
        scale = 1 / np.where(largest, largest, 1)
        columns, target = (self.A * scale[:, None]).T, self.b * scale
        if not isinstance(columns, np.ndarray):
            # The Gram matrix has the same dependencies, and is small.
            columns = (columns if m * d <= _LARGEST_DENSE_RANK or m > d else columns.T @ columns).toarray()
        triangle, order = qr(columns, mode="r", pivoting=True)
        rank = int((np.abs(triangle.diagonal()) > 1e-12 * abs(triangle[0, 0])).sum())
        kept, dropped = order[:rank], order[rank:]
        mix = solve_triangular(triangle[:rank, :rank], triangle[:rank, rank:])
        allowed = TOLERANCE * np.abs(mix).max(axis=0, initial=0) * np.abs(target[kept]).sum()
        if (wrong := np.abs(target[kept] @ mix - target[dropped]) > allowed).any():
            raise ValueError(f"The affine set is empty: row {dropped[wrong][0]} of A @ w = b contradicts the others.")
        return (self.A, self.b) if rank == m else (self.A[np.sort(kept)], self.b[np.sort(kept)])

    def _holds(self, rows: np.ndarray) -> np.ndarray:
        sizes = abs(self.A)
        # The second term is the rounding of coordinates that ought to be zero.
        scale = np.abs(rows) @ sizes.T + 1e-3 * np.abs(rows).max(axis=1)[:, None] * sizes.sum(axis=1)
        return np.asarray((np.abs(rows @ self.A.T - self.b) <= TOLERANCE * scale).all(axis=1))

    def __repr__(self) -> str:
        return f"Affine(A={_shown(self.A)}, b={_shown(self.b)})"


@dataclass(frozen=True, eq=False, repr=False)
class Box(Constraint):
    """The points with ``low <= w <= high``. Each end is a number or an array (d,), and may be infinite."""

    low: Any
    high: Any

    def __post_init__(self) -> None:
        low = _frozen(-np.inf if self.low is None else self.low, "low")
        high = _frozen(np.inf if self.high is None else self.high, "high")
        shapes = {low.shape, high.shape} - {()}
        if len(shapes) > 1 or any(len(shape) > 1 or not shape[0] for shape in shapes):
            raise ValueError(
                f"Box needs numbers or arrays of one shape (d,), not the shapes {low.shape} and {high.shape}."
            )
        if np.isnan(low).any() or np.isnan(high).any():
            raise ValueError("A box's ends cannot be NaN. For no bound, give -inf or inf.")
        if (empty := (low > high) | (low == np.inf) | (high == -np.inf)).any():
            place = f" in coordinate {empty.argmax()}" if shapes else ""
            raise ValueError(f"The box is empty: no number lies between low and high{place}.")
        _assign(self, low=low if low.ndim else float(low), high=high if high.ndim else float(high))

    @property
    def dimension(self) -> int | None:
        return next((len(end) for end in (self.low, self.high) if np.ndim(end)), None)

    def _holds(self, rows: np.ndarray) -> np.ndarray:
        slack = 1e-3 * TOLERANCE * np.abs(rows).max(axis=1, keepdims=True)
        return np.asarray(((rows + slack >= self.low) & (rows - slack <= self.high)).all(axis=1))

    def __repr__(self) -> str:
        return f"Box({_shown(self.low)}, {_shown(self.high)})"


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
        _assign(self, radius=float(self.radius), p=p)

    def _holds(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.norm(rows / self.radius, self.p, axis=1) <= 1 + TOLERANCE)

    def __repr__(self) -> str:
        return f"Ball({_shown(self.radius)}{'' if self.p == 2 else f', p={_shown(self.p)}'})"


@dataclass(frozen=True, repr=False)
class Sublevel(Constraint):
    """The points at which the potential is at most `bound`."""

    bound: float

    def __post_init__(self) -> None:
        if not (isinstance(self.bound, numbers.Real) and np.isfinite(float(self.bound))):
            raise ValueError(f"Sublevel's bound must be one finite number, not {self.bound!r}.")
        _assign(self, bound=float(self.bound))

    def __repr__(self) -> str:
        return f"Sublevel({_shown(self.bound)})"


def parts_of(constraint: Any) -> tuple[Constraint, ...]:
    """The sets in a `constraint=` argument: none, one, or an `Affine` and a `Box`."""
    parts = () if constraint is None else tuple(constraint) if isinstance(constraint, list | tuple) else (constraint,)
    for part in parts:
        if not isinstance(part, Constraint):
            raise TypeError(
                "A constraint is Simplex(), Affine(A, b), Box(low, high), Ball(radius, p) or "
                f"Sublevel(bound), not {part!r}."
            )
    if len(parts) > 1 and (len(parts) > 2 or {*map(type, parts)} != {Affine, Box}):
        raise ValueError(f"Only one Affine and one Box can be combined, not {list(parts)}.")
    if len({part.dimension for part in parts} - {None}) > 1:
        raise ValueError(f"{parts[0]} and {parts[1]} are for different numbers of coordinates.")
    return parts


def _frozen(given: Any, name: str) -> np.ndarray:
    array = np.array(as_floats(given, name), order="C")
    array.flags.writeable = False
    return array


def _assign(constraint: Constraint, **fields: Any) -> None:
    for name, value in fields.items():
        object.__setattr__(constraint, name, value)


def _shown(value: Any) -> str:
    if not np.ndim(value):
        return f"{value:.15g}"
    if not isinstance(value, np.ndarray) or value.size > 12:
        return f"<{' by '.join(map(str, value.shape))} array>"
    return f"[{', '.join(map(_shown, value))}]"
