"""Forward differentiation of a whole graph, through its reductions and its calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import sympy as sp

from flowopt.kernels import functions
from flowopt.kernels.graph import REDUCTIONS, Argument, Column, Graph, Name, Node, Value
from flowopt.kernels.jets import Jets, NoSeries
from flowopt.kernels.translation import Translation
from flowopt.symbolic.calculus import directional
from flowopt.symbolic.functions import Polynomial

# From a call's blocks on return, and the changes of what they held on entry, to the changes of those that it writes.
CallRule = Callable[[Sequence[Any], Sequence[Any]], Sequence[Value]]

_HEADS = {function: head for head, function in functions.OF_HEADS.items()}


class Tangents(Jets):
    """The changes of values when some inputs change, as in `seeds`.

    `rules` has the derivatives of calls, by their targets. Any other call has no formula here, and takes a central
    difference of that call alone, over `width` times the change.
    """

    def __init__(
        self, graph: Graph, seeds: Sequence[tuple[Value, Value]], rules: Mapping[Hashable, CallRule], width: Value
    ) -> None:
        self._changes: dict[Node, list[Node]] = {}
        super().__init__(self._changes)
        self._graph, self._rules, self._width = graph, rules, width
        for value, change in seeds:
            self.seed(value, change)

    def seed(self, value: Value, change: Value) -> None:
        """Give a value this change, whatever it is made of."""
        self._changes |= {
            x: [dx] for x, dx in zip(self._graph.entries(value), self._graph.entries(change), strict=True)
        }

    def __call__(self, value: Value) -> Any:
        nodes = value.entries if isinstance(value, Column) else [value]
        changes = [change or self._graph.number(0) for change in self.coefficients(nodes, 1)]
        return Column(self._graph, changes) if isinstance(value, Column) else changes[0]

    def _derived(self, node: Node, k: int) -> Any:
        graph, op = self._graph, node.op
        if op == "stack" or self._is_fixed(node):
            return None
        if op == "call":
            return self._of_call(node)
        first = self._at(node.args[0], 1)
        if op in ("result", "element"):
            return (first if op == "result" else graph.entries(first))[node.value]
        if op in REDUCTIONS:
            if first is None or op == "sum":
                return first and graph.reduce(op, first, node.value)
            if op == "max":
                return graph.reduce(op, graph.where(node.args[0] < node, -math.inf, first), node.value)
            return node * graph.reduce("sum", first / node.args[0], node.value)
        try:
            change = super()._derived(node, k)
        except NoSeries:
            change = self._of_function(node)
        # At the tip of a root or a norm, as at the kink of abs, the slope counts as 0.
        has_tip = op == "sqrt" or (op == "function" and node.value[0] is not functions.OF_HEADS[sp.exp])
        return graph.where(abs(change) < math.inf, change, 0) if change and has_tip else change

    def _of_function(self, node: Node) -> Any:
        """By the rule of its SymPy head."""
        (function, constants), count = node.value, len(node.args)
        xs, dxs = (sp.symbols(f"{stem}:{count}", real=True) for stem in ("x", "dx"))
        formula = Polynomial(*xs, *constants[0]) if function is functions.series else _HEADS[function](*constants, *xs)
        known = dict(zip((*xs, *dxs), (*node.args, *map(self, node.args)), strict=True))
        return Translation(self._graph, "", known)(directional(formula, dict(zip(xs, dxs, strict=True))))

    def _of_call(self, call: Node) -> Sequence[Any]:
        graph, (target, blocks) = self._graph, call.value
        contents = [Column(graph, arg.args) if arg.op == "stack" else arg for arg in call.args]
        changes = [*map(self, contents)]

        def results(given: Sequence[Value]) -> list[Any]:
            arguments = (Argument(None if k is None else given[k], is_written, axis) for axis, is_written, k in blocks)
            return graph.call(target, *arguments)

        if isinstance(target, tuple) and isinstance(target[0], Name):
            return results(changes)  # A product with a constant matrix.
        here = results(contents)
        if target in self._rules:
            return self._rules[target](here, changes)
        ahead, behind = (
            results([x + width * dx for x, dx in zip(contents, changes, strict=True)])
            for width in (self._width, -self._width)
        )
        # At the end of a range only one side exists.
        return [
            graph.where(abs(a - b) < math.inf, (a - b) / 2, graph.where(abs(a) < math.inf, a - x, x - b)) / self._width
            for a, b, x in zip(ahead, behind, here, strict=True)
        ]
