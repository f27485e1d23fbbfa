"""A function of one argument, with a series in its place wherever its singular parts cancel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from math import log2
from typing import Any, NamedTuple

import sympy as sp

from flowopt.symbolic.domains.intervals import Line
from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.functions import Polynomial
from flowopt.symbolic.regular.tails import has_tails
from flowopt.symbolic.regular.taylor import Expansion, NoSeriesError, Series
from flowopt.symbolic.rewrites.terms import exp, magnitude
from flowopt.symbolic.trees import find, remembered, symbols_of
from flowopt.symbolic.unary import ARGUMENT

# So many reach a third of the way to the next singularity. From there on, third derivatives keep 12 digits.
_TERMS = 48
_TRUNCATION = 2.0**-56
# How far the terms may grow beyond the first ones, which bounds their cancellation.
_GROWTH = 4
_LARGEST_SOLVED_DEGREE = 12
_WAVES = (sp.sin, sp.cos, sp.tan)
EXPONENTIALS = (sp.exp, sp.sinh, sp.cosh, sp.tanh)


class Patch(NamedTuple):
    """A series and a test that is positive where it serves. Its center is None for a tail."""

    series: sp.Expr
    test: sp.Expr
    center: sp.Expr | None


@remembered
def singular_parts(node: sp.Expr) -> tuple[sp.Expr, ...]:
    """The denominators, and the arguments of logarithms, that are not constant."""
    own = node.args[:1] if isinstance(node, sp.log) or (node.is_Pow and node.exp.is_negative) else ()
    inner = (part for argument in node.args for part in singular_parts(argument))
    return tuple(dict.fromkeys([*filter(symbols_of, own), *inner]))


@remembered
def can_vanish(node: sp.Expr) -> bool:
    return not Ranges().is_nonzero(node)


@remembered
def patches(body: sp.Expr) -> tuple[Patch, ...]:
    """A series at each place where the outermost operation of the body makes its singular parts cancel."""
    found = []
    for center, t, is_tail in _places(body):
        with suppress(NoSeriesError):
            expansion = Expansion(center, is_tail=is_tail)
            series = expansion.of(body)
            if series.is_finite and (is_tail or not series.logs) and _cancels(body, expansion):
                near, test = _truncated(series, t)
                slope = sp.nsimplify(series.logs, rational=True) / center if is_tail else 0
                found.append(Patch(near + slope * ARGUMENT, test, None if is_tail else center))
    return tuple(found)


def _cancels(body: sp.Expr, expansion: Expansion) -> bool:
    if not any(not (series := expansion.of(part)).logs and series.order > 0 for part in singular_parts(body)):
        return False
    total = expansion.of(body)
    if body.is_Add:
        terms = [*map(expansion.of, body.args)]
        lost = (not total[n] and any(term[n] for term in terms) for n in range(total.start, 3))
        return any(lost) or (not total.logs and any(term.logs for term in terms)) or has_tails(body, frozenset())
    if body.is_Mul:
        return any(not expansion.of(factor).is_finite for factor in body.args)
    return isinstance(body, sp.log) or (body.is_Pow and not expansion.of(body.exp).is_finite)


def _places(body: sp.Expr) -> Iterator[tuple[sp.Expr, sp.Expr, bool]]:
    """(center, t, is_tail), as `Expansion` takes them, for each place where a singular part may vanish."""
    inner = find(sp.Tuple(*singular_parts(body)), lambda node: isinstance(node, sp.Expr) and node.has(ARGUMENT))
    centers = [sp.S.Zero, *(zero for node in inner if node.is_Add or node.func == sp.log for zero in _zeros(node))]
    waves = [node.args[0] for node in inner if isinstance(node, _WAVES)]
    if period := waves and _period(body):
        rate, phase = waves[0].diff(ARGUMENT), waves[0].subs(ARGUMENT, 0)
        centers = [(k * sp.pi / 2 - phase) / rate for k in range(min(int(2 * period * abs(rate) / sp.pi), 32))]
    for center in {float(center): center for center in centers}.values():
        t = ARGUMENT - center
        yield center, sp.atan(sp.tan(sp.pi * t / period), evaluate=False) * period / sp.pi if period else t, False
    rates = {node.args[0].coeff(ARGUMENT) for node in find(body, lambda node: isinstance(node, EXPONENTIALS))} - {0}
    if rates and all(rate.is_Rational for rate in rates) and is_nested(sp.Tuple(*singular_parts(body))):
        for rate in (unit := abs(sp.gcd([*rates])), -unit):
            yield 1 / rate, exp(rate * ARGUMENT), True


@remembered
def is_nested(node: sp.Basic) -> bool:
    """Whether an exponential stands in another function, which may vanish as it does."""
    if isinstance(node, sp.Function) and len(node.args) == 1 and node.args[0].has(*EXPONENTIALS):
        return True
    return any(map(is_nested, node.args))


def _zeros(node: sp.Expr) -> list[sp.Expr]:
    if node.is_polynomial(ARGUMENT) and 1 < sp.degree(node, ARGUMENT) <= _LARGEST_SOLVED_DEGREE:
        return [*sp.roots(node, ARGUMENT, filter="R", cubics=False, quartics=False)]
    line = Line(ARGUMENT, {})
    return [end for sign in (1, -1) for part in line.solve(sign * node) or () for end in part if end.is_finite]


def _period(body: sp.Expr) -> sp.Expr | None:
    """A period, if the argument stands only in waves whose frequencies are in rational ratios."""
    waves = find(body, lambda node: isinstance(node, _WAVES))
    rates = [wave.args[0].diff(ARGUMENT) for wave in waves if wave.has(ARGUMENT)]
    if body.xreplace({wave: sp.Dummy() for wave in waves}).has(ARGUMENT) or not all(rate.is_number for rate in rates):
        return None
    ratios = [rate / rates[0] for rate in rates]
    return 2 * sp.pi / abs(rates[0] * sp.gcd(ratios)) if all(ratio.is_Rational for ratio in ratios) else None


def _truncated(series: Series, t: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """A polynomial in t, and a test that is positive where it has the first derivatives right as well."""
    coefficients: list[Any] = [series[n] for n in range(_TERMS)]
    sizes = {n: float(c.context.log(abs(c) * n**3, 2)) for n, c in enumerate(coefficients) if n > 2 and c}
    first = [*sizes][:3]

    def reach(n: int, share: float) -> float:
        """log2 of the t at which term n is this share of the first ones."""
        return max((sizes[k] + log2(share) - sizes[n]) / (n - k) for k in first)

    limits = [reach(n, _TRUNCATION if n >= _TERMS - 8 else _GROWTH) for n in [*sizes][3:]]
    radius = min(limits, default=0)
    count = 1 + max([2, *first, *(n for n in [*sizes][3:] if reach(n, _TRUNCATION) < radius)])
    # With t in units of a power of 2 near the radius, no coefficient overflows.
    unit = sp.Integer(2) ** round(radius)
    scaled = [sp.Float(c, 20) * unit**n if c else sp.S.Zero for n, c in enumerate(coefficients[:count])]
    near = Polynomial(t / unit, *scaled) if any(scaled[1::2]) else Polynomial((t / unit) ** 2, *scaled[::2])
    return near, sp.Rational(f"{2**radius:.3g}") - magnitude(t) if limits else sp.S.One
