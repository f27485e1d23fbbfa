"""Undoing the outermost operation, where the unknown is in only one of its arguments."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import sympy as sp

from flowopt.symbolic.functions import WrightOmega
from flowopt.symbolic.inverse.witness import Equation, NoClosedForm, Witness
from flowopt.symbolic.terms import collect, combine, split
from flowopt.symbolic.tidying.fractions import lowest_terms
from flowopt.symbolic.tidying.identities import exponential
from flowopt.symbolic.tidying.powers import absolute, power, signum

_INVERSES: dict[type, Callable[[sp.Expr], sp.Expr]] = {
    sp.exp: sp.log,
    sp.sinh: sp.asinh,
    sp.asinh: sp.sinh,
    sp.tanh: sp.atanh,
    sp.atanh: sp.tanh,
    sp.cosh: sp.acosh,
    sp.acosh: sp.cosh,
    sp.asin: sp.sin,
    sp.acos: sp.cos,
    sp.atan: sp.tan,
    sp.Abs: lambda y: y,
    sp.LambertW: lambda y: y * sp.exp(y),
    WrightOmega: lambda y: y + sp.log(y),
}
_EVEN = (sp.cosh, sp.Abs)
# The range of each function whose inverse is also real outside it.
_RANGES: dict[type, Callable[[sp.Expr], list[sp.Expr]]] = {
    sp.acosh: lambda y: [y],
    sp.Abs: lambda y: [y],
    sp.asin: lambda y: [sp.pi / 2 - sp.Abs(y)],
    sp.atan: lambda y: [sp.pi / 2 - sp.Abs(y)],
    sp.acos: lambda y: [y, sp.pi - y],
    sp.LambertW: lambda y: [y + 1],
}
# The solutions within one period, to which multiples of pi are added.
_PERIODIC: dict[type, Callable[[sp.Expr], list[sp.Expr]]] = {
    sp.tan: lambda y: [sp.atan(y)],
    sp.sin: lambda y: [sp.asin(y), -sp.asin(y)],
    sp.cos: lambda y: [sp.acos(y), -sp.acos(y)],
}


def peel(equation: Equation, x: sp.Symbol, witness: Witness) -> Equation | None:
    """One step. A one-to-one left side cannot pass from one branch to another, so the witness decides."""
    left, right, _ = equation
    if (outer := _periodic(left, right, x)) is not None:
        inner, options = outer
        turns = (np.ravel(witness.value((inner - option) / sp.pi))[0] for option in options)
        shifted = (o + round(float(k)) * sp.pi for o, k in zip(options, turns, strict=True) if abs(k) < 1e9)
        return equation.becomes(inner, witness.matching(inner, shifted))
    if (step := preimages(left, right, x, witness)) is None:
        return None
    inner, options, conditions = step
    chosen = options[0] if len(options) == 1 else witness.matching(inner, options)
    return equation.becomes(inner, chosen, *conditions)


def preimages(
    left: sp.Expr, right: sp.Expr, x: sp.Symbol, witness: Witness
) -> tuple[sp.Expr, list[sp.Expr], list[sp.Expr]] | None:
    """What lies inside the outermost operation, all values that it may have, and the conditions for them."""
    if left.is_Add:
        terms = collect(left, x)
        constant = terms.pop(sp.S.One, sp.S.Zero)
        if not terms:
            raise NoClosedForm
        return None if constant == 0 and len(terms) > 1 else (combine(terms), [right - constant], [])
    if left.is_Mul:
        constant, inner = split(left, x, sp.Mul)
        return None if constant == 1 else (inner, [right / constant], [])
    if left.is_Pow and not left.exp.has(x):
        return left.base, *_roots(left, right, witness)
    if left.is_Pow and not left.base.has(x):
        return left.exp, [sp.log(right) / sp.log(left.base)], []
    if left.func is sp.log:
        return left.args[0], [exponential(right, witness)], []
    if left.func not in _INVERSES:
        return None
    value = _INVERSES[left.func](right)
    conditions = _RANGES[left.func](right) if left.func in _RANGES else []
    if len(left.args) > 1:
        conditions = [-condition for condition in conditions]
    return left.args[0], [value, -value] if isinstance(left, _EVEN) else [value], conditions


def _roots(left: sp.Pow, right: sp.Expr, witness: Witness) -> tuple[list[sp.Expr], list[sp.Expr]]:
    exponent = lowest_terms(1 / left.exp)
    if left.exp == -1:
        return [1 / right], []
    if left.exp.is_odd and not (witness.sign(left.base) or witness.sign(right)):
        return [signum(right, witness) * power(absolute(right, witness), exponent, witness)], []
    if left.exp.is_odd and (witness.sign(left.base) or witness.sign(right)) == -1:
        return [-power(-right, exponent, witness)], [-right]
    root = power(right, exponent, witness)
    return [root, -root] if left.exp.is_even else [root], [right]


def _periodic(left: sp.Expr, right: sp.Expr, x: sp.Symbol) -> tuple[sp.Expr, list[sp.Expr]] | None:
    if left.func in _PERIODIC:
        return left.args[0], _PERIODIC[left.func](right)
    # The cotangent passes through 0 where the tangent has a pole, so it cannot be undone as a reciprocal.
    for angle in (node.args[0] for node in left.atoms(sp.tan, sp.cos)):
        if angle.has(x) and left in (1 / sp.tan(angle), sp.cos(angle) / sp.sin(angle)):
            return angle, [sp.pi / 2 - sp.atan(right)]
    return None
