"""Flows over infinite time end at true rest, or say why not. Kinks hold the coordinates that reach them."""

import numpy as np
import pytest
from compiled import WITHOUT_TAYLOR
from scipy.special import expi

import flowopt as fo

EUCLID = fo.potentials.euclidean()
ACKLEY = "-20*exp(-0.2*sqrt((x^2 + y^2)/2)) - exp((cos(2*pi*x) + cos(2*pi*y))/2) + 20 + E"
METHODS = ["auto", "compiled", WITHOUT_TAYLOR, "Radau"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("objective", "w0", "rest"),
    [
        ("(x - y)^2 - exp(-(x + y - 6)^2)", [0, 0.2], [3, 3]),
        ("(x - 2*y)^2 - 1/cosh(4*x + 2*y - 30)", [0.1, 0], [6, 3]),
        ("(x - y)^2 + 1e-12*(x + y - 2)^2", [0, 0.2], [1, 1]),
        ("1e12*(3*x - 4*y + 1)^2 + (4*x + 3*y - 7)^2", [5, -2], [1, 1]),
    ],
)
def test_a_slow_direction_does_not_hide_behind_a_fast_one(objective, w0, rest, method):
    flow = fo.flow(fo.Problem(EUCLID, objective), w0, np.inf, method=method)
    np.testing.assert_allclose(flow.final, rest, rtol=1e-7)


@pytest.mark.filterwarnings("ignore::flowopt.RunWarning")
@pytest.mark.parametrize("seed", range(4))
def test_a_rotated_quadratic_ends_at_its_minimizer_or_says_that_it_cannot(seed):
    rng = np.random.default_rng(seed)
    rotation, minimizer = np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.uniform(1, 2, 3)
    Q = rotation * [1, 1e-5, 1e-12] @ rotation.T
    for formula, c in (("dot(w - c, Q @ (w - c))/2", minimizer), ("dot(w, Q @ w)/2 - dot(c, w)", Q @ minimizer)):
        flow = fo.flow(fo.Problem(EUCLID, fo.Objective(formula, params={"Q": Q, "c": c})), np.zeros(3), np.inf)
        assert flow.status == "imprecise" or np.allclose(flow.final, minimizer, rtol=1e-6)


@pytest.mark.parametrize(
    ("objective", "w0"), [("(x - y)^2 - exp(-(x + y - 14)^2)", [0, 0.2]), ("-exp(-x^2) + y^2", [40, 1])]
)
def test_a_pull_that_float64_cannot_feel_is_no_rest(objective, w0):
    with pytest.warns(fo.RunWarning, match="precision"):
        assert fo.flow(fo.Problem(EUCLID, objective), w0, np.inf).status == "imprecise"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("potential", "objective", "w0", "rest", "distance"),
    [
        ("(x^2 + y^2)/2", "(x - 2)^4 + (x - 2*y)^2", [0, 3], [2, 1], 1e-5),
        ("x*log(x) + y*log(y)", "(x + y - 3)^6 + (x - 2*y)^2", [1, 3], [2, 1], 2e-3),
        ("(x^2 + y^2)/2", "x^4 - 4*x^3 + 6*x^2 - 4*x + (y - x)^2", [3, 0], [1, 1], 1e-3),
    ],
)
def test_rest_at_a_degenerate_minimum(potential, objective, w0, rest, distance, method):
    flow = fo.flow(fo.Problem(potential, objective), w0, np.inf, method=method)
    np.testing.assert_allclose(flow.final, rest, atol=distance)


@pytest.mark.parametrize("method", [*METHODS, "RK45"])
@pytest.mark.parametrize(
    ("objective", "w0", "rest"),
    [
        (ACKLEY, [0.3, 0.2], [0, 0]),
        ("sqrt((x - 1)^2 + (y - 2)^2) + 0.4*x + 0.5*y", [3, 3], [1, 2]),
        ("abs(x - 1) + (y - x)^2", [3, -1], [1, 1]),
        ("abs(x - 1) + 2*abs(y + 2)", [3, 1], [1, -2]),
        ("abs(x - 1)^1.5 + y^2", [3, 1], [1, 0]),
    ],
)
def test_rest_on_a_kink(objective, w0, rest, method):
    np.testing.assert_allclose(fo.flow(fo.Problem(EUCLID, objective), w0, np.inf, method=method).final, rest, atol=1e-8)


