"""Bounds and kinks as `Faces`. Each run is in a box, which is flat along the coordinates that it holds.

Where the faces are fixed in the state too, as under a diagonal metric, they are found there, and else in the point.
"""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np

from flowopt.arrays import generic_signs
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout, copy, lane_maxima
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.model.faces import Faces
from flowopt.model.kinks import Breaks, Kinks
from flowopt.model.routines import PotentialRoutines
from flowopt.model.space import Space
from flowopt.solvers import cone
from flowopt.solvers.convex import Bounds
from flowopt.solvers.projection import Region, metric_projection, projection
from flowopt.solvers.search import EPSILON

# The blocks of a box: its ends in the state and in the point, and the points nearest to those within it.
# For a held coordinate the ends are the same, and the last two lie on either side, or at infinity behind a bound.
_LOW, _HIGH, _FLOOR, _CEILING, _FIRST, _LAST = range(6)


def box_faces(
    space: Space,
    kinks: Kinks | None,
    force: Routine,
    part: Layout,
    layout: Layout,
    is_on_level: np.ndarray,
    *,
    is_dual: bool,
) -> Faces:
    """`part` is the point's share of the `layout`. Lanes need a diagonal metric, and disjoint equalities.

    They feel a smooth inequality while the row `is_on_level` says so, but leave its multiplier and its events to it.
    """
    routines, (d, stride), is_diagonal = space.geometry._routines, part, space.is_diagonal
    (rows, bounds, level), extent, box, free = space.region(d), routines.extent(d), part.block(6), part.block()
    breaks, solve, size = Breaks.of(kinks, bounds, extent), routines.solve(part), d * stride
    levels, centre = breaks.places, extent.centre
    if is_dual and (is_diagonal or not rows) and (images := _images(space, levels, centre)) is not None:
        levels, centre, is_diagonal = images[:-1], images[-1], True
    in_point = is_dual and not is_diagonal
    ends = part.block(2) if in_point else box[_FLOOR * size : _FIRST * size]
    project: Any = projection if is_dual else metric_projection
    within, is_tangled = (
        Region(rows, Bounds(ends[:size], ends[size:], move=True), level),
        bool(rows and not rows.disjoint),
    )
    is_direct = is_diagonal and not (is_tangled or level)
    shape = {"box": box, "reached": part.block(), "size": size, "whole": layout.d * stride}
    place = view = _place(
        to_point=cast(PotentialRoutines, routines).inverse(part) if is_dual else routines.interior(part),
        project=None if is_direct or not (rows or level or is_dual) else project(routines, within, part),
        is_dual=is_dual,
        in_point=in_point,
        ends=ends,
        centre=centre.repeat(stride),
        is_separable=routines.separable,
        inner=part.block(),
        **shape,
    )
    if rows and is_direct:
        view = cone.onto_rows(place, solve, rows, box, part, is_dual=is_dual)
    drag = part.block()
    multipliers = (
        rows and cone.multipliers(routines, rows, part) if is_diagonal else cone.coupled(routines, rows, free, drag)
    )
    slacks = _slacks(
        place=place,
        force=force,
        multipliers=cone.on_level(routines, level.measure.gradient(part), is_on_level, d) if level else multipliers,
        solve=None if is_dual else solve,
        has_kinks=kinks is not None,
        may_be_degenerate=is_tangled,
        forces=part.block(3),
        work=layout.block(2),
        **shape,
    )
    update = _update(
        place=place if in_point else None,
        slacks=slacks,
        table=np.array([levels, *breaks]),
        count=len(levels),
        box=box,
        free=free,
        spread=8 * EPSILON * bool(rows or level or in_point),
        work=part.rows(d + 1),
        **part._asdict(),
    )
    convert = solve if in_point else routines.product(part) if is_dual else None
    return Faces(
        view,
        place,
        _beside(force=force, point=layout.block(), box=box, size=size, whole=shape["whole"]) if kinks else force,
        _reduce(multipliers=multipliers, free=free, forces=part.block(3), drag=drag, size=size),
        update,
        slacks,
        _allowance(convert=convert, most=1.0 if in_point else 1e3, box=box, **part._asdict()),
        2 * d,
        free if is_diagonal and not rows else None,
    )


