"""The elementwise functions that a formula may call, each written in the few that flowopt differentiates."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.reading.algebra import ELEMENTARY, Algebra
from flowopt.symbolic.trees import substitution

MAX_POLYGAMMA_ORDER = 20

_ZERO, _ONE, _TWO, _HALF = sp.S.Zero, sp.S.One, sp.Integer(2), sp.S.Half


def _log(a: Algebra, x: sp.Expr, base: sp.Expr = sp.E) -> sp.Expr:
    value = a.apply(sp.log, x)
    return value if base is sp.E else a.divide(value, a.apply(sp.log, base))


def _polygamma(a: Algebra, order: sp.Expr, x: sp.Expr) -> sp.Expr:
    if not (order.is_Integer and 0 <= order <= MAX_POLYGAMMA_ORDER):
        raise FormulaError(f"The order of polygamma must be a whole number from 0 to {MAX_POLYGAMMA_ORDER}.")
    return a.apply(sp.polygamma, order, x)


def _lambert_w(a: Algebra, x: sp.Expr, branch: sp.Expr = _ZERO) -> sp.Expr:
    if branch not in (0, -1):
        raise FormulaError("The real branches of LambertW are 0 and -1.")
    return a.apply(sp.LambertW, x, branch) if branch else a.apply(sp.LambertW, x)


def _heaviside(a: Algebra, x: sp.Expr, at_zero: sp.Expr = _HALF) -> sp.Expr:
    below, above = a.compare("<", x, _ZERO), a.compare(">", x, _ZERO)
    return a.piecewise([(_ZERO, below), (_ONE, above), (at_zero, sp.true)])


def _atan2(a: Algebra, y: sp.Expr, x: sp.Expr) -> sp.Expr:
    """Each branch divides by the larger coordinate, so its derivatives hold on the axes too."""
    if y == 0:
        return a.piecewise([(sp.pi, a.compare("<", x, _ZERO)), (_ZERO, sp.true)])
    if x == 0:
        return a.apply(sp.sign, y) * sp.pi / 2
    flat, steep = a.apply(sp.atan, a.divide(y, x)), a.apply(sp.atan, a.divide(x, y))
    width, height = a.apply(sp.Abs, x), a.apply(sp.Abs, y)
    sectors = [
        (flat, x, height),
        (sp.pi / 2 - steep, y, width),
        (-sp.pi / 2 - steep, -y, width),
        (flat + sp.pi, y, _ZERO),
    ]
    return a.piecewise([*((angle, a.compare(">=", u, v)) for angle, u, v in sectors), (flat - sp.pi, sp.true)])


def _log_beta(a: Algebra, x: sp.Expr, y: sp.Expr) -> sp.Expr:
    return a.apply(sp.loggamma, x) + a.apply(sp.loggamma, y) - a.apply(sp.loggamma, x + y)


def _plain(head: type[sp.Function], a: Algebra, x: sp.Expr) -> sp.Expr:
    return a.apply(head, x)


def _one_over(head: type[sp.Function], a: Algebra, x: sp.Expr) -> sp.Expr:
    return a.divide(_ONE, a.apply(head, x))


def _of_reciprocal(head: type[sp.Function], a: Algebra, x: sp.Expr) -> sp.Expr:
    return a.apply(head, a.divide(_ONE, x))


# Each takes the Algebra, then the arguments of the call.
FUNCTIONS: dict[str, Callable[..., sp.Expr]] = {
    **{head.__name__.lower(): partial(_plain, head) for head in ELEMENTARY},
    "log": _log,
    "log2": lambda a, x: _log(a, x, _TWO),
    "log10": lambda a, x: _log(a, x, sp.Integer(10)),
    "log1p": lambda a, x: _log(a, 1 + x),
    "expm1": lambda a, x: a.exp(x) - 1,
    "exp2": lambda a, x: a.power(_TWO, x),
    "pow": lambda a, x, y: a.power(x, y),
    "square": lambda a, x: a.power(x, _TWO),
    "sqrt": lambda a, x: a.power(x, _HALF),
    "cbrt": lambda a, x: a.multiply(a.apply(sp.sign, x), a.power(a.apply(sp.Abs, x), _ONE / 3)),
    "hypot": lambda a, x, y: a.power(a.power(x, _TWO) + a.power(y, _TWO), _HALF),
    "xlogy": lambda a, x, y: a.multiply(x, _log(a, y)),
    "softplus": lambda a, x: _log(a, 1 + a.exp(x)),
    "sigmoid": lambda a, x: a.divide(_ONE, 1 + a.exp(-x)),
    "logit": lambda a, x: _log(a, x) - _log(a, 1 - x),
    "logaddexp": lambda a, x, y: _log(a, a.exp(x) + a.exp(y)),
    "max": lambda a, x, y, *more: a.extremum(sp.Max, x, y, *more),
    "min": lambda a, x, y, *more: a.extremum(sp.Min, x, y, *more),
    "relu": lambda a, x: a.extremum(sp.Max, x, _ZERO),
    "clip": lambda a, x, low, high: a.extremum(sp.Min, a.extremum(sp.Max, x, low), high),
    "heaviside": _heaviside,
    "sec": partial(_one_over, sp.cos),
    "csc": partial(_one_over, sp.sin),
    "cot": lambda a, x: a.divide(a.apply(sp.cos, x), a.apply(sp.sin, x)),
    "sech": partial(_one_over, sp.cosh),
    "csch": partial(_one_over, sp.sinh),
    "coth": partial(_one_over, sp.tanh),
    "asec": partial(_of_reciprocal, sp.acos),
    "acsc": partial(_of_reciprocal, sp.asin),
    "acot": partial(_of_reciprocal, sp.atan),
    "asech": partial(_of_reciprocal, sp.acosh),
    "acsch": partial(_of_reciprocal, sp.asinh),
    "acoth": partial(_of_reciprocal, sp.atanh),
    "atan2": _atan2,
    "factorial": lambda a, x: a.apply(sp.gamma, x + 1),
    "betaln": _log_beta,
    "polygamma": _polygamma,
    "digamma": lambda a, x: _polygamma(a, _ZERO, x),
    "trigamma": lambda a, x: _polygamma(a, _ONE, x),
    "lambertw": _lambert_w,
    "re": lambda a, x: x,
    "conjugate": lambda a, x: x,
    "im": lambda a, x: _ZERO,
    "arg": lambda a, x: _atan2(a, _ZERO, x),
}
# SymPy writes these around what it does not know to be real. In text, they are likelier to be factors.
COMPLEX_PARTS = ("re", "conjugate", "im", "arg")

ALIASES = {
    **{
        prefix + name[1:]: name
        for name in FUNCTIONS
        if name[0] == "a" and name[1:] in FUNCTIONS
        for prefix in ("arc", "ar")
    },
    "arctan2": "atan2",
    "ln": "log",
    "fabs": "abs",
    "absolute": "abs",
    "sgn": "sign",
    "power": "pow",
    "expit": "sigmoid",
    "maximum": "max",
    "minimum": "min",
    "gammaln": "loggamma",
    "lgamma": "loggamma",
    "inner": "dot",
    "matmul": "dot",
    "tr": "trace",
}


def spelled_out(node: sp.Basic) -> sp.Expr:
    """A function that SymPy's own simplifications brought in, such as cot or re, in those that flowopt has."""
    name, algebra = type(node).__name__, Algebra()
    if name.lower() not in FUNCTIONS:
        raise FormulaError(f"The function {name} is not supported. Write it with elementary functions.")
    holes = [sp.Dummy(real=True) for _ in node.args]
    template = algebra.finished(FUNCTIONS[name.lower()](algebra, *holes))
    return substitution(dict(zip(holes, node.args, strict=True)))(template)
