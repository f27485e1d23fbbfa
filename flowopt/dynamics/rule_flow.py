"""A typed flow on a problem, as a system for the integrators.

Its state is theta or the point, then the declared states, and then the time if the equations use that.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy as shallow_copy
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.stepping.step import axes_of, first_values, places
from flowopt.dynamics.system import GradientFlow, System, holding
from flowopt.dynamics.typed import columns_of, rows_of
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout, copy
from flowopt.kernels.graph import COORDINATES, Name, Place
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.program import Program
from flowopt.kernels.routine import Routine, routine
from flowopt.kernels.schedule import Output
from flowopt.model.maps import Maps, Structure, routine_for, values_of
from flowopt.model.points import Points
from flowopt.model.problem import Problem
from flowopt.model.saturation import FAR_THETA
from flowopt.symbolic.rules.maps import THETA, T, W
from flowopt.symbolic.rules.rule import Rule

# The time that the equations see at the start, so that a coefficient such as 3/t is finite.
_FIRST_INSTANT = 1e-30
_OUT, _POINT, _STATE = range(3)
_DIRECTION = Name("flow", sp.Symbol("direction"))


def system_of(problem: Problem, dynamics: Any) -> System:
    """The equations on a problem. None stands for the gradient flow."""
    if not isinstance(dynamics, Dynamics | None):
        hint = "scheme.dynamics()" if hasattr(dynamics, "dynamics") else 'Dynamics("theta\' = -grad(w)")'
        raise TypeError(f"dynamics must be a Dynamics, such as {hint}, not a {type(dynamics).__name__}.")
    problem._space.require_flow()
    if dynamics is None or dynamics._rule.is_gradient_flow:
        return GradientFlow(problem)
    return RuleFlow(problem, dynamics)


class RuleFlow(System):
    # With -1, time runs backward.
    direction = 1.0

    def __init__(self, problem: Problem, dynamics: Dynamics) -> None:
        super().__init__(problem)
        self.dynamics = dynamics
        has_equalities = problem._space.has_constraint and dynamics._projected
        self._equations = has_equalities or dynamics
        self._rule = rule = self._equations._rule
        dynamics._require_geometry(rule, problem)
        # It has the point's coordinates and their guards.
        self._flow = GradientFlow(problem)
        self._flow.is_dual = self.is_dual = rule.is_dual
        self.has_faces, self.may_saturate = self._flow.has_faces, self._flow.may_saturate
        self.has_clock = any(line.formula.has(T) for line in rule.lines)

    @property
    def has_kinks(self) -> bool:
        return super().has_kinks or bool(self._rule.formulas.has(sp.sign, sp.Piecewise))

    def columns(self, d: int) -> Mapping[str, slice | int]:
        return columns_of(self._rule, d)

    def layout(self, count: int, d: int) -> Layout:
        return self.problem._layout(count, self.point_layout(Layout(d)).d)._replace(d=d)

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
            states = apply(lambda layout: self._bind(_start_program, layout), layout, width, points, states)
        if self.has_clock:
            self._require_smooth_start(starts, states, layout)
        return states

    def view(self, layout: Layout) -> Routine:
        part = self.point_layout(layout)
        return _view(view=self._flow.view(part), point=part.d * part.stride, size=layout.d * layout.stride)

    def rate(self, layout: Layout, held: np.ndarray) -> Routine:
        part, space = self.point_layout(layout), self.problem._space
        gives_force = self._rule.is_dual or space.has_constraint
        return _rate(
            view=self.view(layout),
            field=self._bind(_field_program, layout),
            reduce=space.reduce(part, held, self.ridge * self.is_dual),
            solve=space.geometry._routines.solve(part) if gives_force and not self.is_dual else None,
            force=part.block(),
            point=part.d * part.stride,
            has_far_states=self.is_dual and self.has_far_states,
        )

    def hold(self, layout: Layout, held: np.ndarray) -> Routine | None:
        if not self.has_faces:
            return None
        at_point = shallow_copy(self)
        at_point.is_dual = False
        hold = self.problem._space.hold(self.point_layout(layout), held)
        return holding(gradient=at_point._bind(_field_program, layout), hold=hold, g=layout.block())

    def _bind(self, program: Any, layout: Layout) -> Routine:
        problem, part = self.problem, self.point_layout(layout)
        values = values_of(problem) | {"rule": self._equations._values_for(problem, part.d)}
        values[_DIRECTION.owner] = {_DIRECTION.symbol: self.direction}

        def bound(target: Any) -> Routine:
            return routine_for(target, problem._space, problem.objective._routines, values, part)

        return program(Structure.of(problem, part.d), self._rule, self.is_dual).bind(values, part, bound)

    def _require_smooth_start(self, starts: Points, states: np.ndarray, layout: Layout) -> None:
        """Under a rate like 1/t, a state that does not start where that vanishes would jump at once."""
        rates = apply(self.isolated_rate, layout, layout.d, states)
        sizes = np.abs(states).max(axis=1, where=np.abs(states) < FAR_THETA, initial=1e-10)
        if (jumps := (np.abs(rates) * _FIRST_INSTANT > 1e-9 * sizes[:, None]).any(axis=1)).any():
            raise ValueError(
                f"{starts.describe(int(jumps.argmax()))}, and {self.dynamics.name} has no smooth solution from there: "
                "a rate grows like 1/t or faster as t nears 0. Start each state where its singular term vanishes, "
                "as with v = 0 for -3/t*v, or write t + t0 in the place of t."
            )


def _inputs(structure: Structure, rule: Rule, is_dual: bool) -> tuple[Maps, list[tuple[Place, Name | None]], list[Any]]:
    """The maps at the point, the places of the outputs, and the entries of the point's block."""
    maps = Maps(structure)
    axes = [COORDINATES, *axes_of(rule), *[None] * any(line.formula.has(T) for line in rule.lines)]
    entries = [maps.graph.read(*source) for source in places(maps, _POINT, axes)]
    maps.point = entries[0]
    if is_dual:
        maps.pair(maps.point, maps.graph.read(Place(_STATE), COORDINATES))
    return maps, [*places(maps, _OUT, axes)], entries


