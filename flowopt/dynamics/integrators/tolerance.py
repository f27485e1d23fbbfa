"""Tolerances on the point w, turned into tolerances on the state, which is what SciPy's solvers can take.

An absolute tolerance on theta says little about w. So the state is nudged, and w is watched.
"""

from __future__ import annotations

import math

import numpy as np

from flowopt.dynamics.system import System
from flowopt.kernels.blocks import Layout, copy
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.search import EPSILON

# Coordinates are nudged in this many groups, so that in few dimensions each is nudged alone.
_GROUPS = 4
_ROUNDS = 30


def state_tolerance(system: System, d: int, rtol: float, atol: float) -> Routine:
    """`routine(allowed, state, w, peak)` for one lane: how far each coordinate of the state may be off.

    It also does what `view` does, and keeps in `peak` the largest sizes so far. On entry, `allowed` holds the
    last answer, or NaN. It is NaN on return if the state is outside the domain.
    """
    layout = Layout(d)
    groups = 1 if system.problem.geometry.routines.separable and not system.problem.space.has_constraint else _GROUPS
    return _tolerance(view=system.view(layout), work=layout.block(2), rtol=rtol, atol=atol, groups=min(d, groups), d=d)


def allowed_errors(system: System, states: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """The same for many states (count, d)."""
    d = states.shape[1]
    find, allowed = state_tolerance(system, d, rtol, atol), np.full_like(states, np.nan)
    for out, state in zip(allowed, states.copy(), strict=True):
        find(1, out, state, np.full(d, np.nan), np.zeros(d))
    return allowed


@routine
def _tolerance(
    _: int,
    allowed: Floats,
    state: Floats,
    w: Floats,
    peak: Floats,
    *,
    view: Routine,
    work: Floats,
    rtol: float,
    atol: float,
    groups: int,
    d: int,
) -> None:
    nudged, moved = work, at(work, d)
    call(view, 1, w, state)
    for i in range(d):
        if not abs(w[i]) + abs(state[i]) < math.inf:
            allowed[0] = math.nan
            return
    for i in range(d):
        peak[i] = max(peak[i], abs(state[i]))
        # The state is held to a tolerance of its own, since w may have underflowed or be resting at a kink.
        loosest = atol + rtol * (1.0 + 0.1 * peak[i])
        allowed[i] = min(8.0 * allowed[i], loosest) if allowed[i] > 0.0 else loosest

    for group in range(groups):
        for turn in range(_ROUNDS):
            copy(nudged, state, d)
            copy(moved, w, d)
            for i in range(group, d, groups):
                nudged[i] += allowed[i] if turn % 2 == 0 else -allowed[i]
            call(view, 1, moved, nudged)
            spill = 0.0
            for i in range(d):
                moved[i] = abs(moved[i] - w[i]) / (atol + rtol * abs(w[i]))
                if i % groups != group and moved[i] > spill:
                    spill = moved[i]
            is_settled = True
            for i in range(group, d, groups):
                # Off the edge of the domain, the other direction is tried before the nudge shrinks.
                excess = max(moved[i], spill) if moved[i] == moved[i] else 1e3 if turn % 2 else math.nan
                tightest = 4.0 * EPSILON * abs(state[i]) + 1e-300
                if excess > 1.0:
                    allowed[i] = max(allowed[i] / excess, tightest)
                if not excess <= 16.0 and allowed[i] > tightest:
                    is_settled = False
            if is_settled:
                break
