"""Flows that Taylor's method takes, against closed forms and SciPy."""

import warnings

import mpmath
import numpy as np
import pytest
import sympy as sp
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import brentq
from scipy.special import j1, softmax

import flowopt as fo
from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.integrators import compiled
from flowopt.dynamics.unit_speed import UnitSpeedFlow
from flowopt.kernels.blocks import Layout
from flowopt.kernels.graph import Graph, Place
from flowopt.kernels.jets import Jets
from flowopt.kernels.program import Program
from flowopt.kernels.schedule import Output
from flowopt.kernels.translation import Translation
from flowopt.symbolic.rewrites.stabilize import stabilize

RUNS = compiled.FEWEST_FOR_TAYLOR + 3
SPREAD = np.linspace(0.2, 1.8, RUNS)[:, None]


@pytest.fixture
def only_taylor(monkeypatch):
    monkeypatch.setattr(compiled, "dop853", None)


@pytest.mark.parametrize(
    "formula",
    [
        "x**3/(1 + x) - sqrt(x) + x**(1/3) + x**2.7 + x**x",
        "exp(-x) - 1 + log(x)*log(1 + x) + log(1 + exp(x)) + 1/(1 + exp(-x))",
        "sinh(x) + cosh(x)*tanh(x) + asinh(x) + atanh(x/2) + sqrt(1 + x**2)",
        "sin(x)*cos(2*x) + atan(x) + erf(x) + log(exp(x) + exp(2*x) + exp(1 - x))",
        "tan(x) + asin(x)*acos(x/2) + erfc(x) + acosh(1 + x) + LambertW(x)",
    ],
)
def test_series_match_mpmath(formula):
    x, graph = sp.Symbol("x", real=True), Graph()
    expression, point = sp.sympify(formula, {"x": x}), graph.read(Place(1))
    node = Translation(graph, "", {x: point})(stabilize(expression))
    jets = Jets({point: [graph.number(1), graph.number(0.5), *[None] * 4]})
    outputs = [Output(Place(0, k), jets.coefficients([node], k)[0], None) for k in range(7)]
    Program(outputs).bind({}, Layout(1))(1, found := np.empty(7), np.array([0.7]))
    function = sp.lambdify(x, expression, "mpmath")
    with mpmath.workdps(40):
        truth = mpmath.taylor(lambda t: function(0.7 + t + t**2 / 2), 0, 6)
    np.testing.assert_allclose(found, np.array(truth, float), rtol=1e-11)


@pytest.mark.parametrize(
    ("geometry", "objective", "solution"),
    [
        ("w^2/2", "w^4/4", lambda w, t: w / np.sqrt(1 + 2 * w**2 * t)),
        ("w*log(w)", "(w - 1)^2/2", lambda w, t: 1 / (1 + (1 / w - 1) * np.exp(-t))),
        ("-log(w)", "w", lambda w, t: w / (1 + w * t)),
        ("sum(cosh(w))", "sum(cosh(w))", lambda w, t: np.arcsinh(np.sinh(w) * np.exp(-t))),
        (fo.Metric([["1/w^2"]]), "log(w)", lambda w, t: w * np.exp(-t)),
    ],
)
@pytest.mark.parametrize(("rtol", "error"), [(1e-6, 1e-6), (1e-9, 1e-9), (1e-14, 1e-13)])
@pytest.mark.usefixtures("only_taylor")
def test_closed_forms(geometry, objective, solution, rtol, error):
    problem, times = fo.Problem(geometry, objective), np.linspace(0, 3, 14)
    options = {"rtol": rtol, "atol": 1e-3 * rtol}
    np.testing.assert_allclose(
        fo.flow(problem, SPREAD, times, **options).w[..., 0], solution(SPREAD, times), rtol=error
    )
    one = fo.flow(problem, SPREAD[-1], times, method="compiled", **options)
    np.testing.assert_allclose(one.w[:, 0], solution(SPREAD[-1], times), rtol=error)
    steps = fo.flow(problem, SPREAD, 3, **options)
    np.testing.assert_allclose(steps.w[..., 0], solution(SPREAD, steps.t), rtol=error)


