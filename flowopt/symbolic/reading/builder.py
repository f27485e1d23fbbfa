"""Turn a syntax tree whose names and shapes are known into a SymPy expression."""

from __future__ import annotations

import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import Grid, Matrix
from flowopt.symbolic.reading.across import AcrossElements
from flowopt.symbolic.reading.elementwise import FUNCTIONS
from flowopt.symbolic.reading.parser import RELATIONS
from flowopt.symbolic.reading.shapes import ON_ARRAYS, Shape
from flowopt.symbolic.reading.syntax import Tree
from flowopt.symbolic.selections import Entries

_CONNECTIVES = {"and": sp.And, "or": sp.Or, "not": sp.Not}


class Builder(AcrossElements):
    def finished(self, tree: Tree, shape: Shape = ()) -> sp.Expr:
        self.current = tree
        try:
            return self.algebra.finished(self.broadcast(tree, shape))
        except FormulaError as error:
            raise self.current.error(str(error)) from None

    def value(self, node: Tree) -> sp.Expr:
        if node.op == "name":
            symbol = self.symbols[node.value]
            return Entries(symbol.name, Grid.of(*symbol.axes)) if isinstance(symbol, Matrix) else symbol
        if node.op == "piecewise":
            return self.piecewise(node)
        if node.op in (*ON_ARRAYS, ".T"):
            expression = self.across(node)
            self.current = node
            return self.algebra.checked(expression)
        self.current = node
        if node.op == "pair":
            raise FormulaError("Brackets hold one expression. Write decimals with a point, as in 0.5.")
        if node.op in (*RELATIONS, *_CONNECTIVES, "true"):
            raise FormulaError("A condition is not a number. Write where(condition, a, b).")
        args = [self.broadcast(arg, self.shapes.of[node]) for arg in node.args]
        self.current = node
        return self.algebra.checked(self.operate(node, args))

    def operate(self, node: Tree, args: list[sp.Expr]) -> sp.Expr:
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
        return FUNCTIONS[node.value](self.algebra, *args)

    def piecewise(self, node: Tree) -> sp.Expr:
        shape = self.shapes.of[node]
        with self.algebra.branch():
            pieces = [self.broadcast(piece, shape) for piece in node.args[::2]]
            conditions = [self.condition(condition, shape) for condition in node.args[1::2]]
        self.current = node
        return self.algebra.piecewise(zip(pieces, conditions, strict=True))

    def condition(self, node: Tree, shape: Shape) -> sp.Basic:
        if node.op == "true":
            return sp.true
        if node.op in _CONNECTIVES:
            return _CONNECTIVES[node.op](*(self.condition(part, shape) for part in node.args))
        sides = [self.broadcast(side, shape) for side in node.args] if node.op in RELATIONS else []
        self.current = node
        if not sides:
            raise FormulaError("A condition should come here, such as w < 1.")
        return self.algebra.compare(node.op, *sides)
