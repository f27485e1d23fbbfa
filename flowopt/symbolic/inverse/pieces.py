"""Equations with absolute values, extrema or branches, solved on each interval where they are smooth.

Where the left side jumps, the solution stays at the jump.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cmp_to_key
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import is_elementwise
from flowopt.symbolic.calculus import partial
from flowopt.symbolic.inverse.algebraic import quadratic_zeros
from flowopt.symbolic.inverse.peeling import preimages
from flowopt.symbolic.inverse.witness import Equation, NoClosedForm, Witness
from flowopt.symbolic.tidying.fractions import lowest_terms
from flowopt.symbolic.trees import find, reachable, switching_nodes, trigger

_MOST_PIECES = 12

ScalarSolver = Callable[[Equation, sp.Symbol, Witness], Equation]


class Piece(NamedTuple):
    left: sp.Expr
    # None where the piece reaches to the end of the domain.
    low: sp.Expr | None
    high: sp.Expr | None
    witness: Witness


def solve_by_pieces(equation: Equation, x: sp.Symbol, witness: Witness, solve: ScalarSolver) -> Equation | None:
    if not switching_nodes(equation.left, x):
        return None
    pieces = _smooth_pieces(Piece(equation.left, None, None, witness), x)
    if len(pieces) == 1:
        return equation.becomes(pieces[0].left, equation.right)
    return _solved(equation, pieces, x, solve)


def solve_by_halves(equation: Equation, x: sp.Symbol, witness: Witness, solve: ScalarSolver) -> Equation | None:
    """Each side of 0 on its own, since more rules apply where x has one sign."""
    halves = _cut(Piece(equation.left, None, None, witness), x, x)
    return _solved(equation, halves, x, solve) if len(halves) == 2 and equation.right.free_symbols else None


def _solved(equation: Equation, pieces: list[Piece], x: sp.Symbol, solve: ScalarSolver) -> Equation:
    directions = {piece.witness.sign_here(partial(piece.left, x)) for piece in pieces}
    if len(directions) > 1:
        raise NoClosedForm
    direction = directions.pop()
    pieces = [piece._replace(left=direction * piece.left) for piece in pieces]
    y = direction * equation.right
    solved = _odd(pieces[0], pieces[1], y, x, solve) if len(pieces) == 2 else None
    solved = solved or _joined(pieces, y, x, solve)
    return equation.becomes(x, solved.right, *solved.conditions)


def _smooth_pieces(whole: Piece, x: sp.Symbol) -> list[Piece]:
    """From left to right."""
    done, pending = [], [whole]
    while pending:
        piece = pending.pop()
        if not (found := switching_nodes(piece.left, x)):
            done.append(piece._replace(left=piece.witness.tidy(piece.left)))
            continue
        for part in reversed(_cut(piece, trigger(found[0]), x)):
            formula = _resolved(found[0], part.witness)
            pending.append(part._replace(left=_replaced(part.left, found[0], formula)))
        if len(done) + len(pending) > _MOST_PIECES:
            raise NoClosedForm
    merged = done[:1]
    for piece in done[1:]:
        if piece.left == merged[-1].left:
            piece = _piece(whole._replace(left=piece.left), merged.pop().low, piece.high, x)
        merged.append(piece)
    return merged


def _resolved(switch: sp.Basic, witness: Witness) -> sp.Basic:
    sign = sp.Integer(0 if trigger(switch) == 0 else witness.sign_here(trigger(switch)))
    if isinstance(switch, sp.Rel):
        return switch.func(sign, 0)
    if isinstance(switch, sp.Max | sp.Min):
        winner = switch.args[int(bool(sign > 0) == isinstance(switch, sp.Min))]
        return switch.func(winner, *switch.args[2:], evaluate=False) if switch.args[2:] else winner
    return sign * switch.args[0] if isinstance(switch, sp.Abs) else sign


def _replaced(node: sp.Basic, old: sp.Basic, new: sp.Basic) -> sp.Basic:
    """`xreplace`, less SymPy's own slow and eager simplification of the other switches."""
    if node == old or not node.has(old):
        return new if node == old else node
    if isinstance(node, sp.Piecewise):
        branches = reachable((_replaced(value, old, new), _replaced(truth, old, new)) for value, truth in node.args)
        if not branches:
            raise NoClosedForm
        return branches[0][0] if branches[0][1] is sp.true else sp.Piecewise(*branches, evaluate=False)
    return node.func(*(_replaced(argument, old, new) for argument in node.args))


def _cut(piece: Piece, level: sp.Expr, x: sp.Symbol) -> list[Piece]:
    """The parts of a piece between the zeros of `level`."""
    witness = piece.witness
    if not _is_own(level, x, witness):
        raise NoClosedForm

    def compare(a: sp.Expr, b: sp.Expr) -> int:
        if (sign := witness.sign(lowest_terms(a - b))) is None:
            raise NoClosedForm
        return sign

    zeros = [] if witness.sign(level) is not None else map(witness.tidy, _zeros(level, sp.S.Zero, x, witness))
    inside = [zero for zero in zeros if witness.is_real_here(zero) and _is_inside(zero, x, witness)]
    inside.sort(key=cmp_to_key(compare))
    distinct = [*inside[:1], *(b for a, b in pairwise(inside) if compare(a, b))]
    ends = [piece.low, *distinct, piece.high]
    return [_piece(piece, low, high, x) for low, high in pairwise(ends)] if distinct else [piece]


