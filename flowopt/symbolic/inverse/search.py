"""The search for a block's inverse, and the memory of earlier searches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import Axis
from flowopt.symbolic.formula import Values
from flowopt.symbolic.inverse.block import Block, Inverse
from flowopt.symbolic.inverse.conditions import needed
from flowopt.symbolic.inverse.system import solve_system
from flowopt.symbolic.inverse.verification import Trial
from flowopt.symbolic.inverse.witness import DIGITS, Equation, NoClosedForm, Span, Witness
from flowopt.symbolic.tidying.tidy import Tidier

_REMEMBERED = 16


class SearchResult(NamedTuple):
    inverse: Inverse | None
    # The signs of expressions in the parameters that led to it.
    facts: Mapping[sp.Expr, Span]


def find_inverse(trial: Trial, values: Values) -> SearchResult:
    """A verified inverse, if the rules find one. An earlier one comes first, so that nothing recompiles."""
    earlier = _outcomes(trial.block)
    fitting = [o for o in earlier if all(Span.of(e, values) == span for e, span in o.facts.items())]
    for outcome in fitting:
        if outcome.inverse is not None and trial.fault(outcome.inverse) is None:
            return outcome
    if any(outcome.inverse is None for outcome in fitting):
        return SearchResult(None, {})
    outcomes = []
    for outcome in _searches(trial, values):
        if outcome.inverse is not None and trial.fault(outcome.inverse) is None:
            earlier[_REMEMBERED - 1 :] = [outcome]
            return outcome
        outcomes.append(outcome)
    # A failed test may be due to these very values, so only a failure of the rules is remembered.
    if all(outcome.inverse is None for outcome in outcomes):
        earlier[_REMEMBERED - 1 :] = [SearchResult(None, {e: s for o in outcomes for e, s in o.facts.items()})]
    return SearchResult(None, {})


@lru_cache(maxsize=1024)
def _outcomes(block: Block) -> list[SearchResult]:
    return []


def _searches(trial: Trial, values: Values) -> Iterator[SearchResult]:
    """First with all parameters as symbols, and then without those that are zero."""
    symbols = set().union(*(entry.free_symbols for entry in trial.block.gradient))
    if trial.is_rough:
        return
    yield _search(trial, values, {})
    spans = {symbol: Span.of(symbol, values) for symbol in symbols & values.keys()}
    zeros = {symbol: sp.S.Zero for symbol, span in spans.items() if span.sign == 0}
    outcome = _search(trial, values, zeros) if zeros else SearchResult(None, {})
    yield SearchResult(outcome.inverse, {**outcome.facts, **spans})


def _search(trial: Trial, values: Values, zeros: Mapping[sp.Symbol, sp.Expr]) -> SearchResult:
    block = trial.block
    axes = [symbol for symbol in trial.chart.values if isinstance(symbol, Axis)]
    witness = Witness(_generic_point(trial), values, [*block.conditions, *axes])
    with suppress(NoClosedForm, OverflowError), np.errstate(all="ignore"):
        lefts = map(Tidier(witness, zeros), block.gradient)
        solution = solve_system(list(map(Equation, lefts, block.duals)), block.variables, witness)
        expressions = tuple(map(Tidier(witness), (solution.values[x] for x in block.variables)))
        return SearchResult(Inverse(expressions, needed(solution.conditions, expressions, witness)), witness.facts)
    return SearchResult(None, witness.facts)


def _generic_point(trial: Trial) -> Values:
    """Both coordinates of a point near the center. It avoids round numbers, where branches tend to meet."""
    chart, block = trial.chart, trial.block
    nearby = trial.points[0] + np.outer([0.0137, 1.37e-5, 0], np.clip(trial.points[1] - trial.points[0], -1, 1))
    point = nearby[chart.satisfies(block.conditions, nearby).argmax()]
    theta = trial.chart.table(block.gradient, point[None], DIGITS)[0]
    return chart.values | chart.bind(point) | chart.bind(theta, block.duals)
