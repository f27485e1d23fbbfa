"""One step of a rule as formulas in the state before it, and their series in the step size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

import sympy as sp

from flowopt.symbolic import calculus
from flowopt.symbolic.rules.maps import STEP, THETA, Dual, K, Primal, Solve, T, W
from flowopt.symbolic.rules.rule import Rule, require_small
from flowopt.symbolic.trees import remembered, symbols_of

Formulas: TypeAlias = dict[sp.Symbol, sp.Expr]


class NoLimit(ValueError):
    """A rule follows no flow that can be derived. The message continues a sentence about the rule."""


def first_values(rule: Rule) -> Formulas:
    """Of the point and then the states."""
    first = _point(rule)
    for line in rule.states:
        first[line.target] = line.formula.xreplace(first).xreplace({K: sp.S.One, T: sp.S.Zero})
    return _lasting(rule, first)


def one_step(rule: Rule, is_projected: bool, rewrite: Callable[[sp.Expr], sp.Expr]) -> Formulas:
    """The new point and states, once each line is rewritten. With `is_projected`, `w` is projected on equalities."""
    now = _point(rule)
    for target, formula, _ in rule.lines:
        value = require_small(rewrite(formula).xreplace(now), formula)
        if target == W and is_projected:
            value = now[W] + Solve(now[W], Dual(now[W], value - now[W]))
        now |= {target: value} | {W: {THETA: Dual(value)}, THETA: {W: Primal(value)}}.get(target, {})
    return {symbol: _lowest_powers_outside(new) for symbol, new in _lasting(rule, now).items()}


def coefficient(formula: sp.Expr, power: int) -> sp.Expr:
    """Of a power of the step."""
    for _ in range(power):
        formula = calculus.directional(formula, {STEP: sp.S.One})
    try:
        value = formula.xreplace({STEP: sp.S.Zero})
    except (TypeError, ValueError):  # SymPy refuses to compare with what is not finite.
        value = sp.nan
    if value.has(sp.nan, sp.zoo, sp.oo, -sp.oo):
        raise NoLimit("its step is no power series in the step size")
    return value / math.factorial(power)


def power_series(coefficients: Iterable[sp.Expr]) -> sp.Expr:
    return sp.Add(*(STEP**power * own for power, own in enumerate(coefficients)))


def _point(rule: Rule) -> Formulas:
    return {W: Primal(THETA), THETA: THETA} if rule.is_dual else {W: W, THETA: Dual(W)}


def _lasting(rule: Rule, now: Formulas) -> Formulas:
    return {symbol: now.get(symbol, symbol) for symbol in (rule.point, *(line.target for line in rule.states))}


@remembered
def _lowest_powers_outside(node: sp.Expr) -> sp.Expr:
    """Each sum with the lowest power of the step taken out, so that such powers cancel."""
    if STEP not in symbols_of(node) or not node.args:
        return node
    node = node.func(*map(_lowest_powers_outside, node.args))
    if not node.is_Add:
        return node
    powers = (sp.S(term.as_powers_dict()[STEP]) for term in node.args)
    lowest = min((power for power in powers if power.is_Number), default=0)
    return sp.Mul(STEP**lowest, sp.Add(*(term / STEP**lowest for term in node.args))) if lowest else node
