"""Kinks that do not lie at fixed values of single coordinates, as those of `norm(w)` and `abs(X @ w - y)`.

Whether branches meet smoothly does not depend on the shapes. So it is tried on a scalar model of the formula, in
which each array is one number: at a zero of each switch and each root, the slopes on either side are compared.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import CONTRACTIONS, Apply, Axis, Operation, Reduction
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.formula import Formula, Values
from flowopt.symbolic.kinks import Term, gaps_of, in_one_coordinate, split_terms
from flowopt.symbolic.selections import Selection
from flowopt.symbolic.trees import find, with_arguments

_STARTS, _ITERATIONS = 32, 100
# A slope jumps if it changes as much over the first of these distances as over the second.
_REACH = np.array([1e-11, 1e-9])


@np.errstate(all="ignore")
def stray_kink(formula: Formula, values: Values) -> Term | None:
    """A term with a kink in several coordinates or in a column of data, or with a cusp, if there is one."""
    variables = formula.variables
    rough = {term: gaps for term in split_terms(formula) if (gaps := _gaps(term.expression, variables))}
    scalar = _ScalarModel(formula, rough, values)
    for term, gaps in rough.items():
        # The kinks of two terms may cancel, as in max(z, 0) + log(1 + exp(-abs(z))).
        whole = sp.Add(*(other.expression for other in rough if other.entry == term.entry))
        for gap in gaps:
            is_face = bool(term.breaks) and in_one_coordinate(gap, variables) is not None
            zeros = scalar.zeros(gap)
            kinks = zeros[scalar.growth(term.expression, zeros) > (1.001 if is_face else 0.99)]
            if len(kinks) and not (scalar.growth(whole, kinks) <= 0.99).all():
                return term
    return None


def _gaps(term: sp.Expr, variables: tuple[sp.Symbol, ...]) -> list[sp.Expr]:
    """It is smooth wherever none of these is 0."""
    roots = find(term, lambda node: bool(node.is_Pow and not node.exp.is_Integer and node.base.has(*variables)))
    return [*gaps_of(term, variables), *(root.base for root in roots)]


class _ScalarModel:
    """Each linear map is a generic factor, each block or slice a variable, and each parameter its largest element."""

    def __init__(self, formula: Formula, terms: Iterable[Term], values: Values) -> None:
        self._formula, self._values, self._random = formula, values, np.random.default_rng(0)
        self._known: dict[sp.Symbol, Any] = {}
        self._variables: list[sp.Symbol] = []
        self._shrunk, self._factor = cache(self._shrink), cache(lambda _: self._constant(None))
        for term in terms:
            self._shrunk(term.expression)

    def zeros(self, gap: sp.Expr) -> np.ndarray:
        """Some points (any, variables) at which it is 0."""
        gap = self._shrunk(gap).as_independent(*self._variables, as_Add=False)[1]
        gap, chart = gap.base if gap.is_Pow else gap, self._chart()
        starts = self._random.normal(size=(_STARTS, chart.dimension)) * np.geomspace(1e-2, 1e2, _STARTS)[:, None]
        starts[::2] = np.abs(starts[::2])
        points = chart.nearest_zeros(gap, starts, self._random, _ITERATIONS)
        values, slopes = map(np.abs, chart.linearized(gap, points, np.ones((_STARTS, 1))))
        rounding = 1e-14 * (slopes * (1 + np.abs(points))).sum(axis=1)
        return points[(values[:, 0] == 0) | (values[:, 0] < rounding)]

    def growth(self, term: sp.Expr, points: np.ndarray) -> np.ndarray:
        """The slope's change close to each point, over that further off: 1 at a kink, and more at a cusp."""
        term = self._shrunk(term)
        parts = [term, *([term] if self._formula.field else calculus.gradient(term, self._variables))]
        nudges = _REACH[:, None, None] * (1 + np.abs(points)) * self._random.uniform(0.5, 2, points.shape)
        at = self._chart().at(points + np.array([nudges, -nudges]))
        right, left = np.stack([*map(at, parts)], axis=-1)
        near, further = np.abs(right - left)[..., 1:].max(axis=-1)
        is_rounding = near <= 1e-9 * np.abs(right[0, :, 1:]).max(axis=-1) + 1e-13
        is_pole = np.abs(right[0, :, 0]) > 1.01 * np.abs(right[1, :, 0])
        return np.where(is_rounding | is_pole, 0.0, near / further)

    def _chart(self) -> Chart:
        return Chart(tuple(self._variables), self._known)

    def _constant(self, value: Any) -> sp.Symbol:
        if value is None:
            value = self._random.uniform(0.5, 0.9)
        elif np.ndim(value):
            value = max(value.max(), value.min(), key=abs)
        self._known[symbol := sp.Symbol(f"c{len(self._known)}", real=True)] = float(value)
        return symbol

    def _shrink(self, node: Any) -> Any:
        if self._is_variable(node):
            self._variables.append(sp.Symbol(f"z{len(self._variables)}", real=True))
            return self._variables[-1]
        if node.is_Symbol:
            return self._constant(self._values.get(node, 3 if isinstance(node, Axis) else None))
        if isinstance(node, CONTRACTIONS):
            return self._factor(node.args[isinstance(node, Reduction)]) * self._shrunk(node.operand)
        if isinstance(node, Operation):
            return self._factor((type(node).__name__, *node.settings)) * sp.Mul(*map(self._shrunk, node.operands))
        return with_arguments(node, [*map(self._shrunk, node.args)]) if node.args else node

    def _is_variable(self, node: sp.Basic) -> bool:
        if isinstance(node, Apply) and isinstance(node.matrix, Selection):
            return node.matrix.recipe[0] in ("block", "index", "symmetric") and self._is_variable(node.operand)
        return node in self._formula.variables
