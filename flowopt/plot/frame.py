"""The ticks and labels round some axes: how much room they take, and labels that are wrapped to fit."""

from __future__ import annotations

import textwrap
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.text import Text
from matplotlib.transforms import Bbox

# For the left, the bottom, the right and the top.
INWARD = np.array([1, 1, -1, -1])


class Frame:
    """What stands round some axes, in pixels. Laying out ticks is slow, and a tight box would do it ten times."""

    def __init__(self, ax: Any, renderer: Any) -> None:
        self._ax, locator = ax, ax.get_axes_locator()
        # Left to itself, a text measures with the renderer that it last saw, which may have had another resolution.
        self._renderer = renderer or getattr(ax.figure.canvas, "get_renderer", lambda: None)()
        ax.apply_aspect(locator(ax, renderer) if locator else None)

    @property
    def depth(self) -> float:
        """Of the ticks and the label below the axes."""
        return float(self._ax.bbox.y0 - self._with_label(0).y0)

    @property
    def box(self) -> Bbox:
        ax = self._ax
        others = [one.get_tightbbox(self._renderer) for one in (ax.title, *ax.texts, *ax.child_axes)]
        shown = [box for box in others if box is not None and np.isfinite(box.extents).all() and any(box.size)]
        return Bbox.union([self._with_label(0), self._with_label(1), *shown])

    @property
    def room(self) -> np.ndarray:
        """The width and the height of the axes' share of their figure, less what stands beside them."""
        ax, cell = self._ax, self._ax.get_subplotspec()
        rows, columns = cell.get_gridspec().get_geometry()
        share = [len(cell.colspan) / columns, len(cell.rowspan) / rows]
        return np.asarray(ax.figure.bbox.size * share - [self.box.width - ax.bbox.width + 8, 0])

    @cached_property
    def _ticks(self) -> list[Bbox]:
        """For each axis, the box of the axes with its numbers."""
        ax, boxes = self._ax, []
        for k, axis in enumerate((ax.xaxis, ax.yaxis)):
            low, high = sorted(axis.get_view_interval())
            labels = [one for one in axis.get_ticklabels() if low <= one.get_position()[k] <= high and ax.axison]
            boxes.append(
                Bbox.union([ax.bbox, *(one.get_window_extent(self._renderer) for one in labels if one.get_text())])
            )
        return boxes

    def _with_label(self, k: int) -> Bbox:
        ax, extents = self._ax, np.array(self._ticks[k].extents)
        if ax.axison and (axis := (ax.xaxis, ax.yaxis)[k]).label.get_text():
            side = ("left", "bottom", "right", "top").index(axis.get_label_position())
            thickness = axis.label.get_window_extent(self._renderer).size[1 - k]
            extents[side] -= INWARD[side] * (thickness + axis.labelpad * ax.figure.dpi / 72)
        return Bbox.from_extents(*extents)


def wrap_labels(ax: Any, frame: Frame, is_below: bool) -> dict[Text, tuple[str, str]]:
    """Break a title or an upright label that is longer than the axes will be. Gives their texts before and after."""
    upright = [one.yaxis.label for one in (ax, *ax.child_axes)]
    if not (before := {label: label.get_text() for label in (ax.title, *upright) if " " in label.get_text()}):
        return {}
    room = frame.room
    _wrap(ax.title, room[0])
    # With the room that a layout leaves above the axes, and under them for their label and any legend.
    height = 0.97 * room[1] - (ax.bbox.y0 - ax.get_legend().get_window_extent().y0 if is_below else frame.depth)
    for label in upright:
        _wrap(label, height - ax.title.get_window_extent().height)
    return {label: (text, label.get_text()) for label, text in before.items()}


def _wrap(label: Text, pixels: float) -> None:
    """Into as few lines of like length as will fit, and at most three."""
    text = label.get_text()
    for count in 2, 3:
        if text and max(label.get_window_extent().size) > pixels and "$" not in text:
            ways = (textwrap.wrap(text, width, break_long_words=False) for width in range(1, len(text) + 1))
            label.set_text("\n".join(next(lines for lines in ways if len(lines) <= count)))
