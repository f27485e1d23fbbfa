"""The predicted covariance, against closed forms and against many runs."""

import numpy as np
import pytest
from scipy.linalg import solve_continuous_lyapunov

import flowopt as fo
from flowopt.dynamics.analysis.spread import predicted_covariance

RNG = np.random.default_rng(3)
X, Y = RNG.normal(size=(30, 3)), RNG.normal(size=30)
SQUARES = fo.Objective("(dot(x, w) - y)^2/2", data={"x": X, "y": Y})
W0 = np.array([0.5, 0.3, 0.2])


@pytest.mark.parametrize("rates", [(1, 2, 3), (1e-2, 1, 1e5)])
def test_estimating_a_mean_is_an_ornstein_uhlenbeck_process(rates):
    rates, times = np.array(rates), np.array([0, 1e-6, 0.3, 4])
    objective = fo.Objective("sum(c*(w - x)^2)/2", params={"c": rates}, data={"x": X})
    noise, sums = np.cov((X * rates).T, bias=True) / 4, rates + rates[:, None]
    expected = -np.expm1(-sums * times[:, None, None]) * noise / sums
    found = predicted_covariance(fo.Problem(fo.potentials.euclidean(), objective), W0, times, 4)
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-13)


def test_linear_losses_under_entropy_are_log_normal():
    problem = fo.Problem(fo.potentials.entropy(), fo.Objective("dot(x, w)", data={"x": X}))
    w = W0 * np.exp(-2 * X.mean(axis=0))
    expected = 2 * np.outer(w, w) * np.cov(X.T, bias=True)
    assert predicted_covariance(problem, W0, [2], 1)[0] == pytest.approx(expected, rel=1e-5)


METRIC = [["1 + a^2", "a", 0], ["a", "2 + b^2", 0], [0, 0, "exp(2*a)"]]
CASES = {
    "entropy": lambda: fo.Problem(fo.potentials.entropy(), SQUARES),
    "simplex": lambda: fo.Problem(fo.potentials.entropy(), SQUARES, fo.Simplex()),
    "affine": lambda: fo.Problem(fo.potentials.entropy(), SQUARES, fo.Affine([[1, -1, 2]], [0.6])),
    "metric": lambda: fo.Problem(fo.Metric(METRIC, variables="a b c"), SQUARES),
}


@pytest.mark.parametrize("case", CASES)
def test_the_measured_covariance_agrees(case):
    problem, step, repeats = CASES[case](), 0.004, 10_000
    runs = fo.natural_gradient(problem, W0, step, t=2, save=250, batch_size=2, seed=0, repeats=repeats)
    for k, predicted in enumerate(step * predicted_covariance(problem, W0, [1, 2], 2), start=1):
        standard_error = np.sqrt((np.outer(*[predicted.diagonal()] * 2) + predicted**2) / repeats)
        assert np.all(abs(np.cov(runs.w[:, k].T) - predicted) < 4 * standard_error)


def test_after_a_blow_up_there_is_no_prediction():
    problem = fo.Problem("-log(w)", fo.Objective("-x*w", data={"x": [0.5, 1.5]}))
    found = predicted_covariance(problem, 1, [0.5, 1.5], 1).ravel()
    assert found == pytest.approx([2**4 * 0.5 * 0.25, np.nan], rel=1e-5, nan_ok=True)


def test_a_stiff_regression_comes_to_its_stationary_covariance():
    x = X * [1, 30, 1000]
    residuals = x @ np.linalg.lstsq(x, Y)[0] - Y
    expected = solve_continuous_lyapunov(x.T @ x / 30, np.cov(x.T * residuals, bias=True))
    problem = fo.Problem(fo.potentials.euclidean(), SQUARES.with_data(x=x))
    assert predicted_covariance(problem, np.zeros(3), [30], 1)[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("power", "is_predicted"), [("", False), ("^2", True)])
def test_jumps_of_the_gradient_allow_no_prediction(power, is_predicted):
    objective = fo.Objective(f"max(0, x - w){power} - w", data={"x": Y})
    found = predicted_covariance(fo.Problem("w^2/2", objective), -1, [1], 1)
    assert np.isfinite(found).all() == is_predicted


def test_limits():
    problem = fo.Problem(fo.potentials.euclidean(), fo.Objective("dot(x, w)", data={"x": np.ones((2, 51))}))
    with pytest.raises(fo.TooLargeError, match="at most 50"):
        predicted_covariance(problem, np.zeros(51), [1], 1)
    with pytest.raises(ValueError, match="one start"):
        predicted_covariance(CASES["entropy"](), [W0, W0], [1], 1)
