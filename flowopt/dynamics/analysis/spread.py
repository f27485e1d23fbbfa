"""The covariance of stochastic iterates around the flow, to first order in the step."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.jacobian import push_forward
from flowopt.dynamics.sampling import read_sampling
from flowopt.dynamics.system import GradientFlow
from flowopt.errors import TooLargeError
from flowopt.kernels.blocks import Layout
from flowopt.model.data import DataRoutines
from flowopt.model.objective import Objective
from flowopt.model.points import as_floats
from flowopt.model.pointwise import Pointwise
from flowopt.model.problem import Problem

# On a stiff problem, the solver factors a matrix with d^4 / 4 entries.
MAX_COVARIANCE_DIMENSION = 50
_RTOL = 1e-6
_MAX_STEPS = 5000
_PROBES = 512
_STIFF = 100


def predicted_covariance(problem: Problem, w0: Any, times: Any, batch_size: int) -> np.ndarray:
    """C(t), where iterates with independent samples and a small `step` have the covariance `step * C(t)`.

    It solves C' = J C + C J' + H^-1 S H^-1 from C(0) = 0 along the flow, whose Jacobian is J. S is the
    covariance of a sample's gradient. Under equalities, H^-1 is reduced to them.

    Parameters
    ----------
    problem : Problem
        With data, without inequalities, and in at most 50 coordinates.
    w0 : array-like (d,)
    times : increasing array (n,)
    batch_size : int

    Returns
    -------
    array (n, d, d)
        NaN from where the flow breaks down, and after 0 if it crosses jumps of the gradient, which J misses.
    """
    from scipy.integrate import BDF, LSODA

    samples, start = read_sampling(problem, batch_size, "uniform", 0, None), problem._starts(w0)
    if samples is None or start.batch or problem._space.has_inequalities:
        raise ValueError("A covariance is predicted for one start, with a batch_size and without inequalities.")
    if (d := start.d) > MAX_COVARIANCE_DIMENSION:
        raise TooLargeError(
            f"A covariance is predicted in at most {MAX_COVARIANCE_DIMENSION} coordinates, not {d:,}. "
            "Measure it with repeats=."
        )
    system, times = GradientFlow(problem), np.atleast_1d(as_floats(times, "times"))
    flow = follow(system, start, times, flow_options())
    reached = times[np.isfinite(flow.w).all(axis=1)]
    covariances = np.full((len(times), d, d), np.nan)
    covariances[times == 0] = 0
    if not reached.any() or _crosses_jumps(problem.objective, start.rows[0], flow.w[len(reached) - 1]):
        return covariances

    equation = _Equation(system, samples.data, samples.batch_size, d)
    state = system.initial_state(start)[0]
    states = np.vstack([state, np.asarray(flow.dual if system.is_dual else flow.w)[: len(reached)]])
    atol = equation.tolerances(states[[0, len(states) // 2, -1]], reached[-1])
    first = np.append(state, np.zeros(len(atol) - d))
    # On a stiff problem, LSODA asks for the costly Jacobian again and again.
    method = BDF if equation.fastest_rate(state) * reached[-1] > _STIFF else LSODA
    solver = method(equation.rate, 0, first, reached[-1], rtol=_RTOL, atol=atol, jac=equation.jacobian)
    for _ in range(_MAX_STEPS):
        if solver.status != "running" or solver.step() or not np.isfinite(solver.y).all():
            break
        for k in np.flatnonzero((solver.t_old < reached) & (reached <= solver.t)):
            covariances[k] = equation.covariance(solver.dense_output()(reached[k]))
    return covariances


def _crosses_jumps(objective: Objective, start: np.ndarray, end: np.ndarray) -> bool:
    """Whether the Hessian fails to account for the gradient's change between two points."""
    if not objective._routines.has_kinks:
        return False
    d, moves = len(start), np.tile(end - start, (_PROBES, 1))
    points = start + moves * (np.arange(_PROBES)[:, None] + 0.5) / _PROBES
    explained = objective._evaluate(objective._routines.product, d, points, moves).mean(axis=0)
    before, after = objective._gradients_at(np.array([start, end]))
    allowed = 0.02 * np.abs(after - before).max() + 1e-12 * np.abs(before).max()
    return bool(np.abs(after - before - explained).max() > allowed)


class _Equation:
    """The flow's state, which is dual under a potential, and then the upper triangle of its covariance."""

    def __init__(self, system: GradientFlow, data: DataRoutines, batch_size: int, d: int) -> None:
        layout = Layout(d)
        self._data, self._batch_size, self._is_dual, self._d = data, batch_size, system.is_dual, d
        self._rate = system.rate(layout)
        self._linearized = Pointwise(system.jacobian(d), d).matrix
        self._inverse_metric = Pointwise(push_forward(system.problem, layout), d).matrix
        # Where each entry of the symmetric matrix is kept.
        self._upper, self._place = np.triu_indices(d), np.zeros((d, d), int)
        self._place[self._upper] = self._place.T[self._upper] = d + np.arange(d * (d + 1) // 2)

    def rate(self, _: float, y: np.ndarray) -> np.ndarray:
        w, rate = self._point(y)
        change = self._linearized(w) @ y[self._place]
        return np.append(rate, (self._noise(w) + change + change.T)[self._upper])

    def jacobian(self, _: float, y: np.ndarray) -> np.ndarray:
        """Without the state's effect on the covariance. Nothing acts back, so that costs one more of Newton's steps."""
        matrix = np.zeros((len(y), len(y)))
        linearized, rows = self._linearized(self._point(y)[0]), self._place[self._upper][:, None]
        for own, other in (self._upper, self._upper[::-1]):
            matrix[rows, self._place[other]] += linearized[own]
        matrix[: self._d, : self._d] = linearized
        return np.nan_to_num(matrix, posinf=0, neginf=0)

    def covariance(self, y: np.ndarray) -> np.ndarray:
        """That of the point."""
        to_point = self._inverse_metric(self._point(y)[0]) if self._is_dual else np.eye(self._d)
        return to_point @ y[self._place] @ to_point.T

    def fastest_rate(self, state: np.ndarray) -> float:
        return float(np.abs(self._linearized(self._point(state)[0])).sum(axis=1).max())

    def tolerances(self, states: np.ndarray, t: float) -> np.ndarray:
        """Absolute tolerances, far below the sizes that each entry has at some states of the flow."""
        variances = np.array([self._noise(self._point(state)[0]).diagonal() for state in states])
        size, spread = (
            np.maximum(scale, 1e-4 * scale.max() or 1.0)
            for scale in (np.abs(states).max(axis=0), np.sqrt(t * variances.max(axis=0)))
        )
        return np.append(1e-9 * size, 1e-12 * np.outer(spread, spread)[self._upper])

    def _point(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The point, and the state's rate."""
        w, rate = np.full((2, self._d), np.nan)
        self._rate(1, rate, y[: self._d].copy(), w)
        return w, rate

    def _noise(self, w: np.ndarray) -> np.ndarray:
        """The covariance that sampling adds to the state in unit time, over the step."""
        kicks = self._data.gradients(w)
        kicks -= kicks.mean(axis=0)
        if not self._is_dual:
            kicks = kicks @ self._inverse_metric(w).T
        return kicks.T @ kicks / (len(kicks) * self._batch_size)
