"""Kernels: expressions as functions of blocks, which compile alone or become part of a larger graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import sympy as sp

from flowopt.kernels import functions
from flowopt.kernels.blocks import Layout
from flowopt.kernels.graph import Column, Graph, Node, Place, Value, axis_name
from flowopt.kernels.listing import listing
from flowopt.kernels.program import Program
from flowopt.kernels.routine import Routine
from flowopt.kernels.schedule import Output
from flowopt.kernels.translation import Translation
from flowopt.symbolic.arrays import Axis, Largest, Vector, axis_of
from flowopt.symbolic.formula import DIMENSION, Values


@dataclass(eq=False)
class Kernel:
    """`routine(out, *inputs)` for some expressions. A symbol that is neither an input nor defined is a parameter."""

    name: str
    # For each input block, its symbols in order. A Symbol takes one row, and a Vector as many as its axis.
    inputs: Sequence[Sequence[sp.Symbol]]
    # One row each or, with `along`, one expression for all the rows along that axis.
    outputs: Sequence[sp.Expr]
    along: Axis | None = None
    # The results are NaN wherever one of these is negative.
    margins: Sequence[sp.Expr] = ()
    # Whether they are NaN where one is zero, too.
    is_strict: bool = False
    # Symbols that stand for expressions, each after those that it uses.
    definitions: Mapping[sp.Symbol, sp.Expr] = field(default_factory=dict)

    def source(self) -> str:
        """What is compiled, written as Python."""
        return listing(self.name, [output.value for output in self._outputs])  # type: ignore[misc]

    def bind(self, values: Values, layout: Layout) -> Routine:
        routine = self._program.bind({"": values}, layout)
        routine.is_function = True
        return routine

    def inline(self, graph: Graph, owner: str, *points: Value, is_number: bool = False) -> Any:
        """The result in a graph, for inputs that are each one point. It is a point too, unless it `is_number`."""
        known: dict[sp.Basic, Any] = {}
        for symbols, point in zip(self.inputs, points, strict=False):
            is_vector = any(isinstance(symbol, Vector) for symbol in symbols)
            known |= zip(
                symbols, [point] if is_vector else graph.entries(point, axis_name(owner, DIMENSION)), strict=True
            )
        results = self._results(Translation(graph, owner, known, self.definitions), graph)
        return results[0] if self.along or is_number else Column(graph, results)

    def _results(self, translate: Translation, graph: Graph) -> list[Any]:
        # In this order, the recursion stays shallow.
        results = translate.all([*self.definitions.values(), *self.outputs])[len(self.definitions) :]
        # A margin guards its own element if it varies along the results, and otherwise all of them.
        least = (m if (axis := axis_of(m)) in (None, self.along) else -Largest(-m, axis) for m in self.margins)
        margins = [margin for margin in map(translate, least) if self.is_strict or not _is_never_negative(margin)]
        if not margins:
            return results
        is_inside = reduce(operator.and_, (margin > 0 if self.is_strict else margin >= 0 for margin in margins))
        return [graph.where(is_inside, result, math.nan) for result in results]

    @cached_property
    def _outputs(self) -> list[Output]:
        graph, known = Graph(), {}
        for block, symbols in enumerate(self.inputs, start=1):
            place = Place(block)
            for symbol in symbols:
                known[symbol] = node = graph.read(place, axis := axis_name("", axis_of(symbol)))
                graph.labels[node], place = symbol.name, graph.after(place, axis)  # type: ignore[index]
        results = self._results(Translation(graph, "", known, self.definitions), graph)
        return [Output(Place(0, row), result, axis_name("", self.along)) for row, result in enumerate(results)]

    @cached_property
    def _program(self) -> Program:
        return Program(self._outputs)


def _is_never_negative(node: Value, depth: int = 3) -> bool:
    """Whether it is plainly an exponential, or a share of a sum of them."""
    if not isinstance(node, Node):
        return all(map(_is_never_negative, node.entries))
    if node.op == "function":
        return node.value[0] is functions.exp
    is_arithmetic = node.op in ("+", "*", "/", "sum") and depth > 0
    return is_arithmetic and all(_is_never_negative(arg, depth - (node.op != "+")) for arg in node.args)
