"""What the integrators integrate: a state that moves at a `rate`, and the point that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from copy import copy as shallow_copy
from functools import partial
from typing import Any

import numpy as np

from flowopt.arrays import generic_signs
from flowopt.dynamics.jacobian import flow_jacobian
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.kernels.routine import Routine
from flowopt.model.data import DataRoutines
from flowopt.model.faces import Faces
from flowopt.model.field import faces_of, field, isolated, primal_view, sticky_kinks
from flowopt.model.kinks import Kinks
from flowopt.model.maps import Maps
from flowopt.model.points import Points
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.routines import FormulaRoutines, MetricRoutines, Smooth
from flowopt.model.saturation import mirror_images
from flowopt.model.space import Space
from flowopt.model.structure import values_of
from flowopt.symbolic.formula import Values
from flowopt.symbolic.rules.rule import GRADIENT_FLOWS, Rule

# Gives another velocity in a graph: from the maps at the point, the state's velocity in the gradient flow, and a
# function that gives the velocity of any other value.
Variant = Callable[[Maps, Any, Callable[[Any], Any]], Any]


class System:
    """An autonomous differential equation. Each method binds a new routine, which is NaN outside the domain."""

    # Whether the state is theta. If not, it is the point.
    is_dual = False
    # Whether the objective's kinks in single coordinates can hold it, as faces do.
    sticks = False
    # Whether each coordinate's rate depends on that coordinate alone.
    separable = False
    # Without it, SciPy's implicit solvers take differences.
    has_jacobian = False
    # Whether the state may be too coarse to hold the point: see `PotentialKernels.may_saturate`.
    may_saturate = False
    # Whether some runs start with `FAR_THETA`, which then stays as it is.
    has_far_states = False
    # The point is blind to multipliers in theta, which are taken off only to keep theta small: see `Space.reduce`.
    # The rounding of weights that vanish reaches the rate magnified by 1/ridge.
    ridge = 0.03
    # If not, `force` is already minus the point's velocity.
    gives_force = True
    # Whether the last entry of the state is the time.
    has_clock = False
    # Its equations, if they are a rule.
    rule: Rule | None = None

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @property
    def key(self) -> Hashable | None:
        """Systems of one problem that have the same key can use each other's routines."""
        return None

    @property
    def has_kinks(self) -> bool:
        return self.problem.objective._routines.has_kinks

    @property
    def descends(self) -> bool:
        """Whether some value falls along it, so that it cannot circle."""
        return self.problem.objective._routines.is_gradient

    def kinks(self, d: int) -> Kinks | None:
        """Those that are faces, for a state of this length."""
        if not (self.sticks and self.has_kinks):
            return None
        return sticky_kinks(self.problem._space, self.problem.objective._routines, self.point_layout(Layout(d)).d)

    def has_faces(self, d: int) -> bool:
        return self.problem._space.has_inequalities or self.kinks(d) is not None

    def faces(self, layout: Layout) -> Faces | None:
        if not self.has_faces(layout.d):
            return None
        space, kinks, layouts = self.problem._space, self.kinks(layout.d), (self.point_layout(layout), layout)
        return faces_of(space, kinks, partial(self.view, layout), self.force(layout), *layouts, is_dual=self.is_dual)

    def rule_values(self, d: int) -> dict[str, Values]:
        """The values of the parameters in the graph of its `rule`, by their owner."""
        return values_of(self.problem)

    def variant(self, d: int) -> Variant | None:
        """How its field differs from that of its `rule`. Those that give the same graph are equal."""
        return None

    def columns(self, d: int) -> Mapping[str, slice | int]:
        """Where each declared state lies among the entries that follow a point's d."""
        return {}

    def layout(self, count: int, d: int) -> Layout:
        """For `view`, in so many runs."""
        return self.problem._layout(count, self.point_layout(Layout(d)).d)._replace(d=d)

    def moving_layout(self, count: int, d: int) -> Layout:
        """For `rate` with its `faces`, which project on disjoint equalities in lanes if the metric is diagonal."""
        if not self.has_faces(d):
            return self.layout(count, d)
        problem, part = self.problem, self.point_layout(Layout(d)).d
        rows, _, level = problem._space.region(part)
        if self.kinks(d) if level else not problem._space.is_diagonal or (rows and not rows.disjoint):
            return Layout(d)
        if level or not rows or self.rule is not GRADIENT_FLOWS[self.is_dual]:
            return self.layout(count, d)
        return problem._layout(count, part, Space(problem.geometry))._replace(d=d)

    def initial_state(self, starts: Points) -> np.ndarray:
        self.problem.geometry._require_interior(starts)
        return starts.rows

    def initial_points(self, starts: Points, states: np.ndarray) -> np.ndarray:
        """What `view` makes of the first states, without its rounding."""
        return np.hstack([starts.rows, states[:, starts.d :]]) if states.shape[1] > starts.d else starts.rows

    def view(self, layout: Layout) -> Routine:
        """`routine(w, state)`: the point, of which `w` may hold a guess. The state is moved into the constraint."""
        space = self.problem._space
        return primal_view(space.project_step(layout), space.geometry._routines.interior(layout), layout)

    def force(self, layout: Layout) -> Routine:
        """`routine(out, w, state)`: minus the velocity, before a constraint resists it or a metric divides it."""
        raise NotImplementedError

    def rate(self, layout: Layout, faces: Faces | None = None) -> Routine:
        """`routine(rate, state, w)`: the vector field, on the `faces` that are held. It also does what `view` does."""
        part, space = self.point_layout(layout), self.problem._space
        parts: tuple[Routine, Routine, Routine | None]
        if faces:
            parts = faces.place, faces.force, faces.reduce
        else:
            parts = self.view(layout), self.force(layout), space.reduce(part, self.ridge * self.is_dual)
        solve = space.geometry._routines.solve(part) if self.gives_force and not self.is_dual else None
        return field(*parts, solve, part, layout.d - part.d, has_far_states=self.is_dual and self.has_far_states)

    def isolated_rate(self, layout: Layout) -> Routine:
        """`routine(rate, state)` for states on no common path, each holding the faces that it lies on."""
        exact, faces = shallow_copy(self), self.faces(layout)
        exact.ridge = 0.0
        return isolated(exact.rate(layout, faces), faces, layout)

    def points_at(self, states: np.ndarray) -> np.ndarray:
        """`view` for an array (count, d)."""
        count, d = states.shape
        return apply(self.view, self.layout(count // 64, d), d, states)

    def rates_at(self, states: np.ndarray) -> np.ndarray:
        """`isolated_rate` for an array (count, d)."""
        count, d = states.shape
        return apply(self.isolated_rate, self.moving_layout(count // 64, d), d, states)

    @np.errstate(all="ignore")
    def fastest_rates(self, states: np.ndarray, reach: np.ndarray | float, rounds: int) -> np.ndarray:
        """The spectral radius (count,) of the Jacobian at some states, by power iteration on differences."""
        rates, direction, growths = self.rates_at(states), generic_signs(states.shape[1]), []
        for _ in range(rounds):
            image = (self.rates_at(states + reach * direction) - rates) / reach
            growths.append(np.abs(image).max(axis=1))
            direction = np.nan_to_num(image / growths[-1][:, None])
        # An oscillation passes from positions to velocities and back, so two rounds are averaged.
        return np.sqrt(growths[-1] * growths[-2])

    def jacobian(self, d: int) -> Routine:
        """`routine(out, w, u)`: the derivative of the rate along `u`, if `has_jacobian`."""
        raise NotImplementedError

    def point_layout(self, layout: Layout) -> Layout:
        """The leading part of a block that holds the problem's own variables."""
        return layout

    def surveyed(self, layout: Layout) -> Layout:
        """The leading part of a block that `surveys` look at."""
        return self.point_layout(layout)

    def watched(self, d: int) -> list[FormulaRoutines | MetricRoutines]:
        """The models in the field whose formulas can hide a feature."""
        geometry, objective = self.problem.geometry, self.problem.objective._routines
        # An inverse in closed form is monotone and simple, and hides nothing.
        is_plain = self.is_dual and isinstance(geometry, Potential) and geometry._routines.has_closed_inverse
        if (kinks := self.kinks(d)) and kinks.is_plain:
            objective = kinks.smooth  # No step passes those branches.
        return with_features([objective, *([] if is_plain else [geometry._routines])])

    def has_features(self, d: int) -> bool:
        return bool(self.watched(d))

    def surveys(self, layout: Layout) -> list[Routine]:
        """`FormulaKernels.survey` for each formula that is watched."""
        part = self.point_layout(layout)
        return [
            one.mean("survey", part) if isinstance(one, DataRoutines) else one.kernels.survey.bind(one.values, part)
            for one in self.watched(layout.d)
        ]

    def may_regrow(self, d: int) -> np.ndarray | bool:
        """Which coordinates (d,) can decay far below any absolute tolerance, and then grow back."""
        return False

    def in_primal_coordinates(self) -> System | None:
        """The same equation with the point as its state, if it has such a form."""
        return None


class GradientFlow(System):
    """The flow of a problem: in dual coordinates, where nothing underflows, if there is a potential."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.is_dual = isinstance(problem.geometry, Potential)
        self.has_jacobian = self.sticks = True

    @property
    def rule(self) -> Rule:  # type: ignore[override]
        return GRADIENT_FLOWS[self.is_dual]

    @property
    def key(self) -> Hashable | None:
        return (self.is_dual, self.has_far_states, self.sticks, self.ridge) if type(self) is GradientFlow else None

    @property
    def separable(self) -> bool:  # type: ignore[override]
        problem = self.problem
        parts = problem.geometry._routines, problem.objective._routines
        space = problem._space
        is_coupled = space.has_equalities or (space.has_inequalities and space.region(space.dimension or 1).level)
        return not is_coupled and all(part.separable for part in parts)

    @property
    def may_saturate(self) -> bool:  # type: ignore[override]
        geometry = self.problem.geometry
        return self.is_dual and isinstance(geometry, Potential) and geometry.kernels.may_saturate

    def may_regrow(self, d: int) -> np.ndarray | bool:
        geometry, objective = self.problem.geometry, self.problem.objective._routines
        if self.problem.constraint is not None or self.separable:
            return False
        regrows = np.zeros(d, bool) if self.is_dual else geometry._routines.extent(d).low == 0
        if geometry._routines.separable and isinstance(objective, FormulaRoutines):
            regrows |= objective.kernels.may_regrow
        return regrows

    def in_primal_coordinates(self) -> System | None:
        geometry = self.problem.geometry
        if not isinstance(geometry, Potential) or geometry.kernels.has_kinks:
            return None  # The Hessian does not show the time that a flow spends at a kink.
        primal = shallow_copy(self)
        primal.is_dual = primal.has_jacobian = False
        return primal

    def initial_state(self, starts: Points) -> np.ndarray:
        geometry = self.problem.geometry
        if self.is_dual and isinstance(geometry, Potential):
            return mirror_images(geometry, starts)
        return super().initial_state(starts)

    def view(self, layout: Layout) -> Routine:
        return self.problem._space.mirror(layout) if self.is_dual else super().view(layout)

    def force(self, layout: Layout) -> Routine:
        return self.problem.objective._routines.gradient(layout)

    def jacobian(self, d: int) -> Routine:
        return flow_jacobian(self.problem, Layout(d))


def with_features(models: list[Smooth | MetricRoutines]) -> list[FormulaRoutines | MetricRoutines]:
    return [one for one in models if isinstance(one, FormulaRoutines | MetricRoutines) and any(one.kernels.features)]
