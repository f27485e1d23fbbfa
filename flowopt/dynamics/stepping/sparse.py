"""Stochastic MD on a linear model, at a cost in proportion to the entries of the sampled rows.

The gradient of a row is a multiple of that row, so in a separable geometry no other coordinate moves. What
would still touch them all is put off until the driver settles the lane. The step keeps two vectors, v and u:

- the point is `scale * v`, so an l2 penalty only shrinks `scale`;
- the sum for the average is `u + weight * v`, so a step only adds to `weight`, and corrects u where v moves.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from flowopt.dynamics.stepping.driver import Lanes, Stepper
from flowopt.dynamics.stepping.step import ALARM, SIZE
from flowopt.kernels.blocks import Layout, dot
from flowopt.kernels.gather import NEXT, SOON, prefetch_span
from flowopt.kernels.jit import inlined
from flowopt.kernels.matrices import Csr
from flowopt.kernels.pointers import Floats, Ints, add_to, at, call, prefetch
from flowopt.kernels.routine import Routine, routine
from flowopt.model.data import DataRoutines, Sample
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.formula import DIMENSION
from flowopt.symbolic.rows import without_data
from flowopt.symbolic.rules.rule import Rule

# The scalars that a step keeps.
_SCALE, _WEIGHT, _PREDICTION = range(3)
# Below this scale, the sum for the average would lose digits by cancellation.
_LEAST_SCALE = 1e-3
# The coordinates that go through the mirror map together.
_CHUNK = 16
# Longer vectors than this leave the processor's nearer caches.
_LONGEST_CACHED = 2**16


class _Lazy(NamedTuple):
    """What a step keeps. The entries of v and of u lie `spacing` apart."""

    v: Floats
    u: Floats
    scalars: Floats
    spacing: int
    d: int


class _Batch(NamedTuple):
    """The sample of a step: `ChosenRows`, the rows once they are chosen, and the slopes of their losses."""

    size: int
    choose: Routine
    rows: Ints
    chosen: Ints
    slopes: Floats
    # `DataKernels.prediction_slope`, and the scalar columns side by side.
    slope: Routine
    labels: Floats
    label_count: int


def sparse_step(problem: Problem, rule: Rule, sample: Sample, lanes: Lanes) -> Stepper | None:
    """Euler's step for a sample, if that is the rule and the problem has the structure for it."""
    geometry, layout, is_dual = problem.geometry, lanes.layout, rule.is_dual
    if not rule.is_euler or rule.states or layout.stride > 1 or problem._space.has_constraint:
        return None
    data, selection = sample
    model, decay = data.linear_model, _decay(data, layout.d)
    if model is None or decay is None or data.kernels.domain.conditions or not _is_one_scalar_map(geometry):
        return None
    assert isinstance(geometry, Potential)
    is_euclidean = geometry.kernels.slopes == geometry.kernels.variables and not geometry.domain.conditions
    if not is_euclidean and (decay or not is_dual or not data.is_sparse):
        return None

    # A sparse row jumps about, and finds both of a coordinate's numbers in one cache line.
    memory, spacing = layout.block(2), 2 if data.is_sparse else 1
    lazy = _Lazy(memory, memory[1 if data.is_sparse else layout.d :], np.zeros(3), spacing, layout.d)
    loss = data.kernels.prediction_slope.bind(data.values, layout), data.labels, len(model.labels)
    batch = _Batch(*selection, np.zeros(selection.size, np.int64), np.zeros(selection.size), *loss)
    settings: dict[str, Any] = {"lazy": lazy, "batch": batch, "decay": decay, "clock": lanes.clock}
    features = data.values[model.features]
    if data.is_sparse:
        mirror = None if is_euclidean else problem._space.mirror(Layout(_CHUNK))
        step = _sparse_step(features=Csr.of(features), mirror=mirror, chunks=Layout(_CHUNK).block(2), **settings)
    else:
        step = _dense_step(features=features, **settings)
    return Stepper(step, settle=_settle(lazy=lazy, is_euclidean=is_euclidean), is_in_place=True)


def _decay(data: DataRoutines, d: int) -> float | None:
    """The number c, if the loss is a linear model whose penalty has the gradient c w."""
    if data.linear_model is None or data.linear_model.decay is None:
        return None
    values = without_data(data.kernels.formula, data.values)
    return float(evaluate(data.linear_model.decay, {**values, DIMENSION: d}))


def _is_one_scalar_map(geometry: Any) -> bool:
    """Whether the mirror map is the same function of each coordinate alone, whatever the dimension."""
    return (
        isinstance(geometry, Potential)
        and geometry._coordinates.dimension is None
        and geometry._routines.separable
        and not geometry.kernels.slopes[0].has(DIMENSION)
    )


@inlined
def _begin(w: Floats, lazy: _Lazy) -> None:
    v, u, scalars, spacing, d = lazy
    for i in range(d):
        v[i * spacing], u[i * spacing] = w[i], 0.0
    scalars[_SCALE], scalars[_WEIGHT], scalars[_PREDICTION] = 1.0, 0.0, math.nan


