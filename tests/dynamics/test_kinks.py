"""Kinks in single coordinates: flows stay on them and leave them, and the proximal schemes solve them exactly."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn.linear_model import Lasso

import flowopt as fo
from flowopt.model.kinks import kinks_of

P = fo.potentials
EUCLID = P.euclidean()
METHODS = ["auto", "compiled", "RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA"]
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(20, 6)), RANDOM.normal(size=20)
LASSO = fo.Objective("sum((X @ w - y)^2)/40 + lam*sum(abs(w))", params={"X": X, "y": Y, "lam": 0.1})
COUPLED = P.mahalanobis(X.T @ X / 20 + 0.1)
SOLUTION = Lasso(0.1, fit_intercept=False, tol=1e-15).fit(X, Y).coef_


def soft(z, width):
    return np.sign(z) * np.maximum(np.abs(z) - width, 0)


@pytest.mark.parametrize("method", METHODS)
def test_the_lassos_flow_rests_at_scikit_learns_solution(method):
    assert (SOLUTION == 0).any()
    final = fo.flow(fo.Problem(EUCLID, LASSO), np.ones(6), np.inf, method=method).final
    assert_allclose(final, SOLUTION, atol=1e-9)
    assert_array_equal(final == 0, SOLUTION == 0)


@pytest.mark.parametrize("geometry", [EUCLID, P.hyperbolic(0.1), COUPLED, P.p_norm(1.5)], ids=str)
def test_batches_of_the_lasso_in_any_geometry(geometry):
    problem, starts = fo.Problem(geometry, LASSO), np.random.default_rng(1).normal(size=(5, 6))
    assert_allclose(fo.flow(problem, starts, np.inf).final, [SOLUTION] * 5, atol=1e-8)
    for scheme, step, steps in ("proximal_gradient", 0.3, 2000), ("proximal_point", 1e3, 20):
        assert_allclose(fo.run(problem, scheme, starts, step, steps=steps).final, [SOLUTION] * 5, atol=1e-10)


def test_the_proximal_schemes_have_order_one_on_the_lasso():
    study = fo.compare(fo.Problem(EUCLID, LASSO), np.ones(6), 8, schemes=["proximal_gradient", "proximal_point"])
    assert study.order == pytest.approx({"proximal_gradient": 1, "proximal_point": 1}, abs=0.1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kink", ["abs(x)", "max(x, -x)", "2*relu(x) - x", "where(x > 0, x, -x)", "abs(3*x)/3"])
def test_a_flow_sticks_and_leaves_as_its_closed_form_does(kink, method):
    # y = t, and x' = y - sign(x): x reaches 0 at t = 1/2, and leaves it at t = 1.
    problem = fo.Problem("(x^2 + y^2)/2", f"{kink} - x*y")
    moving = fo.Dynamics("theta' = -grad(w) + a*(1 + grad(w))", params={"a": [0, 1]})
    t = np.linspace(0, 2, 21)
    x = np.where(t < 1, np.maximum((t - 1) ** 2 / 2 - 1 / 8, 0), (t - 1) ** 2 / 2)
    assert_allclose(fo.flow(problem, [3 / 8, 0], t, method=method, dynamics=moving).w, np.c_[x, t], atol=1e-10)


@pytest.mark.parametrize("method", ["auto", "compiled"])
@pytest.mark.parametrize("seed", range(3))
def test_weighted_kinks_are_crossed_or_hold(seed, method):
    rng = np.random.default_rng(seed)
    (goal, c), lam, w0 = rng.normal(size=(2, 5)), rng.uniform(0, 1, 5), 2 * rng.normal(size=(7, 5))
    w0 = w0[0] if method == "auto" else w0
    problem = fo.Problem(EUCLID, "sum((w - a)^2/2 + lam*abs(w - c))", params={"a": goal, "c": c, "lam": lam})
    t = np.linspace(0, 4, 17)[:, None]
    u0, side = (w0 - c)[..., None, :], np.sign(w0 - c)[..., None, :]
    target, rest = goal - c - lam * side, soft(goal - c, lam)
    before = target + (u0 - target) * np.exp(-t)
    after = rest * (1 - (1 - u0 / target) * np.exp(-t))
    assert_allclose(
        fo.flow(problem, w0, t[:, 0], method=method).w, c + np.where(before * side > 0, before, after), atol=1e-9
    )


def test_a_positive_flow_stops_at_a_kink_or_at_a_bound():
    problem = fo.Problem(P.entropy(), "sum(abs(log(w/c)))", fo.Box(0.5, 9), params={"c": [2, 0.1, 3]})
    assert_allclose(fo.flow(problem, [4, 4, 1], np.inf).final, [2, 0.5, 3], rtol=1e-14)
    assert_allclose(problem.field([2, 0.5, 1]), [0, 0, 1])


@pytest.mark.parametrize(
    ("formula", "places"),
    [
        ("max(abs(x) - 2, 0)", [-2, 0, 2]),
        ("abs(x^2 - 4)", [-2, 2]),
        ("max(1 - x, 0, 2*x - 8)", [1, 3, 4]),
        ("abs(exp(x) - 1)", [0]),
        ("where(abs(x) < 1, x^2/2, abs(x) - 1/2)", None),
        ("relu(x)^2", None),
        ("abs(x)^1.5", None),
        ("abs(x - y)", None),
    ],
)
def test_kinks_are_found_and_smooth_joints_are_not(formula, places):
    objective = fo.Objective(formula)
    kinks = kinks_of(objective._routines, len(objective.variables))
    assert (kinks and np.unique(kinks.places[np.isfinite(kinks.places)]).tolist()) == places


def test_soft_thresholding_matches_a_loop():
    steps, starts = np.array([0.5, 0.1, 0.3, 0.7] * 5), np.random.default_rng(2).normal(size=(67, 6))
    run = fo.run(fo.Problem(EUCLID, LASSO), "proximal_gradient", starts, fo.Schedule(steps), steps=20)
    path = [starts]
    for step in steps:
        path.append(soft(path[-1] - step * (path[-1] @ X.T - Y) @ X / 20, 0.1 * step))
    path = np.swapaxes(path, 0, 1)
    assert_allclose(run.w, path, atol=1e-14)
    assert_array_equal(run.w == 0, path == 0)
    assert_allclose(run.average, steps @ path[:, :-1] / steps.sum(), atol=1e-14)


def test_sampled_rows_give_stochastic_soft_thresholding():
    problem = fo.Problem(EUCLID, fo.Objective("(dot(x, w) - y)^2/2 + 0.3*norm(w, 1)", data={"x": X, "y": Y}))
    w = np.zeros(6)
    for x, y in zip(X.reshape(-1, 2, 6), Y.reshape(-1, 2), strict=True):
        w = soft(w - 0.1 * (x @ w - y) @ x / 2, 0.03)
    assert_allclose(fo.run(problem, "proximal_gradient", 0 * w, 0.1, batch_size=2, sampling="one_pass").final, w)


def test_with_no_kink_it_is_mirror_descent():
    problem = fo.Problem(P.entropy(), "where(abs(x - 1) < 1, (x - 1)^2/2, abs(x - 1) - 1/2) + x*y", fo.Simplex())
    runs = [fo.run(problem, name, [0.3, 0.7], 0.2, steps=9) for name in ("proximal_gradient", "mirror_descent")]
    assert_array_equal(pickle.loads(pickle.dumps(runs[0])).w, runs[1].w)


@pytest.mark.parametrize("geometry", [EUCLID, P.entropy()], ids=str)
@pytest.mark.parametrize("cost", [0.02, 0.1, 5])
def test_a_cost_of_leaving_a_point_of_the_simplex(geometry, cost):
    held = np.full(6, 1 / 6)
    params = {"X": X, "y": Y, "c": held, "lam": cost}
    problem = fo.Problem(geometry, "sum((X @ w - y)^2)/40 + lam*sum(abs(w - c))", fo.Simplex(), params=params)
    found = minimize(
        lambda u: np.sum((X @ (held + u[:6] - u[6:]) - Y) ** 2) / 40 + cost * u.sum(),
        np.zeros(12),
        method="SLSQP",
        bounds=[(0, None)] * 6 + [(0, 1 / 6)] * 6,
        constraints={"type": "eq", "fun": lambda u: u[:6].sum() - u[6:].sum()},
        tol=1e-15,
    ).x
    starts, best = [held, np.arange(1, 7) / 21], [held + found[:6] - found[6:]] * 2
    assert_allclose(fo.flow(problem, starts, np.inf).final, best, atol=1e-6)
    assert_allclose(fo.run(problem, "proximal_gradient", starts, 0.5, steps=3000).final, best, atol=1e-6)


@pytest.mark.parametrize("method", ["auto", "Radau"])
@pytest.mark.parametrize("c", [0, 0.6])
def test_the_lasso_in_a_ball(c, method):
    problem = fo.Problem(EUCLID, "sum((w - a)^2/2 + abs(w - c))", fo.Ball(1), params={"a": [4, -5, 2 * c], "c": c / 2})
    rest = np.append(np.sqrt(1 - c**2 / 4) * np.array([0.6, -0.8]), c / 2)
    start, t = [0.1, 0.5, -0.2], np.linspace(0, 2, 11)
    assert_allclose(fo.run(problem, "proximal_gradient", start, 0.5, steps=99).final, rest, atol=1e-12)
    assert_allclose(fo.flow(problem, start, np.inf, method=method).final, rest, atol=1e-9)
    path = fo.flow(problem, start, t, method=method).w
    assert_allclose(fo.run(problem, "proximal_gradient", start, 2e-4, t=2, save=1000).w, path, atol=5e-4)


def test_a_kink_with_no_formula_fails_where_a_constraint_feels_it():
    formula = fo.Objective("sum((w - a)^2/2 + abs(w - 0.3))", params={"a": [4, -3, 0.9]})
    problem = fo.Problem(EUCLID, fo.Objective.from_functions(formula, formula.gradient), fo.Ball(1))
    with pytest.warns(fo.RunWarning, match="coupled to a constraint"):
        assert fo.flow(problem, [0.1, 0.5, -0.2], 3).status == "failed"


@pytest.mark.parametrize(
    ("formula", "variables"),
    [
        ("sum((X @ u + b - y)^2)/40 + 0.1*sum(abs(u))", {"b": (), "u": 6}),
        ("sum((X @ w[1:] + w[0] - y)^2)/40 + 0.1*norm(w[1:], 1)", {"w": 7}),
    ],
)
def test_kinks_in_a_block_or_a_slice(formula, variables):
    problem = fo.Problem(EUCLID, fo.Objective(formula, variables=variables, params={"X": X, "y": Y}))
    fitted = Lasso(0.1, tol=1e-15).fit(X, Y)
    runs = [fo.run(problem, scheme, np.ones(7), 0.5, steps=999) for scheme in ("proximal_gradient", "proximal_point")]
    for run in fo.flow(problem, np.ones(7), np.inf), *runs:
        assert_allclose(run.final, [fitted.intercept_, *fitted.coef_], rtol=1e-8)


@pytest.mark.parametrize(("term", "rest"), [("abs(w[2:])", 1), ("relu(w[2:])^2/2", 1), ("abs(w[2:] - 1.5)", 1.5)])
def test_slices_in_any_dimension(term, rest):
    problem = fo.Problem(EUCLID, f"sum((w - 2)^2)/2 + sum({term})")
    for run in fo.flow(problem, -np.ones(4), np.inf), fo.run(problem, "proximal_gradient", -np.ones(4), 0.5, steps=99):
        assert_allclose(run.final, [2, 2, rest, rest], rtol=1e-8)


@pytest.mark.parametrize("method", ["auto", "compiled", "DOP853", "Radau"])
@pytest.mark.parametrize("excess", [1e-2, 1e-4])
def test_a_pull_that_only_just_frees_a_coordinate(excess, method):
    # y = t - 2, and x' = excess - y^2 while x > 0: it leaves at y = -r, and is back at y = 2 r.
    problem = fo.Problem(EUCLID, fo.Operator(["9*sign(x) - 9 - a + y^2", "-1"], params={"a": excess}))
    r = np.sqrt(excess)
    flow = fo.flow(problem, [0, -2], [2 + r, 2 + 3 * r, 4], method=method)
    assert_allclose(flow.w[:, 0], [4 * r**3 / 3, 0, 0], rtol=1e-5)


@pytest.mark.parametrize("method", ["auto", "RK45"])
def test_a_coupled_flow_rests_where_a_kink_and_equalities_meet(method):
    random = np.random.default_rng(69)
    d, m = random.integers(3, 7), random.integers(1, 3)
    x, y, c, a, start = (random.normal(size=shape) for shape in [(8, d), 8, d, (m, d), d])
    loss = fo.Objective("mean((X@w - y)^2)/2 + sum(abs(w - c))/2", params={"X": x, "y": y, "c": c})
    run = fo.flow(fo.Problem(P.p_norm(1.8), loss, fo.Affine(a, a @ start)), start, 5, method=method)
    # The points form a line, on which the flow passes one kink and stops at the best.
    vertices = np.array([np.linalg.solve([*a, row], [*a @ start, row @ c]) for row in np.eye(d)])
    assert_allclose(run.final, vertices[loss(vertices).argmin()], atol=1e-9)


def test_dense_events_are_not_taken_for_stiffness(monkeypatch):
    monkeypatch.delattr("flowopt.dynamics.integrators.stepwise.integrate")
    random = np.random.default_rng(0)
    params = {"X": random.normal(size=(50, 2000)), "y": random.normal(size=50)}
    lasso = fo.Objective("mean((X@w - y)^2)/2 + 0.1*sum(abs(w))", params=params)
    run = fo.flow(fo.Problem(EUCLID, lasso), np.zeros(2000), 5, save=1000)
    assert run.ok
