"""All that follows from a potential's formula: its gradient, the gradient's inverse, and its conjugate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import Axis, Matrix, Operation
from flowopt.symbolic.display import fresh_symbols
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.domains.convexity import potential_domain
from flowopt.symbolic.domains.domain import Domain, EmptyDomainError
from flowopt.symbolic.domains.sampling import sample_points
from flowopt.symbolic.formula import Formula, Values
from flowopt.symbolic.inverse.accuracy import keeps_its_digits
from flowopt.symbolic.inverse.components import Component, Family, Inverse, components_of, families
from flowopt.symbolic.inverse.conjugate import find_conjugate
from flowopt.symbolic.inverse.quadratic import InMatrices, in_matrices, is_symmetric
from flowopt.symbolic.inverse.search import accept_inverse, find_inverse
from flowopt.symbolic.inverse.verification import FEW_ELEMENTS, Verifier, few_elements
from flowopt.symbolic.selections import Selection
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.tidying.tidy import tidy_all

__all__ = ["Derivation", "Inverse", "derive", "dual_variables"]

_SAMPLES = 40


@dataclass(frozen=True)
class Derivation:
    """The expressions of a potential. Two are equal if they can share their kernels."""

    formula: Formula
    domain: Domain
    # The parameters whose present values are all positive, which the expressions may rely on.
    positive: frozenset[sp.Symbol]
    dual_variables: tuple[sp.Symbol, ...]
    gradient: tuple[sp.Expr, ...]
    # A verified closed form of the inverse gradient, or None.
    closed_form: Inverse | None
    # Whether float64 can evaluate it. If not, the numerical inverse does better.
    is_accurate: bool
    # Other expressions in the parameters that are relied on to be non-negative.
    assumed: frozenset[sp.Expr]
    symmetric: frozenset[Matrix]
    _verifiers: _Verifiers = field(compare=False, repr=False)

    @classmethod
    def given(cls, formula: Formula, domain: Domain, positive: frozenset[sp.Symbol], gradient: tuple[sp.Expr]) -> Self:
        """That of a potential which is made of others, and takes its inverse from them."""
        verifiers = _Verifiers(formula, {}, domain)
        return cls(formula, domain, positive, dual_variables(formula), gradient, *_Found(), frozenset(), verifiers)

    @property
    def inverse(self) -> Inverse | None:
        """The inverse gradient to compile, if there is one."""
        return self.closed_form if self.is_accurate else None

    @property
    def conjugate(self) -> sp.Expr | None:
        """The convex conjugate to compile, in the dual variables. It is valid where `inverse` is."""
        conjugate, is_accurate = self._conjugate
        return conjugate if self.is_accurate and is_accurate else None

    @property
    def shown_inverse(self) -> tuple[sp.Expr, ...] | sp.MatrixExpr | None:
        """For display: the closed form's expressions, or for a quadratic form a SymPy matrix expression."""
        if self.closed_form is not None:
            return self.closed_form.expressions
        return None if self._quadratic is None else self._quadratic.inverse

    @property
    def shown_conjugate(self) -> sp.Expr | None:
        """For display, like `shown_inverse`."""
        if self.closed_form is not None:
            return self._conjugate[0]
        return None if self._quadratic is None else self._quadratic.conjugate

    @cached_property
    def hessian(self) -> dict[tuple[int, int], sp.Expr]:
        """The non-zero entries of the lower triangle by (row, column), for named variables."""
        entries = calculus.jacobian(self.gradient, self.formula.variables, lower=True)
        tidied = zip(entries, tidy_all(entries.values(), self.positive, self.domain), strict=True)
        return {position: entry for position, entry in tidied if entry != 0}

    @cached_property
    def _quadratic(self) -> InMatrices | None:
        if self.formula.expression.has(Selection, Operation):
            return None
        return in_matrices(self.formula, self.gradient[0], self.dual_variables[0], self.symmetric)

    @cached_property
    def _conjugate(self) -> tuple[sp.Expr | None, bool]:
        """The closed form, and whether float64 can evaluate it."""
        if self.closed_form is None:
            return None, False
        primal = dict(zip(self.formula.variables, self.closed_form.expressions, strict=True))
        components = _components(self.formula, self.gradient, self.domain.conditions)
        terms, all_accurate = [], True
        for family in families(
            components, lambda component: [component.potential, *map(primal.get, component.variables)]
        ):
            component = family.first
            signs = Signs([*self.positive, *self.assumed, *component.conditions, *self.closed_form.conditions])
            conjugate, is_accurate = find_conjugate(
                self._verifiers.of(component), tuple(primal[w] for w in component.variables), signs, self.positive
            )
            if conjugate is None:
                return None, False
            all_accurate &= is_accurate
            terms += [term for _, (term,) in family.copies([conjugate])]
        return sp.Add(*terms), all_accurate


def dual_variables(formula: Formula) -> tuple[sp.Symbol, ...]:
    """The symbols of the dual point, which clash with none of the formula's."""
    return fresh_symbols("theta", formula.variables, formula.parameters)


