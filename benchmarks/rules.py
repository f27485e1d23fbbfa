"""Schemes that are typed as rules."""

import tempfile
from functools import partial
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import flowopt as fo
from benchmarks.harness import python, race, show
from benchmarks.jax_peers import both_ways
from benchmarks.problems import Case, cases
from benchmarks.schemes import final

TYPED = {
    "mirror_descent": "theta = theta - step*grad(w)",
    "natural_gradient": "w = w - step*solve(w, grad(w))",
    "mirror_prox": "u = primal(theta - step*grad(w)); theta = theta - step*grad(u)",
}
# The new values of one coordinate's (theta, m, v), from those, its gradient and the count of steps.
UPDATES = {
    "heavy_ball": lambda x, m, v, g, k: (x + (m := 0.9 * m - 1e-3 * g), m, v),
    "adam": lambda x, m, v, g, k: (
        x
        - (1e-3 / (1 - 0.9**k))
        * (m := 0.9 * m + 0.1 * g)
        / (jnp.sqrt((v := 0.999 * v + 0.001 * g**2) * (1 / (1 - 0.999**k))) + 1e-8),
        m,
        v,
    ),
}


def typed_and_built_in() -> None:
    """4,096 runs of 2,000 steps of a rule that is typed, against the scheme of that name"""
    for case in cases(2):
        problem, w0 = case.problem(), case.starts(4096)
        for name, rule in TYPED.items():
            typed, built_in = (partial(final, problem, scheme, w0, 1e-3, 2000) for scheme in (fo.Scheme(rule), name))
            race(f"{name}, {case.name}", typed, {"built in": built_in}, None)


def jax_momentum(case: Case, name: str, steps: int, w: Any) -> Any:
    to_dual, to_primal, gradient = (case.function(f, "jax") for f in (case.to_dual, case.to_primal, case.gradient))

    def advance(k: Any, states: Any) -> Any:
        slopes = gradient(to_primal([state[0] for state in states]))
        return [UPDATES[name](*state, g, k + 1.0) for state, g in zip(states, slopes, strict=True)]

    states = jax.lax.fori_loop(0, steps, advance, [(x, 0 * x, 0 * x) for x in to_dual(w.T)])
    return jnp.stack(to_primal([state[0] for state in states]), axis=-1)


def optax_momentum(case: Case, name: str, steps: int, w: Any) -> Any:
    to_dual, to_primal, gradient = (case.function(f, "jax") for f in (case.to_dual, case.to_primal, case.gradient))
    optimizer = optax.adam(1e-3) if name == "adam" else optax.sgd(1e-3, momentum=0.9)

    def advance(_: Any, carry: Any) -> Any:
        updates, state = optimizer.update(gradient(to_primal(carry[0])), carry[1])
        return optax.apply_updates(carry[0], updates), state

    theta = to_dual(w.T)
    return jnp.stack(to_primal(jax.lax.fori_loop(0, steps, advance, (theta, optimizer.init(theta)))[0]), axis=-1)


def momentum() -> None:
    """4,096 runs of 2,000 steps. Adam ends in a chatter that magnifies rounding, so only medians are compared"""
    for d in (2, 10):
        for case in cases(d):
            for name in UPDATES:
                w0 = case.starts(4096)
                peers = both_ways("JAX by hand", partial(jax_momentum, case, name, 2000), w0)
                peers |= both_ways("optax", partial(optax_momentum, case, name, 2000), w0)
                ours = partial(final, case.problem(), name, w0, 1e-3, 2000)
                race(f"{name}, {case.name}, d = {d}", ours, peers, 2, rtol=1e-2, compared=partial(np.median, axis=0))


def measure_new_rules() -> None:
    for case in cases(2):
        problem, w0, line = case.problem(), case.starts(1)[0], f"  {case.name:16}"
        fo.mirror_descent(problem, w0, 1e-3, steps=100)
        for name in ("heavy_ball", "nesterov", "accelerated", "adam"):
            began = perf_counter()
            assert np.isfinite(final(problem, getattr(fo.schemes, name)(), w0, 1e-3, 100)).all()
            line += f"  {name} {show(perf_counter() - began)}"
        print(line)


def new_rules() -> None:
    """from a new rule's text to its first run, in a warm process with an empty cache (target 0.5 s)"""
    with tempfile.TemporaryDirectory() as folder:
        print(python("-c", "from benchmarks import rules; rules.measure_new_rules()", FLOWOPT_CACHE_DIR=folder), end="")


JOBS = [typed_and_built_in, momentum, new_rules]
