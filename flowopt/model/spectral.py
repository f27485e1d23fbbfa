"""Potentials of a symmetric matrix: a scalar potential, summed over its eigenvalues.

With the eigenvectors as the rows of Q, the gradient and its inverse apply the scalar ones between Q.T and Q, and the
Hessian multiplies Q V Q.T by the divided differences of the scalar gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import sympy as sp
from numpy.polynomial.legendre import leggauss

from flowopt.errors import FormulaError
from flowopt.kernels.blocks import Layout
from flowopt.kernels.graph import COORDINATES, Argument, Graph, Name, Place
from flowopt.kernels.kernel import Kernel
from flowopt.kernels.program import Program
from flowopt.kernels.routine import Routine
from flowopt.kernels.schedule import Output
from flowopt.kernels.translation import Translation
from flowopt.model.constrained import restrict
from flowopt.model.constraints import Affine, Ball, Constraint, Sublevel
from flowopt.model.geometry_kernels import PotentialKernels
from flowopt.model.intersections import equalities_of
from flowopt.model.potential import Potential
from flowopt.model.routines import PotentialRoutines
from flowopt.model.typeset import equation
from flowopt.solvers.convex import Extent
from flowopt.solvers.search import EPSILON
from flowopt.symbolic.arrays import UNIT, Apply, ApplyTransposed, Axis, Grid, Largest, Total, Vector
from flowopt.symbolic.derivation import Derivation
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.domains.separation import summand
from flowopt.symbolic.formula import DIMENSION, Block, Formula, Values
from flowopt.symbolic.functions import Group, IfPositive
from flowopt.symbolic.operations import Eigenvalues, Eigenvectors, MatrixProduct, square_product
from flowopt.symbolic.selections import block_selection, completed, packed_vector, symmetric_part
from flowopt.symbolic.trees import substitution

_N = Axis("n_X")
_SQUARE = Grid.of(_N, _N)
# The ends of the scalar domain.
_LOW, _HIGH = (sp.Symbol(name, real=True) for name in ("<low>", "<high>"))
_SPECTRUM, _SHIFT = Vector("<spectrum>", _N), Vector("<shift>", _N)
# The rounding of an eigenvalue, relative to the largest and for each row of the matrix.
_SLACK = 4 * EPSILON


class SpectralKernels(PotentialKernels):
    def __init__(self, scalar: PotentialKernels, n: int) -> None:
        block = Block("X", 0, (n, n))
        self.scalar, w = scalar, packed_vector([block])
        self.selections = block_selection(block, _SQUARE), symmetric_part([block])
        spectrum = self._spectrum(w)
        on_spectrum = substitution({scalar.variables[0]: spectrum})
        expression = Total(on_spectrum(scalar.formula.expression), _N)
        formula = Formula(expression, (w,), scalar.formula.parameters, blocks=(block,))
        conditions, closed = (tuple(map(on_spectrum, own)) for own in (scalar.domain.conditions, scalar.domain.closed))
        gradient = (self.composed(w, on_spectrum(scalar.slopes[0])),)
        domain = Domain(conditions, (w,), frozenset(closed))
        super().__init__(Derivation.given(formula, domain, scalar.derivation.positive, gradient))
        self.regular, self.may_saturate, self.has_kinks = self, scalar.may_saturate, scalar.has_kinks
        self.is_quadratic, self.nearness, self.preconditioner = scalar.is_quadratic, None, None

    def _spectrum(self, x: sp.Expr) -> sp.Expr:
        return Eigenvalues(Apply(self.selections[0], x), _N)

    def _basis(self, x: sp.Expr) -> sp.Expr:
        return Eigenvectors(Apply(self.selections[0], x), _N)

    def _point(self, matrix: sp.Expr) -> sp.Expr:
        """Exactly symmetric, whatever the order of its sums."""
        return Apply(self.selections[1], ApplyTransposed(self.selections[0], matrix))

    def composed(self, x: sp.Expr, spectrum: sp.Expr) -> sp.Expr:
        """The matrix with the eigenvectors of x and these eigenvalues."""
        return self._point(square_product(_N, (self._basis(x), True), (_down(spectrum) * self._basis(x), False)))

    def _settled(self, x: sp.Expr, share: int = 0) -> sp.Expr:
        """The eigenvalues. Those that only rounding has put past an edge are on it, or a `share` of rounding inside."""
        spectrum = self._spectrum(x)
        slack = Group(_SLACK * _N * Largest(sp.Abs(spectrum), _N))
        for side, end in ((1, _LOW), (-1, _HIGH)):
            gap = Group(side * (spectrum - end))
            spectrum = IfPositive(gap, spectrum, IfPositive(gap + slack, end + side * share * slack, spectrum))
        return spectrum

    def _of_scalar(self, kernel: Kernel, *arguments: sp.Expr) -> sp.Expr:
        """One of the scalar potential's kernels, at some arrays."""
        symbols = [symbol for own in kernel.inputs for symbol in own]
        expression = kernel.outputs[0]
        for symbol, meaning in reversed([*kernel.definitions.items()]):
            expression = substitution({symbol: meaning})(expression)
        return substitution(dict(zip(symbols, arguments, strict=True)))(expression)

    def _differences(self, spectrum: sp.Expr) -> sp.Expr:
        """The mean of the scalar Hessian between each two eigenvalues: by a quotient, unless that would cancel."""
        slope, bend = self._of_scalar(self.scalar.gradient, spectrum), self._bend(spectrum)
        size = Group(sp.Abs(slope, evaluate=False) + sp.Abs(spectrum, evaluate=False) * bend)
        rise, gap = (Group(_down(Group(x)) - _across(Group(x))) for x in (slope, spectrum))
        places, weights = leggauss(3)
        between = (Group(_across(spectrum) + (1 + place) / 2 * gap) for place in places)
        mean = sp.Add(*(weight / 2 * self._bend(x) for weight, x in zip(weights, between, strict=True)))
        return IfPositive(1000 * sp.Abs(rise, evaluate=False) - _down(size) - _across(size), rise / gap, mean)

    def _bend(self, x: sp.Expr) -> sp.Expr:
        return Group(self._of_scalar(self.scalar.product, x, sp.S.One))

    def _inverse_differences(self, slopes: sp.Expr, spectrum: sp.Expr) -> sp.Expr:
        """The reciprocals of `_differences`, from slopes that are known even where the eigenvalues underflow."""
        give = Group(1 / self._bend(spectrum))
        size = Group(sp.Abs(spectrum, evaluate=False) + sp.Abs(slopes, evaluate=False) * give)
        rise, gap = (Group(_down(Group(x)) - _across(Group(x))) for x in (spectrum, slopes))
        mean = (_down(give) + _across(give)) / 2
        return IfPositive(100_000 * sp.Abs(rise, evaluate=False) - _down(size) - _across(size), rise / gap, mean)

    def _scaled(self, factors: sp.Expr) -> sp.Expr:
        """`direction`, with its entries in the eigenbasis multiplied by some factors."""
        basis, v = self._basis(*self.variables), Apply(self.selections[0], *self.direction)
        inner = factors * square_product(_N, (basis, False), (v, False), (basis, True))
        return ApplyTransposed(self.selections[0], square_product(_N, (basis, True), (inner, False), (basis, False)))

    @cached_property
    def margins(self) -> list[sp.Expr]:
        return [*map(substitution({self.scalar.variables[0]: self._settled(*self.variables)}), self.scalar.margins)]

    @cached_property
    def rates(self) -> Sequence[sp.Expr]:
        return [self._scaled(self._differences(self._settled(*self.variables)))]

    @cached_property
    def value(self) -> Kernel:
        terms = self._of_scalar(self.scalar.value, self._settled(*self.variables))
        return Kernel("value", [self.variables], [Total(terms, _N)], margins=self.margins)

    @cached_property
    def gradient(self) -> Kernel:
        slopes = self._of_scalar(self.scalar.gradient, self._settled(*self.variables))
        return self.vector_kernel("gradient", [self.composed(self.variables[0], slopes)], margins=self.margins)

    @cached_property
    def product(self) -> Kernel:
        return self.vector_kernel("hessian_product", self.rates, self.direction)

    @cached_property
    def solve(self) -> Kernel:
        image = self._scaled(1 / self._differences(self._settled(self.variables[0], share=1)))
        return self.vector_kernel("solve", [image], self.direction)

    @cached_property
    def root(self) -> Kernel:
        image = self._scaled(sp.sqrt(self._differences(self._settled(self.variables[0], share=1))))
        return self.vector_kernel("root", [Apply(self.selections[1], image)], self.direction)

    @cached_property
    def interior(self) -> Kernel:
        return self.inside if self.scalar.domain.closed else self.strictly_inside

    @cached_property
    def divergence(self) -> Kernel:
        """The scalar divergences of all pairs of eigenvalues, weighted by their vectors' squared cosines."""
        (a,), (b,) = self.variables, self.symbols("u")
        cosines = square_product(_N, (self._basis(a), False), (self._basis(b), True))
        terms = self._of_scalar(self.scalar.divergence, _down(self._settled(a)), _across(self._settled(b)))
        margins = [*self.margins, *map(substitution({a: b}), self.margins)]
        return Kernel("divergence", [[a], [b]], [Total(cosines**2 * terms, _SQUARE)], margins=margins)

    @cached_property
    def mirror(self) -> Program:
        """`routine(w, theta)`, from one on the eigenvalues."""
        return self._of_theta([self.composed(self.variables[0], _SPECTRUM)])

    @cached_property
    def projected_mirror(self) -> Program:
        """The same from one that projects them. Theta loses their multipliers."""
        (theta,) = self.variables
        return self._of_theta([self.composed(theta, _SPECTRUM), theta + self.composed(theta, _SHIFT)])

    @cached_property
    def conjugate_product(self) -> Program:
        """`routine(out, theta, u)`, from the scalar inverse."""
        image = self._scaled(self._inverse_differences(self._spectrum(*self.variables), _SPECTRUM))
        return self._of_theta([Apply(self.selections[1], image)])

    def _of_theta(self, results: Sequence[sp.Expr]) -> Program:
        """A program for formulas in theta, in `direction`, and in what a scalar routine makes of theta's spectrum."""
        graph, (theta,), axis = Graph(), self.variables, Name("", _N)
        known = {x: graph.read(Place(k), COORDINATES) for k, x in enumerate((theta, *self.direction), start=1)}
        before = Translation(graph, "", known)(self._spectrum(theta))
        points, after = graph.call("scalar", Argument(np.nan, True, axis), Argument(before, True, axis))
        translate = Translation(graph, "", known | {_SPECTRUM: points, _SHIFT: after - before})
        return Program([Output(Place(k), translate(result), COORDINATES) for k, result in enumerate(results)])


