"""Stream lines: many flows, integrated at unit speed on the screen, of which the parts that keep apart are drawn."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection

from flowopt.dynamics.integrators import compiled
from flowopt.dynamics.integrators.segment import THRIFTY, Options, Request, Runs
from flowopt.dynamics.status import MAX_STEPS
from flowopt.dynamics.unit_speed import UnitSpeedFlow
from flowopt.plot import sets, style
from flowopt.plot.paths import last_true
from flowopt.plot.plane import Plane
from flowopt.plot.window import Window, in_unit_square

# In unit coordinates: how far a line goes each way from its seed, and the gap between its points.
_REACH, _PIECE = 1.0, 0.008
_CLEARANCE = 0.008
# The window's cells lie in the middle of a larger board, so that no disc round one of them falls off it.
_CELLS, _BOARD = 200, 600
_ARROW_GAP = 0.55
# At a minimizer the direction jumps, and the steps shrink for ever. So lines are integrated in rounds of a
# few steps, and one that gets nowhere in a round ends there.
_ROUNDS, _STEPS = 8, 16
_RTOL = 3e-4


def stream_lines(
    plane: Plane, window: Window, seeds: np.ndarray, count: int, edges: list[np.ndarray]
) -> list[np.ndarray]:
    """Lines (n, 2) of the flow through up to `count` feasible `seeds`, clear of each other and `edges`."""
    seeds = seeds[np.unique(np.linspace(0, len(seeds) - 1, min(count, len(seeds))).astype(int))]
    if not len(seeds):
        return []
    lengths = np.arange(_PIECE, _REACH, _PIECE)
    before, after = (_follow(plane, window, seeds, lengths, sign) for sign in (-1.0, 1.0))
    lines, points = (
        np.concatenate([behind[:, ::-1], middle[:, None], ahead], axis=1)
        for behind, middle, ahead in zip(before, (seeds, plane.lift(seeds)), after, strict=True)
    )
    unit = window.to_unit(lines)
    is_shown = in_unit_square(unit) & _first_turn(unit)
    if plane.problem.constraint is not None:
        is_shown[is_shown] = sets.meets_inequalities(plane.problem, points[is_shown])
    unit[~is_shown] = np.nan
    obstacles = window.to_unit(np.vstack([np.empty((0, 2)), *edges]))
    return [lines[line, part] for line, part in _keep_apart(unit, obstacles, spacing=1.05 / np.sqrt(count))]


def quasirandom(count: int) -> np.ndarray:
    """Points (count, 2) in the unit square, of which any run is evenly spread: Roberts's sequence."""
    plastic = 1.324717957244746
    return np.asarray((0.5 + np.outer(np.arange(count), [1 / plastic, 1 / plastic**2])) % 1)


def draw_streams(ax: Axes, window: Window, lines: list[np.ndarray], label: str, arrow_size: float) -> None:
    """`arrow_size` is in points, in Matplotlib's default style."""
    ax.add_collection(
        LineCollection(lines, colors=style.STREAM, linewidths=style.width(0.75), zorder=1.6, label=label), autolim=False
    )
    pieces = [
        line[np.linspace(0, len(line) - 2, 2 * arrows + 1)[1::2, None].astype(int) + np.arange(2)]
        for line in lines
        for arrows in [1 + int(len(line) * _PIECE / _ARROW_GAP)]
    ]
    if pieces:
        size = style.dot(arrow_size) * ax.figure.dpi / 72 / np.sqrt(ax.bbox.width * ax.bbox.height)
        heads = _arrowheads(window, np.concatenate(pieces), _aspect(ax, window), size)
        ax.add_collection(PolyCollection(list(heads), facecolors=style.STREAM, linewidths=0, zorder=1.6), autolim=False)


def _follow(
    plane: Plane, window: Window, seeds: np.ndarray, lengths: np.ndarray, sign: float
) -> tuple[np.ndarray, np.ndarray]:
    """Positions (count, n, 2) and points (count, n, d) along the flows from `seeds` (count, 2), and then NaN.

    They are about as far apart as the n `lengths`, in unit coordinates. A `sign` of -1 goes against the flow.
    """
    problem, n = sets.relaxed(plane.problem, plane.d), len(lengths)
    system = UnitSpeedFlow(problem, plane.matrix, window.span, window.log, sign, is_dual=plane.is_dual)
    if system.is_dual == plane.is_dual:
        states = plane.origin + seeds @ plane.basis
    else:
        states = plane.lift(seeds) if plane.is_dual else sets.mirror_images(plane.problem, plane.lift(seeds))
    atol = 1e-12 if plane.is_dual or window.log.any() else 1e-3 * _RTOL * window.span.min()
    options = Options(THRIFTY, _RTOL / _magnification(window), atol, _STEPS, checks_rounding=False)
    # Where w has rounded to an edge, theta cannot be found from it.
    shows_theta = plane.is_dual and system.is_dual
    w, theta = np.full((2, len(seeds) * n, plane.d), np.nan)
    moving, filled = np.arange(len(seeds)), np.zeros(len(seeds), int)
    for _ in range(_ROUNDS):
        runs = Runs(states, states, np.ones(len(states)))
        part = compiled.integrate(system, runs, Request(lengths[-1], lengths), options, patience=compiled.ENDLESS)
        line, place = np.nonzero(np.arange(n) < np.minimum(part.count, n - filled)[:, None])
        # Flat indices are several times as fast as pairs.
        source, target = line * part.w.shape[1] + place, moving[line] * n + filled[line] + place
        w[target] = part.w.reshape(-1, plane.d).take(source, axis=0)
        if shows_theta:
            theta[target] = part.state.reshape(-1, plane.d).take(source, axis=0)
        goes_on = (part.outcome == MAX_STEPS) & (part.count > 0) & (filled + part.count < n)
        moving, filled, states = moving[goes_on], (filled + part.count)[goes_on], part.last_state[goes_on]
        if not len(moving):
            break
    positions = plane.project(theta) if shows_theta else plane.place(w)
    return positions.reshape(len(seeds), n, 2), w.reshape(len(seeds), n, plane.d)


