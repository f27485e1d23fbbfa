import pickle
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import flowopt as fo

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(6, 3)), index=list("pqrstu"), columns=list("abc"))
Y = pd.Series(RNG.normal(size=6), X.index)
W = pd.Series([0.2, 0.3, 0.5], X.columns)
Q = X.T @ X
EUCLID = "sum(w^2)/2"


def loss(x=X, y=Y):
    return fo.Objective("(dot(x, w) - y)^2", data={"x": x, "y": y})


def shuffled(table, seed):
    rng = np.random.default_rng(seed)
    return table.iloc[tuple(rng.permutation(n) for n in table.shape)]


class Table:
    """As Polars' is: it has columns, and no index."""

    def __init__(self, **columns):
        self.columns, self._data = list(columns), columns

    def __getitem__(self, name):
        return self._data[name]

    def __array__(self, dtype=None, copy=None):
        return np.column_stack(list(self._data.values()))


POINTS = {
    "series": pd.Series({"y": 2, "x": 0.25}),
    "frame": pd.DataFrame({"y": [2], "x": [0.25]}),
    "dict": {"y": 2, "x": 0.25},
    "dict of lists": {"y": [2], "x": [0.25]},
    "named tuple": namedtuple("Point", "y x")(2, 0.25),
    "records": np.array([(2, 0.25)], [("y", int), ("x", float)]),
    "list of series": [pd.Series({"y": 2, "x": 0.25})],
    "table": Table(y=[2], x=[0.25]),
    "no labels": pd.Series([0.25, 2]),
}


@pytest.mark.parametrize("point", POINTS.values(), ids=POINTS)
def test_a_point_goes_by_its_labels(point):
    problem = fo.Problem("x*log(x) + y*log(y)", "x + 3*y")
    assert problem.objective(point) == pytest.approx(6.25)
    assert fo.flow(problem, point, 1).final.ravel() == pytest.approx([0.25, 2] * np.exp([-1, -3]))
    assert problem.geometry.inverse_gradient(point).ravel() == pytest.approx(np.exp([-0.75, 1]))


@pytest.mark.parametrize("labels", [[2, 0, 1], ["w[2]", "w[0]", "w[1]"]])
def test_the_entries_of_a_vector_are_labelled_by_their_places(labels):
    assert fo.Objective("dot(c, w)", params={"c": [1, 10, 100]})(pd.Series([3, 1, 2], labels)) == 321


def test_a_model_shows_the_order_of_its_labels():
    problem = fo.Problem(EUCLID, loss(X[["c", "a", "b"]]))
    assert list(problem._coordinates.labels) == ["c", "a", "b"]
    assert "w in R^3 ('c', 'a', 'b')" in repr(problem)


def test_theta_may_be_labelled_by_the_dual_variables():
    assert fo.Potential("x^2/2 + y^2").inverse_gradient({"θ_y": 2, "theta_x": 3}) == pytest.approx([3, 1])


@pytest.mark.parametrize(
    ("point", "words"),
    [
        (pd.Series({"x": 1, "z": 2}), "'z' is among those of w"),
        ({"x": 1}, "'y' is among those of the coordinates"),
        (pd.Series([1, 2, 3], list("xyx")), "repeated"),
        (pd.DataFrame([[1, 2], [3, 4]], index=["x", "y"], columns=["first", "second"]), "'first'"),
    ],
)
def test_labels_that_are_not_the_variables_are_refused(point, words):
    with pytest.raises(ValueError, match=words):
        fo.Objective("x + 3*y")(point)


@pytest.mark.parametrize("seed", range(5))
def test_no_order_of_rows_or_columns_changes_a_loss(seed):
    x, y, w = shuffled(X, seed), shuffled(Y, seed + 10), shuffled(W, seed + 20)
    squares = (X @ W - Y) ** 2
    assert loss(x, y)(w) == pytest.approx(squares.mean())
    assert pickle.loads(pickle.dumps(loss(x, y)))(w) == pytest.approx(squares.mean())
    assert loss().with_data(y=y)(W.to_numpy()) == pytest.approx(squares.mean())
    assert loss().with_data(x=x[:4], y=Y[x.index[:4]][::-1])(W.to_numpy()) == pytest.approx(squares[x.index[:4]].mean())
    assert loss().on_rows(y > 0)(w) == pytest.approx(squares[Y > 0].mean())
    assert loss().on_rows(y.index[:2]).with_data(y=y[:2])(w) == pytest.approx(squares[y.index[:2]].mean())
    f = fo.Objective("sum((A @ w - b)^2) + dot(w, Q @ w)", params={"A": x, "b": y, "Q": shuffled(Q, seed + 30)})
    assert f(w) == pytest.approx(squares.sum() + W @ Q @ W)
    assert f.with_params(b=2 * Y, Q=Q)(w) == pytest.approx(((X @ W - 2 * Y) ** 2).sum() + W @ Q @ W)


