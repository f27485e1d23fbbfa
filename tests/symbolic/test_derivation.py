import numpy as np
import pytest
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.derivation import derive, dual_variables
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.inverse import search
from flowopt.symbolic.reading.reader import read


def derived(text, narrow=None, **params):
    return derive(*read(text, params=params), narrow)


def with_own_inverse(text, inverse, narrow=None):
    formula, values = read(text, params={})
    return derive(formula, values, narrow, inverse(*dual_variables(formula)))


@pytest.fixture
def searches(monkeypatch):
    """The systems that are solved from here on."""
    calls, solve_system = [], search.solve_system
    monkeypatch.setattr(search, "solve_system", lambda *arguments: calls.append(arguments) or solve_system(*arguments))
    return calls


def test_hyperbolic_entropy_is_fit_for_a_paper():
    derivation = derived("x*asinh(x/b) - sqrt(x^2 + b^2)", b=0.1)
    (x,), (b,), (theta,) = (derivation.formula.variables, derivation.formula.parameters, derivation.dual_variables)
    assert derivation.positive == {b}
    assert derivation.gradient == (sp.asinh(x / b),)
    assert derivation.inverse.expressions == (b * sp.sinh(theta),)
    assert derivation.conjugate == b * sp.cosh(theta)


def test_the_hessian_holds_the_lower_triangle():
    derivation = derived("x^2 + x*y + y^2 + z*log(z)")
    z = derivation.formula.variables[2]
    assert derivation.hessian == {(0, 0): 2, (1, 0): 1, (1, 1): 2, (2, 2): 1 / z}


def test_the_gradient_can_be_evaluated_at_zero():
    derivation = derived("(w^2)^(p/2)/p", p=1.5)
    (w,), (p,) = derivation.formula.variables, derivation.formula.parameters
    assert evaluate(derivation.gradient[0], {w: 0.0, p: 1.5}) == 0


def test_new_values_need_no_new_search(searches):
    text = "sum(abs(w)^r)^(2/r)/(2*(r - 1))"
    first = derived(text, r=1.5)
    searches.clear()
    second = derived(text, r=1.2)
    assert second == first
    assert hash(second) == hash(first)
    assert searches == []


def test_new_values_can_change_the_branch():
    for a in (2.0, -2.0, 3.0):
        derivation = derived("a/w", a=a)
        values = {derivation.formula.parameters[0]: a, derivation.dual_variables[0]: -a / 16}
        assert evaluate(derivation.inverse.expressions[0], values) == pytest.approx(4 * np.sign(a))


def test_a_coefficient_may_be_zero():
    for a, theta in ((1.0, 6.0), (0.0, 2.0), (2.0, 10.0)):
        derivation = derived("a*w^4 + w^2", a=a)
        values = {derivation.formula.parameters[0]: a, derivation.dual_variables[0]: theta}
        assert evaluate(derivation.inverse.expressions[0], values) == pytest.approx(1)


def test_every_element_of_a_long_array_counts():
    a = np.ones(100_000)
    a[77_777] = 0
    formula, values = read("sum(a*w^4 + w^2)", params={"a": a})
    assert derive(formula, values).inverse is None
    formula, values = read("sum(a*w^4 + w^2)", params={"a": a + 1})
    derivation = derive(formula, values)
    w = evaluate(derivation.inverse.expressions[0], {**values, derivation.dual_variables[0]: 4 * (a + 1) + 2})
    np.testing.assert_allclose(w, 1)


def test_one_search_for_each_shape(searches):
    derivation = derived(" + ".join(f"7*u{k}*log(u{k}) + 7*cosh(v{k})" for k in range(30)))
    expected = [sp.exp(theta / 7 - 1) for theta in derivation.dual_variables[:30]]
    expected += [sp.asinh(theta / 7) for theta in derivation.dual_variables[30:]]
    assert list(derivation.inverse.expressions) == expected
    assert len(searches) == 2


