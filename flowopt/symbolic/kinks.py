"""The terms of a formula whose slope can jump only where single coordinates pass fixed values, and those values."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, islice
from typing import NamedTuple

import sympy as sp

from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import Total, is_elementwise
from flowopt.symbolic.formula import Formula
from flowopt.symbolic.trees import find, remembered, substitution, symbols_of

_SWITCHING = (sp.Abs, sp.sign, sp.Max, sp.Min, sp.Rel)
# A switch that holds others is solved on each of their branches, up to so many.
_MOST_CASES = 32


class Break(NamedTuple):
    """Where a branch may change. It is one value, or one for each element of the parameters."""

    variable: sp.Symbol
    place: sp.Expr
    # The size of the numbers whose rounding blurs it.
    scale: sp.Expr


@remembered
def split_terms(formula: Formula) -> dict[sp.Expr, tuple[Break, ...]]:
    """Each term, with all of its breaks. It has none if it is smooth, or if any switch is of another kind."""
    found: dict[sp.Expr, tuple[Break, ...]] = {}
    for term in sp.Add.make_args(sp.Add(*_terms(formula.expression, formula.variables))):
        found[term] = () if term.has(*formula.columns) else breaks_of(term, formula.variables)
    return found


def breaks_of(expression: sp.Expr, variables: tuple[sp.Symbol, ...]) -> tuple[Break, ...]:
    breaks: list[Break] = []
    for node in find(expression, lambda node: isinstance(node, _SWITCHING)):
        gaps = [a - b for a, b in combinations(node.args, 2)] or node.args
        for gap in (gap for gap in gaps if gap.has(*variables)):
            w, *others = symbols_of(gap) & frozenset(variables)
            cases = [*islice(_cases(gap, w), _MOST_CASES)]
            places = [_zeros(case, w) for case in cases] if is_elementwise(gap, w) and not others else [None]
            if None in places or len(cases) == _MOST_CASES:
                return ()
            places = [place for each in places for place in each or () if not place.has(sp.I, sp.zoo, sp.nan)]
            breaks += [Break(w, place, _size(place) + int(gap.has(sp.exp))) for place in places]
    return tuple(dict.fromkeys(breaks))


def _terms(node: sp.Expr, variables: tuple[sp.Symbol, ...]) -> list[sp.Expr]:
    """Sums are opened as far as they hold a switch, also under constant factors and along an axis."""
    if not node.has(*_SWITCHING):
        return [node]
    if node.is_Add:
        return [term for part in node.args for term in _terms(part, variables)]
    if isinstance(node, Total):
        return [node.with_operand(term) for term in _terms(node.operand, variables)]
    factor, rest = node.as_independent(*variables, as_Add=False) if node.is_Mul else (1, node)
    return [node] if rest == node else [factor * term for term in _terms(rest, variables)]


def _cases(u: sp.Expr, w: sp.Symbol) -> Iterator[sp.Expr]:
    """The smooth expressions that `u` is pieced together from."""
    kinds = (sp.Abs, sp.sign, sp.Max, sp.Min, sp.Piecewise)
    if not (nodes := find(u, lambda node: isinstance(node, kinds) and node.has(w))):
        yield u
        return
    node = nodes[-1]
    branches = {sp.Abs: [node.args[0]], sp.sign: [sp.S.One]}.get(type(node), [])
    branches += [-branch for branch in branches]
    for branch in branches or (piece[0] if node.is_Piecewise else piece for piece in node.args):
        yield from _cases(substitution({node: branch})(u), w)


def _zeros(u: sp.Expr, w: sp.Symbol) -> list[sp.Expr] | None:
    """Those of a polynomial up to degree 2, and of powers, exponentials and logarithms of one. Some may not be real."""
    if not u.has(w):
        return []
    slope = calculus.partial(u, w)
    if not (bend := calculus.partial(slope, w)).has(w):
        a, b, c = bend / 2, slope.xreplace({w: sp.S.Zero}), u.xreplace({w: sp.S.Zero})
        if a == 0:
            return [-c / b]
        # Each root is found without cancellation.
        q = -(b + sp.Piecewise((-1, b < 0), (1, True)) * sp.sqrt(b * b - 4 * a * c)) / 2
        return [q / a, c / q]
    offset, rest = u.as_independent(w, as_Add=True)
    factor, rest = rest.as_independent(w, as_Add=False)
    value = -offset / factor
    if isinstance(rest, sp.exp | sp.log):
        parts = [rest.args[0] - (sp.log if isinstance(rest, sp.exp) else sp.exp)(value)]
    elif rest.is_Pow and not rest.exp.has(w):
        parts = [rest.base + side * abs(value) ** (1 / rest.exp) for side in (-1, 1)]
    elif rest.is_Mul and value == 0:
        parts = [*rest.args]
    else:
        return None
    found = [_zeros(part, w) for part in parts]
    return None if None in found else [place for each in found for place in each or ()]


def _size(node: sp.Expr) -> sp.Expr:
    return node.func(*map(_size, node.args)) if node.is_Add or node.is_Mul else abs(node)
