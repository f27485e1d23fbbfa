import numpy as np
import pytest

import flowopt as fo

Q = np.array([[2.0, 1, 0], [1, 3, -1], [0, -1, 1]])
P = fo.potentials
SIMPLEX = fo.Simplex()


@pytest.mark.parametrize(
    ("make", "region", "norm", "dimension", "expected"),
    [
        (P.euclidean, fo.Ball(1), 2, None, 1),
        (P.euclidean, fo.Ball(1), 1, 7, 1 / 7),
        (P.euclidean, None, np.inf, 4, 1),
        (lambda: P.mahalanobis(Q), fo.Ball(2), Q, None, 1),
        (lambda: P.mahalanobis(Q), fo.Box(-1, 1), 2, None, np.linalg.eigvalsh(Q)[0]),
        (lambda: P.p_norm(1.5), fo.Ball(1, 1.5), 1.5, None, 1),
        (lambda: P.p_norm(1.2), fo.Ball(1), 1.2, 20, 1),
        (lambda: P.p_norm(1.5), fo.Sublevel(1), 1.5, 2, 1),
        (P.entropy, SIMPLEX, 1, None, 1),
        (P.entropy, SIMPLEX, 1, 50, 1),
        (lambda: "sum(w*log(5*w))", fo.Ball(1, 1), 1, 5, 1),
        (P.entropy, SIMPLEX, 2, 4, 2),
        (P.entropy, fo.Box(0, [1, 2, 4]), 2, None, 1 / 4),
        (P.entropy, fo.Ball(3, 1), 1, None, 1 / 3),
        (P.burg, fo.Box(0, 2), 2, None, 1 / 4),
        (P.fermi_dirac, None, 2, 6, 4),
        (lambda: "(x - 0.3)^4 + y^2", fo.Ball(1), 2, None, 0),
    ],
)
def test_strong_convexity(make, region, norm, dimension, expected):
    found = fo.strong_convexity(make(), region, norm, dimension=dimension)
    assert found.value == pytest.approx(expected, rel=1e-6, abs=1e-9)
    assert isinstance(region, fo.Sublevel | None) or region.contains(found.witness)


@pytest.mark.parametrize(
    ("formula", "region", "norm", "expected"),
    [
        ("3*x - 4*y", fo.Ball(1), 2, 5),
        ("3*x - 4*y", fo.Ball(1), 1, 4),
        ("3*x - 4*y", None, np.inf, 7),
        ("3*x - 4*y", fo.Ball(1), 3, (3**1.5 + 8) ** (2 / 3)),
        ("3*x - 4*y", fo.Ball(1), np.diag([9, 16]), 2**0.5),
        ("x + 2*y + 6*z", SIMPLEX, 1, 2.5),
        ("x + 2*y + 6*z", SIMPLEX, 2, 14**0.5),
        ("x + 2*y + 6*z", SIMPLEX, np.inf, 5),
        ("x + 3*y", SIMPLEX, 3, 2 / 2 ** (1 / 3)),
        ("x + y + z", SIMPLEX, 2, 0),
        ("(x - 3)^2/2 + (y - 4)^2/2", fo.Ball(2), 2, 7),
        ("x^2 + 3*y^2 + x", fo.Box(-1, 2), 2, 13),
        ("sin(3*x)", fo.Box(0.2, 2), 2, 3),
        ("abs(x) + abs(y)", fo.Ball(1), 2, 2**0.5),
        ("sqrt(x)", fo.Box(0, 1), 2, np.inf),
        ("x^2", None, 2, np.inf),
        ("sqrt(1 + x^2)", None, 2, 1),
    ],
)
def test_lipschitz(formula, region, norm, expected):
    assert fo.lipschitz(formula, region, norm).value == pytest.approx(expected, rel=1e-7, abs=1e-12)


