"""The set on which a formula is real, read off its functions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import Vector, is_elementwise
from flowopt.symbolic.constants import exact
from flowopt.symbolic.domains.intervals import LINE, Interval, RealLine
from flowopt.symbolic.domains.ranges import Range, Ranges
from flowopt.symbolic.domains.requirements import Requirement, requirements
from flowopt.symbolic.domains.zeros import sign_factors
from flowopt.symbolic.formula import Formula, Values
from flowopt.symbolic.regular.regularize import has_removable_singularity
from flowopt.symbolic.trees import size


@dataclass(frozen=True)
class Domain:
    """A set whose closure is where all `conditions` are non-negative, elementwise in the vector form."""

    conditions: tuple[sp.Expr, ...] = ()
    variables: tuple[sp.Symbol, ...] = ()
    # The conditions that may be zero. This only changes how the domain is shown.
    closed: frozenset[sp.Expr] = field(default=frozenset(), compare=False)
    # The parameters' values, which settle signs and comparisons in `bounds`.
    values: Values = field(default_factory=dict, compare=False, repr=False)
    # The conditions that bound single coordinates, although their formulas do not show it.
    bounding: frozenset[sp.Expr] = field(default=frozenset(), compare=False, repr=False)

    def with_values(self, values: Values) -> Domain:
        """The same conditions for other values of the parameters, which may give other bounds."""
        return replace(self, values=values)

    def bounds(self, variable: sp.Symbol) -> Interval:
        """The least interval that holds what the conditions on this variable alone leave it.

        The ends are expressions in the parameters, or infinite. A condition that no rule solves, such as
        `exp(x) - x - 2`, does not narrow it.
        """
        return self._line(variable).hull(self.intervals(variable))

    def intervals(self, variable: sp.Symbol) -> list[Interval]:
        """The separate intervals of which `bounds` is the hull."""
        return self._line(variable).intersection(self._solved.get(variable, {}).values())

    def numeric_bounds(self, variable: sp.Symbol) -> tuple[Any, Any]:
        """The values of `bounds`: floats, or arrays of shape (d,)."""
        low, high = map(self._line(variable).number, self.bounds(variable))
        # Inside a sum, a named variable meets every element of an array.
        return (low, high) if isinstance(variable, Vector) else (np.max(low), np.min(high))

    def box(self, d: int) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper corners (d,) that the bounds of all variables make."""
        sides = zip(*map(self.numeric_bounds, self.variables), strict=True)
        low, high = (np.full(d, np.ravel(side), float) for side in sides)
        return low, high

    @cached_property
    def beyond_bounds(self) -> tuple[sp.Expr, ...]:
        """The conditions that neither the bounds express nor the parameters' values make true."""
        expressed = {c for v, solved in self._solved.items() if len(self.intervals(v)) == 1 for c in solved}
        ranges = Ranges(self.values)
        return tuple(c for c in self.conditions if c not in expressed | self.bounding and ranges.sign(c) <= 0)

    def as_sympy(self) -> sp.Basic:
        """The domain as a Boolean, for typesetting."""
        return sp.And(*(relation for chain in self._chains() for relation in chain))

    def __str__(self) -> str:
        texts = []
        for first, *rest in self._chains():
            links = (f"{link.rel_op} {_text(link.rhs)}" for link in (first, *rest))
            texts.append(" ".join([_text(first.lhs), *links]))
        if texts:
            return ", ".join(texts)
        if not self.variables or isinstance(self.variables[0], Vector):
            return "all of R^d"
        return "all of R" if len(self.variables) == 1 else f"all of R^{len(self.variables)}"

    def _line(self, variable: sp.Symbol) -> RealLine:
        if variable not in self._lines:
            self._lines[variable] = RealLine(variable, self.values)
        return self._lines[variable]

    @cached_property
    def _lines(self) -> dict[sp.Symbol, RealLine]:
        return {}

    @cached_property
    def _solved(self) -> dict[sp.Symbol, dict[sp.Expr, list[Interval]]]:
        solved: dict[sp.Symbol, dict[sp.Expr, list[Interval]]] = {}
        for condition in self.conditions:
            unknown = condition.free_symbols - self.values.keys()
            if len(unknown) == 1 and is_elementwise(condition, variable := unknown.pop()):
                plain = condition.free_symbols == {variable}
                found = _solve_plain(condition) if plain else self._line(variable).solve(condition)
                if found is not None:
                    solved.setdefault(variable, {})[condition] = found
        return solved

    def _chains(self) -> list[list[sp.Rel]]:
        """Relations, in runs that read as one: 0 < y < 1."""
        chains = []
        for variable in sorted(self._solved, key=lambda v: (*self.variables, v).index(v)):
            if len(self.intervals(variable)) != 1:
                continue
            low, high = self.bounds(variable)
            above, below = (self._less(self._making(variable, end)) for end in (low, high))
            links = [above(low, variable, evaluate=False)] if low not in LINE else []
            if high not in LINE:
                chains.append([*links, below(variable, high, evaluate=False)])
            elif links:
                chains.append([links[0].reversed])
        for condition in (*(c for c in self.conditions if c in self.bounding), *self.beyond_bounds):
            negative, positive = sp.sift(
                sp.Add.make_args(condition), lambda t: t.could_extract_minus_sign(), binary=True
            )
            small, large = -sp.Add(*negative), sp.Add(*positive)
            relation = self._less([condition])(small, large, evaluate=False)
            chains.append([relation.reversed if large.has(*self.variables) else relation])
        return chains

    def _making(self, variable: sp.Symbol, end: sp.Expr) -> list[sp.Expr]:
        """The conditions that put an end of the variable's interval here."""
        return [c for c, parts in self._solved[variable].items() if any(end in part for part in parts)]

    def _less(self, conditions: list[sp.Expr]) -> type[sp.Rel]:
        return sp.Le if conditions and self.closed.issuperset(conditions) else sp.Lt


