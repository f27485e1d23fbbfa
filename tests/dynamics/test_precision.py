"""Runs keep their accuracy at any scale, and where theta reaches the end of its range."""

import mpmath
import numpy as np
import pytest
from compiled import WITHOUT_TAYLOR
from scipy.integrate import solve_ivp
from scipy.optimize import brentq
from scipy.special import expit, softmax

import flowopt as fo

METHODS = ["auto", "compiled", WITHOUT_TAYLOR, "RK45", "Radau"]
EUCLID, ENTROPY = fo.potentials.euclidean(), fo.potentials.entropy()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("potential", "objective", "w0", "t", "end"),
    [
        ("log(1 + exp(x))", "-sigmoid(x)", [0], 60, [60]),
        ("log(1 + exp(x))", "sigmoid(x)", [50], 20, [30]),
        ("log(cosh(x)) + y*log(y)", "tanh(x) + y", [0, 1], 40, [-40, np.exp(-40)]),
        ("sqrt(1 + x^2)", "-x/sqrt(1 + x^2)", [0], 1e6, [1e6]),
        ("exp(x) + x", "exp(x)", [0], 50, [-50]),
        ("log(1 + exp(x))", "(x - 45)^2/2", [0], 1, [45]),
        ("exp(x)", "-x^2/2", [1e-20], 10, [1e-20 * np.exp(10)]),
    ],
)
def test_a_flow_goes_on_where_theta_rounds_to_the_end_of_its_range(potential, objective, w0, t, end, method):
    flow = fo.flow(fo.Problem(potential, objective), w0, t, method=method)
    np.testing.assert_allclose(flow.final, end, rtol=1e-8, atol=1e-12 * np.abs(w0).max())
    np.testing.assert_allclose(flow([t])[0], end, rtol=1e-8, atol=1e-12 * np.abs(w0).max())


@pytest.mark.parametrize("save", ["all", "last"])
def test_natural_gradient_ends_where_a_coupled_hessian_is_rounding(save):
    arms = fo.Problem("log(1 + exp(x) + exp(y))", "-(exp(x) + exp(y)/2)/(1 + exp(x) + exp(y))")
    np.testing.assert_allclose(fo.natural_gradient(arms, [0, 0], 0.01, t=18, save=save).final, [18, 9], rtol=1e-8)
    with pytest.warns(fo.RunWarning, match="precision of float64"):
        run = fo.natural_gradient(arms, [0, 0], 0.01, t=60, save=save)
    is_kept = np.isfinite(run.w[:, 0])
    np.testing.assert_allclose(run.w[is_kept], np.outer(run.t[is_kept], [1, 0.5]), rtol=1e-6)


