"""Write a formula with arrays out in named variables and exact numbers."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import CONTRACTIONS, Apply, Axis, Matrix, Operation, Total, Vector, axis_of, operand_axis
from flowopt.symbolic.constants import exact
from flowopt.symbolic.formula import DIMENSION, ROWS, Block, Formula, Values
from flowopt.symbolic.operations import MatrixProduct
from flowopt.symbolic.reading.algebra import Algebra
from flowopt.symbolic.selections import Selection, completed

# Names, numbers and operations of the formula once it is written out.
MAX_EXPANDED = 50_000


def expand(formula: Formula, values: Values, dimension: int) -> tuple[Formula, dict[sp.Symbol, Any]]:
    """The formula in variables w1, ..., wd, with the values of the scalar parameters that remain.

    Entries of arrays become exact numbers. With data, the result is the mean over the rows. A formula in
    named variables keeps them.
    """
    known = values.get(DIMENSION, dimension) if formula.is_vector else len(formula.variables)
    if known != dimension or dimension < 1:
        raise FormulaError(f"The formula cannot be written out in {dimension} variables. Check the dimension.")
    values = completed({**values, DIMENSION: dimension})
    rows = range(values.get(ROWS, 1))
    if (size := len(rows) * _size(formula.expression, values)) > MAX_EXPANDED:
        raise FormulaError(
            f"Written out, the formula would have {size:,} names, numbers and operations, and the limit is "
            f"{MAX_EXPANDED:,}. Use a smaller dimension, smaller arrays or fewer rows of data."
        )
    scalars = tuple(symbol for symbol in formula.parameters if not isinstance(symbol, Vector | Matrix))
    variables = _coordinates(formula, dimension) if formula.is_vector else formula.variables
    algebra = Algebra()
    writers = [Writer(formula, values, variables, row, algebra) for row in rows]
    total = algebra.add(*(writer.write(formula.expression, 0) for writer in writers))
    expression = algebra.finished(total / len(rows))
    assumed = [
        algebra.finished(writer.write(bound, index))
        for bound in formula.assumed
        for writer in writers
        for index in range(values.get(axis_of(bound), 1))
    ]
    field = [
        algebra.finished(writers[0].write(entry, index))
        for entry in formula.field
        for index in range(dimension if formula.is_vector else 1)
    ]
    bounds = [bound for bound in dict.fromkeys(assumed + algebra.forgotten(expression)) if bound.free_symbols]
    return Formula(expression, variables, scalars, (), tuple(bounds), field=tuple(field)), {
        name: values[name] for name in scalars
    }


def _coordinates(formula: Formula, dimension: int) -> tuple[sp.Symbol, ...]:
    blocks = formula.blocks or [Block(formula.variables[0].name, 0, (dimension,))]
    places = [(block.name, "_".join(str(i + 1) for i in at)) for block in blocks for at in np.ndindex(block.shape)]
    names, taken = ["".join(place) for place in places], {symbol.name for symbol in formula.parameters}
    while len(taken.union(names)) < len(taken) + len(names):
        names = [
            name.replace(stem, stem + "_", bool(place)) + "_" * (stem in taken)
            for name, (stem, place) in zip(names, places, strict=True)
        ]
    return tuple(sp.Symbol(name, real=True) for name in names)


def _size(node: sp.Basic, values: Values) -> int:
    inner = sum(_size(arg, values) for arg in node.args)
    if isinstance(node, Operation):
        return inner * (values[node.args[3]] if isinstance(node, MatrixProduct) else values[node.operand_axes[0]])
    if isinstance(node, CONTRACTIONS) and isinstance(node.args[0], Selection):
        return inner
    return 1 + inner * (values[operand_axis(node)] if isinstance(node, CONTRACTIONS) else 1)


class Writer:
    """Writes out the elements of expressions, for one row of data."""

    def __init__(
        self, formula: Formula, values: Values, variables: tuple[sp.Symbol, ...], row: int, algebra: Algebra
    ) -> None:
        self.formula, self.values, self.variables, self.row = formula, values, variables, row
        self.algebra = algebra
        self._element, self._elements = cache(self._compute), cache(self._operation)

    def write(self, node: sp.Basic, index: int) -> sp.Basic:
        return self._element(node, 0 if axis_of(node) is None else index)

    def _compute(self, node: sp.Basic, index: int) -> sp.Basic:
        if node.is_Atom:
            return self._atom(node, index)
        if isinstance(node, CONTRACTIONS):
            return self._contraction(node, index)
        if isinstance(node, Operation):
            return self._elements(node)[index]
        if isinstance(node, sp.Piecewise):
            return self._piecewise(node, index)
        # As in the kernels, y*log(y) is 0 at y = 0.
        if node.is_Mul and any(arg.is_Atom and self.write(arg, index) == 0 for arg in node.args):
            return sp.S.Zero
        args = [self.write(arg, index) for arg in node.args]
        if node.is_Add:
            return self.algebra.add(*args)
        if node.is_Mul:
            return self.algebra.multiply(*args)
        if node.is_Pow:
            return self.algebra.power(*args)
        if node.is_Relational:
            return self.algebra.compare(node.rel_op, *args)
        if isinstance(node, sp.Max | sp.Min):
            return self.algebra.extremum(node.func, *args)
        return node.func(*args) if node.is_Boolean else self.algebra.apply(node.func, *args)

    def _atom(self, atom: sp.Basic, index: int) -> sp.Basic:
        if isinstance(atom, Axis):
            return sp.Integer(self.values[atom])
        if atom in self.formula.columns:
            return exact(self.values[atom][(self.row, index) if isinstance(atom, Vector) else self.row])
        if isinstance(atom, Vector):
            return self.variables[index] if atom in self.formula.variables else exact(self.values[atom][index])
        return atom

    def _contraction(self, node: sp.Expr, index: int) -> sp.Expr:
        weights = np.ones(self.values[operand_axis(node)])
        if not isinstance(node, Total):
            matrix = self.values[node.matrix].T if isinstance(node, Apply) else self.values[node.matrix]
            weights = matrix @ np.eye(1, matrix.shape[1], index)[0]
        return self.algebra.add(
            *(exact(weights[k]) * self.write(node.operand, k) for k in np.flatnonzero(weights).tolist())
        )

    def _operation(self, node: Operation) -> np.ndarray:
        operands = [
            np.array([self.write(operand, k) for k in range(self.values[axis])], object)
            for operand, axis in zip(node.operands, node.operand_axes, strict=True)
        ]
        return node.compute([int(self.values.get(key, key)) for key in node.settings], *operands)

    def _piecewise(self, node: sp.Piecewise, index: int) -> sp.Expr:
        # Lazily, since a branch that the numbers rule out may have no value.
        conditions = ((piece, self.write(condition, index)) for piece, condition in node.args)
        with self.algebra.branch():
            return self.algebra.piecewise(
                (self.write(piece, index), condition) for piece, condition in conditions if condition is not sp.false
            )
