"""The proximal step of an operator G, which minimizes nothing: the root z of z - theta + step * G(point of z).

That is Robinson's normal map, so the projection takes care of any constraint. For a monotone G it has one root.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics.status import FAILED
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.kernels.blocks import copy, fill, lane_magnitude
from flowopt.kernels.jit import inlined
from flowopt.kernels.matrices import fortran_address, fortran_integers
from flowopt.kernels.pointers import Floats, Ints, at, call, call_address
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.normal_map import continued, newton_root

# Beyond this dimension no Jacobian is factored, so the step must be short enough to contract.
_LARGEST_DENSE = 3000
# Fixed-point iteration gives way to Newton's method once it gains less than this factor in a turn.
_CONTRACTION, _TURNS = 0.3, 300


def resolvent(backward: Routine, operator: Routine, metric: Routine, lanes: Lanes) -> Routine:
    """`routine(theta, w, step)`, for one lane. `backward` is the same for the projection and any kinks alone.

    `metric` is the potential's Hessian-vector product.
    """
    d, ridge, given = lanes.layout.d, np.zeros(1), np.zeros(lanes.layout.d + 2)
    residual = _residual(backward=backward, operator=operator, image=np.zeros(d), given=given, d=d)
    contraction, best, newton = _CONTRACTION if d <= _LARGEST_DENSE else math.inf, np.zeros(2 * d + 1), None
    explicit = _fixed_point(contraction=contraction, given=given, best=best, d=d)
    iterate = newton_root(residual, explicit, ridge, d, _TURNS)
    if d <= _LARGEST_DENSE:
        direction = _newton_direction(
            residual=residual,
            lapack=fortran_address("lapack", "dgesv"),
            # The order, the count of right-hand sides, the status, and the pivots.
            integers=fortran_integers(d, 1, 0, *[0] * d),
            matrix=np.zeros(d * d),
            ridge=ridge,
            given=given,
            work=np.zeros(2 * d),
            d=d,
        )
        newton = continued(newton_root(residual, direction, ridge, d), ridge, d)
    return _step(
        iterate=iterate, newton=newton, backward=backward, metric=metric, given=given, best=best, lanes=lanes, d=d
    )


@routine
def _residual(
    _: int,
    out: Floats,
    z: Floats,
    w: Floats,
    *,
    backward: Routine,
    operator: Routine,
    image: Floats,
    given: Floats,
    d: int,
) -> None:
    """`given` is theta, the step, and the least size by which z is judged."""
    copy(image, z, d)
    call(backward, 1, image, w, at(given, d))
    call(operator, 1, out, w)
    for i in range(d):
        out[i] = z[i] - given[i] + given[d] * out[i]


@inlined
def _relative_size(move: Floats, z: Floats, given: Floats, d: int) -> float:
    return lane_magnitude(move, 0, d, 1) / max(lane_magnitude(z, 0, d, 1), given[d + 1])


@routine
def _fixed_point(
    _: int, out: Floats, z: Floats, w: Floats, r: Floats, *, contraction: float, given: Floats, best: Floats, d: int
) -> None:
    """It keeps in `best` the last z that was a gain, its point, and the size of its residual."""
    size, previous, error = _relative_size(r, z, given, d), out[d], lane_magnitude(r, 0, d, 1)
    if error > contraction * best[2 * d] and previous > 1e-14:
        fill(out, math.nan, d)
    else:
        copy(out, r, d)
        copy(best, z, d)
        copy(at(best, d), w, d)
        best[2 * d] = error
    out[d], out[d + 1] = size, 1e-14


@routine
def _newton_direction(
    _: int,
    out: Floats,
    z: Floats,
    w: Floats,
    r: Floats,
    *,
    residual: Routine,
    lapack: int,
    integers: Ints,
    matrix: Floats,
    ridge: Floats,
    given: Floats,
    work: Floats,
    d: int,
) -> None:
    """The Jacobian comes from differences, since a projection has no derivative in the graph. It only steers."""
    point, here, least = work, at(work, d), 1e-3 * max(lane_magnitude(z, 0, d, 1), given[d + 1])
    copy(point, w, d)
    call(residual, 1, here, z, point)
    for j in range(d):
        column, before = at(matrix, j * d), z[j]
        z[j] += 1e-7 * (abs(z[j]) + least) or 1e-7
        copy(point, w, d)
        call(residual, 1, column, z, point)
        for i in range(d):
            column[i] = (column[i] - here[i]) / (z[j] - before)
        column[j] += ridge[0]
        z[j] = before
    copy(out, r, d)
    call_address(lapack, integers, at(integers, 1), matrix, integers, at(integers, 3), out, integers, at(integers, 2))
    out[d], out[d + 1] = _relative_size(out, z, given, d), 1e-10


@routine
def _step(
    _: int,
    theta: Floats,
    w: Floats,
    step: Floats,
    *,
    iterate: Routine,
    newton: Routine | None,
    backward: Routine,
    metric: Routine,
    given: Floats,
    best: Floats,
    lanes: Lanes,
    d: int,
) -> None:
    # Where theta nears 0, as that of entropy does at 1, the rounding of the point still blurs it.
    call(metric, 1, given, w, w)
    blur = lane_magnitude(given, 0, d, 1)
    given[d], given[d + 1] = step[0], max(lane_magnitude(theta, 0, d, 1), blur if blur < math.inf else 0.0)
    copy(given, theta, d)
    copy(best, theta, d)
    copy(at(best, d), w, d)
    best[2 * d] = math.inf
    call(iterate, 1, theta, w, given)
    if w[0] != w[0] and newton:
        copy(theta, best, d)
        copy(w, at(best, d), d)
        call(newton, 1, theta, w)
    lanes.status[0] = FAILED * (w[0] != w[0])
    if not lanes.status[0]:
        call(backward, 1, theta, w, step)
