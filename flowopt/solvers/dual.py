"""Minimizing with a mirror map's gradient z as the unknown, for one lane.

The entries of a matrix lose its small eigenvalues to rounding, while those of its logarithm keep them. So the point
is only ever computed from z, and neither a gradient nor a curvature of the mirror map is computed from the point.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowopt.kernels.blocks import Layout, copy, count_broken, dot, fill, lane_magnitude
from flowopt.kernels.chains import chain, copying
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.convex import Convex, Inverted
from flowopt.solvers.functions import Penalized
from flowopt.solvers.search import EPSILON

_ITERATIONS, _STAGES, _LARGEST_RIDGE = 15, 300, 1e40
# The relative size of a step that may be only noise.
_NOISE = 1e-8


class InDual(Inverted):
    """A function with a `mirror_map`. `inverse` leaves z in `image`, and `solve` works there, whatever the point."""

    def __init__(self, function: Convex, d: int, mirror_map: Convex) -> None:
        """The `mirror_map` is the function's own, or that within some bounds. Then z holds their multipliers too."""
        self._function, self._map = function, mirror_map
        self._damping = np.zeros(1)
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
        if not isinstance(self._function, Penalized):
            return self.recording(self._map.inverse(layout))
        primal, rest = self._map.inverse(layout), self._function.beside_map("gradient", layout)
        shared = {"primal": primal, "rest": rest, "d": layout.d, **self._state(self._function)}
        stretch, step = self._map.conjugate_product(layout), self._newton_step(layout)
        return _invert(
            dual=self._map.gradient(layout),
            newton=_newton(stretch=stretch, newton_step=step, work=layout.block(3), **shared),
            centre=self.extent(layout.d).centre,
            work=layout.block(6),
            **shared,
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
        assert isinstance(self._function, Penalized)
        return _newton_step(
            stretch=self._map.conjugate_product(layout),
            rest=self._function.beside_map("product", layout),
            work=layout.block(5),
            d=layout.d,
            **self._state(self._function),
        )

    def _state(self, function: Penalized) -> dict[str, Any]:
        return {"z": self.image, "extra": function.weight_of_map, "damping": self._damping}


@routine
def _blur(_: int, out: Floats, w: Floats, *, stretch: Routine, z: Floats, d: int) -> None:
    """The largest eigenvalue of z spreads its rounding over all of them. Past a limit, that excuses no error."""
    call(stretch, 1, out, z, w)
    size = lane_magnitude(w, 0, d, 1)
    fill(out, min(lane_magnitude(out, 0, d, 1) / size * lane_magnitude(z, 0, d, 1), 1e4 * size), d)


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
    damping: Floats,
    z: Floats,
    work: Floats,
    d: int,
) -> None:
    """The changes of w and then of z that change the gradient by g.

    Conjugate gradients, with the conjugate's Hessian S as the preconditioner. Each direction is kept as q and as S q,
    so S is never inverted.
    """
    residual, scaled, p, q, image = work, at(work, d), at(work, 2 * d), at(work, 3 * d), at(work, 4 * d)
    unit, share = max(lane_magnitude(g, 0, d, 1), 1e-300), 1.0 + extra[0] + damping[0]
    fill(out, 0.0, 2 * d)
    fill(p, 0.0, 2 * d)
    for i in range(d):
        residual[i] = g[i] / unit
    first = previous = math.inf
    for iteration in range(20 * d):
        call(stretch, 1, scaled, z, residual)
        size = dot(residual, scaled, d)
        first = where(iteration == 0, size, first)
        if not size > 1e-24 * first:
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
    rest: Routine,
    newton: Routine,
    extra: Floats,
    damping: Floats,
    z: Floats,
    centre: Floats,
    work: Floats,
    d: int,
) -> None:
    """Solve share * z + rest(w) = theta, in stages if Newton's method cannot at once."""
    residual, trial, point, guess = work, at(work, d), at(work, 2 * d), at(work, 3 * d)
    anchor, target = at(work, 4 * d), at(work, 5 * d)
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
            found = _miss(primal, rest, residual, point, trial, theta, share, d)
            if found < error:
                error = found
                copy(z, trial, d)
                copy(w, point, d)

    # Each stage adds ridge * (z - anchor), and so takes a proximal step from the last stage's answer.
    ridge = 0.0
    copy(anchor, z, d)
    copy(guess, w, d)
    for _ in range(_STAGES if error < math.inf else 0):
        damping[0] = ridge
        for i in range(d):
            target[i] = theta[i] + ridge * anchor[i]
        call(newton, 1, w, target)
        damping[0] = 0.0
        if w[0] != w[0]:
            copy(z, anchor, d)
            copy(w, guess, d)
            ridge = max(30.0 * ridge, 1.0)
        elif ridge == 0.0:
            return
        else:
            copy(anchor, z, d)
            copy(guess, w, d)
            ridge = where(ridge < 0.1, 0.0, ridge / 5.0)
        if ridge > _LARGEST_RIDGE:
            break
    fill(w, math.nan, d)


@routine
def _newton(
    _: int,
    w: Floats,
    theta: Floats,
    *,
    primal: Routine,
    stretch: Routine,
    rest: Routine,
    newton_step: Routine,
    extra: Floats,
    damping: Floats,
    z: Floats,
    work: Floats,
    d: int,
) -> None:
    """Full steps from z, or else NaN. A line search would crawl, since eigenvectors turn along curves."""
    residual, steps, step = work, at(work, d), at(work, 2 * d)
    share, previous, first = 1.0 + extra[0] + damping[0], math.inf, math.inf
    for iteration in range(_ITERATIONS):
        error = _miss(primal, rest, residual, w, z, theta, share, d)
        first = where(iteration == 0, error, first)
        if not (error <= 1e3 * first and error < math.inf):
            break
        if error <= where(damping[0] > 0.0, 1e-3 * first, 0.0):
            return
        # z is known to its own rounding, or to the change in it that the rounding of w stands for.
        call(stretch, 1, step, z, w)
        reach = lane_magnitude(w, 0, d, 1) / lane_magnitude(step, 0, d, 1) * lane_magnitude(w, 0, d, 1)
        call(newton_step, 1, steps, w, residual)
        size = lane_magnitude(step, 0, d, 1) / (lane_magnitude(z, 0, d, 1) + where(reach < math.inf, reach, 0.0))
        # A step that is small beside z may still be large for the point.
        is_near = lane_magnitude(steps, 0, d, 1) <= 100.0 * _NOISE * lane_magnitude(w, 0, d, 1)
        if size <= EPSILON or (is_near and 0.5 * previous < size <= _NOISE):
            return
        previous = size
        for i in range(d):
            z[i] -= step[i]
    fill(w, math.nan, d)
