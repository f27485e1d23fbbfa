"""A map over starting points of which of two schemes keeps closer to the flow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from contourpy import contour_generator
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from flowopt.dynamics.arguments import positive_number, whole_number
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.names import as_schemes
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.status import CAUSES
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.problem import Problem
from flowopt.plot import sets, style
from flowopt.plot.legend import add_key, add_legend
from flowopt.plot.plan import plan_plane
from flowopt.plot.plane import Plane
from flowopt.plot.plane_panel import PlanePanel
from flowopt.plot.runs import SCHEMES, flows_of, quiet_flow, quiet_run
from flowopt.progress import progress

# Under a curved inequality, each flow can take most of a millisecond.
_RESOLUTION, _RESOLUTION_WITH_FACES = 120, 30
_MOST_TIMES, _NUMBERS_AT_ONCE = 500, 2_000_000
# Distances below this share of the points' size are the flow's own error, and count as equal.
_NOISE = 1e-8


def closer(
    problem: Problem,
    step: float,
    t: float,
    *,
    schemes: Any = SCHEMES,
    dynamics: Dynamics | None = None,
    resolution: int | None = None,
    coordinates: str = "primal",
    pair: Any = None,
    window: Any = None,
    log: bool | str = False,
    ax: Any = None,
) -> Any:
    """Colour each start by the scheme that keeps closer to the flow from it, and hatch where one breaks down.

    The colour is the ratio of the two schemes' greatest Euclidean distances to the flow, up to the time `t`.

    Parameters
    ----------
    problem, coordinates, pair, window, log, ax
        As for `portrait`. With more than two coordinates, the starts lie in a slice through the domain.
    step, t : float
    schemes : two schemes
    dynamics : Dynamics, optional
        The flow to measure against, in the place of each scheme's own.
    resolution : int, optional
        The starts along each side: 120, or 30 under inequalities.
    """
    step, t, schemes = positive_number(step, "step"), positive_number(t, "t"), as_schemes(schemes)
    if len(schemes) != 2:
        raise ValueError(f"This map compares two schemes, not {len(schemes)}.")
    flows = [flow for flow, _ in flows_of(schemes, dynamics, needs_all=True)]
    plane, frame, _ = plan_plane(problem, [], coordinates, pair, window, log)
    assert isinstance(plane, Plane)
    if sets.freedom(problem, plane.d) < plane.d and (plane.is_slice or plane.d == 2):
        raise ValueError("Under equalities, this map needs exactly two free coordinates. Use compare instead.")
    default = _RESOLUTION_WITH_FACES if problem._space.has_inequalities else _RESOLUTION
    side = default if resolution is None else whole_number(resolution, "resolution", 2)
    panel = PlanePanel(style.axes(ax, size=(6.8, 5.8)), frame, plane)

    w = plane.lift(frame.part(0.5 / side, 1 - 0.5 / side).grid(side))
    is_start = sets.can_start(problem, w)
    if not is_start.any():
        raise ValueError("No start of the grid is feasible. Raise resolution=, or narrow window=.")
    errors, statuses = np.full((2, len(w)), np.nan), np.full((2 + len(flows), len(w)), "", object)
    errors[:, is_start], statuses[:, is_start] = _errors(problem, schemes, flows, w[is_start], step, t)

    looks = style.looks([(one.name, one) if one else ("flow", None) for one in (*schemes, *flows)])
    _draw_ratio(panel, (errors[0] / errors[1]).reshape(side, side), looks[:2], style.flow_name(flows))
    for look, status, hatch in zip(looks, statuses, ("\\\\\\\\", "////", "..", "oo"), strict=False):
        _draw_breakdowns(panel, look, status.reshape(side, side), hatch)
    panel.draw_edges()
    panel.ax.set_title(f"starts, for step {step:.3g} until t = {t:.3g}")
    add_legend(panel.ax)
    return panel.ax


def _errors(
    problem: Problem, schemes: Sequence[Scheme], flows: Sequence[Any], starts: np.ndarray, step: float, t: float
) -> tuple[np.ndarray, np.ndarray]:
    """The schemes' greatest distances (2, count) to one flow or to one each, and the statuses of all."""
    every = int(np.ceil(t / step / _MOST_TIMES))
    parts = int(np.ceil(starts.size * min(t / step + 2, _MOST_TIMES) / _NUMBERS_AT_ONCE))
    errors, statuses = [], []
    batches = np.array_split(starts, min(parts, len(starts)))
    with progress("closer", len(batches)) as report:
        for k, w0 in enumerate(batches):
            # Two schemes and one or two flows, each with a like share of the bar.
            runs: list[Trajectory] = []
            ends = k + np.linspace(0, 1, 3 + len(flows))
            for scheme in schemes:
                report(*ends[len(runs) :][:2])
                runs.append(quiet_run(problem, scheme, w0, step, t=t, save=every))
            times = max((run.t.max(axis=0) for run in runs), key=lambda times: times[-1])
            for flow in flows:
                report(*ends[len(runs) :][:2])
                runs.append(quiet_flow(problem, w0, times, flow))
            pairs = (runs[0].w, runs[2].w), (runs[1].w, runs[-1].w)
            with np.errstate(over="ignore"):
                noise = _NOISE * np.fmax(*(np.fmax.reduce(np.abs(w), axis=(1, 2)) for _, w in pairs)) + 1e-300
                gaps = [np.linalg.norm(own - w[:, : own.shape[1]], axis=2).max(axis=1) for own, w in pairs]
            errors.append(np.clip(gaps, noise, 1e100))
            statuses.append([run.status for run in runs])
    return np.hstack(errors), np.hstack(statuses)


