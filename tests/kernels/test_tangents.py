"""Forward differentiation of a graph, against mpmath."""

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import flowopt as fo
from flowopt.kernels.blocks import Layout
from flowopt.kernels.graph import Graph, Place
from flowopt.kernels.program import Program
from flowopt.kernels.schedule import Output
from flowopt.kernels.tangents import Tangents

FORMULAS = [
    "x^p + x^(p + 1) + cbrt(x)",
    "loggamma(x) + erfc(x) + gamma(x)",
    "acosh(1 + x) + tan(x) + log(1 + x^2)",
    "sin(x)/x + max(x, 1 - x)^3",
    "x*log(x) + log(1 + exp(x))",
]


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("x", [0.01, 0.7])
def test_the_tangent_of_a_gradient_is_the_second_derivative(formula, x):
    objective, graph = fo.Objective(formula, params={"p": 1.3}), Graph(1)
    point, direction = (graph.read(Place(block)) for block in (1, 2))
    slope = objective.kernels.gradient.inline(graph, "", point)
    (change,) = Tangents(graph, [(point, direction)], {}, graph.number(np.nan))(slope).entries
    routine = Program([Output(Place(0), change, None)]).bind({"": objective._values}, Layout(1))
    routine(1, found := np.empty(1), np.array([x]), np.array([2.0]))
    exact = sp.lambdify(sp.Symbol("x"), sp.sympify(formula.replace("max", "Max")).subs("p", 1.3), "mpmath")
    with mp.workdps(40):
        assert found[0] == pytest.approx(2 * float(mp.diff(exact, x, 2)), rel=1e-12)
