"""Typed flows, against closed forms and SciPy."""

import pickle

import numpy as np
import pytest
from compiled import WITHOUT_TAYLOR
from scipy.integrate import solve_ivp
from scipy.optimize import brentq
from scipy.special import gamma, jv, softmax

import flowopt as fo

DAMPED = fo.Dynamics("theta' = v; v' = -r/t*v - grad(w)", state={"v": 0}, params={"r": 3}, name="damped")
FRICTION = fo.Dynamics("theta' = v; v' = -c*v - grad(w)", state={"v": 0}, params={"c": 1.5})
BOWL = fo.Problem("sum(w^2)/2", "sum(w^2)/2")
TARGET = np.array([0.5, 0.1, 0.4])
ON_SIMPLEX = fo.Problem("sum(w*log(w))", "sum((w - a)^2)*2", fo.Simplex(), params={"a": TARGET})


def bessel(t, r):
    """The solution of x'' + r/t x' + x = 0 from rest at 1."""
    order = (r - 1) / 2
    return gamma(order + 1) * (2 / t) ** order * jv(order, t)


def scipy_flow(slope, start, times):
    return solve_ivp(slope, (0, times[-1]), start, "DOP853", times, rtol=1e-13, atol=1e-14).y.T


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR, "RK45", "Radau", "BDF"])
@pytest.mark.parametrize("r", [0.1, 3, 7.5])
def test_vanishing_damping_gives_bessel_functions(r, method):
    times = np.linspace(0.01, 20, 30)
    run = fo.flow(BOWL, [1, -2], times, dynamics=DAMPED.with_params(r=r), method=method)
    np.testing.assert_allclose(run.w, np.outer(bessel(times, r), [1, -2]), atol=2e-9)
    velocity = -times / (r + 1) * bessel(times, r + 2)
    np.testing.assert_allclose(run.state["v"], np.outer(velocity, [1, -2]), atol=2e-9)


def test_the_accelerated_limit_is_damped_like_that():
    times = np.linspace(0.5, 10, 9)
    starts = np.random.default_rng(0).normal(size=(37, 1))
    run = fo.flow(fo.Problem("w^2/2", "w^2/2"), starts, times, dynamics=fo.schemes.accelerated(r=2).dynamics())
    np.testing.assert_allclose(run.w[..., 0], starts * bessel(times, 3), atol=3e-9)


def test_a_start_with_no_smooth_solution_is_refused():
    with pytest.raises(ValueError, match="no smooth solution"):
        fo.flow(BOWL, [1, 2], 1, dynamics=fo.Dynamics(str(DAMPED), state={"v": 1}, params={"r": 3}))


@pytest.mark.parametrize("starts", [[0.2, 0.5, 0.3], [[0.2, 0.5, 0.3]] * 11])
def test_momentum_on_the_simplex(starts):
    times, w0 = np.linspace(0, 6, 7), np.array([0.2, 0.5, 0.3])
    truth = scipy_flow(
        lambda _, s: np.append(s[3:], -1.5 * s[3:] - 4 * (softmax(s[:3]) - TARGET)),
        np.append(np.log(w0), [0] * 3),
        times,
    )
    run = fo.flow(ON_SIMPLEX, starts, times, dynamics=FRICTION)
    np.testing.assert_allclose(run.w - softmax(truth[:, :3], axis=1), 0, atol=1e-9)
    np.testing.assert_allclose(run.state["v"] - truth[:, 3:], 0, atol=1e-8)
    np.testing.assert_allclose(run.dual, np.log(run.w) + 1, atol=1e-12)


def test_a_velocity_is_projected_in_the_metric():
    times = np.linspace(0, 0.4, 5)

    def slope(_, w):
        free = -4 * (w - TARGET) + 0.3
        return free - w * free.sum()

    run = fo.flow(ON_SIMPLEX, [0.2, 0.5, 0.3], times, dynamics=fo.Dynamics("w' = 0.3 - grad(w)"))
    np.testing.assert_allclose(run.w, scipy_flow(slope, [0.2, 0.5, 0.3], times), atol=1e-9)


@pytest.mark.parametrize("equations", ["theta' = v; v' = -1", "w' = v; v' = -1"])
def test_a_face_holds_the_point_until_its_velocity_turns(equations):
    # The free path t - t^2/2 meets the wall at 1/2, and is let go at 1.
    problem = fo.Problem("w^2/2", "w", fo.Box(-5, 0.375))
    run = fo.flow(problem, 0, [0.25, 0.75, 2], dynamics=fo.Dynamics(equations, state={"v": 1}))
    np.testing.assert_allclose(run.w.ravel(), [0.21875, 0.375, -0.125], atol=1e-9)
    np.testing.assert_allclose(run.state["v"], [0.75, 0.25, -1], atol=1e-9)


