import numba
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.special

import flowopt as fo


@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize("d", [5, 200])
def test_a_long_formula_in_named_variables(d, count):
    objective = fo.Objective(" + ".join(f"100*(x{i + 1} - x{i}^2)^2 + (1 - x{i})^2" for i in range(d - 1)))
    w = np.random.default_rng(0).normal(size=(count, d))
    np.testing.assert_allclose(objective(w), scipy.optimize.rosen(w.T))
    np.testing.assert_allclose(objective.gradient(w)[-1], scipy.optimize.rosen_der(w[-1]))
    np.testing.assert_allclose(objective.hessian(w[0]), scipy.optimize.rosen_hess(w[0]))


def test_a_long_formula_with_a_shared_sum_and_a_domain():
    names = [f"x{i}" for i in range(150)]
    psi = fo.Potential(" + ".join(f"{i + 1}*{x}*log({x})" for i, x in enumerate(names)))
    objective = fo.Objective(f"log({' + '.join(f'exp({x})' for x in names)})")
    w = np.random.default_rng(0).uniform(0.5, 2, 150)
    run = fo.mirror_descent(fo.Problem(psi, objective), w, 3, steps=1)
    np.testing.assert_allclose(run.final, w * np.exp(-3 * scipy.special.softmax(w) / np.arange(1, 151)))
    with pytest.raises(fo.DomainError, match="x149 = -1"):
        psi.gradient([*w[:-1], -1])


@pytest.mark.parametrize("shape", [(4, 3), (60, 50)])
@pytest.mark.parametrize("store", [np.array, np.asfortranarray, scipy.sparse.csc_array])
@pytest.mark.parametrize("count", [1, 300])
def test_least_squares(shape, store, count):
    random = np.random.default_rng(0)
    matrix, b, w = (random.normal(size=shape), random.normal(size=shape[0]), random.normal(size=(count, shape[1])))
    objective = fo.Objective("sum((A @ w - b)^2)/2", params={"A": store(matrix), "b": b})
    residual = w @ matrix.T - b
    np.testing.assert_allclose(objective(w), (residual**2).sum(axis=1) / 2)
    np.testing.assert_allclose(objective.gradient(w), residual @ matrix, atol=1e-12)
    np.testing.assert_allclose(objective.hessian(w[0]), matrix.T @ matrix, atol=1e-12)


@pytest.mark.parametrize("count", [1, 300])
def test_nested_sums(count):
    w = np.random.default_rng(0).normal(size=(count, 6))
    objective = fo.Objective("mean((w - mean(w))^2) + log(sum(exp(w)))")
    np.testing.assert_allclose(objective(w), w.var(axis=1) + scipy.special.logsumexp(w, axis=1))
    centred = w - w.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(objective.gradient(w), centred / 3 + scipy.special.softmax(w, axis=1))


def test_a_subgradient_at_a_kink():
    assert fo.Objective("abs(x) + max(y, -y)").gradient([0, 0]).tolist() == [0, 0]


def test_names_never_collide_with_the_kernel():
    names = ["n", "out", "f", "lane", "first", "t0", "frame", "for", "i", "ñ"]
    objective = fo.Objective(" + ".join(f"{k}*exp({name})" for k, name in enumerate(names, 1)), variables=names)
    np.testing.assert_allclose(objective.gradient(np.zeros((300, 10)))[-1], np.arange(1, 11))


@pytest.mark.parametrize("wrap", [lambda function: function, numba.njit])
def test_functions_give_the_same_runs_as_a_formula(wrap):
    given = fo.Objective.from_functions(wrap(lambda w: (w**4).sum() / 4), wrap(lambda w: w**3))
    by_functions, by_formula = (fo.Problem("x*log(x) + y^2", objective) for objective in (given, "sum(w^4)/4"))
    w0 = [[1, 2], [0.5, -1]] * 3
    for solve in (
        lambda problem: fo.natural_gradient(problem, w0, 0.1, steps=5),
        lambda problem: fo.flow(problem, w0, [1, 2]),
        lambda problem: fo.flow(problem, w0[0], [1, 2], method="Radau"),
    ):
        np.testing.assert_allclose(solve(by_functions).value, solve(by_formula).value, rtol=1e-8)
    np.testing.assert_allclose(given.hessian([1, 2]), np.diag([3, 12]), atol=1e-8)


@pytest.mark.parametrize(
    "solve",
    [
        lambda problem: fo.mirror_descent(problem, 1, 0.1, steps=100),
        lambda problem: fo.flow(problem, 1, 5),
        lambda problem: fo.flow(problem, [[1]] * 9, 5),
    ],
)
@pytest.mark.parametrize("wrap", [lambda function: function, numba.njit])
def test_an_exception_in_a_function_is_raised_again(solve, wrap):
    @wrap
    def gradient(w):
        if w[0] < 0.5:
            raise KeyError("mine")
        return w

    with pytest.raises(KeyError, match="mine"):
        solve(fo.Problem("w^2/2", fo.Objective.from_functions(sum, gradient)))


def test_a_function_with_the_wrong_shape():
    with pytest.raises(ValueError, match=r"gradient function returned shape \(\)"):
        fo.Objective.from_functions(sum, sum).gradient([1, 2])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["1", "x"], ["y", "1"]], "symmetric"),
        ([["1 + x^2", 0], [0, "y"]], "positive definite"),
        ([["1 + x^2", 0], [0, 1]], "variables="),
        (["x", "y"], "square"),
    ],
)
def test_bad_metrics(rows, message):
    with pytest.raises(fo.FormulaError, match=message):
        fo.Metric(rows)


def test_a_metric():
    metric = fo.Metric([["a + y^2", "1/2"], ["1/2", "a + x^2"]], params={"a": 1})
    assert not metric.is_hessian
    np.testing.assert_allclose(metric.with_params(a=2)([1, 2]), [[6, 0.5], [0.5, 3]])
    assert "x, y" in repr(metric)
    assert "rho" in fo.Problem(metric, "x")._repr_latex_()
