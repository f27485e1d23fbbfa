"""What the integrators assume of SciPy."""

import gc
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import integrate
from scipy.optimize import nnls

import flowopt as fo


@pytest.mark.parametrize("name", ["RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA"])
def test_solvers_follow_changes_to_their_atol(name):
    counts = []
    for later in 1e-3, 1e-9:
        atol = np.full(1, 1e-3)
        solver, count = getattr(integrate, name)(lambda t, y: np.cos(t) + 0 * y, 0, [0.0], 9, atol=atol, rtol=1e-13), 0
        atol[:] = later
        while solver.status == "running":
            solver.step()
            count += 1
        counts.append(count)
    assert counts[1] > 1.5 * counts[0]


@pytest.mark.parametrize(("d", "constraint"), [(60, fo.Box(0, np.inf)), (150, None)])
def test_lsoda_leaves_no_work_arrays_behind(d, constraint):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2 * d, d)) / np.sqrt(d), rng.normal(size=2 * d)
    objective = fo.Objective("sum((X @ w - y)^2)/2", params={"X": X, "y": y})
    problem = fo.Problem(fo.potentials.euclidean(), objective, constraint)
    solution = nnls(X, y)[0] if constraint else np.linalg.lstsq(X, y)[0]
    np.testing.assert_allclose(fo.flow(problem, np.ones(d), 300, method="LSODA").final, solution, atol=1e-7)
    tracemalloc.start()
    fo.flow(problem, np.ones(d), 1, method="LSODA", save="last")
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 8 * d * d


@pytest.mark.parametrize("method", ["auto", "LSODA", "RK45"])
def test_a_gradient_may_run_flows_on_other_threads(method):
    inner, filters = fo.Problem("w^2/2", "w^2/2"), warnings.filters.copy()
    with ThreadPoolExecutor(2) as pool:

        def gradient(w):
            return sum(pool.map(lambda part: fo.flow(inner, part, 1, save="last").final, [w / 4, 3 * w / 4]))

        flow = fo.flow(
            fo.Problem("w^2/2", fo.Objective.from_functions(np.sum, gradient)), 1, 1, method=method, rtol=1e-6
        )
    assert flow.final == pytest.approx(np.exp(-np.exp(-1)), rel=1e-6)
    assert warnings.filters == filters


NESTED = """
import numpy as np, flowopt as fo
from scipy.integrate import odeint, solve_ivp

rates = np.array([1e5, 1.0])
def inner(w):
    odeint(lambda y, t: -y, [1.0, 2.0, 3.0], [0, 1])
    return w
for gradient, hessian in [
    (lambda w: rates * w, lambda w: inner(np.diag(rates))),
    (lambda w: rates * (inner(w) if w[1] < 0.5 else w), lambda w: np.diag(rates)),
]:
    for method in "auto", "LSODA":
        problem = fo.Problem("sum(w^2)/2", fo.Objective.from_functions(np.sum, gradient, hessian))
        np.testing.assert_allclose(fo.flow(problem, [1, 1], 1, method=method).final, np.exp(-rates), atol=1e-9)
"""


def test_a_users_functions_may_call_odeint():
    # In a process of its own, since the fault was a crash.
    assert subprocess.run([sys.executable, "-c", NESTED], capture_output=True, text=True).stderr == ""
