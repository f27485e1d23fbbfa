"""The tree-walking evaluator, against SymPy's evalf and NumPy's linear algebra."""

import mpmath
import numpy as np
import pytest
import sympy as sp
from precise import evaluate_precisely
from scipy import sparse

from flowopt.errors import FormulaError
from flowopt.symbolic.arithmetic import precise
from flowopt.symbolic.arrays import Apply, ApplyTransposed, Axis, Largest, Matrix, Total, Vector
from flowopt.symbolic.evaluate import Evaluator, evaluate
from flowopt.symbolic.formula import DIMENSION
from flowopt.symbolic.functions import WrightOmega

x, y = sp.symbols("x y", real=True)
rows = Axis("m")
w, b, A = Vector("w", DIMENSION), Vector("b", rows), Matrix("A", rows, DIMENSION)

UNARY = "exp log Abs sign sin cos tan cot sec csc sinh cosh tanh coth sech csch asin acos atan acot asec acsc"
UNARY += " asinh acosh atanh acoth asech acsch erf erfc gamma LambertW digamma trigamma sqrt"
EXPRESSIONS = [
    *(getattr(sp, name)(x) for name in UNARY.split()),
    sp.LambertW(x, -1),
    x ** sp.Rational(1, 3) + sp.pi * sp.E,
    x**-3,
    x**x,
    sp.Max(x, x**2, 1) - sp.Min(x, 0),
    sp.Piecewise((x**2, (x > -1) & (x < 1)), (sp.log(x), x > 0), (7, True)),
]


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=str)
def test_agrees_with_sympy_and_is_nan_where_not_real(expression):
    points = np.array([-2.25, -0.25, 0.375, 1.5, 6.0])
    rough, precise = evaluate(expression, {x: points}), evaluate_precisely(expression, {x: points})
    for point, a, c in zip(points, rough, precise, strict=True):
        truth = expression.subs(x, sp.Rational(point)).evalf(60)
        if truth.is_real:
            assert a == pytest.approx(float(truth), rel=1e-13, abs=0)
            assert abs(sp.Float(c, 60) - truth) <= 1e-48 * abs(truth)
        else:
            assert np.isnan(a) and mpmath.isnan(c)


@pytest.mark.parametrize("run", [evaluate, evaluate_precisely])
def test_a_missing_default_and_a_negative_loggamma_are_outside(run):
    assert mpmath.isnan(run(sp.Piecewise((x, x > 0)), {x: -1.0}))
    assert mpmath.isnan(run(sp.loggamma(x), {x: -1.5}))
    assert float(run(sp.loggamma(x), {x: 4.0})) == pytest.approx(np.log(6))


@pytest.mark.parametrize("point", [-30.0, 0.5, 1000.0, 1e300])
def test_wright_omega_solves_its_equation(point):
    omega = evaluate_precisely(WrightOmega(x), {x: point})
    assert abs(evaluate_precisely(x + sp.log(x), {x: omega}) / point - 1) < 1e-45
    assert evaluate(WrightOmega(x), {x: point}) == pytest.approx(float(omega), rel=1e-13, abs=0)


def test_towers_end_and_global_precision_is_untouched():
    before = mpmath.mp.prec
    assert evaluate_precisely(sp.exp(sp.exp(sp.exp(x))), {x: 50.0}, digits=200) == mpmath.inf
    assert evaluate_precisely(x ** (x ** (x**x)), {x: 50.0}) == mpmath.inf
    assert evaluate_precisely(sp.erfc(x), {x: 1e300}) == 0
    assert mpmath.isnan(evaluate_precisely(sp.sin(sp.exp(x)), {x: 1e9}))
    assert mpmath.mp.prec == before


def test_precision_survives_cancellation():
    value = evaluate_precisely(sp.cosh(x) - 1, {x: 2.0**-50}, digits=60)
    assert float(value) == pytest.approx(2.0**-101, rel=1e-15, abs=0)


def test_batches_broadcast_and_constants_fill_them():
    values = {x: np.arange(3.0)[:, None], y: np.arange(2.0)}
    assert evaluate(x + 10 * y, values).tolist() == [[0, 10], [1, 11], [2, 12]]
    assert evaluate(sp.Integer(4), values).tolist() == [[4, 4]] * 3


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("run", [evaluate, evaluate_precisely])
def test_vector_form(run, store):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(4, 3)) * (rng.random((4, 3)) < 0.6)
    points, target, scale = rng.normal(size=(5, 3)), rng.normal(size=4), rng.normal(size=5)
    values = {A: store(matrix), w: points, b: target, x: scale}
    residual = points @ matrix.T - target
    for expression, truth in [
        (x * Total((Apply(A, w) - b) ** 2, rows), scale * (residual**2).sum(axis=1)),
        (ApplyTransposed(A, Apply(A, w) - b) / DIMENSION, residual @ matrix / 3),
        (Apply(A, sp.S.One), np.tile(matrix.sum(axis=1), (5, 1))),
        (w - Largest(w, DIMENSION), points - points.max(axis=1, keepdims=True)),
    ]:
        np.testing.assert_allclose(run(expression, values).astype(float), truth, rtol=1e-13, strict=True)


def test_an_unknown_function_is_named():
    with pytest.raises(FormulaError, match="besselj"):
        evaluate(sp.besselj(0, x), {x: 1.0})


@pytest.mark.parametrize("digits", [30, 500])
@pytest.mark.parametrize("name", ["exp", "sinh", "cosh"])
def test_exponentials_of_large_whole_numbers(name, digits):
    x = sp.Symbol("x", real=True)
    for number in (-1e12, 1e25, 1e200, -1e200):
        got = evaluate_precisely(getattr(sp, name)(x), {x: number}, digits)
        with mpmath.workdps(digits):
            assert abs(got / getattr(mpmath, name)(number) - 1) < mpmath.mpf(10) ** (2 - digits)


@pytest.mark.parametrize("digits", [30, 500])
def test_wright_omega_solves_its_equation_in_high_precision(digits):
    x, context = sp.Symbol("x", real=True), precise(digits).context
    points = [*map(context.mpf, ["-700", "0", "101", "1e12", "1e200", "1e400"])]
    *found, below, above = Evaluator({x: np.array([*points, -np.inf, np.inf])}, digits)(WrightOmega(x))
    assert (below, above) == (0, np.inf)
    for point, omega in zip(points, found, strict=True):
        assert abs(omega + context.log(omega) - point) * 10 ** (digits - 2) < 1 + abs(point)
