"""The part of building an expression that looks across elements: sums, slices and matrix algebra."""

from __future__ import annotations

from collections.abc import Mapping

import sympy as sp

from flowopt.symbolic.arrays import UNIT, Apply, ApplyTransposed, Axis, Matrix, Total, axis_of, sides
from flowopt.symbolic.operations import (
    Determinant,
    ElementProduct,
    InverseTransposed,
    LogDeterminant,
    MatrixProduct,
    Peak,
)
from flowopt.symbolic.reading.algebra import Algebra
from flowopt.symbolic.reading.shapes import NEW_AXIS, REDUCTIONS, Shape, Shapes
from flowopt.symbolic.reading.syntax import Tree
from flowopt.symbolic.selections import WHOLE, Selection, selected


class AcrossElements:
    # The node to blame for an error.
    current: Tree

    def __init__(self, symbols: Mapping[str, sp.Expr], shapes: Shapes) -> None:
        self.symbols, self.shapes = symbols, shapes
        self.algebra = Algebra()
        # A slice gives the length of a sum over it, even if its elements cancel. Inner ones come first.
        self.slices: dict[sp.Symbol, None] = {}

    def value(self, node: Tree) -> sp.Expr:
        """A scalar, or the typical element of an array."""
        raise NotImplementedError

    def broadcast(self, node: Tree, shape: Shape) -> sp.Expr:
        """The typical element in a shape that the node's own stretches to."""
        value, own = self.value(node), self.shapes.of[node]
        if len(shape) < 2 or NEW_AXIS in shape or axis_of(value) is None or (len(own) == 2 and NEW_AXIS not in own):
            return value
        return _spread(value, self.shapes.axis(*shape), along=int(own[-1] == NEW_AXIS))

    def across(self, node: Tree) -> sp.Expr:
        operand = node.args[0]
        if node.op in REDUCTIONS:
            return self._reduction(node)
        if node.op == "@":
            return self._product(node)
        if node.op == "trace" and operand.op == "@":
            return Total(self._paired(operand), self._axis(operand.args[0]))
        if node.op == "trace":
            return Total(self._diagonal(operand), self._sides(operand)[0])
        if node.op == "diag" and self._is_matrix(operand):
            return self._diagonal(operand)
        if node.op == ".T":
            return self._transposed(operand)
        x, side = self.value(operand), self._sides(operand)[0]
        match node.op:
            case "index":
                return self._indexed(node, x)
            case "outer":
                return MatrixProduct(x, self.value(node.args[1]), side, UNIT, self._axis(node.args[1]), 0, 0)
            case "diag":
                return ApplyTransposed(Selection.of(side, self._axis(node), "diagonal"), x)
            case "inv":
                return InverseTransposed(self._transposed(operand), side)
        return {"det": Determinant, "logdet": LogDeterminant}[node.op](x, side)

    def _diagonal(self, node: Tree) -> sp.Expr:
        """That of a square matrix, without forming the matrix if that can be helped."""
        shapes = [self.shapes.of[arg] for arg in node.args]
        is_plain = all(len(shape) != 1 and NEW_AXIS not in shape for shape in shapes)
        match node.op:
            case "diag" | "outer":
                return self.algebra.multiply(*map(self.value, node.args))
            case "@" if is_plain:
                return MatrixProduct(self._paired(node), 1, *self._sides(node.args[0]), UNIT, 0, 0)
            case ".T" | "negative" | "+" | "*" if is_plain:
                parts = [self._diagonal(arg) if self._is_matrix(arg) else self.value(arg) for arg in node.args]
                self.current = node
                if node.op == "negative":
                    return -parts[0]
                return (self.algebra.multiply if node.op == "*" else self.algebra.add)(*parts)
        return Apply(Selection.of(self._sides(node)[0], self._axis(node), "diagonal"), self.value(node))

    def _paired(self, product: Tree) -> sp.Expr:
        """A * B.T for the product A @ B. The sums of its rows are the product's diagonal."""
        left, right = product.args
        return self.algebra.multiply(self.value(left), self._transposed(right))

    def _reduction(self, node: Tree) -> sp.Expr:
        (operand,), algebra = node.args, self.algebra
        if node.op == "len":
            return self._axis(operand) if node.value is None else self._sides(operand)[node.value]
        x, axis = self.value(operand), self._axis(operand)
        self.current = node
        if node.op == "prod":
            return ElementProduct(x, axis)
        if self._axis(node) == UNIT:
            return algebra.apply(sp.log, Total(algebra.exp(x), axis)) if node.op == "logsumexp" else Total(x, axis)
        if self._axis(node) == axis:
            return x
        along, (rows, columns) = node.value % 2, sides(axis)

        def total(terms: sp.Expr) -> sp.Expr:
            factors = (terms, 1, rows, columns, UNIT) if along else (1, terms, UNIT, rows, columns)
            return MatrixProduct(*factors, 0, 0)

        if node.op != "logsumexp":
            return total(x)
        peak = Peak(x, rows, columns, along)
        return peak + algebra.apply(sp.log, total(algebra.exp(x - _spread(peak, axis, along))))

    def _indexed(self, node: Tree, x: sp.Expr) -> sp.Expr:
        parts = [part for part in node.value if part is not None]
        key = tuple(part for part, slot in zip(parts, self.shapes.of[node.args[0]], strict=False) if slot != NEW_AXIS)
        if set(key) <= {WHOLE}:
            return x
        selection = Selection.of(self._axis(node), self._axis(node.args[0]), "index", key)
        self.slices[selection] = None
        return selected(selection, x)

    def _transposed(self, node: Tree) -> sp.Expr:
        if node.op == ".T":
            return self.value(node.args[0])
        x, shape = self.value(node), self.shapes.of[node]
        if len(sides(self._axis(node))) < 2:
            return x
        return Apply(Selection.of(self.shapes.axis(*shape[::-1]), self._axis(node), "transpose"), x)

    def _product(self, node: Tree) -> sp.Expr:
        left, right = node.args
        if not self._is_matrix(node):
            if self._is_matrix(left):
                return self._apply(left, self.value(right), transposed=False)
            if self._is_matrix(right):
                return self._apply(right, self.value(left), transposed=True)
            factors = self.value(left), self.value(right)
            self.current = node
            return Total(self.algebra.multiply(*factors), self._axis(left))
        for along, scaling, other in ((1, left, right), (0, right, left)):
            if scaling.op == "diag" and NEW_AXIS not in self.shapes.of[other]:
                return self.value(other) * _spread(self.value(scaling.args[0]), self._axis(node), along)
        operands = [self.value(part.args[0] if part.op == ".T" else part) for part in node.args]
        flags = [int(part.op == ".T") for part in node.args]
        return MatrixProduct(*operands, *self._sides(left), self._sides(right)[1], *flags)

    def _apply(self, matrix: Tree, vector: sp.Expr, *, transposed: bool) -> sp.Expr:
        """A matrix expression times a vector, without forming the matrix if that can be helped."""
        self.current, order = matrix, -1 if transposed else 1
        inner = [self.shapes.of[arg] for arg in matrix.args]
        is_whole = [len(shape) == 2 and NEW_AXIS not in shape for shape in inner]
        match matrix.op:
            case "name" if isinstance(symbol := self.symbols[matrix.value], Matrix):
                return self.algebra.checked((ApplyTransposed if transposed else Apply)(symbol, vector))
            case ".T":
                return self._apply(matrix.args[0], vector, transposed=not transposed)
            case "negative":
                return -self._apply(matrix.args[0], vector, transposed=transposed)
            case "+" if all(is_whole):
                return sp.Add(*(self._apply(term, vector, transposed=transposed) for term in matrix.args))
            case "*" if sum(map(bool, inner)) == 1:
                factors = [
                    self._apply(arg, vector, transposed=transposed) if self._is_matrix(arg) else self.value(arg)
                    for arg in matrix.args
                ]
                return self.algebra.multiply(*factors)
            case "@":
                for factor in matrix.args[::-order]:
                    vector = self._apply(factor, vector, transposed=transposed)
                return vector
            case "diag":
                return self.algebra.multiply(self.value(matrix.args[0]), vector)
            case "outer":
                kept, summed = matrix.args[::order]
                return self.value(kept) * Total(self.value(summed) * vector, self._axis(summed))
        return MatrixProduct(self.value(matrix), vector, *self._sides(matrix)[::order], UNIT, int(transposed), 0)

    def _is_matrix(self, node: Tree) -> bool:
        return len(self.shapes.of[node]) == 2

    def _axis(self, node: Tree) -> Axis:
        return self.shapes.axis(*self.shapes.of[node])

    def _sides(self, node: Tree) -> list[Axis]:
        return [*map(self.shapes.axis, self.shapes.of[node])]


def _spread(vector: sp.Expr, grid: Axis, along: int) -> sp.Expr:
    """The matrix that repeats a vector along axis 0 or 1."""
    rows, columns = sides(grid)
    return MatrixProduct(*((vector, 1) if along else (1, vector)), rows, UNIT, columns, 0, 0)
