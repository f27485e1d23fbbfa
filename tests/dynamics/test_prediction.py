import numpy as np
import pytest

import flowopt as fo
from flowopt.dynamics.analysis.prediction import NoPrediction, leading_error

VALLEY = "(1 - x)^2 + (y - x^2)^2"
ENTROPY = "x*log(x) + y*log(y)"
TIMES = [0.25, 0.5, 1]
FIRST_ORDER = ["mirror_descent", "natural_gradient", "mirror_prox", "proximal_point"]
KUTTA = fo.RungeKutta(([[0, 0, 0], [1 / 2, 0, 0], [-1, 2, 0]], [1 / 6, 2 / 3, 1 / 6]), "primal")


def require_agreement(problem, scheme, w0, order=1):
    power, error = leading_error(problem, scheme, w0, TIMES)
    flow = fo.flow(problem, w0, TIMES, rtol=1e-14, atol=1e-16, method="compiled")
    step = 1 / 1000 if order == 1 else 1 / 200
    coarse, fine = ((fo.run(problem, scheme, w0, h, t=1)(TIMES) - flow.w) / h**order for h in (step, step / 2))
    # Richardson's extrapolation removes the next power of the step.
    measured = 2 * fine - coarse
    assert (power, error.shape) == (order, measured.shape)
    assert (np.abs(error - measured).max(axis=(1, 2)) < 0.005 * np.abs(measured).max(axis=(1, 2))).all()


@pytest.mark.parametrize(
    ("scheme", "order"),
    [*((name, 1) for name in FIRST_ORDER), ("heun_dual", 2), (KUTTA, 3), ("rk4_dual", 4), ("rk4_primal", 4)],
)
def test_every_tableau(scheme, order):
    coupled = fo.Problem(ENTROPY + " + (x + y)^2/2", VALLEY)
    require_agreement(coupled, scheme, [[0.4, 0.9], [1.1, 0.6]], order)
    simplex = fo.Problem(fo.potentials.entropy(), "3*sum((w - 0.5)^2) + sum(w^3)", fo.Simplex())
    require_agreement(simplex, scheme, [[0.1, 0.1, 0.8]], order)


@pytest.mark.parametrize(("scheme", "order"), [("mirror_descent", 1), ("natural_gradient", 1), ("heun_primal", 2)])
@pytest.mark.parametrize("constraint", [None, fo.Affine([[1, 1]], [1.3])])
def test_a_metric(scheme, order, constraint):
    metric = fo.Metric([["1 + y^2", "x/4"], ["x/4", "2 + x^2"]])
    require_agreement(fo.Problem(metric, VALLEY, constraint), scheme, [[0.4, 0.9]], order)


@pytest.mark.parametrize("scheme", FIRST_ORDER[:2])
@pytest.mark.parametrize("potential", [fo.potentials.entropy(), fo.potentials.p_norm(1.5)])
def test_first_order_needs_no_formula_and_no_small_dimension(potential, scheme):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, 300)) / 8, rng.normal(size=40)
    objectives = [
        fo.Objective("(dot(x, w) - y)^2", data={"x": x, "y": y}),
        fo.Objective.from_functions(lambda w: np.sum((w - 1) ** 4) / 4, lambda w: (w - 1) ** 3),
    ]
    for objective in objectives:
        require_agreement(fo.Problem(potential, objective), scheme, rng.uniform(1.5, 2, (1, 300)))


def test_closed_forms():
    times = np.array([0, 1, 30.0])
    # A step multiplies w by 1 - step, and the flow by exp(-step). Far below 1e-154, T[v, v] would overflow.
    problem, w0 = fo.Problem("w*log(w)", "w"), np.array([[1.0], [1e-250]])
    _, error = leading_error(problem, "natural_gradient", w0, times)
    np.testing.assert_allclose(error[..., 0], -w0 * times * np.exp(-times) / 2, rtol=1e-5)
    assert not leading_error(problem, "mirror_descent", w0, times)[1].any()


def test_a_stiff_problem():
    rates, times = np.array([1, 1e6]), np.array([1e-6, 1, 5])[:, None]
    problem = fo.Problem("x^2/2 + y^2/2", "x^2/2 + 1e6*y^2/2")
    _, error = leading_error(problem, "proximal_point", [[1, 1]], times[:, 0])
    np.testing.assert_allclose(error[0], rates**2 * times * np.exp(-rates * times) / 2, rtol=1e-4, atol=1e-6)


def test_it_is_nan_after_the_flow_ends():
    _, error = leading_error(fo.Problem("w^2/2", "-w^3/3"), "mirror_descent", [[1], [0.1]], [0.5, 2])
    assert np.isnan(error[..., 0]).tolist() == [[False, True], [False, False]]


def test_there_is_none_across_a_kink():
    problem = fo.Problem("x^2/2 + y^2/2", "abs(x)/2 + x + (y - x)^2/20")
    _, error = leading_error(problem, "mirror_descent", [[1, 0], [9, 0]], [0.25, 2])
    assert np.isnan(error).any(axis=2).tolist() == [[False, True], [False, False]]
    # Here only the curvature jumps.
    require_agreement(fo.Problem("x^2/2 + y^2/2", "max(x, 0)^2 + x + (y - x)^2"), "mirror_descent", [[0.5, 0]])


def test_refusals_give_the_reason():
    functions = fo.Objective.from_functions(np.sum, np.ones_like)
    for reason, problem, scheme, d in [
        ("does not discretize", fo.Problem(ENTROPY, VALLEY), fo.SteepestDescent(1), 2),
        ("inequalities", fo.Problem(ENTROPY, VALLEY, fo.Box(0.1, 2)), "mirror_descent", 2),
        ("from functions", fo.Problem(ENTROPY, functions), "heun_dual", 2),
        ("at most", fo.Problem("sum(w^2)", "sum(w^4)"), "rk4_dual", 1000),
    ]:
        with pytest.raises(NoPrediction, match=reason):
            leading_error(problem, scheme, np.ones((1, d)), TIMES)
