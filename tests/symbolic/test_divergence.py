"""The divergence, tidy and stable, against its definition in many digits."""

import itertools

import numpy as np
import pytest
import sympy as sp
from compiled import assert_accurate, run_compiled
from precise import evaluate_precisely

from flowopt.symbolic import calculus
from flowopt.symbolic.bregman.divergence import divergence, stable_divergence
from flowopt.symbolic.display import fresh_symbols
from flowopt.symbolic.reading.reader import read

ABOVE_ZERO = [1e-100, 1e-9, 0.3, 1.0, 7.0, 1e9, 1e100]
LINE = [-1e9, -2.0, -1e-9, 0.0, 1e-30, 0.3, 1.0, 1e5]
EXPONENTS = [-600.0, -40.0, -1.0, 0.0, 1e-9, 0.3, 30.0, 500.0]
UNIT = [1e-100, 1e-9, 0.3, 0.5, 0.9, 1 - 1e-9]
SYMMETRIC = [-0.999999, -0.3, 0.0, 1e-9, 0.6]
VECTORS = [[0.1, 0.2, 0.3], [0.5, 1e-9, 0.25], [0.01, 0.7, 0.02]]
SIGNED = [[1.0, -2.0, 0.5], [-3.0, 0.0, 1e-3], [40.0, 7.0, -20.0]]
Q = np.array([[2.0, 1, 0], [1, 3, -1], [0, -1, 2]])


def prepare(text, params):
    formula, values = read(text, params=params)
    gradient = calculus.gradient(formula.expression, formula.variables)
    return formula, values, gradient, fresh_symbols("u", formula.variables, formula.parameters)


def compiled(text, a, b, /, **params):
    formula, values, _, base = prepare(text, params)
    a, b = (np.array(x, dtype=float).reshape(len(x), -1) for x in (a, b))
    return run_compiled([stable_divergence(formula, base)], values, (formula.variables, a), (base, b))


def at(symbols, rows, formula):
    return dict(zip(symbols, [rows] if formula.is_vector else rows.T, strict=True))


def by_definition(text, a, b, /, **params):
    formula, values, gradient, _ = prepare(text, params)

    def value(expression, rows):
        return evaluate_precisely(expression, {**values, **at(formula.variables, rows, formula)}, 400)

    slopes = np.column_stack([value(g, b) for g in gradient])
    steps = np.column_stack([value(w, a) - value(w, b) for w in formula.variables])
    return value(formula.expression, a) - value(formula.expression, b) - (slopes * steps).sum(axis=1)


def check(text, points, rtol=2e-12, **params):
    """Every pair of the points, and each with neighbours down to one unit in the last place."""
    points = np.array(points).reshape(len(points), -1)
    signs = np.resize([-1, 1], points.shape[1])
    pairs = [*itertools.product(points, repeat=2), *((np.nextafter(b, signs * np.inf), b) for b in points)]
    pairs += [(b * (1 + signs * gap), b) for b in points for gap in (2**-30, 1e-4, 0.03, 0.2, 0.45)]
    a, b = map(np.array, zip(*pairs, strict=True))
    got = compiled(text, a, b, **params)
    assert not (got < 0).any()
    assert_accurate(got, by_definition(text, a, b, **params), np.hstack([a, b]), rtol)


