"""One point at which the equations are known to hold. It tells which branch to take."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import Vector, axis_of
from flowopt.symbolic.evaluate import Evaluator, evaluate
from flowopt.symbolic.formula import Values
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.tidying.tidy import Tidier

DIGITS = 60


class NoClosedForm(Exception):
    """The rules do not reach a solution this way."""


class Equation(NamedTuple):
    """`left = right`, with the unknown on the left only."""

    left: sp.Expr
    right: sp.Expr
    # What the steps so far need to be non-negative. Elsewhere they would give a false solution.
    conditions: tuple[sp.Expr, ...] = ()

    def becomes(self, left: sp.Expr, right: sp.Expr, *conditions: sp.Expr) -> Equation:
        return Equation(left, right, (*self.conditions, *conditions))


class SignRange(NamedTuple):
    """The signs of the least and the greatest element of an expression in the parameters."""

    least: int
    greatest: int

    @classmethod
    def of(cls, expression: sp.Expr, parameters: Values) -> SignRange:
        value = evaluate(expression, parameters)
        return cls(-1, 1) if np.isnan(value).any() else cls(int(np.sign(value.min())), int(np.sign(value.max())))

    @property
    def sign(self) -> int | None:
        return None if self.least * self.greatest < 0 else self.least or self.greatest


class Witness(Signs):
    """Values for all symbols at one point, and the signs that hold on the whole domain.

    Expressions in the `parameters` alone have the signs of their present values. Those that were asked for
    are kept in `facts`: a solution can serve for other values with the same facts.
    """

    def __init__(self, point: Values, parameters: Values, conditions: Sequence[sp.Expr]) -> None:
        self.facts: dict[sp.Expr, SignRange] = {}
        self._parameters = parameters
        self._count = itertools.count()
        self._start(point, conditions)

    def _start(self, point: Values, conditions: Iterable[sp.Expr]) -> None:
        self.conditions: list[sp.Expr] = []
        super().__init__(conditions)
        self._point = dict(point)
        self.value = Evaluator(self._point, DIGITS)

    def assume(self, non_negative: sp.Expr) -> None:
        self.conditions.append(non_negative)
        super().assume(non_negative)

    def moved(self, point: Mapping[sp.Symbol, sp.Expr], conditions: Iterable[sp.Expr] = ()) -> Witness:
        """A witness with new values for some symbols, for a part of the domain."""
        other = copy.copy(self)
        values = {symbol: self._shaped(symbol, expression) for symbol, expression in point.items()}
        other._start({**self._point, **values}, [*self.conditions, *conditions])
        return other

    def name(self, expression: sp.Expr, sign: int | None = None) -> sp.Symbol:
        """A new symbol that stands for an expression, with its value and its sign."""
        label, axis = f"[{next(self._count)}]", axis_of(expression)
        symbol = sp.Symbol(label, real=True) if axis is None else Vector(label, axis)
        self._point[symbol] = self.value(expression)
        if sign := sign or self.sign(expression):
            self.assume(sign * symbol)
        return symbol

    def tidy(self, expression: sp.Expr, replacements: Mapping[sp.Expr, sp.Expr] | None = None) -> sp.Expr:
        return Tidier(self, replacements)(expression)

    def is_constant(self, expression: sp.Expr) -> bool:
        return expression.free_symbols <= self._parameters.keys()

    def sign_here(self, expression: sp.Expr) -> int:
        """The sign at this point, which all elements must share."""
        values = np.ravel(self.value(expression))
        for sign in (1, -1):
            if all(sign * value > 0 for value in values):
                return sign
        raise NoClosedForm

    def is_real_here(self, expression: sp.Expr) -> bool:
        return all(abs(value) < np.inf for value in np.ravel(self.value(expression)))

    def matching(self, target: sp.Expr, options: Iterable[sp.Expr]) -> sp.Expr:
        """The first option that has the target's value here."""
        wanted = self.value(target)
        for option in options:
            if np.all(abs(self.value(option) - wanted) <= 1e-18 * abs(wanted)):
                return option
        raise NoClosedForm

    def _shaped(self, symbol: sp.Symbol, expression: sp.Expr) -> Any:
        value = self.value(expression)
        return np.broadcast_to(value, np.shape(self._point[symbol])) if isinstance(symbol, Vector) else value

    def _deduce(self, node: sp.Expr) -> int | None:
        if node.is_number or not self.is_constant(node):
            return super()._deduce(node)
        if node not in self.facts:
            self.facts[node] = SignRange.of(node, self._parameters)
        return self.facts[node].sign
