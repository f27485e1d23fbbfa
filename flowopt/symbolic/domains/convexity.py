"""The domain of a potential: the connected piece on which it is strictly convex."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import Matrix, Total, axis_of, is_elementwise, outer_contractions
from flowopt.symbolic.calculus import second_partial
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.domains.composition import is_proved_convex
from flowopt.symbolic.domains.counterexamples import CounterexampleSearch
from flowopt.symbolic.domains.curvature import ScaledHessian
from flowopt.symbolic.domains.domain import Domain, EmptyDomainError, read_domain
from flowopt.symbolic.domains.pieces import hole, pieces
from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.domains.requirements import requirements
from flowopt.symbolic.domains.sampling import Sampler
from flowopt.symbolic.domains.separation import independent_parts, summand
from flowopt.symbolic.domains.zeros import inner_arguments, sign_factors, switches, vanishing_factors
from flowopt.symbolic.evaluate import axis_lengths
from flowopt.symbolic.formula import DIMENSION, Formula, Values
from flowopt.symbolic.selections import Selection
from flowopt.symbolic.trees import find

# A vector form with no array to fix its dimension must be convex in the first, or if it uses its length, in any.
_TRIAL_DIMENSIONS = (2, 5, 100)


def potential_domain(formula: Formula, values: Values, narrow: Any = None) -> Domain:
    """The connected piece of a potential's natural domain on which it is strictly convex.

    Of several such pieces it takes that where denominators and factors are positive as they are written. Sign
    rules prove the usual potentials convex. The others are searched for a counterexample, which is no proof.

    Parameters
    ----------
    formula, values, narrow
        As for `read_domain`.

    Raises
    ------
    FormulaError
        If there is no such piece. The message gives a point that shows it.
    """
    expression = formula.expression
    is_free = formula.is_vector and DIMENSION not in axis_lengths(values)
    errors = []
    for d in (
        _TRIAL_DIMENSIONS
        if is_free and (_uses_length(expression) or expression.has(Selection))
        else _TRIAL_DIMENSIONS[:1]
    ):
        try:
            return _domain_in(formula, values, narrow, d)
        except FormulaError as error:
            errors.append(error)
    raise errors[0]


def _domain_in(formula: Formula, values: Values, narrow: Any, d: int) -> Domain:
    try:
        natural = read_domain(formula, values, narrow, positive_bases=True)
        separators = _separators(formula, natural)
        conditions: list[sp.Expr] = []
        links = (*natural.conditions, *separators)
        for part, variables, own in independent_parts(formula.expression, formula.variables, links):
            domain = Domain(tuple(c for c in natural.conditions if c in own), variables, natural.closed, values)
            with np.errstate(all="ignore"):
                conditions += _convex_piece(part, domain, [s for s in separators if s in own], d).conditions
    except EmptyDomainError as error:
        raise FormulaError(f"The potential is not strictly convex anywhere. {error}") from None
    return Domain(tuple(conditions), formula.variables, natural.closed - {*separators}, values)


def require_convex(formula: Formula, domain: Domain, d: int) -> None:
    """Raise unless a vector form, which `potential_domain` has passed in some dimension, is strictly convex in d."""
    expression, (variable,) = formula.expression, formula.variables
    dimensions = [d]
    if not _uses_length(expression, *domain.conditions):
        is_separable = summand(expression, variable) is not None and all(
            is_elementwise(condition, variable) for condition in domain.conditions
        )
        parts, ranges = (expression, *(-condition for condition in domain.conditions)), _ranges(domain)
        if d == _TRIAL_DIMENSIONS[0] or is_separable or all(is_proved_convex(e, [variable], ranges) for e in parts):
            return
        # The search is more thorough in few dimensions, and what it finds there persists in more.
        dimensions = sorted({d, min(d, _TRIAL_DIMENSIONS[1])})
    for dimension in dimensions:
        region = Sampler(Chart(formula.variables, domain.values, dimension), domain)
        with np.errstate(all="ignore"):
            for counterexample in _counterexamples(expression, region, _separators(formula, domain)):
                raise FormulaError(
                    f"The potential is not strictly convex in {d} dimensions: {counterexample}. Use fewer or more "
                    "coordinates, weigh its terms by len(w), or add a strictly convex term."
                )


@np.errstate(all="ignore")
def require_above_tangents(formula: Formula, values: Values, a: np.ndarray, b: np.ndarray) -> None:
    """Raise if high precision shows a potential at points a (n, d) to be below its tangents at the points b."""
    expression, chart = formula.expression, Chart(formula.variables, values, a.shape[1])
    curvature = ScaledHessian(expression, chart)

    def shares(pairs: Any, digits: int | None) -> np.ndarray:
        moves = chart.table(chart.variables, a[pairs], digits) - b[pairs]
        at = curvature.moving(np.stack([a[pairs], b[pairs]]), moves, digits)
        divergences = at(expression)[0] - at(expression)[1] - at(curvature.slope)[1]
        return (divergences / ((at.size(expression) + at.size(curvature.slope)).sum(axis=0) + 1e-300)).astype(float)

    worst = shares(slice(None), None).argsort()[:4]
    # Branches with decimal constants meet only to the rounding of those.
    for k in worst[shares(worst, 100) < (-1e-12 if expression.has(sp.Piecewise) else -1e-50)]:
        raise FormulaError(
            f"The potential is not convex: its divergence of {chart.describe(a[k])} from {chart.describe(b[k])} "
            "is negative. Add a strictly convex term, or keep to a part where it is convex with domain=."
        )


def _uses_length(*expressions: sp.Expr) -> bool:
    """Whether the dimension is a number in them, as in a mean."""
    return bool(find(sp.Tuple(*expressions), lambda node: DIMENSION in node.args and not isinstance(node, Total)))


def _separators(formula: Formula, domain: Domain) -> list[sp.Expr]:
    """Expressions whose zeros may cut the domain: denominators, and the factors of conditions."""
    ranges = Ranges(domain.values)
    found = [factor for condition in domain.conditions for factor in sign_factors(condition)]
    for need in requirements(formula):
        if need.relation != ">=" or (need.exponent is not None and ranges(need.exponent)[0] < 0):
            found += vanishing_factors(need.expression)
    known = _edges(domain)
    ranges = _ranges(domain)
    separators: dict[sp.Expr, None] = {}
    for separator in found:
        is_new = (
            separator not in known
            and -separator not in separators
            and not separator.free_symbols.isdisjoint(formula.variables)
        )
        if is_new and not ranges.is_nonzero(separator):
            separators[separator] = None
    return list(separators)


def _edges(domain: Domain) -> set[sp.Expr]:
    """Expressions that are known not to vanish inside the domain."""
    varying = [c.as_independent(*domain.variables)[1] for c in domain.conditions if c.is_Mul]
    return {sign * edge for edge in (*domain.conditions, *varying) for sign in (1, -1)}


def _ranges(domain: Domain) -> Ranges:
    bounds = {variable: domain.numeric_bounds(variable) for variable in domain.variables}
    ranges = Ranges(domain.values, {v: (np.min(low), np.max(high)) for v, (low, high) in bounds.items()})
    for condition in domain.conditions:
        ranges.assume_nonnegative(condition)
    return ranges


def _convex_piece(expression: sp.Expr, domain: Domain, separators: list[sp.Expr], d: int) -> Domain:
    first = domain.variables[0]
    if not expression.has(first):
        raise FormulaError(
            f"The potential is not strictly convex: it does not depend on {first}. "
            f"Add a strictly convex term in {first}, or take it out of variables=."
        )
    chart = Chart(domain.variables, domain.values, d)
    ranges = _ranges(domain)
    cutting = [separator for separator in separators if not ranges.sign(separator)]
    if cutting:
        whole = CounterexampleSearch(expression, Sampler(chart, domain))
        cutting = [separator for separator in cutting if not whole.is_convex_across(separator)]
    removable = [separator for separator in separators if separator not in cutting]
    first_found = None
    for region in pieces(expression, chart, domain, cutting):
        counterexample = next(_counterexamples(expression, region, removable), None)
        if counterexample is None:
            return region.domain
        first_found = first_found or counterexample
    if first_found is None:
        raise EmptyDomainError(domain)
    raise FormulaError(
        f"The potential is not strictly convex: {first_found}. Check its signs and parameters, "
        "add a strictly convex term, or keep to a part where it is convex, "
        f'with domain=(low, high) or domain={{"{first}": (low, high)}}.'
    )


def _counterexamples(expression: sp.Expr, region: Sampler, removable: Sequence[sp.Expr]) -> Iterator[str]:
    chart, domain = region.chart, region.domain
    if (point := hole(region)) is not None:
        yield f"its domain is not convex, since it leaves out {chart.describe(point)}"
    variable = chart.variables[0]
    ranges = _ranges(domain)
    edges = _edges(domain)
    kinks = [
        s for s in (*switches(expression, chart.variables), *removable) if s not in edges and not ranges.is_nonzero(s)
    ]
    single = summand(expression, variable) if chart.is_vector else expression if chart.dimension == 1 else None
    if single is not None and all(is_elementwise(condition, variable) for condition in domain.conditions):
        curvature = second_partial(single, variable)
        at = chart.at(region.center)
        # An analytic function that is not zero at one point has only isolated zeros.
        if not kinks and ranges.sign(curvature) > 0 and np.all(at(curvature) > 0) and np.isfinite(at(expression)):
            return
        if chart.is_vector:
            yield from _counterexamples_of_elements(single, region, removable)
            return
    places = [place for place in inner_arguments(expression, chart.variables) if place not in kinks]
    yield from CounterexampleSearch(expression, region).counterexamples(kinks, places)


def _counterexamples_of_elements(single: sp.Expr, region: Sampler, removable: Sequence[sp.Expr]) -> Iterator[str]:
    """Checks sum(f(w)) in one variable, at the elements whose parameters or curvature are extreme."""
    chart, (variable,) = region.chart, region.chart.variables
    parts = sp.Tuple(single, sp.Tuple(*region.domain.conditions), sp.Tuple(*removable))
    constants = [*outer_contractions(parts), *sp.ordered(parts.free_symbols - {variable})]
    at = chart.at(region.center)
    numbers = {c: at(c) for c in constants if _is_plain(c)}
    arrays = [number for number in numbers.values() if np.ndim(number)]
    if arrays:
        points = np.vstack([region.center, region.spread(1, decades=1)])
        curvature = second_partial(single, variable)
        arrays += [at(single), *(chart.at(point)(curvature) for point in points)]
    elements = {int(extreme(array)) for array in arrays for extreme in (np.argmin, np.argmax)}
    names = {constant: sp.Symbol(f"<{k}>", real=True) for k, constant in enumerate(numbers)}
    for i in sorted(elements) or [0]:
        x = sp.Symbol(f"{variable}[{i}]", real=True)
        expression, conditions, own_removable = parts.xreplace({**names, variable: x})
        values = {names[c]: float(number[i] if np.ndim(number) else number) for c, number in numbers.items()}
        element = Sampler(Chart((x,), values), Domain(tuple(conditions), (x,), values=values))
        yield from _counterexamples(expression, element, own_removable)


def _is_plain(constant: sp.Expr) -> bool:
    """Whether it has one value for each element of the variable, unlike the arrays inside a product."""
    return not isinstance(constant, Matrix) and axis_of(constant) in (None, DIMENSION)
