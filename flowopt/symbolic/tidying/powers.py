"""Products and powers, merged or taken apart where the signs allow it."""

from __future__ import annotations

from collections.abc import Iterable

import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.constants import bits, rounded
from flowopt.symbolic.tidying.fractions import lowest_terms
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.trees import size

_QUOTIENTS = {sp.sinh: (sp.cosh, sp.tanh), sp.sin: (sp.cos, sp.tan)}
# SymPy takes even a fractional power of a number by way of a whole one.
_MOST_BITS = 4096
_MOST_TERMS = 20


def power(base: sp.Expr, exponent: sp.Expr, signs: Signs) -> sp.Expr:
    if base == 0:
        return sp.S.Zero if signs.sign(exponent) == 1 else base**exponent
    if exponent.is_Integer and not base.is_Rational and not base.is_Mul and not base.is_Pow:
        return base**exponent
    apart: list[sp.Expr] = []
    together: list[sp.Expr] = []
    for factor in sp.Mul.make_args(base):
        sign = 1 if exponent.is_Integer else signs.sign(factor)
        if sign == -1:
            together.append(sp.S.NegativeOne)
        (apart if sign else together).append(-factor if sign == -1 else factor)
    rest = sp.Mul(*together)
    # A fractional power has a non-negative base, so a reciprocal in it can come out.
    flipped = 1 / rest
    if exponent.is_Rational and all(f.is_Number or (f.is_Pow and f.exp == -1) for f in together):
        rest_power = flipped**-exponent
    else:
        rest_power = rest**exponent
    return product([rest_power, *(_power_of_factor(factor, exponent, signs) for factor in apart)], signs)


def _power_of_factor(factor: sp.Expr, exponent: sp.Expr, signs: Signs) -> sp.Expr:
    if factor.is_Rational:
        return _raised(factor, exponent)
    if factor.is_Mul:
        return sp.Mul(*(f**exponent for f in factor.args)) if exponent.is_Integer else factor**exponent
    if factor.is_Add and not exponent.is_Rational and not factor.has(sp.Function):
        content, primitive = factor.primitive()
        if size(primitive) < size(factor):
            return content**exponent * primitive**exponent
    base, inner = factor.as_base_exp()
    if inner == 1 or (exponent.is_Integer and inner.is_Rational):
        return factor**exponent
    if inner.is_Integer and (sign := signs.sign(base)) != 1:
        base = -base if sign == -1 else sp.Abs(base)
    elif not inner.is_Rational and not exponent.is_Integer and signs.sign(base) != 1:
        return factor**exponent
    return _raised(base, lowest_terms(inner * exponent))


def _raised(base: sp.Expr, exponent: sp.Expr) -> sp.Expr:
    """`base**exponent`, rounded far below float64's precision where exact numbers would take too long."""
    if not (base.is_Rational and exponent.is_Rational) or base in (-1, 0, 1) or exponent in (1, -1):
        return base**exponent
    has_one_prime = bits(base) < 16 and len(sp.primefactors(base.p * base.q)) == 1
    if bits(base) * (abs(exponent) if has_one_prime else max(abs(exponent.p), exponent.q)) <= _MOST_BITS:
        return base**exponent
    try:
        return rounded(sp.Pow(base, exponent, evaluate=False))
    except FormulaError as error:
        raise OverflowError from error


def product(factors: Iterable[sp.Expr], signs: Signs) -> sp.Expr:
    plain = sp.Mul(*factors)
    if not plain.is_Mul:
        return plain
    exponents: dict[sp.Expr, sp.Expr] = {}
    numbers = []
    for factor in plain.args:
        if factor.is_number and not isinstance(factor, sp.exp):
            numbers.append(factor)
            continue
        base, exponent = factor.as_base_exp()
        exponents[base] = lowest_terms(exponents[base] + exponent) if base in exponents else exponent
    count = len(exponents)
    changed = [_merge_special(base, exponents, signs) for base in list(exponents)]
    if len(numbers) + count == len(plain.args) and not any(changed):
        return plain
    return sp.Mul(*numbers, *map(_raised, exponents, exponents.values()))


