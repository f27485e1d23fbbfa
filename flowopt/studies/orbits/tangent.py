"""A step together with its derivative along one direction, which it keeps at length 1."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from flowopt.dynamics.stepping.step import Clock, Recipe, State, advance, axes_of
from flowopt.dynamics.typed import columns_of
from flowopt.kernels import functions
from flowopt.kernels.graph import COORDINATES, Name, Value
from flowopt.kernels.tangents import CallRule, Tangents
from flowopt.model.maps import Maps
from flowopt.studies.orbits.stepmap import StepMap
from flowopt.studies.orbits.units import Units

# A step that shrinks a direction by more than this leaves only rounding.
LEAST_GROWTH = 2.0**-52
_WIDTH = sp.Symbol("width")


class Propagated(NamedTuple):
    """For n orbits: their states and unit directions (n, any), and the mean logarithmic growth (n,) of those."""

    states: np.ndarray
    directions: np.ndarray
    rates: np.ndarray
    # Whether every step had a derivative. Those that had none do not count.
    is_complete: np.ndarray


def propagate(
    stepmap: StepMap,
    units: Units,
    states: np.ndarray,
    directions: np.ndarray,
    free: np.ndarray,
    step: np.ndarray,
    steps: int,
) -> Propagated:
    """Take some steps with directions, which are in `units` and keep to the `free` entries."""
    rule, d, problem = stepmap.recipe.rule, stepmap.d, stepmap.problem
    parts = [units.length[:d], *(units.length[d:][columns] for columns in columns_of(rule, d).values())]
    # This width balances rounding against the map's bend.
    values = {_length(k): part for k, part in enumerate(parts)} | {_WIDTH: max(1e-6, units.noise ** (1 / 3))}
    found = stepmap.after(
        np.hstack([states, directions * free, free, np.zeros((len(step), 2))]),
        step,
        steps,
        transition=_WithTangent(
            problem._space.has_inequalities, getattr(problem.geometry._routines, "has_kinks", False)
        ),
        more=(COORDINATES, *axes_of(rule)) * 2 + (None, None),
        values={"tangent": values},
    )
    size, (logs, count) = states.shape[1], found[:, -2:].T
    return Propagated(found[:, :size], found[:, size : 2 * size], logs / count, count == steps)


class _WithTangent(NamedTuple):
    """A step that also keeps the direction, the free entries, and the sum and count of the logarithms."""

    has_inequalities: bool
    # Whether the potential has any, so that the inverse of its Hessian is not the mirror map's derivative.
    has_kinks: bool

    def __call__(self, recipe: Recipe, maps: Maps, state: State, clock: Clock) -> tuple[State, Any]:
        graph, is_dual, axes = maps.graph, recipe.rule.is_dual, [COORDINATES, *axes_of(recipe.rule)]
        *kept, logs, count = state.declared
        memory, direction, free = kept[: len(axes) - 1], kept[-2 * len(axes) : -len(axes)], kept[-len(axes) :]
        lengths = [graph.parameter(Name("tangent", _length(k)), axis) for k, axis in enumerate(axes)]
        here = [state.carrier if is_dual else state.w, *memory]
        seeds = [(x, u * length) for x, u, length in zip(here, direction, lengths, strict=True)]

        rules: dict[Hashable, CallRule] = {}
        if not (self.has_inequalities or self.has_kinks):
            rules["mirror"] = lambda blocks, changes: _mirrored(maps, blocks[0], changes[1])
        width = graph.parameter(Name("tangent", _WIDTH))
        # Eigenvectors jump where eigenvalues coincide, although a spectral potential's maps are smooth.
        maps.inlines_geometry = not maps.structure.geometry.has_operations
        new, averaged = beside, _ = advance(recipe, maps, state._replace(declared=tuple(memory)), clock)
        maps.point = state.w
        if recipe.rule.has_jumps or self.has_kinks:
            # An orbit that converges may land exactly on a jump, such as sign(0), so the derivative is taken beside it.
            carrier, *moved = (x + width * width * change for x, change in seeds)
            w, carrier = maps.primal(carrier) if is_dual else (carrier, carrier)
            beside, _ = advance(recipe, maps, State(w, carrier, tuple(moved)), clock)
        elif is_dual:
            seeds.append((state.w, _mirrored(maps, state.w, seeds[0][1])[0]))

        change_of = Tangents(graph, seeds, rules, width)
        for x in [*maps.visited]:
            # The Hessian's own formula is right where the gradient's passes a kink, as sign(w)*abs(w) does at 0.
            change_of.seed(maps.grad(x), maps.grad(x, change_of(x)))
        changes = map(change_of, [beside.carrier if is_dual else beside.w, *beside.declared])
        images = [graph.where(own > 0, u / length, 0) for u, own, length in zip(changes, free, lengths, strict=True)]
        squares = [graph.reduce("sum", u * u) if axis else u * u for u, axis in zip(images, axes, strict=True)]
        growth = graph.apply("sqrt", sum(squares[1:], squares[0]))
        is_valid = growth < math.inf
        logs += graph.where(
            is_valid, graph.apply(functions.log, graph.apply(functions.maximum, growth, LEAST_GROWTH)), 0
        )
        is_turned = is_valid & (growth > LEAST_GROWTH)
        direction = [graph.where(is_turned, image / growth, u) for image, u in zip(images, direction, strict=True)]
        declared = (*new.declared, *direction, *free, logs, count + graph.where(is_valid, 1, 0))
        return new._replace(declared=declared), averaged


def _mirrored(maps: Maps, w: Value, change: Value) -> Sequence[Value]:
    """The changes of the point and of theta, when theta is changed and then projected on the equalities."""
    change = maps.reduce(w, change)
    return maps.solve(w, change, is_free=True), change


def _length(part: int) -> sp.Symbol:
    return sp.Symbol(f"length{part}")
