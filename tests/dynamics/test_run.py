from __future__ import annotations

import multiprocessing
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mpmath
import numpy as np
import pytest

import flowopt as fo
from flowopt.dynamics.stepping.binding import Stepping
from flowopt.dynamics.stepping.step import COUNT
from flowopt.kernels.pointers import Floats, call
from flowopt.kernels.routine import Routine, routine

SCHEMES = ["mirror_descent", "natural_gradient"]
ENTROPY = "w*log(w) - w"


@pytest.fixture(scope="module")
def problem():
    return fo.Problem("x*log(x) - log(y)", "(1 - x)^2 + (y - x^2)^2")


def plain_run(scheme, w0, sizes):
    """The definitions, for the problem above."""
    with mpmath.workdps(40):
        points = [[mpmath.mpf(float(coordinate)) for coordinate in w0]]
        for step in sizes:
            x, y = points[-1]
            gx, gy = -2 * (1 - x) - 4 * x * (y - x**2), 2 * (y - x**2)
            if scheme == "mirror_descent":
                points.append([x * mpmath.exp(-step * gx), 1 / (1 / y + step * gy)])
            else:
                points.append([x - step * x * gx, y - step * y**2 * gy])
    return np.array(points, float)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("batch", [(), (1,), (3,), (7, 9), (65,), (131,)])
def test_runs_match_mpmath(problem, scheme, batch):
    random = np.random.default_rng(0)
    w0, step = random.uniform(0.3, 1.2, (*batch, 2)), random.uniform(0.02, 0.1, batch)
    run = fo.run(problem, scheme, w0, step, t=1)
    for index in np.ndindex(batch):
        one = run[index] if batch else run
        sizes = np.append(np.full(int(1 / step[index]), step[index]), 1 % step[index])
        exact = plain_run(scheme, w0[index], sizes)
        np.testing.assert_allclose(one.w, exact, rtol=1e-14)
        np.testing.assert_allclose(one.t, np.append(0, np.cumsum(sizes)), rtol=1e-14)
        np.testing.assert_allclose(one.average, sizes @ exact[:-1], rtol=1e-14)
        np.testing.assert_allclose(one.dual, np.c_[1 + np.log(exact[:, 0]), -1 / exact[:, 1]], atol=1e-14)
        assert (run.w[index][one.length - 1 :] == one.final).all()
        assert (run.t[index][one.length - 1 :] == 1).all()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("step", ["0.1/sqrt(k)", fo.Schedule(0.1 / np.sqrt(np.arange(1, 41)))])
def test_schedules(problem, scheme, step):
    sizes = 0.1 / np.sqrt(np.arange(1, 31))
    run = fo.run(problem, scheme, [[0.5, 1]] * 9, step, steps=30)
    np.testing.assert_allclose(run.w[8], plain_run(scheme, [0.5, 1], sizes), rtol=1e-14)
    np.testing.assert_allclose(run.t[8, 1:], np.cumsum(sizes), rtol=1e-14)
    until = fo.run(problem, scheme, [0.5, 1], step, t=0.2, save="last")
    np.testing.assert_allclose(until.final, plain_run(scheme, [0.5, 1], [*sizes[:2], 0.2 - sum(sizes[:2])])[-1])
    assert until.t.tolist() == [0.2]


@pytest.mark.parametrize(
    ("step", "t", "steps"), [(0.1, 0.3, 3), (0.1, 0.7, 7), (0.1, 0.31, 4), (0.3, 0.1, 1), (1, 0, 0)]
)
@pytest.mark.parametrize("spell", [float, str])
def test_a_horizon_takes_the_steps_that_a_person_would(step, t, steps, spell):
    run = fo.mirror_descent(fo.Problem("w^2/2", "-w"), 0, spell(step), t=t)
    assert (run.steps, run.t[-1], len(run.t)) == (steps, t, steps + 1)
    assert run.final == pytest.approx(t, rel=1e-15)


@pytest.mark.parametrize("steps", [9, 10, 5000])
def test_saving(problem, steps):
    everything, thinned, last = (
        fo.mirror_descent(problem, [0.5, 1], 0.01, steps=steps, save=save) for save in ("all", 3, "last")
    )
    kept = np.append(np.arange(0, steps, 3), steps)
    np.testing.assert_array_equal(thinned.w, everything.w[kept])
    np.testing.assert_array_equal(thinned.t, everything.t[kept])
    np.testing.assert_array_equal(last.w, everything.w[-1:])
    np.testing.assert_array_equal(last.average, everything.average)
    with pytest.raises(ValueError, match="save='all'"):
        thinned([0.01])


