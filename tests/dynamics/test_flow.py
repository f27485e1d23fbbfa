import pickle

import numpy as np
import pytest
from compiled import WITHOUT_TAYLOR
from scipy import integrate

import flowopt as fo

METHODS = ["auto", "compiled", WITHOUT_TAYLOR, "RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA", integrate.Radau]
FERMI_DIRAC = "w*log(w) + (1 - w)*log(1 - w)"

# A potential, an objective, a start, a horizon and the flow in closed form.
CLOSED_FORMS = {
    "logistic": ("w*log(w) - w", "(w - 1)^2/2", [0.1], 5, lambda t: [1 / (1 + 9 * np.exp(-t))]),
    "burg": ("-log(w)", "w^2/2", [2.0], 3, lambda t: [2 / np.sqrt(1 + 8 * t)]),
    "near a boundary": (FERMI_DIRAC, "-w", [1e-9], 20, lambda t: [1 / (1 + (1e9 - 1) * np.exp(-t))]),
    "tiny theta": ("w^4/4", "w^4/4", [1e-4], 5, lambda t: [1e-4 * np.exp(-t / 3)]),
    "huge w": ("-log(w)", "log(w)", [1e12], 20, lambda t: [1e12 * np.exp(-t)]),
    "coupled": (
        "x^2 + x*y + y^2",
        "(x^2 + y^2)/2",
        [2.0, 0.0],
        4,
        lambda t: [np.exp(-t / 3) + np.exp(-t), np.exp(-t / 3) - np.exp(-t)],
    ),
    "numerical inverse": ("cosh(w) + w^2/2", "w*sinh(w) - cosh(w) + w^2/2", [3.0], 4, lambda t: [3 * np.exp(-t)]),
}


def in_tolerances(w, exact, rtol=1e-9, atol=1e-12):
    return np.max(np.abs(w - exact) / (atol + rtol * np.abs(exact)))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", CLOSED_FORMS)
def test_flows_match_closed_forms(case, method):
    potential, objective, w0, t, exact = CLOSED_FORMS[case]
    flow = fo.flow(fo.Problem(potential, objective), w0, t, method=method)
    assert flow.status == "done"
    assert (flow.t[0], flow.t[-1]) == (0, t)
    assert in_tolerances(flow.w, np.transpose(exact(flow.t))) < 3
    times = np.linspace(0, t, 23)
    assert in_tolerances(flow(times), np.transpose(exact(times))) < 3


@pytest.fixture(scope="module")
def logistic():
    return fo.Problem("x*log(x) + y*log(y)", "((x - 1)^2 + (y - 1)^2)/2")


def logistic_flow(w0, t):
    return 1 / (1 + (1 / w0[..., None, :] - 1) * np.exp(-t[..., None]))


@pytest.mark.parametrize("batch", [(1,), (3,), (7, 9), (65,), (1100,)])
@pytest.mark.parametrize("t", [4.0, np.array([0, 0.3, 0.3, 4])])
def test_batches_of_awkward_sizes(logistic, batch, t):
    w0 = np.random.default_rng(1).uniform(0.01, 4, (*batch, 2))
    flow = fo.flow(logistic, w0, t)
    assert flow.ok.shape == batch
    assert flow.ok.all()
    assert in_tolerances(flow.w, logistic_flow(w0, flow.t)) < 3
    np.testing.assert_allclose(flow.dual, 1 + np.log(flow.w), atol=1e-14)
    last = flow[(-1,) * len(batch)]
    assert len(last.t) == last.length == flow.length.flat[-1]


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR])
def test_saving(logistic, method):
    everything, thinned, last = (
        fo.flow(logistic, [0.1, 3], 4, method=method, save=save) for save in ("all", 4, "last")
    )
    np.testing.assert_array_equal(thinned.t, np.append(everything.t[:-1:4], 4))
    np.testing.assert_array_equal(last.w, everything.w[-1:])
    assert in_tolerances(last([1.0]), logistic_flow(np.array([0.1, 3]), np.array([1.0]))) < 3


