"""Clouds of stochastic runs, with the spread that theory predicts for them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.patches import Polygon

from flowopt.dynamics.analysis.spread import MAX_COVARIANCE_DIMENSION, predicted_covariance
from flowopt.dynamics.arguments import one_start, positive_number, whole_number
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.names import as_schemes
from flowopt.dynamics.sampling import shared_seed
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.points import as_floats
from flowopt.model.problem import Problem
from flowopt.plot import style
from flowopt.plot.geometry import CIRCLE, roots
from flowopt.plot.legend import add_legend
from flowopt.plot.panel import Panel
from flowopt.plot.paths import source_of
from flowopt.plot.plan import LEVELS, open_panels, plan_history, plan_plane
from flowopt.plot.plane import Plane
from flowopt.plot.runs import flows_of, quiet_flow, quiet_run

# How many standard deviations hold 95% of a normal distribution, on a line and in a plane.
_HALF_WIDTH, _RADIUS = 1.959964, np.sqrt(-2 * np.log(0.05))
_PREDICTED = "predicted to hold 95%"
_SHARES_OF_PATH = (0.3, 0.65, 1.0)


def cloud(
    problem: Problem,
    w0: Any,
    step: float,
    t: Any,
    *,
    batch_size: int | None = None,
    schemes: Any = "mirror_descent",
    dynamics: Dynamics | None = None,
    repeats: int = 300,
    seed: Any = None,
    coordinates: str = "primal",
    pair: Any = None,
    window: Any = None,
    ax: Any = None,
) -> Any:
    """Where independent stochastic runs are at some times, and the ellipse predicted to hold 95% of them.

    The prediction is for small steps, and for schemes whose limit is the gradient flow. There is none under
    inequalities, or in over 50 coordinates.
    One variable is drawn against time, with a band for the ellipses.

    Parameters
    ----------
    problem : Problem
        Its objective has data, unless the schemes draw `noise()`.
    w0 : array-like (d,)
    step : float
    t : float or increasing array
        The times of the clouds. One number gives three, spread along the flow's path up to that time.
    batch_size, repeats, seed
        As for `run`. The samples are drawn with replacement, and are the same for each scheme. A batch has one row by
        default, or all of them if every scheme draws noise.
    schemes : a scheme or a list of them
    dynamics : Dynamics, optional
        The flow to show, in the place of each scheme's own.
    coordinates, pair, window, ax
        As for `portrait`. The default pair is the first two coordinates.
    """
    w0, step = one_start(problem, w0), positive_number(step, "step")
    schemes, t = as_schemes(schemes), as_floats(t, "t") if np.ndim(t) else positive_number(t, "t")
    if batch_size is None and not all(scheme._rule.has_noise for scheme in schemes):
        batch_size = 1
    guides = [quiet_flow(problem, w0, t, flow) for flow, _ in flows_of(schemes, dynamics)]
    seed = shared_seed(seed)
    # With no flow to go by, a run on all the rows shows the way.
    guides = guides or [
        quiet_run(problem, schemes[0], w0, step, t=np.max(t), seed=seed if schemes[0]._rule.has_noise else None)
    ]
    times = t if np.ndim(t) else _spread_times(guides[0], step, t)
    options = {"batch_size": batch_size, "repeats": whole_number(repeats, "repeats"), "save": "last", "seed": seed}
    clouds = [np.array([quiet_run(problem, one, w0, step, t=end, **options).final for end in times]) for one in schemes]
    named = [(scheme.name, scheme if scheme._has_own_limit else None) for scheme in schemes]
    looks = style.looks([*named, *((guide.name, source_of(guide)) for guide in guides)])
    points = np.vstack([_core(part) for cloud in clouds for part in cloud])
    if len(w0) == 1:
        plan = plan_history(problem, guides, coordinates, None, window, False, points)
    else:
        plan = plan_plane(problem, guides, coordinates, pair, window, False, points)
    drawn, (panel,) = open_panels([plan], ax)
    panel.draw_background(0, LEVELS)
    panel.draw_paths([replace(path, look=look) for path, look in zip(plan.paths, looks[len(schemes) :], strict=True)])
    view = plan.view
    for look, cloud in zip(looks, clouds, strict=False):
        if isinstance(view, Plane):
            xy = view.place(cloud)
        else:
            xy = np.stack(np.broadcast_arrays(times[:, None], view.heights(cloud)[..., 0]), axis=-1)
        _draw_cloud(panel, look, xy)
    predicted = [one for flow, group in flows_of(schemes, None) if flow is None for one in group]
    if predicted and batch_size and not problem._space.has_inequalities and len(w0) <= MAX_COVARIANCE_DIMENSION:
        at = times if isinstance(view, Plane) else np.linspace(0, times[-1], 200)
        covariances = step * predicted_covariance(problem, w0, at, batch_size)
        whose = " and ".join(looks[schemes.index(one)].label for one in predicted)
        label = _PREDICTED + f" of {whose}" * (len(predicted) < len(schemes))
        _draw_prediction(panel, view, at, quiet_flow(problem, w0, at).w, covariances, label)
    shown = ", ".join(f"{time:.3g}" for time in times) if len(times) <= 5 else f"{times[0]:.3g} to {times[-1]:.3g}"
    drawn.set_title(f"step {step:.3g}, " + f"batches of {batch_size}, " * bool(batch_size) + f"at t = {shown}")
    add_legend(drawn)
    return drawn


def _spread_times(flow: Trajectory, step: float, end: float) -> np.ndarray:
    lengths = np.append(0, np.nancumsum(np.linalg.norm(np.diff(flow.w, axis=0), axis=1)))
    times = np.interp(np.multiply(_SHARES_OF_PATH[:-1], lengths[-1]), lengths, flow.t)
    return np.unique(np.append(np.minimum(np.maximum(np.round(times / step), 1) * step, end), end))


def _core(points: np.ndarray) -> np.ndarray:
    """A cloud (repeats, d) without the few that have strayed furthest, or broken down."""
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        return points
    strayed = np.abs(points - np.median(points, axis=0)).max(axis=1)
    return np.asarray(points[strayed <= 5 * np.median(strayed)])


def _draw_cloud(panel: Panel, look: style.Look, xy: np.ndarray) -> None:
    """`xy` is (times, repeats, 2)."""
    lost = np.isnan(xy[-1]).any(axis=1).sum()
    label = f"{look.label}, {xy.shape[1]:,} runs" + (f" ({lost:,} broke down)" if lost else "")
    dots: dict[str, Any] = {
        "color": look.color,
        "markersize": style.dot(4),
        "markeredgewidth": 0,
        "alpha": 0.5,
        "zorder": 2.2,
    }
    panel.ax.plot(*xy.reshape(-1, 2).T, look.marker, label=label, **dots)


def _draw_prediction(
    panel: Panel, view: Any, times: np.ndarray, centres: np.ndarray, covariances: np.ndarray, label: str
) -> None:
    is_known = np.isfinite(covariances).all(axis=(1, 2))
    times, centres, covariances = times[is_known], centres[is_known], covariances[is_known]
    is_plane, geometry = isinstance(view, Plane), view.problem.geometry
    rows = view.matrix if is_plane else np.ones((1, 1))
    # How the position on the screen changes with the point.
    rates = np.tile(rows, (len(centres), 1))
    if view.is_dual:
        rates = geometry._evaluate(geometry._routines.product, view.d, centres.repeat(len(rows), axis=0), rates)
    rates = rates.reshape(len(centres), *rows.shape)
    spreads = roots(rates @ covariances @ rates.swapaxes(1, 2))
    if is_plane:
        shapes = view.place(centres)[:, None] + _RADIUS * CIRCLE @ spreads
    else:
        sides = (view.heights(centres) + sign * _HALF_WIDTH * spreads[:, 0] for sign in (-1, 1))
        lower, upper = (np.column_stack([times, side]) for side in sides)
        shapes = [np.vstack([lower, upper[::-1]])]
    for shape in shapes:
        panel.ax.add_artist(
            Polygon(
                shape,
                fill=False,
                color=style.ink(),
                linestyle="--",
                linewidth=style.width(1.5),
                zorder=3.5,
                label=label,
            )
        )
