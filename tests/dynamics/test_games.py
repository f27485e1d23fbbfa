"""Fields that are no gradients: their Jacobians are not symmetric, and nothing falls along them."""

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.special import rel_entr, softmax

import flowopt as fo

EUCLID, ENTROPY = fo.potentials.euclidean(), fo.potentials.entropy()
LOTKA_VOLTERRA = fo.Problem(EUCLID, fo.Operator(["-x*(y - 2)", "-y*(1 - x)"]))
ROTATION = fo.Problem(EUCLID, fo.Game("x*y", "y"))


def matrix_game(seed, geometry=ENTROPY):
    """A random game on two simplices, its equilibrium, which is interior, and a start."""
    rng = np.random.default_rng(seed)
    p, q, x, y = rng.dirichlet([9, 9, 9], 4)
    A = (np.eye(3) - p) @ rng.normal(size=(3, 3)) @ (np.eye(3) - q).T * 2
    game = fo.Game("x @ A @ y", "y", variables={"x": 3, "y": 3}, params={"A": A})
    problem = fo.Problem({"x": geometry, "y": geometry}, game, {"x": fo.Simplex(), "y": fo.Simplex()})
    return problem, np.append(p, q), np.append(x, y)


def test_lotka_volterra_has_the_known_modified_equation():
    # Hairer, Lubich and Wanner's example: Euler's method follows f - h f'f/2.
    x, y = LOTKA_VOLTERRA.variables
    field, eta = fo.modified_field(LOTKA_VOLTERRA, "mirror_descent"), sp.Symbol("eta", real=True)
    known = [x * (y - 2) - eta * x * (y**2 - x * y - 3 * y + 4) / 2, y * (1 - x) - eta * y * (x**2 - x * y + 1) / 2]
    assert sp.expand(field - sp.Matrix(known)).is_zero_matrix


@pytest.mark.parametrize("scheme", ["mirror_descent", "natural_gradient", "proximal_point", "optimistic"])
@pytest.mark.parametrize("geometry", [ENTROPY, fo.potentials.mahalanobis([[2, 1], [1, 3]])], ids=["entropy", "coupled"])
def test_each_term_gains_an_order_and_the_error_is_predicted(geometry, scheme):
    problem = fo.Problem(geometry, fo.Operator(["x*y - 1", "y - x^2"]))
    errors = [
        fo.run(problem, scheme, [2, 1], h, t=1).final
        - fo.modified_flow(problem, scheme, [2, 1], 1, step=h, terms=2).final
        for h in (0.01, 0.005)
    ]
    assert np.log2(np.divide(*np.linalg.norm(errors, axis=1))) == pytest.approx(3, abs=0.15)
    study = fo.compare(problem, [2, 1], 1, step=[2e-3, 1e-3], schemes=scheme)
    assert_allclose(study.predicted[scheme], study.error[scheme], rtol=0.02)


@pytest.mark.parametrize("seed", range(2))
def test_a_zero_sum_game(seed):
    problem, equilibrium, start = matrix_game(seed)

    def divergence(run):
        return rel_entr(equilibrium, run.w).sum(axis=-1)

    first = rel_entr(equilibrium, start).sum()
    assert_allclose(divergence(fo.flow(problem, start, 50)), first, rtol=1e-7)
    gained = divergence(fo.mirror_descent(problem, start, 0.01, t=50))[-1] - first
    predicted = divergence(fo.modified_flow(problem, "mirror_descent", start, 50, step=0.01))[-1] - first
    assert gained > 0.01 * first
    assert gained == pytest.approx(predicted, rel=0.01)
    for scheme, step, steps in ("optimistic", 0.3, 10**5), ("mirror_prox", 0.3, 10**5), ("proximal_point", 1e3, 20):
        assert_allclose(fo.run(problem, scheme, start, step, steps=steps, save="last").final, equilibrium, atol=1e-6)


