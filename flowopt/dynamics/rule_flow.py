"""A typed flow on a problem, as a system for the integrators."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy as shallow_copy
from typing import Any

import numpy as np

from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.rule_graphs import (
    DIRECTION,
    FIRST_INSTANT,
    argument_programs,
    field_program,
    start_program,
    survey_program,
)
from flowopt.dynamics.system import GradientFlow, System
from flowopt.dynamics.typed import columns_of, rows_of
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.kernels.chains import chain, copying
from flowopt.kernels.program import Program
from flowopt.kernels.routine import Routine
from flowopt.model.maps import bind_to
from flowopt.model.points import Points
from flowopt.model.problem import Problem
from flowopt.model.saturation import FAR_THETA
from flowopt.model.structure import Structure
from flowopt.symbolic.formula import Values
from flowopt.symbolic.rules.rule import Rule


def system_of(problem: Problem, dynamics: Any) -> System:
    """The equations on a problem. None stands for the gradient flow."""
    if not isinstance(dynamics, Dynamics | None):
        hint = "scheme.dynamics()" if hasattr(dynamics, "dynamics") else 'Dynamics("theta\' = -grad(w)")'
        raise TypeError(f"dynamics must be a Dynamics, such as {hint}, not a {type(dynamics).__name__}.")
    problem._space.require_flow()
    if dynamics is None:
        return GradientFlow(problem)
    dynamics._require_valid(problem)
    if dynamics._rule.is_gradient_flow and (dynamics._projected or dynamics)._rule.is_gradient_flow:
        return GradientFlow(problem)
    return RuleFlow(problem, dynamics)


class RuleFlow(System):
    # With -1, time runs backward.
    direction = 1.0

    def __init__(self, problem: Problem, dynamics: Dynamics) -> None:
        super().__init__(problem)
        dynamics._require_valid(problem)
        self.dynamics = dynamics
        self._equations = dynamics._projected if problem._space.has_constraint and dynamics._projected else dynamics
        self._rule = rule = self._equations._rule
        dynamics._require_geometry(rule, problem)
        # It has the point's coordinates and their guards.
        self._flow = GradientFlow(problem)
        self._flow.is_dual = self.is_dual = rule.is_dual
        self.may_saturate = self._flow.may_saturate
        self.has_clock, self.gives_force = rule.has_clock, rule.is_dual or problem._space.has_constraint
        # Momentum carries a point across a kink.
        self._flow.sticks = self.sticks = self.gives_force and not rule.states

    @property
    def has_kinks(self) -> bool:
        return super().has_kinks or self._rule.has_jumps

    @property
    def descends(self) -> bool:
        return False

    @property
    def rule(self) -> Rule | None:  # type: ignore[override]
        return self._rule if self.direction > 0 else None

    def rule_values(self, d: int) -> dict[str, Values]:
        own = {
            "rule": self._equations._values_for(self.problem, d),
            DIRECTION.owner: {DIRECTION.symbol: self.direction},
        }
        return super().rule_values(d) | own

    def columns(self, d: int) -> Mapping[str, slice | int]:
        return columns_of(self._rule, d)

    def point_layout(self, layout: Layout) -> Layout:
        numbers = rows_of(self._rule, 0)
        vectors = 1 + len(self._rule.states) - numbers
        return layout._replace(d=(layout.d - numbers - self.has_clock) // vectors)

    def may_regrow(self, d: int) -> np.ndarray:
        part = self.point_layout(Layout(d)).d
        return np.append(np.broadcast_to(self._flow.may_regrow(part), part), np.zeros(d - part, bool))

    def in_primal_coordinates(self) -> System | None:
        if (flow := self._flow.in_primal_coordinates()) is None:
            return None
        primal = shallow_copy(self)
        primal._flow, primal.is_dual, primal.may_saturate = flow, False, False  # type: ignore[assignment]
        return primal

    def initial_state(self, starts: Points) -> np.ndarray:
        carriers, (count, d) = self._flow.initial_state(starts), starts.rows.shape
        states = np.hstack([carriers, np.zeros((count, rows_of(self._rule, d) + self.has_clock))])
        layout = self.layout(count // 64, width := states.shape[1])
        points = np.hstack([starts.rows, states[:, d:]])
        if self._rule.states:
            program = start_program(self._structure(layout), self._rule, self.is_dual)
            states = apply(lambda layout: self._bind(program, layout), layout, width, points, states)
        if self.has_clock:
            self._require_smooth_start(starts, states, layout)
        return states

    def view(self, layout: Layout) -> Routine:
        part = self.point_layout(layout)
        view, point, others = self._flow.view(part), part.d * part.stride, copying((layout.d - part.d) * part.stride)
        return chain(lambda w, state: [(view, w, state), (others, w[point:], state[point:])])

    def force(self, layout: Layout) -> Routine:
        return self._bind(field_program(self._structure(layout), self._rule, self.is_dual), layout)

    def surveyed(self, layout: Layout) -> Layout:
        return layout

    def has_features(self, d: int) -> bool:
        structure = self._structure(Layout(d))
        return super().has_features(d) or survey_program(structure, self._rule) is not None

    def surveys(self, layout: Layout) -> list[Routine]:
        part, structure = self.point_layout(layout), self._structure(layout)
        own = survey_program(structure, self._rule)
        found = [self._bind(own, layout)] if own else []
        for program in argument_programs(structure, self._rule) if self.watched(layout.d) else ():
            found += [_survey_at(self._bind(program, layout), survey, part) for survey in self._flow.surveys(part)]
        return found

    def _structure(self, layout: Layout) -> Structure:
        return Structure.of(self.problem, self.point_layout(layout).d)

    def _bind(self, program: Program, layout: Layout) -> Routine:
        part = self.point_layout(layout)
        return bind_to(self.problem, program, self.rule_values(part.d), part)

    def _require_smooth_start(self, starts: Points, states: np.ndarray, layout: Layout) -> None:
        """Under a rate like 1/t, a state that does not start where that vanishes would jump at once."""
        rates = apply(self.isolated_rate, layout, layout.d, states)
        sizes = np.abs(states).max(axis=1, where=np.abs(states) < FAR_THETA, initial=1e-10)
        if (jumps := (np.abs(rates) * FIRST_INSTANT > 1e-9 * sizes[:, None]).any(axis=1)).any():
            raise ValueError(
                f"{starts.describe(int(jumps.argmax()))}, and {self.dynamics.name} has no smooth solution from there: "
                "a rate grows like 1/t or faster as t nears 0. Start each state where its singular term vanishes, "
                "as with v = 0 for -3/t*v, or write t + t0 in the place of t."
            )


def _survey_at(locate: Routine, survey: Routine, layout: Layout) -> Routine:
    points = layout.block(4)
    return chain(lambda out, ends, middles: [(locate, points, ends, middles), (survey, out, *np.split(points, 2))])
