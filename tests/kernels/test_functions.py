"""The kernels' functions against mpmath and the C library."""

import os
import subprocess
import sys
from functools import cache

import mpmath as mp
import numpy as np
import pytest
import scipy.special
import sympy as sp
from compiled import run_compiled

from flowopt.kernels import functions as f
from flowopt.kernels.blocks import Layout
from flowopt.kernels.graph import COORDINATES, Graph, Place
from flowopt.kernels.program import Program
from flowopt.kernels.schedule import Output
from flowopt.symbolic import functions as heads

EDGES = np.array([0.0, 5e-324, 1e-310, 0.5, 1.0, 2.0, 3.0, 710.0, 746.0, 1e300, 1.7e308, np.inf])
EDGES = np.concatenate([EDGES, -EDGES, [np.nan]])


@cache
def program(name, arity, constants):
    graph = Graph()
    arguments = [graph.read(Place(1 + k), COORDINATES) for k in range(arity)]
    return Program([Output(Place(0), graph.apply(getattr(f, name), *arguments, constants=constants), COORDINATES)])


def compute(name, *arguments, constants=()):
    arrays = [np.array(x, dtype=float).ravel() for x in np.broadcast_arrays(*arguments)]
    out = np.empty_like(arrays[0])
    program(name, len(arrays), constants).bind({}, Layout(len(out)))(1, out, *arrays)
    return out


def worst_ulps(name, truth, *arguments):
    worst = 0.0
    with mp.workprec(120):
        for got, *point in zip(compute(name, *arguments), *np.broadcast_arrays(*arguments), strict=True):
            exact = truth(*(mp.mpf(float(x)) for x in point))
            assert np.isfinite(got), point
            worst = max(worst, float(abs(got - exact) / np.spacing(abs(float(exact)))))
    return worst


def uniform(low, high):
    return np.random.default_rng(0).uniform(low, high, 300)


def decades(low, high):
    return 10 ** uniform(low, high)


def signed(*parts):
    points = np.concatenate(parts)
    return points * np.resize([1, -1], len(points))


def exp_remainder(x):
    return x * x * mp.hyp1f1(1, 3, x) / 2


ACCURACY = [
    ("exp", mp.exp, 2, [uniform(-745, 709.7), uniform(-2, 2), signed(decades(-20, 0))]),
    ("log", mp.log, 2, [decades(-323, 308), uniform(0.3, 3), 1 + signed(decades(-15, -1))]),
    ("expm1", mp.expm1, 3, [uniform(-50, 709.7), uniform(-2, 2), signed(decades(-320, 0))]),
    ("log1p", mp.log1p, 2, [decades(-320, 308), uniform(-1, 2), -decades(-20, 0)]),
    ("exp_remainder", exp_remainder, 4, [uniform(-50, 50), uniform(-2, 2), signed(decades(-100, 0))]),
    ("cbrt", lambda x: mp.sign(x) * mp.cbrt(abs(x)), 2, [signed(decades(-323, 308))]),
    ("sinh", mp.sinh, 3, [signed(uniform(0, 710.4), uniform(0, 3), decades(-320, 0)), [710.4]]),
    ("cosh", mp.cosh, 3, [signed(uniform(0, 710.4), uniform(0, 3)), [710.4]]),
    ("tanh", mp.tanh, 4, [signed(uniform(0, 25), uniform(0, 1), decades(-320, 300))]),
    ("asinh", mp.asinh, 3, [signed(uniform(0, 3), decades(-320, 308))]),
    ("acosh", mp.acosh, 3, [1 + decades(-15, 308), uniform(1, 3)]),
    ("atanh", mp.atanh, 3, [signed(uniform(0, 1), decades(-320, 0), 1 - decades(-15, 0))]),
    ("softplus", lambda x: mp.log1p(mp.exp(x)), 3, [uniform(-745, 800), uniform(-5, 5)]),
    ("sigmoid", lambda x: 1 / (1 + mp.exp(-x)), 3, [uniform(-745, 800), uniform(-5, 5)]),
    ("wright_omega", heads.WrightOmega.in_mpmath, 4, [uniform(-745, 800), uniform(-5, 5), decades(0, 25)]),
    ("lambert_w", mp.lambertw, 5, [decades(-320, 308), uniform(-0.3, 3), -decades(-320, -1)]),
    ("loggamma", mp.loggamma, 5, [decades(-300, 300), uniform(0, 5)]),
]


@pytest.mark.parametrize(("name", "truth", "ulps", "points"), ACCURACY, ids=[row[0] for row in ACCURACY])
def test_accuracy(name, truth, ulps, points):
    assert worst_ulps(name, truth, np.concatenate(points)) <= ulps


PEERS = {
    **{name: getattr(np, name) for name in ["exp", "log", "expm1", "log1p", "cbrt", "sinh", "cosh", "tanh", "sign"]},
    **{name: getattr(np, name) for name in ["asinh", "acosh", "atanh"]},
    "softplus": lambda x: np.logaddexp(0, x),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "wright_omega": scipy.special.wrightomega,
    "lambert_w": lambda x: np.where(x < -1 / np.e, np.nan, scipy.special.lambertw(x).real),
}


