"""Runs that a picture makes for itself. They give no warning, since the picture marks a breakdown."""

from __future__ import annotations

from typing import Any

from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.run import run_quietly
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.system import GradientFlow
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.problem import Problem

SCHEMES = ("mirror_descent", "natural_gradient")


def quiet_flow(problem: Problem, w0: Any, t: Any, **options: Any) -> Trajectory:
    problem._space.require_flow()
    return follow(GradientFlow(problem), problem._starts(w0), t, flow_options(**options))


def quiet_run(problem: Problem, scheme: Scheme, w0: Any, step: Any, **options: Any) -> Trajectory:
    return run_quietly(problem, scheme, problem._starts(w0), step, **options)
