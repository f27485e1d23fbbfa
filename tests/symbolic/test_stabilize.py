"""Stabilized expressions, compiled, against the plain ones in many digits."""

import random

import numpy as np
import pytest
import sympy as sp
from compiled import assert_accurate, run_compiled
from precise import evaluate_precisely

import flowopt as fo
from flowopt.symbolic import calculus
from flowopt.symbolic.reading.reader import read
from flowopt.symbolic.rewrites.stabilize import stabilize

TINY, HUGE = [1e-200, 1e-30, 1e-9, 1e-3], [1e3, 1e9, 1e30, 1e200]
ABOVE_ZERO = [*TINY, 0.3, 7.0, *HUGE]
LINE = [0.0, *ABOVE_ZERO, *(-x for x in ABOVE_ZERO)]
EXPONENTS = [sign * x for sign in (1, -1) for x in (1e-100, 1e-9, 0.3, 5, 40, 400, 800)]
NEAR_ONE = [1 - 2**-53, 1 - 1e-9, 0.999]
UNIT = [*TINY, 0.3, 0.5 - 1e-12, 0.5, 0.5 + 1e-9, *NEAR_ONE]
SYMMETRIC = [*UNIT, *(-x for x in UNIT)]
SMALL = [x for x in LINE if abs(x) < 0.5]
VECTORS = [[scale, -2 * scale, 0.4 * scale] for scale in (1e-200, 1e-100, 1.0, 1e100, 1e200)]
LOGITS = [[800, 799, -5], [-800, -801, -900], [0.1, 0.2, -1], [-50, -60, -45], [1e300, 1e300, 0]]
MATRIX = np.array([[1.0, 2, 0], [0, 1, -1], [0.5, 0, 0.25], [0, 0, 1]])


def compiled(text, points, order=0, positive="", **params):
    """A formula and its derivatives by its first variable: (expressions, values, rows, their results)."""
    formula, values = read(text, params=params)
    expressions = [formula.expression]
    for _ in range(order):
        expressions.append(calculus.gradient(expressions[-1], formula.variables)[0])
    if formula.is_vector:
        expressions = expressions[-1:]
    signs = frozenset(s for s in formula.expression.free_symbols if s.name in positive)
    rows = np.array(points, dtype=float).reshape(len(points), -1)
    got = run_compiled([stabilize(e, signs) for e in expressions], values, (formula.variables, rows))
    columns = [rows] if formula.is_vector else rows.T
    return expressions, {**values, **dict(zip(formula.variables, columns, strict=True))}, rows, got


def check(text, points, order=0, positive="", **params):
    expressions, values, rows, got = compiled(text, points, order, positive, **params)
    truth = np.stack([evaluate_precisely(e, values, 700) for e in expressions], axis=-1)
    assert_accurate(got, truth, rows, rtol=3e-13)


@pytest.mark.parametrize("base", ["3*w - 6", "(w - 2)/7", "6*w^2 + 6"])
def test_a_long_exponent_is_not_raised_exactly(base):
    check(f"({base})^2.3712345678901234", [2.5, 7.0, 1e9], order=2)


def test_a_huge_exponent_is_not_raised_exactly():
    psi = fo.Potential("(1 + 1e-9*w)^1e9")
    # To nine digits, this is exp(w).
    assert psi.divergence(1, 0) == pytest.approx(np.e - 2, rel=1e-6)
    assert psi.symbolic.divergence.free_symbols == {*psi.symbolic.variables, *psi.symbolic.base_variables}


