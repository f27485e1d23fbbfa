"""What a user waits for before the first result."""

import shutil
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import jax
import numpy as np
import sympy as sp

import flowopt as fo
from benchmarks.harness import best_time, python, report, show
from benchmarks.jax_peers import diffrax_flow, scheme_runs
from benchmarks.problems import Case, cases
from flowopt.kernels.cache import compilations

SCHEMES = ("mirror_descent", "natural_gradient")

OURS = """
import flowopt as fo
problem = fo.Problem("x*log(x) + y*log(y)", "(1 - x)^2 + 5*(y - x^2)^2")
print(*fo.flow(problem, [0.2, 2], 5).final)
print(*fo.mirror_descent(problem, [0.2, 2], 0.02, t=5).final)
print(*fo.natural_gradient(problem, [0.2, 2], 0.02, t=5).final)
"""
THEIRS = """
import sys, diffrax, jax, jax.numpy as jnp
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
gradient = jax.grad(lambda w: (1 - w[0])**2 + 5*(w[1] - w[0]**2)**2)

@jax.jit
def everything(w0):
    term, control = diffrax.ODETerm(lambda t, w, _: -w*gradient(w)), diffrax.PIDController(rtol=1e-9, atol=1e-12)
    flow = diffrax.diffeqsolve(term, diffrax.Dopri8(), 0, 5, None, w0, stepsize_controller=control).ys[-1]
    md = jax.lax.fori_loop(0, 250, lambda _, w: w*jnp.exp(-0.02*gradient(w)), w0)
    return flow, md, jax.lax.fori_loop(0, 250, lambda _, w: w - 0.02*w*gradient(w), w0)

for point in everything(jnp.array([0.2, 2.0])):
    print(*point.tolist())
"""


def timed(work: Any, *arguments: Any) -> tuple[float, Any]:
    began = perf_counter()
    result = work(*arguments)
    return perf_counter() - began, result


def our_first_results(potential: str, objective: str, w0: np.ndarray) -> list[np.ndarray]:
    problem = fo.Problem(potential, objective)
    return [fo.flow(problem, w0, 1).final, *(fo.run(problem, s, w0, 0.01, t=1).final for s in SCHEMES)]


def their_first_results(case: Case, w0: np.ndarray) -> list[np.ndarray]:
    flow = np.asarray(jax.jit(diffrax_flow(case, 1.0, 1e-9))(w0))
    return [flow, *(scheme_runs(case, scheme, w0, np.array(0.01), 100)["JAX"]() for scheme in SCHEMES)]


def new_formula() -> None:
    """a potential and an objective never seen before, to a flow, MD and NGD, in a warm process"""
    random = np.random.default_rng()
    for case in cases(2):
        ours, theirs, w0 = [], [], case.starts(1)[0]
        for _ in range(6):
            a, b = (sp.Rational(int(n), 10**7) for n in random.integers(10**7, 2 * 10**7, 2))
            fresh = replace(
                case,
                potential=a * case.potential,
                objective=b * case.objective,
                to_dual=[a * entry for entry in case.to_dual],
                to_primal=[entry.xreplace({x: x / a for x in case.w}) for entry in case.to_primal],
                solve=lambda g, a=a, solve=case.solve: [entry / a for entry in solve(g)],
            )
            seconds, answer = timed(our_first_results, str(fresh.potential), str(fresh.objective), w0)
            ours.append(seconds)
            seconds, expected = timed(their_first_results, fresh, w0)
            theirs.append(seconds)
            np.testing.assert_allclose(answer, expected, rtol=1e-7)
        report(case.name, median(ours[1:]), {"JAX with diffrax": median(theirs[1:])}, 3)


def whole_process() -> None:
    """a script from start to end, with each side's disk cache filled"""
    with tempfile.TemporaryDirectory() as folder:
        seconds, answer = best_time(lambda: python("-c", OURS))
        theirs, expected = best_time(lambda: python("-c", THEIRS, folder))
    np.testing.assert_allclose(np.array(answer.split(), float), np.array(expected.split(), float), rtol=1e-7)
    report("flow, MD and NGD", seconds, {"JAX with diffrax": theirs}, 1.5)


def commands() -> None:
    """whole processes, with an empty cache and then a full one"""
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in {
            "import flowopt": ["-c", "import flowopt"],
            "flowopt --help": ["-m", "flowopt", "--help"],
            "flowopt derive": ["-m", "flowopt", "derive", "--potential", "x*log(x)", "--objective", "x^2"],
            "flowopt compare": ["-m", "flowopt", "compare", "--out", folder],
        }.items():
            times = [timed(lambda a=arguments: python(*a, FLOWOPT_CACHE_DIR=folder))[0] for _ in range(2)]
            print(f"  {name:38} {show(times[0])}, then {show(times[1])}")


def first_comparison() -> None:
    """the first `flowopt compare` after installing, against the first release, which needs the git history"""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "archive", "-o", archive := f"{folder}/old.zip", "bf86d3d", "flowopt"], check=True)
        shutil.unpack_archive(archive, folder)
        times = {}
        for name, path in (("now", str(Path(fo.__file__).parents[1])), ("commit bf86d3d", folder)):
            # The first run leaves Python's own bytecode, as installing does.
            for attempt in range(2):
                options = {"FLOWOPT_CACHE_DIR": f"{folder}/{name} {attempt}", "PYTHONPATH": path}
                times[name], _ = timed(partial(python, "-P", "-m", "flowopt", "compare", "--out", folder, **options))
    report("flowopt compare", times.pop("now"), times, 2)


def warm_calls() -> None:
    """the least that a call costs"""
    case = next(cases(2))
    problem, w0 = case.problem(), case.starts(1)[0]
    for name, call in {
        "one step": partial(fo.mirror_descent, problem, w0, 0.01, steps=1),
        "a short flow": partial(fo.flow, problem, w0, 1e-3, save="last"),
        "a short compiled flow": partial(fo.flow, problem, w0, 1e-3, method="compiled", save="last"),
        "a gradient": partial(problem.objective.gradient, w0),
    }.items():
        print(f"  {name:38} {show(best_time(call)[0])}")


def long_formula() -> None:
    """a new objective in 200 named variables, to its first run; then a new parameter"""
    stiffness = np.random.default_rng().uniform(1, 2)
    terms = (f"{stiffness}*(x{i + 1} - x{i}^2)^2 + (a - x{i})^2 + log(1 + exp({stiffness}*x{i}))" for i in range(199))
    began = perf_counter()
    problem = fo.Problem(fo.potentials.entropy(), " + ".join(terms), params={"a": 1})
    assert fo.mirror_descent(problem, np.ones(200), 0.01, steps=10).ok
    print(f"  {'ready in':38} {show(perf_counter() - began)}   target 5 s")
    before = compilations()
    seconds, _ = timed(lambda: fo.mirror_descent(problem.with_params(a=2), np.ones(200), 0.01, steps=10))
    print(f"  {'another parameter':38} {show(seconds)}   {compilations() - before} compilations")


JOBS = [new_formula, whole_process, commands, first_comparison, warm_calls, long_formula]