def test_average_value_and_pickle(logistic):
    flow = pickle.loads(pickle.dumps(fo.flow(logistic, [0.1, 3], 4)))
    np.testing.assert_allclose(flow.average, np.log(1 + np.array([0.1, 3]) * np.expm1(4)) / 4, rtol=1e-8)
    np.testing.assert_allclose(flow.value, ((flow.w - 1) ** 2).sum(axis=1) / 2)


@pytest.mark.parametrize("method", METHODS)
def test_blow_up(method):
    with pytest.warns(fo.RunWarning, match="diverged") as caught:
        flow = fo.flow(fo.Problem("-log(w)", "-w"), 1, [0, 0.5, 1.5], method=method)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    np.testing.assert_allclose(flow.w.ravel(), [1, 2, np.nan])
    assert flow.stopped_at == pytest.approx(1, abs=1e-6)
    assert flow.steps < 2000


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR, "RK45", "Radau"])
@pytest.mark.parametrize(
    ("potential", "objective", "status", "end"),
    [
        ("w^2/2", "-w^3/3", "diverged", 1),
        ("w^2/2", "-exp(w)", "diverged", np.exp(-1)),
        ("w^2/2", "log(w)", "left_domain", 0.5),
        ("w^1.5", "w", "left_domain", 1.5),
    ],
)
def test_flows_that_end(potential, objective, status, end, method):
    with pytest.warns(fo.RunWarning):
        flow = fo.flow(fo.Problem(potential, objective), 1, 3, method=method)
    assert flow.status == status
    assert flow.stopped_at == pytest.approx(end, rel=1e-3)
    assert np.isnan(flow.final).all()
    assert np.isfinite(flow.w[:-1]).all()
    assert flow.steps < 20_000


def test_a_breakdown_leaves_the_rest_of_the_batch_alone():
    w0 = np.linspace(0.1, 1.9, 10)[:, None]
    with pytest.warns(fo.RunWarning, match="5 of 10"):
        flow = fo.flow(fo.Problem("-log(w)", "-w"), w0, 1)
    np.testing.assert_array_equal(flow.ok, w0[:, 0] < 1)
    np.testing.assert_allclose(flow.final, np.where(w0 < 1, w0 / (1 - w0), np.nan), rtol=1e-9)


@pytest.mark.parametrize("w0", [[1.0, 1.0], [[1.0, 1.0], [2.0, -1.0]] * 3])
@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR])
def test_stiffness(w0, method):
    flow = fo.flow(fo.Problem("(x^2 + y^2)/2", "(x^2 + 1e6*y^2)/2"), w0, 5, method=method)
    assert in_tolerances(flow.final, np.multiply(w0, [np.exp(-5), 0])) < 3
    assert np.max(flow.steps) < 1000


def test_stiffness_in_many_coordinates():
    curvatures = np.geomspace(1, 1e6, 5000)
    problem = fo.Problem(fo.potentials.euclidean(), fo.Objective("sum(c*w^2)/2", params={"c": curvatures}))
    flow = fo.flow(problem, np.ones(5000), 1, save="last", rtol=1e-6, atol=1e-9)
    assert in_tolerances(flow.final, np.exp(-curvatures), 1e-6, 1e-9) < 3


@pytest.mark.parametrize("method", METHODS)
def test_crossing_a_kink_of_the_objective(method):
    flow = fo.flow(fo.Problem("w^2/2", "abs(w) + 2*w"), 1, 5, method=method)
    assert flow.final == pytest.approx(-14 / 3, rel=1e-8)


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR, "RK45", "Radau"])
def test_an_infinite_slope_at_the_start(method):
    with pytest.warns(fo.RunWarning):
        assert fo.flow(fo.Problem("w^2/2", "sqrt(w)"), 0, 1, method=method).stopped_at == 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("potential", "objective", "exact"),
    [
        ("x^4/4 + y^2/2", "(x^2 + y^2)/2", lambda t: np.sqrt(np.maximum(1 - 2 * t / 3, 0))),
        ("x^6/6 + y^2/2", "(x^2 + y^2)/2", lambda t: np.maximum(1 - 4 * t / 5, 0) ** 0.25),
        ("(x^2 + y^2)/2", "abs(x)^1.5 + y^2/2", lambda t: np.maximum(1 - 0.75 * t, 0) ** 2),
    ],
)
def test_a_coordinate_that_comes_to_rest_in_finite_time(potential, objective, exact, method):
    problem, times = fo.Problem(potential, objective), np.array([1, 2, 5])
    flow = fo.flow(problem, [1, 1], times, method=method)
    assert in_tolerances(flow.w, np.c_[exact(times), np.exp(-times)]) < 3


