"""The largest Lyapunov exponent, from a twin orbit that is pulled back close after each step."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp

from flowopt.dynamics.stepping.step import Clock, Recipe, State, advance, axes_of
from flowopt.dynamics.typed import columns_of
from flowopt.kernels import functions
from flowopt.kernels.graph import COORDINATES, Name
from flowopt.model.maps import Maps
from flowopt.model.saturation import FAR_THETA
from flowopt.studies.orbits.autonomous import has_clock
from flowopt.studies.orbits.cycles import Attractors, find_cycles
from flowopt.studies.orbits.edges import nearest_edges
from flowopt.studies.orbits.stepmap import StepMap
from flowopt.studies.orbits.units import Units

# The twin's least distance, relative to the units or to how far the orbit has gone.
_DISTANCE = 1e-8
_START, _LEAST_GROWTH = sp.symbols("start least_growth")


def exponents(
    stepmap: StepMap,
    units: Units,
    step: np.ndarray,
    steps: int,
    last: np.ndarray,
    free: np.ndarray,
    attractors: Callable[[], Attractors],
) -> np.ndarray:
    """The mean logarithmic growth per step (n,), over the second half of the orbits that end at `last`."""
    rule, d = stepmap.recipe.rule, stepmap.d
    # Orbits that start on a face stay on it, and so do their twins.
    is_on_face = stepmap.w0 == nearest_edges(stepmap.problem.geometry, stepmap.w0)[0]
    is_on_face &= np.abs(stepmap.carrier0) == FAR_THETA if stepmap.is_dual else stepmap.recipe.is_closed
    is_fading = ~free[:, :d] & ~is_on_face & stepmap.is_dual
    free = free.copy()
    free[:, :d] = ~(is_fading | is_on_face)
    noise = np.random.default_rng(0).standard_normal(free.shape[1]) * free
    # The root of the rounding is the distance that balances it against the bend of the map.
    length = units.length * np.maximum(_DISTANCE, np.sqrt(units.rounding)) / _DISTANCE
    parts = [length[:d], *(length[d:][columns] for columns in columns_of(rule, d).values())]
    values = {_length(k): part for k, part in enumerate(parts)} | {
        _START: stepmap.carrier0[0],
        # A step that shrinks the distance by more than this leaves only rounding.
        _LEAST_GROWTH: 10 * max(_DISTANCE, math.sqrt(units.noise)),
    }
    more = (COORDINATES, *axes_of(rule)) * 2 + (None, None)
    twin = {"transition": _with_twin, "more": more, "values": {"twin": values}}
    # The twin starts early enough to have turned towards the direction of fastest growth.
    states = last if has_clock(rule) else stepmap.after(None, step, steps // 4)
    direction = np.nan_to_num(noise / np.linalg.norm(noise, axis=1, keepdims=True))
    states = np.hstack([states, direction, free, np.zeros((len(step), 2))])
    states = stepmap.after(states, step, steps // 2 - steps // 4, **twin)
    states[:, -2:] = 0
    logs, count = stepmap.after(states, step, steps - steps // 2, **twin)[:, -2:].T
    rates = logs / count
    # A change of memory that the point never feels does not fade either, and hides how fast a cycle attracts.
    if rule.states and (is_level := np.abs(rates) < 1e-3).any():
        periods, states = attractors()
        for period in np.unique(periods[is_level & (periods > 0)]):
            rows = np.flatnonzero(is_level & (periods == period))
            found = find_cycles(stepmap, units, states[rows], step[rows], period, free[rows])
            own = np.log(np.maximum(np.abs(found.multiplier), values[_LEAST_GROWTH])) / period
            rates[rows] = np.where(found.is_idle & ~np.isnan(own), own, rates[rows])
    return np.maximum(rates, _edge_exponents(stepmap, step, last, is_fading))


def _edge_exponents(stepmap: StepMap, step: np.ndarray, last: np.ndarray, is_fading: np.ndarray) -> np.ndarray:
    """The slowest rate (n,) at which a coordinate fades into an edge. There theta's distances do not shrink,
    but the point's do, as the inverse of the curvature."""
    result = np.full(len(step), -np.inf)
    if not len(rows := np.flatnonzero(is_fading.any(axis=1))):
        return result
    theta, is_fading, span = last[rows, : stepmap.d], is_fading[rows], 64
    drift = (stepmap.after(last[rows], step[rows], span)[:, : stepmap.d] - theta) * is_fading / span
    routines = stepmap.problem.geometry._routines

    def curvature(theta: np.ndarray) -> np.ndarray:
        w = stepmap.evaluate(routines.inverse, theta)  # type: ignore[union-attr]
        return np.log(stepmap.evaluate(routines.product, w, is_fading * 1.0))

    start, edge = stepmap.carrier0, nearest_edges(stepmap.problem.geometry, stepmap.points(theta))[0]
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


def _with_twin(recipe: Recipe, maps: Maps, state: State, clock: Clock) -> tuple[State, Any]:
    """A step that also keeps the twin's direction, the free entries, and the sum and count of the logarithms."""
    graph, is_dual, axes = maps.graph, recipe.rule.is_dual, [COORDINATES, *axes_of(recipe.rule)]
    *kept, logs, count = state.declared
    memory, direction, free = kept[: len(axes) - 1], kept[-2 * len(axes) : -len(axes)], kept[-len(axes) :]
    lengths = [graph.parameter(Name("twin", _length(k)), axis) for k, axis in enumerate(axes)]
    start, least_growth = (
        graph.parameter(Name("twin", _START), COORDINATES),
        graph.parameter(Name("twin", _LEAST_GROWTH)),
    )

    here = [state.carrier if is_dual else state.w, *memory]
    gone = graph.reduce("max", abs(here[0] - start) * free[0] / lengths[0])
    distances = [_DISTANCE * graph.apply(functions.maximum, gone, 1) * length for length in lengths]
    new, averaged = advance(recipe, maps, state._replace(declared=tuple(memory)), clock)
    maps.point = state.w
    beside, *others = (x + distance * u for x, distance, u in zip(here, distances, direction, strict=True))
    w, carrier = maps.primal(beside) if is_dual else (beside, beside)
    twin, _ = advance(recipe, maps, State(w, carrier, tuple(others)), clock)

    gaps = [twin.carrier - new.carrier + 0 * twin.w if is_dual else twin.w - new.w]
    gaps += [a - b for a, b in zip(twin.declared, new.declared, strict=True)]
    gaps = [gap * own / distance for gap, own, distance in zip(gaps, free, distances, strict=True)]
    squares = [graph.reduce("sum", gap * gap) if axis else gap * gap for gap, axis in zip(gaps, axes, strict=True)]
    growth = graph.apply("sqrt", sum(squares[1:], squares[0]))
    is_valid = growth < math.inf
    logs += graph.where(is_valid, graph.apply(functions.log, graph.apply(functions.maximum, growth, least_growth)), 0)
    # A twin that has merged keeps its direction. One that has left the domain tries the other side.
    direction = [
        graph.where(is_valid, graph.where(growth > least_growth, gap / growth, u), -u)
        for gap, u in zip(gaps, direction, strict=True)
    ]
    return new._replace(
        declared=(*new.declared, *direction, *free, logs, count + graph.where(is_valid, 1, 0))
    ), averaged


def _length(part: int) -> sp.Symbol:
    return sp.Symbol(f"length{part}")
