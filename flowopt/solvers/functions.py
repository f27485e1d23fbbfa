"""Convex functions that are made from others at run time. Each owns arrays, so each thread makes its own."""

from __future__ import annotations

import math
from typing import Protocol

import numpy as np

from flowopt.kernels.blocks import Layout, add_scaled
from flowopt.kernels.chains import chain, combining, filling
from flowopt.kernels.pointers import Floats, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.convex import Convex, Curvature, Extent


class Penalty(Protocol):
    """The derivatives of a function. Each method binds a new routine, which gives NaN outside the domain."""

    @property
    def separable(self) -> bool:
        """Whether it is a sum of functions of one coordinate each."""

    def gradient(self, layout: Layout) -> Routine:
        """`routine(g, w)`"""

    def product(self, layout: Layout) -> Routine:
        """`routine(out, w, u)`: the Hessian-vector product at `w` with `u`."""


class Measure(Penalty, Protocol):
    def value(self, layout: Layout) -> Routine:
        """`routine(out, w)`. For a level, any increasing function of the value serves."""


class Penalized(Convex):
    """`function + weight * penalty`, where `weight` is `layout.rows()` and may change between calls.

    Give `extent` if the penalty's domain is smaller than the function's.
    """

    def __init__(self, function: Convex, penalty: Penalty, weight: np.ndarray, extent: Extent | None = None) -> None:
        self._function, self._penalty, self._weight, self._extent = function, penalty, weight, extent
        self._images: dict[int, np.ndarray] = {}

    @property
    def mirror_map(self) -> Convex | None:
        return None if self.has_coordinate_kinks else self._function.mirror_map

    def image(self, d: int) -> np.ndarray:
        """Where `InDual` keeps the gradient of the `mirror_map`. Sums that are made from this one share it."""
        if isinstance(self._function, Penalized):
            return self._function.image(d)
        return self._images.setdefault(d, np.zeros(d))

    @property
    def weight_of_map(self) -> np.ndarray:
        """How much of the `mirror_map` the penalty adds."""
        return self._weight if self._penalty is self.mirror_map else np.zeros(1)

    def beside_map(self, derivative: str, layout: Layout) -> Routine:
        """The "gradient" or the "product" of all terms but the `mirror_map`."""
        function = self._function
        first = function.beside_map(derivative, layout) if isinstance(function, Penalized) else filling(0.0, layout.d)
        if self._penalty is self.mirror_map:
            return first
        return self._sum(first, getattr(self._penalty, derivative)(layout), layout)

    @property
    def separable(self) -> bool:
        return self._function.separable and self._penalty.separable

    @property
    def has_coordinate_kinks(self) -> bool:
        return self._penalty.separable and self._function.has_coordinate_kinks and not self._function.has_closed_inverse

    @property
    def varying(self) -> tuple[np.ndarray, ...]:
        return (*self._function.varying, self._weight)

    @property
    def shifting(self) -> tuple[np.ndarray, ...]:
        return self._function.shifting

    def extent(self, d: int) -> Extent:
        return self._extent or self._function.extent(d)

    def gradient(self, layout: Layout) -> Routine:
        return self._sum(self._function.gradient(layout), self._penalty.gradient(layout), layout)

    def product(self, layout: Layout) -> Routine:
        return self._sum(self._function.product(layout), self._penalty.product(layout), layout)

    def preconditioner(self, layout: Layout) -> Routine | None:
        function = self._function
        own = function.solve(layout) if function.separable else function.preconditioner(layout)
        if own is None or not self._penalty.separable:
            return own
        return _precondition_sum(
            own=own,
            product=self._penalty.product(layout),
            weight=self._weight,
            ones=np.ones(layout.d),
            added=layout.block(),
            d=layout.d,
        )

    def _sum(self, first: Routine, second: Routine, layout: Layout) -> Routine:
        return _sum(first=first, second=second, weight=self._weight, term=layout.block(), **layout._asdict())


class QuadraticModel(Convex):
    """The quadratic whose Hessian is a curvature's at the block `base`, and whose minimum is at `origin`."""

    def __init__(self, curvature: Curvature, base: np.ndarray, origin: np.ndarray) -> None:
        self._curvature, self._base, self._origin = curvature, base, origin

    @property
    def separable(self) -> bool:
        return self._curvature.separable

    @property
    def is_quadratic(self) -> bool:
        return True

    @property
    def has_closed_inverse(self) -> bool:
        return True

    @property
    def shifting(self) -> tuple[np.ndarray, ...]:
        return (self._origin,)

    @property
    def varying(self) -> tuple[np.ndarray, ...]:
        # A constant curvature does not look at the base, so its factors can be kept.
        return () if self._curvature.is_quadratic else (self._base,)

    def extent(self, d: int) -> Extent:
        return Extent(np.full(d, -np.inf), np.full(d, np.inf), np.zeros(d))

    def product(self, layout: Layout) -> Routine:
        return self._at_base(self._curvature.product(layout))

    def solve(self, layout: Layout) -> Routine:
        return self._at_base(self._curvature.solve(layout))

    def preconditioner(self, layout: Layout) -> Routine | None:
        inner = self._curvature.preconditioner(layout)
        return inner and self._at_base(inner)

    def gradient(self, layout: Layout) -> Routine:
        offset = layout.block()
        return _quadratic_gradient(product=self.product(layout), origin=self._origin, offset=offset, size=len(offset))

    def inverse(self, layout: Layout) -> Routine:
        solve, add = self._curvature.solve(layout), combining(1, 1, len(self._origin))
        return chain(lambda u, theta: [(solve, u, self._base, theta), (add, u, u, self._origin)])

    def _at_base(self, inner: Routine) -> Routine:
        return chain(lambda out, _, u: [(inner, out, self._base, u)])


@routine
def _sum(
    n: int,
    out: Floats,
    w: Floats,
    u: Floats,
    *,
    first: Routine,
    second: Routine,
    weight: Floats,
    term: Floats,
    d: int,
    stride: int,
) -> None:
    call(first, n, out, w, u)
    if stride > 1 or weight[0] != 0.0:
        call(second, n, term, w, u)
        add_scaled(out, 1.0, weight, term, n, d, stride)


@routine
def _precondition_sum(
    _: int,
    out: Floats,
    w: Floats,
    g: Floats,
    *,
    own: Routine,
    product: Routine,
    weight: Floats,
    ones: Floats,
    added: Floats,
    d: int,
) -> None:
    call(own, 1, out, w, ones)
    call(product, 1, added, w, ones)
    for i in range(d):
        out[i] = g[i] / (1.0 / out[i] + where(weight[0] != 0.0, weight[0] * added[i], 0.0))


@routine
def _quadratic_gradient(
    n: int, theta: Floats, u: Floats, *, product: Routine, origin: Floats, offset: Floats, size: int
) -> None:
    for k in range(size):
        offset[k] = u[k] - origin[k]
    call(product, n, theta, u, offset)
    for k in range(size):
        # A coordinate on an edge where the curvature is infinite does not move, and exerts no force.
        theta[k] = where(abs(offset[k]) < 1e-290 and not abs(theta[k]) < math.inf, 0.0, theta[k])
