"""The Bregman projection where it is a rescaling: see `Space.softmax`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import sympy as sp

from flowopt.kernels import functions
from flowopt.kernels.graph import COORDINATES, Graph, Name, Place, Value, axis_name
from flowopt.kernels.program import Program
from flowopt.kernels.schedule import Output
from flowopt.model.geometry_kernels import PotentialKernels
from flowopt.symbolic.formula import DIMENSION, Values

_RATE, _TOTAL = sp.Symbol("<rate>"), sp.Symbol("<total>")


def softmax(graph: Graph, potential: PotentialKernels, z: Any, owner: str = "geometry") -> tuple[Value, Value]:
    """The point, and z without the multiplier. The largest weight is 1 before they are summed."""
    assert potential.inverse is not None
    axis, at_one = axis_name(owner, DIMENSION), potential.gradient.inline(graph, owner, graph.number(1))
    shifted = z - graph.reduce("max", z - at_one, axis)
    weights = potential.inverse.inline(graph, owner, shifted)
    scale = graph.parameter(Name(owner, _TOTAL)) / graph.reduce("sum", weights, axis)
    return weights * scale, shifted + graph.apply(functions.log, scale) * (1 / graph.parameter(Name(owner, _RATE)))


def with_softmax(values: Values, settings: tuple[float, float] | None) -> Values:
    """A potential's values, and those that `softmax` needs beside them."""
    return values if settings is None else {**values, _RATE: settings[0], _TOTAL: settings[1]}


@lru_cache(maxsize=64)
def softmax_program(potential: PotentialKernels) -> Program:
    """`routine(w, theta)`"""
    graph = Graph(None if potential.formula.is_vector else len(potential.variables))
    results = softmax(graph, potential, graph.read(Place(1), COORDINATES))
    return Program([Output(Place(block), result, COORDINATES) for block, result in enumerate(results)])
