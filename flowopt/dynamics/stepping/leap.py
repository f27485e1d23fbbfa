"""Many Euler steps in one kernel, made by chaining the kernels that a single step would call in turn.

This only saves time. A leap that meets anything not finite is thrown away, and the driver takes those steps one
by one, so all that concerns failure is written there alone.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import sympy as sp

from flowopt.dynamics.schemes import Scheme
from flowopt.dynamics.system import GradientFlow, System
from flowopt.kernels.blocks import Layout, copy, count_broken
from flowopt.kernels.kernel import Kernel, guarded
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.kernels import MetricKernels, PotentialKernels, SmoothKernels
from flowopt.model.problem import Problem
from flowopt.model.routines import FormulaRoutines
from flowopt.symbolic.arrays import Vector
from flowopt.symbolic.functions import Group

# Fewer steps times coordinates than this never repay compiling another kernel.
WORTH_FUSING = 2**20
# Taken off a margin, this makes the edge of the domain count as outside.
_SLIVER = sp.Float(1e-300)


def is_euler(scheme: Scheme, problem: Problem) -> bool:
    """Whether a scheme is MD on a potential, or NGD."""
    is_frozen = scheme.coordinates == "dual" and not scheme.is_dual(problem)
    return scheme.tableau is not None and scheme.tableau.a.tolist() == [[0]] and not is_frozen


def euler_leap(problem: Problem, layout: Layout, count: np.ndarray, *, is_dual: bool) -> Routine | None:
    """`routine(state, w, total, step)` takes `count[0]` steps, or else changes nothing but `count[0]`, to 0."""
    geometry, objective = problem.geometry, problem.objective
    if type(objective.routines) is not FormulaRoutines or problem.space.has_constraint:
        return None
    shared = geometry.values.keys() & objective.values.keys()
    if geometry.has_matrices or objective.has_matrices:
        return None  # BLAS takes all the time.
    if not all(np.array_equal(geometry.values[symbol], objective.values[symbol]) for symbol in shared):
        return None
    if (kernel := _fuse(geometry.kernels, objective.kernels, is_dual)) is None:
        return None
    system = GradientFlow(problem)
    return _leap(
        steps=kernel.bind({**geometry.values, **objective.values}, layout),
        view=system.view(layout) if is_dual else System.view(system, layout),
        inside=objective.routines.inside(layout),
        count=count,
        carry=layout.rows(2 * layout.d + 1),
        points=layout.block(2),
        d=layout.d,
        stride=layout.stride,
    )


@lru_cache(maxsize=64)
def _fuse(geometry: PotentialKernels | MetricKernels, objective: SmoothKernels, is_dual: bool) -> Kernel | None:
    w, g = geometry.variables, geometry.direction
    mapping = geometry.inverse if is_dual and isinstance(geometry, PotentialKernels) else geometry.solve
    if mapping is None or mapping.is_rolled or objective.gradient.is_rolled or geometry.along != objective.along:
        return None
    state = mapping.program.inputs[0]
    definitions = {**mapping.program.definitions, **dict(zip(g, objective.gradient.program.outputs, strict=True))}
    definitions |= {own: other for own, other in zip(objective.variables, w, strict=True) if own != other}
    # Each side's names must mean nothing else to the other.
    if {*definitions, *state} & {*objective.formula.parameters, *geometry.formula.parameters}:
        return None
    if set(objective.variables) & {*g, *state} - set(w):
        return None

    step = sp.Symbol("[step]")
    totals = [Vector("[total]", x.axis) if isinstance(x, Vector) else sp.Symbol(f"[total {x}]") for x in w]
    # A point that is not finite, or a first coordinate made NaN outside the domain, stays in its total.
    inside = [margin - _SLIVER for margin in geometry.margins]
    first = mapping.program.outputs[0] if is_dual else guarded(w[:1], inside, geometry.along)[0]
    outputs = [total + step * x for total, x in zip(totals, [first, *w[1:]], strict=True)]
    outputs += [
        x - step * Group(rate) for x, rate in zip(state, g if is_dual else mapping.program.outputs, strict=True)
    ]
    return Kernel(
        "euler_steps", [[*totals, *state, step]], outputs, along=geometry.along, definitions=definitions, iterates=True
    )


@routine
def _leap(
    n: int,
    state: Floats,
    w: Floats,
    total: Floats,
    step: Floats,
    *,
    steps: Routine,
    view: Routine,
    inside: Routine | None,
    count: Floats,
    carry: Floats,
    points: Floats,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    new_total, new_state, checked = carry, at(carry, size), at(points, size if inside else 0)
    copy(new_total, total, size)
    copy(new_state, state, size)
    copy(at(carry, 2 * size), step, stride)
    call(steps, n, carry, count)
    call(view, n, points, new_state)
    if inside:
        call(inside, n, checked, points)
    if count_broken(new_total, n, d, stride) or count_broken(checked, n, d, stride):
        count[0] = 0.0
    else:
        copy(total, new_total, size)
        copy(state, new_state, size)
        copy(w, points, size)
