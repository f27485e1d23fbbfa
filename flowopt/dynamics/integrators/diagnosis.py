"""Why a run has stopped short, judged by the field around its last state."""

from __future__ import annotations

import numpy as np

from flowopt.dynamics.integrators.segment import STUCK, Segment
from flowopt.dynamics.status import DIVERGED, FAILED, LEFT_DOMAIN, SINGULAR
from flowopt.dynamics.system import System

# A step times the fastest rate, in an oscillation. Stability limits it to about 6, and far less shows noise or a kink.
_LEAST_PHASE, _MOST_PHASE = 0.01, 3


def rushing_runs(system: System, origins: np.ndarray, segment: Segment) -> np.ndarray:
    """The runs that stopped though the field ahead is fast and sound: not at a pole, nor on their way to infinity."""
    if not (runs := segment.outcome.nonzero()[0]).size:
        return runs
    runs = runs[np.isin(segment.outcome[runs], (DIVERGED, SINGULAR, FAILED, STUCK))]
    states, size = segment.last_state[runs], np.abs(segment.last_w[runs]).max(axis=1)
    with np.errstate(all="ignore"):
        rates = system.rates_at(states)
        speed, length = np.abs(rates).max(axis=1), 1e-3 * np.abs(states).max(axis=1)
        ahead = np.abs(system.rates_at(states + length[:, None] * (rates / speed[:, None]))).max(axis=1)
        is_rushing = (speed / 2 < ahead) & (ahead < np.inf) & (length / ahead < 1e-10 * segment.last_t[runs])
    return runs[is_rushing & (size < 1e6 * (1 + np.abs(origins[runs]).max(axis=1)))]


def oscillating_runs(system: System, segment: Segment, outcome: int) -> np.ndarray:
    """The runs with this outcome whose steps resolve their fastest rate."""
    if not (runs := np.flatnonzero(segment.outcome == outcome)).size:
        return runs
    states = segment.last_state[runs]
    fastest = system.fastest_rates(states, 1e-7 * (1 + np.abs(states).max(axis=1, keepdims=True)), 8)
    phase = fastest * segment.last_t[runs] / segment.steps[runs].clip(1)
    return runs[(phase > _LEAST_PHASE) & (phase < _MOST_PHASE)]


def explain_stuck(system: System, starts: np.ndarray, segment: Segment) -> None:
    """Give a status to the runs whose steps shrank to nothing."""
    if not len(stuck := (segment.outcome == STUCK).nonzero()[0]):
        return
    starts, states = starts[stuck], segment.last_state[stuck]
    with np.errstate(all="ignore"):
        size, first_size = (np.abs(system.points_at(part)).max(axis=1) for part in (states, starts))
        rates = system.rates_at(states)
        speed, first_speed = (np.abs(part).max(axis=1) for part in (rates, system.rates_at(starts)))
        nudge = 1e-5 * np.maximum(np.abs(states), np.abs(starts)).max(axis=1, initial=1e-10) / speed
        ahead = states + nudge[:, None] * rates
        at_edge = (np.isnan(system.points_at(ahead)) | np.isnan(system.rates_at(ahead))).any(axis=1)
        is_racing = ~(speed <= 1e4 * first_speed) | (speed == np.inf)
    causes = [
        (size > 1e6 * (1 + first_size), DIVERGED),
        (at_edge & (speed < np.inf), LEFT_DOMAIN),
        (is_racing & (size > 2 * first_size), DIVERGED),
        (is_racing & (not system.is_dual), SINGULAR),
    ]
    segment.outcome[stuck] = np.select([holds for holds, _ in causes], [status for _, status in causes], FAILED)