def test_relative_smoothness():
    quadratic = fo.Objective("dot(w, Q @ w)/2", params={"Q": Q})
    cases = [
        (fo.Problem(P.euclidean(), quadratic), fo.Ball(1), np.linalg.eigvalsh(Q)[-1]),
        (fo.Problem(P.entropy(), "sum(w^2)/2"), fo.Box(0, 3), 3),
        (fo.Problem(P.entropy(), "sum(w^2)/2", SIMPLEX), None, 0.5),
        (fo.Problem("x^4/4 + x^2/2", "x^4"), None, 4),
        (fo.Problem(P.burg(), "x - 2*log(x) + y - 5*log(y)"), fo.Box(0, 1), 5),
        (fo.Problem(fo.Metric([["1/x", 0], [0, "1/y"]], domain=(0, None)), "x^2 + y"), fo.Ball(2), 4),
    ]
    for problem, region, expected in cases:
        assert fo.relative_smoothness(problem, region).value == pytest.approx(expected, rel=1e-6)


def test_a_witness_attains_the_value():
    psi = fo.Potential("exp(x + y) + x^2 + y^4")
    value, w, u = fo.strong_convexity(psi, fo.Ball(1))
    assert u @ psi.hessian(w) @ u == pytest.approx(value)
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 101)] * 2), -1)
    least = np.linalg.eigvalsh(psi.hessian(grid[fo.Ball(1).contains(grid)])).min()
    assert 0.98 * least <= value <= least


@pytest.mark.parametrize(
    ("make", "region", "norm", "expected"),
    [
        # Pinsker's inequality holds in the trace norm, which is at least sqrt(2) times this one where the trace is 0.
        (lambda: P.von_neumann(2), fo.Affine(np.eye(2).ravel(), 1), 2, 2),
        # The largest eigenvalue is at most 2 + 1/2, since the lower entry is bounded by its twin.
        (lambda: P.log_det(2), fo.Box([[1, -0.5], [-9, 1]], [[2, 0.5], [9, 2]]), 2, 1 / 2.5**2),
        # Both entries beside the diagonal are fixed, and the least curvature is along the diagonal.
        (lambda: P.spectral("x^2/2", 2), fo.Affine([0, 1, 0, 0], 0.3), 1, 1 / 2),
    ],
)
def test_spectral_potentials_are_searched_among_symmetric_matrices(make, region, norm, expected):
    psi = make()
    value, w, u = fo.strong_convexity(psi, region, norm)
    assert value == pytest.approx(expected, rel=1e-6)
    assert region.contains(w) and (w[1], u[1]) == pytest.approx((w[2], u[2]), abs=1e-12)
    assert u @ psi.hessian(w) @ u == pytest.approx(value, rel=1e-6)


def test_a_set_for_each_block():
    objective = fo.Objective("sum(u^2)/2 + sum(v^2)", variables={"u": 2, "v": 2})
    assert fo.lipschitz(objective, {"u": fo.Box(0, 1), "v": fo.Box(0, 2)}).value == pytest.approx(34**0.5)


def test_objectives_from_data_and_from_functions():
    x = np.random.default_rng(0).normal(size=(20, 2))
    loss = fo.Objective("dot(x, w)^2/2", data={"x": x})
    assert fo.lipschitz(loss, fo.Ball(1)).value == pytest.approx(np.linalg.eigvalsh(x.T @ x / 20)[-1])
    given = fo.Objective.from_functions(lambda w: w @ w, lambda w: 2 * w)
    assert fo.lipschitz(given, fo.Ball(3)).value == pytest.approx(6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"region": fo.Box(-2, -1)}, "No point"),
        ({"region": SIMPLEX, "norm": 0.5}, "norm must"),
        ({"region": SIMPLEX, "norm": -np.eye(2)}, "norm must"),
        ({"region": SIMPLEX, "dimension": 1}, "single point"),
        ({"region": SIMPLEX, "dimension": 10**4}, "up to 200"),
        ({"region": fo.Box(0, [1, 1]), "dimension": 3}, "disagree"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fo.strong_convexity(P.entropy(), **arguments)
