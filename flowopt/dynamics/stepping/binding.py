"""A scheme's rule on a problem, bound to the lanes of one thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowopt.dynamics.record import Record
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.status import DIVERGED, LEFT_DOMAIN, SINGULAR
from flowopt.dynamics.stepping.driver import Lanes, Stepper
from flowopt.dynamics.stepping.sparse import sparse_step
from flowopt.dynamics.stepping.step import Recipe, Transition, advance, start_program, step_program
from flowopt.kernels.blocks import lane_magnitude
from flowopt.kernels.graph import Name
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.data import Sample
from flowopt.model.maps import UNDERFLOW, routine_for
from flowopt.model.problem import Problem
from flowopt.model.routines import Smooth
from flowopt.model.structure import Structure, values_of
from flowopt.solvers.search import EPSILON
from flowopt.symbolic.formula import Values

# At a point below this size, an infinite velocity is the metric's doing and no overflow.
_MODEST = 1e50


@dataclass
class Stepping:
    """How a scheme steps on a problem."""

    problem: Problem
    scheme: Scheme
    recipe: Recipe
    # For a step that does more than the rule: see `step_program`, and the values of its parameters by owner.
    transition: Transition = advance
    more: tuple[Name | None, ...] = ()
    values: Mapping[str, Values] = field(default_factory=dict)

    def bind(
        self, lanes: Lanes, sample: Sample | None = None, noise: Callable[[int], Routine] | None = None
    ) -> Stepper:
        problem, scheme, recipe, layout = self.problem, self.scheme, self.recipe, lanes.layout
        if sample and (sparse := sparse_step(problem, recipe.rule, sample, lanes)):
            return sparse
        objective: Smooth = sample or problem.objective._routines
        structure, space = Structure.of(problem, layout.d, is_sampled=bool(sample)), scheme._space(problem)
        structure = structure._replace(has_constraint=space.is_restricted)
        if lanes.is_large and space is problem._space and self.transition is advance:
            structure = structure.written_out(problem, layout.d)
        values = {**values_of(problem), "rule": scheme._values_for(problem, layout.d), **self.values}

        def bound(target: Any) -> Routine:
            if noise and isinstance(target, int):
                return noise(target)
            own = scheme._routine(target, problem, objective, lanes) if isinstance(target, str) else None
            return own or routine_for(target, space, objective, values, layout)

        program = step_program(structure, recipe, self.transition, self.more, lanes.has_average)
        begin = start_program(structure, recipe.rule).bind(values, layout, bound) if recipe.rule.states else None
        review = None
        if not (recipe.rule.is_dual or recipe.is_closed) and (interior := problem.geometry._routines.interior(layout)):
            review = _off_the_edge(interior=interior, inside=objective.inside(layout), **layout._asdict())
        step = program.bind(values, layout, bound, lanes.count)
        return Stepper(step, program.schedule.is_flat, begin, review, is_in_place=program.schedule.may_overlap)

    def explain(self, record: Record) -> None:
        """Tell which runs broke down at a singular metric, and clear their averages."""
        if not record.status.any() or record.average is None:
            return
        if self.recipe.rule.divides_by_metric:
            runs = np.flatnonzero(np.isin(record.status, (LEFT_DOMAIN, DIVERGED)))
            geometry, last = self.problem.geometry, record.average[runs]
            velocity = geometry._evaluate(geometry._routines.solve, last.shape[1], last, np.ones_like(last))
            record.status[runs[~np.isfinite(velocity).all(axis=1) & (np.abs(last) < _MODEST).all(axis=1)]] = SINGULAR
        record.average[record.status > 0] = np.nan


@routine
def _off_the_edge(
    n: int, new: Floats, old: Floats, *, interior: Routine, inside: Routine | None, d: int, stride: int
) -> None:
    """A coordinate that converges to an edge must not land on it by rounding alone."""
    unchecked = at(new, d * stride)
    for lane in range(n):
        if not lane_magnitude(new, lane, d, stride) < math.inf:
            for k in range(lane, d * stride, stride):
                move = unchecked[k] - old[k]
                if abs(move) + abs(old[k]) <= UNDERFLOW:
                    unchecked[k] = old[k]
                elif 0.0 < abs(move) <= 1e-12 * abs(old[k]):
                    unchecked[k] -= math.copysign(0.6 * EPSILON * old[k], move)
    call(interior, n, new, unchecked)
    if inside:
        call(inside, n, new, new)
