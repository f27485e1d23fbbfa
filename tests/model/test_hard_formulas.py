"""Formulas that are awkward in float64, long, or kinked, through the public interface."""

import mpmath as mp
import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import flowopt as fo


@pytest.mark.parametrize(
    ("formula", "theta", "w"),
    [("-log(tanh(x))", -1e100, 1e-100), ("exp(x^2)", 2e-300, 1e-300), ("x*log(x) + 1/x", 691, np.exp(690))],
)
def test_a_closed_form_that_fails_far_out_is_shown_but_not_run(formula, theta, w):
    psi = fo.Potential(formula)
    assert psi.symbolic.inverse_gradient is not None
    assert_allclose(psi.inverse_gradient(theta), w, rtol=1e-12)


def test_a_conjugate_whose_closed_form_cancels():
    assert_allclose(fo.Potential("x*atan(x) - log(1 + x^2)/2").conjugate(1e-9), 5e-19, rtol=1e-13)


def test_hessians_whose_terms_cancel():
    assert_allclose(fo.Potential("x^2/(1 + x)", domain=(0, None)).hessian(1e30), 2e-90, rtol=1e-13)
    assert_allclose(fo.Potential("sum(abs(w) - log(1 + abs(w)))").hessian([1e30]), [[1e-60]], rtol=1e-13)
    assert_allclose(fo.Potential("sqrt(1 + x^2 + y^2)").hessian([1e30, 1])[0, 0], 2e-90, rtol=1e-13)


def test_roots_whose_parts_overflow_in_the_hessian():
    assert_allclose(fo.Potential("(1 + x^2)^1.5").hessian(1e200), 6e200, rtol=1e-13)
    assert_allclose(fo.Potential("sqrt(1 + x^2 + y^2)").hessian([0, 1e200])[0, 0], 1e-200, rtol=1e-13)


def test_a_shifted_entropy_near_its_minimum():
    psi = fo.Potential("(1 + x)*log(1 + x) - x")
    assert_allclose(psi([[1e-100], [-1], [1]]), [5e-201, 1, 2 * np.log(2) - 1], rtol=1e-13)
    assert_allclose(psi.conjugate(1e-100), 5e-201, rtol=1e-13)


def test_logarithm_of_a_square_that_overflows():
    points = [-1e300, 1e200, 1e150, 3, 1e-20]
    truth = [float(mp.log1p(mp.mpf(w) ** 2)) for w in points]
    assert_allclose(fo.Objective("log(1 + w^2)")(np.c_[points]), truth, rtol=1e-14)


@pytest.mark.parametrize("formula", ["w/(1 + w^2)", "w^2/(1 + w^2)", "w^2/(2 + w)", "w^3/(3 + 2*w^4)"])
def test_quotients_whose_parts_overflow(formula):
    points = [0, 1e-80, -0.7, 1e90] + [-1e200, 1e300] * ("^4" not in formula)
    truth = [float(sp.sympify(formula).subs("w", sp.Rational(w))) for w in points]
    assert_allclose(fo.Objective(formula)(np.c_[points]), truth, rtol=1e-14)


@pytest.mark.parametrize("small", [0, 1e-9, 1e-3])
def test_a_regular_hessian_whose_diagonal_part_vanishes(small):
    w = np.array([small, 1, 2])
    field = fo.Problem("sum(w^4) + sum(w)^2", "sum(w^2)").field(w)
    assert_allclose(field, -np.linalg.solve(np.diag(12 * w**2) + 2, 2 * w), rtol=1e-13)


def test_a_coupled_potential_with_kinks_meets_its_optimality_conditions():
    rng = np.random.default_rng(0)
    A, theta = rng.normal(size=(12, 8)), 4 * rng.normal(size=(20, 8))
    w = fo.Potential("dot(w, Q @ w)/2 + 3*sum(abs(w))", params={"Q": A.T @ A}).inverse_gradient(theta)
    subgradient = (theta - w @ A.T @ A) / 3
    assert 0.2 < (w == 0).mean() < 0.8
    assert_allclose(subgradient[w != 0], np.sign(w[w != 0]), rtol=1e-11)
    assert abs(subgradient[w == 0]).max() <= 1


