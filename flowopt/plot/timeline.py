"""Coordinates against time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.collections import LineCollection

from flowopt.bisection import bisect
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.plot import sets, style
from flowopt.plot.landmarks import landmarks, samples, scout
from flowopt.plot.panel import Panel
from flowopt.plot.paths import Path, last_true, trace
from flowopt.plot.plane import read_coordinate, wants_dual
from flowopt.plot.quiet import quiet_flow
from flowopt.plot.window import MARGIN, Window, around, within_reach

_MOST_SHOWN, _MOST_NAMED = 40, 10
_PROBES = 201
# The least distance between two names, as a share of the height.
_NAME_GAP = 0.055


class Lines(NamedTuple):
    """Which coordinates are drawn against time."""

    problem: Problem
    is_dual: bool
    shown: np.ndarray
    d: int

    def heights(self, w: np.ndarray) -> np.ndarray:
        return (sets.mirror_images(self.problem, w) if self.is_dual else w)[..., self.shown]

    def points(self, heights: np.ndarray) -> np.ndarray:
        """For one variable, the points (count, 1) that are drawn at some heights (count, 1)."""
        geometry = self.problem.geometry
        if self.is_dual and isinstance(geometry, Potential):
            return geometry._evaluate(geometry._routines.inverse, 1, heights)
        return heights

    def is_feasible(self, heights: np.ndarray) -> np.ndarray:
        return sets.is_feasible(self.problem, self.points(heights))

    def shows_something(self, window: Window) -> bool:
        return self.d > 1 or bool(self.is_feasible(_heights(window, _PROBES)).any())

    @property
    def label(self) -> str:
        if len(self.shown) <= 4:
            return ", ".join(map(self.name, self.shown))
        share = f"{len(self.shown)} of the {self.d:,} " * (len(self.shown) < self.d)
        names = self.problem._coordinates._replace(dimension=None)
        return f"{share}{'dual ' * self.is_dual}coordinates ({names})"

    def name(self, i: int) -> str:
        name = self.problem._coordinates.label(i)
        return f"θ({name})" if self.is_dual else name


def choose_lines(problem: Problem, paths: Sequence[Path], coordinates: str, only: Any) -> Lines:
    """The coordinates named in `only`, or else those that move most."""
    d, is_dual = paths[0].w.shape[2], wants_dual(problem, coordinates)
    if only is None:
        w = landmarks(problem, paths, is_dual=False)[0]
        return Lines(problem, is_dual, np.sort(np.argsort(-np.ptp(w, axis=0), stable=True)[:_MOST_SHOWN]), d)
    names = [problem._coordinates.label(i) for i in range(d)]
    shown = [
        read_coordinate(one, names) for one in (only if np.iterable(only) and not isinstance(only, str) else [only])
    ]
    if not shown:
        raise ValueError("only= names no coordinate, so there is nothing to draw.")
    return Lines(problem, is_dual, np.array(shown), d)


def time_window(
    lines: Lines, paths: Sequence[Path], log: np.ndarray, room: float, points: np.ndarray | None = None
) -> Window:
    times = np.concatenate([path.t.ravel() for path in paths])
    wanted, optional = (part[:, lines.shown].reshape(-1, 1) for part in landmarks(lines.problem, paths, lines.is_dual))
    if points is not None:
        wanted = np.vstack([wanted, lines.heights(points).reshape(-1, 1)])
    window = Window.of_time(times, around(wanted, optional, log[1:]).part(-room, 1 + room), log[0])
    if 1 < len(lines.shown) <= _MOST_NAMED:
        return window.part(0, np.array([1.09, 1]))
    if lines.d > 1 or not len(inside := np.flatnonzero(lines.is_feasible(_heights(window, _PROBES)))):
        return window
    low, high = np.clip(inside[[0, -1]] / (_PROBES - 1) + [-MARGIN, MARGIN], 0, 1)
    return window.part(np.array([0, low]), np.array([1, high]))


def _heights(window: Window, count: int) -> np.ndarray:
    """Evenly spaced heights (count, 1), from the bottom to the top."""
    return window.from_unit(np.linspace([0, 0], [1, 1], count))[:, 1:]


def typical_flow(problem: Problem, d: int) -> list[Path]:
    """For a picture with no trajectory: the flow from a central point that is not at rest."""
    for point in samples(problem, d)[:8]:
        start = sets.nearest_feasible(problem, point)
        if (end := scout(problem, start)[0][-1]) > 0:
            break
    return trace([quiet_flow(problem, start, 1.3 * end or 1.0)])


@dataclass
class Timeline(Panel):
    lines: Lines

    def __post_init__(self) -> None:
        self.window.show_on(self.ax, "time", self.lines.label)

    def positions(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        states = path.states(self.lines.problem, self.lines.is_dual)
        curves, points = (
            np.stack(np.broadcast_arrays(t[:, None], part[..., self.lines.shown].swapaxes(1, 2)), axis=-1)
            for t, part in zip((path.t, path.saved("t")), states, strict=True)
        )
        return curves.reshape(-1, *curves.shape[2:]), points.reshape(-1, *points.shape[2:])

    def draw_ground(self, streams: int, levels: int) -> None:
        if self.lines.d > 1:
            self.ax.grid(alpha=0.25)
            return
        self._draw_edges()
        starts = _heights(self.window, round(np.sqrt(streams)) + 2)[1:-1]
        w0 = self.lines.points(starts)
        if len(w0 := w0[sets.can_start(self.lines.problem, w0)]):
            times = np.maximum(self.window.from_unit(np.linspace([0, 0], [1, 1], _PROBES))[:, 0], 0)
            heights = self.lines.heights(quiet_flow(self.lines.problem, w0, times, rtol=1e-6).w)[..., 0]
            curves = np.stack(np.broadcast_arrays(times, within_reach(heights)), axis=-1)
            label = "gradient " * self.names_ground + "flows from many starts"
            lines = LineCollection(list(curves), colors=style.STREAM, linewidths=0.75, label=label, zorder=1.6)
            self.ax.add_collection(lines, autolim=False)

    def draw_paths(self, paths: Sequence[Path]) -> None:
        super().draw_paths(paths)
        if paths and 1 < len(self.lines.shown) <= _MOST_NAMED:
            self._name_curves(max(paths, key=lambda path: np.max(path.trajectory.stopped_at)))

    def draw_starts(self, curves: np.ndarray) -> None:
        """Every curve starts at the left, so no mark is needed."""

    def _name_curves(self, path: Path) -> None:
        """Write each coordinate's name at the end of its curve, pushing apart those that would overlap."""
        from scipy.optimize import isotonic_regression

        curves = self.positions(path)[0][: len(self.lines.shown)]
        last = np.maximum(last_true(self.window.shows(curves)), 0)
        ends = np.nan_to_num(self.window.to_unit(curves[np.arange(len(curves)), last])[:, 1]).clip(0, 1)
        order, gaps = np.argsort(ends), _NAME_GAP * np.arange(len(ends))
        heights = isotonic_regression(ends[order] - gaps).x.clip(0.03, 0.97 - gaps[-1]) + gaps
        for i, height in zip(self.lines.shown[order], heights, strict=True):
            self.ax.text(0.915, height, self.lines.name(i), transform=self.ax.transAxes, va="center")

    def _draw_edges(self) -> None:
        heights = _heights(self.window, _PROBES)
        inside = self.lines.is_feasible(heights)
        for k in np.flatnonzero(np.diff(inside)):
            good, bad = heights[[k, k + 1] if inside[k] else [k + 1, k], None]
            edge = bisect(self.lines.is_feasible, good, bad, 30).item()
            label = "edge of the domain" if self.lines.problem.constraint is None else "edge of the feasible set"
            self.ax.axhline(edge, color=style.EDGE, linewidth=1.8, zorder=1.5, label=label)
            self.ax.axhspan(edge, heights[-1 if inside[k] else 0].item(), color=style.OUTSIDE, zorder=1.4)
