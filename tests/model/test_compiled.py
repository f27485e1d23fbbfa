import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from scipy import sparse
from scipy.special import expit

import flowopt as fo
from flowopt.model.compiled import CompiledMap


@numba.njit(nogil=True)
def apply(function, w):
    return function(w)


def both(function, w):
    """From Python, which must agree with compiled code to the bit."""
    result = function(w)
    np.testing.assert_array_equal(apply(function, w), result)
    return result


@pytest.mark.parametrize("d", [1, 2, 7, 300])
def test_the_vector_form_takes_any_length(d):
    maps = fo.Potential("a*sum(w*log(w))", params={"a": 2}).compiled
    w = np.random.default_rng(d).uniform(0.1, 3, d)
    assert both(maps.value, w) == pytest.approx(2 * w @ np.log(w))
    assert np.allclose(both(maps.gradient, w), 2 * np.log(w) + 2)
    assert np.allclose(both(maps.hessian, w), np.diag(2 / w))
    assert np.allclose(both(maps.inverse_gradient, w), np.exp(w / 2 - 1))


def test_a_numerical_inverse_does_not_depend_on_earlier_calls():
    psi = fo.Potential("exp(x + y) + x^4 + x^2 + y^2")
    assert psi.symbolic.inverse_gradient is None
    x, y = w = np.array([0.3, -1.2])
    theta = np.exp(x + y) + np.array([4 * x**3 + 2 * x, 2 * y])
    first = both(psi.compiled.inverse_gradient, theta)
    psi.compiled.inverse_gradient(100 * theta)
    assert np.allclose(first, w, rtol=1e-12)
    assert np.array_equal(both(psi.compiled.inverse_gradient, theta), first)
    assert np.allclose(both(psi.compiled.hessian, w), np.exp(x + y) + np.diag([12 * x**2 + 2, 2]))


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_an_objective_with_data(kind):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(30, 3)), rng.normal(size=3)
    maps, p = fo.Objective("log(1 + exp(dot(x, w)))", data={"x": kind(x)}).compiled, expit(x @ w)
    assert both(maps.value, w) == pytest.approx(np.logaddexp(0, x @ w).mean())
    assert np.allclose(both(maps.gradient, w), p @ x / 30)
    assert np.allclose(both(maps.hessian, w), x.T * (p * (1 - p)) @ x / 30)


@pytest.mark.parametrize("formula", ["-sum(log(w))", "-log(x) - log(y)"])
@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_all_of_a_result_is_nan_outside_the_domain(formula, bad):
    maps = fo.Potential(formula).compiled
    for function in maps[:3]:
        assert np.isnan(both(function, np.array([2.0, bad]))).all()
    assert np.isnan(both(maps.inverse_gradient, np.array([-2.0, -bad]))).all()


def test_a_point_of_the_wrong_shape_raises():
    gradient = fo.Potential("x^2 + y^2").compiled.gradient
    for function, w in [(gradient, np.ones(1)), (gradient, np.ones(3)), (fo.Potential("sum(w^2)").compiled[1], [])]:
        with pytest.raises(ValueError, match="coordinate"):
            function(w)
        with pytest.raises(ValueError, match="wrong length"):
            apply(function, np.array(w))
    with pytest.raises(ValueError, match="1-D"):
        gradient(np.ones((2, 2)))
    with pytest.raises(TypingError, match="1-D"):
        apply(gradient, np.ones((2, 2)))
    assert both(gradient, np.ones(2)).tolist() == [2, 2]


def test_any_real_array_is_read_and_never_written():
    inverse = fo.Potential("sum(w^2)").compiled.inverse_gradient
    for w in np.array([3, 2, 1]), np.arange(6.0)[3:0:-1], np.float32([3, 2, 1]):
        w.flags.writeable = False
        assert both(inverse, w).tolist() == [1.5, 1, 0.5]


def test_a_loop_of_ones_own_comes_back_to_python_only_once(monkeypatch):
    asked, slot = [], CompiledMap._slot
    monkeypatch.setattr(CompiledMap, "_slot", lambda self, d: asked.append(d) or slot(self, d))
    psi, maps = fo.Potential("sum(w*log(w) - w)"), fo.Objective("dot(c, w)", params={"c": [1, 2]}).compiled
    primal = psi.compiled.inverse_gradient

    @numba.njit
    def descend(w):
        for _ in range(100):
            w = primal(psi.compiled.gradient(w) - 0.01 * maps.gradient(w))
        return w

    descend.compile("(float64[::1],)")
    psi = maps = primal = None
    gc.collect()
    assert np.allclose(descend(np.ones(2)), np.exp([-1, -2]))
    assert asked == [2, 2, 2]


def test_threads_do_not_share_scratch_memory():
    inverse = fo.Potential("sum(w^4/4 + exp(w))").compiled.inverse_gradient

    @numba.njit(nogil=True)
    def invert(thetas):
        w = np.empty_like(thetas)
        for k in range(len(w)):
            w[k] = inverse(thetas[k])
        return w

    points = [np.random.default_rng(k).normal(size=(5000, 3 + k % 2)) for k in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert all(map(np.allclose, pool.map(invert, [w**3 + np.exp(w) for w in points]), points))


def test_functions_of_ones_own_work_and_their_errors_are_raised():
    maps = fo.Objective.from_functions(lambda w: 1 / int(w[0]), lambda w: w**3).compiled
    assert np.allclose(both(maps.hessian, np.array([1.0, 2.0])), np.diag([3, 12]))
    with pytest.raises(ZeroDivisionError):
        maps.value([0])
    with pytest.raises(ValueError, match="from_functions"):
        apply(maps.value, np.zeros(1))
    assert both(maps.value, np.array([4.0])) == 0.25


def test_maps_follow_their_model_through_copies_and_pickles():
    psi = fo.Potential("a*x^2", params={"a": 1})
    assert pickle.loads(pickle.dumps(psi.compiled.gradient))([3]) == 6
    assert both(psi.with_params(a=2).compiled.gradient, np.array([3.0])) == 12


SCRIPT = """
import sys, numba, numpy as np, flowopt as fo

value = fo.Potential("a*sum(w^2)", params={"a": float(sys.argv[1])}).compiled.value

@numba.njit
def inner(w):
    return value(w)

@numba.njit(cache=True)
def outer(w):
    return inner(w)

@numba.njit(cache=True, parallel=True)
def in_parallel(rows):
    total = 0.0
    for k in numba.prange(len(rows)):
        total += value(rows[k])
    return total

@numba.njit(cache=True)
def given(function, w):
    return function(w)

w = np.ones(1)
print(outer(w), in_parallel(np.arange(1000.0).reshape(-1, 1)), given(value, w), len(given.stats.cache_hits))
"""


def test_cached_and_parallel_functions_see_the_model_of_their_own_process(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"NUMBA_NUM_THREADS": "3"}
    for hits, a in enumerate([2, 5]):
        done = subprocess.run([sys.executable, script, str(a)], env=environment, capture_output=True, check=True)
        assert [*map(float, done.stdout.split())] == [a, a * sum(k * k for k in range(1000)), a, hits]
