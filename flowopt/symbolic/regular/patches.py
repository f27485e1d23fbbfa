"""A function of one argument, with a series in its place wherever its singular parts cancel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from math import inf, log2
from typing import NamedTuple

import mpmath
import numpy as np
import sympy as sp

from flowopt.symbolic.arithmetic import precise
from flowopt.symbolic.calculus import partial
from flowopt.symbolic.domains.intervals import RealLine
from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.evaluate import Evaluator
from flowopt.symbolic.functions import Polynomial
from flowopt.symbolic.regular.laurent import DIGITS, GAMMAS, WAVES, LaurentExpansion, LaurentSeries, NoSeriesError
from flowopt.symbolic.regular.tails import has_tails
from flowopt.symbolic.terms import magnitude, powers, unsigned
from flowopt.symbolic.tidying.fractions import has_low_degree
from flowopt.symbolic.trees import find, remembered, symbols_of
from flowopt.symbolic.unary import ARGUMENT

# So many reach a third of the way to the next singularity. From there on, third derivatives keep 12 digits.
_TERMS = 48
_TRUNCATION = 2.0**-56
# How far the terms may grow beyond the first ones, which bounds their cancellation.
_GROWTH = 4
_UNKNOWN_RADIUS = -10
# The share of its leading term by which a base may vary, and the amount by which a function's argument may.
_BASE_ROOM, _ARGUMENT_ROOM = 0.9, 4


class Patch(NamedTuple):
    """A series, and a test that is positive where it serves."""

    series: sp.Expr
    test: sp.Expr


@remembered
def singular_parts(node: sp.Basic) -> dict[sp.Expr, bool]:
    """The parts at whose zeros a node may be infinite, each with whether it makes a pole and not a logarithm."""
    found: dict[sp.Expr, bool] = {}
    for argument in node.args:
        found |= {part: is_pole or found.get(part, False) for part, is_pole in singular_parts(argument).items()}
    if isinstance(node, (sp.log, *GAMMAS)) or (node.is_Pow and node.exp.is_negative):
        part = node.base if node.is_Pow else unsigned(node.args[-1])
        if symbols_of(part) and not Ranges().is_nonzero(part):
            found[part] = found.get(part, False) or not isinstance(node, sp.log | sp.loggamma)
    return found


@remembered
def patches(body: sp.Expr) -> tuple[Patch, ...]:
    """A series at each place where the outermost operation of the body makes its singular parts cancel."""
    found = []
    for center, t in _places(body):
        with suppress(NoSeriesError):
            series = (expansion := LaurentExpansion(center)).of(body)
            if series.is_finite and not series.logs and _cancels(body, expansion):
                found.append(_patch(body, expansion, t))
    return tuple(found)


def logarithms_at_zero(body: sp.Expr) -> sp.Expr:
    """The multiple of log(`ARGUMENT`) that a body holds as that tends to 0."""
    with suppress(NoSeriesError):
        return sp.nsimplify(float(LaurentExpansion(sp.S.Zero).of(body).logs), rational=True)
    return sp.S.Zero


def _cancels(body: sp.Expr, expansion: LaurentExpansion) -> bool:
    if not any(not (series := expansion.of(part)).logs and series.order > 0 for part in singular_parts(body)):
        return False
    # What overflows together must stay together.
    if has_tails(body, frozenset()):
        return True
    total = expansion.of(body)
    if body.is_Add:
        terms = [*map(expansion.of, body.args)]
        lost = (not total[n] and any(term[n] for term in terms) for n in range(total.start, 3))
        return any(lost) or (not total.logs and any(term.logs for term in terms))
    if body.is_Mul:
        return any(not expansion.of(factor).is_finite for factor in body.args)
    return isinstance(body, sp.log) or (body.is_Pow and not expansion.of(body.exp).is_finite)


def _places(body: sp.Expr) -> Iterator[tuple[sp.Expr, sp.Expr]]:
    """Each center at which a singular part may vanish, and the distance t from it."""
    inner = find(sp.Tuple(*singular_parts(body)), lambda node: isinstance(node, sp.Expr) and node.has(ARGUMENT))
    centers = [sp.S.Zero, *(zero for node in inner if node.is_Add or node.func == sp.log for zero in _zeros(node))]
    waves = [node.args[0] for node in inner if isinstance(node, WAVES)]
    if period := waves and _period(body):
        rate, phase = partial(waves[0], ARGUMENT), waves[0].subs(ARGUMENT, 0)
        centers = [(k * sp.pi / 2 - phase) / rate for k in range(min(int(2 * period * abs(rate) / sp.pi), 32))]
    for center in {float(center): center for center in centers}.values():
        t = ARGUMENT - center
        yield center, sp.atan(sp.tan(sp.pi * t / period), evaluate=False) * period / sp.pi if period else t


def _zeros(node: sp.Expr) -> list[sp.Expr]:
    if node.is_polynomial(ARGUMENT) and has_low_degree(node) and sp.degree(node, ARGUMENT) > 1:
        return [*sp.roots(node, ARGUMENT, filter="R", cubics=False, quartics=False)]
    line = RealLine(ARGUMENT, {})
    return [end for sign in (1, -1) for part in line.solve(sign * node) or () for end in part if end.is_finite]


def _period(body: sp.Expr) -> sp.Expr | None:
    """A period, if the argument stands only in waves whose frequencies are in rational ratios."""
    waves = find(body, lambda node: isinstance(node, WAVES))
    rates = [partial(wave.args[0], ARGUMENT) for wave in waves if wave.has(ARGUMENT)]
    if body.xreplace({wave: sp.Dummy() for wave in waves}).has(ARGUMENT) or not all(rate.is_number for rate in rates):
        return None
    ratios = [rate / rates[0] for rate in rates]
    return 2 * sp.pi / abs(rates[0] * sp.gcd(ratios)) if all(ratio.is_Rational for ratio in ratios) else None


def _patch(body: sp.Expr, expansion: LaurentExpansion, t: sp.Expr) -> Patch:
    """A polynomial in t, out to where it has the first derivatives right as well. Sizes and radii are in log2."""
    series = expansion.of(body)
    if body.is_rational_function() and has_low_degree(body) and (reduced := sp.cancel(body)).is_polynomial():
        return Patch(reduced, sp.S.One)
    sizes = {n: size + 3 * log2(n) for n, size in _sizes(series, 0).items() if n > 2}
    first, later = [*sizes][:3], [*sizes][3:]

    def reach(n: int, share: float) -> float:
        """The t at which term n is this share of the first ones."""
        return max((sizes[k] + log2(share) - sizes[n]) / (n - k) for k in first)

    # Nothing is cut off a series that ends by itself.
    is_polynomial = bool(later) and 2 * later[-1] < _TERMS
    last = [] if is_polynomial else later[-4:]
    own = min((reach(n, _TRUNCATION if n in last else _GROWTH) for n in later), default=_UNKNOWN_RADIUS)
    radius = min(own, *_safe_radii(body, expansion))
    # The series is blind to a kink or a narrow hill nearby. Smaller parts of the body reach further.
    if radius < own - 3 and not is_polynomial:
        raise NoSeriesError
    # It is also blind to a power higher than its last.
    while radius > _UNKNOWN_RADIUS and not _agrees(body, expansion, 2**radius):
        radius -= 0.5
    count = 1 + max([2, *first, *(n for n in later if reach(n, _TRUNCATION) < radius)])
    # With t in units of a power of 2 near the radius, no coefficient overflows.
    unit = sp.Integer(2) ** round(radius)
    scaled = [sp.Float(series[n], 20) * unit**n if series[n] else sp.S.Zero for n in range(count)]
    near = Polynomial(t / unit, *scaled) if any(scaled[1::2]) else Polynomial((t / unit) ** 2, *scaled[::2])
    return Patch(near, sp.Rational(f"{2**radius:.3g}") - magnitude(t))


def _agrees(body: sp.Expr, expansion: LaurentExpansion, radius: float) -> bool:
    """Whether the series has the body's values at both ends of a radius, wherever those are real."""
    series, center = expansion.of(body), expansion.of(ARGUMENT)[0]
    ends = precise(DIGITS).array([-radius, radius])
    terms = np.array([ends**n * series[n] for n in range(_TERMS)])
    errors = abs(Evaluator({ARGUMENT: ends + center}, DIGITS)(body) - terms.sum(axis=0))
    return not (errors > _TRUNCATION * abs(terms).sum(axis=0)).any()


