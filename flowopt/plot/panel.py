"""What a plane and a time line have in common: a window on some axes, in which paths have positions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from flowopt.plot import marks
from flowopt.plot.paths import Path
from flowopt.plot.window import Window


@dataclass
class Panel(ABC):
    ax: Axes
    window: Window

    @abstractmethod
    def positions(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        """Where a path's curves (count, n, 2) and saved points (count, m, 2) are drawn, run after run."""

    @abstractmethod
    def draw_ground(self, streams: int, levels: int) -> None:
        """Draw what belongs to the problem, and not to any path."""

    def draw_paths(self, paths: Sequence[Path]) -> None:
        for path in paths:
            curves, points = self.positions(path)
            marks.draw_path(self.ax, path, curves, points)
            self.draw_starts(curves)
            marks.draw_breakdowns(self.ax, path, curves, self.window.shows(curves))

    def draw_starts(self, curves: np.ndarray) -> None:
        marks.draw_starts(self.ax, curves[:, 0])

    def frame(self, xlabel: str, ylabel: str) -> None:
        xscale, yscale = np.where(self.window.log, "log", "linear").tolist()
        x, y = self.window.limits
        self.ax.set(xscale=xscale, yscale=yscale)
        self.ax.set(xlim=x, ylim=y, xlabel=xlabel, ylabel=ylabel)
