"""Each model as compiled code sees it: its kernels bound to its values, and solvers where it has no kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np

from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.kernels.routine import Routine
from flowopt.model.geometry_kernels import (
    AFFINE_INVERSE,
    CONSTANT_SOLVE,
    INVERSE_MATRIX,
    OFFSET,
    MetricKernels,
    PotentialKernels,
)
from flowopt.model.kernels import FormulaKernels, SmoothKernels
from flowopt.solvers.convex import Bounds, Convex, Curvature, Extent
from flowopt.solvers.edge import up_to_edges
from flowopt.solvers.functions import Measure
from flowopt.solvers.linear import SparseFactors
from flowopt.symbolic.domains.sampling import sample_points
from flowopt.symbolic.elimination import sparse_matrix
from flowopt.symbolic.formula import DIMENSION, Values
from flowopt.symbolic.selections import completed

# A constant Hessian is inverted as a dense matrix up to the first size, or the second if it is sparse.
_LARGEST_INVERTED = 5000
_LARGEST_INVERTED_SPARSE = 64


class Smooth(Measure, Protocol):
    """A function with its value, its derivatives and its domain."""

    @property
    def in_lanes(self) -> bool:
        """Whether the routines take a stride above 1."""

    @property
    def has_kinks(self) -> bool:
        """Whether the gradient may jump."""

    @property
    def is_gradient(self) -> bool:
        """If not, it is an operator: its Jacobian need not be symmetric, and its value need not fall or exist."""

    def inside(self, layout: Layout) -> Routine | None:
        """`routine(out, w)`: the point itself if it is in the domain. None if every point is."""


class DomainRoutines:
    """The kernels of a formula's domain, with its values."""

    def __init__(self, kernels: FormulaKernels, values: Values) -> None:
        self.kernels, self.values = kernels, values

    def closure(self, layout: Layout) -> Routine:
        """`routine(out, w)`: the point itself, or NaN outside the closure of the domain."""
        return self.kernels.inside.bind(self.values, layout)

    def strictly_inside(self, layout: Layout) -> Routine:
        return self.kernels.strictly_inside.bind(self.values, layout)


class FormulaRoutines(DomainRoutines):
    """A `Smooth` function given by a formula."""

    kernels: SmoothKernels

    @property
    def in_lanes(self) -> bool:
        return True

    @property
    def has_kinks(self) -> bool:
        return self.kernels.has_kinks

    @property
    def is_gradient(self) -> bool:
        return not self.kernels.formula.field

    @property
    def separable(self) -> bool:
        return self.kernels.separable

    def value(self, layout: Layout) -> Routine:
        return self.kernels.value.bind(self.values, layout)

    def gradient(self, layout: Layout) -> Routine:
        return self.kernels.gradient.bind(self.values, layout)

    def product(self, layout: Layout) -> Routine:
        return self.kernels.product.bind(self.values, layout)

    def inside(self, layout: Layout) -> Routine | None:
        return self.closure(layout) if self.kernels.margins else None


