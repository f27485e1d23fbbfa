"""Everything that follows from a potential's formula: its gradient, the gradient's inverse, its conjugate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp

from flowopt.symbolic import calculus
from flowopt.symbolic.convexity import potential_domain
from flowopt.symbolic.display import fresh_symbols
from flowopt.symbolic.domain import Domain
from flowopt.symbolic.arrays import CONTRACTIONS, Axis, Matrix
from flowopt.symbolic.formula import Formula, Values
from flowopt.symbolic.tidy import tidy


@dataclass(frozen=True)
class Inverse:
    expressions: tuple[sp.Expr, ...]
    conditions: tuple[sp.Expr, ...]


@dataclass(frozen=True)
class Derivation:
    formula: Formula
    domain: Domain
    positive: frozenset[sp.Symbol]
    dual_variables: tuple[sp.Symbol, ...]
    gradient: tuple[sp.Expr, ...]
    inverse: Inverse | None
    conjugate: sp.Expr | None = None

    @property
    def shown_inverse(self) -> tuple[sp.Expr, ...] | None:
        return self.inverse and self.inverse.expressions

    @cached_property
    def hessian(self) -> dict[tuple[int, int], sp.Expr]:
        return calculus.jacobian(self.gradient, self.formula.variables, lower=True)


def dual_variables(formula: Formula) -> tuple[sp.Symbol, ...]:
    return fresh_symbols("theta", formula.variables, formula.parameters)


def derive(
    formula: Formula, values: Values, narrow: Any = None, inverse: Sequence[sp.Expr] | None = None
) -> Derivation:
    domain = potential_domain(formula, values, narrow)
    positive = frozenset(
        p
        for p in formula.parameters
        if not isinstance(p, Matrix | Axis) and np.all(np.asarray(values[p]) > 0)
    )
    gradient = tuple(
        tidy(g, positive, domain) for g in calculus.gradient(formula.expression, formula.variables)
    )
    duals = dual_variables(formula)
    roots = [
        None
        if g.has(*CONTRACTIONS) or len(g.free_symbols & set(formula.variables)) > 1
        else _peel(g, w, theta)
        for g, w, theta in zip(gradient, formula.variables, duals, strict=True)
    ]
    return Derivation(
        formula, domain, positive, duals, gradient, None if None in roots else Inverse(tuple(roots), ())
    )


def _peel(left: sp.Expr, w: sp.Symbol, right: sp.Expr) -> sp.Expr | None:
    inverses = {sp.log: sp.exp, sp.exp: sp.log, sp.sinh: sp.asinh, sp.asinh: sp.sinh}
    while left != w:
        if sum(argument.has(w) for argument in left.args) != 1:
            return None
        if left.is_Add or left.is_Mul:
            constant, inner = left.as_independent(w)
            left, right = inner, right - constant if left.is_Add else right / constant
        elif left.is_Pow and left.exp == -1:
            left, right = left.base, 1 / right
        elif left.func in inverses:
            left, right = left.args[0], inverses[left.func](right)
        else:
            return None
    return right