def test_max_steps():
    with pytest.warns(fo.RunWarning, match="max_steps"):
        flow = fo.flow(fo.Problem("w^2/2", "1e6*w^2/2"), 1, 5, method="RK45", max_steps=300)
    assert (flow.status, flow.steps) == ("max_steps", 300)


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR])
def test_piecewise_and_kinked_potentials(method):
    piecewise = fo.Problem("Piecewise((w^2/2, w < 1), (w*log(w) + 1/2, True))", "w")
    np.testing.assert_allclose(fo.flow(piecewise, np.e, [0.5, 3], method=method).w.ravel(), [1.6487212707, -1])
    kinked = fo.flow(fo.Problem("w^2/2 + abs(w)", "w"), 1, [0.5, 1.5, 2.5, 4], method=method)
    np.testing.assert_allclose(kinked.w.ravel(), [0.5, 0, 0, -1], atol=1e-9)


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR, "Radau"])
@pytest.mark.parametrize(
    ("potential", "objective", "w0", "rest"),
    [
        ("x*log(x) + y*log(y)", "(x + 2*y - 1)^2/2", [1, 1], [0.5, 0.25]),
        ("x*log(x) + y*log(y)", "(x - 1)^2 + (y + 1)^2", [1e-200, 1], [1, 0]),
        ("(x^2 + y^2)/2", "(x - 1)^2 + 1e-14*(y - 1)^2", [0, 0], [1, 1]),
        ("(x^2 + y^2)/2", "1e12*((x - 1)^2 + (y - x)^2)", [0, 0], [1, 1]),
        ("(x^2 + y^2)/2", "x^4 + y^2", [1, 1], [0, 0]),
        ("w^2/2 + 100*abs(w)", "(w + 1)^2/2", [1], [-1]),
        ("-log(w)", "w", [1], [0]),
        ("w^2/2", "w^2", [0], [0]),
        ("(x^2 + y^2)/2", "(x - 1e12)^2 + 1e-3*(y - 1)^2", [1e12, 0], [1e12, 1]),
    ],
)
def test_running_to_rest(potential, objective, w0, rest, method):
    flow = fo.flow(fo.Problem(potential, objective), w0, np.inf, method=method)
    assert flow.status == "done"
    assert np.isfinite(flow.t).all()
    assert (np.diff(flow.t) >= 0).all()
    np.testing.assert_allclose(flow.final, rest, atol=1e-8)


@pytest.mark.parametrize("constraint", [fo.Simplex(), fo.Ball(0.9)])
def test_rest_at_an_edge_that_is_approached_slowly(constraint):
    goal = np.array([1.6, 0.9, -0.7])
    problem = fo.Problem(fo.potentials.burg(), fo.Objective("sum((w - c)^2)/2", params={"c": goal}), constraint)
    rest = [0.85, 0.15, 0] if isinstance(constraint, fo.Simplex) else np.array([1.6, 0.9, 0]) * 0.9 / np.hypot(1.6, 0.9)
    np.testing.assert_allclose(fo.flow(problem, np.ones(3) / 3, np.inf).final, rest, atol=1e-8)


def test_a_batch_runs_to_rest(logistic):
    flow = fo.flow(logistic, np.random.default_rng(2).uniform(0.01, 4, (70, 2)), np.inf, save="last")
    np.testing.assert_allclose(flow.final, 1, rtol=1e-8)


