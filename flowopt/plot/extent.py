"""What a window should hold: the paths, short of where they run away, or else a flow from a central point."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.integrators.segment import THRIFTY
from flowopt.dynamics.system import GradientFlow
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.points import Points
from flowopt.model.problem import Problem
from flowopt.plot import sets
from flowopt.plot.paths import Path, last_true
from flowopt.symbolic.domains.sampling import sample_points

_SAMPLES = 400
_MOST_PILOTS = 8
# A runaway is followed until it is this many times as far from its start as the start is from 0, or 1.
_NEAR = 4
# A step that multiplies a far run's distance by this much is the start of a blow-up.
_BLOW_UP = 10
# An orbit is followed for this many times its width.
_LONGEST_WAY = 10


def dimension(problem: Problem, trajectories: Sequence[Trajectory]) -> int:
    """The dimension to draw. If nothing fixes it, that is whichever fills a plane."""
    if trajectories:
        return int(trajectories[0].w.shape[-1])
    return problem._coordinates.dimension or 2 + sets.is_simplex(problem)


def central_point(problem: Problem, d: int) -> np.ndarray:
    """A point (d,) well inside the domain that meets the constraint."""
    return np.full(d, 1 / d) if sets.is_simplex(problem) else sets.nearest_feasible(problem, samples(problem, d)[0])


def samples(problem: Problem, d: int) -> np.ndarray:
    """Points (count, d) of the domain, the central one first."""
    models = [problem.geometry, *([problem.objective] if problem.objective.domain.conditions else [])]
    count = max(_SAMPLES // d, 2)
    if problem._coordinates.symmetric:
        # Almost no matrix is symmetric and in the domain, but the images of nearly scalar ones are.
        twins, noise = problem._coordinates.twins(d), 0.1 * np.random.default_rng(0).normal(size=(12, d))
        theta = np.resize([0, -1, 1], (12, 1)) * (twins == np.arange(d)) + noise + noise[:, twins]
        found = sets.preimages(problem, theta)
    else:
        found = np.vstack([sample_points(one._formula, one._values, one.domain, count, d) for one in models])
    if not (is_inside := sets.in_domain(problem, found)).any():
        raise ValueError("Found no point at which the geometry and the objective are both defined.")
    return np.asarray(found[is_inside])


def pilot_flow(problem: Problem, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Times (n,) and points (n, d) of the flow, until it is nearly at rest, runs away, circles or meets a face."""
    system = GradientFlow(sets.relaxed(problem, len(start)))
    options = flow_options(rtol=1e-4, max_steps=400, default_atol=1e-9)._replace(method=THRIFTY)
    flow = follow(system, Points(start, problem._coordinates, "w0"), np.inf, options)
    is_kept = np.isfinite(flow.w).all(axis=1)
    if flow.status == "diverged" or not np.abs(flow.w[is_kept]).max() < 1e8 * (1 + np.abs(start).max()):
        is_kept &= _is_near(flow.w[None])[0]
    is_kept[is_kept] = sets.meets_inequalities(problem, flow.w[is_kept])
    w = flow.w[: max(np.logical_and.accumulate(is_kept).sum(), 1)]
    w = w[np.abs(np.diff(w, axis=0, prepend=w[:1])).max(axis=1).cumsum() <= _LONGEST_WAY * np.ptp(w, axis=0).max()]
    left = np.abs(w - w[-1]).max(axis=1)
    count = min(last_true(left[None] > 0.02 * left.max())[0] + 2, len(w))
    return flow.t[:count], w[:count]


def states_to_show(problem: Problem, paths: Sequence[Path], is_dual: bool) -> tuple[np.ndarray, np.ndarray]:
    """The states (count, d) of some paths that a window must show, and those that it may."""
    wanted, optional, lost = [], [], []
    for path in paths:
        is_whole = stays_in_reach(path)
        is_good = np.isfinite(path.w).all(axis=2)
        is_wanted = is_whole[:, None] | (_is_near(path.w) if path.is_flow else np.arange(path.w.shape[1]) == 0)
        states = path.states(problem, is_dual)[0]
        wanted.append(states[is_good & is_wanted])
        optional.append(states[is_good & ~is_wanted])
        if not (is_whole.any() or path.is_flow):
            lost.append(path.w[is_good[:, 0], 0])
    if len(lost) == len(paths):
        starts = [*np.unique(np.vstack(lost), axis=0)] or [central_point(problem, paths[0].w.shape[2])]
        ways = np.vstack([pilot_flow(problem, start)[1] for start in starts[:_MOST_PILOTS]])
        wanted.append(sets.mirror_images(problem, ways) if is_dual else ways)
    return np.vstack(wanted), np.vstack(optional)


def stays_in_reach(path: Path) -> np.ndarray:
    """Which runs are worth showing whole. One can run away and still end with finite numbers."""
    if path.is_flow:
        return np.asarray(path.status != "diverged")
    w = path.saved("w")
    stays_near = (_is_near(w) | np.isnan(w[..., 0])).all(axis=1)
    # Down an endless slope, each step can be longer than all the earlier ones together.
    with np.errstate(over="ignore", invalid="ignore"):
        gone = np.nan_to_num(np.abs(w - w[:, :1]).max(axis=2))
    if sets.is_descent(path.trajectory.problem):
        is_settling = np.fmax.reduce(path.saved("value"), axis=1) <= path.saved("value")[:, 0]
    else:
        is_settling = gone.max(axis=1) / 2 <= gone[:, : w.shape[1] // 2 + 1].max(axis=1)
    blows_up = ((gone[:, 2:] / _BLOW_UP > gone[:, 1:-1]) & ~_is_near(w)[:, 1:-1]).any(axis=1)
    return np.asarray(((is_settling & ~blows_up) | stays_near) & (path.status != "diverged"))


def _is_near(w: np.ndarray) -> np.ndarray:
    """Which points of some runs (runs, n, d) are not far from their starts."""
    return np.asarray(np.abs(w - w[:, :1]).max(axis=2) <= _NEAR * np.abs(w[:, :1]).max(axis=2, initial=1))
