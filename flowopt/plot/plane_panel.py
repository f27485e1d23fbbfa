"""A panel that shows a plane, and its background: level sets, edges and stream lines."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.patches import PathPatch

from flowopt.plot import sets, style
from flowopt.plot.legend import add_key
from flowopt.plot.outline import Outline, equality_lines, outline, stretches
from flowopt.plot.panel import Panel
from flowopt.plot.paths import Path
from flowopt.plot.plane import CORNERS, Plane
from flowopt.plot.streams import draw_streams, quasirandom, stream_lines

_GRID = 161
# Level sets are tinted with this, palely, so that no scheme's colour is lost on them. The lowest has the most.
_TINT, _LEVEL_COLOR = "#DCAA26", "#A8862F"
_SEEDS_TRIED = 40_000


@dataclass
class PlanePanel(Panel):
    plane: Plane

    def __post_init__(self) -> None:
        ax = self.ax
        self.window.show_on(ax, *self.plane.labels)
        is_square = not self.window.log.any() and np.ptp(self.window.span) < 0.05 * self.window.span.max()
        # In a small figure, a legend would leave too little of a square.
        if self.plane.is_triangle or (is_square and ax.yaxis.get_tick_space() >= 10):
            ax.set_aspect("equal")
        if self.plane.is_triangle and self.window.shows(CORNERS).all():
            self._name_corners()

    def draw_background(self, streams: int, levels: int) -> None:
        self.draw_levels(levels)
        self.draw_edges()
        self.draw_streams(streams)

    def draw_levels(self, count: int) -> None:
        """Level sets of the objective or the payoff, at heights that spread them over the window."""
        if not (count and self.plane.problem.objective._formula.has_value):
            return
        xy = self.window.grid(_GRID)
        w = self.plane.lift(xy)
        is_shown = sets.in_domain(self.plane.problem, w)
        if self.plane.is_triangle:
            is_shown &= (w >= 0).all(axis=1)
        values = sets.values(self.plane.problem, np.where(is_shown[:, None], w, np.nan))
        finite = values[np.abs(values) < 1e300]
        if not len(finite) or np.ptp(finite) <= 1e-13 * np.abs(finite).max():
            return
        # Round a minimizer, the area within a level grows as the square of its radius.
        is_descent = sets.is_descent(self.plane.problem)
        levels = np.unique(np.quantile(finite, np.linspace(0, 1, count + 2) ** (1.7 if is_descent else 1)))
        grid = (*xy.T.reshape(2, _GRID, _GRID), np.ma.masked_outside(values, -1e300, 1e300).reshape(_GRID, _GRID))
        tints = [style.blend(_TINT, share) for share in 0.4 * np.linspace(1, 0, len(levels) - 1) ** 1.25]
        self.ax.contourf(*grid, levels, colors=tints, zorder=0.5)
        color = style.blend(_LEVEL_COLOR, 0.5)
        if len(levels) > 2:
            self.ax.contour(*grid, levels[1:-1], colors=color, linewidths=style.width(0.7), linestyles="-", zorder=1.1)
        label = "level sets" + " of the payoff" * (not is_descent) + ", in a slice" * self.plane.is_slice
        add_key(self.ax, label, facecolor=style.blend(_TINT, 0.25), edgecolor=color)

    def draw_edges(self) -> None:
        """The domain's edge with the outside greyed out, and the constraint with the outside veiled."""
        plane = self.plane
        if plane.is_slice:
            return
        if plane.is_triangle:
            self._draw_outline(self._feasible, style.ink(0), [], "", "")
            self.ax.plot(*CORNERS[[0, 1, 2, 0]].T, color=style.ink(0.7), linewidth=style.width(1.5), zorder=2)
            return
        domain = self._feasible if plane.problem.constraint is None else outline(plane.in_domain, self.window)
        if plane.problem.constraint is not None:
            faces = [part for edge in self._feasible.edges for part in self._away_from(domain, edge)]
            lines = [*faces, *(self._equality or [])]
            self._draw_outline(
                self._feasible, style.blend(style.CONSTRAINT, 0.11) + "B0", lines, style.CONSTRAINT, "constraint"
            )
        label = "edge of the gradient's range" if plane.is_dual else "edge of the domain"
        self._draw_outline(domain, style.ink(0.14), domain.edges, style.ink(0.7), label)

    def draw_streams(self, count: int) -> None:
        if count and not self.plane.is_slice:
            edges = [] if self._equality else self._feasible.edges
            lines = stream_lines(self.plane, self.window, self._seeds(count), count, edges)
            label = "stream lines" + " of the gradient flow" * self.names_flow
            draw_streams(self.ax, self.window, lines, label, arrow_size=12 if self._equality else 6.5)

    def positions(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        """Where a path's curves (runs, n, 2) and its saved points (runs, m, 2) are drawn."""
        curves, points = path.states(self.plane.problem, self.plane.is_dual)
        return self.plane.project(curves), self.plane.project(points)

    def _seeds(self, count: int) -> np.ndarray:
        if self._equality:
            return np.vstack(self._equality)
        most = count if self._feasible.outside is None else _SEEDS_TRIED
        for tried in sorted({min(3 * count, most), most}):
            xy = self.window.from_unit(quasirandom(tried))
            if len(seeds := xy[self.plane.is_feasible(xy)]) >= count:
                break
        return seeds[:count]

    @cached_property
    def _feasible(self) -> Outline:
        return outline(self.plane.is_feasible, self.window)

    @cached_property
    def _equality(self) -> list[np.ndarray] | None:
        return equality_lines(self.plane, self.window)

    def _away_from(self, other: Outline, edge: np.ndarray) -> list[np.ndarray]:
        """The parts of an edge that are not also another outline's."""
        shared = np.vstack([np.empty((0, 2)), *other.edges]) @ [1, 1j]
        return stretches(edge, ~np.isin(edge @ [1, 1j], shared))

    def _draw_outline(self, shape: Outline, fill: str, edges: list[Any], color: str, label: str) -> None:
        if shape.outside is not None:
            self.ax.add_artist(PathPatch(shape.outside, facecolor=fill, linewidth=0, zorder=1.4))
        if edges:
            lines = LineCollection(edges, colors=color, linewidths=style.width(1.8), zorder=1.5, label=label)
            self.ax.add_collection(lines, autolim=False)

    def _name_corners(self) -> None:
        self.ax.set_axis_off()
        places = [((0, -6), "left", "top"), ((0, -6), "right", "top"), ((0, 6), "center", "bottom")]
        for i, (offset, across, up) in enumerate(places):
            text = f"{self.plane.problem._coordinates.label(i)} = 1"
            self.ax.annotate(text, CORNERS[i], offset, textcoords="offset points", ha=across, va=up)
