"""A portrait in which the paths grow with time."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from matplotlib import pyplot, rcParams
from matplotlib.animation import FuncAnimation, writers
from matplotlib.lines import Line2D

from flowopt.dynamics.arguments import positive_number, whole_number
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.problem import Problem
from flowopt.plot import marks
from flowopt.plot.panel import Panel
from flowopt.plot.paths import Path, last_true
from flowopt.plot.stage import LEVELS, STREAMS, open_panels, set_stages

_BY_PILLOW = (".gif", ".png", ".apng", ".webp", ".avif", ".tif", ".tiff", ".pdf")


class Animation(FuncAnimation):
    """An animation that plays in a notebook. It draws on `ax`, and has a frame for each of its `times`."""

    ax: Any
    times: np.ndarray

    def save(self, filename: Any, writer: Any = None, *args: Any, **options: Any) -> None:
        """Write a file. A GIF needs no other program."""
        suffix = os.path.splitext(filename)[1].lower()
        if writer is None and suffix == ".gif":
            writer = "pillow"
        name = writer or rcParams["animation.writer"]
        # Matplotlib would fall back on Pillow, draw every frame, and then not know the extension.
        if isinstance(name, str) and not writers.is_available(name) and suffix not in _BY_PILLOW:
            raise RuntimeError(
                f"Saving a {suffix} file needs the program {name}, which was not found. Install it, or save a .gif."
            )
        super().save(filename, writer, *args, **options)

    def _repr_html_(self) -> str:
        # Or the notebook would also show the last frame, as a figure of its own.
        pyplot.close(np.ravel(self.ax)[0].figure)
        return self.to_jshtml()


def animate(
    problem: Problem,
    *trajectories: Trajectory,
    frames: int = 60,
    fps: float = 15,
    coordinates: str = "primal",
    pair: Any = None,
    window: Any = None,
    log: bool | str = False,
    ax: Any = None,
) -> Animation:
    """A `portrait` in which the runs move on one clock. Save it with ``.save("paths.gif")``.

    The clock slows down where the runs move fast, and the title shows it.

    Parameters
    ----------
    problem, *trajectories, coordinates, pair, window, log, ax
        As for `portrait`.
    frames : int
    fps : float
        Frames in a second.

    Returns
    -------
    matplotlib.animation.FuncAnimation
        What it draws on is its `ax`.
    """
    frames, fps = whole_number(frames, "frames", 2), positive_number(fps, "fps")
    if not trajectories:
        raise ValueError("There is nothing to animate. Give a run, such as one of flow or mirror_descent.")
    stages = set_stages(problem, trajectories, coordinates, pair, window, log)
    drawn, panels = open_panels(stages, ax)
    for panel in panels:
        panel.draw_ground(STREAMS, LEVELS)
    movers = [_Mover(panel, path) for panel, stage in zip(panels, stages, strict=True) for path in stage.paths]
    marks.legend(*(panel.ax for panel in panels))
    first, times = panels[0].ax, _clock(movers, frames)
    heading = f"{first.get_title()}, " if first.get_title() else ""
    title = first.set_title(" ")

    def show(t: float) -> list[Any]:
        title.set_text(f"{heading}t = {t:.3g}")
        for mover in movers:
            mover.show(t)
        return []

    figure: Any = first.figure
    show(times[-1])
    if ax is None:
        # A layout that is worked out for each frame makes the axes tremble, and doubles the cost.
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
    animation = Animation(figure, show, times, interval=1000 / fps)
    animation.ax, animation.times = drawn, times
    return animation


class _Mover:
    """The lines of one path, which can be cut back to any time."""

    def __init__(self, panel: Panel, path: Path) -> None:
        self._panel, self._path = panel, path
        self.curves, self._points = panel.shown(path)
        self.t, self._saved_t = (t.repeat(len(self.curves) // len(t), axis=0) for t in (path.t, path.saved("t")))
        self.unit = panel.window.to_unit(self.curves)
        if not path.may_be_shifted:
            panel.draw_starts(self.curves)
        self._lines: list[Line2D] = []
        self.show(np.inf)

    def show(self, t: float) -> None:
        ax, path = self._panel.ax, self._path
        for line in self._lines:
            line.remove()
        count = len(ax.lines)
        curves = np.where((self.t <= t)[..., None], self.curves, np.nan)
        marks.draw_path(ax, path, curves, np.where((self._saved_t <= t)[..., None], self._points, np.nan))
        heads = curves[np.arange(len(curves)), last_true(np.isfinite(curves.sum(axis=2)))]
        look = {"color": path.look.color, "markersize": 9 * max(len(heads) / 4, 1) ** -0.25, "zorder": 4.5}
        ax.plot(*heads.T, "o" if path.is_flow else path.look.marker, markeredgecolor="white", **look)
        is_shown = self._panel.window.shows(self.curves)
        has_ended = ~(is_shown & (self.t > t)).any(axis=1, keepdims=True)
        marks.draw_breakdowns(ax, path, self.curves, is_shown & has_ended)
        self._lines = list(ax.lines)[count:]


def _clock(movers: list[_Mover], frames: int) -> np.ndarray:
    """Times that are evenly spaced in a blend of the distance that the runs cover and of time itself."""
    t = np.concatenate([mover.t[:, 1:].ravel() for mover in movers] + [[0.0]])
    moves = [np.linalg.norm(np.diff(mover.unit.clip(0, 1), axis=1), axis=2).ravel() for mover in movers]
    order = np.argsort(t)
    covered = np.nancumsum(np.concatenate([*moves, [0.0]])[order])
    progress = covered / (covered[-1] or 1) + 0.5 * t[order] / (t.max() or 1)
    return np.append(0, np.interp(np.linspace(0, progress[-1], frames)[1:], progress, t[order]))
