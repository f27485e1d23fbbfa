"""Underdetermined least squares under hyperbolic entropy: which of the solutions a run ends at."""

from functools import cache

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import flowopt as fo

X = np.random.default_rng(0).standard_normal((4, 10)) / 2
Y = X @ np.array([1, 0, 0, -2, 0, 0, 0, 0, 0, 0])
W0 = np.zeros(10)
BETAS = [10, 1, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6]


def problem(beta):
    return fo.Problem(fo.potentials.hyperbolic(beta), "sum((X @ w - y)^2)/2", params={"X": X, "y": Y})


@cache
def projection(beta):
    """The solution w = beta sinh(X' m), by Newton's method in mpmath, started from the projection."""
    found = fo.potentials.hyperbolic(beta).project(W0, fo.Affine(X, Y))
    guess = np.linalg.lstsq(X.T, np.arcsinh(found / beta))[0]

    def point(multipliers):
        return (mp.matrix(X.T) * mp.matrix(multipliers)).apply(mp.sinh) * beta

    with mp.workdps(30):
        root = mp.findroot(lambda *m: list(mp.matrix(X) * point(m) - mp.matrix(Y)), list(guess))
        exact = np.array(point(root).tolist(), float).ravel()
    assert_allclose(found, exact, atol=1e-9, rtol=0)
    return exact


@pytest.mark.parametrize("beta", BETAS)
def test_the_flow_ends_at_the_projection(beta):
    flow = fo.flow(problem(beta), W0, np.inf)
    assert flow.ok
    assert_allclose(flow.final, projection(beta), atol=1e-7, rtol=0)


@pytest.mark.parametrize("beta", BETAS)
def test_mirror_descent_and_the_proximal_point_end_there_too(beta):
    step = fo.critical_step(problem(beta), "mirror_descent", projection(beta)) / 4
    explicit = fo.mirror_descent(problem(beta), W0, step, steps=2_000_000, save="last")
    implicit = fo.run(problem(beta), "proximal_point", W0, 1e5, steps=200)
    assert_allclose([explicit.final, implicit.final], [projection(beta)] * 2, atol=1e-7, rtol=0)


@pytest.mark.parametrize("beta", [1, 1e-2])
def test_natural_gradient_misses_it_in_proportion_to_the_step(beta):
    final = fo.natural_gradient(problem(beta), W0, [0.02, 0.01], t=4000, save="last").final
    assert_allclose(final @ X.T, [Y, Y], atol=1e-9)
    miss = np.linalg.norm(final - projection(beta), axis=1)
    assert miss[0] / miss[1] == pytest.approx(2, abs=0.1)
