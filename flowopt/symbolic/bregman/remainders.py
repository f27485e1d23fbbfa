"""How far an expression moves between two points, and how far it leaves its tangent, without cancellation.

Each node gets both quantities from those of its arguments, by sum, product and chain rules. They are built
from the exact difference of the two points, so they keep their relative accuracy however close these are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import sympy as sp

from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import CONTRACTIONS, Axis, Operation, outer_contractions
from flowopt.symbolic.functions import Expm1, ExpRemainder, Group, IfPositive, Log1p, LogRatio, Times
from flowopt.symbolic.operations import MatrixProduct
from flowopt.symbolic.rewrites.stabilize import stabilize, with_bodies
from flowopt.symbolic.rewrites.stirling import GammaTerm, cancelling_groups, in_one_contraction
from flowopt.symbolic.terms import add_up, coefficient, exp, grouped, least, log, magnitude, summand_of, total_size
from flowopt.symbolic.tidying.fractions import lowest_terms
from flowopt.symbolic.trees import substitution, symbols_of
from flowopt.symbolic.unary import ARGUMENT, Unary, unary

_QUADRATURE_POINTS = 10
_STIRLING_REST = sp.loggamma(ARGUMENT) - ARGUMENT * sp.log(ARGUMENT) + ARGUMENT
# A bound on the rounding error of a few operations, relative to their operands.
_ROUNDING = sp.Rational(1, 2**46)


class Change(NamedTuple):
    """f(w) - f(base), and the same less the tangent at the base."""

    increment: sp.Expr
    remainder: sp.Expr


class _Member(NamedTuple):
    """A term `add_up(weight * g(argument), axis)` of a sum, for a known g. A constant has no argument."""

    weight: sp.Expr
    argument: sp.Expr | None
    axis: Axis | None


class Remainders:
    """The `Change` of any expression in `variables`, from `base_variables` to them, ready to print."""

    def __init__(
        self, variables: Sequence[sp.Symbol], base_variables: Sequence[sp.Symbol], positive: frozenset[sp.Symbol]
    ) -> None:
        self._steps = {w: Group(w - base) for w, base in zip(variables, base_variables, strict=True)}
        self._moved = substitution(dict(zip(variables, base_variables, strict=True)), kept=self._steps.values())
        self._here = partial(stabilize, positive=positive)
        self.change = cache(self._change)

    def _base(self, node: sp.Expr) -> sp.Expr:
        return self._moved(self._here(node))

    def _varies(self, node: sp.Basic) -> bool:
        return not self._steps.keys().isdisjoint(symbols_of(node))

    def _change(self, node: sp.Expr) -> Change:
        if not self._varies(node):
            return Change(sp.S.Zero, sp.S.Zero)
        if node.is_Symbol:
            return Change(self._steps[node], sp.S.Zero)
        if node.is_Add:
            return self._sum(node) if (joined := in_one_contraction(node)) is None else self.change(joined)
        if isinstance(node, CONTRACTIONS):
            return Change(*map(node.with_operand, self.change(node.operand)))
        if isinstance(node, MatrixProduct):
            (a, b), (first, second) = map(self._base, node.operands), map(self.change, node.operands)
            parts = ((x, b, a, y, first.increment, second.increment) for x, y in zip(first, second, strict=True))
            return Change(*(sp.Add(*(node.func(*p[k : k + 2], *node.settings) for k in (0, 2, 4))) for p in parts))
        if isinstance(node, Operation):
            return Change(*(grouped(sp.Add(*terms)) for terms in self._plain(node)))
        if node.is_Mul:
            return self._product(node)
        if node.is_Pow and self._varies(node.exp):
            return self.change(exp(node.exp * log(node.base)))
        if isinstance(node, sp.Piecewise | IfPositive | sp.Abs | sp.Max | sp.Min | sp.sign):
            return self._branches(node)
        return self._log_sum_exp(node) or self._length(node) or self._chain(node)

    def _plain(self, node: sp.Expr) -> tuple[list[sp.Expr], list[sp.Expr]]:
        """The terms of the increment and of the remainder as they are defined, which serve distant points."""
        moving = {symbol: self._steps[symbol] for symbol in symbols_of(node) if symbol in self._steps}
        if len(moving) == 1 and not outer_contractions(node):
            ((w, step),) = moving.items()
            tangent = Times(step, self._base(calculus.partial(node, w)))
        else:
            tangent = self._base(calculus.directional(node, moving))
        ends = [grouped(self._here(node)), -grouped(self._base(node))]
        return ends, [*ends, -grouped(tangent)]

    def _safest(self, node: sp.Expr, increment: list[sp.Expr], remainder: list[sp.Expr]) -> Change:
        return Change(*map(_better_sum, (increment, remainder), self._plain(node)))

    def _sum(self, node: sp.Add) -> Change:
        remainders, others = [], node
        for group in cancelling_groups(sp.Add(*filter(self._varies, node.args))):
            if (remainder := self._log_beta(group)) is not None:
                remainders.append(remainder)
                others -= sp.Add(*(term.term for term in group))
        groups = sp.sift(sp.Add.make_args(others), lambda term: symbols_of(term).intersection(self._steps))
        for symbols, terms in groups.items():
            curved = [term for term in terms if self.change(term).remainder != 0]
            parts = [self.change(term).remainder for term in curved]
            if len(symbols) == 1 and self._curvatures_cancel(total := sp.Add(*curved), *symbols):
                (w,), plain = symbols, self._plain(total)[1]
                known, estimate = _better_sum(parts, plain), self._quadrature(total, w)
                size = least(total_size(plain), total_size(parts))
                parts = [IfPositive(_improves(estimate, known, size), estimate, known)]
            remainders += parts
        return Change(sp.Add(*(self.change(term).increment for term in node.args)), sp.Add(*remainders))

    def _log_beta(self, group: list[GammaTerm]) -> sp.Expr | None:
        """The remainder of multiples of loggamma(u) and u*log(u), for affine arguments u.

        Their leading terms u*log(u) are nearly linear along a ray, so only the ratios of the arguments may count.
        """
        weights = [lowest_terms(term.leading[1] / term.argument) for term in group]
        if any(term.leading[0] or isinstance(term.function, sp.polygamma) for term in group):
            return None
        if any(map(self._varies, weights)) or any(self.change(term.argument).remainder != 0 for term in group):
            return None
        rates = [self.change(log(term.argument)).increment for term in group]
        widest = max(group, key=lambda term: (term.axis is None, len(symbols_of(term.argument))))
        common, total = rates[group.index(widest)], sp.Add(*(term.terms_of(term.leading[1]) for term in group))
        parts = [self.change(total).increment * common, -self._base(total) * ExpRemainder(common)]
        for term, weight, rate in zip(group, weights, rates, strict=True):
            own = self._here(term.argument) * ExpRemainder(common - rate)
            rest = self.change(unary(_STIRLING_REST, term.argument)).remainder if term.is_gamma else 0
            parts.append(add_up(self._here(weight) * (own + rest), term.axis))
        return sp.Add(*parts)

    def _curvatures_cancel(self, total: sp.Expr, w: sp.Symbol) -> bool:
        """Whether terms of both signs have a curvature that `stabilize` can write as one term."""
        if len({coefficient(term) > 0 for term in sp.Add.make_args(total)}) == 1 or outer_contractions(total):
            return False
        curvature = calculus.second_partial(total, w)
        return curvature.is_Add and not self._here(curvature).is_Add

    def _quadrature(self, node: sp.Expr, u: sp.Expr) -> sp.Expr:
        """The remainder of a function of u alone, from its curvature between the two values of u."""
        x, base, step = sp.Dummy(real=True), self._base(u), grouped(self.change(u).increment)
        curvature = self._here(calculus.second_partial(node.xreplace({u: x}), x))
        terms = []
        for t, weight in zip(*np.polynomial.legendre.leggauss(_QUADRATURE_POINTS), strict=True):
            value = substitution({x: base + sp.Rational((1 + t) / 2) * step})(curvature)
            terms.append(sp.Rational(weight * (1 - t) / 4) * grouped(value))
        return Group(Group(sp.Add(*terms)) * step) * step

    def _product(self, node: sp.Mul) -> Change:
        varying, constant = sp.sift(node.args, self._varies, binary=True)
        if constant:
            scale = self._here(sp.Mul(*constant))
            return Change(*(scale * grouped(part) for part in self.change(sp.Mul(*varying))))
        u, v = sp.Mul(*varying[: len(varying) // 2]), sp.Mul(*varying[len(varying) // 2 :])
        (du, ru), (dv, rv) = self.change(u), self.change(v)
        increment = [du * self._here(v), self._base(u) * dv]
        if ru == rv == 0:
            return Change(sp.Add(*increment), du * dv)
        return self._safest(node, increment, [ru * self._base(v), self._base(u) * rv, du * dv])

    def _branches(self, node: sp.Expr) -> Change:
        """Follow the branch that holds at both points, if one does."""
        plain = [sp.Add(*terms) for terms in self._plain(node)]
        if not (branches := _pieces(node)):
            return Change(*plain)
        pieces, conditions = zip(*branches, strict=True)

        def choose(options: Sequence[sp.Expr | int]) -> sp.Expr:
            return sp.Piecewise(*zip(options, map(with_bodies, conditions), strict=True), evaluate=False)

        index = choose(range(len(pieces)))
        same = sp.S.Half - magnitude(index - self._moved(index))
        followed = map(choose, zip(*map(self.change, pieces), strict=True))
        return Change(*(IfPositive(same, *forms) for forms in zip(followed, plain, strict=True)))

    def _chain(self, node: sp.Expr) -> Change:
        (u,) = filter(self._varies, node.args)
        step, inner = self.change(u)
        here, base, step = self._here(u), self._base(u), grouped(step)
        if node.is_Pow and node.exp == 2:
            return Change(step * (here + base), step**2 + 2 * base * inner)
        x = sp.Dummy(real=True)
        slope = calculus.partial(node.func(*(x if part == u else part for part in node.args)), x)
        base_slope = substitution({x: base})(self._here(slope))
        new, old, tangent = grouped(self._here(node)), grouped(self._base(node)), Times(step, base_slope)
        increment = new - old
        if isinstance(node, sp.exp):
            test, near = 1 - magnitude(step), Change(old * Expm1(step), old * ExpRemainder(step))
        elif isinstance(node, sp.log):
            increment = LogRatio(here, base, step)
            test, near = 1 - magnitude(increment), Change(increment, -ExpRemainder(increment))
        elif node.is_Pow:
            test, near = _power(here, base, step, self._here(node.exp), old)
        else:
            own, size = self._quadrature(node, u), total_size([new, old, tangent, base_slope * base])
            if isinstance(node, Unary):
                # A logarithm inside it rounds by a share of 1, even where its value is 0.
                size += least(sp.S.One, magnitude(tangent * Group(tangent / own)))
            test, near = _improves(own, Group(increment - tangent), size), Change(tangent + own, own)
        own = IfPositive(test, near.remainder, grouped(increment) - tangent)
        increment = IfPositive(test, near.increment, increment)
        if inner == 0:
            return Change(increment, own)
        return self._safest(node, [increment], [own, Times(inner, base_slope)])

    def _members(self, total: sp.Expr, argument_of: Callable[[sp.Expr], sp.Expr | None]) -> list[_Member]:
        """The terms of a positive sum, if all that vary are constant multiples of one kind of function."""
        members = []
        for term in sp.Add.make_args(total):
            body, axis = summand_of(term, self._varies)
            varying, constant = sp.sift(sp.Mul.make_args(body), self._varies, binary=True)
            argument = argument_of(varying[0]) if len(varying) == 1 else None
            if coefficient(term) < 0 or (varying and argument is None):
                return []
            members.append(_Member(self._here(sp.Mul(*constant)), argument, axis))
        return members

    def _log_sum_exp(self, node: sp.Expr) -> Change | None:
        """Its remainder is a cumulant of the exponents' increments, under the softmax at the base."""
        if not isinstance(node, sp.log):
            return None
        (total,) = node.args
        if isinstance(total, sp.cosh):
            total = (exp(total.args[0]) + exp(-total.args[0])) / 2
        members = self._members(total, lambda f: f.args[0] if isinstance(f, sp.exp) else None)
        if not members:
            return None
        exponents = [sp.S.Zero if member.argument is None else member.argument for member in members]
        levels = [grouped(self._base(u)) - grouped(self._base(node)) for u in exponents]
        steps, inner = zip(*map(self.change, exponents), strict=True)

        # Normalized once more, so that a dominant share is exactly 1.
        mass = _weighted(members, [exp(level) for level in levels])
        pairs = zip(members, levels, strict=True)
        shares = [m._replace(weight=Group(Group(m.weight * exp(level)) / mass)) for m, level in pairs]
        drift = _weighted(shares, steps)
        gaps = [Group(grouped(step) - drift) for step in steps]
        # A weight that underflows at the base may still dominate at the other point.
        spread = [
            IfPositive(gap - 40, exp(grouped(level) + gap), exp(level) * ExpRemainder(gap))
            for level, gap in zip(levels, gaps, strict=True)
        ]
        own = Log1p(_weighted(members, spread))
        return self._safest(node, [drift, own], [own, _weighted(shares, inner)])

    def _length(self, node: sp.Expr) -> Change | None:
        """The root of a sum of squares leaves its tangent by the part of the step that turns the vector."""
        if not (node.is_Pow and node.exp == sp.S.Half):
            return None
        members = self._members(node.base, lambda f: f.base if f.is_Pow and f.exp == 2 else None)
        if not members:
            return None
        entries = [sp.S.One if member.argument is None else member.argument for member in members]
        new, old = grouped(self._here(node)), grouped(self._base(node))
        steps, inner = zip(*map(self.change, entries), strict=True)
        middles = [Group((self._here(u) + self._base(u)) / (new + old)) for u in entries]
        directions = [Group(self._base(u) / old) for u in entries]
        growth = _weighted(members, [step * middle for step, middle in zip(steps, middles, strict=True)])
        turns = [
            IfPositive(magnitude(here) - magnitude(step), step - along * growth, here - along * new)
            for here, step, along in zip(map(self._here, entries), steps, directions, strict=True)
        ]
        own = _weighted(members, [turn * Group(turn / new) for turn in turns]) / 2
        carried = _weighted(members, [along * r for along, r in zip(directions, inner, strict=True)])
        return self._safest(node, [growth], [own, carried])


