"""exp, log and their relatives, free of branches and calls so that they work on vectors.

Every product that has to be exact is exact without a fused multiply-add, and stays so with one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from math import factorial, inf, nan
from typing import Any

import numpy as np

from flowopt.kernels.tracing import Bits, Real, intrinsic, rarely, traced, where

LN2 = 0.6931471805599453
# log(2) as 32 leading bits and the rest, so that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_MANTISSA, _BIAS = 52, 1023
_BITS_OF_ROOT_HALF, _BITS_OF_ONE, _BITS_OF_2_TO_52 = 0x3FE6A09E667F3BCD, 0x3FF << 52, 0x433 << 52
# Past this, exp is 0 or infinite.
_EXP_LIMIT = 750.0
# Past this, adding 1 changes nothing.
_HUGE = 2.0**56


@traced
def exp(x: Real) -> Real:
    excess, first, second = _exp_parts(x)
    return (first + first * excess) * second


@traced
def expm1(x: Real) -> Real:
    excess, first, second = _exp_parts(x, rounded_once=True)
    reciprocal = ((2 * _BIAS << _MANTISSA) - second.as_bits()).as_real()
    return (first * excess + (first - reciprocal)) * second


@traced
def exp_remainder(x: Real) -> Real:
    """exp(x) - 1 - x."""
    series = polynomial(x, [1 / factorial(n) for n in range(2, 19)])
    return where(abs(x) < 1, x * x * series, expm1(x) - at_most(x, _EXP_LIMIT))


@traced
def log(x: Real) -> Real:
    subnormal = x < 2.0**-1022
    return _log_edges(x, _log(where(subnormal, x * 2.0**54, x), shift=where(subnormal, -54, 0)))


@traced
def log1p(x: Real) -> Real:
    total = 1 + x
    return _log_edges(total, _log(total, correction=(x - (total - 1)) / total))


@traced
def log_ratio(a: Real, b: Real, difference: Real) -> Real:
    """log(a) - log(b), given an accurate a - b."""
    least, gap = at_most(a, b), abs(difference)
    far = gap > least * 2.0**1000
    ratio = where(far, gap * 2.0**-540, gap) / where(far, least * 2.0**540, least)
    total = where(far, ratio, 1 + ratio)
    size = _log(total, correction=where(far, 0, ratio - (total - 1)) / total, shift=where(far, 1080, 0))
    return copysign(where(least >= 0, _log_edges(abs(total), size), nan), difference)


@traced
def power(base: Real, exponent: Real) -> Real:
    """C's pow. The error is about 1 + |exponent|/100 units in the last place."""
    size, whole = abs(base), _is_integer(exponent)
    is_plain = _is_integer(2 * exponent) & (exponent > 0) & (exponent < 4)
    value = rarely(~is_plain, lambda: _general_power(size, exponent), size)
    value = rarely(is_plain, lambda: _plain_power(size, exponent, whole), value)
    signed = where(whole & ~_is_integer(exponent * 0.5), copysign(value, base), value)
    return where((base < 0) & (base > -inf) & ~whole, nan, signed)


@traced
def next_power(base: Real, lower: Real, exponent: Real) -> Real:
    """`power`, given the `lower` one whose exponent is less by 1."""
    is_normal = (abs(lower) > 1e-300) & (abs(lower) < inf)
    return rarely(~is_normal, lambda: power(base, exponent), base * lower)


def _plain_power(size: Real, exponent: Real, whole: Bits) -> Real:
    """For half of a whole number below 8, which a parameter often is."""
    product = where(exponent < 1, 1, size) * where(exponent < 2, 1, size) * where(exponent < 3, 1, size)
    return rarely(~whole, lambda: product * sqrt(size), product)


def _general_power(size: Real, exponent: Real) -> Real:
    high, low = _long_log(size)
    leading = _leading_bits(exponent)
    product = exponent * high
    in_range = abs(product) < _EXP_LIMIT
    excess, first, second = _exp_parts(
        where(in_range, leading * high, product), where(in_range, (exponent - leading) * high + exponent * low, 0)
    )
    return where(size.equals(1) | exponent.equals(0), 1, (first + first * excess) * second)


