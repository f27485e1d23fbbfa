"""A rule as one fixed map: without the states that never reach the point, and once its clock has ceased to matter."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import numpy as np
import sympy as sp

from flowopt.dynamics.scheme import Scheme
from flowopt.model.problem import Problem
from flowopt.studies.orbits.clocks import clocks_of, require_clocks_to_stop
from flowopt.symbolic.arrays import Axis
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.formula import DIMENSION
from flowopt.symbolic.rules.maps import STEP, THETA, K, RuleMap, T, W
from flowopt.symbolic.rules.printing import as_text
from flowopt.symbolic.rules.rule import Line, Rule
from flowopt.symbolic.trees import symbols_of

# A count of steps by which terms such as beta^k have faded. Float64 still tells it from the next.
LATE = 2**52


def pruned(scheme: Scheme) -> Scheme:
    """The scheme with only the lines and the states that its points depend on, and with constants written out."""
    rule, needed, constants = scheme._rule, set[sp.Symbol](), dict[sp.Expr, sp.Expr]()
    for target, first, _ in rule.states:
        if is_constant(rule, target) and symbols_of(first := first.xreplace(constants)) <= {STEP, *rule.parameters}:
            constants[target] = first
    written = tuple(line._replace(formula=line.formula.xreplace(constants)) for line in rule.lines)
    while True:
        lines, read = _needed(written, needed)
        kept = {line.target for line in _needed(rule.states, read)[0]}
        if kept == needed:
            break
        needed = kept
    if len(needed) == len(rule.states):
        return scheme
    twin = copy(scheme)
    twin._rule = replace(rule, lines=lines, states=tuple(line for line in rule.states if line.target in needed))
    return twin


def _needed(lines: tuple[Line, ...], wanted: set[sp.Symbol]) -> tuple[tuple[Line, ...], set[sp.Symbol]]:
    """The lines that the point and some names depend on, and the names that must be known before them."""
    kept = []
    for line in reversed(lines):
        if line.target in (W, THETA, *wanted):
            kept.append(line)
            wanted = wanted - {line.target} | symbols_of(line.formula)
    return tuple(kept[::-1]), wanted


def is_constant(rule: Rule, state: sp.Symbol) -> bool:
    """Whether a state always has its first value."""
    return all(line.target != state for line in rule.lines)


def reads_k_or_t(rule: Rule) -> bool:
    return any(line.formula.has(K, T) for line in rule.lines)


def require_autonomous(scheme: Scheme, problem: Problem, d: int) -> None:
    """Raise unless late steps are all the same map."""
    rule, known = scheme._rule, dict[sp.Expr, sp.Expr]()
    rises = {K: sp.S.One, T: sp.S.One, **clocks_of(rule).counters}
    given, values = {*rises, STEP, *rule.parameters}, {DIMENSION: d, **scheme._values_for(problem, d), STEP: 1}
    require_clocks_to_stop(scheme)

    def is_given(node: sp.Basic) -> bool:
        return not node.has(RuleMap) and all(isinstance(name, Axis) for name in symbols_of(node) - given)

    def coefficients(node: sp.Expr) -> Iterator[sp.Expr]:
        if is_given(node) and not isinstance(node, sp.Tuple):
            yield node
        elif node.has(*rises):
            own = [*filter(is_given, node.args)] if node.is_Add or node.is_Mul else []
            for part in ([node.func(*own)] if own else []) + [part for part in node.args if part not in own]:
                yield from coefficients(part)

    def keeps_changing(term: sp.Expr) -> bool:
        times = ({name: k * evaluate(rise, values) for name, rise in rises.items()} for k in (2**40, LATE, LATE + 1))
        late = [evaluate(term, values | time) for time in times]
        return not (np.isfinite(late) & (late == late[0])).all()

    for target, formula, _ in rule.lines if rule.formulas.has(*rises) else ():
        if target in rises:
            continue
        formula = formula.xreplace(known)
        known.pop(target, None)
        if is_given(formula) and target not in (W, THETA, *(line.target for line in rule.states)):
            known[target] = formula
            continue
        # A few samples would miss the jumps of a floor.
        stairs = [node for node in formula.atoms(sp.floor) if node.has(*rises)]
        for term in stairs or coefficients(formula):
            if stairs or (term.has(*rises) and keeps_changing(term)):
                raise ValueError(
                    f"The steps of {scheme.name} never become one fixed map, since {as_text(term)} keeps changing. "
                    "So it has no critical step and no cycles. Put a constant in its place, or use run."
                )
