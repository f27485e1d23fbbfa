"""The ways in which a study can measure the distance from an iterate to the flow."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.kernels.batch import distances
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.solvers.norm import read_p

# NumPy is slow along a short last axis, which shows from about this many numbers.
_WORTH_COMPILING, _SHORT = 2**12, 8
# Below this, squares underflow.
_LEAST = 1e-140


class Norm:
    """A p-norm of the difference. Points have shapes (..., d) that broadcast, and NaN comes through."""

    # Whether the square of `size` is a quadratic form.
    is_quadratic = True
    # What `read_norm` takes for it.
    name: float | str

    def __init__(self, p: float) -> None:
        self.name, self.p, self.is_quadratic = p, p, p == 2
        self.label = f"distance to the flow ({p:g}-norm)"

    def distance(self, flow: np.ndarray, w: np.ndarray) -> np.ndarray:
        if self.p != 2 or flow.shape != w.shape or w.size < _WORTH_COMPILING or w.shape[-1] > _SHORT:
            return self.size(flow, w - flow)
        out = distances(flow, w)
        return out if _LEAST < np.fmax.reduce(out, axis=None) < np.inf else self.size(flow, w - flow)

    def size(self, flow: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """The distance from `flow` to `flow + offset`, to first order in the offset."""
        if self.p == 2 and _LEAST < (sizes := np.sqrt(np.einsum("...i,...i->...", offset, offset))).max() < np.inf:
            return sizes
        largest = np.abs(offset).max(axis=-1)
        if self.p == np.inf:
            return largest
        return largest * np.linalg.norm(offset / np.where(largest, largest, 1)[..., None], self.p, axis=-1)

    def rounding(self, flow: np.ndarray, spacing: np.ndarray) -> np.ndarray:
        """The distance that one rounding of each coordinate can make."""
        return self.size(flow, spacing)


class _Bregman(Norm):
    name = "bregman"

    def __init__(self, problem: Problem) -> None:
        if not isinstance(problem.geometry, Potential):
            raise ValueError("norm='bregman' needs a Potential, and a Metric has no divergence. Use a p-norm.")
        self.potential = problem.geometry
        self.label = "distance to the flow (Bregman)"

    def distance(self, flow: np.ndarray, w: np.ndarray) -> np.ndarray:
        shape, rows = _rows(flow, w)
        return np.sqrt(2 * self.potential._divergences(*rows)).reshape(shape[:-1])

    def size(self, flow: np.ndarray, offset: np.ndarray) -> np.ndarray:
        shape, (points, offsets) = _rows(flow, offset)
        images = self.potential._evaluate(self.potential._routines.product, shape[-1], points, offsets)
        # The curvature is infinite where a weight has underflowed, and the offset is nothing there.
        terms = np.nan_to_num(images, posinf=0, neginf=0) * offsets
        return np.sqrt(np.abs(terms.sum(axis=1))).reshape(shape[:-1])


class _Gap(Norm):
    name = "objective"

    def __init__(self, problem: Problem) -> None:
        if not problem.objective._formula.has_value:
            raise ValueError("norm='objective' compares values, and an Operator has none. Use a p-norm or 'bregman'.")
        self.objective = problem.objective
        self.label = "difference from the flow's objective"

    def distance(self, flow: np.ndarray, w: np.ndarray) -> np.ndarray:
        return np.abs(self.objective._values_at(w) - self.objective._values_at(flow))

    def size(self, flow: np.ndarray, offset: np.ndarray) -> np.ndarray:
        return np.abs((self.objective._gradients_at(flow) * offset).sum(axis=-1))

    def rounding(self, flow: np.ndarray, spacing: np.ndarray) -> np.ndarray:
        values, gradients = self.objective._values_at(flow), self.objective._gradients_at(flow)
        return np.abs(gradients * spacing).sum(axis=-1) + np.abs(np.spacing(values))


def read_norm(given: Any, problem: Problem) -> Norm:
    if isinstance(given, str) and given in ("bregman", "objective"):
        return _Bregman(problem) if given == "bregman" else _Gap(problem)
    if (p := read_p(given)) is None:
        raise ValueError(f"norm must be a number p >= 1, inf, 'bregman' or 'objective', not {given!r}.")
    return Norm(p)


def _rows(first: np.ndarray, second: np.ndarray) -> tuple[tuple[int, ...], list[np.ndarray]]:
    pair = np.broadcast_arrays(first, second)
    return pair[0].shape, [array.reshape(-1, array.shape[-1]) for array in pair]
