"""The terms of a formula whose slope can jump only where single coordinates pass fixed values, and those values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

import sympy as sp

from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import UNIT, Apply, ApplyTransposed, Total, outer_contractions
from flowopt.symbolic.formula import DIMENSION, Formula
from flowopt.symbolic.selections import Selection
from flowopt.symbolic.trees import find, remembered, substitution, symbols_of

_SWITCHING = (sp.Abs, sp.sign, sp.Max, sp.Min, sp.Rel)
# A switch that holds others is solved on each of their branches, up to so many.
_MOST_CASES = 32
_W = sp.Symbol("[coordinate]", real=True)


class Break(NamedTuple):
    """Where a branch may change. It is one value, or one for each element of the parameters."""

    # A variable, or a block or a slice of one.
    coordinate: sp.Expr
    place: sp.Expr
    # The size of the numbers whose rounding blurs it.
    scale: sp.Expr


class Term(NamedTuple):
    """A term of a formula or, for an operator, of one `entry` of its field."""

    expression: sp.Expr
    entry: int
    # It has none if it is smooth, or if any of its switches is of another kind.
    breaks: tuple[Break, ...]
    # Whether it is a sum of functions of one coordinate each.
    is_separable: bool


@remembered
def split_terms(formula: Formula) -> list[Term]:
    found, variables = [], formula.variables
    for entry, whole in enumerate(formula.field or [formula.expression]):
        for term in sp.Add.make_args(sp.Add(*_terms(whole, variables))):
            breaks = () if term.has(*formula.columns) else _breaks(term, variables)
            body = term.as_independent(*variables, as_Add=False)[1] if breaks else term
            body = body.operand if _linear(body) else body
            found.append(Term(term, entry, breaks, bool(breaks and _in_one_coordinate(body, variables))))
    return found


def part_of(formula: Formula, terms: Sequence[Term]) -> Formula:
    """The formula with only some of its terms."""
    sums = [sp.Add(*(term.expression for term in terms if term.entry == k)) for k in range(len(formula.field) or 1)]
    if not formula.field:
        return replace(formula, expression=sums[0])
    everything = Total(sums[0], DIMENSION) if formula.is_vector else sp.Add(*sums, evaluate=False)
    return replace(formula, expression=everything, field=tuple(sums), has_value=False)


def _terms(node: sp.Expr, variables: tuple[sp.Symbol, ...]) -> list[sp.Expr]:
    """Sums are opened as far as they hold a switch, also under constant factors and along an axis."""
    if not node.has(*_SWITCHING):
        return [node]
    if node.is_Add:
        return [term for part in node.args for term in _terms(part, variables)]
    if _linear(node):
        return [node.with_operand(term) for term in _terms(node.operand, variables)]
    factor, rest = node.as_independent(*variables, as_Add=False) if node.is_Mul else (1, node)
    return [node] if rest == node else [factor * term for term in _terms(rest, variables)]


def _linear(node: sp.Expr) -> bool:
    return isinstance(node, Total) or (isinstance(node, ApplyTransposed) and isinstance(node.matrix, Selection))


def _breaks(term: sp.Expr, variables: tuple[sp.Symbol, ...]) -> tuple[Break, ...]:
    breaks: list[Break] = []
    for node in find(term, lambda node: isinstance(node, _SWITCHING)):
        gaps = [a - b for a, b in combinations(node.args, 2)] or node.args
        for gap in (gap for gap in gaps if gap.has(*variables)):
            if (coordinate := _in_one_coordinate(gap, variables)) is None:
                return ()
            cases = [*islice(_cases(substitution({coordinate: _W})(gap), _W), _MOST_CASES)]
            zeros = [_zeros(case, _W) for case in cases]
            if None in zeros or len(cases) == _MOST_CASES:
                return ()
            places = [place for each in zeros for place in each or () if not place.has(sp.I, sp.zoo, sp.nan)]
            breaks += [Break(coordinate, place, _size(place) + int(gap.has(sp.exp))) for place in places]
    return tuple(dict.fromkeys(breaks))


def _in_one_coordinate(u: sp.Expr, variables: tuple[sp.Symbol, ...]) -> sp.Expr | None:
    """The coordinates, if each element of `u` depends on one of them alone."""

    def picks(node: sp.Expr) -> bool:
        if isinstance(node, Apply) and isinstance(node.matrix, Selection):
            return node.matrix.recipe[0] != "symmetric" and picks(node.operand)
        return picks(node.operand) if isinstance(node, Total) and node.args[1] == UNIT else node in variables

    across = [node for node in outer_contractions(u) if node.has(*variables)]
    bare = symbols_of(substitution(dict.fromkeys(across, _W))(u)).intersection(variables)
    found = [*across, *bare]
    return found[0] if len(found) == 1 and picks(found[0]) else None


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
