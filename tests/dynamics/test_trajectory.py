import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import flowopt as fo

BOWL = fo.Problem("x^2/2 + y^2/2", "x^2/2 + y^2")
RATES = np.array([1, 2])
TIMES = 0.1 * np.arange(6)
DESCENT = (1 - 0.1 * RATES) ** np.arange(6)[:, None]


def copied(run):
    return pickle.loads(pickle.dumps(run))


def legend(picture, *runs, **options):
    ax = picture(BOWL, *runs, ax=Figure().add_subplot(), **options)
    return {line.get_label(): line for line in ax.lines}


def test_a_table_has_a_row_for_each_point_and_no_padding():
    table = fo.mirror_descent(BOWL, [1, 1], [0.1, 0.25], t=0.5).table()
    assert list(table) == ["run", "t", "x", "y", "value"]
    assert table["run"].tolist() == [0] * 6 + [1] * 3
    assert_allclose(table[["t", "x", "y"]][:6], np.column_stack([TIMES, DESCENT]))
    assert_allclose(table["value"], table["x"] ** 2 / 2 + table["y"] ** 2)


@pytest.mark.parametrize(
    ("objective", "columns"),
    [
        (fo.Objective("sum(w^2)"), ["w[0]", "w[1]"]),
        (fo.Objective("t^2 + t_^2"), ["t__", "t_"]),
        (fo.Objective("sum((w - a)^2)", params={"a": pd.Series({"age": 1, "value": 2})}), ["age", "value_"]),
    ],
)
def test_each_column_has_a_name_of_its_own(objective, columns):
    assert list(fo.flow(fo.Problem("sum(w^2)/2", objective), [1, 2], 1).table()) == ["t", *columns, "value"]


@pytest.mark.parametrize(
    "make",
    [
        lambda **name: fo.flow(BOWL, [[1, 1], [2, 1]], 1, **name),
        lambda **name: fo.natural_gradient(BOWL, [1, 1], [0.1, 0.2], t=1, **name),
        lambda **name: fo.modified_flow(BOWL, "mirror_descent", [1, 1], 1, step=[0.1, 0.2], **name),
        lambda **name: fo.Trajectory.from_arrays(BOWL, TIMES, [DESCENT, 2 * DESCENT], **name),
    ],
)
def test_a_name_lasts_and_is_the_label_as_it_was_typed(make):
    run = copied(make(name=r"$\eta_1$ my_flow"))[1]
    assert run.name == copied(run).name == r"$\eta_1$ my_flow"
    assert_array_equal(run([0.25]), make()[1]([0.25]))
    assert run.name in legend(fo.plot.portrait, run, streams=0)
    with pytest.raises(ValueError, match="name must be some text"):
        make(name=3)


def test_named_runs_of_one_scheme_differ_in_colour():
    runs = [fo.mirror_descent(BOWL, [1, 1], 0.1, t=1, name=name) for name in ("a", "b", None)]
    lines = legend(fo.plot.objective, *runs)
    assert len({lines[label].get_color() for label in ("a", "b", "mirror descent, step 0.1")}) == 3


@pytest.mark.parametrize("delay", [0, 3])
def test_a_path_from_arrays_is_measured_against_the_flow_from_its_start(delay):
    points = pd.DataFrame(DESCENT, columns=["x", "y"])[["y", "x"]]
    run = fo.Trajectory.from_arrays(BOWL, TIMES + delay, points, name="mine")
    distances = legend(fo.plot.distance, run, log=False)["mine"].get_ydata()
    assert_allclose(distances, np.linalg.norm(DESCENT - np.exp(-RATES * TIMES[:, None]), axis=1), atol=1e-10)
    assert_allclose(run([delay + 0.05]), [[0.95, 0.9]])
    assert_allclose(run.average, DESCENT[:-1].mean(axis=0))
    assert np.isnan(run(0)).all() == bool(delay)


def test_a_path_that_overflows_has_diverged_and_keeps_its_own_copy():
    points = np.array([[1, 1], [2, 2], [np.inf, 3], [4, 4]])
    run = fo.Trajectory.from_arrays(BOWL, range(4), points)
    points[0] = 7
    assert (run.status, run.steps, run.stopped_at) == ("diverged", 1, 1)
    assert_array_equal(run.w[:, 1], [1, 2, np.nan, np.nan])
    assert "path diverged" in legend(fo.plot.portrait, run, streams=0)


def test_a_start_in_float32_is_on_the_simplex():
    problem = fo.Problem(fo.potentials.entropy(), "x + 2*y + 3*z", fo.Simplex())
    run = fo.Trajectory.from_arrays(problem, [0, 1], np.float32([[0.1, 0.2, 0.7], [0.3, 0.3, 0.4]]))
    weights = np.array([0.1, 0.2, 0.7]) * np.exp([-1, -2, -3])
    distance = fo.plot.distance(problem, run, ax=Figure().add_subplot()).lines[0].get_ydata()[-1]
    assert distance == pytest.approx(np.linalg.norm(weights / weights.sum() - [0.3, 0.3, 0.4]), rel=1e-5)


@pytest.mark.parametrize(
    ("t", "w", "message"),
    [
        (TIMES[1:], DESCENT, r"t has shape \(5,\) and w \(6, 2\)"),
        (TIMES, DESCENT.T, "a point has 2 coordinates"),
        (TIMES[::-1], DESCENT, "increasing order"),
        (0, [1, 1], "t has shape"),
        ([], np.empty((0, 2)), "t has shape"),
        ([0], [[np.nan, 1]], "start of w"),
    ],
)
def test_arrays_that_are_no_path_are_refused(t, w, message):
    with pytest.raises(ValueError, match=message):
        fo.Trajectory.from_arrays(BOWL, t, w)