class EmptyDomainError(FormulaError):
    """No point was found inside a domain."""

    def __str__(self) -> str:
        return (
            f"The domain is empty: no point was found with {self.args[0]}. "
            "Check the formula's signs, its parameters and domain=."
        )


def read_domain(formula: Formula, values: Values, narrow: Any = None, *, positive_bases: bool = False) -> Domain:
    """The natural domain of a formula. Poles are not cut out, since they lie in its closure.

    Parameters
    ----------
    formula, values
        The formula and the values of its parameters.
    narrow
        The user's `domain=`: `(low, high)` for all variables, or such pairs by name. `None` is an open end.
    positive_bases
        Whether `x^p` with a parameter p asks for `x >= 0`. If not, it is NaN wherever it is not real.
    """
    ranges = Ranges(values)
    needs = [
        need
        for need in (*requirements(formula), *_narrowing(narrow, formula.variables))
        if need.relation != "!=" and (positive_bases or need.exponent is None)
    ]
    conditions = [_condition(need, formula.variables, ranges) for need in needs]
    strict = {
        condition
        for need, condition in zip(needs, conditions, strict=True)
        if need.relation == ">" or (need.exponent is not None and ranges(need.exponent)[0] < 0)
    }
    domain = pruned(Domain(tuple(conditions), formula.variables, frozenset(conditions) - strict, values))
    if not all(map(domain.intervals, formula.variables)) or any(ranges(c)[1] < 0 for c in domain.conditions):
        raise EmptyDomainError(domain)
    return domain


def pruned(domain: Domain) -> Domain:
    """The same set, less the conditions that follow from the others whatever the parameters are."""
    kept = {c: c.free_symbols for c in domain.conditions if Ranges().sign(c) <= 0}
    on: dict[sp.Symbol, list[sp.Expr]] = {variable: [] for variable in domain.variables}
    for condition, symbols in kept.items():
        if len(symbols) == 1 and is_elementwise(condition, variable := min(symbols)):
            on[variable].append(condition)
    # Of two that say the same, the simpler and stricter one stays.
    for condition in sorted(kept, key=lambda c: (-size(c), c not in domain.closed)):
        others = {v: [c for c in on[v] if c != condition and c in kept] for v in kept[condition] & on.keys()}
        if _follows(condition, others):
            del kept[condition]
    return replace(domain, conditions=tuple(kept))


