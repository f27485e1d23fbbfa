"""Stochastic MD on a linear model, at a cost in proportion to the entries of the sampled rows.

The gradient of a row is a multiple of that row, so in a separable geometry no other coordinate moves. What
would still touch them all is put off until the driver settles the lane. Until then:

- the point is `scale * w`, so that an l2 penalty only shrinks `scale`;
- the sum for the average is `total + weight * w`, so that a change of `w` by u only takes `weight * u` off `total`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import sympy as sp

from flowopt.dynamics.driver import Lanes
from flowopt.dynamics.oracle import Oracle, SampledOracle
from flowopt.kernels.blocks import Layout, copy, dot
from flowopt.kernels.gather import csr_settings, prefetch_span
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, Ints, at, call, prefetch
from flowopt.kernels.routine import Routine, routine
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.symbolic.arrays import axis_of
from flowopt.symbolic.calculus import gradient
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.formula import DIMENSION
from flowopt.symbolic.rows import without_data

_SCALE, _WEIGHT = range(2)
# Below this scale, `total` would lose digits by cancellation.
_LEAST_SCALE = 1e-3
# The coordinates that go through the mirror map together.
_CHUNK = 16


def sparse_step(problem: Problem, oracle: Oracle, lanes: Lanes, *, is_dual: bool) -> Routine | None:
    """Euler's step for a sample, if the problem has the structure for it. It gives `lanes` their `settle`."""
    geometry = problem.geometry
    if not isinstance(oracle, SampledOracle) or lanes.layout.stride > 1 or problem.space.has_constraint:
        return None
    data, (count, choose, rows) = oracle.objective, oracle.sample
    model = data.linear_model
    if model is None or data.kernels.domain.conditions or not _is_one_scalar_map(geometry):
        return None
    (w,) = data.kernels.variables
    shrinkage = sp.expand_mul(gradient(model.penalty, [w])[0] / w)
    is_euclidean = geometry.kernels.slopes == geometry.variables and not geometry.domain.conditions
    if is_euclidean:
        if axis_of(shrinkage) is not None or shrinkage.has(w):
            return None
    elif shrinkage != 0 or not is_dual or not data.is_sparse:
        return None

    d, features, pending = lanes.layout.d, data.values[model.features], np.array([1.0, 0.0])
    lanes.settle = _settle(pending=pending, alarm=lanes.alarm, is_euclidean=is_euclidean, d=d)
    shared: dict[str, Any] = {
        "choose": choose,
        "count": count,
        "rows": rows,
        "slope": data.kernels.prediction_slope.bind(data.values, lanes.layout),
        "labels": data.labels,
        "label_count": len(model.labels),
        "chosen": np.zeros(count, np.int64),
        "slopes": np.zeros(count + 1),
        "pending": pending,
        "alarm": lanes.alarm,
        "decay": float(
            evaluate(shrinkage, {**without_data(data.kernels.formula, data.values), DIMENSION: d})
        ),
        "d": d,
    }
    if not data.is_sparse:
        return _dense_step(features=features, **shared)
    mirror = None if is_euclidean else problem.space.mirror(Layout(_CHUNK))
    return _sparse_step(mirror=mirror, chunks=Layout(_CHUNK).block(2), **csr_settings(features), **shared)


def _is_one_scalar_map(geometry: Any) -> bool:
    """Whether the mirror map is the same function of each coordinate alone, whatever the dimension."""
    return (
        isinstance(geometry, Potential)
        and geometry.coordinates.dimension is None
        and geometry.routines.separable
        and not geometry.kernels.slopes[0].has(DIMENSION)
    )


@inlined
def _flush(w: Floats, total: Floats, pending: Floats, d: int) -> None:
    scale, weight = pending[_SCALE], pending[_WEIGHT]
    for i in range(d):
        total[i] += weight * w[i]
        w[i] *= scale
    pending[_SCALE], pending[_WEIGHT] = 1.0, 0.0


