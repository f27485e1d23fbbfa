"""The faces at which a flow's field jumps: a constraint's, and kinks in single coordinates, which have two sides.

Between `update`s the active set is fixed, and the field is smooth up to the next event: the point reaches a
face, or is pulled off one. Each event has a slack, which is positive until it happens.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flowopt.kernels.blocks import Layout, add_scaled, copy, lane_dots
from flowopt.kernels.chains import chain
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.model.routines import PotentialRoutines
from flowopt.model.space import Space
from flowopt.solvers.dual import InDual
from flowopt.solvers.search import EPSILON

# A point this close to a level, relatively, lies on it.
_ON_LEVEL = 1e-12


@dataclass
class Faces:
    """The routines of one thread. A block may have more rows than the point, which they pass on."""

    # `routine(w, state)`: as `System.view`, with the held coordinates on their faces. `place` may miss an equality
    # by as much as the state does.
    view: Routine
    place: Routine
    # `routine(g, w, state)`: the force on this side of each kink. `routine(g, w)` then adds the multipliers.
    force: Routine
    reduce: Routine
    # `routine(slacks, state, w, step)`: choose the active set. A step of 0 begins a new run.
    update: Routine
    # `routine(slacks, state, w)`, which also does what `place` does.
    slacks: Routine
    # `routine(out, w, on_w, step)`: by how much each slack may end below 0, given the tolerances on w.
    allowance: Routine
    # How many slacks a lane has.
    count: int
    # A block that is 1 for the free coordinates and else 0, if the field on a face is that off it times this.
    free: np.ndarray | None = None


class _Level(NamedTuple):
    """What the routines of a smooth inequality share."""

    bound: float
    is_held: Floats
    # Three rows: how fast the measure would grow if the point were free, the normal's square, and the room left.
    found: Floats
    # The normal, and then its image under the inverse metric.
    normal: Floats
    d: int
    stride: int


def level_faces(
    space: Space,
    view: Routine,
    force: Routine,
    part: Layout,
    layout: Layout,
    is_held: np.ndarray,
    free: np.ndarray,
    *,
    is_dual: bool,
) -> Faces:
    """For one smooth inequality, which moves the `free` coordinates. `part` is the point's share of the `layout`."""
    routines, level = space.geometry._routines, space.region(part.d).level
    assert level is not None
    shared = _Level(level.bound, is_held, part.rows(3), part.block(2), *part)
    outward, solve = level.measure.gradient(part), routines.solve(part)
    if is_dual and isinstance(routines, PotentialRoutines) and routines.mirror_map:
        in_dual = InDual(routines, part.d, routines)
        view, solve = in_dual.recording(view), in_dual.solve(part)
        outward = in_dual.gradient_of_map() if level.measure is routines else outward
    reduce = _reduce(outward=outward, solve=solve, free=free, level=shared)
    slacks = _slacks(
        inverse=routines.inverse(part) if is_dual and isinstance(routines, PotentialRoutines) else None,
        value=level.measure.value(part),
        view=view,
        force=force,
        reduce=reduce,
        g=layout.block(),
        level=shared,
    )
    update, allowance = _update(slacks=slacks, level=shared), _allowance(level=shared)
    return Faces(view, view, force, reduce, update, slacks, allowance, 1)


def joined(boxes: Faces, level: Faces, is_on_level: np.ndarray, d: int) -> Faces:
    """Kinks within a smooth inequality, for one lane and a state of length d. The level's slack comes last."""

    def both(first: Routine, second: Routine, *, rounds: int = 1) -> Routine:
        return _both(
            first=first, second=second, count=boxes.count, rounds=rounds, is_held=is_on_level, kept=np.zeros(d), d=d
        )

    return replace(
        boxes,
        reduce=chain(lambda g, w: [(level.reduce, g, w), (boxes.reduce, g, w)]),
        # Which coordinates are free decides whether the level holds, and that in turn bears on them.
        update=both(boxes.update, level.update, rounds=2),
        slacks=both(boxes.slacks, level.slacks),
        allowance=both(boxes.allowance, level.allowance),
        count=boxes.count + 1,
        free=None,
    )


@routine
def _both(
    _: int,
    out: Floats,
    state: Floats,
    w: Floats,
    step: Floats,
    *,
    first: Routine,
    second: Routine,
    count: int,
    rounds: int,
    is_held: Floats,
    kept: Floats,
    d: int,
) -> None:
    """Each sees the state as it was before any projection."""
    if rounds > 1 and step[0] == 0.0:
        is_held[0] = 0.0
    for _ in range(rounds):
        copy(kept, state, d)
        call(first, 1, out, kept, w, step)
        call(second, 1, at(out, count), state, w, step)


@routine
def _reduce(n: int, g: Floats, w: Floats, *, outward: Routine, solve: Routine, free: Floats, level: _Level) -> None:
    _, is_held, found, normal, d, stride = level
    image, square = at(normal, d * stride), at(found, stride)
    call(outward, n, normal, w)
    for k in range(d * stride):
        normal[k] = where(abs(normal[k]) < math.inf, normal[k], 0.0)  # A weight has underflowed.
    call(solve, n, image, w, normal)
    for k in range(d * stride):
        image[k] = where(free[k] != 0.0, image[k], 0.0)
    lane_dots(square, normal, image, n, d, stride)
    lane_dots(found, g, image, n, d, stride)
    for lane in range(n):
        found[lane] = -found[lane]
        square[lane] = where((is_held[lane] != 0.0) & (square[lane] != 0.0), found[lane] / square[lane], 0.0)
    add_scaled(g, 1.0, square, normal, n, d, stride)


@routine
def _slacks(
    n: int,
    out: Floats,
    state: Floats,
    w: Floats,
    *,
    inverse: Routine | None,
    value: Routine,
    view: Routine,
    force: Routine,
    reduce: Routine,
    g: Floats,
    level: _Level,
) -> None:
    bound, is_held, found, normal, d, stride = level
    room = at(found, 2 * stride)
    copy(normal, w if inverse else state, d * stride)
    if inverse:
        call(inverse, n, normal, state)
    call(value, n, room, normal)
    call(view, n, w, state)
    call(force, n, g, w, state)
    call(reduce, n, g, w)
    for lane in range(n):
        room[lane] = bound - room[lane]
        out[lane] = where(is_held[lane] != 0.0, found[lane], room[lane])


@routine
def _update(n: int, out: Floats, state: Floats, w: Floats, step: Floats, *, slacks: Routine, level: _Level) -> None:
    bound, is_held, found, normal, d, stride = level
    call(slacks, n, out, state, w)
    lane_dots(out, normal, w, n, d, stride)
    for lane in range(n):
        room = found[2 * stride + lane]
        lies_on = (room <= _ON_LEVEL * (abs(bound) + abs(out[lane]))) | ((is_held[lane] != 0.0) & (step[lane] != 0.0))
        is_held[lane] = lies_on & (found[lane] > 0.0)
        out[lane] = where(is_held[lane] != 0.0, found[lane], room)


@routine
def _allowance(n: int, out: Floats, w: Floats, on_w: Floats, step: Floats, *, level: _Level) -> None:
    bound, is_held, _, normal, d, stride = level
    for lane in range(n):
        change = 16 * EPSILON * abs(bound)
        for k in range(lane, d * stride, stride):
            change += abs(normal[k]) * on_w[k] / d
        out[lane] = where(is_held[lane] != 0.0, change / step[lane], change)
