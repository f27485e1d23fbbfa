"""What all pictures of runs draw alike: the path, its start, where it broke down, and the legend."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import offset_copy

from flowopt.dynamics.status import CAUSES
from flowopt.plot.paths import Path, joined, last_true
from flowopt.plot.window import within_reach

# Past so many points, their markers would hide the line.
_MOST_MARKED = 400
# The width of a legend's character and of its sample, in font sizes.
_CHARACTER, _SAMPLE = 0.5, 3.6


def draw_path(ax: Axes, path: Path, curves: np.ndarray, points: np.ndarray | None, **look: Any) -> Line2D:
    """Draw curves (count, n, 2), and a scheme's `points` (count, m, 2) on them if they are few."""
    thinning = max(len(curves) / 4, 1) ** -0.25
    is_thick = path.is_flow and not path.is_modified
    look = {
        "color": path.look.color,
        "linestyle": path.dashes,
        "linewidth": (2.8 if is_thick else 1.6 * path.weight) * thinning,
        "alpha": max(min(1, 1.3 * thinning), 0.15),
        "zorder": 2.5 if path.is_flow else 3,
    } | look
    if points is not None and not path.is_flow and points[..., 0].size <= _MOST_MARKED:
        size = (5.5 if points.shape[1] <= 40 else 3.5) * path.weight * thinning
        dots: dict[str, Any] = {"marker": path.look.marker, "markersize": size, "markeredgewidth": 0}
        ax.plot(*joined(within_reach(points)), **{**look, **dots, "linestyle": "none"})
        # The line shows the marker in the legend only.
        look |= dots | {"markevery": []}
    return ax.plot(*joined(within_reach(curves)), label=path.label, **look)[0]


def draw_starts(ax: Axes, starts: np.ndarray) -> None:
    size = 8 * max(len(starts) / 4, 1) ** -0.3
    ax.plot(*starts.T, "o", markersize=size, color="black", markerfacecolor="white", zorder=4, label="start")


def draw_breakdowns(ax: Axes, path: Path, curves: np.ndarray, is_shown: np.ndarray | None = None) -> None:
    """Put a cross on the last point that is shown of each run (runs, n, 2) that broke down."""
    last = last_true(np.isfinite(curves).all(axis=2) if is_shown is None else is_shown)
    statuses = path.status.repeat(len(curves) // len(path.status))
    for status, text in CAUSES.items():
        if len(runs := np.flatnonzero((statuses == status) & (last >= 0))):
            ax.plot(
                *curves[runs, last[runs]].T,
                "X",
                markersize=13 * max(len(runs) / 4, 1) ** -0.25,
                color=path.look.color,
                markeredgecolor="white",
                zorder=5,
                clip_on=False,
                label=f"{path.look.label} {text}",
            )


def legend(*panels: Axes) -> None:
    """A legend with each label once, shared out among a row of panels."""
    entries: dict[str, Artist] = {}
    artists = [artist for ax in panels for artist in (*ax.lines, *ax.collections, *ax.patches)]
    # The paths come first, then the marks on them, then the ground.
    for artist in sorted(artists, key=lambda one: (one.get_zorder() < 2, one.get_zorder() >= 4)):
        if (label := str(artist.get_label())) and not label.startswith("_"):
            entries.setdefault(label, artist)
    for ax, labels in zip(panels, np.array_split(list(entries), len(panels)), strict=True):
        if len(labels):
            ax.legend([entries[label] for label in labels], labels.tolist(), **_placement(ax, labels))


def key(ax: Axes, label: str, **look: Any) -> None:
    """A legend entry for an area, which draws nothing."""
    ax.add_artist(Rectangle((0, 0), 0, 0, transform=ax.transAxes, label=label, in_layout=False, **look))


def _placement(ax: Axes, labels: np.ndarray) -> dict[str, Any]:
    """Below the axes, where it hides nothing, if the figure's layout will make room for it."""
    figure: Any = ax.get_figure()
    if figure.get_layout_engine() is None:
        return {"loc": "best", "fontsize": "small"}
    cell: Any = ax.get_subplotspec()
    share = len(cell.colspan) / cell.get_gridspec().ncols if cell else ax.get_position().width
    room = 0.92 * 72 * share * figure.get_figwidth() / rcParams["font.size"]
    is_crowded = len(labels) > 4 * _columns(labels, room)
    drop = rcParams["font.size"] * (3.4 if ax.axison else 0)
    return {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "bbox_transform": offset_copy(ax.transAxes, figure, y=-drop, units="points"),
        "ncols": _columns(labels, 1.2 * room if is_crowded else room),
        "fontsize": "small" if is_crowded else None,
        "frameon": False,
        "columnspacing": 1.2,
    }


def _columns(labels: np.ndarray, room: float) -> int:
    """How many columns of a legend fit in a width, given in font sizes."""
    widths = _SAMPLE + _CHARACTER * np.char.str_len(labels)
    counts = range(2, min(len(labels), 4) + 1)
    return max((n for n in counts if sum(map(max, np.array_split(widths, n))) <= room), default=1)