def _down(vector: sp.Expr) -> sp.Expr:
    """The matrix whose row i is all element i."""
    return MatrixProduct(vector, 1, _N, UNIT, _N, 0, 0)


def _across(vector: sp.Expr) -> sp.Expr:
    return MatrixProduct(1, vector, _N, UNIT, _N, 0, 0)


class SpectralRoutines(PotentialRoutines):
    kernels: SpectralKernels
    in_lanes = False

    def __init__(self, kernels: SpectralKernels, values: Values, of_spectrum: PotentialRoutines) -> None:
        super().__init__(kernels, values)
        self._of_spectrum, self._n = of_spectrum, values[_N]

    def preconditioner(self, layout: Layout) -> Routine:
        return self.solve(layout)

    @property
    def has_closed_inverse(self) -> bool:
        return self._of_spectrum.has_closed_inverse

    @property
    def mirror_map(self) -> SpectralRoutines:
        return self

    def root(self, layout: Layout) -> Routine:
        return self.kernels.root.bind(self.values, layout)

    def inverse(self, layout: Layout) -> Routine:
        return self.lifted(self.kernels.mirror, self._of_spectrum.inverse, layout)

    def conjugate_product(self, layout: Layout) -> Routine:
        return self.lifted(self.kernels.conjugate_product, self._of_spectrum.inverse, layout)

    def lifted(self, program: Program, bind: Callable[[Layout], Routine], layout: Layout) -> Routine:
        scalar = bind(Layout(self._n, layout.stride))
        return program.bind({"": self.values}, layout, lambda _: scalar)

    def extent(self, d: int) -> Extent:
        centre = self._of_spectrum.extent(self._n).centre[0] * np.eye(self._n).ravel()
        return Extent(np.full(d, -np.inf), np.full(d, np.inf), centre)