def test_a_batch_in_which_some_thetas_saturate():
    w0 = np.linspace(-70, 45, 24)[:, None]
    flow = fo.flow(fo.Problem("log(1 + exp(x))", "-sigmoid(x)"), w0, [10, 60])
    np.testing.assert_allclose(flow.w[..., 0], w0 + np.array([10, 60]), atol=1e-7)
    np.testing.assert_allclose(flow.dual, expit(flow.w), rtol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_theta_may_be_coarse_in_passing(method):
    # theta = 1 + x^3 falls at the rate 1.
    assert fo.flow(fo.Problem("x^4/4 + x", "x"), 1, 9, method=method).final == pytest.approx(-2, rel=1e-8)


@pytest.mark.parametrize(("step", "steps"), [(0.01, 6000), (0.5, 80)])
@pytest.mark.parametrize("save", ["all", "last"])
def test_mirror_descent_goes_on_where_theta_rounds_to_the_end_of_its_range(step, steps, save):
    with mpmath.workdps(60):
        theta = mpmath.mpf(1) / 2
        for _ in range(steps):
            theta += step * theta * (1 - theta)
        exact = float(mpmath.log(theta / (1 - theta)))
    problem = fo.Problem("log(1 + exp(x))", "-sigmoid(x)")
    run = fo.mirror_descent(problem, [[0], [-200]], step, steps=steps, save=save)
    assert run.final[0] == pytest.approx(exact, rel=1e-9)
    assert run.final[1] == pytest.approx(-200 + steps * np.log1p(step), rel=1e-9)


@pytest.mark.parametrize("runs", [1, 300])
def test_a_batch_in_which_every_run_saturates(runs):
    starts = np.zeros((runs, 1))
    run = fo.mirror_descent(fo.Problem("log(1 + exp(x))", "-sigmoid(x)"), starts, 0.5, t=60)
    with mpmath.workdps(60):
        theta = mpmath.mpf(1) / 2
        for _ in range(120):
            theta += theta * (1 - theta) / 2
        np.testing.assert_allclose(run.final, float(mpmath.log(theta / (1 - theta))), rtol=1e-9)
    with pytest.warns(fo.RunWarning):
        run = fo.mirror_descent(fo.Problem("log(1 + exp(x))", "-x"), starts, 0.2, steps=3)
    np.testing.assert_allclose(run.w[-1, :, 0], [0, np.log(7 / 3), np.log(9), np.nan], atol=1e-14)
    assert (run.status == "left_domain").all()


@pytest.mark.parametrize("scheme", ["mirror_prox", "heun_dual", "proximal_point"])
def test_other_schemes_say_that_theta_cannot_be_held(scheme):
    with pytest.warns(fo.RunWarning, match="precision"):
        run = fo.run(fo.Problem("log(1 + exp(x))", "-sigmoid(x)"), scheme, 0, 0.1, t=60)
    assert run.status == "imprecise"
    assert 10 < run.stopped_at < 30
    assert np.isnan(run.final) and np.isfinite(run.w[: run.steps + 1]).all()


@pytest.mark.parametrize("method", [*METHODS, "BDF"])
@pytest.mark.parametrize(("size", "other"), [(1e-20, 0.0), (1e-60, 1.0)])
def test_a_start_far_below_atol(size, other, method):
    problem, t = fo.Problem(EUCLID, "(u^2 - 1)^2/4 + v^2/2"), -np.log(size)
    flow = fo.flow(problem, [size, other], t, method=method)
    exact = 1 / np.sqrt(1 + np.exp(2 * (t - flow.t)))
    np.testing.assert_allclose(flow.w[:, 0], exact, rtol=1e-7)
    np.testing.assert_allclose(flow(flow.t[::9])[:, 0], exact[::9], rtol=1e-7)


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR])
def test_a_zero_that_is_gently_pulled_beside_a_large_coordinate(method):
    flow = fo.flow(fo.Problem(EUCLID, "(u^2 - 1)^2/4 - 1e-20*u + (v - 1)^2"), [0, 3], np.log(1e20), method=method)
    np.testing.assert_allclose(flow.final, [0.5**0.5, 1], rtol=1e-7)


def test_a_zero_that_only_rounding_moves_costs_no_steps():
    problem = fo.Problem(EUCLID, "x^2 + x*(3*y - z) + (3*y - 2)^2 + 9*(z - 2)^2")
    assert fo.flow(problem, [0, 0.1, 0.3], 10).steps < 2 * fo.flow(problem, [1, 0.1, 0.3], 10).steps


