"""Minimizing with a mirror map's gradient z as the unknown, for one lane.

The entries of a matrix lose its small eigenvalues to rounding, while those of its logarithm keep them. So the point
is only ever computed from z, and neither a gradient nor a curvature of the mirror map is computed from the point.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import Layout, copy, count_broken, dot, fill, lane_magnitude
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.convex import Convex, Extent
from flowopt.solvers.functions import Penalized
from flowopt.solvers.search import EPSILON

_ITERATIONS = 1000
# The relative size of a step that may be only noise.
_NOISE = 1e-8


class InDual(Convex):
    """A function with a `mirror_map`. `inverse` leaves z in `image`, and `solve` works there, whatever the point."""

    def __init__(self, function: Convex, d: int, mirror_map: Convex) -> None:
        """The `mirror_map` is the function's own, or that within some bounds. Then z holds their multipliers too."""
        self._function, self._map = function, mirror_map
        self.image = function.image(d) if isinstance(function, Penalized) else np.zeros(d)

    @property
    def varying(self) -> tuple[np.ndarray, ...]:
        return (*self._function.varying, self.image)

    def extent(self, d: int) -> Extent:
        return self._function.extent(d)

    def gradient(self, layout: Layout) -> Routine:
        return self._function.gradient(layout)

    def product(self, layout: Layout) -> Routine:
        return self._function.product(layout)

    def solve(self, layout: Layout) -> Routine:
        if not isinstance(self._function, Penalized):
            return _at_image(inner=self._map.conjugate_product(layout), image=self.image)
        return _first_half(inner=self._newton_step(layout), both=layout.block(2), d=layout.d)

    def inverse(self, layout: Layout) -> Routine:
        if not isinstance(self._function, Penalized):
            return self.recording(self._map.inverse(layout))
        return _invert(
            primal=self._map.inverse(layout),
            dual=self._map.gradient(layout),
            stretch=self._map.conjugate_product(layout),
            rest=self._function.beside_map("gradient", layout),
            newton_step=self._newton_step(layout),
            extra=self._function.weight_of_map,
            z=self.image,
            centre=self.extent(layout.d).centre,
            work=layout.block(7),
            d=layout.d,
        )

    def recording(self, mirror: Routine) -> Routine:
        """`mirror(w, z)`, after which z is the `image`."""
        return _recording(mirror=mirror, image=self.image, d=len(self.image))

    def gradient_of_map(self) -> Routine:
        """`routine(out, w)`: the `image`."""
        return _recalled(image=self.image, d=len(self.image))

    def _newton_step(self, layout: Layout) -> Routine:
        assert isinstance(self._function, Penalized)
        return _newton_step(
            stretch=self._map.conjugate_product(layout),
            rest=self._function.beside_map("product", layout),
            extra=self._function.weight_of_map,
            z=self.image,
            work=layout.block(5),
            d=layout.d,
        )


@routine
def _recording(n: int, w: Floats, z: Floats, *, mirror: Routine, image: Floats, d: int) -> None:
    call(mirror, n, w, z)
    copy(image, z, d)


@routine
def _recalled(_: int, out: Floats, *, image: Floats, d: int) -> None:
    copy(out, image, d)


@routine
def _at_image(n: int, out: Floats, _: Floats, u: Floats, *, inner: Routine, image: Floats) -> None:
    call(inner, n, out, image, u)


@routine
def _first_half(n: int, out: Floats, w: Floats, g: Floats, *, inner: Routine, both: Floats, d: int) -> None:
    call(inner, n, both, w, g)
    copy(out, both, d)


