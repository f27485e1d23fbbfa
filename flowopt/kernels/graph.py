"""The graph that formulas and whole steps become before they are compiled.

A node is one number for each run or, if it has an axis, the typical element of an array. Only reductions and calls
look across elements. Where a formula names its variables, a point is a `Column` of numbers instead, so that it can
stay in registers. Both take the same operations, so code that builds a graph need not know which it has.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias

import sympy as sp

from flowopt.kernels import functions
from flowopt.symbolic.formula import DIMENSION

REDUCTIONS = ("sum", "max", "prod")
CONDITIONS = ("<", "<=", "==", "!=", "&", "|", "not")


class Name(NamedTuple):
    """A parameter or an axis, and the model that it belongs to. Two models may mean different things by one symbol."""

    owner: str
    symbol: sp.Symbol


COORDINATES = Name("", DIMENSION)


class Part(str):
    """An owner whose coordinates are only one block of a point."""


def axis_name(owner: str, axis: sp.Symbol | None) -> Any:
    """All models share the axis of the coordinates, and no other."""
    if axis is None:
        return None
    return COORDINATES if axis == DIMENSION and not isinstance(owner, Part) else Name(owner, axis)


class Place(NamedTuple):
    """Rows in a routine's block or in scratch memory. They follow so many rows, and arrays along these axes."""

    block: int | str
    rows: int = 0
    axes: tuple[Name, ...] = ()

    def after(self, rows: int = 0, axis: Name | None = None) -> Place:
        return Place(self.block, self.rows + rows, (*self.axes, axis) if axis else self.axes)


class Argument(NamedTuple):
    """A block of a call: what it holds on entry, if anything, and whether the routine writes to it."""

    content: Any = None
    is_written: bool = False
    # None stands for one row.
    axis: Name | None = COORDINATES


class Builtin(NamedTuple):
    """One of the routines in `operations.BINDERS`, with its settings: axes and whole numbers."""

    name: str
    settings: tuple[Name | int, ...]


class Call(NamedTuple):
    # What gives the routine: a `Builtin`, a matrix and whether transposed, or a key in a program's `routines`.
    target: Hashable
    # For each block: its axis, whether it is written, and the position of its content among the node's arguments.
    blocks: tuple[tuple[Name | None, bool, int | None], ...]


