import numpy as np
import pytest
import sympy as sp

import flowopt as fo

POINT = [0.2, 0.3, 0.5]
NAMED, VECTOR = "x*y + z^3 - log(x)", "sum((w - 1)^2)/2 + sum(w^2)^2"
MATRIX = np.array([[2, 0.3, 0], [0.3, 1, 1 / 7], [0, 1 / 7, 3]])


@pytest.mark.parametrize(
    ("geometry", "objective", "constraint"),
    [
        ("log(1 + exp(x) + exp(y) + exp(z))", NAMED, None),
        ("x*log(x) + y^4 + cosh(z)", VECTOR, fo.Affine([[1, 1, 1], [1, 1, -1]], [1, 0])),
        (fo.potentials.p_norm(1.5), NAMED, None),
        (fo.potentials.entropy(), NAMED, fo.Simplex()),
        (fo.potentials.mahalanobis(MATRIX), VECTOR, None),
        (fo.potentials.burg(), fo.Objective("(dot(x, w) - y)^2", data={"x": MATRIX, "y": [1, 2, 3]}), None),
        (fo.Metric([["1 + y^2", "1/4", 0], ["1/4", "1 + exp(z)", 0], [0, 0, "2 + x^2"]]), NAMED, None),
    ],
)
def test_a_matrix_agrees_with_the_compiled_field(geometry, objective, constraint):
    problem = fo.Problem(geometry, objective, constraint)
    field = problem.symbolic.field
    names = problem.params | dict(zip(["x", "y", "z", "w1", "w2", "w3"], POINT * 2, strict=True))
    found = field.xreplace({symbol: sp.Float(names[symbol.name]) for symbol in field.free_symbols})
    np.testing.assert_allclose(np.array(found, float)[:, 0], problem.field(POINT), rtol=1e-11, atol=1e-14)


def value_of(node, names):
    """SymPy's own evaluation of nested sums takes minutes."""
    if isinstance(node, sp.Sum):
        index, low, high = node.limits[-1]
        inner = sp.Sum(node.function, *node.limits[:-1]) if len(node.limits) > 1 else node.function
        return sum(value_of(inner, names | {index.name: k}) for k in range(low, value_of(high, names) + 1))
    if isinstance(node, sp.Indexed):
        return names[node.base.name][value_of(node.indices[0], names)]
    if node.is_Atom:
        return names[node.name] if node.is_Symbol else node
    return node.func(*(value_of(argument, names) for argument in node.args))


@pytest.mark.parametrize(
    ("geometry", "constraint"),
    [
        (fo.potentials.hyperbolic(0.3), None),
        (fo.potentials.p_norm(1.5), None),
        (fo.potentials.entropy(), fo.Simplex()),
        ("sum(w^2)^2/4 - sum(log(w))", fo.Simplex()),
    ],
)
def test_a_typical_element_agrees_with_the_compiled_field(geometry, constraint):
    problem = fo.Problem(geometry, VECTOR, constraint)
    element, (w,) = problem.symbolic.field, problem.symbolic.variables
    for i, expected in enumerate(problem.field(POINT)):
        found = value_of(element, problem.params | {"i": i, "d": 3, w.name: POINT})
        assert float(found) == pytest.approx(expected, rel=1e-11)


def test_entropy_on_the_simplex_gives_the_replicator_equation():
    problem = fo.Problem(fo.potentials.entropy(), "x + 2*y + 4*z", fo.Simplex())
    x, y, z = problem.variables
    expected = sp.Matrix([-w * (g - (x + 2 * y + 4 * z)) for w, g in zip((x, y, z), (1, 2, 4), strict=True)])
    assert (problem.symbolic.field - expected).expand().is_zero_matrix


def test_there_is_none_without_a_reasonable_closed_form():
    rows = np.random.default_rng(0).normal(size=(12, 6))
    for problem in (
        fo.Problem("x^2", "x", fo.Box(0, 1)),
        fo.Problem("x^2", fo.Objective.from_functions(np.sum, np.ones_like)),
        fo.Problem(fo.potentials.mahalanobis(np.eye(40)), VECTOR),
        fo.Problem(fo.potentials.log_barrier(rows, np.ones(12)), VECTOR),
    ):
        assert problem.symbolic.field is None
