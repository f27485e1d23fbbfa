"""Coordinates that reach their rest in finite time: at a kink, or where the slope is like a root.

No step is short enough to pass such a point. So the coordinate is pinned there, for as long as the field pushes it
back from both sides.
"""

from __future__ import annotations

import numpy as np

from flowopt.dynamics.integrators.adapter import Adapter
from flowopt.roots import bisect
from flowopt.solvers.search import EPSILON

# A solver chatters across a kink by fewer tolerances than this.
_CHATTER = 30
# Up to this dimension, a minimum on a kink in several coordinates is recognized.
_LARGEST_HULL = 200


class Pins:
    """The coordinates of one run that are held still."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self.pinned = np.zeros(adapter.d, bool)
        # Those that were pinned since the run last made headway.
        self.tried = np.zeros(adapter.d, bool)
        self._widths = np.zeros(adapter.d)
        # Unequal nudges, so that a kink like abs(x - y) is not taken for one in each coordinate.
        rng = np.random.default_rng(0)
        pattern = rng.uniform(0.3, 1, adapter.d) * rng.choice([-1, 1], adapter.d)
        self._patterns = np.array([pattern, -pattern, 1.3 - abs(pattern), abs(pattern) - 1.3])

    def slope(self, t: float, state: np.ndarray) -> np.ndarray:
        return np.where(self.pinned, 0.0, self._adapter.slope(t, state))

    def slacks(self, state: np.ndarray) -> np.ndarray:
        return self._pushes(state, self._widths * self.pinned)[self.pinned]

    def release(self, state: np.ndarray) -> np.ndarray:
        """Let go of those that are no longer pushed back, and put each on the side to which it leaves."""
        leaving = self.pinned & ~(self._pushes(state, self._widths * self.pinned) > 0)
        self.pinned &= ~leaving
        offset = self._widths * leaving
        return state + offset * np.sign(self.slope(0.0, state + offset) + self.slope(0.0, state - offset))

    def catch(self, state: np.ndarray, soon: float) -> np.ndarray | None:
        """Pin the coordinates that are stuck, or will be within the time `soon`. Gives their state, if any were."""
        adapter, slope = self._adapter, self.slope(0.0, state)
        reach = np.where(self.pinned, 0.0, _CHATTER * adapter.allowed + soon * np.abs(slope))
        way = np.where(slope < 0, -1.0, 1.0)

        def goes_on(points: np.ndarray) -> np.ndarray:
            return np.asarray(way * self.slope(0.0, points[:, 0]) > 0)

        before = bisect(goes_on, state[:, None], (state + way * reach)[:, None], 64)[:, 0]
        # The bracket's other end. It would take a thousand halvings to close on 0.
        beyond = before + way * np.maximum(2.0**-63 * reach, np.spacing(np.abs(before)))
        rest = np.where((self.slope(0.0, beyond) == 0) & (reach > 0), beyond, before)
        rest[(np.sign(before) != np.sign(beyond)) & (reach > 0)] = 0.0
        is_new = self._is_rough(rest, reach) & (self._pushes(rest, reach) > 0) & ~self.pinned
        rest = np.where(is_new, rest, state)
        if (is_new & ~self.tried).any() and adapter.look(rest):
            widths, pinned = np.where(is_new, adapter.allowed, self._widths), self.pinned | is_new
            if (self._pushes(rest, widths * pinned)[pinned] > 0).all() and not self._is_felt(rest, widths * pinned):
                self._widths, self.pinned, self.tried = widths, pinned, self.tried | is_new
                return rest
        adapter.look(state)
        return None

    def is_minimum(self, state: np.ndarray) -> bool:
        """Whether zero is a subgradient: a mean of the slopes within the tolerance of a state."""
        from scipy.optimize import nnls

        adapter, d = self._adapter, self._adapter.d
        if d > _LARGEST_HULL:
            return False
        nudges = _CHATTER * adapter.allowed * np.random.default_rng(0).normal(size=(8 * d + 32, d))
        slopes = np.array([adapter.slope(0.0, state + nudge) for nudge in (*nudges, *-nudges)])
        is_restored = np.sum(slopes[: len(nudges)] * nudges) < np.sum(slopes[len(nudges) :] * nudges)
        if not (np.isfinite(slopes).all() and is_restored):
            return False
        # In these units a gentle pull along a kink counts as much as the jump across it.
        directions, sizes, _ = np.linalg.svd(slopes / np.abs(slopes).max(), full_matrices=False)
        hull = np.vstack([directions.T[sizes > 10 * EPSILON * sizes[0]], np.ones(len(slopes))])
        return bool(nnls(hull, np.eye(len(hull))[-1])[1] < 1e-9)

    def jumps(self, state: np.ndarray) -> bool:
        """Whether the field jumps within the solver's chatter."""
        reach = np.where(self.pinned, 0.0, _CHATTER * self._adapter.allowed)
        return bool(self._is_rough(state, 1000 * reach).any())

    def noise(self, state: np.ndarray) -> np.ndarray:
        """The rounding error of the slope, measured a little way off, so that no kink is taken for it."""
        nearby = state + _CHATTER * self._adapter.allowed * self._patterns[0] * ~self.pinned
        return self._spread(nearby, 4 * EPSILON * np.abs(nearby) * ~self.pinned)

    def misleads(self, state: np.ndarray) -> bool:
        """Whether the constraint has come to feel a pin."""
        return bool(self.pinned.any()) and self._is_felt(state, self._widths * self.pinned)

    def _is_felt(self, state: np.ndarray, reach: np.ndarray) -> bool:
        """Whether a constraint's multiplier passes a jump on to the free coordinates, which a pin would mislead."""
        if not self._adapter.has_constraint:
            return False
        near, far = self._spread(state, reach), self._spread(state, 1000 * reach)
        return bool(((2 * near > far) & (near > 1e-6 * near.max()) & (reach == 0)).any())

    def _is_rough(self, state: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """Where the slope's change shrinks far less than in proportion to the distance."""
        near = self._spread(state, reach / 1000)
        return (100 * near > self._spread(state, reach)) & (near > 100 * self.noise(state))

    def _spread(self, state: np.ndarray, reach: np.ndarray) -> np.ndarray:
        return np.ptp([self.slope(0.0, state + nudge) for nudge in reach * self._patterns], axis=0)

    def _pushes(self, state: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """The least force that takes each coordinate back, when all are nudged."""
        forces = [-np.sign(nudge) * self._adapter.slope(0.0, state + nudge) for nudge in reach * self._patterns]
        return np.min(forces, axis=0)
