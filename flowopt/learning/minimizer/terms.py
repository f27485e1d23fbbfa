"""The functions that Newton's method is given: compiled ones, and sums of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import sympy as sp

from flowopt.kernels.blocks import Layout
from flowopt.kernels.kernel import Kernel
from flowopt.learning.minimizer.hessian import Hessian
from flowopt.model.data import DataRoutines
from flowopt.model.kernels import SmoothKernels
from flowopt.model.pointwise import Pointwise
from flowopt.model.routines import FormulaRoutines, Smooth
from flowopt.symbolic.arrays import Apply, ApplyTransposed, Matrix, contractions_of, is_elementwise, split_scalar_factor
from flowopt.symbolic.calculus import partial
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.domains.rounding import Rounding
from flowopt.symbolic.rows import stacked


class Term(Protocol):
    """A function of one point (d,), whose value is NaN or infinite outside its domain."""

    def value(self, w: np.ndarray) -> float: ...

    def gradient(self, w: np.ndarray) -> np.ndarray: ...

    def hessian(self, w: np.ndarray) -> Hessian: ...


class Sum(NamedTuple):
    terms: Sequence[Term]

    def value(self, w: np.ndarray) -> float:
        return sum(term.value(w) for term in self.terms)

    def gradient(self, w: np.ndarray) -> np.ndarray:
        return sum((term.gradient(w) for term in self.terms[1:]), self.terms[0].gradient(w))

    def hessian(self, w: np.ndarray) -> Hessian:
        return Hessian.total(term.hessian(w) for term in self.terms)


class Tether(NamedTuple):
    """A spring on each coordinate. However weak, it gives a flat or unbounded problem one minimizer."""

    anchor: np.ndarray
    stiffness: np.ndarray

    def value(self, w: np.ndarray) -> float:
        return float(self.stiffness @ (w - self.anchor) ** 2) / 2

    def gradient(self, w: np.ndarray) -> np.ndarray:
        return self.stiffness * (w - self.anchor)

    def hessian(self, w: np.ndarray) -> Hessian:
        return Hessian(self.stiffness)


class Compiled:
    """A multiple of a compiled function."""

    def __init__(self, routines: Smooth, d: int, weight: float = 1.0) -> None:
        self._routines, self._layout, self._weight = over_all_rows(routines), Layout(d), weight

    def value(self, w: np.ndarray) -> float:
        return self._weight * float(self._value(w)[0])

    def gradient(self, w: np.ndarray) -> np.ndarray:
        return self._weight * self._gradient(w)

    def gradient_size(self, w: np.ndarray) -> np.ndarray:
        """What the gradient would be if none of its terms cancelled. It is NaN without a formula."""
        routines = self._routines
        if isinstance(routines, DataRoutines):
            return self._weight * abs(routines.gradients(w)).mean(axis=0)
        if not isinstance(routines, FormulaRoutines):
            return w * np.nan
        chart = Chart(routines.kernels.variables, routines.values, len(w))
        return self._weight * np.hstack([*map(Rounding(chart.values | chart.bind(w)).size, routines.kernels.slopes)])

    def hessian(self, w: np.ndarray) -> Hessian:
        grams, rest, is_diagonal = self._curvature
        weighted = tuple((matrix, self._weight * weights(w)) for matrix, weights in grams)
        if rest is None:
            return Hessian(np.zeros(len(w)), weighted)
        if is_diagonal:
            return Hessian(self._weight * rest(w, np.ones(len(w))), weighted)
        return Hessian(np.zeros(len(w)), weighted, (lambda u: self._weight * rest(w, u),))

    @cached_property
    def _value(self) -> Pointwise:
        return Pointwise(self._routines.value(self._layout), self._layout.d, 1)

    @cached_property
    def _gradient(self) -> Pointwise:
        return Pointwise(self._routines.gradient(self._layout), self._layout.d)

    @cached_property
    def _curvature(self) -> tuple[list[tuple[np.ndarray, Pointwise]], Pointwise | None, bool]:
        routines, layout, d = self._routines, self._layout, self._layout.d
        if type(routines) is not FormulaRoutines or not routines.kernels.formula.is_vector:
            return [], Pointwise(routines.product(layout), d), routines.separable
        values, parts = routines.values, _split_hessian(routines.kernels)
        grams = [
            (values[matrix], Pointwise(weights.bind(values, layout), d, values[matrix].shape[0]))
            for matrix, weights in parts.grams
        ]
        rest = None if parts.rest is None else Pointwise(parts.rest.bind(values, layout), d)
        return grams, rest, parts.is_diagonal


def over_all_rows(routines: Smooth) -> Smooth:
    """With data, the mean in the vector form if it has one, which shows the Hessian's structure."""
    if not isinstance(routines, FormulaRoutines):
        return routines
    if not isinstance(routines, DataRoutines):
        return FormulaRoutines(routines.kernels, routines.values)
    if routines.kernels.mean is None:
        return routines
    columns = routines.kernels.formula.columns
    return FormulaRoutines(
        routines.kernels.mean, {stacked(s) if s in columns else s: v for s, v in routines.values.items()}
    )


class _HessianKernels(NamedTuple):
    # For each part A' diag(weights) A: the matrix, and the kernel of its weights.
    grams: list[tuple[Matrix, Kernel]]
    # The product with the other parts.
    rest: Kernel | None
    is_diagonal: bool


@lru_cache(maxsize=256)
def _split_hessian(kernels: SmoothKernels) -> _HessianKernels:
    """A part A' diag(weights) A takes one product of matrices to form, and not d products with vectors."""
    (u,) = kernels.direction

    weights: dict[Matrix, sp.Expr] = {}
    rest = sp.S.Zero
    for term in sp.Add.make_args(kernels.regular.rates[0]):
        factor, node = split_scalar_factor(term)
        if (
            isinstance(node, ApplyTransposed)
            and contractions_of(node.operand, u) == [image := Apply(node.matrix, u)]
            and not (factor.has(u) or node.operand.xreplace({image: sp.S.Zero}).has(u))
        ):
            weights[node.matrix] = weights.get(node.matrix, 0) + factor * partial(node.operand, image)
        else:
            rest += term
    grams = [
        (matrix, Kernel("weights", [kernels.variables], [kernels.compiled(weight, 2)], along=matrix.axes[0]))
        for matrix, weight in weights.items()
    ]
    product = None if rest == 0 else kernels.vector_kernel("hessian_product", [kernels.compiled(rest, 2)], [u])
    return _HessianKernels(grams, product, is_elementwise(rest, u))
