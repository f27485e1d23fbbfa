"""The errors of some schemes at one step size, against a reference flow at the iterates' own times."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from flowopt.dynamics.arguments import save_interval
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.integrators.segment import THRIFTY
from flowopt.dynamics.rule_flow import system_of
from flowopt.dynamics.run import run_quietly
from flowopt.dynamics.scheme import Scheme, by_reference
from flowopt.dynamics.steps import StepPlan, plan_steps
from flowopt.dynamics.system import System
from flowopt.dynamics.trajectory import Trajectory
from flowopt.kernels.cache import functions_in_use
from flowopt.model.points import Points
from flowopt.model.problem import Problem
from flowopt.progress import progress
from flowopt.studies.comparison.norms import Norm

# Starts are taken a few at a time, with about this many numbers in their histories.
_CHUNK = 2**21
# Longer runs are compared at this many first steps, and at as many spread over the rest.
_MOST_TIMES, _MOST_TIMES_IF_STOCHASTIC = 2**17, 128


class Errors(NamedTuple):
    """What is measured. Each array has one entry for each start, or at first also for each time."""

    # The distance to the flow: its root mean square over the repeats.
    error: np.ndarray
    standard_error: np.ndarray
    # The distance of the repeats' mean to the flow, and of the repeats to their mean.
    mean_error: np.ndarray
    spread: np.ndarray


@dataclass
class Outcome:
    """One scheme at one step size."""

    errors: Errors
    status: np.ndarray
    # For one run: NaN if the count varies from step to step.
    gradients: float
    seconds: float = 0.0
    # For each start, whether the error is only rounding.
    is_exact: np.ndarray | bool = False


@dataclass
class Experiment:
    """Everything about a comparison but its step sizes."""

    problem: Problem
    starts: Points
    t: float
    schemes: Sequence[Scheme]
    norm: Norm
    at: str
    # The keywords that make a run stochastic, if any.
    sampling: dict[str, Any]
    # The tolerance of the reference flow.
    rtol: float = 1e-12
    # The reference of every scheme. By default each has its own.
    dynamics: Dynamics | None = None

    @cached_property
    def system(self) -> System:
        """The reference of the first scheme."""
        return system_of(self.problem, self.dynamics or self.schemes[0]._reference())

    @cached_property
    def parts(self) -> list[Experiment]:
        """An experiment for each reference, with the schemes that share it."""
        return [replace(self, schemes=group) for _, group in by_reference(self.schemes, self.dynamics)]

    @property
    def repeats(self) -> int:
        return int(self.sampling.get("repeats", 1))

    def subset(self, rows: Any) -> Points:
        return Points(self.starts.rows[rows], self.starts.coordinates, "w0")

    @property
    def atol(self) -> float:
        return 1e-3 * self.rtol * min(float(np.abs(self.starts.rows).max()) or 1e-3, 1.0)

    def reference(self, starts: Points, t: Any) -> Trajectory:
        options = flow_options(rtol=self.rtol, default_atol=1e-3 * self.rtol)._replace(method=THRIFTY)
        return follow(self.system, starts, t, options)

    def run(self, scheme: Scheme, starts: Points, step: float, **options: Any) -> Trajectory:
        return run_quietly(self.problem, scheme, starts, step, needs_theta=False, **options, **self.sampling)

    def measure(self, sizes: Sequence[float]) -> list[dict[str, Outcome]]:
        """For each step size, the outcome of each scheme."""
        count = len(self.starts.rows)
        outcomes = {
            step: {
                scheme.name: Outcome(
                    Errors(*np.zeros((4, count))),
                    np.full(count, "done", object),
                    _plan(step, None, self.t).count[0] * (scheme._gradients or np.nan),
                )
                for scheme in self.schemes
            }
            for step in sizes
        }
        for rows, step, run, errors, seconds in self.curves(sizes, self.at):
            outcome = outcomes[step][run.name]
            if self.sampling:
                # The standard error is that of the time at which the error is largest.
                worst = errors.error.argmax(axis=1)[:, None]
                errors = errors._replace(standard_error=np.take_along_axis(errors.standard_error, worst, 1))
            for largest, curves in zip(outcome.errors, errors, strict=True):
                largest[rows] = np.maximum(largest[rows], curves.max(axis=1))
            outcome.seconds += seconds
            if not np.all(run.ok):
                statuses, ok = (np.reshape(part, (self.repeats, -1)) for part in (run.status, run.ok))
                first = np.take_along_axis(statuses, ok.argmin(axis=0)[None], 0)[0]
                outcome.status[rows] = np.where(ok.all(axis=0), outcome.status[rows], first)
        return list(outcomes.values())

    def curves(self, sizes: Sequence[float], at: str) -> Iterator[tuple[slice, float, Trajectory, Errors, float]]:
        """As `pairs`, with the run's errors at each saved time in place of the flow."""
        for rows, step, run, flow, seconds in self.pairs(sizes, at):
            with np.errstate(all="ignore"):
                errors = self._errors(flow, run.w)
            yield rows, step, run, errors, seconds

    def pairs(self, sizes: Sequence[float], at: str) -> Iterator[tuple[slice, float, Trajectory, np.ndarray, float]]:
        """For some starts, a step and a scheme at a time: the run, the flow at its saved times, and its seconds."""
        count, d = self.starts.rows.shape
        spans = [(step, span) for step in sizes for span in self._spans(step, at)]
        wanted = [
            _plan(step, span.get("steps"), span.get("t")).saved_times(save_interval(span["save"]))[0]
            for step, span in spans
        ]
        # Steps that halve share their times, so one flow serves them all at the cost of the finest.
        times = np.unique(np.concatenate(wanted))
        share = max(1, _CHUNK // (d * max(len(times), self.repeats * max(map(len, wanted)))))
        with progress("compare", count * sum(1 / step for step, _ in spans)) as report:
            done = 0.0
            for rows in (slice(first, first + share) for first in range(0, count, share)):
                starts = self.subset(rows)
                references = [part.reference(starts, times).w for part in self.parts]
                for (step, span), own in zip(spans, wanted, strict=True):
                    for part, flow in zip(self.parts, references, strict=True):
                        flow = flow if len(own) == len(times) else flow.take(times.searchsorted(own), axis=1)
                        for scheme in part.schemes:
                            run, seconds = self._timed_run(scheme, starts, step, span)
                            yield rows, step, run, flow, seconds * ("t" in span)
                    done += len(starts.rows) / step
                    report(done)

    def _timed_run(self, scheme: Scheme, starts: Points, step: float, span: dict[str, Any]) -> tuple[Trajectory, float]:
        """A run that first had to fetch a kernel, as the first long one does, is timed again."""
        ready, began = functions_in_use(), perf_counter()
        run = self.run(scheme, starts, step, **span)
        if functions_in_use() > ready:
            began = perf_counter()
            run = self.run(scheme, starts, step, **span)
        return run, perf_counter() - began

    def _spans(self, step: float, at: str) -> list[dict[str, Any]]:
        """The keywords of the runs that between them find the error at one step size."""
        if at == "final":
            return [{"t": self.t, "save": "last"}]
        most = _MOST_TIMES_IF_STOCHASTIC if self.sampling else max(64, min(_MOST_TIMES, 8 * _CHUNK // self.starts.d))
        whole = {"t": self.t, "save": int(np.ceil(self.t / step / most))}
        # A fast transient would slip between the points of a thinned run.
        return [whole, {"steps": most, "save": "all"}] if self.t / step > most + 1 else [whole]

    def _errors(self, flow: np.ndarray, w: np.ndarray) -> Errors:
        distance = self.norm.distance(flow, w)
        if not self.sampling:
            nothing = np.zeros((len(distance), 1))
            return Errors(distance, nothing, nothing, nothing)
        mean, squares = w.mean(axis=0), distance**2
        error = np.sqrt(squares.mean(axis=0))
        standard_error = squares.std(axis=0, ddof=1) / np.sqrt(self.repeats) / np.where(error, 2 * error, 1)
        spread = np.sqrt((self.norm.distance(mean, w) ** 2).sum(axis=0) / (self.repeats - 1))
        return Errors(error, standard_error, self.norm.distance(flow, mean), spread)


@lru_cache(maxsize=64)
def _plan(step: float, steps: int | None, t: float | None) -> StepPlan:
    return plan_steps(step, steps, t, None, one_start=False).flatten(())