def _merge_special(base: sp.Expr, exponents: dict[sp.Expr, sp.Expr], signs: Signs) -> bool:
    """Merges a factor with its relatives among `exponents`, and says whether it had any."""
    if base not in exponents:
        return False
    if base.func in _QUOTIENTS:
        below, quotient = (function(*base.args) for function in _QUOTIENTS[base.func])
        if exponents.get(below, 0) != -exponents[base] or (base.func is sp.sin and not exponents[base].is_positive):
            return False
        del exponents[below]
        exponents[quotient] = exponents.get(quotient, 0) + exponents.pop(base)
        return True
    if not isinstance(base, sp.Abs | sp.sign):
        return False
    inner = base.args[0]
    parts = inner, sp.sign(inner), sp.Abs(inner)
    before = whole, flips, length = [exponents.get(part, sp.S.Zero) for part in parts]
    if not (whole.is_Integer and flips.is_Integer and flips >= 0 and isinstance(parts[2], sp.Abs)) or len({*parts}) < 3:
        return False
    others = (b for b, exponent in exponents.items() if b != parts[1] and signs.sign(exponent) != -1)
    if flips > 1 and any(_vanishes_with(other, inner, signs) for other in others):
        flips %= 2
    # u * abs(u)**e stays as it is, unless it would be 0 * infinity at 0.
    if whole and (length != 0 or (flips and whole.is_odd)) and (flips or whole.is_even or signs.sign(length) != 1):
        whole, flips, length = sp.S.Zero, (flips + whole) % 2, lowest_terms(length + whole)
    if flips == 1 and length.is_odd and length > 0:
        whole, flips, length = whole + length, sp.S.Zero, sp.S.Zero
    exponents.update(zip(parts, (whole, flips, length), strict=True))
    return before != [whole, flips, length]


def without_common_numbers(term: sp.Expr) -> sp.Expr:
    """A product with numbers and minus signs moved out of its sums, where that shortens it."""
    for factor in term.args if term.is_Mul else ():
        base, exponent = factor.as_base_exp()
        if base.is_Add and exponent.is_Integer and abs(exponent) <= 2 and len(base.args) <= _MOST_TERMS:
            content, primitive = base.primitive()
            rest = [other for other in sp.Mul.make_args(term) if other != factor]
            forms = (sp.Mul((s * content) ** exponent, (s * primitive) ** exponent, *rest) for s in (1, -1))
            if factor in term.args and (content != 1 or term.could_extract_minus_sign()):
                term = min(term, *forms, key=size)
    return term


def absolute(argument: sp.Expr, signs: Signs) -> sp.Expr:
    known, unknown = _by_sign(argument, signs)
    bases = (factor.as_base_exp()[0] for factor in known)
    if isinstance(unknown, sp.sign) and any(_vanishes_with(base, unknown.args[0], signs) for base in bases):
        unknown = sp.S.One
    return sp.Mul(*(signs.sign(factor) * factor for factor in known), sp.Abs(unknown))


def _vanishes_with(factor: sp.Expr, argument: sp.Expr, signs: Signs) -> bool:
    """Whether the factor is zero wherever the argument is."""
    if factor == argument or not factor.has(sp.Abs(argument)) or size(factor) > _MOST_TERMS:
        return factor == argument
    there = factor.xreplace({sp.Abs(argument): sp.S.Zero})
    return there == 0 or (isinstance(there, sp.Max) and {*map(signs.sign, there.args)} == {0, -1})


def signum(argument: sp.Expr, signs: Signs) -> sp.Expr:
    """Where a one-signed argument touches 0, the sign keeps its value from nearby, as a slope should."""
    if argument.has(sp.Max, sp.Min, sp.Piecewise):
        return sp.sign(argument)
    known, unknown = _by_sign(argument, signs)
    return sp.Mul(*map(signs.sign, known), sp.sign(unknown))


def _by_sign(argument: sp.Expr, signs: Signs) -> tuple[list[sp.Expr], sp.Expr]:
    known, unknown = sp.sift(sp.Mul.make_args(argument), lambda f: signs.sign(f) is not None, binary=True)
    return known, sp.Mul(*unknown)
