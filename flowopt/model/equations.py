"""The flow's equations as formulas: written out in named variables, or as a typical element."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError, TooLargeError
from flowopt.model.geometry_kernels import PotentialKernels
from flowopt.model.metric import Metric
from flowopt.model.mirror import MirrorMap
from flowopt.model.objective import Objective
from flowopt.model.points import Coordinates
from flowopt.model.space import Space
from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import Total
from flowopt.symbolic.constants import exact
from flowopt.symbolic.display import conventional
from flowopt.symbolic.elimination import solve_low_rank
from flowopt.symbolic.expansion import expand
from flowopt.symbolic.formula import DIMENSION, Formula, Values
from flowopt.symbolic.regular.regularize import regularize
from flowopt.symbolic.series.differentials import Differentials, Entries, FlowEquations
from flowopt.symbolic.series.readable import written_in_full
from flowopt.symbolic.tidying.tidy import tidy, tidy_all

# For a geometry that couples its coordinates, and for a separable one.
MAX_COUPLED, MAX_SEPARABLE = 20, 200
# Names, numbers and operations. A longer field is no use as a formula.
_LONGEST = 100_000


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


def symbolic_field(space: Space, objective: Objective, coordinates: Coordinates) -> Any:
    """The typical element if the vector form has one, else a matrix if that is short enough, else None."""
    if objective.symbolic is None or space.has_inequalities:
        return None
    if coordinates.is_vector and (element := _typical_element(space, objective, coordinates)) is not None:
        return element
    if coordinates.dimension is None:
        return None
    try:
        equations, _ = written_out(space, objective, coordinates.dimension)
        differentials = Differentials(equations, is_primal=True, for_reading=True)
        field = differentials.velocity({((),): sp.S.One})
        return sp.ImmutableMatrix(written_in_full(field, differentials.definitions, equations.facts, _LONGEST))
    except (FormulaError, TooLargeError):
        return None


def _typical_element(space: Space, objective: Objective, coordinates: Coordinates) -> sp.Expr | None:
    """For a Hessian that is diagonal plus low rank, with no constraint or with a fixed sum."""
    geometry, kernels = space.geometry, space.geometry.kernels
    assert isinstance(kernels, PotentialKernels)
    (w,), (u,) = kernels.variables, kernels.direction
    own = {**geometry.params, w.name: np.nan}
    has_clash = any(not np.array_equal(own[k], value) for k, value in objective.params.items() if k in own)

    def tidied(expression: sp.Expr) -> sp.Expr:
        return tidy(expression, kernels.positive, kernels.domain)

    if has_clash or objective._formula.columns or not (solution := solve_low_rank(kernels.rates[0], u, tidied)):
        return None
    inverse = solution.expressions[0].xreplace(solution.definitions)
    g = objective.kernels.slopes[0].xreplace({objective._formula.variables[0]: w})
    if space.has_constraint:
        a, b = space.equalities(coordinates.dimension or 2)
        if len(b) != 1 or a.min() != a.max():
            return None
        moment, mass = (Total(inverse.xreplace({u: vector}), DIMENSION) for vector in (g, sp.S.One))
        g -= moment / tidied(mass).xreplace({Total(w, DIMENSION): exact(b[0]) / exact(a.max())})
    return conventional(tidied(-inverse.xreplace({u: g})), [*geometry.params, *objective.params])