def _weighted(members: list[_Member], values: Sequence[sp.Expr]) -> sp.Expr:
    return Group(sp.Add(*(add_up(m.weight * value, m.axis) for m, value in zip(members, values, strict=True))))


def _pieces(node: sp.Expr) -> list[tuple[sp.Expr, sp.Basic]]:
    """The smooth pieces of a node and where each holds. None holds at a tie."""
    if isinstance(node, sp.Piecewise):
        return [tuple(pair) for pair in node.args]
    if isinstance(node, IfPositive):
        return [(node.args[1], sp.Gt(node.args[0], 0, evaluate=False)), (node.args[2], sp.true)]
    if isinstance(node, sp.sign):
        return []
    options = (node.args[0], -node.args[0]) if isinstance(node, sp.Abs) else node.args
    beats = sp.Lt if isinstance(node, sp.Min) else sp.Gt
    return [(u, sp.And(*(beats(u, v, evaluate=False) for v in options if v != u))) for u in options]


def _power(here: sp.Expr, base: sp.Expr, step: sp.Expr, p: sp.Expr, old: sp.Expr) -> tuple[sp.Expr, Change]:
    """The change of u**p from the logarithm of u's ratio, after a test that is positive where it serves."""
    sign = sp.sign(base, evaluate=False)
    rate = LogRatio(sign * here, magnitude(base), sign * step)
    # Each form cancels as p nears one of 0 and 1.
    near_one = exp(rate) * (ExpRemainder((p - 1) * rate) + (p - 1) * ExpRemainder(-rate))
    near_zero = ExpRemainder(p * rate) - p * ExpRemainder(rate)
    if p.is_Number:
        shape = near_one if 2 * p > 1 else near_zero
    else:
        shape = IfPositive(2 * p - 1, near_one, near_zero)
    # The plain form is accurate once both p*rate and (p - 1)*rate are large, and it overflows later.
    reach = least(magnitude(p), magnitude(p - 1)) + sp.Rational(1, 300)
    return 2 - reach * magnitude(rate), Change(old * Expm1(p * rate), old * shape)


def _improves(estimate: sp.Expr, known: sp.Expr, size: sp.Expr) -> sp.Expr:
    """Positive where `known`, from terms of that size, has cancelled, and `estimate` fits its rounding."""
    return least(_ROUNDING * size - magnitude(estimate - known), size / 256 - magnitude(known))


def _better_sum(derived: list[sp.Expr], plain: list[sp.Expr]) -> sp.Expr:
    """The sum of the derived terms, unless they are not finite, or cancel and exceed the plain ones."""
    total, size = sp.Add(*map(grouped, derived)), total_size(derived)
    otherwise = IfPositive(total_size(plain) - size, total, sp.Add(*plain))
    return IfPositive(magnitude(total) - size / 16, total, otherwise)
