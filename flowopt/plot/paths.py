"""Trajectories as curves: with enough points between the saved ones to look smooth, and a label each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowopt.dynamics.analysis.family import FlowFamily
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.trajectory import Trajectory
from flowopt.dynamics.typed import Typed
from flowopt.labels import is_default
from flowopt.model.points import Coordinates
from flowopt.model.problem import Problem
from flowopt.plot import sets, style
from flowopt.plot.window import within_reach

# Points to a curve, and numbers to all the curves of a batch.
_POINTS, _BUDGET = 400, 2_000_000
# A flow gets more points until no piece of it is longer than this share of its extent.
_LONGEST_PIECE = 0.02
_ROUNDS, _SPLIT = 6, 8
_MOST_CURVED_RUNS, _MOST_PIECES = 64, 48
_DASHES = ("-", "--", ":", "-.")

Positions = Callable[[np.ndarray], np.ndarray]


@dataclass
class Path:
    """A trajectory with its batch flattened. Points after a breakdown are NaN."""

    trajectory: Trajectory
    look: style.Look
    # With the step size, which the look's own label lacks.
    label: str
    dashes: str
    # The curve: times (runs, n) and points (runs, n, d).
    t: np.ndarray
    w: np.ndarray
    # How thickly it is drawn. Later schemes are thinner, so that those which coincide can all be seen.
    weight: float = 1.0

    @property
    def is_flow(self) -> bool:
        return self.trajectory._is_flow

    @property
    def is_modified(self) -> bool:
        return self.trajectory._motion.name.endswith(style.MODIFIED)

    @property
    def may_be_shifted(self) -> bool:
        """Whether it is a typed scheme's modified flow, which begins beside the start to make up for any memory."""
        return self.is_flow and isinstance(source_of(self.trajectory), Scheme)

    @property
    def status(self) -> np.ndarray:
        return np.ravel(self.trajectory.status)

    def saved(self, member: str) -> np.ndarray:
        """The trajectory's own `t`, `w`, `dual` or `value`, with one axis for the runs."""
        array = getattr(self.trajectory, member)
        return np.asarray(array.reshape(-1, *array.shape[len(self.trajectory.batch) :]))

    def states(self, problem: Problem, is_dual: bool) -> tuple[np.ndarray, np.ndarray]:
        """The curve (runs, n, d) and the saved points (runs, m, d), or their mirror images."""
        if not is_dual:
            return self.w, self.saved("w")
        theta = sets.mirror_images(problem, self.w)
        if problem.geometry is not self.trajectory.problem.geometry:
            return theta, sets.mirror_images(problem, self.saved("w"))
        # A point that is within rounding of an edge has lost its image, but the run itself kept it.
        with np.errstate(invalid="ignore"):
            blur = np.abs(sets.mirror_images(problem, np.nextafter(self.w, 0)) - theta)
            is_lost = ~(blur < 1e-5 * (1 + np.abs(theta))) & np.isfinite(self.w)
        for run, i in np.argwhere(is_lost.any(axis=1)):
            lost = is_lost[run, :, i]
            theta[run, lost, i] = np.interp(self.t[run, lost], self.saved("t")[run], self.saved("dual")[run, :, i])
        return theta, self.saved("dual")


def require_trajectories(trajectories: Sequence[Any], problem: Problem) -> None:
    """Raise unless these are trajectories with runs, all in the problem's variables."""
    for given in trajectories:
        if not isinstance(given, Trajectory):
            remedy = "Unpack a list with *." if isinstance(given, list | tuple) else "Give options by name."
            raise TypeError(
                f"Expected a Trajectory from flow, run or from_arrays, not a {type(given).__name__}. {remedy}"
            )
        if not given.w.size:
            raise ValueError(f"The batch of {given.name} is empty, so there is nothing to draw.")
    dimensions = {given.w.shape[-1] for given in trajectories}
    if problem._coordinates.dimension is not None:
        dimensions.add(problem._coordinates.dimension)
    if len(dimensions) > 1:
        raise ValueError(f"One picture cannot mix points of different dimensions: {sorted(dimensions)}.")
    owners = [("the problem", problem), *((f"the run of {run.name}", run.problem) for run in trajectories)]
    named = [(who, names) for who, owner in owners if (names := _names(owner._coordinates))]
    for who, names in named[1:]:
        if names != named[0][1]:
            (first, wanted), shown = named[0], slice(12)
            raise ValueError(
                f"One picture cannot mix variables: {who} is in ({', '.join(names[shown])}), but {first} is in "
                f"({', '.join(wanted[shown])}). Draw each run with a problem in its own variables, in their order."
            )


def _names(coordinates: Coordinates) -> list[str]:
    """What the coordinates are called. Those of a vector have no names, unless its arrays are labelled."""
    if len(coordinates.blocks) > 1:
        return [*map(coordinates.label, range(coordinates.dimension or 0))]
    if not coordinates.is_vector:
        return list(coordinates.names)
    labels = coordinates.labels
    return [] if labels is None or is_default(labels) else list(map(str, labels))


