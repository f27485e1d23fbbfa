"""Where a flow's field changes: it meets a face of the constraint, or lets go of a kink.

Each such event has a slack, which is positive until it happens.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from flowopt.dynamics.integrators.adapter import Adapter
from flowopt.dynamics.system import System
from flowopt.kernels.blocks import Layout
from flowopt.model.saturation import FAR_THETA
from flowopt.solvers.search import EPSILON

# So many halvings of one step are enough to find any graze.
_MOST_SAMPLES = 200

# The slacks at a time, or None if an event has happened by then.
Slacks = Callable[[float], np.ndarray | None]


def first_event(slacks: Slacks, start: float, at_start: np.ndarray, end: float) -> tuple[float, float] | None:
    """The neighbouring times between which the first event of a step lies, if it has one.

    A slack can dip below zero and be back within the step, so each part where one may have turned is halved.
    """
    pending = [(end, slacks(end))]
    for _ in range(_MOST_SAMPLES):
        end, at_end = pending[-1]
        middle = (start + end) / 2
        is_split = start < middle < end
        if at_end is None and not is_split:
            return start, end
        at_middle = slacks(middle) if is_split else at_end
        if is_split and (at_middle is None or at_end is None or _may_dip(at_start, at_middle, at_end)):
            pending.append((middle, at_middle))
            continue
        assert at_end is not None
        start, at_start = pending.pop()[0], at_end
        if not pending:
            return None
    return next(((start, end) for end, at_end in reversed(pending) if at_end is None), None)


def _may_dip(start: np.ndarray, middle: np.ndarray, end: np.ndarray) -> bool:
    bend = np.abs(start + end - 2 * middle)
    return bool(((4 * bend > np.abs(end - start)) & (bend > np.minimum(np.minimum(start, end), middle))).any())


class Faces:
    """The inequalities of one run's constraint."""

    def __init__(self, system: System, adapter: Adapter) -> None:
        layout = system.point_layout(Layout(adapter.d))
        region = system.problem._space.region(layout.d)
        self._adapter, self._bounds, self._level, self._d = adapter, region.bounds, region.level, layout.d
        self._update_active_set = system.update_active_set(Layout(adapter.d), adapter.active_set)
        self._measure = region.level and region.level.measure.value(layout)

    def slacks(self, state: np.ndarray) -> np.ndarray | None:
        """Look at a state, which has crossed a face if it is half a tolerance outside the constraint."""
        adapter = self._adapter
        # A projection spreads the rounding of the largest coordinate over the others.
        rounding = 8 * EPSILON * abs(state).max(where=abs(state) < FAR_THETA / 2, initial=0)
        allowance = adapter.allowed / (2 * adapter.safety) + rounding
        if not (adapter.look(state) and (abs(state - adapter.state) <= allowance).all()):
            return None
        slacks = []
        if self._bounds is not None:
            w, on_w = adapter.w[: self._d], adapter.on_w[: self._d]
            slacks += [w - self._bounds.floor + on_w, self._bounds.ceiling - w + on_w]
        if self._level is not None and self._measure is not None:
            self._measure(1, value := np.empty(1), adapter.w)
            slacks.append(self._level.bound - value + adapter.tolerance.rtol * abs(self._level.bound))
        return np.concatenate(slacks)

    def gains_a_face(self) -> bool:
        """Update the active set at the state last looked at, and say whether it has gained a face."""
        assert self._update_active_set is not None
        active_set = self._adapter.active_set
        before = active_set.copy()
        self._update_active_set(1, self._adapter.w)
        return bool(((active_set != before) & (active_set != 0)).any())
