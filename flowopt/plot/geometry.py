"""The geometry itself: the metric's ellipses, and the balls of the Bregman divergence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection

from flowopt.dynamics.arguments import require_problem, whole_number
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.plot import marks, sets, style
from flowopt.plot.outline import bisect
from flowopt.plot.plane import CORNERS, Plane
from flowopt.plot.quiet import positive
from flowopt.plot.scene import Scene
from flowopt.plot.stage import plane_stage
from flowopt.plot.window import Window

_ANGLES = np.linspace(0, 2 * np.pi, 120, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_FACE, _EDGE = "#44AA9940", "#22776B"
_HALVINGS = 30


def ellipses(
    problem: Problem,
    *trajectories: Trajectory,
    at: Any = 9,
    radius: float | None = None,
    coordinates: str = "primal",
    pair: Any = None,
    window: Any = None,
    log: bool | str = False,
    ax: Any = None,
) -> Any:
    """Ellipses of one size in the metric: round each centre w, the steps u with u'H(w)u = radius^2.

    The flow moves easily where they are long. On log axes they are those of the logarithms.

    Parameters
    ----------
    problem, *trajectories, coordinates, pair, window, log, ax
        As for `portrait`.
    at : int or array-like (n, d)
        The centres, or how many of them lie along each side of the window.
    radius : float, optional
        By default, about the largest at which they keep apart.
    """
    scene, centres, radius = _begin(problem, trajectories, at, radius, (coordinates, pair, window, log), ax)
    xy = scene.plane.place(centres)
    offsets = radius * _CIRCLE @ _semiaxes(scene.plane, scene.window, centres).swapaxes(1, 2)
    shapes = scene.window.from_unit(scene.window.to_unit(xy)[:, None] + offsets)
    return _finish(scene, xy, shapes, f"steps of length {radius:.3g} in the metric")


def balls(
    problem: Problem,
    *trajectories: Trajectory,
    at: Any = 4,
    radius: float | None = None,
    coordinates: str = "primal",
    pair: Any = None,
    window: Any = None,
    log: bool | str = False,
    ax: Any = None,
) -> Any:
    """Bregman balls of one size: round each centre w, the points u with D(u, w) <= radius^2 / 2.

    A step of mirror descent goes to the best point of such a ball. Small ones are the `ellipses` of the same
    radius, and the arguments are the same.
    """
    if not isinstance(potential := require_problem(problem).geometry, Potential):
        raise ValueError("A Metric has no Bregman divergence. Draw plot.ellipses, or use a Potential.")
    scene, centres, size = _begin(problem, trajectories, at, radius, (coordinates, pair, window, log), ax)
    plane, around = scene.plane, centres.repeat(len(_CIRCLE), axis=0)
    # A ball is convex, so each ray from its centre leaves it once.
    rays = (size * _CIRCLE @ _roots(np.linalg.inv(_metric(plane, centres))) @ plane.tangents).reshape(
        around.shape
    )
    rim = _rim(lambda w: potential.divergences(w, around) <= size**2 / 2, around, rays)
    shapes = plane.place(rim).reshape(len(centres), -1, 2)
    return _finish(scene, plane.place(centres), shapes, f"D(·, centre) ≤ {size**2 / 2:.3g}")


def _begin(
    problem: Problem, trajectories: Sequence[Trajectory], at: Any, radius: Any, view: tuple[Any, ...], ax: Any
) -> tuple[Scene, np.ndarray, float]:
    """Draw the paths and edges, and settle the centres (n, d) and the radius."""
    given = require_problem(problem).starts(at, "at").rows if np.ndim(at) else None
    count = whole_number(at, "at") if given is None else max(int(np.sqrt(len(given))), 4)
    radius = None if radius is None else positive(radius, "radius")
    plane, window, paths = plane_stage(problem, trajectories, *view, points=given)
    assert isinstance(plane, Plane)
    scene = Scene(style.axes(ax, size=style.TALL), window, plane)
    scene.draw_edges()
    scene.draw_paths(paths)
    centres = _lattice(scene, count) if given is None else given
    metric = _metric(plane, centres)
    with np.errstate(invalid="ignore"):
        centres = centres[np.isfinite(metric).all(axis=(1, 2)) & (np.linalg.det(metric) > 0)]
    if not len(centres):
        raise ValueError("The metric is singular, infinite or undefined at every centre. Give others in at=.")
    reach = np.linalg.norm(_semiaxes(plane, window, centres), axis=2).max(axis=1)
    # A few may be far larger than the rest, as beside a point where the metric is singular.
    largest = min(reach.max(), 1.5 * np.quantile(reach, 0.8))
    return scene, centres, radius or float(f"{0.44 / count / largest:.2g}")


def _finish(scene: Scene, centres: np.ndarray, shapes: np.ndarray, label: str) -> Any:
    # Below the edges, whose greyed outside hides whatever crosses them.
    drawn = PolyCollection(list(shapes), facecolors=_FACE, edgecolors=_EDGE, zorder=1.2, label=label)
    scene.ax.add_collection(drawn, autolim=False)
    scene.ax.plot(*centres.T, ".", color=_EDGE, markersize=4, zorder=1.3)
    marks.legend(scene.ax)
    return scene.ax


def _lattice(scene: Scene, count: int) -> np.ndarray:
    """Feasible points that are evenly spaced on the screen."""
    plane = scene.plane
    if plane.is_triangle and scene.window.shows(CORNERS).all():
        i, j = np.tril_indices(count)
        w = (np.column_stack([count - 1 - i, i - j, j]) + 0.5) / (count + 0.5)
    else:
        w = plane.lift(scene.window.part(0.03 + 0.47 / count, 0.97 - 0.47 / count).grid(count))
    return w[sets.in_domain(plane.problem, w) if plane.is_slice else sets.is_feasible(plane.problem, w)]


def _metric(plane: Plane, w: np.ndarray) -> np.ndarray:
    """The metric (n, 2, 2) along the plane's tangents, at some points (n, d)."""
    geometry = plane.problem.geometry
    images = geometry.evaluate(
        geometry.routines.product, plane.d, w.repeat(2, axis=0), np.tile(plane.tangents, (len(w), 1))
    )
    with np.errstate(invalid="ignore"):
        return np.asarray(images.reshape(len(w), 2, plane.d) @ plane.tangents.T)


def _roots(matrices: np.ndarray) -> np.ndarray:
    """The symmetric square roots of some positive definite matrices (n, 2, 2)."""
    values, vectors = np.linalg.eigh(matrices)
    return np.asarray(vectors * np.sqrt(values.clip(0))[:, None] @ vectors.swapaxes(1, 2))


def _semiaxes(plane: Plane, window: Window, w: np.ndarray) -> np.ndarray:
    """Matrices (n, 2, 2) that take the unit circle to the ellipses of radius 1, in unit coordinates."""
    metric = _metric(plane, w)
    return window.rate(plane.place(w))[..., None] * _roots(metric if plane.is_dual else np.linalg.inv(metric))


def _rim(is_inside: Callable[[np.ndarray], np.ndarray], centres: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """Where rays (count, d) from some centres leave their sets."""
    for _ in range(_HALVINGS):
        if not (is_short := is_inside(centres + rays)).any():
            break
        rays = np.where(is_short[:, None], 2 * rays, rays)
    return bisect(is_inside, centres, centres + rays, _HALVINGS)
