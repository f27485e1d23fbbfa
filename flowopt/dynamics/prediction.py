"""A scheme's distance from the flow, predicted without running it.

If the modified field begins v + step^p d, the iterates are off by about step^p e, where e' = (dv/dw) e + d and
e(0) = 0. That is integrated beside the flow and in its coordinates. In dual ones, dv/dw takes only products
with the objective's Hessian, and for p = 1 so does d: then nothing needs to be written out.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.modified import MAX_TERMS, correction, require_expansion
from flowopt.dynamics.schemes import Scheme, as_scheme
from flowopt.dynamics.system import GradientFlow, System
from flowopt.kernels.blocks import Layout, copy
from flowopt.kernels.kernel import Kernel
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.model.kernels import MetricKernels, PotentialKernels
from flowopt.model.points import Coordinates, Points
from flowopt.model.problem import Problem
from flowopt.symbolic.calculus import directional, partial
from flowopt.symbolic.tidy import tidy

_RTOL = 1e-7


class NoPrediction(ValueError):
    """Theory gives no leading error for this scheme on this problem."""


def leading_error(problem: Problem, scheme: Any, w0: Any, times: Any) -> tuple[int, np.ndarray]:
    """The power p and the coefficient e such that iterate - flow is about step^p * e.

    Parameters
    ----------
    problem : Problem
    scheme : name or scheme object
    w0 : array-like (runs, d)
    times : increasing array of floats

    Returns
    -------
    p : int
    e : array (runs, len(times), d)
        NaN after a flow breaks down.

    Raises
    ------
    NoPrediction
        With the reason.
    """
    scheme, starts = as_scheme(scheme), problem.starts(w0)
    try:
        system = _Variation(problem, scheme, starts.d)
    except ValueError as error:
        raise NoPrediction(f"There is no predicted error for {scheme.name}. {error}") from error
    pairs = Points(np.hstack([starts.rows, 0 * starts.rows]), Coordinates(["w"], True, None), "w0")
    paths = follow(system, pairs, np.atleast_1d(times), flow_options(rtol=_RTOL))
    return system.order, paths.w[..., starts.d :]


class _Variation(System):
    """The flow's state followed by its error. The point is w followed by e."""

    def __init__(self, problem: Problem, scheme: Scheme, d: int) -> None:
        super().__init__(problem)
        require_expansion(problem, scheme)
        assert scheme.tableau is not None and scheme.order is not None
        self._flow, self._scheme, self._half = GradientFlow(problem), scheme, Layout(d)
        self.is_dual, self.order = self._flow.is_dual, scheme.order
        # How far behind the middle of its step a scheme looks at the field, in steps.
        self._lag = 0.5 - float(scheme.tableau.b @ scheme.tableau.a.sum(axis=1)) if self.order == 1 else 0.0
        if self.order > MAX_TERMS:
            raise ValueError(f"Its order is {self.order}, and the highest that is covered is {MAX_TERMS}.")
        self._source()  # It may be refused.

    def layout(self, count: int, d: int) -> Layout:
        return Layout(d)

    def initial_state(self, starts: Points) -> np.ndarray:
        w0, e0 = np.hsplit(starts.rows, 2)
        return np.hstack([self._flow.initial_state(Points(w0, self.problem.coordinates, "w0")), e0])

    def view(self, layout: Layout) -> Routine:
        half = self._half
        return _view(view=self._flow.view(half), push=self._push() if self.is_dual else None, d=half.d)

    def rate(self, layout: Layout, held: np.ndarray) -> Routine:
        half = self._half
        return _rate(
            flow=self._flow.rate(half, held),
            jacobian=self._flow.jacobian(half.d),
            push=self._push() if self.is_dual else None,
            source=self._source(),
            lag=self._lag,
            work=half.block(),
            d=half.d,
        )

    def _push(self) -> Routine:
        """`routine(e, w, error)`: the change of w that a change of theta causes."""
        half, space = self._half, self.problem.space
        return _push(
            reduce=space.reduce(half, half.rows(half.d + 1)),
            solve=space.geometry.routines.solve(half),
            work=half.block(),
            d=half.d,
        )

    def _source(self) -> Routine | None:
        """`routine(out, w, rate)`: the part of d that the lag does not explain."""
        half, geometry = self._half, self.problem.geometry
        if self.order > 1:
            return correction(self.problem, self._scheme, self.order, 1.0, half)
        if self.is_dual == (self._scheme.coordinates == "dual"):
            return None
        # A straight line in one frame is bent in the other.
        bend, takes_rate = _bend_kernel(geometry.kernels)
        return _bend(
            before=self._push() if self.is_dual and not takes_rate else None,
            bend=bend.bind(geometry.values, half),
            after=None if self.is_dual else self._push(),
            weight=self._lag if self.is_dual else -self._lag,
            work=half.block(),
            d=half.d,
        )


@lru_cache(maxsize=64)
def _bend_kernel(kernels: PotentialKernels | MetricKernels) -> tuple[Kernel, bool]:
    """`routine(out, w, v, v)` for T[v, v], and whether it takes H v in place of v."""
    if isinstance(kernels, MetricKernels):
        return kernels.change, False
    motion = dict(zip(kernels.variables, kernels.direction, strict=True))
    if kernels.separable:
        # The slope of 1/H stays finite where a weight underflows, and that of H does not.
        reciprocals = (
            tidy(1 / partial(slope, w), kernels.positive, kernels.domain)
            for slope, w in zip(kernels.slopes, motion, strict=True)
        )
        bends = [-partial(r, w) * u**2 for r, (w, u) in zip(reciprocals, motion.items(), strict=True)]
    else:
        bends = [directional(rate, motion) for rate in kernels.rates]
    return kernels.vector_kernel("bend", [*map(kernels.stable, bends)], kernels.direction), kernels.separable


@routine
def _push(
    _: int,
    e: Floats,
    w: Floats,
    error: Floats,
    *,
    reduce: Routine | None,
    solve: Routine,
    work: Floats,
    d: int,
) -> None:
    copy(work, error, d)
    if reduce:
        call(reduce, 1, work, w)
    call(solve, 1, e, w, work)


@routine
def _bend(
    _: int,
    out: Floats,
    w: Floats,
    rate: Floats,
    *,
    before: Routine | None,
    bend: Routine,
    after: Routine | None,
    weight: float,
    work: Floats,
    d: int,
) -> None:
    copy(work, rate, d)
    if before:
        call(before, 1, work, w, rate)
    call(bend, 1, out, w, work, work)
    if after:
        call(after, 1, out, w, out)
    for i in range(d):
        out[i] *= weight


@routine
def _view(_: int, w: Floats, state: Floats, *, view: Routine, push: Routine | None, d: int) -> None:
    call(view, 1, w, state)
    copy(at(w, d), at(state, d), d)
    if push:
        call(push, 1, at(w, d), w, at(state, d))


@routine
def _rate(
    _: int,
    rate: Floats,
    state: Floats,
    w: Floats,
    *,
    flow: Routine,
    jacobian: Routine,
    push: Routine | None,
    source: Routine | None,
    lag: float,
    work: Floats,
    d: int,
) -> None:
    error, change = at(state, d), at(rate, d)
    call(flow, 1, rate, state, w)
    copy(at(w, d), error, d)
    if push:
        call(push, 1, at(w, d), w, error)
    for i in range(d):
        work[i] = error[i] + lag * rate[i]
    call(jacobian, 1, change, w, work)
    if source:
        call(source, 1, work, w, rate)
        for i in range(d):
            change[i] -= work[i]
