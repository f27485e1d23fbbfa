"""A scheme with a constant step, as a map from one state to the next."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import LAST_ONLY
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.status import DONE
from flowopt.dynamics.stepping.binding import Stepping
from flowopt.dynamics.stepping.driver import Job, drive
from flowopt.dynamics.steps import plan_steps
from flowopt.dynamics.trajectory import Record
from flowopt.kernels.batch import Binder, apply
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
        if not scheme._is_dual(problem):
            return cls(problem, scheme, w0, w0)
        assert isinstance(problem.geometry, Potential)
        return cls(problem, scheme, w0, mirror_images(problem.geometry, start))

    @property
    def is_dual(self) -> bool:
        return self.scheme._is_dual(self.problem)

    @cached_property
    def _on_face(self) -> bool:
        return not self.is_dual and starts_on_a_face(self.problem.geometry, self.problem._starts(self.w0))

    def evaluate(self, bind: Binder, *rows: np.ndarray) -> np.ndarray:
        count, d = rows[0].shape
        return apply(bind, self.problem._layout(count, d), d, *rows)

    def points(self, states: np.ndarray) -> np.ndarray:
        return self.evaluate(self.problem._space.mirror, states) if self.is_dual else states

    def run(self, states: np.ndarray, step: np.ndarray, steps: int, every: int = LAST_ONLY, **twin: Any) -> Record:
        """A run for each step size (n,), from its own state or from a single one.

        With a `twin`, which is more of a `Stepping`, the states go on with the twin's own.
        """
        count, d, recipe = len(step), self.w0.shape[1], self.scheme._recipe(self.problem)
        stepping = Stepping(
            self.problem, self.scheme, recipe._replace(is_closed=recipe.is_closed or self._on_face), **twin
        )
        carriers, declared = np.ascontiguousarray(states[:, :d]), np.ascontiguousarray(states[:, d:])
        return drive(
            Job(
                self.scheme.name,
                stepping.bind,
                self.problem._layout(count if self.scheme._in_lanes else 1, d),
                plan_steps(step, steps, None, None, one_start=False).flatten((count,)),
                every,
                self.w0 if states is self.state0 else self.points(carriers),
                carriers if self.is_dual else None,
                np.arange(count) % len(states),
                declared.shape[1],
                declared,
            )
        )

    def after(self, states: np.ndarray, step: np.ndarray, steps: int, **twin: Any) -> np.ndarray:
        """The states after some steps, or NaN."""
        return self.run(states, step, steps, **twin).states[:, 0]

    def trace(
        self, states: np.ndarray, step: np.ndarray, steps: int, *, as_points: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The next states or points (n, steps, d), all NaN after a breakdown, and the statuses (n,)."""
        is_lost = np.isnan(states).any(axis=1)
        record = self.run(np.where(is_lost[:, None], self.state0, states), step, steps, every=1)
        orbits = (record.w if as_points else record.states)[:, 1:]
        orbits[is_lost | (record.status != DONE)] = np.nan
        return orbits, record.status
