"""Reading domains off formulas, and sampling them."""

import numpy as np
import pytest
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.domains.domain import read_domain
from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.domains.sampling import sample_points
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.reading.reader import read


def domain_of(source, narrow=None, **options):
    return read_domain(*read(source, **options), narrow)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("log(x) + log(y) + log(1 - y)", "x > 0, 0 < y < 1"),
        ("sqrt(1 - x^2)", "-1 <= x <= 1"),
        ("sqrt(x) + log(x) + log(1 + x)", "x > 0"),
        ("log(log(x))", "x > 1"),
        ("log(1 - exp(x))", "x < 0"),
        ("log(x - x^2)", "0 < x < 1"),
        ("atanh(x/2) + acosh(y)", "-2 < x < 2, y >= 1"),
        ("log(1 - x - y)", "x + y < 1"),
        ("log(x - 1e-30)", "x > 1.0e-30"),
        ("x^x", "x > 0"),
        ("Piecewise((log(x), x < 1), (sqrt(x - 1), True))", "x > 0"),
        ("sum(log(w)) + log(1 - sum(w))", "w > 0, sum(w) < 1"),
    ],
)
def test_reads_and_shows(text, shown):
    assert str(domain_of(text)) == shown


@pytest.mark.parametrize(
    "text",
    [
        "log(1 + x^2) + log(1 + exp(x)) + log(cosh(x)) + 1/x",
        "sqrt(x^2 + y^2) + log(abs(x)) + log(x^2 + x + 1)",
        "log(x + sqrt(x^2 + 1))",
        "sum(abs(w)^1.5)^(4/3) + log(1 + sum(exp(w)))",
        "Piecewise((x^2/2, x < 1), (x*log(x) + 1/2, True))",
        "Piecewise((x, x < 1), (1, x >= 1))",
    ],
)
def test_conditions_that_always_hold_are_dropped(text):
    domain = domain_of(text)
    assert domain.conditions == ()
    assert str(domain).startswith("all of R")
    assert domain.as_sympy() is sp.true


def test_conditions_and_bounds_are_stated_in_parameters():
    formula, values = read("log(1 - a*x) + log(x + c)", params={"a": 2, "c": 3})
    (x,), (a, c) = formula.variables, sorted(formula.parameters, key=str)
    domain, flipped = read_domain(formula, values), read_domain(formula, {a: -1.0, c: 3.0})
    assert set(domain.conditions) == set(flipped.conditions) == {1 - a * x, x + c}
    assert domain.bounds(x) == (-c, 1 / a)
    assert flipped.bounds(x) == domain.with_values(flipped.values).bounds(x) == (1 / a, sp.oo)
    assert domain.as_sympy() == sp.Lt(-c, x) & (x < 1 / a)


def test_parameter_exponents_data_and_assumptions():
    assert domain_of("x^n", params={"n": 2}).conditions == ()
    assert str(domain_of("log(w*z) + log(1 - w)", data={"z": [1.0, 2.0]})) == "w < 1"
    domain = domain_of(sp.Symbol("x", positive=True) ** 2)
    assert domain.bounds(domain.variables[0]) == (0, sp.oo)


def test_narrowing():
    assert str(domain_of("log(x) + y", (-1, 2))) == "0 < x < 2, -1 < y < 2"
    assert str(domain_of("x + y", {"y": (None, 0.5), "x": [-np.inf, sp.pi]})) == "x < pi, y < 1/2"


@pytest.mark.parametrize(
    ("narrow", "message"),
    [
        (3, "takes"),
        ("01", "takes"),
        ((1, 2, 3), "takes"),
        ((2, 1), "low < high"),
        ((0, np.nan), "real number"),
        (("0", 1), "real number"),
        ({"z": (0, 1)}, "not one of the variables"),
        ((-2, -1), "empty"),
    ],
)
def test_bad_narrowing(narrow, message):
    with pytest.raises(FormulaError, match=message):
        domain_of("log(x)", narrow)


def random_text(rng, depth):
    if not depth:
        return "x"
    forms = "log(U) sqrt(U) exp(U) abs(U) (U)^2 (U)^3 1/(U) (U)^(-2) asin(U) tanh(U) cosh(U) sin(U) (U)*(x-1)"
    forms += " max(U,x) min(U,1/2) x^2-(U) Piecewise((U,x>1/4),(x+1,True))"
    inner = f"{rng.choice([-2, -1, 0.5, 1])}*({random_text(rng, depth - 1)}) + {rng.integers(-1, 3)}"
    return str(rng.choice(forms.split())).replace("U", inner)


