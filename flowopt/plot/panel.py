"""What a plane and a history have in common: a window on some axes, in which paths have positions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.axes import Axes

from flowopt.plot import marks
from flowopt.plot.paths import Path
from flowopt.plot.window import Window

# In widths of the window, from its centre.
_FAR = 2


@dataclass
class Panel(ABC):
    ax: Axes
    window: Window
    # Whether to say that the lines of the background are the gradient flow's, as some path may follow another.
    names_flow: bool = field(default=False, kw_only=True)

    @abstractmethod
    def positions(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        """Where a path's curves (count, n, 2) and saved points (count, m, 2) are drawn, run after run."""

    @abstractmethod
    def draw_background(self, streams: int, levels: int) -> None:
        """Draw what belongs to the problem, and not to any path."""

    def draw_paths(self, paths: Sequence[Path]) -> None:
        for path in paths:
            curves, points = self.shown(path)
            self.draw_path(path, curves, points)
            if not path.may_be_shifted:
                self.draw_starts(curves)
            marks.draw_breakdowns(self.ax, path, curves, self.window.shows(curves))
        self.name_curves(paths)

    def name_curves(self, paths: Sequence[Path]) -> None:  # noqa: B027
        """Write the coordinates' names, where the axes' labels do not tell them."""

    def draw_path(self, path: Path, curves: np.ndarray, points: np.ndarray) -> None:
        marks.draw_path(self.ax, path, curves, points)

    def draw_heads(self, path: Path, heads: np.ndarray) -> None:
        """Mark the present positions (count, 2) of a path that grows."""
        marks.draw_heads(self.ax, path, heads, path.look.color)

    def shown(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        """`positions`, with each run that broke down ended once it is far away, as it would only scribble."""
        curves, points = self.positions(path)
        is_broken = (path.status != "done").repeat(len(curves) // len(path.status))[:, None]
        ended = []
        for part in curves, points:
            is_far = (np.abs(self.window.to_unit(part) - 0.5) > _FAR).any(axis=2)
            has_come = np.logical_or.accumulate(self.window.shows(part), axis=1)
            is_gone = is_broken & ((is_far & has_come).cumsum(axis=1) > is_far)
            ended.append(np.where(is_gone[..., None], np.nan, part))
        return ended[0], ended[1]

    def draw_starts(self, curves: np.ndarray) -> None:
        marks.draw_starts(self.ax, curves[:, 0])
