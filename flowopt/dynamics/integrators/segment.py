"""What an integrator is asked for, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from flowopt.dynamics.status import NAMES
from flowopt.kernels.pointers import Floats, Ints
from flowopt.kernels.routine import Routine

# Outcomes beside the statuses: the steps shrank to nothing, or there would be too many of them.
STUCK, STIFF = len(NAMES), len(NAMES) + 1
# The method of studies and pictures: as "compiled", but a Taylor step is compiled only where the work repays it.
THRIFTY = "thrifty"


class Options(NamedTuple):
    # "auto", "compiled", `THRIFTY`, or a solver class of SciPy's.
    method: Any
    rtol: float
    atol: float
    max_steps: int
    # Whether the tolerances tighten for a run that is small, or that moves little: see `tolerance.py`.
    is_relative: bool = False
    # Whether a run ends as soon as its state is too coarse to hold the point.
    checks_rounding: bool = True


class Runs(NamedTuple):
    """Where some runs are, and where they began. The first axis of each array counts them."""

    states: Floats
    origins: Floats
    # The size of a coordinate that began at zero.
    units: Floats

    def select(self, runs: Any) -> Runs:
        return Runs(*(array[runs] for array in self))


class Method(NamedTuple):
    """The routines and the blocks with which one thread takes steps in compiled code."""

    # `routine(step, left, error, t)`: try a step of at most `left` from `state`, to `new_state` and `new_w`. An error
    # of 1 is just acceptable, and it may also be `COARSE`. A step of 0 is replaced by a first guess.
    attempt: Routine
    # After an attempt, `extend(w, state)` lets `interpolate(w, state, fraction)` give points within the step.
    extend: Routine | None
    interpolate: Routine | None
    state: Floats
    new_state: Floats
    new_w: Floats
    # For each lane, whether an event cut the last attempt short.
    is_cut: Floats
    # Those of its `Tolerance`.
    scales: Floats
    first_reach: float


class Request(NamedTuple):
    """Integrate from 0 to `end`, and keep the points at `times`, or else every step, or else nothing."""

    end: float
    times: np.ndarray | None = None
    every_step: bool = False


@dataclass
class Segment:
    """Some integrated runs. The first axis of each array counts them."""

    # The points kept: of each run, the first `count`. Times that were requested need not be filled in.
    t: Floats
    w: Floats
    state: Floats
    count: Ints
    # The last good point.
    last_t: Floats
    last_w: Floats
    last_state: Floats
    outcome: Ints
    steps: Ints

    @classmethod
    def empty(cls, runs: int, capacity: int, d: int) -> Segment:
        count, outcome, steps = np.zeros((3, runs), np.int64)
        points, last = (runs, capacity, d), (runs, d)
        t, last_t = np.zeros((runs, capacity)), np.zeros(runs)
        return cls(t, np.empty(points), np.empty(points), count, last_t, np.empty(last), np.empty(last), outcome, steps)

    def select(self, runs: Any) -> Segment:
        return Segment(*(getattr(self, field.name)[runs] for field in fields(self)))

    def put(self, runs: np.ndarray, other: Segment, after: np.ndarray | int = 0) -> None:
        """Take over another segment as these runs, keeping the first `after` of their points."""
        after = np.broadcast_to(after, len(runs))
        self.count[runs] = after + other.count
        if (needed := self.count.max()) > (capacity := self.t.shape[1]):
            for name in ("t", "w", "state"):
                old = getattr(self, name)
                setattr(self, name, np.empty((len(old), max(needed, capacity * 3 // 2), *old.shape[2:])))
                getattr(self, name)[:, :capacity] = old
        row, place = np.nonzero(np.arange(other.t.shape[1]) < other.count[:, None])
        for name in ("t", "w", "state"):
            getattr(self, name)[runs[row], after[row] + place] = getattr(other, name)[row, place]
        for name in ("last_t", "last_w", "last_state", "outcome", "steps"):
            getattr(self, name)[runs] = getattr(other, name)
