"""The cycles that a scheme's orbits tend to.

An orbit converges ever more slowly as a doubling comes near, so iterating cannot tell its period.
Newton's method on the repeated map can, and its derivative gives the cycle's multipliers.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flowopt.dynamics.typed import columns_of
from flowopt.model.region import nearest_edges
from flowopt.model.saturation import FAR_THETA
from flowopt.roots import newton
from flowopt.studies.orbits.autonomous import is_constant
from flowopt.studies.orbits.stepmap import StepMap
from flowopt.studies.orbits.tangent import propagate
from flowopt.studies.orbits.units import Units, units_of

# Distances between states, in their `Units`: the same; on the same cycle soon; near enough for Newton.
_SAME, _SETTLING, _NEAR = 1e-9, 1e-3, 0.05
# In more dimensions than this, derivatives are taken in a Krylov space of this size, by Arnoldi's method.
_DIRECTIONS = 32
_NEWTON_STEPS = 16


class Cycles(NamedTuple):
    """For each of n step sizes, a state on a cycle (n, any) and its largest multiplier, or NaN for none."""

    states: np.ndarray
    multiplier: np.ndarray
    # Whether it has a multiplier of 1, which is left out, that belongs to the memory alone.
    has_neutral_memory: np.ndarray


class Attractors(NamedTuple):
    """For each of n orbits, the period of the cycle that it tends to, or 0, and a state (n, any) on that."""

    period: np.ndarray
    states: np.ndarray


@dataclass
class Tails:
    """The last states (n, any, any) of n orbits, each with its own step size, and what they show."""

    stepmap: StepMap
    step: np.ndarray
    states: np.ndarray

    @cached_property
    def free(self) -> np.ndarray:
        return ~_fading(self.stepmap, self.states)

    @cached_property
    def units(self) -> Units:
        return units_of(self.stepmap, self.states[:, -1], self.step, self.free)

    @cached_property
    def attractors(self) -> Attractors:
        return attractors(self.stepmap, self.units, self.states, self.step, self.free)


def _fading(stepmap: StepMap, tails: np.ndarray) -> np.ndarray:
    """Which entries (n, any) of the states are no part of a cycle: they drift towards an edge, or are never set."""
    d, part, last = stepmap.d, (tails.shape[1] + 2) // 3, tails[:, -1]
    early, late = tails[:, :part], tails[:, -part:]
    drift = (late.min(axis=1) > early.max(axis=1)) * 1.0 - (late.max(axis=1) < early.min(axis=1))
    edge, inward = nearest_edges(stepmap.problem.geometry, stepmap.points(last))
    remaining = np.abs(stepmap.points(last) - edge)
    is_close = remaining <= _SETTLING * np.abs(stepmap.w0 - edge)
    has_arrived = (drift[:, :d] == 0) & (remaining <= 1e4 * np.spacing(np.abs(edge)) + 1e-200) & (not stepmap.is_dual)
    has_arrived |= np.abs(stepmap.carrier0) == FAR_THETA
    found = np.zeros(last.shape, bool)
    found[:, :d] = np.isfinite(edge) & is_close & ((drift[:, :d] == -inward) | has_arrived)
    is_steady = (drift != 0) & (np.ptp(late, axis=1) > np.ptp(early, axis=1) / 2) | (np.abs(last) >= FAR_THETA / 1e9)
    rule = stepmap.recipe.rule
    for line, columns in zip(rule.states, columns_of(rule, d).values(), strict=True):
        if is_constant(rule, line.target):
            found[:, d:][:, columns] = True
        elif isinstance(columns, slice):
            found[:, d:][:, columns] = found[:, :d] & is_steady[:, d:][:, columns]
    return found


def attractors(stepmap: StepMap, units: Units, tails: np.ndarray, step: np.ndarray, free: np.ndarray) -> Attractors:
    """The cycles that some orbits tend to in their `free` coordinates."""
    last, d = tails[:, -1], stepmap.d
    weight = free / units.length
    longest = max(tails.shape[1] // 2, 1)
    gaps = (np.abs(tails[:, -2 : -longest - 2 : -1] - last[:, None]) * weight[:, None])[..., :d].max(axis=2)
    is_open = (gaps <= _SETTLING).any(axis=1) & ~_has_underflowed(stepmap, tails, free[:, :d])
    period, states, guesses = np.zeros(len(step), np.int64), last.copy(), last.copy()
    for p in range(1, gaps.shape[1] + 1):
        rows = np.flatnonzero(is_open & (gaps[:, p - 1] <= _NEAR))
        if not len(rows):
            continue
        repeated = np.abs(tails[rows, p:] - tails[rows, :-p]) * weight[rows, None]
        gap = repeated.max(axis=(1, 2))
        # An oscillation that is dying out repeats itself sooner at twice the true period.
        is_found = (gap <= _SAME) & (gaps[rows, : p - 1] > 1e-6 + 1e7 * (gap[:, None] + units.noise)).all(axis=1)
        if (unsure := ~is_found & (repeated[..., :d].max(axis=(1, 2)) <= _NEAR)).any():
            some = rows[unsure]
            cycles = find_cycles(stepmap, units, guesses[some], step[some], p, free[some])
            offset = last[some] - cycles.states
            distance = (np.abs(offset) * weight[some]).max(axis=1)
            is_found[unsure] = (distance <= 10 * _NEAR) & (
                np.abs(cycles.multiplier) <= 1 + 1e-8 + units.noise ** (2 / 3)
            )
            states[some[is_found[unsure]]] = cycles.states[is_found[unsure]]
            # An orbit that is slowly leaving this cycle has yet to come within reach of the doubled one.
            is_leaving = (cycles.multiplier.real < -1) & (distance < _NEAR / p**2)
            guesses[some[is_leaving]] += (offset * (_NEAR / p**2 / distance)[:, None])[is_leaving]
        period[rows[is_found]] = p
        is_open[rows[is_found]] = False
    # A slow spiral nearly repeats itself after a whole turn, although the cycle that it tends to is shorter.
    if len(rows := np.flatnonzero(period > 1)):
        orbits = stepmap.trace(states[rows], step[rows], period.max())[0]
        returns = (np.abs(orbits - states[rows, None]) * weight[rows, None])[..., :d].max(axis=2) <= _SAME
        returns &= period[rows, None] % np.arange(1, period.max() + 1) == 0
        period[rows] = np.where(returns.any(axis=1), returns.argmax(axis=1) + 1, period[rows])
    return Attractors(period, states)


def _has_underflowed(stepmap: StepMap, tails: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Whether an orbit was thrown so far past underflow that its way back looks like standing still."""
    w, geometry = stepmap.points(tails[:, -1]), stepmap.problem.geometry
    is_on_edge = free & (w == nearest_edges(geometry, w)[0]) & (w == stepmap.points(tails[:, -2]))
    return np.asarray(
        is_on_edge.any(axis=1)
        & ~np.isfinite(stepmap.evaluate(geometry._routines.product, w, is_on_edge * 1.0)).all(axis=1)
    )


