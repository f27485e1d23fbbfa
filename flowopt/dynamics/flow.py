"""Following a flow: the gradient flow, or any that is typed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import LAST_ONLY, SAVE_LESS, read_name, require_problem, save_interval, whole_number
from flowopt.dynamics.breakdown import warn_of_breakdown
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.integrators.segment import THRIFTY, Options, Request, Segment
from flowopt.dynamics.integrators.solve import solve
from flowopt.dynamics.record import Record
from flowopt.dynamics.rule_flow import system_of
from flowopt.dynamics.status import DONE
from flowopt.dynamics.system import System
from flowopt.dynamics.trajectory import Trajectory
from flowopt.memory import require_memory
from flowopt.model.points import Points, as_floats
from flowopt.model.problem import Problem
from flowopt.progress import progress

_SOLVERS = ("RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA")
_TIGHTEST_RTOL = 1e-15
_MAX_STEPS = 100_000
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)


def flow(
    problem: Problem,
    w0: Any,
    t: Any,
    *,
    dynamics: Dynamics | None = None,
    method: Any = "auto",
    rtol: float = 1e-9,
    atol: float | None = None,
    save: Any = "all",
    max_steps: int = _MAX_STEPS,
    name: str | None = None,
) -> Trajectory:
    """Follow the gradient flow w' = -H(w)^-1 grad F(w), or other `dynamics`.

    Parameters
    ----------
    problem : Problem
    w0 : array-like (..., d)
        The start, or a batch of starts.
    t : float, increasing array of floats, or inf
        The horizon, or the times at which points are wanted. With inf, the flow runs until it is at rest.
    dynamics : Dynamics, optional
        Any other equations in the problem's maps, such as a scheme's own.
    method : str or class
        "auto" gives one start to SciPy and a batch to the compiled stepper, and copes with stiffness in
        both. "compiled" always begins with that stepper. Any name or class that `solve_ivp` takes will do too.
    rtol, atol : float
        The tolerances on w. By default atol is 1e-12, times the size of a coordinate that has stayed below 1.
    save : "all", "last" or int
        Which points to keep: with n, every n-th and the last.
    max_steps : int
        The most steps that one run may take.
    name : str, optional
        The run's label in pictures.

    Examples
    --------
    >>> flow(Problem("w*log(w)", "w"), 1.0, t=[1, 2]).w.round(6)
    array([[0.367879],
           [0.135335]])
    """
    system = system_of(require_problem(problem), dynamics)
    options, name = flow_options(method, rtol, atol, max_steps), read_name(name)
    return warn_of_breakdown(
        follow(system, problem._starts(w0), t, options, save, dynamics.name if dynamics else "flow")._named(name)
    )


def flow_options(
    method: Any = "auto",
    rtol: float = 1e-9,
    atol: float | None = None,
    max_steps: int = _MAX_STEPS,
    *,
    default_atol: float = 1e-12,
) -> Options:
    is_relative, atol = atol is None, default_atol if atol is None else atol
    if method not in ("auto", "compiled"):
        from scipy import integrate as solvers

        names = {name.lower(): name for name in _SOLVERS}
        if isinstance(method, str) and method.lower() in names:
            method = getattr(solvers, names[method.lower()])
        if not (isinstance(method, type) and issubclass(method, solvers.OdeSolver)):
            raise ValueError(
                f"method must be 'auto', 'compiled', one of {', '.join(_SOLVERS)}, or an OdeSolver class, "
                f"not {method!r}."
            )
    for name, tolerance, least in (("rtol", rtol, _TIGHTEST_RTOL), ("atol", atol, 0)):
        value = tolerance if isinstance(tolerance, float) else as_floats(tolerance, name)
        if getattr(value, "ndim", 0) or not least <= value < np.inf:
            raise ValueError(f"{name} must be one finite number of at least {least}, not {tolerance!r}.")
    return Options(method, float(rtol), max(float(atol), 1e-290), whole_number(max_steps, "max_steps"), is_relative)


def follow(
    system: System, starts: Points, t: Any, options: Options, save: Any = "all", name: str = "flow"
) -> Trajectory:
    """`flow` for any system, without the warning."""
    every, times = save_interval(save), _times(t)
    if system.has_clock and times.max() == np.inf:
        raise ValueError(f"{name} depends on the time, so no state of it is at rest for good. Give a finite t.")
    states = np.ascontiguousarray(system.initial_state(starts))
    w0 = system.initial_points(starts, states)
    # One bar, however often the work compiles or passes from one integrator to another.
    with progress("flow", 1) as report:
        report(0, 1)
        if times.ndim:
            times = times[-1:] if every == LAST_ONLY else np.append(times[:-1:every], times[-1])
            record = _at_times(system, w0, states, times, options)
        else:
            segment = solve(system, w0, states, Request(float(times), every_step=every != LAST_ONLY), options)
            record = _at_steps(system, w0, states, segment, float(times), every)
    record.start, d = starts.rows.copy(), starts.d
    if states.shape[1] > d:
        record.w, record.declared = np.split(record.w, [d], axis=-1)
        record.theta = None if record.theta is None else record.theta[..., :d]
    return Trajectory(Integration(name, system, options, system.columns(d)), record, starts.batch)


def states_of(trajectory: Trajectory) -> np.ndarray:
    """What moved (..., n, any): theta or the point, and then the declared states."""
    return trajectory._shaped(trajectory._record.states).copy()


def _times(t: Any) -> np.ndarray:
    times = as_floats(t, "t")
    if times.ndim > 1 or not times.size or not times.min() >= 0:
        raise ValueError(f"t must be a time, a list of times or inf, and the flow starts at 0. It cannot be {t!r}.")
    if times.ndim and not (times[-1] < np.inf and (times[1:] >= times[:-1]).all()):
        raise ValueError("The times in t must be finite and in increasing order. To run until rest, pass t=inf.")
    return times


def _at_times(system: System, w0: np.ndarray, states: np.ndarray, times: np.ndarray, options: Options) -> Record:
    runs, d = w0.shape
    require_memory(3.0 * runs * len(times) * d, f"{runs:,} flows at {len(times):,} times", SAVE_LESS)
    segment = solve(system, w0, states, Request(float(times[-1]), times), options)
    w, theta = segment.w, segment.state
    if w.shape[1] != len(times) or segment.count.min(initial=len(times)) < len(times):
        w, theta = np.full((2, runs, len(times), d), np.nan)
        kept = np.nonzero(np.arange(segment.t.shape[1]) < segment.count[:, None])
        w[kept], theta[kept] = segment.w[kept], segment.state[kept]
    at_start = times.searchsorted(0, "right")
    w[:, :at_start], theta[:, :at_start] = w0[:, None], states[:, None]
    return _record(
        system,
        segment,
        np.broadcast_to(times, (runs, len(times))) if runs > 1 else times[None],
        w,
        theta,
        np.full(runs, len(times)),
        w0,
    )


def _at_steps(system: System, w0: np.ndarray, states: np.ndarray, segment: Segment, end: float, every: int) -> Record:
    """The start, every n-th step and the last, and after a breakdown one more point, which is NaN."""
    runs = len(w0)
    is_broken = segment.outcome != DONE
    if every == LAST_ONLY:
        t, w, theta = segment.last_t[:, None].copy(), segment.last_w[:, None], segment.last_state[:, None]
        length = np.ones(runs, np.int64)
    else:
        length = -(-segment.count // every) + 1 + is_broken
        taken = np.minimum(np.arange(length.max(initial=1)) * every, segment.count[:, None])
        t, w, theta = (
            _after(first, kept, taken)
            for first, kept in ((np.zeros(runs), segment.t), (w0, segment.w), (states, segment.state))
        )
    if is_broken.any():
        is_lost = is_broken[:, None] & (np.arange(t.shape[1]) >= length[:, None] - 1)
        w[is_lost] = theta[is_lost] = np.nan
        t[is_lost] = end
    return _record(system, segment, t, w, theta, length, w0)


def _after(first: np.ndarray, kept: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """What each run had after some numbers of steps (runs, n)."""
    if not kept.shape[1]:
        return first[:, None].repeat(taken.shape[1], axis=1)
    rows = np.arange(len(kept))[:, None] * kept.shape[1]
    picked = kept.reshape(-1, *kept.shape[2:]).take(rows + taken - 1, axis=0)
    runs, places = np.nonzero(taken == 0)
    picked[runs, places] = first[runs]
    return picked


def _record(
    system: System,
    segment: Segment,
    t: np.ndarray,
    w: np.ndarray,
    theta: np.ndarray,
    length: np.ndarray,
    w0: np.ndarray,
) -> Record:
    return Record(t, w, theta if system.is_dual else None, length, segment.outcome, segment.last_t, segment.steps, w0)


@dataclass
class Integration:
    """Between its saved points a flow is integrated again, which is as accurate and needs nothing kept."""

    name: str
    system: System
    options: Options
    columns: Mapping[str, slice | int]
    schedule = None

    @property
    def problem(self) -> Problem:
        return self.system.problem

    def between(self, record: Record, times: np.ndarray) -> np.ndarray:
        if not times.size:
            return np.empty((len(record.t), 0, record.w.shape[-1]))
        times = np.minimum(times, np.finfo(float).max)
        return self._again(record.start, times, self.options).w

    def average(self, record: Record) -> np.ndarray:
        means = np.full_like(record.start, np.nan)
        options = self.options._replace(max_steps=max(self.options.max_steps, _MAX_STEPS))
        with progress("average", len(means)) as report:
            for run in np.flatnonzero(record.status == DONE):
                means[run] = self._mean(record.start[run], record.stopped_at[run], options)
                report(int(run))
        return means

    def _mean(self, start: np.ndarray, end: float, options: Options) -> np.ndarray:
        """By Gauss's rule on each of the integrator's own steps."""
        if end == 0:
            return start
        ends = self._again(start, end, options._replace(method=THRIFTY)).t
        halves = np.diff(ends)[:, None] / 2
        times = ends[:-1, None] + halves * (1 + _NODES)
        return (halves * _WEIGHTS).ravel() @ self._again(start, times.ravel(), options).w / end

    def _again(self, w0: np.ndarray, t: Any, options: Options) -> Trajectory:
        return follow(self.system, Points(w0, self.problem._coordinates, "w0"), t, options)
