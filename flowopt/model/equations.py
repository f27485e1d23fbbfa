"""A problem written out in named variables, for the formulas that need every coordinate."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import sympy as sp

from flowopt.errors import FormulaError, TooLargeError
from flowopt.model.metric import Metric
from flowopt.model.mirror import MirrorMap
from flowopt.model.objective import Objective
from flowopt.model.space import Space
from flowopt.symbolic import calculus
from flowopt.symbolic.constants import exact
from flowopt.symbolic.expansion import expand
from flowopt.symbolic.formula import Formula, Values
from flowopt.symbolic.regular.regularize import regularize
from flowopt.symbolic.series.differentials import Entries, FlowEquations
from flowopt.symbolic.tidying.tidy import tidy_all

# For a geometry that couples its coordinates, and for a separable one.
MAX_COUPLED, MAX_SEPARABLE = 20, 200


def written_out(space: Space, objective: Objective, d: int, *, regular: bool = False) -> tuple[FlowEquations, Values]:
    """The flow's equations in d coordinates, without inequalities, and the values of their parameters.

    If `regular`, they are in the form to compute with, and not that to show.
    """
    if objective.symbolic is None:
        raise FormulaError("An objective made from functions has no formula to differentiate. Give a formula.")
    geometry = space.geometry
    if d > (most := MAX_SEPARABLE if geometry._routines.separable else MAX_COUPLED):
        raise TooLargeError(f"In this geometry, at most {most} variables are written out, and not {d:,}.")
    (psi, own), (loss, others) = (
        expand(replace(model._formula, assumed=model.domain.conditions), model._values, d)
        for model in (geometry, objective)
    )
    if regular:
        psi, loss = map(_regular, (psi, loss))
    is_named = geometry._formula.is_vector and (objective._formula.blocks or not objective._formula.is_vector)
    variables = (loss if is_named else psi).variables
    values = {name: value for name, value in (own | others).items() if name not in variables}

    def shared(formula: Formula, its_values: Values) -> dict[sp.Symbol, sp.Expr]:
        """A parameter whose name means something else on the other side gives way to its value."""
        clashes = {name: exact(value) for name, value in its_values.items() if values.get(name) != value}
        return clashes | dict(zip(formula.variables, variables, strict=True))

    in_psi, in_loss = shared(psi, own), shared(loss, others)
    facts = (
        *(name for name, value in values.items() if value > 0),
        *(margin.xreplace(in_psi) for margin in psi.assumed),
        *(margin.xreplace(in_loss) for margin in loss.assumed),
    )
    metric = _metric(geometry, psi, facts)
    if regular and isinstance(geometry, Metric):
        metric = metric.applyfunc(geometry.kernels.regularized)
    equations = FlowEquations(
        variables,
        metric.xreplace(in_psi),
        tuple(g.xreplace(in_loss) for g in loss.field) or _gradient(loss.expression.xreplace(in_loss), variables),
        *_equalities(space, d),
        facts,
    )
    return equations, values


def _regular(formula: Formula) -> Formula:
    expression, *field = (regularize(e, frozenset(formula.parameters)) for e in (formula.expression, *formula.field))
    return replace(formula, expression=expression, field=tuple(field))


def _metric(geometry: MirrorMap | Metric, psi: Formula, facts: Entries) -> sp.ImmutableMatrix:
    if isinstance(geometry, MirrorMap):
        return _hessian(psi, frozenset([*psi.assumed, *filter(psi.parameters.__contains__, facts)]))

    def entry(expression: sp.Expr) -> sp.Expr:
        formula = replace(geometry._formula, expression=expression)
        return expand(formula, geometry._values, len(psi.variables))[0].expression

    return geometry.kernels.matrix.applyfunc(entry)


@lru_cache(maxsize=64)
def _hessian(psi: Formula, facts: frozenset[sp.Expr]) -> sp.ImmutableMatrix:
    d, slopes = len(psi.variables), tidy_all(calculus.gradient(psi.expression, psi.variables), facts)
    lower = calculus.jacobian(slopes, psi.variables, lower=True)
    entries = dict(zip(lower, tidy_all(lower.values(), facts), strict=True))
    return sp.ImmutableMatrix(d, d, lambda i, j: entries.get((max(i, j), min(i, j)), 0))


@lru_cache(maxsize=64)
def _gradient(expression: sp.Expr, variables: tuple[sp.Symbol, ...]) -> Entries:
    return calculus.gradient(expression, variables)


def _equalities(space: Space, d: int) -> tuple[sp.ImmutableMatrix, Entries]:
    a, b = space.equalities(d)
    return sp.ImmutableMatrix(len(b), d, lambda k, i: exact(a[int(k), int(i)])), tuple(map(exact, b))
