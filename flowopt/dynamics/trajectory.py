"""The result of every run."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from flowopt.arrays import read_array, read_only
from flowopt.dynamics import status as statuses
from flowopt.dynamics.arguments import read_name, require_problem
from flowopt.dynamics.record import Motion, Polyline, Record
from flowopt.labels import is_default
from flowopt.memory import require_memory
from flowopt.model.points import Points, as_floats
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.quantities import evaluate_at
from flowopt.model.saturation import FAR_THETA
from flowopt.stored import Stored, takes_relics


class Trajectory(Stored):
    """A run of the flow or of a scheme, or a batch of runs. Shapes begin with the batch's, written `...`.

    Runs that are shorter than the longest repeat their last time and point. After a breakdown, points are NaN.
    Index a batch to get one run without the padding, and call a trajectory to get points at other times. The arrays
    that it keeps are read-only.

    Attributes
    ----------
    t : (..., n)
        The times. For a scheme, these are the sums of its steps.
    w : (..., n, d)
        The points.
    final : (..., d)
        The last point.
    length : (...)
        How many of the n points are the run's own.
    stopped_at : (...)
        The time of the last good point.
    steps : (...)
        How many steps were completed.
    name : str
        The one that it was given, or else "flow" or the name of the scheme.
    problem : Problem
    """

    @takes_relics
    def __init__(self, motion: Motion, record: Record, batch: tuple[int, ...]) -> None:
        self._motion, self._record = motion, record
        self.batch = batch
        self.name, self.problem = motion.name, motion.problem
        self.t, self.w = self._shaped(record.t), self._shaped(record.w)
        self.final = self.w[..., -1, :]
        self.length, self.steps = self._shaped(record.length), self._shaped(record.steps)
        self.stopped_at = self._shaped(record.stopped_at)

    @classmethod
    def from_arrays(cls, problem: Problem, t: Any, w: Any, name: str | None = None) -> Trajectory:
        """A run that was made elsewhere, as in PyTorch, for pictures and distances. It is straight between its points.

        Parameters
        ----------
        problem : Problem
        t : array-like (n,) or (..., n)
            The times, in order. For an optimizer, these are the sums of its step sizes, from 0.
        w : array-like (..., n, d), or a dict with an array (..., n, *shape) for each block
            The points. The first is a start of the problem. From one that is not finite, the run has diverged.
        name : str, optional
            The run's label in pictures.

        Examples
        --------
        >>> Trajectory.from_arrays(Problem("w^2/2", "w^2"), [0, 1, 2], [4, 2, 1], name="mine")([0.5])
        array([[3.]])
        """
        name = read_name(name)
        return Trajectory(Polyline("path", problem, None, {}), *_read_record(require_problem(problem), t, w))._named(
            name
        )

    @property
    def ok(self) -> Any:
        """Whether each run reached its end, of shape (...)."""
        return copy(self._shaped(self._record.status == statuses.DONE))

    @property
    def status(self) -> Any:
        """ "done", "left_domain", "diverged", "singular", "max_steps", "failed" or "imprecise", of shape (...)."""
        names = self._shaped(statuses.NAMES[self._record.status])
        return copy(names) if self.batch else str(names)

    @property
    def step(self) -> Any:
        """The step size, of shape (...), or the schedule. None for a flow."""
        return self._motion.schedule if self._record.step is None else self._shaped(self._record.step)

    @cached_property
    def dual(self) -> np.ndarray | None:
        """The mirror images of the points, of shape (..., n, d). None under a `Metric`."""
        if (theta := self._record.theta) is not None:
            is_on_face = np.abs(theta[:, :1]) == FAR_THETA
            return self._shaped(np.where(is_on_face, np.copysign(np.inf, theta), theta) if is_on_face.any() else theta)
        if not isinstance(geometry := self.problem.geometry, Potential):
            return None
        return read_only(geometry._gradients_at(self.w))

    @property
    def state(self) -> dict[str, np.ndarray]:
        """The history of each declared state by name, of shape (..., n, d), or (..., n) for a number."""
        declared = self._record.declared
        return (
            {} if declared is None else {n: self._shaped(declared[..., at]) for n, at in self._motion.columns.items()}
        )

    @cached_property
    def value(self) -> np.ndarray:
        """The objective at the points, of shape (..., n). It is a `Game`'s payoff, and NaN for an `Operator`."""
        return read_only(self.problem.objective._values_at(self.w))

    @cached_property
    def average(self) -> np.ndarray:
        """The mean point, of shape (..., d): over time for a flow; for a scheme, weighted by step, over the
        points where its gradients were taken."""
        return self._shaped(self._motion.average(self._record))

    def evaluate(self, formula: Any, params: Mapping[str, Any] | None = None) -> np.ndarray:
        """A formula in the variables and the problem's parameters at each saved point, of shape (..., n, *its own).

        `params` adds parameters, or gives them other values. It is NaN where the formula is not real.

        Examples
        --------
        >>> Trajectory.from_arrays(Problem("w^2/2", "w^2"), [0, 1], [4, 2]).evaluate("c*w^2", {"c": 3})
        array([48., 12.])
        """
        return evaluate_at(self.problem, formula, params, self.w)

    def table(self) -> Any:
        """A DataFrame with a row for each saved point: `t`, each coordinate and `value`.

        A batch also has `run`, which counts its runs in the order of `numpy.ndindex`. Padding is left out.
        """
        import pandas as pd

        record, coordinates = self._record, self.problem._coordinates
        require_memory(3.0 * record.w.size, "This table", "Index the batch, or save fewer points.")
        is_own = np.arange(record.t.shape[1]) < record.length[:, None]
        labels = coordinates.labels
        if labels is None or is_default(labels):
            labels = map(coordinates.label, range(record.w.shape[2]))
        names = list(labels)
        for i in (i for i, name in enumerate(names) if name in ("run", "t", "value")):
            names[i] = next(free for n in count(1) if (free := names[i] + "_" * n) not in names)
        table = pd.DataFrame(record.w[is_own], columns=names)
        table.insert(0, "t", record.t[is_own])
        if self.batch:
            table.insert(0, "run", np.nonzero(is_own)[0])
        return table.assign(value=self.value.reshape(is_own.shape)[is_own])

    def __call__(self, times: Any) -> np.ndarray:
        """The points at other times, of shape (..., len(times), d). They are NaN after a run's end."""
        wanted, _, rounding = read_array(times, "times")
        end = self._record.t.max(initial=0)
        if not np.all((wanted >= 0) & (wanted <= end * (1 + 1e-12 + rounding))):
            raise ValueError(f"The times must lie between 0 and {end:.15g}, where this trajectory ends.")
        require_memory(6.0 * self._record.start.size * wanted.size, "These points", "Ask for fewer times or runs.")
        distinct, position = np.unique(np.minimum(wanted, end), return_inverse=True)
        points = self._motion.between(self._record, distinct)
        return points[:, position.ravel()].reshape(self.batch + wanted.shape + points.shape[-1:])

    def __getitem__(self, index: Any) -> Trajectory:
        if not self.batch:
            raise TypeError("This trajectory is one run, not a batch. For its points, index .w.")
        runs = np.arange(len(self._record.t)).reshape(self.batch)[index]
        return Trajectory(self._motion, self._record.select(runs.ravel()), runs.shape)._named(self.name)

    def __repr__(self) -> str:
        head = f"Trajectory({self.name} in {self.problem._coordinates}"
        if self.batch:
            names, counts = np.unique(self.status, return_counts=True)
            outcome = ", ".join(f"{count:,} {name}" for name, count in zip(names, counts, strict=True))
            return f"{head}; batch {self.batch}: {outcome})"
        final = np.array2string(self.final, precision=6, threshold=12)
        return f"{head}; {self.status} at t = {self.stopped_at:.6g} after {self.steps:,} steps; final {final})"

    @property
    def _is_flow(self) -> bool:
        return not isinstance(self._motion, Polyline)

    @property
    def _label(self) -> str | None:
        """The name that it was given, if any."""
        return None if self.name == self._motion.name else self.name

    def _named(self, name: str | None) -> Trajectory:
        self.name = name or self.name
        return self

    def _shaped(self, array: np.ndarray) -> Any:
        shaped = array.reshape(self.batch + array.shape[1:])
        return read_only(shaped) if shaped.ndim else shaped.item()


