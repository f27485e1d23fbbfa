"""The one warning that tells of runs that broke down."""

from __future__ import annotations

import os
import sys
import warnings
from pathlib import Path

import numpy as np

from flowopt.dynamics.status import CAUSES
from flowopt.dynamics.trajectory import Trajectory
from flowopt.errors import RunWarning

_SCHEME_REMEDIES = {
    "left_domain": "Take a smaller step.",
    "diverged": "Take a smaller step, and check that the objective is bounded below.",
    "singular": "Start elsewhere, or use mirror descent, which does not invert the metric.",
    "max_steps": "Raise max_steps, or take larger steps.",
    "failed": "The equations of its step could not be solved. Take a smaller step.",
    "imprecise": "Theta rounds to the end of its range there. Take a shorter time or, in a separable geometry, "
    "use mirror_descent or a scheme in primal coordinates.",
}
_FLOW_REMEDIES = {
    "left_domain": "The flow itself ends there: take a shorter time, or add a constraint.",
    "diverged": "The flow itself blows up there: take a shorter time, or add a constraint.",
    "singular": "The flow is not defined there: start elsewhere, or take a shorter time.",
    "max_steps": "Raise max_steps or rtol. If the problem is stiff, use method='auto' or 'Radau'.",
    "failed": "It is stuck, as on a kink in several coordinates, such as abs(x - y), or on one that is coupled to a "
    "constraint. Smooth that, or use a scheme.",
    "imprecise": "Rounding hides where it goes from there. Take a shorter time, raise rtol, or rescale the problem.",
}
_FIRST_STEP = (
    "Check that the rule does not divide by 0 in its first step, where k is 1, t is 0 and the states have their first "
    "values. If it does not, take a smaller step."
)
_NO_REST = (
    "It never comes to rest, because it keeps falling, growing or circling. Give a finite t, or add a constraint."
)


def warn_of_breakdown(trajectory: Trajectory) -> Trajectory:
    """Give one warning if any run broke down."""
    if not trajectory._record.status.any():
        return trajectory
    ok = np.asarray(trajectory.ok)
    index = tuple(int(i) for i in np.unravel_index(ok.argmin(), ok.shape))
    first = trajectory[index] if index else trajectory
    status = str(first.status)
    where = f"after t = {first.stopped_at:.6g}"
    if first.step is not None:
        size = f"{first.step:.6g}" if isinstance(first.step, float) else repr(first.step)
        where = f"at step {first.steps + 1:,}, {where}, with step = {size}"
    remedy = (_FLOW_REMEDIES if first.step is None else _SCHEME_REMEDIES)[status]
    if status == "diverged" and first.t[-1] == np.inf:
        remedy = _NO_REST
    scheme = getattr(trajectory._motion, "scheme", None)
    if scheme and scheme._rule.may_divide_by_zero and not first.steps and status in ("left_domain", "diverged"):
        remedy = _FIRST_STEP
    subject = trajectory.name
    if index:
        subject += f": {(~ok).sum():,} of {ok.size:,} runs broke down. Run {list(index)}"
    warnings.warn(f"{subject} {CAUSES[status]} {where} (status {status!r}). {remedy}", RunWarning, _user_level())
    return trajectory


def _user_level() -> int:
    """The `stacklevel`, for the caller, of the first frame outside flowopt."""
    package, frame, level = f"{Path(__file__).parents[1]}{os.sep}", sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    return level
