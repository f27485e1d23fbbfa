"""Turn a syntax tree whose names and shapes are known into a SymPy expression."""

from __future__ import annotations

from collections.abc import Mapping

import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import Apply, ApplyTransposed, Total
from flowopt.symbolic.reading.algebra import Algebra
from flowopt.symbolic.reading.elementwise import FUNCTIONS
from flowopt.symbolic.reading.parser import RELATIONS
from flowopt.symbolic.reading.shapes import Shapes
from flowopt.symbolic.reading.syntax import Node

_CONNECTIVES = {"and": sp.And, "or": sp.Or, "not": sp.Not}


def build(tree: Node, symbols: Mapping[str, sp.Symbol], shapes: Shapes) -> tuple[sp.Expr, list[sp.Expr]]:
    """The expression, and what must be non-negative although the expression no longer shows it."""
    builder = Builder(symbols, shapes)
    expression = builder.finished(tree)
    return expression, builder.algebra.forgotten(expression)


class Builder:
    # The node to blame for an error.
    current: Node

    def __init__(self, symbols: Mapping[str, sp.Symbol], shapes: Shapes) -> None:
        self.symbols, self.shapes = symbols, shapes
        self.algebra = Algebra()

    def finished(self, tree: Node) -> sp.Expr:
        self.current = tree
        try:
            return self.algebra.finished(self.value(tree))
        except FormulaError as error:
            raise self.current.error(str(error)) from None

    def value(self, node: Node) -> sp.Expr:
        """A scalar, or the typical element of a vector."""
        if node.op == "name":
            return self.symbols[node.value]
        if node.op == "piecewise":
            return self.piecewise(node)
        if node.op == "@":
            return self.product(node)
        if node.op == "len":
            return self.summed_axis(node)
        self.current = node
        if node.op == "pair":
            raise FormulaError("Brackets hold one expression. Write decimals with a point, as in 0.5.")
        if node.op in (*RELATIONS, *_CONNECTIVES, "true"):
            raise FormulaError("A condition is not a number. Write where(condition, a, b).")
        args = [self.value(arg) for arg in node.args]
        self.current = node
        return self.algebra.checked(self.operate(node, args))

    def operate(self, node: Node, args: list[sp.Expr]) -> sp.Expr:
        match node.op:
            case "number":
                return node.value
            case "+":
                return self.algebra.add(*args)
            case "negative":
                return -args[0]
            case "*":
                return self.algebra.multiply(*args)
            case "reciprocal":
                return self.algebra.power(args[0], sp.S.NegativeOne)
            case "^":
                return self.algebra.power(*args)
            case "sum":
                return Total(args[0], self.summed_axis(node))
            case ".T":
                return args[0]
        return FUNCTIONS[node.value](self.algebra, *args)

    def summed_axis(self, node: Node) -> sp.Symbol:
        return self.shapes.axis(self.shapes.of[node.args[0]][0])

    def piecewise(self, node: Node) -> sp.Expr:
        with self.algebra.branch():
            pieces = [self.value(piece) for piece in node.args[::2]]
            conditions = [self.condition(condition) for condition in node.args[1::2]]
        self.current = node
        return self.algebra.piecewise(zip(pieces, conditions, strict=True))

    def condition(self, node: Node) -> sp.Basic:
        if node.op == "true":
            return sp.true
        if node.op in _CONNECTIVES:
            return _CONNECTIVES[node.op](*map(self.condition, node.args))
        sides = [self.value(side) for side in node.args] if node.op in RELATIONS else []
        self.current = node
        if not sides:
            raise FormulaError("A condition should come here, such as w < 1.")
        return self.algebra.compare(node.op, *sides)

    def product(self, node: Node) -> sp.Expr:
        left, right = node.args
        if self.is_matrix(left):
            return self.apply(left, self.value(right), transposed=False)
        if self.is_matrix(right):
            return self.apply(right, self.value(left), transposed=True)
        factors = self.value(left), self.value(right)
        self.current = node
        return self.algebra.checked(Total(self.algebra.multiply(*factors), self.summed_axis(node)))

    def apply(self, matrix: Node, vector: sp.Expr, *, transposed: bool) -> sp.Expr:
        """A matrix expression times a vector, without ever forming the matrix."""
        self.current = matrix
        match matrix.op:
            case "name":
                product = ApplyTransposed if transposed else Apply
                return self.algebra.checked(product(self.symbols[matrix.value], vector))
            case ".T":
                return self.apply(matrix.args[0], vector, transposed=not transposed)
            case "negative":
                return -self.apply(matrix.args[0], vector, transposed=transposed)
            case "+":
                return sp.Add(*(self.apply(term, vector, transposed=transposed) for term in matrix.args))
            case "*":
                factors = [
                    self.apply(arg, vector, transposed=transposed) if self.is_matrix(arg) else self.value(arg)
                    for arg in matrix.args
                ]
                return self.algebra.multiply(*factors)
        for factor in matrix.args if transposed else reversed(matrix.args):
            vector = self.apply(factor, vector, transposed=transposed)
        return vector

    def is_matrix(self, node: Node) -> bool:
        return len(self.shapes.of[node]) == 2
