"""A panel of coordinates against time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex

from flowopt.model.problem import Problem
from flowopt.plot import marks, sets, style
from flowopt.plot.extent import pilot_flow, samples, states_to_show
from flowopt.plot.panel import Panel
from flowopt.plot.paths import Path, last_true, trace
from flowopt.plot.plane import read_coordinate, wants_dual
from flowopt.plot.runs import quiet_flow
from flowopt.plot.window import MARGIN, Window, around, within_reach
from flowopt.roots import bisect

_MOST_SHOWN, _MOST_NAMED = 40, 12
_PROBES = 201
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (2, 2.5)), (0, (5, 1, 1, 1, 1, 1)))


class TimeView(NamedTuple):
    """Which coordinates are drawn against time."""

    problem: Problem
    is_dual: bool
    shown: np.ndarray
    d: int

    def heights(self, w: np.ndarray) -> np.ndarray:
        return (sets.mirror_images(self.problem, w) if self.is_dual else w)[..., self.shown]

    def points(self, heights: np.ndarray) -> np.ndarray:
        """For one variable, the points (count, 1) that are drawn at some heights (count, 1)."""
        return sets.preimages(self.problem, heights) if self.is_dual else heights

    def is_feasible(self, heights: np.ndarray) -> np.ndarray:
        return sets.is_feasible(self.problem, self.points(heights))

    def shows_something(self, window: Window) -> bool:
        return self.d > 1 or bool(self.is_feasible(_heights(window, _PROBES)).any())

    @property
    def label(self) -> str:
        if len(self.shown) <= 4:
            return ", ".join(map(self.name, self.shown))
        share = f"{len(self.shown)} of the {self.d:,} " * (len(self.shown) < self.d)
        coordinates = self.problem._coordinates
        names = ", ".join(block.name for block in coordinates.blocks) or coordinates._replace(dimension=None)
        return f"{share}{'dual ' * self.is_dual}coordinates ({names})"

    def name(self, i: int) -> str:
        name = self.problem._coordinates.label(i)
        return f"θ({name})" if self.is_dual else name


def choose_coordinates(problem: Problem, paths: Sequence[Path], coordinates: str, only: Any) -> TimeView:
    """The coordinates and the blocks that are named in `only`, or else the coordinates that move most."""
    d, is_dual = paths[0].w.shape[2], wants_dual(problem, coordinates)
    distinct = np.flatnonzero(problem._coordinates.twins(d) >= np.arange(d))
    if only is None:
        ranges = np.ptp(states_to_show(problem, paths, is_dual=False)[0][:, distinct], axis=0)
        return TimeView(problem, is_dual, np.sort(distinct[np.argsort(-ranges, stable=True)[:_MOST_SHOWN]]), d)
    names, shown = [problem._coordinates.label(i) for i in range(d)], list[int]()
    blocks = {block.name: np.intersect1d(np.arange(d)[block.span], distinct) for block in problem._coordinates.blocks}
    for one in only if np.iterable(only) and not isinstance(only, str) else [only]:
        shown.extend(blocks[str(one)] if str(one) in blocks else [read_coordinate(one, names)])
    if not shown:
        raise ValueError("only= names no coordinate, so there is nothing to draw.")
    return TimeView(problem, is_dual, np.array(shown), d)


def time_window(
    view: TimeView, paths: Sequence[Path], log: np.ndarray, room: float, points: np.ndarray | None = None
) -> Window:
    times = np.concatenate([path.t.ravel() for path in paths])
    wanted, optional = (
        part[:, view.shown].reshape(-1, 1) for part in states_to_show(view.problem, paths, view.is_dual)
    )
    if points is not None:
        wanted = np.vstack([wanted, view.heights(points).reshape(-1, 1)])
    window = Window.of_time(times, around(wanted, optional, log[1:]).part(-room, 1 + room), log[0])
    if view.d > 1 or not len(inside := np.flatnonzero(view.is_feasible(_heights(window, _PROBES)))):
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
        if (end := pilot_flow(problem, start)[0][-1]) > 0:
            break
    return trace([quiet_flow(problem, start, 1.3 * end or 1.0)])


@dataclass
class TimePanel(Panel):
    view: TimeView
    # The paths' labels, in the order in which they get their dashes.
    labels: list[str]

    def __post_init__(self) -> None:
        self.window.show_on(self.ax, "time", self.view.label)
        count, cycle = len(self.view.shown), rcParams["axes.prop_cycle"].by_key().get("color", [])
        spread = colormaps["turbo"](0.05 + 0.9 * (0.618034 * np.arange(count) % 1))
        self._colors = (
            cycle[:count]
            if count <= len(set(map(str, cycle)))
            else [style.blend(to_hex(one), 0.85, style.ink()) for one in spread]
        )

    def positions(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        states = path.states(self.view.problem, self.view.is_dual)
        curves, points = (
            np.stack(np.broadcast_arrays(t[:, None], part[..., self.view.shown].swapaxes(1, 2)), axis=-1)
            for t, part in zip((path.t, path.saved("t")), states, strict=True)
        )
        return curves.reshape(-1, *curves.shape[2:]), points.reshape(-1, *points.shape[2:])

    def draw_background(self, streams: int, levels: int) -> None:
        if self.view.d > 1:
            self.ax.grid(alpha=0.25)
            return
        self._draw_edges()
        starts = _heights(self.window, round(np.sqrt(streams)) + 2)[1:-1]
        w0 = self.view.points(starts)
        if len(w0 := w0[sets.can_start(self.view.problem, w0)]):
            times = np.maximum(self.window.from_unit(np.linspace([0, 0], [1, 1], _PROBES))[:, 0], 0)
            heights = self.view.heights(quiet_flow(self.view.problem, w0, times, rtol=1e-6).w)[..., 0]
            curves = np.stack(np.broadcast_arrays(times, within_reach(heights)), axis=-1)
            label = "gradient " * self.names_flow + "flows from many starts"
            lines = LineCollection(
                list(curves), colors=style.STREAM, linewidths=style.width(0.75), label=label, zorder=1.6
            )
            self.ax.add_collection(lines, autolim=False)

    def draw_path(self, path: Path, curves: np.ndarray, points: np.ndarray) -> None:
        """Among several coordinates, colour tells which it is, and dashes and markers tell the run."""
        if (count := len(self.view.shown)) == 1:
            return super().draw_path(path, curves, points)
        turn = self.labels.index(path.label)
        dashes = path.dashes if path.dashes == "none" else _DASHES[turn % len(_DASHES)]
        draw = partial(marks.draw_path, self.ax, path, among=count, linestyle=dashes)
        for k, color in enumerate(self._colors):
            draw(curves[k::count], points[k::count], color=color)
        draw(curves[::count] * np.nan, points[::count] * np.nan, color=style.ink())  # for the legend

    def draw_heads(self, path: Path, heads: np.ndarray) -> None:
        count = len(self.view.shown)
        for k, color in enumerate(self._colors if count > 1 else [path.look.color]):
            marks.draw_heads(self.ax, path, heads[k::count], color)

    def draw_starts(self, curves: np.ndarray) -> None:
        """Every curve starts at the left, so no mark is needed."""

    def name_curves(self, paths: Sequence[Path]) -> None:
        """Name the coordinates beside the ends of their curves, pushed apart. Of many, name those that stand out."""
        from scipy.optimize import isotonic_regression

        if not paths or len(self.view.shown) == 1:
            return
        path = max(paths, key=lambda path: np.max(path.trajectory.stopped_at))
        curves = self.positions(path)[0][: len(self.view.shown)]
        unit = np.nan_to_num(self.window.to_unit(curves)[..., 1]).clip(0, 1)
        ends = unit[np.arange(len(curves)), np.maximum(last_true(self.window.shows(curves)), 0)]
        # A legend below will take some of the height.
        size = style.font_size("ytick.labelsize")
        gap = 1.6 * size * self.ax.figure.dpi / 72 / self.ax.bbox.height
        named, most = np.arange(len(ends)), min(int(1 / gap) + 1, _MOST_NAMED)
        if len(named) > most:
            apart = np.abs(ends - np.median(ends))
            named = np.argsort(-apart)[: np.clip((apart > gap).sum(), 1, most)]
        named, gaps = named[np.argsort(ends[named])], gap * np.arange(len(named))
        heights = isotonic_regression(ends[named] - gaps).x.clip(0, 1 - gaps[-1]) + gaps
        for k, height in zip(named, heights, strict=True):
            name = self.view.name(self.view.shown[k])
            self.ax.text(
                1.015, height, name, color=self._colors[k], size=size, va="center", transform=self.ax.transAxes
            )

    def _draw_edges(self) -> None:
        heights = _heights(self.window, _PROBES)
        inside = self.view.is_feasible(heights)
        for k in np.flatnonzero(np.diff(inside)):
            good, bad = heights[[k, k + 1] if inside[k] else [k + 1, k], None]
            edge = bisect(self.view.is_feasible, good, bad, 30).item()
            label = "edge of the domain" if self.view.problem.constraint is None else "edge of the feasible set"
            self.ax.axhline(edge, color=style.ink(0.7), linewidth=style.width(1.8), zorder=1.5, label=label)
            self.ax.axhspan(edge, heights[-1 if inside[k] else 0].item(), color=style.ink(0.14), zorder=1.4)
