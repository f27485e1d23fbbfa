"""Pictures of fields that are no gradients, and of variables with shapes."""

import numpy as np
import pytest
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose

import flowopt as fo

EUCLIDEAN, ENTROPY = fo.potentials.euclidean(), fo.potentials.entropy()
GAME = fo.Game("x @ A @ y", maximize="y", variables={"x": 2, "y": 2}, params={"A": [[2, -1], [-1, 1]]})
PENNIES = fo.Problem(ENTROPY, GAME, {"x": fo.Simplex(), "y": fo.Simplex()})


def test_two_players_with_two_actions_are_in_the_unit_square(drawn):
    flow = fo.flow(PENNIES, {"x": [0.41, 0.59], "y": [0.4, 0.6]}, 1)
    ax = fo.plot.portrait(PENNIES, flow)
    assert_allclose([ax.get_xlim(), ax.get_ylim()], [[0, 1]] * 2, atol=0.05)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x[0]", "y[0]")
    assert drawn(ax, "level sets of the payoff")
    for line in drawn(ax, "stream lines")[0].get_segments():
        kept = (0.4 * np.log(line) + 0.6 * np.log(1 - line)).sum(axis=1)
        turns = np.ptp(np.unwrap(np.angle((line - 0.4) @ [1, 1j]))) / (2 * np.pi)
        assert np.ptp(kept) < 0.01 and turns < 1.1
    assert fo.plot.objective(PENNIES, flow).get_ylabel() == "payoff"


def test_an_operator_has_no_value_and_its_runs_need_not_descend():
    problem = fo.Problem(EUCLIDEAN, fo.Operator(["x - 50 + y", "y - x + 50"]))
    run = fo.mirror_descent(problem, [0, 0], 0.3, steps=50)
    ax = fo.plot.portrait(problem, run, streams=9)
    assert not any(isinstance(artist, ContourSet) for artist in ax.collections)
    assert ax.viewLim.count_contains(run.w) == len(run.w)
    with pytest.raises(ValueError, match="no value"):
        fo.plot.objective(problem, run)


def test_entries_of_blocks_have_their_names():
    loss = fo.Objective("sum(u^2) + sum(X^2)/2", variables={"u": 2, "X": (2, 2)})
    problem = fo.Problem(EUCLIDEAN, loss)
    flow = fo.flow(problem, {"u": [1, 2], "X": [[3, 4], [5, 6]]}, 1)
    names = ["u[0]", "u[1]", "X[0, 0]", "X[0, 1]", "X[1, 0]", "X[1, 1]"]
    assert list(flow.table()) == ["t", *names, "value"]
    assert [text.get_text() for text in fo.plot.history(problem, flow).texts] == names
    assert [text.get_text() for text in fo.plot.history(problem, flow, only="u").texts] == names[:2]
    assert fo.plot.portrait(problem, flow, pair=("u[1]", "X[0,1]")).get_ylabel() == "X[0, 1]"
    swapped = fo.Problem(EUCLIDEAN, fo.Objective("sum(u^2) + sum(X^2)", variables={"X": (2, 2), "u": 2}))
    with pytest.raises(ValueError, match="cannot mix variables"):
        fo.plot.history(swapped, flow)


def test_density_matrices_of_size_two_fill_a_disc(drawn):
    problem = fo.Problem(fo.potentials.von_neumann(2), "X[0, 1]", fo.Affine(np.eye(2).ravel(), 1))
    ax = fo.plot.portrait(problem, streams=0)
    edge = np.vstack(drawn(ax, "edge of the domain")[0].get_segments())
    assert_allclose(np.hypot(*(edge - [0.5, 0]).T), 0.5, atol=1e-4)


def test_a_cloud_of_langevin_chains_needs_no_data(drawn):
    problem = fo.Problem(EUCLIDEAN, "x^2/2 + 2*y^2")
    ax = fo.plot.cloud(problem, [3, 3], 0.01, [8], schemes="langevin", repeats=2000, seed=0)
    assert_allclose(drawn(ax, "langevin, 2,000 runs")[0].get_xydata().var(axis=0), [1, 1 / 4], rtol=0.12)