def derive(
    formula: Formula, values: Values, narrow: Any = None, inverse: Sequence[sp.Expr] | None = None
) -> Derivation:
    """Derives a potential's expressions. For new values it returns the same ones, if they still hold.

    Parameters
    ----------
    formula, values
        The potential and the values of its parameters.
    narrow
        The user's `domain=`.
    inverse : sequence of sympy.Expr, optional
        The user's own inverse gradient, in `dual_variables(formula)`.

    Raises
    ------
    FormulaError
        If the potential is not strictly convex, or `inverse` is wrong.
    """
    domain = potential_domain(formula, values, narrow)
    positive = frozenset(
        p for p in formula.parameters if not isinstance(p, Matrix | Axis) and np.all(np.greater(values[p], 0))
    )
    gradient = _gradient(formula, positive, domain.conditions)
    verifiers = _Verifiers(formula, values, domain)
    if inverse is None:
        found = _derived(formula, _families(formula, gradient, domain.conditions), verifiers, values, positive)
    else:
        found = _Found(_given(formula, gradient, tuple(inverse), verifiers, values))
    symmetric = frozenset(p for p in formula.parameters if isinstance(p, Matrix) and is_symmetric(values[p]))
    return Derivation(formula, domain, positive, dual_variables(formula), gradient, *found, symmetric, verifiers)


class _Found(NamedTuple):
    closed_form: Inverse | None = None
    is_accurate: bool = True
    assumed: frozenset[sp.Expr] = frozenset()


class _Verifiers:
    """Sample points of the whole domain, from which each component takes its own coordinates."""

    def __init__(self, formula: Formula, values: Values, domain: Domain) -> None:
        self.formula, self.values, self.domain = formula, few_elements(values), domain

    @cached_property
    def _points(self) -> np.ndarray:
        return sample_points(self.formula, self.values, self.domain, _SAMPLES, FEW_ELEMENTS)

    def of(self, component: Component) -> Verifier:
        columns = slice(None) if self.formula.is_vector else [*map(self.formula.variables.index, component.variables)]
        return Verifier(component, Chart(component.variables, self.values, FEW_ELEMENTS), self._points[:, columns])


@lru_cache(maxsize=256)
def _gradient(formula: Formula, positive: frozenset[sp.Symbol], conditions: tuple[sp.Expr, ...]) -> tuple[sp.Expr, ...]:
    return tidy_all(calculus.gradient(formula.expression, formula.variables), positive, Domain(conditions))


def _components(formula: Formula, gradient: tuple[sp.Expr, ...], conditions: tuple[sp.Expr, ...]) -> list[Component]:
    return components_of(formula, dual_variables(formula), gradient, conditions)


@lru_cache(maxsize=256)
def _families(formula: Formula, gradient: tuple[sp.Expr, ...], conditions: tuple[sp.Expr, ...]) -> list[Family]:
    return families(_components(formula, gradient, conditions), lambda component: component.gradient)


def _derived(
    formula: Formula, shapes: list[Family], verifiers: _Verifiers, values: Values, positive: frozenset[sp.Symbol]
) -> _Found:
    # A constant matrix is factored, not inverted in a formula.
    if any(isinstance(symbol, Matrix) for symbol in values) or formula.expression.has(Operation):
        return _Found()
    found, is_accurate, assumed = [], True, set()
    for family in shapes:
        try:
            verifier = verifiers.of(family.first)
        except EmptyDomainError:
            # With only a few elements of its arrays, a coupled domain can be empty.
            return _Found()
        if len(verifier.points) < 2:
            return _Found()  # The gradient overflows at the samples, so nothing could be verified.
        inverse, facts = find_inverse(verifier, values)
        if inverse is None:
            return _Found()
        found.append((family, inverse))
        is_accurate = is_accurate and keeps_its_digits(inverse.expressions, verifier, positive, near=verifier.points)
        assumed |= {span.sign * expression for expression, span in facts.items() if span.sign}
    return _Found(_assembled(formula, found), is_accurate, frozenset(assumed))


def _given(
    formula: Formula,
    gradient: tuple[sp.Expr, ...],
    expressions: tuple[sp.Expr, ...],
    verifiers: _Verifiers,
    values: Values,
) -> Inverse:
    if len(expressions) != len(formula.variables):
        raise FormulaError(
            f"inverse_gradient= needs one formula for each of {', '.join(map(str, formula.variables))}, "
            f"but has {len(expressions)}."
        )
    primal, duals = dict(zip(formula.variables, expressions, strict=True)), dual_variables(formula)
    components = _components(formula, gradient, verifiers.domain.conditions)
    if any(
        primal[w].free_symbols & {*duals} - {*component.duals} for component in components for w in component.variables
    ):
        components = [Component(formula.variables, duals, gradient, verifiers.domain.conditions, formula.expression)]
    found = []
    for family in families(components, lambda component: [*component.gradient, *map(primal.get, component.variables)]):
        own = tuple(primal[w] for w in family.first.variables)
        found.append((family, accept_inverse(own, verifiers.of(family.first), verifiers.domain, values)))
    return _assembled(formula, found)


def _assembled(formula: Formula, found: list[tuple[Family, Inverse]]) -> Inverse:
    primal: dict[sp.Symbol, sp.Expr] = {}
    conditions: list[sp.Expr] = []
    for family, inverse in found:
        for component, parts in family.copies((*inverse.expressions, *inverse.conditions)):
            primal.update(zip(component.variables, parts, strict=False))
            conditions += parts[len(component.variables) :]
    return Inverse(tuple(primal[variable] for variable in formula.variables), tuple(conditions))
