"""One run through one of SciPy's solvers, a step at a time.

SciPy's solvers do not guard a domain, limit their own work, or notice that their answer is NaN. So each step is
checked here, and the solver starts afresh from the last good point when one is bad or meets a face.
"""

from __future__ import annotations

import inspect
import math
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import SAVE_LESS
from flowopt.dynamics.segment import STUCK, Options, Request, Segment
from flowopt.dynamics.status import DONE, MAX_STEPS
from flowopt.dynamics.system import System
from flowopt.dynamics.tolerance import state_tolerance
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.memory import require_memory
from flowopt.progress import progress

_EPSILON = 2.0**-52
# The error of a whole run is several times that of a step, and more so at low order.
_SAFETY = {"DOP853": 0.1, "Radau": 0.1, "BDF": 0.002}
_USUAL_SAFETY = 0.01
# A state that is this many tolerances outside the constraint has crossed a face.
_CROSSED = 100
# Every so many steps, a run is checked for chattering.
_WINDOW = 200
# Warning filters belong to the whole process.
_filters = threading.RLock()


def integrate(system: System, state: np.ndarray, request: Request, options: Options) -> Segment:
    """Integrate from one state (d,)."""
    run = _Run(system, state, request, options)
    with (
        _filters,
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
        progress("flow", request.end) as report,
    ):
        # What the solvers warn of shows in their status, and then in ours.
        warnings.filterwarnings("ignore", module=r"scipy\.(integrate|linalg)")
        outcome = run.finish(report)
    return run.segment(outcome)


@cache
def _takes_jacobian(method: type) -> bool:
    return "jac" in inspect.signature(method).parameters


