"""The kernels of a formula. They depend on no parameter's value, so copies of a model share them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Self

import sympy as sp

from flowopt.kernels.kernel import Kernel
from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import Operation, is_elementwise
from flowopt.symbolic.display import fresh_symbols
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.features import Features, excess, find_features, may_regrow
from flowopt.symbolic.formula import DIMENSION, ROWS, Formula
from flowopt.symbolic.functions import Group
from flowopt.symbolic.regular.regularize import regular_margin, regularize
from flowopt.symbolic.regular.ties import at_ties
from flowopt.symbolic.rewrites.stabilize import stabilize
from flowopt.symbolic.trees import symbols_of


class FormulaKernels:
    """What the kernels of any formula share: their variables, their domain and their rewriting."""

    def __init__(self, formula: Formula, domain: Domain, positive: frozenset[sp.Symbol] = frozenset()) -> None:
        self.formula = formula
        self.domain = domain
        self.variables = formula.variables
        self.along = DIMENSION if formula.is_vector else None
        self.positive = positive | {margin for margin in domain.conditions if margin.is_Symbol}

    def stable(self, expression: sp.Expr) -> sp.Expr:
        return stabilize(expression, self.positive)

    def regularized(self, expression: sp.Expr) -> sp.Expr:
        return regularize(expression, frozenset(self.formula.parameters))

    def margin(self, condition: sp.Expr) -> sp.Expr:
        return self.stable(regular_margin(condition, frozenset(self.formula.parameters)))

    def symbols(self, stem: str) -> tuple[sp.Symbol, ...]:
        """Symbols for another point like the variables."""
        formula = self.formula
        taken = {symbol.name for symbol in (*self.variables, *formula.parameters, *formula.columns)}
        return fresh_symbols(stem, self.variables, taken)

    @cached_property
    def has_operations(self) -> bool:
        return bool(self.formula.expression.has(Operation))

    @cached_property
    def direction(self) -> tuple[sp.Symbol, ...]:
        return self.symbols("v")

    @cached_property
    def margins(self) -> list[sp.Expr]:
        return [*map(self.margin, self.domain.conditions)]

    @property
    def computed(self) -> Sequence[sp.Expr]:
        """The formulas that are computed in its place, with any patches around removable singularities."""
        raise NotImplementedError

    @cached_property
    def inside(self) -> Kernel:
        """The point itself, or NaN outside the closure of the domain."""
        return self.vector_kernel("inside", self.variables, margins=self.margins)

    @cached_property
    def interior(self) -> Kernel:
        """The same, but also NaN on the edges where a geometry's metric is infinite."""
        return self.inside

    @cached_property
    def strictly_inside(self) -> Kernel:
        """The same, but NaN on every edge."""
        return self.vector_kernel("inside", self.variables, margins=self.margins, is_strict=True)

    @cached_property
    def features(self) -> Features:
        return find_features(self.formula.expression, self.variables)

    @cached_property
    def survey(self) -> Kernel:
        """`routine(excess, ends, middles, row)`: `features.excess`, with two points in each block."""
        points = [self.symbols(stem) for stem in ("start", "end", "middle", "nudged")]
        # Rows are averaged, and no one of them may be drowned.
        total = excess(self.features, self.variables, points) * (ROWS if self.formula.columns else 1)
        return Kernel("survey", [points[0] + points[1], points[2] + points[3], self.formula.columns], [total])

    def vector_kernel(
        self, name: str, outputs: Sequence[sp.Expr], *others: Sequence[sp.Symbol], **options: object
    ) -> Kernel:
        """A kernel with a result for each coordinate, from the point and from other blocks."""
        return Kernel(name, [self.variables, *others], outputs, along=self.along, **options)  # type: ignore[arg-type]


