"""The saved states of schedules, schemes and trajectories."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from flowopt.dynamics.analysis.family import FlowFamily
from flowopt.dynamics.analysis.modified import ModifiedFlow
from flowopt.dynamics.analysis.shift import ModifiedRule
from flowopt.dynamics.classical import ProximalPoint, RungeKutta
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.flow import Integration
from flowopt.dynamics.integrators.segment import Options
from flowopt.dynamics.names import as_scheme
from flowopt.dynamics.record import Motion, Polyline, Record
from flowopt.dynamics.rule_flow import system_of
from flowopt.dynamics.run import Iterates
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.status import NAMES
from flowopt.dynamics.steepest import SteepestDescent
from flowopt.dynamics.steps import Schedule, _FormulaSchedule
from flowopt.dynamics.trajectory import Trajectory
from flowopt.dynamics.typed import Typed
from flowopt.model.problem import Problem
from flowopt.storage.expressions import pack, unpack
from flowopt.stored import State

_ARRAYS = ("t", "w", "theta", "length", "status", "stopped_at", "steps", "start", "step", "average", "declared")
_OPTIONS = ("method", "rtol", "atol", "max_steps", "is_relative")


def _save_schedule(schedule: Schedule) -> State:
    if isinstance(schedule, _FormulaSchedule):
        return {"formula": pack(step=[schedule._expression, schedule._k])}
    return {"values": schedule.values}


def _load_schedule(values: Any = None, formula: Any = None) -> Schedule:
    if formula is None:
        return Schedule(values)
    schedule = object.__new__(_FormulaSchedule)
    schedule._expression, schedule._k = unpack(formula)["step"]
    return schedule


def _save_typed(typed: Typed) -> State:
    if isinstance(typed, ProximalPoint):
        return {"name": typed.name}
    state = {"text": str(typed), "state": typed._state, "params": typed.params, "labels": typed._labels}
    if isinstance(typed, Dynamics):
        state |= {"projected": typed._projected, "takes_equalities": typed._takes_equalities}
    return {"name": typed.name, **state}


def _load_dynamics(
    text: str, labels: Any, projected: Dynamics | None, takes_equalities: bool, **state: Any
) -> Dynamics:
    dynamics = Dynamics(text, **state)._labelled(labels)
    dynamics._projected, dynamics._takes_equalities = projected, takes_equalities
    return dynamics


def _save_runge_kutta(scheme: RungeKutta) -> State:
    if type(scheme) is not RungeKutta:  # a tableau does not say all
        return {"name": scheme.name}
    return {"name": scheme.name, "tableau": tuple(scheme._tableau), "coordinates": scheme._coordinates}


def _load_scheme(name: str, text: str | None = None, labels: Any = None, **state: Any) -> Scheme:
    if text:
        return Scheme(text, name=name, **state)._labelled(labels)
    return RungeKutta(name=name, **state) if state else as_scheme(name)


def _save_steepest(scheme: SteepestDescent) -> State:
    return {"norm": scheme.norm, "delta": scheme.delta, "params": scheme.params, "name": scheme.name}


def _save_trajectory(trajectory: Trajectory) -> State:
    motion: Any = trajectory._motion
    arrays = {name: getattr(trajectory._record, name) for name in _ARRAYS}
    if not arrays["t"].strides[0]:  # the runs share their times
        arrays["t"] = arrays["t"][:1]
    state = {"name": motion.name, "problem": trajectory.problem, "batch": trajectory.batch}
    state |= {"arrays": arrays, "statuses": NAMES.tolist(), "columns": dict(motion.columns)}
    if trajectory._label:
        state["label"] = trajectory._label
    if type(motion) is Polyline:
        return state | {"is_from_arrays": True}
    if isinstance(motion, Iterates):
        arrays["average"] = trajectory.average.reshape(arrays["start"].shape) if motion.again else arrays["average"]
        typed = {"scheme": motion.scheme} if motion.scheme and motion.scheme._has_own_limit else {}
        return state | {"schedule": motion.schedule, "is_complete": motion.is_complete} | typed
    state["options"] = {name: getattr(motion.options, name) for name in _OPTIONS}
    if isinstance(motion, FlowFamily):
        system: Any = motion.system(0.0)
        arrays["start"], step = arrays["start"][:, :-1], arrays["start"][:, -1]
    elif isinstance(system := motion.system, ModifiedFlow | ModifiedRule):
        step = system._step
    else:
        return state | {"dynamics": getattr(system, "dynamics", None)}
    modified = {"scheme": system._scheme, "terms": system._terms, "step": step}
    return state | {"modified": modified | {"by_rule": isinstance(system, ModifiedRule)}}


def _load_trajectory(
    name: str,
    problem: Problem,
    batch: tuple[int, ...],
    arrays: State,
    statuses: list[str],
    schedule: Schedule | None = None,
    is_complete: bool = False,
    columns: State | None = None,
    options: State | None = None,
    modified: State | None = None,
    dynamics: Dynamics | None = None,
    scheme: Scheme | None = None,
    label: str | None = None,
    is_from_arrays: bool = False,
) -> Trajectory:
    """`arrays["status"]` indexes `statuses`. A flow has `options`, and a modified one a step, or one for each run."""
    record = Record(**arrays)
    record.t = np.broadcast_to(record.t, record.w.shape[:2])
    record.status = np.array([NAMES.tolist().index(status) for status in statuses])[record.status]
    motion: Motion
    columns = columns or {}
    if is_from_arrays:
        motion = Polyline(name, problem, None, columns)
    elif options is None:
        motion = Iterates(name, problem, schedule, columns, is_complete, scheme)
    elif modified is None:
        motion = Integration(name, system_of(problem, dynamics), Options(**options), columns)
    else:
        kind = ModifiedRule if modified.get("by_rule", not modified["scheme"]._tableau) else ModifiedFlow
        system, step = partial(kind, problem, modified["scheme"], modified["terms"]), modified["step"]
        if np.ndim(step):
            motion = FlowFamily(name, problem, system, Options(**options), columns)
            record.start = np.column_stack([record.start, step])
        else:
            motion = Integration(name, system(step), Options(**options), columns)
    return Trajectory(motion, record, batch)._named(label)


KINDS = {
    "Schedule": (_save_schedule, _load_schedule),
    "Scheme": (_save_typed, _load_scheme),
    "Dynamics": (_save_typed, _load_dynamics),
    "RungeKutta": (_save_runge_kutta, _load_scheme),
    "SteepestDescent": (_save_steepest, SteepestDescent),
    "Trajectory": (_save_trajectory, _load_trajectory),
}