@inlined
def _shrink(lazy: _Lazy, decay: float, numbers: Floats) -> float:
    """Count the point in the average and apply the penalty. The result is the step in the units of v."""
    (v, u, scalars, spacing, d), step = lazy, numbers[SIZE]
    scale, weight = scalars[_SCALE] * (1 - step * decay), scalars[_WEIGHT] + step * scalars[_SCALE]
    if not _LEAST_SCALE <= abs(scale) <= 1:
        for i in range(d):
            u[i * spacing] += weight * v[i * spacing]
            v[i * spacing] *= scale
        scale, weight, numbers[ALARM] = 1.0, 0.0, math.nan
    scalars[_SCALE], scalars[_WEIGHT] = scale, weight
    return step / scale


@routine
def _settle(_: int, w: Floats, *, lazy: _Lazy, is_euclidean: bool) -> None:
    v, u, scalars, spacing, d = lazy
    state, total = at(w, d), at(w, 2 * d)
    for i in range(d):
        w[i], total[i] = scalars[_SCALE] * v[i * spacing], u[i * spacing] + scalars[_WEIGHT] * v[i * spacing]
        if is_euclidean:
            state[i] = w[i]


@routine
def _dense_step(
    _n: int,
    w: Floats,
    _old: Floats,
    numbers: Floats,
    *,
    features: Floats,
    lazy: _Lazy,
    batch: _Batch,
    decay: float,
    clock: Ints,
) -> None:
    v, u, scalars, _, d = lazy
    count, choose, rows, chosen, slopes, slope, labels, label_count = batch
    numbers[ALARM] = 0.0
    if clock[0] == 0:
        _begin(w, lazy)
    prediction = at(scalars, _PREDICTION)
    for j in range(count):
        call(choose, j)
        row = chosen[j] = rows[0]
        prefetch_span(at(features, rows[SOON] * d), d)
        prefetch(at(labels, rows[SOON] * label_count))
        if j or not abs(prediction[0]) < math.inf:
            prediction[0] = scalars[_SCALE] * dot(at(features, row * d), v, d)
        call(slope, 1, at(slopes, j), prediction, at(labels, row * label_count))
    length = _shrink(lazy, decay, numbers) / count
    weight, following, broken = scalars[_WEIGHT], at(features, rows[NEXT] * d), 0
    for j in range(count):
        x, factor = at(features, chosen[j] * d), length * slopes[j]
        # The next prediction comes from two sums that need not wait for the slope, the slowest link.
        before, overlap = 0.0, 0.0
        for i in range(d):
            before, overlap = add_to(before, following[i] * v[i]), add_to(overlap, following[i] * x[i])
            move = factor * x[i]
            moved = v[i] - move
            v[i], u[i] = moved, u[i] + weight * move
            broken += not abs(moved) < math.inf
        prediction[0] = scalars[_SCALE] * (before - factor * overlap)
    if broken:
        numbers[ALARM] = math.nan


@routine
def _sparse_step(
    _n: int,
    w: Floats,
    _old: Floats,
    numbers: Floats,
    *,
    features: Csr,
    mirror: Routine | None,
    chunks: Floats,
    lazy: _Lazy,
    batch: _Batch,
    decay: float,
    clock: Ints,
) -> None:
    starts, indices, entries = features
    v, u, scalars, _, d = lazy
    count, choose, rows, chosen, slopes, slope, labels, label_count = batch
    theta, numbers[ALARM] = at(w, d), 0.0
    if clock[0] == 0:
        _begin(w, lazy)
    prediction = at(scalars, _PREDICTION)
    for j in range(count):
        call(choose, j)
        row = chosen[j] = rows[0]
        soon, size = starts[rows[SOON]], starts[rows[SOON] + 1] - starts[rows[SOON]]
        prefetch_span(at(indices, soon), size)
        prefetch_span(at(entries, soon), size)
        prefetch(at(labels, rows[SOON] * label_count))
        if d > _LONGEST_CACHED:
            for k in range(starts[rows[NEXT]], starts[rows[NEXT] + 1]):
                prefetch(at(v, 2 * indices[k]))
        product = 0.0
        for k in range(starts[row], starts[row + 1]):
            product += entries[k] * v[2 * indices[k]]
        prediction[0] = scalars[_SCALE] * product
        call(slope, 1, at(slopes, j), prediction, at(labels, row * label_count))
    length = _shrink(lazy, decay, numbers) / count
    weight, broken = scalars[_WEIGHT], 0
    for j in range(count):
        factor = length * slopes[j]
        for k in range(starts[chosen[j]], starts[chosen[j] + 1]):
            i, move = indices[k], factor * entries[k]
            if mirror:
                theta[i] -= move
            else:
                moved = v[2 * i] = v[2 * i] - move
                u[2 * i] += weight * move
                broken += not abs(moved) < math.inf

    points, duals = chunks, at(chunks, _CHUNK)
    for j in range(count if mirror else 0):
        stop = starts[chosen[j] + 1]
        for first in range(starts[chosen[j]], stop, _CHUNK):
            for k in range(_CHUNK):
                i = indices[min(first + k, stop - 1)]
                points[k], duals[k] = v[2 * i], theta[i]
            call(mirror, 1, points, duals)
            for k in range(min(_CHUNK, stop - first)):
                i = indices[first + k]
                u[2 * i] -= weight * (points[k] - v[2 * i])
                v[2 * i] = points[k]
                broken += not abs(points[k]) < math.inf
    if broken:
        numbers[ALARM] = math.nan
