"""What no error estimate sees in a step: a feature that it passed, or a state too coarse to hold its point.

Every integrator submits its steps to this review.
"""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np

from flowopt.arrays import generic_signs
from flowopt.dynamics.integrators.segment import Options
from flowopt.dynamics.integrators.tolerance import SIZE, Tolerance
from flowopt.dynamics.system import System
from flowopt.kernels.blocks import Layout, copy, fill
from flowopt.kernels.chains import chain, combining
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.search import EPSILON

# The verdict on a step whose state is too coarse.
COARSE = -1.0
# The rounding of a state may move the point by this share of rtol, or by the least that is given.
_ROUNDING_SHARE, _LEAST_ROUNDING = 0.01, 1e-13
# Changes of an argument that so many tolerances could cause do not count.
_RESOLUTION = 30


class Review:
    """`routine(verdict, state, w, on_w)` judges a step that has ended at `state`, with these tolerances on `w`.

    `start` must hold the point where it began, and `middle` the state halfway. A verdict of 1 is just acceptable,
    and it grows like the error of DOP853. `routine` is None if there is nothing to review.
    """

    routine: Routine | None
    # If not, it looks at neither `start` nor `middle`.
    has_features: bool
    start: Floats
    middle: Floats

    def __init__(self, system: System, layout: Layout, options: Options, tolerance: Tolerance, view: Routine) -> None:
        part = system.surveyed(layout)
        surveys, may_saturate = system.surveys(layout), system.may_saturate and options.checks_rounding
        self.has_features = bool(surveys)
        # The points that are surveyed take the place of these two.
        points = layout.block(4 * self.has_features)
        self.start, self.middle = np.split(points, 4)[:2] if surveys else (points, points)
        self.routine = None
        if surveys or may_saturate:
            survey = reduce(partial(_added, layout), surveys) if surveys else None
            pattern = _RESOLUTION * generic_signs(part.d * self.has_features)
            self.routine = _review(
                view=view,
                survey=survey,
                middle=self.middle,
                pattern=pattern.repeat(layout.stride),
                sizes=tolerance.scales[SIZE],
                rounding=may_saturate * max(_ROUNDING_SHARE * options.rtol, _LEAST_ROUNDING),
                points=points,
                work=layout.block(2),
                part=part.d * part.stride,
                **layout._asdict(),
            )


@inlined
def overrule(error: Floats, verdict: Floats, n: int) -> None:
    """Put each verdict in the place of the step's own error, if it is worse."""
    for lane in range(n):
        is_telling = (verdict[lane] > error[lane]) | ((verdict[lane] == COARSE) & (error[lane] <= 1.0))
        error[lane] = where(is_telling, verdict[lane], error[lane])


def _added(layout: Layout, first: Routine, second: Routine) -> Routine:
    row, add = layout.rows(), combining(1, 1, layout.stride)
    return chain(lambda out, a, b: [(first, out, a, b), (second, row, a, b), (add, out, out, row)])


@routine
def _review(
    n: int,
    verdict: Floats,
    state: Floats,
    w: Floats,
    on_w: Floats,
    *,
    view: Routine,
    survey: Routine | None,
    middle: Floats,
    pattern: Floats,
    sizes: Floats,
    rounding: float,
    points: Floats,
    work: Floats,
    part: int,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    moved, nudged = work, at(work, size)
    fill(verdict, 0.0, n)
    if survey:
        copy(moved, w, size)
        call(view, n, moved, middle)
        copy(at(points, part), w, part)
        for k in range(part):
            points[2 * part + k], points[3 * part + k] = moved[k], moved[k] + pattern[k] * on_w[k]
        call(survey, n, verdict, points, at(points, 2 * part))
        for lane in range(n):
            if verdict[lane] > 1.0:
                # Nothing can hide within the tolerance, or within rounding.
                is_long = False
                for k in range(lane, part, stride):
                    is_long |= abs(w[k] - points[k]) > max(on_w[k], 1e-15 * abs(w[k]))
                verdict[lane] = min(verdict[lane], 1e10) if is_long else 0.0
    if rounding:
        copy(moved, w, size)
        for k in range(size):
            nudged[k] = state[k] * (1.0 - EPSILON)
        call(view, n, moved, nudged)
        for i in range(d):
            for lane in range(n):
                k = i * stride + lane
                is_coarse = rounding * (abs(w[k]) + sizes[k]) < abs(moved[k] - w[k]) < math.inf
                verdict[lane] = where(is_coarse & (verdict[lane] <= 1.0), COARSE, verdict[lane])