def test_a_default_index_is_a_label_only_among_numbers():
    x, y = X.reset_index(drop=True), Y.reset_index(drop=True)
    for f in loss(x, y[::-1]), loss(x[::-1], y), loss(X, y), loss(X, Y.to_numpy()):
        assert f(W) == pytest.approx(((X @ W - Y) ** 2).mean())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: loss(y=Y.rename({"p": "z"})), "'z' is among those of 'y', but not of 'x'"),
        (lambda: loss(X.reset_index(drop=True), Y.set_axis(range(1, 7))), "Labels conflict: 6"),
        (lambda: loss(y=Y.set_axis(pd.MultiIndex.from_product([[1, 2], [3, 4, 5]]))), r"\(1, 3\) is among"),
        (lambda: loss().with_data(x=X.rename(columns={"a": "d"})), "'d'"),
        (lambda: fo.Objective("a*b*c*w", data={"a": Y, "b": Y[::-1], "c": np.ones(6)}), "none on 'c'"),
        (lambda: fo.Problem("x^2 + y^2 + z^2", loss()), "'a'"),
        (lambda: fo.Box(W, W.rename({"a": "d"})), "'d'"),
        (lambda: loss().on_rows(pd.Index(["z"])), "label 'z'"),
    ],
)
def test_conflicts_are_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_data_may_be_any_table():
    assert fo.Objective("a*w + b", data=Table(b=[1, 3], a=[10, 20]))(2) == pytest.approx(32)


@pytest.mark.parametrize("seed", range(3))
def test_the_parts_of_a_problem_are_matched(seed):
    step = W - 0.1 * np.linalg.solve(Q, 2 * X.T @ (X @ W - Y) / 6)
    psi = fo.potentials.mahalanobis(shuffled(Q, seed))
    problem = pickle.loads(pickle.dumps(fo.Problem(psi, loss())))
    assert fo.mirror_descent(problem, shuffled(W, seed), 0.1, steps=1).final == pytest.approx(step.to_numpy())
    scheme = fo.SteepestDescent(shuffled(Q, seed))
    assert fo.run(fo.Problem(EUCLID, loss()), scheme, W, 0.1, steps=1).final == pytest.approx(step.to_numpy())
    assert fo.Problem(psi, "a + 2*b + 3*c").field(W) == pytest.approx(-np.linalg.solve(Q, [1, 2, 3]))
    metric = fo.Metric(shuffled(Q, seed), variables="a, b, c")
    assert metric(W) == pytest.approx(Q.to_numpy())
    assert fo.strong_convexity(psi, None, norm=shuffled(Q, seed + 5)).value == pytest.approx(1)


def test_an_unlabelled_matrix_moves_with_the_labels_beside_it():
    f = fo.Objective("sum(A @ w) + dot(c, w)", params={"A": sparse.csr_array([[1, 10]]), "c": {"y": 100, "x": 1000}})
    assert fo.Problem("x^2/2 + y^2/2", f).field([0, 0]) == pytest.approx([-1010, -101])


def test_the_weights_of_a_cost_of_moving_go_by_label():
    scheme = fo.SteepestDescent(delta="c*(x - x_old)^2/2", params={"c": pd.Series({"v": 4, "u": 1})})
    assert fo.run(fo.Problem("u^2 + v^2", "u + v"), scheme, [0, 0], 1, steps=1).final == pytest.approx([-1, -0.25])


def test_constraints_go_by_label():
    box = fo.Box(pd.Series({"y": 1, "x": -1}), pd.Series({"x": 0, "y": 2}))
    plane = fo.Affine(pd.DataFrame({"y": [1, 0], "x": [0, 2]}, index=["p", "q"]), pd.Series({"q": -1, "p": 1.5}))
    psi = fo.Potential("x^2 + y^2")
    assert box.contains({"x": -0.5, "y": 1.5})
    for constraint, nearest in (box, [0, 2]), (plane, [-0.5, 1.5]), ([plane, box], [-0.5, 1.5]):
        problem = pickle.loads(pickle.dumps(fo.Problem(psi, "(x - 9)^2 + (y - 9)^2", constraint)))
        assert fo.mirror_descent(problem, [-0.5, 1.5], 1, steps=1).final == pytest.approx(nearest)
        assert psi.project([9, 9], constraint) == pytest.approx(nearest)
    assert fo.lipschitz("x^2 + 5*y^2", box).value == pytest.approx(np.hypot(2, 20))
    # Here only the box names the coordinates.
    assert fo.Problem(EUCLID, EUCLID, box).field({"x": -0.5, "y": 1.5}) == pytest.approx([-1.5, 0.5])


def test_two_points_are_matched_with_each_other():
    assert fo.potentials.entropy().divergence(W, W[::-1]) == 0
