"""One run through one of SciPy's solvers, a step at a time.

SciPy's solvers do not guard a domain, limit their own work, or notice that their answer is NaN. So each step
is checked here, and the solver starts afresh from the last good point when one is bad or meets a face.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import SAVE_LESS
from flowopt.dynamics.integrators.adapter import LEAST_RTOL, Adapter, quiet_solvers
from flowopt.dynamics.integrators.segment import STUCK, Options, Request, Segment
from flowopt.dynamics.status import DONE, MAX_STEPS
from flowopt.dynamics.system import System
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.memory import require_memory
from flowopt.progress import progress
from flowopt.solvers.search import EPSILON

# A state that is this many tolerances outside the constraint has crossed a face.
_CROSSED = 100
# Every so many steps, a run is checked for having stalled.
_WINDOW = 200
_MOST_NUDGES = 8
# LSODA goes on when its steps no longer add to the time. This far out, that is a blow-up.
_FAR = 1e30


def integrate(system: System, state: np.ndarray, request: Request, options: Options) -> Segment:
    """Integrate from one state (d,)."""
    run = _Run(system, state, request, options)
    with quiet_solvers(), progress("flow", request.end) as report:
        outcome = run.finish(report)
    return run.segment(outcome)


@cache
def _takes_jacobian(method: type) -> bool:
    return "jac" in inspect.signature(method).parameters


class _Run:
    def __init__(self, system: System, state: np.ndarray, request: Request, options: Options) -> None:
        self._system, self._request, self._options = system, request, options
        self._adapter = adapter = Adapter(system, state, options)
        self._hold = system.hold(Layout(adapter.d), adapter.held)
        self._may_miss_kinks = options.method.__name__ == "Radau" and system.problem.objective.routines.has_kinks
        # The last good point.
        self._t, self._state, self._w = 0.0, adapter.state.copy(), adapter.w.copy()
        self._steps = 0
        self._at_times: list[np.ndarray] = []
        self._at_steps: list[tuple[float, np.ndarray, np.ndarray]] = []
        self._windows = ((self._t, self._state),) * 2
        self._size = np.abs(self._w)
        self._nudges = 0
        self._fastest = float(np.abs(adapter.slope(0.0, state)).max())

    def finish(self, report: Callable[[float], None]) -> int:
        adapter, end = self._adapter, self._request.end
        if not np.isfinite(self._fastest):
            return STUCK
        self._holds_more()
        bound, step = end, adapter.first_step()
        while self._t < end:
            solver = self._solver(bound, step)
            while solver.status == "running":
                if self._steps >= self._options.max_steps:
                    return MAX_STEPS
                is_sound = self._takes_sound_step(solver)
                step = solver.t - self._t
                if not is_sound:
                    # Go half as far, and only then look further.
                    step = (step if step > 0 else (bound - self._t) / 50) / 2
                    if step <= 4 * EPSILON * self._t + 1e-300:
                        if not self._lands():
                            return STUCK
                        bound, step = end, 0.0
                        break
                    bound = self._t + step
                    adapter.look(self._state)
                    break
                has_changed = self._accept(solver)
                if self._steps % _WINDOW == 0:
                    if self._lands():
                        bound, step = end, 0.0
                        break
                    self._windows = self._windows[1], (self._t, self._state)
                    is_crawling = type(solver).__name__ == "LSODA" and self._is_crawling()
                    if is_crawling and not solver.njev and self._reveals_stiffness():
                        break
                    if not (is_crawling and solver.njev and self._loosens()) and self._is_stuck():
                        return STUCK
                report(self._t)
                if has_changed or self._t == bound:
                    bound = end
                    break
        return DONE

    def segment(self, outcome: int) -> Segment:
        times, d = self._request.times, self._adapter.d
        if times is not None:
            state = np.concatenate([np.empty((0, d)), *self._at_times])
            t, w = times[: len(state)], apply(self._system.view, Layout(d), d, state)
        else:
            t, w, state = (np.array([point[k] for point in self._at_steps]) for k in range(3))
        kept = t[None], w.reshape(1, -1, d), state.reshape(1, -1, d), np.array([len(t)])
        last = np.array([self._t]), self._w[None], self._state[None]
        return Segment(*kept, *last, np.array([outcome]), np.array([self._steps]))

    def _solver(self, bound: float, step: float) -> Any:
        adapter, method = self._adapter, self._options.method
        options = self._jacobian_options() if _takes_jacobian(method) else {}
        options |= {"atol": adapter.allowed, "rtol": LEAST_RTOL}
        first_step = min(step if step > 0 else adapter.first_step(), bound - self._t)
        return method(adapter.slope, self._t, self._state, bound, first_step=first_step, **options)

    def _jacobian_options(self) -> dict[str, Any]:
        from scipy.sparse import diags_array

        adapter, method, d = self._adapter, self._options.method, self._adapter.d
        if self._system.has_jacobian and d > 1 and self._system.separable:
            diagonal = partial(adapter.jacobian, diagonal=True)
            if method.__name__ == "LSODA":
                return {"jac": lambda t, state: diagonal(t, state), "lband": 0, "uband": 0}
            if method.__name__ in ("Radau", "BDF"):
                return {"jac": lambda t, state: diags_array(diagonal(t, state)[0], format="csc")}
        require_memory(6.0 * d * d, f"The Jacobian in {d:,} coordinates", "Use an explicit method.")
        return {"jac": adapter.jacobian} if self._system.has_jacobian else {}

    def _lands(self) -> bool:
        """Put at 0 the coordinates of the state that are arriving there to rest, and say whether any were.

        Where the slope is like a root of the state, that takes a finite time, and no step is short enough.
        """
        adapter, state = self._adapter, self._state
        slope = adapter.slope(0.0, state)
        # In so short a time, a point so close to its rest moves the others by less than the tolerance.
        is_due = np.abs(state) < self._options.rtol ** (2 / 3) * self._t * np.abs(slope)
        is_due &= np.abs(state) < 1e-3 * adapter.peak
        is_there = np.abs(self._w) < 10 * self._options.atol
        arriving = (np.sign(state) * slope < 0) & (is_due | is_there)
        if not arriving.any():
            return False
        # Closer in, such a slope is smaller, but far from in proportion. Across a kink it is no smaller.
        share = adapter.slope(0.0, np.where(arriving, 1e-12 * state, state)) / slope
        arriving &= (share > 1e-11) & (share < 0.5) & (adapter.slope(0.0, np.where(arriving, 0.0, state)) == 0)
        if has_landed := bool(arriving.any() and adapter.look(np.where(arriving, 0.0, state))):
            self._state, self._w = adapter.state.copy(), adapter.w.copy()
        else:
            adapter.look(state)
        return has_landed

    def _takes_sound_step(self, solver: Any) -> bool:
        """Take a step, and look at its end."""
        try:
            solver.step()
        except ValueError as error:
            if "infs or NaNs" not in str(error):
                raise
            return False  # Radau's linear algebra refuses the slope outside the domain.
        finally:
            self._adapter.rate.raise_pending()
        if solver.status == "failed" and self._adapter.rate.callbacks and type(solver).__name__ == "LSODA":
            from scipy.integrate import BDF

            # LSODA fails if the user's function runs it too.
            self._options = self._options._replace(method=BDF)
        if solver.status == "failed" or (self._may_miss_kinks and self._has_missed_a_kink(solver)):
            return False
        return self._adapter.look(solver.y)

    def _has_missed_a_kink(self, solver: Any) -> bool:
        """Whether the slope jumps before Radau's first node, where its error estimate can be blind."""
        step, path = solver.t - self._t, solver.dense_output()
        slopes = [self._adapter.slope(0.0, path(self._t + fraction * step)) for fraction in (0, 0.16, 0.32)]
        early, later = np.abs(np.diff(slopes, axis=0))
        return bool(((early > 100 * later) & (early * step > _CROSSED * self._adapter.allowed)).any())

    def _accept(self, solver: Any) -> bool:
        """Take the solver's step, or its part up to a face. Says whether the field has changed."""
        t = solver.t if self._hold is None else self._first_crossing(solver)
        if (times := self._request.times) is not None:
            due = times[self._steps and times.searchsorted(self._t, "right") : times.searchsorted(t, "right")]
            if len(due):
                self._at_times.append(solver.dense_output()(due).T)
        self._t, self._state, self._w = t, self._adapter.state.copy(), self._adapter.w.copy()
        self._steps += 1
        if self._request.every_step:
            self._at_steps.append((t, self._w, self._state))
            if (numbers := self._steps * len(self._w)) % 2**20 < len(self._w):
                require_memory(4.0 * numbers, "The steps of this flow", SAVE_LESS)
        return self._holds_more() or t < solver.t

    def _holds_more(self) -> bool:
        if self._hold is None:
            return False
        held = self._adapter.held
        before = held.copy()
        self._hold(1, self._adapter.w)
        return bool(((held != before) & (held != 0)).any())

    def _first_crossing(self, solver: Any) -> float:
        """When the step first goes through a face that is not held, or its end. That state is looked at."""
        adapter, path, inside = self._adapter, solver.dense_output(), self._t

        def has_crossed(t: float) -> bool:
            state = path(t)
            return not (adapter.look(state) and (abs(state - adapter.state) <= _CROSSED * adapter.allowed).all())

        # A coordinate can graze a face and be back within the step, so look also at where each one turns.
        first, half, last = path(np.linspace(self._t, solver.t, 3)).T
        turns = np.round(64 * (3 * first - 4 * half + last) / (first - 2 * half + last)).clip(0, 256)
        places = np.union1d(turns[turns > 0], [64, 128, 192, 256]).astype(int)
        for outside in np.linspace(self._t, solver.t, 257)[places]:
            if has_crossed(outside):
                while inside < (middle := (inside + outside) / 2) < outside:
                    inside, outside = (inside, middle) if has_crossed(middle) else (middle, outside)
                return next(float(t) for t in (outside, inside) if adapter.look(path(t)) or t == inside)
            inside = outside
        return float(solver.t)

    def _needs_over(self, steps: int) -> bool:
        """Whether so many steps like the last ones would not reach the end, and they are not growing."""
        then = self._windows[0][0]
        return bool((self._t - then) * steps < _WINDOW * (self._request.end - self._t) and self._t < 2 * then)

    def _has_moved_under(self, distance: Any) -> bool:
        return bool((np.abs(self._state - self._windows[0][1]) <= distance).all())

    def _is_crawling(self) -> bool:
        return self._needs_over(10 * _WINDOW) and self._has_moved_under(0.01 * (1 + np.abs(self._state).max()))

    def _loosens(self) -> bool:
        """Loosen the state's own tolerance, which the gradient's rounding can exceed. That on w stays."""
        peak = self._adapter.peak
        can_grow = peak * self._options.rtol < 0.01
        peak[can_grow] = 10 * (peak[can_grow] + 1)
        return bool(can_grow.any())

    def _reveals_stiffness(self) -> bool:
        """Nudge the state along its fastest modes, for LSODA cannot see stiffness in errors that are only rounding."""
        adapter = self._adapter
        if self._nudges == _MOST_NUDGES:
            return False
        self._nudges += 1
        offset = adapter.allowed * np.random.default_rng(self._nudges).normal(size=adapter.d)
        fast = adapter.slope(0.0, self._state + offset) - adapter.slope(0.0, self._state)
        if adapter.look(self._state + 30 * fast / np.abs(fast / adapter.allowed).max()):
            self._state = adapter.state.copy()
        return adapter.look(self._state)

    def _is_stuck(self) -> bool:
        """Whether the last steps went nowhere, although the field is not small: as across a kink."""
        speed = float(np.abs(self._adapter.slope(0.0, self._state)).max())
        self._fastest = max(self._fastest, speed)
        if self._t == self._windows[0][0] and np.abs(self._w).max() > _FAR:
            return True
        size, before, self._size = np.abs(self._w), self._size, np.abs(self._w)
        if (1.001 * size + 1e4 * self._options.atol < before).any():
            return False  # The state may barely move while the point is still on its way to 0.
        loosest = self._options.atol + self._options.rtol * (1 + np.abs(self._state))
        is_still = self._has_moved_under(10 * _WINDOW * loosest)
        return is_still and self._needs_over(self._options.max_steps) and speed > 1e-6 * self._fastest
