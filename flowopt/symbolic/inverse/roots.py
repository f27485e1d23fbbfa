"""The wanted root of a polynomial of degree three or less, in a form that float64 can evaluate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import sympy as sp

from flowopt.symbolic.inverse.witness import NoClosedForm, Witness
from flowopt.symbolic.terms import collect, combine, common_factor
from flowopt.symbolic.tidying.fractions import RationalFunction, lowest_terms
from flowopt.symbolic.tidying.powers import power
from flowopt.symbolic.trees import size

_LARGEST_FACTORED = 40


def root(coefficients: Sequence[sp.Expr], target: sp.Expr, witness: Witness) -> sp.Expr:
    """The root that is `target` at the witness. The coefficients start with the highest degree."""
    if len(coefficients) == 2:
        return -coefficients[1] / coefficients[0]
    if len(coefficients) == 3:
        return _quadratic(coefficients, target, witness)
    if len(coefficients) == 4:
        return _cubic(coefficients, target, witness)
    raise NoClosedForm


def _square_root(square: sp.Expr, witness: Witness) -> sp.Expr:
    """A root that is smooth: a square factor comes out with its sign, so one branch serves on both sides."""
    if (fraction := RationalFunction.of(square)) is None:
        return sp.sqrt(square)
    outside, inside = sp.S.One, sp.S.One
    for polynomial, side in ((fraction.numerator, 1), (fraction.denominator, -1)):
        content, factors = polynomial.sqf_list()
        inside *= sp.QQ.to_sympy(content) ** side
        for factor, count in factors:
            scale, primitive = factor.primitive()
            inside *= sp.QQ.to_sympy(scale) ** (side * count)
            outside *= fraction.expression(primitive) ** (side * (count // 2))
            inside = sp.Mul(inside, fraction.expression(primitive) ** (side * (count % 2)))
    # Multiplied out, (theta - c)**2 + 1 would cancel for large c.
    if outside == 1 and size(square) < size(inside) + 3:
        inside = square
    if not witness.sign(inside) and witness.sign(gathered := _gathered(inside, witness)):
        inside = gathered
    content, inside = inside.as_content_primitive()
    return outside * power(content, sp.S.Half, witness) * power(inside, sp.S.Half, witness)


def _gathered(polynomial: sp.Expr, witness: Witness) -> sp.Expr:
    """By powers of what varies, with factored coefficients: multiplied out, (a - b)**2 would cancel."""
    varying = [symbol for symbol in polynomial.free_symbols if not witness.is_constant(symbol)]
    if len(varying) == len(polynomial.free_symbols) or (fraction := RationalFunction.of(polynomial)) is None:
        return polynomial
    terms = collect(fraction.expression(fraction.numerator), *varying)
    factored = {
        part: sp.factor(c) if size(c) < _LARGEST_FACTORED and c.is_polynomial() else c for part, c in terms.items()
    }
    return combine(factored) / fraction.expression(fraction.denominator)


def _quadratic(coefficients: Sequence[sp.Expr], target: sp.Expr, witness: Witness) -> sp.Expr:
    a, b, c = (_gathered(coefficient, witness) for coefficient in coefficients)
    if b == 0:
        radical = _square_root(-c / a, witness)
        return witness.matching(target, [radical, -radical])
    radical = _square_root(b**2 - 4 * a * c, witness)
    radical = witness.matching(2 * a * target + b, [radical, -radical])
    # The first cancels, and is 0/0 at a = 0, where b and the radical have one sign; the second, where not.
    usual, inverted = _quotient(radical - b, 2 * a), _quotient(2 * c, -b - radical)
    # Where c itself cancels at the small root, the longer form gains nothing.
    if witness.is_constant(a) and c.is_Add and not c.has(sp.Function) and not witness.sign(c):
        return usual
    if agreement := witness.sign(b * radical):
        return inverted if agreement == 1 else usual
    if witness.is_constant(a) or witness.is_constant(c):
        return usual if witness.is_constant(a) else inverted
    agree = sp.Gt(b * (witness.sign(radical) or radical), 0, evaluate=False)
    return sp.Piecewise((inverted, agree), (usual, True), evaluate=False)


def _quotient(numerator: sp.Expr, denominator: sp.Expr) -> sp.Expr:
    """With the numbers and the factors that the two have in common cancelled."""
    scale, parts = sp.S.One, []
    for part, side in ((numerator, 1), (denominator, -1)):
        content, part = part.as_content_primitive()
        scale *= content**side
        parts += [factor**side for factor in common_factor(part)]
    return sp.Mul(scale, *parts)


def _cubic(coefficients: Sequence[sp.Expr], target: sp.Expr, witness: Witness) -> sp.Expr:
    a, b, c, d = coefficients
    if not witness.is_constant(a):
        if not witness.is_constant(d):
            raise NoClosedForm
        return 1 / _cubic([d, c, b, a], 1 / target, witness)
    # With t = s - shift, the equation is s**3 + p s = q.
    shift = lowest_terms(b / (3 * a))
    p = lowest_terms(c / a - 3 * shift**2)
    q = lowest_terms(shift * c / a - 2 * shift**3) - d / a
    if not witness.is_constant(p):
        raise NoClosedForm
    value = witness.matching(target + shift, _depressed_roots(p, q, witness)) - shift
    # Where d is a sum, a small root is ill-conditioned in any form.
    if shift == 0 or d.is_Add:
        return value
    # Taking the shift off cancels for a small root, which the product of all three roots then gives instead.
    if witness.sign(4 * a * c - b**2) == 1 or witness.sign(a * c) == witness.sign(a * b * target) == 1:
        return -d / (a * value**2 + b * value + c)
    return value


def _depressed_roots(p: sp.Expr, q: sp.Expr, witness: Witness) -> Iterator[sp.Expr]:
    sign = witness.sign(p)
    if sign is None:
        return
    if sign == 0:
        yield sp.sign(q) * sp.Abs(q) ** sp.Rational(1, 3)
        return
    radius = power(sign * p / 3, sp.S.Half, witness)
    ratio = lowest_terms(q / (2 * radius**3))
    if sign == 1:
        yield 2 * radius * sp.sinh(sp.asinh(ratio) / 3)
        return
    for side in (1, -1):
        level = side * ratio
        far, near = sp.cosh(sp.acosh(level) / 3), sp.cos(sp.acos(level) / 3)
        if witness.sign(lowest_terms(level - 1)) != 1:
            far = sp.Piecewise((far, sp.Gt(level, 1, evaluate=False)), (near, True), evaluate=False)
        yield 2 * side * radius * far
    yield -2 * radius * sp.sin(sp.asin(ratio) / 3)