def _images(space: Space, places: np.ndarray, centre: np.ndarray) -> np.ndarray | None:
    """Theta at some places (any, d) and at the centre, unless it depends there on the other coordinates.

    That of a p-norm does not at 0.
    """
    d, is_finite = len(centre), np.isfinite(points := np.vstack([places, centre]))
    # Of any two coordinates, each is at its place in some probe while the other is not.
    digits = np.arange(d) >> np.arange(0 if space.is_diagonal else d.bit_length())[:, None] & 1
    is_placed = np.vstack([np.ones(d), digits, 1 - digits]).astype(bool)[:, None] & is_finite
    probes = np.where(is_placed, points, centre + 1e-3 * generic_signs(d) * (not space.is_diagonal))
    images = apply(cast(PotentialRoutines, space.geometry._routines).gradient, Layout(d), d, probes.reshape(-1, d))
    images = images.reshape(probes.shape)
    return np.where(is_finite, images[0], points) if (images == images[0])[1:, :-1][is_placed[1:, :-1]].all() else None


@routine
def _place(
    n: int,
    w: Floats,
    state: Floats,
    *,
    to_point: Routine | None,
    project: Routine | None,
    is_dual: bool,
    in_point: bool,
    ends: Floats,
    centre: Floats,
    is_separable: bool,
    inner: Floats,
    box: Floats,
    reached: Floats,
    size: int,
    whole: int,
) -> None:
    """`reached` is where the state had come to, in the terms of the box's first two blocks."""
    low, high, floor, ceiling = box, at(box, _HIGH * size), at(box, _FLOOR * size), at(box, _CEILING * size)
    copy(at(w, size), at(state, size), whole - size)
    copy(reached, state, size)
    if project and is_dual:
        for k in range(size * in_point):
            is_held = low[k] == high[k]
            ends[k], ends[size + k] = where(is_held, floor[k], -math.inf), where(is_held, ceiling[k], math.inf)
        call(project, n, w, state)
        for k in range(size * in_point):
            reached[k], w[k] = w[k], where(w[k] < floor[k], floor[k], where(w[k] > ceiling[k], ceiling[k], w[k]))
        return
    for k in range(size):
        x = state[k]
        inner[k] = where(x < low[k], low[k], where(x > high[k], high[k], x))
    if project:
        call(project, n, state, inner)
    else:
        copy(state, inner, size)
    if not is_dual:
        copy(w, state, size)
        if to_point:
            call(to_point, n, w, state)
        return
    # A face may be an edge of the domain, where rounding would leave the gradient's range.
    for k in range(size):
        inner[k] = where(((state[k] == low[k]) | (state[k] == high[k])) & is_separable, centre[k], state[k])
    call(to_point, n, w, inner)
    for k in range(size):
        x = where((state[k] == low[k]) | (w[k] < floor[k]), floor[k], w[k])
        w[k] = where((state[k] == high[k]) | (x > ceiling[k]), ceiling[k], x)


@routine
def _beside(
    n: int, g: Floats, w: Floats, state: Floats, *, force: Routine, point: Floats, box: Floats, size: int, whole: int
) -> None:
    copy(point, w, whole)
    for k in range(size):
        first, last = box[_FIRST * size + k], box[_LAST * size + k]
        point[k] = where(w[k] < first, first, where(w[k] > last, last, w[k]))
    call(force, n, g, point, state)


@routine
def _reduce(
    n: int, g: Floats, w: Floats, *, multipliers: Routine | None, free: Floats, forces: Floats, drag: Floats, size: int
) -> None:
    down, up, shift = forces, at(forces, size), at(forces, 2 * size)
    if multipliers:
        for k in range(size):
            down[k], up[k] = where(free[k] != 0.0, g[k], -math.inf), where(free[k] != 0.0, g[k], math.inf)
        call(multipliers, n, shift, w, down, up)
    for k in range(size):
        g[k] = where((free[k] != 0.0) | (w[k] != w[k]), g[k] - shift[k], drag[k])


