"""Linear systems in a Hessian or a metric, solved in formulas where their structure keeps those short."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import Apply, Operation, Total, Vector, contractions_of
from flowopt.symbolic.calculus import gradient, partial
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.formula import Values
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.trees import Rewrite

# Past these, a numerical factorization is the better choice.
_MOST_ELIMINATIONS = 200
_HIGHEST_RANK = 3


class Solution(NamedTuple):
    expressions: Sequence[sp.Expr]
    # The meanings of the intermediate symbols that they use.
    definitions: dict[sp.Symbol, sp.Expr]


def solve_symmetric(
    lower: Mapping[tuple[int, int], sp.Expr], right: Sequence[sp.Expr], rewrite: Rewrite
) -> Solution | None:
    """Sparse elimination, given the non-zeros of the lower triangle. `rewrite` is applied to each entry."""
    if all(i == j for i, j in lower):
        return Solution([g * rewrite(1 / lower[i, i]) for i, g in enumerate(right)], {})
    definitions: dict[sp.Symbol, sp.Expr] = {}

    def name(expression: sp.Expr) -> sp.Expr:
        if expression.is_Atom:
            return expression
        symbol = sp.Symbol(f"[{len(definitions)}]")
        definitions[symbol] = expression
        return symbol

    if (split := _diagonal_plus_rank_one(lower, len(right))) is not None:
        # Sherman and Morrison's formula.
        diagonal, weight, vector = split
        # For weights and what they leave of 1, this is known exactly.
        exact = sp.Add(1 / weight, *(a**2 / entry for a, entry in zip(vector, diagonal, strict=True)))
        reciprocals = [name(rewrite(1 / entry)) for entry in diagonal]
        vector = [name(rewrite(entry)) for entry in vector]
        scaled = [name(a * reciprocal) for a, reciprocal in zip(vector, reciprocals, strict=True)]
        moment, norm = (sp.Add(*map(sp.Mul, scaled, other)) for other in (right, vector))
        share = name(moment / (exact if exact.is_Number else name(rewrite(1 / weight)) + name(norm)))
        parts = zip(right, vector, reciprocals, strict=True)
        return Solution([name(g - share * a) * reciprocal for g, a, reciprocal in parts], definitions)

    columns: list[dict[int, sp.Expr]] = [{} for _ in right]
    for (i, j), entry in lower.items():
        columns[j][i] = name(rewrite(entry))
    solution, work = list(right), 0
    for j, column in enumerate(columns):
        reciprocal = name(1 / column.pop(j))
        work += len(column) * (len(column) + 1) // 2
        if work > _MOST_ELIMINATIONS:
            return None
        ratios = {i: name(entry * reciprocal) for i, entry in column.items()}
        for i, ratio in ratios.items():
            solution[i] = name(solution[i] - ratio * solution[j])
            for k in (k for k in column if k <= i):
                columns[k][i] = name(columns[k].get(i, 0) - ratio * column[k])
        solution[j] *= reciprocal
        columns[j] = ratios
    for j in reversed(range(len(right))):
        solution[j] = name(solution[j] - sum(ratio * solution[i] for i, ratio in columns[j].items()))
    return Solution(solution, definitions)


def _diagonal_plus_rank_one(
    lower: Mapping[tuple[int, int], sp.Expr], d: int
) -> tuple[list[sp.Expr], sp.Expr, list[sp.Expr]] | None:
    """(diagonal, weight, a) if the entries plainly are diag(diagonal) + weight a a', as from a shared sum."""
    if 2 * len(lower) < d * (d + 1):
        return None
    for weight in sp.Add.make_args(lower[0, 0]):
        vector = [sp.S.One, *(lower[i, 0] / weight for i in range(1, d))]
        if all(entry == weight * vector[i] * vector[j] for (i, j), entry in lower.items() if i > j):
            diagonal = [lower[i, i] - weight * a**2 for i, a in enumerate(vector)]
            if _never_vanishes(weight) and all(map(_never_vanishes, diagonal)):
                return diagonal, weight, vector
    return None


def _never_vanishes(entry: sp.Expr) -> bool:
    powers = (factor.as_base_exp() for factor in sp.Mul.make_args(entry.as_coeff_Mul()[1]))
    return not entry.is_number and all(base == sp.E or exponent.is_negative for base, exponent in powers)


def solve_low_rank(product: sp.Expr, u: Vector, rewrite: Rewrite) -> Solution | None:
    """Woodbury's formula for H^-1 u, where `product` is H u and H is diagonal plus low rank."""
    diagonal = partial(product, u)
    sums = contractions_of(product, u)
    if diagonal == 0 or len(sums) > _HIGHEST_RANK or not all(isinstance(node, Total) for node in sums):
        return None
    # H = diag(diagonal) + sum of left[k] right[k]'.
    scaled = u * rewrite(1 / diagonal)
    left = [rewrite(partial(product, node) / diagonal) for node in sums]
    right = [rewrite(gradient(node, [u])[0]) for node in sums]
    capacitance = sp.Matrix(len(sums), len(sums), lambda i, j: sp.Symbol(f"[{i}, {j}]"))
    definitions = {
        capacitance[i, j]: int(i == j) + Total(right[i] * left[j], u.axis)
        for i in range(len(sums))
        for j in range(len(sums))
    }
    if len(sums) == 1:
        # For a softmax this is 1 less the sum of the weights, which is known exactly.
        exact = sp.together(1 + Total(gradient(sums[0], [u])[0] * partial(product, sums[0]) / diagonal, u.axis))
        definitions |= {capacitance[0]: rewrite(exact)} if sp.numer(exact).is_Number else {}
    moments = [Total(vector * scaled, u.axis) for vector in right]
    weights = capacitance.adjugate() * sp.Matrix(moments) / capacitance.det() if sums else []
    return Solution([scaled - sum(a * weight for a, weight in zip(left, weights, strict=True))], definitions)


def low_rank_cancels(product: sp.Expr, w: Vector, u: Vector, positive: Set[sp.Symbol]) -> bool:
    """Whether Woodbury's formula divides by a diagonal that can vanish while the rest of its row does not."""
    for node in contractions_of(product, u):
        leverage = partial(product, node) * gradient(node, [u])[0] / partial(product, u)
        orders: dict[sp.Expr, sp.Expr] = {}
        for base, exponent in (factor.as_base_exp() for factor in sp.Mul.make_args(leverage)):
            base = base.args[0] if isinstance(base, sp.Abs) else base
            if (slope := partial(base, w)) != 0 and not slope.has(w):
                orders[base] = orders.get(base, 0) + exponent
        if any(Signs(positive).sign(order) not in (0, 1) for order in orders.values()):
            return True
    return False


def sparse_matrix(product: sp.Expr, u: Vector, values: Values) -> Any | None:
    """The constant matrix H of `product = H u`, if it is made of sparse matrices and diagonals alone."""
    from scipy.sparse import diags_array, issparse

    def scaling(factor: sp.Expr, length: int) -> Any:
        return diags_array(np.broadcast_to(evaluate(factor, values), length), format="csr")

    terms = [scaling(own, values[u.axis])] if (own := partial(product, u)) != 0 else []
    for node in contractions_of(product, u):
        if isinstance(node, Total | Operation) or not issparse(matrix := values[node.matrix]):
            return None
        if (inner := sparse_matrix(node.operand, u, values)) is None:
            return None
        image = (matrix if isinstance(node, Apply) else matrix.T) @ inner
        terms.append(scaling(partial(product, node), image.shape[0]) @ image)
    return sum(terms[1:], terms[0])
