"""One number against time: the distance to the flow, or the objective. These part paths that overlap."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from flowopt.dynamics.arguments import require_problem
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.record import Polyline
from flowopt.dynamics.rule_flow import system_of
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.problem import Problem
from flowopt.plot import marks, sets, style
from flowopt.plot.extent import stays_in_reach
from flowopt.plot.legend import add_legend
from flowopt.plot.paths import Path, require_trajectories, source_of, trace
from flowopt.plot.runs import quiet_flow
from flowopt.plot.window import Window, around, read_log
from flowopt.solvers.norm import read_p

_MOST_TIMES = 4000
# Distances that are this far below the greatest are of no interest, and would squash the rest.
_DEPTH = 1e-12


class _Series(NamedTuple):
    t: np.ndarray
    values: np.ndarray
    # For each run, the status of a flow that broke down before it did, and otherwise "done".
    flow_status: np.ndarray | None = None


def distance(
    problem: Problem,
    *trajectories: Trajectory,
    dynamics: Dynamics | None = None,
    norm: float = 2,
    log: bool | str = "y",
    ax: Any = None,
) -> Any:
    """Each run's distance to the flow from its own start, against time.

    Parameters
    ----------
    problem, *trajectories, ax
        As for `portrait`. The flow is integrated here, and one among the trajectories is passed over.
    dynamics : Dynamics, optional
        The flow to measure against, in the place of each scheme's own.
    norm : float
        p, from 1 to inf.
    log : bool, "x" or "y"
    """
    require_trajectories(trajectories, require_problem(problem))
    if (p := read_p(norm)) is None:
        raise ValueError(f"norm must be a number from 1 to inf, not {norm!r}.")
    system_of(problem, dynamics)
    pairs = [(run, dynamics or _reference(run)) for run in trajectories]
    pairs = [(run, flow) for run, flow in pairs if run.problem is not problem or not _is_flow(run, flow)]
    paths, flows = _paths([run for run, _ in pairs]), [flow for _, flow in pairs]
    series = [_distances(problem, path, flow, p) for path, flow in zip(paths, flows, strict=True)]
    return _draw(paths, series, f"distance to {style.flow_name(flows)} ({p:g}-norm)", read_log(log), ax)


def objective(
    problem: Problem,
    *trajectories: Trajectory,
    minimum: float | None = None,
    log: bool | str | None = None,
    ax: Any = None,
) -> Any:
    """The objective, or a game's payoff, along each run, against time.

    Parameters
    ----------
    problem, *trajectories, ax
        As for `portrait`. The objective is this problem's, so it may be on other data than the runs'.
    minimum : float, optional
        The least value, if it is known. The excess over it is drawn.
    log : bool, "x" or "y", optional
        By default the vertical axis is logarithmic if the values are positive and span a few decades.
    """
    require_trajectories(trajectories, require_problem(problem))
    if minimum is not None and not (isinstance(minimum, Real) and np.isfinite(float(minimum))):
        raise ValueError(f"minimum must be a finite number, not {minimum!r}.")
    if not problem.objective._formula.has_value:
        raise ValueError(
            "An Operator has no value to draw. Use plot.history, or plot what run.evaluate(formula) gives."
        )
    paths, is_descent = _paths(trajectories), sets.is_descent(problem)
    series = [_Series(t, sets.values(problem, w) - (minimum or 0)) for t, w in map(_points, paths)]
    if log is None:
        values = np.concatenate([one.values[np.isfinite(one.values)] for one in series])
        is_positive = is_descent and (minimum is not None or values.min(initial=0) >= 0)
        log = "y" if is_positive and values.max(initial=0) > 300 * values.min(initial=np.inf) else False
    label = ("objective" if is_descent else "payoff") + " − minimum" * (minimum is not None)
    return _draw(paths, series, label, read_log(log), ax)


def _reference(run: Trajectory) -> Any:
    """The limit of its scheme, or a flow's own equations. None is the gradient flow."""
    source = source_of(run)
    return source._reference() if isinstance(source, Scheme) else source


def _is_flow(run: Trajectory, flow: Dynamics | None) -> bool:
    """Whether it is a solution of these very equations."""
    if not run._is_flow or (run._motion.name.endswith(style.MODIFIED) and not isinstance(source_of(run), Dynamics)):
        return False
    own = _reference(run)
    return bool(own._key == flow._key if own and flow else not own and (not flow or flow._rule.is_gradient_flow))