@pytest.mark.parametrize(
    ("text", "points", "order"),
    [
        ("log(1 + w)", [*ABOVE_ZERO, *SMALL], 1),
        ("w - log(1 + w)", [*ABOVE_ZERO, *SMALL], 2),
        ("exp(w) - 1", EXPONENTS, 0),
        ("3*exp(w) - 3 - 3*w", EXPONENTS, 1),
        ("exp(w) - exp(-w)", EXPONENTS, 1),
        ("log(1 + exp(w))", EXPONENTS, 3),
        ("log(2 + 3*exp(-w))", EXPONENTS, 2),
        ("exp(w)/(1 + exp(w))", EXPONENTS, 2),
        ("1/(1 + exp(-w)) - 1/2", EXPONENTS, 1),
        ("(exp(2*w) - 1)/(exp(2*w) + 1)", EXPONENTS, 1),
        ("(exp(w) - exp(-w))/(exp(w) + exp(-w))", EXPONENTS, 1),
        ("(2 + 5*exp(w))/(1 + exp(w))", EXPONENTS, 1),
        ("exp(w)/(3 + exp(w))", EXPONENTS, 1),
        ("exp(w)/(1 - exp(w))", EXPONENTS, 1),
        ("-log(1 - exp(w))", EXPONENTS, 2),
        ("log(exp(w) - 1)", EXPONENTS, 2),
        ("log(cosh(w))", EXPONENTS, 2),
        ("log((exp(w) + exp(-w))/2)", EXPONENTS, 2),
        ("log(2*cosh(w))", EXPONENTS, 2),
        ("1 - tanh(w)", EXPONENTS, 1),
        ("1 + erf(w)", [*EXPONENTS[2:4], -5, -20], 0),
        ("cosh(w) - 1", EXPONENTS, 0),
        ("1 - cos(w)", SMALL, 0),
        ("-log(cos(w))", SMALL, 2),
        ("sqrt(1 + w^2)", LINE, 2),
        ("sqrt(1 + w^2) - 1", LINE, 0),
        ("(sqrt(1 + w^2) - 1)/w", LINE, 0),
        ("sqrt(1 + w) - 1", [*ABOVE_ZERO, *SMALL], 0),
        ("(1 + w)^1.5 - 1", [*ABOVE_ZERO, *SMALL], 0),
        ("w/2 + sqrt(w^2 + 4)/2", LINE, 1),
        ("w - sqrt(w^2 + 3)", LINE, 1),
        ("(w - 2 + sqrt(w^2 + 4))/(2*w)", LINE, 0),
        ("log(w + sqrt(w^2 + 1))", LINE, 1),
        ("exp(w)/(exp(w) + exp(-w))", EXPONENTS, 0),
        ("sinh(w)/(1 + cosh(w))", EXPONENTS, 0),
        ("(1 + w)*log(1 + w) + (1 - w)*log(1 - w)", SYMMETRIC, 2),
        ("-sqrt(1 - w^2)", SYMMETRIC, 2),
        ("1 - sqrt(1 - w^2)", SYMMETRIC, 0),
        ("-log(1 - w^2)", SYMMETRIC, 2),
        ("log(1 + w) - log(1 - w)", SYMMETRIC, 1),
        ("-log(1 + w) - log(1 - w)", SYMMETRIC, 2),
        ("log((1 + w)/(1 - w))", SYMMETRIC, 1),
        ("log(w/(1 - w))", UNIT, 1),
        ("w*log(w) + (1 - w)*log(1 - w)", [*UNIT, 1e-320], 2),
        ("-log(w) - log(1 - w)", UNIT, 2),
        ("w*log(w) - (1 + w)*log(1 + w)", ABOVE_ZERO, 2),
        ("w - w^2", UNIT, 0),
        ("1 - w^4", SYMMETRIC, 0),
        ("5*(w - 1)^2/2", UNIT, 1),
        ("(w - 3)^2/20", [3 + 2**-50, 3, 2], 1),
    ],
)
def test_one_variable(text, points, order):
    check(text, points, order)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        *(("log(1 + exp(-y*x*w))", y) for y in (-1, 1)),
        *(("-log(sigmoid(y*x*w))", y) for y in (-1, 1)),
        *(("log(1 + exp(x*w)) - y*x*w", y) for y in (0, 1)),
        *(("log(1 + exp(-x*w)) + (1 - y)*x*w", y) for y in (0, 1)),
        *(("-y*log(sigmoid(x*w)) - (1 - y)*log(1 - sigmoid(x*w))", y) for y in (0, 0.25, 1)),
        *(("-y*log(exp(x*w)/(1 + exp(x*w))) - (1 - y)*log(1/(1 + exp(x*w)))", y) for y in (0, 1)),
        *(("(sigmoid(x*w) - y)^2", y) for y in (0, 1)),
        ("exp(x*w) - y*x*w", 3),
        ("(x*w - y)^2/2", 1),
        ("abs(x*w - y)", 1),
        ("max(0, 1 - y*x*w)", -1),
    ],
)
def test_losses(text, label):
    check(text, EXPONENTS, 2, x=0.9, y=label)


