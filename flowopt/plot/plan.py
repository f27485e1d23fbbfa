"""From a picture's arguments to its view, window and paths, which are checked before any drawing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from flowopt.dynamics.arguments import require_problem
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.problem import Problem
from flowopt.plot import sets, style
from flowopt.plot.extent import central_point, dimension, pilot_flow, states_to_show
from flowopt.plot.legend import add_legend
from flowopt.plot.outline import shows_something
from flowopt.plot.panel import Panel
from flowopt.plot.paths import Path, require_trajectories, source_of, trace
from flowopt.plot.plane import Plane, choose_plane, is_planar
from flowopt.plot.plane_panel import PlanePanel
from flowopt.plot.time_panel import TimePanel, TimeView, choose_coordinates, time_window, typical_flow
from flowopt.plot.window import Window, choose_window, enclose, read_log, read_window, scaled
from flowopt.progress import progress

STREAMS, LEVELS = 400, 12


class Plan(NamedTuple):
    """What one panel will show."""

    view: Plane | TimeView
    window: Window
    paths: list[Path]

    def panel(self, ax: Axes) -> Panel:
        is_typed = sets.is_descent(self.view.problem) and any(source_of(path.trajectory) for path in self.paths)
        if isinstance(self.view, Plane):
            return PlanePanel(ax, self.window, self.view, names_flow=is_typed)
        labels = dict.fromkeys(path.label for path in sorted(self.paths, key=lambda path: not path.is_flow))
        return TimePanel(ax, self.window, self.view, list(labels), names_flow=is_typed)


def plan_panels(
    problem: Problem, trajectories: Sequence[Trajectory], coordinates: str, pair: Any, window: Any, log: Any
) -> list[Plan]:
    """A plan, or two for "both" coordinates: a plane if one can hold the problem, else a history."""
    require_trajectories(trajectories, require_problem(problem))
    d = dimension(problem, trajectories)
    make = plan_plane if pair is not None or is_planar(problem, d) else plan_history
    if coordinates != "both":
        return [make(problem, trajectories, coordinates, pair, window, log)]
    return [
        make(problem, trajectories, "primal", pair, window, log),
        make(problem, trajectories, "dual", pair, None, False),
    ]


def plan_plane(
    problem: Problem,
    trajectories: Sequence[Trajectory],
    coordinates: str,
    pair: Any,
    window: Any,
    log: Any,
    points: np.ndarray | None = None,
) -> Plan:
    """The default window also holds the `points` (count, d)."""
    require_trajectories(trajectories, require_problem(problem))
    log = read_log(log)
    d = dimension(problem, trajectories) if points is None else points.shape[1]
    # A slice goes through the end of the first run, which is where its level sets say the most.
    ends = [run.final.reshape(-1, d)[0] for run in trajectories if np.ravel(run.ok)[0]]
    plane = choose_plane(problem, ends[0] if ends else central_point(problem, d), coordinates, pair)
    if plane.is_triangle and log.any():
        raise ValueError("The triangle has no log axes. Choose two coordinates with pair=.")
    frame = given_window(plane, window, log)
    paths = trace(trajectories, lambda w: scaled(plane.place(w), log))
    if frame is None and (paths or points is not None):
        wanted, optional = map(
            plane.project, states_to_show(problem, paths, plane.is_dual) if paths else np.empty((2, 0, d))
        )
        if points is not None:
            wanted = np.vstack([wanted, plane.place(points)])
        frame = choose_window(plane, log, wanted, optional, room=0.12)
    return Plan(plane, frame or _default_window(plane, log), paths)


def plan_history(
    problem: Problem,
    trajectories: Sequence[Trajectory],
    coordinates: str,
    only: Any,
    window: Any,
    log: Any,
    points: np.ndarray | None = None,
) -> Plan:
    require_trajectories(trajectories, require_problem(problem))
    log = read_log(log)
    paths = trace(trajectories) or typical_flow(problem, dimension(problem, trajectories))
    view = choose_coordinates(problem, paths, coordinates, only)
    room = 0.06 if view.d > 1 else 0.2 if trajectories else 1.2
    frame = given_window(view, window, log) or time_window(view, paths, log, room, points)
    # One variable has the flows from many starts as its background, and needs no typical one.
    return Plan(view, frame, paths if trajectories or view.d > 1 else [])


def given_window(view: Plane | TimeView, given: Any, log: np.ndarray) -> Window | None:
    """A `window=` argument, which must show some of the problem."""
    if given is None:
        return None
    window = read_window(given, log)
    if not (shows_something(view, window) if isinstance(view, Plane) else view.shows_something(window)):
        where = "domain" if view.problem.constraint is None else "domain and constraint"
        raise ValueError(
            f"The window {window.limits.round(12).tolist()} shows no point of the problem's {where}. "
            "Move it, or leave window= out."
        )
    return window


def open_panels(plans: Sequence[Plan], ax: Any) -> tuple[Any, list[Panel]]:
    """What a picture returns, and its panels."""
    drawn = style.axes(ax, panels=len(plans), size=style.TALL if len(plans) == 1 else style.WIDE)
    panels = [plan.panel(one) for plan, one in zip(plans, np.ravel(drawn), strict=True)]
    if len(panels) == 2:
        for panel, title in zip(panels, ("primal coordinates", "dual coordinates"), strict=True):
            panel.ax.set_title(title)
    return drawn, panels


def draw_backgrounds(panels: Sequence[Panel], streams: int, levels: int) -> None:
    with progress("drawing", len(panels)) as report:
        for k, panel in enumerate(panels):
            report(k, k + 1)
            panel.draw_background(streams, levels)


def draw_panels(plans: list[Plan], streams: int, levels: int, ax: Any) -> Any:
    """Draw the paths over their background, with a legend. Gives what a picture returns."""
    drawn, panels = open_panels(plans, ax)
    draw_backgrounds(panels, streams, levels)
    for panel, plan in zip(panels, plans, strict=True):
        panel.draw_paths(plan.paths)
    add_legend(*(panel.ax for panel in panels))
    return drawn


def _default_window(plane: Plane, log: np.ndarray) -> Window:
    """With no path to go by: the feasible set if it is bounded, else a flow from a central point."""
    way = plane.place(pilot_flow(plane.problem, central_point(plane.problem, plane.d))[1])
    with np.errstate(invalid="ignore"):
        way = np.where(log & (way <= 0), 1, way)
    # The way may be short or straight by chance, so it only sets the centre and a least size.
    middle = scaled(way, log)[np.isfinite(way).all(axis=1)]
    reach = max(np.ptp(middle, axis=0).max() / 2, 0.6) * np.where(log, 2, 1)
    centre = (middle.min(axis=0) + middle.max(axis=0)) / 2
    square = Window(centre - reach, centre + reach, log)
    whole = None if plane.is_slice or plane.is_triangle or plane.is_unit_square else enclose(plane, square, tries=5)
    return whole or choose_window(plane, log, square.limits.T, way, room=0.35)
