"""Minimizing a convex function less <theta, w> within bounds on the coordinates."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flowopt.kernels.blocks import Layout, copy, count_broken
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.convex import Convex, Curvature
from flowopt.solvers.kinks import across_kinks
from flowopt.solvers.newton import newton_inverse
from flowopt.solvers.watch import watch


class Bounds(NamedTuple):
    """Two blocks. Each entry is infinite, or else lies where the function has a finite slope."""

    floor: np.ndarray
    ceiling: np.ndarray
    # Whether they change between calls.
    move: bool = False
    # A point (d,) within them and inside the domain, if the domain's own centre may not lead to one.
    start: np.ndarray | None = None


class Bounded:
    """A function within bounds, or without any, bound to one thread.

    Attributes
    ----------
    inverse : routine(w, theta)
        The minimizer. It sets `free` to 0 for the coordinates that a bound holds, and to 1 for the others.
    """

    def __init__(self, function: Convex, bounds: Bounds | None, layout: Layout) -> None:
        self.function, self.layout, self.bounds = function, layout, bounds
        self.free = layout.block()
        self.free[:] = 1
        self.curvature = function if bounds is None else _Free(function, self.free)
        if bounds is None:
            self.inverse = function.inverse(layout)
        else:
            self.inverse = self._clipped(bounds) if function.separable else self._searched(bounds)

    def settled(self, solver: Routine) -> Routine:
        """A `routine(w, theta)` that ends on `inverse`, then the removal of the bounds' multipliers."""
        if self.bounds is None:
            return solver
        gradient, size = self.function.gradient(self.layout), len(self.free)
        return _settled(solver=solver, gradient=gradient, free=self.free, slope=self.layout.block(), size=size)

    def _clipped(self, bounds: Bounds) -> Routine:
        function, layout = self.function, self.layout
        moving = (bounds.floor, bounds.ceiling) if bounds.move else ()
        centre = function.extent(layout.d).centre.repeat(layout.stride)
        shared = {"floor": bounds.floor, "ceiling": bounds.ceiling, "centre": centre, "size": len(centre)}
        return _clip(
            inverse=function.inverse(layout),
            measure=_slopes(gradient=function.gradient(layout), point=layout.block(), **shared),
            changed=watch([*function.varying, *function.shifting, *moving]),
            stale=np.ones(1),
            work=layout.block(4),
            free=self.free,
            stride=layout.stride,
            **shared,
        )

    def _searched(self, bounds: Bounds) -> Routine:
        function, layout = self.function, self.layout
        low, high, centre = function.extent(layout.d)
        extent = low, high, centre if bounds.start is None else bounds.start
        faces = bounds.floor, bounds.ceiling, self.free
        search = newton_inverse(function.gradient(layout), self.curvature.solve(layout), *extent, layout, faces)
        if not function.has_closed_inverse:
            if function.has_coordinate_kinks:
                return across_kinks(search, function.gradient(layout), function.product(layout), *extent, faces)
            return search
        return _unless_within(
            inverse=function.inverse(layout),
            search=search,
            floor=bounds.floor,
            ceiling=bounds.ceiling,
            free=self.free,
            point=layout.block(),
            # A quadratic's search only has to find the faces, which the last answer knows best.
            keeps_guess=function.is_quadratic,
            d=layout.d,
        )


class _Free(Curvature):
    """A curvature on the free coordinates alone. `solve` leaves the others at zero."""

    def __init__(self, whole: Curvature, free: np.ndarray) -> None:
        self._whole, self._free = whole, free

    @property
    def is_quadratic(self) -> bool:
        return self._whole.is_quadratic

    @property
    def varying(self) -> tuple[np.ndarray, ...]:
        return (*self._whole.varying, self._free)

    def product(self, layout: Layout) -> Routine:
        return self._masked(self._whole.product(layout), 1.0)

    def preconditioner(self, layout: Layout) -> Routine | None:
        inner = self._whole.preconditioner(layout)
        return inner and self._masked(inner, 1.0)

    def solve(self, layout: Layout) -> Routine:
        return self._masked(self._whole.solve(layout) if self._whole.separable else super().solve(layout), 0.0)

    def _masked(self, inner: Routine, diagonal: float) -> Routine:
        free = self._free
        return _masked(inner=inner, free=free, diagonal=diagonal, part=np.zeros_like(free), size=len(free))


@routine
def _masked(
    n: int, out: Floats, w: Floats, u: Floats, *, inner: Routine, free: Floats, diagonal: float, part: Floats, size: int
) -> None:
    for k in range(size):
        part[k] = where(free[k] != 0.0, u[k], 0.0)
    call(inner, n, out, w, part)
    for k in range(size):
        out[k] = where(free[k] != 0.0, out[k], diagonal * u[k])


@routine
def _slopes(
    n: int,
    lowest: Floats,
    highest: Floats,
    central: Floats,
    *,
    gradient: Routine,
    floor: Floats,
    ceiling: Floats,
    centre: Floats,
    point: Floats,
    size: int,
) -> None:
    call(gradient, n, central, centre)
    for slope, bound in ((lowest, floor), (highest, ceiling)):
        for k in range(size):
            point[k] = where(abs(bound[k]) < math.inf, bound[k], centre[k])
        call(gradient, n, slope, point)
        for k in range(size):
            slope[k] = where(abs(bound[k]) < math.inf, slope[k], bound[k])


@routine
def _clip(
    n: int,
    w: Floats,
    theta: Floats,
    *,
    inverse: Routine,
    measure: Routine,
    changed: Routine | None,
    stale: Floats,
    floor: Floats,
    ceiling: Floats,
    centre: Floats,
    work: Floats,
    free: Floats,
    size: int,
    stride: int,
) -> None:
    """Clipping is decided on theta, which may lie beyond the range of the gradient."""
    lowest, highest, central, inner = work, at(work, size), at(work, 2 * size), at(work, 3 * size)
    if changed:
        call(changed, n, stale)
    if stale[0]:
        call(measure, stride, lowest, highest, central)
        stale[0] = 0.0
    for k in range(size):
        is_held = (theta[k] <= lowest[k]) | (theta[k] >= highest[k])
        inner[k] = where(is_held, central[k], theta[k])
        w[k] = where(is_held, centre[k], w[k])
        free[k] = where(is_held, 0.0, 1.0)
    call(inverse, n, w, inner)
    for k in range(size):
        x = where((theta[k] <= lowest[k]) | (w[k] < floor[k]), floor[k], w[k])
        w[k] = where((theta[k] >= highest[k]) | (x > ceiling[k]), ceiling[k], x)


@routine
def _unless_within(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    inverse: Routine,
    search: Routine,
    floor: Floats,
    ceiling: Floats,
    free: Floats,
    point: Floats,
    keeps_guess: bool,
    d: int,
) -> None:
    copy(point, w, d)
    call(inverse, 1, point, theta)
    within = 0
    for i in range(d):
        within += (floor[i] <= point[i]) & (point[i] <= ceiling[i])
        free[i] = 1.0
    if within == d or count_broken(w, 1, d, 1) or not (keeps_guess or count_broken(point, 1, d, 1)):
        copy(w, point, d)
    if within < d:
        call(search, 1, w, theta)


@routine
def _settled(
    n: int, w: Floats, theta: Floats, *, solver: Routine, gradient: Routine, free: Floats, slope: Floats, size: int
) -> None:
    call(solver, n, w, theta)
    held = 0
    for k in range(size):
        held += free[k] == 0.0
    if held:
        call(gradient, n, slope, w)
        for k in range(size):
            theta[k] = where((free[k] == 0.0) & (w[k] == w[k]), slope[k], theta[k])