def _sizes(series: LaurentSeries, start: int) -> dict[int, float]:
    return {n: float(mpmath.log(abs(c), 2)) for n in range(_TERMS) if (c := series[start + n])}


def _safe_radii(body: sp.Expr, expansion: LaurentExpansion) -> Iterator[float]:
    """Radii within which no factor or base has another zero, and no argument moves far."""
    bases = [base for base in powers(body) if body.is_Mul and (base.is_Add or base.is_Symbol)]
    arguments: list[sp.Expr] = []
    for node in find(body, lambda node: node.is_Function or node.is_Pow):
        if node.is_Function:
            (bases if isinstance(node, sp.log | sp.Abs | sp.sign) else arguments).extend(map(unsigned, node.args))
        elif not (node.exp.is_Integer and node.exp > 0):
            bases.append(unsigned(node.base))
            arguments.append(node.exp)
    for u, is_base in [*zip(bases, repeat(True)), *zip(arguments, repeat(False))]:
        sizes = _sizes(expansion.of(u), expansion.of(u).order if is_base else 0)
        room = sizes[0] + log2(_BASE_ROOM) if is_base else log2(_ARGUMENT_ROOM)
        moves = {n: size - room for n, size in sizes.items() if n}
        radius = min((-size / n for n, size in moves.items()), default=inf)
        while sum(2 ** (size + n * radius) for n, size in moves.items()) > 1:
            radius -= 0.1
        yield radius
