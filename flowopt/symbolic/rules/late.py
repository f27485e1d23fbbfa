"""A rule as it runs once k is large, which it is at any positive time if the step is small."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import axis_of
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.formula import Values
from flowopt.symbolic.rules.maps import K
from flowopt.symbolic.rules.rule import Rule, require_small
from flowopt.symbolic.trees import SWITCHES, find, symbols_of

_COUNTS = 2.0 ** np.arange(53)
# A switch that has not settled after this many doublings of k, as that of sin(k) > 0, never does.
_LATEST = 32


def past_switches(rule: Rule, values: Values) -> tuple[Rule, int]:
    """The rule with each branch on k alone, such as min(1, k/100), as it is taken in the end; and by which step."""
    given, lasting = {K, *(p for p in rule.parameters if p.is_real and not axis_of(p))}, {s.target for s in rule.states}
    names: dict[sp.Basic, sp.Basic] = {}
    lines, last = [], 0

    def is_switch(node: sp.Basic) -> bool:
        return isinstance(node, SWITCHES) and K in symbols_of(node) and symbols_of(node) <= given

    for line in rule.lines if rule.formulas.has(K) else ():
        formula, taken = require_small(line.formula.xreplace(names), line.formula), dict[sp.Basic, sp.Basic]()
        for node in find(formula, is_switch):
            sides = np.array(np.broadcast_arrays(*(evaluate(x, {**values, K: _COUNTS}) for x in node.args), 0.0))
            order = np.sign(sides[:, None] - sides[None])[: len(node.args), : max(len(node.args), 2)]
            settled = np.flatnonzero((order != order[..., -1:]).any(axis=(0, 1))).max(initial=-1) + 1
            if settled <= _LATEST:
                taken[node], last = _branch(node, sides[:-1, -1]).xreplace(taken), max(last, int(_COUNTS[settled]))
        lines.append(line := line._replace(formula=formula.xreplace(taken)))
        names.pop(line.target, None)
        if line.target not in lasting and not axis_of(line.target) and symbols_of(line.formula) <= given:
            names[line.target] = line.formula
    return (replace(rule, lines=tuple(lines)) if lines else rule), last


def _branch(switch: sp.Basic, values: np.ndarray) -> sp.Basic:
    """What it is where its arguments have these values."""
    if isinstance(switch, sp.Max | sp.Min):
        return switch.args[values.argmax() if isinstance(switch, sp.Max) else values.argmin()]
    if isinstance(switch, sp.Rel):
        return switch.func(int(np.sign(values[0] - values[1])), 0)
    return int(np.sign(values[0])) * (switch.args[0] if isinstance(switch, sp.Abs) else sp.S.One)