class SpectralPotential(Potential):
    """Its state is a potential in one named variable, and the side of the matrix."""

    _routines: SpectralRoutines

    def _set_state(self, state: tuple[Any, ...]) -> None:
        self._given = scalar, n = state
        (x,), w = scalar._formula.variables, Vector(scalar._formula.variables[0].name, DIMENSION)
        formula, values, narrow, inverse = scalar._state()
        each, duals = substitution({x: w}), scalar.kernels.derivation.dual_variables
        terms = Total(each(formula.expression), DIMENSION)
        summed = replace(formula, expression=terms, variables=(w,), assumed=tuple(map(each, formula.assumed)))
        inverse = inverse and (inverse[0].xreplace({duals[0]: Vector(duals[0].name, DIMENSION)}),)
        self._of_spectrum = Potential._from_state(summed, values, narrow, inverse)
        kernels, (low, high) = _kernels(scalar.kernels, n), scalar.bounds(1)
        lengths = {DIMENSION: n * n, _N: n, _SQUARE: n * n, _LOW: float(low[0]), _HIGH: float(high[0])}
        values = completed({**values, **lengths, **dict.fromkeys(kernels.selections)})
        self._adopt(SpectralRoutines(kernels, values, self._of_spectrum._routines), kernels.domain)
        self._symmetric = kernels.formula.blocks

    def with_params(self, /, **params: Any) -> Potential:
        return self._from_state(self._given[0].with_params(**params), self._given[1])

    def _direct_mirror(self, parts: Sequence[Constraint]) -> Callable[[Layout], Routine] | None:
        """A fixed trace, the Frobenius norm and the potential itself depend on the eigenvalues alone."""
        n, routines, own = self._given[1], self._routines, parts[0]
        rows, target = equalities_of(parts, n * n)
        row = rows.T @ np.ones(1) if len(target) == 1 else np.zeros(n * n)
        if row[0] and (row == row[0] * np.eye(n).ravel()).all():
            own = Affine(np.ones(n), target[0] / row[0])
        elif not (isinstance(own, Sublevel) or (isinstance(own, Ball) and own.p == 2)):
            return None
        space = restrict(self._of_spectrum, own, n)
        return lambda layout: routines.lifted(routines.kernels.projected_mirror, space.mirror, layout)

    def _leave_edges(self, rows: np.ndarray) -> None:
        n, (low, high) = self._given[1], self._given[0].bounds(1)
        if not (is_stuck := ~np.isfinite(self._gradients_at(rows)).all(axis=1)).any():
            return
        for k in np.flatnonzero(is_stuck & np.isfinite(self._values_at(rows))):
            spectrum, basis = np.linalg.eigh(rows[k].reshape(n, n))
            rounding = _SLACK * n * np.abs(spectrum).max()
            shift = basis * (spectrum.clip(low + rounding, high - rounding) - spectrum) @ basis.T
            rows[k] += ((shift + shift.T) / 2).ravel()

    def _describe(self) -> list[str]:
        scalar = self._given[0].symbolic
        return [
            r"\Psi(X) &= \sum_i \psi(\lambda_i(X))",
            equation(r"\psi", scalar.variables, scalar.value),
            equation(r"\psi'", scalar.variables, scalar.gradient),
            equation(r"(\psi')^{-1}", scalar.dual_variables, scalar.inverse_gradient),
        ]


def spectral_potential(scalar: Potential, n: Any) -> Potential:
    if isinstance(n, bool) or not (isinstance(n, int | np.integer) and n >= 1):
        raise ValueError(f"n is the side of the matrix, and must be a whole number from 1, not {n!r}.")
    if (formula := scalar._formula).is_vector and DIMENSION not in scalar._values:
        # A sum over a vector stands for its term.
        x = sp.Symbol(formula.variables[0].name, real=True)
        term, each = summand(formula.expression, *formula.variables), substitution({formula.variables[0]: x})
        if term is not None and not each(term).has(DIMENSION):
            single = replace(formula, expression=each(term), variables=(x,), assumed=tuple(map(each, formula.assumed)))
            scalar = Potential._from_state(single, scalar._values, scalar._state()[2], None)
    if scalar._formula.is_vector or len(scalar.variables) > 1 or any(map(np.ndim, scalar.params.values())):
        raise FormulaError(
            f"A spectral potential needs a formula in one variable, such as 'x*log(x) - x', not {scalar!r}. "
            "Give any other names as numbers in params=."
        )
    return SpectralPotential._from_state(scalar, int(n))


_kernels = lru_cache(maxsize=64)(SpectralKernels)
