"""The numerical inverses and linear solves, against mpmath and NumPy."""

from functools import cache

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import flowopt as fo
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.kernels.kernel import Kernel
from flowopt.solvers import linear
from flowopt.solvers.bracketed import bracketed_inverse
from flowopt.solvers.convex import Convex
from flowopt.solvers.functions import Penalized

potential = cache(fo.Potential)
WIDE = [0, *(sign * 10.0**k for sign in (1, -1) for k in (-300, -100, -12, -1, 0, 1, 5, 100, 300))]


def numerical(psi, theta):
    """The inverse by iteration, even if there is a closed form."""
    theta = np.array(theta, float, ndmin=2)
    d = theta.shape[1]
    return apply(lambda layout: Convex.inverse(psi._routines, layout), Layout(d), d, theta)


@pytest.mark.parametrize(
    ("formula", "slope", "thetas"),
    [
        ("w^6 + w^2", lambda w: 6 * w**5 + 2 * w, WIDE),
        ("cosh(w) + w^2/2", lambda w: mp.sinh(w) + w, WIDE),
        ("w^4/4", lambda w: w**3, WIDE),
        ("abs(w)^1.5/1.5", lambda w: mp.sign(w) * mp.sqrt(abs(w)), [0, 1e-100, -2, 1e100]),
        ("loggamma(w)", mp.digamma, [-1e300, -1e100, -1e5, -1, 0, 1e-300, 3, 700]),
        ("w*log(w) - w", mp.log, [-700, -30, 0, 1e-300, 30, 700]),
        ("-log(w) - log(1 - w)", lambda w: 1 / (1 - w) - 1 / w, [-1e300, -1e5, 0, 1, 1e10]),
    ],
)
def test_a_root_lies_within_rounding_of_the_separable_inverse(formula, slope, thetas):
    with mp.workdps(60):
        for theta, (w,) in zip(thetas, numerical(potential(formula), np.c_[thetas]), strict=True):
            margin = 1e-12 * abs(mp.mpf(w)) + mp.mpf(10) ** -320
            assert slope(w - margin) <= theta <= slope(w + margin), theta


def test_kinks_edges_and_thetas_out_of_range():
    found = numerical(potential("w^2/2 + abs(w)"), np.c_[[0.5, -1, 3, -1.5, np.nan]])
    np.testing.assert_allclose(found[:, 0], [0, 0, 2, -0.5, np.nan], rtol=1e-15, atol=1e-16)
    assert numerical(potential("w*log(w) - w"), [-1e4]) == 0
    assert np.isnan(numerical(potential("sqrt(1 + w^2)"), np.c_[[1.2, -1e300]])).all()
    assert np.isnan(numerical(potential("-log(w)"), np.c_[[1e-3, 5]])).all()


POSITIVE = 10.0 ** np.random.default_rng(0).uniform(-4, 4, (40, 2))
SHARES = np.random.default_rng(1).dirichlet([0.3] * 3, 40)[:, :2]
SIGNED = POSITIVE * np.random.default_rng(2).choice([-1, 1], POSITIVE.shape)