def test_points_between_steps():
    problem = fo.Problem(ENTROPY, "w")
    md, ngd = (pickle.loads(pickle.dumps(fo.run(problem, scheme, 1, 0.5, steps=2))) for scheme in SCHEMES)
    np.testing.assert_allclose(md([0.75, 0.2, 1]).ravel(), np.exp([-0.75, -0.2, -1]))
    np.testing.assert_allclose(ngd([0.75, 0.2, 1]).ravel(), [0.375, 0.8, 0.25])
    with pytest.raises(ValueError, match="between 0 and 1"):
        md([2])


def test_integers():
    problem = fo.Problem("-log(w)", "w")
    assert fo.mirror_descent(problem, 2, 0.1, steps=1).final == pytest.approx(5 / 3)
    assert fo.natural_gradient(problem, 2, 0.1, steps=1).final == pytest.approx(1.6)


@pytest.mark.parametrize(
    ("scheme", "potential", "objective", "w0", "step", "status", "good_steps"),
    [
        ("mirror_descent", "-log(w)", "-w", 1, 2, "left_domain", 0),
        ("mirror_descent", "-sqrt(w)", "-w", 1, 2, "left_domain", 0),
        ("natural_gradient", ENTROPY, "w", 1, 2, "left_domain", 0),
        ("natural_gradient", ENTROPY, "w", 1, 1, "left_domain", 0),
        ("mirror_descent", "w^2/2", "log(w)", 2, 1, "left_domain", 2),
        ("mirror_descent", "w^2/2", "w^4/4", 10, 1, "diverged", 5),
        ("natural_gradient", "w^2/2", "w^4/4", 10, 1, "diverged", 5),
        ("mirror_descent", ENTROPY, "-w", 1, 400, "diverged", 1),
        ("natural_gradient", "w^4/4", "w", 0, 1, "singular", 0),
    ],
)
def test_breakdowns(scheme, potential, objective, w0, step, status, good_steps):
    with pytest.warns(fo.RunWarning, match=f"at step {good_steps + 1}.*{status}") as caught:
        run = fo.run(fo.Problem(potential, objective), scheme, w0, step, steps=10)
    assert len(caught) == 1
    assert (run.status, run.ok, run.stopped_at) == (status, False, good_steps * step)
    assert np.isfinite(run.w[: good_steps + 1]).all()
    for lost in (run.w[good_steps + 1 :], run.value[good_steps + 1 :], run.final, run.average):
        assert np.isnan(lost).all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_breakdown_leaves_the_rest_of_the_batch_alone(problem, scheme):
    step = np.tile([0.05, 50.0, 0.1], 30)
    with pytest.warns(fo.RunWarning, match="30 of 90"):
        run = fo.run(problem, scheme, [0.9, 0.1], step, steps=20)
    np.testing.assert_array_equal(run.w[run.ok], fo.run(problem, scheme, [0.9, 0.1], step[step < 1], steps=20).w)


def test_mirror_descent_passes_a_singular_metric():
    assert fo.mirror_descent(fo.Problem("w^4/4", "w"), 0, 1, steps=1).final == pytest.approx(-1)


def test_mirror_descent_rests_at_a_kink():
    run = fo.mirror_descent(fo.Problem("w^2/2 + abs(w)", "w"), 1, 0.5, steps=7)
    np.testing.assert_allclose(run.w.ravel(), [1, 0.5, 0, 0, 0, 0, 0, -0.5])


def test_a_weight_that_underflows_comes_back():
    problem = fo.Problem(ENTROPY, "Piecewise((w, w > 1/2), (-w, True))")
    np.testing.assert_array_equal(fo.mirror_descent(problem, 1, 800, steps=2).w.ravel(), [1, 0, 1])


@pytest.mark.parametrize(("objective", "edge"), [("w", 0), ("-w", 1)])
def test_converging_to_an_edge_is_not_leaving_the_domain(objective, edge):
    run = fo.natural_gradient(fo.Problem("w*log(w) + (1 - w)*log(1 - w)", objective), 0.5, 0.9, steps=1000)
    assert run.ok
    assert run.final == pytest.approx(edge, abs=1e-15)