@pytest.mark.parametrize("step", [1e-3, 0.5, 7, 1e4])
def test_the_proximal_point_is_implicit_euler(step):
    J = np.random.default_rng(0).normal(size=(4, 4))
    J += 0.1 * np.eye(4) - J.T
    run = fo.run(
        fo.Problem(EUCLID, fo.Operator("J @ w", params={"J": J})), "proximal_point", [1, 2, 3, 4], step, steps=1
    )
    assert_allclose(run.final, np.linalg.solve(np.eye(4) + step * J, [1, 2, 3, 4]), rtol=1e-10)
    for geometry, project in (ENTROPY, softmax), (EUCLID, lambda z: EUCLID.project(z, fo.Simplex())):
        problem, _, start = matrix_game(3, geometry)
        w = fo.run(problem, "proximal_point", start, step, steps=1).final
        z = geometry.gradient(start) - step * problem.objective.gradient(w)
        assert_allclose(w, np.append(project(z[:3]), project(z[3:])), atol=1e-9)


@pytest.mark.parametrize("step", [3, 1e4])
def test_the_proximal_point_converges_where_theta_is_zero(step):
    predators = fo.Problem(ENTROPY, fo.Operator(["y - 1", "1 - x"]))
    assert_allclose(fo.run(predators, "proximal_point", [0.3, 2], step, steps=40).final, 1, rtol=1e-13)


@pytest.mark.parametrize("method", ["auto", "compiled", "Radau", "BDF"])
def test_a_stiff_field_whose_jacobian_is_far_from_symmetric(method):
    J = np.array([[1, 0], [-1e6, 1e6]])
    flow = fo.flow(fo.Problem(EUCLID, fo.Operator("J @ w", params={"J": J})), [1, 0], 3, method=method)
    assert_allclose(flow.final, expm(-3 * J) @ [1, 0], rtol=1e-8)
    assert flow.steps < 2000


@pytest.mark.parametrize(
    ("problem", "start"),
    [
        (ROTATION, [1, 0]),
        (LOTKA_VOLTERRA, [[2, 2], [1, 0.5]]),
        (fo.Problem(EUCLID, fo.Operator(["-y", "x - (1 - x^2)*y"])), [0.1, 0]),
        matrix_game(0)[::2],
    ],
)
def test_an_orbit_says_that_it_never_rests(problem, start):
    with pytest.warns(fo.RunWarning, match="never comes to rest"):
        assert np.all(fo.flow(problem, start, np.inf).status == "diverged")


def test_a_slow_spiral_comes_to_rest():
    problem = fo.Problem(EUCLID, fo.Operator(["y + (x - 1)/100", "1 - x + y/100"]))
    assert_allclose(fo.flow(problem, [[2, 2], [0, 0]], np.inf, save="last").final, [[1, 0]] * 2, atol=1e-8)


@pytest.mark.parametrize(
    "operator",
    [
        fo.Game("(x - 3)^2/2 + x*y - (y + 2.5)^2/2 + abs(x) - abs(y)", "y"),
        fo.Operator(["x - 3 + y + sign(x)", "y + 2.5 - x + sign(y)"]),
        fo.Game("sum((x - 3)^2/2 + x*y - (y + 2.5)^2/2 + abs(x) - abs(y))", "y", variables={"x": 1, "y": 1}),
    ],
)
def test_kinks_hold_in_a_game(operator):
    problem = fo.Problem(EUCLID, operator)
    runs = [fo.run(problem, scheme, [-1, 1], 0.5, steps=99) for scheme in ("proximal_gradient", "proximal_point")]
    for run in fo.flow(problem, [-1, 1], np.inf), *runs:
        assert run.final.tolist() == [pytest.approx(2), 0]


def test_a_batch_of_euclidean_games_slides_on_both_simplices():
    problem, starts = matrix_game(1, EUCLID)[0], np.random.default_rng(0).dirichlet([0.3] * 3, (9, 2)).reshape(9, 6)
    flow = fo.flow(problem, starts, np.linspace(0, 3, 31))
    assert (flow.w == 0).any()
    assert_allclose(flow.w.reshape(-1, 3).sum(axis=1), 1, rtol=1e-14)
    errors = [np.abs(fo.mirror_descent(problem, starts, 0.1 / k, t=3, save=k).w - flow.w).max() for k in (500, 2000)]
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.05)


def test_an_operator_has_no_value_to_compare():
    with pytest.raises(ValueError, match="Operator has none"):
        fo.compare(LOTKA_VOLTERRA, [1, 1], 1, norm="objective")