def find_cycles(
    stepmap: StepMap, units: Units, guesses: np.ndarray, step: np.ndarray, period: int, free: np.ndarray
) -> Cycles:
    """Solve for states that return after `period` steps, by Newton's method in the `free` coordinates."""
    multiplier, has_neutral_memory = np.full(len(step), np.nan, complex), np.zeros(len(step), bool)
    scale, d, tolerance = units.length, stepmap.d, 1e-2 * _SAME + 16 * units.noise * period**2
    # What the derivative at an inexact state cannot tell from zero.
    rank_tolerance = 1e-7 + 10 * units.noise ** (2 / 3)

    def linearize(states: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residual = (stepmap.after(states, step[rows], period) - states) * free[rows] / scale
        basis, matrix = _derivative(stepmap, units, states, step[rows], period, free[rows], residual)
        missed = np.abs(residual[:, :d]).max(axis=1)
        is_lost = ~(np.isfinite(matrix).all(axis=(1, 2)) & (missed < 1))
        missed[is_lost], matrix[is_lost] = np.nan, 0
        # A multiplier of 1 belongs to a family of cycles, as on a line of minimizers. Moving only in the
        # directions that the map itself can take keeps to one of them.
        change = np.eye(basis.shape[1]) - matrix
        reachable, observable = change @ (inverse := np.linalg.pinv(change, rcond=rank_tolerance)), inverse @ change
        if states.shape[1] > d and (is_neutral := np.trace(observable, axis1=1, axis2=2) < basis.shape[1] - 0.5).any():
            # Memory may drift where the point does not feel it, as a sum of gradients does across a constraint.
            # A second difference has none of that.
            twice = (stepmap.after(states, step[rows], 2 * period) - states) * free[rows] / scale
            rest = (basis.mT @ (inverse @ (basis @ (2 * residual - twice)[..., None])))[..., 0]
            residual[is_neutral], change = rest[is_neutral], observable @ change
            has_neutral_memory[rows] = is_neutral & (
                np.abs(basis - observable @ basis)[..., :d].max(axis=(1, 2)) < 1e-2
            )
        inverse = reachable @ np.linalg.pinv(change @ reachable, rcond=rank_tolerance)
        moved = states + (basis.mT @ (inverse @ (basis @ residual[..., None])))[..., 0] * scale
        # A mean square that tends to 0 must not pass it.
        if (is_past := moved[:, d:] * states[:, d:] < 0).any():
            moved[:, d:][is_past & np.isnan(stepmap.after(moved, step[rows], 1)).any(axis=1, keepdims=True)] = 0
        errors = np.maximum(missed, np.abs(residual).max(axis=1))
        values = np.linalg.eigvals(matrix[is_solved := errors <= tolerance])
        values[np.abs(values - 1) < rank_tolerance] = 0
        multiplier[rows[is_solved]] = values[np.arange(len(values)), np.abs(values).argmax(axis=1)]
        return errors, moved - states

    # A step that crosses a face may well be worse, and lead straight to the cycle beyond.
    return Cycles(newton(linearize, guesses, _NEWTON_STEPS, tolerance, rise=100), multiplier, has_neutral_memory)


def _derivative(
    stepmap: StepMap,
    units: Units,
    states: np.ndarray,
    step: np.ndarray,
    period: int,
    free: np.ndarray,
    residual: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal directions (n, k, d), and the repeated map's derivative (n, k, k) along them."""
    n, d = states.shape

    def images(directions: np.ndarray) -> np.ndarray:
        starts, masks, sizes = (each.repeat(directions.shape[1], axis=0) for each in (states, free, step))
        found = propagate(stepmap, units, starts, directions.reshape(-1, d), masks, sizes, period)
        growth = np.where(found.is_complete, np.exp(period * found.rates), np.nan)
        return (growth[:, None] * found.directions).reshape(directions.shape)

    if d <= _DIRECTIONS:
        basis = np.broadcast_to(np.eye(d), (n, d, d))
        return basis, images(basis).mT
    basis, results = np.zeros((2, n, _DIRECTIONS, d))
    noise, direction = np.random.default_rng(0), residual
    for k in range(_DIRECTIONS):
        # Noise leads out of a subspace that the map leaves in place.
        direction = direction + 1e-13 * noise.standard_normal(d)
        for _ in range(2):
            direction = direction - (basis.mT @ (basis @ direction[..., None]))[..., 0]
        basis[:, k] = direction / np.linalg.norm(direction, axis=1, keepdims=True)
        direction = results[:, k] = images(basis[:, k, None])[:, 0]
    return basis, basis @ results.mT
