import numpy as np
import pytest
from scipy.special import softmax

import flowopt as fo
from flowopt.dynamics.integrators import stepwise

P = fo.potentials
SIMPLEX = fo.Simplex()


def test_large_gradients_on_the_simplex():
    run = fo.mirror_descent(fo.Problem(P.entropy(), "-1000*x - 999*y", SIMPLEX), [0.5, 0.5], 1, steps=1)
    np.testing.assert_allclose(run.final, softmax([1000, 999]), rtol=1e-12)


@pytest.mark.parametrize("psi", ["sum(w*log(w))", "sum(w*log(w) + w^2)", "sum(w*log(w)) + sum(w^2)^2", "sum(w^2)"])
def test_a_weight_that_underflows_comes_back(psi):
    gradients = iter([[800.0, 0], [-800.0, 0]])
    objective = fo.Objective.from_functions(lambda w: 0.0, lambda w: np.array(next(gradients, [0.0, 0])))
    run = fo.mirror_descent(fo.Problem(psi, objective, SIMPLEX), [0.5, 0.5], 1, steps=2)
    assert run.w[1, 0] < 1e-299
    # A face, unlike an underflow, forgets how hard it was pressed.
    np.testing.assert_allclose(run.final, [0.5, 0.5] if "log" in psi else [1, 0], atol=1e-12)


def test_the_flow_and_natural_gradient_keep_the_sum():
    problem, start = fo.Problem("x*log(x) + y*log(y) + z*log(z)", "y + 2*z", SIMPLEX), [1 / 3] * 3
    np.testing.assert_allclose(fo.flow(problem, start, np.log(2)).final, np.array([4, 2, 1]) / 7, rtol=1e-8)
    np.testing.assert_allclose(fo.natural_gradient(problem, start, 0.3, steps=1).final * 3, [1.3, 1, 0.7])


def test_natural_gradient_is_not_clipped_where_the_metric_is_infinite():
    problem = fo.Problem(P.entropy(), "(x - 0.5)^2 + (y - 0.3)^2 + 2*(z - 0.2)^2", SIMPLEX)
    with pytest.warns(fo.RunWarning):
        assert fo.natural_gradient(problem, [0.4, 0.1, 0.5], 1.5, steps=50).status == "left_domain"


@pytest.mark.parametrize("make", [P.entropy, P.euclidean])
def test_no_false_rest_in_a_corner(make):
    problem = fo.Problem(make(), "(x - 0.5)^2 + (y - 0.3)^2 + (z - 0.2)^2", SIMPLEX)
    np.testing.assert_allclose(fo.flow(problem, [1, 1e-30, 1e-30], np.inf).final, [0.5, 0.3, 0.2], rtol=1e-7)


@pytest.mark.parametrize("method", ["auto", "compiled", "Radau"])
def test_a_flow_that_slides_and_leaves_matches_its_closed_form(method):
    # x = t, and y' = x - 1 except on the floor, which y meets at t = 1/2 and leaves at t = 1.
    objective = fo.Objective.from_functions(lambda w: 0.0, lambda w: np.array([-1, 1 - w[0]]))
    t = np.linspace(0, 2, 21)
    run = fo.flow(fo.Problem(P.euclidean(), objective, fo.Box(0, np.inf)), [0, 3 / 8], t, method=method)
    y = np.where(t < 1, np.maximum((t - 1) ** 2 / 2 - 1 / 8, 0), (t - 1) ** 2 / 2)
    np.testing.assert_allclose(run.w, np.c_[t, y], atol=1e-8)


VALLEY = "(x - 0.6)^2/2 + 4*(y - x + 0.3)^2"
SLIDING = {
    "box": (P.euclidean, VALLEY, fo.Box(0, 1), [0.0, 0.02]),
    "entropy in a box": (P.entropy, "(x - 2)^2/2 + 4*(y - x + 0.6)^2", fo.Box([0, 0.3], 3), [0.1, 0.35]),
    "simplex": (P.euclidean, "(x - 0.6)^2 + 4*(y - x + 0.4)^2 + 0*z", SIMPLEX, [0.0, 0.02, 0.98]),
    "ball": (P.euclidean, "(x - 0.9)^2/2 + 4*(y + 1.4 - 1.4*x)^2", fo.Ball(1), [-0.5, -0.7]),
    "coupled, in a ball": (
        lambda: "x^2/2 + x*y/4 + y^2/2",
        "(x - 0.9)^2/2 + 4*(y + 1.4 - 1.4*x)^2",
        fo.Ball(1, 3),
        [-0.5, -0.7],
    ),
    "sublevel": (lambda: P.hyperbolic(1), "(x - 0.9)^2/2 + 4*(y + 1.4 - 1.4*x)^2", fo.Sublevel(-1.5), [-0.5, -0.7]),
}


@pytest.mark.parametrize("name", SLIDING)
def test_schemes_converge_to_a_flow_that_slides_along_a_face_and_leaves_it(name):
    make, objective, constraint, start = SLIDING[name]
    problem, t = fo.Problem(make(), objective, constraint), np.linspace(0, 4, 201)
    path = fo.flow(problem, start, t).w
    # On a face, some small move leaves the set.
    moves = 1e-6 * np.array([[0, -1, 1], [-1, 0, 1]])[:, : len(start)]
    on_face = np.any([~problem._space.contains(path + move) for move in moves], axis=0)
    assert on_face.sum() > 3 and not on_face[-1]
    for scheme in (fo.mirror_descent, fo.natural_gradient):
        errors = [np.abs(scheme(problem, start, 0.02 / k, t=4, save=k).w - path).max() for k in (10, 40)]
        assert np.log(errors[0] / errors[1]) / np.log(4) == pytest.approx(1, abs=0.1)