@routine
def _slacks(
    n: int,
    out: Floats,
    state: Floats,
    w: Floats,
    *,
    place: Routine,
    force: Routine,
    multipliers: Routine | None,
    solve: Routine | None,
    has_kinks: bool,
    may_be_degenerate: bool,
    forces: Floats,
    work: Floats,
    box: Floats,
    reached: Floats,
    size: int,
    whole: int,
) -> None:
    """Downward and upward: the room of a free coordinate, and how hard a held one is pushed back."""
    low, high, first, last = box, at(box, _HIGH * size), at(box, _FIRST * size), at(box, _LAST * size)
    down, up, shift, point, g = forces, at(forces, size), at(forces, 2 * size), work, at(work, whole)
    call(place, n, w, state)
    copy(point, w, whole)
    for side in range(2):
        near, far = (last, first) if side else (first, last)
        if has_kinks or not side:
            for k in range(size):
                # Behind a bound there is nothing to look at.
                beside = where(abs(near[k]) < math.inf, near[k], where(abs(far[k]) < math.inf, far[k], w[k]))
                inside = where(w[k] < first[k], first[k], where(w[k] > last[k], last[k], w[k]))
                point[k] = where(low[k] == high[k], beside, inside)
            call(force, n, g, point, state)
        for k in range(size):
            is_bound = abs(near[k]) == math.inf
            # A free coordinate has one force, even if it depends on the side of another's kink.
            forces[side * size + k] = where(
                low[k] == high[k], where(is_bound, near[k], g[k]), down[k] if side else g[k]
            )
    for k in range(size):
        # A ridge holds a point that is exactly on it, as a valley does.
        is_ridge = down[k] > up[k]
        down[k], up[k] = where(is_ridge, up[k], down[k]), where(is_ridge, down[k], up[k])
    if multipliers:
        call(multipliers, n, shift, w, down, up)
    for k in range(size):
        down[k], up[k], point[k] = shift[k] - down[k], up[k] - shift[k], 1.0
    if solve:
        call(solve, n, point, w, point)
    for side in range(2):
        for k in range(size):
            push, room = forces[side * size + k], high[k] - reached[k] if side else reached[k] - low[k]
            # The multipliers of tangled rows need not be unique, so they tell only whether a face still holds.
            push = where(push == math.inf, push, where(may_be_degenerate & (push > 0.0), 0.0, push * abs(point[k])))
            out[side * size + k] = where(low[k] == high[k], push, room)


@routine
def _update(
    n: int,
    out: Floats,
    state: Floats,
    w: Floats,
    step: Floats,
    *,
    place: Routine | None,
    slacks: Routine,
    table: Floats,
    count: int,
    box: Floats,
    free: Floats,
    spread: float,
    work: Floats,
    d: int,
    stride: int,
) -> None:
    """Hold each coordinate that is on a face, and then let go of those that are not pushed back."""
    size, part, index, largest = d * stride, count * d, work, at(work, d * stride)
    position = w if place else state
    if place:
        for k in range(6 * size * (step[0] == 0.0)):
            box[k] = where(k // size % 2 == 0, -math.inf, math.inf)
        call(place, n, w, state)
    for k in range(size):
        index[k] = where(abs(position[k]) < 1e100, abs(position[k]), 0.0)
    lane_maxima(largest, index, n, d, stride)
    for turn in range(2):
        for i in range(d):
            for lane in range(n):
                k = i * stride + lane
                if turn:
                    if free[k] or not (out[k] < 0.0 or out[size + k] < 0.0):
                        continue
                    a = int(index[k]) - (out[k] < 0.0)
                    while table[part + a * d + i] == table[part + (a + 1) * d + i]:
                        a -= 1
                    b = a + 1
                    out[k], out[size + k] = position[k] - table[a * d + i], table[b * d + i] - position[k]
                else:
                    # A projection spreads the rounding of the largest coordinate over the others.
                    # In the point that is needed only at a start, and may be far in theta, as for a p-norm at 0.
                    near, a = spread * largest[lane] * (not place or step[lane] == 0.0), 0
                    while a + 1 < count and table[(a + 1) * d + i] <= position[k] + near:
                        a += 1
                    b, index[k] = a + (a + 1 < count and not position[k] - near <= table[a * d + i]), a
                free[k], a, b = a != b, a * d + i, b * d + i
                box[k], box[_HIGH * size + k] = table[a], table[b]
                box[_FLOOR * size + k], box[_CEILING * size + k] = table[part + a], table[part + b]
                box[_FIRST * size + k] = table[(2 + (a != b)) * part + a]
                box[_LAST * size + k] = table[(3 - (a != b)) * part + b]
        if not turn:
            call(slacks, n, out, state, w)


@routine
def _allowance(
    n: int,
    out: Floats,
    w: Floats,
    on_w: Floats,
    step: Floats,
    *,
    convert: Routine | None,
    most: float,
    box: Floats,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    copy(out, on_w, size)
    if convert:
        call(convert, n, out, w, on_w)
    for i in range(d):
        for lane in range(n):
            k = i * stride + lane
            low, high = box[k], box[_HIGH * size + k]
            # On a face the metric may be infinite, and then says nothing of the way there.
            change = where(abs(out[k]) < most * on_w[k], abs(out[k]), most * on_w[k]) + 1e-300
            out[k] = (change + 16 * EPSILON * abs(low)) / where(low == high, step[lane], 1.0)
            out[size + k] = (change + 16 * EPSILON * abs(high)) / where(low == high, step[lane], 1.0)