class _Run:
    def __init__(self, system: System, state: np.ndarray, request: Request, options: Options) -> None:
        self._system, self._request, self._options = system, request, options
        self._d = d = len(state)
        layout = Layout(d)
        # Buffers that the routines are bound to, since SciPy calls them thousands of times.
        self._trial, self._rate, self._trial_w, self._seen, self._w, self._allowed, self._peak = np.full(
            (7, d), np.nan
        )
        self._peak[:] = 0
        self._held = layout.rows(d + 1)
        # SciPy's norm is a root mean square, which hides the error of one coordinate among many.
        safety = _SAFETY.get(options.method.__name__, _USUAL_SAFETY) / min(math.sqrt(d), 3)
        self._rate_routine = system.rate(layout, self._held)
        self._tolerance = state_tolerance(system, d, safety * options.rtol, safety * options.atol)
        self._hold = system.hold(layout, self._held)
        self._evaluate = self._rate_routine.prepared(1, self._rate, self._trial, self._trial_w)
        self._look = self._tolerance.prepared(1, self._allowed, self._seen, self._w, self._peak)

        self._times: list[np.ndarray] = []
        self._kept: list[tuple[float, np.ndarray, np.ndarray]] = []
        self._steps = 0
        self._is_inside(state)
        self._t, self._state, self._last_w = 0.0, self._seen.copy(), self._w.copy()
        self._window = self._t, self._state
        self._fastest = 0.0

    def finish(self, report: Callable[[float], None]) -> int:
        end = self._request.end
        bound, step = end, None
        self._holds_more()
        while self._t < end:
            solver = self._solver(bound, step)
            while solver.status == "running":
                if self._steps >= self._options.max_steps:
                    return MAX_STEPS
                solver.step()
                self._rate_routine.raise_pending()
                step = solver.t - self._t
                if solver.status == "failed" or not self._is_inside(solver.y):
                    # Go half as far, and only then look further.
                    step = (step if step > 0 else (bound - self._t) / 50) / 2
                    if step <= 4 * _EPSILON * self._t + 1e-300:
                        return STUCK
                    bound = self._t + step
                    self._allowed[:] = np.nan
                    self._is_inside(self._state)
                    break
                restart = self._accept(solver)
                if self._steps % _WINDOW == 0 and self._is_chattering():
                    return STUCK
                report(self._t)
                if restart or self._t == bound:
                    bound = end
                    break
        return DONE

    def segment(self, outcome: int) -> Segment:
        times, d = self._request.times, self._d
        if times is not None:
            state = np.concatenate([np.empty((0, d)), *self._times])
            t, w = times[: len(state)], apply(self._system.view, Layout(d), d, state)
        else:
            t, w, state = (np.array([point[k] for point in self._kept]) for k in range(3))
        kept = t[None], w.reshape(1, -1, d), state.reshape(1, -1, d), np.array([len(t)])
        last = np.array([self._t]), self._last_w[None], self._state[None]
        return Segment(*kept, *last, np.array([outcome]), np.array([self._steps]))

    def _slope(self, _t: float, state: np.ndarray) -> np.ndarray:
        self._trial[:] = state
        self._evaluate()
        return -self._rate

    def _solver(self, bound: float, step: float | None) -> Any:
        method, options = self._options.method, {}
        if step is None:
            slope = np.abs(self._slope(0.0, self._state))
            self._fastest = float(slope.max())
            step = float(np.min(self._allowed / slope)) / math.sqrt(self._options.rtol)
        if _takes_jacobian(method):
            options = self._jacobian_options()
        # The solver keeps this very array as its tolerance, so it follows the changes that each step makes.
        options |= {"atol": self._allowed, "rtol": 100 * _EPSILON}
        first_step = min(step if step > 0 else math.inf, bound - self._t)
        return method(self._slope, self._t, self._state, bound, first_step=first_step, **options)

    def _jacobian_options(self) -> dict[str, Any]:
        from scipy.sparse import diags_array

        d, method = self._d, self._options.method
        is_diagonal = d > 1 and self._system.separable and method.__module__.startswith("scipy.")
        if not is_diagonal:
            require_memory(6.0 * d * d, f"The Jacobian in {d:,} coordinates", "Use an explicit method.")
        if (product := self._system.jacobian(d)) is None:
            return {}
        is_banded = is_diagonal and method.__name__ == "LSODA"

        def jacobian(t: float, state: np.ndarray) -> Any:
            self._slope(t, state)
            directions = np.ones((1, d)) if is_diagonal else np.eye(d)
            columns = np.empty_like(directions)
            for column, direction in zip(columns, directions, strict=True):
                product(1, column, self._trial_w, direction)
            # It only steers Newton's iteration, so at a singular point any finite matrix will do.
            columns = -np.nan_to_num(columns, posinf=0, neginf=0)
            return (
                columns if is_banded else diags_array(columns[0], format="csc") if is_diagonal else columns.T
            )

        return {"jac": jacobian, **({"lband": 0, "uband": 0} if is_banded else {})}

    def _is_inside(self, state: np.ndarray) -> bool:
        """Look at a state: move it into the constraint, and find its point and its tolerances."""
        self._seen[:] = state
        self._look()
        return bool(self._allowed[0] > 0)

    def _has_crossed(self, state: np.ndarray) -> bool:
        is_inside = self._is_inside(state)
        return not is_inside or bool((np.abs(state - self._seen) > _CROSSED * self._allowed).any())

    def _holds_more(self) -> bool:
        if self._hold is None:
            return False
        before = self._held.copy()
        self._hold(1, self._w)
        return bool(((self._held != before) & (self._held != 0)).any())

    def _accept(self, solver: Any) -> bool:
        """Take the solver's step, or its part up to a face. Says whether the field has changed."""
        t, times = solver.t, self._request.times
        if self._hold is not None:
            t = self._first_crossing(solver)
        if times is not None:
            due = times[self._steps and times.searchsorted(self._t, "right") : times.searchsorted(t, "right")]
            if len(due):
                self._times.append(solver.dense_output()(due).T)
        self._t, self._state, self._last_w = t, self._seen.copy(), self._w.copy()
        self._steps += 1
        if self._request.every_step:
            self._kept.append((t, self._last_w, self._state))
            if self._steps * self._d % 2**20 < self._d:
                require_memory(4.0 * self._steps * self._d, "The steps of this flow", SAVE_LESS)
        return self._holds_more() or t < solver.t

    def _first_crossing(self, solver: Any) -> float:
        """When the step first goes through a face that is not held, or its end. That state is looked at."""
        path, inside = solver.dense_output(), self._t
        for outside in np.linspace(self._t, solver.t, 5)[1:]:
            if self._has_crossed(path(outside)):
                while inside < (middle := (inside + outside) / 2) < outside:
                    inside, outside = (
                        (inside, middle) if self._has_crossed(path(middle)) else (middle, outside)
                    )
                return outside if self._is_inside(path(outside)) else inside
            inside = outside
        return float(solver.t)

    def _is_chattering(self) -> bool:
        """Whether the last steps went nowhere, although the field is not small: as across a kink."""
        (then, before), self._window = self._window, (self._t, self._state)
        speed = float(np.abs(self._slope(0.0, self._state)).max())
        self._fastest = max(self._fastest, speed)
        loosest = self._options.atol + self._options.rtol * (1 + self._peak)
        is_still = (np.abs(self._state - before) <= 10 * _WINDOW * loosest).all()
        is_endless = (self._t - then) * self._options.max_steps < _WINDOW * (self._request.end - self._t)
        return bool(is_still and is_endless and speed > 1e-6 * self._fastest)
