"""Variables, parameters, data and the vector form."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from scipy import sparse

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import Vector
from flowopt.symbolic.expansion import expand
from flowopt.symbolic.formula import DIMENSION, ROWS
from flowopt.symbolic.reading.reader import read, read_all, rebind

x, y = sp.symbols("x y", real=True)
random = np.random.default_rng(0)
A, Q, b, q, point = (random.uniform(0.5, 2, shape) for shape in [(4, 3), (3, 3), 4, 3, 3])
PARAMS = {"A": A, "Q": Q, "S": sparse.coo_matrix(A), "b": b, "q": q, "p": 1.5}
W, Bs, As = map(sp.IndexedBase, "wbA")
i, j, n, m = sp.symbols("i j n m", integer=True)
column, square = sp.MatrixSymbol("w", n, 1), sp.MatrixSymbol("Q", n, n)


def names(symbols):
    return [symbol.name for symbol in symbols]


def value_at_point(source, **keywords):
    formula, values = expand(*read(source, **keywords), len(point))
    return float(formula.expression.subs({**values, **dict(zip(formula.variables, point, strict=True))}))


def test_order_of_variables():
    assert names(read("x10 + x2 + a")[0].variables) == ["a", "x2", "x10"]
    assert names(read("x", variables="y, x")[0].variables) == ["y", "x"]
    assert read("1 + pi")[0].variables == ()
    assert read(sp.Symbol("x") + sp.Symbol("x", positive=True))[0].expression == 2 * x


@pytest.mark.parametrize("name", ["lambda", "gamma", "beta", "N", "S", "Q", "E", "I", "e", "pi", "λ"])
def test_any_identifier_can_be_a_parameter(name):
    formula, values = read(f"{name}*x", params={name: 2, "unused": "anything"})
    assert formula.variables == (x,)
    assert formula.expression.subs(values) == 2.0 * x


@pytest.mark.parametrize(
    ("source", "assumed"),
    [
        ("sqrt(x)^2", {x}),
        ("exp(log(x - y))", {x - y}),
        ("sqrt(x)*sqrt(x) + log(y) - log(y)", {x, y}),
        ("sqrt(4*x) + x*log(x)", set()),
        ("norm(w)^2", set()),
        ("where(x > 0, sqrt(x)^2, 0)", set()),
        (sp.Symbol("x", positive=True) * sp.Symbol("y", negative=True), {x, -y}),
    ],
)
def test_restrictions_that_simplifying_erases_are_kept(source, assumed):
    assert set(read(source)[0].assumed) == assumed


@pytest.mark.parametrize(
    ("source", "truth"),
    [
        ("sum(w*log(w/q))", lambda w: w @ np.log(w / q)),
        (
            "sum(abs(w)^p)^(2/p) + norm(w, 3) + norm(w)",
            lambda w: sum(np.linalg.norm(w, p) ** k for p, k in [(1.5, 2), (3, 1), (2, 1)]),
        ),
        ("0.5*w.T @ Q @ q + dot(q^2, Q @ w)", lambda w: 0.5 * w @ Q @ q + q**2 @ Q @ w),
        ("sum((S @ w - b)^2) + (A.T @ b) @ w", lambda w: np.sum((A @ w - b) ** 2) + b @ A @ w),
        ("q @ (A.T @ A @ Q - 2*Q.T) @ w", lambda w: q @ (A.T @ A @ Q - 2 * Q.T) @ w),
        ("mean((w - mean(w))^2)*len(b)", lambda w: 4 * w.var()),
        ("sum(cosh(A @ tanh(w))*sinh(mean(w)))", lambda w: np.cosh(A @ np.tanh(w)).sum() * np.sinh(w.mean())),
        ("logsumexp(A @ w)", lambda w: np.logaddexp.reduce(A @ w)),
        (
            "sum(where(q > 1, w*log(q - 1), max(w, q)))",
            lambda w: np.where(q > 1, w * np.log(abs(q - 1)), np.maximum(w, q)).sum(),
        ),
        ("sum((r*b + s - t)^2)", lambda w: np.sum((w[0] * b + w[1] - w[2]) ** 2)),
        (sp.Sum(W[i] ** 2, (i, 1, n)) / n, lambda w: np.mean(w**2)),
        (
            sp.Sum((sp.Sum(As[i, j] * W[j], (j, 0, n - 1)) - Bs[i]) ** 2, (i, 0, m - 1)),
            lambda w: np.sum((A @ w - b) ** 2),
        ),
        (sp.Sum(Bs[i] * As[i, j] * W[j], (i, 0, 3), (j, 0, 2)), lambda w: b @ A @ w),
        (sp.Trace(column.T * column) / 2 + 1, lambda w: w @ w / 2 + 1),
        (column.T * square * column / 2, lambda w: w @ Q @ w / 2),
        ((column.T * square * column)[0, 0], lambda w: w @ Q @ w),
    ],
)
def test_arrays_mean_what_they_do_in_numpy(source, truth):
    assert value_at_point(source, params=PARAMS) == pytest.approx(truth(point), rel=1e-13)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, pd.DataFrame, sparse.csc_array])
def test_data_gives_the_mean_over_rows(convert):
    labels = np.array([1, -1, 1, 1])
    data = {"x": convert(A), "y": pd.Series(labels), "notes": ["unused"]}
    truth = np.logaddexp(0, -labels * (A @ point)).mean()
    assert value_at_point("log(1 + exp(-y*dot(x, w)))", data=data) == pytest.approx(truth, rel=1e-13)


def test_values_are_private_and_in_the_layout_of_kernels():
    given = np.asfortranarray(A)
    formula, values = pickle.loads(pickle.dumps(read("sum(A @ w) + sum(S @ w)", params={**PARAMS, "A": given})))
    dense, compressed = (values[symbol] for symbol in formula.parameters)
    assert dense.flags.c_contiguous
    assert isinstance(compressed, sparse.csr_array)
    assert compressed.indices.dtype == compressed.indptr.dtype == np.int64
    # Both have four rows, but they never meet.
    assert len({symbol.axes[0] for symbol in formula.parameters}) == 2
    formula, values = read("sum(q*w)", params=PARAMS)
    assert not np.shares_memory(values[formula.parameters[0]], q)


def test_several_formulas_share_their_symbols():
    (first, second), _ = read_all(["y", "p*x"], params=PARAMS)
    assert first.variables == second.variables == (x, y)
    theta = Vector("theta", DIMENSION)
    (inverse,), _ = read_all(["exp(theta)"], variables=[theta], gives="field")
    assert inverse.expression == sp.exp(theta)


def test_rebind():
    formula, values = read("c*(dot(x, w) - y)^2", params={"c": 1}, data={"x": A, "y": b})
    new = rebind(formula, values, params={"c": 2}, data={"x": A[:2, :2], "y": b[:2]})
    assert (new[ROWS], new[DIMENSION], new[formula.parameters[0]], values[ROWS]) == (2, 2, 2.0, 4)
    for change, words in [
        ({"params": {"z": 1}}, "no parameter 'z'"),
        ({"params": {"c": [1, 2]}}, "must stay a number"),
        ({"data": {"y": b[:2]}}, "row 2"),
    ]:
        with pytest.raises(FormulaError, match=words):
            rebind(formula, values, **change)


@pytest.mark.parametrize(
    ("source", "keywords", "words"),
    [
        ("x + c", {"variables": "x"}, "params={'c'"),
        ("sum(w*log(w/r))", {}, "params="),
        ("sum(w^2) + w", {}, "Wrap it in sum()"),
        ("A @ w", {"params": PARAMS}, "Wrap it in sum()"),
        ("sum(b*w) + sum(q*w)", {"params": PARAMS}, "'b' has length 4, but 'q' has length 3"),
        ("sum(A @ w, axis=1)", {"params": PARAMS}, "A @ v"),
        ("gamma(x - 1)", {"params": {"gamma": 1}}, "gamma*(...)"),
        ("c*x", {"params": {"c": np.nan}}, "'c' is nan"),
        ("c*x", {"params": {"c": "1"}}, "real number"),
        ("c*x", {"params": {"c": 1j}}, "real number"),
        ("c*x", {"data": pd.DataFrame({"c": pd.array([True, None])})}, "'c' is nan at row 1"),
        ("dot(c, x)", {"data": {"c": sparse.csr_array([[0, 0], [np.inf, 1]])}}, "'c' is inf at row 1"),
        (sp.Sum(W[i] * W[i + 1], (i, 0, n - 1)), {}, "Indexed"),
        (sp.Sum(i * W[i], (i, 1, n)), {}, "index i"),
        (sp.Sum(W[i], (i, 0, 1)) + sp.Sum(W[i] ** 2, (i, 0, 2)), {}, "two shapes"),
        (sp.Sum(W[i] * Bs[i], (i, 0, 1)), {"params": PARAMS}, "Lengths do not match"),
        (sp.Trace(square), {}, "Trace"),
        (sp.Integral(x, x), {}, "Integral"),
        (sp.besselj(0, x), {}, "besselj"),
        (sp.I * x, {}, "real"),
        (sp.Integer(10) ** 5000 * x, {}, "constant"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(source, keywords, words):
    with pytest.raises(FormulaError, match=re.escape(words)):
        read(source, **keywords)


def test_expansion_has_a_limit_and_keeps_restrictions():
    with pytest.raises(FormulaError, match="limit"):
        expand(*read("sum(w^2)"), 10**6)
    formula, _ = expand(*read("w1*sum(sqrt(w)^2)", params={"w1": 2}), 2)
    assert names(formula.variables) == ["w_1", "w_2"]
    assert formula.assumed == formula.variables
