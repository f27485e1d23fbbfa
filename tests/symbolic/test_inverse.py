"""Derived inverses, against differences of the potential itself in high precision."""

import random

import numpy as np
import pytest
import sympy as sp
from precise import evaluate_precisely

from flowopt.symbolic.derivation import derive
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.reading.reader import read

PARAMETERS = {"a": 0.7, "b": 2.5, "p": 1.5, "q": 0.4, "c": np.array([0.5, 3.0])}

ONE_VARIABLE = """
    w*log(w) - w;  w*log(w/a);  -log(w);  w*log(w) + (1 - w)*log(1 - w);  w*log(w) - (1 + w)*log(1 + w);
    -sqrt(1 - w^2);  w*asinh(w/b) - sqrt(w^2 + b^2);  (w^p - p*w)/(p*(p - 1));  (w^q - q*w)/(q*(q - 1));
    abs(w)^p/p;  1/w;  -sqrt(w);  w^2/2 + w^4/4;  cosh(w);  exp(w);  log(1 + exp(w));  log(cosh(w));
    sqrt(1 + w^2);  w^2/2 - log(w);  -log(1 - w^2);  -log(w) - log(1 - w);  -log(cos(w));  -log(sin(w));
    w^2/2 + w*log(w);  w*log(w) - log(w);  exp(w) + w^2/2;  a*w^2 + b*abs(w);  -log(w - a) - log(b - w);
    3*w^2.3712345678901234;  abs(2*w - 1)^1.2345678;  w^4/4 + w^3/3 + w^2;  w^1.5 + w^2;
    w^2/2 + abs(w - 1) + abs(w + 2);  max(w^2, 2*w^2 - 1);  abs(w) - log(1 + abs(w));  a*exp(w) + b*exp(-w)
"""
COUPLED = """
    x^2 + x*y + y^2;  a*x^2 + x*y + b*y^2 + x;  (abs(x)^p + abs(y)^p)^(2/p);  log(1 + exp(x) + exp(y));
    (x^2 + y^2)^2/4 + (x^2 + y^2)/2;  x*log(x) + y*log(y) + (1 - x - y)*log(1 - x - y);  -log(1 - x^2 - y^2);
    -x^2/(4*y) - log(-2*y)/2;  exp(x + y) + (x - y)^2;  sqrt(x^2 + y^2) + x^2 + y^2;  -log(x*y - z^2)
"""
VECTOR = """
    sum(w^2)/2;  sum(abs(w)^p)^(2/p)/(2*(p - 1));  sum(w*log(w/c));  -sum(log(w));  -sum(sqrt(1 - w^2));
    sum(w*log(w) + (1 - w)*log(1 - w));  sum(w*asinh(w/c) - sqrt(w^2 + c^2));  sum(w^q - q*w)/(q*(q - 1));
    dot(w, w)^2/4 + dot(w, w)/2;  log(1 + sum(exp(w)));  -log(1 - dot(w, w));  sqrt(1 + dot(w, w));
    sum(w*log(w)) + (1 - sum(w))*log(1 - sum(w));  sum(w^2/2 + c*abs(w));  dot(w, w) + dot(c, w)^2
"""


def derived(text):
    words = set("".join(letter if letter.isalpha() else " " for letter in text).split())
    formula, values = read(text, params={name: PARAMETERS[name] for name in words & PARAMETERS.keys()})
    return derive(formula, values), Chart(formula.variables, values, 2)


def primal(derivation, chart, theta):
    """What a kernel gives: NaN unless the conditions hold and the result is in the domain."""
    theta, inverse = np.atleast_1d(np.array(theta, dtype=float)), derivation.inverse
    values = chart.values | chart.bind(theta, derivation.dual_variables)
    w = np.ravel([evaluate(expression, values) for expression in inverse.expressions])
    margins = [evaluate(condition, values) for condition in inverse.conditions]
    margins.append(chart.table(derivation.domain.conditions, w[None]))
    return w if np.isfinite(w).all() and all(np.all(m >= 0) for m in margins) else np.full_like(w, np.nan)


def check_against_differences(derivation, chart):
    rng = np.random.default_rng(1)
    points = rng.normal(size=(400, chart.dimension)) * 10 ** rng.uniform(-1.5, 0.7, (400, 1))
    points = points[chart.satisfies(derivation.domain.conditions, points)][:6]
    assert len(points) == 6
    h = evaluate_precisely(sp.Rational(1, 10**30), {}, 90)

    def at(expression, rows, symbols=()):
        return evaluate_precisely(expression, chart.values | chart.bind(rows, symbols), 90)

    potential, duals = derivation.formula.expression, derivation.dual_variables
    steps = np.eye(chart.dimension).astype(object) * h
    theta = np.column_stack([(at(potential, points + s) - at(potential, points - s)) / (2 * h) for s in steps])
    back = np.column_stack([at(expression, theta, duals) for expression in derivation.shown_inverse])
    assert np.all(abs(back - points) <= 1e-20 * abs(points))
    conjugate = (theta * points).sum(axis=1) - at(potential, points)
    assert np.all(abs(at(derivation.shown_conjugate, theta, duals) - conjugate) <= 1e-20 * (1 + abs(conjugate)))


