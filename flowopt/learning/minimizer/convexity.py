"""The check that potentials pass, applied to a penalized objective within its constraint."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import sympy as sp
from scipy import sparse

from flowopt.learning.minimizer.functions import over_all_rows
from flowopt.learning.minimizer.relaxation import Relaxation
from flowopt.model.data import DataRoutines
from flowopt.model.routines import FormulaRoutines, Smooth, hessians
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.domains.composition import is_proved_convex
from flowopt.symbolic.domains.counterexamples import CounterexampleSearch
from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.domains.sampling import Sampler

# The rows that suggest where to look: together if their mean has a formula, and otherwise one at a time.
_TOGETHER, _ALONE = 64, 4
_LINE = np.r_[-(4.0 ** np.arange(6, -25, -1)), 4.0 ** np.arange(-24, 7)]


def is_convex(relaxation: Relaxation) -> bool:
    """Whether rules prove it, or else no line that the search suspects shows otherwise with all the rows."""
    objective, feasible, origin = relaxation.objective.routines, relaxation.feasible, relaxation.origin

    def restored(points: np.ndarray) -> np.ndarray:
        return np.array([feasible.inside(point, origin) for point in points])

    if not isinstance(objective, FormulaRoutines):
        moves, lines = np.random.default_rng(0).standard_normal((2, 6, len(origin))) * relaxation.scales.lengths
        return not any(map(partial(_has_concavity, relaxation), restored(origin + moves), lines))
    formula, values, low, high = objective.kernels.formula, objective.values, feasible.low, feasible.high
    ends = [(low.min(), high.max())] if formula.is_vector else zip(low, high, strict=True)
    box = {column: (values[column].min(), values[column].max()) for column in formula.columns}
    box.update(zip(formula.variables, ends, strict=True))
    if is_proved_convex(formula.expression, formula.variables, Ranges(values, box)):
        return True

    psi = relaxation.psi.routines

    def completed(points: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        if relaxation.penalty:
            matrices = matrices + relaxation.penalty * hessians(psi.product, points, in_lanes=False)
        return feasible.tangential(feasible.tangential(matrices).swapaxes(1, 2))

    return not any(
        _has_concavity(relaxation, point, direction)
        for expression, region in _samples(objective, origin)
        for point, direction in CounterexampleSearch(expression, region).suspects(restored, completed)
    )


def _samples(objective: Smooth, origin: np.ndarray) -> Iterator[tuple[sp.Expr, Sampler]]:
    """The objective as formulas with no data. Rows are spread evenly, with those of each column's extremes."""
    parts = [objective]
    if isinstance(objective, DataRoutines):
        is_joined = objective.kernels.mean is not None
        rows = np.linspace(0, objective.count - 1, _TOGETHER if is_joined else _ALONE).astype(int)
        rows = np.unique(np.r_[rows, objective.labels.argmin(axis=0), objective.labels.argmax(axis=0)])
        parts = [over_all_rows(objective.subset(chosen)) for chosen in (rows[None] if is_joined else rows[:, None])]
    for part in parts:
        assert isinstance(part, FormulaRoutines)
        formula, values = part.kernels.formula, dict(part.values)
        values |= {c: (values[c].toarray() if sparse.issparse(values[c]) else values[c])[0] for c in formula.columns}
        yield (
            formula.expression,
            Sampler(Chart(formula.variables, values, len(origin)), part.kernels.domain, None, origin),
        )


def _has_concavity(relaxation: Relaxation, point: np.ndarray, direction: np.ndarray) -> bool:
    """Whether the slope drops, or the value is below a tangent, somewhere on a line, at any scale."""
    exact, feasible, scales = relaxation.exact, relaxation.feasible, relaxation.scales
    direction = feasible.tangential(direction)
    reach = np.hypot(point, relaxation.origin) @ abs(direction) or scales.lengths @ abs(direction)
    steps = _LINE * reach / (direction @ direction)
    points = point + np.outer(steps, direction)
    kept = feasible.contains(points) & np.isfinite([*map(relaxation.psi.value, points)])
    steps, points = steps[kept], points[kept]
    values, gradients = np.array([*map(exact.value, points)]), np.reshape([*map(exact.gradient, points)], points.shape)
    # Entry (i, j) is about the move from point i to point j.
    moves = steps - steps[:, None]
    rises = (gradients @ direction)[:, None] * moves
    noise = 1e-12 * (abs(values) + scales.value + abs(points * gradients).sum(axis=1))
    slack = 1e-7 * (abs(gradients) + abs(exact.gradient(relaxation.origin))) @ abs(direction)
    is_below = values[:, None] + rises - values > noise + noise[:, None]
    is_apart = abs(moves) * abs(direction).max() > 1e-14 * abs(point).max()
    return bool((is_below | (is_apart & (rises + rises.T > (slack + slack[:, None]) * abs(moves)))).any())
