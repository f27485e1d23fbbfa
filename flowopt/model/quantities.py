"""Any formula in a problem's variables, at many points."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from flowopt.arrays import Given
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.kernels.kernel import Kernel
from flowopt.labels import labels_along
from flowopt.memory import require_memory
from flowopt.model.kernels import FormulaKernels
from flowopt.model.matching import in_order_of
from flowopt.model.problem import Problem
from flowopt.symbolic.arrays import UNIT, Grid, Operation
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.formula import DIMENSION, Formula
from flowopt.symbolic.reading.from_sympy import Translator
from flowopt.symbolic.reading.inputs import axes_of, by_name
from flowopt.symbolic.reading.reader import read_all, tree_of
from flowopt.symbolic.selections import block_axes


def evaluate_at(problem: Problem, source: Any, params: Any, w: np.ndarray) -> np.ndarray:
    """Its values (..., *shape) at points (..., d). They are NaN where it is not real, and where a point is NaN."""
    d, given = w.shape[-1], _labelled_params(problem) | by_name(params, "params")
    variables = _variables(problem, tree_of(source, Translator(())).names() - given.keys(), d)
    given = {name: value for name, value in given.items() if name not in variables}
    (formula,), values = read_all([source], variables=variables, params=given, gives="anything")
    values = dict(in_order_of(problem._coordinates, formula, values, "params")[1])
    shape = tuple(1 if axis == UNIT else int(values[axis]) for axis in formula.shape)
    rows = w.reshape(-1, d)
    require_memory(2.0 * len(rows) * math.prod(shape), "This formula at every point", "Index the batch, or save less.")
    layout = Layout.suited_to(len(rows) // 64, d, not formula.expression.has(Operation))
    results = apply(partial(_kernel(formula).bind, values), layout, math.prod(shape), rows)
    results[np.isnan(rows[:, 0])] = np.nan
    return results.reshape(w.shape[:-1] + shape)


def _labelled_params(problem: Problem) -> dict[str, Any]:
    """The problem's parameters with the labels of their axes, so that other arrays are matched with them."""
    found, coordinates = {}, problem._coordinates
    for side in (problem.geometry, problem.objective):
        formula, values = side._as_read
        own = {axis: block.shape[k] for axis, block, k in block_axes(values, coordinates.blocks)}
        lengths = {**values, **own, **({} if coordinates.labels is None else {DIMENSION: coordinates.dimension})}
        for symbol in formula.parameters:
            labels = tuple(labels_along(lengths.get(axis)) for axis in axes_of(symbol))
            found[symbol.name] = Given(values[symbol], labels) if labels else values[symbol]
    return found


def _variables(problem: Problem, used: set[str], d: int) -> dict[str, tuple[int, ...]]:
    """The problem's own or, if a formula uses none of those, the one vector of its geometry or its objective."""
    sides = problem._coordinates, problem.objective._coordinates, problem.geometry._coordinates
    options = [{block.name: block.shape for block in side._replace(dimension=d).as_blocks} for side in sides]
    return next((shapes for shapes in options if used & shapes.keys()), options[0])


@lru_cache(maxsize=64)
def _kernel(formula: Formula) -> Kernel:
    kernels, axis = FormulaKernels(formula, Domain()), Grid.of(*formula.shape)
    output = kernels.stable(kernels.regularized(formula.expression))
    along = None if axis == UNIT else axis
    return Kernel("evaluate", [formula.variables], [output], along=along, margins=formula.assumed)
