"""A scheme with a constant step, as a map from one state to the next."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import LAST_ONLY
from flowopt.dynamics.record import Record
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.status import DONE
from flowopt.dynamics.stepping.binding import Stepping
from flowopt.dynamics.stepping.driver import Job, drive
from flowopt.dynamics.stepping.step import Recipe
from flowopt.dynamics.steps import plan_steps
from flowopt.dynamics.typed import rows_of
from flowopt.kernels.batch import Binder, apply
from flowopt.model.points import Points
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.saturation import mirror_images, starts_on_a_face
from flowopt.studies.orbits.autonomous import LATE, pruned

# The count of points that are kept from the end of each orbit.
TAIL = 128


@dataclass(frozen=True)
class StepMap:
    """A state is theta, for a scheme in dual coordinates, or else the point; and then the rule's memory."""

    problem: Problem
    scheme: Scheme
    w0: np.ndarray
    carrier0: np.ndarray

    @classmethod
    def starting_at(cls, problem: Problem, scheme: Scheme, start: Points) -> StepMap:
        w0 = np.array(start.rows)
        if not scheme._is_dual(problem):
            return cls(problem, scheme, w0, w0)
        assert isinstance(problem.geometry, Potential)
        return cls(problem, scheme, w0, mirror_images(problem.geometry, start))

    @property
    def d(self) -> int:
        return self.w0.shape[1]

    @property
    def is_dual(self) -> bool:
        return self.recipe.rule.is_dual

    @cached_property
    def pruned_scheme(self) -> Scheme:
        """The scheme without the states that its points do not depend on."""
        return pruned(self.scheme)

    @cached_property
    def recipe(self) -> Recipe:
        recipe = self.pruned_scheme._recipe(self.problem)
        if recipe.rule.is_dual or not starts_on_a_face(self.problem.geometry, self.problem._starts(self.w0)):
            return recipe
        return recipe._replace(is_closed=True)

    @cached_property
    def state0(self) -> np.ndarray:
        """The start (1, any). First values that depend on the step size are those for the size 1."""
        return self.after(None, np.ones(1), 0) if self.recipe.rule.states else self.carrier0

    def evaluate(self, bind: Binder, *rows: np.ndarray) -> np.ndarray:
        return apply(bind, self.problem._layout(len(rows[0]), self.d), self.d, *rows)

    def points(self, states: np.ndarray) -> np.ndarray:
        carriers = np.ascontiguousarray(states[:, : self.d])
        return self.evaluate(self.problem._space.mirror, carriers) if self.is_dual else carriers

    def run(
        self,
        states: np.ndarray | None,
        step: np.ndarray,
        steps: int,
        every: int = LAST_ONLY,
        elapsed: int = LATE,
        **more: Any,
    ) -> Record:
        """A run for each step size (n,), from its own state, from a single one, or with None from the start.

        With `more` settings of a `Stepping`, the states go on with those that its transition keeps.
        """
        count, d, given = len(step), self.d, self.carrier0 if states is None else states
        return drive(
            Job(
                self.scheme.name,
                Stepping(self.problem, self.pruned_scheme, self.recipe, **more).bind,
                self.problem._layout(count if self.scheme._takes_lanes(self.problem, d) else 1, d),
                plan_steps(step, steps, None, None, one_start=False).flatten((count,)),
                every,
                self.w0 if states is None else self.points(states),
                np.ascontiguousarray(given[:, :d]) if self.is_dual else None,
                np.arange(count) % len(given),
                rows_of(self.recipe.rule, d) if states is None else states.shape[1] - d,
                None if states is None else np.ascontiguousarray(states[:, d:]),
                0 if states is None else elapsed,
                has_times=False,
            )
        )

    def after(self, states: np.ndarray | None, step: np.ndarray, steps: int, **more: Any) -> np.ndarray:
        """The states after some steps, or NaN."""
        return self.run(states, step, steps, **more).states[:, 0]

    def trace(
        self, states: np.ndarray, step: np.ndarray, steps: int, elapsed: int = LATE, *, as_points: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The next states or points (n, steps, any), all NaN after a breakdown, and the statuses (n,)."""
        is_lost = np.isnan(states).any(axis=1)
        record = self.run(np.where(is_lost[:, None], self.state0, states), step, steps, 1, elapsed)
        orbits = (record.w if as_points else record.states)[:, 1:]
        orbits[is_lost | (record.status != DONE)] = np.nan
        return orbits, record.status