def test_there_may_be_no_rest():
    with pytest.warns(fo.RunWarning):
        assert fo.flow(fo.Problem("w^2/2", "w"), 0, np.inf).status == "diverged"


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR, "Radau"])
def test_flow_under_a_metric(method):
    metric = fo.Metric([["1/y^2", 0], [0, "1/y^2"]], variables="x, y", domain={"y": (0, None)})
    flow = fo.flow(fo.Problem(metric, "x + y"), [0, 1], 3, method=method)
    assert flow.dual is None
    assert in_tolerances(flow.final, [-0.75, 0.25]) < 3


@pytest.mark.parametrize(
    "geometry", [fo.Potential("x*log(x) + (x + y)^2 + y^4"), fo.Metric([["1 + y^2", "x/9"], ["x/9", "2 + x^2"]])]
)
def test_the_jacobian_is_exact(geometry):
    from flowopt.dynamics.system import GradientFlow

    problem, w, direction = (fo.Problem(geometry, "x^3*y + sin(y)"), np.array([0.7, 0.4]), np.array([0.3, -1.0]))
    system, product = GradientFlow(problem), np.empty(2)
    system.jacobian(2)(1, product, w, direction)
    state = system.initial_state(problem._starts(w))
    difference = system.rates_at(state + 1e-6 * direction) - system.rates_at(state - 1e-6 * direction)
    np.testing.assert_allclose(product, difference[0] / 2e-6, rtol=1e-7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t": -1}, "starts at 0"),
        ({"t": np.nan}, "starts at 0"),
        ({"t": []}, "list of times"),
        ({"t": "5"}, "real number"),
        ({"t": [2, 1]}, "increasing"),
        ({"t": [1, np.inf]}, "finite"),
        ({"method": "euler"}, "LSODA"),
        ({"rtol": 0}, "rtol"),
        ({"atol": -1}, "atol"),
        ({"save": "some"}, "save"),
        ({"max_steps": 0}, "max_steps"),
        ({"w0": [1, -1]}, "y = -1"),
        ({"w0": [[1, 1], [1, np.nan]]}, r"w0\[1\] has y = nan"),
        ({"w0": [1, 2, 3]}, r"2 coordinates \(x, y\)"),
    ],
)
def test_bad_arguments(logistic, options, message):
    with pytest.raises(ValueError, match=message):
        fo.flow(logistic, **{"w0": [1, 2], "t": 1, **options})


def test_a_smooth_flow_at_rest_is_not_taken_for_stuck():
    X = np.random.default_rng(0).normal(size=(40, 100)) / np.sqrt(40)
    y = X[:, :3] @ [1, -1, 0.5]
    psi = fo.potentials.hyperbolic(np.logspace(-4, 1, 16)[1])
    problem = fo.Problem(psi, fo.Objective("sum((X @ w - y)^2)/2", params={"X": X, "y": y}))
    w = fo.flow(problem, np.zeros(100), t=np.inf).final
    np.testing.assert_allclose(X @ w, y, atol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_an_ill_conditioned_flow_comes_to_rest(seed):
    rng = np.random.default_rng(seed)
    left, right = np.linalg.qr(rng.normal(size=(2, 3, 3)))[0]
    A, minimizer = left * [1e5, 1e3, 1] @ right, rng.uniform(0.5, 2, 3)
    objective = fo.Objective("sum((A @ w - b)^2)/2", params={"A": A, "b": A @ minimizer})
    flow = fo.flow(fo.Problem(fo.potentials.entropy(), objective), np.ones(3), np.inf, save="last")
    np.testing.assert_allclose(flow.final, minimizer, rtol=1e-8)


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR])
def test_no_false_rest_under_a_metric(method):
    metric = fo.Metric([["1/x", 0], [0, "1/y"]], domain=(0, np.inf))
    flow = fo.flow(fo.Problem(metric, "(x - 1)^2 + 1e-3*(y - 1)^2"), [2, 1e-30], np.inf, method=method)
    np.testing.assert_allclose(flow.final, 1)


