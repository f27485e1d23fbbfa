import pickle

import mpmath as mp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import flowopt as fo

G = np.array([3.0, -4.0, 0.0, 0.5])
Q = np.array([[2, 0.5, 0, 0], [0.5, 1, 0.2, 0], [0, 0.2, 3, 0], [0, 0, 0, 1]])


def linear(g=G, geometry="sum(w^2)/2", constraint=None):
    return fo.Problem(geometry, "dot(g, w)", constraint, params={"g": g})


def one_step(scheme, problem=None, w0=(0, 0, 0, 0), step=0.5):
    return fo.run(problem or linear(), scheme, w0, step, steps=1).final


@pytest.mark.parametrize(
    ("norm", "slope"),
    [
        (1, [0, -4, 0, 0]),
        (2, G),
        (np.inf, 7.5 * np.sign(G)),
        (Q, np.linalg.solve(Q, G)),
        (scipy.sparse.csr_array(Q), np.linalg.solve(Q, G)),
    ],
)
def test_a_step_in_each_norm_alone_and_in_a_batch(norm, slope):
    scheme, steps = fo.SteepestDescent(norm), np.linspace(0.1, 1, 11)
    assert_allclose(one_step(scheme), -0.5 * np.array(slope), atol=1e-15)
    assert_allclose(one_step(scheme, step=steps), -np.outer(steps, slope), atol=1e-14)


@pytest.mark.parametrize("p", [1.001, 1.3, 3, 50])
@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_p_norms_neither_overflow_nor_underflow(p, size):
    q = mp.mpf(p) / (mp.mpf(p) - 1)
    g = [mp.mpf(entry) * size for entry in G]
    dual = mp.fsum(abs(entry) ** q for entry in g) ** (1 / q)
    expected = [float(-mp.sign(entry) * dual ** (2 - q) * abs(entry) ** (q - 1)) for entry in g]
    found = one_step(fo.SteepestDescent(p), linear(G * size), step=1)
    assert_allclose(found, expected, rtol=1e-10, atol=1e-290 * max(size, 1))


@pytest.mark.parametrize("norm", [1, 1.5, 3, np.inf])
def test_a_zero_gradient_does_not_move(norm):
    assert not one_step(fo.SteepestDescent(norm), linear(0 * G)).any()


def test_of_tied_coordinates_only_the_first_moves():
    assert_allclose(one_step(fo.SteepestDescent(1), linear([1, -2, 2, 2])), [0, 1, 0, 0])


def test_only_the_domain_of_the_geometry_counts():
    problem = linear(geometry=fo.potentials.entropy())
    assert_allclose(one_step(fo.SteepestDescent(2), problem, [1, 2, 3, 4], 0.1), [1, 2, 3, 4] - 0.1 * G)
    with pytest.warns(fo.RunWarning, match="left the domain"):
        one_step(fo.SteepestDescent(2), problem, [1, 2, 3, 4], 1)


@pytest.mark.parametrize("delta", ["x*log(x/x_old) - x + x_old", "sum(w*log(w/w_old) - w + w_old)"])
@pytest.mark.parametrize("more", [0, 5, 70])
def test_a_divergence_for_delta_gives_mirror_descent(delta, more):
    problem = fo.Problem("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2")
    starts = [[0.2, 2.0], [1.0, 1e-30], *np.random.default_rng(0).uniform(0.2, 1.2, (more, 2))]
    found = fo.run(problem, fo.SteepestDescent(delta=delta), starts, "0.05/sqrt(k)", steps=20)
    assert_allclose(found.w, fo.mirror_descent(problem, starts, "0.05/sqrt(k)", steps=20).w, rtol=1e-12)


def test_delta_with_parameters_named_variables_and_flat_curvature():
    scheme = fo.SteepestDescent(delta="dot(x - x_old, Q @ (x - x_old))/2", params={"Q": Q})
    assert_allclose(one_step(scheme, w0=[1, 2, 3, 4]), [1, 2, 3, 4] - 0.5 * np.linalg.solve(Q, G))
    assert_allclose(one_step(pickle.loads(pickle.dumps(scheme))), -0.5 * np.linalg.solve(Q, G))
    assert_allclose(one_step(fo.SteepestDescent(delta="(x - x_old)^4/4")), -np.cbrt(0.5 * G), atol=1e-15)
    named = fo.SteepestDescent(delta="(a - a_old)^2 + (a - a_old)*(b - b_old) + (b - b_old)^2")
    problem = fo.Problem(fo.Potential("a^2 + b^2", variables="b, a"), "a")
    assert_allclose(one_step(named, problem, [1, 1], 3), [2, -1])


def test_a_delta_too_weak_to_hold_the_step_fails():
    with pytest.warns(fo.RunWarning, match="failed"):
        one_step(fo.SteepestDescent(delta="sqrt(1 + (x - x_old)^2)"))
    starts, weak = np.c_[np.linspace(-2.01, 2.01, 40)], fo.SteepestDescent(delta="sqrt(1 + (x - x_old)^2)")
    with pytest.warns(fo.RunWarning, match="failed"):
        found = fo.run(fo.Problem("w^2/2", "w^2/2"), weak, starts, 1, steps=1)
    assert (found.status == np.where(np.abs(starts[:, 0]) < 1, "done", "failed")).all()


def test_norms_of_inner_products_project():
    assert_allclose(one_step(fo.SteepestDescent(2), linear(constraint=fo.Box(-1, 1))), [-1, 1, 0, -0.25])
    inverse = np.linalg.inv(Q)
    multiplier = (inverse @ G).sum() / inverse.sum()
    found = one_step(fo.SteepestDescent(Q), linear(constraint=fo.Affine(np.ones((1, 4)), [0])))
    assert_allclose(found, -0.5 * inverse @ (G - multiplier))
    with pytest.raises(ValueError, match="norm=2 or a matrix"):
        one_step(fo.SteepestDescent(1), linear(constraint=fo.Box(-1, 1)))


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_batch_projects_in_the_norm_and_not_in_the_potential(batch_size):
    goal, starts = np.array([0.9, 0.4, 0.1]), np.random.default_rng(0).dirichlet([9] * 3, 9)
    problem = fo.Problem(fo.potentials.entropy(), fo.Objective("sum((w - c)^2)/2", data={"c": [goal]}), fo.Simplex())
    run = fo.run(problem, fo.SteepestDescent(2), starts, 0.1, steps=1, batch_size=batch_size)
    moved = starts - 0.1 * (starts - goal)
    assert_allclose(run.final, moved - (moved.sum(axis=1, keepdims=True) - 1) / 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": 0.5}, "p >= 1"),
        ({"norm": np.nan}, "p >= 1"),
        ({"norm": "l1"}, "p >= 1"),
        ({"norm": -Q}, "positive definite"),
        ({"norm": np.eye(3)}, "3 by 3"),
        ({"norm": 2, "delta": "(x - x_old)^2"}, "not both"),
        ({"delta": "x^2"}, "x_old"),
        ({"delta": "abs(x - x_old)"}, "strictly convex"),
        ({"delta": "(x - x_old)^2 + (y - y_old)^2"}, "problem's variables"),
        ({"delta": "c*(x - x_old)^2"}, "params"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        one_step(fo.SteepestDescent(**options))
