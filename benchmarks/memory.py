"""Time and memory against the dimension, the number of steps, and the number of calls."""

import resource
import sys
import tempfile
from time import perf_counter

import numpy as np
import psutil

import flowopt as fo
from benchmarks.harness import python, show

SCRIPT = "import pkgutil, sys; pkgutil.resolve_name('benchmarks.' + sys.argv[1])(*sys.argv[2:])"


def in_a_new_process(*arguments: object, **environment: str) -> None:
    print(python("-c", SCRIPT, *map(str, arguments), **environment), end="", flush=True)


def resident() -> float:
    return psutil.Process().memory_info().rss / 1e6


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure_dimension(name: str, d: str) -> None:
    w0, goal = np.random.default_rng(0).uniform(0.5, 1.5, (2, int(d)))
    potential = fo.potentials.p_norm(1.5) if name == "p_norm" else fo.potentials.entropy()
    w0, goal, constraint = (w0 / w0.sum(), goal / goal.sum(), fo.Simplex()) if name == "simplex" else (w0, goal, None)
    # The squared p-norm's curvature grows like the cube root of d, and the objective keeps pace.
    scale = {"entropy": 1, "simplex": int(d), "p_norm": int(d) ** (1 / 3)}[name]
    problem = fo.Problem(potential, fo.Objective("s*sum((w - c)^2)/2", params={"c": goal, "s": scale}), constraint)
    line = f"  {f'{name}, d = {int(d):,}':30}"
    for label, solve in (
        ("MD", lambda: fo.mirror_descent(problem, w0, 0.01, t=1, save="last")),
        ("NGD", lambda: fo.natural_gradient(problem, w0, 0.01, t=1, save="last")),
        ("flow", lambda: fo.flow(problem, w0, 1, save="last")),
    ):
        assert solve().ok
        began = perf_counter()
        solve()
        line += f"  {label} {show(perf_counter() - began)}"
    print(f"{line}  peak {peak():.0f} MB")


def dimensions() -> None:
    """100 steps, and the flow over the same time; the whole process must stay under 500 MB"""
    for name in ("entropy", "simplex", "p_norm"):
        for d in (1000, 100_000, 1_000_000):
            in_a_new_process("memory.measure_dimension", name, d)


def measure_state(scheme: str) -> None:
    w0, goal = np.random.default_rng(0).uniform(0.5, 1.5, (2, 10**6))
    problem = fo.Problem(fo.potentials.entropy(), fo.Objective("sum((w - c)^2)/2", params={"c": goal}))
    assert fo.run(problem, scheme, w0, 0.01, steps=100, save="last").ok
    print(f"  {scheme:30}  peak {peak():.0f} MB")


def states() -> None:
    """entropy at d = 1e6, with no declared state, one and two"""
    for scheme in ("mirror_descent", "heavy_ball", "adam"):
        in_a_new_process("memory.measure_state", scheme)


def measure_steps() -> None:
    problem = fo.Problem("w^2/2", fo.Objective("(w - z)^2", data={"z": np.arange(100)}))
    for steps in (10**5, 10**6, 10**8):
        fo.mirror_descent(problem, 0, "0.1/sqrt(k)", steps=steps, batch_size=1, sampling="shuffle", save="last")
        print(f"  {f'{steps:,} sampled steps':30}  peak {peak():.0f} MB")


def measure_leaks() -> None:
    problem = fo.Problem("w*log(w)", "(w - 1)^2")
    for batch in range(5):
        for _ in range(10_000):
            fo.mirror_descent(problem, 2, 0.1, steps=3)
            fo.flow(problem, 2, 0.1)
        print(f"  {f'{20_000 * (batch + 1):,} short runs':30}  {resident():.0f} MB")
    for k in range(1, 1001):
        fo.mirror_descent(fo.Problem("w*log(w)", f"(w - {k}/1000)^2"), 2, 0.1, steps=3)
        if k % 250 == 0:
            print(f"  {f'{k:,} formulas':30}  {resident():.0f} MB")


def leaks() -> None:
    """memory must not grow with steps or calls, and with formulas only by their compiled code"""
    in_a_new_process("memory.measure_steps")
    with tempfile.TemporaryDirectory() as folder:
        in_a_new_process("memory.measure_leaks", FLOWOPT_CACHE_DIR=folder)


JOBS = [dimensions, states, leaks]