@pytest.mark.parametrize("method", [*METHODS, "RK45", "DOP853", "BDF"])
def test_a_kink_holds_a_coordinate_and_lets_it_go(method):
    # y = t, and x' = y - sign(x): x reaches 0 at t = 1/2, and leaves it at t = 1.
    objective = fo.Objective.from_functions(np.sum, lambda w: np.array([np.sign(w[0]) - w[1], -1]))
    t = np.linspace(0, 2, 21)
    x = np.where(t < 1, np.maximum((t - 1) ** 2 / 2 - 1 / 8, 0), (t - 1) ** 2 / 2)
    flow = fo.flow(fo.Problem(EUCLID, objective), [3 / 8, 0], t, method=method)
    np.testing.assert_allclose(flow.w, np.c_[x, t], atol=1e-8)


def test_the_lasso_rests_at_scikit_learns_solution():
    from sklearn.linear_model import Lasso

    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 6)), rng.normal(size=20)
    objective = fo.Objective("sum((X @ w - y)^2)/40 + 0.1*sum(abs(w))", params={"X": X, "y": y})
    solution = Lasso(0.1, fit_intercept=False, tol=1e-14).fit(X, y).coef_
    assert (solution == 0).any()
    np.testing.assert_allclose(fo.flow(fo.Problem(EUCLID, objective), np.ones(6), np.inf).final, solution, atol=1e-8)


@pytest.mark.parametrize("method", [*METHODS, "RK45"])
def test_a_flow_that_would_slide_along_an_oblique_kink_fails(method):
    with pytest.warns(fo.RunWarning, match="kink"):
        flow = fo.flow(fo.Problem(EUCLID, "abs(x - y) + 0.1*(x + y)"), [1, 0], 3, method=method)
    assert (flow.status, flow.stopped_at) == ("failed", pytest.approx(0.5, rel=1e-3))
    assert flow.steps < 20_000


@pytest.mark.parametrize("objective", ["exp(-x)", "1/(1 + x^2) - x", "log(1 + exp(-x))"])
def test_a_flow_with_no_rest_says_so(objective):
    with pytest.warns(fo.RunWarning, match="never comes to rest"):
        assert not fo.flow(fo.Problem("x^2/2", objective), 1, np.inf).ok


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR])
def test_a_flow_creeps_up_to_a_far_well_and_falls_in(method):
    problem = fo.Problem("x^2/2", "-exp(-(x - 8)^2)")
    flow = fo.flow(problem, [[0], [7], [20]], np.inf, method=method)
    np.testing.assert_allclose(flow.final, 8, rtol=1e-8)
    # It takes (Ei(64) - Ei(u^2))/4 to come within u of the bottom.
    t = expi(64) / 4
    np.testing.assert_allclose(fo.flow(problem, 0, [t / 1e30, 2 * t], method=method).w[:, 0], [0, 8], atol=1e-8)


@pytest.mark.parametrize("objective", ["-1/(x - 1)", "-1/(x - 1)^7", "-exp(x)"])
def test_a_flow_does_not_rush_through_a_pole_or_to_infinity(objective):
    with pytest.warns(fo.RunWarning):
        assert np.isnan(fo.flow(fo.Problem("x^2/2", objective), 2, 2).final)


def test_a_symmetry_is_no_plateau():
    flow = fo.flow(fo.Problem("sum(w^2)/2", "log(sum(exp(w))) - sum(w)/4"), [40, 41, 42, 37], np.inf)
    np.testing.assert_allclose(flow.final, 40, rtol=1e-8)


def test_a_flow_creeps_along_a_valley_to_a_far_well():
    flow = fo.flow(fo.Problem("x^2/2 + y^2/2", "(x - y)^2 - exp(-(x + y - 7)^2)"), [0, 0.2], np.inf)
    np.testing.assert_allclose(flow.final, 3.5, rtol=1e-8)
