"""Problems in several variables: a geometry and a constraint for each block."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.optimize import brentq
from scipy.special import softmax

import flowopt as fo
from flowopt.potentials import burg, entropy, euclidean, hyperbolic, mahalanobis, p_norm

RNG = np.random.default_rng(2)
A = RNG.normal(size=(3, 4))
SHAPES = {"x": 3, "y": 4}
LOSS = fo.Objective("sum((A @ y - x)^2)/2", variables=SHAPES, params={"A": A})
START = {"x": [0.2, 0.3, 0.5], "y": [0.1, 0.2, 0.3, 0.4]}
FLAT = np.concatenate([*START.values()])


def slopes(w):
    residual = A @ w[3:] - w[:3]
    return -residual, A.T @ residual


def test_the_flow_of_a_diagonal_network_is_the_hyperbolic_flow():
    x, y, alpha = RNG.normal(size=(5, 20)), RNG.normal(size=5), 0.3
    network = fo.Objective("sum((X @ (u^2 - v^2) - y)^2)/2", variables={"u": 20, "v": 20}, params={"X": x, "y": y})
    times, start = np.linspace(0, 0.5, 6), np.full(20, alpha)
    flow = fo.flow(fo.Problem(euclidean(), network), {"u": start, "v": start}, t=times)
    linear = fo.Problem(hyperbolic(2 * alpha**2), "sum((X @ w - y)^2)/2", params={"X": x, "y": y})
    assert_allclose(flow.evaluate("u^2 - v^2"), fo.flow(linear, np.zeros(20), t=4 * times).w, atol=1e-7)
    assert_allclose(flow.evaluate("u*v"), np.full((6, 20), alpha**2), rtol=1e-6)


@pytest.mark.parametrize("geometry", [entropy(), {"y": entropy(), "x": "sum(x*log(x))"}], ids=["one", "each"])
@pytest.mark.parametrize("runs", [1, 70, 300])
def test_a_product_of_simplices_takes_a_softmax_for_each(geometry, runs):
    problem = fo.Problem(geometry, LOSS, {"x": fo.Simplex(), "y": fo.Simplex()})
    w = FLAT
    for _ in range(20):
        w = np.concatenate([softmax(np.log(own) - 0.3 * g) for own, g in zip((w[:3], w[3:]), slopes(w), strict=True)])
    assert_allclose(fo.mirror_descent(problem, START, np.full(runs, 0.3), steps=20).final[-1], w, rtol=1e-12)
    assert [space.softmax for space in problem._space.spaces] == [(1, 1), (1, 1)]

    def replicator(_, w):
        return np.concatenate([-own * (g - own @ g) for own, g in zip((w[:3], w[3:]), slopes(w), strict=True)])

    truth = solve_ivp(replicator, (0, 3), FLAT, "DOP853", rtol=1e-12, atol=1e-14).y[:, -1]
    assert_allclose(fo.flow(problem, np.tile(FLAT, (runs, 1)), t=3).final[-1], truth, rtol=1e-6)
    assert_allclose(problem.field(START), replicator(0, FLAT), atol=1e-15)


def test_each_block_keeps_its_own_geometry_and_inverse():
    q = np.diag([1.0, 2, 3, 4]) + 0.5
    problem = fo.Problem({"x": "sum(cosh(w) + w^2/2)", "y": mahalanobis(q)}, LOSS)
    gx, gy = slopes(FLAT)
    x = [brentq(lambda w, z=z: np.sinh(w) + w - z, -9, 9, xtol=1e-15) for z in np.sinh(FLAT[:3]) + FLAT[:3] - 0.1 * gx]
    y = FLAT[3:] - 0.1 * np.linalg.solve(q, gy)
    assert_allclose(fo.mirror_descent(problem, START, 0.1, steps=1).final, [*x, *y], rtol=1e-12)
    x = FLAT[:3] - 0.1 * gx / (np.cosh(FLAT[:3]) + 1)
    assert_allclose(fo.natural_gradient(problem, START, 0.1, steps=1).final, [*x, *y], rtol=1e-12)
    study = fo.compare(problem, START, t=1)
    assert_allclose([*study.order.values()], 1, atol=0.1)


def test_a_potential_in_blocks_splits_into_its_terms():
    shapes, m = {"X": (2, 2), "u": 2, "s": ()}, np.array([[1.0, 2], [3, 4]])
    psi = fo.Potential("sum(X*log(X/M)) + p*sum(u^2)/2 - p*log(s)", variables=shapes, params={"M": m, "p": 2})
    w = np.array([1.0, 2, 3, 5, -1, 4, 0.5])
    theta = [*(np.log(w[:4] / m.ravel()) + 1), -2, 8, -4]
    assert_allclose(psi.gradient(w), theta)
    assert_allclose(psi.inverse_gradient(theta), w)
    assert_allclose(psi.hessian(w), np.diag([*1 / w[:4], 2, 2, 8]))
    assert_allclose(psi.divergence(2 * w, w), psi(2 * w) - psi(w) - w @ theta)
    assert psi._routines.has_closed_inverse
    assert psi.bounds(7)[0].tolist() == [0, 0, 0, 0, -np.inf, -np.inf, 0]
    assert_allclose(psi.with_params(M=2 * m, p=1).gradient(w), [*(np.log(w[:4] / m.ravel() / 2) + 1), -1, 4, -2])
    assert_allclose(pickle.loads(pickle.dumps(psi)).gradient(w), theta)
    with pytest.raises(fo.DomainError, match=r"X\[1, 0\] = -3"):
        psi(w * [1, 1, -1, 1, 1, 1, 1])


@pytest.mark.parametrize(
    ("formula", "variables", "d"),
    [
        ("sum(u^2) + sum((u - v)^2) + sum(exp(v))", {"u": 2, "v": 2}, 4),
        ("sum(w^2) + sum((w[1:] - w[:-1])^4)", None, 6),
        ("sum(w^2) + sum((w[1:] - w[:-1])^2)", None, 300),
        ("sum(w*log(w)) + w[2]^2", None, 3),
        ("trace(X.T @ Q @ X) + sum(X^4)", {"X": (2, 3)}, 6),
        ("sum(w^2) - log(prod(w))", None, 3),
    ],
)
def test_a_potential_that_couples_blocks_or_neighbours_is_inverted(formula, variables, d):
    psi, w = fo.Potential(formula, variables=variables, params={"Q": [[2, 1], [1, 3]]}), RNG.uniform(0.2, 2, d)
    assert_allclose(psi.inverse_gradient(psi.gradient(w)), w, rtol=1e-10)
    assert_allclose(psi.divergence(2 * w, w), psi(2 * w) - psi(w) - w @ psi.gradient(w), rtol=1e-10)


@pytest.mark.parametrize(
    ("formula", "variables"),
    [
        ("sum(u^2) + 3*dot(u, v) + sum(v^2)", {"u": 2, "v": 2}),
        ("sum(u^2)", {"u": 2, "v": 2}),
        ("trace(X @ X)", {"X": (2, 2)}),
    ],
)
def test_a_potential_in_blocks_must_be_strictly_convex(formula, variables):
    with pytest.raises(fo.FormulaError, match="not strictly convex"):
        fo.Potential(formula, variables=variables)


def test_the_order_of_the_geometry_holds_and_the_objective_may_use_less():
    psi = fo.Potential("s^2/2 + sum(y^2)/2 + sum(x^2)/2", variables={"s": (), "y": 4, "x": 3})
    gx, gy = slopes(FLAT)
    assert_allclose(fo.Problem(psi, LOSS).field({**START, "s": 1}), -np.array([0, *gy, *gx]))
    assert_allclose(fo.Problem(psi, "s*sum(x)").field({**START, "s": 2}), [-1, 0, 0, 0, 0, -2, -2, -2])
    assert_allclose(fo.Problem(psi, fo.Objective("s^2")).field({**START, "s": 2}), [-4, *[0] * 7])
    lone = fo.Objective("dot(c, x)", variables={"x": 3}, params={"c": [1, 2, 3]})
    assert_allclose(fo.Problem(psi, lone).field({**START, "s": 2}), [0, 0, 0, 0, 0, -1, -2, -3])
    assert_allclose(fo.Problem(psi, "sum(w)").field({**START, "s": 2}), -np.ones(8))


def test_named_variables_are_blocks_too():
    problem = fo.Problem({"y": "y^2/2", "x": entropy()}, "x + y", {"y": fo.Box(0.5, None)})
    assert_allclose(fo.flow(problem, {"x": 2, "y": 1}, t=1).final, [2 / np.e, 0.5], rtol=1e-6)
    assert_allclose(fo.mirror_descent(problem, [2, 1], 0.25, steps=4).final, [2 / np.e, 0.5])
    named = fo.Problem("x^2 + x*y + y^2", "x - y", {"x": fo.Box(0, 1)})
    assert_allclose(fo.mirror_descent(named, [0, 0], 1, steps=1).final, [0, 0.5], atol=1e-12)


@pytest.mark.parametrize("scheme", ["mirror_descent", "natural_gradient"])
def test_each_block_is_projected_on_its_own_set(scheme):
    problem = fo.Problem(euclidean(), LOSS, {"x": fo.Ball(0.7), "y": fo.Box(0.1, 0.4)})
    w = FLAT
    for _ in range(10):
        x, y = (own - 0.2 * g for own, g in zip((w[:3], w[3:]), slopes(w), strict=True))
        w = np.array([*x / max(1, np.linalg.norm(x) / 0.7), *y.clip(0.1, 0.4)])
    assert_allclose(fo.run(problem, scheme, START, 0.2, steps=10).final, w, rtol=1e-12)


@pytest.mark.parametrize(
    ("geometry", "constraint"),
    [
        (euclidean(), {"x": fo.Simplex(), "y": fo.Simplex()}),
        ({"x": burg(), "y": euclidean()}, {"x": fo.Affine([1, 1, 1], 1), "y": fo.Box(0, 0.45)}),
        (p_norm(1.5), {"x": fo.Affine([1, 1, 1], 1)}),
    ],
)
def test_schemes_approach_the_flow_under_a_constraint_for_each_block(geometry, constraint):
    problem = fo.Problem(geometry, LOSS, constraint)
    flow = fo.flow(problem, START, t=2).final
    for scheme in ("mirror_descent", "natural_gradient", "proximal_point", "mirror_prox"):
        assert_allclose(fo.run(problem, scheme, START, 1e-3, t=2, save="last").final, flow, atol=2e-3)
    again = pickle.loads(pickle.dumps(problem))
    assert_allclose(fo.flow(again.with_params(A=A), START, t=2).final, flow)


def test_a_parameter_that_two_blocks_have_takes_their_names():
    problem = fo.Problem({"x": hyperbolic(1), "y": hyperbolic(2)}, LOSS)
    assert (problem.params["beta_x"], problem.params["beta_y"]) == (1, 2)
    theta = problem.with_params(beta_y=5).geometry.gradient(FLAT)
    assert_allclose(theta, np.arcsinh(FLAT / [1, 1, 1, 5, 5, 5, 5]))


def test_the_modified_field_is_written_in_the_entries_of_the_blocks():
    problem = fo.Problem(euclidean(), fo.Objective("s*sum(u^2)", variables={"u": 2, "s": ()}))
    same = fo.Problem(euclidean(), fo.Objective("s*(u1^2 + u2^2)", variables="u1, u2, s"))
    assert fo.modified_field(problem, "mirror_descent", terms=1) == fo.modified_field(same, "mirror_descent", terms=1)


def test_evaluate_gives_any_shape_at_each_point():
    run = fo.mirror_descent(fo.Problem(entropy(), LOSS), START, [0.1, 0.2], steps=4)
    x, y = run.w[..., :3], run.w[..., 3:]
    assert_allclose(run.evaluate("outer(x, y)*A"), x[..., None] * y[..., None, :] * A)
    assert_allclose(run.evaluate("c*x[1]", {"c": 2}), 2 * x[..., 1])
    assert_allclose(run.evaluate("sum(w)"), run.w.sum(axis=-1))
    assert run.evaluate("x - x").shape == (2, 5, 3)
    assert np.isnan(run[0].evaluate("log(-x)")).all()
    assert list(run[0].table().columns) == ["t", "x[0]", "x[1]", "x[2]", "y[0]", "y[1]", "y[2]", "y[3]", "value"]
    plain = fo.mirror_descent(fo.Problem("sum(w^2)/2", "sum(z^2)/2"), [1, 2, 4], 0.5, steps=1)
    assert plain.evaluate("w[1:]").tolist() == plain.evaluate("z[1:]").tolist() == [[2, 4], [1, 2]]
    with pytest.raises(fo.FormulaError, match="'q' is not among the variables"):
        run.evaluate("q*x")


@pytest.mark.parametrize(
    ("geometry", "constraint", "message"),
    [
        ({"x": entropy()}, None, "lacks the block 'y'"),
        ({"x": entropy(), "y": entropy(), "z": entropy()}, None, "names 'z'"),
        ({"x": "x*log(x)", "y": entropy()}, None, "geometry of 'x' is for x"),
        ({"x": mahalanobis(np.eye(2)), "y": entropy()}, None, "geometry of 'x'"),
        (entropy(), {"z": fo.Simplex()}, "names 'z'"),
        (entropy(), {"y": fo.Box(0, [1, 1])}, "but 'y' has 4"),
        (entropy(), {"y": fo.Box(-2, -1)}, "block 'y'.*empty"),
        (fo.Potential("sum(x^2) + sum(y^2)", variables={"x": 3, "y": 5}), None, "Give 'y' the same shape"),
        (p_norm(1.5), {"x": fo.Ball(1)}, "block 'x'"),
    ],
)
def test_a_bad_problem_names_the_block(geometry, constraint, message):
    with pytest.raises(ValueError, match=message):
        fo.Problem(geometry, LOSS, constraint)


def test_a_bad_start_names_the_block():
    problem = fo.Problem({"x": entropy(), "y": euclidean()}, LOSS, {"y": fo.Simplex()})
    with pytest.raises(fo.DomainError, match=r"w0 has y\[0\] = 1, .* outside the constraint Simplex"):
        fo.flow(problem, {**START, "y": [1, 1, 1, 1]}, t=1)
    with pytest.raises(fo.DomainError, match=r"w0 has x\[2\] = -1, which is outside the potential's domain"):
        fo.flow(problem, {**START, "x": [1, 1, -1]}, t=1)


MATRIX = fo.Objective("sum(Y) + s", variables={"Y": (2, 3), "s": ()})


@pytest.mark.parametrize("formula", ["det(Y)", "trace(Y)", "sum(diag(Y))", "sum(Y @ Y)"])
def test_a_matrix_that_is_not_square_is_named_with_both_sides(formula):
    with pytest.raises(fo.FormulaError, match="'Y' has 2 rows, but 'Y' has 3 columns"):
        fo.Objective(formula, variables={"Y": (2, 3)})


def test_geometries_and_bounds_of_another_shape_are_refused():
    turned, lone = fo.Potential("sum(Y^2)", variables={"Y": (3, 2)}), fo.Objective("sum(Y)", variables={"Y": (2, 3)})
    for geometry, objective in (({"Y": turned, "s": "s^2"}, MATRIX), ({"Y": turned}, lone), (turned, lone)):
        with pytest.raises(fo.FormulaError, match=r"Y in R\^3x2.*Y in R\^2x3"):
            fo.Problem(geometry, objective)
    for bounds in ({"Y": fo.Box(np.zeros((3, 2)), 1)}, fo.Box(np.zeros((2, 3)), 1)):
        with pytest.raises(ValueError, match=r"bounds of shape .* Y in R\^2x3"):
            fo.Problem(euclidean(), MATRIX, bounds)


def test_a_matrix_geometry_may_be_typed_with_the_blocks_name():
    problem = fo.Problem({"Y": "sum(Y*log(Y))", "s": "s^2/2"}, MATRIX, {"Y": fo.Simplex()})
    start = np.arange(1, 7).reshape(2, 3) / 21
    assert_allclose(fo.mirror_descent(problem, {"Y": start, "s": 0}, step=1, steps=1).final, [*start.ravel(), -1])
    coupled = fo.Problem({"Y": "sum(Y^2)/2 + sum(sum(Y, axis=1)^2)/2", "s": "s^2/2"}, MATRIX)
    assert_allclose(fo.mirror_descent(coupled, np.zeros(7), step=1, steps=1).final, [*[-0.25] * 6, -1])


def test_blocks_print_as_they_were_typed():
    field = fo.Operator({"x": "2*A @ y", "y": "-y", "s": "sum(x)"}, variables={**SHAPES, "s": ()}, params={"A": A})
    assert repr(field).startswith("Operator([2*(A @ y), -y, sum(x)];")
    typeset = fo.Problem(euclidean(), field)._repr_latex_()
    assert "placed" not in typeset + field._repr_latex_()
    assert r"s &\in \mathbb{R}\end" in typeset
    loss = fo.Objective("trace(R @ Q)", variables={"R": (2, 2), "Q": (2, 2)})
    shown = repr(fo.Problem({"R": fo.potentials.log_det(2), "Q": fo.potentials.von_neumann(2)}, loss))
    assert "eigenvalues(R)" in shown and "eigenvalues(Q)" in shown and "X" not in shown


def test_a_run_made_elsewhere_may_be_a_dict_of_blocks():
    path = {"Y": np.arange(12.0).reshape(2, 2, 3), "s": [5, 6]}
    run = fo.Trajectory.from_arrays(fo.Problem(euclidean(), MATRIX), [0, 1], path)
    assert_allclose(run.evaluate("Y"), path["Y"])
    assert_allclose(run.value, [20, 57])
