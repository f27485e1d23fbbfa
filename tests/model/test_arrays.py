"""Blocks, slices and matrices in formulas, against NumPy's reading of the same text."""

import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose

import flowopt as fo

RNG = np.random.default_rng(5)
SHAPES = {"u": (3,), "v": (4,), "s": (), "X": (3, 4), "Y": (3, 3)}
PARAMS = {"A": RNG.normal(size=(3, 4)), "B": RNG.normal(size=(3, 3)), "c": RNG.normal(size=4), "p": 0.7}
NUMPY = {
    **{
        name: getattr(np, name)
        for name in ["sum", "mean", "prod", "exp", "log", "sin", "tanh", "diag", "outer", "trace", "dot", "where"]
    },
    "det": np.linalg.det,
    "inv": np.linalg.inv,
    "logdet": lambda x: np.log(np.linalg.det(x)),
    "norm": lambda x, axis=None: np.sqrt(np.sum(x * x, axis)),
    "logsumexp": lambda x, axis=None: np.log(np.sum(np.exp(x), axis)),
}
FORMULAS = [
    "sum((A @ v - u)^2)/2 + s*sum(u^3)",
    "u @ A @ v + u @ X @ v + sum(sin(v @ X.T))",
    "u[0]*v[-1]^2 + sum(v[1:]*u) + sum((v[::2] - v[1::2])^4) + dot(v[::-1], v*c)",
    "X[1, 2]^3 + sum(X[0]*c) + sum(X[:, 1]*u) + sum(X[1:, ::2]^2) + X[2][1]*A[0, 0] + sum(c[1:]*u)",
    "sum((X @ X.T - B)^2) + trace(Y @ Y @ B.T) + trace(X.T @ Y @ X)",
    "sum(tanh(Y.T @ X + v)*A) + sum((X.T @ Y.T)^2) + sum(exp(A.T @ Y/4))",
    "logdet(Y @ Y.T + diag(u^2 + 1)) + det(Y) + trace(inv(Y + 4*diag(exp(u))) @ B)",
    "-logdet(A @ diag(exp(v)) @ A.T) + sum((diag(u) @ X)^2) + sum(diag(Y)^3) + trace(Y)^2",
    "sum((outer(u, v) - X)^2) + sum(sin(outer(u, v) @ v + u @ outer(u, u) + diag(u) @ u))",
    "sum(sum(X, axis=0)^2*c) + sum(mean(X^2, axis=1)*u) + mean(X)^2*len(X) + norm(X) + sum(norm(X, axis=-1))",
    "sum(logsumexp(X, axis=1)*u) + sum(logsumexp(2*X, axis=0)) + logsumexp(Y)",
    "sum((X/sum(exp(X), axis=1)[:, None] - v[None, :])^2) + sum((u[:, None]*v)^3) + sum(u[:, None] @ v[None]*A)",
    "prod(v) + prod(u + s)^2 + prod(Y)",
    "sum(sin((Y*B + p*Y.T - 1) @ u)) + sum(((2*Y - B) @ X @ v)^2) + sum((s*Y @ u)^2)",
    "sum(where(A > 0, X^2, v)) + sum(where(c > 0, X, s)^3)",
]


def in_numpy(formula, shapes, params=PARAMS):
    def value(w):
        parts = np.split(w, np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()]))
        named = {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=False)}
        return eval(formula.replace("^", "**"), NUMPY | params | named)

    return value


def complex_step(function, w):
    return np.array([np.imag(function(w + 1e-30j * unit)) / 1e-30 for unit in np.eye(len(w))])