@pytest.mark.parametrize("name", PEERS)
def test_edges(name):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(compute(name, EDGES), PEERS[name](EDGES), rtol=1e-14, atol=1e-323)


@pytest.mark.parametrize("name", ["power", "maximum", "minimum"])
def test_edges_of_two_arguments(name):
    x, y = (grid.ravel() for grid in np.meshgrid(EDGES, EDGES))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(compute(name, x, y), getattr(np, name)(x, y), rtol=1e-14, atol=1e-323)


def test_power_is_accurate_up_to_overflow():
    base = np.concatenate([decades(-320, 308), decades(-3, 3), uniform(0.5, 2)])
    reach = np.random.default_rng(1).uniform(-700, 700, len(base))
    assert worst_ulps("power", mp.power, base, np.clip(reach / np.log(base), -100, 100)) <= 3
    assert worst_ulps("power", mp.power, base, reach / np.log(base)) <= 30
    assert worst_ulps("power", mp.power, decades(-70, 70), np.resize(np.arange(-2, 10) / 2, len(decades(-70, 70)))) <= 3
    assert list(compute("power", [-2, -2, 4, 10], [3, -2, 0.5, 2])) == [-8, 0.25, 2, 100]


def test_hypot_neither_overflows_nor_underflows():
    a = signed(decades(-320, 307))
    assert worst_ulps("hypot", mp.hypot, a, a * uniform(-3, 3)[::-1]) <= 2
    assert worst_ulps("hypot", mp.hypot, a, 1.0) <= 2


def test_log_ratio():
    a = np.concatenate([decades(-323, 308), 1 + decades(-15, 0)])
    b = np.concatenate([decades(-323, 308)[::-1], np.ones(len(a) // 2)])
    assert worst_ulps("log_ratio", lambda a, b, _: mp.log(a / b), a, b, a - b) <= 3
    a, b = np.array([0, 1, -1, 1, 2, np.inf]), np.array([1, 0, 1, -1, 2, 1])
    np.testing.assert_equal(compute("log_ratio", a, b, a - b), [-np.inf, np.inf, np.nan, np.nan, 0, np.inf])


def test_times_is_zero_where_its_first_factor_is():
    got = compute("times", [0, 0, 2, np.nan], [np.inf, np.nan, 3, 0])
    np.testing.assert_equal(got, [0, 0, 6, np.nan])


@pytest.mark.parametrize("branch", [0, -1])
def test_lambert_w_on_each_branch(branch):
    def truth(x, _):
        return mp.lambertw(x, branch).real

    assert worst_ulps("lambert_w", truth, np.append(uniform(-0.3, 0), -decades(-320, -1)), branch) <= 5
    assert worst_ulps("lambert_w", truth, -1 / np.e + decades(-16, -1), branch) <= 150
    got = compute("lambert_w", [-1 / np.e, -0.4, 0, 1], branch)
    np.testing.assert_allclose(got, [-1, np.nan, *([-np.inf, np.nan] if branch else [0, 0.5671432904097838])])


@pytest.mark.parametrize("order", [0, 1, 2, 5])
def test_polygamma(order):
    x = np.concatenate([decades(-30, 30)[:40], uniform(0, 20)[:40], uniform(-20, 0)[:20]])
    truth = [float(mp.polygamma(order, point)) for point in x]
    np.testing.assert_allclose(
        compute("polygamma", x, constants=(order,)), truth, rtol=5e-14, atol=2e-15 * (order == 0)
    )
    np.testing.assert_equal(
        compute("polygamma", [np.inf, np.nan], constants=(order,)), [0 if order else np.inf, np.nan]
    )


@pytest.mark.parametrize("head", [*f.OF_HEADS, sp.Pow, heads.IfPositive, heads.Polynomial], ids=lambda h: h.__name__)
def test_each_head_is_computed(head):
    two = (sp.Pow, sp.Max, sp.Min, sp.polygamma, heads.Hypot, heads.Times, heads.Polynomial)
    others = {heads.LogRatio: [2, 0.75, 1.25], heads.IfPositive: [-1, 2, 3], sp.acosh: [2], heads.ErfcTail: [1, 0.125]}
    point = [*map(sp.Rational, [2, 0.75] if head in two else others.get(head, [0.75]))]
    x, position = sp.Symbol("x", real=True), head in (sp.polygamma, heads.ErfcTail)
    expression = head(*point[:position], x, *point[position + 1 :], evaluate=False)
    got = run_compiled([expression], {}, ([x], np.array([[float(point[position])]])))
    assert got.item() == pytest.approx(float(head(*point)), rel=1e-14)


def test_accuracy_needs_no_fused_multiply_add():
    chosen = "(test_accuracy and (exp or log) and not fused) or power"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    run = subprocess.run(command, env={**os.environ, "NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
