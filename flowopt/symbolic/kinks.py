"""The terms of a formula whose slope can jump only where single coordinates pass fixed values, and those values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import sympy as sp

from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import CONTRACTIONS, UNIT, Apply, ApplyTransposed, Matrix, Total, Vector, contractions_of
from flowopt.symbolic.formula import DIMENSION, Block, Formula
from flowopt.symbolic.operations import MatrixProduct
from flowopt.symbolic.selections import Selection, symmetric_part
from flowopt.symbolic.trees import SWITCHES, find, remembered, substitution, switching_nodes, symbols_of, triggers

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
            breaks = () if term.has(*formula.columns) else _breaks(body := _unmasked(term), variables)
            while breaks and (inner := _summed(body.as_independent(*variables, as_Add=False)[1])) is not None:
                body = inner
            found.append(Term(term, entry, breaks, bool(breaks and in_one_coordinate(body, variables))))
    return found


def part_of(formula: Formula, terms: Sequence[Term]) -> Formula:
    """The formula with only some of its terms."""
    sums = [sp.Add(*(term.expression for term in terms if term.entry == k)) for k in range(len(formula.field) or 1)]
    if not formula.field:
        return replace(formula, expression=sums[0])
    everything = Total(sums[0], DIMENSION) if formula.is_vector else sp.Add(*sums, evaluate=False)
    return replace(formula, expression=everything, field=tuple(sums), has_value=False)


def symmetrized(formula: Formula, blocks: Sequence[Block]) -> sp.Expr:
    """An expression that agrees with it where some blocks are symmetric, and that transposing them all leaves alone.

    It takes their symmetric parts. That would put a kink in two coordinates, so such a term is averaged with its mirror
    image instead.
    """
    (w,), terms = formula.variables, [] if formula.field else split_terms(formula)
    move, mirror = (substitution({w: Apply(symmetric_part(blocks, kind), w)}) for kind in ("symmetric", "mirrored"))

    def moved(term: Term) -> sp.Expr:
        if not term.is_separable:
            return move(term.expression)
        arrays = [symbol for symbol in symbols_of(term.expression) - {w} if isinstance(symbol, Vector | Matrix)]
        is_even = all(isinstance(array, Selection) and array.recipe[0] == "block" for array in arrays)
        return term.expression if is_even else (term.expression + mirror(term.expression)) / 2

    return sp.Add(*map(moved, terms)) if any(term.is_separable for term in terms) else move(formula.expression)


def _terms(node: sp.Expr, variables: tuple[sp.Symbol, ...]) -> list[sp.Expr]:
    """Sums are opened as far as they hold a switch, also under constant factors and along an axis."""
    if not node.has(*SWITCHES):
        return [node]
    if node.is_Add:
        return [term for part in node.args for term in _terms(part, variables)]
    if (operand := _summed(node)) is not None:
        return [
            node.func(*(term if arg == operand else arg for arg in node.args)) for term in _terms(operand, variables)
        ]
    factor, rest = node.as_independent(*variables, as_Add=False) if node.is_Mul else (1, node)
    return [node] if rest == node else [factor * term for term in _terms(rest, variables)]


def _summed(node: sp.Expr) -> sp.Expr | None:
    """Its operand, if the node only adds up or moves the elements of that."""
    is_sum = isinstance(node, Total) or (isinstance(node, CONTRACTIONS) and isinstance(node.args[0], Selection))
    return node.operand if is_sum else _with_ones(node)


def _with_ones(node: sp.Expr) -> sp.Expr | None:
    """The operand of a sum along an axis, or of a broadcast."""
    return sp.Mul(*node.operands) if isinstance(node, MatrixProduct) and 1 in node.operands else None


def _unmasked(u: sp.Expr) -> sp.Expr:
    """With diag(diag(X)) as a product of X and a constant."""
    placed = find(u, lambda node: isinstance(node, ApplyTransposed) and isinstance(node.matrix, Selection))
    masks = [node for node in placed if isinstance(node.operand, Apply) and node.operand.matrix == node.matrix]
    kept = [node for node in masks if node.matrix.recipe[0] == "diagonal"]
    return substitution({node: node.with_operand(sp.S.One) * node.operand.operand for node in kept})(u)


def gaps_of(term: sp.Expr, variables: tuple[sp.Symbol, ...]) -> list[sp.Expr]:
    """The expressions whose signs choose its branches."""
    return [gap for switch in switching_nodes(term, *variables) for gap in triggers(switch) if gap.has(*variables)]


def _breaks(term: sp.Expr, variables: tuple[sp.Symbol, ...]) -> tuple[Break, ...]:
    breaks: list[Break] = []
    for gap in gaps_of(term, variables):
        if (coordinate := in_one_coordinate(gap, variables)) is None:
            return ()
        cases = [*islice(_cases(substitution({coordinate: _W})(gap), _W), _MOST_CASES)]
        zeros = [_zeros(case, _W) for case in cases]
        if None in zeros or len(cases) == _MOST_CASES:
            return ()
        places = [place for each in zeros for place in each or () if not place.has(sp.I, sp.zoo, sp.nan)]
        breaks += [Break(coordinate, place, _size(place) + int(gap.has(sp.exp))) for place in places]
    return tuple(dict.fromkeys(breaks))


def in_one_coordinate(u: sp.Expr, variables: tuple[sp.Symbol, ...]) -> sp.Expr | None:
    """The coordinates, if each element of `u` depends on one of them alone."""

    def picks(node: sp.Expr) -> bool:
        if isinstance(node, Apply) and isinstance(node.matrix, Selection):
            return node.matrix.recipe[0] != "symmetric" and picks(node.operand)
        if (operand := _with_ones(node)) is not None:
            return node.settings[1] == UNIT and picks(operand)
        return picks(node.operand) if isinstance(node, Total) and node.args[1] == UNIT else node in variables

    u = _unmasked(u)
    across = contractions_of(u, *variables)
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
