"""One model with its kinks rounded, and the barrier of its domain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import sympy as sp

from flowopt.learning.minimizer import smoothing
from flowopt.learning.minimizer.terms import Compiled
from flowopt.model.data import DataKernels, kernels_of, routines_of
from flowopt.model.kernels import SmoothKernels
from flowopt.model.routines import FormulaRoutines, Smooth
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.formula import Formula, Values

Cost = Callable[[Formula, Sequence[sp.Expr]], Formula]


def count_kinks(function: Smooth) -> int:
    """How many kinks can be rounded. A function without a formula has none."""
    return len(_rounded(function.kernels)[1]) if isinstance(function, FormulaRoutines) else 0


def rounded(function: Smooth, widths: np.ndarray, d: int, weight: float = 1.0) -> Compiled:
    """A multiple of the function, with each kink rounded over its width."""
    if len(widths):
        assert isinstance(function, FormulaRoutines)
        kernels, symbols = _rounded(function.kernels)
        function = routines_of(kernels, {**function.values, **dict(zip(symbols, widths, strict=True))})
    return Compiled(function, d, weight)


def fit_widths(function: Smooth, w: np.ndarray, rise: float) -> np.ndarray:
    """The widths at which each kink alone changes the value at `w` by about `rise`, whatever its units."""
    count, exact = count_kinks(function), Compiled(function, len(w)).value(w)
    # Beside a large value only a large change shows, and widths are taken to be in proportion to it.
    decades, shown = np.zeros(count), max(rise, 1e-9 * abs(exact))
    for k, own in enumerate(np.eye(count)):
        for leap in 154 / 2 ** np.arange(10):
            change = abs(rounded(function, own * 10**decades, len(w)).value(w) - exact)
            decades[k] += leap if change < shown / 2 else -leap
    return 10**decades / shown * rise


def barriers(functions: Sequence[Smooth], d: int, weight: float = 1.0) -> list[Compiled]:
    """Multiples of the barriers of those functions whose domains have edges."""
    return _on_conditions(smoothing.barrier, functions, {}, d, weight)


def shortfalls(functions: Sequence[Smooth], d: int, margin: float) -> list[Compiled]:
    """Terms that vanish where a point is inside all the functions' domains, by this margin."""
    return _on_conditions(smoothing.shortfall, functions, {smoothing.MARGIN: margin}, d, 1.0)


def _on_conditions(cost: Cost, functions: Sequence[Smooth], values: Values, d: int, weight: float) -> list[Compiled]:
    return [
        Compiled(routines_of(kernels, {**function.values, **values}), d, weight)
        for function in functions
        if isinstance(function, FormulaRoutines) and (kernels := _of_conditions(cost, function.kernels))
    ]


@lru_cache(maxsize=128)
def _rounded(kernels: SmoothKernels) -> tuple[SmoothKernels, tuple[sp.Symbol, ...]]:
    formula, widths = smoothing.round_kinks(kernels.formula)
    return kernels_of(formula, kernels.domain), widths


@lru_cache(maxsize=128)
def _of_conditions(cost: Cost, kernels: SmoothKernels) -> SmoothKernels | None:
    conditions = (*kernels.domain.conditions, *(kernels.conditions if isinstance(kernels, DataKernels) else ()))
    if not conditions:
        return None
    return kernels_of(cost(kernels.formula, conditions), kernels.domain if cost is smoothing.barrier else Domain())
