"""The proximal step: the minimizer of psi + step * F - <theta, u>, which is implicit Euler for theta."""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics.status import FAILED
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.dynamics.stepping.resolvent import resolvent
from flowopt.kernels.blocks import Layout, copy, count_broken, lane_magnitude
from flowopt.kernels.chains import chain, combining
from flowopt.kernels.graph import Argument, Value
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, Ints, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.model.kinks import Breaks, kinks_of
from flowopt.model.maps import Maps
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.routines import Smooth
from flowopt.solvers.bounds import Bounded
from flowopt.solvers.convex import Bounds, Convex, Extent
from flowopt.solvers.equalities import on_equalities
from flowopt.solvers.functions import Penalized
from flowopt.solvers.projection import projection

_ROUNDING = 2.0**-50
_UNDERFLOW = 1e-290
_TILT = 1e-6


class _Loss:
    """The objective, or its sample, plus <tilt, u>, as a `Penalty`."""

    def __init__(self, objective: Smooth, tilt: np.ndarray, separable: bool) -> None:
        self._objective, self._tilt, self.separable = objective, tilt, separable

    def gradient(self, layout: Layout) -> Routine:
        gradient, add = self._objective.gradient(layout), combining(1, 1, layout.d)
        return chain(lambda g, w: [(gradient, g, w), (add, g, g, self._tilt)])

    def product(self, layout: Layout) -> Routine:
        return self._objective.product(layout)


class _Subproblem(Penalized):
    def __init__(self, psi: Convex, objective: Smooth, extent: Extent, *, is_separable: bool) -> None:
        self.passes_kinks = False
        self.weight, self.calls, self.tilt = np.zeros(1), np.zeros(1), np.zeros(len(extent.low))
        super().__init__(psi, _Loss(objective, self.tilt, is_separable), self.weight, extent)

    @property
    def has_coordinate_kinks(self) -> bool:
        return self.passes_kinks or super().has_coordinate_kinks

    @property
    def varying(self) -> tuple[np.ndarray, ...]:
        # The sample can change with each call, so no factors may be kept from the last.
        return (*super().varying, self.calls)


def proximal(maps: Maps, name: str, *arguments: Value) -> Value:
    """The next theta, whose point the solver knows better than the mirror map could; or a "smooth_grad"."""
    if name == "smooth_grad":
        maps.visited += arguments
        return maps.graph.call(name, Argument(None, True), Argument(arguments[0]))[0]
    theta, step = arguments
    theta, w, _ = maps.graph.call(name, Argument(theta, True), Argument(maps.point, True), Argument(step, axis=None))
    maps.pair(w, theta)
    maps.visited = maps.visited or [w]
    return theta


def proximal_step(problem: Problem, objective: Smooth, lanes: Lanes) -> Routine:
    """`routine(theta, w, step)`, for one lane. The `objective` is the problem's, a sample of it, or its kinked part."""
    assert isinstance(problem.geometry, Potential)
    layout, psi = lanes.layout, problem.geometry._routines
    kinks = kinks_of(problem.objective._routines, layout.d)
    is_part = kinks is not None and objective is kinks.kinked
    is_separable = kinks.is_separable if kinks and is_part else objective.separable
    if not (objective.is_gradient or is_separable):
        if kinks and kinks.is_separable:
            backward, objective = proximal_step(problem, kinks.kinked, lanes), kinks.smooth
        else:
            backward = projection_step(problem, lanes)
        return resolvent(backward, objective.gradient(layout), psi.product(layout), lanes)
    extent = _common_extent(psi.extent(layout.d), problem)
    subproblem = _Subproblem(psi, objective, extent, is_separable=is_separable)
    return _step(
        minimize=_minimizer(subproblem, problem, layout),
        value=objective.value(layout) if objective.is_gradient and not is_part else None,
        gradient=objective.gradient(layout),
        product=None if subproblem.separable else objective.product(layout),
        to_dual=psi.gradient(layout),
        mirror=problem._space.mirror(layout),
        found=subproblem.image(layout.d),
        is_found=not kinks and _is_in_dual(psi, problem._space.region(layout.d).bounds, layout),
        weight=subproblem.weight,
        calls=subproblem.calls,
        tilt=subproblem.tilt,
        work=layout.block(6),
        status=lanes.status,
        d=layout.d,
    )


def projection_step(problem: Problem, lanes: Lanes) -> Routine:
    """`proximal_step` for an objective of 0."""
    return chain(lambda theta, w: [(problem._space.mirror(lanes.layout), w, theta)])


def _minimizer(subproblem: _Subproblem, problem: Problem, layout: Layout) -> Routine:
    region, kinks = problem._space.region(layout.d), kinks_of(problem.objective._routines, layout.d)
    if kinks is None or region.level is not None:
        subproblem.passes_kinks = kinks is not None
        return projection(subproblem, region, layout)
    extent = subproblem.extent(layout.d)
    breaks, box = Breaks.of(kinks, region.bounds, extent), layout.block(2)
    inner = Bounded(subproblem, Bounds(box[: layout.d], box[layout.d :], move=True), layout)
    inner.inverse = _across_kinks(
        within=inner.inverse,
        gradient=subproblem.gradient(layout),
        **breaks._asdict(),
        count=len(breaks.places),
        centre=extent.centre,
        box=box,
        index=np.zeros(layout.d, np.int64),
        work=layout.block(2),
        d=layout.d,
    )
    return inner.inverse if region.rows is None else on_equalities(inner, region.rows)


