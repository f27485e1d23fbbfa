"""Matrix variables: spectral potentials, and the problems that people pose in them."""

import pickle

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm, expm_frechet, logm, sinhm
from scipy.stats import ortho_group

import flowopt as fo
from flowopt.potentials import burg, entropy, euclidean, log_det, spectral, von_neumann

RNG = np.random.default_rng(3)
C = RNG.normal(size=(4, 4))
SYMMETRIC = (C + C.T) / 2
TARGET = expm(SYMMETRIC / 2) / np.trace(expm(SYMMETRIC / 2))
DENSITY = fo.Affine(np.eye(4).ravel(), 1)


def with_spectrum(*values):
    q = ortho_group.rvs(len(values), random_state=1)
    return q * values @ q.T


@pytest.mark.parametrize(
    "spectrum", [(1, 1, 1, 1), (0.1, 2, 2, 5), (1, 1 + 1e-9, 1 + 1e-5, 1 + 3e-3), (1e-3, 0.3, 1, 9)]
)
def test_von_neumann_matches_logm_and_the_derivative_of_expm(spectrum):
    psi, x = von_neumann(4), with_spectrum(*spectrum)
    assert_allclose(psi(x), np.trace(x @ logm(x) - x), rtol=1e-12)
    assert_allclose(psi.gradient(x), logm(x), atol=1e-11)
    assert_allclose(psi.inverse_gradient(logm(x)), x, atol=1e-12)
    assert_allclose(psi.conjugate(logm(x)), np.trace(x), rtol=1e-12)
    moved = expm_frechet(logm(x), SYMMETRIC)[1]
    assert_allclose(psi.hessian(x) @ moved.ravel(), SYMMETRIC.ravel(), atol=1e-10)
    assert_allclose(fo.Problem(psi, "trace(C @ X)", params={"C": C}).field(x), -moved, atol=1e-11)
    expected = np.trace(TARGET @ (logm(TARGET) - logm(x)) - TARGET + x)
    assert_allclose(psi.divergence(TARGET, x), expected, rtol=1e-10)


def test_log_det_matches_the_inverse():
    psi, x = log_det(4), with_spectrum(0.5, 0.5, 2, 3)
    inverse = np.linalg.inv(x)
    assert_allclose(psi({"X": x}), -np.log(1.5))
    assert_allclose(psi.gradient(x.ravel()), -inverse.ravel(), atol=1e-13)
    assert_allclose(psi.hessian(x), np.kron(inverse, inverse), atol=1e-12)
    assert_allclose(psi.divergence(x + 1e-9 * np.eye(4), x), 1e-18 / 2 * np.trace(inverse @ inverse), rtol=1e-5)


@pytest.mark.parametrize("formula", ["cosh(x) + a*x^2/2", "sum(cosh(w) + a*w^2/2)"])
def test_a_spectral_potential_may_have_parameters_and_a_numerical_inverse(formula):
    psi = pickle.loads(pickle.dumps(spectral(formula, 4, params={"a": 1}).with_params(a=3)))
    assert_allclose(psi.gradient(SYMMETRIC), sinhm(SYMMETRIC) + 3 * SYMMETRIC, atol=1e-13)
    assert_allclose(psi.inverse_gradient(sinhm(SYMMETRIC) + 3 * SYMMETRIC), SYMMETRIC, atol=1e-13)
    assert_allclose(psi.hessian(np.zeros((4, 4))), 4 * np.eye(16), atol=1e-13)


def test_divided_differences_keep_their_digits_at_every_gap():
    psi = spectral("x*log(x) + x^4", 2)
    with mpmath.workdps(50):
        for a, gap in ((a, 10.0**k) for a in (1e-4, 0.3, 7.0) for k in range(-15, 2)):
            b, slope = a * (1 + gap), lambda x: mpmath.log(x) + 4 * mpmath.mpf(x) ** 3
            truth = float((slope(b) - slope(a)) / (mpmath.mpf(b) - a))
            assert_allclose(psi.hessian(np.diag([a, b]))[1, 1], truth, rtol=1e-11)