def trace(trajectories: Sequence[Trajectory], positions: Positions = np.asarray) -> list[Path]:
    """The paths of some trajectories, smooth in the `positions` at which points (..., d) will be drawn."""
    paths = []
    looks = looks_of(trajectories)
    schemes = list(dict.fromkeys(look for run, look in zip(trajectories, looks, strict=True) if not run._is_flow))
    weights = dict(zip(schemes, np.linspace(1.35, 0.8, len(schemes)), strict=True)) if len(schemes) > 1 else {}
    for trajectory, look, label, dashes in zip(trajectories, looks, *_labels(trajectories, looks), strict=True):
        t, w = _flow_curve(trajectory, positions) if trajectory._is_flow else _scheme_curve(trajectory)
        paths.append(Path(trajectory, look, label, dashes, t, w, weights.get(look, 1.0)))
    return paths


def source_of(trajectory: Trajectory) -> Typed | None:
    """The equations of a typed flow, or the typed scheme of a run or of a modified flow. Otherwise None."""
    motion: Any = trajectory._motion
    if trajectory._is_flow:
        motion = motion.system(0.0) if isinstance(motion, FlowFamily) else motion.system
    if scheme := getattr(motion, "scheme", getattr(motion, "_scheme", None)):
        return scheme if scheme._has_own_limit else None
    return getattr(motion, "dynamics", None)


def looks_of(trajectories: Sequence[Trajectory]) -> list[style.Look]:
    named = [(run._motion.name, source_of(run)) for run in trajectories]
    return style.looks(named, [run._label for run in trajectories])


def _labels(trajectories: Sequence[Trajectory], looks: Sequence[style.Look]) -> tuple[list[str], list[str]]:
    """A label and a line style for each. Those that share a look and differ in label differ in dashes."""
    texts = [run._label or look.label + _step_text(run.step) for run, look in zip(trajectories, looks, strict=True)]
    seen: Counter[style.Look] = Counter()
    dashes: dict[str, str] = {}
    for trajectory, look, text in zip(trajectories, looks, texts, strict=True):
        if text not in dashes:
            turn = seen[look] + trajectory._motion.name.endswith(style.MODIFIED)
            dashes[text] = _DASHES[turn % len(_DASHES)]
            seen[look] += 1
    return texts, [dashes[text] for text in texts]


def joined(curves: np.ndarray) -> np.ndarray:
    """Curves (count, n, 2) as the x and the y of one line, with gaps between them."""
    gaps = np.full((len(curves), 1, 2), np.nan)
    return np.concatenate([curves, gaps], axis=1).reshape(-1, 2)[:-1].T


def last_true(mask: np.ndarray) -> np.ndarray:
    """The index of the last true entry in each row, or -1."""
    return np.where(mask.any(axis=1), mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1), -1)


def _step_text(step: Any) -> str:
    if not isinstance(step, float | np.ndarray):
        return ""
    low, high = np.min(step), np.max(step)
    return f", step {low:.3g}" if low == high else f", steps {low:.3g} to {high:.3g}"


def _flow_curve(flow: Trajectory, positions: Positions) -> tuple[np.ndarray, np.ndarray]:
    ends, d = np.ravel(flow.stopped_at), flow.w.shape[-1]
    end = min(ends.max(), flow.t.max())
    most = max(_BUDGET // (len(ends) * d), 16)
    count = min(_POINTS, most) // 2
    times = end * np.union1d(np.linspace(0, 1, count), np.geomspace(1e-6, 1, count))
    # A flow may race into its breakdown.
    lost = np.unique(ends[~np.ravel(flow.ok)])[:_MOST_CURVED_RUNS]
    times = np.union1d(times, np.minimum(np.outer(lost, 1 - np.geomspace(1e-7, 0.1, 12)), end))
    w = flow(times).reshape(len(ends), len(times), d)
    for _ in range(_ROUNDS):
        coarse = _coarse_pieces(positions(w))
        if not len(coarse) or len(times) + _SPLIT * len(coarse) > min(most, 10 * _POINTS):
            break
        more = np.linspace(times[coarse], times[coarse + 1], _SPLIT + 1)[1:-1].T.ravel()
        times, order = np.unique(np.append(times, more), return_index=True)
        w = np.concatenate([w, flow(more).reshape(len(ends), len(more), d)], axis=1)[:, order]
    return np.broadcast_to(times, w.shape[:2]), w


def _coarse_pieces(curves: np.ndarray) -> np.ndarray:
    curves = within_reach(curves)
    extent = np.fmax.reduce(curves, axis=(0, 1)) - np.fmin.reduce(curves, axis=(0, 1))
    noise = 1e-6 * np.fmax.reduce(np.abs(curves), axis=(0, 1))
    return np.flatnonzero((np.abs(np.diff(curves, axis=1)) > _LONGEST_PIECE * extent + noise).any(axis=(0, 2)))


def _scheme_curve(run: Trajectory) -> tuple[np.ndarray, np.ndarray]:
    n, d = run.w.shape[-2:]
    t, w = run.t.reshape(-1, n), run.w.reshape(-1, n, d)
    split = min(min(10 * _POINTS, _BUDGET // (len(t) * d)) // n, _MOST_PIECES)
    is_complete = np.all(np.ravel(run.length) > np.ravel(run.steps)) and n > 1
    if split < 2 or len(t) > _MOST_CURVED_RUNS or not is_complete:
        return t, w
    shares = np.arange(split) / split
    fine = (t[:, :-1, None] + np.diff(t)[..., None] * shares).reshape(len(t), -1)
    fine = np.column_stack([fine, t[:, -1]])
    singles = [run[index] for index in np.ndindex(run.batch)] if run.batch else [run]
    curves = np.array([single(times) for single, times in zip(singles, fine, strict=True)])
    curves[:, ::split] = w
    return fine, curves
