"""Every potential crossed with every set, judged by the optimality conditions and by SciPy."""

from functools import cache

import numpy as np
import pytest
from scipy import optimize, sparse

import flowopt as fo
from flowopt.kernels.blocks import Layout

D = 4
RNG = np.random.default_rng(0)
ROOT = RNG.normal(size=(D, D))
ROWS = RNG.normal(size=(2, D))
INSIDE = np.array([0.2, 0.3, 0.15, 0.35])
POTENTIALS = {
    "euclidean": fo.potentials.euclidean,
    "entropy": fo.potentials.entropy,
    "burg": fo.potentials.burg,
    "fermi_dirac": fo.potentials.fermi_dirac,
    "tsallis": lambda: fo.potentials.tsallis(1.5),
    "p_norm_below": lambda: fo.potentials.p_norm(1.5),
    "p_norm_above": lambda: fo.potentials.p_norm(3),
    "mahalanobis": lambda: fo.potentials.mahalanobis(ROOT @ ROOT.T + 0.1 * np.eye(D)),
    "numerical": lambda: fo.Potential("sum(cosh(w) + w^2/2)"),
    "coupled_entropy": lambda: fo.Potential("sum(w*log(w)) + sum(w)^2"),
}
SETS = {
    "simplex": fo.Simplex(),
    "affine": fo.Affine(ROWS, ROWS @ INSIDE),
    "box": fo.Box([0.1, -np.inf, 0.15, 0.3], [0.4, 0.5, 0.15, np.inf]),
    "polytope": [fo.Affine(sparse.csr_array(ROWS), ROWS @ INSIDE), fo.Box(0.1, 0.4)],
    "l1": fo.Ball(1.1, 1),
    "l1.5": fo.Ball(0.8, 1.5),
    "l2": fo.Ball(0.6),
    "l4": fo.Ball(0.5, 4),
    "linf": fo.Ball(0.4, np.inf),
    "sublevel": None,
}


@cache
def potential(name):
    return POTENTIALS[name]()


def chosen(psi, name):
    return SETS[name] or fo.Sublevel(psi(INSIDE))


def points(psi, count, seed=1):
    low, high, _ = psi._routines.extent(D)
    unit = np.random.default_rng(seed).uniform(0.02, 0.98, (count, D))
    return np.maximum(low, -2) + unit * (np.minimum(high, 2) - np.maximum(low, -2))


def normals(psi, constraint, u):
    """Columns that generate the normal cone at u."""
    low, high, columns = *psi._routines.extent(len(u))[:2], [np.zeros_like(u)]
    for part in constraint if isinstance(constraint, list) else [constraint]:
        match part:
            case fo.Simplex():
                low, columns = np.maximum(low, 0), [np.ones_like(u), -np.ones_like(u)]
            case fo.Affine(A, _):
                columns += [*sparse.csr_array(A).toarray(), *-sparse.csr_array(A).toarray()]
            case fo.Box():
                low, high = np.maximum(low, part.low), np.minimum(high, part.high)
            case fo.Ball(radius, np.inf):
                low, high = np.maximum(low, -radius), np.minimum(high, radius)
            case fo.Ball(radius, 1) if abs(np.abs(u).sum() - radius) < 1e-12:
                corners = 2 * np.array([*np.ndindex(*[2] * len(u))]) - 1
                columns += [*np.where(u, np.sign(u), corners)]
            case fo.Ball(radius, p) if abs(np.linalg.norm(u, p) - radius) < 1e-12:
                columns.append(np.sign(u) * np.abs(u) ** (p - 1))
            case fo.Sublevel(bound) if abs(psi(u) - bound) < 1e-12:
                columns.append(psi.gradient(u))
    eye = np.eye(len(u))
    return np.array([*columns, *-eye[u == low], *eye[u == high]]).T


def assert_optimal(psi, constraint, u, force):
    for part in constraint if isinstance(constraint, list) else [constraint]:
        assert psi(u) <= part.bound + 1e-12 if isinstance(part, fo.Sublevel) else part.contains(u)
        if isinstance(part, fo.Box):
            assert (part.low <= u).all() and (u <= part.high).all()
    cone = normals(psi, constraint, u)
    fit = optimize.lsq_linear(cone, force, (0, np.inf), method="bvls", tol=1e-15)
    assert np.abs(fit.fun).max() <= 1e-10 * max(1, np.abs(force).max())


