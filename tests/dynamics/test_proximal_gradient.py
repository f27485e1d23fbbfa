"""The proximal gradient solves each kink or refuses it, and never takes a subgradient step."""

import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.covariance import graphical_lasso
from sklearn.linear_model import Lasso

import flowopt as fo
from flowopt.model.kinks import stray_kink_of

EUCLID = fo.potentials.euclidean()
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(20, 4)), RANDOM.normal(size=20) + 2
S = np.array([[1, -0.05, 0.5], [-0.05, 1.2, -0.3], [0.5, -0.3, 0.9]])
PARAMS = {"X": X, "y": Y, "c": np.array([0, 1, -2, 3]), "Q": X.T @ X, "S": S, "lam": 0.1, "off": 0, "tiny": 1e-6}
# Only the symmetric part of these weights counts.
PARAMS["L"] = np.triu(np.full((3, 3), 0.2), 1)


def objective(formula, **keywords):
    names = re.findall(r"\w+", formula)
    given = [*keywords.get("variables", ()), *keywords.get("data", ())]
    return fo.Objective(formula, params={k: v for k, v in PARAMS.items() if k in names and k not in given}, **keywords)


@pytest.mark.parametrize(
    ("penalty", "shift"),
    [
        ("lam*sum(abs(X))", 0.1),
        ("sum(L*abs(X))", 0),
        ("lam*sum(abs(X - diag(diag(X))))", 0),
        ("lam*(sum(abs(X)) - trace(abs(X)))", 0),
    ],
)
def test_the_graphical_lasso_ends_at_scikit_learns_solution(penalty, shift):
    best = graphical_lasso(S + shift * np.eye(3), 0.1, tol=1e-12, enet_tol=1e-14)[1].ravel()
    loss = objective(f"trace(S@X) - logdet(X) + {penalty}", variables={"X": (3, 3)})
    problem = pickle.loads(pickle.dumps(fo.Problem(fo.potentials.log_det(3), loss)))
    runs = [
        fo.run(problem, "proximal_gradient", np.eye(3), 0.3, steps=200),
        fo.run(problem, "proximal_point", np.eye(3), 1, steps=100),
        fo.run(fo.Problem(EUCLID, problem.objective), "proximal_gradient", np.eye(3).ravel(), 0.3, steps=400),
        fo.flow(problem, np.eye(3), 40),
    ]
    assert (best == 0).any()
    for run in runs:
        assert_allclose(run.final, best, atol=1e-8)
        assert_array_equal(run.final == 0, best == 0)


@pytest.mark.parametrize(
    "formula",
    ["sum(abs(x[:, None] - M))", "sum(sum(abs(x[None, :] - M.T), axis=0))", "sum(max(M, x[:, None]) - x[:, None]/2)"],
)
@pytest.mark.parametrize("rows", [[[1, 2, 4]], [[1, 2, 4], [5, -1, -1]]])
def test_a_broadcast_kink_leads_to_the_medians(formula, rows):
    problem = fo.Problem(EUCLID, fo.Objective(formula, variables={"x": len(rows)}, params={"M": rows}))
    start = np.zeros(len(rows))
    for run in fo.run(problem, "proximal_gradient", start, 0.3, steps=50), fo.flow(problem, start, 20):
        assert_allclose(run.final, np.median(rows, axis=1), atol=1e-14)


def test_the_lasso_with_an_intercept():
    problem = fo.Problem(EUCLID, objective("mean((X@w[:-1] + w[-1] - y)^2)/2 + lam*sum(abs(w[:-1]))"))
    best = Lasso(0.1, tol=1e-15).fit(X, Y)
    final = fo.run(problem, "proximal_gradient", np.zeros(5), 0.3, steps=999).final
    assert_allclose(final, [*best.coef_, best.intercept_], atol=1e-10)


@pytest.mark.parametrize(
    ("term", "keywords"),
    [
        ("norm(w)", {}),
        ("norm(w - c)", {}),
        ("norm(w, 1.5)", {}),
        ("norm(w - c, 10)", {}),
        ("norm(w[:2]) + norm(w[2:])", {}),
        ("sqrt(w @ Q @ w)", {}),
        ("lam*sum(abs(w[1:] - w[:-1]))", {}),
        ("sum(sqrt((w[1:] - w[:-1])^2 + w[1:]^2))", {}),
        ("sum(abs(w - mean(w)))", {}),
        ("mean(relu(1 - y*(X @ w)))", {}),
        ("sum(abs(X @ w - y)) + sum(abs(w))", {}),
        ("sum(sqrt(abs(w)))", {}),
        ("sum(abs(sin(w)))", {}),
        ("sum(sqrt(sum(W^2, axis=1)))", {"variables": {"W": (2, 2)}}),
        ("sum(abs(W - W.T))", {"variables": {"W": (2, 2)}}),
        ("sum(abs(outer(u, v) - 1))", {"variables": {"u": 2, "v": 2}}),
        ("abs(a - b)", {}),
        ("max(a, b, 1000)", {}),
        ("abs(a/b - 1)", {}),
        ("sqrt((a - 1)^2 + (b - 2)^2)", {}),
        ("abs(dot(x, w) - y)", {"data": {"x": X, "y": Y}}),
        ("abs(a - y)", {"data": {"y": Y}}),
    ],
)
def test_other_kinks_are_refused(term, keywords):
    problem = fo.Problem(EUCLID, objective(term, **keywords))
    with pytest.raises(ValueError, match=r"no proximal step for the term .*(Abs|Max|sqrt|\*\*).*mirror_descent"):
        fo.run(problem, "proximal_gradient", np.ones(problem._space.dimension or 4), 0.1, steps=1)


def test_a_games_coupled_kink_is_refused():
    problem = fo.Problem(EUCLID, fo.Game("abs(x - y) + x*y", "y"))
    with pytest.raises(ValueError, match="no proximal step"):
        fo.run(problem, "proximal_gradient", [1, 2], 0.1, steps=1)


@pytest.mark.parametrize(
    "term",
    [
        "sum(relu(1 - y*(X @ w))^2)",
        "sum(where(abs(X@w - y) < lam, (X@w - y)^2/2, lam*(abs(X@w - y) - lam/2)))",
        "sum(where(abs(X@w - y) < tiny, (X@w - y)^2/2, tiny*(abs(X@w - y) - tiny/2)))",
        "sum(clip(X@w, -1, 1)*(X@w - clip(X@w, -1, 1)/2))",
        "sum(max(X@w, 0) + log(1 + exp(-abs(X@w))))",
        "sum(abs(X@w - y)^1.5)",
        "norm(w)^3 + norm(w, 1.5)^2",
        "sqrt(sum(w^2) + tiny^2)",
        "sum(sqrt((w[1:] - w[:-1])^2 + tiny))",
        "off*norm(w) + sum(w^2)",
        "1/norm(w) - log(norm(w))",
        "-sum(sqrt(w))",
        "logsumexp(X @ w) + sum(abs(w))^2 + norm(c)*sum(relu(w - c))",
    ],
)
def test_terms_with_a_continuous_slope_are_no_kinks(term):
    assert stray_kink_of(objective(term)._routines) is None
