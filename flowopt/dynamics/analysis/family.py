"""One batch of flows in which each run has its own value of a setting, and so its own system."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowopt.dynamics.flow import follow
from flowopt.dynamics.integrators.segment import Options
from flowopt.dynamics.status import DONE, NAMES
from flowopt.dynamics.system import System
from flowopt.dynamics.trajectory import Record, Trajectory
from flowopt.model.points import Points
from flowopt.model.problem import Problem


@dataclass
class FlowFamily:
    """The motion of such a batch. In its records, each start has its setting as one more coordinate."""

    name: str
    problem: Problem
    system: Callable[[float], System]
    options: Options
    schedule = None

    def follow(self, w0: np.ndarray, settings: np.ndarray, t: Any, save: Any) -> Record:
        """Integrate from the starts (runs, d), with the settings (runs,)."""
        starts = np.column_stack([w0, settings])
        groups, parts = zip(*self._parts(starts, t, save), strict=True)
        n, order = max(part.t.shape[1] for part in parts), np.concatenate(groups).argsort()

        def joined(member: str, *, is_padded: bool = False) -> np.ndarray:
            arrays = [getattr(part, member) for part in parts]
            if is_padded:
                arrays = [array.take(range(n), axis=1, mode="clip") for array in arrays]
            return np.concatenate(arrays)[order]

        return Record(
            joined("t", is_padded=True),
            joined("w", is_padded=True),
            None if parts[0].dual is None else joined("dual", is_padded=True),
            joined("length"),
            (joined("status")[:, None] == NAMES).argmax(axis=1),
            joined("stopped_at"),
            joined("steps"),
            starts,
        )

    def between(self, record: Record, times: np.ndarray) -> np.ndarray:
        points = np.empty((len(record.t), len(times), record.w.shape[-1]))
        if points.size:
            for runs, part in self._parts(record.start, np.minimum(times, np.finfo(float).max), "all"):
                points[runs] = part.w
        return points

    def average(self, record: Record) -> np.ndarray:
        means = np.full_like(record.w[:, 0], np.nan)
        for run in np.flatnonzero(record.status == DONE):
            ((_, part),) = self._parts(record.start[[run]], record.stopped_at[run], "last")
            means[run] = part.average[0]
        return means

    def _parts(self, starts: np.ndarray, t: Any, save: Any) -> Iterator[tuple[np.ndarray, Trajectory]]:
        for setting in np.unique(starts[:, -1]):
            runs = np.flatnonzero(starts[:, -1] == setting)
            points = Points(starts[runs, :-1], self.problem.coordinates, "w0")
            yield runs, follow(self.system(float(setting)), points, t, self.options, save, self.name)
