import pickle

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy.linalg import expm

import flowopt as fo
from flowopt.potentials import entropy, euclidean

A = np.random.default_rng(1).normal(size=(2, 3))
JACOBIAN = np.block([[np.zeros((2, 2)), A], [-A.T, np.zeros((3, 3))]])
SETTINGS = {"variables": {"x": 2, "y": 3}, "params": {"A": A}}
SPELLINGS = [
    fo.Game("x @ A @ y", maximize="y", **SETTINGS),
    fo.Operator(["A @ y", "-A.T @ x"], **SETTINGS),
    fo.Operator({"y": "-x @ A", "x": "A @ y"}, **SETTINGS),
    fo.Operator("J @ w", params={"J": JACOBIAN}),
    fo.Operator(list(sp.Matrix(JACOBIAN) * sp.Matrix(sp.symbols("w:5")))),
]


@pytest.mark.parametrize("operator", SPELLINGS)
def test_a_linear_field_has_its_matrix_for_a_jacobian_and_its_exponential_for_a_flow(operator):
    w = np.arange(1.0, 6)
    assert_allclose(operator.gradient(w), JACOBIAN @ w)
    assert_allclose(operator.hessian(w), JACOBIAN)
    assert_allclose(operator.compiled.hessian(w), JACOBIAN)
    problem = pickle.loads(pickle.dumps(fo.Problem(euclidean(), operator)))
    assert type(problem.objective) is type(operator)
    assert_allclose(fo.flow(problem, w, t=2).final, expm(-2 * JACOBIAN) @ w, rtol=1e-6)
    steps = np.linalg.matrix_power(np.eye(5) - 0.1 * JACOBIAN, 7)
    assert_allclose(fo.mirror_descent(problem, np.tile(w, (9, 1)), 0.1, steps=7).final[3], steps @ w)
    assert repr(problem).count(type(operator).__name__) == 1
    assert problem._repr_latex_()


def test_a_game_has_its_payoff_for_a_value_and_an_operator_has_none():
    run = fo.mirror_descent(fo.Problem(euclidean(), fo.Game("x*y + x^2", "y")), [1, 2], 0.5, steps=1)
    assert run.w.tolist() == [[1, 2], [-1, 2.5]]
    assert run.value.tolist() == [3, -1.5]
    operator = fo.Operator(["y", "-x"])
    problem = fo.Problem(euclidean(), operator)
    assert operator([1, 2]).tolist() == [2, -1]
    assert operator.symbolic.hessian == sp.Matrix([[0, 1], [-1, 0]])
    assert np.isnan(fo.flow(problem, [1, 2], t=1).value).all()
    with pytest.raises(fo.FormulaError, match="Operator has none"):
        fo.run(problem, fo.Scheme("w = w - step*value(w)*grad(w)"), [1, 2], 0.1, steps=1)


def test_the_entries_of_a_field_follow_the_geometry():
    problem = fo.Problem(fo.Potential("x^2/2 + y^2/2 + z^2/2", variables="z, y, x"), fo.Operator(["y", "-3*x"]))
    assert problem.field([5, 2, 1]).tolist() == [0, 3, -2]
    psi = fo.Potential("sum(y^2)/2 + sum(x^2)/2", variables={"y": 3, "x": 2})
    for operator in SPELLINGS[:2]:
        assert_allclose(fo.Problem(psi, operator).field([3, 4, 5, 1, 2]), np.roll(-JACOBIAN @ [1, 2, 3, 4, 5], 3))


def test_a_field_keeps_the_domains_and_the_limits_of_its_entries():
    operator = fo.Operator(["log(x) + sin(y)/y", "-log(x)"])
    assert operator([1, 0]).tolist() == [1, 0]
    assert not operator.contains([-1, 1])
    with pytest.raises(fo.DomainError, match="x = -1, which is outside the operator's domain"):
        fo.flow(fo.Problem(euclidean(), operator), [-1, 1], t=1)
    assert_allclose(fo.Game("y*sin(x)/x", "y").gradient([1e-9, 1]), [-1e-9 / 3, -1], rtol=1e-9)


def test_a_constant_entry_fills_its_block():
    operator = fo.Operator([1, "s*u", "X.T"], variables={"s": (), "u": 2, "X": (2, 2)})
    assert operator([2, 3, 4, 5, 6, 7, 8]).tolist() == [1, 6, 8, 5, 7, 6, 8]
    assert fo.Operator([2, 0], variables={"X": (2, 2), "u": 2})(np.ones(6)).tolist() == [2, 2, 2, 2, 0, 0]


def test_with_params_keeps_a_game_a_game():
    game = SPELLINGS[0].with_params(A=2 * A)
    assert_allclose(fo.Problem(entropy(), game).field(np.ones(5)), -2 * JACOBIAN.sum(axis=1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fo.Operator(["x + y"]), r"has 1 for 2 \(x, y\)"),
        (lambda: fo.Operator(["y", "-y"]), r"has 2 for 1 \(y\).*variables="),
        (lambda: fo.Operator([]), "one formula for each variable"),
        (lambda: fo.Operator(["y", "x"], **SETTINGS), "'x' has length 2, but 'y' has length 3"),
        (lambda: fo.Operator(["A", "y"], **SETTINGS), "formula for 'x' must be a vector"),
        (lambda: fo.Operator({"x": "x"}, **SETTINGS), "'y' must be both"),
        (lambda: fo.Game("x*y", "z"), r"some of the variables \(x, y\)"),
        (lambda: fo.Game("x*y", []), "maximize="),
    ],
)
def test_a_bad_operator_names_the_cause(make, message):
    with pytest.raises(fo.FormulaError, match=message):
        make()
