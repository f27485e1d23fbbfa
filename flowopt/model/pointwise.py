"""Routines as Python functions of one point, for the algorithms that are not compiled."""

import numpy as np

from flowopt.kernels.routine import Routine


class Pointwise:
    """A `routine(out, w)` or `routine(out, w, u)` for one lane, with little overhead. Each result is a new array.

    Points have the shape (d,), and so have results unless their `length` is given.
    """

    def __init__(self, routine: Routine, d: int, length: int | None = None) -> None:
        self._routine = routine
        self._out, self._w, self._u = np.empty(d if length is None else length), np.empty(d), np.empty(d)
        self._run = routine.prepared(1, self._out, self._w, self._u)

    def __call__(self, w: np.ndarray, u: np.ndarray | None = None) -> np.ndarray:
        # NaN tells an iterative routine that there is no earlier answer to start from.
        self._out.fill(np.nan)
        self._w[:] = w
        if u is not None:
            self._u[:] = u
        self._run()
        self._routine.raise_pending()
        return self._out.copy()

    def matrix(self, w: np.ndarray) -> np.ndarray:
        """The matrix (length, d) at `w` of a routine that is linear in `u`."""
        return np.array([self(w, unit) for unit in np.eye(len(w))]).T
