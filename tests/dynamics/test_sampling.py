"""Stochastic runs: which rows they see, and that their steps are those of a plain NumPy loop."""

import tracemalloc
from collections import Counter
from math import factorial

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import expit

import flowopt as fo

RNG = np.random.default_rng(1)
M, D = 23, 40
X = RNG.normal(size=(M, D)) * (RNG.random((M, D)) < RNG.random((M, 1)))
X[3] = 0
Y = RNG.choice([-1.0, 1.0], M)
W0 = RNG.uniform(0.1, 0.3, D)
LOGISTIC = "log(1 + exp(-y*dot(x, w)))"
EUCLID, ENTROPY = fo.potentials.euclidean(), fo.potentials.entropy()


def rows_seen(m, steps, **options):
    """The stream of rows (..., steps), read off a run whose gradient is minus the row's number."""
    problem = fo.Problem("w^2/2", fo.Objective("-k*w", data={"k": np.arange(m)}))
    run = fo.mirror_descent(problem, 0, 1, steps=steps, batch_size=1, **options)
    return np.diff(run.w[..., 0]).astype(int)


def logistic(geometry=EUCLID, form=np.asarray, penalty="", constraint=None, **params):
    objective = fo.Objective(LOGISTIC + penalty, params=params, data={"x": form(X), "y": Y})
    return fo.Problem(geometry, objective, constraint)


def gradient(w, rows):
    return -(Y[rows] * expit(-Y[rows] * (X[rows] @ w))) @ X[rows] / len(rows)


def by_hand(advance, samples, sizes):
    """The points and their average."""
    points = [W0]
    for rows, step in zip(samples, sizes, strict=True):
        points.append(advance(points[-1], rows, step))
    return np.array(points), np.average(points[:-1], axis=0, weights=sizes)


def test_uniform_rows_are_unbiased_and_independent():
    rows = rows_seen(7, 600, seed=0, repeats=200)
    for first, second in ((rows[:, ::2], rows[:, 1::2]), (rows[::2], rows[1::2])):
        assert stats.chisquare(np.bincount((7 * first + second).ravel(), minlength=49)).pvalue > 1e-3


@pytest.mark.parametrize("m", [1, 2, 3, 10, 32, 33, 64, 65, 1000, 5003])
def test_each_epoch_is_a_new_permutation(m):
    epochs = rows_seen(m, 3 * m, sampling="shuffle", seed=m, repeats=4).reshape(12, m)
    assert np.all(np.sort(epochs) == np.arange(m))
    assert m < 10 or len(np.unique(epochs, axis=0)) == 12


@pytest.mark.parametrize("m", [2, 3, 5])
def test_all_orders_of_a_few_rows_are_equally_likely(m):
    counts = Counter(map(tuple, rows_seen(m, 20_000 * m, sampling="shuffle", seed=1).reshape(-1, m)))
    assert len(counts) == factorial(m)
    assert stats.chisquare([*counts.values()]).pvalue > 1e-3


@pytest.mark.parametrize("m", [10, 33, 50])
def test_pairs_of_shuffled_rows_are_uniform(m):
    epochs = rows_seen(m, 20_000 * m, sampling="shuffle", seed=2).reshape(-1, m)
    for other in (1, 8, m - 1):
        counts = np.bincount(m * epochs[:, 0] + epochs[:, other], minlength=m * m).reshape(m, m)
        assert stats.chisquare(counts[~np.eye(m, dtype=bool)]).pvalue > 1e-3


@pytest.mark.parametrize("sampling", ["uniform", "shuffle"])
def test_a_seed_fixes_the_rows_of_each_repeat(sampling, monkeypatch):
    def seen(**options):
        return rows_seen(M, 3000, sampling=sampling, **options)

    many = seen(seed=5, repeats=200)
    assert np.array_equal(seen(seed=5), many[0])
    assert np.array_equal(seen(seed=np.random.default_rng(5), repeats=3), many[:3])
    assert len(np.unique([*many, seen(seed=6), seen(), seen()], axis=0)) == 203
    for count in (1, 2):
        monkeypatch.setattr("flowopt.kernels.threads.thread_count", lambda count=count: count)
        assert np.array_equal(seen(seed=5, repeats=200), many)