def _paths(trajectories: Sequence[Trajectory]) -> list[Path]:
    if not trajectories:
        raise ValueError("There is nothing to draw. Give a run, such as one of mirror_descent.")
    for run in trajectories:
        if not run._is_flow and run.t.shape[-1] == 1:
            raise ValueError(f"{run.name} has only one point. Run it with save='all', or save=n.")
    return trace(trajectories)


def _points(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Times (runs, n) and points (runs, n, d): a flow's curve, or a scheme's own iterates."""
    return (path.t, path.w) if path.is_flow else (path.saved("t"), path.saved("w"))


def _distances(problem: Problem, path: Path, dynamics: Dynamics | None, norm: float) -> _Series:
    t, w = _points(path)
    if (n := t.shape[1]) > _MOST_TIMES:
        spreads = np.linspace(0, n - 1, _MOST_TIMES // 2), np.geomspace(1, n - 1, _MOST_TIMES // 2)
        kept = np.union1d(*(spread.astype(int) for spread in spreads))
        t, w = t[:, kept], w[:, kept]
    # Not the first points, which a modified flow shifts for a scheme's memory.
    distances, w0 = np.empty(t.shape), path.trajectory._record.start[:, : w.shape[2]]
    # A path from arrays may start later than at 0.
    elapsed = t - t[:, :1] if type(path.trajectory._motion) is Polyline else t
    if (elapsed != t).any() and system_of(problem, dynamics).has_clock:
        raise ValueError(f"This flow depends on the time and starts at 0, so the times of {path.label} must too.")
    schedules, schedule_of = np.unique(elapsed, axis=0, return_inverse=True)
    status = np.full(len(t), "done", object)
    for k, times in enumerate(schedules):
        runs = schedule_of.ravel() == k
        starts, start_of = np.unique(w0[runs], axis=0, return_inverse=True)
        flow = quiet_flow(problem, starts, times, dynamics, rtol=1e-12, atol=1e-14)
        exact = flow.w[start_of.ravel()]
        with np.errstate(over="ignore"):
            distances[runs] = np.linalg.norm(w[runs] - exact, norm, axis=2)
        ends_first = (np.isnan(exact) & np.isfinite(w[runs])).any(axis=(1, 2))
        status[runs] = np.where(ends_first, np.ravel(flow.status)[start_of.ravel()], "done")
    return _Series(t, distances, status)


def _draw(paths: list[Path], series: list[_Series], label: str, log: np.ndarray, ax: Any) -> Any:
    curves = [np.stack([one.t, one.values], axis=-1) for one in series]
    if log[1] and not any((curve[..., 1] > 0).any() for curve in curves):
        log = log & [True, False]
    curves = [np.where((log & (curve <= 0)).any(axis=2, keepdims=True), np.nan, curve) for curve in curves]
    window = _window(paths, curves, log)
    ax = style.axes(ax, size=style.TALL)
    window.show_on(ax, "time", label)
    ax.grid(alpha=0.25)
    for path, curve, one in zip(paths, curves, series, strict=True):
        marks.draw_path(ax, path, curve, curve)
        # A run that broke down at its first step has no distance to show, and is marked at the foot.
        foot = window.from_unit(np.zeros((len(curve), 1, 2)))
        curve = np.concatenate([foot, curve], axis=1)
        is_shown = window.shows(curve)
        marks.draw_breakdowns(ax, path, curve, is_shown)
        if one.flow_status is not None:
            marks.draw_crosses(ax, curve, is_shown, one.flow_status, style.ink(), "the flow")
    add_legend(ax)
    return ax


def _window(paths: list[Path], curves: list[np.ndarray], log: np.ndarray) -> Window:
    """All of the time, and the values short of where a run ran away."""
    wanted = []
    for path, curve in zip(paths, curves, strict=True):
        is_early = np.isfinite(curve[..., 1]).cumsum(axis=1) <= 2
        wanted.append(curve[..., 1][stays_in_reach(path)[:, None] | is_early])
    values, every = np.concatenate(wanted), np.vstack([curve.reshape(-1, 2) for curve in curves])
    if log[1]:
        floor = _DEPTH * np.fmax.reduce(values)
        values, every = np.maximum(values, floor), np.maximum(every, floor)
    times = np.concatenate([path.t.ravel() for path in paths])
    return Window.of_time(times, around(values[:, None], every[:, 1:], log[1:]).part(-0.05, 1.05), log[0])
