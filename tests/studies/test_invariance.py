"""Verdicts are the same in the variable u = (w - c)/s as in w."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flowopt as fo

MD, NGD = "mirror_descent", "natural_gradient"
RNG = np.random.default_rng(0)
PLACES = [{"c": 10.0**k, "s": 1.0} for k in range(3, 7)] + [
    {"c": s * 10 ** RNG.uniform(2, 6) * RNG.choice([-1, 1]), "s": s} for s in 10 ** RNG.uniform(-9, 9, 4)
]
places = pytest.mark.parametrize("place", PLACES, ids=lambda place: "{c:.0e},{s:.0e}".format(**place))
# The doublings of the logistic map r x (1 - x), less 1.
LOGISTIC = [2, 6**0.5, 2.544090360, 2.564407266]


def formula(text):
    return text.replace("u", "((w - c)/s)")


def problem(potential, objective, place, constraint=None):
    return fo.Problem(formula(potential), formula(objective), constraint, params=place)


def at(u, place):
    return place["c"] + u * place["s"]


@places
@pytest.mark.parametrize(
    ("potential", "objective", "scheme"), [("(w/s)^2/2", "u^3/3 - u^2/2", MD), ("u*log(u)", "(u - 1)^2/2", NGD)]
)
def test_the_logistic_map(potential, objective, scheme, place):
    step = [0.5, 1.999, 2.3, 2.566]
    diagram = fo.bifurcation(problem(potential, objective, place), scheme, at(0.37, place), step, steps=2000)
    assert_array_equal(diagram.period, [1, 1, 2, 16])
    assert_allclose(diagram.doublings, LOGISTIC, rtol=1e-6)
    assert_allclose(diagram.lyapunov[:3], [np.log(0.5), np.log(0.999), np.log(2.3**2 - 5) / 2], atol=1e-3)


@places
def test_a_straight_map_has_no_doubling(place):
    diagram = fo.bifurcation(problem("(w/s)^2/2", "u^2/2", place), MD, at(0.4, place), [0.5, 2.5], steps=2000)
    assert (diagram.period.tolist(), diagram.doublings.size) == ([1, 0], 0)


@pytest.mark.parametrize("place", [{"c": 0.0, "s": 1.0}, *PLACES])
def test_a_degenerate_minimum_has_the_period_one(place):
    diagram = fo.bifurcation(problem("(w/s)^2/2", "u^4/4", place), MD, at(0.5, place), [0.1, 1])
    assert_array_equal(diagram.period, [1, 1])


@places
@pytest.mark.parametrize(("scheme", "rate"), [(MD, -0.1), (NGD, np.log(0.9))])
def test_the_rate_of_fading_into_an_edge(scheme, rate, place):
    diagram = fo.bifurcation(problem("u*log(u)", "u/10", place), scheme, at(0.4, place), [1], steps=2000)
    assert (diagram.period[0], diagram.lyapunov[0]) == (1, pytest.approx(rate, abs=1e-3))


def test_doublings_that_float64_cannot_resolve_are_not_left_out_silently():
    far = problem("(w/s)^2/2", "u^3/3 - u^2/2", {"c": 1e10, "s": 1.0})
    with pytest.warns(fo.RunWarning, match="left out"):
        assert_allclose(fo.bifurcation(far, MD, 1e10 + 0.37, [1, 2.6]).doublings[:2], LOGISTIC[:2], rtol=1e-3)


@pytest.mark.parametrize("place", [*PLACES, {"c": 1e10, "s": 1.0}, {"c": 0.0, "s": 1e9}, {"c": 0.0, "s": 1e-9}])
def test_critical_steps(place):
    ricker = problem("u*log(u)", "(u - 4)^2/2", place)
    assert fo.critical_step(ricker, MD, at(4.001, place)) == pytest.approx(0.5, rel=1e-5)
    # A face holds w with a small multiplier, which leaves the milder curvature of y.
    box = fo.Box([at(0, place), 0], [at(1, place), 1])
    held = problem("(w/s)^2/2 + y^2/2", "5*(u - 1.001)^2 + (y - 0.5)^2/2", place, box)
    assert fo.critical_step(held, MD, [at(1, place), 0.5]) == pytest.approx(2)
    with pytest.raises(ValueError, match="kink"):
        fo.critical_step(problem("(w/s)^2/2", "u^2/2 + abs(u)", place), MD, at(0, place))


@pytest.mark.parametrize("place", [*PLACES[3:], {"c": -1e8, "s": 1.0}])
def test_moduli(place):
    box = fo.Box(at(0, place), at(3, place))
    objective = fo.Objective(formula("s*atan(5*(u - 1.3))"), params=place)
    assert fo.lipschitz(objective, box).value == pytest.approx(5)
    potential = fo.Potential(formula("s^2*((u - 1.3)^4 + u^2)"), params=place)
    assert fo.strong_convexity(potential, box).value == pytest.approx(2)
    assert fo.relative_smoothness(problem("u*log(u)", "exp(-u)", place)).value == pytest.approx(1 / np.e)
    if abs(place["c"]) < 1e9:
        assert fo.relative_smoothness(problem("(w/s)^2/2", "log(1 + exp(u))", place)).value == pytest.approx(0.25)


def test_a_diagram_keeps_its_own_inputs():
    w0, step = np.array([0.4]), np.array([0.5, 2.2])
    diagram = fo.bifurcation(fo.Problem("w*log(w)", "(w - 1)^2/2"), NGD, w0, step)
    w0[:], step[:] = 9, 9
    assert_allclose(diagram.lyapunov, [np.log(0.5), np.log(5 - 2.2**2) / 2], atol=1e-6)
    assert_allclose(diagram.doublings, [2])
