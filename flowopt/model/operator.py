"""Vector fields that take the place of an objective's gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy as sp

from flowopt.errors import FormulaError
from flowopt.model.objective import Objective
from flowopt.model.typeset import equation, summary
from flowopt.symbolic.arrays import ApplyTransposed, Total
from flowopt.symbolic.calculus import gradient
from flowopt.symbolic.formula import DIMENSION
from flowopt.symbolic.reading.inputs import by_name
from flowopt.symbolic.reading.reader import read, read_all
from flowopt.symbolic.reading.syntax import plain_name
from flowopt.symbolic.reading.variables import read_variables, some
from flowopt.symbolic.selections import block_selections
from flowopt.symbolic.trees import find, substitution


class Operator(Objective):
    """Any vector field, in the place of an objective's gradient. The flow is minus the inverse Hessian times it.

    `gradient` gives the field, as does a call, and `hessian` its Jacobian. It has no value.

    Parameters
    ----------
    formulas : sequence or mapping of formulas
        One for each variable, in their order or by name, with the shape of that variable.
    variables, params
        As for `Objective`.

    Examples
    --------
    >>> Operator(["x + y", "y - x"]).hessian([0, 0])
    array([[ 1.,  1.],
           [-1.,  1.]])
    """

    def __init__(self, formulas: Any, *, variables: Any = None, params: Mapping[str, Any] | None = None) -> None:
        if isinstance(formulas, Mapping):
            named = by_name(formulas, "formulas")
            order = [*map(plain_name, read_variables(variables).listed or named)]
            for name in sorted({*order} ^ {*named}):
                raise FormulaError(f"{name!r} must be both among the variables and have a formula. Give it in both.")
            formulas, variables = [named[name] for name in order], order if variables is None else variables
        is_one = isinstance(formulas, str) or not isinstance(formulas, Sequence | sp.MatrixBase | sp.Tuple)
        sources = [formulas] if is_one and not hasattr(formulas, "tolist") else list(formulas)
        entries, values = read_all(sources or [0], variables=variables, params=params, gives="field")
        formula, field = entries[0], [entry.expression for entry in entries]
        names = [variable.name for variable in formula.blocks or formula.variables]
        if len(names) != len(sources) or not sources:
            raise FormulaError(
                f"An operator needs one formula for each variable, but has {len(sources)} for {len(names)} "
                f"({some(names) or 'none'}). List all the variables in variables=, and give constants in params=."
            )
        if selections := block_selections(values):
            field = [sp.Add(*map(ApplyTransposed, selections, field))]
        # It gives the domain, so its terms must not cancel.
        everything = Total(field[0], DIMENSION) if formula.is_vector else sp.Add(*field, evaluate=False)
        assumed = tuple(dict.fromkeys(margin for entry in entries for margin in entry.assumed))
        formula = replace(
            formula, expression=everything, assumed=assumed, field=tuple(field), has_value=False, shape=()
        )
        self._set_state((formula, values))

    def __call__(self, w: Any) -> Any:
        """The field at `w`, of shape (..., d)."""
        return self.gradient(w)

    @property
    def _entries(self) -> Sequence[sp.Expr]:
        """The formula of each variable."""
        formula, selections = self._formula, block_selections(self._values)
        if not selections:
            return formula.field
        parts = find(formula.field[0], lambda node: isinstance(node, ApplyTransposed) and node.matrix in selections)
        return [
            substitution({part: part.operand * int(part.matrix.recipe[1] == block.name) for part in parts})(
                *formula.field
            )
            for block in formula.blocks
        ]

    def __repr__(self) -> str:
        return f"Operator({summary(sp.Array(self._entries), self._coordinates, self.params)})"

    def _describe(self) -> list[str]:
        symbolic = self.symbolic
        assert symbolic is not None
        if block_selections(self._values):
            return [equation("G", symbolic.variables, sp.ImmutableMatrix(self._entries))]
        return [equation("G", symbolic.variables, symbolic.gradient, "_i" * self._formula.is_vector)]


class Game(Objective):
    """A zero-sum game. Its `gradient` is the payoff's, negated in the variables that maximize it.

    Parameters
    ----------
    formula : str or SymPy expression
        The payoff, which is the value.
    maximize : str or sequence
        The variables that maximize it. The others minimize it.
    variables, params
        As for `Objective`.

    Examples
    --------
    >>> Game("x*y", maximize="y").gradient([1, 2])
    array([ 2., -1.])
    """

    def __init__(
        self, formula: Any, maximize: Any, *, variables: Any = None, params: Mapping[str, Any] | None = None
    ) -> None:
        parsed, values = read(formula, variables=variables, params=params)
        names = [variable.name for variable in parsed.blocks or parsed.variables]
        maximized = [*map(plain_name, read_variables(maximize).listed or ())]
        if not (maximized and {*maximized} <= {*names}):
            raise FormulaError(f"maximize= must name some of the variables ({some(names)}), not {maximize!r}.")
        slopes = gradient(parsed.expression, parsed.variables)
        if selections := block_selections(values):
            flipped = {own for name, own in zip(names, selections, strict=True) if name in maximized}
            parts = find(slopes[0], lambda node: isinstance(node, ApplyTransposed) and node.matrix in flipped)
            field = [substitution({part: -part for part in parts})(slopes[0])]
        else:
            field = [-slope if name in maximized else slope for name, slope in zip(names, slopes, strict=True)]
        self._set_state((replace(parsed, field=tuple(field), maximized=tuple(maximized)), values))

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}; maximized in {', '.join(self._formula.maximized)})"

    def _describe(self) -> list[str]:
        (payoff,) = super()._describe()
        return [
            rf"{payoff}\quad\text{{maximized in }}{', '.join(sp.latex(sp.Symbol(n)) for n in self._formula.maximized)}"
        ]
