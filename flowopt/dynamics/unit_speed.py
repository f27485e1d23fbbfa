"""The gradient flow at unit speed in a plane: the same paths, with their length in the place of time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.dynamics.system import GradientFlow, Variant
from flowopt.kernels.blocks import Layout
from flowopt.kernels.chains import chain
from flowopt.kernels.graph import COORDINATES, Graph, Name, Place
from flowopt.kernels.program import Program
from flowopt.kernels.routine import Routine
from flowopt.kernels.schedule import Output
from flowopt.model.faces import Faces
from flowopt.model.maps import Maps
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.symbolic.formula import Values

_ROWS, _SPANS, _LOGS = ([Name("plane", sp.Symbol(f"{name} {k}")) for k in range(2)] for name in ("row", "span", "log"))
_SIGN = Name("plane", sp.Symbol("sign"))


class UnitSpeedFlow(GradientFlow):
    """The `matrix` (2, d) takes the point, or theta if the plane `is_dual`, to two axes. Their units are `spans`, of
    the logarithm where `logs` says so. A `sign` of -1 goes against the flow."""

    def __init__(
        self, problem: Problem, matrix: np.ndarray, spans: np.ndarray, logs: np.ndarray, sign: float, *, is_dual: bool
    ) -> None:
        super().__init__(problem)
        settings = [*np.ascontiguousarray(matrix), *map(float, (*spans, *logs, sign))]
        self._plane = {
            name.symbol: value for name, value in zip((*_ROWS, *_SPANS, *_LOGS, _SIGN), settings, strict=True)
        }
        self.sticks = sign > 0
        self._is_plane_dual = is_dual
        if isinstance(problem.geometry, Potential) and problem.geometry.kernels.inverse is None:
            # A numerical inverse costs far more than a picture's accuracy needs.
            self.is_dual = is_dual and bool(logs.any())
        elif self.may_saturate and not is_dual and self.in_primal_coordinates():
            self.is_dual = False

    def rate(self, layout: Layout, faces: Faces | None = None) -> Routine:
        inner, routines, velocity = super().rate(layout, faces), self.problem.geometry._routines, layout.block()
        # It takes the state's rate to that of the coordinates that are drawn.
        convert = self.is_dual != self._is_plane_dual and (routines.solve if self.is_dual else routines.product)(layout)
        scale = _scaling().bind({"plane": self._plane}, layout)
        return chain(
            lambda rate, state, w: [
                (inner, rate, state, w),
                (convert, velocity, w, rate),
                (scale, rate, state if self._is_plane_dual else w, velocity if convert else rate),
            ]
        )

    def variant(self, d: int) -> Variant:
        return _UnitSpeed(self._is_plane_dual)

    def rule_values(self, d: int) -> dict[str, Values]:
        return super().rule_values(d) | {"plane": self._plane}


@dataclass(frozen=True)
class _UnitSpeed:
    is_plane_dual: bool

    def __call__(self, maps: Maps, velocity: Any, rate_of: Callable[[Any], Any]) -> Any:
        drawn = maps.dual(maps.point) if self.is_plane_dual else maps.point
        return _scaled(maps.graph, velocity, drawn, rate_of(drawn))


def _scaled(graph: Graph, velocity: Any, drawn: Any, moving: Any) -> Any:
    """A velocity over its speed in the plane, from the coordinates that are drawn and their own velocity."""
    squares = []
    for row, span, log in zip(_ROWS, _SPANS, _LOGS, strict=True):
        change, position = (graph.reduce("sum", graph.parameter(row, COORDINATES) * x) for x in (moving, drawn))
        speed = change / (graph.parameter(span) * graph.where(graph.parameter(log) > 0, position, 1))
        squares.append(speed * speed)
    return velocity * (graph.parameter(_SIGN) / graph.apply("sqrt", squares[0] + squares[1]))


@cache
def _scaling() -> Program:
    """`routine(rate, drawn, moving)`"""
    graph = Graph()
    blocks = [graph.read(Place(block), COORDINATES) for block in range(3)]
    return Program([Output(Place(0), _scaled(graph, *blocks), COORDINATES)])