def _magnification(window: Window) -> float:
    """How many times larger the coordinates are than their changes across the window."""
    size = np.where(window.log, 1, np.maximum(np.abs(window.low), np.abs(window.high)))
    return float((size / window.span).max(initial=1))


def _first_turn(lines: np.ndarray) -> np.ndarray:
    """Which points of some lines (count, n, 2), each with its seed in the middle, go round a closed orbit only once."""
    middle = lines.shape[1] // 2
    places = np.ascontiguousarray(lines).view(complex)[..., 0]
    gone = np.abs(places[:, middle:] - places[:, middle, None])
    is_back = (gone < 0.7 * _PIECE) & (np.fmax.accumulate(gone, axis=1) > 2 * _PIECE)
    ahead = ~np.logical_or.accumulate(is_back, axis=1)
    ends = places[np.arange(len(lines)), middle + last_true(ahead & np.isfinite(gone)), None]
    behind = ~np.logical_or.accumulate(np.abs(places[:, middle - 1 :: -1] - ends) < _PIECE, axis=1)
    return np.hstack([behind[:, ::-1], ahead])


def _aspect(ax: Axes, window: Window) -> float:
    """The width of the axes over their height, on the screen."""
    return float(window.span[0] / window.span[1] if ax.get_aspect() == 1 else ax.bbox.width / ax.bbox.height)


def _arrowheads(window: Window, pieces: np.ndarray, aspect: float, size: float) -> np.ndarray:
    """Triangles (count, 3, 2) that point along some pieces of lines (count, 2, 2)."""
    stretch = np.array([aspect, 1]) / np.sqrt(aspect)
    tail, tip = (window.to_unit(pieces) * stretch).transpose(1, 0, 2) @ np.array([1, 1j])
    along = np.exp(1j * np.angle(tip - tail))
    corners = tip[:, None] + size * along[:, None] * np.array([0.3, -0.7 + 0.36j, -0.7 - 0.36j])
    return window.from_unit(np.stack([corners.real, corners.imag], axis=-1) / stretch)


def _keep_apart(lines: np.ndarray, obstacles: np.ndarray, spacing: float) -> list[tuple[int, slice]]:
    """Which parts of some lines (count, n, 2), each with its seed in the middle, to draw.

    After Jobard and Lefer: a line starts `spacing` away from all others, and ends when it comes near one.
    """
    middle, cells = lines.shape[1] // 2, _cells(lines)
    crowded, blocked = np.zeros((2, _BOARD * _BOARD), bool)
    for cell in 0, _cells(obstacles)[:, None] + _disc(_CLEARANCE):
        crowded[cell] = blocked[cell] = True
    wide, narrow = (_disc(min(share * spacing, 0.5)) for share in (0.8, 0.4))
    chosen, waiting = [], np.arange(len(lines))
    while len(waiting := waiting[~crowded[cells[waiting, middle]]]):
        stops = np.pad(blocked[cells[waiting]], ((0, 0), (1, 1)), constant_values=True)
        behind, ahead = stops[:, middle::-1].argmax(axis=1), stops[:, middle + 2 :].argmax(axis=1)
        best = (behind + ahead).argmax()
        if (behind + ahead)[best] * _PIECE < max(min(spacing, 0.1), 3 * _PIECE):
            break
        part = slice(middle - behind[best], middle + ahead[best] + 1)
        chosen.append((int(waiting[best]), part))
        covered = cells[waiting[best], part, None]
        crowded[covered + wide] = blocked[covered + narrow] = True
    return chosen


def _cells(unit: np.ndarray) -> np.ndarray:
    """The numbers of the board's cells in which some positions (..., 2) lie. Cell 0 stands for NaN."""
    return np.nan_to_num(np.rint((1 + unit) * _CELLS) @ [_BOARD, 1]).astype(int)


def _disc(radius: float) -> np.ndarray:
    """The offsets of the cells within a radius."""
    reach = int(radius * _CELLS)
    rows, columns = np.mgrid[-reach : reach + 1, -reach : reach + 1]
    return np.asarray((rows * _BOARD + columns)[np.hypot(rows, columns) <= radius * _CELLS])
