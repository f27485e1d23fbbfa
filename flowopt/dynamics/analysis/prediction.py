"""A scheme's distance from the flow, predicted without running it.

If the modified field begins v + step^p d, the iterates are off by about step^p e, where e' = (dv/dw) e + d
and e(0) = 0. That is integrated beside the flow and in its coordinates. In dual ones, dv/dw takes only
products with the objective's Hessian, and for p = 1 so does d: then nothing needs to be written out.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import numpy as np

from flowopt.dynamics.analysis.modified import correction, require_expansion
from flowopt.dynamics.analysis.shift import ModifiedRule
from flowopt.dynamics.analysis.tangent import Tangent
from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.integrators.segment import THRIFTY
from flowopt.dynamics.jacobian import push_forward
from flowopt.dynamics.names import as_scheme
from flowopt.dynamics.scheme import MAX_TERMS, Scheme
from flowopt.dynamics.system import GradientFlow
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.kernels.chains import chain, combining, copying
from flowopt.kernels.kernel import Kernel
from flowopt.kernels.routine import Routine
from flowopt.model.field import velocity
from flowopt.model.geometry_kernels import MetricKernels, PotentialKernels
from flowopt.model.kinks import kinks_of
from flowopt.model.points import Points
from flowopt.model.problem import Problem
from flowopt.symbolic import calculus
from flowopt.symbolic.tidying.tidy import tidy

# Relative to the flow's highest speed.
_SMALLEST_JUMP = 1e-3
# A change of the solution that is so small a share of its motion is linear, and far above the tolerance.
_SMALL_SHARE = 1e-4


class NoPrediction(ValueError):
    """Theory gives no leading error for this scheme on this problem."""


def leading_error(problem: Problem, scheme: Any, w0: Any, times: Any, step: float = 1e-3) -> tuple[int, np.ndarray]:
    """The power p and the coefficient e such that iterate - flow is about step^p * e.

    Parameters
    ----------
    problem : Problem
    scheme : name or scheme object
    w0 : array-like (runs, d)
    times : increasing array of floats
    step : float
        One that suits the problem, from which the search for a small one starts.

    Returns
    -------
    p : int
    e : array (runs, len(times), d)
        NaN after a flow breaks down, or crosses a kink: the error then depends on where the steps fall.

    Raises
    ------
    NoPrediction
        With the reason.
    """
    scheme, starts, times = as_scheme(scheme), problem._starts(w0), np.atleast_1d(times)
    try:
        require_expansion(problem, scheme)
        if scheme._tableau is None:
            return _by_difference(problem, scheme, starts, times, step)
        system = _Error(problem, starts.d, scheme)
    except ValueError as error:
        raise NoPrediction(f"There is no predicted error for {scheme.name}. {error}") from error
    e, counts = np.full((len(starts.rows), len(times), starts.d), np.nan), _before_kinks(problem, starts, times)
    for count in np.unique(counts[counts > 0]):
        w0, own = starts.rows[counts == count], times[:count]
        part = system.follow(w0, own)[1]
        if problem.objective._routines.has_kinks:
            part = np.where(_has_jumped(problem, w0, own)[..., None], np.nan, part)
        e[counts == count, :count] = part
    return system.order, e


def _before_kinks(problem: Problem, starts: Points, times: np.ndarray) -> np.ndarray:
    """For each run, how many of the times come before it meets a kink in one coordinate, on which it might stay."""
    if (kinks := kinks_of(problem.objective._routines, starts.d)) is None:
        return np.full(len(starts.rows), len(times))
    w = follow(GradientFlow(problem), starts, times, flow_options()).w.reshape(-1, len(times), starts.d)
    has_met = np.zeros(w.shape[:2], bool)
    for places in kinks.places:
        has_met |= (np.sign(w - places) * np.sign(starts.rows - places)[:, None] <= 0).any(axis=2)
    return np.asarray((~np.logical_or.accumulate(has_met, axis=1)).sum(axis=1))


def _by_difference(
    problem: Problem, scheme: Scheme, starts: Points, times: np.ndarray, step: float
) -> tuple[int, np.ndarray]:
    """The modified equation up to its first term is linear in step^p, and so is its solution for small steps."""
    if problem.objective._routines.has_kinks and problem.objective.symbolic is not None:
        raise ValueError("Where the objective has a kink, the error depends on where the steps fall.")
    options = flow_options(rtol=1e-12, default_atol=1e-15)._replace(method=THRIFTY)

    def solution(terms: int, step: float) -> np.ndarray:
        system = ModifiedRule(problem, scheme, terms, step)
        return follow(system, starts, times, options).w.reshape(len(starts.rows), len(times), -1)

    limit, power = solution(0, step), scheme.order or 1
    motion = np.abs(limit - starts.rows[:, None]).max(axis=(1, 2), keepdims=True) + 1e-5 * np.abs(limit)
    for _ in range(3):
        e = (solution(power, step) - limit) / step**power
        share = np.fmax.reduce(np.abs(e) * step**power / (motion + 1e-300), axis=None, initial=0)
        if share < 10 * _SMALL_SHARE:
            break
        step *= (_SMALL_SHARE / min(share, 1)) ** (1 / power)
    else:
        return power, e
    if scheme.dynamics()._rule.states and share:
        # The first term may move a slow state alone, as in the leapfrog. What it leaves in the point then shrinks too.
        shorter = (solution(power, step / 4) - limit) / (step / 4) ** power
        if np.fmax.reduce(np.abs(shorter), axis=None) < 0.3 * np.fmax.reduce(np.abs(e), axis=None):
            return power + 1, (solution(power + 1, step) - limit) / step ** (power + 1)
    return power, e


def _has_jumped(problem: Problem, w0: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Whether, by each time (runs, times), the velocity has changed by more than its derivative explains."""
    d = w0.shape[1]
    w, smooth = _Velocity(problem, d).follow(w0, np.append(0, times))
    field = partial(velocity, problem._space, problem.objective._routines)
    actual = apply(field, Layout(d), d, w.reshape(-1, d)).reshape(w.shape)
    fastest = np.fmax.reduce(np.abs(actual), axis=(1, 2))
    has_gap = np.abs(actual - smooth).max(axis=2) > _SMALLEST_JUMP * fastest[:, None]
    return np.logical_or.accumulate(has_gap, axis=1)[:, 1:]


