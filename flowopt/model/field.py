"""The flow's velocity, -H^-1 grad F with the constraint's multipliers, as a routine."""

from __future__ import annotations

import math
from collections.abc import Callable

from flowopt.kernels.blocks import Layout, copy
from flowopt.kernels.chains import chain, copying, filling
from flowopt.kernels.pointers import Floats, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.model.boxes import box_faces
from flowopt.model.faces import Faces, joined, level_faces
from flowopt.model.kinks import Kinks, kinks_of
from flowopt.model.routines import Smooth
from flowopt.model.saturation import FAR_THETA
from flowopt.model.space import Space


def sticky_kinks(space: Space, objective: Smooth, d: int) -> Kinks | None:
    """The objective's kinks, if they are faces in this space."""
    return kinks_of(objective, d) if space.is_diagonal or space.region(d).level is None else None


def faces_of(
    space: Space,
    kinks: Kinks | None,
    view: Callable[[], Routine],
    force: Routine,
    part: Layout,
    layout: Layout,
    *,
    is_dual: bool,
) -> Faces:
    """`part` is the point's share of the `layout`. `view` binds the routine that knows no faces."""
    is_on_level, has_level = part.rows(), space.region(part.d).level is not None
    if has_level and not kinks:
        return level_faces(space, view(), force, part, layout, is_on_level, part.block() + 1, is_dual=is_dual)
    boxes = box_faces(space, kinks, force, part, layout, is_on_level, is_dual=is_dual)
    if not has_level:
        return boxes
    assert boxes.free is not None
    level = level_faces(space, boxes.place, boxes.force, part, layout, is_on_level, boxes.free, is_dual=is_dual)
    return joined(boxes, level, is_on_level, layout.d)


def velocity(space: Space, objective: Smooth, layout: Layout) -> Routine:
    """`routine(v, w)`, for points that have nothing to do with one another."""
    kinks, force, view = (
        sticky_kinks(space, objective, layout.d),
        objective.gradient(layout),
        primal_view(None, None, layout),
    )
    solve = space.geometry._routines.solve(layout)
    if not (kinks or space.has_inequalities):
        return isolated(field(view, force, space.reduce(layout), solve, layout), None, layout)
    faces = faces_of(space, kinks, lambda: view, force, layout, layout, is_dual=False)
    return isolated(field(faces.place, faces.force, faces.reduce, solve, layout), faces, layout)


def primal_view(project: Routine | None, interior: Routine | None, layout: Layout) -> Routine:
    """`routine(w, state)` for a state that is the point."""
    take = copying(layout.d * layout.stride)
    if project is None:
        return interior or take
    return chain(lambda w, state: [(take, w, state), (project, state, w), (interior or take, w, state)])


def field(
    view: Routine,
    force: Routine,
    reduce: Routine | None,
    solve: Routine | None,
    part: Layout,
    rows: int = 0,
    *,
    has_far_states: bool = False,
) -> Routine:
    """`routine(rate, state, w)`: minus the force, with multipliers, and divided by the metric if there is a `solve`.

    The force may have so many more `rows` than the point, which only change their sign.
    """
    point, size = part.d * part.stride, (part.d + rows) * part.stride
    parts = {"view": view, "force": force, "reduce": reduce, "solve": solve, "work": part.block(solve is not None)}
    return _field(point=point, size=size, has_far_states=has_far_states, **parts)


def isolated(rate: Routine, faces: Faces | None, layout: Layout) -> Routine:
    """`routine(rate, state)` for states on no common path, each holding the faces that it lies on."""
    w, slacks, step = layout.block(), layout.rows(faces.count if faces else 0), layout.rows()
    forget, update = filling(math.nan, len(w)), faces and faces.update
    return chain(lambda out, state: [(forget, w), (update, slacks, state, w, step), (rate, out, state, w)])


@routine
def _field(
    n: int,
    rate: Floats,
    state: Floats,
    w: Floats,
    *,
    view: Routine,
    force: Routine,
    reduce: Routine | None,
    solve: Routine | None,
    work: Floats,
    point: int,
    size: int,
    has_far_states: bool,
) -> None:
    call(view, n, w, state)
    call(force, n, rate, w, state)
    if reduce:
        call(reduce, n, rate, w)
    for k in range(size):
        rate[k] = 0.0 - rate[k]
    if solve:
        copy(work, rate, point)
        call(solve, n, rate, w, work)
    for k in range(point * has_far_states):
        rate[k] = where(abs(state[k]) > FAR_THETA / 2, 0.0, rate[k])
