"""Runs that a picture makes for itself. They give no warning, since the picture marks a breakdown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.rule_flow import system_of
from flowopt.dynamics.run import run_quietly
from flowopt.dynamics.scheme import Scheme, by_reference
from flowopt.dynamics.trajectory import Trajectory
from flowopt.model.problem import Problem
from flowopt.plot import style
from flowopt.symbolic.rules.step import NoLimit

SCHEMES = ("mirror_descent", "natural_gradient")


def quiet_flow(problem: Problem, w0: Any, t: Any, dynamics: Dynamics | None = None, **options: Any) -> Trajectory:
    system, name = system_of(problem, dynamics), dynamics.name if dynamics else "flow"
    return follow(system, problem._starts(w0), t, flow_options(**options), name=name)


def flows_of(
    schemes: Sequence[Scheme], dynamics: Dynamics | None, *, needs_all: bool = False
) -> list[tuple[Dynamics | None, list[Scheme]]]:
    """`by_reference`, with a shared limit named for all its schemes. One that has no limit is left out, or refused."""
    groups = by_reference([one for one in schemes if needs_all or dynamics or _has_limit(one)], dynamics)
    for flow, group in groups:
        if flow is not dynamics and flow:
            flow.name = style.AND.join(dict.fromkeys(scheme.name for scheme in group)) + style.LIMIT
    return groups


def _has_limit(scheme: Scheme) -> bool:
    try:
        scheme._reference()
    except NoLimit:
        return False
    return True


def quiet_run(problem: Problem, scheme: Scheme, w0: Any, step: Any, **options: Any) -> Trajectory:
    return run_quietly(problem, scheme, problem._starts(w0), step, **options)