@pytest.mark.parametrize("set_name", SETS)
@pytest.mark.parametrize("name", POTENTIALS)
def test_projections_meet_the_optimality_conditions(name, set_name):
    psi = potential(name)
    constraint, w = chosen(psi, set_name), points(psi, 12)
    for start, u in zip(w, psi.project(w, constraint), strict=True):
        assert_optimal(psi, constraint, u, psi.gradient(start) - psi.gradient(u))


@pytest.mark.parametrize("set_name", SETS)
@pytest.mark.parametrize("name", ["euclidean", "entropy", "burg", "p_norm_below", "mahalanobis", "coupled_entropy"])
def test_the_mirror_takes_any_theta_and_leaves_the_gradient(name, set_name):
    psi = potential(name)
    constraint = chosen(psi, set_name)
    if name == "burg" and set_name in ("affine", "box", "sublevel"):
        constraint = [constraint, fo.Box(0, 5)] if set_name == "affine" else fo.Box(-1, 2)  # Bounded sets.
    mirror, u = fo.Problem(psi, "sum(w)", constraint)._space.mirror(Layout(D)), np.full(D, np.nan)
    for given in np.random.default_rng(2).normal(size=(12, D)) * np.logspace(-1, 1.5, 12)[:, None]:
        theta = given.copy()
        mirror(1, u, theta)
        np.testing.assert_allclose(theta, psi.gradient(u), rtol=1e-11, atol=1e-11)
        assert_optimal(psi, constraint, u, given - theta)


@pytest.mark.parametrize("set_name", SETS)
@pytest.mark.parametrize("name", ["euclidean", "mahalanobis", "numerical"])
def test_a_natural_gradient_step_is_projected_in_the_metric(name, set_name):
    psi = potential(name)
    constraint, hessian = chosen(psi, set_name), psi.hessian(INSIDE)
    project = fo.Problem(psi, "sum(w)", constraint)._space.project_step(Layout(D))
    for given in points(psi, 8):
        u = given.copy()
        project(1, u, INSIDE)
        assert_optimal(psi, constraint, u, hessian @ (given - u))


@pytest.mark.parametrize("name", ["entropy", "burg", "p_norm_below", "mahalanobis"])
def test_projections_agree_with_scipy(name):
    psi = potential(name)
    (w,) = points(psi, 1)
    found = optimize.minimize(
        lambda u: psi.divergence(u, w),
        INSIDE,
        jac=lambda u: psi.gradient(u) - psi.gradient(w),
        method="SLSQP",
        bounds=[(0.1, 0.4)] * D,
        constraints=optimize.LinearConstraint(ROWS, ROWS @ INSIDE, ROWS @ INSIDE),
        tol=1e-15,
    )
    np.testing.assert_allclose(psi.project(w, SETS["polytope"]), found.x, atol=1e-7)


@pytest.mark.parametrize("set_name", SETS)
@pytest.mark.parametrize("name", ["entropy", "mahalanobis"])
def test_a_routine_remembers_nothing_and_passes_nan_on(name, set_name):
    psi = potential(name)
    space = fo.Problem(psi, "sum(w)", chosen(psi, set_name))._space
    used, thetas = space.mirror(Layout(D)), 3 * np.random.default_rng(3).normal(size=(6, D))
    thetas[2, 1] = np.nan
    for theta in thetas:
        results = []
        for mirror in (used, space.mirror(Layout(D))):
            results.append(np.array([INSIDE, theta]))
            mirror(1, *results[-1])
        np.testing.assert_array_equal(*results)
        assert np.isnan(results[0][0]).any() == np.isnan(theta).any()


@pytest.mark.parametrize("size", [1e3, 1e17, 1e300])
@pytest.mark.parametrize("name", ["euclidean", "entropy", "burg", "tsallis", "numerical"])
@pytest.mark.parametrize("constraint", [fo.Simplex(), fo.Ball(1, 1)], ids=str)
def test_a_huge_theta_loses_no_digits(name, size, constraint):
    if (name, type(constraint)) == ("tsallis", fo.Ball):
        constraint = [fo.Affine([2, 2, 2], 2), fo.Box(0, 1)]
    w, theta = np.full(3, np.nan), np.array([size, size, 0])
    fo.Problem(potential(name), "sum(w)", constraint)._space.mirror(Layout(3))(1, w, theta)
    # Burg's last weight z solves 1/z = size + 2/(1 - z).
    z = 2 / (size + 3 + np.hypot(size + 1, 8**0.5)) if name == "burg" else 0
    np.testing.assert_allclose(w, [(1 - z) / 2, (1 - z) / 2, z], rtol=1e-11)


