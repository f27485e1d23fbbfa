"""The phases of a rule that branches on k, as a warm-up does. If the step is small, all but the last take no time."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import axis_of
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.formula import Values
from flowopt.symbolic.rules.maps import K, T
from flowopt.symbolic.rules.rule import Line, Rule, require_small
from flowopt.symbolic.trees import SWITCHES, find, substitution, symbols_of

# Every early k, and then ones that are 1% apart, odd and even.
_COUNTS = np.union1d(np.arange(1, 2**12), np.geomspace(2**12, 2**52, 2**12).round())
# A switch that has not settled by this k never does.
_LATEST = 2**32


class Phase(NamedTuple):
    first: int
    # With each branch on k alone as it is taken from the step `first` on.
    rule: Rule


def phases_of(rule: Rule, values: Values) -> tuple[Phase, ...]:
    """In order. A branch that never settles, as that on k % 5 == 0, is left in each."""
    # Only the first step has t = 0.
    first = {node: node.xreplace({T: K - 1}) for node in rule.formulas.atoms(sp.Rel) if {*node.args} == {T, sp.S.Zero}}
    if not (first or rule.formulas.has(K)):
        return (Phase(1, rule),)
    rule = replace(rule, lines=tuple(line._replace(formula=line.formula.xreplace(first)) for line in rule.lines))
    given = {K, *(p for p in rule.parameters if p.is_real and not axis_of(p))}
    lines = _written_out(rule, given)

    def is_switch(node: sp.Basic) -> bool:
        return isinstance(node, SWITCHES) and K in symbols_of(node) and symbols_of(node) <= given

    switches, firsts = {}, {0}
    for node in find(sp.Tuple(*(line.formula for line in lines)), is_switch):
        sides = _sides(node, values, {})
        if _COUNTS[_changes(_sides(node, values, _oscillations(node))).max(initial=0)] <= _LATEST:
            switches[node] = np.nan_to_num(sides[:-1])
            firsts.update(_changes(sides))

    def phase(index: int) -> Phase:
        taken: dict[sp.Basic, sp.Basic] = {}
        for node, sides in switches.items():
            taken[node] = _branch(node, sides[:, index]).xreplace(taken)
        own = tuple(line._replace(formula=line.formula.xreplace(taken)) for line in lines)
        return Phase(int(_COUNTS[index]), replace(rule, lines=own))

    return tuple(map(phase, sorted(firsts)))


def _written_out(rule: Rule, given: set[sp.Symbol]) -> list[Line]:
    """The lines, with each name that depends on these symbols alone replaced by its formula."""
    names: dict[sp.Basic, sp.Basic] = {}
    lines, lasting = [], {line.target for line in rule.states}
    for line in rule.lines:
        lines.append(line := line._replace(formula=require_small(line.formula.xreplace(names), line.formula)))
        names.pop(line.target, None)
        if line.target not in lasting and not axis_of(line.target) and symbols_of(line.formula) <= given:
            names[line.target] = line.formula
    return lines


def _oscillations(switch: sp.Basic) -> dict[sp.Expr, sp.Expr]:
    """What repeats with k, by a symbol for how far into its period it is. Samples of k alone could all fall alike."""
    found: dict[sp.Expr, sp.Expr] = {}
    for node in find(switch, lambda node: isinstance(node, sp.floor | sp.sin | sp.cos | sp.tan) and node.has(K)):
        share = sp.Symbol(f"<share {len(found)}>", real=True)
        found[node] = node.args[0] - share if isinstance(node, sp.floor) else node.func(2 * sp.pi * share)
    return found


def _sides(switch: sp.Basic, values: Values, oscillations: dict[sp.Expr, sp.Expr]) -> np.ndarray:
    """Its arguments and 0, at each of the counts, and with the oscillations anywhere in their periods."""
    random = np.random.default_rng(0)
    shares = {s: random.integers(5, size=len(_COUNTS)) / 4 for x in oscillations.values() for s in symbols_of(x)}
    sides = map(substitution(oscillations), switch.args)
    return np.array(np.broadcast_arrays(*(evaluate(x, {**shares, **values, K: _COUNTS}) for x in sides), 0.0))


def _changes(sides: np.ndarray) -> np.ndarray:
    """The indices of the counts at which the sides come in another order than before."""
    count = len(sides) - 1
    order = np.sign(sides[:count, None] - sides[None, : max(count, 2)])
    return np.flatnonzero((order[..., 1:] != order[..., :-1]).any(axis=(0, 1))) + 1


def _branch(switch: sp.Basic, values: np.ndarray) -> sp.Basic:
    """What it is where its arguments have these values."""
    if isinstance(switch, sp.Max | sp.Min):
        return switch.args[values.argmax() if isinstance(switch, sp.Max) else values.argmin()]
    if isinstance(switch, sp.Rel):
        return switch.func(int(np.sign(values[0] - values[1])), 0)
    return int(np.sign(values[0])) * (switch.args[0] if isinstance(switch, sp.Abs) else sp.S.One)
