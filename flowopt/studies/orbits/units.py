"""The units in which orbits are measured. They come from the map, so that no verdict depends on the origin."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from flowopt.arrays import generic_weights
from flowopt.studies.orbits.stepmap import StepMap

_SAMPLES, _GROUPS, _OCTAVES, _FIRST_STEPS = 9, 8, 72, 8
# Of a unit, so much keeps to the domain and still shows what is quadratic in the distance.
_SHARE = 0.1


class Units(NamedTuple):
    # For each coordinate of the state (d,), the distance over which the map bends.
    length: np.ndarray
    # The largest rounding of one step, in those lengths.
    noise: float


def units_of(stepmap: StepMap, ends: np.ndarray, step: np.ndarray, free: np.ndarray) -> Units:
    """For orbits that end at some states (n, d). A few of them speak for all, in their `free` coordinates."""
    rounding = _rounding(stepmap, ends)
    rows = np.flatnonzero(np.isfinite(np.where(free, ends + rounding, 0)).all(axis=1) & np.isfinite(ends).all(axis=1))
    if not len(rows):
        ends, rows = np.broadcast_to(stepmap.state0, ends.shape), np.arange(len(ends))
    rows = rows[step[rows].argsort()][:: -(-len(rows) // _SAMPLES)]
    ends, step, free, top = ends[rows], step[rows], free[rows], step.max()
    images = stepmap.after(ends, step, 1)
    # What a rounding of each coordinate does to the step, which is how one coordinate's reaches another.
    nudge = np.nan_to_num(rounding[rows], posinf=0) * 2 * generic_weights(ends.size).reshape(ends.shape)
    moved = np.abs(stepmap.after(ends + nudge, step, 1) - images)
    rounding = np.fmax(moved, np.spacing(np.maximum(np.abs(ends), np.abs(stepmap.state0))))

    # Where the map is straight, any unit will do in which the orbits' motion is not lost.
    # A coordinate may end where it began, as in a spiral, so the first steps count too.
    first = stepmap.trace(np.broadcast_to(stepmap.state0, ends.shape), step, _FIRST_STEPS)[0]
    travel = np.fmax.reduce(np.abs([ends, *first.swapaxes(0, 1)] - stepmap.state0))
    travel = np.maximum(travel, np.abs(images - ends))
    travel = np.where(travel > 1e3 * rounding, travel, 1e15 * np.maximum(rounding, 1e-200))
    bend = _linear_range(stepmap, ends, step, images, np.maximum(rounding, 1e-18 * travel), top)
    # Orbits that were thrown far out see the map at its coarsest.
    typical = partial(np.quantile, q=0.25, axis=0, method="lower")
    length = typical(np.where(np.isnan(bend) | ~free, travel, bend))
    if length.size > stepmap.d:
        response = _response_of_memory(stepmap, ends, step, length[: stepmap.d] * free[:, : stepmap.d])
        length[stepmap.d :] = typical(np.where(response > 1e3 * rounding, response, length))[stepmap.d :]
    return Units(length, float(typical((rounding * free / length).max(axis=1))))


def _response_of_memory(stepmap: StepMap, states: np.ndarray, step: np.ndarray, length: np.ndarray) -> np.ndarray:
    """How far (n, any) the next few steps carry each entry when the point is moved by its own unit.

    Memory at rest has no size of its own, and most rules are linear in it.
    """
    shift = np.zeros(states.shape)
    shift[:, : stepmap.d] = _SHARE * length * generic_weights(stepmap.d)
    still, *moved = (stepmap.trace(states + side * shift, step, 3)[0] for side in (0, 1, -1))
    return np.asarray(np.fmax.reduce(np.abs(moved - still), axis=(0, 2)) / _SHARE)


def _rounding(stepmap: StepMap, states: np.ndarray) -> np.ndarray:
    """Of the states, or of the points that they stand for if that is more. It is not finite past underflow."""
    rounding = np.spacing(np.abs(states))
    if stepmap.is_dual:
        w, product = stepmap.points(states), stepmap.problem.geometry._routines.product
        rounding[:, : stepmap.d] += np.abs(stepmap.evaluate(product, w, np.spacing(w)))
    return rounding


def _linear_range(
    stepmap: StepMap, states: np.ndarray, step: np.ndarray, images: np.ndarray, least: np.ndarray, top: float
) -> np.ndarray:
    """For each coordinate (n, d), the first offset at which the step's response is no longer in proportion, or NaN.

    At a degenerate minimum that is true of any offset, so the slope must also change noticeably at the `top` step.
    """
    n, d = states.shape
    groups = min(d, _GROUPS)
    sides = np.multiply.outer([1.0, -1.0], np.arange(d) % groups == np.arange(groups)[:, None])[:, :, None]
    found, before = np.full((n, d), np.nan), np.nan
    for octave in range(6, _OCTAVES):
        offset = least * 2.0**octave
        moved = states + sides * offset
        after = stepmap.after(moved.reshape(-1, d), np.tile(step, 2 * groups), 1).reshape(moved.shape)
        response = ((after - moved) - (images - states)).sum(axis=1, where=sides != 0)
        is_bent = (
            np.abs(response - 2 * before) > np.abs(response) / 4 + 32 * least + 0.1 * offset * step[:, None] / top
        ).any(axis=0)
        found, before = np.where(np.isnan(found) & is_bent, offset, found), response
        if not np.isnan(found).any():
            break
    return found
