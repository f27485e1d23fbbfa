"""From a picture's arguments to its scene: the plane, the paths and the window, checked before any drawing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from flowopt.dynamics.arguments import require_problem
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.problem import Problem
from flowopt.plot import style
from flowopt.plot.landmarks import central_point, dimension, landmarks, scout
from flowopt.plot.panel import Panel
from flowopt.plot.paths import Path, require_trajectories, trace
from flowopt.plot.plane import Plane, choose_plane, freedom
from flowopt.plot.scene import Scene
from flowopt.plot.timeline import Lines, Timeline, choose_lines, time_window, typical_flow
from flowopt.plot.window import Window, choose_window, enclose, read_log, read_window, scaled

STREAMS, LEVELS = 400, 12


class Stage(NamedTuple):
    view: Plane | Lines
    window: Window
    paths: list[Path]

    def panel(self, ax: Axes) -> Panel:
        if isinstance(self.view, Plane):
            return Scene(ax, self.window, self.view)
        return Timeline(ax, self.window, self.view)


def set_stages(
    problem: Problem, trajectories: Sequence[Trajectory], coordinates: str, pair: Any, window: Any, log: Any
) -> list[Stage]:
    """One stage, or two for "both" coordinates: in the plane if it can hold the problem, else against time."""
    require_trajectories(trajectories, require_problem(problem))
    d = dimension(problem, trajectories)
    make = plane_stage if pair is not None or d == 2 or freedom(problem, d) == 2 else time_stage
    if coordinates != "both":
        return [make(problem, trajectories, coordinates, pair, window, log)]
    return [
        make(problem, trajectories, "primal", pair, window, log),
        make(problem, trajectories, "dual", pair, None, False),
    ]


def plane_stage(
    problem: Problem, trajectories: Sequence[Trajectory], coordinates: str, pair: Any, window: Any, log: Any
) -> Stage:
    require_trajectories(trajectories, require_problem(problem))
    log = read_log(log)
    frame = None if window is None else read_window(window, log)
    d = dimension(problem, trajectories)
    # A slice goes through the end of the first run, which is where its level sets say the most.
    ends = [run.final.reshape(-1, d)[0] for run in trajectories if np.ravel(run.ok)[0]]
    plane = choose_plane(problem, ends[0] if ends else central_point(problem, d), coordinates, pair)
    if plane.is_triangle and log.any():
        raise ValueError("The triangle has no log axes. Choose two coordinates with pair=.")
    paths = trace(trajectories, lambda w: scaled(plane.place(w), log))
    if frame is None and paths:
        wanted, optional = landmarks(problem, paths, plane.is_dual)
        frame = choose_window(plane, log, plane.project(wanted), plane.project(optional), room=0.12)
    return Stage(plane, frame or _overview(plane, log), paths)


def time_stage(
    problem: Problem, trajectories: Sequence[Trajectory], coordinates: str, only: Any, window: Any, log: Any
) -> Stage:
    require_trajectories(trajectories, require_problem(problem))
    log = read_log(log)
    paths = trace(trajectories) or typical_flow(problem, dimension(problem, trajectories))
    lines = choose_lines(problem, paths, coordinates, only)
    return Stage(lines, time_window(lines, paths, log) if window is None else read_window(window, log), paths)


def open_panels(stages: Sequence[Stage], ax: Any) -> tuple[Any, list[Panel]]:
    """What a picture returns, and its panels."""
    drawn = style.axes(ax, panels=len(stages), size=style.TALL if len(stages) == 1 else style.WIDE)
    panels = [stage.panel(one) for stage, one in zip(stages, np.ravel(drawn), strict=True)]
    if len(panels) == 2:
        for panel, title in zip(panels, ("primal coordinates", "dual coordinates"), strict=True):
            panel.ax.set_title(title)
    return drawn, panels


def _overview(plane: Plane, log: np.ndarray) -> Window:
    """A window with no path to go by: on the feasible set if it is bounded, else on the way to a minimizer."""
    way = plane.place(scout(plane.problem, central_point(plane.problem, plane.d))[1])
    with np.errstate(invalid="ignore"):
        way = np.where(log & (way <= 0), 1, way)
    # The way may be short or straight by chance, so it only sets the centre and a least size.
    middle = scaled(way, log)[np.isfinite(way).all(axis=1)]
    reach = max(np.ptp(middle, axis=0).max() / 2, 0.6) * np.where(log, 2, 1)
    centre = (middle.min(axis=0) + middle.max(axis=0)) / 2
    square = Window(centre - reach, centre + reach, log)
    whole = None if plane.is_slice or plane.is_triangle else enclose(plane, square, tries=5)
    return whole or choose_window(plane, log, square.limits.T, way, room=0.35)