@pytest.mark.parametrize("label", [0, 1])
def test_logistic_loss_with_an_intercept(label):
    check("log(1 + exp(x*v + w)) - y*(x*v + w)", [[z, 0.1] for z in EXPONENTS], 2, x=0.9, y=label)


@pytest.mark.parametrize("q", [1 + 1e-9, 1 - 1e-9, 0.5, 3.0])
def test_powers_whose_exponents_nearly_meet(q):
    check("(w^q - w)/(q - 1)", [*ABOVE_ZERO, 0, 1 + 1e-9], 1, positive="w", q=q)
    check("(1 + (q - 1)*w)^(1/(q - 1))", [1e-9, 0.3, -0.3, 1.5], 0, q=q)
    check("((1 + (q - 1)*w)/q)^(1/(q - 1))", [1e-9, 0.3, -0.3, 1.5], 0, q=q)


def test_a_power_of_a_negative_base_keeps_its_value():
    check("w^q - 1", [-3, -0.5, 2], 1, q=2)
    check("(1 + w)^q - 1", [-3, -0.5, 1e-20], 1, q=2)


@pytest.mark.parametrize("b", [1e-9, 1.0, 1e9])
def test_hyperbolic_entropy(b):
    check("w*asinh(w/b) - sqrt(w^2 + b^2)", LINE, 2, positive="b", b=b)
    check("log((w + sqrt(w^2 + b^2))/b)", LINE, 0, positive="b", b=b)
    check("w + sqrt(w^2 + 4*b)", LINE, 0, b=b)


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(
    ("text", "points", "params"),
    [
        ("log(sum(exp(w)))", LOGITS, {}),
        ("log(1 + sum(exp(w)))", LOGITS, {}),
        ("log(sum(q*exp(w/t)))*t", LOGITS[:-1], {"q": np.array([0.2, 0.3, 0.5]), "t": 0.7}),
        ("log(sum(exp(A @ w)))", LOGITS[:-1], {"A": MATRIX}),
        ("sum(log(1 + exp(-(A @ w))))", LOGITS[:-1], {"A": MATRIX}),
        ("log(exp(x) + exp(y) + exp(z))", LOGITS, {}),
        ("log(1 + exp(x) + exp(y) + exp(z))", LOGITS, {}),
        ("log(exp(x) + exp(y) + exp(z)) - x", [*LOGITS, [50, 0, 1]], {}),
        ("cosh(x) + cosh(y) + cosh(z) - 3", VECTORS[:3], {}),
        *(("sum(abs(w)^p)^(2/p)/(2*(p - 1))", VECTORS, {"p": p}) for p in (1.1, 11)),
        ("sum(abs(A @ w)^p)^(2/p)", VECTORS, {"A": MATRIX, "p": 3}),
        ("sum(abs(w)^3)^(2/3)", VECTORS, {}),
        ("(abs(x)^p + abs(y)^p + abs(z)^p)^(2/p)", VECTORS, {"p": 7}),
        ("sqrt(x^2 + 2*y^2 + z^2)", VECTORS, {}),
        ("sqrt(1 + dot(w, w))", VECTORS, {}),
        ("sqrt(sum((A @ w)^2))", VECTORS, {"A": MATRIX}),
        ("sum(w^4)^(1/2)", VECTORS, {}),
    ],
)
def test_several_variables(text, points, params, order):
    check(text, points, order, **params)


