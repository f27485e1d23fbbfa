"""The schemes and the flow in JAX, in each of the forms that may be the fastest."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.problems import Case


def on_all_cores(function: Callable[..., Any], *batches: np.ndarray) -> Callable[[], np.ndarray]:
    """A function of batches, with each device taking a share of them."""
    mapped, devices = jax.pmap(function), jax.device_count()
    shares = [batch.reshape(devices, -1, *batch.shape[1:]) for batch in batches]
    return lambda: np.concatenate(np.asarray(mapped(*shares)))


def on_one_device(function: Callable[..., Any], *arguments: Any) -> Callable[[], np.ndarray]:
    compiled, placed = jax.jit(function), jax.device_put(arguments)
    return lambda: np.asarray(compiled(*placed))


def both_ways(name: str, function: Callable[..., Any], *batches: np.ndarray) -> dict[str, Callable[[], np.ndarray]]:
    ways = {name: on_one_device(function, *batches)}
    if len(batches[0]) % jax.device_count() == 0:
        ways[f"{name}, pmap"] = on_all_cores(function, *batches)
    return ways


def stepper(case: Case, scheme: str, module: str = "jax") -> tuple[Any, Any, Any]:
    """(to the state, one step, from the state), on sequences of coordinates."""
    if scheme == "natural_gradient":
        field = case.function(case.field, module)
        return list, lambda w, step: [x + step * v for x, v in zip(w, field(w), strict=True)], list
    to_dual, to_primal, gradient = (case.function(f, module) for f in (case.to_dual, case.to_primal, case.gradient))

    def advance(theta: Any, step: Any) -> Any:
        return [x - step * g for x, g in zip(theta, gradient(to_primal(theta)), strict=True)]

    return to_dual, advance, to_primal


def scheme_runs(case: Case, scheme: str, w0: np.ndarray, step: np.ndarray, steps: int) -> dict[str, Any]:
    enter, advance, leave = stepper(case, scheme)

    def one(w: Any, size: Any) -> Any:
        state = jax.lax.fori_loop(0, steps, lambda _, s: jnp.stack(advance(s, size)), jnp.stack(enter(w)))
        return jnp.stack(leave(state))

    def by_hand(w: Any, size: Any) -> Any:
        return jnp.stack(leave(jax.lax.fori_loop(0, steps, lambda _, s: advance(s, size), enter(w.T))), axis=-1)

    if w0.ndim == 1:
        return {"JAX": on_one_device(one, w0, step), "JAX by hand": on_one_device(by_hand, w0, step)}
    return both_ways("JAX vmap", jax.vmap(one), w0, step) | both_ways("JAX by hand", by_hand, w0, step)


def diffrax_flow(case: Case, t: float, tolerance: float, times: Any = None) -> Callable[[Any], Any]:
    field = case.function(case.field, "jax")

    def solve(w0: Any) -> Any:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda _t, w, _: jnp.stack(field(w))),
            diffrax.Dopri8(),
            0.0,
            t,
            None,
            w0,
            stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance * 1e-3),
            saveat=diffrax.SaveAt(t1=True) if times is None else diffrax.SaveAt(ts=times),
            adjoint=diffrax.ForwardMode(),
            throw=False,
        )
        return solution.ys[-1] if times is None else solution.ys

    return solve
