"""The result of every run."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from flowopt.arrays import read_array, read_only
from flowopt.dynamics import status as statuses
from flowopt.memory import require_memory
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.saturation import FAR_THETA
from flowopt.stored import Stored, takes_relics

# The arrays of a record that have an axis for the saved points.
HISTORIES = ("t", "w", "theta", "declared")


@dataclass
class Record:
    """What was saved of some runs. The first axis of each array counts the runs."""

    t: np.ndarray  # (runs, n)
    w: np.ndarray  # (runs, n, d)
    theta: np.ndarray | None  # (runs, n, d), if it was the state that moved
    length: np.ndarray
    status: np.ndarray
    stopped_at: np.ndarray
    steps: np.ndarray
    start: np.ndarray  # (runs, d)
    step: np.ndarray | None = None  # for constant steps
    average: np.ndarray | None = None  # (runs, d), if it was kept along the way
    declared: np.ndarray | None = None  # (runs, n, any): the declared states side by side

    @property
    def states(self) -> np.ndarray:
        """What moved (runs, n, any): theta or the point, and then the declared states."""
        carriers = self.w if self.theta is None else self.theta
        return carriers if self.declared is None else np.concatenate([carriers, self.declared], axis=-1)

    def select(self, runs: np.ndarray) -> Record:
        """Some of the runs, without the padding that only the others needed."""
        n = self.length[runs].max(initial=1)
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        for name, array in arrays.items():
            if array is not None:
                arrays[name] = array[runs, :n] if name in HISTORIES else array[runs]
        return Record(**arrays)


class Motion(Protocol):
    """What made a record, and can say what happened between its points."""

    @property
    def name(self) -> str: ...

    @property
    def problem(self) -> Problem: ...

    @property
    def schedule(self) -> Any:
        """The schedule of steps, if there was one."""

    @property
    def columns(self) -> Mapping[str, slice | int]:
        """Where each declared state lies in a record."""

    def between(self, record: Record, times: np.ndarray) -> np.ndarray:
        """The points (runs, len(times), d) at increasing times."""

    def average(self, record: Record) -> np.ndarray:
        """The mean points (runs, d)."""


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
        "flow", or the name of the scheme.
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

    @property
    def ok(self) -> Any:
        """Whether each run reached its end, of shape (...)."""
        return copy(self._shaped(self._record.status == statuses.DONE))

    @property
    def status(self) -> Any:
        """ "done", "left_domain", "diverged", "singular", "max_steps" or "failed", of shape (...)."""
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
        """The objective at the points, of shape (..., n)."""
        return read_only(self.problem.objective._values_at(self.w))

    @cached_property
    def average(self) -> np.ndarray:
        """The mean point, of shape (..., d): over time for a flow; for a scheme, weighted by step, over the
        points where its gradients were taken."""
        return self._shaped(self._motion.average(self._record))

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
        return Trajectory(self._motion, self._record.select(runs.ravel()), runs.shape)

    def __repr__(self) -> str:
        head = f"Trajectory({self.name} in {self.problem._coordinates}"
        if self.batch:
            names, counts = np.unique(self.status, return_counts=True)
            outcome = ", ".join(f"{count:,} {name}" for name, count in zip(names, counts, strict=True))
            return f"{head}; batch {self.batch}: {outcome})"
        final = np.array2string(self.final, precision=6, threshold=12)
        return f"{head}; {self.status} at t = {self.stopped_at:.6g} after {self.steps:,} steps; final {final})"

    def _shaped(self, array: np.ndarray) -> Any:
        shaped = array.reshape(self.batch + array.shape[1:])
        return read_only(shaped) if shaped.ndim else shaped.item()
