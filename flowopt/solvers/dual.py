"""Minimizing with a mirror map's gradient z as the unknown, for one lane.

The entries of a matrix lose its small eigenvalues to rounding, while those of its logarithm keep them. So the point
is only ever computed from z, and neither a gradient nor a curvature of the mirror map is computed from the point.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import Layout, copy, fill, lane_magnitude
from flowopt.kernels.chains import chain, copying
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.convex import Convex, Inverted
from flowopt.solvers.functions import Penalized
from flowopt.solvers.linear import iterate_conjugate_gradients
from flowopt.solvers.normal_map import continued, newton_root, residual_norm

# The relative size of a step that may be only noise.
_NOISE = 1e-8


class InDual(Inverted):
    """A function with a `mirror_map`. `inverse` leaves z in `image`, and `solve` works there, whatever the point."""

    def __init__(self, function: Convex, d: int, mirror_map: Convex) -> None:
        """The `mirror_map` is the function's own, or that within some bounds. Then z holds their multipliers too."""
        self._function, self._map = function, mirror_map
        self._ridge = np.zeros(1)
        self.image = function.image(d) if isinstance(function, Penalized) else np.zeros(d)

    @property
    def varying(self) -> tuple[np.ndarray, ...]:
        return (*self._function.varying, self.image)

    def solve(self, layout: Layout) -> Routine:
        if not isinstance(self._function, Penalized):
            return chain(lambda out, _, u: [(self._map.conjugate_product(layout), out, self.image, u)])
        both = layout.block(2)
        return chain(lambda out, w, g: [(self._newton_step(layout), both, w, g), (copying(layout.d), out, both)])

    def inverse(self, layout: Layout) -> Routine:
        function, d = self._function, layout.d
        if not isinstance(function, Penalized):
            return self.recording(self._map.inverse(layout))
        rest, theta, extra = function.beside_map("gradient", layout), layout.block(), function.weight_of_map
        residual = _residual(primal=self._map.inverse(layout), rest=rest, theta=theta, extra=extra, d=d)
        direction = _direction(
            stretch=self._map.conjugate_product(layout), solve=self._newton_step(layout), both=layout.block(2), d=d
        )
        return _invert(
            root=continued(newton_root(residual, direction, self._ridge, d), self._ridge, d),
            residual=residual,
            dual=self._map.gradient(layout),
            rest=rest,
            target=theta,
            extra=extra,
            z=self.image,
            centre=self.extent(d).centre,
            work=layout.block(4),
            d=d,
        )

    def blur(self, layout: Layout) -> Routine:
        """`routine(out, w)`: how far the rounding of z moves the point, in units of rounding."""
        return _blur(stretch=self._map.conjugate_product(layout), z=self.image, d=layout.d)

    def recording(self, mirror: Routine) -> Routine:
        """`mirror(w, z)`, after which z is the `image`."""
        return chain(lambda w, z: [(mirror, w, z), (copying(len(self.image)), self.image, z)])

    def gradient_of_map(self) -> Routine:
        """`routine(out, w)`: the `image`."""
        return chain(lambda out: [(copying(len(self.image)), out, self.image)])

    def _newton_step(self, layout: Layout) -> Routine:
        """`routine(out, w, g)`: the changes of w and then of z that change the gradient by g.

        The conjugate's Hessian S is the preconditioner. Each direction is kept as S q and as q, so S is never inverted.
        """
        assert isinstance(self._function, Penalized)
        d, stretch = layout.d, self._map.conjugate_product(layout)
        shared = {"extra": self._function.weight_of_map, "ridge": self._ridge, "d": d}
        return _newton_step(
            product=_product(rest=self._function.beside_map("product", layout), **shared),
            precondition=chain(lambda out, _, q: [(stretch, out, self.image, q), (copying(d), out[d:], q)]),
            work=layout.block(6),
            **shared,
        )


@routine
def _blur(_: int, out: Floats, w: Floats, *, stretch: Routine, z: Floats, d: int) -> None:
    """The largest eigenvalue of z spreads its rounding over all of them. Past a limit, that excuses no error."""
    call(stretch, 1, out, z, w)
    size = lane_magnitude(w, 0, d, 1)
    fill(out, min(lane_magnitude(out, 0, d, 1) / size * lane_magnitude(z, 0, d, 1), 1e4 * size), d)


@routine
def _product(_: int, out: Floats, w: Floats, u: Floats, *, rest: Routine, extra: Floats, ridge: Floats, d: int) -> None:
    call(rest, 1, out, w, u)
    for i in range(d):
        # Infinite curvature, as of a p-norm at 0, is left to the continuation.
        out[i] = (1.0 + extra[0] + ridge[0]) * u[d + i] + where(abs(out[i]) < math.inf, out[i], 0.0)


@routine
def _newton_step(
    _: int,
    out: Floats,
    w: Floats,
    g: Floats,
    *,
    product: Routine,
    precondition: Routine,
    extra: Floats,
    ridge: Floats,
    work: Floats,
    d: int,
) -> None:
    iterate_conjugate_gradients(product, precondition, out, w, g, work, d, 2 * d)
    # What is left moves z alone.
    for i in range(d):
        out[d + i] += work[i] / (1.0 + extra[0] + ridge[0])


@routine
def _direction(
    _: int, out: Floats, z: Floats, w: Floats, r: Floats, *, stretch: Routine, solve: Routine, both: Floats, d: int
) -> None:
    # z is known to its own rounding, or to the change in it that the rounding of w stands for.
    call(stretch, 1, out, z, w)
    size = lane_magnitude(w, 0, d, 1)
    reach = size / lane_magnitude(out, 0, d, 1) * size
    call(solve, 1, both, w, r)
    copy(out, at(both, d), d)
    out[d] = lane_magnitude(out, 0, d, 1) / (lane_magnitude(z, 0, d, 1) + where(reach < math.inf, reach, 0.0))
    # A step that is small beside z may still be large for the point.
    out[d + 1] = _NOISE * (lane_magnitude(both, 0, d, 1) <= 100.0 * _NOISE * size)


@routine
def _residual(
    _: int, out: Floats, z: Floats, w: Floats, *, primal: Routine, rest: Routine, theta: Floats, extra: Floats, d: int
) -> None:
    call(primal, 1, w, z)
    call(rest, 1, out, w)
    for i in range(d):
        out[i] += (1.0 + extra[0]) * z[i] - theta[i]


@routine
def _invert(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    root: Routine,
    residual: Routine,
    dual: Routine,
    rest: Routine,
    target: Floats,
    extra: Floats,
    z: Floats,
    centre: Floats,
    work: Floats,
    d: int,
) -> None:
    """It starts from the best of a guess and the centre, each as it is and after an explicit step."""
    r, trial, point, guess, least = work, at(work, d), at(work, 2 * d), at(work, 3 * d), math.inf
    copy(target, theta, d)
    copy(guess, w, d)
    for start in (guess, centre):
        for is_stepped in (True, False):
            gradient = rest if is_stepped else dual
            call(gradient, 1, trial, start)
            for i in range(d * is_stepped):
                trial[i] = (theta[i] - trial[i]) / (1.0 + extra[0])
            copy(point, start, d)
            call(residual, 1, r, trial, point)
            error = residual_norm(r, point, d)
            if error < least:
                least = error
                copy(z, trial, d)
                copy(w, point, d)
    if least < math.inf:
        call(root, 1, z, w)
    else:
        fill(w, math.nan, d)
