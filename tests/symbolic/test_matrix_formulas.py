"""Slices survive a copy, diagonals form no matrix, and conditions may hold branches."""

import copy
import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import flowopt as fo
from flowopt.symbolic.arrays import Grid
from flowopt.symbolic.evaluate import Evaluator
from flowopt.symbolic.formula import DIMENSION

RNG = np.random.default_rng(5)
ARRAYS = {"A": RNG.normal(size=(4, 3)), "B": RNG.normal(size=(3, 3))}
NUMPY = {name: getattr(np, name) for name in ("sum", "diag", "trace", "outer", "sin", "where", "tanh")}


def value_of(objective, w):
    """Without compiling."""
    return Evaluator({**objective._values, DIMENSION: len(w), objective._formula.variables[0]: w})(
        objective._formula.expression
    )


def test_sliced_parameters_and_products_survive_a_pickle():
    sliced = fo.Objective("sum((A[:, 1:] @ w)^2)", params={"A": np.ones((2, 3))})
    assert pickle.loads(pickle.dumps(sliced))([1, 1]) == copy.deepcopy(sliced)([1, 1]) == 8


@pytest.mark.parametrize("seed", range(40))
def test_random_slices_survive_a_pickle_and_new_parameters(seed):
    choose, x = random.Random(seed).choice, RNG.normal(size=(4, 3))

    def term():
        matrix = choose(["A", "X", "A.T", "(A.T @ X)", "(X @ B)", "(A*X)", "(A @ B)", "(B @ X.T)"])
        cuts = [":", ":", "1:", "::-1", ":2", "::2"]
        sliced = f"{matrix}[{choose(cuts)}, {choose(cuts)}]"
        return choose([sliced, f"{sliced}[{choose(['0', ':, -1', '1:'])}]", f"{sliced} @ {sliced}.T"])

    formula = f"sum(sin({term()})) + sum(sin({term()}))*sum(X)"
    twin = pickle.loads(pickle.dumps(fo.Objective(formula, variables={"X": (4, 3)}, params=ARRAYS)))
    assert_allclose(value_of(twin, x.ravel()), eval(formula, NUMPY | ARRAYS | {"X": x}))
    doubled = {name: 2 * value for name, value in twin.params.items()}
    assert_allclose(value_of(twin.with_params(**doubled), x.ravel()), eval(formula, NUMPY | doubled | {"X": x}))


@pytest.mark.parametrize(
    "formula",
    [
        "sum(diag(A @ diag(w) @ A.T)**2) + trace(outer(w, w))",
        "sum(sin(diag(A.T @ (A*w))))",
        "sum(diag(2*outer(w, sin(w)).T - diag(w) + 1)**2)",
        "trace(outer(w, w)*diag(w)) + trace(-diag(w)/3)",
    ],
)
def test_diagonals_and_traces_form_no_square_matrix(formula):
    objective, w = fo.Objective(formula, params=ARRAYS), RNG.normal(size=3)
    truth = [eval(formula, NUMPY | ARRAYS | {"w": w + 1e-30j * e}) for e in np.eye(3)]
    assert_allclose(objective(w), truth[0].real)
    assert_allclose(objective.gradient(w), 1e30 * np.imag(truth))
    assert not [key for key in objective._values if isinstance(key, Grid) and key.axes[0] == key.axes[1]]


@pytest.mark.parametrize(
    "formula",
    [
        "atan2(atan2(y, x), 2)",
        "atan2(y, atan2(x, y))",
        "where(atan2(y, x) > 0, x, y)",
        "where(tanh(atan2(y, x)) < where(x > y, x, 1/2), x*y, y)",
    ],
)
def test_a_condition_may_hold_branches(formula):
    def truth(points):
        return eval(formula, NUMPY | {"atan2": np.arctan2, "x": points[:, 0], "y": points[:, 1]})

    objective, points = fo.Objective(formula), RNG.normal(size=(50, 2))
    assert_allclose(objective(points), truth(points))
    slopes = [(truth(points + h) - truth(points - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
    assert_allclose(objective.gradient(points), np.transpose(slopes), atol=1e-7)
    axes = np.array([[0, 1.0], [0, -2], [3, 0], [-1, 0]])
    assert_allclose(objective(axes), truth(axes))


def test_a_sum_of_branches_in_a_condition_is_refused_by_name():
    with pytest.raises(fo.FormulaError, match=r"cannot hold a sum.*atan2"):
        fo.Objective("where(sum(atan2(w, 1 - w)) > 0, 1, 2)")


def test_a_branch_in_a_condition_restricts_only_the_points_that_take_it():
    assert_allclose(fo.Objective("where(where(x > 0, sqrt(x), -x) > 1, x, 0)")([[4], [0.5], [-3]]), [4, 0, -3])
    assert not fo.Objective("where(where(x > 0, sqrt(x - 1), -x) > 1, x, 0)").contains(0.5)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("sum((b[None, :] - 0*W[:1, :])^2)", 5),
        ("sum(b + W[1:] - W[1:])", 3),
        ("sum(1 + 0*b[1:][::2]) + W[0, 0]", 4),
        ("mean(0*W[1:] + b)", 1),
    ],
)
def test_a_slice_that_cancels_keeps_its_length(formula, expected):
    objective = fo.Objective(formula, variables={"b": 3, "W": (2, 3)})
    assert objective(np.arange(9)) == pickle.loads(pickle.dumps(objective))(np.arange(9)) == expected


def test_a_slice_that_cancels_follows_the_point():
    objective = fo.Objective("sum(1 + 0*w[1:]) + sum(w^2)")
    assert [objective(np.ones(d)) for d in (2, 5)] == [3, 9]