@routine
def _newton_step(
    _: int,
    out: Floats,
    w: Floats,
    g: Floats,
    *,
    stretch: Routine,
    rest: Routine,
    extra: Floats,
    z: Floats,
    work: Floats,
    d: int,
) -> None:
    """The changes of w and then of z that change the gradient by g.

    Conjugate gradients, with the conjugate's Hessian S as the preconditioner. Each direction is kept as q and as S q,
    so S is never inverted.
    """
    residual, scaled, p, q, image = work, at(work, d), at(work, 2 * d), at(work, 3 * d), at(work, 4 * d)
    unit, share = max(lane_magnitude(g, 0, d, 1), 1e-300), 1.0 + extra[0]
    fill(out, 0.0, 2 * d)
    fill(p, 0.0, 2 * d)
    for i in range(d):
        residual[i] = g[i] / unit
    first = previous = math.inf
    for iteration in range(20 * d):
        call(stretch, 1, scaled, z, residual)
        size = dot(residual, scaled, d)
        first = where(iteration == 0, size, first)
        if not size > 1e-30 * first:
            break
        for i in range(d):
            p[i] = scaled[i] + size / previous * p[i]
            q[i] = residual[i] + size / previous * q[i]
        call(rest, 1, image, w, p)
        for i in range(d):
            # Infinite curvature, as of a p-norm at 0, is left to the line search.
            image[i] = share * q[i] + where(abs(image[i]) < math.inf, image[i], 0.0)
        length = size / dot(p, image, d)
        if not 0.0 < length < math.inf:
            break
        for i in range(d):
            out[i] += length * p[i] * unit
            out[d + i] += length * q[i] * unit
            residual[i] -= length * image[i]
        previous = size
    # What is left moves z alone.
    for i in range(d):
        out[d + i] += residual[i] * unit / share


@inlined
def _miss(
    primal: Routine, rest: Routine, residual: Floats, w: Floats, z: Floats, theta: Floats, share: float, d: int
) -> float:
    """The length of the residual at z, or infinity. It sets that, and the point."""
    call(primal, 1, w, z)
    call(rest, 1, residual, w)
    length = 0.0
    for i in range(d):
        residual[i] += share * z[i] - theta[i]
        length = math.hypot(length, residual[i])
    return where((count_broken(w, 1, d, 1) > 0) | (length != length), math.inf, length)


@routine
def _invert(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    primal: Routine,
    dual: Routine,
    stretch: Routine,
    rest: Routine,
    newton_step: Routine,
    extra: Floats,
    z: Floats,
    centre: Floats,
    work: Floats,
    d: int,
) -> None:
    """A damped Newton method on share * z + rest(w) = theta."""
    residual, trial, point, guess = work, at(work, d), at(work, 2 * d), at(work, 3 * d)
    after, steps, step = at(work, 4 * d), at(work, 5 * d), at(work, 6 * d)
    share, error = 1.0 + extra[0], math.inf
    copy(guess, w, d)
    # It starts from the best of a guess and the centre, each as it is and after an explicit step.
    for start in (guess, centre):
        for is_stepped in (True, False):
            if is_stepped:
                call(rest, 1, trial, start)
                for i in range(d):
                    trial[i] = (theta[i] - trial[i]) / share
            else:
                call(dual, 1, trial, start)
            copy(point, start, d)
            found = _miss(primal, rest, after, point, trial, theta, share, d)
            if found < error:
                error = found
                copy(z, trial, d)
                copy(w, point, d)
                copy(residual, after, d)

    previous = math.inf
    for _ in range(_ITERATIONS if error < math.inf else 0):
        if error == 0.0:
            return
        # z is known to its own rounding, or to the change in it that the rounding of w stands for.
        call(stretch, 1, after, z, w)
        reach = lane_magnitude(w, 0, d, 1) / lane_magnitude(after, 0, d, 1) * lane_magnitude(w, 0, d, 1)
        call(newton_step, 1, steps, w, residual)
        size = lane_magnitude(step, 0, d, 1) / (lane_magnitude(z, 0, d, 1) + where(reach < math.inf, reach, 0.0))
        if size <= EPSILON or 0.5 * previous < size <= _NOISE:
            return
        previous, length, found = size, 1.0, math.inf
        while length * size > EPSILON and size < math.inf:
            for i in range(d):
                trial[i] = z[i] - length * step[i]
            copy(point, w, d)
            found = _miss(primal, rest, after, point, trial, theta, share, d)
            if found < (1.0 - 0.1 * length) * error or (size <= _NOISE and found < math.inf):
                break
            length, found = length / 2, math.inf
        if found == math.inf:
            break
        error = found
        copy(z, trial, d)
        copy(w, point, d)
        copy(residual, after, d)
    fill(w, math.nan, d)