def _draw_ratio(panel: PlanePanel, ratio: np.ndarray, looks: Sequence[style.Look], flow: str) -> None:
    ax, side = panel.ax, len(ratio)
    known = np.abs(np.log(ratio[np.isfinite(ratio)]))
    limit = max(np.exp(np.quantile(known, 0.95)) if len(known) else 0, 1.5)
    colors = LinearSegmentedColormap.from_list("closer", [looks[0].color, style.ink(0.03), looks[1].color])
    x, y = panel.window.from_unit(np.linspace([0, 0], [1, 1], side + 1)).T
    mesh = ax.pcolormesh(x, y, ratio, cmap=colors, norm=LogNorm(1 / limit, limit), zorder=0.5, rasterized=True)
    bar = ax.figure.colorbar(mesh, ax.inset_axes((1.03, 0, 0.04, 1)), extend="both", label=f"times closer to {flow}")
    factors = np.unique([float(f"{limit**share:.{1 + (limit < 4)}g}") for share in (0, 0.45, 0.85)])
    ticks = np.union1d(1 / factors, factors)
    bar.set_ticks(ticks.tolist(), labels=[f"{max(tick, 1 / tick):.3g}" for tick in ticks])
    bar.minorticks_off()
    for look in looks:
        add_key(ax, f"{look.label} is closer", color=look.color, zorder=2)


def _draw_breakdowns(panel: PlanePanel, look: style.Look, status: np.ndarray, hatch: str) -> None:
    is_broken = (status != "") & (status != "done")
    if not is_broken.any():
        return
    # A border of cells lets the areas reach the window's sides.
    contours: Any = contour_generator(z=np.pad(is_broken, 1, "edge") * 1.0, fill_type="ChunkCombinedCode")
    (cells,), (codes,) = contours.filled(0.5, 2)
    area = Path(panel.window.from_unit((cells - 0.5) / len(status)), codes)
    causes = " or ".join(CAUSES[cause] for cause in np.unique(status[is_broken]))
    hatching = {"fill": False, "hatch": hatch, "edgecolor": look.color, "zorder": 1.2}
    panel.ax.add_artist(PathPatch(area, label=f"{look.label} {causes}", **hatching))
