"""One run through one of SciPy's solvers, a step at a time.

SciPy's solvers do not guard a domain, limit their own work, or notice that their answer is NaN. So each step is
reviewed here, and the solver starts afresh from the last good point after a bad step, an event or a stall.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import SAVE_LESS
from flowopt.dynamics.integrators import methods
from flowopt.dynamics.integrators.adapter import Adapter, quiet_solvers
from flowopt.dynamics.integrators.events import first_event
from flowopt.dynamics.integrators.kinks import Pins
from flowopt.dynamics.integrators.review import COARSE
from flowopt.dynamics.integrators.segment import STUCK, Options, Request, Runs, Segment
from flowopt.dynamics.integrators.tolerance import DEPTH, PEAK, REACH
from flowopt.dynamics.status import DONE, IMPRECISE, MAX_STEPS
from flowopt.dynamics.system import System
from flowopt.memory import require_memory
from flowopt.progress import progress
from flowopt.solvers.search import EPSILON
from flowopt.symbolic.features import ORDER

# Every so many steps, a run is checked for having stalled.
_WINDOW = 200
_MOST_NUDGES = 8
# Outcomes beside those of a run: go on with this solver, or with a new one.
_CONTINUE, _RESTART = -1, -2


def integrate(system: System, run: Runs, request: Request, options: Options, *, may_switch: bool) -> Segment:
    """Integrate one run. If it `may_switch`, nobody has asked for this method, and another may take its place."""
    with quiet_solvers(), progress("flow", request.end) as report:
        walk = _Walk(system, run, request, options, may_switch)
        outcome = walk.finish(report)
    return walk.segment(outcome)


class _Walk:
    def __init__(self, system: System, run: Runs, request: Request, options: Options, may_switch: bool) -> None:
        self._system, self._request, self._options, self._may_switch = system, request, options, may_switch
        self._adapter = adapter = Adapter(system, run, options)
        self._faces, self._pins = adapter.faces, Pins(adapter)
        self._has_kinks = system.has_kinks
        # The last good point.
        self._t, self._state, self._w = 0.0, adapter.state.copy(), adapter.w.copy()
        self._steps = self._nudges = 0
        self._restarted = 0.0
        self._kept: list[tuple[float, np.ndarray, np.ndarray]] = []
        self._window = self._t, self._state
        # How far the next solver may go, and its first step, or 0 for a guess.
        self._bound, self._step = request.end, 0.0

    def finish(self, report: Callable[[float], None]) -> int:
        adapter, outcome = self._adapter, _RESTART
        while outcome == _RESTART and self._t < self._request.end:
            if not (adapter.look(self._state) and np.isfinite(self._pins.slope(0.0, self._state)).all()):
                return STUCK
            if self._pins.misleads(self._state):
                return STUCK
            self._restarted = self._t
            start = self._t, self._state, self._bound, self._step or adapter.first_step()
            with methods.started(self._options.method, self._system, adapter, self._pins, *start) as solver:
                while (outcome := self._advance(solver)) == _CONTINUE:
                    report(self._t)
        return max(outcome, DONE)

    def segment(self, outcome: int) -> Segment:
        d = self._adapter.d
        t, w, state = (np.array([point[k] for point in self._kept]) for k in range(3))
        kept = t[None], w.reshape(1, -1, d), state.reshape(1, -1, d), np.array([len(t)])
        last = np.array([self._t]), self._w[None], self._state[None]
        return Segment(*kept, *last, np.array([outcome]), np.array([self._steps]))

    def _advance(self, solver: Any) -> int:
        if self._steps >= self._options.max_steps:
            return MAX_STEPS
        verdict, end = self._attempt(solver), self._request.end
        self._step = solver.t - self._t
        if verdict == COARSE:
            return IMPRECISE
        if verdict > 1:
            # Go less far, and only then look further.
            self._step = (self._step or (self._bound - self._t) / 50) * max(0.9 / verdict ** (1 / ORDER), 0.2)
            self._bound = self._t + self._step
            return _RESTART if self._step > 4 * EPSILON * self._t + 1e-300 else self._recover(solver, is_halted=True)
        has_changed = self._accept(solver)
        if self._steps % _WINDOW == 0 and self._t < end:
            outcome = self._recover(solver, is_halted=self._t == self._window[0])
            self._window = self._t, self._state
            if outcome != _CONTINUE:
                return outcome
        # These keep a Jacobian that has become far too large, since that makes every correction look small.
        is_stale = type(solver).__name__ in ("Radau", "BDF") and self._t > 10 * self._restarted
        if has_changed or is_stale or self._t == self._bound:
            self._bound = end
            return _RESTART
        return _CONTINUE

    def _attempt(self, solver: Any) -> float:
        """Take a step, look at its end, and give the review's verdict."""
        adapter, review, unsound = self._adapter, self._adapter.review, 100.0
        try:
            solver.step()
        except ValueError as error:
            if "infs or NaNs" not in str(error):
                raise
            return unsound  # Radau's linear algebra refuses the slope outside the domain.
        finally:
            adapter.rate.raise_pending()
        if solver.status == "failed" or not adapter.look(solver.y):
            return unsound
        if self._has_kinks and methods.is_fooled(solver, self._pins.slope, adapter.allowed):
            return unsound
        if review.routine is None:
            return 0.0
        if review.has_features:
            review.start[:], review.middle[:] = self._w, solver.dense_output()((self._t + solver.t) / 2)
        review.routine(1, verdict := np.empty(1), adapter.state, adapter.w, adapter.on_w)
        return float(verdict[0])

    def _slacks(self, state: np.ndarray) -> np.ndarray:
        own = self._pins.slacks(state) if self._pins.pinned.any() else ()
        if not self._faces:
            return np.asarray(own)
        self._faces.slacks(1, slacks := np.empty(self._faces.count), state.copy(), self._adapter.trial_w)
        return np.append(slacks, own)

    def _allowance(self, step: float) -> np.ndarray:
        adapter, allowance = self._adapter, np.empty(self._faces.count if self._faces else 0)
        if self._faces:
            self._faces.allowance(1, allowance, adapter.w, adapter.on_w, np.array([step]))
        return np.append(allowance, adapter.allowed[self._pins.pinned] / step)

    def _accept(self, solver: Any) -> bool:
        """Take the solver's step, or its part up to an event. Says whether the field has changed."""
        adapter, event, path = self._adapter, None, None
        if (self._faces or self._pins.pinned.any()) and solver.t > self._t:
            path = solver.dense_output()
            event = first_event(lambda t: self._slacks(path(t)), self._allowance, self._t, solver.t)
        if path and event is not None:
            state = path(event)
            adapter.look(self._pins.release(state) if self._pins.pinned.any() else state)
        self._keep(solver.t if event is None else event, lambda times: (path or solver.dense_output())(times).T)
        if event is not None:
            adapter.update_faces(self._step)
        return event is not None

    def _keep(self, t: float, path: Callable[[np.ndarray], np.ndarray]) -> None:
        """Move on to the state last looked at."""
        if (times := self._request.times) is not None:
            due = times[self._steps and times.searchsorted(self._t, "right") : times.searchsorted(t, "right")]
            states = np.ascontiguousarray(path(due) if len(due) else due)
            for time, state in zip(due, states, strict=True):
                self._adapter.view(1, w := self._w.copy(), state)
                self._kept.append((time, w, state))
        self._t, self._state, self._w = t, self._adapter.state.copy(), self._adapter.w.copy()
        self._steps += 1
        if self._request.every_step:
            self._kept.append((t, self._w, self._state))
            if (numbers := self._steps * len(self._w)) % 2**20 < len(self._w):
                require_memory(4.0 * numbers, "The steps of this flow", SAVE_LESS)

    def _recover(self, solver: Any, *, is_halted: bool) -> int:
        """Deal with the cause of a stall, if the run has stalled: a kink, rounding, or stiffness unseen."""
        adapter, pins, state, (then, before) = self._adapter, self._pins, self._state, self._window
        step, moved = (self._t - then) / _WINDOW, np.abs(state - before)

        def needs_over(steps: int) -> bool:
            return is_halted or bool(step * steps < self._request.end - self._t and self._t < 2 * then)

        if not (is_halted or (needs_over(10 * _WINDOW) and (moved <= 0.01 * (1 + np.abs(state).max())).all())):
            pins.tried[:] = False
            return _CONTINUE
        adapter.look(state)
        # In so short a time, a point so close to its rest moves the others by less than the tolerance.
        soon = min(self._options.rtol ** (2 / 3), 30 * _WINDOW * step / (self._t or 1) + 100 * EPSILON) * self._t
        is_stuck = is_halted or (needs_over(self._options.max_steps) and (moved <= 1e5 * adapter.allowed).all())
        if (rest := pins.catch(state, soon)) is not None:
            self._state, self._w = rest, adapter.w.copy()
        elif is_stuck and (pins.jumps(state) or self._system.separable) and pins.is_minimum(state):
            self._keep(self._request.end, lambda times: np.tile(state, (len(times), 1)))
            return DONE
        elif is_halted or (is_stuck and pins.jumps(state)):
            return STUCK
        elif type(solver).__name__ == "LSODA" and not solver.njev and self._nudges < _MOST_NUDGES:
            self._reveal_stiffness()
        elif type(solver).__name__ == "LSODA" and self._may_switch and not adapter.has_jacobian:
            from scipy.integrate import Radau

            # LSODA's differences for the Jacobian straddle a thin layer, such as Adam's. Radau's adapt to it.
            self._options = self._options._replace(method=Radau)
        else:
            is_noisy = 100 * step * pins.noise(state) > adapter.allowed
            is_hopeless = is_noisy.any() and not self._loosens() and needs_over(self._options.max_steps // 20)
            return IMPRECISE if is_hopeless else _CONTINUE
        self._bound, self._step = self._request.end, 0.0
        return _RESTART

    def _loosens(self) -> bool:
        """Let the tolerances that nobody asked for yield to the slope's rounding. rtol and atol stay."""
        scales = self._adapter.tolerance.scales
        before = scales.copy()
        scales[PEAK] = np.maximum(scales[PEAK], np.minimum(10 * (scales[PEAK] + 1), 0.1 / self._options.rtol))
        scales[REACH] = np.maximum(scales[REACH], np.minimum(1e3 * scales[REACH], 1 + np.abs(self._w)))
        scales[DEPTH] /= 1e20
        return bool((scales[REACH:DEPTH] > 2 * before[REACH:DEPTH]).any() or (before[DEPTH] > 1).any())

    def _reveal_stiffness(self) -> None:
        """Nudge the state along its fastest modes, for LSODA cannot see stiffness in errors that are only rounding."""
        adapter, slope = self._adapter, self._pins.slope
        self._nudges += 1
        offset = adapter.allowed * np.random.default_rng(self._nudges).normal(size=adapter.d) * ~self._pins.pinned
        fast = slope(0.0, self._state + offset) - slope(0.0, self._state)
        if adapter.look(self._state + 30 * fast / np.abs(fast / adapter.allowed).max()):
            self._state = adapter.state.copy()
