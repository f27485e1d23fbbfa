"""Each feature that has no peer, at a usual size and at ten times that, to show how its time grows."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import flowopt as fo
from benchmarks.harness import best_time, show
from benchmarks.learning import LOGISTIC, labelled

VALLEY = "(1 - x)^2 + 5*(y - x^2)^2"
ENTROPY = "x*log(x) + y*log(y)"


def grow(name: str, size: int, prepare: Callable[[int], Callable[[], Any]]) -> None:
    work = prepare(size)
    began = perf_counter()
    work()
    first = perf_counter() - began
    usual, larger = best_time(work)[0], best_time(prepare(10 * size))[0]
    growth = f"{larger / usual:5.1f}x"
    print(
        f"  {name.format(f'{size:,}'):46} first {show(first)}  then {show(usual)}  at ten times {show(larger)} {growth}"
    )


def starts(count: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(0.3, 1.5, (count, 2))


def runs(problem: Any, scheme: Any, count: int, save: str = "last") -> Callable[[], Any]:
    return partial(fo.run, problem, scheme, starts(count), 0.002, steps=1000, save=save)


def schemes() -> None:
    """1,000 steps from each start"""
    problem = fo.Problem(ENTROPY, VALLEY)
    steepest = fo.SteepestDescent(1), fo.SteepestDescent(delta="sum(cosh(x - x_old))", name="delta")
    for scheme in ("mirror_prox", "proximal_point", "dual_averaging", "heun_dual", "rk4_primal", *steepest):
        grow(f"{getattr(scheme, 'name', scheme)}, {{}} starts", 64, partial(runs, problem, scheme))
    grow("save='all', {} starts", 64, partial(runs, problem, "mirror_descent", save="all"))
    metric = fo.Problem(fo.Metric([["1 + y^2", "1/2"], ["1/2", "1 + x^2"]]), VALLEY)
    grow("MD under a Metric, {} starts", 64, partial(runs, metric, "mirror_descent"))
    grow("NGD under a Metric, {} starts", 64, partial(runs, metric, "natural_gradient"))
    functions = fo.Problem(ENTROPY, fo.Objective.from_functions(lambda w: w @ w / 2, lambda w: w))
    grow("from_functions, {} starts", 4, partial(runs, functions, "mirror_descent"))


def constraints() -> None:
    """20 steps of MD towards a point outside the set"""
    potentials = {"entropy": fo.potentials.entropy(), "Euclid": fo.potentials.euclidean()}
    potentials["p_norm(1.5)"] = fo.potentials.p_norm(1.5)
    sets = {
        "Simplex": lambda w: fo.Simplex(),
        "Affine": lambda w: fo.Affine([np.ones_like(w), np.arange(len(w)) % 2], [1, 0.5]),
        "Box": lambda w: fo.Box(w / 2, 2 * w),
        "Ball": lambda w: fo.Ball(np.linalg.norm(w)),
        "Ball, p = 1": lambda w: fo.Ball(1, p=1),
    }

    def prepare(potential: Any, make_set: Any, d: int) -> Callable[[], Any]:
        w0, goal = np.full(d, 1 / d), np.random.default_rng(0).exponential(2 / d, d)
        problem = fo.Problem(potential, fo.Objective("len(w)*sum((w - c)^2)/2", params={"c": goal}), make_set(w0))
        step = 0.1 / (d * np.ravel(potential.hessian([1 / d]) ** -1)[0])
        return partial(fo.mirror_descent, problem, w0, step, steps=20, save="last")

    for name, potential in potentials.items():
        for set_name, make_set in sets.items():
            grow(f"{name}, {set_name}, d = {{}}", 100, partial(prepare, potential, make_set))
    euclid = potentials["Euclid"]
    grow("Euclid, Sublevel, d = {}", 100, partial(prepare, euclid, lambda w: fo.Sublevel(euclid(w))))


def flows() -> None:
    """flows and modified equations"""
    problem, stiff = fo.Problem(ENTROPY, VALLEY), fo.Problem(ENTROPY, "(x - 1)^2 + 1e6*(y - x)^2")
    boxed = fo.Problem(ENTROPY, "(x - 2)^2 + (y - x)^2", fo.Box(0.2, 1.6))
    grow("save='all', {} starts", 400, lambda n: partial(fo.flow, problem, starts(n), 5))
    grow("t=inf, {} starts", 400, lambda n: partial(fo.flow, problem, starts(n), np.inf, save="last"))
    grow("stiff, {} starts", 20, lambda n: partial(fo.flow, stiff, starts(n), 5, save="last"))
    grow("in a Box, {} starts", 5, lambda n: partial(fo.flow, boxed, starts(n), 5, save="last"))
    modified = partial(fo.modified_flow, problem, "natural_gradient", t=1, step=0.001, terms=3, save="last")
    grow("modified flow, 3 terms, {} starts", 40, lambda n: partial(modified, starts(n)))
    grow("predicted error, {} starts", 40, lambda n: lambda: fo.compare(problem, starts(n), 1, step=0.01).predicted)

    def field(d: int) -> Callable[[], Any]:
        chain = " + ".join(f"(x{i} - x{i + 1}^2)^2" for i in range(d - 1))
        return partial(fo.modified_field, fo.Problem(fo.potentials.entropy(), chain), "mirror_descent")

    grow("modified field, d = {}", 2, field)


def learning() -> None:
    """ERM and the online rules, on 20 features"""

    def problem(loss: str, rows: int) -> Any:
        data = labelled(np.random.default_rng(0).normal(size=(rows, 20)))
        return fo.Problem(fo.potentials.euclidean(), fo.Objective(loss, data=data), fo.Ball(3))

    for name, loss in (("logistic", LOGISTIC), ("hinge", "max(0, 1 - y*dot(x, w))")):
        grow(f"erm, {name}, {{}} rows", 2000, lambda m, loss=loss: partial(fo.learning.erm, problem(loss, m), 0.01))
    grow("stability, {} rows", 50, lambda m: partial(fo.learning.stability, problem(LOGISTIC, m), 0.1))
    for rule in ("ftl", "btl", "ftrl", "linearized_ftrl", "mirror_descent"):
        step = None if rule in ("ftl", "btl") else 0.1

        def prepare(m: int, rule: str = rule, step: Any = step) -> Callable[[], Any]:
            rounds = problem(LOGISTIC, m)
            return lambda: fo.learning.online(rounds, rule, step).regret

        grow(f"online {rule}, {{}} rows", 100, prepare)


def rendered(draw: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[[], None]:
    def render() -> None:
        figure = Figure()
        draw(*arguments, ax=figure.add_subplot(), **options)
        FigureCanvasAgg(figure).draw()

    return render


def pictures() -> None:
    """each picture, rendered"""
    problem, w0 = fo.Problem(ENTROPY, VALLEY), [0.2, 2]
    for draw in (
        fo.plot.portrait,
        fo.plot.history,
        fo.plot.distance,
        fo.plot.objective,
        fo.plot.ellipses,
        fo.plot.balls,
    ):

        def prepare(steps: int, draw: Any = draw) -> Callable[[], None]:
            return rendered(draw, problem, fo.mirror_descent(problem, w0, 5 / steps, t=5))

        grow(f"{draw.__name__}, {{}} steps", 1000, prepare)
    grow("step, of 1/{}", 100, lambda n: rendered(fo.plot.step, problem, w0, 1 / n))
    grow("modified, {} steps", 30, lambda n: rendered(fo.plot.modified, problem, w0, 0.3 / n, 0.3))
    grow("closer, {} steps", 50, lambda n: rendered(fo.plot.closer, problem, 1 / n, 1))
    noisy = fo.Problem(ENTROPY, fo.Objective("(x - a)^2 + (y - b)^2", data=dict(zip("ab", starts(99).T, strict=True))))
    grow("cloud, {} steps", 100, lambda n: rendered(fo.plot.cloud, noisy, w0, 2 / n, 2, seed=0))
    flow = fo.flow(problem, w0, 5)
    grow("animation, {} frames", 5, lambda n: lambda: fo.plot.animate(problem, flow, frames=n).to_jshtml())


JOBS = [schemes, constraints, flows, learning, pictures]
