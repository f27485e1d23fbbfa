"""Metrics: geometries that need not come from a potential."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import combinations
from typing import Any

import numpy as np
import sympy as sp

from flowopt.arrays import read_array, symmetrized
from flowopt.errors import FormulaError
from flowopt.labels import labels_of
from flowopt.model.base import Model
from flowopt.model.geometry_kernels import MetricKernels
from flowopt.model.points import Coordinates, Points
from flowopt.model.routines import MetricRoutines
from flowopt.model.symbolic import SymbolicMetric
from flowopt.model.typeset import equation, summary
from flowopt.symbolic.calculus import jacobian
from flowopt.symbolic.domains.domain import Domain, read_domain
from flowopt.symbolic.domains.sampling import sample_points
from flowopt.symbolic.evaluate import Evaluator
from flowopt.symbolic.formula import Formula
from flowopt.symbolic.reading.reader import read_all, rebind

_SAMPLES = 32
_DIGITS = 60


class Metric(Model[MetricRoutines]):
    """A symmetric positive definite matrix at each point.

    Parameters
    ----------
    rows : d sequences of d formulas, or a SymPy matrix
    variables : str or sequence, optional
        The d coordinates in order. They must be given if some do not appear in the formulas.
    params, domain
        As for `Potential`.

    Examples
    --------
    >>> Metric([["1/y^2", 0], [0, "1/y^2"]], variables="x, y", domain={"y": (0, None)}).is_hessian
    False
    """

    kernels: MetricKernels

    def __init__(
        self, rows: Any, *, variables: Any = None, params: Mapping[str, Any] | None = None, domain: Any = None
    ) -> None:
        table = np.array(rows.tolist() if isinstance(rows, sp.MatrixBase) else rows, dtype=object)
        if table.ndim != 2 or table.shape[0] != table.shape[1] or not table.size:
            raise FormulaError("A metric is a square table of formulas, such as [['1/x', 0], [0, '1/y']].")
        is_numbers = all(isinstance(entry, int | float | np.number) for entry in table.flat)
        given = read_array(rows, "The metric") if is_numbers else None
        entries, values = read_all(list(table.flat), variables=variables, params=params)
        d, formula = len(table), entries[0]
        if formula.is_vector or len(formula.variables) != d:
            found = ", ".join(variable.name for variable in formula.variables) or "none"
            raise FormulaError(
                f"A {d} by {d} metric needs {d} named variables, but its formulas have {found}. "
                "List them all in variables=, and give constants in params=."
            )
        # The domain is where every entry is defined. The absolute values keep entries from cancelling.
        everything = sp.Add(*(sp.Abs(entry.expression, evaluate=False) for entry in entries))
        assumed = tuple(dict.fromkeys(margin for entry in entries for margin in entry.assumed))
        coordinates = Coordinates([variable.name for variable in formula.variables], False, d)
        places = coordinates.square(np.arange(d * d).reshape(d, d), labels_of(rows, 2), "the metric")
        matrix = sp.ImmutableMatrix(d, d, [entries[place].expression for place in places.flat])
        if given and symmetrized(given.array.ravel()[places], given.rounding) is not None:
            matrix = (matrix + matrix.T) / 2
        self._set_state((replace(formula, expression=everything, assumed=assumed), values, matrix, deepcopy(domain)))

    def _state(self) -> tuple[Any, ...]:
        return self._formula, self._values, self._matrix, self._narrow

    def _set_state(self, state: tuple[Any, ...]) -> None:
        self._formula, self._values, self._matrix, self._narrow = state
        self.domain = read_domain(self._formula, self._values, self._narrow)
        self._samples = sample_points(self._formula, self._values, self.domain, _SAMPLES)
        self._require_symmetric_and_positive()
        self.kernels = _kernels(self._formula, self.domain, self._matrix)
        self._routines = MetricRoutines(self.kernels, self._values)

    def with_params(self, /, **params: Any) -> Metric:
        """A copy with other values for some parameters. It is checked again, and shares the compiled code."""
        return self._from_state(self._formula, rebind(self._formula, self._values, params=params), *self._state()[2:])

    def __call__(self, w: Any) -> Any:
        """The matrix at `w`, of shape (..., d, d)."""
        return self._matrices_at(w, "the metric")

    def contains(self, w: Any) -> Any:
        """Whether the metric is defined and finite at `w`, as booleans of shape (...)."""
        points = Points(w, self._coordinates, "w")
        sums = self._evaluate(self._routines.product, points.d, points.rows, np.ones_like(points.rows))
        return points.restore(np.isfinite(sums + points.rows).all(axis=1))

    @cached_property
    def symbolic(self) -> SymbolicMetric:
        return SymbolicMetric(self.kernels)

    @cached_property
    def is_hessian(self) -> bool:
        """Whether some potential has this Hessian: whether each row is a gradient."""
        evaluator, pairs = self._evaluator(), list(combinations(range(len(self.variables)), 2))
        rates = (jacobian(row, self.variables) for row in self._matrix.tolist())
        zero = sp.S.Zero
        return all(
            _agree(evaluator, rate.get((j, k), zero), rate.get((k, j), zero)) for rate in rates for j, k in pairs
        )

    def _describe(self) -> list[str]:
        return [equation(r"\rho", self.variables, self._matrix)]

    def __repr__(self) -> str:
        return f"Metric({summary(sp.Array(self._matrix), self._coordinates, self.params)})"

    def _evaluator(self) -> Evaluator:
        return Evaluator({**self._values, **dict(zip(self.variables, self._samples.T, strict=True))}, _DIGITS)

    def _require_symmetric_and_positive(self) -> None:
        evaluator, d = self._evaluator(), len(self.variables)
        for i, j in combinations(range(d), 2):
            if not _agree(evaluator, self._matrix[i, j], self._matrix[j, i]):
                raise FormulaError(f"The metric is not symmetric: its entries ({i}, {j}) and ({j}, {i}) differ.")
        # Gaussian elimination at all samples at once. A pivot of zero is a singular point, which runs report.
        entries = {at: np.broadcast_to(evaluator(entry), _SAMPLES) for at, entry in self._matrix.todok().items()}
        for k in range(d):
            pivot = entries.get((k, k), np.zeros(_SAMPLES))
            floor = 1e-45 * abs(np.broadcast_to(evaluator(self._matrix[k, k]), _SAMPLES))
            if (pivot < -floor).any() or (pivot <= floor).all():
                point = Points(self._samples[(pivot < -floor).argmax()], self._coordinates, "a point that shows it")
                raise FormulaError(
                    f"The metric is not positive definite: {point.describe(0)}. "
                    "Correct the formulas, or narrow the domain with domain=."
                )
            pivot = np.where(pivot <= floor, np.inf, pivot)
            below = [i for i in range(k + 1, d) if (i, k) in entries]
            for i, j in ((i, j) for i in below for j in below if j <= i):
                entries[i, j] = entries.get((i, j), 0) - entries[i, k] * entries[j, k] / pivot


def _agree(evaluator: Evaluator, first: sp.Expr, second: sp.Expr) -> bool:
    if first == second:
        return True
    a, b = evaluator(first), evaluator(second)
    return not np.any(abs(a - b) > 1e-30 * (abs(a) + abs(b)) + 1e-45)


@lru_cache(maxsize=64)
def _kernels(formula: Formula, domain: Domain, matrix: sp.ImmutableMatrix) -> MetricKernels:
    return MetricKernels(formula, domain, matrix)
