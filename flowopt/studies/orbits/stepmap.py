"""A scheme with a constant step, as a map from one state to the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flowopt.dynamics.arguments import LAST_ONLY
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.status import DONE
from flowopt.dynamics.stepping.driver import Job, Lanes, drive
from flowopt.dynamics.stepping.oracle import Oracle
from flowopt.dynamics.steps import plan_steps
from flowopt.dynamics.trajectory import Record
from flowopt.kernels.batch import Binder, apply
from flowopt.kernels.blocks import LANES, copy
from flowopt.kernels.pointers import Floats, Ints, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.points import Points
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.saturation import mirror_images, starts_on_a_face

# The count of points that are kept from the end of each orbit.
TAIL = 128


@dataclass(frozen=True)
class StepMap:
    """States are theta for a scheme in dual coordinates, and otherwise points. They have the shape (n, d)."""

    problem: Problem
    scheme: Scheme
    w0: np.ndarray
    state0: np.ndarray

    @classmethod
    def starting_at(cls, problem: Problem, scheme: Scheme, start: Points) -> StepMap:
        w0 = np.array(start.rows)
        if not scheme.is_dual(problem):
            return cls(problem, scheme, w0, w0)
        assert isinstance(problem.geometry, Potential)
        return cls(problem, scheme, w0, mirror_images(problem.geometry, start))

    @property
    def is_dual(self) -> bool:
        return self.scheme.is_dual(self.problem)

    @cached_property
    def _on_face(self) -> bool:
        return not self.is_dual and starts_on_a_face(self.problem.geometry, self.problem.starts(self.w0))

    def evaluate(self, bind: Binder, *rows: np.ndarray) -> np.ndarray:
        count, d = rows[0].shape
        return apply(bind, self.problem.layout(count, d), d, *rows)

    def points(self, states: np.ndarray) -> np.ndarray:
        return self.evaluate(self.problem.space.mirror, states) if self.is_dual else states

    def bind(self, lanes: Lanes) -> Routine:
        """The driver's `advance`."""
        return self.scheme.bind(self.problem, Oracle(self.problem.objective.routines, lanes.layout), lanes)

    def run(
        self, states: np.ndarray, step: np.ndarray, steps: int, bind: Callable[[Lanes], Routine] | None = None
    ) -> Record:
        """A run for each step size (n,), from its own state or from a single one."""
        count, states = len(step), np.ascontiguousarray(states)
        return drive(
            Job(
                self.scheme.name,
                bind or self.bind,
                self.problem.objective.routines.inside,
                self.problem.layout(count if self.scheme.in_lanes else 1, states.shape[1]),
                plan_steps(step, steps, None, None, one_start=False).flatten((count,)),
                LAST_ONLY,
                self.w0 if states is self.state0 else self.points(states),
                states if self.is_dual else None,
                np.arange(count) % len(states),
                self._on_face,
            )
        )

    def after(self, states: np.ndarray, step: np.ndarray, steps: int) -> np.ndarray:
        """The states after some steps, or NaN."""
        record = self.run(states, step, steps)
        return (record.w if record.theta is None else record.theta)[:, 0]

    def trace(
        self, states: np.ndarray, step: np.ndarray, steps: int, *, as_points: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The next states or points (n, steps, d), all NaN after a breakdown, and the statuses (n,)."""
        n, d = states.shape
        # With the runs along the last axis, lanes are saved as whole vectors.
        history = np.empty((steps, d, n + LANES))

        def bind(lanes: Lanes) -> Routine:
            return _traced(
                advance=self.bind(lanes),
                history=history,
                as_points=as_points,
                run=lanes.run,
                clock=lanes.clock,
                width=n + LANES,
                d=d,
                stride=lanes.layout.stride,
            )

        is_lost = np.isnan(states).any(axis=1)
        status = self.run(np.where(is_lost[:, None], self.state0, states), step, steps, bind).status
        orbits = history.transpose(2, 0, 1)[:n]
        orbits[is_lost | (status != DONE)] = np.nan
        return orbits, status


@routine
def _traced(
    n: int,
    state: Floats,
    w: Floats,
    total: Floats,
    step: Floats,
    *,
    advance: Routine,
    history: Floats,
    as_points: bool,
    run: Ints,
    clock: Ints,
    width: int,
    d: int,
    stride: int,
) -> None:
    call(advance, n, state, w, total, step)
    # Runs of equal length fill the lanes in order.
    for i in range(d):
        copy(at(history, (clock[0] * d + i) * width + run[0]), at(w if as_points else state, i * stride), n)
