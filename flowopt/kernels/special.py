"""The special functions that the C library lacks."""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.elementary import at_least, exp, log, log1p, log_ratio, polynomial, softplus, sqrt
from flowopt.kernels.jit import inlined
from flowopt.kernels.tracing import Real, traced, where
from flowopt.symbolic.functions import ErfcTail

# 1/e as a float and the rest.
_INVERSE_E_HIGH, _INVERSE_E_LOW = 0.36787944117144233, -1.2428753672788363e-17
# Lambert's W around its branch point, in powers of ±sqrt(2 (e x + 1)).
_BRANCH_SERIES = (-1, 1, -1 / 3, 11 / 72, -43 / 540, 769 / 17280, -221 / 8505, 680863 / 43545600)
# The Bernoulli numbers B2, B4, ...
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_ERFC_NODES = ErfcTail.nodes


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


@inlined
def polygamma(order: float, x: float) -> float:
    """The derivative of log(gamma(x)) of order `order + 1`."""
    s = order + 1.0
    parity = -1.0 if int(s) & 1 else 1.0
    if x > 0.0:
        total = _hurwitz_zeta(s, x)
    else:
        # The terms below zero mirror a stretch of those above it.
        whole = np.floor(x)
        total = _hurwitz_zeta(s, x - whole)
        total += parity * (_hurwitz_zeta(s, (whole + 1.0) - x) - _hurwitz_zeta(s, 1.0 - x))
    for k in range(2, int(s)):
        total *= k
    return parity * total


@inlined
def _hurwitz_zeta(s: float, x: float) -> float:
    """The sum of (x + k)^-s over k >= 0, by Euler and Maclaurin. At s = 1 it is -digamma(x)."""
    order = int(s)
    total = 0.0
    # The order is a constant, so these loops unroll, and a loop over points can vectorize.
    shift = 8 + 2 * order
    for term in range(shift):
        total += _raised(1.0 / (x + term), order)
    x += shift
    inverse = 1.0 / x
    leading = _raised(inverse, order - 1)
    tail, factor, k = 0.5 * inverse, 0.5 * s * inverse * inverse, 2.0
    for number in _BERNOULLI:
        tail += number * factor
        factor *= (s + k - 1.0) * (s + k) / ((k + 1.0) * (k + 2.0)) * inverse * inverse
        k += 2.0
    return total + leading * tail + (-log(x) if order == 1 else leading / (s - 1.0))


@inlined
def erfc_tail(order: float, z: float) -> float:
    total = 0.0
    for square, weight in _ERFC_NODES:
        share = 1.0 / (1.0 + square * z)
        total += weight * share * _raised(square * share, int(order))
    return total


@inlined
def _raised(x: float, exponent: int) -> float:
    result = 1.0
    for _ in range(exponent):
        result *= x
    return result
