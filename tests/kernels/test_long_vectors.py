"""One long run: shared among threads, in place, and without the sum for its average."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import flowopt as fo
from flowopt.kernels import team
from flowopt.potentials import entropy, euclidean, p_norm

D = team.SHORTEST_SHARED + 3 * team.CHUNK + 13
W0, GOAL = np.random.default_rng(0).dirichlet(np.full(D, 5.0), 2)
LOSS = fo.Objective("sum((w - c)^2)/2", params={"c": GOAL})


def p_map(p, x):
    return np.sign(x) * np.abs(x) ** (p - 1) * np.linalg.norm(x, p) ** (2 - p)


GEOMETRIES = {
    "Euclid": (euclidean(), None, np.asarray, np.asarray),
    "entropy": (entropy(), None, np.log, np.exp),
    "simplex": (entropy(), fo.Simplex(), np.log, softmax),
    "p = 1.5": (p_norm(1.5), None, lambda w: 2 * p_map(1.5, w), lambda theta: p_map(3, theta) / 2),
    "p = 1.25": (p_norm(1.25), None, lambda w: 4 * p_map(1.25, w), lambda theta: p_map(5, theta) / 4),
}


def with_threads(monkeypatch, count):
    monkeypatch.setattr("flowopt.kernels.program.thread_count", lambda: count)


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("scheme", ["mirror_descent", "heavy_ball"])
def test_a_long_run_matches_numpy_on_any_count_of_threads(name, scheme, monkeypatch):
    psi, constraint, to_dual, to_primal = GEOMETRIES[name]
    w, theta, v, total = W0, to_dual(W0), 0, 0
    for _ in range(7):
        v, total = 0.9 * (scheme == "heavy_ball") * v - 0.3 * (w - GOAL), total + w / 7
        w = to_primal(theta := theta + v)
    runs = []
    for count in (1, 2, 5):
        with_threads(monkeypatch, count)
        runs.append(fo.run(fo.Problem(psi, LOSS, constraint), scheme, W0, 0.3, steps=7, save="last"))
        assert_array_equal(runs[-1].final, runs[0].final)
    assert_allclose(runs[0].final, w, rtol=1e-11, atol=1e-19)
    assert runs[0]._record.average is None
    for run in (pickle.loads(pickle.dumps(runs[1])), runs[0]):
        assert_allclose(run.average, total, rtol=1e-11, atol=1e-19)


def test_helpers_are_started_and_callers_may_come_together(monkeypatch):
    with_threads(monkeypatch, 3)
    points = W0 * np.arange(1, 41)[:, None]
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(LOSS, points)), ((points - GOAL) ** 2).sum(axis=1) / 2, rtol=1e-13)
    assert sum(thread.name == "flowopt helper" for thread in threading.enumerate()) >= 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_needs_none_of_its_parent_s_helpers(monkeypatch):
    with_threads(monkeypatch, 2)
    value = LOSS.compiled.value(W0)
    if not (child := os.fork()):
        os._exit(int(not LOSS.compiled.value(W0) == LOSS(W0) == value))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("place", [0, team.CHUNK, D - 1])
def test_a_breakdown_in_any_chunk_ends_the_run_at_its_step(place):
    slope = np.where(np.arange(D) == place, -100.0, 0)
    problem = fo.Problem(entropy(), "dot(c, w)", params={"c": slope})
    with pytest.warns(fo.RunWarning):
        run = fo.mirror_descent(problem, np.ones(D), 1, steps=20, save="last")
    assert (run.status, run.steps) == ("diverged", 7)
    assert np.isnan(run.average).all()


def test_a_point_that_overflows_and_comes_back_is_still_a_breakdown():
    scheme = fo.Scheme("theta = theta + step*where(k < 2, 800, -800)")
    with pytest.warns(fo.RunWarning):
        run = fo.run(fo.Problem(entropy(), "sum(w)"), scheme, np.ones(D), 1, steps=2, save="last")
    assert (run.status, run.steps) == ("diverged", 0)
