"""The derivative of the gradient flow's rate, from Hessian-vector products."""

from __future__ import annotations

from flowopt.kernels.blocks import Layout, copy
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.metric import Metric
from flowopt.model.problem import Problem


def flow_jacobian(problem: Problem, d: int) -> Routine:
    """`routine(out, w, u)`: along a change `u` of theta or, under a metric, of the point."""
    layout, space, geometry = Layout(d), problem._space, problem.geometry
    parts = {
        "hessian": problem.objective._routines.product(layout),
        "reduce": space.reduce(layout),
        "solve": geometry._routines.solve(layout),
        "work": layout.block(3),
        "d": d,
    }
    if isinstance(geometry, Metric):
        change = geometry.kernels.derivative(2).bind(geometry._values, layout)
        return _primal_jacobian(gradient=problem.objective._routines.gradient(layout), change=change, **parts)
    return _dual_jacobian(**parts)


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
    for i in range(d):
        direction[i] = -direction[i]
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
    """From metric @ rate = -g, the rate changes by -metric^-1 (Hess F u + (the metric's change along u) @ rate)."""
    g, descent, bend = work, at(work, d), at(work, 2 * d)
    call(gradient, 1, g, w)
    if reduce:
        call(reduce, 1, g, w)
    call(solve, 1, descent, w, g)
    call(change, 1, bend, w, descent, u)
    call(hessian, 1, g, w, u)
    for i in range(d):
        g[i] = bend[i] - g[i]
    if reduce:
        call(reduce, 1, g, w)
    call(solve, 1, out, w, g)
