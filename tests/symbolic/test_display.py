"""What users see of the vector form, and the symbols that flowopt makes up."""

import numpy as np
import pytest
import sympy as sp

from flowopt.symbolic.arrays import Vector
from flowopt.symbolic.display import conventional, fresh_symbols
from flowopt.symbolic.formula import DIMENSION
from flowopt.symbolic.reading.reader import read

x, y = sp.symbols("x y", real=True)


def test_a_named_expression_is_unchanged():
    expression = read("abs(x)*log(y)")[0].expression
    assert conventional(expression) is expression


def test_sums_have_their_usual_meaning_whatever_the_user_names_things():
    A, w = np.array([[1.0, 2], [3, 5], [7, 11]]), np.array([0.5, -2])
    formula, _ = read("j*sum(abs(A.T @ (A @ w))) + d*mean(w)", params={"A": A, "j": 2, "d": 3})
    shown = conventional(formula.expression)
    known = {"j": 2, "d": 3, "dprime": 2, "n_A": 3}
    written = shown.subs({s: known[s.name] for s in shown.atoms(sp.Symbol) if s.name in known}).doit()
    arrays = {"A": A, "w": w}
    value = written.subs({e: arrays[e.base.name][tuple(map(int, e.indices))] for e in written.atoms(sp.Indexed)})
    assert float(value) == pytest.approx(2 * abs(A.T @ A @ w).sum() + 3 * w.mean())
    assert r"\sum" in sp.latex(shown)


def test_what_is_shown_reads_back():
    params = {"A": np.ones((3, 2)), "b": np.ones(3)}
    formula, _ = read("sum((A @ w - b)^2) + mean(w*log(w))", params=params)
    assert read(conventional(formula.expression), params=params)[0] == formula


def test_fresh_symbols():
    assert fresh_symbols("theta", [x], []) == (sp.Symbol("theta", real=True),)
    assert fresh_symbols("theta", [x, y], []) == sp.symbols("theta_x theta_y", real=True)
    assert fresh_symbols("u", [Vector("w", DIMENSION)], []) == (Vector("u", DIMENSION),)
    assert fresh_symbols("x", [x], ["xprime"])[0].name not in ("x", "xprime")
    assert "u_y" not in [symbol.name for symbol in fresh_symbols("u", [x, y], [sp.Symbol("u_y")])]
