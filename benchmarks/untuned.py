"""Two problems that no choice in the code was made for."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import sympy as sp

from benchmarks.flows import race_batches
from benchmarks.harness import race
from benchmarks.jax_peers import scheme_runs
from benchmarks.problems import Case
from benchmarks.schemes import final


def cases() -> Iterator[Case]:
    x, y, z = w = sp.symbols("w1:4")
    yield Case(
        "Hellinger, a double well",
        w,
        -sum(sp.sqrt(1 - u**2) for u in w),
        (4 * x**2 - 1) ** 2 / 4 + (y - x * z) ** 2 + z**2 / (1 + x**2) + x * y / 4,
        [u / sp.sqrt(1 - u**2) for u in w],
        [u / sp.sqrt(1 + u**2) for u in w],
        # In this form SymPy does not join them into a slow power.
        lambda g: [(1 - u) * (1 + u) * sp.sqrt(1 - u**2) * slope for u, slope in zip(w, g, strict=True)],
        (-0.8, 0.8),
    )
    rates = x + 2 * y, y + z, 3 * x + z, x + y + z
    yield Case(
        "Burg, a Poisson likelihood",
        w,
        -sum(map(sp.log, w)),
        sum(rate - count * sp.log(rate) for rate, count in zip(rates, (3, 2, 5, 3), strict=True)),
        [-1 / u for u in w],
        [-1 / u for u in w],
        lambda g: [u**2 * slope for u, slope in zip(w, g, strict=True)],
        (0.3, 2),
    )


def schemes() -> None:
    """4,096 runs of 2,000 steps in three variables"""
    for case in cases():
        for label, scheme in (("MD", "mirror_descent"), ("NGD", "natural_gradient")):
            w0 = case.starts(4096)
            peers = scheme_runs(case, scheme, w0, np.full(4096, 1e-3), 2000)
            race(f"{label}, {case.name}", partial(final, case.problem(), scheme, w0, 1e-3, 2000), peers, 2)


def flows() -> None:
    """4,096 flows"""
    for case in cases():
        race_batches(case)


JOBS = [schemes, flows]