def test_named_quadratic_forms_are_solved_up_to_a_size():
    def chain(count):
        return derived(" + ".join(["x0^2", *(f"(x{k} - x{k + 1})^2" for k in range(count - 1))]))

    derivation = chain(12)
    slopes = dict(zip(derivation.dual_variables, derivation.gradient, strict=True))
    assert tuple(e.xreplace(slopes) for e in derivation.inverse.expressions) == derivation.formula.variables
    assert chain(13).inverse is None


@pytest.mark.parametrize("corner", [1.0, 0.0])
def test_a_matrix_is_inverted_only_for_display(corner):
    matrix, b, theta = np.array([[2, 1], [corner, 3]]), np.array([1.0, -1.0]), np.array([0.5, 2.0])
    derivation = derived("dot(w, Q @ w)/2 + dot(b, w) + 1", Q=matrix, b=b)
    assert derivation.inverse is None
    assert derivation.shown_inverse.has(sp.Transpose) == (corner == 0)
    arrays = {"Q": matrix, "b": b, "theta": theta}
    numbers = {s: sp.ImmutableMatrix(arrays[s.name]) for s in derivation.shown_inverse.atoms(sp.MatrixSymbol)}
    w = np.linalg.solve((matrix + matrix.T) / 2, theta - b)
    np.testing.assert_allclose(np.array(derivation.shown_inverse.xreplace(numbers).doit(), float).ravel(), w)
    assert float(derivation.shown_conjugate.xreplace(numbers).doit()) == pytest.approx((theta - b) @ w / 2 - 1)


def test_a_right_inverse_of_the_users_is_kept():
    derivation = with_own_inverse("x*log(x) + cosh(y)", lambda s, t: [sp.exp(s) / sp.E, sp.asinh(t)])
    assert derivation.inverse.expressions[1] == sp.asinh(derivation.dual_variables[1])
    assert derivation.inverse.conditions == ()


@pytest.mark.parametrize(
    ("text", "inverse", "narrow", "inside", "outside"),
    [
        ("-sqrt(w)", lambda t: [1 / (4 * t**2)], None, [-1], [1]),
        ("w*atan(w) - log(1 + w^2)/2", lambda t: [sp.tan(t)], (0, 0.001), [0.0005], [np.pi + 0.0005]),
        ("-sqrt(x + y) + y^2", lambda s, t: [1 / (4 * s**2) - (t - s) / 2, (t - s) / 2], None, [-1, 3], [1, 3]),
    ],
)
def test_the_users_inverse_is_fenced_in(text, inverse, narrow, inside, outside):
    derivation = with_own_inverse(text, inverse, narrow)
    for theta, expected in ((inside, True), (outside, False)):
        values = dict(zip(derivation.dual_variables, theta, strict=True))
        assert all(evaluate(condition, values) >= 0 for condition in derivation.inverse.conditions) == expected


@pytest.mark.parametrize(
    ("text", "inverse"),
    [
        ("w*log(w)", lambda t: [sp.exp(t)]),
        ("abs(w)^1.5/1.5", lambda t: [t**2]),
        ("w^4/4", lambda t: [sp.sqrt(t) ** sp.Rational(2, 3) * sp.Rational(1000001, 1000000)]),
        ("1/w", lambda t: [-1 / sp.sqrt(-t)]),
        ("w^2/2 + abs(w)", lambda t: [t - sp.sign(t)]),
        ("x^2/2 + y^2/2", lambda s, t: [t, s]),
    ],
)
def test_a_wrong_inverse_is_refused_with_a_point(text, inverse):
    with pytest.raises(FormulaError, match=r"not the inverse.*dual point \(-?\d"):
        with_own_inverse(text, inverse)


def test_an_inverse_of_the_wrong_length_is_refused():
    with pytest.raises(FormulaError, match="one formula for each of x, y"):
        with_own_inverse("x^2 + y^2", lambda s, t: [s / 2])
