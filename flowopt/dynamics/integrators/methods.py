"""Starting one of SciPy's solvers, and making up for what each of them lacks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from flowopt.dynamics.integrators.adapter import LEAST_RTOL, Adapter
from flowopt.dynamics.integrators.dop853 import THROWN
from flowopt.dynamics.integrators.kinks import Pins
from flowopt.dynamics.system import System
from flowopt.memory import require_memory


@contextmanager
def started(
    method: type, system: System, adapter: Adapter, pins: Pins, t: float, state: np.ndarray, end: float, step: float
) -> Iterator[Any]:
    """A solver from `state` at `t` to `end`, whose first step is `step`."""
    functions: dict[str, Any] = {"fun": pins.slope if pins.pinned.any() else adapter.slope}
    options: dict[str, Any] = {"atol": adapter.allowed, "rtol": LEAST_RTOL, "first_step": min(step, end - t)}
    is_lsoda = method.__name__ == "LSODA"
    if _takes_jacobian(method):
        is_diagonal = adapter.has_jacobian and adapter.d > 1 and system.separable
        is_diagonal &= method.__name__ in ("LSODA", "Radau", "BDF")
        if not is_diagonal:
            require_memory(6.0 * adapter.d**2, f"The Jacobian in {adapter.d:,} coordinates", "Use an explicit method.")
        elif is_lsoda:
            options |= {"lband": 0, "uband": 0}
        if adapter.has_jacobian:
            functions["jac"] = partial(_jacobian, adapter, ~pins.pinned, is_diagonal, is_diagonal and not is_lsoda)
    with ExitStack() as stack:
        if is_lsoda and adapter.rate.callbacks:
            # LSODA keeps its callbacks for each thread, and loses them if a user's function runs it too.
            elsewhere = stack.enter_context(ThreadPoolExecutor(1))
            functions = {name: _on(elsewhere, function) for name, function in functions.items()}
        solver = method(functions.pop("fun"), t, state, end, **functions, **options)
        if is_lsoda:
            stack.callback(_free_work_arrays, solver)
        yield solver


def is_fooled(solver: Any, slope: Callable[[float, np.ndarray], np.ndarray], allowed: np.ndarray) -> bool:
    """Whether the slope of a field with kinks has jumped in a part of the step that the error estimate skips."""
    step = solver.t - solver.t_old
    if type(solver).__name__ == "DOP853":
        gap = step * (solver.A[-1] - solver.B) @ solver.K[:-1]
        return bool((np.abs(gap) > np.abs(solver.y - solver.y_old) + THROWN * allowed).any())
    if type(solver).__name__ != "Radau":
        return False
    path = solver.dense_output()
    slopes = [slope(0.0, path(solver.t_old + fraction * step)) for fraction in (0, 0.16, 0.32)]
    early, later = np.abs(np.diff(slopes, axis=0))
    return bool(((early > 100 * later) & (early * step > 100 * allowed)).any())


@cache
def _takes_jacobian(method: type) -> bool:
    return "jac" in inspect.signature(method).parameters


def _jacobian(adapter: Adapter, free: np.ndarray, is_diagonal: bool, is_sparse: bool, t: float, y: np.ndarray) -> Any:
    from scipy.sparse import diags_array

    matrix = adapter.jacobian(t, y, diagonal=is_diagonal) * (free if is_diagonal else free[:, None])
    return diags_array(matrix[0], format="csc") if is_sparse else matrix


def _on(thread: ThreadPoolExecutor, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda t, state: thread.submit(function, t, state).result()


def _free_work_arrays(solver: Any) -> None:
    """SciPy 1.17 and 1.18 take a reference to these in each step, and never give it back."""
    integrator = solver._lsoda_solver._integrator
    for array in integrator.rwork, integrator.iwork:
        array.resize(0, refcheck=False)
