"""The proximal step of an operator G, which minimizes nothing: the root z of z - theta + step * G(point of z).

That is Robinson's normal map, so the projection takes care of any constraint. For a monotone G it has one root.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics.status import FAILED
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.kernels.blocks import copy, lane_magnitude
from flowopt.kernels.matrices import fortran_address, fortran_integers
from flowopt.kernels.pointers import Floats, Ints, at, call, call_address
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.search import EPSILON

# Beyond this dimension no Jacobian is factored, so the step must be short enough to contract.
_LARGEST_DENSE = 3000
_ITERATIONS, _STAGES = 80, 300


def resolvent(backward: Routine, operator: Routine, lanes: Lanes) -> Routine:
    """`routine(theta, w, step)`, for one lane. `backward` is the same for the projection and any kinks alone."""
    d = lanes.layout.d
    order = d * (d <= _LARGEST_DENSE)
    origin = np.zeros(d + 1)
    residual = _residual(backward=backward, operator=operator, image=np.zeros(d), origin=origin, d=d)
    root = _root(
        residual=residual,
        lapack=fortran_address("lapack", "dgesv"),
        # The order, the count of right-hand sides, the status, and the pivots.
        integers=fortran_integers(d, 1, 0, *[0] * order),
        matrix=np.zeros(order * order),
        origin=origin,
        work=np.zeros(3 * d),
        order=order,
        d=d,
    )
    return _continuation(root=root, backward=backward, origin=origin, work=np.zeros(3 * d), status=lanes.status, d=d)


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
    origin: Floats,
    d: int,
) -> None:
    """`origin` is theta, and then the step."""
    copy(image, z, d)
    call(backward, 1, image, w, at(origin, d))
    call(operator, 1, out, w)
    for i in range(d):
        out[i] = z[i] - origin[i] + origin[d] * out[i]


@routine
def _root(
    _: int,
    z: Floats,
    w: Floats,
    *,
    residual: Routine,
    lapack: int,
    integers: Ints,
    matrix: Floats,
    origin: Floats,
    work: Floats,
    order: int,
    d: int,
) -> None:
    """Fixed-point iteration for as long as that contracts, and then Newton's method. `z` is NaN if neither does."""
    move, before, moved = work, at(work, d), at(work, 2 * d)
    last, uses_newton, setbacks = math.inf, False, 0
    for iteration in range(_ITERATIONS):
        call(residual, 1, move, z, w)
        is_slow = not lane_magnitude(move, 0, d, 1) <= 0.3 * last and last > 1e-14 * lane_magnitude(z, 0, d, 1)
        if is_slow and order and not uses_newton:
            copy(z, before, d * (iteration > 0))
            copy(w, moved, d * (iteration > 0))
            last, uses_newton = math.inf, True
            continue
        copy(before, z, d)
        for j in range(d * uses_newton):
            # Differences, since a projection has no derivative in the graph. They only steer the iteration.
            z[j] += 1e-7 * (abs(z[j]) + 1e-3 * lane_magnitude(before, 0, d, 1)) or 1e-7
            copy(moved, w, d)
            call(residual, 1, at(matrix, j * d), z, moved)
            for i in range(d):
                matrix[j * d + i] = (matrix[j * d + i] - move[i]) / (z[j] - before[j])
            z[j] = before[j]
        if uses_newton:
            call_address(
                lapack, integers, at(integers, 1), matrix, integers, at(integers, 3), move, integers, at(integers, 2)
            )
        copy(moved, w, d)
        size, scale = lane_magnitude(move, 0, d, 1), max(lane_magnitude(z, 0, d, 1), lane_magnitude(origin, 0, d, 1))
        for i in range(d):
            z[i] -= move[i]
        if size <= 2 * EPSILON * scale < math.inf or last <= size <= 1e-10 * scale < math.inf:
            return
        setbacks += not size < last
        if setbacks > 3:
            break
        last = size
    z[0] = math.nan


@routine
def _continuation(
    _: int,
    theta: Floats,
    w: Floats,
    step: Floats,
    *,
    root: Routine,
    backward: Routine,
    origin: Floats,
    work: Floats,
    status: Ints,
    d: int,
) -> None:
    """If the root for the whole step is not found, those for shorter ones lead to it."""
    z, known, point = work, at(work, d), at(work, 2 * d)
    copy(origin, theta, d)
    copy(known, theta, d)
    reached, stride = 0.0, step[0]
    for _ in range(_STAGES):
        origin[d] = min(reached + stride, step[0])
        copy(z, known, d)
        copy(point, w, d)
        call(root, 1, z, point)
        if z[0] != z[0]:
            stride = (origin[d] - reached) / 8
            continue
        copy(known, z, d)
        copy(w, point, d)
        reached, stride = origin[d], 3 * stride
        if reached == step[0]:
            copy(theta, z, d)
            status[0] = 0
            call(backward, 1, theta, w, step)
            return
    w[0], status[0] = math.nan, FAILED
