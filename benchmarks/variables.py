"""Several variables, games, matrices and noise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import flowopt as fo
from benchmarks.features import grow
from benchmarks.harness import race
from benchmarks.jax_peers import both_ways, on_one_device
from benchmarks.memory import in_a_new_process, peak
from benchmarks.problems import cases
from benchmarks.schemes import final

# Each gives flowopt's run and its peers, at a size.
Contest = tuple[Callable[[], np.ndarray], dict[str, Callable[[], np.ndarray]]]


def jax_game(a: np.ndarray, w: Any) -> Any:
    def advance(_: Any, state: Any) -> Any:
        x, y = state
        x, y = x * jnp.exp(-0.01 * a @ y), y * jnp.exp(0.01 * a.T @ x)
        return x / x.sum(axis=0), y / y.sum(axis=0)

    return jnp.concatenate(jax.lax.fori_loop(0, 2000, advance, (w.T[:3], w.T[3:]))).T


def jax_game_by_hand(a: np.ndarray, w: Any) -> Any:
    def moved(own: Any, other: Any, payoffs: np.ndarray) -> Any:
        weights = [
            p * jnp.exp(sum(c * q for c, q in zip(row, other, strict=True)))
            for p, row in zip(own, payoffs, strict=True)
        ]
        scale = 1 / sum(weights)
        return [weight * scale for weight in weights]

    def advance(_: Any, state: Any) -> Any:
        return moved(*state, -0.01 * a), moved(*state[::-1], 0.01 * a.T)

    x, y = jax.lax.fori_loop(0, 2000, advance, (list(w.T[:3]), list(w.T[3:])))
    return jnp.stack(x + y, axis=-1)


def game(runs: int) -> Contest:
    random = np.random.default_rng(0)
    a, w0 = random.normal(size=(3, 3)), random.dirichlet(np.ones(3), (runs, 2)).reshape(runs, 6)
    payoff = fo.Game("x @ A @ y", "y", variables={"x": 3, "y": 3}, params={"A": a})
    problem = fo.Problem(fo.potentials.entropy(), payoff, {"x": fo.Simplex(), "y": fo.Simplex()})
    peers = both_ways("JAX", partial(jax_game, a), w0) | both_ways("JAX by hand", partial(jax_game_by_hand, a), w0)
    return partial(final, problem, "mirror_descent", w0, 0.01, 2000), peers


def langevin(runs: int) -> Contest:
    case = next(cases(2))
    problem, gradient = case.problem(), case.function(case.gradient, "jax")

    def chains(kind: str, seeds: Any) -> Any:
        def advance(w: Any, key: Any) -> Any:
            return w - 0.005 * jnp.stack(gradient(w)) + 0.1 * 0.1**0.5 * jax.random.normal(key, w.shape), None

        keys = jax.random.split(jax.random.key(seeds[0], impl=kind), 2000)
        return jax.lax.scan(advance, jnp.ones((2, len(seeds))), keys)[0].T

    def ours(scheme: Any = fo.schemes.langevin(0.1)) -> np.ndarray:  # noqa: B008
        return fo.run(problem, scheme, [1, 1], 0.005, steps=2000, repeats=runs, seed=0, save="last").final

    peers = [both_ways(f"JAX, {kind}", partial(chains, kind), np.arange(runs)) for kind in ("threefry2x32", "rbg")]
    return ours, peers[0] | peers[1]


def network(d: int) -> Contest:
    random = np.random.default_rng(0)
    x, y, w0 = random.normal(size=(200, d)) / d**0.5, random.normal(size=200), np.full(2 * d, 0.1)
    loss = fo.Objective("sum((X @ (u^2 - v^2) - y)^2)/2", variables={"u": d, "v": d}, params={"X": x, "y": y})

    def descend(x: Any, y: Any, w: Any) -> Any:
        def advance(_: Any, state: Any) -> Any:
            u, v = state
            pull = 0.02 * ((x @ (u * u - v * v) - y) @ x)
            return u - u * pull, v + v * pull

        return jnp.concatenate(jax.lax.fori_loop(0, 500, advance, (w[:d], w[d:])))

    ours = partial(final, fo.Problem(fo.potentials.euclidean(), loss), "mirror_descent", w0, 0.01, 500)
    return ours, {"JAX": on_one_device(descend, x, y, w0)}


def density(n: int) -> Contest:
    root = np.random.default_rng(0).normal(size=(n, n))
    goal, psi = root @ root.T / np.sum(root**2), fo.potentials.von_neumann(n)
    problem = fo.Problem(psi, "sum((X - T)^2)/2", fo.Affine(np.eye(n).ravel(), 1), params={"T": goal})

    def descend(goal: Any) -> Any:
        def advance(_: Any, state: Any) -> Any:
            theta = state[0] - 10 * (state[1] - goal)
            values, vectors = jnp.linalg.eigh(theta, symmetrize_input=False)
            return theta, vectors * jax.nn.softmax(values) @ vectors.T

        return jax.lax.fori_loop(0, 50, advance, (jnp.zeros((n, n)), jnp.eye(n) / n))[1].ravel()

    return partial(final, problem, "mirror_descent", np.eye(n) / n, 10, 50), {"JAX": on_one_device(descend, goal)}


CONTESTS: dict[str, tuple[str, Callable[[int], Contest], int, float]] = {
    "game": ("a 3 by 3 game, {} runs of 2,000 steps", game, 4096, 2),
    "langevin": ("{} Langevin chains of 2,000 steps", langevin, 4096, 2),
    "network": ("a diagonal network, 200 by {}", network, 1000, 1),
    "density": ("von Neumann, n = {}, 50 steps", density, 100, 1),
}


def against_jax() -> None:
    """MD and Langevin, whose chains must have the same mean and spread"""
    for key, (name, make, size, target) in CONTESTS.items():
        moments = {"rtol": 0.1, "compared": lambda w: [w.mean(axis=0), w.std(axis=0)]} if key == "langevin" else {}
        race(name.format(f"{size:,}"), *make(size), target, **moments)


def measure_peak(key: str) -> None:
    name, make, size, _ = CONTESTS[key]
    runs, peaks = [make(size)[0], make(10 * size)[0]], [peak()]
    for run in runs:
        run()
        peaks.append(peak())
    print(f"  {name.format(f'{size:,}'):46} at ten times, the peak rises by {peaks[2] - peaks[1]:.0f} MB")


def growth() -> None:
    """the same at ten times the size, which for von Neumann is 1,000 times the work and 100 times the memory"""
    for key, (name, make, size, _) in CONTESTS.items():
        grow(name, size, lambda n, make=make: make(n)[0])
        in_a_new_process("variables.measure_peak", key)


JOBS = [against_jax, growth]