def _is_in_dual(psi: Convex, bounds: Bounds | None, layout: Layout) -> bool:
    """Whether the solver finds the new theta itself, but for the multipliers of bounds."""
    return bool(psi.mirror_map and (bounds is None or psi.within(bounds, layout.block())))


def _common_extent(own: Extent, problem: Problem) -> Extent:
    """The box around the potential's domain, narrowed to the objective's."""
    if not problem.objective.domain.conditions:
        return own
    low, high = problem.objective.bounds(len(own.low))
    low, high = np.maximum(low, own.low), np.minimum(high, own.high)
    margin = np.minimum((high - low) / 2, 1)
    is_inside = (low < own.centre) & (own.centre < high)
    return Extent(low, high, np.where(is_inside, own.centre, own.centre.clip(low + margin, high - margin)))


@routine
def _across_kinks(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    within: Routine,
    gradient: Routine,
    places: Floats,
    below: Floats,
    above: Floats,
    count: int,
    centre: Floats,
    box: Floats,
    index: Ints,
    work: Floats,
    d: int,
) -> None:
    """An active set method: minimize in a box between kinks, and cross those beyond which the function still falls."""
    floor, ceiling, beyond, slope = box, at(box, d), work, at(work, d)
    for i in range(d):
        w[i], k = where(w[i] == w[i], w[i], centre[i]), i
        while places[k + d] <= w[i] and above[k + d] < math.inf:
            k += d
        index[i] = k
    # Each round descends, so only rounding could lead back to a box.
    for _ in range(10 + count * d):
        for i in range(d):
            k = index[i]
            floor[i] = where(abs(places[k]) < math.inf, min(above[k], places[k + d]), places[k])
            ceiling[i] = where(abs(places[k + d]) < math.inf, max(below[k + d], floor[i]), places[k + d])
            w[i] = min(max(w[i], floor[i]), ceiling[i])
        call(within, 1, w, theta)
        for i in range(d):
            k = index[i]
            beyond[i] = where((w[i] == floor[i]) & (below[k] > -math.inf), below[k], w[i])
            beyond[i] = where((w[i] == ceiling[i]) & (above[k + d] < math.inf), above[k + d], beyond[i])
        call(gradient, 1, slope, beyond)
        crossings = 0
        for i in range(d):
            side = int(beyond[i] > w[i] and slope[i] < theta[i]) - int(beyond[i] < w[i] and slope[i] > theta[i])
            w[i] = where(w[i] == floor[i], places[index[i]], where(w[i] == ceiling[i], places[index[i] + d], w[i]))
            index[i], crossings = index[i] + side * d, crossings + abs(side)
        if not crossings:
            return


@inlined
def _has_climbed(value: Routine, old: Floats, new: Floats, values: Floats, d: int) -> bool:
    """Whether a step raised F by more than rounding can, which the true minimizer never does."""
    move = 0.0
    for i in range(d):
        move = max(move, abs(new[i] - old[i]))
    if move <= 1e-6 * lane_magnitude(old, 0, d, 1):
        return False
    call(value, 1, values, old)
    call(value, 1, at(values, 1), new)
    return values[1] - values[0] > 1e-9 * abs(values[0]) + 1e-13


@routine
def _step(
    _: int,
    theta: Floats,
    w: Floats,
    step: Floats,
    *,
    minimize: Routine,
    value: Routine | None,
    gradient: Routine,
    product: Routine | None,
    to_dual: Routine,
    mirror: Routine,
    found: Floats,
    is_found: bool,
    weight: Floats,
    calls: Floats,
    tilt: Floats,
    work: Floats,
    status: Ints,
    d: int,
) -> None:
    stepped, image, slope, old = work, at(work, d), at(work, 2 * d), at(work, 3 * d)
    weight[0] = step[0]
    calls[0] += 1.0
    if product:
        # Newton's method judges its residual by the right-hand side, where theta alone can be smaller than
        # the rounding of step * grad F. A linear term on both sides tells it that size, and moves no root.
        call(gradient, 1, slope, w)
        call(product, 1, image, w, w)
        for i in range(d):
            size = abs(slope[i]) + abs(image[i])
            tilt[i] = math.copysign(_TILT * size, theta[i]) if size < math.inf else 0.0
    for i in range(d):
        stepped[i] = theta[i] + step[0] * tilt[i]
    copy(old, w, d)
    call(minimize, 1, w, stepped)
    if count_broken(w, 1, d, 1) or (value and _has_climbed(value, old, w, at(work, 4 * d), d)):
        w[0], status[0] = math.nan, FAILED
        return
    if is_found:
        copy(theta, found, d)
        call(mirror, 1, w, theta)
        return

    # The new theta is both psi's gradient and theta - step * grad F. The first is lost to underflow or at a
    # kink of psi, and the second to a huge step or at a kink of F. So the second serves if it leads to w.
    call(gradient, 1, slope, w)
    for i in range(d):
        stepped[i] = theta[i] - step[0] * slope[i]
    copy(image, w, d)
    call(mirror, 1, image, stepped)
    call(to_dual, 1, theta, w)
    for i in range(d):
        agrees = abs(image[i] - w[i]) <= _ROUNDING * abs(w[i]) + _UNDERFLOW
        if agrees or not abs(theta[i]) < math.inf:
            theta[i] = stepped[i]
        if agrees:
            w[i] = image[i]
    if count_broken(theta, 1, d, 1):
        w[0], status[0] = math.nan, FAILED
