import random

import mpmath
import pytest
import sympy as sp

from flowopt.symbolic.calculus import gradient
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.tidying.tidy import tidy

x, y, b, p = sp.symbols("x y b p", real=True)


def slope(expression):
    return gradient(expression, [x])[0]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (slope(x * sp.asinh(x / b) - sp.sqrt(x**2 + b**2)), sp.asinh(x / b)),
        (slope(x * sp.asinh(10 * x) - sp.sqrt(x**2 + sp.Rational(1, 100))), sp.asinh(10 * x)),
        (slope(x * sp.log(x + sp.sqrt(x**2 + 1)) - sp.sqrt(x**2 + 1)), sp.asinh(x)),
        (slope(x * sp.atan(x) - sp.log(1 + x**2) / 2), sp.atan(x)),
        (slope(sp.log(sp.cosh(x))), sp.tanh(x)),
        (slope(sp.tanh(x)), sp.cosh(x) ** -2),
        (slope(slope(-sp.sqrt(1 - x**2))), (1 - x**2) ** sp.Rational(-3, 2)),
        (slope((x - 1) * sp.log(3 * x - 3)), sp.log(3 * x - 3) + 1),
        (x * x ** (p - 1), x**p),
        (x * sp.Abs(x) ** (p - 2), sp.sign(x) * sp.Abs(x) ** (p - 1)),
        (sp.sqrt(b**2 * sp.sinh(x) ** 2 + b**2), b * sp.cosh(x)),
        (sp.log(1 - 1 / (1 + sp.exp(-x))), -sp.log(1 + sp.exp(x))),
    ],
)
def test_tidy_forms(expression, expected):
    assert tidy(expression, {b}) == expected


def test_signs_come_only_from_what_is_known():
    assert tidy(sp.Abs(b * x), set()) == sp.Abs(b * x)
    assert tidy(sp.Abs(b * x), {b}) == b * sp.Abs(x)
    assert tidy(sp.Abs(x - 3) + sp.sign(2 - x), set(), Domain((1 - x,))) == 4 - x
    assert tidy(sp.Abs(x - 3), set(), Domain((x - 1,))) == sp.Abs(x - 3)


def test_nothing_large_is_multiplied_out():
    far = (x - 10**9) ** 3 + x
    steep = (x + y + 1) ** 500 / (x + 2) + x
    long = sp.Add(*(sp.Symbol(f"x{k}") / (1 + sp.Symbol(f"x{k + 1}") ** 2) for k in range(300)))
    assert [tidy(expression, set()) for expression in (far, steep, long)] == [far, steep, long]


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice([x, x, y, b, x + 1, 1 - x, sp.Integer(2)])
    u, v = random_expression(rng, depth - 1), random_expression(rng, rng.randrange(depth))
    forms = [
        lambda: u + v,
        lambda: u - v,
        lambda: u * v,
        lambda: u / (v + 3),
        lambda: u ** rng.choice([2, -1, sp.S.Half, sp.Rational(-3, 2), p]),
        lambda: u * sp.Abs(u, evaluate=False) ** rng.choice([1, p, -1]),
        lambda: rng.choice([sp.exp, sp.log, sp.sign, sp.asinh])(u),
        lambda: sp.sqrt(u**2 + b**2),
    ]
    return rng.choice(forms)()


def real_value(expression, point):
    """None unless every part is real and finite."""
    for part in sp.postorder_traversal(expression):
        value = part.xreplace(point).evalf(40)
        if not (value.is_Number and value.is_finite):
            return None
    return mpmath.mpf(value)


def test_random_expressions_keep_their_values():
    rng, compared = random.Random(0), 0
    for _ in range(120):
        expression = random_expression(rng, 3)
        tidied = tidy(expression, {b})
        point = {symbol: sp.Float(rng.uniform(-2, 2), 40) for symbol in (x, y, p)} | {b: sp.Float(0.7, 40)}
        if tidied != expression and (wanted := real_value(expression, point)) is not None:
            assert mpmath.almosteq(real_value(tidied, point), wanted, 1e-13, 1e-25), (expression, tidied)
            compared += 1
    assert compared >= 15
