"""Stability where the Jacobian is not symmetric, against the eigenvalues of steps that are written out in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flowopt as fo

EUCLID, ENTROPY = fo.potentials.euclidean(), fo.potentials.entropy()
MD, HEAVY_BALL = "mirror_descent", fo.schemes.heavy_ball(0.2)
TYPED = {
    MD: "g = grad(w); theta = theta - step*g",
    "mirror_prox": "u = primal(theta - step*grad(w)); theta = theta - step*grad(u)",
    **{f"{name}_dual": str(fo.RungeKutta(name)) for name in ("heun", "rk4")},
}


def spiral(damping):
    return fo.Problem(EUCLID, fo.Operator(["a*x + y", "a*y - x"], params={"a": damping}))


def step_matrix(scheme, a):
    """For the field `a @ w`, with the step size in `a`. Memory follows the point."""
    one, zero = np.eye(len(a)), 0 * a
    if scheme is HEAVY_BALL:
        return np.block([[one - a, 0.2 * one], [-a, 0.2 * one]])
    if scheme == "optimistic":
        return np.block([[one - 2 * a, one], [a, zero]])
    terms = {MD: [1], "mirror_prox": [1, 1], "heun_dual": [1, 1 / 2], "rk4_dual": [1, 1 / 2, 1 / 6, 1 / 24]}[scheme]
    return one + sum(c * np.linalg.matrix_power(-a, k) for k, c in enumerate(terms, 1))


def assert_critical(found, matrix_at):
    radii = [np.abs(np.linalg.eigvals(matrix_at(found * share))).max() for share in (0.3, 0.7, 1 - 1e-5, 1 + 1e-5)]
    assert max(radii[:3]) < 1 + 1e-14 < radii[3]


@pytest.mark.parametrize(
    ("damping", "limits"),
    [
        (1, {MD: 1, "natural_gradient": 1, "proximal_point": np.inf}),
        (1e-3, {MD: 2e-3 / (1 + 1e-6)}),
        (0, {MD: 0, "heun_dual": 0, "mirror_prox": 1, "rk4_dual": 8**0.5, "optimistic": 3**-0.5, HEAVY_BALL: 0}),
    ],
)
def test_spirals_and_rotations(damping, limits):
    for scheme, limit in limits.items():
        for each in [scheme, *([fo.Scheme(TYPED[scheme])] if scheme in TYPED else [])]:
            assert fo.critical_step(spiral(damping), each, [1e-4, 0]) == pytest.approx(limit, rel=1e-7), each


@pytest.mark.parametrize("d", [4, 60])
@pytest.mark.parametrize("scheme", [*TYPED, "optimistic", HEAVY_BALL], ids=str)
def test_a_monotone_operator_under_entropy(scheme, d):
    rng = np.random.default_rng(d)
    root, skew, c = rng.normal(size=(d, d)), rng.normal(size=(d, d)), rng.uniform(0.5, 2, d)
    matrix = root @ root.T / d + skew - skew.T
    problem = fo.Problem(ENTROPY, fo.Operator("K @ (w - c)", variables={"w": d}, params={"K": matrix, "c": c}))
    assert_critical(fo.critical_step(problem, scheme, c.round(3)), lambda step: step_matrix(scheme, step * matrix * c))


def entropic_game(payoff):
    game = fo.Game("x @ A @ y", "y", variables={"x": len(payoff), "y": len(payoff.T)}, params={"A": payoff})
    return fo.Problem({"x": ENTROPY, "y": ENTROPY}, game, {"x": fo.Simplex(), "y": fo.Simplex()})


@pytest.mark.parametrize("dominated", [0, 1])
def test_a_game_on_a_product_of_simplices(dominated):
    payoff = np.array([[0.0, 1, -2], [-1, 0, 4], [2, -4, 0]])
    p, zero = np.array([4, 2, 1]) / 7, np.zeros((3, 3))
    mirror = np.diag(p) - np.outer(p, p)
    jacobian = np.block([[zero, payoff @ mirror], [-payoff.T @ mirror, zero]])
    frequency = np.abs(np.linalg.eigvals(jacobian)).max()
    problem = entropic_game(np.vstack([payoff, np.ones((dominated, 3))]))
    point = np.r_[p, [1e-5] * dominated, p].round(5)
    for scheme, limit in {MD: 0, "mirror_prox": 1, "rk4_dual": 8**0.5, "optimistic": 3**-0.5}.items():
        assert fo.critical_step(problem, scheme, point) == pytest.approx(limit / frequency, rel=1e-7), scheme


def test_an_equilibrium_on_a_sphere():
    matrix, w = np.array([[1, 0.5, 0], [-0.5, 2, 3], [0, -3, 1]]), np.array([0.6, 0.8, 0])
    field = fo.Operator("K @ w - b", variables={"w": 3}, params={"K": matrix, "b": matrix @ w + 0.5 * w})
    found = fo.critical_step(fo.Problem(EUCLID, field, fo.Ball(1)), MD, w + 3e-4)
    assert_critical(found, lambda step: (np.eye(3) - np.outer(w, w)) @ (np.eye(3) - step * matrix) / (1 + 0.5 * step))


def test_what_needs_an_objective_or_an_equilibrium_is_refused():
    game = fo.Problem(EUCLID, fo.Game("x*y + x^2", "y"))
    for call, message in [
        (lambda: fo.critical_step(spiral(-0.1), MD, [0, 0]), "repels"),
        (lambda: fo.critical_step(spiral(1), MD, [0.1, 0]), "not an equilibrium"),
        (lambda: fo.relative_smoothness(game), "this Game is not a gradient"),
        (lambda: fo.strong_convexity(game.objective, None), "this Game is not a gradient"),
        (lambda: fo.learning.erm(spiral(1)), "this Operator is not a gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_largest_norm_of_a_field():
    assert fo.lipschitz(spiral(1).objective, fo.Ball(3)).value == pytest.approx(3 * 2**0.5)


@pytest.mark.parametrize("scheme", [MD, "mirror_prox", "optimistic"])
def test_exponents_of_a_spiral(scheme):
    step = np.array([0.1, 0.3, 0.4])
    radii = [np.abs(np.linalg.eigvals(step_matrix(scheme, h * np.array([[1, 1], [-1, 1]])))).max() for h in step]
    diagram = fo.bifurcation(spiral(1), scheme, [1, 0.5], step)
    assert_allclose(diagram.lyapunov, np.log(radii), atol=2e-4)  # A mean over 5,000 steps of a turning tangent.
    assert_array_equal(diagram.period, 1)


def test_a_spiral_that_dies_out_slowly_has_the_period_one():
    """At the step 1 it turns by a quarter."""
    field = fo.Operator(["x + y", "y - x + x^3/10"])
    diagram = fo.bifurcation(fo.Problem(EUCLID, field), MD, [0.3, 0], [0.9, 0.999, 0.9999], steps=1000)
    assert_array_equal(diagram.period, 1)


def test_a_circle_is_no_doubling():
    """The delayed logistic map, whose fixed point gives way to an invariant circle at the step 1."""
    problem = fo.Problem(EUCLID, "w")
    rule = fo.Scheme("x = w; w = (1 + step)*w*(1 - old); old = x", state={"old": "w"})
    diagram = fo.bifurcation(problem, rule, 0.3, [0.9, 1.1])
    assert (diagram.period.tolist(), diagram.doublings.size) == ([1, 0], 0)
    assert_allclose(diagram.lyapunov, [np.log(0.9) / 2, 0], atol=1e-3)


def test_exponents_of_a_game():
    problem = entropic_game(np.array([[1.0, -1], [-1, 1]]))
    step = np.array([0.3, 0.7])
    diagram = fo.bifurcation(problem, "mirror_prox", {"x": [0.6, 0.4], "y": [0.3, 0.7]}, step)
    assert_allclose(diagram.lyapunov, np.log(1 - step**2 + step**4) / 2, atol=1e-10)
    assert_array_equal(diagram.period, 1)
