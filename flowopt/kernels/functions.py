"""Every function that generated kernels call, and the SymPy head that each one computes."""

from __future__ import annotations

from collections.abc import Callable
from math import acos, asin, atan, cos, erf, erfc, gamma, nan, sin, tan
from typing import Any

import sympy as sp
from numba import float64
from numba.core.cgutils import unpack_tuple
from numba.extending import intrinsic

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
    power,
    sigmoid,
    sinh,
    softplus,
    tanh,
)
from flowopt.kernels.elementary import cbrt as cbrt
from flowopt.kernels.special import erfc_tail, lambert_w, polygamma, wright_omega
from flowopt.kernels.tracing import Real, call, traced, where
from flowopt.symbolic import functions as heads


@traced
def sign(x: Real) -> Real:
    return where(x > 0, 1, where(x < 0, -1, x))


@traced
def maximum(a: Real, b: Real) -> Real:
    return where(b.equals(b), at_least(a, b), b)


@traced
def minimum(a: Real, b: Real) -> Real:
    return where(b.equals(b), at_most(a, b), b)


@traced
def loggamma(x: Real) -> Real:
    return where(x < 0, nan, call("lgamma", x))


@traced
def times(factor: Real, other: Real) -> Real:
    """A product that is 0 wherever its first factor is, even if the other is infinite or NaN."""
    return where(factor.equals(0), 0, factor * other)


@traced
def if_positive(test: Real, chosen: Real, otherwise: Real) -> Real:
    return where(test > 0, chosen, otherwise)


@intrinsic
def series(_: Any, x: Any, coefficients: Any) -> Any:
    """A polynomial from a tuple, which Numba compiles as one operation however long it is."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, *terms = (Real(builder, value) for value in (arguments[0], *unpack_tuple(builder, arguments[1])))
        return polynomial(x, terms).value

    return float64(float64, coefficients), generate


@traced
def identity(x: Real) -> Real:
    return x


_FUNCTIONS: dict[type, Callable[..., object]] = {
    sp.Pow: power,
    sp.exp: exp,
    sp.log: log,
    sp.sign: sign,
    sp.Max: maximum,
    sp.Min: minimum,
    sp.sin: sin,
    sp.cos: cos,
    sp.tan: tan,
    sp.asin: asin,
    sp.acos: acos,
    sp.atan: atan,
    sp.sinh: sinh,
    sp.cosh: cosh,
    sp.tanh: tanh,
    sp.asinh: asinh,
    sp.acosh: acosh,
    sp.atanh: atanh,
    sp.erf: erf,
    sp.erfc: erfc,
    heads.ErfcTail: erfc_tail,
    sp.gamma: gamma,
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
    heads.IfPositive: if_positive,
    heads.Group: identity,
    heads.Polynomial: series,
}

NAMES = {head: function.__name__ for head, function in _FUNCTIONS.items()}
