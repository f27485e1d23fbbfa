"""The largest Lyapunov exponent, from a twin orbit that is pulled back close after each step."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import sympy as sp

from flowopt.dynamics.stepping.step import Clock, Recipe, State, advance
from flowopt.kernels import functions
from flowopt.kernels.graph import COORDINATES, Name
from flowopt.model.maps import Maps
from flowopt.studies.orbits.edges import nearest_edges
from flowopt.studies.orbits.stepmap import StepMap
from flowopt.studies.orbits.units import Units

# The twin's least distance, relative to the units or to how far the orbit has gone.
_DISTANCE = 1e-8
_START, _LENGTH, _LEAST_GROWTH = sp.symbols("start length least_growth")


def exponents(
    stepmap: StepMap, units: Units, step: np.ndarray, steps: int, last: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """The mean logarithmic growth per step (n,), over the second half of the orbits that end at `last`."""
    n, d = free.shape
    free = free | (not stepmap.is_dual)
    noise = np.random.default_rng(0).standard_normal(d)
    values = {
        _START: stepmap.state0[0],
        # The root of the rounding is the distance that balances it against the bend of the map.
        _LENGTH: units.length * np.maximum(_DISTANCE, np.sqrt(units.rounding)) / _DISTANCE,
        # A step that shrinks the distance by more than this leaves only rounding.
        _LEAST_GROWTH: 10 * max(_DISTANCE, math.sqrt(units.noise)),
    }
    twin = {"transition": _with_twin, "more": (COORDINATES, COORDINATES, None, None), "values": {"twin": values}}
    # The twin starts early enough to have turned towards the direction of fastest growth.
    states = stepmap.after(stepmap.state0, step, steps // 4)
    states = np.hstack([states, np.tile(noise / np.linalg.norm(noise), (n, 1)), free, np.zeros((n, 2))])
    states = stepmap.after(states, step, steps // 2 - steps // 4, **twin)
    states[:, -2:] = 0
    logs, count = stepmap.after(states, step, steps - steps // 2, **twin)[:, -2:].T
    return np.maximum(logs / count, _edge_exponents(stepmap, step, last, free))


def _edge_exponents(stepmap: StepMap, step: np.ndarray, last: np.ndarray, free: np.ndarray) -> np.ndarray:
    """The slowest rate (n,) at which a coordinate fades into an edge. There theta's distances do not shrink,
    but the point's do, as the inverse of the curvature."""
    result = np.full(len(step), -np.inf)
    if not len(rows := np.flatnonzero(~free.all(axis=1))):
        return result
    theta, is_fading, span = last[rows], ~free[rows], 64
    drift = (stepmap.after(theta, step[rows], span) - theta) * is_fading / span
    routines = stepmap.problem.geometry._routines

    def curvature(theta: np.ndarray) -> np.ndarray:
        w = stepmap.evaluate(routines.inverse, theta)  # type: ignore[union-attr]
        return np.log(stepmap.evaluate(routines.product, w, is_fading * 1.0))

    start, edge = stepmap.state0, nearest_edges(stepmap.problem.geometry, stepmap.points(theta))[0]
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
    """A step that also keeps the twin's direction, the free coordinates, and the sum and count of the logarithms."""
    graph, (direction, free, logs, count) = maps.graph, state.declared
    start, length = (graph.parameter(Name("twin", symbol), COORDINATES) for symbol in (_START, _LENGTH))
    least_growth = graph.parameter(Name("twin", _LEAST_GROWTH))

    here = state.carrier if recipe.rule.is_dual else state.w
    gone = graph.reduce("max", abs(here - start) * free / length)
    distance = _DISTANCE * graph.apply(functions.maximum, gone, 1) * length
    new, averaged = advance(recipe, maps, state._replace(declared=()), clock)
    maps.point, beside = state.w, here + distance * direction
    w, carrier = maps.primal(beside) if recipe.rule.is_dual else (beside, beside)
    twin, _ = advance(recipe, maps, State(w, carrier, ()), clock)

    gap = (twin.carrier - new.carrier + 0 * twin.w if recipe.rule.is_dual else twin.w - new.w) * free / distance
    growth = graph.apply("sqrt", graph.reduce("sum", gap * gap))
    is_valid = growth < math.inf
    logs += graph.where(is_valid, graph.apply(functions.log, graph.apply(functions.maximum, growth, least_growth)), 0)
    # A twin that has merged keeps its direction. One that has left the domain tries the other side.
    direction = graph.where(is_valid, graph.where(growth > least_growth, gap / growth, direction), -direction)
    return new._replace(declared=(direction, free, logs, count + graph.where(is_valid, 1, 0))), averaged