@pytest.mark.parametrize("seed", range(6))
def test_random_formulas_are_real_exactly_where_the_domain_says(seed):
    rng = np.random.default_rng(seed)
    for _ in range(15):
        text = f"log({random_text(rng, 2)} + 1/3)"
        formula, values = read(text, variables=["x"])
        (x,), grid = formula.variables, rng.uniform(-2, 2, 300)
        value = evaluate(formula.expression, {x: grid})
        for assumed in formula.assumed:
            value[~(evaluate(assumed, {x: grid}) >= 0)] = np.nan
        least, most = Ranges()(formula.expression)
        assert not np.any((value < least - 1e-12) | (value > most + 1e-12)), text
        try:
            domain = read_domain(formula, values)
        except FormulaError:
            assert np.isnan(value).all(), text
            continue
        inside = np.all([grid == grid, *(evaluate(c, {x: grid}) >= 0 for c in domain.conditions)], axis=0)
        assert np.array_equal(inside, ~np.isnan(value)), text
        low, high = map(float, domain.bounds(x))
        assert np.all((low <= grid[inside]) & (grid[inside] <= high)), text


TRIANGLE = {"A": np.array([[1.0, 0], [0, 1], [-1, -1]]), "b": np.array([10, 10, -19.9])}


@pytest.mark.parametrize(
    ("text", "params", "slack"),
    [
        ("log(x) + log(y) + log(1 - x - y)", None, lambda p: np.c_[p, 1 - p.sum(1)]),
        ("log(1 - sum(w^2))", None, lambda p: 1 - (p**2).sum(1)),
        ("log(x - 1e9) + log(1e9 + 1 - x)", None, lambda p: np.c_[p - 1e9, 1e9 + 1 - p]),
        ("log(1 - 1e4*((x - 900)^2 + (y + 50)^2))", None, lambda p: 1 - 1e4 * ((p - [900, -50]) ** 2).sum(1)),
        ("sum(log(b - A @ w))", TRIANGLE, lambda p: 10 * (TRIANGLE["b"] - p @ TRIANGLE["A"].T)),
    ],
)
def test_samples_are_inside_central_first_and_reach_the_edges(text, params, slack):
    formula, values = read(text, params=params)
    domain = read_domain(formula, values)
    points = sample_points(formula, values, domain, 60, dimension=4)
    assert len(np.unique(points, axis=0)) == 60
    assert 0 < slack(points).min() < 1e-3
    assert slack(points[:1]).min() > 0.05
    assert np.array_equal(points, sample_points(formula, values, domain, 60, dimension=4))


def test_samples_cover_signs_and_scales_where_the_value_is_finite():
    formula, values = read("x^2 + y^p", params={"p": 0.5})
    x, y = sample_points(formula, values, read_domain(formula, values), 2000).T
    assert x.min() < -1e3 and x.max() > 1e3 and abs(x).min() < 1e-3
    assert y.min() >= 0


def test_the_center_stays_near_where_a_condition_levels_off():
    formula, values = read("log(1 - exp(x) - exp(y))")
    (center,) = sample_points(formula, values, read_domain(formula, values), 1)
    assert 0.01 < np.exp(center).sum() < 0.9


def test_the_center_of_a_large_simplex():
    formula, values = read("sum(log(w)) + log(1 - sum(w))")
    (center,) = sample_points(formula, values, read_domain(formula, values), 1, dimension=100_000)
    assert center.min() > 1e-6 and 0.1 < center.sum() < 1


def test_a_named_variable_is_bounded_by_every_element_of_an_array():
    formula, values = read("x + y - sum(log(x - c)) - sum(log(c - y))", params={"c": [2.0, 3.0, 1.0]})
    assert np.array_equal(read_domain(formula, values).box(2), [[3, -np.inf], [np.inf, 1]])


@pytest.mark.parametrize(
    ("call", "low", "high"),
    [("log(x)", 0, np.inf), ("asin(x)", -1, 1), ("lambertw(x)", -1 / np.e, np.inf), ("lambertw(x, -1)", -1 / np.e, 0)],
)
def test_a_function_that_cancels_still_bounds_the_domain(call, low, high):
    domain = read_domain(*read(f"x^2 + {call} - {call}"))
    assert np.ravel(domain.box(1)) == pytest.approx([low, high])