def assert_matches(model, value, w):
    assert_allclose(model(w), value(w), rtol=1e-12)
    slopes = complex_step(value, w)
    assert_allclose(model.gradient(w), slopes, rtol=1e-10, atol=1e-12 * abs(slopes).max())
    u = np.sin(np.arange(1.0, len(w) + 1))
    change = (complex_step(value, w + 1e-5 * u) - complex_step(value, w - 1e-5 * u)) / 2e-5
    assert_allclose(model.hessian(w) @ u, change, atol=1e-6 * abs(change).max())


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_formula_in_blocks_means_what_it_does_in_numpy(formula):
    objective, value = fo.Objective(formula, variables=SHAPES, params=PARAMS), in_numpy(formula, SHAPES)
    points = 0.7 * np.random.default_rng(0).normal(size=(300, 29))
    assert_matches(objective, value, points[0])
    # So many points go in lanes.
    assert_allclose(objective(points)[-3:], [*map(value, points[-3:])], rtol=1e-11)
    assert_allclose(objective.gradient(points)[-1], objective.gradient(points[-1]), rtol=1e-9, atol=1e-12)
    assert_allclose(pickle.loads(pickle.dumps(objective)).gradient(points[1]), objective.gradient(points[1]), rtol=0)
    assert objective._repr_latex_().count("{") == objective._repr_latex_().count("}")


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_printed_formula_reads_back_as_the_same_function(formula):
    objective, w = fo.Objective(formula, variables=SHAPES, params=PARAMS), np.cos(np.arange(29.0))
    printed = str(objective.symbolic.value)
    if not any(word in printed for word in ("max(", "n_", "k_")):
        assert_allclose(fo.Objective(printed, variables=SHAPES, params=PARAMS)(w), objective(w), rtol=1e-12)
    assert "variables: u in R^3, v in R^4, s, X in R^3x4, Y in R^3x3" in repr(objective)


@pytest.mark.parametrize("d", [2, 3, 10, 65])
def test_slices_follow_the_length_of_the_point(d):
    formula = "sum(100*(w[1:] - w[:-1]^2)^2 + (1 - w[:-1])^2)"
    w, objective = np.random.default_rng(d).normal(size=d), fo.Objective(formula)
    assert_allclose(objective(w), scipy.optimize.rosen(w), rtol=1e-13)
    assert_allclose(objective.gradient(w), scipy.optimize.rosen_der(w), rtol=1e-12)
    assert_allclose(objective.hessian(w), scipy.optimize.rosen_hess(w), rtol=1e-12)
    run = fo.mirror_descent(fo.Problem(fo.potentials.euclidean(), objective), np.tile(w, (70, 1)), 1e-5, steps=1)
    assert_allclose(run.final[-1], w - 1e-5 * scipy.optimize.rosen_der(w), rtol=1e-12)


def test_large_matrices_go_through_blas_in_every_orientation():
    shapes, params = {"U": (9, 7), "V": (7, 11), "z": (11,)}, {"M": RNG.normal(size=(9, 11))}
    formula = (
        "sum((U @ V - M)^2) + sum(sin(V.T @ U.T @ M @ z)) + sum(sin(U.T @ M)) + sum(sin(M @ V.T)) + logdet(V @ V.T)"
    )
    objective = fo.Objective(formula, variables=shapes, params=params)
    assert_matches(objective, in_numpy(formula, shapes, params), 0.3 * RNG.normal(size=151))


def test_products_and_determinants_have_derivatives_where_they_vanish():
    product = fo.Objective("prod(w)")
    assert product.gradient([2, 0, 5]).tolist() == [0, 10, 0]
    assert product.hessian([0, 0, 5]).tolist() == [[0, 5, 0], [5, 0, 0], [0, 0, 0]]
    determinant = fo.Objective("det(X)", variables={"X": (2, 2)})
    assert determinant([[1, 2], [2, 4]]) == 0
    assert_allclose(determinant.gradient([[1, 2], [2, 4]]), [[4, -2], [-2, 1]], rtol=1e-15)


def test_logsumexp_along_an_axis_is_shifted_for_each_row():
    objective = fo.Objective("sum(logsumexp(X, axis=1))", variables={"X": (2, 2)})
    x = np.array([[2000.0, 1999.0], [-3000.0, -3000.0]])
    assert_allclose(objective(x), scipy.special.logsumexp(x, axis=1).sum(), rtol=1e-15)
    assert_allclose(objective.gradient(x), scipy.special.softmax(x, axis=1), rtol=1e-12)


def test_a_slice_of_exponentials_is_not_shifted_by_what_it_leaves_out():
    assert_allclose(fo.Objective("log(sum(exp(w)[1:]))")([705, -100, -100]), np.log(2) - 100, rtol=1e-15)


