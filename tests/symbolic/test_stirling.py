"""Differences and ratios of gamma functions at large arguments, against the formula's own text run in mpmath."""

import random

import mpmath
import numpy as np
import pytest
from scipy.special import digamma, polygamma

import flowopt as fo

MP = mpmath.mp.clone()
MP.dps = 150
NAMES = {name: getattr(MP, name) for name in ("log", "gamma", "loggamma", "digamma", "polygamma")}
NAMES["betaln"] = lambda x, y: MP.loggamma(x) + MP.loggamma(y) - MP.loggamma(x + y)
SIZES = [0.3, 7.0, 9.99, 10.5, 40.0, 1e3, 1e6, 1e10, 1e15, 1e30]


def in_mpmath(text):
    code = compile(text.replace("^", "**"), "formula", "eval")
    return lambda *point: eval(code, NAMES | dict(zip("xy", map(MP.mpf, point), strict=False)))


def derivative(f, point, orders):
    return MP.diff(f, [*map(MP.mpf, point)], orders, h=MP.mpf(10) ** -20)


def check_on_a_line(text):
    objective, f = fo.Objective(text), in_mpmath(text)
    for x in SIZES:
        got = [np.ravel(member(x))[0] for member in (objective, objective.gradient, objective.hessian)]
        np.testing.assert_allclose(got, [float(derivative(f, [x], [n])) for n in range(3)], rtol=5e-12, err_msg=text)


@pytest.mark.parametrize(
    "text",
    [
        "betaln(x, 2.5)",
        "loggamma(2*x + 1) - 2*loggamma(x + 1)",
        "loggamma(x + 1) - x*log(x) + x",
        "digamma(x) - log(x)",
        "polygamma(1, x) - 1/x",
        "polygamma(3, x) - polygamma(3, x + 2)",
        "gamma(x + 0.75)/gamma(x)",
        "log(gamma(x)/gamma(x + 0.5))",
    ],
)
def test_values_and_derivatives(text):
    check_on_a_line(text)


@pytest.mark.parametrize("seed", range(4))
def test_random_differences(seed):
    rng = random.Random(seed)
    name, rate = rng.choice(["loggamma", "digamma"]), rng.choice([0.25, 1, 3])
    low, high = rng.randrange(8) / 4, rng.randrange(12, 40) / 4
    check_on_a_line(f"{rng.randrange(1, 9)}*({name}({rate}*x + {high}) - {name}({rate}*x + {low}))")


@pytest.mark.parametrize("text", ["betaln(x, y)", "sum(loggamma(w)) - loggamma(sum(w))"])
def test_the_dirichlet_family(text):
    psi, f = fo.Potential(text), in_mpmath("betaln(x, y)")
    points = [[1e10, 0.3], [2.7, 1e15], [1e10, 3e10], [3e10, 9e10], [1.5e10, 0.4], [0.2, 5], [20, 30]]
    for b in points:
        slopes = [derivative(f, b, orders) for orders in ([1, 0], [0, 1])]
        assert psi(b) == pytest.approx(float(f(*b)), rel=1e-13)
        np.testing.assert_allclose(psi.gradient(b), np.array(slopes, float), rtol=1e-13)
        for a in (a for a in points if a != b):
            truth = f(*a) - f(*b) - sum(slope * (MP.mpf(u) - v) for slope, u, v in zip(slopes, a, b, strict=True))
            assert psi.divergence(a, b) == pytest.approx(float(truth), rel=1e-11)


def test_the_likelihood_of_counts_that_are_hardly_overdispersed():
    counts = [0, 3, 7]
    loss = fo.Objective("loggamma(k + r) - loggamma(r)", data={"k": counts})
    # The ratio is the product of r, r + 1, ..., r + k - 1.
    factors = np.array([1e12 + j for k in counts for j in range(k)])
    assert loss(1e12) == pytest.approx(np.log(factors).sum() / 3, rel=1e-14)
    assert loss.gradient(1e12) == pytest.approx((1 / factors).sum() / 3, rel=1e-13, abs=0)


def test_sums_over_elements_meet_element_by_element():
    f = fo.Objective("sum(loggamma(w + 1)) - sum(loggamma(w))")
    assert f([1e14, 3.0]) == pytest.approx(np.log(3e14), rel=1e-14)


@pytest.mark.parametrize(
    ("text", "params"),
    [
        ("betaln(x + k, y + n - k) - betaln(x, y)", {"k": 0.25, "n": 7.5}),
        ("loggamma(sum(w)) - loggamma(sum(w + c)) + sum(loggamma(w + c)) - sum(loggamma(w))", {"c": [0.25, 7.25]}),
        ("sum(loggamma(w[:2] + c) - loggamma(w[:2])) + loggamma(sum(w)) - loggamma(sum(w) + 7.5)", {"c": [0.25, 7.25]}),
    ],
)
def test_the_beta_binomial_likelihood(text, params):
    objective, f = fo.Objective(text, params=params), in_mpmath("betaln(x + 0.25, y + 7.25) - betaln(x, y)")
    for point in ([1e12 / 7, 3e12], [1e15, 0.3], [0.7, 2.0]):
        assert objective(point) == pytest.approx(float(f(*point)), rel=1e-12)
        slopes = [float(derivative(f, point, orders)) for orders in ([1, 0], [0, 1])]
        np.testing.assert_allclose(objective.gradient(point), slopes, rtol=1e-12)


def test_the_product_rule_keeps_its_own_cancellation():
    slope = fo.Objective("x/(1 + x)*loggamma(y)").gradient([1e12, 30])[0]
    assert slope == pytest.approx(float(MP.loggamma(30)) / (1 + 1e12) ** 2, rel=1e-13, abs=0)


def test_a_sum_over_elements_is_not_mixed_with_single_elements():
    w = np.array([30.0, 500.0])
    gradient = fo.Objective("sum(loggamma(w)) - sum(w)*sum(digamma(w))").gradient(w)
    np.testing.assert_allclose(gradient, digamma(w) - digamma(w).sum() - w.sum() * polygamma(1, w), rtol=1e-13)


def test_negative_arguments_keep_their_values():
    f = fo.Objective("digamma(x + 30) - digamma(x)")
    assert f(-2.5) == pytest.approx(sum(1 / (k - 2.5) for k in range(30)), rel=1e-13)


def test_gamma_functions_that_cannot_cancel_cost_nothing_more():
    assert fo.Objective("loggamma(x) - x*log(y) + x^2").kernels.gradient.source().count("log(") == 1
