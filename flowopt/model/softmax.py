"""The Bregman projection where it is a rescaling: see `Space.softmax`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import sympy as sp

from flowopt.kernels import functions
from flowopt.kernels.graph import COORDINATES, Graph, Name, Place, Value
from flowopt.kernels.program import Program
from flowopt.kernels.schedule import Output
from flowopt.model.kernels import PotentialKernels
from flowopt.symbolic.formula import Values

_RATE, _TOTAL = (Name("space", sp.Symbol(name)) for name in ("rate", "total"))


def softmax(graph: Graph, potential: PotentialKernels, z: Any) -> tuple[Value, Value]:
    """The point, and z without the multiplier. The largest weight is 1 before they are summed."""
    assert potential.inverse is not None
    at_one = potential.gradient.inline(graph, "geometry", graph.number(1))
    shifted = z - graph.reduce("max", z - at_one)
    weights = potential.inverse.inline(graph, "geometry", shifted)
    scale = graph.parameter(_TOTAL) / graph.reduce("sum", weights)
    return weights * scale, shifted + graph.apply(functions.log, scale) / graph.parameter(_RATE)


def softmax_values(settings: tuple[float, float] | None) -> Values:
    """Those of the owner "space"."""
    return dict(zip((_RATE.symbol, _TOTAL.symbol), settings or (), strict=False))


@lru_cache(maxsize=64)
def softmax_program(potential: PotentialKernels) -> Program:
    """`routine(w, theta)`"""
    graph = Graph(None if potential.formula.is_vector else len(potential.variables))
    results = softmax(graph, potential, graph.read(Place(1), COORDINATES))
    return Program([Output(Place(block), result, COORDINATES) for block, result in enumerate(results)])
