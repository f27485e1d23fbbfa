"""No flow passes a feature of its formula unseen."""

import numpy as np
import pytest
import sympy as sp
from compiled import WITHOUT_TAYLOR
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import flowopt as fo

METHODS = ["auto", "compiled", WITHOUT_TAYLOR, "RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA"]


def in_tiny_steps(field, w0, t, longest):
    return solve_ivp(lambda _, w: field(*w), (0, t), w0, "DOP853", max_step=longest, rtol=1e-12, atol=1e-14).y[:, -1]


def field_of(objective, names="x", weights=None):
    """The flow's field by SymPy alone."""
    variables = sp.symbols(names, real=True, seq=True)
    formula = sp.sympify(objective.replace("^", "**"), {str(x): x for x in variables})
    return sp.lambdify(variables, [-formula.diff(x) * (x if weights else 1) for x in variables])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("objective", "w0"), [("-x + 3*exp(-(x - 10)^2)", 1), ("-2*x + exp(-9*(x - 31)^2)", 0.5)])
def test_a_flow_stops_before_a_hill(objective, w0, method):
    exact = in_tiny_steps(field_of(objective, weights=True), [w0], 5, 2e-3)
    np.testing.assert_allclose(fo.flow(fo.Problem("x*log(x)", objective), w0, 5, method=method).final, exact, 1e-8)


# Each is a wall of the width s at c, in the way of x' = 1.
WALLS = {
    "gaussian": "exp(-((x - c)/s)^2)",
    "expanded": "exp(-(x - c)*(x - c + s)/s^2)",
    "sigmoid": "sigmoid((x - c)/s)",
    "tanh": "tanh((x - c)/s)",
    "erf": "erf((x - c)/s)",
    "sech": "1/cosh((x - c)/s)",
    "lorentzian": "s/(1 + ((x - c)/s)^2)*4",
    "atan": "3*s*atan((x - c)/s)",
    "power": "4*s/(1 + ((x - c)/s)^12)",
    "compact": "max(0, 1 - ((x - c)/s)^2)^3",
    "window": "where((x > c - s) & (x < c + s), cos(pi*(x - c)/(2*s))^4, 0)",
    "ramps": "(relu(x - c + s)^2 - 2*relu(x - c)^2 + relu(x - c - s)^2)/s",
    "cusp": "exp(-abs(x - c)/s)",
}


