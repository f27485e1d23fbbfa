"""Compiled functions as NumPy functions of one point, with the structure of their Hessians."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.kernels.blocks import Layout
from flowopt.kernels.kernel import Kernel
from flowopt.learning.minimizer.newton import Hessian
from flowopt.model.data import DataRoutines
from flowopt.model.kernels import SmoothKernels
from flowopt.model.pointwise import Pointwise
from flowopt.model.routines import FormulaRoutines, Smooth
from flowopt.symbolic.arrays import Apply, ApplyTransposed, Matrix, contractions_of, is_elementwise, split_scalar_factor
from flowopt.symbolic.calculus import partial
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.domains.rounding import Rounding
from flowopt.symbolic.rows import stacked

_DIAGONAL, _COUPLED = "diagonal", "coupled"


class Function:
    """A sum of multiples of compiled functions, each given as `(weight, routines)`, of a point (d,)."""

    def __init__(self, d: int, *terms: tuple[float, Smooth]) -> None:
        self._layout, self._terms = Layout(d), [(weight, over_all_rows(f)) for weight, f in terms if weight]

    def value(self, w: np.ndarray) -> float:
        return sum(weight * float(value(w)[0]) for weight, value in self._values)

    def gradient(self, w: np.ndarray) -> np.ndarray:
        return sum((weight * gradient(w) for weight, gradient in self._gradients), np.zeros(len(w)))

    def gradient_size(self, w: np.ndarray) -> np.ndarray:
        """What the gradient would be if none of its terms cancelled. It is NaN without a formula."""
        return sum((weight * _gradient_size(f, w) for weight, f in self._terms), np.zeros(len(w)))

    def hessian(self, w: np.ndarray, factor: float = 1.0) -> Hessian:
        diagonal, grams, others = np.zeros(len(w)), [], []
        for weight, part, routine in self._curvatures:
            if part is _DIAGONAL:
                diagonal += factor * weight * routine(w, np.ones(len(w)))
            elif part is _COUPLED:
                others.append(lambda u, weight=weight, product=routine: factor * weight * product(w, u))
            else:
                grams.append((part, factor * weight * routine(w)))
        return Hessian(diagonal, tuple(grams), tuple(others))

    @cached_property
    def _values(self) -> list[tuple[float, Pointwise]]:
        return [(weight, Pointwise(f.value(self._layout), self._layout.d, 1)) for weight, f in self._terms]

    @cached_property
    def _gradients(self) -> list[tuple[float, Pointwise]]:
        return [(weight, Pointwise(f.gradient(self._layout), self._layout.d)) for weight, f in self._terms]

    @cached_property
    def _curvatures(self) -> list[tuple[float, Any, Pointwise]]:
        return [(weight, *part) for weight, f in self._terms for part in _hessian_parts(f, self._layout)]


def is_linear(objective: Smooth) -> bool:
    """Whether it is linear, with no edge to its domain."""
    if not isinstance(objective, FormulaRoutines) or objective.kernels.domain.conditions:
        return False
    if isinstance(objective, DataRoutines) and objective.kernels.conditions:
        return False
    return not any(slope.has(*objective.kernels.variables) for slope in objective.kernels.slopes)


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


def _gradient_size(f: Smooth, w: np.ndarray) -> np.ndarray:
    if isinstance(f, DataRoutines):
        return abs(f.gradients(w)).mean(axis=0)
    if not isinstance(f, FormulaRoutines):
        return w * np.nan
    chart = Chart(f.kernels.variables, f.values, len(w))
    return np.hstack([*map(Rounding(chart.values | chart.bind(w)).size, f.kernels.slopes)])


def _hessian_parts(f: Smooth, layout: Layout) -> Iterator[tuple[Any, Pointwise]]:
    """Each part's kind and its Hessian-vector product. For a part A' diag(weights) A, the matrix and its weights."""
    if type(f) is not FormulaRoutines or not f.kernels.formula.is_vector:
        yield _DIAGONAL if f.separable else _COUPLED, Pointwise(f.product(layout), layout.d)
        return
    for part, kernel in _split_hessian(f.kernels):
        matrix = f.values.get(part)
        length = layout.d if matrix is None else matrix.shape[0]
        yield part if matrix is None else matrix, Pointwise(kernel.bind(f.values, layout), layout.d, length)


@lru_cache(maxsize=256)
def _split_hessian(kernels: SmoothKernels) -> list[tuple[Any, Kernel]]:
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
    parts: list[tuple[Any, Kernel]] = [
        (matrix, Kernel("weights", [kernels.variables], [kernels.compiled(weight, 2)], along=matrix.axes[0]))
        for matrix, weight in weights.items()
    ]
    if rest != 0:
        product = kernels.vector_kernel("hessian_product", [kernels.compiled(rest, 2)], [u])
        parts.append((_DIAGONAL if is_elementwise(rest, u) else _COUPLED, product))
    return parts
