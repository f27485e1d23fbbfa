"""Paths in the plane or against time, over what the problem itself looks like."""

from __future__ import annotations

from typing import Any

from flowopt.dynamics.arguments import whole_number
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.problem import Problem
from flowopt.plot.plan import LEVELS, STREAMS, draw_panels, plan_history, plan_panels


def portrait(
    problem: Problem,
    *trajectories: Trajectory,
    coordinates: str = "primal",
    pair: Any = None,
    window: Any = None,
    log: bool | str = False,
    streams: int = STREAMS,
    levels: int = LEVELS,
    ax: Any = None,
) -> Any:
    """Paths over the objective's level sets, the flow's stream lines, the domain and the constraint.

    Three variables on the simplex are drawn on the triangle, and two players with two actions each in the unit
    square. With one variable, or with more than a plane can hold and no `pair`, this is `history`.

    Parameters
    ----------
    problem : Problem
    *trajectories : Trajectory
        Runs or batches of runs. A cross marks where one broke down.
    coordinates : "primal", "dual" or "both"
    pair : two names or indices, optional
        The coordinates to show. If others are free, the level sets are those of the slice through the first
        run's end, and there are no stream lines.
    window : ((left, right), (bottom, top)), optional
    log : bool, "x" or "y"
        Which axes are logarithmic. With "both" coordinates, `window` and `log` are those of the primal panel.
    streams : int
        How many flows are integrated. The parts of them that keep apart are drawn.
    levels : int
        How many level sets are drawn.
    ax : Axes, or two for "both", optional

    Returns
    -------
    Axes, or an array of two for "both"
    """
    streams, levels = whole_number(streams, "streams", 0), whole_number(levels, "levels", 0)
    return draw_panels(plan_panels(problem, trajectories, coordinates, pair, window, log), streams, levels, ax)


def history(
    problem: Problem,
    *trajectories: Trajectory,
    coordinates: str = "primal",
    only: Any = None,
    window: Any = None,
    log: bool | str = False,
    ax: Any = None,
) -> Any:
    """Coordinates against time. One variable is drawn among the flows from other starts.

    Parameters
    ----------
    problem, *trajectories, window, ax
        As for `portrait`.
    coordinates : "primal" or "dual"
    only : names or indices, optional
        The coordinates, or whole blocks, to show. By default, up to 40 that move most.
    log : bool, "x" or "y"
        With "x", time is logarithmic; with "y", the coordinates; with True, both.
    """
    return draw_panels([plan_history(problem, trajectories, coordinates, only, window, log)], STREAMS, LEVELS, ax)
