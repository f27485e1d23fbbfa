"""Formulas as people type them."""

import contextlib
import random

import mpmath as mp
import pytest
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.reading.elementwise import FUNCTIONS
from flowopt.symbolic.reading.reader import read
from flowopt.symbolic.reading.syntax import MAX_LENGTH, MAX_NESTING, MAX_VARIABLES

w, x, y = sp.symbols("w x y", real=True)


def expression(text, **keywords):
    return read(text, **keywords)[0].expression


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("ln(w) + Log(w) + np.log(w)", "3*log(w)"),
        ("arcsinh(w) + scipy.special.gammaln(w)", "asinh(w) + loggamma(w)"),
        ("e^w + e**-w + E^(2*w)", "exp(w) + exp(-w) + exp(2*w)"),
        (" w ** 2\n\t+ 1 ", "w^2 + 1"),
        ("β·w² − w⁻¹ + √w × π", "beta*w^2 - 1/w + sqrt(w)*pi"),
        ("x₁ + x₂¹⁰", "x1 + x2^10"),
        ("eˣ + eʸ", "exp(x) + exp(y)"),
        ("xᵖ + 2*xᵖ⁻¹ - e⁻²ˣ + yᵅ + wⁿ/2 + w⁽ᵝ⁺¹⁾", "x^p + 2*x^(p - 1) - exp(-2*x) + y^alpha + w^n/2 + w^(beta + 1)"),
        ("np.e*w + math.e**2 + np.pi + math.tau*x", "E*w + exp(2) + pi + 2*pi*x"),
        ("sin²(x) + 2*cos^2(x) + np.log**3(w)", "sin(x)^2 + 2*cos(x)^2 + log(w)^3"),
        ("np.sum(w**2, axis=0) + torch.mean(w, dim=-1)", "sum(w^2) + mean(w)"),
        ("np.linalg.norm(w, ord=3, axis=None)", "norm(w, 3)"),
        ("1_000.5e-3*w + .5", "2001/2000*w + 1/2"),
        ("where(0 < w ≤ 1, w, 2)", "Piecewise((w, (0 < w) & (w <= 1)), (2, True))"),
    ],
)
def test_spellings(text, plain):
    assert expression(text) == expression(plain)


def test_hyperbolic_functions_come_out_as_sympy_writes_them():
    inner = 2 * x * sp.tanh(y) * sp.sinh(x) + sp.cosh(w) ** 2 + y + 1
    assert expression("log(cosh(1 + y + cosh(w)^2 + sinh(x)*tanh(y)*2*x))") == sp.log(sp.cosh(inner))
    assert not expression("exp(-cosh((x + y + log(x))^30))").atoms(sp.Symbol) - {x, y}


def test_precedence():
    assert expression("-w^2") == -(w**2)
    assert expression("2^3^2*w") == 512 * w
    assert expression("w/2*x/y - x - -y") == w * x / (2 * y) - x + y
    assert expression("w^-2*x") == x / w**2


@pytest.mark.parametrize(
    ("text", "offset", "advice"),
    [
        ("2w", 1, "2*w"),
        ("w(w + 1)", 0, "w*(...)"),
        ("1 + |w|", 4, "abs(w)"),
        ("\\log w", 0, "log(w)"),
        ("log w", 4, "log(w)"),
        ("0,5*w", 1, "0.5"),
        ("(0,5*w)", 0, "0.5"),
        ("log(0,5*w)", 5, "0.5"),
        ("w^2 + print(1)", 6, "not a function"),
        ("w.real", 1, "attributes"),
        ("9^9^9*w", 1, "range of float64"),
        ("1e999999*w", 0, "range of float64"),
        ("where(w < 1, 3, w)^1e9", 18, "range of float64"),
        ("w*gamma(10^9)", 2, "range of float64"),
        ("w + (w", 4, "never closed"),
        ("w[i]", 1, "whole numbers"),
        ("e*w", 0, "exp(1)"),
        ("w/0", 1, "division by zero"),
        ("w + log(-1)", 4, "no finite real value"),
        ("w*tan(pi/2)", 2, "no finite real value"),
        ("w*(-8)^(1/3)", 6, "cbrt"),
        ("(w > 0)*w", 3, "where("),
        ("sqr(w)", 0, "Did you mean sqrt"),
        ("max(w)", 0, "logsumexp"),
        ("x log x", 2, "Write x*log(x) for"),
        ("2 sin(x + 1)", 2, "Write 2*sin(...) for"),
        ("(x + 1)(x - 1)", 7, "Write (...)*(...) for"),
        ("x²y", 2, "Write x²*y for"),
        ("exp x^2", 4, "Write exp(...)."),
        ("xlog(x)", 0, "x*log(...)"),
        ("sin⁻¹(x)", 3, "asin"),
        ("eᵃˣ", 1, "e^(a*x)"),
        ("sinc(x)", 0, "knows. Write it out"),
        ("Re(x - 1)", 0, "Re*(...)"),
        ("np.newaxis*x", 0, "params="),
        ("sum(w, axis=2)", 7, "at most two axes"),
        ("sum(w, axis=1)", 0, "one axis"),
        ("log(x, base=2)", 7, "without names"),
        ("where(x = 0, 1, x)", 8, "=="),
    ],
)
def test_errors_show_the_place_and_the_spelling(text, offset, advice):
    with pytest.raises(FormulaError) as caught:
        read(text)
    message, line, caret = str(caught.value).split("\n")
    assert advice in message
    assert caret.index("^") - line.index(text) == offset


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("(" * 10_000 + "w" + ")" * 10_000, MAX_NESTING),
        ("-" * 10_000 + "w", MAX_NESTING),
        ("w^" * 10_000 + "w", MAX_NESTING),
        ("w@" * 10_000 + "w", MAX_NESTING),
        ("w+" * MAX_LENGTH, MAX_LENGTH),
        ("+".join(f"x{k}" for k in range(MAX_VARIABLES + 1)), MAX_VARIABLES),
    ],
    ids=["brackets", "signs", "powers", "products", "length", "variables"],
)
def test_limits_are_stated(text, limit):
    with pytest.raises(FormulaError, match=f"{limit:,}"):
        read(text)


