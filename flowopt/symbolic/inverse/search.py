"""The search for a component's inverse, the memory of earlier searches, and the test of a user's own inverse."""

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
from flowopt.symbolic.inverse.components import Component, Inverse
from flowopt.symbolic.inverse.system import solve_system
from flowopt.symbolic.inverse.verification import Verifier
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


def find_inverse(verifier: Verifier, values: Values) -> SearchResult:
    """A verified inverse, if the rules find one. An earlier one comes first, so that nothing recompiles."""
    earlier = _outcomes(verifier.component)
    fitting = [o for o in earlier if all(SignRange.of(e, values) == span for e, span in o.facts.items())]
    for outcome in fitting:
        if outcome.inverse is not None and verifier.fault(outcome.inverse) is None:
            return outcome
    if any(outcome.inverse is None for outcome in fitting):
        return SearchResult(None, {})
    outcomes = []
    for outcome in _searches(verifier, values):
        if outcome.inverse is not None and verifier.fault(outcome.inverse) is None:
            earlier[_REMEMBERED - 1 :] = [outcome]
            return outcome
        outcomes.append(outcome)
    # A failed test may be due to these very values, so only a failure of the rules is remembered.
    if all(outcome.inverse is None for outcome in outcomes):
        earlier[_REMEMBERED - 1 :] = [SearchResult(None, {e: s for o in outcomes for e, s in o.facts.items()})]
    return SearchResult(None, {})


@lru_cache(maxsize=1024)
def _outcomes(component: Component) -> list[SearchResult]:
    return []


def _searches(verifier: Verifier, values: Values) -> Iterator[SearchResult]:
    """First with all parameters as symbols, and then without those that are zero."""
    symbols = set().union(*(entry.free_symbols for entry in verifier.component.gradient))
    if verifier.has_matrix:
        return
    yield _search(verifier, values, {})
    spans = {symbol: SignRange.of(symbol, values) for symbol in symbols & values.keys()}
    zeros = {symbol: sp.S.Zero for symbol, span in spans.items() if span.sign == 0}
    outcome = _search(verifier, values, zeros) if zeros else SearchResult(None, {})
    yield SearchResult(outcome.inverse, {**outcome.facts, **spans})


def _search(verifier: Verifier, values: Values, zeros: Mapping[sp.Symbol, sp.Expr]) -> SearchResult:
    component = verifier.component
    witness = Witness(_generic_point(verifier), values, component.conditions)
    with suppress(NoClosedForm, OverflowError), np.errstate(all="ignore"):
        lefts = map(Tidier(witness, zeros), component.gradient)
        solution = solve_system(list(map(Equation, lefts, component.duals)), component.variables, witness)
        expressions = tuple(map(Tidier(witness), (solution.values[x] for x in component.variables)))
        return SearchResult(Inverse(expressions, _needed(solution.conditions, expressions, witness)), witness.facts)
    return SearchResult(None, witness.facts)


def _generic_point(verifier: Verifier) -> Values:
    """Both coordinates of a point near the center. It avoids round numbers, where branches tend to meet."""
    chart, component = verifier.chart, verifier.component
    nearby = verifier.points[0] + np.outer(
        [0.0137, 1.37e-5, 0], np.clip(verifier.points[1] - verifier.points[0], -1, 1)
    )
    point = nearby[chart.satisfies(component.conditions, nearby).argmax()]
    theta = verifier.chart.table(component.gradient, point[None], DIGITS)[0]
    return chart.values | chart.bind(point) | chart.bind(theta, component.duals)


def _needed(conditions: Iterable[sp.Expr], expressions: Sequence[sp.Expr], signs: Signs) -> tuple[sp.Expr, ...]:
    """The conditions in their cheapest form, less those that always hold or whose failure already gives NaN."""
    cores = [core for c in conditions if signs.sign(core := _core(c, signs)) not in (0, 1)]
    if not cores:
        return ()
    guards = find(sp.Tuple(*expressions), _needs_non_negative, opaque=(sp.Piecewise, sp.Max, sp.Min))
    implied = {_core(node.args[0], signs) for node in guards}
    return tuple(core for core in dict.fromkeys(cores) if core not in implied)


def _core(expression: sp.Expr, signs: Signs) -> sp.Expr:
    """An expression of the same sign, without the factors whose sign is known."""
    core = sp.S.One
    for factor in sp.Mul.make_args(lowest_terms(expression)):
        base, exponent = factor.as_base_exp()
        core *= signs.sign(factor) or (base if exponent.is_odd else factor)
    return core.as_content_primitive()[1] if core.is_Add else core


def _needs_non_negative(node: sp.Basic) -> bool:
    """Whether it is NaN where its first argument is negative."""
    is_root = node.is_Pow and node.exp.is_Rational and not node.exp.is_Integer and abs(node.exp) != _THIRD
    return is_root or isinstance(node, sp.log | sp.acosh)


def accept_inverse(expressions: tuple[sp.Expr, ...], verifier: Verifier, domain: Domain, values: Values) -> Inverse:
    """The expressions with the conditions that they need. Raises FormulaError if they are wrong."""
    fault = verifier.fault_inside(Inverse(expressions))
    if fault is None:
        for conditions in _range_conditions(expressions, verifier, domain, values):
            if (fault := verifier.fault(inverse := Inverse(expressions, conditions))) is None:
                return inverse
    raise FormulaError(
        f"inverse_gradient= is not the inverse of the potential's gradient: {fault}. "
        "Correct it, or leave it out to have it derived."
    )


def _range_conditions(
    expressions: tuple[sp.Expr, ...], verifier: Verifier, domain: Domain, values: Values
) -> Iterator[tuple[sp.Expr, ...]]:
    """Sets of conditions that may confine the inverse to the gradient's range, the cheapest first."""
    component = verifier.component
    # A periodic function can come back into the domain anywhere, between any points that are tested.
    if not find(sp.Tuple(*expressions), lambda node: isinstance(node, sp.sin | sp.cos | sp.tan)):
        yield ()
    if (derived := find_inverse(verifier, values).inverse) is not None and derived.conditions:
        yield derived.conditions
    if len(component.variables) == 1:
        (w,), (theta,), (slope,) = component.variables, component.duals, component.gradient
        ends = [slope.xreplace({w: end}) for end in domain.bounds(w)]
        gaps = [theta - ends[0], ends[1] - theta]
        if finite := [gap for gap in gaps if not gap.has(sp.oo, -sp.oo, sp.zoo, sp.nan, sp.AccumBounds)]:
            yield tuple(finite)
    # Held as they are, since simplifying would make the two sides equal.
    held = {w: Group(expression) for w, expression in zip(component.variables, expressions, strict=True)}
    slopes = map(substitution(held), component.gradient)
    yield tuple(
        _RESIDUAL * (1 + sp.Abs(theta)) - sp.Abs(slope - theta, evaluate=False)
        for slope, theta in zip(slopes, component.duals, strict=True)
    )