@pytest.mark.usefixtures("only_taylor")
def test_the_simplex_and_a_typed_flow():
    starts, cost = np.random.default_rng(0).dirichlet([1, 1, 1], RUNS), np.array([1.0, -2.0, 0.5])
    problem = fo.Problem("sum(w*log(w))", "dot(c, w) + sum(w*log(w))", fo.Simplex(), params={"c": cost})
    truth = softmax(np.exp(-2) * np.log(starts) - (1 - np.exp(-2)) * cost, axis=1)
    np.testing.assert_allclose(fo.flow(problem, starts, 2).final, truth, rtol=1e-9)
    damped = fo.Dynamics("theta' = v; v' = -3/t*v - grad(w)", state={"v": 0})
    run = fo.flow(fo.Problem("w^2/2", "w^2/2"), SPREAD, 10, dynamics=damped)
    np.testing.assert_allclose(run.final, SPREAD * j1(10) / 5, atol=1e-9)


@pytest.mark.usefixtures("only_taylor")
def test_no_narrow_hill_is_jumped():
    problem = fo.Problem("x*log(x)", "-x + 3*exp(-((x - c)/s)^2)", params={"c": 10, "s": 1})
    for centre, width in np.random.default_rng(0).uniform([5, 0.01], [60, 0.5], (8, 2)):
        foot = centre - width * brentq(lambda u, s=width: 6 * u * np.exp(-(u**2)) - s, 1, 9)
        np.testing.assert_allclose(
            fo.flow(problem.with_params(c=centre, s=width), SPREAD[::50], 30, method="compiled").final, foot, rtol=1e-9
        )


@pytest.mark.usefixtures("only_taylor")
def test_a_series_with_a_long_gap_is_not_trusted():
    run = fo.flow(fo.Problem("w^2/2", "w"), np.zeros((RUNS, 1)), 0.9, dynamics=fo.Dynamics("w' = 1 + (w^7 + w^8)^2"))
    truth = solve_ivp(lambda _, w: 1 + (w**7 + w**8) ** 2, (0, 0.9), [0], "DOP853", rtol=1e-13, atol=1e-15)
    np.testing.assert_allclose(run.final, truth.y[0, -1], rtol=1e-8)


@pytest.mark.parametrize(
    ("objective", "status", "end"), [("-w^3/3", "diverged", 1 / SPREAD), ("w + 0.1^30*sqrt(w)", "left_domain", SPREAD)]
)
def test_breakdowns_keep_their_status(objective, status, end):
    with pytest.warns(fo.RunWarning):
        run = fo.flow(fo.Problem("w^2/2", objective), SPREAD, 0.91)
    np.testing.assert_array_equal(run.status, np.where(end[:, 0] < 0.91, status, "done"))
    np.testing.assert_allclose(run.stopped_at, np.minimum(end[:, 0], 0.91), rtol=1e-6)


@pytest.mark.usefixtures("only_taylor")
def test_modified_flows():
    # NGD multiplies w by 1 - h, and these are the first terms of log(1 - h)/h.
    run = fo.modified_flow(fo.Problem("w*log(w)", "w"), "natural_gradient", SPREAD, 2, step=0.1, terms=2, rtol=1e-14)
    np.testing.assert_allclose(run.final, SPREAD * np.exp(-2 * (1 + 0.1 / 2 + 0.01 / 3)), rtol=1e-13)
    typed = fo.Scheme("theta = theta - step*grad(w)")
    run = fo.modified_flow(fo.Problem("w^2/2", "w^2/2"), typed, 1, 2, step=0.1, rtol=1e-14, method="compiled")
    np.testing.assert_allclose(run.final, np.exp(-2.1), rtol=1e-13)


@pytest.mark.usefixtures("only_taylor")
def test_the_reference_of_a_large_study():
    study = fo.compare(fo.Problem("w^2/2", "w^2/2"), SPREAD, 1, step=[0.1], schemes="mirror_descent", at="final")
    np.testing.assert_allclose(study.error["mirror_descent"], SPREAD * (np.exp(-1) - 0.9**10), rtol=1e-11)


