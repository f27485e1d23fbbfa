"""Runs of a scheme whose theta has rounded to the end of its range."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields

import numpy as np

from flowopt.dynamics.record import Record
from flowopt.dynamics.status import DIVERGED, DONE, IMPRECISE, LEFT_DOMAIN
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.saturation import rounding_errors

# A run is taken again past the first of these relative errors in one step, and given up past the second.
_NOTICEABLE, _TOO_COARSE = 1e-11, 1e-7


def redo_saturated(
    problem: Problem, record: Record, every: int, in_primal: Callable[[np.ndarray], Record] | None
) -> None:
    """Replace such runs by `in_primal(runs)`, if that serves, or else end them at their last good saved point."""
    potential, theta = problem.geometry, record.theta
    assert isinstance(potential, Potential) and theta is not None
    rounding = rounding_errors(problem._space, theta, record.start[:, None])
    is_lost = (rounding > _NOTICEABLE).any(axis=1) | np.isin(record.status, (LEFT_DOMAIN, DIVERGED))
    if in_primal and is_lost.any():
        again = in_primal(runs := np.flatnonzero(is_lost))
        runs = runs[(again.steps[runs] > record.steps[runs]) | (again.status[runs] == 0)]
        for name in (field.name for field in fields(Record) if field.name not in ("t", "theta", "step", "declared")):
            getattr(record, name)[runs] = getattr(again, name)[runs]
        record.average[record.status > 0] = np.nan  # type: ignore[index]
        theta[runs], rounding[runs] = potential._gradients_at(record.w[runs]), 0
    _end_where_coarse(record, rounding, every)


def end_in_primal(problem: Problem, record: Record, every: int) -> None:
    """A coupled Hessian is singular to rounding where theta saturates, so a step that divides by it is noise."""
    potential = problem.geometry
    if not isinstance(potential, Potential) or potential._routines.separable or not potential.kernels.may_saturate:
        return
    theta = potential._gradients_at(record.w)
    rounding = rounding_errors(problem._space, theta, record.start[:, None])
    is_judged = np.isfinite(theta).all(axis=-1) & (record.status == DONE)[:, None]
    _end_where_coarse(record, np.where(is_judged, np.nan_to_num(rounding, nan=np.inf), 0), every)


def _end_where_coarse(record: Record, rounding: np.ndarray, every: int) -> None:
    for run in np.flatnonzero((rounding > _TOO_COARSE).any(axis=1)):
        first = int((rounding[run] > _TOO_COARSE).argmax())
        for history in record.w, record.theta, record.declared:
            if history is not None:
                history[run, first:] = np.nan
        record.status[run], record.steps[run] = IMPRECISE, max(first - 1, 0) * every
        record.stopped_at[run] = record.t[run, first - 1] if first else 0.0
        if record.average is not None:
            record.average[run] = np.nan