@pytest.mark.parametrize(
    ("text", "point", "order", "limit", "params"),
    [
        ("w*log(w) - w", 0, 0, 0, {}),
        ("w*(log(w) - 1)", 0, 0, 0, {}),
        ("w^2*log(w)^2", 0, 1, 0, {}),
        ("w*log(w/q)", 0, 0, 0, {"q": 2}),
        ("w*log(w) + (1 - w)*log(1 - w)", 1, 0, 0, {}),
        ("w*log(w) - (1 + w)*log(1 + w)", 0, 0, 0, {}),
        ("w - y*log(w)", 0, 0, 0, {"y": 0}),
        ("sum(w*log(w))", [0, 1], 0, 0, {}),
        ("w/abs(w)", 0, 0, 0, {}),
        ("w*abs(w)^(p - 2)", 0, 0, 0, {"p": 1.5}),
        ("(w - 2 + sqrt(w^2 + 4))/(2*w)", 0, 0, 0.5, {}),
        ("sqrt(x^2 + y^2)", [0, 0], 1, 0, {}),
        ("sqrt(dot(w, w))", [0, 0], 1, 0, {}),
        *(("sum(abs(w)^p)^(2/p)", [0, 0], order, 0, {"p": p}) for p in (1.5, 3) for order in (0, 1)),
        ("(abs(x)^3 + abs(y)^3)^(2/3)", [0, 0], 1, 0, {}),
    ],
)
def test_removable_singularities(text, point, order, limit, params):
    assert (compiled(text, [point], order, **params)[-1] == limit).all()


@pytest.mark.parametrize("text", ["w*log(w)", "log(1 + w)", "log(w) - log(1 - w)", "sqrt(1 + w) - 1", "log(1 - w^2)"])
def test_outside_the_domain_is_nan(text):
    assert np.isnan(compiled(text, [-2, np.nan])[-1]).all()


@pytest.mark.parametrize(
    "text", ["(1 - x)^2 + 100*(y - x^2)^2", "exp(x) + log(y)", "x*y - sin(x)/y", "(x + y + z)^y - x"]
)
def test_simple_expressions_stay_as_they_are(text):
    expression = read(text)[0].expression
    assert stabilize(expression) == expression


def random_expression(rng, leaves, depth):
    if depth == 0:
        return rng.choice(leaves)
    u, v = random_expression(rng, leaves, depth - 1), random_expression(rng, leaves, rng.randrange(depth))
    c, p = sp.Rational(rng.choice([1, 1, 1, 2, 3, -1]), rng.choice([1, 1, 1, 2, 5])), leaves[-1]
    exp, log, sqrt = sp.exp, sp.log, sp.sqrt
    forms = [
        *(lambda: u + c * v, lambda: u * v, lambda: c * (u - 1), lambda: u / (c + v), lambda: c - u**2),
        *(lambda: exp(u) - c, lambda: exp(c * u) / (1 + exp(u)), lambda: log(c + exp(u)) - v * u),
        *(lambda: log(exp(u) + c * exp(v)), lambda: (exp(u) - v) / (exp(u) + exp(v)), lambda: v / (1 - exp(u))),
        *(lambda: sqrt(u**2 + v**2) - c * u, lambda: u * log(u / v), lambda: log(1 + u) - c * log(c - u)),
        *(lambda: u**p - c * u, lambda: (u**2 + v**4) ** p * u, lambda: sp.cosh(u) - c, lambda: log(sp.cosh(u))),
        *(lambda: 1 / (1 + u) - c / u, lambda: sp.tanh(u) ** 2 - c, lambda: (1 + u) ** p - 1),
    ]
    return rng.choice(forms)()


@pytest.mark.parametrize("seed", range(3))
def test_random_expressions_keep_their_value(seed):
    rng, compared = random.Random(seed), 0
    x, y, _ = leaves = sp.symbols("x y p", real=True)
    rows = np.array([[0.3, 0.6, 1.7], [-0.7, 1.3, 2.0], [1.9, 0.2, 0.4], [-1.3, 2.1, -3.0]])
    for _ in range(12):
        expression = random_expression(rng, leaves, rng.choice([1, 2, 2]))
        if expression.has(sp.zoo, sp.nan, sp.I):
            continue
        plain = [expression, calculus.partial(expression, x)]
        got = run_compiled([stabilize(e, frozenset([y])) for e in plain], {}, (leaves, rows))
        values = dict(zip(leaves, rows.T, strict=True))
        truth = np.column_stack([evaluate_precisely(e, values).astype(float) for e in plain])
        defined = np.abs(truth) < 1e20
        np.testing.assert_allclose(got[defined], truth[defined], 1e-11, 1e-13, err_msg=str(expression))
        compared += defined.sum()
    assert compared > 40
