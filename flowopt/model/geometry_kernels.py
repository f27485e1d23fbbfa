"""The kernels of potentials and of metrics, which also invert and solve."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import sympy as sp

from flowopt.kernels.kernel import Kernel
from flowopt.model.kernels import FormulaKernels, SmoothKernels, derivative_kernel
from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import Apply, Matrix, Total, Vector, axis_of, is_elementwise
from flowopt.symbolic.bregman.divergence import stable_divergence
from flowopt.symbolic.derivation import Derivation
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.elimination import Solution, low_rank_cancels, solve_low_rank, solve_symmetric
from flowopt.symbolic.features import Features, find_features
from flowopt.symbolic.formula import DIMENSION, Formula
from flowopt.symbolic.functions import Group
from flowopt.symbolic.inverse.accuracy import is_well_conditioned, with_slack, within_bounds
from flowopt.symbolic.tidying.tidy import tidy_all
from flowopt.symbolic.trees import substitution, symbols_of

# Past this many named variables, a product with the Hessian is derived without its entries.
_MOST_TIDIED = 4
# Past this many entries off its diagonal, it is not worth deriving them to look for a solution in formulas.
_MOST_COUPLINGS = 2500

# The parameters of the kernels below: a constant Hessian's inverse, and the gradient at the origin.
INVERSE_MATRIX = Matrix("inverse", DIMENSION, DIMENSION)
OFFSET = Vector("offset", DIMENSION)
_W, _U = Vector("w", DIMENSION), Vector("u", DIMENSION)
CONSTANT_SOLVE = Kernel("solve", [[_W], [_U]], [Apply(INVERSE_MATRIX, _U)], along=DIMENSION)
AFFINE_INVERSE = Kernel("inverse_gradient", [[_U]], [Apply(INVERSE_MATRIX, _U - OFFSET)], along=DIMENSION)


class PotentialKernels(SmoothKernels):
    def __init__(self, derivation: Derivation) -> None:
        super().__init__(derivation.formula, derivation.domain, derivation.positive)
        self.derivation = derivation
        self.slopes = self.factored_slopes = derivation.gradient

    def _of(self, formula: Formula) -> Self:
        slopes = tidy_all(calculus.gradient(formula.expression, self.variables), self.derivation.positive, self.domain)
        return type(self)(replace(self.derivation, formula=formula, gradient=slopes))

    @cached_property
    def hessian(self) -> Mapping[tuple[int, int], sp.Expr]:
        return self.derivation.hessian

    @cached_property
    def rates(self) -> Sequence[sp.Expr]:
        """Where it is cheap, from the tidied Hessian, in which terms that would cancel in float64 have done so."""
        if self.formula.is_vector or len(self.variables) > _MOST_TIDIED:
            rates = super().rates
            return tidy_all(rates, self.derivation.positive, self.domain) if self.separable else rates
        entry, pairs = self.hessian.get, [*enumerate(self.direction)]
        return [sp.Add(*(entry((max(i, j), min(i, j)), 0) * v for j, v in pairs)) for i, _ in pairs]

    @cached_property
    def has_coordinate_kinks(self) -> bool:
        gradient, variables = sp.Tuple(*self.slopes), set(self.variables)
        switches = [*gradient.atoms(sp.sign), *gradient.atoms(sp.Rel)]
        return self.has_kinks and all(
            len(node.free_symbols & variables) <= 1 and is_elementwise(node, *variables) for node in switches
        )

    @cached_property
    def inverse(self) -> Kernel | None:
        if (inverse := self.derivation.inverse) is None:
            return None
        points = {w: self.stable(image) for w, image in zip(self.variables, inverse.expressions, strict=True)}
        return Kernel(
            "inverse_gradient",
            [self.derivation.dual_variables],
            within_bounds(self.variables, self.domain.conditions),
            along=self.along,
            margins=[*map(self.stable, inverse.conditions), *map(with_slack, self.domain.conditions, self.margins)],
            definitions=points,
        )

    @cached_property
    def nearness(self) -> SmoothKernels | None:
        """A convex function that rises to 0 at the edges in several coordinates, if the domain has any."""
        if not (margins := self.domain.beyond_bounds):
            return None
        total = sp.Add(*(1 / m if (axis := axis_of(m)) is None else Total(1 / m, axis) for m in margins))
        return SmoothKernels(replace(self.formula, expression=-1 / total), Domain())

    @cached_property
    def may_saturate(self) -> bool:
        """Whether theta may round to the end of its range, or otherwise be too coarse to tell points apart."""
        if self.is_quadratic and not self.separable:
            return False  # The point would have the same rounding.
        inverse, theta = self.derivation.inverse, self.derivation.dual_variables
        return inverse is None or not all(is_well_conditioned(image, theta) for image in inverse.expressions)

    @cached_property
    def solve(self) -> Kernel | None:
        rewrite = partial(self.compiled, order=2)
        if self.formula.is_vector:
            (product,), (w,), (u,) = self.regular.rates, self.variables, self.direction
            solution = solve_low_rank(product, u, rewrite)
            is_sound = solution is not None and not low_rank_cancels(product, w, u, self.positive)
            return _solve_kernel(self, solution if is_sound else None)
        variables = frozenset(self.variables)
        if sum(len(symbols_of(slope) & variables) - 1 for slope in self.slopes) > _MOST_COUPLINGS:
            return None
        return _solve_kernel(self, solve_symmetric(self.regular.hessian, self.direction, rewrite))

    @cached_property
    def preconditioner(self) -> Kernel | None:
        """Division by the part of the Hessian that is plainly diagonal."""
        if not self.formula.is_vector or (own := calculus.partial(self.regular.slopes[0], *self.variables)) == 0:
            return None
        scaled = sp.Piecewise((self.stable(1 / own), self.stable(own) > 0), (1, True), evaluate=False)
        return self.vector_kernel("precondition", [self.direction[0] * scaled], self.direction)

    @cached_property
    def interior(self) -> Kernel:
        if self.formula.is_vector:
            return _interior_kernel(self, {self.variables[0]: self.regular.rates[0].xreplace({self.direction[0]: 1})})
        return _interior_kernel(self, {w: self.regular.hessian[i, i] for i, w in enumerate(self.variables)})

    @cached_property
    def conjugate(self) -> Kernel | None:
        if (conjugate := self.derivation.conjugate) is None:
            return None
        return Kernel("conjugate", [self.derivation.dual_variables], [self.stable(conjugate)])

    @cached_property
    def divergence(self) -> Kernel:
        base = self.symbols("u")
        moved = substitution(dict(zip(self.variables, base, strict=True)))
        return Kernel(
            "divergence",
            [self.variables, base],
            [stable_divergence(self.regular.formula, base, self.positive)],
            margins=[*self.margins, *map(moved, self.margins)],
        )

    @cached_property
    def is_quadratic(self) -> bool:
        return not (self.has_kinks or any(rate.has(*self.variables) for rate in self.rates))


class MetricKernels(FormulaKernels):
    def __init__(self, formula: Formula, domain: Domain, matrix: sp.ImmutableMatrix) -> None:
        super().__init__(formula, domain)
        self.matrix = matrix
        self.entries = matrix.applyfunc(self.regularized)
        self.lower = {(i, j): entry for (i, j), entry in self.entries.todok().items() if j <= i}
        variables = set(self.variables)
        self.separable = all(
            i == j and entry.free_symbols & variables <= {self.variables[i]} for (i, j), entry in self.lower.items()
        )

    @cached_property
    def features(self) -> Features:
        return find_features(sp.Tuple(*self.matrix), self.variables)

    @cached_property
    def product(self) -> Kernel:
        rates = self.entries.applyfunc(self.stable) * sp.Matrix(self.direction)
        return self.vector_kernel("metric_product", list(rates), self.direction, margins=self.margins)

    def derivative(self, order: int) -> Kernel:
        """`routine(out, w, v, *vectors)`: the metric times `v`, or the derivative of that along some vectors."""
        return (
            self.product
            if order == 1
            else derivative_kernel(self, tuple(self.entries * sp.Matrix(self.direction)), order)
        )

    @cached_property
    def solve(self) -> Kernel | None:
        return _solve_kernel(self, solve_symmetric(self.lower, self.direction, self.stable))

    @property
    def computed(self) -> Sequence[sp.Expr]:
        return [*self.lower.values()]

    @cached_property
    def interior(self) -> Kernel:
        return _interior_kernel(self, {w: self.entries[i, i] for i, w in enumerate(self.variables)})


def _solve_kernel(kernels: FormulaKernels, solution: Solution | None) -> Kernel | None:
    if solution is None:
        return None
    return kernels.vector_kernel("solve", solution.expressions, kernels.direction, definitions=solution.definitions)


def _interior_kernel(kernels: FormulaKernels, curvatures: Mapping[sp.Symbol, sp.Expr]) -> Kernel:
    """The point itself, or NaN outside the domain and on those of its edges where the metric is infinite."""
    margins = []
    for condition, margin in zip(kernels.domain.conditions, kernels.margins, strict=True):
        curvature = kernels.stable(sp.Add(*(entry for w, entry in curvatures.items() if condition.has(w))))
        if axis_of(curvature) not in (None, axis_of(margin)):
            curvature = Total(curvature, DIMENSION)
        # On the edge this is 0 or, if the curvature is infinite, NaN.
        on_edge = Group(margin) * (1 + sp.Abs(curvature, evaluate=False))
        margins.append(sp.Piecewise((1, sp.Gt(margin, 0, evaluate=False)), (on_edge, True), evaluate=False))
    return kernels.vector_kernel("interior", kernels.variables, margins=margins)
