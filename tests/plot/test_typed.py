import pickle

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from scipy.special import j1

import flowopt as fo

BOWL = fo.Problem("x^2/2 + y^2/2", "x^2/2 + y^2/2")
START = np.array([1.0, 2.0])
HEAVY = fo.schemes.heavy_ball(0.5)  # Its limit on the bowl is START*exp(-2t).
DAMPED = fo.Dynamics("theta' = v; v' = -3/t*v - grad(w)", state={"v": 0}, name="damped")
FISTA = fo.Scheme("y = w + (k - 1)/(k + 2)*(w - b); b = w; w = y - step^2*grad(y)", state={"b": "w"}, name="fista")


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_distances_are_to_each_schemes_own_limit(drawn):
    heavy, md = (fo.run(BOWL, scheme, START, 0.1, t=1) for scheme in (HEAVY, "mirror_descent"))
    modified = fo.modified_flow(BOWL, HEAVY, START, 1, step=0.01)
    limit = fo.flow(BOWL, START, 1, dynamics=HEAVY.dynamics())
    ax = fo.plot.distance(BOWL, pickle.loads(pickle.dumps(heavy)), md, modified, limit, log=False)
    for label, run, rate in ("heavy ball", heavy, 2), ("mirror descent", md, 1), ("modified", modified, 2):
        (line,) = drawn(ax, label)
        t, distance = line.get_data()
        assert np.allclose(distance, np.linalg.norm(run(t) - np.outer(np.exp(-rate * t), START), axis=1), atol=1e-9)
    assert "its own flow" in ax.get_ylabel()


def test_a_distance_that_ends_with_its_flow_says_so(drawn):
    problem = fo.Problem("-log(w)", "-w")  # The flow from w0 blows up at t = 1/w0.
    runs = fo.natural_gradient(problem, [[1.1], [0.1]], 0.25, t=1.5)
    assert runs.ok.all()
    (cross,) = drawn(fo.plot.distance(problem, runs), "the flow diverged")
    assert cross.get_xdata().tolist() == [0.75]
    assert not drawn(fo.plot.distance(problem, runs[1]), "the flow")


def test_a_scheme_with_no_limit_is_never_given_the_gradient_flow(drawn):
    run = fo.run(BOWL, FISTA, START, 0.1, t=2)
    with pytest.raises(ValueError, match="dynamics="):
        fo.plot.distance(BOWL, run)
    with pytest.raises(ValueError, match="dynamics="):
        fo.plot.closer(BOWL, 0.1, 1, schemes=[FISTA, HEAVY])
    assert not any("flow" in label for label in labels(fo.plot.step(BOWL, START, 0.1, schemes=FISTA)))
    distance = drawn(fo.plot.distance(BOWL, run, dynamics=DAMPED), "fista")[0].get_ydata()
    assert distance[-1] == pytest.approx(np.linalg.norm(run.final - START * j1(2)))


def test_one_step_misses_its_own_flow():
    ax = fo.plot.step(BOWL, START, 0.1, schemes=[HEAVY, fo.schemes.nesterov(0.5), "mirror_descent"])
    assert f"nesterov, off by {(0.9 - np.exp(-0.2)) * 5**0.5:.2g}" in labels(ax)
    assert f"mirror descent, off by {(np.exp(-0.1) - 0.9) * 5**0.5:.2g}" in labels(ax)
    assert {"gradient flow", "heavy ball and nesterov flow"} <= {*labels(ax)}


@pytest.mark.parametrize(("dynamics", "rates"), [(None, (2, 1)), (fo.Dynamics("w' = -3*w"), (3, 3))])
def test_the_map_of_closer_starts_uses_the_right_flows(dynamics, rates):
    schemes = [HEAVY, "mirror_descent"]
    ax = fo.plot.closer(BOWL, 0.1, 1, schemes=schemes, dynamics=dynamics, resolution=2, window=[(1, 2), (1, 2)])
    runs = [fo.run(BOWL, scheme, START, 0.1, t=1) for scheme in schemes]
    first, second = (np.abs(run.w[:, 0] - np.exp(-rate * run.t)).max() for run, rate in zip(runs, rates, strict=True))
    assert np.allclose(ax.collections[0].get_array(), first / second)


