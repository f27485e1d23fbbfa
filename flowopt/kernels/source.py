"""The source of a kernel: expressions of either form, scheduled into loops over lanes and coordinates."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy as sp

from flowopt.kernels.blocks import Layout
from flowopt.kernels.matrices import multiply
from flowopt.kernels.printer import Printer, is_condition
from flowopt.symbolic.arrays import CONTRACTIONS, ApplyTransposed, Axis, Reduction, Total, Vector, axis_of, operand_axis
from flowopt.symbolic.formula import Values

_BLOCK_NAMES = ("first", "second", "third")
# Independent coordinates are iterated this many at a time, so that they stay in the fastest cache.
_TILE = 512


@dataclass(frozen=True)
class Program:
    """What a kernel computes."""

    name: str
    # For each input block, its symbols in order. A Symbol takes one row, and a Vector as many as its axis.
    inputs: Sequence[Sequence[sp.Symbol]]
    # One row each or, with `along`, one expression for all the rows along that axis.
    outputs: Sequence[sp.Expr]
    along: Axis | None = None
    # Symbols that stand for expressions, which may use one another.
    definitions: Mapping[sp.Symbol, sp.Expr] = field(default_factory=dict)
    # If so, the kernel is `routine(block, count)`: `count[0]` times over, the outputs replace the leading
    # symbols of the one input block.
    iterates: bool = False


class Source:
    """A program as Numba source for one stride, with the settings that its frame must hold."""

    def __init__(self, program: Program, stride: int) -> None:
        self._program = program
        self._stride = stride
        self._lines: list[str] = []
        self._counter = itertools.count()
        self._places: dict[sp.Basic, tuple[str, str | None]] = {}
        self._pointers: dict[sp.Basic, str] = {}
        self._names: dict[sp.Basic, str] = {}
        self._levels: dict[sp.Basic, int] = {}
        self._axes: dict[sp.Basic, Axis | None] = {}
        # By name: the kind of a setting, and how to get it from the parameters' values.
        self.settings: dict[str, tuple[str, Callable[[Values], Any]]] = {}

        self._place_inputs()
        last = max(map(self._level, program.outputs))
        self._place_parameters()
        self._is_tiled = program.iterates and program.along is not None and last == 0 and stride == 1
        prologue = len(self._lines)
        loops = [loop for level in range(last + 1) for loop in self._loops(level, last)]
        for position, (axis, contractions, outputs) in enumerate(loops):
            later = [root for _, *parts in loops[position + 1 :] for root in _roots(*parts)]
            self._write_loop(axis, contractions, outputs, later)
        if program.iterates:
            turns = ["for _turn in range(int(first[0])):"]
            if self._is_tiled and program.along is not None:
                turns.insert(0, f"for start in range(0, {self._length(program.along)}, {_TILE}):")
            self._lines[prologue:] = _nested(turns, self._lines[prologue:])
        header = [
            f"def {program.name}(frame, n, out, {', '.join(_BLOCK_NAMES)}):",
            *([f"    _, {', '.join(self.settings)} = frame[0]"] if self.settings else []),
        ]
        self.text = "\n".join([*header, *("    " + line for line in self._lines), ""])

    def _children(self, node: sp.Basic) -> Sequence[sp.Basic]:
        if node in self._program.definitions:
            return [self._program.definitions[node]]
        return [node.operand] if isinstance(node, CONTRACTIONS) else node.args

    def _level(self, node: sp.Basic) -> int:
        """How many passes over memory must come before a node can be computed."""
        if node not in self._levels:
            children = self._children(node)
            self._levels[node] = max(map(self._level, children), default=0) + isinstance(node, CONTRACTIONS)
            if isinstance(node, (Vector, *CONTRACTIONS)):
                self._axes[node] = axis_of(node)
            else:
                self._axes[node] = next(filter(None, map(self._axes.get, children)), None)
        return self._levels[node]

    def _loops(self, level: int, last: int) -> list[tuple[Axis | None, list[sp.Expr], Sequence[sp.Expr]]]:
        if level == last:
            return [(self._program.along, [], self._program.outputs)]
        by_axis: dict[Axis, list[sp.Expr]] = {}
        for node, depth in self._levels.items():
            if depth == level + 1 and isinstance(node, CONTRACTIONS):
                by_axis.setdefault(operand_axis(node), []).append(node)
        return [(axis, contractions, []) for axis, contractions in by_axis.items()]

    def _name(self, symbol: sp.Symbol) -> str:
        """A name of the user's never reaches the source unless it is a plain identifier, and then marked."""
        if symbol not in self._names:
            name = f"{symbol.name}_"
            if not (name.isascii() and name.isidentifier()) or name in self._names.values():
                name = f"v{next(self._counter)}"
            self._names[symbol] = name
        return self._names[symbol]

    def _setting(self, name: str, kind: str, get: Callable[[Values], Any]) -> str:
        self.settings[name] = kind, get
        return name

    def _length(self, axis: Axis) -> str:
        return self._setting(f"{self._name(axis)}length", "int", lambda values: int(values[axis]))

    def _index(self, row: str | int) -> str:
        if self._stride == 1:
            return str(row)
        return f"{row} * {self._stride} + lane" if row else "lane"

    def _place_inputs(self) -> None:
        blocks = ["out"] if self._program.iterates else _BLOCK_NAMES
        for block, symbols in zip(blocks, self._program.inputs, strict=False):
            row = 0
            for position, symbol in enumerate(symbols):
                if not isinstance(symbol, Vector):
                    self._places[symbol] = f"{block}[{self._index(row)}]", self._name(symbol)
                    row += 1
                    continue
                self._pointers[symbol] = f"at({block}, {row * self._stride})" if row else block
                self._places[symbol] = f"{self._pointers[symbol]}[{self._index('i')}]", self._name(symbol)
                if position + 1 < len(symbols):
                    start = f"({row} + {self._length(symbol.axis)}) * {self._stride}"
                    rest = f"rest{next(self._counter)}"
                    self._lines.append(f"{rest} = at({block}, {start})")
                    block, row = rest, 0

    def _place_parameters(self) -> None:
        for node in self._levels:
            if not node.is_Symbol or node in self._places or node in self._program.definitions:
                continue
            if isinstance(node, Axis):
                self._places[node] = f"float({self._length(node)})", None
            elif isinstance(node, Vector):
                array = self._setting(f"{self._name(node)}array", "Floats", _parameter(node, np.asarray))
                self._places[node] = f"{array}[i]", self._name(node)
            else:
                self._places[node] = self._setting(self._name(node), "float", _parameter(node, float)), None

    def _reserve(self, axis: Axis | None) -> tuple[str, str]:
        """Room for a result that outlives its loop: (the pointer, the element in the current turn)."""
        name = f"{'s' if axis is None else 'u'}{next(self._counter)}"
        if axis is None and self._stride == 1:
            return name, name
        layout = Layout(1, self._stride)
        self._setting(name, "Floats", lambda values: layout.rows(1 if axis is None else values[axis]))
        return name, f"{name}[{'lane' if axis is None else self._index('i')}]"

    def _frontier(self, roots: Iterable[sp.Basic], wanted: Callable[[sp.Basic], bool]) -> Iterator[sp.Basic]:
        """The outermost nodes below some roots that are wanted and not yet computed."""
        seen, pending = set(), list(roots)
        while pending:
            node = pending.pop()
            if node not in seen and node not in self._places and not isinstance(node, CONTRACTIONS):
                seen.add(node)
                if wanted(node):
                    yield node
                else:
                    pending.extend(self._children(node))

    def _destination(self, output: int) -> str:
        if self._program.iterates:
            return self._places[self._program.inputs[0][output]][0]
        return f"out[{self._index(output if self._program.along is None else 'i')}]"

    def _write_loop(
        self, axis: Axis | None, contractions: list[sp.Expr], outputs: Sequence[sp.Expr], later: list[sp.Expr]
    ) -> None:
        roots = _roots(contractions, outputs)
        statements = [(f"{self._destination(row)} = {{}}", node) for row, node in enumerate(outputs)]
        if axis is None:
            self._write_statements(None, statements)
            return

        # Scalars are computed before the loop, and costly elements that later loops need are kept.
        def is_scalar(node: sp.Basic) -> bool:
            return self._axes[node] is None and not (node.is_Number or is_condition(node))

        def is_shared(node: sp.Basic) -> bool:
            return _is_costly(node) and any(self._frontier(roots, lambda other: other == node))

        scalars = {node: self._reserve(None)[1] for node in self._frontier(roots, is_scalar)}
        starts = [(f"{place} = {{}}", node) for node, place in scalars.items()]
        kept: dict[sp.Basic, str] = {}
        products = []
        for node in contractions:
            pointer, kept[node] = self._reserve(self._axes[node])
            if isinstance(node, Reduction):
                combine, neutral = ("add_to", sp.S.Zero) if isinstance(node, Total) else ("larger", -sp.oo)
                starts.append((f"{kept[node]} = {{}}", neutral))
                statements.append((f"{kept[node]} = {combine}({kept[node]}, {{}})", node.operand))
                continue
            if node.operand not in self._pointers:
                self._pointers[node.operand], element = self._reserve(axis)
                statements.append((f"{element} = {{}}", node.operand))
            self._pointers[node] = pointer
            product = self._setting(f"{pointer}_product", "Routine", _product(node, self._stride))
            products.append(f"call({product}, n, {pointer}, {self._pointers[node.operand]})")
        self._write_statements(None, starts)
        self._places.update({node: (place, None) for node, place in scalars.items()})
        for node in self._frontier(later, is_shared):
            kept[node] = self._reserve(axis)[1]
            statements.append((f"{kept[node]} = {{}}", node))
        self._write_statements(axis, statements)
        self._places.update({node: (place, None) for node, place in kept.items()})
        self._lines += products

    def _write_statements(self, axis: Axis | None, statements: list[tuple[str, sp.Basic]]) -> None:
        if not statements:
            return
        printer = Printer(self._places, self._program.definitions, self._counter)
        sources = printer.compute([node for _, node in statements])
        # All that is read is read before anything is stored, as LLVM cannot tell that they do not overlap.
        body = printer.lines + [form.format(source) for (form, _), source in zip(statements, sources, strict=True)]
        loops = []
        if axis is not None:
            length = self._length(axis)
            loops.append(f"for i in range({f'start, min(start + {_TILE}, {length})' if self._is_tiled else length}):")
        if self._stride > 1:
            loops.append("for lane in range(n):")
        self._lines += _nested(loops, body)


def _nested(loops: Sequence[str], body: Sequence[str]) -> list[str]:
    heads = ["    " * depth + loop for depth, loop in enumerate(loops)]
    return heads + ["    " * len(loops) + line for line in body]


def _roots(contractions: Sequence[sp.Expr], outputs: Sequence[sp.Expr]) -> list[sp.Expr]:
    return [*(node.operand for node in contractions), *outputs]


def _is_costly(node: sp.Basic) -> bool:
    if node.is_Pow:
        return not node.exp.is_Integer
    return isinstance(node, sp.exp | sp.log | sp.sinh | sp.cosh | sp.tanh | sp.asinh)


def _parameter(symbol: sp.Symbol, convert: Callable[[Any], Any]) -> Callable[[Values], Any]:
    return lambda values: convert(values[symbol])


def _product(node: sp.Expr, stride: int) -> Callable[[Values], Any]:
    return lambda values: multiply(values[node.matrix], isinstance(node, ApplyTransposed), stride)
