"""One batch of flows in which each run has its own value of a setting, and so its own system."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from flowopt.dynamics.flow import follow
from flowopt.dynamics.integrators.segment import Options
from flowopt.dynamics.record import HISTORIES, Record
from flowopt.dynamics.status import DONE
from flowopt.dynamics.system import System
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.points import Points
from flowopt.model.problem import Problem


@dataclass
class FlowFamily:
    """The motion of such a batch. In its records, each start has its setting as one more coordinate."""

    name: str
    problem: Problem
    system: Callable[[float], System]
    options: Options
    columns: Mapping[str, slice | int]
    schedule = None

    def follow(self, w0: np.ndarray, settings: np.ndarray, t: Any, save: Any) -> Record:
        """Integrate from the starts (runs, d), with the settings (runs,)."""
        starts = np.column_stack([w0, settings])
        groups, parts = zip(*((runs, part._record) for runs, part in self._parts(starts, t, save)), strict=True)
        n, order = max(part.t.shape[1] for part in parts), np.concatenate(groups).argsort()

        def joined(name: str) -> Any:
            if (arrays := [getattr(part, name) for part in parts])[0] is None:
                return None
            padded = [array.take(range(n), axis=1, mode="clip") if name in HISTORIES else array for array in arrays]
            return np.concatenate(padded)[order]

        return Record(**{field.name: joined(field.name) for field in fields(Record)} | {"start": starts})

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
            points = Points(starts[runs, :-1], self.problem._coordinates, "w0")
            yield runs, follow(self.system(float(setting)), points, t, self.options, save, self.name)