@lru_cache(maxsize=256)
def _start_program(structure: Structure, rule: Rule, is_dual: bool) -> Program:
    """`routine(new state, point, state)`"""
    maps, targets, _ = _inputs(structure, rule, is_dual)
    zero = maps.graph.number(0)
    values = [maps.graph.read(Place(_STATE), COORDINATES), *first_values(rule, maps, {T: zero}), zero]
    return Program([Output(place, value, axis) for (place, axis), value in zip(targets, values, strict=False)])


@lru_cache(maxsize=256)
def _field_program(structure: Structure, rule: Rule, is_dual: bool) -> Program:
    """`routine(rate, point, state)`. Theta's rate is a force, and so is the point's if a constraint may resist it."""
    maps, targets, (w, *entries) = _inputs(structure, rule, is_dual)
    symbols = [rule.point, *(line.target for line in rule.states), T]
    known = dict(zip(symbols[1:], entries, strict=False)) | {W: w}
    if T in known:
        known[T] += _FIRST_INSTANT
    velocities: dict[sp.Symbol, Any] = dict.fromkeys(symbols, maps.graph.number(0)) | {T: maps.graph.number(1)}
    for target, formula, is_rate in rule.lines:
        translate = maps.translation(known | ({THETA: maps.dual(w)} if formula.has(THETA) else {}))
        (velocities if is_rate else known)[target] = translate(formula)
    if structure.has_constraint and not rule.is_dual:
        velocities[W] = maps.dual(w, velocities[W])
    # The rate is NaN outside the domains, whether the equations look at the point or not.
    velocities[rule.point] += 0 * maps.inside(w)
    backward = -maps.graph.parameter(_DIRECTION)
    rates = zip(targets, velocities.values(), strict=False)
    return Program([Output(place, backward * velocity, axis) for (place, axis), velocity in rates])


@routine
def _view(n: int, w: Floats, state: Floats, *, view: Routine, point: int, size: int) -> None:
    call(view, n, w, state)
    copy(at(w, point), at(state, point), size - point)


@routine
def _rate(
    n: int,
    rate: Floats,
    state: Floats,
    w: Floats,
    *,
    view: Routine,
    field: Routine,
    reduce: Routine | None,
    solve: Routine | None,
    force: Floats,
    point: int,
    has_far_states: bool,
) -> None:
    call(view, n, w, state)
    call(field, n, rate, w, state)
    if reduce:
        call(reduce, n, rate, w)
    if solve:
        copy(force, rate, point)
        call(solve, n, rate, w, force)
    for k in range(point * has_far_states):
        rate[k] = where(abs(state[k]) > FAR_THETA / 2, 0.0, rate[k])
