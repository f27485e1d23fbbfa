"""Each guarantee holds, on an instance hard enough to come within a factor of ten of it."""

import numpy as np
import pytest

import flowopt as fo
from flowopt.learning import bounds, erm, online, stability

EUCLID, ENTROPY = fo.potentials.euclidean(), fo.potentials.entropy()
LINEAR, SQUARED = "dot(z, w)", "(dot(x, w) - y)^2/2"
M, UNIT = 100, {"radius": 1, "lipschitz": 1}
# Coins this slightly biased are hard to tell from fair ones in M tosses.
BIAS = M**-0.5


def linear(z, psi=EUCLID, constraint=None):
    return fo.Problem(psi, fo.Objective(LINEAR, data={"z": z}), constraint)


def coins(rng, count):
    """Losses z*w on [-1, 1], whose risk is -BIAS*w, so that the excess of w is BIAS*(1 - w)."""
    return np.where(rng.random((count, 1)) < (1 + BIAS) / 2, -1.0, 1.0)


def population():
    """Rows to be drawn from, with exactly the risk of `coins`."""
    return np.where(np.arange(2 * M) < M * (1 + BIAS), -1.0, 1.0)[:, None]


def is_tight(measured, bound):
    return bound / 10 < measured <= bound


def mean_excess(learn, trials=60):
    rng = np.random.default_rng(0)
    return np.mean([BIAS * (1 - learn(linear(coins(rng, M), constraint=fo.Ball(1)))) for _ in range(trials)])


def test_one_pass_sgd():
    step = bounds.sgd_step(steps=M, **UNIT)
    excess = mean_excess(lambda p: fo.mirror_descent(p, [0], step, batch_size=1, sampling="one_pass").average)
    assert is_tight(excess, bounds.sgd_excess(samples=M, **UNIT))


def test_erm_over_the_ball():
    assert is_tight(mean_excess(erm, 100), bounds.erm_excess(samples=M, **UNIT))


def test_projected_sgd_on_the_sample():
    step = bounds.sgd_step(steps=4 * M, **UNIT)
    excess = mean_excess(lambda p: fo.mirror_descent(p, [0], step, steps=4 * M, batch_size=1, seed=0).average)
    assert is_tight(excess, bounds.projected_sgd_excess(samples=M, steps=4 * M, **UNIT))


def test_regularized_erm():
    setting = {"lipschitz": 1, "psi_range": 0.5, "samples": M}
    excess = mean_excess(lambda problem: erm(problem, bounds.rerm_penalty(**setting)))
    assert is_tight(excess, bounds.rerm_excess(**setting))


def test_sgd_on_regularized_erm_reaches_it():
    z = coins(np.random.default_rng(0), M) - 0.5
    penalized = fo.Objective(f"{LINEAR} + 2*sum(w^2)/2", data={"z": z})
    run = fo.mirror_descent(fo.Problem(EUCLID, penalized), [0], "1/(2*k)", batch_size=1, sampling="one_pass")
    np.testing.assert_allclose(run.final, erm(linear(z), 2), rtol=1e-12)


def test_stability_of_regularized_erm():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 20))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    hinge = fo.Objective("max(0, 1 - y*dot(x, w))", data={"x": x, "y": rng.choice([-1, 1], 40)})
    measured = stability(fo.Problem(EUCLID, hinge), 0.1)
    assert is_tight(measured, bounds.rerm_stability(lipschitz=1, samples=40, penalty=0.1))


def test_risk_is_training_loss_plus_stability():
    # The expectations are exact: they are over every sample of four tosses of a fair coin.
    def on(tosses):
        return fo.Problem("w^2/2", fo.Objective("abs(w - y)", data={"y": tosses}))

    def expected(quantity, count):
        weights = np.poly([-1] * count) / 2**count
        return sum(weight * quantity(on(1.0 * (np.arange(count) < k))) for k, weight in enumerate(weights))

    risk = expected(lambda problem: on([0, 1]).objective(erm(problem, 0.5)), 3)
    training = expected(lambda problem: problem.objective(erm(problem, 0.5)), 4)
    assert training < risk == pytest.approx(training + expected(lambda problem: stability(problem, 0.5), 4))


def test_btl_has_no_regret_and_ftl_no_more_than_its_stabilities():
    problem = linear(np.r_[0.5, np.resize([-1, 1], M - 1)][:, None], constraint=fo.Box(-1, 1))
    follow, be = online(problem, "ftl"), online(problem, "btl")
    assert be.regret <= 0
    assert is_tight(follow.regret, np.mean(follow.losses - be.losses))


@pytest.mark.parametrize("rule", ["ftrl", "linearized_ftrl", "mirror_descent"])
def test_regret_in_two_geometries(rule):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (M, 16))
    for problem, psi_range in [
        (linear(signs / 4, constraint=fo.Ball(1)), 0.5),
        (linear(signs, ENTROPY, fo.Simplex()), np.log(16)),
    ]:
        setting = {"lipschitz": 1, "psi_range": psi_range, "samples": M}
        regret = online(problem, rule, bounds.online_step(**setting)).regret
        assert is_tight(regret, bounds.online_regret(**setting))


