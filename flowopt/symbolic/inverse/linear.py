"""Square linear systems with exact or symbolic entries."""

from __future__ import annotations

import math
from collections.abc import Sequence

import sympy as sp
from sympy.polys.matrices import DomainMatrix
from sympy.polys.matrices.exceptions import DMNonInvertibleMatrixError

from flowopt.symbolic.inverse.witness import NoClosedForm

MOST_UNKNOWNS = 12
# Of the determinant, once it is multiplied out.
_MOST_TERMS = 80


def solve_linear(rows: Sequence[Sequence[sp.Expr]], right: Sequence[sp.Expr]) -> list[sp.Expr]:
    """The solution, by elimination without fractions."""
    count = len(rows)
    if count > MOST_UNKNOWNS:
        raise NoClosedForm
    # Whatever in an entry is not a rational number becomes a generator.
    masks: dict[sp.Expr, sp.Symbol] = {}

    def masked(term: sp.Expr) -> sp.Expr:
        number, rest = term.as_coeff_Mul()
        return term if rest == 1 else number * masks.setdefault(rest, sp.Symbol(f"[entry {len(masks)}]"))

    entries = [[sp.Add(*map(masked, sp.Add.make_args(entry))) for entry in row] for row in rows]
    degree = sum(not all(entry.is_number for entry in row) for row in entries)
    if count > 3 and math.comb(degree + len(masks), degree) > _MOST_TERMS:
        raise NoClosedForm
    if len(masks) > 3 * MOST_UNKNOWNS:
        raise NoClosedForm
    ring = sp.QQ[tuple(masks.values())] if masks else sp.QQ
    matrix = DomainMatrix([list(map(ring.from_sympy, row)) for row in entries], (count, count), ring)
    try:
        adjugate, determinant = matrix.inv_den()
    except DMNonInvertibleMatrixError:
        raise NoClosedForm from None
    meanings = {symbol: expression for expression, symbol in masks.items()}
    products = adjugate.to_Matrix().xreplace(meanings) * sp.Matrix(right)
    return [entry / ring.to_sympy(determinant).xreplace(meanings) for entry in products]
