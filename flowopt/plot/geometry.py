"""The geometry itself: the metric's ellipses, and the balls of the Bregman divergence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection

from flowopt.dynamics.arguments import positive_number, require_problem, whole_number
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.plot import sets, style
from flowopt.plot.legend import add_legend
from flowopt.plot.plan import plan_plane
from flowopt.plot.plane import CORNERS, Plane
from flowopt.plot.plane_panel import PlanePanel
from flowopt.plot.window import Window, choose_window
from flowopt.roots import bisect

_ANGLES = np.linspace(0, 2 * np.pi, 120, endpoint=False)
CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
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
    view = coordinates, pair, window, log
    return _draw(_ellipses, problem, trajectories, at, radius, view, ax)


def balls(
    problem: Problem,
    *trajectories: Trajectory,
    at: Any = 3,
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
    if not isinstance(require_problem(problem).geometry, Potential):
        raise ValueError("A Metric has no Bregman divergence. Draw plot.ellipses, or use a Potential.")
    view = coordinates, pair, window, log
    return _draw(_balls, problem, trajectories, at, radius, view, ax)


def _ellipses(plane: Plane, window: Window, centres: np.ndarray, radius: float) -> tuple[np.ndarray, str]:
    offsets = radius * CIRCLE @ _semiaxes(plane, window, centres).swapaxes(1, 2)
    shapes = window.from_unit(window.to_unit(plane.place(centres))[:, None] + offsets)
    return shapes, f"steps of length {radius:.3g} in the metric"


def _balls(plane: Plane, _: Window, centres: np.ndarray, radius: float) -> tuple[np.ndarray, str]:
    potential, level = plane.problem.geometry, radius**2 / 2
    assert isinstance(potential, Potential)
    origins = centres.repeat(len(CIRCLE), axis=0)
    # A ball is convex, so each ray from its centre leaves it once.
    rays = radius * CIRCLE @ roots(np.linalg.inv(_metric(plane, centres))) @ plane.tangents
    rim = _rim(lambda w: potential._divergences(w, origins) <= level, origins, rays.reshape(origins.shape))
    return plane.place(rim).reshape(len(centres), -1, 2), f"D(·, centre) ≤ {level:.3g}"


def _draw(
    make: Callable[[Plane, Window, np.ndarray, float], tuple[np.ndarray, str]],
    problem: Problem,
    trajectories: Sequence[Trajectory],
    at: Any,
    radius: float | None,
    view: tuple[Any, Any, Any, Any],
    ax: Any,
) -> Any:
    """`make` gives the outlines (n, m, 2) round some centres (n, d), and their label."""
    given = require_problem(problem)._starts(at, "at").rows if np.iterable(at) else None
    count = whole_number(at, "at") if given is None else max(int(np.sqrt(len(given))), 3)
    plane, window, paths = plan_plane(problem, trajectories, *view, points=given)
    assert isinstance(plane, Plane)
    centres = _lattice(plane, window, count) if given is None else given
    with np.errstate(invalid="ignore"):
        volumes = np.linalg.det(_metric(plane, centres))
    if not len(centres := centres[(volumes > 0) & (volumes < np.inf)]):
        raise ValueError("The metric is singular or undefined at every centre. Give others in at=, or move window=.")
    radius = _fitting_radius(plane, window, centres, count) if radius is None else positive_number(radius, "radius")
    shapes, label = make(plane, window, centres, radius)
    if given is not None and view[2] is None:
        shown = np.vstack([*shapes, window.part(0.1, 0.9).limits.T])
        window = choose_window(plane, window.log, shown, shown[:0], room=0.05)

    ax = style.axes(ax, size=style.TALL)
    # Shapes are the point here, so both axes have one scale where that leaves a fair box.
    if window.log[0] == window.log[1] and 0.4 < window.span[0] / window.span[1] < 2.5:
        ax.set_aspect("equal")
    panel = PlanePanel(ax, window, plane)
    panel.draw_edges()
    panel.draw_paths(paths)
    # These lie below the greyed outside of the domain, which hides whatever crosses an edge.
    drawn = PolyCollection(list(shapes), facecolors=_FACE, edgecolors=_EDGE, zorder=1.2, label=label)
    ax.add_collection(drawn, autolim=False)
    ax.plot(*plane.place(centres).T, ".", color=_EDGE, markersize=style.dot(4), zorder=1.3)
    add_legend(ax)
    return ax


def _fitting_radius(plane: Plane, window: Window, centres: np.ndarray, count: int) -> float:
    reach = np.linalg.norm(_semiaxes(plane, window, centres), axis=2).max(axis=1)
    # A few may be far larger than the rest, as beside a point where the metric is singular.
    return float(f"{0.44 / count / min(reach.max(), 1.5 * np.quantile(reach, 0.8)):.2g}")


def _lattice(plane: Plane, window: Window, count: int) -> np.ndarray:
    """Feasible points that are evenly spaced on the screen."""
    if plane.is_triangle and window.shows(CORNERS).all():
        i, j = np.tril_indices(count)
        w = (np.column_stack([count - 1 - i, i - j, j]) + 0.5) / (count + 0.5)
    else:
        w = plane.lift(window.part(0.03 + 0.47 / count, 0.97 - 0.47 / count).grid(count))
    return w[sets.in_domain(plane.problem, w) if plane.is_slice else sets.is_feasible(plane.problem, w)]


def _metric(plane: Plane, w: np.ndarray) -> np.ndarray:
    """The metric (n, 2, 2) along the plane's tangents, at some points (n, d)."""
    geometry = plane.problem.geometry
    images = geometry._evaluate(
        geometry._routines.product, plane.d, w.repeat(2, axis=0), np.tile(plane.tangents, (len(w), 1))
    )
    with np.errstate(invalid="ignore"):
        return np.asarray(images.reshape(len(w), 2, plane.d) @ plane.tangents.T)


def roots(matrices: np.ndarray) -> np.ndarray:
    """The symmetric square roots of some positive semidefinite matrices (n, k, k)."""
    values, vectors = np.linalg.eigh(matrices)
    return np.asarray(vectors * np.sqrt(values.clip(0))[:, None] @ vectors.swapaxes(1, 2))


def _semiaxes(plane: Plane, window: Window, w: np.ndarray) -> np.ndarray:
    """Matrices (n, 2, 2) that take the unit circle to the ellipses of radius 1, in unit coordinates."""
    metric = _metric(plane, w)
    return window.rate(plane.place(w))[..., None] * roots(metric if plane.is_dual else np.linalg.inv(metric))


def _rim(is_inside: Callable[[np.ndarray], np.ndarray], centres: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """Where rays (count, d) from some centres leave their sets."""
    for _ in range(_HALVINGS):
        if not (is_short := is_inside(centres + rays)).any():
            break
        rays = np.where(is_short[:, None], 2 * rays, rays)
    return bisect(is_inside, centres, centres + rays, _HALVINGS)
