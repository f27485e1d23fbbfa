"""Flows over infinite time: integrate over ever longer spans, until the optimality conditions hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.dynamics.integrators.integrate import integrate
from flowopt.dynamics.integrators.segment import THRIFTY, Options, Request, Runs, Segment
from flowopt.dynamics.integrators.tolerance import allowed_errors
from flowopt.dynamics.status import DIVERGED, DONE, END_OF_TIME, IMPRECISE, MAX_STEPS
from flowopt.dynamics.system import System
from flowopt.kernels.blocks import Layout
from flowopt.model.plateau import is_on_a_plateau
from flowopt.progress import progress
from flowopt.solvers.search import EPSILON

_GROWTH = 3
# Up to this dimension, rest is also tested along the directions of least curvature.
_LARGEST_WITH_CURVATURE = 1000
# A run whose moves have shrunk in a steady ratio for so many spans is nearing a degenerate minimum. It gets
# `_PATIENCE` steps for each further one, and has arrived if it stalls with so small a share of its way left.
_STEADY, _PATIENCE, _NEAR = 4, 20_000, 0.01
# A run that has taken this share of its steps, and whose swings shrink by less than a tenth in a span, cannot rest.
_CIRCLING_SHARE = 0.03


def integrate_to_rest(system: System, starts: Runs, every_step: bool, options: Options) -> Segment:
    runs, d = starts.states.shape
    whole = Segment.empty(runs, 0, d)
    whole.last_state[:], whole.last_w[:] = starts.states, system.points_at(starts.states)
    moving = np.flatnonzero((system.rates_at(starts.states) != 0).any(axis=1))
    moves, way = np.zeros((runs, _STEADY + 1)), np.zeros(runs)
    elapsed, span = 0.0, 1.0
    with progress("flow", runs) as report, np.errstate(all="ignore"):
        while len(moving):
            origin, before, steps = whole.last_state[moving], whole.last_w[moving], whole.steps[moving]
            here = starts.select(moving)._replace(states=origin)
            ratios = moves[moving, 1:] / moves[moving, :-1]
            is_near = (np.abs(ratios / ratios[:, -1:] - 1) < 0.1).all(axis=1) & (ratios < 0.99).all(axis=1)
            is_near &= moves[moving, -1] < _NEAR * way[moving] * (1 / ratios[:, -1] - 1)
            budget = min(options.max_steps - int(steps.min()), _PATIENCE if is_near.all() else options.max_steps)
            part = integrate(system, here, Request(span, every_step=every_step), options._replace(max_steps=budget))
            part.t[np.arange(part.t.shape[1]) < part.count[:, None]] += elapsed
            part.last_t += elapsed
            part.steps += steps

            goes_on, move = part.outcome == DONE, np.abs(part.last_w - before)
            has_stalled = (part.outcome >= MAX_STEPS) & (part.steps < options.max_steps)
            part.outcome[has_stalled & is_near] = DONE
            moves[moving] = np.column_stack([moves[moving, 1:], move.max(axis=1)])
            way[moving] += moves[moving, -1]
            # A weight that decays like 1/t would outlast the gradient's precision, so it is judged by its start.
            size = np.abs(part.last_w)
            scale = np.maximum(size, 30 * np.minimum(np.abs(here.origins), size.max(axis=1, keepdims=True)))
            is_still = goes_on & (move <= options.atol + options.rtol * scale).all(axis=1)
            if is_still.any():
                ends = here._replace(states=part.last_state).select(is_still)
                goes_on[is_still] = ~_is_optimal(system, ends, origin[is_still], part.last_w[is_still], span, options)
            is_long = goes_on & (part.steps > _CIRCLING_SHARE * options.max_steps)
            if not system.descends and is_long.any():
                ends = part.last_state[is_long]
                part.outcome[is_long] = np.where(
                    _circles(system, here.select(is_long), ends, span, options), DIVERGED, DONE
                )
            elapsed += span
            span = (_GROWTH - 1) * elapsed
            part.outcome[goes_on & (part.steps >= options.max_steps)] = MAX_STEPS
            if elapsed > END_OF_TIME:
                part.outcome[goes_on] = DIVERGED
            whole.put(moving, part, after=whole.count[moving])
            moving = moving[goes_on & (part.outcome == DONE)]
            report(runs - len(moving))
    for run in np.flatnonzero(whole.outcome == DONE):
        if is_on_a_plateau(system.problem, whole.last_w[run, : system.point_layout(Layout(d)).d]):
            whole.outcome[run] = IMPRECISE
    return whole


def _circles(system: System, starts: Runs, ends: np.ndarray, span: float, options: Options) -> np.ndarray:
    """For each run, whether it goes to and fro as widely after a span as before it."""
    times = span / 8 * np.sort(np.random.default_rng(0).random(512))
    request, widths = Request(times[-1], times), []
    for runs in starts, starts._replace(states=ends):
        part = integrate(system, runs, request, options._replace(method=THRIFTY))
        w = np.full((len(ends), len(times), ends.shape[1]), np.nan)
        w[part.outcome == DONE, : part.w.shape[1]] = part.w[part.outcome == DONE]
        widths.append(np.ptp(w, axis=1).max(axis=1))
    is_wide = widths[1] > np.maximum(0.9 * widths[0], 1e3 * (options.atol + options.rtol * np.abs(w).max(axis=(1, 2))))
    return np.asarray(is_wide & (np.abs(np.diff(w, axis=1)).sum(axis=1).max(axis=1) > 4 * widths[1]))


def _is_level(system: System, states: np.ndarray, rates: np.ndarray, allowed: np.ndarray, free: np.ndarray) -> Any:
    """For each run, whether a move within the tolerances could cancel the rates of the `free` coordinates (d,) at once.

    Each of them alone is easily cancelled by the fastest mode, behind which a slow one may hide.
    """
    count, d = int(free.sum()), len(free)
    if system.separable or not 1 < count <= _LARGEST_WITH_CURVATURE:
        return True
    nudged = states[:, None] + allowed[:, None] * np.random.default_rng(0).normal(size=(2 * count + 8, d))
    changes = system.rates_at(nudged.reshape(-1, d)).reshape(nudged.shape) - rates[:, None]
    changes, rates = np.nan_to_num(changes[..., free], nan=0.0), rates[:, None, free]
    scale = np.abs(changes).max(axis=1, keepdims=True) + np.abs(rates) + 1e-300
    _, curvatures, directions = np.linalg.svd(changes / scale / np.sqrt(nudged.shape[1]), full_matrices=False)
    reach = 10 * np.sqrt(count) * (curvatures + EPSILON * curvatures[:, :1])
    return (np.abs((directions * (rates / scale)).sum(axis=2)) <= reach).all(axis=1)


def _is_optimal(
    system: System, ends: Runs, origin: np.ndarray, w: np.ndarray, span: float, options: Options
) -> np.ndarray:
    """The KKT conditions: each rate is zero to the tolerances, or only presses its coordinate against an edge."""
    states = ends.states
    with np.errstate(all="ignore"):
        rates, (allowed, on_w) = system.rates_at(states), allowed_errors(system, ends, options)
        # A coordinate that climbs out of 1e-30 is too small for the tolerances to see.
        is_climbing = (np.sign(rates) * states > 0) & (0.01 * np.abs(states) < allowed)
        allowed = np.where(is_climbing, 0.01 * np.abs(states), allowed)
        # A rate is as good as zero if an error within the tolerances could account for it.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (3, states.shape[1]))
        noise, response = np.zeros((2, *rates.shape))
        for direction in (np.sign(rates), -np.sign(rates), *signs):
            noise = np.fmax(noise, np.abs(system.rates_at(states + direction * allowed) - rates))
            response = np.fmax(response, np.abs(system.points_at(states + direction * allowed) - w))
        # A coordinate whose state moves unseen gets only the error that the others still show.
        is_hidden = response < 0.01 * on_w
        is_hidden &= is_climbing | (allowed >= options.rtol)
        rounding = min(10 * EPSILON / options.rtol, 1)
        shown = np.fmax.reduce(np.where(is_hidden, 0, np.abs(rates) / noise), axis=1, keepdims=True, initial=rounding)
        pressing = np.where(np.abs(rates) <= 10 * noise * np.where(is_hidden, np.minimum(shown, 1), 1), 0.0, rates)
        # An explicit method keeps that error alive, but it cancels over the span.
        drift = states - origin
        is_drifting = is_hidden & (pressing == 0) & (np.abs(drift) > allowed + 10 * rounding * noise * span)
        pressing = np.where(is_drifting, drift / span, pressing)
        # Follow the others far beyond the present state. If they point inward, the point moves visibly.
        reach = np.where(pressing, 100 * (1 + np.abs(states)) / np.abs(pressing), 0.0).max(axis=1, keepdims=True)
        shift = np.abs(system.points_at(states + reach * pressing) - w)
    scale = np.abs(w).max(axis=1, keepdims=True)
    is_optimal = (shift <= 1e3 * on_w + np.sqrt(options.rtol) * scale).all(axis=1)
    free = (pressing == 0) & ~is_hidden
    share = max(1, 2**18 // states.shape[1] ** 2)
    for pattern in {row.tobytes(): row for row in free[is_optimal]}.values():
        alike = np.flatnonzero(is_optimal & (free == pattern).all(axis=1))
        for runs in np.split(alike, range(share, len(alike), share)):
            is_optimal[runs] = _is_level(system, states[runs], rates[runs], allowed[runs], pattern)
    return np.asarray(is_optimal)
