"""The inverse gradient and the conjugate of a quadratic form, in matrix notation for display."""

from __future__ import annotations

from collections.abc import Set
from typing import Any, NamedTuple

import sympy as sp

from flowopt.symbolic.arrays import Apply, ApplyTransposed, Matrix, Vector, axis_of, split_scalar_factor
from flowopt.symbolic.calculus import directional
from flowopt.symbolic.display import conventional
from flowopt.symbolic.formula import Formula
from flowopt.symbolic.inverse.witness import NoClosedForm


class InMatrices(NamedTuple):
    inverse: sp.MatrixExpr
    conjugate: sp.Expr


def is_symmetric(matrix: Any) -> bool:
    return matrix.shape[0] == matrix.shape[1] and not (matrix != matrix.T).sum()


def in_matrices(formula: Formula, gradient: sp.Expr, theta: sp.Symbol, symmetric: Set[Matrix]) -> InMatrices | None:
    """For a gradient H w + b in the vector form: H^-1 (theta - b), and the conjugate."""
    w = formula.variables[0]
    if not formula.is_vector or (linear := directional(gradient, {w: theta})).has(w):
        return None
    taken = [*formula.variables, *formula.parameters]

    def convert(node: sp.Expr, unknown: sp.MatrixExpr) -> sp.MatrixExpr:
        if node.is_Add:
            return sp.MatAdd(*(convert(term, unknown) for term in node.args)).doit()
        scalar, varying = split_scalar_factor(node)
        if axis_of(node) is None or scalar.has(theta):
            raise NoClosedForm
        if scalar != 1:
            return conventional(scalar, taken) * convert(varying, unknown)
        if isinstance(node, Vector):
            return unknown if node == theta else _matrix_symbol(node, taken)
        if not isinstance(node, Apply | ApplyTransposed):
            raise NoClosedForm
        matrix = _matrix_symbol(node.matrix, taken)
        return (matrix if isinstance(node, Apply) or node.matrix in symmetric else matrix.T) * convert(
            node.operand, unknown
        )

    dual, at_zero = _matrix_symbol(theta, taken), {w: sp.S.Zero}
    try:
        shifted = convert(theta - gradient.xreplace(at_zero), dual)
        inverse = convert(linear, sp.Identity(dual.rows)).inv()
    except NoClosedForm:
        return None
    pairing = sp.matrices.expressions.matexpr.MatrixElement(shifted.T * inverse * shifted, 0, 0)
    return InMatrices(inverse * shifted, pairing / 2 - conventional(formula.expression.xreplace(at_zero), taken))


def _matrix_symbol(array: sp.Symbol, taken: list[sp.Symbol]) -> sp.MatrixSymbol:
    return sp.MatrixSymbol(array.name, *[*(conventional(axis, taken) for axis in array.axes), 1][:2])
