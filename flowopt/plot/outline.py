"""The edges of sets that are known only by a test of membership."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from contourpy import contour_generator
from matplotlib.path import Path

from flowopt.plot import sets
from flowopt.plot.plane import Plane
from flowopt.plot.window import Window
from flowopt.roots import bisect

_GRID = 257
_HALVINGS = 10

Test = Callable[[np.ndarray], np.ndarray]


class Outline(NamedTuple):
    """What a window shows of a set."""

    # Its edges, as lines (n, 2).
    edges: list[np.ndarray]
    # The rest of the window, or None if there is none.
    outside: Path | None


def outline(is_inside: Test, window: Window) -> Outline:
    """Contour the test on a grid, and then move each vertex to the true edge by bisection."""
    inside = is_inside(window.grid(_GRID)).reshape(_GRID, _GRID)
    if inside.all() or not inside.any():
        return Outline([], None)
    contours: Any = contour_generator(
        z=inside.astype(float), line_type="ChunkCombinedOffset", fill_type="ChunkCombinedCode"
    )
    (line_cells,), (offsets,) = contours.lines(0.5)
    (fill_cells,), (codes,) = contours.filled(-1, 0.5)
    cells = np.vstack([line_cells, fill_cells])
    # Each vertex is halfway between a node inside and one outside, unless it is a node on the window's side.
    ends = np.floor(cells + 1e-6), np.ceil(cells - 1e-6)
    first_is_inside = inside[tuple(ends[0].astype(int).T[::-1])][:, None]
    good, bad = np.where(first_is_inside, ends, ends[::-1]) / (_GRID - 1)
    found = window.from_unit(bisect(lambda unit: is_inside(window.from_unit(unit)), good, bad, _HALVINGS))
    return Outline(np.split(found[: len(line_cells)], offsets[1:-1]), Path(found[len(line_cells) :], codes))


def equality_lines(plane: Plane, window: Window) -> list[np.ndarray] | None:
    """For two variables under an equality, the feasible parts (n, 2) of its line. Otherwise None."""
    if plane.d > 2 or sets.freedom(plane.problem, 2) != 1:
        return None
    a, b = sets.equalities(plane.problem, 2)
    residuals = plane.lift(window.grid(_GRID)) @ a[0] - b[0]
    contours: Any = contour_generator(z=residuals.reshape(_GRID, _GRID), line_type="Separate")
    lines = [window.from_unit(line / (_GRID - 1)) for line in contours.lines(0)]
    return [part for line in lines for part in stretches(line, plane.is_feasible(line))]


def stretches(line: np.ndarray, is_kept: np.ndarray) -> list[np.ndarray]:
    """The unbroken parts of a line's kept points."""
    cuts = np.flatnonzero(np.diff(is_kept, prepend=False, append=False)).reshape(-1, 2)
    return [line[start:stop] for start, stop in cuts if stop - start > 1]


def shows_something(plane: Plane, window: Window) -> bool:
    """Whether any feasible point is in the window. A slice need not be, as paths only cast shadows on it."""
    if plane.is_slice:
        return True
    lines = equality_lines(plane, window)
    return bool(plane.is_feasible(window.grid(_GRID)).any() if lines is None else lines)