@traced
def cbrt(x: Real) -> Real:
    size = abs(x)
    root = exp(log(size) * (1 / 3))
    polished = root + (size / (root * root) - root) * (1 / 3)
    return where((size > 0) & (size < inf), copysign(polished, x), x)


@traced
def hypot(a: Real, b: Real) -> Real:
    size = abs(a) + abs(b)
    large, small = size > 2.0**500, size < 2.0**-400
    scale = where(large, 2.0**-600, where(small, 2.0**600, 1))
    a, b = a * scale, b * scale
    return sqrt(a * a + b * b) * where(large, 2.0**600, where(small, 2.0**-600, 1))


@traced
def softplus(x: Real) -> Real:
    """log(1 + exp(x))."""
    return at_least(x, 0) + log1p(exp(-abs(x)))


@traced
def sigmoid(x: Real) -> Real:
    """1/(1 + exp(-x)). It shares its exponential and its division with sigmoid(-x)."""
    small = exp(-abs(x))
    return where(x < 0, small, 1) * (1 / (1 + small))


@traced
def sinh(x: Real) -> Real:
    grown = expm1(abs(x))
    return copysign(where(grown > _HUGE, _half_exp(abs(x)), 0.5 * (grown + grown / (grown + 1))), x)


@traced
def cosh(x: Real) -> Real:
    half = _half_exp(abs(x))
    return half + 0.25 / half


@traced
def tanh(x: Real) -> Real:
    grown = expm1(2 * at_most(abs(x), 20))
    return copysign(grown / (grown + 2), x)


@traced
def asinh(x: Real) -> Real:
    size = abs(x)
    return copysign(_log1p_or_doubled(size + size * size / (1 + sqrt(1 + size * size)), size), x)


@traced
def acosh(x: Real) -> Real:
    above = x - 1
    return where(x < 1, nan, _log1p_or_doubled(above + sqrt(above * (x + 1)), x))


@traced
def atanh(x: Real) -> Real:
    size = abs(x)
    return copysign(0.5 * log1p(2 * size / (1 - size)), x)


def sqrt(x: Real) -> Real:
    return intrinsic("sqrt", x)


def copysign(size: Real, sign: Real) -> Real:
    return intrinsic("copysign", size, sign)


def at_most(x: Real, limit: Real | float) -> Real:
    """The smaller of the two, or NaN if x is."""
    return where(x > limit, limit, x)


def at_least(x: Real, limit: Real | float) -> Real:
    """The larger of the two, or NaN if x is."""
    return where(x < limit, limit, x)


