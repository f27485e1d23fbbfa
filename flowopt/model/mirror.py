"""A potential as its spaces and its conjugate see it. `Potential` adds what is built on those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import sympy as sp

from flowopt.kernels.batch import Binder
from flowopt.kernels.blocks import Layout
from flowopt.kernels.routine import Routine
from flowopt.model.base import ScalarModel
from flowopt.model.constraints import Constraint
from flowopt.model.geometry_kernels import PotentialKernels
from flowopt.model.points import Points, first_broken
from flowopt.model.routines import PotentialRoutines
from flowopt.symbolic.arrays import Axis, outer_contractions
from flowopt.symbolic.domains.convexity import require_above_tangents, require_convex
from flowopt.symbolic.formula import Block
from flowopt.symbolic.reading.inputs import reordered


class MirrorMap(ScalarModel[PotentialRoutines]):
    kernels: PotentialKernels
    _routines: PotentialRoutines
    # The dimensions in which it is known to be convex.
    _convex_in: set[int | None]
    # If it is a sum over its blocks: their potentials.
    _parts: Sequence[MirrorMap] = ()

    def _part(self, block: Block) -> MirrorMap | None:
        """The potential of one block, if the others have no say in it."""
        parts = zip(self._formula.blocks, self._parts, strict=False)
        if found := [part for own, part in parts if own.span == block.span]:
            return found[0]
        if block.size == self._coordinates.dimension:
            return self
        if not self._formula.is_vector or self._parts:
            return None
        # Each slope must be the same whatever the other coordinates are, and however many.
        formulas = sp.Tuple(*self.kernels.slopes, *self.domain.conditions)
        if outer_contractions(formulas) or formulas.has(Axis):
            return None
        values = reordered(self._values, (), np.arange(block.span.start, block.span.stop), None)
        return self._from_state(replace(self._formula, blocks=()), values, *self._state()[2:])

    def _direct_mirror(self, parts: Sequence[Constraint]) -> Callable[[Layout], Routine] | None:
        """What binds its Bregman projection on some sets, if it knows a shorter way than the solvers do."""
        return None

    def _leave_edges(self, rows: np.ndarray) -> None:
        """Move inside, by their rounding, any eigenvalues of some starts (count, d) on an edge with no finite slope.

        A coordinate's theta can be as good as infinite, but an eigenvalue's would drown all the others.
        """
        for block, part in zip(self._formula.blocks, self._parts, strict=False):
            part._leave_edges(rows[:, block.span])

    def _require_convex(self, d: int) -> None:
        """Raise unless it is strictly convex with d coordinates. A vector form may be so with some d alone."""
        if d not in self._convex_in and self._formula.is_vector:
            require_convex(self._formula, self.domain, d)
            self._convex_in.add(d)

    def _require_closure(self, points: Points) -> None:
        self._require_convex(points.d)
        super()._require_closure(points)

    def _evaluate(self, bind: Binder, length: int, *rows: np.ndarray) -> np.ndarray:
        self._require_convex(rows[0].shape[1])
        return super()._evaluate(bind, length, *rows)

    def _divergences(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """`divergence` for two arrays (count, d), with NaN outside the domain."""
        kernel = self.kernels.divergence
        results = self._evaluate(lambda layout: kernel.bind(self._values, layout), 1, a, b)[:, 0]
        # The kernel gives 0 for a negative value, which is rounding, or else a dent that the search has missed.
        if (is_zero := results == 0).any() and (is_zero := is_zero & (a != b).any(axis=1)).any():
            require_above_tangents(self._formula, self._values, a[is_zero], b[is_zero])
        return results

    def _to_dual(self, points: Points) -> np.ndarray:
        """The gradients (count, d) at some points, which must all be finite."""
        theta = self._gradients_at(points.rows)
        if broken := first_broken(theta) or first_broken(points.rows):
            raise self._outside(points, broken[0], "the gradient")
        return theta

    def _primal_at(self, theta: np.ndarray) -> np.ndarray:
        """`inverse_gradient` for an array (count, d), with NaN outside the range."""
        w = self._evaluate(self._routines.inverse, theta.shape[1], theta)
        return np.where(np.isfinite(theta), w, np.nan) if first_broken(theta) else w
