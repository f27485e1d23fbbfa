"""Minimizing a convex function less <theta, w> within bounds on the coordinates."""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import Layout, copy, count_broken
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.convex import Bounds, Convex, Curvature, Inverted, solve_at_inverse
from flowopt.solvers.dual import InDual
from flowopt.solvers.linear import watch
from flowopt.solvers.newton import SearchBox


class Bounded:
    """A function within bounds, or without any, bound to one thread.

    Attributes
    ----------
    inverse : routine(w, theta)
        The minimizer. It sets `free` to 0 on the active set, where a bound holds a coordinate, and to 1 elsewhere.
    """

    def __init__(self, function: Convex, bounds: Bounds | None, layout: Layout, free: np.ndarray | None = None) -> None:
        self.free = layout.block() if free is None else free
        self.free[:] = 1
        mirror_map = function.mirror_map
        if mirror_map and bounds:
            mirror_map = None if bounds.move else mirror_map.within(bounds, self.free)
        if mirror_map:
            function = InDual(function, layout.d, mirror_map)
        self.function, self.layout, self.bounds = function, layout, bounds
        self.curvature = function if bounds is None or mirror_map else Restricted(function, self.free)
        if bounds is None or mirror_map:
            self.inverse = function.inverse(layout)
        else:
            self.inverse = self._clipped(bounds) if function.separable else self._searched(bounds)

    def less_multipliers(self, solver: Routine) -> Routine:
        """A `routine(w, theta)` that ends on `inverse`, then the removal of the bounds' multipliers."""
        if self.bounds is None:
            return solver
        gradient, slope = self.function.gradient(self.layout), self.layout.block()
        return _less_multipliers(solver=solver, gradient=gradient, free=self.free, slope=slope, size=len(slope))

    def _clipped(self, bounds: Bounds) -> Routine:
        function, layout = self.function, self.layout
        moving = (bounds.floor, bounds.ceiling) if bounds.move else ()
        return _clip(
            inverse=function.inverse(layout),
            gradient=function.gradient(layout),
            changed=watch([*function.varying, *function.shifting, *moving]),
            stale=np.ones(1),
            floor=bounds.floor,
            ceiling=bounds.ceiling,
            centre=function.extent(layout.d).centre.repeat(layout.stride),
            work=layout.block(4),
            free=self.free,
            **layout._asdict(),
        )

    def _searched(self, bounds: Bounds) -> Routine:
        function, layout = self.function, self.layout
        low, high, centre = function.extent(layout.d)
        box = SearchBox(low, high, centre if bounds.start is None else bounds.start, *bounds[:2], self.free)
        search = function.coupled_inverse(self.curvature.solve(layout), layout, box)
        if not function.has_closed_inverse:
            return search
        # A quadratic's search only has to find the active set, which the last answer knows best.
        keeps_guess, inverse, point = function.is_quadratic, function.inverse(layout), layout.block()
        return _unless_within(inverse=inverse, search=search, point=point, keeps_guess=keeps_guess, box=box, d=layout.d)


class WithinBounds(Inverted):
    """A function that is infinite beyond some bounds. Its `inverse` sets `free`."""

    def __init__(self, function: Convex, bounds: Bounds, free: np.ndarray) -> None:
        self._function, self._bounds, self._free = function, bounds, free

    def inverse(self, layout: Layout) -> Routine:
        return Bounded(self._function, self._bounds, layout, self._free).inverse

    def conjugate_product(self, layout: Layout) -> Routine:
        own = Bounded(self._function, self._bounds, layout)
        return solve_at_inverse(own.inverse, own.curvature.solve(layout), layout)


class Restricted(Curvature):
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
def _clip(
    n: int,
    w: Floats,
    theta: Floats,
    *,
    inverse: Routine,
    gradient: Routine,
    changed: Routine | None,
    stale: Floats,
    floor: Floats,
    ceiling: Floats,
    centre: Floats,
    work: Floats,
    free: Floats,
    d: int,
    stride: int,
) -> None:
    """Clipping is decided on theta, which may lie beyond the range of the gradient."""
    size = d * stride
    lowest, highest, central, inner = work, at(work, size), at(work, 2 * size), at(work, 3 * size)
    if changed:
        call(changed, n, stale)
    if stale[0]:
        call(gradient, stride, central, centre)
        for slope, bound in ((lowest, floor), (highest, ceiling)):
            for k in range(size):
                inner[k] = where(abs(bound[k]) < math.inf, bound[k], centre[k])
            call(gradient, stride, slope, inner)
            for k in range(size):
                slope[k] = where(abs(bound[k]) < math.inf, slope[k], bound[k])
        stale[0] = 0.0
    for k in range(size):
        is_active = (theta[k] <= lowest[k]) | (theta[k] >= highest[k])
        inner[k] = where(is_active, central[k], theta[k])
        w[k] = where(is_active, centre[k], w[k])
        free[k] = where(is_active, 0.0, 1.0)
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
    box: SearchBox,
    point: Floats,
    keeps_guess: bool,
    d: int,
) -> None:
    copy(point, w, d)
    call(inverse, 1, point, theta)
    within = 0
    for i in range(d):
        within += (box.floor[i] <= point[i]) & (point[i] <= box.ceiling[i])
        box.free[i] = 1.0
    if within == d or count_broken(w, 1, d, 1) or not (keeps_guess or count_broken(point, 1, d, 1)):
        copy(w, point, d)
    if within < d:
        call(search, 1, w, theta)


@routine
def _less_multipliers(
    n: int, w: Floats, theta: Floats, *, solver: Routine, gradient: Routine, free: Floats, slope: Floats, size: int
) -> None:
    call(solver, n, w, theta)
    active = 0
    for k in range(size):
        active += free[k] == 0.0
    if active:
        call(gradient, n, slope, w)
        for k in range(size):
            theta[k] = where((free[k] == 0.0) & (w[k] == w[k]), slope[k], theta[k])
