"""A portrait in which the paths grow with time."""

from __future__ import annotations

import os
import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from matplotlib import pyplot, rcParams
from matplotlib.animation import FuncAnimation, HTMLWriter, writers
from matplotlib.artist import Artist, setp
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from flowopt.dynamics.arguments import positive_number, whole_number
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.problem import Problem
from flowopt.plot import marks, style
from flowopt.plot.legend import add_legend
from flowopt.plot.panel import Panel
from flowopt.plot.paths import Path, last_true
from flowopt.plot.plan import LEVELS, STREAMS, draw_backgrounds, open_panels, plan_panels
from flowopt.progress import progress

_BY_PILLOW = (".gif", ".png", ".apng", ".webp", ".avif", ".tif", ".tiff", ".pdf")


class Animation(FuncAnimation):
    """An animation that plays in a notebook. It draws on `ax`, and has a frame for each of its `times`."""

    ax: Any
    times: np.ndarray
    fps: Any
    _fig: Figure
    # The artists that change from frame to frame.
    _moving: Callable[[], list[Artist]]

    def save(
        self, filename: Any, writer: Any = None, *args: Any, progress_callback: Any = None, **options: Any
    ) -> None:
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

        def on_frame(frame: int, frames: int) -> None:
            report(frame)
            if progress_callback:
                progress_callback(frame, frames)

        with progress("animation", len(self.times)) as report:
            super().save(filename, writer, *args, progress_callback=on_frame, **options)

    def _repr_html_(self) -> str:
        """Matplotlib's player, with the background sent once and only what moves in each frame."""
        figure = self._fig
        # Or the notebook would also show the last frame, as a figure of its own.
        pyplot.close(figure)
        moving = self._moving()
        with _hidden(figure, moving):
            background = b64encode(style.as_png(figure)).decode()
        axes = np.ravel(self.ax).tolist()
        still = [one for parent in (figure, *axes) for one in parent.get_children() if one not in (*moving, *axes)]
        writer = HTMLWriter(self.fps, embed_frames=True, default_mode="once", embed_limit=np.inf)
        with _hidden(figure, still), TemporaryDirectory() as folder:
            self.save(page := os.path.join(folder, "player.html"), writer, dpi=figure.dpi)
            with open(page) as file:
                html = file.read()
        html = html.replace("<img ", f'<img style="background: url(data:image/png;base64,{background}) 0 0/100%" ')
        return re.sub(r"(anim\w+) = new Animation\([^)]*\);", r"\g<0> \1.play_animation();", html)

    def _repr_png_(self) -> bytes:
        """For wherever scripts do not run."""
        return style.as_png(self._fig)


@contextmanager
def _hidden(figure: Figure, artists: Any) -> Iterator[None]:
    """Hide some artists, without moving the others."""
    figure.draw_without_rendering()
    engine = figure.get_layout_engine()
    artists = [one for one in artists if one.get_visible() and not isinstance(one, SubFigure)]
    figure.set_layout_engine("none")
    setp(artists, visible=False)
    try:
        yield
    finally:
        setp(artists, visible=True)
        figure.set_layout_engine(engine or "none")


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
    plans = plan_panels(problem, trajectories, coordinates, pair, window, log)
    drawn, panels = open_panels(plans, ax)
    draw_backgrounds(panels, STREAMS, LEVELS)
    for panel, plan in zip(panels, plans, strict=True):
        panel.name_curves(plan.paths)
    movers = [_GrowingPath(panel, path) for panel, plan in zip(panels, plans, strict=True) for path in plan.paths]
    first, times = panels[0].ax, _clock(movers, frames)
    heading = f"{first.get_title()}, " if first.get_title() else ""
    # With a height of its own, the title does not depend on artists that the player hides.
    title = first.set_title(f"{heading}t = 0", y=1)

    def show(t: float) -> list[Any]:
        title.set_text(f"{heading}t = {t:.3g}")
        for mover in movers:
            mover.show(t)
        return []

    figure: Any = first.figure.figure
    show(times[-1])
    add_legend(*(panel.ax for panel in panels))
    if ax is None:
        # A layout that is worked out for each frame makes the axes tremble, and doubles the cost.
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
    animation = Animation(figure, show, times, interval=1000 / fps)
    animation.ax, animation.times, animation.fps = drawn, times, fps
    animation._moving = lambda: [title, *(line for mover in movers for line in mover.lines)]
    return animation


class _GrowingPath:
    """The lines of one path, which can be cut back to any time."""

    def __init__(self, panel: Panel, path: Path) -> None:
        self._panel, self._path = panel, path
        self.curves, self._points = panel.shown(path)
        self.t, self._saved_t = (t.repeat(len(self.curves) // len(t), axis=0) for t in (path.t, path.saved("t")))
        self.unit = panel.window.to_unit(self.curves)
        self.lines: list[Line2D] = []
        self.show(np.inf)

    def show(self, t: float) -> None:
        ax, path = self._panel.ax, self._path
        for line in self.lines:
            line.remove()
        count = len(ax.lines)
        curves = np.where((self.t <= t)[..., None], self.curves, np.nan)
        if not path.may_be_shifted:
            self._panel.draw_starts(self.curves)
        self._panel.draw_path(path, curves, np.where((self._saved_t <= t)[..., None], self._points, np.nan))
        self._panel.draw_heads(path, curves[np.arange(len(curves)), last_true(np.isfinite(curves.sum(axis=2)))])
        is_shown = self._panel.window.shows(self.curves)
        has_ended = ~(is_shown & (self.t > t)).any(axis=1, keepdims=True)
        marks.draw_breakdowns(ax, path, self.curves, is_shown & has_ended)
        self.lines = list(ax.lines)[count:]


def _clock(movers: list[_GrowingPath], frames: int) -> np.ndarray:
    """Times that are evenly spaced in a blend of the distance that the runs cover and of time itself."""
    t = np.concatenate([mover.t[:, 1:].ravel() for mover in movers] + [[0.0]])
    moves = [np.linalg.norm(np.diff(mover.unit.clip(0, 1), axis=1), axis=2).ravel() for mover in movers]
    order = np.argsort(t)
    covered = np.nancumsum(np.concatenate([*moves, [0.0]])[order])
    blend = covered / (covered[-1] or 1) + 0.5 * t[order] / (t.max() or 1)
    return np.append(0, np.interp(np.linspace(0, blend[-1], frames)[1:], blend, t[order]))