@pytest.mark.parametrize("is_dual", [False, True])
@pytest.mark.usefixtures("only_taylor")
def test_stream_lines_keep_to_the_path_at_unit_speed(is_dual):
    problem, spans = fo.Problem("x*log(x) - x + y*log(y) - y", "x + 2*y"), np.array([1.0, 2.0])
    system = UnitSpeedFlow(problem, np.eye(2), spans, np.zeros(2, bool), -1.0, is_dual=is_dual)
    run = follow(system, problem._starts([1, 1]), np.linspace(0, 1, 1001), flow_options("compiled"))
    np.testing.assert_allclose(run.w[:, 1], run.w[:, 0] ** 2, rtol=1e-9)
    drawn = np.log(run.w) if is_dual else run.w
    np.testing.assert_allclose(np.linalg.norm(np.diff(drawn, axis=0) / spans, axis=1), 1e-3, rtol=1e-6)


def test_a_long_flow_changes_to_it_whatever_came_before():
    problem, starts = fo.Problem("(x^2 + y^2)/2", fo.Game("x*y", "y")), np.tile([1.0, 0], (20, 1))
    short, long = (fo.flow(problem, starts, t, save="last") for t in (30, 3000))
    np.testing.assert_allclose(long.final[0], [np.cos(3000), np.sin(3000)], atol=1e-6)
    assert long.steps[0] < 70 * short.steps[0]
    np.testing.assert_array_equal(fo.flow(problem, starts, 30, save="last").final, short.final)


@pytest.mark.usefixtures("only_taylor")
def test_small_matrices_and_games():
    rng = np.random.default_rng(0)
    a, starts = rng.normal(size=(5, 3)), rng.normal(size=(RUNS, 3))
    problem = fo.Problem("sum(w^2)/2", "sum((A @ w)^2)/2", params={"A": np.ones((5, 3))})
    fo.flow(problem, starts, 0.5)
    found = fo.flow(problem.with_params(A=a), starts, 0.5).final
    np.testing.assert_allclose(found, starts @ expm(-0.5 * a.T @ a), atol=1e-9)

    m, starts = a[:3], rng.dirichlet([2, 2, 2], (RUNS, 2)).reshape(RUNS, 6)
    game = fo.Game("dot(x, M @ y)", variables={"x": 3, "y": 3}, maximize="y", params={"M": m})
    run = fo.flow(fo.Problem(fo.potentials.entropy(), game, {"x": fo.Simplex(), "y": fo.Simplex()}), starts, 4)

    def replicator(_, w):
        x, y = w[:3], w[3:]
        return np.concatenate([x * (x @ m @ y - m @ y), y * (x @ m - x @ m @ y)])

    for k in (0, RUNS - 1):
        truth = solve_ivp(replicator, (0, 4), starts[k], "DOP853", rtol=1e-13, atol=1e-15).y[:, -1]
        np.testing.assert_allclose(run.final[k], truth, rtol=1e-8)


@pytest.mark.parametrize("constraint", [None, fo.Box(0.5, 3)])
@pytest.mark.parametrize(("runs", "method"), [(1, "auto"), (1, "compiled"), (9, "auto"), (RUNS, "auto")])
def test_a_flow_does_not_depend_on_earlier_ones(constraint, runs, method):
    def problem():
        return fo.Problem("x*log(x) + cosh(y) + y^2", "(x - y)^2 - x^3/9 + y + exp(-9*(x - 2)^2)", constraint)

    used, (early, starts) = problem(), np.random.default_rng(0).uniform(0.6, 2.9, (2, runs, 2))
    with warnings.catch_warnings(action="ignore", category=fo.RunWarning):
        for t in (50, 0.05):
            fo.flow(used, early, t, method=method, save="last")
    again, fresh = (fo.flow(one, starts, 0.1, method=method) for one in (used, problem()))
    np.testing.assert_array_equal(again.w, fresh.w)