def test_a_users_own_atol_is_obeyed():
    problem = fo.Problem(EUCLID, "(u^2 - 1)^2/4")
    assert (
        fo.flow(problem, 1e-20, 20, method="compiled", atol=1e-3).steps
        < fo.flow(problem, 1e-20, 20, method="compiled").steps / 4
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_coordinate_that_decays_far_below_atol_grows_back(method):
    # x' = 1 + y^2/2 and y' = (x - 12) y, so y falls to exp(-72) on its way.
    exact = solve_ivp(lambda _, s: [1 + np.exp(2 * s[1]) / 2, s[0] - 12], (0, 23), [0, -1], rtol=1e-13, atol=1e-14).y
    flow = fo.flow(fo.Problem(EUCLID, "-x - (x - 12)*y^2/2"), [0, np.exp(-1)], 23, method=method)
    np.testing.assert_allclose(flow.final, [exact[0, -1], np.exp(exact[1, -1])], rtol=1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_a_flow_does_not_depend_on_its_units_or_its_origin(seed):
    rng = np.random.default_rng(seed)
    u, v = "((x - c)/s)", "((y - c)/s)"
    problem = fo.Problem(
        "(x^2 + y^2)/(2*s^2)", f"({u}^2 - 1)^2/4 + ({v} - {u})^2 + exp(-9*({v} - 0.5)^2)/9", params={"c": 0, "s": 1}
    )
    w0, s = rng.uniform(-2, 2, 2) * (seed > 0), 10 ** rng.uniform(-30, 30)
    c = s * 10 ** rng.uniform(0, 6) * (seed % 2)
    for method in ("auto", "compiled"):
        plain = fo.flow(problem, w0, [0.3, 3], method=method).w
        moved = fo.flow(problem.with_params(c=c, s=s), c + s * w0, [0.3, 3], method=method).w
        np.testing.assert_allclose((moved - c) / s, plain, atol=1e-6)


def test_a_batch_is_within_the_default_tolerance():
    problem = fo.Problem("x*asinh(x) - sqrt(1 + x^2) + y*log(y)", "log(1 + exp(-x*y)) + (x - y)^2 + x^4/4")
    w0 = np.random.default_rng(0).uniform(0.3, 2, (2000, 2))

    def field(_, w):
        x, y = w.reshape(2, -1)
        s = expit(-x * y)
        return np.append(np.hypot(1, x) * (y * s - 2 * (x - y) - x**3), y * (x * s + 2 * (x - y)))

    exact = solve_ivp(field, (0, 5), w0.T.ravel(), "DOP853", rtol=1e-13, atol=1e-15, t_eval=[5]).y.reshape(2, -1).T
    np.testing.assert_allclose(fo.flow(problem, w0, 5, save="last").final, exact, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n", "costs", "t"), [(3, [4, 1, 3, 2, 0, 5, 3, 2, 2], 200), (4, np.arange(16) ** 2 % 7, 90)])
def test_weights_vanish_under_several_equalities(n, costs, t, method):
    sums = fo.Affine(np.vstack([np.kron(np.eye(n), np.ones(n)), np.kron(np.ones(n), np.eye(n))]), 1)
    problem = fo.Problem(ENTROPY, fo.Objective("dot(c, w)", params={"c": np.array(costs, float)}), sums)
    w0 = np.full(n * n, 1 / n)
    step = fo.mirror_descent(problem, w0, t, steps=1).final
    np.testing.assert_allclose(fo.flow(problem, w0, t, method=method).final, step, atol=1e-9)


def test_the_rounding_of_vanishing_weights_does_not_stall_a_flow():
    sums = fo.Affine(np.vstack([np.kron(np.eye(6), np.ones(6)), np.kron(np.ones(6), np.eye(6))]), 1)
    costs = np.random.default_rng(3).integers(0, 100, 36) / 7 + np.random.default_rng(3).random(36)
    problem, w0 = fo.Problem(ENTROPY, fo.Objective("dot(c, w)", params={"c": costs}), sums), np.full(36, 1 / 6)
    step = fo.mirror_descent(problem, w0, 30, steps=1).final
    np.testing.assert_allclose(fo.flow(problem, w0, 30, max_steps=2000).final, step, atol=1e-9)


def test_multipliers_do_not_pile_up_in_theta():
    sums = fo.Affine([[1, 1, 1], [0, 1, 2]], [1, 1])
    problem = fo.Problem(ENTROPY, "x*log(x) + y*log(y) + z*log(z) + 50*y + 100*z", sums)
    np.testing.assert_allclose(fo.flow(problem, [0.1, 0.8, 0.1], 1e12).final, 1 / 3, rtol=1e-9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("goal", "t", "end"), [([1, 1], 50, [0.5, 0.5]), ([3, 2.8], 400, [0.6, 0.4]), ([1, 1.2], np.inf, [0.4, 0.6])]
)
def test_a_flow_converges_to_a_coupled_edge(goal, t, end, method):
    potential = "x*log(x) + y*log(y) + (1 - x - y)*log(1 - x - y) + (x^2 + y^2)/2"
    problem = fo.Problem(potential, "(x - a)^2 + (y - b)^2", params=dict(zip("ab", goal, strict=True)))
    np.testing.assert_allclose(fo.flow(problem, [0.2, 0.3], t, method=method).final, end, atol=1e-7)


@pytest.mark.parametrize(("high", "end"), [(0.9, [0.65, 0.35]), ([0.9, 0.32], [0.68, 0.32])])
def test_mirror_descent_converges_to_a_coupled_edge_in_a_box(high, end):
    potential = "x*log(x) + y*log(y) + (1 - x - y)*log(1 - x - y) + (x^2 + y^2)/2"
    problem = fo.Problem(potential, "(x - 1)^2 + (y - 0.7)^2", fo.Box(0.01, high))
    np.testing.assert_allclose(fo.mirror_descent(problem, [0.2, 0.3], 0.2, t=120).final, end, atol=1e-9)


def test_a_run_comes_back_from_a_coupled_edge():
    psi = fo.Potential("sum(w*log(w)) + (1 - sum(w))*log(1 - sum(w)) + sum(w^2)/2")
    gradients = iter([[-90.0, -89, -90], [90.0, 89, 90]])
    objective = fo.Objective.from_functions(np.sum, lambda w: np.array(next(gradients)))
    run = fo.mirror_descent(fo.Problem(psi, objective), [0.2, 0.2, 0.2], 1, steps=2)
    a = brentq(lambda a: np.log(a / (1 - 2 * a)) + 3 * a - 2, 0.3, 0.49)
    np.testing.assert_allclose(run.w[1:], [[a, 1 - 2 * a, a], [0.2] * 3], atol=1e-9)


REPLICATOR = [[0, 3, 1], [3, 0, 2], [1, 2, 0]]


@pytest.mark.parametrize("method", METHODS)
def test_a_flow_stays_on_an_invariant_face(method):
    problem = fo.Problem(ENTROPY, fo.Objective("-(w @ A @ w)/2", params={"A": REPLICATOR}), fo.Simplex())
    (x,) = solve_ivp(lambda _, x: 3 * x * (1 - x) * (1 - 2 * x), (0, 2), [0.9], rtol=1e-12, atol=1e-14).y[:, -1]
    flow = fo.flow(problem, [0.9, 0.1, 0], 2, method=method)
    np.testing.assert_allclose(flow.final, [x, 1 - x, 0], rtol=1e-8)
    assert flow.dual[-1, 2] == -np.inf
    np.testing.assert_allclose(fo.flow(problem, [0.9, 0.1, 0], np.inf, method=method).final, [0.5, 0.5, 0], 1e-7)
    both_ends = fo.Problem(fo.potentials.fermi_dirac(), "x - y + z")
    np.testing.assert_allclose(fo.flow(both_ends, [1, 0, 0.5], 2, method=method).final, [1, 0, expit(-2)], rtol=1e-8)


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR])
@pytest.mark.parametrize(
    ("potential", "objective", "rest"),
    [("sum(w*log(w) + w^2)", "sum((w - 1)^2)", 1), (ENTROPY, "x*log(x) + y*log(y)", np.exp(-1))],
)
def test_a_face_holds_a_flow_for_ever(potential, objective, rest, method):
    flow = fo.flow(fo.Problem(potential, objective), [0, 0.5], np.inf, method=method)
    np.testing.assert_allclose(flow.final, [0, rest], rtol=1e-8)


def test_schemes_stay_on_an_invariant_face():
    problem, w0 = fo.Problem(ENTROPY, "x + 2*y - 9*z", fo.Simplex()), [0.5, 0.5, 0]
    for scheme in ("mirror_descent", "mirror_prox", "proximal_point", "rk4_dual"):
        np.testing.assert_allclose(fo.run(problem, scheme, w0, 0.1, t=1).final, [*softmax([1, 0]), 0], atol=1e-12)
    np.testing.assert_allclose(fo.natural_gradient(problem, w0, 0.2, steps=1).final, [0.55, 0.45, 0])
    study = fo.compare(fo.Problem(ENTROPY, "(x - 1)^2 + x*y + (y - 1)^2"), [0.2, 0], 2)
    assert study.order == pytest.approx({"mirror_descent": 1, "natural_gradient": 1}, abs=0.1)


def test_a_start_on_a_face_in_several_coordinates_is_refused():
    with pytest.raises(fo.DomainError, match="edge"):
        fo.flow(fo.Problem("x*log(x) + y*log(y) + (1 - x - y)*log(1 - x - y)", "x"), [0.5, 0.5], 1)


@pytest.mark.parametrize("scheme", ["mirror_descent", "natural_gradient"])
def test_periods_double_on_an_invariant_face(scheme):
    # Both maps have the multiplier 1 - 2 step at x = 1.
    diagram = fo.bifurcation(fo.Problem(ENTROPY, "(x - 1)^2 + (y - 1)^2 + x*y"), scheme, [0.2, 0], [0.5, 1.1])
    assert diagram.period.tolist() == [1, 2]
    np.testing.assert_allclose(diagram.doublings, [1], rtol=1e-6)


def test_a_comparison_loosens_a_reference_that_rounding_stops():
    policy = fo.Problem("log(1 + exp(x) + exp(y))", "-(exp(x) + exp(y)/2)/(1 + exp(x) + exp(y))")
    assert fo.compare(policy, [0, 0], 17).order["mirror_descent"] == pytest.approx(1, abs=0.1)
