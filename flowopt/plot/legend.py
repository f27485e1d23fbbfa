"""Legends that hide no data, at any size of figure and of font."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.transforms import Bbox, offset_copy

# In font sizes: the length of an entry's sample, the gap after it, and the gap between columns.
_SAMPLE, _PAD, _GAP = 1.7, 0.5, 1.0
# The share of its axes that a legend may take up, inside them or below.
_MOST_ROOM = 0.3


def add_legend(*panels: Axes, placements: Sequence[dict[str, Any]] | None = None) -> list[dict[str, Any]]:
    """A legend with each label once, shared out among a row of panels. Gives its `placements`, to use again."""
    entries: dict[str, Artist] = {}
    artists = [artist for ax in panels for artist in (*ax.lines, *ax.collections, *ax.patches)]
    # The paths come first, then the marks on them, then the background. The last artist stands for its label.
    for artist in sorted(artists, key=lambda one: (one.get_zorder() < 2, one.get_zorder() >= 4)):
        if (label := str(artist.get_label())) and not label.startswith("_"):
            entries[label] = artist
    used = []
    for k, labels in enumerate(np.array_split(list(entries), len(panels))):
        ax, own = panels[k], {str(label): entries[label] for label in labels}
        if placements is None:
            used.append(place_legend(ax, own, inside=_layout_engine(ax) is None))
        elif own:
            ax.legend(own.values(), own.keys(), **placements[k])
    return used


def place_legend(ax: Axes, entries: Mapping[str, Any] | None = None, *, inside: bool = True) -> dict[str, Any]:
    """Put a legend `inside` the axes if that hides nothing, and otherwise below them. Gives its options."""
    if entries is None:
        entries = {str(artist.get_label()): artist for artist in ax.get_legend_handles_labels()[0]}
    options: dict[str, Any] = {"loc": "best"}
    cell = ax.get_subplotspec()
    # Without a layout engine, the room for a legend and for the labels has to come from the axes.
    is_unmanaged = cell is not None and _layout_engine(ax) is None and ax.get_in_layout()
    if entries:
        ax.legend(entries.values(), entries.keys(), **options)
        if cell is not None and not (inside and _hides_nothing(ax)):
            options = _below(ax)
            ax.legend(entries.values(), entries.keys(), **options)
    if is_unmanaged:
        _make_room(ax, is_below="bbox_to_anchor" in options)
    return options


def add_key(ax: Axes, label: str, **look: Any) -> Artist:
    """A legend entry for an area, which draws nothing."""
    return ax.add_artist(Rectangle((0, 0), 0, 0, transform=ax.transAxes, label=label, in_layout=False, **look))


def _layout_engine(ax: Any) -> Any:
    return ax.figure.get_layout_engine()


def _hides_nothing(ax: Any) -> bool:
    ax.autoscale_view()
    box = ax.get_legend().get_window_extent().padded(2)
    if box.width > ax.bbox.width or box.size.prod() > _MOST_ROOM * ax.bbox.size.prod():
        return False
    paths = [(line, line.get_transform().transform_path(line.get_path())) for line in ax.lines]
    return not any(
        box.count_contains(path.vertices) if line.get_linestyle() == "None" else path.intersects_bbox(box, filled=False)
        for line, path in paths
        if len(path.vertices)
    )


def _below(ax: Any) -> dict[str, Any]:
    """Options that move the legend under the axes' label, in as many columns as fit, and smaller type if need be."""
    cell, points = ax.get_subplotspec(), 72 / ax.figure.dpi
    rows, columns = cell.get_gridspec().get_geometry()
    width, height = points * ax.figure.bbox.size * [len(cell.colspan) / columns, len(cell.rowspan) / rows]
    # The legend is centred on the axes, which labels and colour bars push aside.
    width -= points * (ax.get_tightbbox(bbox_extra_artists=[*ax.texts, *ax.child_axes]).width - ax.bbox.width) + 6
    labels, size = ax.get_legend().get_texts(), ax.get_legend().prop.get_size_in_points()
    widths = _SAMPLE + _PAD + _GAP + np.array([label.get_window_extent().width for label in labels]) * points / size
    for scale in np.linspace(1, np.clip(5.5 / size, 0.6, 1), 5):
        counts = range(1, min(len(labels), 4) + 1)
        fitting = [n for n in counts if (sum(map(max, np.array_split(widths, n))) - _GAP) * scale * size <= width]
        if fitting and 1.4 * scale * size * -(-len(labels) // fitting[-1]) <= _MOST_ROOM * height:
            break
    drop = points * (ax.bbox.y0 - ax.xaxis.get_tightbbox().y0) if ax.axison else size
    return {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "bbox_transform": offset_copy(ax.transAxes, ax.figure, y=-drop, units="points"),
        "ncols": max(fitting, default=1),
        "fontsize": scale * size,
        "frameon": False,
        "borderpad": 0,
        "labelspacing": min(rcParams["legend.labelspacing"], 0.35),
        "handlelength": _SAMPLE,
        "handletextpad": _PAD,
        "columnspacing": _GAP,
    }


def _make_room(ax: Any, is_below: bool) -> None:
    """Shrink the axes until their labels and legend are within the figure, and clear of any axes below."""
    figure, cell = ax.figure, ax.get_subplotspec()
    limits = figure.bbox.padded(-2).extents
    if is_below and not cell.is_last_row():
        limits[1] = figure.transSubfigure.transform(cell.get_position(figure).min)[1]
    inward, first = np.array([1, 1, -1, -1]), ax.get_position(original=True)
    margins = np.zeros(4)
    for _ in range(4):  # A label may wrap anew, and axes of a fixed aspect do not fill their place.
        excess = inward * (limits - ax.get_tightbbox().extents) / np.tile(figure.bbox.size, 2)
        if not (margins := np.clip(margins + excess, 0, np.tile(first.size, 2) * [0.3, 0.6, 0.3, 0.2])).any():
            break
        ax.set_position(Bbox.from_extents(first.extents + inward * margins))
        ax.set_in_layout(True)  # so that a later tight_layout still takes them in hand