def test_logdet_does_not_underflow_and_needs_a_positive_determinant():
    objective = fo.Objective("logdet(X)", variables={"X": (60, 60)})
    assert_allclose(objective(1e-9 * np.eye(60)), 60 * np.log(1e-9), rtol=1e-14)
    with pytest.raises(fo.DomainError, match=r"det\(X\) > 0"):
        objective(np.diag([-1.0] + [1.0] * 59))


def test_a_point_is_flat_a_dict_or_one_matrix():
    objective = fo.Objective("sum(X @ u) + s^2", variables={"X": (2, 3), "u": 3, "s": ()})
    x, u = np.arange(6.0).reshape(2, 3), np.array([[1.0, 2, 3], [4, 5, 6]])
    assert objective({"s": 2, "u": u, "X": x}).tolist() == [(x @ row).sum() + 4 for row in u]
    assert objective({"s": 2, "u": u[0], "X": x.ravel()}) == objective([*x.flat, *u[0], 2])
    assert [variable.name for variable in objective.variables] == ["X", "u", "s"]
    alone = fo.Objective("sum(X^3)", variables={"X": (2, 3)})
    assert_allclose(alone.gradient([x, 2 * x]), [3 * x**2, 12 * x**2])
    assert fo.Objective("sum(w^2)")({"w": [1, 2]}) == fo.Objective("sum(w^2)", variables={"w": 2})({"w": [1, 2]}) == 5


def test_the_entries_of_a_block_are_matched_by_label():
    pd = pytest.importorskip("pandas")
    objective = fo.Objective("dot(c, u) + s", variables={"u": 2, "s": ()}, params={"c": pd.Series({"a": 1, "b": 10})})
    assert objective({"u": pd.Series({"b": 1, "a": 2}), "s": 0}) == 12


def test_blocks_and_matrices_work_with_data():
    x, y = RNG.normal(size=(30, 4)), np.eye(3)[RNG.integers(3, size=30)]
    shapes = {"W": (3, 4), "b": (3,)}
    softmax = fo.Objective("logsumexp(W @ x + b) - dot(y, W @ x + b)", variables=shapes, data={"x": x, "y": y})
    truth = "mean(logsumexp(x @ W.T + b, axis=1) - sum(y*(x @ W.T + b), axis=1))"
    assert_matches(softmax, in_numpy(truth, shapes, {"x": x, "y": y}), RNG.normal(size=15))
    shapes = {"u": (4,), "b": ()}
    line = fo.Objective("(dot(x, u) + b - y)^2", variables=shapes, data={"x": x, "y": y[:, 0]})
    assert_matches(line, in_numpy("mean((x @ u + b - y)^2)", shapes, {"x": x, "y": y[:, 0]}), RNG.normal(size=5))


def test_new_parameters_keep_the_shapes_and_may_be_sparse():
    objective = fo.Objective("sum((A @ X - 1)^2) + sum(c[1:])", variables={"X": (4, 2)}, params=PARAMS)
    a, x = scipy.sparse.random_array((6, 4), density=0.5, rng=1), RNG.normal(size=(4, 2))
    assert_allclose(objective.with_params(A=a, c=np.ones(9))(x), ((a @ x - 1) ** 2).sum() + 8, rtol=1e-13)
    with pytest.raises(fo.FormulaError, match="'X' has 4 rows, but 'A' has 3 columns"):
        objective.with_params(A=np.ones((3, 3)))


def test_other_shapes_compile_nothing(monkeypatch):
    def gradient(m, n):
        objective = fo.Objective("sum((U @ U.T)^2) + sum(u[1:]^4)", variables={"U": (m, n), "u": n})
        return objective.gradient(np.ones(m * n + n))

    gradient(20, 10)
    monkeypatch.setattr("flowopt.kernels.program.emit", None)
    assert gradient(90, 40)[0] == 4 * 90 * 40


