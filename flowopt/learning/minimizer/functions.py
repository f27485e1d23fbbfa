"""Compiled functions as NumPy functions of one point, with the structure of their Hessians."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from flowopt.kernels.blocks import Layout
from flowopt.kernels.kernel import Kernel
from flowopt.learning.minimizer.newton import Hessian
from flowopt.learning.minimizer.smoothing import MARGIN, domain_penalty, smoothed
from flowopt.model.data import DataRoutines, routines_of
from flowopt.model.kernels import SmoothKernels
from flowopt.model.pointwise import Pointwise
from flowopt.model.routines import FormulaRoutines, Smooth
from flowopt.roots import bisect
from flowopt.symbolic.arrays import Apply, ApplyTransposed, Matrix, contractions_of, is_elementwise, split_scalar_factor
from flowopt.symbolic.calculus import partial
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.domains.rounding import Rounding
from flowopt.symbolic.formula import Values
from flowopt.symbolic.rows import stacked

_DIAGONAL, _COUPLED = "diagonal", "coupled"


class Function:
    """A compiled function of a point (d,). It binds each routine once, and so belongs to one thread."""

    def __init__(self, routines: Smooth, d: int) -> None:
        self.routines, self._layout = routines, Layout(d)

    def value(self, w: np.ndarray) -> float:
        return float(self._value(w)[0])

    @cached_property
    def gradient(self) -> Pointwise:
        return Pointwise(self._mean.gradient(self._layout), self._layout.d)

    def gradient_size(self, w: np.ndarray) -> np.ndarray:
        """What the gradient would be if none of its terms cancelled. It is NaN without a formula."""
        if isinstance(f := self._mean, DataRoutines):
            return abs(f.gradients(w)).mean(axis=0)
        if not isinstance(f, FormulaRoutines):
            return w * np.nan
        chart = Chart(f.kernels.variables, f.values, len(w))
        return np.hstack([*map(Rounding(chart.values | chart.bind(w)).size, f.kernels.slopes)])

    def hessian(self, w: np.ndarray, factor: float = 1.0) -> Hessian:
        diagonal, grams, others = np.zeros(len(w)), [], []
        for part, routine in self._curvatures:
            if part is _DIAGONAL:
                diagonal += factor * routine(w, np.ones(len(w)))
            elif part is _COUPLED:
                others.append(lambda u, product=routine: factor * product(w, u))
            else:
                grams.append((part, factor * routine(w)))
        return Hessian(diagonal, tuple(grams), tuple(others))

    @cached_property
    def kinks(self) -> int:
        """How many can be smoothed. A function without a formula has none."""
        return len(smoothed(self.routines.kernels)[1]) if isinstance(self.routines, FormulaRoutines) else 0

    def smoothed(self, widths: np.ndarray) -> Function:
        """The function with each kink smoothed over its width."""
        if not len(widths):
            return self
        assert isinstance(self.routines, FormulaRoutines)
        kernels, symbols = smoothed(self.routines.kernels)
        return self._derived(kernels, dict(zip(symbols, widths, strict=True)))

    def fit_widths(self, w: np.ndarray, rise: float) -> np.ndarray:
        """The widths at which each kink alone changes the value at `w` by about `rise`, whatever its units."""
        exact = self.value(w)
        # Beside a large value only a large change shows, and widths are taken to be in proportion to it.
        shown, units = max(rise, 1e-9 * abs(exact)), np.eye(self.kinks)

        def is_narrow(decades: np.ndarray) -> np.ndarray:
            return np.array(
                [abs(self.smoothed(widths).value(w) - exact) < shown / 2 for widths in units * 10**decades], bool
            )

        widest = np.full((self.kinks, 1), 308.0)
        return 2 * 10 ** bisect(is_narrow, -widest, widest, 10)[:, 0] / shown * rise

    @cached_property
    def barrier(self) -> Function | None:
        """The logarithmic barrier of its domain, if that has edges."""
        return self.domain_penalty(0.0)

    def domain_penalty(self, margin: float) -> Function | None:
        """The barrier or, with a `margin`, the squares by which a point falls short of lying that far inside."""
        kernels = (
            domain_penalty(self.routines.kernels, margin > 0) if isinstance(self.routines, FormulaRoutines) else None
        )
        return self._derived(kernels, {MARGIN: margin}) if kernels else None

    def _derived(self, kernels: SmoothKernels, more: Values) -> Function:
        assert isinstance(self.routines, FormulaRoutines)
        return Function(routines_of(kernels, {**self.routines.values, **more}), self._layout.d)

    @cached_property
    def _mean(self) -> Smooth:
        return over_all_rows(self.routines)

    @cached_property
    def _value(self) -> Pointwise:
        return Pointwise(self._mean.value(self._layout), self._layout.d, 1)

    @cached_property
    def _curvatures(self) -> list[tuple[Any, Pointwise]]:
        return [*_hessian_parts(self._mean, self._layout)]


class Linear(NamedTuple):
    """The term <slope, w - zero>."""

    slope: np.ndarray
    zero: np.ndarray

    def value(self, w: np.ndarray) -> float:
        return float(self.slope @ (w - self.zero))

    def gradient(self, _: np.ndarray) -> np.ndarray:
        return self.slope

    def gradient_size(self, _: np.ndarray) -> np.ndarray:
        return abs(self.slope)

    def hessian(self, w: np.ndarray, _: float) -> Hessian:
        return Hessian(np.zeros(len(w)))


class Sum:
    """A sum of multiples of terms, each given as `(weight, term)`. A term may be None."""

    def __init__(self, *terms: tuple[float, Function | Linear | None]) -> None:
        self._terms = [(weight, term) for weight, term in terms if weight and term]

    def value(self, w: np.ndarray) -> float:
        return sum(weight * term.value(w) for weight, term in self._terms)

    def gradient(self, w: np.ndarray) -> np.ndarray:
        return reduce(np.add, [weight * term.gradient(w) for weight, term in self._terms])

    def gradient_size(self, w: np.ndarray) -> np.ndarray:
        return reduce(np.add, [weight * term.gradient_size(w) for weight, term in self._terms])

    def hessian(self, w: np.ndarray) -> Hessian:
        return reduce(Hessian.plus, [term.hessian(w, weight) for weight, term in self._terms])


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
