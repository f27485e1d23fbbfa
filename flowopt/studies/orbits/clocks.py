"""States that keep time, as a counter or an alternating sign does. They go on moving when the point has stopped."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np
import sympy as sp

from flowopt.dynamics.run import run_quietly
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.typed import rows_of
from flowopt.model.problem import Problem
from flowopt.potentials import euclidean
from flowopt.symbolic.formula import DIMENSION
from flowopt.symbolic.rules.maps import STEP, THETA, RuleMap, T, W
from flowopt.symbolic.rules.rule import Line, Rule
from flowopt.symbolic.trees import symbols_of


class Clocks(NamedTuple):
    # The states that only count, as k does, and what each step adds to them.
    counters: dict[sp.Symbol, sp.Expr]
    # The others that move by themselves, and the rule without all that depends on the point.
    others: set[sp.Symbol]
    alone: Rule
    # The states, other than counters, on which a jump depends.
    tested: set[sp.Symbol]
    # The states that depend on a first value that the start decides.
    from_start: set[sp.Symbol]


@lru_cache(maxsize=64)
def clocks_of(rule: Rule) -> Clocks:
    now, tested = dict[sp.Symbol, set[sp.Symbol]](), set[sp.Symbol]()

    def sources(node: sp.Expr) -> set[sp.Symbol]:
        return set().union(*(now.get(name, {name}) for name in symbols_of(node)), [W] * node.has(RuleMap))

    given, reads = {STEP, *rule.parameters}, []
    for line in rule.lines:
        tested.update(*map(sources, line.formula.atoms(sp.Rel, sp.sign, sp.floor)))
        if line.target not in (W, THETA):
            now[line.target] = sources(line.formula)
            reads.append((line, now[line.target]))
    past = {line.target: {*now.get(line.target, ())} for line in rule.states}
    for state in past:
        for own in past.values():
            own |= past[state] if state in own else set()
    moved = {W, THETA} | {state for state, own in past.items() if own & {W, THETA}}
    # Any number stands for a first value that depends on the start.
    states = tuple(
        Line(state, first if symbols_of(first) <= given else sp.Rational(7, 10))
        for state, first, _ in rule.states
        if state not in moved
    )
    lines = [line for line, own in reads if not own & moved and line.target not in moved]
    clocks, counters = {line.target for line in states if line.target in past[line.target]}, {}
    for state in clocks:
        rise, *more = (line.formula - state for line in rule.lines if line.target == state)
        if not more and symbols_of(rise) <= given:
            counters[state] = rise
    alone = replace(rule, lines=(*lines, Line(W, W)), states=states)
    unknown = {state for state, first, _ in rule.states if not symbols_of(first) <= given}
    from_start = {state for state, own in past.items() if own & unknown}
    return Clocks(counters, clocks - {*counters}, alone, tested & {*past} - {*counters}, from_start)


def require_clocks_to_stop(scheme: Scheme) -> None:
    """Raise if one that is no plain counter still moves after many steps."""
    for state, path in _paths(scheme, 0.01).items():
        if (np.abs(path[-1] - path[-2]) > 1e-9 * np.abs(path).max()).any():
            raise restless(scheme.name, state)


def late_clocks(scheme: Scheme) -> Callable[[float], dict[sp.Symbol, np.ndarray]]:
    """For a step size, where those are after many steps, unless the start decides that."""
    clocks, paths = clocks_of(scheme._rule), cache(partial(_paths, scheme))
    has_step = clocks.alone.formulas.has(STEP, T)
    return lambda step: {
        state: path[-1] for state, path in paths(step if has_step else 1.0).items() if state not in clocks.from_start
    }


def _paths(scheme: Scheme, step: float) -> dict[sp.Symbol, np.ndarray]:
    """Each clock that is no plain counter, at the start and in the last two of many steps."""
    clocks, twin, d = clocks_of(scheme._rule), copy(scheme), scheme._values.get(DIMENSION, 1)
    if not clocks.others:
        return {}
    twin._rule, flat = clocks.alone, Problem(euclidean(), "sum(w)")
    steps = min(2**18, 2**30 // (d + rows_of(twin._rule, d)))
    found = run_quietly(flat, twin, flat._starts(np.zeros(d)), step, steps=steps + 1, save=steps).state
    return {state: found[state.name] for state in sorted(clocks.others, key=str)}


def restless(name: str, state: sp.Symbol) -> ValueError:
    return ValueError(
        f"The steps of {name} never become one fixed map, since its state {state.name} keeps changing when the point "
        "is at rest. So it has no critical step and no cycles. If it repeats every n steps, write all n as one step. "
        "If its effect fades, write it in terms of k. Or use run."
    )
