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
    assert f._routines.count == M
    assert f._routines.losses(W) == pytest.approx(losses(W))
    assert f._routines.losses(points, rows) == pytest.approx([losses(w)[k] for w, k in zip(points, rows, strict=True)])
    assert f._routines.gradients(W, rows) == pytest.approx(complex_step(losses, W)[rows])
    for chosen in (slice(9), slice(3, None, 2), rows, Y > 0):
        assert f.on_rows(chosen)(W) == pytest.approx(losses(W)[chosen].mean())
    with pytest.raises(ValueError, match="at least one row"):
        f.on_rows(slice(0))


def test_other_rows_parameters_and_pickles():
    f = objective(next(iter(LOSSES))).with_data(x=V[:5], y=pd.Series(Y[:5])).with_params(a=2)
    expected = -(Y[:5] * expit(-Y[:5] * (V[:5] @ W))) @ V[:5] / 5 + 4 * W
    assert pickle.loads(pickle.dumps(f)).gradient(W) == pytest.approx(expected)


Z = np.array([-800.0, -40, -1e-3, 0.5, 40, 800])
SOFTPLUS, SIGMOID = np.logaddexp(0, -Z), expit(-Z)
# A formula, a label, and the loss and its slope at the predictions Z.
TYPED = [
    (LOGISTIC, 1, SOFTPLUS, -SIGMOID),
    ("-log(1/(1 + exp(-y*dot(x, w))))", 1, SOFTPLUS, -SIGMOID),
    ("log(1 + exp(dot(x, w))) - y*dot(x, w)", 0, np.logaddexp(0, Z), expit(Z)),
    ("-y*log(1/(1 + exp(-dot(x, w)))) - (1 - y)*log(1 - 1/(1 + exp(-dot(x, w))))", 1, SOFTPLUS, -SIGMOID),
    ("-y*log(sigmoid(dot(x, w))) - (1 - y)*log(1 - sigmoid(dot(x, w)))", 0, np.logaddexp(0, Z), expit(Z)),
    ("max(0, 1 - y*dot(x, w))", 1, np.maximum(0, 1 - Z), -1.0 * (Z < 1)),
    ("abs(dot(x, w) - y)", 0.5, abs(Z - 0.5), np.sign(Z - 0.5)),
    ("exp(dot(x, w)/2) - y*dot(x, w)/2", 3, np.exp(Z / 2) - 1.5 * Z, np.exp(Z / 2) / 2 - 1.5),
    ("exp(dot(x, w)/2) - y*log(exp(dot(x, w)/2))", 3, np.exp(Z / 2) - 1.5 * Z, np.exp(Z / 2) / 2 - 1.5),
]


@pytest.mark.parametrize(("formula", "label", "values", "slopes"), TYPED)
def test_losses_are_stable_as_they_are_typed(formula, label, values, slopes):
    f = fo.Objective(formula, data={"x": [[1.0]], "y": [label]})
    assert f(Z[:, None]) == pytest.approx(values, rel=1e-12, abs=1e-300)
    assert f.gradient(Z[:, None])[:, 0] == pytest.approx(slopes, rel=1e-12, abs=1e-300)
    if "sigmoid" in formula or "1 + exp" in formula:
        assert f.hessian(Z[:, None]).ravel() == pytest.approx(expit(Z) * expit(-Z), abs=1e-15)


def test_named_variables_take_the_geometry_s_order():
    frame = pd.DataFrame({"z": [0.0, 1, 9, 12], "unused": list("abcd")})
    geometry = fo.Potential("(a^2 + b^2 + c^2)/2", variables="c b a")
    problem = fo.Problem(geometry, fo.Objective("min((z - a)^2, (z - b)^2)", data=frame))
    assert problem.field([7, 10, 0]) == pytest.approx([0, 0.5, 0.5])
    assert fo.flow(problem, [7, 10, 0], t=40).final == pytest.approx([7, 10.5, 0.5])


def test_density_estimation_keeps_to_its_domain():
    z = 2 + V[:, 0]
    f = fo.Objective("log(s) + (z - mu)^2/(2*s^2)", data={"z": z})
    problem = fo.Problem("mu^2/2 + s*log(s)", f)
    assert fo.flow(problem, [0, 3], t=200).final == pytest.approx([z.mean(), z.std()])
    assert f.contains([[0, 1], [0, -1]]).tolist() == [True, False]
    with pytest.raises(fo.DomainError, match="s = -1"):
        f([0, -1])


@pytest.mark.parametrize("formula", ["-log(dot(x, w))", "-log(sum(x*w + x^2) - sum(x^2))"])
def test_rows_narrow_the_domain(formula):
    f = fo.Objective(formula, data={"x": [[1, 0], [1, 1], [0, 1.0]]})
    assert f.contains([[1, 1], [1, 0], [2, -1]]).tolist() == [True, False, False]
    for call in (f, f.gradient, f.hessian, fo.Problem(fo.potentials.euclidean(), f).field):
        with pytest.raises(fo.DomainError, match="data row 2"):
            call([2, -1])


def test_a_linear_model_is_recognized_with_its_penalty():
    model = objective("((dot(w, x) - y)^2 + a*sum(w^2))/2")._routines.linear_model
    (y,) = model.labels
    assert model.loss.subs({model.prediction: 5, y: 1}) == 8
    assert (model.features.name, str(model.penalty)) == ("x", "a*sum(w**2)/2")
    for formula in ("y*sum(w^2) + dot(x, w)", "dot(x, w)*dot(v, w)", "sum((w - x)^2)"):
        assert objective(formula)._routines.linear_model is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": X, "y": np.where(np.arange(M) == 4, np.nan, Y)}, "'y' is nan at row 4"),
        ({"x": sparse.csr_array([[0, 1], [np.inf, 0]]), "y": [1, 1]}, "'x' is inf at row 1"),
        ({"x": X, "y": Y[:30]}, "'y' has 30 rows"),
    ],
)
def test_bad_data_are_named_by_column_and_row(data, message):
    with pytest.raises(ValueError, match=message):
        fo.Objective(LOGISTIC, data=data)
