"""Spectral potentials where the entries of the matrix lose its small eigenvalues, and steps that could skew it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.optimize import brentq

import flowopt as fo
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.potentials import entropy, euclidean, log_det, spectral, von_neumann

EYE, SWAP = np.eye(2), 1 - np.eye(2)
# The projector on the eigenvector of SWAP with the eigenvalue -1.
GROUND = (EYE - SWAP) / 2
NOISE = np.random.default_rng(0).normal(size=(4, 4))
C = NOISE + NOISE.T
UNIT_DIAGONAL = fo.Affine([np.diag(unit).ravel() for unit in np.eye(4)], 1)
SCHEMES = ["mirror_descent", "mirror_prox", "dual_averaging", "proximal_point", fo.schemes.heavy_ball(0.5), "flow"]


def linear(constraint=None, psi=None, c=SWAP):
    return fo.Problem(psi or von_neumann(len(c)), "trace(C @ X)", constraint, params={"C": c})


def run(problem, scheme, start, t):
    return fo.flow(problem, start, t=t) if scheme == "flow" else fo.run(problem, scheme, start, 0.5, t=t)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("constraint", "size"),
    [(fo.Ball(1), 1), (fo.Ball(1, 3), 2 ** (1 / 3)), (fo.Ball(1, 1.5), 2 ** (-1 / 3)), (fo.Sublevel(0), np.e)],
)
def test_an_optimum_of_rank_one_holds_within_a_level(constraint, size, scheme):
    result = run(linear(constraint, c=SWAP + 49 * (EYE - GROUND)), scheme, EYE / 3, 100)
    assert result.status == "done"
    assert_allclose(result.w[result.t > 40] - size * GROUND.ravel(), 0, atol=1e-6)


@pytest.mark.parametrize("scheme", ["mirror_descent", "proximal_point", "flow"])
def test_a_ball_around_a_matrix_and_a_vector(scheme):
    objective = fo.Objective("trace(C @ X) - y", variables={"X": (2, 2), "y": ()}, params={"C": SWAP})
    problem = fo.Problem({"X": von_neumann(2), "y": euclidean()}, objective, fo.Ball(1))
    assert_allclose(run(problem, scheme, {"X": EYE / 2, "y": 0}, 100).final, np.append(GROUND, 1) / 2**0.5, atol=1e-6)


def test_a_far_theta_is_projected_on_a_ball():
    problem = fo.Problem(entropy(), "y - x", fo.Ball(1))
    assert_allclose(fo.run(problem, "dual_averaging", [0.5, 0.5], 0.5, steps=300).value[60:], -1)


@pytest.mark.parametrize("scheme", ["mirror_descent", "proximal_point", "flow"])
def test_a_weighted_trace_follows_the_closed_form(scheme):
    weights = np.diag([1.0, 2.0])
    multiplier = brentq(lambda y: np.sum(weights * expm(-50 * SWAP - y * weights)) - 3, 0, 100, xtol=1e-14)
    result = run(linear(fo.Affine(weights.ravel(), 3)), scheme, EYE, 50)
    assert_allclose(result.final, expm(-50 * SWAP - multiplier * weights).ravel(), rtol=1e-7)


@pytest.mark.parametrize("psi", [von_neumann(4), spectral("x*log(x) + x^4", 4)])
def test_the_flow_of_a_max_cut_relaxation_closes_the_duality_gap(psi):
    flow = fo.flow(linear(UNIT_DIAGONAL, psi, C), np.eye(4), t=2000)
    x = flow.final.reshape(4, 4)
    assert flow.status == "done"
    assert flow.steps < 2000
    assert_allclose(x.diagonal(), 1)
    assert np.linalg.eigvalsh(x)[0] > -1e-12
    assert np.linalg.eigvalsh(C - np.diag((C @ x).diagonal()))[0] > -1e-2


def test_the_proximal_point_is_mirror_descent_on_a_linear_objective():
    final = fo.run(linear(fo.Affine(np.eye(4).ravel(), 1), c=C), "proximal_point", np.eye(4) / 4, 1, steps=40).dual[-1]
    assert_allclose(final, (-40 * C - np.log(np.trace(expm(-40 * C))) * np.eye(4)).ravel(), atol=1e-9)


@pytest.mark.parametrize("step", [0.1, 10, 1e4])
def test_proximal_steps_keep_eigenvalues_that_underflow(step):
    problem, (target, basis) = fo.Problem(von_neumann(4), "sum((X - C)^2)/2", params={"C": C}), np.linalg.eigh(C)
    theta = np.zeros(4)
    for _ in range(20):
        sums = theta + step * target
        theta = np.array([brentq(lambda z, s=s: z + step * np.exp(z) - s, -1e7, 5, xtol=1e-14) for s in sums])
    found = fo.run(problem, "proximal_point", np.eye(4), step, steps=20).dual[-1]
    assert_allclose(found, (basis * theta @ basis.T).ravel(), atol=1e-11 * np.abs(theta).max())


@pytest.mark.parametrize("scheme", ["mirror_descent", "proximal_point", "flow"])
@pytest.mark.parametrize("dent", [0, 2e-16])
def test_a_singular_matrix_starts_a_run(scheme, dent):
    problem = fo.Problem(von_neumann(2), "sum((X - T)^2)", fo.Affine(EYE.ravel(), 1), params={"T": EYE / 2})
    result = run(problem, scheme, GROUND - dent * EYE, 100)
    assert_allclose(result.w[0], GROUND.ravel(), atol=1e-14)
    assert_allclose(result.final, EYE.ravel() / 2, atol=1e-6)


def test_a_block_may_start_on_both_edges_but_not_on_a_barrier():
    objective = fo.Objective("trace(C @ X) + y^2", variables={"y": (), "X": (2, 2)}, params={"C": SWAP})
    problem = fo.Problem({"X": spectral("x*log(x) + (1 - x)*log(1 - x)", 2), "y": euclidean()}, objective)
    assert_allclose(
        fo.mirror_descent(problem, {"X": GROUND, "y": 1}, 0.5, steps=9).final, [0, *GROUND.flat], atol=1e-13
    )
    with pytest.raises(fo.DomainError, match="edge"):
        fo.mirror_descent(linear(psi=log_det(2)), np.diag([1, 0]), 0.5, steps=1)


WEIGHTS = np.array([1.0, 1.0, 3.0, 1.0])


@pytest.mark.parametrize(
    ("scheme", "constraint", "move"),
    [
        (fo.SteepestDescent(1), None, 0.05),
        (fo.SteepestDescent(np.diag(WEIGHTS)), None, 0.05),
        (fo.SteepestDescent(np.diag(WEIGHTS)), fo.Affine([0, 1, 0, 0], 0), 0),
        (fo.SteepestDescent(delta="sum(a*(x - x_old)^2)/2", params={"a": WEIGHTS}), None, 0.05),
        (fo.Scheme("w = w - step*a*grad(w)", params={"a": WEIGHTS}), None, 0.2),
    ],
)
def test_steps_are_the_best_symmetric_ones(scheme, constraint, move):
    final = fo.run(linear(constraint), scheme, EYE, 0.1, steps=1).final
    assert_allclose(final, (EYE - move * SWAP).ravel(), atol=1e-14)


def test_noise_and_typed_flows_keep_the_matrix_symmetric():
    noisy = fo.run(linear(), fo.Scheme("w = w - step*grad(w) + step*noise()"), [EYE] * 300, 0.01, steps=5, seed=0).w
    assert (noisy[..., 1] == noisy[..., 2]).all()
    skewed = fo.Dynamics("w' = -a*grad(w)", params={"a": WEIGHTS})
    assert_allclose(fo.flow(linear(), EYE, t=0.1, dynamics=skewed).final, (EYE - 0.2 * SWAP).ravel())


def test_the_noise_of_langevin_has_the_hessian_as_its_covariance():
    x = expm(C / 4)
    root = apply(log_det(4)._routines.root, Layout(16), 16, np.tile(x.ravel(), (16, 1)), np.eye(16))
    inverse = np.linalg.inv(x)
    hessian = (np.einsum("ik,jl->ijkl", inverse, inverse) + np.einsum("il,jk->ijkl", inverse, inverse)) / 2
    assert_allclose(root.T @ root, hessian.reshape(16, 16), atol=1e-12)


@pytest.mark.parametrize("scheme", ["mirror_descent", "proximal_point"])
def test_bounds_on_another_block_leave_the_matrix_in_theta(scheme):
    objective = fo.Objective("trace(C @ X) + (y - 2)^2/2", variables={"X": (2, 2), "y": ()}, params={"C": SWAP})
    sets = [fo.Affine([1, 0, 0, 1, 0], 1), fo.Box(None, [np.inf] * 4 + [1])]
    problem = fo.Problem({"X": von_neumann(2), "y": euclidean()}, objective, sets)
    result = run(problem, scheme, {"X": EYE / 2, "y": 0}, 100)
    assert_allclose(result.final, np.append(GROUND, 1))
    assert_allclose(result.dual[-1], np.append(200 * (GROUND - EYE), 1))


def test_a_huge_proximal_step_meets_the_optimality_conditions():
    problem = fo.Problem(von_neumann(4), "sum((X - C)^4)", params={"C": C})
    result = fo.run(problem, "proximal_point", np.eye(4), 1e5, steps=1)
    theta, x = result.dual[-1].reshape(4, 4), result.final.reshape(4, 4)
    assert_allclose(theta, -4e5 * (x - C) ** 3, rtol=1e-7)
    assert_allclose(x, expm(theta), atol=1e-7)