def _read_record(problem: Problem, t: Any, w: Any) -> tuple[Record, tuple[int, ...]]:
    """The record and the batch shape of a user's times and points."""
    times = as_floats(t, "t")
    if problem._coordinates.dimension == 1 and (given := read_array(w, "w")).array.shape == times.shape:
        w = given.array[..., None]
    points = Points(w, problem._coordinates, "w")
    shape, d = points.batch, points.d
    if not (times.ndim and times.size and points.rows.size and times.shape == shape[-times.ndim :]):
        raise ValueError(
            f"t has shape {times.shape} and w {(*shape, d)}, but n times need the shape (n,) and their points (n, d). "
            "A batch of runs has its axes in front."
        )
    if not (np.isfinite(times).all() and times.min() >= 0 and (np.diff(times) >= 0).all()):
        raise ValueError("The times in t must be finite, at least 0, and in increasing order.")
    n = shape[-1]
    times, rows = np.broadcast_to(times, shape).reshape(-1, n), points.rows.reshape(-1, n, d).copy()
    # A start in float32 is on the constraint only to its own rounding, which `points` knows.
    points.rows, points.batch = rows[:, 0].copy(), shape[:-1]
    problem._space.settle(points)
    starts = problem._starts(points.rows.reshape(*points.batch, d), "the start of w").rows
    is_good = np.logical_and.accumulate(np.isfinite(rows).all(axis=2), axis=1)
    rows[~is_good] = np.nan
    runs, steps = np.arange(len(rows)), is_good.sum(axis=1) - 1
    status = np.where(is_good[:, -1], statuses.DONE, statuses.DIVERGED)
    sizes, span = np.diff(times)[..., None], times[:, -1:] - times[:, :1]
    average = np.divide((sizes * rows[:, :-1]).sum(axis=1), span, out=rows[:, 0].copy(), where=span > 0)
    average[~is_good[:, -1]] = np.nan
    length = np.full(len(rows), n)
    return Record(times, rows, None, length, status, times[runs, steps], steps, starts, average=average), shape[:-1]
