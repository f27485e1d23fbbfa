"""A user's cost of moving, delta(x, x_old), as a convex function of the new point."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.kernels.blocks import Layout
from flowopt.kernels.chains import chain
from flowopt.kernels.routine import Routine
from flowopt.labels import labels_along
from flowopt.model.kernels import RowKernels
from flowopt.model.problem import Problem
from flowopt.solvers.convex import Convex, Extent
from flowopt.symbolic.arrays import Total, Vector, axis_of
from flowopt.symbolic.domains.convexity import potential_domain
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.domains.sampling import sample_points
from flowopt.symbolic.formula import DIMENSION, Formula, Values
from flowopt.symbolic.reading.inputs import reordered
from flowopt.symbolic.reading.parser import parse
from flowopt.symbolic.reading.reader import read_all

_OLD = "_old"
# Convexity is checked from this many current points, of which some may lie outside delta's own domain.
_TRIALS = 6


@dataclass(frozen=True)
class Delta:
    """The formula's `columns` are the coordinates of the current point."""

    formula: Formula
    values: Values
    domain: Domain

    def from_point(self, old: np.ndarray) -> Convex:
        """The cost of moving from whatever points the block `old` holds at the time."""
        return _Cost(_kernels(self.formula, self.domain), self.values, old)


def old_names(source: Any) -> list[str]:
    """The variables whose current values a formula names."""
    if not isinstance(source, str | sp.Basic):
        raise FormulaError(f"delta must be a formula such as '(x - x_old)^2/2', not a {type(source).__name__}.")
    names = parse(source).names() if isinstance(source, str) else map(str, source.free_symbols)
    if not (stems := sorted(name.removesuffix(_OLD) for name in names if name.endswith(_OLD))):
        raise FormulaError("delta must hold the new point x and the current one x_old, as in '(x - x_old)^2/2'.")
    return stems


def read_delta(source: Any, params: Mapping[str, Any], problem: Problem, d: int) -> Delta:
    """Read a cost for a problem's points, and check that it is strictly convex in the new one."""
    stems, geometry = old_names(source), problem.geometry
    is_vector = len(stems) == 1
    if not is_vector and (problem._coordinates.is_vector or stems != sorted(problem._coordinates.names)):
        raise FormulaError(
            f"delta is a formula in {', '.join(stems)}, but the problem's variables are "
            f"{problem._coordinates}. Use all of those, "
            "each with its current value, or x and x_old alone for the whole point."
        )
    names = stems if is_vector else list(problem._coordinates.names)
    olds = [name + _OLD for name in names]
    failures = []
    for point in sample_points(geometry._formula, geometry._values, geometry.domain, _TRIALS, dimension=d):
        (formula,), values = read_all(
            [source],
            variables=[Vector(names[0], DIMENSION)] if is_vector else names,
            params={**params, **dict(zip(olds, [point] if is_vector else point, strict=True))},
            gives="field",
        )
        labels = labels_along(values.get(DIMENSION))
        if (order := problem._coordinates.match(labels, "delta's arrays")[1]) is not None:
            current = {symbol: value for symbol, value in values.items() if symbol.name in olds}
            values = {**reordered(values, (), order, labels[order]), **current}
        if axis_of(formula.expression) is not None:
            formula = replace(formula, expression=Total(formula.expression, DIMENSION))
        try:
            domain = potential_domain(formula, values)
        except FormulaError as error:
            failures.append(error)
            continue
        by_name = {symbol.name: symbol for symbol in formula.parameters}
        columns = tuple(by_name.pop(name) for name in olds)
        return Delta(replace(formula, parameters=(*by_name.values(),), columns=columns), values, domain)
    raise FormulaError(
        f"delta must be strictly convex in the new point, as a potential is. {failures[0]} "
        "For the square of a norm, use norm=."
    )


@lru_cache(maxsize=64)
def _kernels(formula: Formula, domain: Domain) -> RowKernels:
    return RowKernels(formula, domain)


class _Cost(Convex):
    def __init__(self, kernels: RowKernels, values: Values, old: np.ndarray) -> None:
        self._kernels, self._values, self._old = kernels, values, old

    @property
    def separable(self) -> bool:
        return self._kernels.separable

    def gradient(self, layout: Layout) -> Routine:
        return self._from_old(self._kernels.gradient.bind(self._values, layout))

    def product(self, layout: Layout) -> Routine:
        return self._from_old(self._kernels.product.bind(self._values, layout))

    def extent(self, d: int) -> Extent:
        # The bounds may move with the current point, which at least is always inside them.
        return Extent(np.full(d, -np.inf), np.full(d, np.inf), self._old)

    def _from_old(self, kernel: Routine) -> Routine:
        return chain(lambda out, x, u: [(kernel, out, x, u, self._old)])