def _text(expression: sp.Expr) -> str:
    unwieldy = {n: sp.Float(n, 15) for n in expression.atoms(sp.Rational) if n.q > 100 or abs(n.p) > 10**9}
    return sp.sstr(expression.xreplace(unwieldy), full_prec=False).replace("**", "^")


def _follows(condition: sp.Expr, others: Mapping[sp.Symbol, list[sp.Expr]]) -> bool:
    box: dict[sp.Symbol, Range] = {}
    for variable, conditions in others.items():
        line = RealLine(variable, {})
        allowed = line.intersection(found for found in map(_solve_plain, conditions) if found is not None)
        if not allowed:
            return False
        if condition.free_symbols == {variable} and is_elementwise(condition, variable):
            own = _solve_plain(condition)
            if own is not None:
                return line.intersection([allowed, own]) == allowed
        low, high = line.hull(allowed)
        box[variable] = (float(low), float(high))
    return Ranges(box=box).sign(condition) > 0


@lru_cache(maxsize=4096)
def _solve_plain(condition: sp.Expr) -> list[Interval] | None:
    """Solves a condition that has one symbol."""
    return RealLine(min(condition.free_symbols), {}).solve(condition)


def _condition(need: Requirement, variables: tuple[sp.Symbol, ...], ranges: Ranges) -> sp.Expr:
    """A cheap expression with the sign of a requirement."""
    sign, factors = 1, []
    for factor in sign_factors(need.expression):
        is_constant = factor.free_symbols.isdisjoint(variables)
        known = ranges.sign(factor) * ranges.is_nonzero(factor) if is_constant else Ranges().sign(factor)
        if known:
            sign *= known
        else:
            factors.append(factor)
    condition = need.guarded(sign * sp.Mul(*factors) if factors or sign > 0 else need.expression)
    symbols = condition.free_symbols
    if len(symbols) == 1 and not condition.is_polynomial() and is_elementwise(condition, variable := min(symbols)):
        match _solve_plain(condition):
            case [(low, high)]:
                return sp.Mul(*_between(variable, low, high))
    # The product of the factors is 0 at a removable singularity, which is no edge.
    is_whole = has_removable_singularity(need.expression, frozenset(need.expression.free_symbols - {*variables}))
    return need.guarded(need.expression) if is_whole and not condition.is_polynomial() else condition


def _between(variable: sp.Symbol, low: sp.Expr, high: sp.Expr) -> list[sp.Expr]:
    return [gap for gap, end in ((variable - low, low), (high - variable, high)) if end not in LINE]


def _narrowing(narrow: Any, variables: tuple[sp.Symbol, ...]) -> Iterable[Requirement]:
    by_name = {variable.name: variable for variable in variables}
    if narrow is None:
        return
    for name, pair in (narrow if isinstance(narrow, Mapping) else dict.fromkeys(by_name, narrow)).items():
        if str(name) not in by_name:
            raise FormulaError(f"domain= names {name}, which is not one of the variables: {', '.join(by_name)}.")
        if isinstance(pair, str) or not isinstance(pair, Iterable) or len(ends := list(pair)) != 2:
            raise FormulaError(f'domain= takes (low, high) or {{"{name}": (low, high)}}, not {pair!r}.')
        low, high = map(_exact_end, ends, LINE)
        if not low < high:
            raise FormulaError(f"domain= needs low < high, but gives {name} the ends {ends[0]} and {ends[1]}.")
        yield from (Requirement(gap, ">") for gap in _between(by_name[str(name)], low, high))


def _exact_end(end: Any, default: sp.Expr) -> sp.Expr:
    if end is None:
        return default
    if isinstance(end, sp.Expr) and end.is_number and end.is_extended_real and not end.is_Float:
        return end
    if not isinstance(end, Real | sp.Float) or isinstance(end, bool) or math.isnan(end):
        raise FormulaError(f"An end in domain= must be a real number, or None for no bound, not {end!r}.")
    return exact(float(end)) if math.isfinite(end) else sp.oo * int(math.copysign(1, end))
