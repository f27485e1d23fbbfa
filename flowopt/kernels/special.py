"""The special functions that the C library lacks."""

from __future__ import annotations

import math
from functools import reduce
from operator import add
from typing import Any

from flowopt.kernels.elementary import at_least, exp, log, log1p, log_ratio, polynomial, softplus, sqrt
from flowopt.kernels.tracing import Real, intrinsic, rarely, traced, where
from flowopt.symbolic.functions import ErfcTail

# 1/e as a float and the rest.
_INVERSE_E_HIGH, _INVERSE_E_LOW = 0.36787944117144233, -1.2428753672788363e-17
# Lambert's W around its branch point, in powers of ±sqrt(2 (e x + 1)).
_BRANCH_SERIES = (-1, 1, -1 / 3, 11 / 72, -43 / 540, 769 / 17280, -221 / 8505, 680863 / 43545600)
# The Bernoulli numbers B2, B4, ...
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


@traced
def wright_omega(x: Real) -> Real:
    """The solution w of w + log(w) = x."""
    small = exp(-abs(x))
    # For negative x, log(w/exp(x)) keeps the digits that log(w) - x would lose.
    scale = where(x < 0, 1 / small, 1)
    w = _principal_guess(softplus(x))
    for _ in range(2):
        w = _fritsch_step(w, at_least(x, 0) - w - log(w * scale))
    return where(x < -40, small, where(x > 1e20, x, w))


@traced
def lambert_w(x: Real, branch: Real | None = None) -> Real:
    """The solution w of w exp(w) = x: at least -1, or at most -1 on branch -1."""
    # The float nearest to -1/e lies just outside the domain, and stands for its end.
    above = x + _INVERSE_E_HIGH
    p = sqrt(2 * math.e * where(above.equals(0), 0, above + _INVERSE_E_LOW))
    far, at_zero = _principal_guess(log1p(x)), x
    if branch is not None:
        lower, first = branch < 0, log(-x)
        second = log(-first)
        p, at_zero = where(lower, -p, p), where(lower, -math.inf, x)
        far = where(lower, first - second + second / first, far)
    near = polynomial(p, _BRANCH_SERIES)
    w = where(x < -0.2, near, far)
    for _ in range(2):
        w = _fritsch_step(w, log_ratio(abs(x), abs(w), abs(x) - abs(w)) - w)
    return where(abs(p) < 0.02, near, where(x.equals(0), at_zero, where(x.equals(math.inf), x, w)))


def _principal_guess(log_of_1_plus_x: Real) -> Real:
    """Winitzki's approximation of W(x), within 2% for x > 0."""
    return log_of_1_plus_x * (1 - log1p(log_of_1_plus_x) / (2 + log_of_1_plus_x))


def _fritsch_step(w: Real, residual: Real) -> Real:
    """A step of fourth order towards W(x), from the residual log(x/w) - w."""
    newton = residual / (1 + w)
    q = 1 + w + residual * (2 / 3)
    return w + w * (newton * (q - 0.5 * newton) / (q - newton))


@traced
def polygamma(order: int, x: Real) -> Real:
    """The derivative of log(gamma(x)) of order `order + 1`."""
    s, whole = order + 1, intrinsic("floor", x)
    parity = (-1) ** s

    def reflected() -> Real:
        """The terms below zero mirror a stretch of those above it."""
        return _hurwitz_zeta(s, x - whole) + parity * (_hurwitz_zeta(s, (whole + 1) - x) - _hurwitz_zeta(s, 1 - x))

    return rarely(x <= 0, reflected, _hurwitz_zeta(s, x)) * (parity * math.factorial(order))


@traced
def _hurwitz_zeta(s: int, x: Real) -> Real:
    """The sum of (x + k)^-s over k >= 0, by Euler and Maclaurin. At s = 1 it is -digamma(x)."""
    shift = 8 + 2 * s
    total = sum(_raised(1 / (x + term), s) for term in range(shift))
    inverse = 1 / (x + shift)
    weights = [
        number * math.perm(s + 2 * k, 2 * k + 1) / math.factorial(2 * k + 2) for k, number in enumerate(_BERNOULLI)
    ]
    tail, leading = inverse * (0.5 + inverse * polynomial(inverse * inverse, weights)), _raised(inverse, s - 1)
    return total + leading * tail + (-log(x + shift) if s == 1 else leading / (s - 1))


@traced
def erfc_tail(order: int, z: Real) -> Real:
    shares = ((square, weight, 1 / (1 + square * z)) for square, weight in ErfcTail.nodes)
    return reduce(add, (weight * share * _raised(square * share, order) for square, weight, share in shares))


def _raised(x: Real, exponent: int) -> Any:
    return math.prod([x] * exponent)
