"""What all pictures of runs draw alike: the path, its start, and where it broke down."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from flowopt.dynamics.status import CAUSES
from flowopt.plot import style
from flowopt.plot.paths import Path, joined, last_true
from flowopt.plot.window import within_reach

# Past so many points, their markers would hide the line.
_MOST_MARKED = 400


def draw_path(ax: Axes, path: Path, curves: np.ndarray, points: np.ndarray, among: int = 1, **look: Any) -> None:
    """Draw curves (count, n, 2), and a scheme's `points` (count, m, 2) on them if they are few.

    They are drawn the thinner, the more of them there are, and the more such sets they are `among`.
    """
    thinning = max(among * len(curves) / 4, 1) ** -0.25
    is_thick = path.is_flow and not path.is_modified
    look = {
        "color": path.look.color,
        "label": path.label,
        "linestyle": path.dashes,
        "linewidth": style.width(2.8 if is_thick else 1.6 * path.weight) * thinning,
        "alpha": max(min(1, 1.3 * thinning), 0.15),
        "zorder": 2.5 if path.is_flow else 3,
    } | look
    if not path.is_flow and among**2 * points[..., 0].size <= _MOST_MARKED:
        size = style.dot(5.5 if points.shape[1] <= 40 else 3.5) * path.weight * thinning
        dots: dict[str, Any] = {"marker": path.look.marker, "markersize": size, "markeredgewidth": 0}
        ax.plot(*joined(within_reach(points)), **{**look, **dots, "linestyle": "none", "label": None})
        # The line shows the marker in the legend only.
        look |= dots | {"markevery": []}
    ax.plot(*joined(within_reach(curves)), **look)


def draw_starts(ax: Axes, starts: np.ndarray) -> None:
    size = style.dot(8) * max(len(starts) / 4, 1) ** -0.3
    ax.plot(*starts.T, "o", ms=size, color=style.ink(), mfc=style.ink(0), mew=style.width(1), zorder=4, label="start")


def draw_heads(ax: Axes, path: Path, heads: np.ndarray, color: Any) -> None:
    size, marker = style.dot(9) * max(len(heads) / 4, 1) ** -0.25, "o" if path.is_flow else path.look.marker
    ax.plot(*heads.T, marker, color=color, ms=size, mec=style.ink(0), mew=style.width(1), zorder=4.5)


def draw_breakdowns(ax: Axes, path: Path, curves: np.ndarray, is_shown: np.ndarray | None = None) -> None:
    """Put a cross on the last point that is shown of each run (runs, n, 2) that broke down."""
    is_shown = np.isfinite(curves).all(axis=2) if is_shown is None else is_shown
    statuses = path.status.repeat(len(curves) // len(path.status))
    draw_crosses(ax, curves, is_shown, statuses, path.look.color, path.look.label)


def draw_crosses(
    ax: Axes, curves: np.ndarray, is_shown: np.ndarray, statuses: np.ndarray, color: str, subject: str
) -> None:
    """The crosses for some `statuses` (runs,), labelled with what became of the `subject`."""
    last = last_true(is_shown)
    for status, text in CAUSES.items():
        if len(runs := np.flatnonzero((statuses == status) & (last >= 0))):
            ax.plot(
                *curves[runs, last[runs]].T,
                "X",
                markersize=style.dot(13) * max(len(runs) / 4, 1) ** -0.25,
                color=color,
                markeredgecolor=style.ink(0),
                markeredgewidth=style.width(1),
                zorder=5,
                clip_on=False,
                label=f"{subject} {text}",
            )