def test_the_field_is_projected_on_the_tangent_cone():
    problem = fo.Problem(P.euclidean(), "3*x + y + 0*z", SIMPLEX)
    fields = problem.field([[0, 0.5, 0.5], [1, 0, 0], [0, 0, 1]])
    np.testing.assert_allclose(fields, [[0, -0.5, 0.5], [-5 / 3, 1 / 3, 4 / 3], [0, 0, 0]], atol=1e-14)


@pytest.mark.parametrize("constraint", [SIMPLEX, fo.Box(0.2, 1), fo.Ball(0.75)], ids=str)
def test_a_hessian_given_as_a_metric_has_the_same_paths(constraint):
    metric, objective = fo.Metric([["1/x", 0], [0, "1/y"]], domain=(0, None)), "(x - 2)^2 + 3*x*y"
    first, second = (fo.Problem(geometry, objective, constraint) for geometry in (metric, P.entropy()))
    for solve in (lambda p: fo.flow(p, [0.5, 0.5], 2), lambda p: fo.natural_gradient(p, [0.5, 0.5], 0.1, t=2)):
        np.testing.assert_allclose(solve(first).final, solve(second).final, rtol=1e-6, atol=1e-10)


def test_a_flow_under_several_rows_ends_at_the_constrained_minimizer():
    rng = np.random.default_rng(0)
    rows, target, start = rng.normal(size=(2, 5)), rng.normal(size=5), rng.normal(size=5)
    plane = fo.Affine(rows, rows @ start)
    problem = fo.Problem(P.p_norm(1.5), fo.Objective("sum((w - c)^2)", params={"c": target}), plane)
    expected = target - np.linalg.pinv(rows) @ rows @ (target - start)
    np.testing.assert_allclose(fo.flow(problem, start, np.inf).final, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("psi", "constraint", "named"),
    [("x^2 + y^2", fo.Ball(1, 1), "corners"), ("x^2 + x*y + y^2", fo.Box(0, 1), "not diagonal")],
)
def test_other_flows_are_refused_by_name_while_schemes_run(psi, constraint, named):
    problem = fo.Problem(psi, "(x - 2)^2 + (y + 1)^2/4", constraint)
    with pytest.raises(ValueError, match=named):
        fo.flow(problem, [0.2, 0.2], 1)
    for scheme in (fo.mirror_descent, fo.natural_gradient):
        np.testing.assert_allclose(scheme(problem, [0.2, 0.2], 0.2, steps=200).final, [1, 0], atol=1e-12)


@pytest.mark.parametrize("method", ["auto", "compiled", "RK45", "DOP853", "Radau"])
@pytest.mark.parametrize("depth", [1e-4, 1e-6, 1e-7, 1e-8])
def test_a_flow_that_grazes_a_face(depth, method):
    """Free, y = exp(-2 t) - exp(-4 t) would peak at 1/4. It slides along y = top until x = 3 top."""
    top = 0.25 - depth
    u = 0.5 + np.sqrt(depth)
    remaining = 1 + np.log(u) / 2 - np.log((u + u**2 - top / 3) / (8 * top / 3)) / 3
    exact = top * (2 * np.exp(-2 * remaining) + np.array([1, -1]) * np.exp(-4 * remaining))
    problem = fo.Problem("(x^2 + y^2)/2", "(3*x^2 + 3*y^2 - 2*x*y)/2", fo.Box(-9, [9, top]))
    np.testing.assert_allclose(fo.flow(problem, [2, 0], 1, method=method).final, exact, rtol=5e-9)


@pytest.mark.parametrize("name", SLIDING)
def test_a_batch_meets_its_faces_in_compiled_code(name, monkeypatch):
    make, objective, constraint, start = SLIDING[name]
    problem, t = fo.Problem(make(), objective, constraint), np.linspace(0, 4, 9)
    starts = fo.mirror_descent(problem, start, np.linspace(1e-3, 0.1, 67), steps=1).final
    expected = fo.flow(problem, starts[::22], t, method="LSODA", rtol=1e-11).w
    monkeypatch.setattr(stepwise, "integrate", None)
    run = fo.flow(problem, starts, t)
    np.testing.assert_allclose(run.w[::22], expected, atol=2e-9)
    assert problem._space.contains(run.w.reshape(-1, len(start))).all()
    assert run.steps.max() < 400


@pytest.mark.parametrize("seed", range(3))
def test_flows_on_degenerate_polytopes_rest_at_the_projection(seed):
    rng = np.random.default_rng(seed)
    sums = np.vstack([np.kron(np.eye(3), [1, 1, 1]), np.kron([1, 1, 1], np.eye(3))])
    for rows, vertex in (sums, np.eye(3).ravel()), (np.ones((1, 9)) / 3, np.arange(9) < 3):
        polytope, goal = [fo.Affine(rows, 1), fo.Box(0, 1)], 2 * rng.normal(size=9)
        problem = fo.Problem(P.euclidean(), "sum((w - c)^2)", polytope, params={"c": goal})
        for starts in vertex, [vertex, np.full(9, 1 / 3), vertex * (1 - 3e-10)] * 2:
            final = fo.flow(problem, starts, np.inf).final
            np.testing.assert_allclose(final - P.euclidean().project(goal, polytope), 0, atol=1e-8)
