"""What the integrators integrate: a state that moves by `state' = -rate`, and the point that it stands for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import copy as shallow_copy

import numpy as np

from flowopt.dynamics.jacobian import flow_jacobian
from flowopt.kernels.blocks import Layout, copy, fill
from flowopt.kernels.pointers import Floats, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.model.data import DataRoutines
from flowopt.model.maps import values_of
from flowopt.model.points import Points
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.routines import FormulaRoutines, MetricRoutines, Smooth
from flowopt.model.saturation import FAR_THETA, mirror_images
from flowopt.symbolic.formula import Values
from flowopt.symbolic.rules.rule import GRADIENT_FLOWS, Rule


class System:
    """An autonomous differential equation. Each method binds a new routine, which is NaN outside the domain."""

    # Whether the state is theta. If not, it is the point.
    is_dual = False
    # Whether the field jumps at the faces of a constraint: see `Space.update_active_set`.
    has_faces = False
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
    def has_kinks(self) -> bool:
        return self.problem.objective._routines.has_kinks

    def rule_values(self, d: int) -> dict[str, Values]:
        """The values of the parameters in the graph of its `rule`, by their owner."""
        return values_of(self.problem)

    def columns(self, d: int) -> Mapping[str, slice | int]:
        """Where each declared state lies among the entries that follow a point's d."""
        return {}

    def layout(self, count: int, d: int) -> Layout:
        return self.problem._layout(count, d)

    def initial_state(self, starts: Points) -> np.ndarray:
        self.problem.geometry._require_interior(starts)
        return starts.rows

    def initial_points(self, starts: Points, states: np.ndarray) -> np.ndarray:
        """What `view` makes of the first states, without its rounding."""
        return np.concatenate([starts.rows, states[:, starts.d :]], axis=1)

    def view(self, layout: Layout) -> Routine:
        """`routine(w, state)`: the point, of which `w` may hold a guess. The state is moved into the constraint."""
        space = self.problem._space
        return _primal_view(
            project=space.project_step(layout),
            interior=space.geometry._routines.interior(layout),
            size=layout.d * layout.stride,
        )

    def force(self, layout: Layout) -> Routine:
        """`routine(out, w, state)`: minus the velocity, before a constraint resists it or a metric divides it."""
        raise NotImplementedError

    def rate(self, layout: Layout, active_set: np.ndarray) -> Routine:
        """`routine(rate, state, w)`, which also does what `view` does."""
        part, space = self.point_layout(layout), self.problem._space
        is_divided = self.gives_force and not self.is_dual
        return _rate(
            view=self.view(layout),
            force=self.force(layout),
            reduce=space.reduce(part, active_set, self.ridge * self.is_dual),
            solve=space.geometry._routines.solve(part) if is_divided else None,
            work=part.block(is_divided),
            point=part.d * part.stride,
            has_far_states=self.is_dual and self.has_far_states,
        )

    def update_active_set(self, layout: Layout, active_set: np.ndarray) -> Routine | None:
        """`routine(w)`: update the active set, between steps."""
        if not self.has_faces:
            return None
        at_point = shallow_copy(self)
        at_point.is_dual = False
        update_active_set = self.problem._space.update_active_set(self.point_layout(layout), active_set)
        return _update_active_set(
            gradient=at_point.force(layout), update_active_set=update_active_set, g=layout.block()
        )

    def isolated_rate(self, layout: Layout) -> Routine:
        """`routine(rate, state)` for states on no common path, each holding the faces that it lies on."""
        active_set, exact = layout.rows(layout.d + 1), shallow_copy(self)
        exact.ridge = 0.0
        parts = {
            "rate": exact.rate(layout, active_set),
            "update_active_set": self.update_active_set(layout, active_set),
        }
        return _isolated_rate(
            active_set=active_set, w=layout.block(), size=layout.d * layout.stride, stride=layout.stride, **parts
        )

    def jacobian(self, d: int) -> Routine:
        """`routine(out, w, u)`: the derivative of the rate along `u`, if `has_jacobian`."""
        raise NotImplementedError

    def point_layout(self, layout: Layout) -> Layout:
        """The leading part of a block that holds the problem's own variables."""
        return layout

    def surveyed(self, layout: Layout) -> Layout:
        """The leading part of a block that `surveys` look at."""
        return self.point_layout(layout)

    def surveys(self, layout: Layout) -> list[Routine]:
        """Those of the formulas that the field is made of."""
        geometry = self.problem.geometry
        # An inverse in closed form is monotone and simple, and hides nothing.
        is_plain = self.is_dual and isinstance(geometry, Potential) and geometry._routines.has_closed_inverse
        return surveys([self.problem.objective._routines, *([] if is_plain else [geometry._routines])], layout)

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
        self.has_faces = problem._space.has_inequalities
        self.has_jacobian = not self.has_faces
        if type(self) is GradientFlow:  # Each subclass has another field.
            self.rule = GRADIENT_FLOWS[self.is_dual]

    @property
    def separable(self) -> bool:  # type: ignore[override]
        problem = self.problem
        parts = problem.geometry._routines, problem.objective._routines
        return problem.constraint is None and all(part.separable for part in parts)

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
        return flow_jacobian(self.problem, d)


def surveys(models: list[Smooth | MetricRoutines], layout: Layout) -> list[Routine]:
    """`FormulaKernels.survey` for each model whose formula can hide a feature."""
    return [
        one.mean("survey", layout) if isinstance(one, DataRoutines) else one.kernels.survey.bind(one.values, layout)
        for one in models
        if isinstance(one, FormulaRoutines | MetricRoutines) and any(one.kernels.features)
    ]


@routine
def _primal_view(
    n: int, w: Floats, state: Floats, *, project: Routine | None, interior: Routine | None, size: int
) -> None:
    copy(w, state, size)
    if project:
        call(project, n, state, w)
        copy(w, state, size)
    if interior:
        call(interior, n, w, state)


@routine
def _rate(
    n: int,
    rate: Floats,
    state: Floats,
    w: Floats,
    *,
    view: Routine,
    force: Routine,
    reduce: Routine | None,
    solve: Routine | None,
    work: Floats,
    point: int,
    has_far_states: bool,
) -> None:
    call(view, n, w, state)
    call(force, n, rate, w, state)
    if reduce:
        call(reduce, n, rate, w)
    if solve:
        copy(work, rate, point)
        call(solve, n, rate, w, work)
    for k in range(point * has_far_states):
        rate[k] = where(abs(state[k]) > FAR_THETA / 2, 0.0, rate[k])


@routine
def _update_active_set(n: int, w: Floats, *, gradient: Routine, update_active_set: Routine, g: Floats) -> None:
    call(gradient, n, g, w)
    call(update_active_set, n, w, g)


@routine
def _isolated_rate(
    n: int,
    out: Floats,
    state: Floats,
    *,
    rate: Routine,
    update_active_set: Routine | None,
    active_set: Floats,
    w: Floats,
    size: int,
    stride: int,
) -> None:
    fill(w, math.nan, size)
    fill(active_set, 0.0, size + stride)
    call(rate, n, out, state, w)
    if update_active_set:
        call(update_active_set, n, w)
        call(rate, n, out, state, w)
