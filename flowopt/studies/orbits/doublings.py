"""The step sizes at which periods double, by continuation of a cycle in the step size."""

from __future__ import annotations

import warnings

import numpy as np

from flowopt.dynamics.typed import columns_of
from flowopt.errors import RunWarning
from flowopt.studies.orbits.clocks import clocks_of
from flowopt.studies.orbits.cycles import Tails, attractors, find_cycles
from flowopt.studies.orbits.stepmap import TAIL, StepMap
from flowopt.studies.orbits.units import Units

_LONGEST_PERIOD = TAIL // 2
_PROBES = 16
_MOST_BRANCHES = 24
_SETTLING_STEPS = 5000
# Cycles get finer with their period. They are followed while its fourth power times the rounding is below this.
_COARSEST = 1e-2


def doublings(tails: Tails) -> np.ndarray:
    """The step sizes at which periods double, from the first cycle on a grid until that leads to chaos."""
    stepmap, units, step, free = tails.stepmap, tails.units, tails.step, tails.free
    found, reached, top, branch = [], 0.0, step.max(), None
    period, states = tails.attractors
    for _ in range(_MOST_BRANCHES):
        if branch is None:
            if not len(rows := np.flatnonzero((period > 0) & (step > reached))):
                break
            row = rows[step[rows].argmin()]
            branch = states[row], step[row], period[row]
        state, size, length = branch
        if length >= _LONGEST_PERIOD:
            break
        if units.noise * length**4 > _COARSEST:
            _leave_out(
                size,
                "float64 cannot resolve them, since the orbits are small for their distance from the origin. Shift the "
                "variables towards it.",
            )
            break
        state, reached = _continue_branch(stepmap, units, state, size, length, free[row], top)
        if name := _lasting_memory(stepmap, units, state, reached, length, free[row]):
            if (period[step > size] != length).any():
                _leave_out(
                    size,
                    f"they depend on the state {name}, which does not settle, so that no one cycle can be followed. "
                    "Read them from `period`, on a finer grid.",
                )
            break
        branch = _switch_branch(stepmap, units, state, reached, length, free[row]) if reached < top else None
        if branch and branch[2] == 2 * length:
            found.append(reached)
    return np.array(found)


def _leave_out(step: float, reason: str) -> None:
    warnings.warn(f"Doublings beyond the step {step:.6g} are left out: {reason}", RunWarning, stacklevel=5)


def _lasting_memory(
    stepmap: StepMap, units: Units, state: np.ndarray, step: float, period: int, free: np.ndarray
) -> str | None:
    """A state that sways a cycle's multiplier but is not settled by the cycle, as a running maximum or a count."""
    rule, d = stepmap.recipe.rule, stepmap.d
    if not (columns := columns_of(rule, d)):
        return None
    count = len(columns) + 1
    masks, sizes = np.zeros((count, len(state))), np.full(count, step)
    for mask, own in zip(masks, columns.values(), strict=False):
        mask[d:][own] = free[d:][own]
    # Away from zero, where a maximum does not undo it. The last row is the cycle itself.
    nudges = 1e-2 * masks * np.where(np.abs(state) > 1e-6 * units.length, state, units.length)
    cycles = find_cycles(stepmap, units, state + nudges, sizes, period, np.tile(free, (count, 1)))
    is_kept = (np.abs(cycles.states - cycles.states[-1] - nudges) < 0.1 * np.abs(nudges)).any(axis=1)
    is_felt = np.abs(np.abs(cycles.multiplier) - np.abs(cycles.multiplier[-1])) > 1e-6 + 100 * units.noise ** (2 / 3)
    drift = np.abs(stepmap.after(state[None], sizes[:1], period)[0] - state) / units.length
    for k, line in enumerate(rule.states):
        if (is_kept[k] and is_felt[k]) or (line.target in clocks_of(rule).tested and (drift * masks[k] > 1e-4).any()):
            return str(line.target.name)
    return None


def _continue_branch(
    stepmap: StepMap, units: Units, state: np.ndarray, step: float, period: int, free: np.ndarray, top: float
) -> tuple[np.ndarray, float]:
    """Follow a cycle to larger steps for as long as it is stable. Gives its last state and step size."""
    width = 0.5 * step / period**2
    for _ in range(200):
        sizes = np.minimum(step + width * np.arange(1, _PROBES + 1) / _PROBES, max(top, step))
        guesses = np.tile(state, (_PROBES, 1))
        cycles = find_cycles(stepmap, units, guesses, sizes, period, np.tile(free, (_PROBES, 1)))
        good = int(np.append(np.abs(cycles.multiplier) < 1, False).argmin())
        if good:
            state, step = cycles.states[good - 1], sizes[good - 1]
            around = np.abs(cycles.multiplier[good - 1 : good + 1])
            if good < _PROBES and around[1] - around[0] < 1e-4:
                return state, float(np.interp(1, around, sizes[good - 1 : good + 1]))
        width *= 4 if good == _PROBES else 1 / _PROBES
        if step >= top or width < 1e-11 * step:
            break
    return state, step


def _switch_branch(
    stepmap: StepMap, units: Units, state: np.ndarray, step: float, period: int, free: np.ndarray
) -> tuple[np.ndarray, float, int] | None:
    """The cycle that takes over where one has ceased to be stable: its state, a step size and its period."""
    # From where the multiplier has clearly moved, to a few times as far as the doubled cycle can last.
    sizes = step * (1 + np.geomspace(1e-6 + 10 * units.noise ** (2 / 3) / period, min(3e-2, 0.5 / period**2), 20))
    noise = np.random.default_rng(0).standard_normal(len(state)) * (np.arange(len(state)) < stepmap.d)
    offset = 1e-2 / period**2 * noise * free * units.length
    # The nudge is one that the map makes itself, so as to keep what it conserves.
    response = stepmap.after((state + offset)[None], sizes[:1], period)[0] - state - offset
    nudged = state + np.nan_to_num(response) * free / 2 + 1e-6 * offset
    settled = stepmap.after(nudged[None], sizes, _SETTLING_STEPS * max(period // 4, 1))
    tails, _ = stepmap.trace(settled, sizes, TAIL)
    found, states = attractors(stepmap, units, tails, sizes, np.tile(free, (len(sizes), 1)))
    rows = np.flatnonzero(found == 2 * period)
    if not len(rows):
        rows = np.flatnonzero((found > 0) & ((found != period) | (sizes > step * (1 + 1e-4))))[:3]
    if not len(rows):
        return None
    # Just beyond, the new cycle is hard to tell from the old one, and further on it may have ended.
    row = rows[2 * len(rows) // 3]
    return states[row], sizes[row], found[row]