def test_online_to_batch_and_stochastic_md():
    setting = {"lipschitz": 1, "psi_range": 0.5, "samples": M}
    step, bound = bounds.online_step(**setting), bounds.online_to_batch_excess(**setting)
    assert is_tight(mean_excess(lambda problem: online(problem, "linearized_ftrl", step).average), bound)
    problem = linear(population(), constraint=fo.Ball(1))
    runs = fo.mirror_descent(problem, [0], step, steps=M, batch_size=1, repeats=500, seed=0, save="last")
    assert is_tight(problem.objective(runs.average).mean() + BIAS, bound)


def smooth_excess(curvature, noise, step):
    """Least squares with w* = 1 and D = 1/2, where only a share `curvature` of the rows has x = 1."""
    x = 1.0 * (np.arange(1000) < 1000 * curvature)
    y = x * (1 + noise / np.sqrt(curvature) * np.resize([1, -1], 1000))
    problem = fo.Problem(EUCLID, fo.Objective(SQUARED, data={"x": x[:, None], "y": y}))
    runs = fo.mirror_descent(problem, [0], step, steps=M, batch_size=1, repeats=2000, seed=0, save="last")
    return problem.objective(runs.average).mean() - problem.objective([1])


@pytest.mark.parametrize(("curvature", "noise"), [(0.02, 0), (0.2, 1)])
def test_smooth_losses(curvature, noise):
    setting = {"smoothness": 1, "divergence": 0.5, "noise": noise, "steps": M}
    excess = smooth_excess(curvature, noise, bounds.smooth_step(**setting))
    assert is_tight(excess, bounds.smooth_excess(**setting))


@pytest.mark.parametrize(("curvature", "noise"), [(0.02, 0), (0.05, 0.2)])
def test_smooth_losses_that_are_never_negative(curvature, noise):
    setting = {"smoothness": 1, "divergence": 0.5, "least_risk": noise**2 / 2, "steps": M}
    excess = smooth_excess(curvature, noise, bounds.optimistic_step(**setting))
    assert is_tight(excess, bounds.optimistic_excess(**setting))


def test_entropic_md_needs_log_d_samples_where_sgd_needs_d():
    def samples_needed(psi, constraint, d):
        """To halve the risk of predicting one of d random signs from all, with the guarantee's step."""
        x = np.random.default_rng(0).choice([-1.0, 1.0], (4000, d))
        problem = fo.Problem(psi, fo.Objective("abs(dot(x, w) - y)", data={"x": x, "y": x[:, 0]}), constraint)
        start, geometry = np.zeros(d), {"lipschitz": d**0.5, "psi_range": 0.5}
        if constraint:
            start, geometry = np.full(d, 1 / d), {"lipschitz": 1, "psi_range": np.log(d)}
        for m in np.unique(np.geomspace(2, 4000, 70).astype(int)):
            step = bounds.online_step(samples=m, **geometry)
            runs = fo.mirror_descent(problem, start, step, steps=m, batch_size=1, repeats=8, seed=0, save="last")
            if problem.objective(runs.average).mean() < 0.5:
                return m

    d = np.array([16, 64, 256])
    entropic = [samples_needed(ENTROPY, fo.Simplex(), size) for size in d] / np.log(d)
    euclidean = [samples_needed(EUCLID, None, size) for size in d] / d
    assert entropic.max() < 1.5 * entropic.min()
    assert euclidean.max() < 1.5 * euclidean.min()


def test_bounds_by_hand():
    setting = {"lipschitz": 3, "psi_range": 8, "samples": 100, "convexity": 4}
    assert bounds.online_step(**setting) == pytest.approx(0.8 / 3)
    assert bounds.online_regret(**setting) == pytest.approx(0.6)
    assert bounds.rerm_penalty(**setting) == pytest.approx(0.075)
    assert bounds.rerm_excess(**setting) == pytest.approx(1.2)
    assert bounds.rerm_stability(lipschitz=3, samples=100, penalty=0.5, convexity=4) == pytest.approx(0.09)
    assert bounds.projected_sgd_excess(radius=2, lipschitz=3, samples=100, steps=400) == pytest.approx(1.5)
    smooth = {"smoothness": 2, "divergence": 4, "steps": 16}
    assert bounds.smooth_step(noise=[0, 5], **smooth) == pytest.approx([0.25, 0.1])
    assert bounds.smooth_excess(noise=5, **smooth) == pytest.approx(6)
    assert bounds.optimistic_step(least_risk=4, **smooth) == pytest.approx(1 / 8)
    assert bounds.optimistic_excess(least_risk=2, **smooth) == pytest.approx(4)


@pytest.mark.parametrize("bad", [{"radius": 0}, {"lipschitz": np.nan}, {"samples": 0.5}, {"samples": [4, -1]}])
def test_bounds_check_their_arguments(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        bounds.sgd_excess(**{"samples": 4, **UNIT, **bad})
    with pytest.raises(TypeError):
        bounds.sgd_excess(1, 1, 4)
