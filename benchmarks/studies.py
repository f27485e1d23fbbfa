"""Whole studies."""

from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp

import flowopt as fo
from benchmarks.harness import best_time, race, report, show
from benchmarks.jax_peers import both_ways, diffrax_flow, stepper
from benchmarks.problems import Case, cases
from flowopt.kernels.cache import compilations

SCHEMES = ("mirror_descent", "natural_gradient")


def errors(problem: Any, w0: np.ndarray, t: float, step: Any = None) -> np.ndarray:
    return np.stack(list(fo.compare(problem, w0, t, step=step).error.values()), axis=-2)


def numpy_study(case: Case, w0: np.ndarray, t: float, sizes: np.ndarray, functions: Any) -> np.ndarray:
    field, steppers = functions
    options = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-15, "dense_output": True}
    flow = solve_ivp(lambda _, w: field(w.tolist()), (0, t), w0, **options).sol
    found = np.empty((len(SCHEMES), len(sizes)))
    for j, step in enumerate(sizes):
        steps = round(t / step)
        reference = flow(step * np.arange(steps + 1))
        for i, (enter, advance, leave) in enumerate(steppers):
            states = [enter(w0)]
            for _ in range(steps):
                states.append(advance(states[-1], step))
            found[i, j] = np.linalg.norm(leave(np.array(states).T) - reference, axis=0).max()
    return found


def whole_comparison() -> None:
    """compare, choosing its own steps; the peer is told them"""
    for case in cases(2):
        problem, w0 = case.problem(), case.starts(1)[0]
        sizes = fo.compare(problem, w0, 5).step
        functions = case.function(case.field, "math"), [stepper(case, scheme, "numpy") for scheme in SCHEMES]
        peer = partial(numpy_study, case, w0, 5, sizes, functions)
        race(
            case.name,
            partial(errors, problem, w0, 5),
            {"solve_ivp and NumPy": peer},
            3 if case.name == "coupled" else 20,
            rtol=1e-5,
        )


def jax_study(case: Case, counts: list[int], w0: Any) -> Any:
    times = np.linspace(0, 1, counts[-1] + 1)[1:]
    flow = jax.vmap(diffrax_flow(case, 1.0, 1e-10, times))(w0).transpose(1, 2, 0)

    def largest_error(scheme: str, count: int) -> Any:
        enter, advance, leave = stepper(case, scheme)

        def one_step(carry: Any, reference: Any) -> Any:
            state = advance(carry[0], 1 / count)
            distance = sum((x - y) ** 2 for x, y in zip(leave(state), reference, strict=True))
            return (state, jnp.maximum(carry[1], distance)), None

        every = counts[-1] // count
        return jnp.sqrt(jax.lax.scan(one_step, (enter(w0.T), jnp.zeros(len(w0))), flow[every - 1 :: every])[0][1])

    return jnp.array([[largest_error(scheme, count) for count in counts] for scheme in SCHEMES]).transpose(2, 0, 1)


def grid_of_starts() -> None:
    """compare over a 100 by 100 grid of starts, at four step sizes"""
    counts = [128, 256, 512, 1024]
    for case in cases(2):
        w0 = np.stack(np.meshgrid(*[np.linspace(*case.box, 100)] * 2), axis=-1).reshape(-1, 2)
        ours = partial(errors, case.problem(), w0, 1.0, 1 / np.array(counts))
        race(case.name, ours, both_ways("JAX with diffrax", partial(jax_study, case, counts), w0), 2, rtol=1e-3)


def bifurcation() -> None:
    """a bifurcation diagram of 2,000 step sizes by 10,000 steps"""
    step = np.linspace(1.5, 2.9, 2000)
    problem = fo.Problem("w*log(w) - w", "(w - 1)^2/2")
    for scheme, enter, advance, leave in (
        ("mirror_descent", jnp.log, lambda theta, size: theta - size * (jnp.exp(theta) - 1), jnp.exp),
        ("natural_gradient", jnp.asarray, lambda w, size: w - size * w * (w - 1), jnp.asarray),
    ):

        def diagram(size: Any, enter: Any = enter, advance: Any = advance, leave: Any = leave) -> Any:
            state = jax.lax.fori_loop(0, 10_000 - 256, lambda _, s: advance(s, size), enter(jnp.full_like(size, 0.5)))
            return leave(jax.lax.scan(lambda s, _: (advance(s, size),) * 2, state, length=256)[1]).T

        seconds, points = best_time(lambda s=scheme: fo.bifurcation(problem, s, 0.5, step, steps=10_000).points)
        times = {}
        for name, peer in both_ways("JAX", diagram, step).items():
            times[name], theirs = best_time(peer)
            # Chaotic orbits part ways by rounding.
            np.testing.assert_allclose(points[step < 2.4, -1, 0], theirs[step < 2.4, -1], rtol=1e-9)
        report(scheme, seconds, times, 2)


def scipy_lines(field: Any, _plane: Any, window: Any, seeds: np.ndarray, lengths: np.ndarray, sign: float) -> Any:
    """What `streams._follow` does: flows at unit speed on the screen, which end at rest or outside the window."""

    def direction(_: float, w: np.ndarray) -> np.ndarray:
        velocity = np.array(field(w.tolist()))
        return sign * velocity / np.hypot(*velocity / window.span)

    def ends(_: float, w: np.ndarray) -> float:
        return min(*(w - window.low), *(window.high - w), np.hypot(*field(w.tolist())) - 1e-2)

    ends.terminal = True
    lines = np.full((len(seeds), len(lengths), 2), np.nan)
    for line, seed in zip(lines, seeds, strict=True):
        path = solve_ivp(direction, (0, lengths[-1]), seed, t_eval=lengths, events=ends, rtol=1e-5, atol=1e-8).y
        line[: np.shape(path)[-1]] = np.reshape(path, (2, -1)).T
    return lines, lines


def drawn_portrait(problem: Any) -> float:
    """Render a portrait, and give the count of the points on its stream lines."""
    figure = Figure()
    ax = fo.plot.portrait(problem, ax=figure.add_subplot())
    FigureCanvasAgg(figure).draw()
    return sum(len(line) for c in ax.collections if c.get_label() == "stream lines" for line in c.get_segments())


def portrait() -> None:
    """a default portrait with 400 stream lines, rendered; the peer changes only how they are integrated"""
    for case in cases(2):
        problem, lines = case.problem(), partial(scipy_lines, case.function(case.field, "math"))
        peer = mock.patch("flowopt.plot.streams._follow", lines)(partial(drawn_portrait, problem))
        race(case.name, partial(drawn_portrait, problem), {"lambdify and solve_ivp": peer}, 2, rtol=0.2)
    explorer = fo.plot.explore(fo.Problem(fo.potentials.hyperbolic(0.1), "(x + 2*y - 1)^2"), [0, 0], 0.1, t=5)
    before = compilations()
    for name in ("step", "beta"):
        slider = explorer.sliders[name]
        seconds, _ = best_time(lambda slider=slider: setattr(slider, "value", slider.value * 0.95))
        print(f"  {f'the slider for {name}':38} {show(seconds)}   {compilations() - before} compilations")


JOBS = [whole_comparison, grid_of_starts, bifurcation, portrait]
