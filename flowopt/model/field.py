"""The flow's velocity, -H^-1 grad F with the constraint's multipliers, as a routine and as a formula."""

from __future__ import annotations

from typing import Any

import sympy as sp

from flowopt.kernels.blocks import Layout, fill
from flowopt.kernels.pointers import Floats, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.objective import Objective
from flowopt.model.points import Coordinates
from flowopt.model.routines import Smooth
from flowopt.model.space import Space
from flowopt.symbolic.tidy import tidy


def velocity(space: Space, objective: Smooth, layout: Layout) -> Routine:
    """`routine(v, w)`, for points that have nothing to do with one another."""
    held = layout.rows(layout.d + 1)
    return _velocity(
        gradient=objective.gradient(layout),
        hold=space.hold(layout, held),
        reduce=space.reduce(layout, held),
        solve=space.geometry.routines.solve(layout),
        held=held,
        g=layout.block(),
        size=layout.d * layout.stride,
        stride=layout.stride,
    )


@routine
def _velocity(
    n: int,
    v: Floats,
    w: Floats,
    *,
    gradient: Routine,
    hold: Routine | None,
    reduce: Routine | None,
    solve: Routine,
    held: Floats,
    g: Floats,
    size: int,
    stride: int,
) -> None:
    call(gradient, n, g, w)
    if hold:
        fill(held, 0.0, size + stride)
        call(hold, n, w, g)
    if reduce:
        call(reduce, n, g, w)
    for k in range(size):
        g[k] = 0.0 - g[k]
    call(solve, n, v, w, g)


def symbolic_field(space: Space, objective: Objective, coordinates: Coordinates) -> Any:
    geometry = space.geometry.symbolic
    if (
        objective.symbolic is None
        or objective.formula.columns
        or space.has_constraint
        or objective.formula.is_vector
        or space.geometry.formula.is_vector
    ):
        return None
    matrix = getattr(geometry, "hessian", geometry.value)
    return sp.ImmutableMatrix(-matrix.LUsolve(objective.symbolic.gradient)).applyfunc(
        lambda e: tidy(e, frozenset())
    )