class PotentialRoutines(FormulaRoutines, Convex):
    kernels: PotentialKernels

    def __init__(self, kernels: PotentialKernels, values: Values) -> None:
        super().__init__(kernels, values)
        self._extents: dict[int, Extent] = {}
        self._factors: dict[int, Values | SparseFactors | None] = {}

    @property
    def in_lanes(self) -> bool:
        kernels = self.kernels
        return self.separable or (kernels.inverse is not None and kernels.solve is not None)

    def interior(self, layout: Layout) -> Routine | None:
        """`routine(out, w)`: the point itself if NGD may stand on it. None if it may stand anywhere."""
        return self.kernels.interior.bind(self.values, layout) if self.kernels.margins else None

    @property
    def is_quadratic(self) -> bool:
        return self.kernels.is_quadratic

    @property
    def has_closed_inverse(self) -> bool:
        return self.kernels.inverse is not None or (self.is_quadratic and not self.kernels.margins)

    @property
    def has_coordinate_kinks(self) -> bool:
        return self.kernels.has_coordinate_kinks

    def preconditioner(self, layout: Layout) -> Routine | None:
        kernel = self.kernels.preconditioner
        return None if kernel is None else kernel.bind(self.values, layout)

    def solve(self, layout: Layout) -> Routine:
        if self.kernels.solve is not None:
            return self.kernels.solve.bind(self.values, layout)
        factors = self._constant_factors(layout.d)
        if isinstance(factors, SparseFactors):
            return factors.solve()
        return super().solve(layout) if factors is None else CONSTANT_SOLVE.bind(factors, layout)

    def inverse(self, layout: Layout) -> Routine:
        if self.kernels.inverse is not None:
            return self.kernels.inverse.bind(self.values, layout)
        factors = None if self.kernels.margins else self._constant_factors(layout.d)
        if isinstance(factors, dict):
            return AFFINE_INVERSE.bind(factors, layout)
        return self.up_to_edges(super().inverse(layout), layout)

    def up_to_edges(self, inverse: Routine, layout: Layout, bounds: Bounds | None = None) -> Routine:
        """A numerical inverse, made to serve closer to an edge in several coordinates than floats can tell."""
        if self.separable or self.mirror_map or (nearness := self.kernels.nearness) is None:
            return inverse
        return up_to_edges(self, inverse, FormulaRoutines(nearness, self.values), layout, bounds)

    def extent(self, d: int) -> Extent:
        if d not in self._extents:
            self._extents[d] = domain_extent(self.kernels, self.values, d)
        return self._extents[d]

    def _constant_factors(self, d: int) -> Values | SparseFactors | None:
        """If the Hessian is constant: its sparse factors, or the values for the kernels that invert it."""
        if d not in self._factors:
            self._factors[d] = self._factor(d) if self.kernels.is_quadratic else None
        return self._factors[d]

    def _factor(self, d: int) -> Values | SparseFactors | None:
        from scipy.linalg import cho_factor, cho_solve

        kernels = self.kernels
        if kernels.formula.is_vector and d > _LARGEST_INVERTED_SPARSE:
            matrix = sparse_matrix(kernels.rates[0], kernels.direction[0], completed({**self.values, DIMENSION: d}))
            if matrix is not None:
                return SparseFactors(matrix)
        if d > _LARGEST_INVERTED:
            return None
        origin = np.zeros((1, d))
        hessian = hessians(self.product, origin, in_lanes=True)[0]
        return {
            INVERSE_MATRIX: np.ascontiguousarray(cho_solve(cho_factor(hessian), np.eye(d))),
            OFFSET: apply(self.gradient, Layout(d), d, origin)[0],
        }


class MetricRoutines(DomainRoutines, Curvature):
    kernels: MetricKernels

    def extent(self, d: int) -> Extent:
        return domain_extent(self.kernels, self.values, d)

    @property
    def separable(self) -> bool:
        return self.kernels.separable

    @cached_property
    def in_lanes(self) -> bool:
        return self.kernels.solve is not None

    def product(self, layout: Layout) -> Routine:
        return self.kernels.product.bind(self.values, layout)

    def solve(self, layout: Layout) -> Routine:
        kernel = self.kernels.solve
        return super().solve(layout) if kernel is None else kernel.bind(self.values, layout)

    def interior(self, layout: Layout) -> Routine | None:
        return self.kernels.interior.bind(self.values, layout) if self.kernels.margins else None


def domain_extent(kernels: FormulaKernels, values: Values, d: int) -> Extent:
    formula, domain = kernels.formula, kernels.domain.with_values(values)
    return Extent(*domain.box(d), np.ascontiguousarray(sample_points(formula, values, domain, 1, dimension=d)[0]))


def hessians(product: Callable[[Layout], Routine], points: np.ndarray, *, in_lanes: bool) -> np.ndarray:
    """The matrices (count, d, d) at some points (count, d), from their products with the unit vectors."""
    count, d = points.shape
    layout = Layout.suited_to(count * d, d, in_lanes)
    columns = apply(product, layout, d, points.repeat(d, axis=0), np.tile(np.eye(d), (count, 1)))
    return columns.reshape(-1, d, d).swapaxes(1, 2)
