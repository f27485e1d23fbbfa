"""The loss of one row of data: its domain, its mean over the rows, and its form as a linear model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import sympy as sp

from flowopt.symbolic.arrays import Apply, Matrix, Total, Vector, axis_of, contractions_of
from flowopt.symbolic.calculus import gradient
from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.domains.requirements import requirements
from flowopt.symbolic.formula import ROWS, Formula, Values

# No name of a user's holds a bracket.
_PREDICTION = sp.Symbol("dot(x, w)", real=True)


@lru_cache(maxsize=1024)
def stacked(column: sp.Symbol) -> sp.Symbol:
    """The symbol for all rows of a column."""
    if isinstance(column, Vector):
        return Matrix(column.name, ROWS, column.axis)
    return Vector(column.name, ROWS)


def without_data(formula: Formula, values: Values) -> Values:
    """The values of the parameters and axes alone. An evaluator would take the rows for a batch."""
    return {symbol: value for symbol, value in values.items() if symbol not in formula.columns}


def row_conditions(formula: Formula) -> tuple[sp.Expr, ...]:
    """What a row asks of the variables, as `dot(x, w) >= 0` for its logarithm. Each must be non-negative."""
    conditions = []
    for need in requirements(replace(formula, columns=())):
        if need.relation == "!=" or need.exponent is not None or Ranges().sign(need.expression) > 0:
            continue
        condition = need.guarded(need.expression)
        if condition.has(*formula.columns):
            conditions.append(condition)
    return tuple(dict.fromkeys(conditions))


def along_rows(expression: sp.Expr, columns: tuple[sp.Symbol, ...]) -> sp.Expr | None:
    """An expression of one row as a vector along ROWS. None unless its sums are linear in vector columns."""
    replacements = {column: stacked(column) for column in columns if not isinstance(column, Vector)}
    for node in contractions_of(expression, *columns):
        if (replacement := _as_products(node, columns)) is None:
            return None
        replacements[node] = replacement
    rewritten = expression.xreplace(replacements)
    return None if rewritten.has(*columns) else rewritten


def mean_formula(formula: Formula) -> Formula | None:
    """The mean over the rows in the vector form, with `stacked` columns as parameters, if there is one."""
    loss, penalty = _split_penalty(formula)
    if (losses := along_rows(loss, formula.columns)) is None:
        return None
    parameters = (*formula.parameters, *map(stacked, formula.columns))
    return Formula(Total(losses, ROWS) / ROWS + penalty, formula.variables, parameters)


@dataclass(frozen=True)
class LinearModel:
    """A row's loss as `loss + penalty`, where `loss` sees the variable only as `prediction = dot(x, w)`."""

    # In `prediction`, `labels` and the parameters.
    loss: sp.Expr
    prediction: sp.Symbol
    # The vector column x, and the scalar columns.
    features: Vector
    labels: tuple[sp.Symbol, ...]
    # In the variable and the parameters.
    penalty: sp.Expr
    # The `row_conditions`, in the symbols of `loss`.
    conditions: tuple[sp.Expr, ...]
    # The scalar c, if the penalty's gradient is c w.
    decay: sp.Expr | None


def linear_model(formula: Formula) -> LinearModel | None:
    """The loss as a linear model, if it is one."""
    vectors, labels = sp.sift(formula.columns, lambda column: isinstance(column, Vector), binary=True)
    if not formula.is_vector or len(vectors) != 1:
        return None
    (w,), (x,), prediction = formula.variables, vectors, _PREDICTION
    loss, penalty = _split_penalty(formula)

    def predicted(expression: sp.Expr) -> sp.Expr:
        return expression.xreplace({Total(x * w, w.axis): prediction})

    loss, *conditions = parts = [predicted(part) for part in (loss, *row_conditions(formula))]
    if any(part.has(w, x) for part in parts):
        return None
    ratio = sp.expand_mul(gradient(penalty, [w])[0] / w)
    decay = None if axis_of(ratio) is not None or ratio.has(w) else ratio
    return LinearModel(loss, prediction, x, tuple(labels), penalty, tuple(conditions), decay)


def _split_penalty(formula: Formula) -> tuple[sp.Expr, sp.Expr]:
    """(the terms with data, the others)"""

    def split(expression: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
        factor, rest = expression.as_independent(*formula.columns, as_Add=False)
        if rest == 1:
            return sp.S.Zero, expression
        if not rest.is_Add or factor.has(*formula.variables):
            return expression, sp.S.Zero
        losses, penalties = zip(*map(split, rest.args), strict=True)
        return factor * sp.Add(*losses), factor * sp.Add(*penalties)

    return split(formula.expression)


def _as_products(contraction: sp.Expr, columns: tuple[sp.Symbol, ...]) -> sp.Expr | None:
    """A sum of terms `column * u`, with no data in `u`, as the products of the data's matrices with `u`."""
    if not isinstance(contraction, Total):
        return None
    parts = []
    for term in sp.Add.make_args(contraction.operand):
        factor, column = term.as_independent(*columns, as_Add=False)
        if column == 1:
            parts.append(contraction.with_operand(term))
        elif isinstance(column, Vector):
            parts.append(Apply(stacked(column), factor))
        else:
            return None
    return sp.Add(*parts)