def test_starts_and_step_sizes_share_a_repeat_s_samples():
    problem, starts, sizes = logistic(), np.array([W0, -W0])[:, None], np.array([0.1, 0.05, 0.2])
    runs = fo.mirror_descent(problem, starts, sizes, t=1, batch_size=2, seed=0, repeats=15)
    assert runs.final.shape == (15, 2, 3, D)
    alone = fo.mirror_descent(problem, -W0, 0.05, t=1, batch_size=2, seed=0, repeats=15)
    assert runs.final[:, 1, 1] == pytest.approx(alone.final, rel=1e-11)


ENTROPIC = {
    "mirror_descent": lambda w, rows, step: w * np.exp(-step * gradient(w, rows)),
    "natural_gradient": lambda w, rows, step: w - step * w * gradient(w, rows),
    "mirror_prox": lambda w, rows, step: w * np.exp(-step * gradient(w * np.exp(-step * gradient(w, rows)), rows)),
}


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("batch_size", "repeats"), [(1, None), (3, 5), (9, 2)])
@pytest.mark.parametrize("scheme", ENTROPIC)
def test_schemes_step_on_the_same_samples(scheme, batch_size, repeats, form):
    options = {"sampling": "shuffle", "seed": 3, "repeats": repeats}
    samples = rows_seen(M, 50 * batch_size, **options).reshape(-1, 50, batch_size)[-1]
    run = fo.run(logistic(ENTROPY, form), scheme, W0, 0.1, steps=50, batch_size=batch_size, **options)
    points, average = by_hand(ENTROPIC[scheme], samples, [0.1] * 50)
    last = run[-1] if repeats else run
    assert last.w == pytest.approx(points, rel=1e-11)
    assert last.dual == pytest.approx(np.log(points), abs=1e-11)
    assert scheme == "mirror_prox" or last.average == pytest.approx(average, rel=1e-11)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("decay", [0, 0.01, 0.7, 2, 3, -0.01])
def test_sgd_with_a_penalty_and_a_schedule(decay, batch_size, form):
    problem, options = logistic(EUCLID, form, " + a*dot(w, w)/2", a=decay), {"seed": 4, "steps": 400}
    samples = rows_seen(M, 400 * batch_size, seed=4).reshape(400, -1)
    sizes = 0.5 / np.sqrt(np.arange(1, 401))
    points, average = by_hand(lambda w, rows, step: w - step * (gradient(w, rows) + decay * w), samples, sizes)
    whole, last = (
        fo.mirror_descent(problem, W0, "0.5/sqrt(k)", save=save, batch_size=batch_size, repeats=2, **options)[0]
        for save in ("all", "last")
    )
    assert whole.w == pytest.approx(points, abs=1e-12)
    assert last.average == pytest.approx(average, abs=1e-12)
    assert np.array_equal(last.final, whole.final)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_other_penalties_and_losses(form):
    samples, sizes = rows_seen(M, 60, seed=0).reshape(30, 2), [0.1] * 30
    means = fo.Problem(EUCLID, fo.Objective("sum((w - x)^2)/2", data={"x": form(X)}))
    for problem, slope in (
        (logistic(EUCLID, form, " + sum(abs(w))/9"), lambda w, rows: gradient(w, rows) + np.sign(w) / 9),
        (logistic(fo.Potential("sum(w^2)"), form), lambda w, rows: gradient(w, rows) / 2),
        (means, lambda w, rows: w - X[rows].mean(axis=0)),
    ):
        points, _ = by_hand(lambda w, rows, step, slope=slope: w - step * slope(w, rows), samples, sizes)
        assert fo.mirror_descent(problem, W0, 0.1, steps=30, batch_size=2, seed=0).w == pytest.approx(points)


def test_projected_and_implicit_steps_use_the_sample():
    samples, options = rows_seen(M, 20, seed=0).reshape(10, 2), {"steps": 10, "batch_size": 2, "seed": 0}
    inside = fo.mirror_descent(logistic(constraint=fo.Ball(1.5)), W0, 0.5, **options).w
    implicit = fo.run(logistic(form=sparse.csr_array), "proximal_point", W0, 0.5, **options).w
    for k, rows in enumerate(samples):
        moved = inside[k] - 0.5 * gradient(inside[k], rows)
        assert inside[k + 1] == pytest.approx(moved * min(1, 1.5 / np.linalg.norm(moved)))
        assert implicit[k + 1] == pytest.approx(implicit[k] - 0.5 * gradient(implicit[k + 1], rows))


