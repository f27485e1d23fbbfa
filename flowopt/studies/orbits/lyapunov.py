"""The largest Lyapunov exponent, from the growth of a tangent along an orbit."""

from __future__ import annotations

import numpy as np

from flowopt.kernels.blocks import Layout
from flowopt.model.region import nearest_edges
from flowopt.model.saturation import FAR_THETA
from flowopt.studies.orbits.autonomous import reads_k_or_t
from flowopt.studies.orbits.cycles import Tails, find_cycles
from flowopt.studies.orbits.stepmap import StepMap
from flowopt.studies.orbits.tangent import LEAST_GROWTH, propagate


def exponents(tails: Tails, steps: int) -> np.ndarray:
    """The mean logarithmic growth per step (n,), over the second half of orbits of so many steps."""
    stepmap, units, step, last = tails.stepmap, tails.units, tails.step, tails.states[:, -1]
    rule, d, free = stepmap.recipe.rule, stepmap.d, tails.free.copy()
    # Orbits that start on a face stay on it, and so do their tangents.
    is_on_face = stepmap.w0 == nearest_edges(stepmap.problem.geometry, stepmap.w0)[0]
    is_on_face &= np.abs(stepmap.carrier0) == FAR_THETA if stepmap.is_dual else stepmap.recipe.is_closed
    is_fading = ~free[:, :d] & ~is_on_face & stepmap.is_dual
    free[:, :d] = ~(is_fading | is_on_face)
    noise = np.random.default_rng(0).standard_normal(free.shape[1]) * free
    # The tangent starts early enough to have turned towards the direction of fastest growth.
    states = last if reads_k_or_t(rule) else stepmap.after(None, step, steps // 4)
    direction = np.nan_to_num(noise / np.linalg.norm(noise, axis=1, keepdims=True))
    states, direction = propagate(stepmap, units, states, direction, free, step, steps // 2 - steps // 4)[:2]
    rates = propagate(stepmap, units, states, direction, free, step, steps - steps // 2).rates
    # A change of memory that the point never feels does not fade either, and hides how fast a cycle attracts.
    # The same goes for the part of a symmetric matrix that is skew.
    has_skew = bool(stepmap.problem._coordinates.symmetric)
    if (rule.states or has_skew) and (is_level := np.abs(rates) < 1e-3).any():
        periods, states = tails.attractors
        for period in np.unique(periods[is_level & (periods > 0)]):
            rows = np.flatnonzero(is_level & (periods == period))
            found = find_cycles(stepmap, units, states[rows], step[rows], period, free[rows])
            own = np.log(np.maximum(np.abs(found.multiplier), LEAST_GROWTH)) / period
            rates[rows] = np.where((found.has_neutral_memory | has_skew) & ~np.isnan(own), own, rates[rows])
    return np.maximum(rates, _edge_exponents(stepmap, step, last, is_fading))


def _edge_exponents(stepmap: StepMap, step: np.ndarray, last: np.ndarray, is_fading: np.ndarray) -> np.ndarray:
    """The slowest rate (n,) at which a coordinate fades into an edge. There theta's distances do not shrink,
    but the point's do, as the inverse of the curvature."""
    result = np.full(len(step), -np.inf)
    if not len(rows := np.flatnonzero(is_fading.any(axis=1))):
        return result
    theta, is_fading, span = last[rows, : stepmap.d], is_fading[rows], 64
    drift = (stepmap.after(last[rows], step[rows], span)[:, : stepmap.d] - theta) * is_fading / span
    start, edge = stepmap.carrier0, nearest_edges(stepmap.problem.geometry, stepmap.points(theta))[0]
    # Come back to where the distance to the edge is small, but not yet lost to rounding.
    near = np.fmax(1e-11 * np.abs(stepmap.w0 - edge), np.sqrt(np.abs((stepmap.w0 - edge) * np.spacing(edge))))
    for _ in range(200):
        if not (is_lost := is_fading & ~(np.abs(stepmap.points(theta) - edge) > near)).any():
            break
        theta = np.where(is_lost, start + 0.8 * (theta - start), theta)
    w, geometry, ones = stepmap.points(theta), stepmap.problem.geometry, is_fading * 1.0
    motion = stepmap.evaluate(geometry._routines.solve, w, drift)
    third, change = geometry.kernels.derivative(2).bind(geometry._values, Layout(stepmap.d)), np.empty(w.shape)
    for blocks in zip(change, w, ones, motion, strict=True):
        third(1, *blocks)
    rates = -change / stepmap.evaluate(geometry._routines.product, w, ones)
    result[rows] = rates.max(axis=1, where=is_fading, initial=-np.inf)
    return result
