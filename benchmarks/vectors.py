"""The vector form, and the numerical inverse."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special
from scipy.optimize import elementwise

import flowopt as fo
from benchmarks.harness import race
from benchmarks.jax_peers import on_one_device
from benchmarks.schemes import final


def p_norm_map(p: float, scale: float, x: Any) -> Any:
    """The gradient of half the squared p-norm. Its inverse is the same with the conjugate exponent."""
    powers = jnp.abs(x) ** (p - 1)
    return scale * jnp.sign(x) * powers * jnp.sum(powers * jnp.abs(x)) ** (2 / p - 1)


def jax_descent(to_dual: Any, to_primal: Any, steps: int, w0: Any, target: Any) -> Any:
    return to_primal(jax.lax.fori_loop(0, steps, lambda _, x: x - 0.01 * (to_primal(x) - target), to_dual(w0)))


def long_vectors() -> None:
    """MD in many coordinates, towards a given point"""
    geometries = {
        "Euclid": (fo.potentials.euclidean(), None, lambda w: w, lambda theta: theta),
        "entropy": (fo.potentials.entropy(), None, jnp.log, jnp.exp),
        "entropy on the simplex": (fo.potentials.entropy(), fo.Simplex(), jnp.log, jax.nn.softmax),
    }
    # JAX takes p as a constant, and at 1.5 its powers become a square and a root.
    for p in (1.5, 1.3):
        to_dual, to_primal = partial(p_norm_map, p, 1 / (p - 1)), partial(p_norm_map, p / (p - 1), p - 1)
        geometries[f"p_norm({p})"] = fo.potentials.p_norm(p), None, to_dual, to_primal
    for d, steps, target in ((1000, 10_000, 2), (1_000_000, 100, 1.5)):
        w0, goal = np.random.default_rng(0).dirichlet(np.full(d, 5.0), 2)
        objective = fo.Objective("sum((w - c)^2)/2", params={"c": goal})
        for name, (potential, constraint, to_dual, to_primal) in geometries.items():
            ours = partial(final, fo.Problem(potential, objective, constraint), "mirror_descent", w0, 0.01, steps)
            peer = on_one_device(partial(jax_descent, to_dual, to_primal, steps), w0, goal)
            race(f"{name}, d = {d:,}", ours, {"JAX": peer}, target)


def numpy_descent(to_dual: Any, to_primal: Any, matrix: np.ndarray, b: np.ndarray, w: np.ndarray) -> np.ndarray:
    theta = to_dual(w)
    for _ in range(500):
        theta = theta - (0.01 * (w @ matrix.T - b)) @ matrix
        w = to_primal(theta)
    return w


def least_squares() -> None:
    """500 steps of MD on least squares, 200 by 1,000"""
    random = np.random.default_rng(0)
    matrix, b = random.normal(size=(200, 1000)) / 30, random.normal(size=200)
    objective = fo.Objective("sum((A @ w - b)^2)/2", params={"A": matrix, "b": b})
    for name, potential, maps in (
        ("Euclid", fo.potentials.euclidean(), (np.asarray, np.asarray)),
        ("entropy", fo.potentials.entropy(), (np.log, np.exp)),
        ("hyperbolic", fo.potentials.hyperbolic(1.0), (np.arcsinh, np.sinh)),
    ):
        for label, shape in (("one run", 1000), ("64 runs", (64, 1000))):
            w0 = random.uniform(0.1, 1, shape)
            ours = partial(final, fo.Problem(potential, objective), "mirror_descent", w0, 0.01, 500)
            race(f"{name}, {label}", ours, {"NumPy": partial(numpy_descent, *maps, matrix, b, w0)}, 1)


def find_root(gradient: Any, bracket: tuple[float, float], theta: np.ndarray) -> np.ndarray:
    return elementwise.find_root(lambda w, theta: gradient(w) - theta, bracket, args=(theta,)).x


def numerical_inverse() -> None:
    """the inverse gradient at 100,000 points, where there is no closed form"""
    theta = np.random.default_rng(0).uniform(-3, 3, (100_000, 1))
    for formula, gradient, bracket, target in (
        ("w^6 + w^2", lambda w: w * (6 * np.square(w * w) + 2), (-2, 2), 10),
        ("cosh(w) + w^2/2", lambda w: np.sinh(w) + w, (-3, 3), 10),
        ("loggamma(w)", special.digamma, (0.1, 30), 4),
    ):
        ours = partial(fo.Potential(formula).inverse_gradient, theta)
        race(formula, ours, {"SciPy find_root": partial(find_root, gradient, bracket, theta)}, target, rtol=1e-12)


JOBS = [long_vectors, least_squares, numerical_inverse]
