"""The part of a plane that a picture shows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import AutoLocator, LogLocator, NullFormatter

from flowopt.model.points import as_floats
from flowopt.plot.plane import CORNERS, Plane

_PROBES = 97
# How much of the outside is shown beyond an edge, as a share of the window.
MARGIN = 0.035
# Matplotlib's renderer overflows on lines that end much further away.
_FARTHEST = 1e150


@dataclass(frozen=True)
class Window:
    """A rectangle whose corners `low` and `high` are scaled: along a `log` axis, they are logarithms.

    Its unit coordinates go from 0 to 1 along each side, and so are proportional to those on the screen.
    """

    low: np.ndarray
    high: np.ndarray
    log: np.ndarray

    @classmethod
    def of_time(cls, times: np.ndarray, heights: Window, is_log: bool) -> Window:
        """Some times across, and a window with one axis upwards."""
        end, log = times[np.isfinite(times)].max(initial=0) or 1.0, np.array([is_log])
        # A flow's curve begins far sooner than anything happens.
        first = min(times[times >= 1e-5 * end].min(initial=end), end / 10) if is_log else 0.0
        across = cls(scaled(np.array([first]), log), scaled(np.array([end]), log), log).part(0, 1.02)
        return cls(
            np.append(across.low, heights.low), np.append(across.high, heights.high), np.append(log, heights.log)
        )

    def show_on(self, ax: Axes, xlabel: str, ylabel: str) -> None:
        for set_scale, is_log in zip((ax.set_xscale, ax.set_yscale), self.log, strict=True):
            set_scale("log", nonpositive="mask") if is_log else set_scale("linear")
        ax.set(xlim=self.limits[0], ylim=self.limits[1], xlabel=xlabel, ylabel=ylabel)
        space_labels(ax.xaxis)
        space_labels(ax.yaxis)

    @property
    def span(self) -> np.ndarray:
        return np.asarray(self.high - self.low)

    @property
    def limits(self) -> np.ndarray:
        """((left, right), (bottom, top))"""
        return self.from_unit(np.array([[0.0, 0.0], [1.0, 1.0]])).T

    def to_unit(self, xy: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray((scaled(xy, self.log) - self.low) / self.span)

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        xy = self.low + unit * self.span
        with np.errstate(over="ignore"):
            return np.where(self.log, np.exp(xy), xy) if self.log.any() else xy

    def rate(self, xy: np.ndarray) -> np.ndarray:
        """The derivatives (..., 2) of the unit coordinates."""
        return np.asarray(1 / (self.span * np.where(self.log, xy, 1)))

    def shows(self, xy: np.ndarray) -> np.ndarray:
        return in_unit_square(self.to_unit(xy))

    def grid(self, count: int) -> np.ndarray:
        """Evenly spaced points (count * count, 2), row by row from the bottom, with the sides."""
        return self.from_unit(np.stack(np.meshgrid(*[np.linspace(0, 1, count)] * 2), axis=-1).reshape(-1, 2))

    def __or__(self, other: Window) -> Window:
        return Window(np.minimum(self.low, other.low), np.maximum(self.high, other.high), self.log)

    def part(self, low: Any, high: Any) -> Window:
        """The window between two corners, given in unit coordinates."""
        return Window(self.low + low * self.span, self.low + high * self.span, self.log)


def in_unit_square(unit: np.ndarray) -> np.ndarray:
    is_within = np.abs(unit - 0.5) <= 0.5 + 1e-12
    # NumPy reduces slowly along so short an axis.
    return np.asarray(is_within[..., 0] & is_within[..., 1])


def scaled(xy: np.ndarray, log: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(log, np.log(xy), xy) if log.any() else xy


def within_reach(curves: np.ndarray) -> np.ndarray:
    """With NaN for the numbers that are too large to draw."""
    return np.where(np.abs(curves) < _FARTHEST, curves, np.nan)


def read_log(given: Any) -> np.ndarray:
    """Which of the two axes are logarithmic."""
    if not (isinstance(given, bool | np.bool_) or (isinstance(given, str) and given in ("x", "y", "xy"))):
        raise ValueError(f"log must be True, False, 'x' or 'y', not {given!r}.")
    return np.array([axis in given if isinstance(given, str) else given for axis in "xy"])


def read_window(given: Any, log: np.ndarray) -> Window:
    limits = as_floats(given, "window")
    if limits.shape not in ((2, 2), (4,)) or not np.isfinite(limits).all():
        raise ValueError(f"window must be ((left, right), (bottom, top)), all finite, not {given!r}.")
    low, high = limits.reshape(2, 2).T
    if not (low < high).all():
        raise ValueError(f"The window {given!r} is empty. It needs left < right and bottom < top.")
    if (low[log] <= 0).any():
        raise ValueError(f"On a log axis the window must be positive, and {given!r} is not.")
    return Window(scaled(low, log), scaled(high, log), log)


def choose_window(plane: Plane, log: np.ndarray, wanted: np.ndarray, optional: np.ndarray, room: float) -> Window:
    """A window with all the `wanted` positions (count, 2), the `optional` ones that are near, and near edges.

    `room` is left on each side, as a share of the size of what is wanted.
    """
    if plane.is_triangle:
        # There is room above and below for the names of the corners.
        return Window(CORNERS.min(axis=0) - [0.02, 0.08], CORNERS.max(axis=0) + np.array([0.02, 0.08]), log)
    if plane.is_unit_square and not log.any():
        return Window(np.full(2, -MARGIN), np.full(2, 1 + MARGIN), log)
    window = around(wanted, optional, log).part(-room, 1 + room)
    if plane.is_slice:
        return window
    whole = enclose(plane, window, tries=1)
    is_worth_it = whole is not None and (whole.span < 2 * window.span).all()
    return whole if whole is not None and is_worth_it else _reach_edges(plane, window, wanted)


def around(wanted: np.ndarray, optional: np.ndarray, log: np.ndarray) -> Window:
    """The box round the `wanted` positions (count, axes) and the `optional` ones that are near them."""
    wanted, optional = (_finite(scaled(xy, log)) for xy in (wanted, optional))
    if not len(wanted):
        raise ValueError("Nothing here is positive, so log axes have nothing to show. Pass log=False, or window=.")
    box = _box(wanted, log)
    is_near = (np.abs((optional - box.low) / box.span - 0.5) <= 1.5).all(axis=1)
    return _box(np.vstack([wanted, optional[is_near]]), log)


def enclose(plane: Plane, window: Window, tries: int) -> Window | None:
    """A window on the whole feasible set, if that lies within some fourfold enlargements of `window`."""
    for reach in 4.0 ** np.arange(tries):
        probe = window.part(-reach, 1 + reach)
        low, high = _extent(plane, probe)
        if (low > 0).all() and (high < 1).all():
            for _ in range(2):
                low, high = _extent(plane, probe := probe.part(low, high))
            return probe.part(low, high).part(-MARGIN, 1 + MARGIN)
    return None


def _finite(xy: np.ndarray) -> np.ndarray:
    return xy[(np.abs(xy) < _FARTHEST).all(axis=1)]


def _box(points: np.ndarray, log: np.ndarray) -> Window:
    """The bounding box, widened along any axis on which nothing moves."""
    low, high = points.min(axis=0), points.max(axis=0)
    size = np.maximum(np.abs(low), np.abs(high))
    is_flat = high - low <= 1e-8 * size
    fallback = (high - low)[~is_flat].max(initial=0) or np.where(log | (size == 0), 1, size)
    extra = np.where(is_flat, fallback / 2, 0)
    return Window(low - extra, high + extra, log)


def _reach_edges(plane: Plane, window: Window, wanted: np.ndarray) -> Window:
    """End each side just beyond the feasible set, where that ends inside the window or near it."""
    probe = window.part(-0.35, 1.35)
    low, high = _extent(plane, probe)
    feasible = probe.part(low, high)
    # The probes can miss a thin part of the set.
    wanted = _finite(scaled(wanted[plane.is_feasible(wanted)], window.log))
    low = np.where(low > 0, np.minimum(feasible.low, wanted.min(axis=0, initial=np.inf)), window.low)
    high = np.where(high < 1, np.maximum(feasible.high, wanted.max(axis=0, initial=-np.inf)), window.high)
    margin = (MARGIN - 1 / _PROBES) * (high - low)
    return Window(low - margin * (low != window.low), high + margin * (high != window.high), window.log)


def _extent(plane: Plane, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """The unit corners of a box that holds the feasible part of a window."""
    inside = np.argwhere(plane.is_feasible(window.grid(_PROBES)).reshape(_PROBES, _PROBES).T)
    if not len(inside):
        return np.zeros(2), np.ones(2)
    return (inside.min(axis=0) - 1) / (_PROBES - 1), (inside.max(axis=0) + 1) / (_PROBES - 1)


def space_labels(axis: Any) -> None:
    """Give an axis plain numbers that keep apart. Left to itself, Matplotlib writes too many, or too long ones."""
    if axis.get_scale() == "linear":
        axis.get_major_formatter().set_powerlimits((-2, 5))
        axis.set_major_locator(_SparseLocator())
    elif (decades := np.ptp(np.log10(axis.get_view_interval()))) < 2.5:
        axis.set_major_locator(_SparseLogLocator() if decades > 1 else _SparseLocator())
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())


class _SparseLocator(AutoLocator):
    def __call__(self) -> Any:
        self.set_params(nbins=np.clip(_room_for_labels(self.axis) + 1, 3, 6))
        return super().__call__()


class _SparseLogLocator(LogLocator):
    def __call__(self) -> Any:
        axis: Any = self.axis
        room, decades = _room_for_labels(axis), np.ptp(np.log10(axis.get_view_interval()))
        self.set_params(subs=(1, 2, 5) if 3 * decades <= room else (1, 3) if 2 * decades <= room + 1 else (1,))
        return super().__call__()


def _room_for_labels(axis: Any) -> int:
    # Matplotlib allows 3 font sizes for a label across, and 2 for one upwards.
    return int(axis.get_tick_space() / (1.5 if axis.axis_name == "x" else 1.25))