def test_a_schedule_that_never_arrives():
    with pytest.warns(fo.RunWarning, match="max_steps"):
        run = fo.mirror_descent(fo.Problem("w^2/2", "w"), 0, "1/k^2", t=30)
    assert run.status == "max_steps"
    assert run.stopped_at == pytest.approx(np.pi**2 / 6, abs=1e-5)


def test_implicit_bias():
    problem = fo.Problem("x*log(x) - x + y*log(y) - y", "(x + 2*y - 1)^2/2")
    np.testing.assert_allclose(fo.mirror_descent(problem, [1, 1], 0.1, steps=500).final, [0.5, 0.25])
    np.testing.assert_allclose(fo.natural_gradient(problem, [1, 1], 0.1, steps=500).final, [0.5149903923, 0.2425048039])


@pytest.mark.parametrize("count", [1, 70])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_hessian_given_as_a_metric(scheme, count):
    metric = fo.Metric([["1/x + 1", 1], [1, "1/y^2 + 1"]], domain=(0, None))
    potential = fo.Potential("x*log(x) - log(y) + (x + y)^2/2")
    w0 = np.random.default_rng(0).uniform(0.5, 2, (count, 2))
    by_metric, by_potential = (
        fo.run(fo.Problem(geometry, "(x - 1)^2 + x*y + y^2"), scheme, w0, 0.1, steps=10)
        for geometry in (metric, potential)
    )
    assert metric.is_hessian
    np.testing.assert_allclose(by_metric.w, by_potential.w, rtol=1e-11)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 0}, "positive"),
        ({"step": [0.1, np.nan]}, "positive"),
        ({"step": []}, "empty"),
        ({"step": "1 - k/2"}, "k = 3"),
        ({"step": "1/n"}, "'n'"),
        ({"step": [0.1, 0.2, 0.3]}, r"Schedule.*\[w0\]"),
        ({"step": fo.Schedule([0.1])}, "only 1 step"),
        ({"step": [0.1, 0.2], "w0": np.ones((3, 2))}, "broadcast"),
        ({"t": 1}, "not both"),
        ({"steps": None}, "either"),
        ({"steps": 2.5}, "whole number"),
        ({"steps": 10**19}, "steps is too large"),
        ({"steps": 3, "save": 1e30}, "too large"),
        ({"steps": None, "t": np.inf}, "finite"),
        ({"steps": 10**13}, "save="),
        ({"steps": None, "t": 1, "step": 1e-300}, "save="),
        ({"scheme": "adamant"}, "mirror_descent"),
        ({"w0": [1, -1]}, "y = -1"),
        ({"w0": "1, 2"}, "real number"),
        ({"w0": [1j, 1]}, "real number"),
    ],
)
def test_bad_arguments(problem, options, message):
    with pytest.raises(ValueError, match=message):
        fo.run(problem, **{"scheme": "mirror_descent", "w0": [1, 1], "step": 0.1, "steps": 3, **options})


def test_the_start_is_left_alone(problem):
    w0 = np.array([0.5, 1.0])
    runs = [fo.mirror_descent(problem, w0, 0.1, steps=0), fo.flow(problem, w0, 1)]
    assert w0.tolist() == [0.5, 1]
    w0[:] = 7
    for run in runs:
        np.testing.assert_array_equal(run([0]), [[0.5, 1]])


def batch_ends(problem):
    w0 = np.random.default_rng(0).uniform(0.3, 1.2, (500, 2))
    return fo.mirror_descent(problem, w0, 0.001, steps=3000, save="last").final, fo.flow(problem, w0, 1).final


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forks(problem):
    expected = batch_ends(problem)
    with multiprocessing.get_context("fork").Pool(2) as processes, ThreadPoolExecutor(2) as threads:
        results = [*processes.map_async(batch_ends, [problem] * 2).get(60), *threads.map(batch_ends, [problem] * 2)]
    for result in results:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="needs SIGALRM")
