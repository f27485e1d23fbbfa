"""Steepest descent: the step that lowers the linearized objective most, for its length in some norm."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.status import FAILED
from flowopt.dynamics.stepping.delta import Delta, old_names, read_delta
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.dynamics.stepping.step import Recipe
from flowopt.errors import FormulaError
from flowopt.kernels.blocks import count_broken, fill, lane_magnitude
from flowopt.kernels.graph import Argument, Value
from flowopt.kernels.pointers import Floats, Ints, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.model.base import require_parameters
from flowopt.model.constrained import ConstrainedSpace
from flowopt.model.constraints import Sublevel
from flowopt.model.intersections import parts_of
from flowopt.model.maps import Maps
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.routines import Smooth
from flowopt.model.space import Space
from flowopt.potentials import euclidean, mahalanobis
from flowopt.solvers.convex import Convex
from flowopt.solvers.norm import read_p
from flowopt.solvers.projection import Region, projection
from flowopt.solvers.rows import Rows
from flowopt.symbolic.reading.inputs import by_name

# Each direction is the gradient of half the squared dual norm of g. Shares of the largest entry cannot overflow.
_IN_MAXIMUM_NORM = "g = grad(w); w = w - step*sum(abs(g))*sign(g)"
_IN_P_NORM = """
    g = grad(w)
    most = largest(abs(g))
    share = where(most > 0, abs(g)/most, 1)
    w = w - step*most*sum(share^(p/(p - 1)))^(1 - 2/p)*sign(g)*share^(1/(p - 1))
