"""Power series in a graph: the Taylor coefficients of any node, from those of the nodes that it is made of."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy as sp

from flowopt.kernels import elementary, functions, special
from flowopt.kernels.graph import CONDITIONS, Node, below


def _of(function: Callable[..., Any] | str, *args: Any) -> Any:
    return args[0].graph.apply(function, *args)


_SIN, _COS, _ERF = (functions.OF_HEADS[head] for head in (sp.sin, sp.cos, sp.erf))
# For each function, its partial derivatives from its value and its arguments.
_SLOPES: dict[Callable[..., Any], Callable[..., Sequence[Any]]] = {
    elementary.exp: lambda y, x: [y],
    elementary.expm1: lambda y, x: [_of(elementary.exp, x)],
    elementary.log: lambda y, x: [1 / x],
    elementary.log1p: lambda y, x: [1 / (1 + x)],
    elementary.power: lambda y, a, b: [b * y / a, y * _of(elementary.log, a)],
    elementary.cbrt: lambda y, x: [y / (3 * x)],
    elementary.hypot: lambda y, a, b: [a / y, b / y],
    elementary.softplus: lambda y, x: [_of(elementary.sigmoid, x)],
    elementary.sigmoid: lambda y, x: [y * _of(elementary.sigmoid, -x)],
    elementary.sinh: lambda y, x: [_of(elementary.cosh, x)],
    elementary.cosh: lambda y, x: [_of(elementary.sinh, x)],
    elementary.tanh: lambda y, x: [4 * _of(elementary.sigmoid, 2 * x) * _of(elementary.sigmoid, -(2 * x))],
    elementary.asinh: lambda y, x: [1 / _of(elementary.hypot, x, 1)],
    elementary.atanh: lambda y, x: [1 / ((1 - x) * (1 + x))],
    functions.times: lambda y, a, b: [b, a],
    special.wright_omega: lambda y, x: [y / (1 + y)],
    _SIN: lambda y, x: [_of(_COS, x)],
    _COS: lambda y, x: [-_of(_SIN, x)],
    _ERF: lambda y, x: [2 / math.sqrt(math.pi) * _of(elementary.exp, -(x * x))],
    functions.OF_HEADS[sp.atan]: lambda y, x: [1 / (1 + x * x)],
    functions.OF_HEADS[sp.tan]: lambda y, x: [1 + y * y],
    functions.OF_HEADS[sp.asin]: lambda y, x: [1 / _of("sqrt", (1 - x) * (1 + x))],
    functions.OF_HEADS[sp.acos]: lambda y, x: [-1 / _of("sqrt", (1 - x) * (1 + x))],
    functions.OF_HEADS[sp.erfc]: lambda y, x: [-2 / math.sqrt(math.pi) * _of(elementary.exp, -(x * x))],
    elementary.acosh: lambda y, x: [1 / _of("sqrt", (x - 1) * (x + 1))],
    special.lambert_w: lambda y, x, *branch: [_of(elementary.exp, -y) / (1 + y), *branch],
}


class NoSeries(Exception):
    """A node has no rule for its series."""


class Jets:
    """`seeds` has the coefficients from order 1 on of some nodes, and may grow. None stands for 0.

    A branch is followed as it is taken at order 0, so each must be the same analytic function as the others.
    """

    def __init__(self, seeds: Mapping[Node, Sequence[Node | None]]) -> None:
        self._seeds = seeds
        self._known: dict[tuple[Node, int], Node | None] = {}

    def coefficients(self, nodes: Sequence[Node], k: int) -> list[Any]:
        for node in below(nodes, lambda node: node in self._seeds or node.op in CONDITIONS):
            self._at(node, k)  # In this order, the recursion stays shallow.
        return [self._at(node, k) for node in nodes]

    def _at(self, node: Node, k: int) -> Any:
        if k == 0:
            return node
        if node in self._seeds:
            return self._seeds[node][k - 1]
        if (node, k) not in self._known:
            self._known[node, k] = self._derived(node, k)
        return self._known[node, k]

    def _derived(self, node: Node, k: int) -> Any:
        op, args, at = node.op, node.args, self._at
        if op in CONDITIONS or self._is_fixed(node):
            return None
        a, b = args[0], args[-1]
        function = node.value[0] if op == "function" else None
        if op in ("+", "-", "negative"):
            first = None if op == "negative" else at(a, k)
            return _sum([first, at(b, k)]) if op == "+" else _less(first, at(b, k))
        if op == "*":
            return self._square(a, k, 0) if a is b else self._product(a, b, k, range(k + 1))
        if op == "/":
            return _times(_less(at(a, k), self._product(b, node, k, range(1, k + 1))), 1 / b)
        if op == "sqrt":
            return _times(_less(at(a, k), self._square(node, k, 1)), 0.5 / node)
        if op == "where":
            return at(args[1], k) if b.op == "number" and math.isnan(b.value) else _chosen(a, at(args[1], k), at(b, k))
        if op == "abs":
            return _chosen(a < 0, _less(None, at(a, k)), at(a, k))
        if function in (functions.maximum, functions.minimum):
            return _chosen(a < b if function is functions.maximum else b < a, at(b, k), at(a, k))
        if function is elementary.next_power:
            return at(_of(elementary.power, a, b), k)
        if function not in _SLOPES:
            raise NoSeries
        # k y_k is the sum of j x_j f'_(k - j).
        pairs = [(x, f) for x, f in zip(args, _SLOPES[function](node, *args), strict=True) if not self._is_fixed(x)]
        terms = (_times(_times(at(x, j), j), at(f, k - j)) for j in _newest_last(range(1, k + 1), k) for x, f in pairs)
        return _times(_sum(terms), 1 / k)

    def _is_fixed(self, node: Node) -> bool:
        if (node, 0) not in self._known:
            moves = node in self._seeds or not all(map(self._is_fixed, node.args))
            self._known[node, 0] = node if moves else None
        return self._known[node, 0] is None

    def _product(self, a: Node, b: Node, k: int, orders: Iterable[int]) -> Any:
        return _sum(_times(self._at(a, j), self._at(b, k - j)) for j in _newest_last(orders, k))

    def _square(self, a: Node, k: int, lowest: int) -> Any:
        half = _times(self._product(a, a, k, range(lowest, (k + 1) // 2)), 2)
        return half if k % 2 else _sum([self._product(a, a, k, [k // 2]), half])


def _newest_last(orders: Iterable[int], k: int) -> list[int]:
    """So that most of a sum need not wait for them."""
    return sorted(orders, key=lambda j: max(j, k - j))


def _sum(terms: Iterable[Any]) -> Any:
    kept = [term for term in terms if term is not None]
    return reduce(operator.add, kept) if kept else None


def _less(a: Any, b: Any) -> Any:
    return a if b is None else -b if a is None else a - b


def _times(a: Any, b: Any) -> Any:
    return None if a is None or b is None else a if b == 1 else a * b


def _chosen(condition: Node, a: Any, b: Any) -> Any:
    return a if a is b else condition.graph.where(condition, a or 0, b or 0)