def test_ctrl_c_stops_a_run_that_would_take_days():
    script = """
import flowopt as fo
import signal, numpy as np
signal.signal(signal.SIGALRM, signal.default_int_handler)
problem, w0 = fo.Problem("sum(w^2)/2", "-sum(w)"), np.zeros(10**6)
fo.mirror_descent(problem, w0, 1, steps=9, save="last")
for _ in range(3):  # A worker that outlived its call would write to freed memory.
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        fo.mirror_descent(problem, w0, 1, steps=10**12, save="last")
    except KeyboardInterrupt:
        print("stopped")
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True)
    assert finished.stdout.split() == ["stopped"] * 3


@routine
def counting(n: int, new: Floats, old: Floats, lanes: Floats, shared: Floats, *, advance: Routine, most: Floats):
    most[0] = max(most[0], shared[COUNT])
    call(advance, n, new, old, lanes, shared)


def watch_counts(monkeypatch):
    """For each thread of later runs, the most steps that it took in one call."""
    counts, bind = [], Stepping.bind

    def watched(*arguments):
        counts.append(np.zeros(1))
        stepper = bind(*arguments)
        return stepper._replace(advance=counting(advance=stepper.advance, most=counts[-1]))

    monkeypatch.setattr(Stepping, "bind", watched)
    return counts


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("potential", "objective", "shape"),
    [
        ("x*log(x) - log(y)", "(1 - x)^2 + (y - x^2)^2 - log(3 - x)", (2,)),
        ("x*log(x) - log(y)", "(1 - x)^2 + (y - x^2)^2 - log(3 - x)", (70, 2)),
        ("log(1 + exp(x) + exp(y))", "x^2 + v*theta_x*y^2", (70, 2)),
        ("sum(w*log(w))", "sum((u - v)^4)", (1100,)),
        ("sum(w*log(w))", "sum((u - v)^4)", (9, 3)),
        ("sum(abs(w)^1.5)^(4/3)", "sum((w - v)^2) + sum(w)^2/100", (40,)),
    ],
)
@pytest.mark.filterwarnings("ignore::flowopt.RunWarning")
def test_fused_steps_are_the_same_steps(scheme, potential, objective, shape, monkeypatch):
    counts = watch_counts(monkeypatch)
    problem = fo.Problem(potential, objective, params={"v": 0.5, "theta_x": 2})
    random = np.random.default_rng(0)
    w0, step = random.uniform(0.2, 1, shape), 0.01 * 200 ** random.uniform(0, len(shape) - 1, shape[:-1])
    fused = fo.run(problem, scheme, w0, step, steps=20, save=10)
    # A sum over a vector of any length needs a pass over memory in each step.
    assert (max(map(np.max, counts)) == 10) == ("sum(w)" not in objective)
    single = fo.run(problem, scheme, w0, step, steps=20)
    np.testing.assert_array_equal(fused.status, single.status)
    np.testing.assert_array_equal(fused.stopped_at, single.stopped_at)
    np.testing.assert_allclose(fused.w, single.w[..., ::10, :], rtol=1e-9)
    np.testing.assert_allclose(fused.average, single.average, rtol=1e-9)


@pytest.mark.parametrize("step", [0.1, "0.1/k"])
def test_an_empty_batch(step):
    run = fo.mirror_descent(fo.Problem("w^2/2", "w^2/2"), np.ones((2, 0, 1)), step, t=0.2)
    assert run.final.shape == run.average.shape == (2, 0, 1)
    assert run([0, 0, 0]).shape == (2, 0, 3, 1)


@pytest.mark.parametrize(
    "too_much",
    [
        lambda problem: fo.mirror_descent(problem, 1, "1e-3/k", steps=1e13),
        lambda problem: fo.mirror_descent(problem, np.ones((10**6, 1, 1)), np.full(10**6, 0.1), steps=1, save="last"),
        lambda problem: fo.mirror_descent(problem, np.ones((10**6, 1)), 0.1, steps=1)(np.zeros(10**6)),
    ],
)
def test_what_cannot_fit_is_refused_before_any_work(too_much):
    with pytest.raises(fo.TooLargeError):
        too_much(fo.Problem("w^2/2", "w^2/2"))


def test_a_warm_call_binds_nothing_again_and_keeps_nothing_of_the_last_run(monkeypatch):
    problem, scheme = fo.Problem("x*log(x)", "x^4/4"), fo.schemes.adam()
    first = fo.run(problem, scheme, 2, 0.1, steps=9)
    kept = first.w.copy()
    monkeypatch.setattr("flowopt.kernels.program.Program.bind", None)
    assert fo.run(problem, scheme, 30, 0.5, steps=4).final < 30
    assert (fo.run(problem, scheme, 2, 0.1, steps=9).w == kept).all()
    assert (first.w == kept).all()
