"""Steepest descent: the step that lowers the linearized objective most, for its length in some norm."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import sympy as sp

from flowopt.dynamics.schemes import Scheme
from flowopt.dynamics.status import FAILED
from flowopt.dynamics.stepping.delta import Delta, old_names, read_delta
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.dynamics.stepping.oracle import Oracle
from flowopt.errors import FormulaError
from flowopt.kernels.blocks import Layout, add_scaled, copy, count_broken, fill
from flowopt.kernels.kernel import Kernel
from flowopt.kernels.pointers import Floats, Ints, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.model.constraints import Sublevel, parts_of
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.potentials import euclidean, mahalanobis
from flowopt.solvers.convex import Convex
from flowopt.solvers.norm import read_p
from flowopt.stored import Stored
from flowopt.symbolic.arrays import Largest, Total, Vector
from flowopt.symbolic.formula import DIMENSION
from flowopt.symbolic.reading.inputs import by_name

_W, _G = Vector("w", DIMENSION), Vector("g", DIMENSION)
# The power q - 1 = 1/(p - 1), for the dual norm q.
_POWER = sp.Symbol("power", positive=True)
_LARGEST, _SHARE = sp.Symbol("largest", real=True), Vector("share", DIMENSION)

# Each is the gradient of half the squared dual norm of g. Shares of the largest entry cannot overflow.
_IN_MAXIMUM_NORM = Kernel("steepest", [[_W], [_G]], [sp.sign(_G) * Total(abs(_G), DIMENSION)], along=DIMENSION)
_IN_P_NORM = Kernel(
    "steepest",
    [[_W], [_G]],
    [
        sp.sign(_G)
        * _LARGEST
        * _SHARE**_POWER
        * Total(_SHARE ** (_POWER + 1), DIMENSION) ** ((1 - _POWER) / (1 + _POWER))
    ],
    along=DIMENSION,
    definitions={
        _LARGEST: Largest(abs(_G), DIMENSION),
        _SHARE: sp.Piecewise((1, sp.Eq(_LARGEST, 0, evaluate=False)), (abs(_G) / _LARGEST, True), evaluate=False),
    },
)


class SteepestDescent(Stored, Scheme):
    """The scheme w+ = argmin <g, u> + delta(u, w)/step. It uses the problem's geometry only for its domain.

    Parameters
    ----------
    norm : float or (d, d) matrix
        Then delta is half the squared norm of u - w: the p-norm for 1 <= p <= inf, or that of a positive
        definite matrix. With p = 1, the first coordinate of largest slope moves alone.
    delta : formula, optional
        In place of a norm: smooth, and strictly convex in the new point. It is written in `x` and the current
        point `x_old`, which stand for whole points, and a formula for one coordinate means its sum. It may
        instead use each of the problem's named variables, as `x`, `x_old`, `y`, `y_old`.
    params : mapping, optional
        The parameters of `delta`.
    name : str, optional

    Examples
    --------
    >>> from flowopt import run
    >>> run(Problem("sum(w^2)/2", "x + 3*y"), SteepestDescent(norm=1), [0, 0], step=0.5, steps=1).final
    array([ 0. , -1.5])
    """

    coordinates = "primal"

    def __init__(
        self, norm: Any = 1, *, delta: Any = None, params: Mapping[str, Any] | None = None, name: str | None = None
    ) -> None:
        self.name, self.delta, self.params = name or "steepest_descent", delta, deepcopy(by_name(params, "params"))
        self.norm = math.inf if isinstance(norm, str) and norm == "inf" else deepcopy(norm)
        self._deltas: dict[tuple[Any, ...], Delta] = {}
        # The potential whose divergence is delta, if the norm comes from an inner product.
        self.quadratic: Potential | None = None
        if delta is not None:
            if not (isinstance(norm, int) and norm == 1):
                raise ValueError("Give either norm= or delta=, and not both.")
            old_names(delta)
            self.in_lanes = False
        elif self.params:
            raise ValueError("params= holds the parameters of delta=, and there is no delta.")
        elif np.ndim(self.norm) == 2:
            self.quadratic = _quadratic(self.norm)
            self.in_lanes = self.quadratic.routines.in_lanes
        elif read_p(norm) is None:
            raise ValueError(f"norm must be a number p >= 1, inf or a positive definite matrix, not {norm!r}.")
        elif self.norm == 2:
            self.quadratic = euclidean()

    def is_dual(self, problem: Problem) -> bool:
        return False

    def require_defined(self, problem: Problem) -> None:
        needs_potential = any(isinstance(part, Sublevel) for part in parts_of(problem.constraint))
        if needs_potential or (problem.space.has_constraint and self.quadratic is None):
            raise ValueError(
                f"{self.name} takes a constraint only if its step is a projection that has no need of the "
                "potential: with norm=2 or a matrix, and no Sublevel. Use one of those, or mirror_descent."
            )

    def bind(self, problem: Problem, oracle: Oracle, lanes: Lanes) -> Routine:
        layout, geometry = lanes.layout, problem.geometry
        if self.delta is not None:
            old = layout.block()
            move = _by_delta(invert=self.cost(problem, old).inverse(layout), old=old, status=lanes.status, d=layout.d)
        else:
            move = _by_norm(
                direction=self._direction(problem, layout),
                project=self._projection(problem, layout),
                slope=layout.block(),
                d=layout.d,
                stride=layout.stride,
            )
        return _step(
            gradient=oracle.gradient(),
            move=move,
            inside=geometry.kernels.inside.bind(geometry.values, layout) if geometry.kernels.margins else None,
            g=layout.block(),
            d=layout.d,
            stride=layout.stride,
        )

    def __repr__(self) -> str:
        setting = f"norm={self.norm!r}" if self.delta is None else f"delta={self.delta!r}"
        return f"SteepestDescent({setting}, name={self.name!r})"

    def cost(self, problem: Problem, old: np.ndarray) -> Convex:
        """`delta` as a function of the new point, from whatever point the array `old` (d,) holds."""
        labels = problem.coordinates.labels
        if (key := (*(problem.coordinates.names if labels is None else labels), len(old))) not in self._deltas:
            self._deltas[key] = read_delta(self.delta, self.params, problem, len(old))
        return self._deltas[key].from_point(old)

    def in_own_geometry(self, problem: Problem) -> Problem:
        """The problem on which this scheme is NGD, for a norm that comes from an inner product."""
        assert self.quadratic is not None
        return Problem(self.quadratic.matched(problem.coordinates)[1], problem.objective, problem.constraint)

    def _direction(self, problem: Problem, layout: Layout) -> Routine:
        """`routine(slope, w, g)`, where the step is -step * slope."""
        if self.quadratic is not None:
            if (size := self.quadratic.coordinates.dimension) not in (None, layout.d):
                raise ValueError(f"The norm's matrix is {size} by {size}, but a point has {layout.d} coordinates.")
            return self.quadratic.matched(problem.coordinates)[1].routines.solve(layout)
        if self.norm == 1:
            return _largest_alone(largest=layout.rows(), d=layout.d, stride=layout.stride)
        if self.norm == math.inf:
            return _IN_MAXIMUM_NORM.bind({}, layout)
        return _IN_P_NORM.bind({_POWER: 1 / (float(self.norm) - 1)}, layout)

    def _projection(self, problem: Problem, layout: Layout) -> Routine | None:
        if not problem.space.has_constraint:
            return None
        return self.in_own_geometry(problem).space.project_step(layout)


def _quadratic(matrix: Any) -> Potential:
    try:
        return mahalanobis(matrix)
    except FormulaError as error:
        raise ValueError(f"A matrix for norm= must be square and positive definite. {error}") from None


@routine
def _step(
    n: int,
    state: Floats,
    w: Floats,
    total: Floats,
    step: Floats,
    *,
    gradient: Routine,
    move: Routine,
    inside: Routine | None,
    g: Floats,
    d: int,
    stride: int,
) -> None:
    call(gradient, n, g, w)
    add_scaled(total, 1.0, step, w, n, d, stride)
    call(move, n, state, w, g, step)
    if inside:
        call(inside, n, w, state)
    else:
        copy(w, state, d * stride)


@routine
def _by_norm(
    n: int,
    new: Floats,
    w: Floats,
    g: Floats,
    step: Floats,
    *,
    direction: Routine,
    project: Routine | None,
    slope: Floats,
    d: int,
    stride: int,
) -> None:
    call(direction, n, slope, w, g)
    add_scaled(new, -1.0, step, slope, n, d, stride)
    if project:
        call(project, n, new, w)


@routine
def _by_delta(
    _: int, new: Floats, w: Floats, g: Floats, step: Floats, *, invert: Routine, old: Floats, status: Ints, d: int
) -> None:
    copy(old, w, d)
    for i in range(d):
        g[i] *= -step[0]
    call(invert, 1, new, g)
    if count_broken(new, 1, d, 1) and not count_broken(g, 1, d, 1):
        status[0] = FAILED


@routine
def _largest_alone(n: int, slope: Floats, w: Floats, g: Floats, *, largest: Floats, d: int, stride: int) -> None:
    fill(largest, 0.0, n)
    for i in range(0, d * stride, stride):
        for lane in range(n):
            largest[lane] = max(largest[lane], abs(g[i + lane]))
    for i in range(0, d * stride, stride):
        for lane in range(n):
            # An entry that is not a number must come through.
            is_chosen = not abs(g[i + lane]) < largest[lane] and largest[lane] == largest[lane]
            slope[i + lane] = where(is_chosen, g[i + lane], 0.0 * g[i + lane])
            largest[lane] = where(is_chosen, math.nan, largest[lane])