def test_constants_keep_every_bit():
    assert expression("123456789012345678901234567890*w") == 123456789012345678901234567890 * w
    assert expression("0.1*w") == w / 10
    assert float(expression((0.1 + 0.2) * w) / w) == 0.1 + 0.2


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        ("(12*w)^0.123456789", lambda t: (12 * t) ** mp.mpf("0.123456789")),
        ("exp(0.123456789*log(12*w))", lambda t: (12 * t) ** mp.mpf("0.123456789")),
        ("w*(1 + 1e-9)^1e9", lambda t: t * (1 + mp.mpf("1e-9")) ** 10**9),
        ("(w*where(w < 1, 12, w))^0.123456789", lambda t: (12 * t) ** mp.mpf("0.123456789")),
        ("cbrt(cosh(sqrt(10)*w^0.123456789))", lambda t: mp.cbrt(mp.cosh(mp.sqrt(10) * t ** mp.mpf("0.123456789")))),
        ("w*loggamma(1e9)", lambda t: t * mp.loggamma(10**9)),
        ("12^(1/97)*12^(1/89)*12^(1/83)*12^(1/79)*w", lambda t: t * 12 ** sum(1 / mp.mpf(q) for q in (97, 89, 83, 79))),
        ("log1p(w) + 2*expm1(w)", lambda t: mp.log1p(t) + 2 * mp.expm1(t)),
        ("log2(w) + 3*log10(w) + log(w, 7)", lambda t: mp.log(t, 2) + 3 * mp.log10(t) + mp.log(t, 7)),
        ("cbrt(-w) + hypot(w, 2)", lambda t: mp.hypot(t, 2) - mp.cbrt(t)),
        ("softplus(w) + 2*expit(w)", lambda t: mp.log1p(mp.exp(t)) + 2 * mp.sigmoid(t)),
        ("logit(w) + xlogy(2, w)", lambda t: mp.log(t / (1 - t)) + 2 * mp.log(t)),
        ("betaln(w, 2) + logaddexp(w, 1)", lambda t: mp.log(mp.beta(t, 2) * (mp.exp(t) + mp.e))),
        ("digamma(w) + trigamma(w)", lambda t: mp.psi(0, t) + mp.psi(1, t)),
        ("LambertW(-w, -1) + 2*lambertw(w)", lambda t: mp.lambertw(-t, -1).real + 2 * mp.lambertw(t)),
        ("sec(w) + 2*cot(w) + 3*coth(w) + acot(w)", lambda t: mp.sec(t) + 2 * mp.cot(t) + 3 * mp.coth(t) + mp.acot(t)),
        ("relu(-w) + Heaviside(w) + clip(w, -1, 0.25) + maximum(w, 2)", lambda t: mp.mpf("3.25")),
    ],
)
def test_values_agree_with_mpmath(text, truth):
    with mp.workdps(50):
        value = expression(text).subs(w, sp.Rational(3, 10)).evalf(40)
        assert abs(mp.mpf(value) / truth(mp.mpf(3) / 10) - 1) < 1e-30


def random_formula(generator, depth):
    if depth == 0 or generator.random() < 0.15:
        return generator.choice(["x", "y", "x", "0", "1", "2", "-1", "0.37", "12", "1e9", "1e-300", "pi", "1/3"])
    a, b, c = (random_formula(generator, depth - 1) for _ in range(3))
    name = generator.choice(sorted(FUNCTIONS))
    calls = [f"{name}({a})"] * 4 + [f"{name}({a}, {b})", f"where({a} < {b}, {c}, x)"]
    return generator.choice(calls + [f"({a}){sign}({b})" for sign in "+-*/^^"])


def test_any_text_gives_a_real_formula_or_a_formula_error():
    generator = random.Random(0)
    successes = 0
    for _ in range(400):
        text = random_formula(generator, 3)
        if generator.random() < 0.3:
            cut = generator.randrange(len(text))
            text = text[:cut] + generator.choice([*"()[],.@|²e \n\0é<~", "sum(", ".T"]) + text[cut + 1 :]
        with contextlib.suppress(FormulaError):
            assert not expression(text).has(sp.I, sp.zoo, sp.nan, sp.oo, sp.re, sp.im, sp.Float), text
            successes += 1
    assert successes > 100