def test_namesakes_and_many_rules_are_told_apart(drawn):
    schemes = [HEAVY, fo.schemes.heavy_ball(0.7), *(fo.Scheme(f"w = w - {k}*step*grad(w)") for k in range(1, 9))]
    runs = [fo.run(BOWL, scheme, START, 0.05, t=1) for scheme in schemes]
    flows = [fo.flow(BOWL, START, 1, dynamics=one) for one in (None, DAMPED, fo.Dynamics("w' = -w^3"))]
    ax = fo.plot.portrait(BOWL, *flows, *runs, streams=4)
    names = ["gradient flow", "damped", "flow", "heavy ball (beta = 0.5)", "heavy ball (beta = 0.7)"]
    lines = [line for name in [*names, "scheme ("] for line in drawn(ax, name)]
    assert len({line.get_color() for line in lines}) == len({line.get_label() for line in lines}) == 13
    assert [line.get_marker() == "None" for line in lines] == [True] * 3 + [False] * 10
    assert "stream lines of the gradient flow" in labels(ax)


def test_modified_flows_have_their_schemes_colours_and_limits(drawn):
    ax = fo.plot.modified(BOWL, START, 0.02, 1, schemes=[HEAVY, fo.schemes.heavy_ball(0.2)])
    for beta in 0.5, 0.2:
        (iterates,), (modified,), (limit,) = (
            drawn(ax, f"{name} (beta = {beta})")
            for name in ("heavy ball", "modified flow of heavy ball", "heavy ball flow")
        )
        assert iterates.get_color() == modified.get_color() != limit.get_color()
        assert np.allclose(limit.get_xydata()[-1], START * np.exp(-1 / (1 - beta)))
    assert all(np.allclose(mark.get_xydata(), START) for mark in drawn(ax, "start"))


def test_the_limits_of_namesakes_have_their_own_colours(drawn):
    ax = fo.plot.step(BOWL, START, 0.1, schemes=[fo.Scheme(f"w = w - {k}*step*w") for k in (2, 3)])
    for k in 1, 2:
        (scheme,), (limit,) = drawn(ax, f"scheme ({k})"), drawn(ax, f"scheme flow ({k})")
        assert np.allclose(to_rgb(limit.get_color()), 0.55 * np.array(to_rgb(scheme.get_color())), atol=0.01)


@pytest.mark.parametrize("scheme", [HEAVY, FISTA])
def test_clouds_keep_their_memory_and_get_no_other_schemes_prediction(scheme, drawn):
    problem = fo.Problem("sum(w^2)/2", fo.Objective("sum((w - a)^2)/2", data={"a": [[0.1, 0], [-0.1, 0]]}))
    ax = fo.plot.cloud(problem, START, 0.1, [0.5, 1], schemes=scheme, repeats=5, seed=0)
    # The second coordinate sees no noise.
    heights = drawn(ax, f"{fo.plot.look(scheme)['label']}, 5 runs")[0].get_ydata()
    assert np.allclose(heights, fo.run(BOWL, scheme, START, 0.1, t=1).w[[5, 10], 1].repeat(5))
    assert not drawn(ax, "predicted")


def test_the_explorer_moves_the_schemes_own_flow():
    explorer = fo.plot.explore(BOWL, START, 0.1, 1, schemes=HEAVY)
    explorer.sliders["x"].value = 0.5
    assert np.allclose(explorer.trajectories[0].final, np.array([0.5, 2]) * np.exp(-2))


def test_a_study_ranks_only_schemes_that_share_a_flow():
    schemes = ["mirror_descent", HEAVY, "optimistic", fo.schemes.nesterov(0.5), fo.Scheme("w = w - 3*step*w")]
    study = fo.compare(BOWL, START, 1, schemes=schemes, step=[0.02, 0.01, 0.005])
    rankings = [line for line in str(study).splitlines() if line.startswith("At step")]
    ranked = [{name for name in study.error if name in line} for line in rankings]
    assert ranked == [{"mirror_descent", "optimistic"}, {"heavy_ball", "nesterov"}]
    assert "Against the flow theta' = -grad(w)/(1 - beta) (beta = 0.5)" in str(study)
    assert "its own flow" in study.plot(predicted=False).get_ylabel()
    assert len({line.get_color() for line in study.plot("gradients").lines}) == 5
