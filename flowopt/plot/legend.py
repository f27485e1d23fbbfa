"""Legends that hide no data, at any size of figure and of font."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.legend import Legend
from matplotlib.patches import Rectangle
from matplotlib.text import Text
from matplotlib.transforms import Bbox, offset_copy

from flowopt.plot.frame import INWARD, Frame, wrap_labels
from flowopt.plot.style import font_size

# In font sizes: the length of an entry's sample, the gap after it, and the gap between columns.
_SAMPLE, _PAD, _GAP = 1.7, 0.5, 1.0
# The share of its axes that a legend may take up, inside them or below, and the rows that it may have below.
_MOST_ROOM, _MOST_ROWS = 0.3, 6
_CORNERS = ("upper right", "upper left", "lower left", "lower right")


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
    if ax.get_subplotspec() is None:
        if entries:
            ax.legend(entries.values(), entries.keys(), loc="best")
        return {"loc": "best"}
    fitter = _Fitter(ax, entries, inside)
    if isinstance(ax.get_axes_locator(), _Fitter | None):
        ax.set_axes_locator(fitter)
    return fitter.fit()


def add_key(ax: Axes, label: str, **look: Any) -> Artist:
    """A legend entry for an area, which draws nothing."""
    return ax.add_artist(Rectangle((0, 0), 0, 0, transform=ax.transAxes, label=label, in_layout=False, **look))


def _layout_engine(ax: Any) -> Any:
    return ax.figure.get_layout_engine()


def _find_room(ax: Any, options: dict[str, Any]) -> bool:
    """Move the legend to where it hides no line, and put that in its options. Gives whether there is such a place."""
    ax.autoscale_view()
    legend = ax.get_legend()
    # Matplotlib's search would count the arrows of a background as data, slowly, and again in each drawing.
    has_background = any(type(one) is PolyCollection for one in ax.collections)
    for place in _CORNERS if has_background else ["best"]:
        legend.set_loc(place)
        box = legend.get_window_extent().padded(2)
        if box.width > ax.bbox.width or box.size.prod() > _MOST_ROOM * ax.bbox.size.prod():
            return False
        if not any(_is_hidden(line, box) for line in ax.lines):
            options["loc"] = place
            return True
    return False


def _is_hidden(line: Any, box: Bbox) -> bool:
    """Whether any of it is in the box."""
    path = line.get_transform().transform_path(line.get_path())
    if line.get_linestyle() == "None" or not len(path.vertices):
        return bool(box.count_contains(path.vertices))
    return bool(path.intersects_bbox(box, filled=False))


def _below(ax: Any, frame: Frame) -> dict[str, Any]:
    """Options that move the legend under the axes' label, in as many columns as fit, and smaller type if need be."""
    points = 72 / ax.figure.dpi
    width, height = points * frame.room
    labels, size = ax.get_legend().get_texts(), ax.get_legend().prop.get_size_in_points()
    widths = _SAMPLE + _PAD + _GAP + np.array([label.get_window_extent().width for label in labels]) * points / size
    for scale in np.linspace(1, np.clip(5.5 / size, 0.6, 1), 5):
        counts = range(1, min(len(labels), 4) + 1)
        fitting = [n for n in counts if (sum(map(max, np.array_split(widths, n))) - _GAP) * scale * size <= width]
        if fitting and -(-len(labels) // fitting[-1]) <= min(_MOST_ROOM * height / (1.4 * scale * size), _MOST_ROWS):
            break
    drop = points * frame.depth or size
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


class _Fitter:
    """Fits the legend and the labels of some axes to their figure.

    It is an axes locator, since Matplotlib asks one before any layout or drawing. So it sees a new size of the figure.
    Where no layout engine makes room, it shrinks the axes, which unlike a new position holds after `tight_layout`.
    """

    def __init__(self, ax: Any, entries: Mapping[str, Any], inside: bool) -> None:
        self._ax, self.get_subplotspec = ax, ax.get_subplotspec  # tight_layout asks for this
        self._entries, self._inside, self._font = entries, inside, font_size("legend.fontsize")
        # The legend that it may place, and the one that it has put below the axes.
        self._legend, self._below = ax.get_legend(), None
        # For each label that it has wrapped, the text before and after.
        self._wrapped: dict[Text, tuple[str, str]] = {}

    def fit(self, renderer: Any = None) -> dict[str, Any]:
        """Gives the legend's options."""
        ax, options = self._ax, {"loc": "best", "fontsize": self._font}
        self._inches, self._margins = tuple(ax.figure.figure.get_size_inches()), np.zeros(4)
        self._measured = ax.get_legend()
        frame = Frame(ax, renderer)
        if self._entries and ax.get_legend() is self._legend:
            self._place(options)
            if not (self._inside and _find_room(ax, options)):
                self._below = self._place(options := _below(ax, frame))
            self._legend.set_loc = self._move_inside
        for label, (whole, wrapped) in self._wrapped.items():
            label.set_text(whole if label.get_text() == wrapped else label.get_text())
        self._wrapped = wrap_labels(ax, frame, self._is_below)
        self._measure(frame)
        return options

    def __call__(self, _ax: Any, renderer: Any) -> Bbox:
        ax = self._ax
        if tuple(ax.figure.figure.get_size_inches()) != self._inches:
            self.fit(renderer)
        elif ax.get_legend() is not self._measured:
            self._measured = ax.get_legend()
            self._measure(Frame(ax, renderer))
        place, cell = ax.get_position(original=True), ax.get_subplotspec()
        if not self._margins.any():
            return place
        for twin in ax.figure.axes:
            if twin.get_subplotspec() == cell and twin.get_axes_locator() is None:
                twin.set_axes_locator(self)
        left = 0 if cell.is_first_col() else cell.get_gridspec().get_grid_positions(ax.figure)[3][cell.colspan[0] - 1]
        floor = place.y0 if self._is_below and not cell.is_last_row() else 0
        margins = self._margins * ax.figure.dpi / np.tile(ax.figure.bbox.size, 2)
        limits = [min(left, place.x0), floor, 1, 1] + INWARD * margins
        excess = np.clip(INWARD * (limits - place.extents), 0, np.tile(place.size, 2) * [0.4, 0.6, 0.3, 0.2])
        return Bbox.from_extents(place.extents + INWARD * excess)

    @property
    def _is_below(self) -> bool:
        return self._below is not None and self._below is self._ax.get_legend()

    def _place(self, options: dict[str, Any]) -> Any:
        self._legend = self._measured = self._ax.legend(self._entries.values(), self._entries.keys(), **options)
        return self._legend

    def _move_inside(self, loc: Any = None) -> None:
        """A place that the user names is one in the axes, and not one beside the anchor below them. It stays."""
        self._legend.set_bbox_to_anchor(None)
        Legend.set_loc(self._legend, loc)
        self._entries, self._below, self._measured = {}, None, None

    def _measure(self, frame: Frame) -> None:
        """What stands round the axes: in inches, from the left, the bottom, the right and the top."""
        ax, sides = self._ax, np.ones(4)
        if _layout_engine(ax) is not None:
            # An engine's two passes fall short of a legend that moves with axes of a fixed aspect.
            sides = np.array(
                [0, self._is_below and ax.get_aspect() != "auto" and ax.get_subplotspec().is_last_row(), 0, 0]
            )
        box = frame.box if sides.any() else ax.bbox
        box = Bbox.union([box, self._legend.get_window_extent()]) if self._is_below else box
        self._margins = sides * (INWARD * (ax.bbox.extents - box.extents) + 2) / ax.figure.dpi
