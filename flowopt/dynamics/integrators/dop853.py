"""One step of Dormand and Prince's method of order 8 on a block, with a step size for each lane."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from flowopt.dynamics.integrators.events import stopping_at_events
from flowopt.dynamics.integrators.review import Review, overrule
from flowopt.dynamics.integrators.segment import Method, Options
from flowopt.dynamics.integrators.tolerance import PEAK, Tolerance, own_tolerance, point_tolerances, remember
from flowopt.dynamics.system import System
from flowopt.kernels.blocks import Layout, copy, lane_maxima
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, Ints, at, call, where
from flowopt.kernels.routine import Routine, routine

_STAGES, _WIDTH = 12, 16
# The block that holds each stage, and each that dense output adds. A block is used again once no row needs its stage,
# and two are `_SPARE` between a step's last stage and those. Each stage's point is held in the block for the end.
_BLOCKS = (0, 1, 2, 3, 4, 1, 2, 5, 6, 7, 8, 9, 3, 4, 10, 11)
_SPARE, _LAST = 3, 9
# The step sizes are spread over this many numbers at most, which is a multiple of any stride.
_TILE = 4096
# No sound step ends so many tolerances from its last stage, and further than it has moved.
THROWN = 1e4
# The error of a whole run is a few times that of a step, and more so between the steps' ends.
_SAFETY, _DENSE_SAFETY = 0.1, 0.002


class _Stages(NamedTuple):
    rate: Routine
    # For each row of the tableau, its weights and the blocks of `slopes` that they apply to.
    weights: Floats
    blocks: Ints
    slopes: Floats
    # The step of each number in a tile.
    steps: Floats
    state: Floats
    new_state: Floats
    new_w: Floats
    zeros: Floats


def dop853(system: System, layout: Layout, options: Options, *, dense: bool) -> Method:
    (d, stride), space, faces = layout, system.problem._space, system.faces(layout)
    tolerance = Tolerance(system, layout, options, _DENSE_SAFETY if dense else _SAFETY)
    view, tile = faces.view if faces else system.view(layout), min(d, _TILE // stride)
    state, new_state, new_w, zeros = (layout.block() for _ in range(4))
    slopes, samples = layout.block(1 + max(_BLOCKS if dense else _BLOCKS[:_STAGES])), layout.block(3 * bool(faces))
    stages = _Stages(system.rate(layout, faces), *_table(), slopes, layout.rows(tile), state, new_state, new_w, zeros)
    attempt = _attempt(
        stages=stages,
        view=view,
        review=Review(system, layout, options, tolerance, view),
        tolerance=tolerance,
        samples=samples,
        has_faces=bool(faces),
        is_projected=system.is_dual and space.has_equalities and not (faces or space.softmax),
        # Two blocks that are idle once the error is estimated. Dense output needs the stages, but adds two.
        work=slopes[(_LAST + 1 if dense else 1) * d * stride :],
        rows=layout.rows(4),
        **layout._asdict(),
    )
    is_cut, extend, interpolate = layout.rows(), None, None
    if faces:
        attempt = stopping_at_events(attempt, faces, layout, state, new_w, samples, is_cut)
    if dense:
        extend = _extend(stages=stages, terms=layout.rows(7 * tile), size=d * stride)
        interpolate = _interpolate(view=view, terms=slopes, base=state, **layout._asdict())
    return Method(
        attempt, extend, interpolate, state, new_state, new_w, is_cut, tolerance.scales, tolerance.first_reach
    )


@cache
def _table() -> tuple[np.ndarray, np.ndarray]:
    """SciPy's coefficients without their zeros: each row's weights, and the blocks that they apply to."""
    from scipy.integrate import DOP853

    rows = [*DOP853.A, DOP853.B, DOP853.E5, DOP853.E3, *DOP853.A_EXTRA, *DOP853.D]
    weights, stages = np.zeros((len(rows), _WIDTH)), np.zeros((len(rows), _WIDTH), np.int64)
    for k, row in enumerate(rows):
        (used,) = np.nonzero(row)
        weights[k, : len(used)], stages[k, : len(used)] = row[used], np.take(_BLOCKS, used)
    return weights, stages


@inlined
def _combine(out: Floats, base: Floats, stages: _Stages, slopes: Floats, row: int, size: int, count: int) -> None:
    """`out = base + step * (a row's combination of the slopes)` for `count` numbers, four slopes to a pass."""
    weights, blocks, steps = stages.weights, stages.blocks, stages.steps
    for start in range(0, count, _TILE):
        tile, old, new = min(_TILE, count - start), at(base, start), at(out, start)
        for j in range(row * _WIDTH, (row + 1) * _WIDTH, 4):
            a, b, c, e = weights[j], weights[j + 1], weights[j + 2], weights[j + 3]
            p, q = at(slopes, blocks[j] * size + start), at(slopes, blocks[j + 1] * size + start)
            r, s = at(slopes, blocks[j + 2] * size + start), at(slopes, blocks[j + 3] * size + start)
            if j == row * _WIDTH:
                for k in range(tile):
                    new[k] = old[k] + steps[k] * (a * p[k] + b * q[k] + c * r[k] + e * s[k])
            elif a != 0.0:
                for k in range(tile):
                    new[k] += steps[k] * (a * p[k] + b * q[k] + c * r[k] + e * s[k])


@routine
def _attempt(
    n: int,
    step: Floats,
    left: Floats,
    error: Floats,
    *,
    stages: _Stages,
    view: Routine,
    review: Review,
    tolerance: Tolerance,
    samples: Floats,
    has_faces: bool,
    is_projected: bool,
    work: Floats,
    rows: Floats,
    d: int,
    stride: int,
) -> None:
    rate, _, _, slopes, steps, state, new_state, new_w, zeros = stages
    size, has_features = d * stride, review.has_features
    trial, w, high, low = work, at(work, size), at(slopes, _SPARE * size), at(slopes, (_SPARE + 1) * size)
    # The first stage is not carried over from the last step, so that any lane can take up a new run.
    last, gap, stiffness, worst = at(slopes, _LAST * size), rows, at(rows, stride), at(rows, 2 * stride)
    thrown = at(rows, 3 * stride)
    call(rate, n, slopes, state, new_w)
    # The last stage of a step and the first of the next are at one time, so they show the fastest rate of decay.
    for k in range(size):
        high[k] = abs(slopes[k] - last[k])
    lane_maxima(low, high, n, d, stride)
    for lane in range(n):
        # A fast mode that has died down shows less, so it is forgotten slowly.
        measured = max(0.9 * stiffness[lane], low[lane] / gap[lane])
        measured = where((error[lane] <= 1.0) & (gap[lane] > 0.0), measured, stiffness[lane])
        stiffness[lane] = where(step[lane] == 0.0, 0.0, measured)
    remember(tolerance, state, new_w, size)
    copy(review.start, new_w, size * has_features)
    for lane in range(n):
        if step[lane] == 0.0:
            step[lane] = math.inf
            for k in range(lane, size, stride):
                step[lane] = min(step[lane], 0.1 * (abs(state[k]) + 0.1) / abs(slopes[k]))
    for lane in range(n):
        step[lane] = where(1.01 * step[lane] >= left[lane], left[lane], step[lane])
    for i in range(min(d, _TILE // stride)):
        copy(at(steps, i * stride), step, stride)

    # The rows lead to each stage in turn, then to the new state, then to the two estimates of its error.
    for row in range(1, _STAGES + 3):
        out = new_state if row < _STAGES else low if row == _STAGES + 2 else high
        _combine(out, state if row <= _STAGES else zeros, stages, slopes, row, size, size)
        if row < _STAGES:
            call(rate, n, at(slopes, _BLOCKS[row] * size), new_state, new_w)
        elif row == _STAGES:
            if is_projected:  # As the last stage has been, or their multipliers would count as a gap.
                call(view, n, new_w, high)
            for k in range(size):
                low[k], new_state[k] = abs(new_state[k] - high[k]), high[k]
            lane_maxima(gap, low, n, d, stride)
            # The estimates skip the early stages. One that meets a steep wall throws the later ones back to calm.
            for k in range(size):
                low[k] = low[k] > abs(high[k] - state[k]) + THROWN * own_tolerance(tolerance, abs(state[k]))
            lane_maxima(thrown, low, n, d, stride)

    halfway = samples if has_faces else review.middle
    for k in range(size * (has_features or has_faces)):
        halfway[k] = 0.5 * (state[k] + new_state[k]) + 0.125 * steps[k % _TILE] * (slopes[k] - last[k])
    copy(review.middle, halfway, size * (has_features and has_faces))
    copy(at(samples, size), new_state, size * has_faces)

    # The tolerances are on w, so the estimate is carried there through the view.
    for k in range(size):
        trial[k] = new_state[k] + high[k]
    copy(w, new_w, size)
    call(view, n, w, trial)
    copy(new_w, w, size)
    call(view, n, new_w, new_state)
    on_w = trial
    point_tolerances(on_w, tolerance, new_w, size)
    copy(at(samples, 2 * size), on_w, size * has_faces)
    for k in range(size):
        w[k] = abs(w[k] - new_w[k]) / on_w[k]
    for k in range(size):
        scale = 1.0 / own_tolerance(tolerance, tolerance.scales[PEAK * size + k])
        high[k], low[k] = abs(high[k]) * scale, abs(low[k]) * scale
    lane_maxima(error, w, n, d, stride)
    lane_maxima(worst, high, n, d, stride)
    lane_maxima(high, low, n, d, stride)
    for lane in range(n):
        fifth, third = worst[lane], where(thrown[lane] != 0.0, math.nan, high[lane])
        # Hairer's extrapolation from the estimates of orders 5 and 3. A NaN in any of them comes through.
        damping = (fifth + 1e-150) / math.sqrt(fifth * fifth + 0.01 * third * third + 1e-300)
        # It fails for a mode that decays within the step. For that, this bounds the error's ratio to the estimate.
        least = (step[lane] * stiffness[lane] / 3.5) ** 8
        damping = where(least > damping, min(least, 4.0), damping)
        error[lane] = where(fifth > error[lane], fifth + 0.0 * error[lane], error[lane]) * where(
            third > 1e100, 1.0, damping
        )
    if review.routine:
        call(review.routine, n, worst, new_state, new_w, on_w)
        overrule(error, worst, n)


@routine
def _extend(n: int, w: Floats, trial: Floats, *, stages: _Stages, terms: Floats, size: int) -> None:
    """It overwrites its two blocks, and puts the polynomial's terms in the place of the slopes."""
    rate, _, _, slopes, steps, state, new_state, new_w, zeros = stages
    final = at(slopes, _BLOCKS[_STAGES] * size)
    copy(w, new_w, size)
    call(rate, n, final, new_state, w)
    for k in range(3):
        _combine(trial, state, stages, slopes, _STAGES + 3 + k, size, size)
        call(rate, n, at(slopes, _BLOCKS[_STAGES + 1 + k] * size), trial, w)
    for start in range(0, size, _TILE):
        tile, part = min(_TILE, size - start), at(slopes, start)
        for j in range(3, 7):
            _combine(at(terms, j * tile), zeros, stages, part, _STAGES + 3 + j, size, tile)
        for k in range(tile):
            change = new_state[start + k] - state[start + k]
            first, last = steps[k] * part[k], steps[k] * final[start + k]
            terms[k], terms[tile + k], terms[2 * tile + k] = change, first - change, 2.0 * change - first - last
        for j in range(7):
            copy(at(part, j * size), at(terms, j * tile), tile)


@routine
def _interpolate(
    n: int,
    w: Floats,
    state: Floats,
    fraction: Floats,
    *,
    view: Routine,
    terms: Floats,
    base: Floats,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    for i in range(d):
        for lane in range(n):
            k, x = i * stride + lane, fraction[lane]
            tail = terms[4 * size + k] + (1.0 - x) * (terms[5 * size + k] + x * terms[6 * size + k])
            tail = terms[2 * size + k] + (1.0 - x) * (terms[3 * size + k] + x * tail)
            state[k] = base[k] + x * (terms[k] + (1.0 - x) * (terms[size + k] + x * tail))
    call(view, n, w, state)