class _Velocity(Tangent):
    """The flow's velocity, as the integral of its derivative."""

    memory, lag = 0.0, -1.0

    def _initial_tangent(self, states: np.ndarray) -> np.ndarray:
        return self._flow.rates_at(states)


class _Error(Tangent):
    """The coefficient of a scheme's leading error."""

    memory = 1.0

    def __init__(self, problem: Problem, d: int, scheme: Scheme) -> None:
        super().__init__(problem, d)
        tableau, order = scheme._tableau, scheme.order
        assert tableau is not None and order is not None
        if order > MAX_TERMS:
            raise ValueError(f"Its order is {order}, and the highest that is covered is {MAX_TERMS}.")
        self._scheme, self.order = scheme, order
        # How far behind the middle of its step a scheme looks at the field, in steps.
        self.lag = 0.5 - float(tableau.b @ tableau.a.sum(axis=1)) if order == 1 else 0.0
        self._source(Layout(d))  # It may be refused.

    def _source(self, half: Layout) -> Routine | None:
        """The part of d that the lag does not explain."""
        geometry = self.problem.geometry
        if self.order > 1:
            kernel, values = correction(self.problem, self._scheme, self.order, 1.0, half.d)
            return kernel.bind(values, half)
        if self.is_dual == (self._scheme._coordinates == "dual"):
            return None
        # A straight line in one frame is bent in the other.
        bend, takes_rate = _bend_kernel(geometry.kernels)
        v, size = half.block(), half.d * half.stride
        before, after = None if takes_rate else self._push(half), not self.is_dual and push_forward(self.problem, half)
        return chain(
            lambda out, w, rate: [
                (before, v, w, rate) if before else (copying(size), v, rate),
                (bend.bind(geometry._values, half), out, w, v, v),
                (after, v, w, out),
                (combining(self.lag if self.is_dual else -self.lag, 0, size), out, *[v if after else out] * 2),
            ]
        )


@lru_cache(maxsize=64)
def _bend_kernel(kernels: PotentialKernels | MetricKernels) -> tuple[Kernel, bool]:
    """`routine(out, w, v, v)` for T[v, v], and whether it takes H v in place of v."""
    if isinstance(kernels, MetricKernels):
        return kernels.derivative(2), False
    kernels = kernels.regular
    motion = dict(zip(kernels.variables, kernels.direction, strict=True))
    if kernels.separable:
        # The slope of 1/H stays finite where a weight underflows, and that of H does not.
        reciprocals = (
            tidy(1 / calculus.partial(slope, w), kernels.positive, kernels.domain)
            for slope, w in zip(kernels.slopes, motion, strict=True)
        )
        bends = [-calculus.partial(r, w) * u**2 for r, (w, u) in zip(reciprocals, motion.items(), strict=True)]
    else:
        bends = [calculus.directional(rate, motion) for rate in kernels.rates]
    return kernels.vector_kernel("bend", [*map(kernels.stable, bends)], kernels.direction), kernels.separable