@pytest.mark.parametrize(
    ("formula", "points"),
    [
        ("loggamma(x) - x*log(y)", POSITIVE),
        ("loggamma(x) + loggamma(y) - loggamma(x + y)", POSITIVE),
        ("-log(x) - log(y) - log(1 - x - y)", SHARES),
        ("x*log(x) + y*log(y) + (1 - x - y)*log(1 - x - y)", SHARES),
        ("x*log(x) + y*log(y) + (x + y)^2", np.vstack([POSITIVE / 100, [[1e-200, 2], [1e-280, 1e-100]]])),
        ("x^4 + y^4 + (x - y)^4", np.vstack([SIGNED, 1e60 * SIGNED[:5], 1e-60 * SIGNED[:5]])),
        ("cosh(x) + cosh(x + y) + y^2", np.vstack([SIGNED / 50, 1e-290 * SIGNED[:5]])),
        ("(abs(x)^1.2 + abs(y)^1.2)^(2/1.2)", SIGNED),
    ],
)
def test_the_coupled_inverse_undoes_an_exact_gradient(formula, points):
    psi = potential(formula)
    slopes = [psi.symbolic.value.diff(variable) for variable in psi.variables]
    exact = sp.lambdify(psi.variables, slopes, "mpmath")
    terms = sp.lambdify(psi.variables, [sum(map(abs, sp.Add.make_args(slope))) for slope in slopes], "mpmath")
    with mp.workdps(50):
        theta = np.array([exact(*map(mp.mpf, point)) for point in points], float)
        sizes = np.array([terms(*map(mp.mpf, point)) for point in points], float)
    for point, dual, size, found in zip(points, theta, sizes, numerical(psi, theta), strict=True):
        # What the rounding of the point, and of the gradient's own terms, leaves uncertain.
        noise = size + np.abs(psi.hessian(point)) @ np.abs(point)
        with mp.workdps(50):
            error = np.array(exact(*map(mp.mpf, found)), float) - dual
        assert (np.abs(error) <= 1e-12 * noise).all(), (point, found)


def test_the_coupled_inverse_at_its_limits():
    entropy = potential("x*log(x) + y*log(y) + (x + y)^2")
    np.testing.assert_allclose(numerical(entropy, [-1e4, 3]), [[0, 1]], atol=1e-299, rtol=1e-14)
    np.testing.assert_allclose(numerical(potential("x^4 + y^4 + (x - y)^4"), [0, 0]), 0, atol=1e-4)
    assert np.isnan(numerical(entropy, [np.nan, 0])).all()
    assert np.isnan(numerical(potential("loggamma(x) - x*log(y)"), [[0, 1], [5, -1]])).all()
    assert np.isnan(numerical(potential("sqrt(1 + x^2 + y^2)"), [0.8, 0.8])).all()


@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_both_linear_solves_agree_with_numpy(size):
    rng, layout = np.random.default_rng(3), Layout(30)
    psi, w, g = fo.potentials.p_norm(1.5), rng.normal(size=30), size * rng.normal(size=30)
    product, out = psi._routines.product(layout), np.empty(30)
    for solve in (
        linear.cholesky(product, 30, (), is_constant=False),
        linear.conjugate_gradients(product, psi._routines.preconditioner(layout), 30),
        linear.conjugate_gradients(product, None, 30),
    ):
        solve(1, out, w, g)
        np.testing.assert_allclose(out, np.linalg.solve(psi.hessian(w), g), rtol=1e-10)


def test_a_factor_is_not_kept_when_the_weight_changes():
    psi, penalty, layout = potential("x^2 + x*y + y^2"), fo.Objective("(x + 2*y)^2"), Layout(2)
    weight, w, g, out = layout.rows(), np.ones(2), np.array([1.0, -3]), np.empty(2)
    solve = Penalized(psi._routines, penalty._routines, weight).solve(layout)
    for weight[0] in (0, 1, 5):
        solve(1, out, w, g)
        np.testing.assert_allclose((psi.hessian(w) + weight * penalty.hessian(w)) @ out, g)


def langevin(k):
    return mp.coth(k) - 1 / k


def test_no_point_is_returned_that_misses_theta():
    """Whether or not float64 can evaluate these gradients so far out, a result is right or there is none."""
    rng, found = np.random.default_rng(4), 0
    for formula, slope in [
        ("log(sinh(k)/k)", langevin),
        ("log((exp(k) - 1)/k)", lambda k: 1 / -mp.expm1(-k) - 1 / k),
        ("log(sinh(k)/k) + abs(k - 1)", lambda k: langevin(k) + 1),
    ]:
        psi = potential(formula, domain=(0, None))
        with mp.workdps(50):
            points = [1000, 10_000 / 3, *10 ** rng.uniform(0.5, 6, 20)]
            thetas = np.array([slope(mp.mpf(k)) for k in points], float)
        for point, (w,) in zip(points, numerical(psi, np.c_[thetas]), strict=True):
            assert np.isnan(w) or w == pytest.approx(point, rel=1e-8)
            found += np.isfinite(w)
    assert found > 15