def test_mirror_descent_crosses_the_kinks_of_a_coupled_potential():
    problem = fo.Problem("x^2 + x*y + y^2 + abs(x) + abs(y)", "(x - 1)^2 + (y + 1)^2")
    assert_allclose(fo.mirror_descent(problem, [-1, 1], 0.1, steps=500).final, [1, -1])


def test_a_kink_in_several_coordinates_is_named():
    with pytest.raises(fo.DomainError, match="kink in several"):
        fo.Potential("x^2 + y^2 + exp(y) + abs(x - y)").inverse_gradient([0.5, 1.1])


def test_dense_formulas_in_named_variables_compile():
    rng = np.random.default_rng(0)
    A, w = rng.integers(1, 99, (6, 60)), rng.normal(size=60)
    rows = ("+".join(f"{a}*x{j}" for j, a in enumerate(row)) for row in A)
    squares = fo.Objective("+".join(f"({row} - 1)^2" for row in rows))
    softmax = fo.Objective("log(" + "+".join(f"exp(x{j})" for j in range(200)) + ")")
    assert_allclose(squares.gradient(w), 2 * A.T @ (A @ w - 1), rtol=1e-11)
    assert_allclose(squares.hessian(w), 2 * A.T @ A, rtol=1e-13)
    assert_allclose(softmax.gradient(np.full(200, 800)), 1 / 200, rtol=1e-13)


def test_a_variable_inside_a_sum_is_a_vector_outside_it_too():
    with pytest.raises(fo.FormulaError, match="Wrap it in sum"):
        fo.Potential("sum(w*log(w/q)) - w", params={"q": [1, 2]})


def test_a_one_by_one_matrix_is_its_entry():
    w = sp.Matrix(sp.symbols("x y"))
    assert_allclose(fo.Potential(w.T * sp.Matrix([[2, 1], [1, 2]]) * w).gradient([1, 0]), [4, 2])


def test_a_potential_serves_as_an_objective():
    psi = fo.potentials.entropy()
    assert_allclose(fo.Problem(psi, psi).field([2, 3]), -np.log([2, 3]) * [2, 3])


@pytest.mark.parametrize(("formula", "w"), [("-log(1 + cos(w))", -3), ("1/(1 - cos(w))", 6), ("-log(2 + 2*sin(w))", 4)])
def test_a_wave_that_touches_zero_bounds_the_domain(formula, w):
    psi = fo.Potential(formula)
    assert_allclose(psi.inverse_gradient(psi.gradient(w)), w, rtol=1e-12)
    assert not psi.contains(w + 2 * np.pi)


@pytest.mark.parametrize("modules", ["numpy", "mpmath"])
def test_an_inverse_in_wrights_function_can_be_lambdified(modules):
    symbolic = fo.Potential("x^2/2 + x*log(x) - x").symbolic
    inverse = sp.lambdify(symbolic.dual_variables, symbolic.inverse_gradient[0], modules)
    assert_allclose(float(inverse(1000)), 993.099169472389, rtol=1e-14)


def test_a_conjugate_that_overflows_is_infinite():
    assert fo.Potential("x^1.5 - 3*log(x)").conjugate(1e150) == np.inf


def test_a_power_whose_exponent_becomes_one_or_zero():
    power = fo.Objective("x^p", params={"p": 3})
    assert power.with_params(p=1).hessian(0) == power.with_params(p=0).gradient(0) == 0
    assert power.with_params(p=2).hessian(0) == 2
    assert not fo.Objective("sum(abs(w)^p)", params={"p": 1}).hessian([0, 1]).any()


@pytest.mark.parametrize(
    ("w", "constraint", "u"),
    [
        ([2, -0.2], fo.Ball(1), [1, 0]),
        ([2, 0.1], fo.Simplex(), [1, 0]),
        ([2, -0.1], fo.Box(-1, 1), [1, 0]),
        ([3, 0.1], fo.Box(-2, 2), [2, 0.6]),
    ],
)
def test_projection_of_a_coupled_potential_with_kinks(w, constraint, u):
    assert_allclose(fo.Potential("x^2 + x*y + y^2 + abs(x) + abs(y)").project(w, constraint), u, atol=1e-12)