@pytest.mark.parametrize("text", [t.strip() for group in (ONE_VARIABLE, COUPLED, VECTOR) for t in group.split(";")])
def test_closed_forms(text):
    derivation, chart = derived(text)
    assert derivation.inverse is not None
    check_against_differences(derivation, chart)


def test_a_closed_form_that_overflows_before_its_result_is_only_shown():
    derivation, chart = derived("exp((w - 1)^2)")
    assert derivation.inverse is None
    check_against_differences(derivation, chart)


def test_random_scalings_and_shifts():
    rng = random.Random(0)
    atoms = [text.strip() for text in ONE_VARIABLE.split(";")[:22]]
    for _ in range(20):
        scale, stretch, shift, tilt = (round(rng.uniform(0.2, 0.9), rng.choice([1, 15])) for _ in range(4))
        atom = rng.choice(atoms).replace("w", f"({rng.choice('+-')}{stretch}*w + {shift})")
        check_against_differences(*derived(f"{scale}*({atom}) + {tilt}*w"))


@pytest.mark.parametrize(
    ("text", "theta", "w"),
    [
        ("w^2.37/2.37", 2, 1.65855517542987),
        ("w^4/4", -8, -2),
        ("w^4/4 + w^2/2", -10, -2),
        ("w^4/4 + w^2/2", 1e-12, 1e-12),
        ("w^4/4 + w^3/3 + w^2", 2e-30, 1e-30),
        ("abs(w)^1.5/1.5", -2, -4),
        ("abs(w)^3/3 + w^2/2", -6, -2),
        ("w*log(w) - w + w^2/2", 1000, 993.099169472389),
        ("w*log(w) + (1 - w)*log(1 - w)", 800, 1),
        ("cosh(w)", 1e-12, 1e-12),
        ("exp(w) + exp(-w)", 2e-12, 1e-12),
        ("exp(w) + w^2/2", -1000, -1000),
        ("-log(1 - w^2)", 0, 0),
        ("-log(w) - log(1 - w)", 0, 0.5),
        ("-log(sin(w))", 0, np.pi / 2),
        ("(w - 1e9)^4", 4, 1e9 + 1),
        ("w^2/2 + abs(w)", 0.5, 0),
        ("w^2/2 + abs(w)", 3, 2),
        ("w^2/2 + abs(w - 1) + abs(w + 2)", -3, -2),
        ("Piecewise((w^2/2, w < 1), (w*log(w) + 1/2, True))", 1.5, np.exp(0.5)),
        ("sqrt(dot(w, w)) + dot(w, w)/2", [0.3, -0.4], [0, 0]),
        ("sqrt(dot(w, w)) + dot(w, w)/2", [3, -4], [2.4, -3.2]),
    ],
)
def test_values(text, theta, w):
    np.testing.assert_allclose(primal(*derived(text), theta), w, rtol=1e-13)


@pytest.mark.parametrize(
    ("text", "theta"),
    [
        ("sqrt(1 + w^2)", 1.2),
        ("-sqrt(w)", 1),
        ("-log(w)", 1),
        ("1/w", 1),
        ("w*atan(w) - log(1 + w^2)/2", 3.5),
        ("w*asin(w) + sqrt(1 - w^2)", 7),
        ("(w^p - p*w)/(p*(p - 1))", -3),
        ("abs(w) - log(1 + abs(w))", -2),
        ("w^1.5 + w^2", -0.1),
        ("log(1 + sum(exp(w)))", [0.6, 0.6]),
        ("-x^2/(4*y) - log(-2*y)/2", [1, 0.5]),
    ],
)
def test_outside_the_range_is_caught(text, theta):
    assert np.isnan(primal(*derived(text), theta)).all()


@pytest.mark.parametrize("text", ["-log(w)", "1/w", "-sqrt(1 - w^2)", "sqrt(1 + w^2)", "-log(1 - dot(w, w))"])
def test_no_needless_conditions(text):
    assert derived(text)[0].inverse.conditions == ()


@pytest.mark.parametrize(
    "text", ["w^6 + w^2", "cosh(w) + w^2/2", "w^2.37 + w^1.5", "w^1000 + w^2", "-log(x) - log(y) - log(1 - x - y)"]
)
def test_no_closed_form(text):
    derivation, _ = derived(text)
    assert (derivation.inverse, derivation.conjugate, derivation.shown_inverse) == (None, None, None)


def test_a_form_that_cancels_is_shown_but_not_compiled():
    derivation, chart = derived("1/w + 1/w^2")
    assert derivation.inverse is None
    assert derivation.conjugate is None
    check_against_differences(derivation, chart)
