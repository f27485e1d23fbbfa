import copy
import pickle
from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import flowopt as fo
from flowopt.stored import VERSION, Stored
from flowopt.studies.sweeps.fingerprint import Fingerprints
from flowopt.symbolic.reading.elementwise import FUNCTIONS


def reloaded(value, protocol=None):
    return pickle.loads(pickle.dumps(value, protocol))


class Noted(fo.Objective):
    def __init__(self, note):
        super().__init__("x^2")
        self.note = note


class Model:
    def __init__(self):
        self.objective = fo.Objective.from_functions(self.value, self.gradient)

    def value(self, w):
        return w @ w

    def gradient(self, w):
        return 2 * w


def test_every_public_class_has_a_state():
    members = [getattr(module, name) for module in (fo, fo.learning) for name in module.__all__]
    classes = [member for member in members if isinstance(member, type) and not issubclass(member, Exception)]
    assert [cls for cls in classes if not issubclass(cls, Stored)] == [fo.Report]


def test_public_functions_go_by_their_public_names():
    assert pickle.dumps(fo.run, 0).startswith(b"cflowopt\nrun\n")
    assert pickle.dumps(fo.learning.erm, 0).startswith(b"cflowopt.learning\nerm\n")


@pytest.mark.parametrize(("kind", "version"), [("Ball", VERSION + 1), ("Torus", VERSION)])
def test_a_newer_format_is_refused(kind, version):
    class Newer:
        def __reduce__(self):
            return fo.restore, (kind, version, {"unheard_of": 1})

    with pytest.raises(pickle.UnpicklingError, match=f"{kind} was saved by a newer flowopt.*Upgrade"):
        reloaded(Newer())


@pytest.mark.parametrize(
    "formula",
    [
        "sqrt(x)^2 + y/y + log(exp(x))",
        "where(x > y, x^2, y^2) + max(x, y, 1) + min(x, 2*y) + abs(x - y) + sign(x)",
        "erf(x) + gamma(y) + atan(x*y) + pi*x^(1/3) + 0.1*y",
        "sum(max(w, 0)^2) + logsumexp(A @ w) + mean(w) + norm(A.T @ (A @ w))",
        "sum(where(w > 1, w, w^2))",
        sp.Piecewise((sp.Symbol("x"), (sp.Symbol("x") > 1) & (sp.Symbol("y") < 2)), (sp.Symbol("y"), True)),
        sp.Symbol("x", positive=True) ** 3 * sp.Symbol("y"),
    ],
    ids=str,
)
def test_formulas_come_back_node_for_node(formula):
    objective = fo.Objective(formula, params={"A": np.eye(2)} if "A" in str(formula) else None)
    for protocol in (2, 5):
        loaded = reloaded(objective, protocol)
        assert (loaded._formula, loaded.domain) == (objective._formula, objective.domain)
        assert loaded.kernels is objective.kernels


def test_no_function_of_the_language_brings_an_internal_name():
    read = 0
    for name, arguments in product(FUNCTIONS, ["x", "x, y", "1, x", "x, 0, 1"]):
        with suppress(fo.FormulaError):  # the wrong arguments
            objective, read = fo.Objective(f"{name}({arguments})"), read + 1
            data = pickle.dumps(objective)
            assert b"flowopt." not in data and pickle.loads(data)._formula == objective._formula
    assert read > 0.8 * len(FUNCTIONS)


def test_loading_reads_no_text(monkeypatch):
    problem = fo.Problem(fo.Metric([["1/x", 0], [0, "1/y"]], domain=(0, None)), "x + y")
    data = pickle.dumps(fo.natural_gradient(problem, [1, 2], "0.1/k", steps=1))
    monkeypatch.setattr("flowopt.symbolic.reading.reader.parse", None)
    monkeypatch.setattr("sympy.parsing.sympy_parser.parse_expr", None)
    assert_allclose(pickle.loads(data).final, [0.9, 1.8])


def test_labels_and_rounding_are_kept():
    x = pd.DataFrame({"b": [1.0, 2], "a": [3.0, 5]}, index=["ann", "bob"])
    loss = fo.Objective("dot(x, w)", data={"x": x})
    assert reloaded(loss).on_rows(pd.Index(["bob"]))({"a": 1, "b": 10}) == 25
    assert reloaded(fo.Box(pd.Series({"b": 0, "a": 5}), 9)).contains({"a": 6, "b": 1})
    assert reloaded(fo.Ball(np.float32(1))).contains([1 + 1e-7]) and not fo.Ball(1).contains([1 + 1e-7])
    plane = reloaded(fo.Affine(sparse.csr_array([[1.0, 1], [2, 2]]), [1, 2]))
    assert_allclose(fo.potentials.euclidean().project([1, 1], plane), [0.5, 0.5])


@pytest.mark.parametrize("carry", [copy.copy, copy.deepcopy, reloaded])
def test_copies_work_and_have_the_same_fingerprint(carry):
    problem = fo.Problem(fo.potentials.entropy(), "dot(c, w)", fo.Box(0, 9), params={"c": [1, 2]})
    flow, digest = fo.flow(problem, [[1, 1], [2, 0]], [1, 2]), Fingerprints()
    assert_allclose(carry(flow)(0.5), [[1, 1], [2, 0]] * np.exp([-0.5, -1]), rtol=1e-7)
    assert_array_equal(carry(flow).dual, flow.dual)
    assert digest(carry(flow)) == digest(flow) != digest(flow[0])
    assert digest(carry(problem)) == digest(problem) != digest(problem.with_params(c=[1, 3]))
    assert np.shares_memory(carry(flow).w, flow.w) == (carry is copy.copy)


def test_a_state_is_little_more_than_its_points():
    problem = fo.Problem("w^2/2", "w^2/2")
    run = fo.mirror_descent(problem, np.ones((50, 1)), 0.01, steps=200)
    assert len(pickle.dumps(run)) < 1.1 * (run.w.nbytes + run.dual.nbytes)
    first, second = reloaded([run, run[0]])
    assert first.problem is second.problem
    assert_array_equal(first.t, run.t)
    assert reloaded(run[:0]).w.shape == run[:0].w.shape


def test_subclasses_and_cycles():
    noted = reloaded(Noted("mine"))
    assert (type(noted), noted.note, noted(3)) == (Noted, "mine", 9)
    assert reloaded(Model().objective)([1, 2]) == reloaded(Model()).objective([1, 2]) == 5
