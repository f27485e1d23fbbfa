"""How schemes leave the flow: in one step, and along their modified flows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from flowopt.dynamics.analysis.modified import modified_flow
from flowopt.dynamics.arguments import one_start, positive_number
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.names import as_schemes
from flowopt.dynamics.scheme import Scheme
from flowopt.model.problem import Problem
from flowopt.plot import style
from flowopt.plot.legend import add_legend
from flowopt.plot.paths import Path, trace
from flowopt.plot.plan import LEVELS, Plan, draw_panels, given_window, open_panels, plan_panels
from flowopt.plot.plane import choose_plane, is_planar
from flowopt.plot.runs import SCHEMES, flows_of, quiet_flow, quiet_run
from flowopt.plot.time_panel import choose_coordinates, time_window
from flowopt.plot.window import Window, around, choose_window

_SHARES = np.linspace(0, 1, 201)
_LINEAR = np.zeros(2, bool)


def step(
    problem: Problem,
    w0: Any,
    step: float,
    *,
    schemes: Any = SCHEMES,
    dynamics: Dynamics | None = None,
    coordinates: str = "primal",
    pair: Any = None,
    window: Any = None,
    ax: Any = None,
) -> Any:
    """One step, magnified: the flow for that time, and where each scheme lands as its step grows from 0.

    Natural gradient descent draws a straight line, and mirror descent a curve that is straight in dual
    coordinates. The legend gives the distance by which each misses the flow.

    Parameters
    ----------
    problem, coordinates, pair, window, ax
        As for `portrait`.
    w0 : array-like (d,)
    step : float
    schemes : a scheme or a list of them
    dynamics : Dynamics, optional
        The flow to show, in the place of each scheme's own.
    """
    w0, step = one_start(problem, w0), positive_number(step, "step")
    schemes = as_schemes(schemes)
    groups = flows_of(schemes, dynamics)
    runs = [quiet_flow(problem, w0, step, flow) for flow, _ in groups]
    ends = {scheme: run.final for run, (_, group) in zip(runs, groups, strict=True) for scheme in group}
    paths = trace([*runs, *(quiet_run(problem, scheme, w0, step, steps=1) for scheme in schemes)])
    flows = paths[: len(runs)]
    paths[len(runs) :] = (
        _growing_step(problem, scheme, path, ends.get(scheme, np.nan))
        for scheme, path in zip(schemes, paths[len(runs) :], strict=True)
    )
    sides = [("primal", window), ("dual", None)] if coordinates == "both" else [(coordinates, window)]
    drawn, panels = open_panels([_close_up(problem, paths, pair, *side) for side in sides], ax)
    for panel in panels:
        panel.draw_background(0, LEVELS)
        panel.draw_paths(paths)
        for flow in (flow for flow in flows if flow.trajectory.ok):
            panel.ax.plot(
                *panel.positions(flow)[0][:, -1].T, "o", color=flow.look.color, markersize=style.dot(8), zorder=2.5
            )
    if len(panels) == 1:
        drawn.set_title(f"one step of {step:.3g}")
    add_legend(*(panel.ax for panel in panels))
    return drawn


def modified(
    problem: Problem,
    w0: Any,
    step: float,
    t: float,
    *,
    schemes: Any = SCHEMES,
    dynamics: Dynamics | None = None,
    terms: int = 1,
    coordinates: str = "primal",
    pair: Any = None,
    window: Any = None,
    log: bool | str = False,
    ax: Any = None,
) -> Any:
    """Each scheme's iterates on its modified flow, which they follow more closely than the flow itself.

    Parameters
    ----------
    problem, coordinates, pair, window, log, ax
        As for `portrait`.
    w0 : array-like (d,)
    step, t : float
    schemes : a scheme or a list of them
    dynamics : Dynamics, optional
        The flow to show, in the place of each scheme's own.
    terms : int
        As for `modified_flow`.
    """
    w0, step, t = one_start(problem, w0), positive_number(step, "step"), positive_number(t, "t")
    schemes = as_schemes(schemes)
    runs = [quiet_flow(problem, w0, t, flow) for flow, _ in flows_of(schemes, dynamics)]
    for scheme in schemes:
        runs.append(quiet_run(problem, scheme, w0, step, t=t))
        runs.append(modified_flow(problem, scheme, w0, t, step=step, terms=terms, rtol=1e-8))
    plans = plan_panels(problem, runs, coordinates, pair, window, log)
    for plan in plans:
        plan.paths[:] = [replace(path, dashes="-" if path.is_flow else "none") for path in plan.paths]
    return draw_panels(plans, 0, LEVELS, ax)


def _growing_step(problem: Problem, scheme: Scheme, path: Path, target: Any) -> Path:
    """From the path of one step: the ends of single steps of all sizes up to it, until the first that breaks down."""
    whole = path.trajectory
    w0, sizes = whole.w[0], whole.step * _SHARES
    w = np.vstack([w0, quiet_run(problem, scheme, w0, sizes[1:], steps=1).final])
    w[np.logical_or.accumulate(np.isnan(w[:, 0])) & (not whole.ok)] = np.nan
    miss = np.linalg.norm(whole.final - target)
    label = path.look.label + (f", off by {miss:.2g}" if np.isfinite(miss) else "")
    return Path(whole, path.look, label, "-", sizes[None], w[None], weight=1.4)


def _close_up(problem: Problem, paths: list[Path], pair: Any, coordinates: str, given: Any) -> Plan:
    w0 = paths[0].w[0, 0]
    if pair is None and not is_planar(problem, len(w0)):
        view = choose_coordinates(problem, paths, coordinates, None)
        window = given_window(view, given, _LINEAR)
        return Plan(view, window or time_window(view, paths, _LINEAR, room=0.1), paths)
    plane = choose_plane(problem, w0, coordinates, pair)
    window = given_window(plane, given, _LINEAR)
    # On the way out of the domain, a step can reach any distance.
    whole, broken = (
        plane.place(np.vstack([w0, *(path.w[0] for path in paths if path.trajectory.ok == ok)])) for ok in (True, False)
    )
    if window is None and (plane.is_triangle or plane.is_unit_square):
        box = around(whole, broken, _LINEAR)
        centre, reach = box.from_unit(np.full(2, 0.5)), 0.65 * box.span.max()
        window = Window(centre - reach, centre + reach, _LINEAR) if reach < 0.25 else None
    return Plan(plane, window or choose_window(plane, _LINEAR, whole, broken, room=0.15), paths)
