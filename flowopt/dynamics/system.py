"""What the integrators integrate: a state that moves by `state' = -rate`, and the point that it stands for."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import numpy as np

from flowopt.kernels.blocks import Layout, copy, fill
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.metric import Metric
from flowopt.model.points import Points
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem


class System(ABC):
    """An autonomous differential equation. Each method binds a new routine, which is NaN outside the domain."""

    # Whether the state is theta. If not, it is the point.
    is_dual = False
    # Whether the field jumps at the faces of a constraint: see `Space.hold`.
    has_faces = False
    # Whether each coordinate's rate depends on that coordinate alone.
    separable = False
    # Without it, SciPy's implicit solvers take differences.
    has_jacobian = False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def layout(self, count: int, d: int) -> Layout:
        return self.problem.layout(count, d)

    def initial_state(self, starts: Points) -> np.ndarray:
        self.problem.geometry.require_interior(starts)
        return starts.rows

    def view(self, layout: Layout) -> Routine:
        """`routine(w, state)`: the point, of which `w` may hold a guess. The state is moved into the constraint."""
        space = self.problem.space
        return _primal_view(
            project=space.project_step(layout),
            interior=space.geometry.routines.interior(layout),
            size=layout.d * layout.stride,
        )

    @abstractmethod
    def rate(self, layout: Layout, held: np.ndarray) -> Routine:
        """`routine(rate, state, w)`, which also does what `view` does."""

    def hold(self, layout: Layout, held: np.ndarray) -> Routine | None:
        """`routine(w)`: update the faces that are held, between steps."""
        return None

    def isolated_rate(self, layout: Layout) -> Routine:
        """`routine(rate, state)` for states on no common path, each holding the faces that it lies on."""
        held = layout.rows(layout.d + 1)
        parts = {"rate": self.rate(layout, held), "hold": self.hold(layout, held)}
        return _isolated_rate(held=held, w=layout.block(), size=layout.d * layout.stride, stride=layout.stride, **parts)

    def jacobian(self, d: int) -> Routine:
        """`routine(out, w, u)`: the derivative of the rate along `u`, if `has_jacobian`."""
        raise NotImplementedError


class GradientFlow(System):
    """The flow of a problem: in dual coordinates, where nothing underflows, if there is a potential."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.is_dual = isinstance(problem.geometry, Potential)
        self.has_faces = problem.space.has_inequalities
        self.has_jacobian = not self.has_faces

    @property
    def separable(self) -> bool:  # type: ignore[override]
        problem = self.problem
        parts = problem.geometry.routines, problem.objective.routines
        return problem.constraint is None and all(part.separable for part in parts)

    def initial_state(self, starts: Points) -> np.ndarray:
        geometry = self.problem.geometry
        return geometry.to_dual(starts) if isinstance(geometry, Potential) else super().initial_state(starts)

    def view(self, layout: Layout) -> Routine:
        return self.problem.space.mirror(layout) if self.is_dual else super().view(layout)

    def gradient(self, layout: Layout) -> Routine:
        return self.problem.objective.routines.gradient(layout)

    def rate(self, layout: Layout, held: np.ndarray) -> Routine:
        space = self.problem.space
        return _rate(
            view=self.view(layout),
            gradient=self.gradient(layout),
            reduce=space.reduce(layout, held),
            solve=None if self.is_dual else space.geometry.routines.solve(layout),
            g=layout.block(int(not self.is_dual)),
        )

    def hold(self, layout: Layout, held: np.ndarray) -> Routine | None:
        if not self.has_faces:
            return None
        return _hold(gradient=self.gradient(layout), hold=self.problem.space.hold(layout, held), g=layout.block())

    def jacobian(self, d: int) -> Routine:
        layout, space, geometry = Layout(d), self.problem.space, self.problem.geometry
        parts = {
            "hessian": self.problem.objective.routines.product(layout),
            "reduce": space.reduce(layout, layout.rows(d + 1)),
            "solve": geometry.routines.solve(layout),
            "work": layout.block(3),
            "d": d,
        }
        if isinstance(geometry, Metric):
            change = geometry.kernels.change.bind(geometry.values, layout)
            return _primal_jacobian(gradient=self.gradient(layout), change=change, **parts)
        return _dual_jacobian(**parts)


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
    gradient: Routine,
    reduce: Routine | None,
    solve: Routine | None,
    g: Floats,
) -> None:
    slope = g if solve else rate
    call(view, n, w, state)
    call(gradient, n, slope, w)
    if reduce:
        call(reduce, n, slope, w)
    if solve:
        call(solve, n, rate, w, slope)


@routine
def _hold(n: int, w: Floats, *, gradient: Routine, hold: Routine, g: Floats) -> None:
    call(gradient, n, g, w)
    call(hold, n, w, g)


@routine
def _isolated_rate(
    n: int,
    out: Floats,
    state: Floats,
    *,
    rate: Routine,
    hold: Routine | None,
    held: Floats,
    w: Floats,
    size: int,
    stride: int,
) -> None:
    fill(w, math.nan, size)
    fill(held, 0.0, size + stride)
    call(rate, n, out, state, w)
    if hold:
        call(hold, n, w)
        call(rate, n, out, state, w)


@routine
def _dual_jacobian(
    _: int,
    out: Floats,
    w: Floats,
    u: Floats,
    *,
    hessian: Routine,
    reduce: Routine | None,
    solve: Routine,
    work: Floats,
    d: int,
) -> None:
    """Under a constraint this leaves out a term along its normals, to which the point is blind."""
    direction, motion = work, at(work, d)
    copy(direction, u, d)
    if reduce:
        call(reduce, 1, direction, w)
    call(solve, 1, motion, w, direction)
    call(hessian, 1, out, w, motion)
    if reduce:
        call(reduce, 1, out, w)


@routine
def _primal_jacobian(
    _: int,
    out: Floats,
    w: Floats,
    u: Floats,
    *,
    gradient: Routine,
    change: Routine,
    hessian: Routine,
    reduce: Routine | None,
    solve: Routine,
    work: Floats,
    d: int,
) -> None:
    """From metric @ rate = g, the rate changes by metric^-1 (Hess F u - (the metric's change along u) @ rate)."""
    g, rate, bend = work, at(work, d), at(work, 2 * d)
    call(gradient, 1, g, w)
    if reduce:
        call(reduce, 1, g, w)
    call(solve, 1, rate, w, g)
    call(change, 1, bend, w, rate, u)
    call(hessian, 1, g, w, u)
    for i in range(d):
        g[i] -= bend[i]
    if reduce:
        call(reduce, 1, g, w)
    call(solve, 1, out, w, g)