@inlined
def _shrink(
    w: Floats, total: Floats, step: float, decay: float, pending: Floats, alarm: Ints, d: int
) -> float:
    """Count the point in the average and apply the penalty. The result is the step in the units of `w`."""
    pending[_WEIGHT] += step * pending[_SCALE]
    pending[_SCALE] *= 1 - step * decay
    if not _LEAST_SCALE <= abs(pending[_SCALE]) <= 1:
        _flush(w, total, pending, d)
        alarm[0] = 1
    return step / pending[_SCALE]


@routine
def _settle(
    _: int,
    state: Floats,
    w: Floats,
    total: Floats,
    *,
    pending: Floats,
    alarm: Ints,
    is_euclidean: bool,
    d: int,
) -> None:
    _flush(w, total, pending, d)
    if is_euclidean:
        copy(state, w, d)
    alarm[0] = 0


@routine
def _dense_step(
    _: int,
    _state: Floats,
    w: Floats,
    total: Floats,
    step: Floats,
    *,
    features: Floats,
    choose: Routine,
    count: int,
    rows: Ints,
    slope: Routine,
    labels: Floats,
    label_count: int,
    chosen: Ints,
    slopes: Floats,
    pending: Floats,
    alarm: Ints,
    decay: float,
    d: int,
) -> None:
    prediction = at(slopes, count)
    for j in range(count):
        call(choose, j)
        row = chosen[j] = rows[0]
        prefetch_span(at(features, rows[1] * d), d)
        prefetch(at(labels, rows[1] * label_count))
        prediction[0] = pending[_SCALE] * dot(at(features, row * d), w, d)
        call(slope, 1, at(slopes, j), prediction, at(labels, row * label_count))
    length = _shrink(w, total, step[0], decay, pending, alarm, d) / count
    weight, broken = pending[_WEIGHT], 0
    for j in range(count):
        x, factor = at(features, chosen[j] * d), length * slopes[j]
        for i in range(d):
            move = factor * x[i]
            moved, summed = w[i] - move, total[i] + weight * move
            w[i], total[i] = moved, summed
            broken += not abs(moved) < math.inf
    if broken:
        alarm[0] = 1


@routine
def _sparse_step(
    _: int,
    theta: Floats,
    w: Floats,
    total: Floats,
    step: Floats,
    *,
    starts: Ints,
    indices: Ints,
    entries: Floats,
    mirror: Routine | None,
    chunks: Floats,
    choose: Routine,
    count: int,
    rows: Ints,
    slope: Routine,
    labels: Floats,
    label_count: int,
    chosen: Ints,
    slopes: Floats,
    pending: Floats,
    alarm: Ints,
    decay: float,
    d: int,
) -> None:
    prediction = at(slopes, count)
    for j in range(count):
        call(choose, j)
        row = chosen[j] = rows[0]
        soon, size = starts[rows[1]], starts[rows[1] + 1] - starts[rows[1]]
        prefetch_span(at(indices, soon), size)
        prefetch_span(at(entries, soon), size)
        prefetch(at(labels, rows[1] * label_count))
        product = 0.0
        for k in range(starts[row], starts[row + 1]):
            product += entries[k] * w[indices[k]]
        prediction[0] = pending[_SCALE] * product
        call(slope, 1, at(slopes, j), prediction, at(labels, row * label_count))
    length = _shrink(w, total, step[0], decay, pending, alarm, d) / count
    weight, broken = pending[_WEIGHT], 0
    for j in range(count):
        factor = length * slopes[j]
        for k in range(starts[chosen[j]], starts[chosen[j] + 1]):
            i, move = indices[k], factor * entries[k]
            if mirror:
                theta[i] -= move
            else:
                moved = w[i] = w[i] - move
                total[i] += weight * move
                broken += not abs(moved) < math.inf

    points, duals = chunks, at(chunks, _CHUNK)
    for j in range(count if mirror else 0):
        stop = starts[chosen[j] + 1]
        for first in range(starts[chosen[j]], stop, _CHUNK):
            for k in range(_CHUNK):
                i = indices[min(first + k, stop - 1)]
                points[k], duals[k] = w[i], theta[i]
            call(mirror, 1, points, duals)
            for k in range(min(_CHUNK, stop - first)):
                i = indices[first + k]
                total[i] -= weight * (points[k] - w[i])
                w[i] = points[k]
                broken += not abs(points[k]) < math.inf
    if broken:
        alarm[0] = 1