@pytest.mark.filterwarnings("ignore::flowopt.RunWarning")
@pytest.mark.parametrize("wall", [*WALLS, *(pytest.param(wall, marks=WITHOUT_TAYLOR.marks) for wall in [*WALLS][:9])])
def test_no_wall_is_passed(wall):
    rng = np.random.default_rng(len(wall))
    problem = fo.Problem("x^2/2", f"-x + {WALLS[wall]}", params={"c": 1.0, "s": 1.0})
    for method in ("auto", "compiled", "DOP853", rng.choice(["RK23", "RK45", "Radau", "BDF"])):
        c, s = rng.uniform(5, 50), 10 ** rng.uniform(-4, -1)
        moved = problem.with_params(c=c, s=s)
        grid = c + s * np.linspace(-20, 1, 400)
        slope = moved.objective.gradient(grid[:, None])[:, 0]
        rest = brentq(moved.objective.gradient, grid[0], grid[(slope > 0).argmax()], xtol=1e-14)
        starts = rng.uniform(-3, 3, (9, 1) if method == "compiled" else 1)
        # At the wall the flow is stiff, so an explicit method runs out of steps there.
        is_explicit = method in ("RK23", "RK45", "DOP853")
        flow = fo.flow(moved, starts, 100, method=method, max_steps=400 if is_explicit else 100_000)
        assert np.nanmax(flow.w) < rest + (s if is_explicit else 1e-7 * c)
        assert is_explicit or np.allclose(flow.final, rest, rtol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_flows_past_random_narrow_bumps_match_tiny_steps(seed):
    rng = np.random.default_rng(seed)
    bumps = "".join(f" + a{k}*exp(-((x - p{k})^2 + (y - q{k})^2)/s^2)" for k in range(3))
    # The bumps lie beside the curved path that the flow would take without them.
    times, s = rng.uniform(1, 9, 3), 0.02
    params = {"s": s}
    for k, t in enumerate(times):
        params |= {f"a{k}": rng.uniform(-0.01, 0.01), f"p{k}": t, f"q{k}": np.exp(-t / 4) + s * rng.uniform(-1, 1)}
    written = str(sp.sympify(f"-x + y^2/8{bumps}").subs(params))
    exact = in_tiny_steps(field_of(written, "x y"), [0, 1], 10, s / 2)
    problem = fo.Problem("(x^2 + y^2)/2", f"-x + y^2/8{bumps}", params=params)
    for method in ("auto", "compiled", "DOP853"):
        np.testing.assert_allclose(fo.flow(problem, [0, 1], 10, method=method).final, exact, rtol=2e-7)


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR])
@pytest.mark.parametrize(
    "objective",
    [
        lambda: fo.Objective("sum(-w + 3*exp(-9*(w - c)^2))", params={"c": np.array([10.0, 20.0])}),
        lambda: fo.Objective("-sum(w) + 3*sum(exp(-9*(A @ w - c)^2))", params={"A": np.eye(2), "c": [10.0, 20.0]}),
        lambda: fo.Objective("-sum(w) + 6*exp(-9*(dot(x, w) - c)^2)", data={"x": np.eye(2), "c": [10.0, 20.0]}),
        lambda: fo.Objective(
            "-sum(w) + 6*exp(-9*sum(x*(w - c)^2))", data={"x": np.eye(2), "c": np.array([[10.0, 0], [0, 20]])}
        ),
    ],
)
def test_features_in_the_vector_form_and_in_data(objective, method):
    gap = brentq(lambda u: 54 * u * np.exp(-9 * u * u) - 1, 0.3, 2)
    flow = fo.flow(fo.Problem(fo.potentials.euclidean(), objective()), [0, 0], 50, method=method)
    np.testing.assert_allclose(flow.final, [10 - gap, 20 - gap], rtol=1e-8)


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR, "DOP853"])
def test_a_feature_of_the_metric_delays_the_flow(method):
    problem = fo.Problem(fo.Metric([["1 + 100*exp(-1e4*(x - 7)^2)"]]), "-x")
    assert fo.flow(problem, 0, 20, method=method).final == pytest.approx(20 - np.sqrt(np.pi), rel=1e-8)


@pytest.mark.parametrize("method", ["auto", "compiled", WITHOUT_TAYLOR, "DOP853"])
def test_a_ring_is_not_passed_twice_in_one_step(method):
    problem = fo.Problem("(x^2 + y^2)/2", "-x + exp(-(x^2 + y^2 - 1)^2/1e-4)")
    ends = [fo.flow(problem, [start, 0], 30, method=method, save="last").final[0] for start in np.linspace(-9, -2, 6)]
    rest = brentq(lambda x: -4e4 * x * (x * x - 1) * np.exp(-1e4 * (x * x - 1) ** 2) - 1, -1.05, -1.005)
    np.testing.assert_allclose(ends, rest, rtol=1e-8)


def test_studies_and_modified_flows_see_the_hill():
    problem = fo.Problem("x*log(x)", "-x + 3*exp(-(x - 10)^2)")
    exact = in_tiny_steps(field_of("-x + 3*exp(-(x - 10)^2)", weights=True), [1], 5, 2e-3)
    np.testing.assert_allclose(fo.modified_flow(problem, "mirror_descent", 1, 5, step=1e-3).final, exact, rtol=1e-6)
    np.testing.assert_allclose(fo.flow(problem, 1, 5, save="last")([5.0])[0], exact, rtol=1e-8)
    assert fo.compare(problem, 1, 5).order == pytest.approx({"mirror_descent": 1, "natural_gradient": 1}, abs=0.1)


def test_an_ordinary_formula_is_not_watched():
    assert not any(fo.Objective("(1 - x)^2 + 5*(y - x^2)^2 + x*log(x) + sqrt(y)").kernels.features)