def _operator(op: str, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    return lambda self, other: self.graph.apply(op, *((other, self) if reflected else (self, other)))


class _Arithmetic:
    __slots__ = ()
    graph: Graph

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __lt__, __gt__ = _operator("<"), _operator("<", reflected=True)
    __le__, __ge__ = _operator("<="), _operator("<=", reflected=True)
    __and__, __or__ = _operator("&"), _operator("|")

    def __neg__(self) -> Any:
        return self.graph.apply("negative", self)

    def __abs__(self) -> Any:
        return self.graph.apply("abs", self)


class Node(_Arithmetic):
    __slots__ = ("args", "axis", "graph", "index", "level", "op", "value")

    def __init__(self, graph: Graph, op: str, args: tuple[Node, ...], value: Any, axis: Name | None) -> None:
        self.graph, self.op, self.args, self.value, self.axis = graph, op, args, value, axis
        # Nodes are numbered as they are made, which is an order in which they can be computed.
        self.index = len(graph.nodes)
        # How many passes over memory must come before it.
        self.level: int = max((arg.level for arg in args), default=0) + (op in (*REDUCTIONS, "call"))


class Column(_Arithmetic):
    """A point, or any short array, written out."""

    __slots__ = ("entries", "graph")

    def __init__(self, graph: Graph, entries: Sequence[Node]) -> None:
        self.graph, self.entries = graph, tuple(entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Column) and self.entries == other.entries

    def __hash__(self) -> int:
        return hash(self.entries)


Value: TypeAlias = Node | Column


class Graph:
    """Makes nodes, each distinct one once. With `d`, vectors along the coordinates are columns of that length.

    So are those along the axes that have `lengths`, and then products with the `dense` matrices are written out too.
    """

    def __init__(
        self, d: int | None = None, lengths: Iterable[tuple[Name, int]] = (), dense: Iterable[Name] = ()
    ) -> None:
        self.d, self.dense = d, set(dense)
        self.lengths = dict(lengths) | ({COORDINATES: d} if d else {})
        self.nodes: dict[tuple[Any, ...], Node] = {}
        # What listings call the inputs.
        self.labels: dict[Node, str] = {}

    def node(self, op: str, *args: Node, value: Any = None, axis: Name | None = None) -> Node:
        key = op, args, repr(value) if op == "number" else value, axis
        if key not in self.nodes:
            self.nodes[key] = Node(self, op, args, value, axis)
        return self.nodes[key]

    def number(self, value: float) -> Node:
        return self.node("number", value=float(value))

    def parameter(self, name: Name, axis: Name | None = None) -> Value:
        return self._unrolled(self.node("array" if axis else "parameter", value=name, axis=axis))

    def length(self, axis: Name) -> Node:
        return self.number(self.lengths[axis]) if axis in self.lengths else self.node("length", value=axis)

    def read(self, place: Place, axis: Name | None = None) -> Value:
        if self.is_unrolled(axis):
            return Column(self, [self.node("input", value=place.after(i)) for i in range(self.d or 0)])
        return self.node("input", value=place, axis=axis)

    def after(self, place: Place, axis: Name | None) -> Place:
        """The place that follows a number, or an array along an axis."""
        return place.after(self.d or 0) if self.is_unrolled(axis) else place.after(axis is None, axis)

    def apply(self, op: str | Callable[..., Any], *args: Any, constants: tuple[float, ...] = ()) -> Any:
        """An operator or a traced function, element by element. The function takes any `constants` first."""
        values = [arg if isinstance(arg, Node | Column) else self.number(arg) for arg in args]
        if any(isinstance(value, Column) for value in values):
            n = max(len(value.entries) for value in values if isinstance(value, Column))
            rows = zip(*(value.entries if isinstance(value, Column) else [value] * n for value in values), strict=True)
            return Column(self, [self.apply(op, *row, constants=constants) for row in rows])
        nodes: list[Any] = values
        axis = next((node.axis for node in nodes if node.axis), None)
        if isinstance(op, str):
            return self.node(op, *nodes, axis=axis)
        return self.node("function", *nodes, value=(op, constants), axis=axis)

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return self.apply("where", condition, chosen, otherwise)

    def reduce(self, op: str, value: Value, axis: Name = COORDINATES) -> Node:
        """The "sum", "max" or "prod" along an axis."""
        if not self.is_unrolled(axis):
            assert isinstance(value, Node)
            return self.node(op, value, value=axis)
        return reduce(
            partial(self.apply, {"sum": "+", "prod": "*"}.get(op, functions.maximum)), self.entries(value, axis)
        )

    def entries(self, value: Value, axis: Any = COORDINATES) -> tuple[Node, ...]:
        return value.entries if isinstance(value, Column) else (value,) * self.lengths.get(axis, 1)

    def call(self, target: Hashable, *arguments: Argument) -> list[Value]:
        """Run a routine on some blocks, and give what each of them then holds."""
        contents: list[Value] = []
        blocks = []
        for content, is_written, axis in arguments:
            blocks.append((axis, is_written, None if content is None else len(contents)))
            if content is not None:
                content = content if isinstance(content, Node | Column) else self.number(content)
                contents.append(self.node("stack", *self.entries(content, axis)) if self.is_unrolled(axis) else content)
        call = self.node("call", *contents, value=Call(target, tuple(blocks)))  # type: ignore[arg-type]
        return [self._unrolled(self.node("result", call, value=k, axis=block[0])) for k, block in enumerate(blocks)]

    def is_unrolled(self, axis: Name | None) -> bool:
        return axis in self.lengths

    def _unrolled(self, array: Node) -> Value:
        if not self.is_unrolled(array.axis):
            return array
        return Column(self, [self.node("element", array, value=i) for i in range(self.lengths[array.axis])])  # type: ignore[index]


def below(roots: Sequence[Node], stops: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The roots and all that they are made of, in order, without looking inside the nodes where it `stops`."""
    found, pending = set(roots), list(roots)
    while pending:
        if not stops(node := pending.pop()):
            fresh = [arg for arg in node.args if arg not in found]
            found.update(fresh)
            pending += fresh
    return sorted(found, key=lambda node: node.index)