@pytest.mark.parametrize("constraint", [None, DENSITY])
@pytest.mark.parametrize("runs", [1, 5])
def test_matrix_exponentiated_gradient(constraint, runs):
    objective = fo.Objective("sum((S - T)^2)/2 + trace(C @ S)/5", variables={"S": (4, 4)}, params={"T": TARGET, "C": C})
    problem, x = fo.Problem(von_neumann(4), objective, constraint), np.eye(4) / 4
    run = fo.mirror_descent(problem, {"S": x}, np.full(runs, 0.5), steps=12)[-1]
    for _ in range(12):
        x = expm(logm(x) - 0.5 * (x - TARGET + SYMMETRIC / 5))
        x /= np.trace(x) if constraint else 1
    assert_allclose(run.evaluate("S")[-1], x, atol=1e-13)
    assert_allclose(run.dual[-1].reshape(4, 4), logm(x), atol=1e-11)
    if runs == 1:
        assert_allclose([*fo.compare(problem, np.eye(4) / 4, t=2).order.values()], 1, atol=0.1)


def test_the_critical_step_is_that_of_the_largest_eigenvalue():
    problem = fo.Problem(von_neumann(4), "sum((X - T)^2)/2", params={"T": TARGET})
    assert_allclose(fo.critical_step(problem, "mirror_descent", TARGET), 2 / np.linalg.eigvalsh(TARGET)[-1])


def test_density_matrices_reach_a_pure_state():
    problem = fo.Problem(von_neumann(4), "trace(C @ X)", DENSITY, params={"C": C})
    ground = np.linalg.eigh(SYMMETRIC)[1][:, 0]
    for run in (fo.mirror_descent(problem, np.eye(4) / 4, 50, steps=40), fo.flow(problem, np.eye(4) / 4, t=300)):
        assert run.status == "done"
        assert_allclose(run.final.reshape(4, 4), np.outer(ground, ground), atol=1e-6)
        assert_allclose(problem.geometry(run.final), -1, atol=1e-5)


@pytest.mark.parametrize("psi", [von_neumann(4), log_det(4)])
def test_any_equalities_hold_on_symmetric_matrices(psi):
    rows = [np.eye(4).ravel(), np.eye(16)[1]]
    problem = fo.Problem(psi, "sum((X - T)^2)*9", fo.Affine(rows, [1, 0]), params={"T": TARGET})
    nearest = TARGET * (1 - np.eye(16)[1] - np.eye(16)[4]).reshape(4, 4)
    assert_allclose(fo.flow(problem, np.eye(4) / 4, t=np.inf).final, nearest.ravel(), atol=1e-6)
    flow = fo.flow(problem, np.eye(4) / 4, t=0.5).final
    for scheme in ("mirror_descent", "natural_gradient", "proximal_point"):
        assert_allclose(fo.run(problem, scheme, np.eye(4) / 4, 2e-3, t=0.5).final, flow, atol=1e-3)


def test_a_spectral_block_beside_others():
    objective = fo.Game("y[0]*trace(C @ X) + y[1]*X[0, 0]", "y", variables={"y": 2, "X": (4, 4)}, params={"C": C})
    problem = fo.Problem({"X": von_neumann(4), "y": entropy()}, objective, {"X": DENSITY, "y": fo.Simplex()})
    run = fo.mirror_descent(pickle.loads(pickle.dumps(problem)), {"X": TARGET, "y": [0.4, 0.6]}, 0.3, steps=1)
    x = expm(logm(TARGET) - 0.3 * (0.4 * SYMMETRIC + 0.6 * np.diag([1, 0, 0, 0])))
    y = [0.4, 0.6] * np.exp(0.3 * np.array([np.trace(C @ TARGET), TARGET[0, 0]]))
    assert_allclose(run.final, [*y / y.sum(), *x.ravel() / np.trace(x)], atol=1e-13)
    assert_allclose([*fo.compare(problem, run.w[0], t=1).order.values()], 1, atol=0.1)


