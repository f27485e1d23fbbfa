"""The search for a block's inverse, the memory of earlier searches, and the test of a user's own inverse."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.formula import Values
from flowopt.symbolic.functions import Group
from flowopt.symbolic.inverse.block import Block, Inverse
from flowopt.symbolic.inverse.system import solve_system
from flowopt.symbolic.inverse.verification import Trial
from flowopt.symbolic.inverse.witness import DIGITS, Equation, NoClosedForm, SignRange, Witness
from flowopt.symbolic.tidying.fractions import lowest_terms
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.tidying.tidy import Tidier
from flowopt.symbolic.trees import find, substitution

_REMEMBERED = 16
# Kernels take cube roots of negative numbers too.
_THIRD = sp.Rational(1, 3)
_RESIDUAL = sp.Rational(1, 10**8)


class SearchResult(NamedTuple):
    inverse: Inverse | None
    # The signs of expressions in the parameters that led to it.
    facts: Mapping[sp.Expr, SignRange]


def find_inverse(trial: Trial, values: Values) -> SearchResult:
    """A verified inverse, if the rules find one. An earlier one comes first, so that nothing recompiles."""
    earlier = _outcomes(trial.block)
    fitting = [o for o in earlier if all(SignRange.of(e, values) == span for e, span in o.facts.items())]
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
    spans = {symbol: SignRange.of(symbol, values) for symbol in symbols & values.keys()}
    zeros = {symbol: sp.S.Zero for symbol, span in spans.items() if span.sign == 0}
    outcome = _search(trial, values, zeros) if zeros else SearchResult(None, {})
    yield SearchResult(outcome.inverse, {**outcome.facts, **spans})


def _search(trial: Trial, values: Values, zeros: Mapping[sp.Symbol, sp.Expr]) -> SearchResult:
    block = trial.block
    witness = Witness(_generic_point(trial), values, block.conditions)
    with suppress(NoClosedForm, OverflowError), np.errstate(all="ignore"):
        lefts = map(Tidier(witness, zeros), block.gradient)
        solution = solve_system(list(map(Equation, lefts, block.duals)), block.variables, witness)
        expressions = tuple(map(Tidier(witness), (solution.values[x] for x in block.variables)))
        return SearchResult(Inverse(expressions, _needed(solution.conditions, expressions, witness)), witness.facts)
    return SearchResult(None, witness.facts)


def _generic_point(trial: Trial) -> Values:
    """Both coordinates of a point near the center. It avoids round numbers, where branches tend to meet."""
    chart, block = trial.chart, trial.block
    nearby = trial.points[0] + np.outer([0.0137, 1.37e-5, 0], np.clip(trial.points[1] - trial.points[0], -1, 1))
    point = nearby[chart.satisfies(block.conditions, nearby).argmax()]
    theta = trial.chart.table(block.gradient, point[None], DIGITS)[0]
    return chart.values | chart.bind(point) | chart.bind(theta, block.duals)


def _needed(conditions: Iterable[sp.Expr], expressions: Sequence[sp.Expr], signs: Signs) -> tuple[sp.Expr, ...]:
    """The conditions in their cheapest form, less those that always hold or whose failure already gives NaN."""
    cores = [core for c in conditions if signs.sign(core := _core(c, signs)) not in (0, 1)]
    if not cores:
        return ()
    implied = {_core(argument, signs) for argument in _real_only_if_non_negative(sp.Tuple(*expressions), set())}
    return tuple(core for core in dict.fromkeys(cores) if core not in implied)


def _core(expression: sp.Expr, signs: Signs) -> sp.Expr:
    """An expression of the same sign, without the factors whose sign is known."""
    core = sp.S.One
    for factor in sp.Mul.make_args(lowest_terms(expression)):
        base, exponent = factor.as_base_exp()
        core *= signs.sign(factor) or (base if exponent.is_odd else factor)
    return core.as_content_primitive()[1] if core.is_Add else core


def _real_only_if_non_negative(node: sp.Basic, seen: set[sp.Basic]) -> Iterator[sp.Expr]:
    if node in seen or isinstance(node, sp.Piecewise | sp.Max | sp.Min):
        return
    seen.add(node)
    is_root = node.is_Pow and node.exp.is_Rational and not node.exp.is_Integer and abs(node.exp) != _THIRD
    if is_root or isinstance(node, sp.log | sp.acosh):
        yield node.args[0]
    for argument in node.args:
        yield from _real_only_if_non_negative(argument, seen)


def accept_inverse(expressions: tuple[sp.Expr, ...], trial: Trial, domain: Domain, values: Values) -> Inverse:
    """The expressions with the conditions that they need. Raises FormulaError if they are wrong."""
    fault = trial.fault_inside(Inverse(expressions))
    if fault is None:
        for conditions in _range_conditions(expressions, trial, domain, values):
            if (fault := trial.fault(inverse := Inverse(expressions, conditions))) is None:
                return inverse
    raise FormulaError(
        f"inverse_gradient= is not the inverse of the potential's gradient: {fault}. "
        "Correct it, or leave it out to have it derived."
    )


def _range_conditions(
    expressions: tuple[sp.Expr, ...], trial: Trial, domain: Domain, values: Values
) -> Iterator[tuple[sp.Expr, ...]]:
    """Sets of conditions that may confine the inverse to the gradient's range, the cheapest first."""
    block = trial.block
    # A periodic function can come back into the domain anywhere, between any points that are tested.
    if not find(sp.Tuple(*expressions), lambda node: isinstance(node, sp.sin | sp.cos | sp.tan)):
        yield ()
    if (derived := find_inverse(trial, values).inverse) is not None and derived.conditions:
        yield derived.conditions
    if len(block.variables) == 1:
        (w,), (theta,), (slope,) = block.variables, block.duals, block.gradient
        ends = [slope.xreplace({w: end}) for end in domain.bounds(w)]
        gaps = [theta - ends[0], ends[1] - theta]
        if finite := [gap for gap in gaps if not gap.has(sp.oo, -sp.oo, sp.zoo, sp.nan, sp.AccumBounds)]:
            yield tuple(finite)
    # Held as they are, since simplifying would make the two sides equal.
    held = {w: Group(expression) for w, expression in zip(block.variables, expressions, strict=True)}
    slopes = map(substitution(held), block.gradient)
    yield tuple(
        _RESIDUAL * (1 + sp.Abs(theta)) - sp.Abs(slope - theta, evaluate=False)
        for slope, theta in zip(slopes, block.duals, strict=True)
    )
