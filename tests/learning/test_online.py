"""The online rules against their definitions, written out in NumPy."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import sparse
from scipy.special import softmax

import flowopt as fo
from flowopt.learning import NoMinimizerError, erm, online

EUCLID, ENTROPY = fo.potentials.euclidean(), fo.potentials.entropy()
RULES = ["ftl", "btl", "ftrl", "linearized_ftrl", "mirror_descent"]

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(30, 3)), RNG.normal(size=30)
STEPS = 0.3 / np.sqrt(np.arange(1, 31))


def linear(z, psi=EUCLID, constraint=None):
    return fo.Problem(psi, fo.Objective("dot(z, w)", data={"z": np.reshape(z, (len(z), -1))}), constraint)


def fitting(loss="(dot(x, w) - y)^2/2", x=X, constraint=None):
    return fo.Problem(EUCLID, fo.Objective(loss, data={"x": x, "y": Y}), constraint)


def test_md_and_ftrl_part_at_an_inequality():
    problem = linear([-2, 1, 0], constraint=fo.Box(-1, 1))
    assert online(problem, "mirror_descent", 1).w.ravel().tolist() == [0, 1, 0]
    for rule in ("ftrl", "linearized_ftrl"):
        assert online(problem, rule, 1).w.ravel().tolist() == [0, 1, 1]


def test_ftl_stays_constant_where_ftrl_falls():
    regrets = []
    for m in (100, 10_000):
        problem = linear(np.r_[0.5, np.resize([-1, 1], m - 1)], constraint=fo.Box(-1, 1))
        assert online(problem, "ftl").regret == pytest.approx(1, abs=0.01)
        regrets.append(online(problem, "ftrl", m**-0.5).regret)
    assert 0 < regrets[1] < regrets[0] / 8


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_array])
def test_leaders_of_squared_losses(as_matrix):
    problem = fitting(x=as_matrix(X))
    leaders = np.array([np.linalg.pinv(X[:k]) @ Y[:k] for k in range(31)])
    np.testing.assert_allclose(online(problem, "ftl").w, leaders[:-1], atol=1e-9)
    np.testing.assert_allclose(online(problem, "btl").w, leaders[1:], atol=1e-9)
    ridge = [np.linalg.solve(X[:k].T @ X[:k] + np.eye(3) / STEPS[k], Y[:k] @ X[:k]) for k in range(30)]
    np.testing.assert_allclose(online(problem, "ftrl", "0.3/sqrt(k)").w, ridge, atol=1e-10)


def test_ftl_of_absolute_losses_is_the_median_closest_to_zero():
    problem = fo.Problem("w^2/2", fo.Objective("abs(w - y)", data={"y": Y}))
    middles = [np.sort(Y[:k])[[(k - 1) // 2, k // 2]] for k in range(1, 30)]
    expected = [0, *(np.clip(0, *middle) for middle in middles)]
    np.testing.assert_allclose(online(problem, "ftl").w.ravel(), expected, atol=1e-9)


def test_warm_starts_change_nothing():
    problem = fitting("max(0, 1 - y*dot(x, w))", constraint=fo.Ball(1))
    played = online(problem, "ftrl", 2).w
    for k in range(1, 30, 4):
        earlier = fo.Problem(EUCLID, problem.objective.on_rows(slice(k)), fo.Ball(1))
        np.testing.assert_allclose(played[k], erm(earlier, 1 / (2 * k)), atol=1e-8)


def test_first_order_rules_with_a_schedule_in_a_box_that_leaves_out_the_origin():
    problem, low, high = fitting(constraint=fo.Box(0.05, 0.3)), 0.05, 0.3
    lazy, greedy, total = [np.full(3, low)], [np.full(3, low)], np.zeros(3)
    for k in range(29):
        total += (X[k] @ lazy[k] - Y[k]) * X[k]
        lazy.append(np.clip(-STEPS[k + 1] * total, low, high))
        greedy.append(np.clip(greedy[k] - STEPS[k] * (X[k] @ greedy[k] - Y[k]) * X[k], low, high))
    np.testing.assert_allclose(online(problem, "linearized_ftrl", fo.Schedule(STEPS)).w, lazy, atol=1e-14)
    np.testing.assert_allclose(online(problem, "mirror_descent", "0.3/sqrt(k)").w, greedy, atol=1e-14)


@pytest.mark.parametrize("rule", RULES[2:])
def test_experts_get_exponential_weights(rule):
    play = online(linear(X, ENTROPY, fo.Simplex()), rule, 0.5)
    expected = softmax(-0.5 * (X.cumsum(axis=0) - X), axis=1)
    np.testing.assert_allclose(play.w, expected, rtol=1e-12)
    np.testing.assert_allclose(play.average, expected.mean(axis=0))
    np.testing.assert_allclose(play.losses, (X * expected).sum(axis=1))
    behind = play.losses - X[:, X.sum(axis=0).argmin()]
    np.testing.assert_allclose(play.regrets, behind.cumsum() / np.arange(1, 31), atol=1e-10)
    assert type(play.regret) is float
    assert play.regret == play.regrets[-1]


def test_psi_breaks_the_ties_of_linear_leaders():
    prior = fo.Potential("sum(w*log(w/q) - w)", params={"q": [1, 3, 4]})
    losses = [[0.1, 0.3, 1], [0.2, 0, 0], [1, 0, 0]]
    expected = [[1 / 8, 3 / 8, 1 / 2], [1, 0, 0], [1 / 4, 3 / 4, 0]]
    np.testing.assert_allclose(online(linear(losses, prior, fo.Simplex()), "ftl").w, expected, atol=1e-9)


def test_points_are_played_even_if_no_fixed_point_is_best():
    play = online(linear(X), "ftrl", 0.5)
    np.testing.assert_allclose(play.w, -0.5 * (X.cumsum(axis=0) - X), atol=1e-14)
    with pytest.raises(NoMinimizerError, match="best fixed point"):
        play.regret  # noqa: B018
    assert "no best fixed point" in repr(play)
    assert play.regrets_against([0, 0, 0])[-1] == pytest.approx(play.losses.mean())
    with pytest.raises(NoMinimizerError, match="after round 1"):
        online(linear(X), "ftl")


def test_a_breakdown_warns():
    problem = linear([-1, -1, -1, 0], fo.potentials.burg(), fo.Box(0, np.inf))
    with pytest.raises(NoMinimizerError, match="psi has none"):
        online(problem, "mirror_descent", 1)
    with pytest.warns(fo.RunWarning, match="diverged"):
        play = online(fitting(), "linearized_ftrl", 1e40)
    assert np.isnan(play.w[-1]).all()


@pytest.mark.parametrize("rule", RULES)
def test_one_round(rule):
    play = online(linear([2], constraint=fo.Box(-1, 1)), rule, 1)
    assert play.regret == pytest.approx(0 if rule == "btl" else 2)


@pytest.mark.parametrize(
    ("rule", "step", "message"),
    [
        ("sgd", 1, "Choose from"),
        ("ftrl", None, "needs a step"),
        ("ftrl", -1, "positive"),
        ("ftrl", STEPS, "Schedule"),
        ("mirror_descent", fo.Schedule([1, 1]), "only 2 steps"),
    ],
)
def test_bad_arguments(rule, step, message):
    with pytest.raises(ValueError, match=message):
        online(fitting(), rule, step)


def test_rules_share_a_picture():
    ax, problem = Figure().subplots(), linear(X, ENTROPY, fo.Simplex())
    for rule in RULES:
        play = online(problem, rule, 0.5)
        assert play.plot(ax=ax) is ax
        np.testing.assert_array_equal(ax.lines[-1].get_ydata(), play.regrets)
        assert f"{play.regret:.4g}" in repr(play)
    assert len({line.get_color() for line in ax.lines[1:]}) == len(ax.get_legend().get_texts()) == 5


def test_the_leader_of_routing_is_the_shortest_path():
    junctions = np.array([[1, 1, 0, 0, 0], [-1, 0, 1, 1, 0], [0, -1, -1, 0, 1]])
    paths = np.array([[1, 0, 0, 1, 0], [1, 0, 1, 0, 1], [0, 1, 0, 0, 1]])
    delays = np.random.default_rng(1).exponential([1, 2, 1, 2, 1], (40, 5))
    shortest = paths[(delays.cumsum(axis=0) @ paths.T).argmin(axis=1)]
    assert len(np.unique(shortest, axis=0)) > 1
    for psi in (EUCLID, ENTROPY):
        play = online(linear(delays, psi, [fo.Affine(junctions, [1, 0, 0]), fo.Box(0, 1)]), "btl")
        np.testing.assert_allclose(play.w, shortest, atol=1e-9)
