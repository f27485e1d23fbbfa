"""Flows. Each side gets the loosest tolerance, in half decades, at which it reaches a given error."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import heyoka
import jax
import numpy as np
import sympy as sp
from scipy.integrate import solve_ivp

import flowopt as fo
from benchmarks.harness import best_time, report
from benchmarks.jax_peers import diffrax_flow, on_all_cores, on_one_device
from benchmarks.problems import Case, cases

HORIZON = 5.0
Solver = Callable[[float], Callable[[], np.ndarray]]


def heyoka_system(case: Case) -> list[Any]:
    return [(heyoka.from_sympy(x), heyoka.from_sympy(v)) for x, v in zip(case.w, case.field, strict=True)]


def heyoka_one(case: Case, w0: np.ndarray, tolerance: float) -> Callable[[], np.ndarray]:
    integrator = heyoka.taylor_adaptive(heyoka_system(case), w0, tol=tolerance)

    def solve() -> np.ndarray:
        integrator.time, integrator.state[:] = 0.0, w0
        integrator.propagate_until(HORIZON)
        return integrator.state.copy()

    return solve


def heyoka_batch(case: Case, w0: np.ndarray, tolerance: float, width: int = 32) -> Callable[[], np.ndarray]:
    """Batch mode, with an integrator for each core. A wide batch spreads the cost of each call from Python."""
    shares = w0.reshape(jax.device_count(), -1, width, w0.shape[1]).transpose(0, 1, 3, 2).copy()
    integrators = [heyoka.taylor_adaptive_batch(heyoka_system(case), share[0], tol=tolerance) for share in shares]
    pool = ThreadPoolExecutor(len(shares))

    def solve_share(integrator: Any, share: np.ndarray) -> np.ndarray:
        ends, state = np.empty_like(share), integrator.state
        for k, starts in enumerate(share):
            integrator.set_time(0.0)
            state[:] = starts
            integrator.propagate_until(HORIZON)
            ends[k] = state
        return ends.transpose(0, 2, 1)

    return lambda: np.reshape(list(pool.map(solve_share, integrators, shares)), w0.shape)


def scipy_one(case: Case, w0: np.ndarray, method: str, tolerance: float) -> Callable[[], np.ndarray]:
    field = case.function(case.field, "math")
    options = {"method": method, "rtol": max(tolerance, 3e-14), "atol": tolerance * 1e-3}
    if method == "LSODA":
        jacobian = case.function(sp.Matrix(case.field).jacobian(case.w).tolist(), "math")
        options["jac"] = lambda _, w: np.array(jacobian(w.tolist()))
    return lambda: solve_ivp(lambda _, w: field(w.tolist()), (0, HORIZON), w0, **options).y[:, -1]


def at_error(make: Solver, truth: np.ndarray, error: float) -> tuple[float, float]:
    """The time at the loosest tolerance that reaches an error, or else at the tightest, and the error there."""
    for tolerance in 10.0 ** -np.arange(5, 16, 0.5):
        if (achieved := np.abs((solve := make(tolerance))() - truth).max()) <= error:
            break
    return best_time(solve)[0], achieved


def race_at_equal_error(
    case: Case, w0: np.ndarray, method: str, error: float, contests: list[tuple[dict[str, Solver], float | None]]
) -> None:
    truth, problem = (heyoka_one if w0.ndim == 1 else heyoka_batch)(case, w0, 1e-18)(), case.problem()

    def ours(tolerance: float) -> Callable[[], np.ndarray]:
        return lambda: fo.flow(problem, w0, HORIZON, method=method, rtol=max(tolerance, 3e-14), save="last").final

    seconds, achieved = at_error(ours, truth, error)
    assert achieved <= error
    for peers, target in contests:
        found = {name: at_error(make, truth, error) for name, make in peers.items()}
        times, theirs = {name: time for name, (time, _) in found.items()}, min(found.values())[1]
        report(f"{case.name}, to {error:.0e}", seconds, times, target, f"(errors {achieved:.0e} and {theirs:.0e})")


def race_batches(case: Case) -> None:
    w0 = case.starts(4096)

    def mapped(place: Any, tolerance: float) -> Any:
        return place(jax.vmap(diffrax_flow(case, HORIZON, tolerance)), w0)

    batches = {f"heyoka, batches of {n}": partial(heyoka_batch, case, w0, width=n) for n in (8, 32)}
    vmaps = {"diffrax vmap": partial(mapped, on_one_device), "diffrax vmap, pmap": partial(mapped, on_all_cores)}
    race_at_equal_error(case, w0, "auto", 1e-8, [(batches, 2), (vmaps, 20)])
    race_at_equal_error(case, w0, "auto", 1e-12, [(batches, 1.5)])


def many_flows() -> None:
    """4,096 flows"""
    for case in cases(2):
        race_batches(case)


def one_flow_in_scipy() -> None:
    """one flow, by default"""
    for case in cases(2):
        w0 = case.starts(1)[0]
        peers = {f"lambdify, {method}": partial(scipy_one, case, w0, method) for method in ("DOP853", "LSODA")}
        race_at_equal_error(case, w0, "auto", 1e-9, [(peers, 2)])


def one_compiled_flow() -> None:
    """one flow, with method="compiled" """
    for case in cases(2):
        w0 = case.starts(1)[0]

        def jitted(tolerance: float, case: Case = case, w0: np.ndarray = w0) -> Any:
            return on_one_device(diffrax_flow(case, HORIZON, tolerance), w0)

        target = 1 if case.name == "coupled" else 2
        contests = [({"diffrax": jitted}, target), ({"heyoka": partial(heyoka_one, case, w0)}, None)]
        race_at_equal_error(case, w0, "compiled", 1e-9, contests)


JOBS = [many_flows, one_flow_in_scipy, one_compiled_flow]