@pytest.mark.parametrize("method", ["auto", "RK23"])
def test_leaving_zero_with_no_absolute_tolerance(method):
    flow = fo.flow(fo.Problem("w^2/2", "(w - 1)^2/2"), 0, 5, method=method, rtol=1e-4, atol=0)
    np.testing.assert_allclose(flow.w[:, 0], -np.expm1(-flow.t), rtol=1e-3)


@pytest.mark.parametrize("method", ["auto", "LSODA", "compiled"])
def test_a_gradient_may_run_a_flow_of_its_own(method):
    inner = fo.Problem("w^2/2", "w^2/2")
    objective = fo.Objective.from_functions(np.sum, lambda w: fo.flow(inner, w, 1, save="last").final)
    flow = fo.flow(fo.Problem("w^2/2", objective), 1, 1, method=method, rtol=1e-6)
    assert flow.final == pytest.approx(np.exp(-np.exp(-1)), rel=1e-6)


def test_the_average_is_not_held_to_the_runs_own_max_steps():
    problem = fo.Problem("w^2/2", "w^2/2")
    steps = fo.flow(problem, 1, 1e-4, method="RK45").steps
    assert fo.flow(problem, 1, 1e-4, method="RK45", max_steps=steps).average == pytest.approx(-np.expm1(-1e-4) / 1e-4)
    with pytest.warns(fo.RunWarning):
        flow = fo.flow(fo.Problem("-log(x) - log(y)", "y - x"), np.linspace([0.3, 0.3], [0.31, 2], 50), 3, max_steps=3)
    np.testing.assert_array_equal(np.isfinite(flow.average).all(axis=1), flow.ok)


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR])
@pytest.mark.parametrize("seed", range(4))
def test_a_tiny_weight_with_a_tiny_gradient_is_not_at_rest(seed, method):
    rng = np.random.default_rng(seed)
    left, right = np.linalg.qr(rng.normal(size=(2, 3, 3)))[0]
    A, minimizer = left * [1, 3e-3, 1e-5] @ right, rng.uniform(0.1, 1, 3)
    objective = fo.Objective("sum((A @ w - b)^2)/2", params={"A": A, "b": A @ minimizer})
    flow = fo.flow(fo.Problem(fo.potentials.entropy(), objective), [1, 1e-40, 1e-80], np.inf, method=method)
    np.testing.assert_allclose(flow.final, minimizer, rtol=1e-8)


@pytest.mark.parametrize("size", [1e-12, 1e-20])
def test_a_flow_from_tiny_weights_comes_to_rest_at_a_sparse_solution(size):
    X, sparse = np.random.default_rng(0).normal(size=(15, 40)) / 4, np.append([1, 2, 0.5], np.zeros(37))
    objective = fo.Objective("sum((X @ w - y)^2)/2", params={"X": X, "y": X @ sparse})
    flow = fo.flow(fo.Problem(fo.potentials.entropy(), objective), np.full(40, size), np.inf, save="last")
    # The projection of the start: it fits the data, and theta has moved only along their rows.
    np.testing.assert_allclose(X @ flow.final, X @ sparse, atol=1e-10)
    moved = flow.dual[-1] - fo.potentials.entropy().gradient(np.full(40, size))
    np.testing.assert_allclose(np.linalg.pinv(X) @ X @ moved, moved, atol=1e-4)
    np.testing.assert_allclose(flow.final, sparse, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_rest_does_not_depend_on_the_scale_of_theta(scale):
    problem = fo.Problem(fo.Potential("a*w*log(w)", params={"a": scale}), "(w - 1e12)^2")
    assert fo.flow(problem, 1e11, np.inf).final == pytest.approx(1e12, rel=1e-9)


def test_dense_output_of_a_long_state_matches_its_closed_form():
    # It spans several of the stepper's tiles, and ends within one.
    rates, times = np.linspace(0.1, 3, 9001), np.linspace(0, 2, 7)
    problem = fo.Problem("sum(w^2)/2", "sum(a*w^2)/2", params={"a": rates})
    np.testing.assert_allclose(fo.flow(problem, np.ones(9001), times).w, np.exp(-np.outer(times, rates)), rtol=1e-9)
