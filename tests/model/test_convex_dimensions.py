"""A potential is convex in the dimension in which it is used."""

import numpy as np
import pytest

import flowopt as fo
from flowopt.learning import erm
from flowopt.symbolic.domains import convexity
from flowopt.symbolic.domains.composition import is_proved_convex
from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.evaluate import Evaluator
from flowopt.symbolic.reading.reader import read

# Its least eigenvalue is 2 - 2*d/c.
TILTED = "sum(w^2) - sum(w)^2/c"
DOORS = {
    "flow": lambda psi, w: fo.flow(fo.Problem(psi, "sum(w^2)"), w, t=1),
    "mirror_descent": lambda psi, w: fo.mirror_descent(fo.Problem(psi, "sum(w^2)"), w, 0.1, steps=1),
    "natural_gradient": lambda psi, w: fo.natural_gradient(fo.Problem(psi, "sum(w^2)"), w, 0.1, steps=1),
    "problem": lambda psi, w: fo.Problem(psi, "dot(a, w)", params={"a": w}),
    "constraint": lambda psi, w: fo.Problem(psi, "sum(w^2)", fo.Box(0 * w, w)),
    "erm": lambda psi, w: erm(fo.Problem(psi, "sum(w^2)"), 1, w0=w),
    "divergence": lambda psi, w: psi.divergence(w, 0 * w),
    "inverse": lambda psi, w: psi.inverse_gradient(w),
    "conjugate": lambda psi, w: psi.conjugate(w),
    "project": lambda psi, w: psi.project(w, fo.Simplex()),
}


@pytest.mark.parametrize("door", DOORS)
def test_every_use_is_refused(door):
    psi = fo.Potential(TILTED, params={"c": 30})
    psi.inverse_gradient(np.ones(20))
    with pytest.raises(fo.FormulaError, match="not strictly convex in 20 dimensions"):
        DOORS[door](psi.with_params(c=10), np.ones(20))


@pytest.mark.parametrize(
    ("formula", "good", "bad"),
    [
        ("sum(w^2) - sum(w)^2/10", 9, 10),
        ("sum(w^2) - sum(w)^2/4", 3, 3000),
        ("sum(cosh(w)) - sum(w)^2/100", 49, 51),
        ("sum(w^2) - 10*mean(w)^2", 11, 9),
        ("(30 - len(w))*sum(w^2)", 29, 31),
    ],
)
def test_each_dimension_is_judged_alone(formula, good, bad):
    psi = fo.Potential(formula)
    with pytest.raises(fo.FormulaError, match=f"in {bad} dimensions"):
        psi.gradient(np.ones(bad))
    w = np.linspace(-1, 2, good)
    np.testing.assert_allclose(psi.inverse_gradient(psi.gradient(w)), w, atol=1e-11)


def test_the_catalogue_needs_no_search(monkeypatch):
    potentials = [fo.potentials.p_norm(1.5), fo.potentials.entropy(), fo.Potential("sum(w*log(w)) + logsumexp(w)")]
    monkeypatch.setattr(convexity, "_counterexamples", lambda *_: ["a search"])
    assert all(np.isfinite(psi(np.ones(1000))) for psi in potentials)


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.1), (0.1 + 1e-9, 0.1)])
def test_a_divergence_shows_a_dent_that_the_search_missed(monkeypatch, a, b):
    monkeypatch.setattr(convexity, "_counterexamples", lambda *_: iter(()))
    psi = fo.Potential("w^6 + w^2/7 + cos(w)")
    with pytest.raises(fo.FormulaError, match="is negative"):
        psi.divergence(a, b)


@pytest.mark.parametrize("formula", ["sum(w^4)", "cosh(x) - 2 + cosh(y)", "sum(log(cosh(w)))"])
def test_a_divergence_may_underflow(formula):
    assert fo.Potential(formula).divergence([2e-170, 0], [1e-170, 0]) == 0


def random_formula(rng, depth):
    if not depth:
        return rng.choice(["x", "y", "(x - 2*y + 1)", "(1 - x)", "2"])
    a, b = (random_formula(rng, rng.integers(depth)) for _ in range(2))
    p = rng.choice(["2", "3", "4", "1.5", "0.5", "0.3", "-1", "-2"])
    forms = f"{a} + {b};{a} - {b};-{a};{a}^{p};max({a}, {b});min({a}, {b});abs({a});exp({a});log({a});cosh({a})"
    forms += f";sqrt({a}^2 + {b}^2);(abs({a})^3 + 1)^{p};log(1 + exp({a}));{a}*log({a});{a}*{b};-log({a})"
    return f"({rng.choice(forms.split(';'))})"


def test_what_the_rules_prove_lies_below_its_chords():
    rng, proved = np.random.default_rng(0), 0
    a, b = rng.normal(0, 1.5, (2, 2, 300))
    for _ in range(500):
        try:
            formula, _ = read(text := random_formula(rng, 3), variables="x, y")
        except fo.FormulaError:
            continue
        if is_proved_convex(formula.expression, formula.variables, Ranges()):
            proved += 1
            left, right, middle = (
                Evaluator(dict(zip(formula.variables, w, strict=True)))(formula.expression) for w in (a, b, (a + b) / 2)
            )
            inside = np.isfinite(left) & np.isfinite(right)
            left, right, middle = left[inside], right[inside], middle[inside]
            assert (middle <= left / 2 + right / 2 + 1e-12 * (1 + abs(middle))).all(), text
    assert proved > 100
