"""Long formulas in named variables, rolled up into the vector form.

Numba's compile time grows faster than the length of a function. But a long formula repeats a few shapes of
term. Each shape becomes one elementwise expression, between sparse matrices that gather its arguments and
add its values into the results, so that the source is as long as the list of shapes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sympy as sp

from flowopt.kernels.source import Program
from flowopt.symbolic.arrays import CONTRACTIONS, Apply, Axis, Largest, Matrix, Vector

# A formula with fewer operations compiles quickly as it is, and runs faster.
_LONG_FORMULA = 500
# A sum inside a term is computed beforehand if it has more terms than this.
_LONG_SUM = 8
# So is a maximum of more than this, such as the shift in a log-sum-exp.
_LONGEST_MAXIMUM = 20
# A shape costs about as much to compile as this many operations.
_COST_OF_A_SHAPE = 40


def roll(program: Program, margins: Sequence[sp.Expr]) -> tuple[Program, Sequence[sp.Expr], dict[sp.Symbol, Any]]:
    """A program and the margins that guard it, rolled up if that pays, with the values that they then need."""
    nodes, pending = set(), [*program.outputs, *margins, *program.definitions.values()]
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes.add(node)
            pending.extend(node.args)
    is_vector = program.along is not None or any(isinstance(node, (Vector, *CONTRACTIONS)) for node in nodes)
    if len(nodes) < _LONG_FORMULA or is_vector or program.iterates:
        return program, margins, {}
    roller = _Roller(program)
    output = roller.vector_of(tuple(program.outputs))
    rolled_margins = [roller.vector_of(tuple(margins))] if margins else []
    if roller.cost > len(nodes):
        return program, margins, {}
    rolled = Program(program.name, [[block] for block in roller.blocks], [output], output.axis, roller.definitions)
    return rolled, rolled_margins, roller.values


def _is_long_maximum(node: sp.Basic) -> bool:
    return isinstance(node, sp.Max) and len(node.args) > _LONGEST_MAXIMUM


class _Roller:
    def __init__(self, program: Program) -> None:
        self._meanings = program.definitions
        self._counter = itertools.count()
        self._vectors: dict[tuple[sp.Expr, ...], Vector] = {}
        self.values: dict[sp.Symbol, Any] = {}
        self.definitions: dict[sp.Symbol, sp.Expr] = {}
        self.cost = 0
        self.blocks = [self._vector(self._axis(len(symbols))) for symbols in program.inputs]
        self._inputs = {
            symbol: (block, row)
            for block, symbols in zip(self.blocks, program.inputs, strict=True)
            for row, symbol in enumerate(symbols)
        }

    def vector_of(self, expressions: tuple[sp.Expr, ...]) -> Vector:
        """The vector whose elements are these expressions."""
        if expressions in self._vectors:
            return self._vectors[expressions]
        groups: dict[Any, list[tuple[int, sp.Expr, list[sp.Expr]]]] = {}
        inner: dict[sp.Expr, int] = {}
        for row, expression in enumerate(expressions):
            for term in sp.Add.make_args(self._meanings.get(expression, expression)):
                leaves: list[sp.Expr] = []
                groups.setdefault(self._shape(term, leaves, {}), []).append((row, term, leaves))
                for leaf in filter(self._is_inner, leaves):
                    inner.setdefault(leaf, len(inner))
        places = dict(self._inputs)
        if inner:
            computed = self.vector_of(tuple(inner))
            places.update({leaf: (computed, row) for leaf, row in inner.items()})

        results, parts = self._axis(len(expressions)), []
        for members in groups.values():
            rows, terms, arguments = zip(*members, strict=True)
            axis = self._axis(len(rows))
            columns = (self._column(leaves, axis, places) for leaves in zip(*arguments, strict=True))
            body = self._vector(axis)
            built: dict[sp.Basic, sp.Basic] = {}
            self.definitions[body] = self._rebuild(terms[0], columns, built)
            self.cost += _COST_OF_A_SHAPE + 2 * len(built)
            parts.append(Apply(self._matrix(rows, range(len(rows)), results, axis), body))
        self._vectors[expressions] = self._vector(results)
        self.definitions[self._vectors[expressions]] = sp.Add(*parts)
        return self._vectors[expressions]

    def _is_inner(self, node: sp.Basic) -> bool:
        return node in self._meanings or (node.is_Add and len(node.args) > _LONG_SUM)

    def _is_leaf(self, node: sp.Basic) -> bool:
        return node.is_Number or node in self._inputs or self._is_inner(node)

    def _shape(self, node: sp.Basic, leaves: list[sp.Expr], seen: dict[sp.Basic, int]) -> Any:
        """What is left of a term without its leaves, which are appended to `leaves`."""
        if node in seen:
            return "again", seen[node]
        if not node.is_Number:
            seen[node] = len(seen)
        if _is_long_maximum(node):
            return node
        if self._is_leaf(node):
            leaves.append(node)
            return self._inputs[node][0] if node in self._inputs else bool(node.is_Number)
        if node.is_Pow and node.exp.is_Number:
            return node.exp, self._shape(node.base, leaves, seen)
        return (node.func, *(self._shape(argument, leaves, seen) for argument in node.args)) if node.args else node

    def _rebuild(self, node: sp.Basic, columns: Iterator[sp.Expr], built: dict[sp.Basic, sp.Basic]) -> sp.Basic:
        if node.is_Number or node not in built:
            built[node] = self._build(node, columns, built)
        return built[node]

    def _build(self, node: sp.Basic, columns: Iterator[sp.Expr], built: dict[sp.Basic, sp.Basic]) -> sp.Basic:
        if self._is_leaf(node):
            return next(columns)
        if _is_long_maximum(node):
            candidates = self.vector_of(node.args)
            return Largest(candidates, candidates.axis)
        if node.is_Pow and node.exp.is_Number:
            return sp.Pow(self._rebuild(node.base, columns, built), node.exp, evaluate=False)
        arguments = [self._rebuild(argument, columns, built) for argument in node.args]
        if isinstance(node, sp.Tuple):
            return node.func(*arguments)
        return node.func(*arguments, evaluate=False) if arguments else node

    def _column(self, leaves: Sequence[sp.Expr], axis: Axis, places: dict[sp.Expr, tuple[Vector, int]]) -> sp.Expr:
        """The vector of the leaves that the terms of a group have in one position."""
        if not leaves[0].is_Number:
            source = places[leaves[0]][0]
            rows = [places[leaf][1] for leaf in leaves]
            return Apply(self._matrix(range(len(rows)), rows, axis, source.axis), source)
        if len(set(leaves)) == 1:
            return leaves[0]
        constants = self._vector(axis)
        self.values[constants] = np.array([float(leaf) for leaf in leaves])
        return constants

    def _axis(self, length: int) -> Axis:
        axis = Axis(f"rolled{next(self._counter)}")
        self.values[axis] = length
        return axis

    def _vector(self, axis: Axis) -> Vector:
        return Vector(f"rolled{next(self._counter)}", axis)

    def _matrix(self, rows: Sequence[int], columns: Sequence[int], *axes: Axis) -> Matrix:
        from scipy.sparse import csr_array

        matrix = Matrix(f"rolled{next(self._counter)}", *axes)
        shape = [self.values[axis] for axis in axes]
        self.values[matrix] = csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)
        return matrix