def _zeros(left: sp.Expr, right: sp.Expr, x: sp.Symbol, witness: Witness) -> Iterator[sp.Expr]:
    """Every solution of `left = right`, and perhaps other numbers."""
    if left == x:
        yield right
    elif (step := preimages(left, right, x, witness)) is None:
        yield from quadratic_zeros(left - right, x, witness)
    else:
        for value in filter(witness.is_real_here, step[1]):
            yield from _zeros(step[0], value, x, witness)


def _is_inside(point: sp.Expr, x: sp.Symbol, witness: Witness) -> bool:
    """Whether a point lies strictly within the conditions on x alone."""
    gaps = (witness.tidy(c, {x: point}) for c in _limits(x, witness))
    signs = {witness.sign(lowest_terms(gap)) for gap in gaps}
    if None in signs and signs <= {1, None}:
        raise NoClosedForm
    return signs <= {1}


def _limits(x: sp.Symbol, witness: Witness) -> list[sp.Expr]:
    """The known conditions on x alone."""
    return [c for c in witness.conditions if c.has(x) and _is_own(c, x, witness)]


def _is_own(expression: sp.Expr, x: sp.Symbol, witness: Witness) -> bool:
    return is_elementwise(expression, x) and all(map(witness.is_constant, expression.free_symbols - {x}))


def _piece(whole: Piece, low: sp.Expr | None, high: sp.Expr | None, x: sp.Symbol) -> Piece:
    """A part of a piece, with a witness of its own."""
    gaps = [side * (x - end) for end, side in ((low, 1), (high, -1)) if end is not None]
    if not gaps:
        return whole
    share = sp.Rational(389, 997)
    start, stride = (high, -1) if low is None else (low, 1 if high is None else high - low)
    for count in range(1, 60):
        witness = whole.witness.moved({x: start + stride * share**count}, gaps)
        if all(np.all(witness.value(limit) > 0) for limit in _limits(x, witness)):
            return Piece(whole.left, low, high, witness)
    raise NoClosedForm


def _odd(below: Piece, above: Piece, y: sp.Expr, x: sp.Symbol, solve: ScalarSolver) -> Equation | None:
    """The solution where one piece is the other turned about their common end: a soft threshold."""
    corner, witness = above.low, above.witness
    t = witness.name(x - corner)
    up, down = witness.tidy(above.left, {x: corner + t}), witness.tidy(below.left, {x: corner - t})
    center = lowest_terms((up + down) / 2)
    if center.has(t):
        return None
    jump = lowest_terms(witness.tidy(up, {t: sp.S.Zero}) - center)
    if not witness.is_real_here(jump):
        raise NoClosedForm
    # Measured from a corner away from 0, a solution that passes through 0 would cancel there.
    if jump != 0 and corner != 0:
        return None
    rise = lowest_terms(up - center - jump)
    excess = witness.name(rise, sign=1)
    solved = solve(Equation(rise, excess), t, witness)
    solved = solved.becomes(t, solved.right, *_stays_on_its_side(solved.right, excess))
    size = sp.Abs(y - center)
    size = size if jump == 0 else sp.Max(size - jump, 0, evaluate=False)
    distance, *conditions = (witness.tidy(part, {excess: size}) for part in (solved.right, *solved.conditions))
    return Equation(x, corner + sp.sign(y - center) * distance, tuple(conditions))


def _stays_on_its_side(gap: sp.Expr, y: sp.Symbol) -> list[sp.Expr]:
    """The condition on a solution's distance from its piece's end. Only past a pole could it change sign."""
    return [gap] if find(gap, lambda node: node.is_Pow and node.exp.is_negative and node.has(y)) else []


def _joined(pieces: list[Piece], y: sp.Expr, x: sp.Symbol, solve: ScalarSolver) -> Equation:
    branches: list[tuple[sp.Expr, sp.Basic]] = []
    conditions = []
    previous = None
    for left, low, high, witness in pieces:
        level = witness.name(left)
        solved = solve(Equation(left, level), x, witness)
        start, end = (None if e is None else witness.tidy(left, {x: e}) for e in (low, high))
        if not all(witness.is_real_here(value) for value in (start, end) if value is not None):
            raise NoClosedForm
        if start is not None and lowest_terms(start - previous) != 0:
            branches.append((low, sp.Le(y, start, evaluate=False)))
        branches.append(
            (witness.tidy(solved.right, {level: y}), sp.true if end is None else sp.Lt(y, end, evaluate=False))
        )
        previous = end
        # Only the outer pieces can meet a value outside the range.
        if start is None or end is None:
            is_here = sp.Lt(y, end, evaluate=False) if start is None else sp.Gt(y, start, evaluate=False)
            gap = high - solved.right if start is None else solved.right - low
            for condition in (
                witness.tidy(c, {level: y}) for c in (*solved.conditions, *_stays_on_its_side(gap, level))
            ):
                if witness.moved({}, [is_here.gts - is_here.lts]).sign(condition) != 1:
                    conditions.append(sp.Piecewise((condition, is_here), (0, True), evaluate=False))
    return Equation(x, sp.Piecewise(*branches, evaluate=False), tuple(conditions))