@pytest.mark.parametrize("beyond", ["nan", "inf", "2"])
def test_a_sign_change_that_is_no_root(beyond):
    """The gradient is tanh(w), which turns to nonsense past 1."""
    w, g = sp.symbols("w g", real=True)
    nonsense = {"nan": sp.log(1 - w), "inf": sp.exp(1000 * w), "2": 2}[beyond]
    layout = Layout(1)
    gradient = Kernel("gradient", [[w]], [sp.Piecewise((sp.tanh(w), w <= 1), (nonsense, True))]).bind({}, layout)
    solve = Kernel("solve", [[w], [g]], [g * sp.cosh(w) ** 2]).bind({}, layout)
    ends = np.array([[-np.inf], [np.inf], [0.5]])
    inverse = bracketed_inverse(gradient, solve, *ends, layout, has_kinks=False)
    found = apply(lambda _: inverse, layout, 1, np.c_[[0.5, 0.8, 0.99]])[:, 0]
    np.testing.assert_allclose(found, [np.arctanh(0.5), np.nan, np.nan])


def test_a_kink_at_which_the_gradient_is_zero_over_zero():
    w = np.array([-0.4, 0.7])
    thetas = [0, 0.5, -0.9, *(2 * w + (w + 2 * w**3) / np.sqrt(w**2 + w**4))]
    np.testing.assert_allclose(numerical(potential("sqrt(w^2 + w^4) + w^2"), np.c_[thetas])[:, 0], [0, 0, 0, *w])


@pytest.mark.parametrize("large", [1e9, 1e15, 1e20])
def test_a_large_coordinate_does_not_excuse_a_small_one(large):
    smooth = potential("x^2/2 + cosh(y) + y^4 + 1e-60*(x + y)^2")
    np.testing.assert_allclose(numerical(smooth, [large, np.sinh(2) + 32]), [[large, 2]], rtol=1e-9)
    kinked = potential("x^2/2 + abs(y) + abs(z) + (y + z)^2 + y^2/10 + z^4 + 1e-60*(x + y)^2")
    np.testing.assert_allclose(numerical(kinked, [large, 5, 3]), [[large, 4 / 2.2, 0]], rtol=1e-9)


@pytest.mark.parametrize("shift", [1e6, 1e12])
def test_a_shifted_potential_has_a_shifted_inverse(shift):
    psi = fo.Potential("cosh(w - c) + (w - c)^4", params={"c": shift})
    w = np.array([[0.0], [1], [-9], [70]])
    np.testing.assert_allclose(psi.inverse_gradient(np.sinh(w) + 4 * w**3), shift + w, rtol=1e-15)


@pytest.mark.parametrize("layout", [Layout(45), Layout(1, 64)])
@pytest.mark.parametrize(
    "formula", ["cosh(w) + w^2/2", "abs(w) + w^4", "loggamma(w)", "sqrt(1 + w^2)", "-log(w) - log(1 - w)"]
)
def test_roots_in_vectors_are_those_found_alone(formula, layout):
    psi, rng = potential(f"sum({formula})"), np.random.default_rng(0)
    # Not 1 itself, which two of these gradients round to on a whole interval.
    thetas = 0.9 * rng.permutation([*WIDE, np.nan, *rng.normal(size=160) * 10.0 ** rng.integers(-3, 3, 160)])
    rows = thetas.reshape(-1, layout.d)
    together = apply(lambda own: Convex.inverse(psi._routines, own), layout, layout.d, rows)
    np.testing.assert_allclose(together.ravel(), numerical(psi, np.c_[thetas]).ravel(), rtol=1e-13)
