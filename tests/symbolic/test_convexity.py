"""Choosing a potential's domain, and refusing what is not strictly convex."""

import re

import numpy as np
import pytest
import sympy as sp
from scipy import sparse

from flowopt.errors import FormulaError
from flowopt.symbolic.domains.convexity import potential_domain
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.reading.reader import read

P_NORM = "sum(abs(w)^p)^(2/p)/(2*(p - 1))"
TSALLIS = "sum(w^q - w)/(q - 1)"


def domain_of(text, narrow=None, **params):
    return potential_domain(*read(text, params=params), narrow)


def refusal(text, narrow=None, **params):
    with pytest.raises(FormulaError, match="not strictly convex") as caught:
        domain_of(text, narrow, **params)
    assert "domain=" in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("x*log(x) + y*log(y)", "x > 0, y > 0"),
        ("1/w", "w > 0"),
        ("-1/w", "w < 0"),
        ("1/x - 1/y", "x > 0, y < 0"),
        ("w^2 + 1/w^2", "w > 0"),
        ("exp(1/w^2)", "w > 0"),
        ("1/(w - 1000) + 1/(1001 - w)", "1000 < w < 1001"),
        ("1/(1 - w^2)", "-1 < w < 1"),
        ("-log(cos(w))", "-pi/2 < w < pi/2"),
        ("-log(sin(w))", "0 < w < pi"),
        ("sum(w*tan(w))", "-pi/2 < w < pi/2"),
        ("loggamma(w)", "w > 0"),
        ("-digamma(w)", "w > 0"),
        ("-log(w^2 - 1)", "w > 1"),
        ("-log(w^2 - 1) - w^3", "w < -1"),
        ("-log(w - w^3)", "0 < w < 1"),
        ("x^2/y - log(y)", "y > 0"),
        ("x*log(x/y) - log(y)", "x > 0, y > 0"),
        ("-x^2/(4*y) - log(-2*y)/2", "y < 0"),
        ("-log(x*y - z^2)", "x > 0, x*y > z^2"),
        ("-log(t^2 - x^2 - y^2)", "t > 0, t^2 > x^2 + y^2"),
        ("loggamma(x) + loggamma(y) - loggamma(x + y)", "x > 0, y > 0"),
        ("Piecewise((1/w, w < 1), (w^2 - 3*w + 3, True))", "w > 0"),
        ("sum(w*log(w)) + (1 - sum(w))*log(1 - sum(w))", "w > 0, sum(w) < 1"),
    ],
)
def test_the_piece(text, shown):
    assert str(domain_of(text)) == shown


def test_the_barrier_of_a_determinant_gets_the_positive_definite_matrices():
    domain = domain_of("-log(a*d*g + 2*b*c*f - a*f^2 - d*c^2 - g*b^2)")
    entries = np.random.default_rng(0).normal(size=(6, 20_000))
    values = dict(zip(domain.variables, entries, strict=True))
    inside = np.all([evaluate(condition, values) > 0 for condition in domain.conditions], axis=0)
    assert np.array_equal(inside, np.linalg.eigvalsh(entries.T[:, [[0, 1, 2], [1, 3, 4], [2, 4, 5]]])[:, 0] > 0)


@pytest.mark.parametrize(
    "text",
    [
        *("w^4/4", "x^4 + y^4", "sum(w^2)^2", "sum(abs(w)^3)^(2/3)", "w^4 - 12*w^3 + 54*w^2", "w^2/2 + cos(w)"),
        *("w^2/2 + abs(w)", "max(w^2, (w - 1)^2)", "max(x, y) + x^2 + y^2", "abs(w)^1.5"),
        *("log(1 + exp(w))", "log(cosh(w))", "sqrt(1 + w^2)", "log(1 + sum(exp(w)))", "log(1 + exp(w - 1e4))"),
        *("w*asinh(w/1e-9) - sqrt(w^2 + 1e-18)", "exp(exp(exp(w)))", "-log(erfc(w))"),
        *("x^2 + 1e12*y^2", "(x - y)^2 + 1e24*(x + y)^2", "log(e^x + e^y) + 1e-20*x^2"),
        *("log(sinh(w)/w)", "log((exp(w) - 1)/w)", "Piecewise((w^2/2, w < 1), (w*log(w) + 1/2, True))"),
    ],
)
def test_accepted_everywhere(text):
    assert domain_of(text).conditions == ()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        *((text, "no curvature") for text in ("log(e^x + e^y)", "log(sum(exp(w)))", "abs(w)", "x^2 + y")),
        *((text, "no curvature") for text in ("x^2/y", "x*log(x/y)", "sqrt(sum(w^2))", "max(0, w)^2")),
        ("Piecewise((w^2/2, abs(w) < 1000), (1000*abs(w) - 5e5, True))", "no curvature"),
        *((text, "downward") for text in ("x^2 - y^2", "sin(w)", "x^4 + y^4 + x*y", "sum(w^2) - sum(w)^2")),
        ("x^2 + y^2 + 0.01*exp(-1000*((x - 3)^2 + (y - 2)^2))", "downward"),
        ("x^2/y + x^2", "no curvature at x = 0"),
        ("w^2 - abs(w)", "slope drops at w = 0"),
        ("w^2 + min(w, 5)", "slope drops at w = 5"),
        ("w^2 - sqrt(w^2 - 2*w + 1)", "slope drops"),
        ("Piecewise((w^2, w < 1), (w^2 + 1e-6, True))", "jumps at w = 1"),
        ("-log(x^2 + y^2 - 1)", "domain is not convex"),
        *((text, "empty") for text in ("-log(w) - log(-1 - w)", "-log(1 - x^2 - y^2) - log(x + y - 5)")),
    ],
)
def test_refused(text, reason):
    assert reason in refusal(text)


