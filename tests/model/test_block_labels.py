"""Labelled arrays along the axes of blocks are matched by label, wherever they are given."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import flowopt as fo

X = pd.DataFrame({"p": [1.0, 2.0], "q": [10.0, 30.0]}, index=["ann", "bob"])
SWAPPED, RENAMED = X[["q", "p"]], X.rename(columns={"q": "r"})
SHAPES = {"w": 2, "b": ()}
WEIGHTS = pd.Series({"q": 5.0, "p": 2.0})
K = pd.DataFrame([[1.0, 2, 3], [4, 5, 6]], index=["r", "s"], columns=["a", "b", "c"])
SHUFFLED = K.loc[["s", "r"], ["c", "a", "b"]]
EUCLIDEAN = fo.potentials.euclidean()
FIT = fo.Objective("sum(X @ w) + b", variables=SHAPES, params={"X": X})
LINEAR = fo.Objective("sum(K*Y)", variables={"Y": (2, 3)}, params={"K": K})


@pytest.fixture(params=["fresh", "pickled"])
def kept(request):
    return lambda model: model if request.param == "fresh" else pickle.loads(pickle.dumps(model))


def test_new_data_and_parameters_keep_the_order_of_a_block(kept):
    loss = kept(fo.Objective("dot(x, w) + b", variables=SHAPES, data={"x": X}))
    assert loss.with_data(x=SWAPPED)([1, 0, 0]) == 1.5
    assert kept(FIT).with_params(X=SWAPPED)([1, 0, 0]) == 3
    assert kept(FIT.with_params(X=X.to_numpy())).with_params(X=SWAPPED)([1, 0, 0]) == 3
    assert_allclose(kept(LINEAR).with_params(K=SHUFFLED).gradient(np.zeros((2, 3))), K)
    for replace in (lambda: loss.with_data(x=RENAMED), lambda: kept(FIT).with_params(X=RENAMED)):
        with pytest.raises(fo.FormulaError, match="Labels conflict"):
            replace()
    assert kept(FIT).with_params(X=X.rename(index={"ann": "eve"}))([1, 0, 0]) == 3


@pytest.mark.parametrize("variables", [None, {"w": 3}, {"w": 3, "b": ()}])
def test_a_slice_of_a_variable_keeps_its_order(kept, variables):
    loss = kept(fo.Objective("dot(x, w[1:]) + w[0]", variables=variables, data={"x": X}))
    assert loss.with_data(x=SWAPPED)([0, 1, 0, 0][: 2 + len(variables or "w")]) == 1.5


def test_evaluate_matches_its_arrays_with_the_blocks_and_with_the_problems(kept):
    run = kept(fo.Trajectory.from_arrays(fo.Problem(EUCLIDEAN, FIT), [0], {"w": [[1, 0]], "b": [7]}))
    assert_allclose(run.evaluate("Z @ w + b", {"Z": SWAPPED}), [[8, 9]])
    assert_allclose(run.evaluate("(X + 2*Z) @ w", {"Z": SWAPPED[::-1]}), [[3, 6]])
    with pytest.raises(ValueError, match="Labels conflict"):
        run.evaluate("Z @ w", {"Z": RENAMED})
    run = fo.Trajectory.from_arrays(fo.Problem(EUCLIDEAN, LINEAR), [0], np.ones((1, 6)))
    assert_allclose(run.evaluate("Z*Y", {"Z": SHUFFLED}), [K])
    for geometry in (EUCLIDEAN, "p^2 + q^2"):
        run = fo.Trajectory.from_arrays(fo.Problem(geometry, "sum(X @ w)", params={"X": X}), [0], [[1, 0]])
        assert_allclose(run.evaluate("(X + 2*Z) @ w", {"Z": SWAPPED}), [[3, 6]])


@pytest.mark.parametrize(
    "geometry",
    [
        lambda: {"w": fo.Potential("sum(c*w^2)/2", params={"c": WEIGHTS}), "b": "b^2/2"},
        lambda: fo.Potential("sum(c*w^2)/2 + b^2/2", variables=SHAPES, params={"c": WEIGHTS}),
        lambda: fo.Potential("sum(c*w^2)/2", params={"c": pd.Series({"b": 1.0, **WEIGHTS})}),
    ],
)
def test_a_geometry_takes_the_order_of_the_objective(kept, geometry):
    problem = kept(fo.Problem(geometry(), FIT))
    for same in (problem, problem.with_params(X=SWAPPED), problem.with_params(c=problem.params["c"])):
        assert_allclose(same.field({"w": [0, 0], "b": 0}), [-3 / 2, -40 / 5, -1])


def test_a_geometry_orders_a_block_that_the_objective_does_not(kept):
    loss = fo.Objective("sum(w^2)/2 + b", variables=SHAPES)
    problem = kept(fo.Problem({"w": "sum(c*w^2)/2", "b": "b^2/2"}, loss, params={"c": WEIGHTS}))
    assert_allclose(problem.field({"w": pd.Series({"p": 2, "q": 10}), "b": 0}), [-2, -1, -1])


def test_an_objective_in_some_of_the_blocks_keeps_its_labels(kept):
    geometry = fo.Potential("b^2/2 + sum(c*w^2)/2", variables={"b": (), "w": 2}, params={"c": WEIGHTS})
    problem = kept(fo.Problem(geometry, fo.Objective("sum(X @ w)", variables={"w": 2}, params={"X": X})))
    assert_allclose(problem.with_params(X=SWAPPED).field(np.zeros(3)), [0, -3 / 2, -40 / 5])


@pytest.mark.parametrize("by_block", [False, True])
def test_a_matrix_geometry_takes_the_shape_and_the_order_of_its_block(kept, by_block):
    loss = fo.Objective("sum(K*Y) + 0*b", variables={"b": (), "Y": (2, 3)}, params={"K": K})
    geometry = {"b": "b^2/2", "Y": "sum(C*Y^2)/2"} if by_block else "b^2/2 + sum(C*Y^2)/2"
    problem = kept(fo.Problem(geometry, loss, params={"C": SHUFFLED**2}))
    assert_allclose(problem.field(np.zeros(7)), [0, *(-1 / K.to_numpy().ravel())])
    lone = kept(fo.Problem({"Y": "sum(C*Y^2)/2"} if by_block else "sum(C*Y^2)/2", LINEAR, params={"C": SHUFFLED**2}))
    assert_allclose(lone.with_params(C=2 * SHUFFLED).field(np.zeros((2, 3))), np.full((2, 3), -0.5))


def test_points_go_by_label(kept):
    loss, flat = kept(FIT), {"b": 100, "q": 0, "p": 1}
    by_place = pd.Series({"b": 100, "w[1]": 0, "w[0]": 1})
    for point in ({"w": pd.Series({"q": 0, "p": 1}), "b": 100}, flat, pd.Series(flat), by_place, dict(by_place)):
        assert loss(point) == 103
    with pytest.raises(ValueError, match="Labels conflict"):
        loss(pd.Series({"b": 100, "q": 0, "r": 1}))
    for point in (SHUFFLED, {"Y": SHUFFLED}, SHUFFLED.stack(), {"Y": SHUFFLED.stack()}):
        assert kept(LINEAR)(point) == 91


def test_bounds_go_by_label(kept):
    start = {"w": [0, 0], "b": 0}
    for bounds in ({"w": fo.Box(-WEIGHTS, 0)}, fo.Box(pd.Series({"b": -np.inf, **-WEIGHTS}), 0)):
        problem = kept(fo.Problem(EUCLIDEAN, FIT, bounds))
        assert_allclose(fo.mirror_descent(problem, start, step=10, steps=1).final, [-2, -5, -10])
    box = kept(fo.Box(-SHUFFLED, K))
    for bounds in (box, {"Y": box}, fo.Box(-K.to_numpy(), None)):
        problem = kept(fo.Problem(EUCLIDEAN, LINEAR, bounds))
        assert_allclose(fo.mirror_descent(problem, np.zeros(6), step=10, steps=1).final, -K.to_numpy().ravel())
    assert box.contains(K) and not box.contains(K + 0.5)


def test_bounds_order_a_block_that_nothing_else_does():
    problem = fo.Problem(EUCLIDEAN, fo.Objective("sum(w^2)/2 + b", variables=SHAPES), {"w": fo.Box(0, WEIGHTS)})
    assert_allclose(problem.field({"w": pd.Series({"p": 1, "q": 4}), "b": 0}), [-4, -1, -1])


def test_a_rules_parameters_go_by_label(kept):
    rule = kept(fo.Scheme("w = w - step*c*grad(w)", params={"c": pd.Series({"b": 1.0, **WEIGHTS})}))
    assert_allclose(fo.run(fo.Problem(EUCLIDEAN, FIT), rule, np.zeros(3), step=1, steps=1).final, [-6, -200, -1])


def test_blocks_in_different_orders_cannot_meet():
    given = {"a": WEIGHTS, "c": WEIGHTS[::-1]}
    loss = fo.Objective("a @ u + c @ v", variables={"u": 2, "v": 2}, params=given)
    with pytest.raises(fo.FormulaError, match="in one order"):
        fo.Problem("sum(a*(u^2 + v^2))", loss, params=given)