"""
_BY_DIRECTION = "w = w - step*direction(grad(w))"
_BY_DELTA = "w = argmin(step*grad(w))"


class SteepestDescent(Scheme):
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

    _has_own_limit, _gradients = False, 1

    def __init__(
        self, norm: Any = 1, *, delta: Any = None, params: Mapping[str, Any] | None = None, name: str | None = None
    ) -> None:
        self.delta, self._delta_params = delta, deepcopy(by_name(params, "params"))
        self.norm = math.inf if isinstance(norm, str) and norm == "inf" else deepcopy(norm)
        self._deltas: dict[tuple[Any, ...], Delta] = {}
        # The potential whose divergence is delta, if the norm comes from an inner product.
        self._quadratic: Potential | None = None
        if delta is not None:
            if not (isinstance(norm, int) and norm == 1):
                raise ValueError("Give either norm= or delta=, and not both.")
            old_names(delta)
        elif self._delta_params:
            raise ValueError("params= holds the parameters of delta=, and there is no delta.")
        elif np.ndim(self.norm) == 2:
            self._quadratic = _quadratic(self.norm)
        elif read_p(norm) is None:
            raise ValueError(f"norm must be a number p >= 1, inf or a positive definite matrix, not {norm!r}.")
        elif self.norm == 2:
            self._quadratic = euclidean()
        rule = _BY_DELTA if delta is not None else _BY_DIRECTION
        if delta is None and np.ndim(self.norm) == 0 and self.norm != 1:
            rule = {2: "w = w - step*grad(w)", math.inf: _IN_MAXIMUM_NORM}.get(self.norm, _IN_P_NORM)
        params = {"p": self.norm} if rule == _IN_P_NORM else None
        self._read(
            rule, None, params, name or "steepest_descent", is_flow=False, solvers=("largest", "direction", "argmin")
        )

    @property
    def params(self) -> dict[str, Any]:
        """Those of `delta`."""
        return self._delta_params

    def with_params(self, /, **params: Any) -> SteepestDescent:
        require_parameters("delta", self.params, params)
        return SteepestDescent(self.norm, delta=self.delta, params=self.params | params, name=self.name)

    @property
    def order(self) -> None:
        """None, since it follows another flow."""

    def _require_defined(self, problem: Problem) -> None:
        needs_potential = any(isinstance(part, Sublevel) for part in parts_of(problem.constraint))
        if needs_potential or (problem._space.has_constraint and self._quadratic is None):
            raise ValueError(
                f"{self.name} takes a constraint only if its step is a projection that has no need of the "
                "potential: with norm=2 or a matrix, and no Sublevel. Use one of those, or mirror_descent."
            )

    def _takes_lanes(self, problem: Problem, d: int) -> bool:
        if self.delta is not None:
            return self._cost(problem, np.zeros(d), d).separable and not problem._coordinates.symmetric
        return self._quadratic is None or (self._quadratic._routines.in_lanes and self._space(problem).in_lanes)

    def _recipe(self, problem: Problem) -> Recipe:
        return Recipe(self._rule, solvers=_solver, is_closed=True)

    def _space(self, problem: Problem) -> Space:
        return self._in_own_geometry(problem)._space if problem._space.has_constraint else problem._space

    def _routine(self, name: str, problem: Problem, objective: Smooth, lanes: Lanes) -> Routine | None:
        layout = lanes.layout
        if name == "argmin":
            old = layout.block()
            cost, rows = self._cost(problem, old, layout.d), problem._coordinates.symmetry(layout.d)
            invert = projection(cost, Region(Rows(rows, np.zeros(rows.shape[0])) if rows.nnz else None), layout)
            return _by_delta(invert=invert, old=old, status=lanes.status, **layout._asdict())
        if name != "direction":
            return None
        if self._quadratic is None:
            return _largest_alone(largest=layout.rows(), d=layout.d, stride=layout.stride)
        if (size := self._quadratic._coordinates.dimension) not in (None, layout.d):
            raise ValueError(f"The norm's matrix is {size} by {size}, but a point has {layout.d} coordinates.")
        return self._quadratic_on(problem)._routines.solve(layout)

    def __repr__(self) -> str:
        setting = f"norm={self.norm!r}" if self.delta is None else f"delta={self.delta!r}"
        return f"SteepestDescent({setting}, name={self.name!r})"

    def _cost(self, problem: Problem, old: np.ndarray, d: int) -> Convex:
        """`delta` as a function of the new point, from whatever points the block `old` holds."""
        labels = problem._coordinates.labels
        if (key := (*(problem._coordinates.names if labels is None else labels), d)) not in self._deltas:
            self._deltas[key] = read_delta(self.delta, self._delta_params, problem, d)
        return self._deltas[key].from_point(old)

    def _in_own_geometry(self, problem: Problem) -> Problem:
        """The problem on which this scheme is NGD, for a norm that comes from an inner product."""
        space, constraint = problem._space, problem.constraint
        if problem._coordinates.symmetric and isinstance(space, ConstrainedSpace) and space.has_equalities:
            constraint = list(space.parts)  # Their rows treat X[i, j] as X[j, i].
        return Problem(self._quadratic_on(problem), problem.objective, constraint)

    def _quadratic_on(self, problem: Problem) -> Potential:
        """The same norm on symmetric matrices, in a form whose steps keep them so."""
        assert self._quadratic is not None
        coordinates = problem._coordinates
        quadratic = self._quadratic._matched(coordinates)[1]
        if not (coordinates.symmetric and np.ndim(self.norm) and (d := coordinates.dimension)):
            return quadratic
        matrix, twins = quadratic.hessian(np.zeros(d)), coordinates.twins(d)
        return mahalanobis((matrix + matrix[np.ix_(twins, twins)]) / 2)._matched(coordinates)[1]


def _solver(maps: Maps, name: str, g: Any) -> Value:
    """Each routine is `routine(out, w, g)`, and starts with the point in `out`."""
    return maps.graph.call(name, Argument(maps.point, True), Argument(maps.point), Argument(g, True))[0]


def _quadratic(matrix: Any) -> Potential:
    try:
        return mahalanobis(matrix)
    except FormulaError as error:
        raise ValueError(f"A matrix for norm= must be square and positive definite. {error}") from None


@routine
def _by_delta(
    n: int, new: Floats, w: Floats, g: Floats, *, invert: Routine, old: Floats, status: Ints, d: int, stride: int
) -> None:
    for k in range(d * stride):
        old[k], g[k] = w[k], -g[k]
    call(invert, n, new, g)
    for lane in range(n if count_broken(new, n, d, stride) else 0):
        if lane_magnitude(g, lane, d, stride) < math.inf and not lane_magnitude(new, lane, d, stride) < math.inf:
            status[lane] = FAILED


@routine
def _largest_alone(n: int, slope: Floats, w: Floats, g: Floats, *, largest: Floats, d: int, stride: int) -> None:
    fill(largest, 0.0, n)
    for i in range(0, d * stride, stride):
        for lane in range(n):
            largest[lane] = max(largest[lane], abs(g[i + lane]))
    for i in range(0, d * stride, stride):
        for lane in range(n):
            # An entry that is not a number must come through.
            entry, most = g[i + lane], largest[lane]
            is_chosen = (not abs(entry) < most) & (most == most)
            slope[i + lane], largest[lane] = where(is_chosen, entry, 0.0 * entry), where(is_chosen, math.nan, most)