class SmoothKernels(FormulaKernels):
    """The value and the derivatives of a scalar formula."""

    @cached_property
    def regular(self) -> Self:
        """The same function in the form to compute with, which is not one to show or to solve."""
        expression = self.regularized(self.formula.expression)
        return self if expression == self.formula.expression else self._of(replace(self.formula, expression=expression))

    @property
    def computed(self) -> Sequence[sp.Expr]:
        return [self.regular.formula.expression]

    def _of(self, formula: Formula) -> Self:
        return type(self)(formula, self.domain, self.positive)

    def compiled(self, derivative: sp.Expr, order: int) -> sp.Expr:
        """A derivative of the `regular` form, ready to print."""
        return self.stable(at_ties(derivative, self.formula, order))

    @cached_property
    def slopes(self) -> tuple[sp.Expr, ...]:
        return calculus.gradient(self.formula.expression, self.variables)

    @cached_property
    def hessian(self) -> Mapping[tuple[int, int], sp.Expr]:
        """The non-zeros of the lower triangle, for named variables."""
        return calculus.jacobian(self.slopes, self.variables, lower=True)

    @cached_property
    def rates(self) -> Sequence[sp.Expr]:
        """The Hessian times `direction`."""
        motion = dict(zip(self.variables, self.direction, strict=True))
        return calculus.directionals(self.slopes, motion)

    @cached_property
    def value(self) -> Kernel:
        return Kernel("value", [self.variables], [self.stable(self.regular.formula.expression)], margins=self.margins)

    @cached_property
    def gradient(self) -> Kernel:
        slopes = [self.compiled(slope, 1) for slope in self.regular.factored_slopes]
        return self.vector_kernel("gradient", slopes, margins=self.margins)

    @cached_property
    def factored_slopes(self) -> Sequence[sp.Expr]:
        """SymPy spreads the 2 over 2*(x - y), and the rounding of that swamps a gentle pull along x = y."""
        variables = frozenset(self.variables)

        def is_square(factor: sp.Expr) -> bool:
            own = symbols_of(factor) & variables
            return bool(factor.is_Pow and factor.exp == 2 and len(own) > 1 and factor.base.is_polynomial(*own))

        terms = [sp.Mul.make_args(term) for term in sp.Add.make_args(self.formula.expression)]
        if not any(is_square(factor) for term in terms for factor in term):
            return self.slopes
        grouped = (sp.Mul(*(Group(f.base) ** 2 if is_square(f) else f for f in term)) for term in terms)
        return calculus.gradient(sp.Add(*grouped), self.variables)

    @cached_property
    def product(self) -> Kernel:
        rates = [self.compiled(rate, 2) for rate in self.regular.rates]
        return self.vector_kernel("hessian_product", rates, self.direction)

    def derivative(self, order: int) -> Kernel:
        """`routine(out, w, *vectors)`: the derivative of the gradient along so many vectors."""
        if order < 2:
            return self.product if order else self.gradient
        return derivative_kernel(self, tuple(self.regular.rates), order)

    @cached_property
    def separable(self) -> bool:
        if self.formula.is_vector:
            return is_elementwise(self.slopes[0], *self.variables)
        variables = set(self.variables)
        return all(
            slope.free_symbols & variables <= {own} for slope, own in zip(self.slopes, self.variables, strict=True)
        )

    @cached_property
    def has_kinks(self) -> bool:
        return any(slope.has(sp.sign, sp.Piecewise) for slope in self.slopes)

    @cached_property
    def may_regrow(self) -> list[bool]:
        return may_regrow(self.slopes, self.variables)


class OperatorKernels(SmoothKernels):
    """A field takes the gradient's place, and its Jacobian the Hessian's."""

    def __init__(self, formula: Formula, domain: Domain, positive: frozenset[sp.Symbol] = frozenset()) -> None:
        super().__init__(formula, domain, positive)
        self.slopes = self.factored_slopes = formula.field
        if not formula.has_value:
            self.value = Kernel("value", [self.variables], [sp.nan])

    @cached_property
    def regular(self) -> Self:
        expression, *field = map(self.regularized, (self.formula.expression, *self.formula.field))
        formula = replace(self.formula, expression=expression, field=tuple(field))
        return self if formula == self.formula else self._of(formula)

    @property
    def computed(self) -> Sequence[sp.Expr]:
        return self.regular.slopes


class RowKernels(SmoothKernels):
    """Each is `routine(out, w, u, row)`, where the last block holds the formula's `columns`."""

    @cached_property
    def value(self) -> Kernel:
        inputs = [self.variables, (), self.formula.columns]
        return Kernel("value", inputs, [self.stable(self.regular.formula.expression)], margins=self.margins)

    def vector_kernel(
        self, name: str, outputs: Sequence[sp.Expr], *others: Sequence[sp.Symbol], **options: object
    ) -> Kernel:
        return super().vector_kernel(name, outputs, *others or [()], self.formula.columns, **options)


@lru_cache(maxsize=64)
def derivative_kernel(kernels: FormulaKernels, rates: Sequence[sp.Expr], order: int) -> Kernel:
    """The derivative of a matrix's product with `direction`, along `order - 1` more vectors."""
    vectors = [kernels.symbols("u" * k) for k in range(1, order)]
    for vector in vectors:
        rates = calculus.directionals(rates, dict(zip(kernels.variables, vector, strict=True)))
    return kernels.vector_kernel("derivative", [*map(kernels.stable, rates)], kernels.direction, *vectors)
