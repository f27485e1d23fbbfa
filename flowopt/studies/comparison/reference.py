"""What a comparison knows of its reference flow: how far that can be trusted, and whether a scheme is on it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flowopt.arrays import generic_signs
from flowopt.dynamics.flow import states_of
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.system import GradientFlow
from flowopt.model.points import Points
from flowopt.model.saturation import FAR_THETA
from flowopt.studies.comparison.measure import Experiment

# Shares of the horizon: evenly spread, and closer together where a fast transient would be.
_TIMES = np.union1d(np.linspace(0, 1, 17), np.geomspace(1e-8, 0.02, 8))
_TIGHT_RTOL, _TIGHTEST_RTOL = 1e-14, 1e-15
# In roundings, how far the second flow's start is moved: enough that the integrator's own rounding cannot hold it.
_NUDGE = 64
# A share of a coordinate's motion that is too much to pass for rounding.
_VISIBLE = 1e-6


def _roundings(steps: np.ndarray | float) -> np.ndarray | float:
    """How many can add up in a run, as when the same number is added again and again."""
    return 20 + steps / 20


class Accuracy(NamedTuple):
    """For each start: the error of the reference flow, the size of one rounding, and how far the flow moves."""

    reference: np.ndarray
    rounding: np.ndarray
    motion: np.ndarray

    def select(self, rows: np.ndarray) -> Accuracy:
        return Accuracy(*(part[rows] for part in self))

    def floor(self, steps: np.ndarray) -> np.ndarray:
        """The errors (starts, levels) that runs of these lengths can show without any fault of the scheme."""
        return self.reference[:, None] + self.rounding[:, None] * _roundings(steps)


class Reference:
    """The flow at a few times, and a second one: ten times coarser, and from a start that is a few roundings off.

    Their distance is taken for the error of the reference. It shows both what the integrator leaves, and what the
    problem makes of any rounding, as beside an unstable point of rest. Arrays have the shape (starts, times, d).
    """

    def __init__(self, experiment: Experiment) -> None:
        self._system = experiment.system
        starts, times = experiment.subset(slice(None)), experiment.t * _TIMES
        self.flow = experiment.reference(starts, times)
        while np.any(self.flow.status == "imprecise") and experiment.rtol < 1e-7:
            experiment = replace(experiment, rtol=100 * experiment.rtol)
            self.flow = experiment.reference(starts, times)
        with np.errstate(all="ignore"):
            # A tolerance is relative to the point, but what has to be resolved is its motion.
            w = np.asfortranarray(self.flow.w[self.flow.ok])
            share = np.fmin.reduce(np.ptp(w, axis=1).max(axis=1) / np.abs(w).max(axis=(1, 2)), initial=1)
            tight = replace(experiment, rtol=_TIGHT_RTOL)
            if share < 0.01 and np.array_equal((flow := tight.reference(starts, times)).ok, self.flow.ok):
                experiment, self.flow = tight, flow
            self.experiment = experiment
            second = replace(experiment, rtol=10 * experiment.rtol).reference(self._nudged(), times)
            # NumPy is slow to reduce the short axes unless the starts lie side by side.
            self.w, self.second = np.asfortranarray(self.flow.w), np.asfortranarray(second.w)
            self.motion, self.spacing = np.ptp(self.w, axis=1, keepdims=True), self._spacing()

    def accuracy(self) -> Accuracy:
        """In the experiment's norm."""
        experiment, norm, w = self.experiment, self.experiment.norm, self.w
        with np.errstate(all="ignore"):
            # Where no tolerance binds, the two flows take the same steps and agree on any error within it.
            share = experiment.rtol + experiment.atol / np.abs(w).max(axis=1, keepdims=True)
            unseen = norm.size(w, np.fmin(share * np.abs(w), self.motion))
            # A coordinate that stays at its start while others move gathers no rounding, unless it is projected.
            moves = self.motion > 0
            is_idle = ~moves & moves.any(axis=2, keepdims=True) & (experiment.problem.constraint is None)
            rounding = norm.rounding(w, self.spacing * ~is_idle)
            error = np.maximum(norm.distance(w, self.second), unseen)
            return Accuracy(*np.max([error, rounding, norm.distance(w[:, :1], w)], axis=-1))

    def is_exact(self, scheme: Scheme, step: float) -> np.ndarray:
        """For each start, whether the scheme stays on the flow to the rounding of each coordinate."""
        spacing, visible = self.spacing.max(axis=1, keepdims=True), _VISIBLE * self.motion
        allowed = np.minimum(10 * _roundings(self.experiment.t / step) * spacing, 8 * spacing + visible)
        is_on = (np.abs(self.second - self.w) <= 4 * _NUDGE * spacing + visible).all(axis=(1, 2))
        tightest = replace(self.experiment, schemes=[scheme], rtol=_TIGHTEST_RTOL)
        for rows, _, run, flow, _ in tightest.pairs([step], "sup"):
            is_on[rows] &= (np.abs(run.w - flow) <= allowed[rows]).reshape(-1, *flow.shape).all(axis=(0, 2, 3))
        return is_on

    def _nudged(self) -> Points:
        """Each coordinate goes the way of its own rate, which keeps the flow's symmetries and points of rest."""
        problem, w0 = self.experiment.problem, self.experiment.starts.rows
        rates = self._system.rates_at(states_of(self.flow)[:, 0])[:, : w0.shape[1]]
        moved = w0 + _NUDGE * np.finfo(float).eps * np.abs(w0) * np.nan_to_num(np.sign(rates))
        is_inside = problem.geometry._is_interior(moved)
        return Points(np.where(is_inside[:, None], moved, w0), problem._coordinates, "w0")

    def _spacing(self) -> np.ndarray:
        """One rounding of each coordinate."""
        spacing, d = np.spacing(np.abs(self.w)), self.w.shape[-1]
        if self.flow.dual is None:
            return spacing
        # Dual schemes round theta, which can move w much further. That is magnified here to be seen.
        theta = np.asfortranarray(self.flow.dual).clip(-FAR_THETA, FAR_THETA)
        theta += 2e3 * np.spacing(np.maximum.accumulate(np.abs(theta), axis=-2)) * generic_signs(d)
        w = GradientFlow(self.experiment.problem).points_at(theta.reshape(-1, d)).reshape(theta.shape)
        moved = np.abs(np.asfortranarray(w) - self.w)
        return np.fmin(np.fmax(spacing, moved / 1e3), 1e3 * spacing.max(axis=(1, 2), keepdims=True))
