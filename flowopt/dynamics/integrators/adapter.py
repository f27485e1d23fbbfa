"""A system as SciPy's solvers take it: Python functions for the slope and the Jacobian, and tolerances."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from flowopt.dynamics.integrators.review import Review
from flowopt.dynamics.integrators.segment import Options, Runs
from flowopt.dynamics.integrators.tolerance import Tolerance
from flowopt.dynamics.system import System
from flowopt.kernels.blocks import Layout
from flowopt.kernels.routine import Routine
from flowopt.solvers.search import EPSILON

# All of the tolerance is in `Adapter.allowed`, so SciPy's relative one is the least that it accepts.
LEAST_RTOL = 100 * EPSILON
# The error of a whole run is several times that of a step, and more so at low order.
_SAFETY = {"DOP853": 0.02, "Radau": 0.1, "BDF": 0.002}
_USUAL_SAFETY = 0.01
_IGNORED = ("ignore", None, Warning, re.compile(r"scipy\.|flowopt\.dynamics\.integrators"), 0)


@contextmanager
def quiet_solvers() -> Iterator[None]:
    """What the solvers warn of shows in their status, and then in ours."""
    # `catch_warnings` swaps the whole list, which threads could do only under a lock.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORED)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        if _IGNORED in filters:
            filters.remove(_IGNORED)


class Adapter:
    """The routines of one run, bound to buffers because SciPy calls them thousands of times."""

    def __init__(self, system: System, run: Runs, options: Options) -> None:
        self._system, self._rtol, self.d = system, options.rtol, run.states.shape[1]
        self._buffers = buffers = np.empty((7, self.d))
        # Where the slope was last asked for.
        self.trial, self.trial_w, self._rate = buffers[:3]
        # What `look` found. A solver keeps `allowed` itself as its atol, and so follows every change to it.
        self.state, self.w, self.allowed, self.on_w = buffers[3:]
        layout = Layout(self.d)
        self.faces = faces = system.faces(layout)
        self.has_constraint = system.problem._space.has_constraint
        self.view = faces.view if faces else system.view(layout)
        # That of a field on its faces is known only where they do no more than hold coordinates still.
        self.has_jacobian = system.has_jacobian and not (faces and faces.free is None)
        # SciPy's norm is a root mean square, which hides the error of one coordinate among many.
        self.safety = _SAFETY.get(options.method.__name__, _USUAL_SAFETY) / min(math.sqrt(self.d), 3)
        self.rate = system.rate(layout, faces)
        self.tolerance = Tolerance(system, layout, options, self.safety)
        self.review = Review(system, layout, options, self.tolerance, self.view)
        self.on_state = self.tolerance.on_state(self.view)
        self._evaluate = self.rate.prepared(1, self._rate, self.trial, self.trial_w)
        self._look = self.on_state.prepared(1, self.allowed, self.state, self.w, self.on_w)
        self.begin(run)

    def begin(self, run: Runs) -> None:
        self._buffers.fill(np.nan)
        self.tolerance.begin(run)
        self.state[:] = run.states[0]
        self.update_faces(0.0)
        self.look(self.state)

    def update_faces(self, step: float) -> None:
        """Choose the active set at the state last looked at, which a step of this size has led to."""
        if self.faces:
            self.faces.update(1, np.empty(self.faces.count), self.state, self.w, np.array([step]))

    def look(self, state: np.ndarray) -> bool:
        """Move a state into the constraint, and find its point and tolerances. Says if it is in the domain."""
        self.state[:] = state
        self._look()
        return bool(self.allowed[0] > 0)

    def slope(self, _t: float, state: np.ndarray) -> np.ndarray:
        self.trial[...] = state
        self._evaluate()
        return self._rate.copy()

    def first_step(self) -> float:
        """A step that is short on the scale of the tolerances, from the state last looked at."""
        step = float((self.allowed / np.abs(self.slope(0.0, self.state))).min()) / math.sqrt(self._rtol)
        step = step if step > 0 else math.inf
        # A coefficient such as 3/t changes in the time that has gone by.
        return min(step, self.state[-1] + 1e-18) if self._system.has_clock else step

    @cached_property
    def _product(self) -> Routine:
        return self._system.jacobian(self.d)

    def jacobian(self, t: float, state: np.ndarray, *, diagonal: bool = False) -> np.ndarray:
        """The matrix (d, d), or for a separable system its diagonal (1, d)."""
        self.slope(t, state)
        directions = np.ones((1, self.d)) if diagonal else np.eye(self.d)
        columns, (column, direction) = np.empty_like(directions), np.empty((2, self.d))
        multiply = self._product.prepared(1, column, self.trial_w, direction)
        for k, direction[:] in enumerate(directions):
            multiply()
            columns[k] = column
        self._product.raise_pending()
        # It only steers Newton's iteration, so at a singular point any finite matrix will do.
        columns = np.where(np.isfinite(columns), columns, 0.0)
        if self.faces and (free := self.faces.free) is not None:
            columns *= free if diagonal else np.outer(free, free)
        return columns if diagonal else columns.T
