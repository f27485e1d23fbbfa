"""From SymPy expressions to the graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.kernels import functions
from flowopt.kernels.graph import Argument, Builtin, Column, Graph, Name, Value, axis_name
from flowopt.symbolic import operations
from flowopt.symbolic.arrays import (
    CONTRACTIONS,
    ApplyTransposed,
    Axis,
    Operation,
    Reduction,
    Total,
    Vector,
    axis_of,
    operand_axis,
    sides,
)
from flowopt.symbolic.functions import ErfcTail, Group, IfPositive, Polynomial
from flowopt.symbolic.reading.elementwise import spelled_out
from flowopt.symbolic.selections import Selection
from flowopt.symbolic.trees import find

_MULTIPLIED_OUT = 16  # The largest power that is cheaper by multiplication.
_LONGEST_CHAIN = 4  # A longer sum is taken by halves, which wait less on one another.
# For each operation: its routine, and which of the results it is.
_BUILTINS = {
    operations.MatrixProduct: ("matmul", 0),
    operations.Peak: ("peak", 0),
    operations.InverseTransposed: ("inverse", 0),
    operations.LogDeterminant: ("inverse", 1),
    operations.DeterminantSign: ("inverse", 2),
    operations.Cofactors: ("adjugate", 0),
    operations.Determinant: ("adjugate", 1),
    operations.Eigenvectors: ("eigen", 0),
    operations.Eigenvalues: ("eigen", 1),
    operations.Others: ("others", 0),
}


class Translation:
    """Gives the value in a graph of any expression. Symbols that are not `known` are parameters of the `owner`.

    `definitions` gives the meaning of symbols that stand for other expressions, and `special` that of foreign nodes.
    """

    def __init__(
        self,
        graph: Graph,
        owner: str,
        known: Mapping[sp.Basic, Any],
        definitions: Mapping[sp.Symbol, sp.Expr] | None = None,
        special: Callable[[sp.Basic], Value | None] = lambda _: None,
    ) -> None:
        self._graph, self._owner, self._known = graph, owner, dict(known)
        self._definitions, self._special, self._axis = definitions or {}, special, partial(axis_name, owner)
        self._exponents: dict[sp.Expr, list[sp.Expr]] = {}

    def all(self, expressions: Sequence[sp.Expr]) -> list[Any]:
        """Their values. Of two powers of one base, such as a norm and its gradient have, only the lower takes a log."""
        for power in find(
            sp.Tuple(*expressions), lambda node: node.is_Pow and not (node.exp.is_Rational and node.exp.q <= 2)
        ):
            self._exponents.setdefault(power.base, []).append(power.exp)
        return [*map(self, expressions)]

    def __call__(self, node: sp.Basic) -> Any:
        if node not in self._known:
            self._known[node] = self._leaf(node) if node.is_Atom else self._special(node) or self._branch(node)
        return self._known[node]

    def _leaf(self, node: sp.Basic) -> Any:
        graph = self._graph
        if node in self._definitions:
            return self(self._definitions[node])
        if node in (sp.true, sp.false):
            return graph.number(node == sp.true) > 0
        if not node.is_Symbol:
            return graph.number(float(node))
        if isinstance(node, Axis):
            return graph.length(self._axis(node))
        return graph.parameter(Name(self._owner, node), self._axis(node.axis) if isinstance(node, Vector) else None)

    def _branch(self, node: sp.Basic) -> Any:
        graph = self._graph
        if node.is_Add:
            return self._sum(node.args)
        if node.is_Mul or node.is_Pow:
            return self._product(sp.Mul.make_args(node))
        if isinstance(node, Reduction):
            return graph.reduce(
                "sum" if isinstance(node, Total) else "max", self(node.operand), self._axis(node.args[1])
            )
        if isinstance(node, CONTRACTIONS):
            return self._contraction(node)
        if isinstance(node, operations.ElementProduct):
            return graph.reduce("prod", self(node.args[0]), self._axis(node.args[1]))
        if isinstance(node, Operation):
            return self._operation(node)
        if isinstance(node, sp.Piecewise):
            value = graph.number(math.nan)
            for piece, condition in reversed(node.args):
                value = self(piece) if condition == sp.true else graph.where(self(condition), self(piece), value)
            return value
        if isinstance(node, sp.polygamma | ErfcTail):
            return graph.apply(functions.OF_HEADS[type(node)], self(node.args[1]), constants=(int(node.args[0]),))
        if isinstance(node, sp.floor):  # 49 times 1/49 is below 1.
            return graph.apply(functions.floor, operator.truediv(*map(self, node.args[0].as_numer_denom())))
        if isinstance(node, Polynomial):
            return graph.apply(functions.series, self(node.args[0]), constants=(tuple(map(float, node.args[1:])),))  # type: ignore[arg-type]
        return self._apply(node, [*map(self, node.args)])

    def _contraction(self, node: sp.Expr) -> Value:
        graph, matrix, is_transposed = self._graph, Name(self._owner, node.matrix), isinstance(node, ApplyTransposed)
        vector, axis = self(node.operand), self._axis(operand_axis(node))
        if (shape := self._lengths(node.matrix.axes)) is None or not (
            isinstance(node.matrix, Selection) or matrix in graph.dense
        ):
            return graph.call(
                (matrix, is_transposed), Argument(None, True, self._axis(axis_of(node))), Argument(vector, False, axis)
            )[0]
        if isinstance(node.matrix, Selection):
            weights = node.matrix.matrix_for(self._lengths(sides(node.matrix.axes[1]))).toarray().astype(object)
        else:
            array = graph.node("array", value=matrix, axis=axis)
            weights = np.reshape([graph.node("element", array, value=k) for k in range(math.prod(shape))], shape)
        rows = (zip(row, graph.entries(vector, axis), strict=True) for row in (weights.T if is_transposed else weights))
        terms = ([x if weight == 1 else weight * x for weight, x in row if weight != 0] for row in rows)
        return Column(graph, [reduce(operator.add, own or [graph.number(-0.0)]) for own in terms])

    def _lengths(self, keys: Sequence[Any]) -> Any:
        """Those of some axes, and any whole numbers among them, if all are written out."""
        found = [self._graph.lengths.get(self._axis(key)) if isinstance(key, Axis) else int(key) for key in keys]
        return None if None in found else found

    def _operation(self, node: Operation) -> Value:
        graph = self._graph
        if isinstance(node, operations.MatrixProduct) and self._lengths(
            [*node.settings, *node.operand_axes, node.axis]
        ):
            pairs = zip(node.operands, map(self._axis, node.operand_axes), strict=True)
            factors = (np.array(graph.entries(self(x), axis)) for x, axis in pairs)
            return Column(graph, node.compute(self._lengths(node.settings), *factors).tolist())
        name, position = _BUILTINS[type(node)]
        results = [node.axis]
        if isinstance(node, operations.OfSquare):
            results = [*node.operand_axes, *([node.side] if name == "eigen" else [None, None])]
        if isinstance(node, operations.Others):
            if node.arity > 3:
                raise FormulaError(
                    "prod() has derivatives up to the third. Write exp(sum(log(v))), or name the factors."
                )
            name += "'" * (node.arity - 1)
        settings = tuple(self._axis(key) if isinstance(key, Axis) else int(key) for key in node.settings)
        written = [Argument(None, True, self._axis(axis)) for axis in results]
        read = [
            Argument(self(x), False, self._axis(own)) for x, own in zip(node.operands, node.operand_axes, strict=True)
        ]
        return graph.call(Builtin(name, settings), *written, *read)[position]

    def _apply(self, node: sp.Basic, args: list[Any]) -> Any:
        graph = self._graph
        if node.is_Relational:
            return graph.apply(node.rel_op.replace(">", "<"), *(args[::-1] if ">" in node.rel_op else args))
        if isinstance(node, sp.And | sp.Or):
            return reduce(operator.and_ if isinstance(node, sp.And) else operator.or_, args)
        if isinstance(node, sp.Not):
            return graph.apply("not", *args)
        if isinstance(node, sp.ITE):
            return (args[0] & args[1]) | (graph.apply("not", args[0]) & args[2])
        if isinstance(node, Group):
            return args[0]
        if isinstance(node, IfPositive):
            return graph.where(args[0] > 0, *args[1:])
        if isinstance(node, sp.Abs):
            return abs(args[0])
        if type(node) not in functions.OF_HEADS:
            return self(spelled_out(node))
        function = partial(graph.apply, functions.OF_HEADS[type(node)])
        return reduce(function, args) if isinstance(node, sp.Max | sp.Min) else function(*args)

    def _sum(self, terms: Sequence[sp.Expr]) -> Any:
        if len(terms) > _LONGEST_CHAIN:
            return self._sum(terms[: len(terms) // 2]) + self._sum(terms[len(terms) // 2 :])
        total = self(terms[0])
        for term in terms[1:]:
            if term.is_Mul and term.args[0].is_Number and term.args[0] < 0 and term not in self._known:
                total -= self._product([-term.args[0], *term.args[1:]])
            else:
                total = total - float(-term) if term.is_Number and term < 0 else total + self(term)
        return total

    def _product(self, factors: Sequence[sp.Expr]) -> Any:
        above, under, is_negative = [], [], False
        for factor in factors:
            if factor is sp.S.NegativeOne:
                is_negative = not is_negative
            elif factor.is_Pow and _is_simple(-factor.exp):
                under.append(self._power(factor.base, -factor.exp))
            elif factor is not sp.S.One:
                above.append(self._power(*factor.args) if factor.is_Pow else self(factor))
        # Each divisor takes its turn, since their product could overflow where the result does not.
        value = reduce(operator.truediv, under, reduce(operator.mul, above or [self._graph.number(1)]))
        return -value if is_negative else value

    def _power(self, base: sp.Expr, exponent: sp.Expr) -> Any:
        x = self(base)
        if exponent == sp.Rational(1, 3):
            return self._graph.apply(functions.cbrt, x)
        if not _is_simple(exponent):
            for lower in (own for own in self._exponents.get(base, ()) if sp.cancel(exponent - own) == 1):
                return self._graph.apply(functions.next_power, x, self._power(base, lower), self(exponent))
            return self._graph.apply(functions.power, x, self(exponent))
        factors = [self._graph.apply("sqrt", x)] if exponent.q == 2 else []
        for bit in reversed(f"{int(exponent):b}"):
            factors += [x] * (bit == "1")
            x = x * x
        return reduce(operator.mul, factors)


def _is_simple(exponent: sp.Expr) -> bool:
    return bool(exponent.is_Rational and exponent.q <= 2 and 0 < exponent.p <= _MULTIPLIED_OUT * exponent.q)