def test_friction_comes_to_rest_and_a_clock_does_not():
    np.testing.assert_allclose(fo.flow(ON_SIMPLEX, [0.2, 0.5, 0.3], np.inf, dynamics=FRICTION).final, TARGET, atol=1e-8)
    with pytest.raises(ValueError, match="finite t"):
        fo.flow(BOWL, [1, 2], np.inf, dynamics=DAMPED)


def test_a_state_can_integrate_along_the_path():
    spent = fo.Dynamics("g = grad(w); w' = -solve(w, g); s' = dot(g, solve(w, g))", state={"s": "value(w)*0"})
    problem = fo.Problem(fo.Metric([["1 + x^2", "1/2"], ["1/2", "2"]], variables="x y"), "x^4 + (x - y)^2")
    run = fo.flow(problem, [1, -1], 3, dynamics=spent)
    np.testing.assert_allclose(run.state["s"], run.value[0] - run.value, atol=1e-8)
    with pytest.raises(ValueError, match="a Metric has none"):
        fo.flow(problem, [1, -1], 3, dynamics=FRICTION)


def test_a_sign_flow_stops_at_its_kinks():
    run = fo.flow(BOWL, [1, -2], [0.5, 1.5, 3], dynamics=fo.Dynamics("w' = -sign(grad(w))"))
    np.testing.assert_allclose(run.w, [[0.5, -1.5], [0, -0.5], [0, 0]], atol=1e-8)


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR, "RK45"])
@pytest.mark.parametrize(
    ("equations", "end"),
    [
        ("w' = exp(-(t - 50)^2)", np.sqrt(np.pi)),
        ("u = t - 30; theta' = where(0 < u < 1, 1, 0)", 1),
        ("w' = 1 - 2*exp(-(w - 20)^2)", 20 - np.sqrt(np.log(2))),
        ("w' = 1/(1 + 1e6*(t - 33)^2)", (np.arctan(27e3) + np.arctan(33e3)) / 1e3),
        ("w' = -grad(w + 10)", 20 - brentq(lambda u: 6 * u * np.exp(-(u**2)) - 1, 1, 3)),
    ],
)
def test_no_narrow_feature_is_passed_unseen(equations, end, method):
    problem = fo.Problem("w^2/2", "-w + 3*exp(-(w - 30)^2)")
    run = fo.flow(
        problem, [[0]] * (9 if method == "compiled" else 1), 60, dynamics=fo.Dynamics(equations), method=method
    )
    np.testing.assert_allclose(run.final, end, rtol=1e-8)


def test_functions_and_numerical_inverses():
    objective = fo.Objective.from_functions(lambda w: w @ w / 2, lambda w: w)
    run = fo.flow(fo.Problem("sum(w^2/2 + exp(w) + w^4)", objective), [1.0], times := np.arange(4.0), dynamics=FRICTION)
    truth = scipy_flow(lambda _, s: [s[1] / (1 + np.exp(s[0]) + 12 * s[0] ** 2), -1.5 * s[1] - s[0]], [1, 0], times)
    np.testing.assert_allclose(run.w[:, 0], truth[:, 0], atol=1e-9)


def test_a_saturating_theta_gives_way_to_the_point():
    run = fo.flow(
        fo.Problem("log(1 + exp(w))", "w"), 45.0, 1e-20, dynamics=fo.Dynamics("theta' = -c; c' = 0", state={"c": 1})
    )
    np.testing.assert_allclose(run.final, -np.log(np.exp(-45) + 1e-20), rtol=1e-8)


def test_a_run_is_followed_again_between_its_points_and_after_pickling():
    run = pickle.loads(pickle.dumps(fo.flow(BOWL, [[1], [2]], 5, dynamics=DAMPED)))[1]
    assert run.name == "damped"
    assert run.state["v"].shape == run.w.shape
    np.testing.assert_allclose(run([1.234]).ravel(), 2 * bessel(1.234, 3), atol=2e-9)


def test_compare_takes_another_flow():
    rule = "y = w + (k - 1)/(k + 2)*(w - before); before = w; w = y - step^2*grad(y)"
    nesterov = fo.Scheme(rule, state={"before": "w"}, name="fista")
    problem = fo.Problem("x^2/2 + y^2/2", "x^2 + y^4")
    with pytest.raises(ValueError, match="dynamics="):
        fo.compare(problem, [1, 1], 3, schemes=[nesterov])
    study = fo.compare(problem, [1, 1], 3, schemes=[nesterov, "mirror_descent"], dynamics=DAMPED)
    assert study.order["fista"] == pytest.approx(1, abs=0.1)
    assert study.converges["mirror_descent"] is False
    assert np.isnan(pickle.loads(pickle.dumps(study)).predicted["mirror_descent"]).all()


@pytest.mark.parametrize("given", ["theta' = -grad(w)", fo.schemes.heavy_ball()])
def test_dynamics_must_be_dynamics(given):
    with pytest.raises(TypeError, match="must be a Dynamics"):
        fo.flow(BOWL, [1], 1, dynamics=given)