def test_functions_serve_as_an_objective_of_a_symmetric_matrix():
    objective = fo.Objective.from_functions(lambda w: C.ravel() @ w, lambda w: C.ravel())
    flow = fo.flow(fo.Problem(von_neumann(4), objective), np.eye(4), t=1)
    assert_allclose(flow.final, expm(-SYMMETRIC).ravel(), rtol=1e-6)


def test_d_optimal_design_descends_at_step_one():
    a = RNG.normal(size=(30, 4))
    problem = fo.Problem(burg(), "-logdet(A.T @ diag(w) @ A)", fo.Simplex(), params={"A": a})
    run = fo.mirror_descent(problem, np.full(30, 1 / 30), 1.0, steps=10_000)
    assert (np.diff(run.value) < 0).all()
    assert_allclose(run.value[-1], -np.linalg.slogdet(a.T * run.final @ a)[1])
    # Kiefer and Wolfowitz: at the optimum, the largest variance is the count of columns.
    assert_allclose(np.diag(a @ np.linalg.inv(a.T * run.final @ a) @ a.T).max(), 4, rtol=1e-3)


def test_a_factorization_runs_at_fifty_by_fifty():
    m, u = with_spectrum(*np.linspace(1, 2, 50)), 0.1 * RNG.normal(size=(50, 50))
    loss = fo.Objective("sum((U @ U.T - M)^2)/4", variables={"U": (50, 50)}, params={"M": m})
    run = fo.mirror_descent(fo.Problem(euclidean(), loss), {"U": u}, 0.1, steps=300, save="last")
    for _ in range(300):
        u = u - 0.1 * (u @ u.T - m) @ u
    assert_allclose(run.final, u.ravel(), atol=1e-10)
    assert_allclose(run.evaluate("U @ U.T")[-1], m, atol=1e-6)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ([[1, 0.5], [0, 1]], r"S\[0, 1\] = 0.5, S\[1, 0\] = 0, so S is not symmetric"),
        ([[1, 2], [2, 1]], r"S\[0, 0\] = 1.*outside the potential's domain"),
        ([[1, 0], [0, -1e-12]], r"S\[0, 0\] = 1.*outside the potential's domain"),
        ([[0, 0], [0, 0]], r"S\[0, 0\] = 0.*edge of the potential's domain"),
        (np.eye(3), r"'S' has shape \(2, 2\)"),
    ],
)
@pytest.mark.parametrize("scheme", ["mirror_descent", "natural_gradient"])
@pytest.mark.parametrize("psi", [von_neumann(2), log_det(2)])
def test_a_bad_matrix_start_names_the_block(psi, scheme, start, message):
    problem = fo.Problem(psi, fo.Objective("trace(S)", variables={"S": (2, 2)}))
    with pytest.raises(ValueError, match=message):
        fo.run(problem, scheme, {"S": start}, 0.1, steps=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spectral("x^2 + y^2", 3), "one variable"),
        (lambda: spectral("x^2", 0), "whole number"),
        (lambda: fo.Potential("-logdet(X)", variables={"X": (2, 2)}), r"log_det\(n\)"),
        (lambda: fo.Problem(von_neumann(2), "trace(X)", fo.Simplex()), "fix the trace"),
        (lambda: fo.Problem(von_neumann(2), fo.Objective("sum(u)*sum(v)", variables={"u": 2, "v": 2})), "one matrix"),
    ],
)
def test_what_is_not_a_spectral_problem_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_compiled_flow_under_a_trace_takes_few_steps():
    problem = fo.Problem(von_neumann(4), "trace(C @ X)", DENSITY, params={"C": C})
    flow = fo.flow(problem, TARGET, t=1, method="compiled")
    x = expm(logm(TARGET) - SYMMETRIC)
    assert_allclose(flow.final, x.ravel() / np.trace(x), atol=1e-9)
    assert flow.steps < 10
