"""Integrating in coordinates that can hold the point.

Theta is the better state until it rounds to the end of its range, as that of log(1 + exp(w)) does at w = 37. A run
that comes near there is taken again with w as its state.
"""

from __future__ import annotations

from copy import copy

import numpy as np

from flowopt.arrays import generic_signs
from flowopt.dynamics.integrators.integrate import integrate
from flowopt.dynamics.integrators.rest import integrate_to_rest
from flowopt.dynamics.integrators.segment import Options, Request, Runs, Segment
from flowopt.dynamics.status import DONE, IMPRECISE
from flowopt.dynamics.system import System
from flowopt.kernels.blocks import Layout
from flowopt.model.potential import Potential
from flowopt.model.saturation import FAR_THETA, rounding_errors


def solve(system: System, w0: np.ndarray, states: np.ndarray, request: Request, options: Options) -> Segment:
    """Integrate from the points `w0` (runs, d), which have these states, over any time from 0 to inf."""
    if system.is_dual and (np.abs(states) == FAR_THETA).any():
        system = copy(system)
        system.has_far_states = True
    segment = _solve(system, w0, states, request, options)
    if not system.may_saturate or not (runs := _is_lost(segment).nonzero()[0]).size:
        return segment
    potential = system.problem.geometry
    assert isinstance(potential, Potential)
    d = system.point_layout(Layout(states.shape[1])).d
    if primal := system.in_primal_coordinates():
        part = _solve(primal, w0[runs], w0[runs], request, options)
        part.state, part.last_state = (
            np.concatenate([potential._gradients_at(w[..., :d]), w[..., d:]], axis=-1) for w in (part.w, part.last_w)
        )
        segment.put(runs, part)
        runs = runs[part.outcome != DONE]
    if runs.size:
        # The Hessian may be singular on the way. Theta still serves if it is coarse only in passing.
        part = _solve(system, w0[runs], states[runs], request, options._replace(checks_rounding=False))
        for k, run in enumerate(runs):
            theta = np.vstack([part.state[k, : part.count[k]], part.last_state[k]])
            rounding = rounding_errors(system.problem._space, theta[:, :d], w0[run, :d]).max()
            if part.outcome[k] == DONE and rounding > max(options.rtol, 1e-11):
                segment.outcome[run] = IMPRECISE
            elif part.outcome[k] == DONE or part.last_t[k] >= segment.last_t[run] * (1 - options.rtol**0.5):
                segment.put(runs[k : k + 1], part.select([k]))
    return segment


def _is_lost(segment: Segment) -> np.ndarray:
    """Which runs' theta became too coarse, or was so from the start."""
    return (segment.outcome == IMPRECISE) | ((segment.outcome != DONE) & (segment.steps == 0))


def _solve(system: System, w0: np.ndarray, states: np.ndarray, request: Request, options: Options) -> Segment:
    if request.end == 0 or not len(states):
        segment = Segment.empty(len(states), 0, states.shape[1])
        segment.last_state[:], segment.last_w[:] = states, w0
        return segment
    runs = _begin(system, states, w0, request.end)
    if request.end == np.inf:
        return integrate_to_rest(system, runs, request.every_step, options)
    return integrate(system, runs, request, options)


def _begin(system: System, states: np.ndarray, w0: np.ndarray, horizon: float) -> Runs:
    """Some runs at their starts. A zero has no size, so how far it would go at its first speed serves."""
    # NumPy is slow to reduce many short rows.
    origins, units = np.ascontiguousarray(w0), np.abs(w0.T, order="C").max(axis=0)
    if not w0.all():
        nudged = states * (1 + 1e-9 * generic_signs(w0.shape[1]))
        with np.errstate(all="ignore"):
            rates, others = np.split(system.rates_at(np.vstack([states, nudged])), 2)
            moves = 1e6 * (system.points_at(states + 1e-6 * min(horizon, 1.0) * rates) - w0)
            units = np.where(units, units, np.nan_to_num(np.abs(moves).max(axis=1), nan=1.0, posinf=1.0))
            units[units == 0] = 1.0
            # A speed that is what remains of larger terms has their rounding, and cannot set a scale.
            is_slow = (np.abs(moves) < 1e-3 * units[:, None]) & (np.abs(others - rates) < 1e-6 * np.abs(rates))
        origins = np.where((w0 == 0) & is_slow, moves, w0)
    return Runs(states, origins, units)
