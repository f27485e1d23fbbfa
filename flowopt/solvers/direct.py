"""The projections that need no iteration. They work on all lanes at once."""

from __future__ import annotations

import math

import numpy as np

from flowopt.kernels.blocks import LANES, Layout, add_scaled, lane_dots, lane_magnitude
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine


def in_ball(inverse: Routine | None, radius: float, layout: Layout) -> Routine:
    """`routine(w, theta)` in a 2-norm ball, where theta is a multiple of w. With no inverse, `routine(w)`."""
    return _in_ball(inverse=inverse, radius=radius, factor=layout.rows(), **layout._asdict())


def on_hyperplane(solve: Routine, row: np.ndarray, target: float | None, layout: Layout) -> Routine:
    """`routine(u, w)` projects on <row, u> = target in the metric at `w`, or else reduces a gradient."""
    return _on_hyperplane(
        solve=solve,
        row=row.repeat(layout.stride),
        target=target or 0.0,
        is_point=target is not None,
        work=layout.rows(layout.d + 2),
        **layout._asdict(),
    )


@inlined
def _rescale(block: Floats, factor: Floats, n: int, d: int, stride: int) -> None:
    if stride == 1:
        scale = factor[0]
        for i in range(d):
            block[i] *= scale
    else:
        for i in range(d):
            for lane in range(n):
                block[i * LANES + lane] *= factor[lane]


@routine
def _in_ball(
    n: int, w: Floats, theta: Floats, *, inverse: Routine | None, radius: float, factor: Floats, d: int, stride: int
) -> None:
    if inverse:
        call(inverse, n, w, theta)
    lane_dots(factor, w, w, n, d, stride)
    outside, extreme = 0, radius < 1e-140
    for lane in range(n):
        outside += not factor[lane] < radius * radius
        extreme |= factor[lane] == math.inf
    if not outside:
        return
    for lane in range(n):
        factor[lane] = radius / math.sqrt(factor[lane])
    for lane in range(n if extreme else 0):
        if factor[lane] == 0.0 or radius < 1e-140:
            largest, squares = max(lane_magnitude(w, lane, d, stride), radius), 0.0
            for i in range(d):
                squares += (w[i * stride + lane] / largest) ** 2
            factor[lane] = radius / largest / math.sqrt(squares)
    for lane in range(n):
        factor[lane] = where(factor[lane] > 1.0, 1.0, factor[lane])
    _rescale(w, factor, n, d, stride)
    if inverse:
        _rescale(theta, factor, n, d, stride)


@routine
def _on_hyperplane(
    n: int,
    x: Floats,
    w: Floats,
    *,
    solve: Routine,
    row: Floats,
    target: float,
    is_point: bool,
    work: Floats,
    d: int,
    stride: int,
) -> None:
    image, square, excess = work, at(work, d * stride), at(work, (d + 1) * stride)
    call(solve, n, image, w, row)
    lane_dots(square, row, image, n, d, stride)
    # A second pass takes off the rounding that a long step leaves in a point.
    for _ in range(1 + is_point):
        lane_dots(excess, row if is_point else image, x, n, d, stride)
        for lane in range(n):
            excess[lane] = (excess[lane] - target) / square[lane]
        add_scaled(x, -1.0, excess, image if is_point else row, n, d, stride)
