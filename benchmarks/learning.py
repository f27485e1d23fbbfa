"""Stochastic runs."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from sklearn.linear_model import SGDClassifier

import flowopt as fo
from benchmarks.harness import race
from benchmarks.jax_peers import both_ways

LOGISTIC = "log(1 + exp(-y*dot(x, w)))"
EPOCHS = 5


def labelled(x: Any) -> dict[str, Any]:
    random = np.random.default_rng(1)
    return {"x": x, "y": np.sign(x @ random.normal(size=x.shape[1]) + random.normal(size=x.shape[0]))}


def logistic_sgd() -> None:
    """logistic SGD: five shuffled epochs, which must reach the same loss"""
    random = np.random.default_rng(0)
    for name, x, target in (
        ("100,000 by 20", random.normal(size=(100_000, 20)), 2),
        ("20,000 by 500", random.normal(size=(20_000, 500)), 2),
        ("100,000 by 10,000, 10 in a row", sparse.random_array((100_000, 10_000), density=1e-3, rng=0).tocsr(), 1),
        ("50,000 by 100,000, 50 in a row", sparse.random_array((50_000, 100_000), density=5e-4, rng=0).tocsr(), 1),
    ):
        data, (m, d) = labelled(x), x.shape
        problem = fo.Problem(fo.potentials.euclidean(), fo.Objective(LOGISTIC, data=data))
        options = {"steps": EPOCHS * m, "batch_size": 1, "sampling": "shuffle", "seed": 0, "save": "last"}
        peer = SGDClassifier(
            "log_loss",
            penalty=None,
            fit_intercept=False,
            learning_rate="constant",
            eta0=1e-3,
            max_iter=EPOCHS,
            tol=None,
        )

        def ours(problem: Any = problem, d: int = d, options: Any = options) -> np.ndarray:
            return fo.mirror_descent(problem, np.zeros(d), 1e-3, **options).final

        def theirs(peer: Any = peer, data: Any = data) -> np.ndarray:
            return peer.fit(data["x"], data["y"]).coef_[0]

        race(name, ours, {"scikit-learn": theirs}, target, rtol=0.02, compared=problem.objective)


def jax_run(x: Any, y: Any, w0: np.ndarray, steps: int, seed: Any) -> Any:
    def one_step(theta: Any, row: Any) -> Any:
        return theta + 0.01 * y[row] * jax.nn.sigmoid(-y[row] * (x[row] @ jnp.exp(theta))) * x[row], None

    return jnp.exp(jax.lax.scan(one_step, jnp.log(w0), jax.random.randint(jax.random.key(seed), steps, 0, len(y)))[0])


def repeats() -> None:
    """1,000 repeats of 2,000 steps of entropic MD on the logistic loss, which must have the same mean"""
    for d in (2, 20, 100):
        data, w0 = labelled(np.random.default_rng(0).normal(size=(1000, d)) / np.sqrt(d)), np.full(d, 1 / d)
        problem = fo.Problem(fo.potentials.entropy(), fo.Objective(LOGISTIC, data=data))

        def ours(problem: Any = problem, w0: np.ndarray = w0) -> np.ndarray:
            options = {"steps": 2000, "batch_size": 1, "seed": 0, "repeats": 1000, "save": "last"}
            return fo.mirror_descent(problem, w0, 0.01, **options).final

        one = partial(jax_run, jnp.array(data["x"]), jnp.array(data["y"]), w0, 2000)
        peers = both_ways("JAX vmap", jax.vmap(one), np.arange(1000))
        race(f"d = {d}", ours, peers, 2, rtol=0.02, compared=partial(np.mean, axis=0))


JOBS = [logistic_sgd, repeats]
