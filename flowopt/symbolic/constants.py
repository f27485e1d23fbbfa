"""Exact numbers of bounded size.

SymPy works on numbers exactly, so 9^9^9 or 12^0.123456789 would take it for ever. Constants are therefore
estimated first, refused beyond the range of float64, and rounded far below its precision where the exact
form would be costly.
"""

from __future__ import annotations

import math
import sys
from decimal import Decimal, InvalidOperation

import sympy as sp

from flowopt.errors import FormulaError

MAX_DIGITS = 1_000  # of a numerator or a denominator
MAX_BITS = math.ceil(MAX_DIGITS * math.log2(10))
ROUNDED_DIGITS = 40

_SMALLEST, _LARGEST = sp.Float(2.0) ** -1075, sp.Float(sys.float_info.max, ROUNDED_DIGITS)
_OUT_OF_RANGE = "A constant is beyond the range of float64, 5e-324 to 1.8e308. Rescale the formula."
NOT_REAL = "This has no finite real value. Look for a division by zero, or a root or log of a negative number."


def decimal(text: str) -> sp.Rational:
    """The exact value of a decimal numeral."""
    if len(text) > MAX_DIGITS:
        raise FormulaError(f"A number has more than {MAX_DIGITS:,} digits. Round it.")
    try:
        number = Decimal(text)
    except InvalidOperation:
        raise FormulaError(_OUT_OF_RANGE) from None
    if not number:
        return sp.S.Zero
    if not 0 < abs(float(number)) < math.inf:
        raise FormulaError(_OUT_OF_RANGE)
    return sp.Rational(*number.as_integer_ratio())


def exact(number: float) -> sp.Rational:
    """The shortest decimal that gives back a float, so that 0.1 is 1/10."""
    if not math.isfinite(number):
        raise FormulaError(f"A formula cannot hold {number}. Use finite numbers.")
    return decimal(repr(float(number)))


def bits(number: sp.Rational) -> int:
    return max(number.p.bit_length(), number.q.bit_length())


def estimate(constant: sp.Expr) -> sp.Expr:
    """The numerical value of a constant, which must be real and within the range of float64."""
    try:
        value = constant.evalf(ROUNDED_DIGITS)
    except (ValueError, ArithmeticError):  # mpmath's errors at a pole
        raise FormulaError(NOT_REAL) from None
    if not (value.is_Number and value.is_finite):
        raise FormulaError(NOT_REAL)
    if value and not _SMALLEST < abs(value) <= _LARGEST:
        raise FormulaError(_OUT_OF_RANGE)
    return value


def rounded(constant: sp.Expr) -> sp.Rational:
    return decimal(str(estimate(constant)))
