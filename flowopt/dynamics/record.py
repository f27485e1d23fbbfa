"""What is saved of some runs, and what lies between their saved points."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np

from flowopt.kernels.batch import apply
from flowopt.model.problem import Problem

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


@dataclass
class Polyline:
    """Between its points, a run moves in a straight line: in theta if that was recorded, and otherwise in w."""

    name: str
    problem: Problem
    schedule: Any
    columns: Mapping[str, slice | int]

    def between(self, record: Record, times: np.ndarray) -> np.ndarray:
        states = record.w if record.theta is None else record.theta
        runs, _, d = states.shape
        after = np.array([t.searchsorted(times * (1 - 1e-14)) for t in record.t], int).reshape(runs, len(times))
        is_missing = (after >= record.length[:, None]) | (times < record.t[:, :1])
        row, after = np.arange(runs)[:, None], np.minimum(after, record.length[:, None] - 1)
        before = np.maximum(after - 1, 0)
        start, stop = record.t[row, before], record.t[row, after]
        is_between = (stop > times) & ~is_missing
        remaining = np.divide(stop - times, stop - start, out=np.zeros(after.shape), where=is_between)[..., None]
        points = states[row, after] + remaining * (states[row, before] - states[row, after])
        if record.theta is not None:
            layout = self.problem._layout(points.size // (256 * d), d)
            points = apply(self.problem._space.mirror, layout, d, points.reshape(-1, d)).reshape(points.shape)
        points = np.where(remaining == 0, record.w[row, after], points)
        points[is_missing] = np.nan
        return points

    def average(self, record: Record) -> np.ndarray:
        assert record.average is not None
        return record.average
