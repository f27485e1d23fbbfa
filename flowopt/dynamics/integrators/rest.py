"""Flows over infinite time: integrate over ever longer spans, until the optimality conditions hold."""

from __future__ import annotations

import numpy as np

from flowopt.dynamics.integrators.integrate import integrate, points_of, rates_at
from flowopt.dynamics.integrators.segment import Options, Request, Segment
from flowopt.dynamics.integrators.tolerance import allowed_errors
from flowopt.dynamics.status import DIVERGED, DONE, MAX_STEPS
from flowopt.dynamics.system import System
from flowopt.progress import progress
from flowopt.solvers.search import EPSILON

_GROWTH = 3
_END_OF_TIME = 1e200


def integrate_to_rest(system: System, states: np.ndarray, every_step: bool, options: Options) -> Segment:
    runs, d = states.shape
    whole = Segment.empty(runs, 0, d)
    whole.last_state[:], whole.last_w[:] = states, points_of(system, states)
    moving = np.flatnonzero((rates_at(system, states) != 0).any(axis=1))
    elapsed, span, first_size = 0.0, 1.0, np.abs(whole.last_w)
    with progress("flow", runs) as report:
        while len(moving):
            origin, before, steps = whole.last_state[moving], whole.last_w[moving], whole.steps[moving]
            budget = options._replace(max_steps=max(options.max_steps - int(steps.min()), 1))
            part = integrate(system, origin, Request(span, every_step=every_step), budget)
            part.t[np.arange(part.t.shape[1]) < part.count[:, None]] += elapsed
            part.last_t += elapsed
            part.steps += steps

            goes_on = part.outcome == DONE
            # A weight that decays like 1/t would outlast the gradient's precision, so it is judged by its start.
            size = np.abs(part.last_w)
            scale = np.maximum(size, 30 * np.minimum(first_size[moving], size.max(axis=1, keepdims=True)))
            tolerance = options.atol + options.rtol * scale
            is_still = goes_on & (np.abs(part.last_w - before) <= tolerance).all(axis=1)
            if is_still.any():
                ends = origin[is_still], part.last_state[is_still], part.last_w[is_still]
                goes_on[is_still] = ~_is_optimal(system, *ends, span, options)
            elapsed += span
            span = (_GROWTH - 1) * elapsed
            part.outcome[goes_on & (part.steps >= options.max_steps)] = MAX_STEPS
            if elapsed > _END_OF_TIME:
                part.outcome[goes_on] = DIVERGED
            whole.put(moving, part, after=whole.count[moving])
            moving = moving[goes_on & (part.outcome == DONE)]
            report(runs - len(moving))
    return whole


def _is_optimal(
    system: System, origin: np.ndarray, states: np.ndarray, w: np.ndarray, span: float, options: Options
) -> np.ndarray:
    """Whether each coordinate's rate is zero to the tolerances, or only presses it against an edge."""
    with np.errstate(all="ignore"):
        rates, allowed = rates_at(system, states), allowed_errors(system, states, options.rtol, options.atol)
        # A coordinate that climbs out of 1e-30 is too small for the tolerances to see.
        is_climbing = (np.sign(rates) * states < 0) & (0.01 * np.abs(states) < allowed)
        allowed = np.where(is_climbing, 0.01 * np.abs(states), allowed)
        # A rate is as good as zero if an error within the tolerances could account for it.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (3, states.shape[1]))
        noise, response = np.zeros((2, *rates.shape))
        for direction in (np.sign(rates), -np.sign(rates), *signs):
            noise = np.fmax(noise, np.abs(rates_at(system, states + direction * allowed) - rates))
            response = np.fmax(response, np.abs(points_of(system, states + direction * allowed) - w))
        # A coordinate whose state moves unseen gets only the error that the others still show.
        is_hidden = response < 0.01 * (options.atol + options.rtol * np.abs(w))
        is_hidden &= is_climbing | (allowed >= options.rtol)
        rounding = min(10 * EPSILON / options.rtol, 1)
        shown = np.fmax.reduce(np.where(is_hidden, 0, np.abs(rates) / noise), axis=1, keepdims=True, initial=rounding)
        pressing = np.where(np.abs(rates) <= 10 * noise * np.where(is_hidden, np.minimum(shown, 1), 1), 0.0, rates)
        # An explicit method keeps that error alive, but it cancels over the span.
        drift = origin - states
        is_drifting = is_hidden & (pressing == 0) & (np.abs(drift) > allowed + 10 * rounding * noise * span)
        pressing = np.where(is_drifting, drift / span, pressing)
        # Follow the others far beyond the present state. If they point inward, the point moves visibly.
        reach = np.where(pressing, 100 * (1 + np.abs(states)) / np.abs(pressing), 0.0).max(axis=1, keepdims=True)
        shift = np.abs(points_of(system, states - reach * pressing) - w)
    scale = np.abs(w).max(axis=1, keepdims=True)
    return np.asarray((shift <= 1e3 * options.atol + np.sqrt(options.rtol) * scale).all(axis=1))
