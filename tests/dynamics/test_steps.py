import math

import numpy as np
import pytest

import flowopt as fo

PROBLEM = fo.Problem("w^2/2", "w^2/2")


@pytest.mark.parametrize(
    "options",
    [
        {"step": 1e-20, "t": 1},
        {"step": [0.1, 5e-324], "t": 1e300},
        {"step": 1e-13, "t": 1, "max_steps": 10**18},
        {"step": 0.1, "steps": 10**18},
        {"step": "1/k", "steps": 2e12},
    ],
)
def test_an_endless_run_is_refused(options):
    with pytest.raises(ValueError, match=r"steps, and the limit is 1e\+12"):
        fo.mirror_descent(PROBLEM, 1.0, save="last", **options)


def test_endless_batches_and_studies_are_refused():
    with pytest.raises(ValueError, match=r"in all, and the limit is 1e\+15"):
        fo.mirror_descent(PROBLEM, np.ones((10_000, 1)), 0.1, steps=10**12, save="last")
    with pytest.raises(ValueError, match="the limit is"):
        fo.bifurcation(PROBLEM, "mirror_descent", 1.0, [0.5, 1.0], steps=10**15)
    with pytest.raises(ValueError, match="at most"):
        fo.compare(PROBLEM, 1.0, 1, step=[0.1, 1e-20])


def test_a_run_that_is_cut_short_may_aim_at_any_time():
    with pytest.warns(fo.RunWarning):
        run = fo.mirror_descent(PROBLEM, 1.0, 1e-20, t=1, max_steps=10, save="last")
    assert (run.status, run.stopped_at) == ("max_steps", pytest.approx(1e-19, abs=0, rel=0.11))


@pytest.mark.parametrize(
    "sizes", [np.full(100_000, 0.3), 10 ** np.random.default_rng(0).uniform(-9, 0, 150_000)], ids=["equal", "random"]
)
def test_the_times_of_a_schedule_are_correctly_rounded_sums(sizes):
    run = fo.mirror_descent(PROBLEM, 1.0, fo.Schedule(sizes), t=math.fsum(sizes))
    assert run.t.shape == (len(sizes) + 1,)
    assert run.t[::9973].tolist() == [math.fsum(sizes[:k]) for k in range(0, len(sizes), 9973)]