def test_one_pass_is_scikit_learn_s_epoch():
    from sklearn.linear_model import SGDClassifier

    settings = {"learning_rate": "constant", "eta0": 0.1, "max_iter": 1, "tol": None, "shuffle": False}
    peer = SGDClassifier("log_loss", alpha=0.05, fit_intercept=False, **settings).fit(X, Y)
    problem = logistic(penalty=" + a*dot(w, w)/2", a=0.05)
    run = fo.mirror_descent(problem, np.zeros(D), 0.1, batch_size=1, sampling="one_pass")
    assert run.steps == M
    assert run.final == pytest.approx(peer.coef_[0], abs=1e-9)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_breakdown_leaves_the_next_run_untouched(form):
    problem = fo.Problem(EUCLID, fo.Objective("(dot(x, w) - y)^2/2", data={"x": form(X), "y": Y}))
    options = {"steps": 3000, "batch_size": 1, "seed": 0, "save": "last"}
    with pytest.warns(fo.RunWarning, match="diverged"):
        runs = fo.mirror_descent(problem, W0, [5, 0.01], **options)
    assert runs.status.tolist() == ["diverged", "done"]
    assert np.isnan(runs.final[0]).all()
    assert np.array_equal(runs.average[1], fo.mirror_descent(problem, W0, 0.01, **options).average)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("steps", [1, 2])
def test_a_run_that_ends_outside_a_row_s_domain_is_not_ok(steps, form):
    objective = fo.Objective("y*dot(x, w) - log(dot(x, w))", data={"x": form(np.ones((2, 1))), "y": [3, 3]})
    with pytest.warns(fo.RunWarning, match="left the domain"):
        run = fo.mirror_descent(fo.Problem(EUCLID, objective), [1], [1, 0.1, 0.2], steps=steps, batch_size=1)
    assert run.ok.tolist() == [False, True, True]
    assert np.isnan([run.final[0], run.average[0]]).all()


def test_a_million_sparse_coordinates_and_steps_need_no_dense_work():
    d = 10**6
    rows = sparse.csr_array(([1.0, 2.0], [5, d - 1], [0, 1, 2]), shape=(2, d))
    problem = fo.Problem(EUCLID, fo.Objective("(dot(x, w) - y)^2/2", data={"x": rows, "y": [3, 4]}))
    run = fo.mirror_descent(problem, np.zeros(d), 0.1, steps=10**6, batch_size=1, seed=0, save="last")
    assert run.average[[0, 5, -1]] == pytest.approx([0, 3, 2], rel=1e-4)


def test_memory_does_not_grow_with_the_steps():
    problem, peaks = logistic(), []
    for steps in (10, 10**4, 10**6):
        tracemalloc.start()
        fo.mirror_descent(problem, W0, 0.01, steps=steps, batch_size=1, sampling="shuffle", save="last")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 50_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 0}, "seed= is for stochastic runs"),
        ({"repeats": 2}, "repeats= is for stochastic runs"),
        ({"sampling": "shuffle"}, "sampling= is for stochastic runs"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"batch_size": 10**12}, "Take a smaller batch_size"),
        ({"batch_size": 1, "repeats": 1.5}, "repeats must be a whole number"),
        ({"batch_size": 1, "repeats": 10**12}, "repeats would take"),
        ({"batch_size": 1, "seed": -1}, "seed must be"),
        ({"batch_size": 1, "sampling": "cyclic"}, "sampling must be"),
        ({"batch_size": 5, "sampling": "one_pass"}, "needs 25 rows, but data column 'x' has 23"),
    ],
)
def test_bad_keywords(options, message):
    with pytest.raises((ValueError, fo.TooLargeError), match=message):
        fo.mirror_descent(logistic(), W0, 0.1, steps=5, **options)


def test_there_is_nothing_to_sample_without_data():
    with pytest.raises(ValueError, match="this objective has none"):
        fo.mirror_descent(fo.Problem("w^2/2", "w^2"), 1, 0.1, steps=5, batch_size=1)