def sorted_projection(v):
    top = np.sort(v)[::-1]
    return np.maximum(v - ((top.cumsum() - 1) / np.arange(1, len(v) + 1)).max(), 0)


@pytest.mark.parametrize("scale", [1e-5, 1, 1e3])
def test_long_vectors_agree_with_sorting(scale):
    v = scale * np.random.default_rng(4).normal(size=50_000)
    psi = potential("euclidean")
    np.testing.assert_allclose(psi.project(v, fo.Simplex()), sorted_projection(v), atol=1e-12)
    if np.abs(v).sum() > 1:
        expected = np.sign(v) * sorted_projection(np.abs(v))
        np.testing.assert_allclose(psi.project(v, fo.Ball(1, 1)), expected, atol=1e-12)


@pytest.mark.parametrize("p", [1.2, 1.5, 3])
@pytest.mark.parametrize("constraint", [fo.Simplex(), fo.Ball(1), fo.Ball(1, 1.5), fo.Box(-0.5, 0.5)], ids=str)
def test_a_coupled_potential_in_a_thousand_coordinates(p, constraint):
    psi, w = fo.potentials.p_norm(p), np.random.default_rng(5).normal(size=1000)
    u = psi.project(w, constraint)
    force = psi.gradient(w) - psi.gradient(u)
    # No point of the set may lie further along the force.
    match constraint:
        case fo.Simplex():
            furthest = force.max()
        case fo.Ball(_, q):
            furthest = np.linalg.norm(force, q / (q - 1))
        case _:
            furthest = 0.5 * np.abs(force).sum()
    assert constraint.contains(u)
    assert force @ u == pytest.approx(furthest, rel=1e-10)


@pytest.mark.parametrize("name", ["euclidean", "entropy", "fermi_dirac"])
@pytest.mark.parametrize("scale", [1, 30, 1000])
def test_transport_plans_with_redundant_rows(name, scale):
    n = 6
    rows = sparse.vstack([sparse.kron(sparse.eye(n), np.ones(n)), sparse.kron(np.ones(n), sparse.eye(n))])
    psi, sets = potential(name), [fo.Affine(rows, 1), fo.Box(0, 1)]
    mirror = fo.Problem(psi, "sum(w)", sets)._space.mirror(Layout(n * n))
    for given in scale * np.random.default_rng(6).normal(size=(5, n * n)):
        w, theta = np.full(n * n, np.nan), given.copy()
        mirror(1, w, theta)
        np.testing.assert_allclose(rows @ w, 1, atol=1e-10)
        np.testing.assert_allclose(w, psi.inverse_gradient(theta), atol=1e-12)
        force = (given - theta).reshape(n, n)
        best = force[optimize.linear_sum_assignment(force, maximize=True)].sum()
        assert force.ravel() @ w == pytest.approx(best, abs=1e-9 * scale)


def test_a_kink_in_the_potential():
    rng = np.random.default_rng(7)
    matrix, psi = rng.normal(size=(4, 12)), fo.Potential("sum(w^2/2 + abs(w))")
    for scale in (0.01, 0.1, 1, 10):
        target = scale * rng.normal(size=4)
        w, theta = np.full(12, np.nan), np.zeros(12)
        fo.Problem(psi, "sum(w)", fo.Affine(matrix, target))._space.mirror(Layout(12))(1, w, theta)
        np.testing.assert_allclose(matrix @ w, target, atol=1e-11)
        np.testing.assert_allclose(w, np.sign(theta) * np.maximum(np.abs(theta) - 1, 0), atol=1e-13)
        np.testing.assert_allclose(np.linalg.pinv(matrix) @ matrix @ theta, theta, atol=1e-11)


def test_a_box_that_meets_a_barriers_domain_only_in_a_corner():
    psi = fo.potentials.log_barrier(np.array([[-1.0, 0], [0, -1], [1, 1], [1, -1]]), np.array([0, 0, 1, 0.1]))
    box, w = fo.Box([0.53, -1], [2, 2]), np.array([0.1, 0.2])
    u = psi.project(w, box)
    assert_optimal(psi, box, u, psi.gradient(w) - psi.gradient(u))
    with pytest.raises(ValueError, match="empty"):
        psi.project(w, fo.Box([0.56, -1], [2, 2]))
