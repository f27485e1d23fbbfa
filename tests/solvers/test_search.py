"""The line search, on slopes whose zero is known."""

import inspect
import math

import pytest

from flowopt.solvers.search import HUGE, TRIALS, line_search


def searched(slope, tolerance=0.0, loose=0.0):
    length, short, long = 1.0, 0.0, math.inf
    for _ in range(TRIALS):
        is_done, length, short, long = inspect.unwrap(line_search)(
            length, slope(length), short, long, tolerance, loose, math.nan
        )
        if is_done:
            return length
    raise AssertionError("The search did not end.")


@pytest.mark.parametrize("kink", [1e-320, 1e-200, 1e-9, 0.7, 1, 3, 1e9, 1e300])
@pytest.mark.parametrize("beyond", [1.0, math.inf, math.nan])
def test_it_closes_on_a_kink_or_an_edge_anywhere_in_the_floats(kink, beyond):
    def slope(length):
        return -1.0 if length <= kink else beyond

    assert searched(slope) == kink
    assert kink / 2 <= searched(slope, loose=1) <= kink


@pytest.mark.parametrize("least", [1e-100, 0.01, 1, 50, 1e100])
def test_the_strong_wolfe_condition_ends_it(least):
    assert searched(lambda length: length / least - 1, tolerance=0.3) == pytest.approx(least, rel=0.3, abs=0)


def test_a_ray_that_only_falls_and_one_that_only_rises():
    assert (searched(lambda _: -1.0), searched(lambda _: 1.0)) == (HUGE, 0)
