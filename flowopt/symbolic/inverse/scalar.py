"""One equation in one unknown: the rules, and the order in which they are tried."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import sympy as sp

from flowopt.symbolic.inverse import algebraic, pieces, transcendental
from flowopt.symbolic.inverse.peeling import peel
from flowopt.symbolic.inverse.witness import Equation, NoClosedForm, Witness
from flowopt.symbolic.terms import affine
from flowopt.symbolic.trees import find, size

_LARGEST_SIZE = 400
_MOST_STEPS = 60
_DEEPEST = 3

_Rule = Callable[[Equation, sp.Symbol, Witness], Equation | None]
_Substitution = Callable[[Equation, sp.Symbol, Witness], tuple[sp.Expr, ...] | None]


def solve(equation: Equation, x: sp.Symbol, witness: Witness, depth: int = 0) -> Equation:
    """The equation as `x = solution`, on the witness's branch. The left side must be one-to-one.

    Raises
    ------
    NoClosedForm
    """
    if depth > _DEEPEST or size(equation.left) > _LARGEST_SIZE or not equation.left.has(x):
        raise NoClosedForm
    deeper = partial(solve, depth=depth + 1)
    rules: list[_Rule] = [
        peel,
        partial(pieces.solve_by_pieces, solve=deeper),
        transcendental.merge_logarithms,
        transcendental.omega,
        transcendental.lambert,
        partial(_substituted, _in_common_part, deeper),
        algebraic.rational,
        partial(_substituted, algebraic.in_exponentials, deeper),
        partial(_substituted, algebraic.in_a_power, deeper),
        algebraic.square,
        transcendental.merge_equal_logarithms,
        partial(pieces.solve_by_halves, solve=deeper),
        partial(_substituted, _in_linear_part, deeper),
    ]
    for _ in range(_MOST_STEPS):
        if equation.left == x:
            value = witness.tidy(equation.right)
            return Equation(x, value, tuple(witness.tidy(c, {x: value}) for c in equation.conditions))
        equation = _step(rules, equation, x, witness)
    raise NoClosedForm


def _step(rules: list[_Rule], equation: Equation, x: sp.Symbol, witness: Witness) -> Equation:
    for rule in rules:
        with suppress(NoClosedForm):
            if (simpler := rule(equation, x, witness)) is not None and simpler.left != equation.left:
                return simpler
    raise NoClosedForm


def _substituted(
    substitution: _Substitution, deeper: pieces.ScalarSolver, equation: Equation, x: sp.Symbol, witness: Witness
) -> Equation | None:
    if (found := substitution(equation, x, witness)) is None:
        return None
    t, left, meaning = found
    if left.has(x):
        return None
    solved = deeper(Equation(witness.tidy(left), equation.right), t, witness)
    return equation.becomes(meaning, solved.right, *solved.conditions)


def _in_common_part(equation: Equation, x: sp.Symbol, witness: Witness) -> tuple[sp.Expr, ...] | None:
    """(t, the left side in t, what t stands for), for the largest repeated part that holds every x."""
    mask = sp.Dummy(real=True)
    for part in reversed(find(equation.left, lambda node: isinstance(node, sp.Expr) and node.has(x))):
        masked = equation.left.xreplace({part: mask})
        if part != x and not masked.has(x) and masked.count(mask) > 1:
            t = witness.name(part)
            return t, masked.xreplace({mask: t}), part
    return None


def _in_linear_part(equation: Equation, x: sp.Symbol, witness: Witness) -> tuple[sp.Expr, ...] | None:
    """The same for a shifted x inside a function or a power, if there is just one."""
    holders = find(equation.left, lambda node: node.is_Function or node.is_Pow)
    lines = {part: affine(part, x) for node in holders for part in node.args if part.is_Add}
    shifted = [(part, line) for part, line in lines.items() if line is not None]
    if len(shifted) != 1:
        return None
    ((part, (a, b)),) = shifted
    t = witness.name(part)
    return t, witness.tidy(equation.left, {part: t, x: (t - b) / a}), part
