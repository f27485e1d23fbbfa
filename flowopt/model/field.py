"""The flow's velocity, -H^-1 grad F with the constraint's multipliers, as a routine and as a formula."""

from __future__ import annotations

from typing import Any

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError, TooLargeError
from flowopt.kernels.blocks import Layout, fill
from flowopt.kernels.pointers import Floats, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.equations import written_out
from flowopt.model.kernels import PotentialKernels
from flowopt.model.objective import Objective
from flowopt.model.points import Coordinates
from flowopt.model.routines import Smooth
from flowopt.model.space import Space
from flowopt.symbolic.arrays import Total
from flowopt.symbolic.constants import exact
from flowopt.symbolic.display import conventional
from flowopt.symbolic.elimination import solve_low_rank
from flowopt.symbolic.formula import DIMENSION
from flowopt.symbolic.series.differentials import Differentials
from flowopt.symbolic.series.readable import written_in_full
from flowopt.symbolic.tidying.tidy import tidy

# Names, numbers and operations. A longer field is no use as a formula.
_LONGEST = 100_000


def velocity(space: Space, objective: Smooth, layout: Layout) -> Routine:
    """`routine(v, w)`, for points that have nothing to do with one another."""
    active_set = layout.rows(layout.d + 1)
    return _velocity(
        gradient=objective.gradient(layout),
        update_active_set=space.update_active_set(layout, active_set),
        reduce=space.reduce(layout, active_set),
        solve=space.geometry._routines.solve(layout),
        active_set=active_set,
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
    update_active_set: Routine | None,
    reduce: Routine | None,
    solve: Routine,
    active_set: Floats,
    g: Floats,
    size: int,
    stride: int,
) -> None:
    call(gradient, n, g, w)
    if update_active_set:
        fill(active_set, 0.0, size + stride)
        call(update_active_set, n, w, g)
    if reduce:
        call(reduce, n, g, w)
    for k in range(size):
        g[k] = 0.0 - g[k]
    call(solve, n, v, w, g)


def symbolic_field(space: Space, objective: Objective, coordinates: Coordinates) -> Any:
    """The typical element if the vector form has one, else a matrix if that is short enough, else None."""
    if objective.symbolic is None or space.has_inequalities:
        return None
    if coordinates.is_vector and (element := _typical_element(space, objective, coordinates)) is not None:
        return element
    if coordinates.dimension is None:
        return None
    try:
        equations, _ = written_out(space, objective, coordinates.dimension)
        differentials = Differentials(equations, is_primal=True, for_reading=True)
        field = differentials.velocity({((),): sp.S.One})
        return sp.ImmutableMatrix(written_in_full(field, differentials.definitions, equations.facts, _LONGEST))
    except (FormulaError, TooLargeError):
        return None


def _typical_element(space: Space, objective: Objective, coordinates: Coordinates) -> sp.Expr | None:
    """For a Hessian that is diagonal plus low rank, with no constraint or with a fixed sum."""
    geometry, kernels = space.geometry, space.geometry.kernels
    assert isinstance(kernels, PotentialKernels)
    (w,), (u,) = kernels.variables, kernels.direction
    own = {**geometry.params, w.name: np.nan}
    has_clash = any(not np.array_equal(own[k], value) for k, value in objective.params.items() if k in own)

    def tidied(expression: sp.Expr) -> sp.Expr:
        return tidy(expression, kernels.positive, kernels.domain)

    if has_clash or objective._formula.columns or not (solution := solve_low_rank(kernels.rates[0], u, tidied)):
        return None
    inverse = solution.expressions[0].xreplace(solution.definitions)
    g = objective.kernels.slopes[0].xreplace({objective._formula.variables[0]: w})
    if space.has_constraint:
        a, b = space.equalities(coordinates.dimension or 2)
        if len(b) != 1 or a.min() != a.max():
            return None
        moment, mass = (Total(inverse.xreplace({u: vector}), DIMENSION) for vector in (g, sp.S.One))
        g -= moment / tidied(mass).xreplace({Total(w, DIMENSION): exact(b[0]) / exact(a.max())})
    return conventional(tidied(-inverse.xreplace({u: g})), [*geometry.params, *objective.params])