@pytest.mark.parametrize(
    ("formula", "variables", "message"),
    [
        ("sum(u - v)", {"u": 3, "v": 4}, "'u' has length 3, but 'v' has length 4"),
        ("sum(A @ u)", {"u": 3}, "'u' has length 3, but 'A' has 4 columns"),
        ("sum(X @ X)", {"X": (2, 3)}, "'X' has 2 rows, but 'X' has 3 columns"),
        ("logdet(X)", {"X": (2, 3)}, "'X' has 2 rows, but 'X' has 3 columns"),
        ("trace(X)", None, "takes a square matrix.*variables="),
        ("X[0, 1]", None, "too many indices.*variables="),
        ("dot(u, v)", None, r"variables=\{'u': 3, 'v': 3\}"),
        ("u[3]", {"u": 3}, r"\[3\] is out of range for 3 elements"),
        ("sum(u[3:])", {"u": 3}, r"\[3:\] takes none of 3 elements"),
        ("sum(u[1:]*u)", {"u": 3}, r"\[1:\] takes 2 of 3 elements"),
        ("u[k]", {"u": 3}, "only whole numbers"),
        ("sum(u[::0])", {"u": 3}, "cannot be 0"),
        ("2*[x + 1]", None, "round brackets"),
        ("log[x]", None, "round brackets"),
        ("X @ u", {"X": (3, 3), "u": 3}, "must give one number"),
        ("sum(s)", {"s": (), "u": 2}, "This is a scalar"),
        ("norm(X, 2)", {"X": (3, 3)}, "Frobenius"),
        ("sum(u)", {"u": (2, 3, 4)}, "shape of 'u' must be"),
        ("sum(u)", {"u": 0}, "shape of 'u' must be"),
        ("sum(u)", {"u": 2.5}, "shape of 'u' must be"),
        ("sum(u) + z", {"u": 2}, "'z' is not among the variables"),
    ],
)
def test_a_bad_formula_names_the_cause(formula, variables, message):
    with pytest.raises(fo.FormulaError, match=message):
        fo.Objective(formula, variables=variables, params=PARAMS)


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ({"u": [1, 2]}, "lacks the block 'X'"),
        ({"u": [1, 2], "X": np.eye(2), "z": 1}, "has 'z', which is not a variable"),
        ({"u": [1, 2, 3], "X": np.eye(2)}, r"w\['u'\] has shape \(3,\), but 'u' has shape \(2,\)"),
        ({"u": 1, "X": np.eye(2)}, r"np.full\(\(2,\)"),
        ({"u": np.ones((3, 2)), "X": np.ones((4, 2, 2))}, "do not broadcast"),
        ([1, 2, 3], "u in R.2, X in R.2x2"),
        ({"u": [1, -2], "X": np.eye(2)}, r"u\[1\] = -2, which is outside"),
    ],
)
def test_a_bad_point_names_the_block(point, message):
    with pytest.raises(ValueError, match=message):
        fo.Objective("sum(log(u)) + trace(X)", variables={"u": 2, "X": (2, 2)})(point)


def test_a_slice_that_does_not_fit_the_point_says_so():
    with pytest.raises(ValueError, match=r"\[4\] is out of range for 3 elements"):
        fo.Objective("w[4]^2")([1, 2, 3])
    with pytest.raises(ValueError, match=r"takes \d of 5 elements"):
        fo.Objective("sum(w[::2]*w[1::2])").gradient(np.ones(5))


def test_variables_that_were_taken_for_scalars_say_so():
    objective = fo.Objective("sum((A @ (c*u^2 - c*v^2))^2)", params=PARAMS)
    assert "u, v (each a scalar" in repr(objective)
    assert "each a scalar" in objective._repr_latex_()
    assert "scalar" not in repr(fo.Objective("x*y"))


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_large_batch_writes_short_arrays_out_and_takes_the_same_steps(formula):
    formula = formula.replace("Y", "(B + s)").replace("X", "outer(u, v)")
    shapes = {name: SHAPES[name] for name in "uvs"}
    problem = fo.Problem(fo.potentials.hyperbolic(1), fo.Objective(formula, variables=shapes, params=PARAMS))
    w = np.random.default_rng(1).uniform(0.2, 1, (259, 8))
    expected = np.sinh(np.arcsinh(w[-1]) - 0.01 * complex_step(in_numpy(formula, shapes), w[-1]))
    assert_allclose(fo.mirror_descent(problem, w, 0.01, steps=1).final[-1], expected, rtol=1e-11)
