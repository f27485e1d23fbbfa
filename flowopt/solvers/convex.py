"""What the solvers need of a strictly convex function, and what they can supply in return."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from flowopt.kernels.blocks import Layout
from flowopt.kernels.chains import chain, filling
from flowopt.kernels.routine import Routine
from flowopt.memory import require_memory
from flowopt.solvers import linear
from flowopt.solvers.bracketed import bracketed_inverse
from flowopt.solvers.coordinates import coordinate_descent
from flowopt.solvers.newton import SearchBox, newton_inverse


class Extent(NamedTuple):
    """The box around a domain, and a point well inside the domain. Each has the shape (d,).

    For a separable function with no bounds, the centre may be a block.
    """

    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray


class Bounds(NamedTuple):
    """Two blocks. Each entry is infinite, or else lies where the function has a finite slope."""

    floor: np.ndarray
    ceiling: np.ndarray
    # Whether they change between calls.
    move: bool = False
    # A point (d,) within them and inside the domain, if the domain's own centre may not lead to one.
    start: np.ndarray | None = None


class Curvature(ABC):
    """A positive definite matrix at each point. Each method binds a new routine, which gives NaN if it fails.

    A subclass gives the products, and overrides the numerical `solve` if it knows better.
    """

    @property
    def separable(self) -> bool:
        """Whether the matrix is diagonal, with entries that depend on their own coordinate alone."""
        return False

    @property
    def is_quadratic(self) -> bool:
        """Whether the matrix is the same at every point."""
        return False

    @property
    def varying(self) -> tuple[np.ndarray, ...]:
        """The arrays that the matrix depends on, beside the point, and that may change between calls."""
        return ()

    @abstractmethod
    def product(self, layout: Layout) -> Routine:
        """`routine(out, w, u)`: the Hessian-vector product, or a metric's, at `w` with `u`."""

    def preconditioner(self, layout: Layout) -> Routine | None:
        """`routine(out, w, g)`: a cheap, positive diagonal stand-in for `solve`, if there is one."""
        return None

    def solve(self, layout: Layout) -> Routine:
        """`routine(out, w, g)`: the inverse of the matrix at `w`, times `g`. Coupled, it takes one lane."""
        if self.separable:
            return linear.diagonal(self.product(layout), layout)
        d, product = layout.d, self.product(layout)
        preconditioner = self.preconditioner(layout) if d > linear.ALWAYS_DENSE else None
        if d > linear.LARGEST_DENSE or preconditioner is not None:
            return linear.conjugate_gradients(product, preconditioner, d)
        return linear.cholesky(product, d, self.varying, is_constant=self.is_quadratic)

    def root(self, layout: Layout) -> Routine:
        """`routine(out, w, u)`: L u, where L L' is the matrix. Coupled, it takes one lane."""
        if self.separable:
            return linear.diagonal(self.product(layout), layout, is_root=True)
        require_memory(layout.d**2, "The factor of a coupled Hessian", "Use noise(), or a separable geometry.")
        return linear.cholesky(
            self.product(layout), layout.d, self.varying, is_constant=self.is_quadratic, is_root=True
        )


class Convex(Curvature):
    """A strictly convex function, whose curvature is its Hessian."""

    @property
    def has_closed_inverse(self) -> bool:
        """Whether `inverse` takes no search."""
        return False

    @property
    def has_kinks(self) -> bool:
        """Whether the gradient may jump."""
        return True

    @property
    def has_coordinate_kinks(self) -> bool:
        """Whether the gradient may jump, and only where single coordinates pass fixed values."""
        return False

    @property
    def shifting(self) -> tuple[np.ndarray, ...]:
        """The arrays beside `varying` that the gradient depends on, and that may change between calls."""
        return ()

    @property
    def mirror_map(self) -> Convex | None:
        """Its term whose gradient holds more than the point can, if any. Solvers then work in that: see `InDual`."""
        return None

    def within(self, bounds: Bounds, free: np.ndarray) -> Convex | None:
        """For a `mirror_map`: one whose inverse keeps to some bounds and sets `free`, if it knows one."""
        return None

    def conjugate_product(self, layout: Layout) -> Routine:
        """`routine(out, theta, u)`: `solve` at the point with this gradient."""
        return solve_at_inverse(self.inverse(layout), self.solve(layout), layout)

    @abstractmethod
    def gradient(self, layout: Layout) -> Routine:
        """`routine(theta, w)`. If the function is separable, a NaN stays in its own coordinate."""

    @abstractmethod
    def extent(self, d: int) -> Extent:
        """Where the domain lies."""

    def inverse(self, layout: Layout) -> Routine:
        """`routine(w, theta)`: the point with this gradient. What `w` holds on entry is the first guess."""
        solve, extent = self.solve(layout), self.extent(layout.d)
        if self.separable:
            return bracketed_inverse(self.gradient(layout), solve, *extent, layout, has_kinks=self.has_kinks)
        far = np.full(layout.d, np.inf)
        return self.coupled_inverse(solve, layout, SearchBox(*extent, -far, far, np.ones(layout.d)))

    def coupled_inverse(self, solve: Routine, layout: Layout, box: SearchBox) -> Routine:
        """`inverse` by iteration."""
        inverse = newton_inverse(self.gradient(layout), solve, box, layout)
        if self.has_coordinate_kinks and not self.has_closed_inverse:
            return coordinate_descent(inverse, self.gradient(layout), self.product(layout), box)
        return inverse


class Inverted(Convex):
    """Another function, with its own way to the inverse."""

    _function: Convex

    def extent(self, d: int) -> Extent:
        return self._function.extent(d)

    def gradient(self, layout: Layout) -> Routine:
        return self._function.gradient(layout)

    def product(self, layout: Layout) -> Routine:
        return self._function.product(layout)


def solve_at_inverse(inverse: Routine, solve: Routine, layout: Layout) -> Routine:
    w, forget = layout.block(), filling(math.nan, layout.d)
    return chain(lambda out, theta, u: [(forget, w), (inverse, w, theta), (solve, out, w, u)])
