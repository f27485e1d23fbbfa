import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import flowopt as fo
from flowopt.potentials import entropy, euclidean, mahalanobis, von_neumann

FLAT = fo.Problem(euclidean(), "0*sum(w)")
WALK = fo.Scheme("theta = theta + noise()")


def ends(problem, scheme, w0, step, t, repeats=20_000):
    run = fo.run(problem, scheme, w0, step, t=t, repeats=repeats, seed=1, save="last")
    assert run.ok.all()
    return run.final


def test_noise_is_normal_and_independent_across_steps_coordinates_and_repeats():
    draws = np.diff(fo.run(FLAT, WALK, np.zeros(3), 1, steps=200, repeats=500, seed=0).w, axis=1)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert_allclose([draws.var(), stats.kurtosis(draws.ravel(), fisher=False)], [1, 3], rtol=0.015)
    for axis in range(3):
        for power in (1, 2):
            pair = (np.delete(draws, end, axis).ravel() ** power for end in (0, -1))
            assert abs(stats.pearsonr(*pair).statistic) < 0.01


def test_each_call_draws_afresh_and_a_name_keeps_its_draw():
    twice = fo.Scheme("theta = theta + noise() - noise()")
    assert_allclose(ends(FLAT, twice, [0.0], 1, 1).var(), 2, rtol=0.04)
    once = fo.Scheme("z = noise(); theta = theta + 2*z - z")
    assert_array_equal(ends(FLAT, once, [0.0], 1, 1), ends(FLAT, WALK, [0.0], 1, 1))


def test_a_seed_gives_the_same_noise_to_every_start_step_and_layout():
    batch = fo.run(FLAT, WALK, [[[0, 0]], [[8, 8]]], [1, 2, 3], steps=70, repeats=40, seed=7)
    assert batch.batch == (40, 2, 3)
    assert_allclose(batch.w[:, 1] - 8, batch.w[:, 0, ::-1], atol=1e-12)
    assert_allclose(fo.run(FLAT, WALK, [0, 0], 1, steps=70, seed=7).w, batch.w[0, 0, 0], atol=1e-13)
    assert not np.allclose(*(fo.run(FLAT, WALK, [0, 0], 1, steps=1).final for _ in range(2)))


def test_langevin_in_the_euclidean_geometry_has_the_known_variance_of_its_step():
    problem = fo.Problem(euclidean(), "(x - 1)^2/2 + 2*(y + 2)^2")
    w, curvature = ends(problem, fo.schemes.langevin(0.5), [0, 0], 0.1, 12), np.array([1, 4])
    assert_allclose(w.mean(axis=0), [1, -2], atol=0.015)
    assert_allclose(w.var(axis=0), 0.5 / (curvature * (1 - 0.1 * curvature / 2)), rtol=0.03)


def test_langevin_under_entropy_samples_gamma_and_dirichlet_laws():
    a = np.array([6.0, 9.0, 12.0])
    w = ends(fo.Problem(entropy(), "sum(w - (a - 1)*log(w))", params={"a": a}), "langevin", a, 0.0125, 60)
    assert_allclose(w.mean(axis=0), a, rtol=0.015)
    assert_allclose(w.var(axis=0), a, rtol=0.04)
    problem = fo.Problem(entropy(), "-sum((a - 1)*log(w))", fo.Simplex(), params={"a": a})
    w = ends(problem, "langevin", np.full(3, 1 / 3), 1e-4, 0.3)
    assert_allclose(w.mean(axis=0), stats.dirichlet(a).mean(), rtol=0.015)
    assert_allclose(w.var(axis=0), stats.dirichlet(a).var(), rtol=0.04)


@pytest.mark.parametrize(
    ("psi", "w"),
    [
        (mahalanobis([[2, 1], [1, 3]]), [1, 2]),
        (fo.Potential("x*log(x) + y*log(y) + (1 - x - y)*log(1 - x - y)"), [0.2, 0.5]),
        (fo.Potential("sum(u*log(u)) + s^4 + s^2", variables={"u": 2, "s": ()}), [0.2, 0.5, 1]),
    ],
)
def test_noise_at_a_point_has_the_hessian_for_its_covariance(psi, w):
    scheme = fo.Scheme("z = noise(w); theta = theta + step*z", state={"z": 0})
    run = fo.run(fo.Problem(psi, "0*sum(w)"), scheme, w, 1e-3, steps=1, repeats=20_000, seed=2)
    assert_allclose(np.cov(run.state["z"][:, 1].T), psi.hessian(w), atol=0.03 * psi.hessian(w).max())


def test_a_symmetric_matrix_stays_so_under_noise():
    x = ends(fo.Problem(von_neumann(2), "trace(X)"), "langevin", np.eye(2), 0.01, 0.1, repeats=5)
    assert_array_equal(x[:, 1], x[:, 2])


def test_noise_and_samples_of_rows_share_a_seed():
    z = np.random.default_rng(0).normal(size=50)
    problem = fo.Problem(euclidean(), fo.Objective("(w - z)^2/2", data={"z": z}))
    options = {"steps": 300, "batch_size": 1, "seed": 3, "repeats": 5000, "save": "last"}
    cold = fo.run(problem, fo.schemes.langevin(0), [0], 0.1, **options).final
    assert_allclose(cold, fo.mirror_descent(problem, [0], 0.1, **options).final, atol=1e-12)
    warm = fo.run(problem, pickle.loads(pickle.dumps(fo.schemes.langevin())), [0], 0.1, **options).final
    assert_allclose(warm.var(), (2 + 0.1 * z.var()) / 1.9, rtol=0.06)


def test_what_needs_an_ode_refuses_noise_by_name():
    problem, langevin = fo.Problem("w^2/2", "w^2/2"), fo.schemes.langevin()
    assert langevin.order is None
    assert r"\xi" in langevin._repr_latex_()
    for attempt in (
        langevin.dynamics,
        lambda: fo.compare(problem, 1, t=1, schemes=[langevin], seed=1),
        lambda: fo.critical_step(problem, langevin, 0),
        lambda: fo.bifurcation(problem, langevin, 1, [0.1, 0.2]),
        lambda: fo.modified_field(problem, langevin),
        lambda: fo.Dynamics("theta' = noise()"),
    ):
        with pytest.raises(ValueError, match=r"noise\(\)"):
            attempt()


def test_a_rule_may_take_slices():
    scheme = fo.Scheme("g = grad(w); theta = theta - step*g[::-1]*g[0]")
    assert fo.run(fo.Problem(euclidean(), "sum(w^2)/2"), scheme, [1, 2, 3], 1, steps=1).final.tolist() == [-2, 0, 2]
    assert scheme._repr_latex_()
    with pytest.raises(ValueError, match="slices"):
        scheme.dynamics()
