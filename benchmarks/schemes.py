"""MD and NGD in named variables."""

from functools import partial
from typing import Any

import numpy as np

import flowopt as fo
from benchmarks.harness import race
from benchmarks.jax_peers import scheme_runs, stepper
from benchmarks.problems import Case, cases

TARGETS = {"polynomial": 2, "transcendental": 2.5, "coupled": 1.5}


def final(problem: Any, scheme: str, w0: Any, step: Any, steps: int) -> np.ndarray:
    return fo.run(problem, scheme, w0, step, steps=steps, save="last").final


def many_runs() -> None:
    """4,096 runs of 2,000 steps"""
    for d in (2, 10):
        for case in cases(d):
            for label, scheme in (("MD", "mirror_descent"), ("NGD", "natural_gradient")):
                w0 = case.starts(4096)
                peers = scheme_runs(case, scheme, w0, np.full(4096, 1e-3), 2000)
                race(
                    f"{label}, {case.name}, d = {d}",
                    partial(final, case.problem(), scheme, w0, 1e-3, 2000),
                    peers,
                    TARGETS[case.name],
                )


def sixteen_steps() -> None:
    """MD at 16 step sizes, 100,000 steps"""
    step = np.geomspace(1e-6, 1e-4, 16)
    for case in cases(2):
        w0 = case.starts(1)
        peers = scheme_runs(case, "mirror_descent", w0.repeat(16, axis=0), step, 100_000)
        race(case.name, partial(final, case.problem(), "mirror_descent", w0[0], step, 100_000), peers, 2)


def numpy_loop(case: Case, scheme: str, w0: np.ndarray, step: float, steps: int) -> np.ndarray:
    enter, advance, leave = stepper(case, scheme, "numpy")
    state = enter(w0)
    for _ in range(steps):
        state = advance(state, step)
    return np.array(leave(state))


def one_long_run() -> None:
    """one MD run of a million steps"""
    for case in cases(2):
        arguments = "mirror_descent", case.starts(1)[0], 2e-6, 1_000_000
        ours = partial(final, case.problem(), *arguments)
        race(case.name, ours, scheme_runs(case, *arguments), 1.2)
        race(case.name, ours, {"a loop on NumPy scalars": partial(numpy_loop, case, *arguments)}, 50)


JOBS = [many_runs, sixteen_steps, one_long_run]
