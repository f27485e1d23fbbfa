"""Real arithmetic on arrays, in float64 and in mpmath. Whatever is not real is NaN."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import mpmath
import numpy as np
import sympy as sp

# Both libraries walk up from a negative argument of polygamma in steps of one.
_LOWEST_POLYGAMMA = -1000
# The time of these grows with the size of the argument, so past the range of float64 it counts as infinite.
_SLOW_WHEN_HUGE = {"exp", "sinh", "cosh", "tanh", "sin", "cos", "tan", "gamma", "erf"}
_HUGE_BITS = 1024
_LARGE = 2**32
_EXP_TAIL = 1 / np.array([720, 120, 24, 6, 2])

_NUMPY: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name) for name in ["exp", "log", "sign", "floor", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
    },
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "Abs": np.abs,
    "Pow": np.power,
    "Max": lambda *arguments: reduce(np.maximum, arguments),
    "Min": lambda *arguments: reduce(np.minimum, arguments),
    # flowopt's own functions, as accurate as they are in kernels.
    "Log1p": np.log1p,
    "Expm1": np.expm1,
    "ExpRemainder": lambda x: np.where(abs(x) < 1e-3, x * x * np.polyval(_EXP_TAIL, x), np.expm1(x) - x),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Hypot": np.hypot,
    "Times": lambda factor, other: np.where(factor == 0, 0, factor * other),
    "LogRatio": lambda a, b, gap: np.where(abs(gap) < b / 2, np.log1p(gap / b), np.log(a) - np.log(b)),
}


class Float64:
    """NumPy's and SciPy's functions, by the names of SymPy's."""

    nan = np.nan

    def array(self, value: Any) -> np.ndarray:
        return np.asarray(value, dtype=float)

    def number(self, node: sp.Expr) -> float:
        return float(node) if node.is_extended_real else np.nan

    def function(self, name: str) -> Callable[..., Any] | None:
        return _NUMPY.get(name) or _special_functions().get(name)

    def product(self, matrix: Any, vectors: np.ndarray) -> np.ndarray:
        """`matrix @ v` for each row v."""
        return (matrix @ vectors.T).T


@lru_cache(maxsize=1)
def _special_functions() -> dict[str, Callable[..., Any]]:
    from scipy import special

    def lambert(x: np.ndarray, branch: Any = 0) -> np.ndarray:
        value = special.lambertw(x, int(np.ravel(branch)[0]))
        return np.where(x == -np.exp(-1), -1.0, np.where(value.imag == 0, value.real, np.nan))

    return {
        **{name: getattr(special, name) for name in ("erf", "erfc", "gamma")},
        "loggamma": lambda x: np.where(x >= 0, special.gammaln(x), np.nan),
        "polygamma": lambda n, x: special.polygamma(n, np.where(x > _LOWEST_POLYGAMMA, x, np.nan)),
        "LambertW": lambert,
        "WrightOmega": special.wrightomega,
    }


class Precise:
    """mpmath's functions over object arrays, in a context that nothing else shares."""

    def __init__(self, digits: int) -> None:
        self.context = context = mpmath.mp.clone()
        context.dps = digits
        self.nan = context.nan
        names = "log sign sin cos tan tanh asin acos atan asinh acosh atanh erf"
        self._functions: dict[str, Callable[..., Any]] = {
            **{name: getattr(context, name) for name in names.split()},
            "exp": self._exp,
            "cosh": lambda x: context.cosh(x) if abs(x) < _LARGE else self._exp(abs(x)) / 2,
            "sinh": lambda x: context.sinh(x) if abs(x) < _LARGE else context.sign(x) * self._exp(abs(x)) / 2,
            "erfc": lambda x: context.erfc(x if abs(x) < 1e100 else x * context.inf),
            "Abs": abs,
            "Pow": self._power,
            "Max": max,
            "Min": min,
            "gamma": context.gamma,
            "loggamma": lambda x: context.loggamma(x) if x > 0 else context.nan if x else context.inf,
            "polygamma": lambda n, x: context.psi(int(n), x) if x > _LOWEST_POLYGAMMA else context.nan,
            "LambertW": lambda x, branch=0: context.lambertw(x, int(branch)),
            "WrightOmega": self._wright_omega,
        }

    def array(self, value: Any) -> np.ndarray:
        return np.asarray(np.frompyfunc(self.context.convert, 1, 1)(np.asarray(value, dtype=object)))

    def number(self, node: sp.Expr) -> Any:
        if node.is_Rational:
            return self.context.mpf(node.p) / node.q
        if node.is_finite:
            return self.context.convert(node.evalf(self.context.dps + 5)) if node.is_real else self.nan
        return self.context.mpf(Float64().number(node))

    def function(self, name: str) -> Callable[..., Any] | None:
        if name not in self._functions:
            return None
        return lambda *arrays: np.frompyfunc(lambda *x: self._real(name, x), len(arrays), 1)(*arrays)

    def product(self, matrix: Any, vectors: np.ndarray) -> np.ndarray:
        """`matrix @ v` for each row v."""
        if isinstance(matrix, np.ndarray):
            rows = [(row, slice(None)) for row in matrix]
        else:
            matrix = matrix.tocsr()
            rows = list(zip(*(np.split(a, matrix.indptr[1:-1]) for a in (matrix.data, matrix.indices)), strict=True))
        sums = [[self.context.fdot(row.tolist(), v[columns]) for row, columns in rows] for v in vectors]
        return np.array(sums, dtype=object)

    def _real(self, name: str, arguments: tuple[Any, ...]) -> Any:
        context = self.context
        if any(map(context.isnan, arguments)):
            return self.nan
        if name in _SLOW_WHEN_HUGE:
            arguments = (self._bounded(arguments[0]),)
        try:
            value = self._functions[name](*arguments)
        except (ValueError, ArithmeticError, mpmath.libmp.NoConvergence):
            return self.nan
        return context.mpf(value.real) if value.imag == 0 else self.nan

    def _bounded(self, x: Any) -> Any:
        return x * self.context.inf if x and self.context.mag(x) > _HUGE_BITS else x

    def _exp(self, x: Any) -> Any:
        """mpmath takes the exponential of a whole number as a power of e, which is slow for a large one."""
        exp = self.context.exp
        return exp(x) if abs(x) < _LARGE else exp(self.context.fsub(x, 0.5, exact=True)) * exp(0.5)

    def _power(self, base: Any, exponent: Any) -> Any:
        context = self.context
        if not base:
            return context.inf if exponent < 0 else context.mpf(not exponent)
        if base < 0 and not context.isint(exponent):
            return self.nan
        if abs(exponent) < _LARGE:
            return base**exponent
        sign = -1 if base < 0 and not context.isint(exponent / 2) else 1
        return sign * context.exp(self._bounded(exponent * context.log(abs(base))))

    def _wright_omega(self, x: Any) -> Any:
        """Past the range of float64, two terms of its expansion have 600 digits."""
        bounded = self._bounded(x)
        return x - self.context.log(x) if x < bounded else self.context.lambertw(self._exp(bounded))


def precise(digits: int) -> Precise:
    """The arithmetic of this thread: mpmath's functions change their context's precision as they work."""
    return _precise(digits, threading.get_ident())


@lru_cache(maxsize=32)
def _precise(digits: int, thread: int) -> Precise:
    return Precise(digits)
