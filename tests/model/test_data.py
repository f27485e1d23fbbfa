"""Objectives with data, against the rows' losses written in NumPy."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit

import flowopt as fo

RNG = np.random.default_rng(0)
M, D = 37, 3
X = RNG.normal(size=(M, D)) * (RNG.random((M, D)) < 0.7)
V = RNG.normal(size=(M, D))
Y = RNG.choice([-1.0, 1.0], M)
A = RNG.normal(size=(D, D))
W = np.array([0.3, 0.8, 0.5])
LOGISTIC = "log(1 + exp(-y*dot(x, w)))"

# A formula, and the losses of all rows at a point.
LOSSES = {
    LOGISTIC + " + a*sum(w^2)": lambda w: np.log(1 + np.exp(-Y * (X @ w))) + 0.1 * w @ w,
    "(dot(x - 2*v, A @ w) - y)^2/2": lambda w: ((X - 2 * V) @ A @ w - Y) ** 2 / 2,
    "sum((w - x)^4) + y*a*sum(v*w)": lambda w: ((w - X) ** 4).sum(axis=1) + 0.1 * Y * (V @ w),
    "(w1 + w2*y - w3*sum(x))^2 - log(w1)": lambda w: (w[0] + w[1] * Y - w[2] * X.sum(1)) ** 2 - np.log(w[0]),
}


def objective(formula, form=np.asarray):
    return fo.Objective(formula, params={"a": 0.1, "A": A}, data={"x": form(X), "v": V, "y": Y})


def complex_step(function, w):
    return np.stack([function(w + 1e-30j * unit).imag * 1e30 for unit in np.eye(len(w))], axis=-1)


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_matrix])
@pytest.mark.parametrize("formula", LOSSES)
def test_the_objective_is_the_mean_of_the_rows(formula, form):
    losses, f = LOSSES[formula], objective(formula, form)

    def gradient(w):
        return complex_step(losses, w).mean(axis=0)

    assert f(W) == pytest.approx(losses(W).mean(), rel=1e-13)
    assert f.gradient(W) == pytest.approx(gradient(W), rel=1e-12)
    differences = [(gradient(W + 1e-5 * unit) - gradient(W - 1e-5 * unit)) / 2e-5 for unit in np.eye(D)]
    assert f.hessian(W) == pytest.approx(np.array(differences), rel=1e-7, abs=1e-9)
    many = W + np.linspace(0, 1, 300)[:, None]
    assert f.gradient(many)[::50] == pytest.approx(np.array([*map(gradient, many[::50])]), rel=1e-11)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("formula", [*LOSSES][::2])
def test_chosen_rows(formula, form):
    losses, f, rows = LOSSES[formula], objective(formula, form), [5, 0, 5, M - 1]
    points = W + V[:4]
    assert f.routines.count == M
    assert f.routines.losses(W) == pytest.approx(losses(W))
    assert f.routines.losses(points, rows) == pytest.approx(
        [losses(w)[k] for w, k in zip(points, rows, strict=True)]
    )
    assert f.routines.gradients(W, rows) == pytest.approx(complex_step(losses, W)[rows])
    for chosen in (slice(9), slice(3, None, 2), rows, Y > 0):
        assert f.on_rows(chosen)(W) == pytest.approx(losses(W)[chosen].mean())
    with pytest.raises(ValueError, match="at least one row"):
        f.on_rows(slice(0))


def test_other_rows_parameters_and_pickles():
    f = objective(next(iter(LOSSES))).with_data(x=V[:5], y=pd.Series(Y[:5])).with_params(a=2)
    expected = -(Y[:5] * expit(-Y[:5] * (V[:5] @ W))) @ V[:5] / 5 + 4 * W
    assert pickle.loads(pickle.dumps(f)).gradient(W) == pytest.approx(expected)
