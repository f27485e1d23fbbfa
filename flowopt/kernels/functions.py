"""Every function that a graph may apply, and the SymPy head that each one computes."""

from __future__ import annotations

import math
from collections.abc import Callable

import sympy as sp

from flowopt.kernels.elementary import (
    acosh,
    asinh,
    at_least,
    at_most,
    atanh,
    cosh,
    exp,
    exp_remainder,
    expm1,
    hypot,
    log,
    log1p,
    log_ratio,
    polynomial,
    sigmoid,
    sinh,
    softplus,
    tanh,
)
from flowopt.kernels.elementary import cbrt as cbrt
from flowopt.kernels.elementary import next_power as next_power
from flowopt.kernels.elementary import power as power
from flowopt.kernels.special import erfc_tail, lambert_w, polygamma, wright_omega
from flowopt.kernels.tracing import Real, from_c_library, intrinsic, traced, where
from flowopt.symbolic import functions as heads


@traced
def sign(x: Real) -> Real:
    return where(x > 0, 1, where(x < 0, -1, x))


@traced
def floor(x: Real) -> Real:
    return intrinsic("floor", x)


@traced
def maximum(a: Real, b: Real) -> Real:
    return where(b.equals(b), at_least(a, b), b)


@traced
def minimum(a: Real, b: Real) -> Real:
    return where(b.equals(b), at_most(a, b), b)


@traced
def loggamma(x: Real) -> Real:
    return where(x < 0, math.nan, from_c_library("lgamma", x))


@traced
def times(factor: Real, other: Real) -> Real:
    """A product that is 0 wherever its first factor is, even if the other is infinite or NaN."""
    return where(factor.equals(0), 0, factor * other)


@traced
def series(coefficients: tuple[float, ...], x: Real) -> Real:
    return polynomial(x, [*coefficients, -0.0][: max(len(coefficients), 2)])


@traced
def arcsine_law(u: Real) -> Real:
    """sin(pi (u - 1/2)) for 0 < u < 1. For a uniform u it is distributed as the cosine of a uniform angle."""
    x = math.pi * (u - 0.5)
    return x * polynomial(x * x, [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)])


def _serial(name: str) -> Callable[..., Real]:
    def function(x: Real) -> Real:
        return from_c_library(name, x)

    function.__name__ = name
    return traced(function)


_FROM_C = {getattr(sp, name): _serial(name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "erf", "erfc")}
_FROM_C[sp.gamma] = _serial("tgamma")
# Those that take the elements of a vector one at a time.
SERIAL = {*_FROM_C.values(), loggamma}

OF_HEADS: dict[type, Callable[..., Real]] = {
    **_FROM_C,
    sp.exp: exp,
    sp.log: log,
    sp.sign: sign,
    sp.floor: floor,
    sp.Max: maximum,
    sp.Min: minimum,
    sp.sinh: sinh,
    sp.cosh: cosh,
    sp.tanh: tanh,
    sp.asinh: asinh,
    sp.acosh: acosh,
    sp.atanh: atanh,
    heads.ErfcTail: erfc_tail,
    sp.loggamma: loggamma,
    sp.polygamma: polygamma,
    sp.LambertW: lambert_w,
    heads.WrightOmega: wright_omega,
    heads.HeldExp: exp,
    heads.Log1p: log1p,
    heads.Expm1: expm1,
    heads.ExpRemainder: exp_remainder,
    heads.LogRatio: log_ratio,
    heads.Softplus: softplus,
    heads.Sigmoid: sigmoid,
    heads.Hypot: hypot,
    heads.Times: times,
}