def polynomial(x: Any, coefficients: Sequence[Any]) -> Any:
    """Estrin's scheme, whose latency is the logarithm of Horner's. The constant term comes first."""
    terms: list = list(coefficients)
    while len(terms) > 1:
        pairs = [low + x * high for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


@cache
def _economized(term: Callable[[int], float], low: float, high: float, count: int) -> list[float]:
    """The polynomial of `count` terms that meets a power series at the Chebyshev points of [low, high]."""
    points = low + (high - low) * (1 + np.polynomial.chebyshev.chebpts1(count)) / 2
    series = np.polynomial.Polynomial([term(n) for n in range(2 * count)])
    return [float(c) for c in series % np.polynomial.Polynomial.fromroots(points)]


def _exp_term(n: int) -> float:
    return 1 / factorial(n + 2)


def _atanh_term(n: int) -> float:
    return 2 / (2 * n + 3)


def _exp_parts(x: Real, low: Real | None = None, *, rounded_once: bool = False) -> tuple[Real, Real, Real]:
    """exp(x + low) as (1 + excess) times two powers of 2, each normal even if their product is not."""
    x = at_least(at_most(x, _EXP_LIMIT), -_EXP_LIMIT)
    # Adding this rounds to an integer, and leaves it in the last bits with the biases of both powers.
    rounder = 1.5 * 2**_MANTISSA + 2 * _BIAS
    rounded = x * (1 / LN2) + rounder
    exponent = rounded - rounder
    r = x - exponent * _LN2_HIGH
    r = r - exponent * _LN2_LOW if low is None else r + (low - exponent * _LN2_LOW)
    tail = _economized(_exp_term, -LN2 / 2, LN2 / 2, 10)
    # Adding r last is more accurate, and one step slower. Adding -0.0 is the one addition that LLVM may drop.
    excess = r + r * r * polynomial(r, tail) if rounded_once else polynomial(r, [-0.0, 1.0, *tail])
    both = rounded.as_bits()
    half = both >> 1
    return excess, (half << _MANTISSA).as_real(), ((both - half) << _MANTISSA).as_real()


def _half_exp(x: Real) -> Real:
    excess, first, second = _exp_parts(x)
    return (first + first * excess) * (0.5 * second)


def _log_parts(x: Real, shift: Real | None) -> tuple[Real, Real]:
    """(k, f) with x * 2^shift = 2^k (1 + f) and 1 + f within a factor sqrt(2) of 1, for a normal x > 0."""
    bits = x.as_bits() + (_BITS_OF_ONE - _BITS_OF_ROOT_HALF)
    exponent = ((bits >> _MANTISSA) | _BITS_OF_2_TO_52).as_real() - (2.0**_MANTISSA + _BIAS)
    fraction = ((bits & (2**_MANTISSA - 1)) + _BITS_OF_ROOT_HALF).as_real() - 1
    return exponent if shift is None else exponent + shift, fraction


def _atanh_series(square: Real, count: int) -> Real:
    """(2 atanh(s) - 2 s)/s^3 from s^2. With s = f/(2 + f), 2 atanh(s) is log(1 + f)."""
    return polynomial(square, _economized(_atanh_term, 0, (3 - 8**0.5) ** 2, count))


def _log(x: Real, *, correction: Real | None = None, shift: Real | None = None) -> Real:
    """log(x * 2^shift) + correction, for a normal x > 0."""
    k, f = _log_parts(x, shift)
    s = f / (2 + f)
    square = s * s
    low = k * _LN2_LOW if correction is None else k * _LN2_LOW + correction
    return (k * _LN2_HIGH + f) + ((low - s * f) + s * square * _atanh_series(square, 7))


def _long_log(x: Real) -> tuple[Real, Real]:
    """log(x) as 26 leading bits and the rest, for x >= 0."""
    subnormal = x < 2.0**-1022
    k, f = _log_parts(where(subnormal, x * 2.0**54, x), where(subnormal, -54, 0))
    reciprocal, divisor = 1 / (2 + f), _leading_bits(2 + f)
    s_high = _leading_bits(f * reciprocal)
    s_low = ((f - s_high * divisor) - s_high * (f - (divisor - 2))) * reciprocal
    s = s_high + s_low
    tail = s * s * s * _atanh_series(s * s, 8) + (2 * s_low + k * _LN2_LOW)
    high = _leading_bits((k * _LN2_HIGH + 2 * s_high) + tail)
    return _log_edges(x, high), ((k * _LN2_HIGH - high) + 2 * s_high) + tail


def _log_edges(x: Real, value: Real) -> Real:
    """The value of log(x) where x is positive and finite, and C's answers elsewhere."""
    return where((x > 0) & (x < inf), value, where(x.equals(0), -inf, where(x < 0, nan, x)))


def _log1p_or_doubled(argument: Real, size: Real) -> Real:
    """log1p(argument), where the argument tends to 2 size but overflows before it."""
    huge = size > _HUGE
    return log1p(where(huge, size, argument)) + where(huge, LN2, 0)


def _leading_bits(x: Real) -> Real:
    """The first 26 bits. The product of two such numbers is exact."""
    return (x.as_bits() & -(2**27)).as_real()


def _is_integer(x: Real) -> Bits:
    size = at_most(abs(x), 2.0**_MANTISSA)
    return ((size + 2.0**_MANTISSA) - 2.0**_MANTISSA).equals(size)
