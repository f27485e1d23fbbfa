import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear
from scipy.special import lambertw, softmax

import flowopt as fo

EUCLID, ENTROPY = fo.potentials.euclidean(), fo.potentials.entropy()
RANDOM = np.random.default_rng(0)
A, B = RANDOM.standard_normal((8, 3)), RANDOM.standard_normal(8)


def proximal(problem, w0, step, steps=1, **options):
    return fo.run(problem, "proximal_point", w0, step, steps=steps, **options)


@pytest.mark.parametrize("w0", [[0, 0, 0], [1, -2, 3]])
@pytest.mark.parametrize("size", [1, 1e4])
def test_least_squares_at_any_step(w0, size):
    problem = fo.Problem(EUCLID, "sum((A @ w - b)^2)/2", params={"A": size * A, "b": size * B})
    steps = 10.0 ** np.arange(-12, 19, 3)
    pairs = zip(steps * size**2, proximal(problem, w0, steps, steps=2).final, strict=True)
    for step, found in pairs:
        w = w0
        for _ in range(2):
            w = np.linalg.solve(np.eye(3) + step * A.T @ A, w + step * A.T @ B)
        assert_allclose(found, w, rtol=1e-10)


def test_entropy_against_lambert_w_and_the_average_of_the_new_points():
    run = proximal(fo.Problem(ENTROPY, "sum(w^2)/2"), [3, 1e-5], fo.Schedule([0.5, 20]), steps=2)
    first = lambertw(0.5 * run.w[0]).real / 0.5
    second = lambertw(20 * first).real / 20
    assert_allclose(run.w[1:], [first, second], rtol=1e-14)
    assert_allclose(run.dual, np.log(run.w), rtol=1e-14)
    assert_allclose(run.average, (0.5 * first + 20 * second) / 20.5, rtol=1e-14)


@pytest.mark.parametrize("constraint", [None, "simplex"])
def test_a_weight_that_underflows_comes_back(constraint):
    rows = np.array([[900.0, 0], [900, 0], [-1800, 0]])
    loss = fo.Objective("dot(z, w)", data={"z": rows})
    run = proximal(
        fo.Problem(ENTROPY, loss, constraint and fo.Simplex()), [0.5, 0.5], 1, 3, batch_size=1, sampling="one_pass"
    )
    assert_array_equal(run.w[1:3, 0], 0)
    assert_allclose(run.final, [0.5, 0.5], rtol=1e-11)


def test_a_huge_step_finds_a_minimizer_on_the_edge_of_the_simplex():
    problem = fo.Problem(ENTROPY, "sum((w - c)^2)/2", fo.Simplex(), params={"c": [0.9, 0.6, -0.2]})
    run = proximal(problem, np.ones(3) / 3, [1e3, 1e6, 1e10], steps=6)
    assert_allclose(run.final, [[0.65, 0.35, 0]] * 3, atol=1e-10)


@pytest.mark.parametrize(("geometry", "high"), [(ENTROPY, np.inf), (fo.potentials.fermi_dirac(), 1)])
def test_huge_steps_on_a_coupled_objective_end_on_the_edges_of_the_domain(geometry, high):
    b = A @ [3, -2, 0.4]
    problem = fo.Problem(geometry, "sum((A @ w - b)^2)/2", params={"A": A, "b": b})
    expected = lsq_linear(A, b, (0, high), method="bvls").x
    assert_allclose(proximal(problem, [0.5] * 3, [1e6, 1e10, 1e12], steps=4).final, [expected] * 3, atol=1e-10)


def test_a_linear_objective_gives_mirror_descent():
    problem = fo.Problem(ENTROPY, "dot(c, w)", fo.Simplex(), params={"c": [1, 2, 4]})
    assert_allclose(proximal(problem, np.ones(3) / 3, 7).final, softmax([-7, -14, -28]), rtol=1e-12)


def test_separable_kinks_are_exact():
    w0 = np.array([3.25, 0.5, 0, -0.75, -2.5])
    run = proximal(fo.Problem(EUCLID, "sum(abs(w))"), w0, 1, steps=3)
    assert_array_equal(run.w, [np.sign(w0) * np.maximum(abs(w0) - k, 0) for k in range(4)])
    hinge = proximal(fo.Problem("x^2/2", "max(0, 1 - x)"), [[-3], [0.5], [2]], 1)
    assert_allclose(hinge.final.ravel(), [-2, 1, 2], rtol=1e-15)


@pytest.mark.filterwarnings("ignore::flowopt.RunWarning")
@pytest.mark.parametrize("step", [1e-6, 1e-3, 0.5])
def test_a_coupled_kink_is_right_or_fails(step):
    gaps = step * np.array([-5, -1.5, -0.3, 0, 0.01, 1, 1.9, 2.1, 7])
    run = proximal(fo.Problem("(x^2 + y^2)/2", "abs(x - y)"), np.column_stack([1 + gaps, 1 + 0 * gaps]), step)
    assert run.ok[abs(gaps) > 2 * step].all()
    assert set(run.status) <= {"done", "failed"}
    shrunk = np.sign(gaps) * np.maximum(abs(gaps) - 2 * step, 0)
    expected = 1 + np.column_stack([gaps + shrunk, gaps - shrunk]) / 2
    assert_allclose(run.final[run.ok], expected[run.ok], rtol=1e-12)


def test_a_kink_of_the_potential_holds_the_point_while_theta_crosses_it():
    run = proximal(fo.Problem("w^2/2 + abs(w)", "w"), 1, 0.75, steps=5)
    assert_allclose(run.w.ravel(), [1, 0.25, 0, 0, 0, -0.75], atol=1e-15)


def test_an_objective_with_a_smaller_domain():
    w0, step = np.array([1e-3, 5]), np.array([[1e-3], [1e6]])
    run = proximal(fo.Problem(EUCLID, "sum(3*w - log(w))"), w0, step.ravel())
    half = (3 * step - w0) / 2
    assert_allclose(run.final, step / (half + np.sqrt(half**2 + step)), rtol=1e-10)


def test_a_non_convex_objective_from_functions_at_a_small_step():
    formula = fo.Objective("(1 - x)^2 + 5*(y - x^2)^2")
    functions = fo.Objective.from_functions(formula, formula.gradient)
    for objective in (formula, functions):
        run = proximal(fo.Problem(ENTROPY, objective), [0.2, 2], 0.01, steps=3)
        assert_allclose(np.diff(np.log(run.w), axis=0), -0.01 * formula.gradient(run.w[1:]), rtol=1e-11)


def test_a_step_with_no_minimizer_fails():
    with pytest.warns(fo.RunWarning, match="could not be solved"):
        run = proximal(fo.Problem("w^2/2", "-w^2/2"), 1, [0.5, 2])
    assert_array_equal(run.status, ["done", "failed"])
    assert_allclose(run.final.ravel(), [2, np.nan])


def test_sampled_rows_give_implicit_sgd():
    problem = fo.Problem(EUCLID, fo.Objective("(dot(x, w) - y)^2/2", data={"x": A, "y": B}))
    w = np.zeros(3)
    for x, y in zip(A, B, strict=True):
        w = w - 5 * x * (x @ w - y) / (1 + 5 * x @ x)
    assert_allclose(proximal(problem, [0, 0, 0], 5, 8, batch_size=1, sampling="one_pass").final, w, rtol=1e-11)
