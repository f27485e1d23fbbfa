"""The largest Lyapunov exponent, from a twin orbit that is pulled back close after each step."""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics.stepping.driver import Lanes
from flowopt.kernels.blocks import copy, fill
from flowopt.kernels.pointers import Floats, Ints, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.studies.orbits.edges import nearest_edges
from flowopt.studies.orbits.stepmap import StepMap
from flowopt.studies.orbits.units import Units

# The twin's least distance, relative to the units or to how far the orbit has gone.
_DISTANCE = 1e-8


def exponents(
    stepmap: StepMap, units: Units, step: np.ndarray, steps: int, last: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """The mean logarithmic growth per step (n,), over the second half of the orbits that end at `last`."""
    n, d = free.shape
    free = free | (not stepmap.is_dual)
    sums, counts = np.zeros((2, n))
    noise = np.random.default_rng(0).standard_normal(d)

    # The root of the rounding is the distance that balances it against the bend of the map.
    distances = np.maximum(_DISTANCE, np.sqrt(units.rounding))

    def bind(lanes: Lanes) -> Routine:
        layout = lanes.layout
        return _with_twin(
            advance=stepmap.bind(lanes),
            advance_twin=stepmap.bind(lanes),
            mirror=stepmap.problem.space.mirror(layout) if stepmap.is_dual else None,
            frees=free.astype(float),
            noise=noise / np.linalg.norm(noise),
            sums=sums,
            counts=counts,
            run=lanes.run,
            clock=lanes.clock,
            steps=steps,
            start=stepmap.state0,
            lengths=units.length * distances / _DISTANCE,
            # A step that shrinks the distance by more than this leaves only rounding.
            least_growth=10 * max(_DISTANCE, math.sqrt(units.noise)),
            blocks=layout.block(5),
            rows=layout.rows(4),
            d=d,
            stride=layout.stride,
        )

    stepmap.run(stepmap.state0, step, steps, bind=bind)
    return np.maximum(sums / counts, _edge_exponents(stepmap, step, last, free))


def _edge_exponents(stepmap: StepMap, step: np.ndarray, last: np.ndarray, free: np.ndarray) -> np.ndarray:
    """The slowest rate (n,) at which a coordinate fades into an edge. There theta's distances do not shrink,
    but the point's do, as the inverse of the curvature."""
    result = np.full(len(step), -np.inf)
    if not len(rows := np.flatnonzero(~free.all(axis=1))):
        return result
    theta, is_fading, span = last[rows], ~free[rows], 64
    drift = (stepmap.after(theta, step[rows], span) - theta) * is_fading / span
    routines = stepmap.problem.geometry.routines

    def curvature(theta: np.ndarray) -> np.ndarray:
        w = stepmap.evaluate(routines.inverse, theta)  # type: ignore[union-attr]
        return np.log(stepmap.evaluate(routines.product, w, is_fading * 1.0))

    start, edge = stepmap.state0, nearest_edges(stepmap.problem.geometry, stepmap.points(theta))[0]
    # Come back to where the distance to the edge is small, but not yet lost to rounding.
    near = np.fmax(1e-11 * np.abs(stepmap.w0 - edge), np.sqrt(np.abs((stepmap.w0 - edge) * np.spacing(edge))))
    for _ in range(200):
        if not (is_lost := is_fading & ~(np.abs(stepmap.points(theta) - edge) > near)).any():
            break
        theta = np.where(is_lost, start + 0.8 * (theta - start), theta)
    share = 1e-2 * np.abs((theta - start) / drift).min(axis=1, keepdims=True, where=is_fading, initial=np.inf)
    rates = (curvature(theta) - curvature(theta + share * drift)) / share
    result[rows] = rates.max(axis=1, where=is_fading, initial=-np.inf)
    return result


@routine
def _with_twin(
    n: int,
    state: Floats,
    w: Floats,
    total: Floats,
    step: Floats,
    *,
    advance: Routine,
    advance_twin: Routine,
    mirror: Routine | None,
    frees: Floats,
    noise: Floats,
    sums: Floats,
    counts: Floats,
    run: Ints,
    clock: Ints,
    steps: int,
    start: Floats,
    lengths: Floats,
    least_growth: float,
    blocks: Floats,
    rows: Floats,
    d: int,
    stride: int,
) -> None:
    size, k = d * stride, clock[0]
    direction, free, twin, twin_w = blocks, at(blocks, size), at(blocks, 2 * size), at(blocks, 3 * size)
    distance, growth, logs, counted = rows, at(rows, stride), at(rows, 2 * stride), at(rows, 3 * stride)
    # The twin starts early enough to have turned towards the direction of fastest growth.
    if k < steps // 4:
        call(advance, n, state, w, total, step)
        return
    if k == steps // 4:
        for i in range(d):
            for lane in range(n):
                free[i * stride + lane] = frees[run[lane] * d + i]
                direction[i * stride + lane] = noise[i]
    if k == steps // 2:
        fill(logs, 0.0, 2 * stride)

    fill(distance, _DISTANCE, n)
    for i in range(d):
        for lane in range(n):
            gone = abs(state[i * stride + lane] - start[i]) * free[i * stride + lane] / lengths[i]
            distance[lane] = max(distance[lane], _DISTANCE * gone)
    for i in range(d):
        for lane in range(n):
            j = i * stride + lane
            twin[j] = state[j] + distance[lane] * lengths[i] * direction[j]
    copy(twin_w, w if mirror else twin, size)
    if mirror:
        call(mirror, n, twin_w, twin)
    call(advance_twin, n, twin, twin_w, at(blocks, 4 * size), step)
    call(advance, n, state, w, total, step)

    fill(growth, 0.0, n)
    for i in range(d):
        for lane in range(n):
            j = i * stride + lane
            twin[j] = (twin[j] - state[j]) * free[j] / (distance[lane] * lengths[i])
            growth[lane] += twin[j] ** 2
    for lane in range(n):
        growth[lane] = math.sqrt(growth[lane])
        is_valid = growth[lane] < math.inf
        logs[lane] += where(is_valid, math.log(max(growth[lane], least_growth)), 0.0)
        counted[lane] += is_valid
    for i in range(0, size, stride):
        for lane in range(n):
            # A twin that has merged keeps its direction. One that has left the domain tries the other side.
            kept = where(growth[lane] < math.inf, direction[i + lane], -direction[i + lane])
            is_apart = (growth[lane] > least_growth) & (growth[lane] < math.inf)
            direction[i + lane] = where(is_apart, twin[i + lane] / growth[lane], kept)

    if k + 1 == steps:
        for lane in range(n):
            if step[lane]:
                sums[run[lane]], counts[run[lane]] = logs[lane], counted[lane]