@pytest.mark.parametrize(
    ("text", "points", "params"),
    [
        ("w^2/2 + 1e9*w + 7", LINE, {}),
        ("w^4/4 + w^2/2", LINE, {}),
        ("abs(w)^p/p", LINE, {"p": 1.5}),
        ("w^2/2 + abs(w)", LINE, {}),
        ("max(w, 0)^2 + max(w, 2*w, -w) + w^2", [-2.0, -1e-9, 0.3, 1e5], {}),
        ("sqrt(1 + w^2)", LINE, {}),
        ("sum(w*asinh(w/b) - sqrt(w^2 + b^2))", LINE, {"b": 1e-3}),
        ("w*log(w) - w", ABOVE_ZERO, {}),
        ("w*log(w/q)", ABOVE_ZERO, {"q": 0.3}),
        ("-log(w)", ABOVE_ZERO, {}),
        ("1/w", ABOVE_ZERO, {}),
        ("-sqrt(w)", ABOVE_ZERO, {}),
        ("w^w", [0.01, 0.3, 1.0, 7.0], {}),
        *(("(w^q - w)/(q - 1)", ABOVE_ZERO[1:-1], {"q": q}) for q in (0.01, 1 + 1e-9, 3)),
        ("w*log(w) - (1 + w)*log(1 + w)", ABOVE_ZERO, {}),
        ("loggamma(w)", [1e-9, 0.3, 1.0, 7.0, 1e9], {}),
        ("w*log(w) + (1 - w)*log(1 - w)", UNIT, {}),
        ("-sqrt(1 - w^2)", SYMMETRIC, {}),
        ("-log(1 - w^2)", SYMMETRIC, {}),
        ("-log(cos(w))", SYMMETRIC, {}),
        ("exp(w)", EXPONENTS, {}),
        ("cosh(w)", EXPONENTS, {}),
        ("log(1 + exp(w))", EXPONENTS, {}),
        ("log(cosh(w/2))", EXPONENTS, {}),
        ("-log(1 - exp(w))", [-40.0, -1.0, -1e-9], {}),
        ("Piecewise((w^2/2, w < 1), (w*log(w) + 1/2, True))", [-2.0, 0.3, 1.5, 1e5], {}),
        ("x*log(x) + y*log(y) + z*log(z) + (1 - x - y - z)*log(1 - x - y - z)", VECTORS, {}),
        ("x^2 + x*y + y^2 + exp(x - z)", SIGNED, {}),
        ("log(1 + exp(x) + exp(y) + exp(z))", SIGNED, {}),
        ("sum(w*log(w/q))", VECTORS, {"q": np.array([0.1, 0.2, 0.7])}),
        ("-log(1 - dot(w, w))", VECTORS, {}),
        ("-sum(log(b - A @ w))", VECTORS, {"A": Q, "b": np.full(3, 4.0)}),
        ("dot(w, A @ w)/2", SIGNED, {"A": Q}),
        ("dot(w, w)^2/4 + dot(w, w)/2", SIGNED, {}),
        ("sqrt(1 + dot(w, w))", SIGNED, {}),
        ("log(1 + sum(exp(w)))", SIGNED, {}),
        *(("sum(abs(w)^p)^(2/p)/(2*(p - 1))", SIGNED, {"p": p}) for p in (1.5, 3)),
    ],
)
def test_close_and_distant_points(text, points, params):
    check(text, points, **params)


def test_the_boundary():
    got = compiled("w*log(w) - w", [1 + 2**-30, 0, 0, 0, 1], [1, 2, 1e-300, 0, 0])
    np.testing.assert_allclose(got[:, 0], [4.3368086886e-19, 2, 1e-300, 0, np.inf], rtol=1e-10)
    got = compiled("sum(w*log(w))", [[0, 1], [0, 1]], [[0.5, 0.5], [0, 1]])
    np.testing.assert_allclose(got[:, 0], [np.log(2), 0], rtol=1e-15)


@pytest.mark.parametrize("p", [1.5, 3])
def test_the_origin_of_a_squared_norm(p):
    got = compiled("sum(abs(w)^p)^(2/p)", [[3, 0], [0, 0], [0, 0]], [[0, 0], [0, 2], [0, 0]], p=p)
    np.testing.assert_allclose(got[:, 0], [9, 4, 0], rtol=1e-14)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("w^2/2", "(-u + w)**2/2"),
        ("w*log(w) - w", "u + w*log(w/u) - w"),
        ("-log(w)", "-log(w/u) - 1 + w/u"),
        ("w*log(w) + (1 - w)*log(1 - w)", "w*log(w/u) + (1 - w)*log((1 - w)/(1 - u))"),
        ("x^2 + x*y + y^2", "(-u_x + x)**2 + (-u_x + x)*(-u_y + y) + (-u_y + y)**2"),
        ("x*log(x) + y^2", "u_x + x*log(x/u_x) - x + (-u_y + y)**2"),
        ("sum(w*log(w))", "sum(u + w*log(w/u) - w)"),
        ("dot(w, w)/2", "sum((-u + w)**2)/2"),
    ],
)
def test_the_tidy_form(text, shown):
    formula, _, gradient, base = prepare(text, {})
    assert sp.sstr(divergence(formula, gradient, base)) == shown


@pytest.mark.parametrize(
    "text",
    [
        "x^4 + exp(y) - sqrt(z)",
        "log(1 + exp(x) + exp(y)) - log(z)",
        "x*log(x) + y*log(y) + z*log(z) + (1 - x - y - z)*log(1 - x - y - z)",
        "sum(w^3)^(2/3)",
        "sum(w*log(w)) + sum(w)^2",
        "dot(w, w)^2 + 2*dot(w, w)",
    ],
)
def test_the_tidy_form_has_the_right_value(text):
    formula, values, gradient, base = prepare(text, {})
    a, b = np.array(VECTORS), np.array(VECTORS[1:] + VECTORS[:1])
    values = {**values, **at(formula.variables, a, formula), **at(base, b, formula)}
    got = evaluate_precisely(divergence(formula, gradient, base), values).astype(float)
    np.testing.assert_allclose(got, by_definition(text, a, b).astype(float), rtol=1e-14)