@pytest.mark.parametrize(
    "text",
    [
        "w^3",
        "w^2 + 0.01*exp(-1000*(w - 3)^2)",
        "w^2 + 0.01*exp(-1e8*(w - 300)^2)",
        "w^4 - 12*w^3 + 53.999*w^2",
        "w^2 - 1e-30*w^4",
        "sqrt(1 + w^2) - 1e-30*w^2",
        "w*log(w) + 1e-12*log(w)",
    ],
)
def test_the_point_in_the_message_shows_the_flaw(text):
    point = re.search(r"downward at w = (\S+)\. ", refusal(text))[1]
    formula, _ = read(text)
    (w,) = formula.variables
    assert formula.expression.diff(w, 2).subs(w, sp.Rational(point)).evalf(30, maxn=500) < 0


def test_a_variable_that_does_not_appear():
    with pytest.raises(FormulaError, match="does not depend on y"):
        potential_domain(*read("x^2", variables=["x", "y"]))


def test_narrowing_chooses_or_makes_a_piece():
    assert str(domain_of("w^3", (0, None))) == "w > 0"
    assert str(domain_of("1/w^2", (None, 0))) == "w < 0"
    assert str(domain_of("-log(cos(w))", (4, 9))) == "3*pi/2 < w < 5*pi/2"
    assert str(domain_of("(w - 1000)^10", (999, 1001))) == "999 < w < 1001"


def test_parameters_decide_and_leave_the_conditions_alone():
    assert {domain_of(P_NORM, p=p).conditions for p in (1.01, 1.5, 2, 50)} == {()}
    assert len({domain_of(TSALLIS, q=q).conditions for q in (0.5, 2)}) == 1
    for text, params in [(P_NORM, {"p": 1}), (P_NORM, {"p": 0.5}), (TSALLIS, {"q": -1}), (TSALLIS, {"q": 1})]:
        refusal(text, **params)
    assert "no curvature" in refusal(TSALLIS, q=0)


def test_one_bad_element_among_many_is_named():
    weights = np.random.default_rng(0).uniform(1, 2, 50_000)
    assert str(domain_of("sum(c*w*log(w))", c=weights)) == "w > 0"
    assert str(domain_of("log(1 + sum(c*exp(w)))", c=weights)) == "all of R^d"
    assert "no curvature" in refusal("log(sum(c*exp(w)))", c=weights)
    weights[1234] = -1e-9
    assert "w[1234]" in refusal("sum(c*w*log(w))", c=weights)
    assert str(domain_of("-sum(log(c*w))", c=[1, -2])) == "c*w > 0"


@pytest.mark.parametrize("d", [2, 7, 60])
def test_quadratic_forms_go_by_their_least_eigenvalue(d):
    basis = np.linalg.qr(np.random.default_rng(d).normal(size=(d, d)))[0]

    def with_least(eigenvalue):
        return basis * [eigenvalue, *range(1, d)] @ basis.T

    assert domain_of("dot(w, Q @ w)", Q=with_least(1e-10)).conditions == ()
    assert "no curvature" in refusal("dot(w, Q @ w)", Q=with_least(0))
    assert "downward" in refusal("dot(w, Q @ w)", Q=with_least(-1e-6))


def test_large_sparse_and_wide_matrices():
    d = 5000
    difference = (sparse.eye_array(d - 1, d) - sparse.eye_array(d - 1, d, k=1)).tocsr()
    assert str(domain_of("sum((A @ w)^2) + sum(w*log(w))", A=difference)) == "w > 0"
    assert "no curvature" in refusal("sum((A @ w)^2)", A=difference)
    assert "downward" in refusal("sum((A @ w)^2) - sum(w^2)/10", A=difference)
    wide = np.random.default_rng(0).normal(size=(20, 100))
    assert "no curvature" in refusal("sum((A @ w)^2)", A=wide)
    assert str(domain_of("-sum(log(b - A @ w))", A=wide.T, b=wide.T @ np.full(20, 5) + 1)) == "(A @ w) < b"


def test_many_named_variables():
    chain = " + ".join(f"(x{i} - x{i + 1})^2" for i in range(29))
    assert str(domain_of(f"{chain} + 1/x7")) == "x7 > 0"
    assert "no curvature" in refusal(chain)


@pytest.mark.parametrize("seed", range(4))
def test_random_sums_of_convex_atoms_pass_and_their_negatives_fail(seed):
    rng = np.random.default_rng(seed)
    atoms = "U^2 U^4 exp(U) cosh(U) U*log(U) -log(U) 1/U -sqrt(U) abs(U)^1.5"
    atoms += " log(1+exp(U)) sqrt(1+U^2) log(cosh(U))"
    for _ in range(6):
        forms = [f"(x + {k}*y + {rng.integers(1, 5)})" for k in rng.permutation(7)[:3] - 3]
        terms = [str(rng.choice(atoms.split())).replace("U", form) for form in forms]
        text = " + ".join(f"{10.0 ** rng.integers(-3, 4)}*({term})" for term in terms)
        domain = domain_of(text)
        assert all(evaluate(c, dict.fromkeys(domain.variables, 0.0)) > 0 for c in domain.conditions), text
        assert "downward" in refusal(f"-({text} + x^2)", (-0.1, 0.1)), text


@pytest.mark.parametrize("condition", ["w > 0 and w < 1", "w < 0 or w > 1"])
def test_joined_conditions_are_inspected(condition):
    assert str(domain_of(f"where({condition}, w^2, w^2 + abs(w*(w - 1))^3/100)")) == "all of R"
    assert "not strictly convex" in refusal(f"where({condition}, w^2, w^2 + 1)")
