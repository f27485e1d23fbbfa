"""Pickles without a version, as flowopt wrote them at commit bf86d3d. They name internal classes by their paths.

A path that is gone resolves to an inert stand-in. From the attributes that those hold, `migrate` writes the state of
version 1. So this module describes only two fixed formats, and no change elsewhere needs one here.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from copy import copy
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from flowopt.stored import Relic, State, become, restore

# What such a pickle may name, under `flowopt.`.
PATHS = {
    "dynamics.analysis.family": "Family",
    "dynamics.analysis.modified": "ModifiedFlow modified_field modified_flow",
    "dynamics.flow": "_Flow flow",
    "dynamics.integrators.segment": "Options",
    "dynamics.run": "_Steps mirror_descent natural_gradient run",
    "dynamics.schemes": "RungeKutta _DualAveraging _MirrorProx _ProximalPoint",
    "dynamics.stepping.delta": "Delta",
    "dynamics.stepping.steepest": "SteepestDescent",
    "dynamics.stepping.tableau": "Tableau",
    "dynamics.steps": "Schedule _FormulaSchedule",
    "dynamics.system": "GradientFlow",
    "dynamics.trajectory": "Record Trajectory",
    "learning.empirical": "erm stability",
    "learning.play": "Play",
    "learning.rules": "online",
    "model.constraints": "Affine Ball Box Simplex Sublevel",
    "model.metric": "Metric",
    "model.objective": "Objective _CallableObjective",
    "model.points": "Coordinates Points",
    "model.potential": "Potential",
    "model.problem": "Problem",
    "studies.comparison.compare": "compare",
    "studies.comparison.measure": "Errors Experiment Outcome",
    "studies.comparison.norms": "Norm _Bregman _Gap",
    "studies.comparison.order": "Fit",
    "studies.comparison.study": "Accuracy Study",
    "studies.constants.moduli": "Modulus lipschitz relative_smoothness strong_convexity",
    "studies.orbits.bifurcation": "Bifurcation bifurcation",
    "studies.orbits.cycles": "Limits",
    "studies.orbits.stability": "critical_step",
    "studies.orbits.stepmap": "StepMap",
    "symbolic.arrays": "Apply ApplyTransposed Axis Matrix Total Vector",
    "symbolic.domains.domain": "Domain",
    "symbolic.domains.intervals": "Line",
    "symbolic.formula": "Formula",
    "symbolic.functions": "WrightOmega",
}
_TUPLES = ("Accuracy", "Coordinates", "Errors", "Fit", "Limits", "Options", "Tableau")
# These were saved as calls with their documented arguments.
_CALLED = ("Affine", "Ball", "Box", "Problem", "Simplex", "Sublevel")


@cache
def stand_in(path: str, name: str) -> Any:
    """What serves for a name that is no longer in its module."""
    if name not in PATHS.get(path, "").split():
        raise AttributeError(f"module 'flowopt.{path}' has no attribute {name!r}")
    if name in _CALLED or name.islower():
        return getattr(import_module("flowopt.learning" if path.startswith("learning") else "flowopt"), name)
    if path in ("symbolic.arrays", "symbolic.functions"):
        return import_module("flowopt.storage.expressions").NODES[name]
    members: State = {"__module__": f"flowopt.{path}"}
    if name in _TUPLES:
        members["__new__"] = lambda _, *items: items
    elif name == "Modulus":
        members["__new__"] = lambda _, *items: restore(name, 1, _named("value witness direction", items))
    elif name == "_ProximalPoint":  # it had no attributes, so no state follows
        members["__new__"] = lambda _: restore("Scheme", 1, {"name": "proximal_point"})
    elif name in _STATES:
        members |= {"__setstate__": migrate, "__init__": lambda self, *state: migrate(self, state)}
    return type(name, (Relic,), members)


class OldPaths:
    """An import hook. The modules in PATHS fall back on `stand_in`, and those that are gone are made up empty."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not (name.startswith("flowopt.") and any(f"flowopt.{known}.".startswith(f"{name}.") for known in PATHS)):
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        spec.loader = copy(spec.loader)  # it may serve other modules too
        spec.loader.create_module = self.create_module
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = partial(stand_in, spec.name.removeprefix("flowopt."))
        if any(f"flowopt.{known}".startswith(f"{spec.name}.") for known in PATHS):  # it was a package
            module.__path__ = spec.submodule_search_locations or []
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    sys.meta_path.insert(0, OldPaths())


def migrate(blank: Any, old: Any) -> None:
    """Turn an empty instance, of a stand-in or of a public class, into what the old state describes."""
    kind, convert = next(_STATES[cls.__name__] for cls in type(blank).__mro__ if cls.__name__ in _STATES)
    become(blank, restore(kind, 1, convert(old)), old if isinstance(old, dict) else None)


def _named(names: str, items: Any) -> State:
    return dict(zip(names.split(), items, strict=False))


def _picked(names: str, old: Mapping[str, Any]) -> State:
    return {name: old[name] for name in names.split() if name in old}


def _formula(formula: Any, values: Any, **groups: Any) -> State:
    old = vars(formula)
    groups |= _picked("variables parameters columns assumed", old)
    return import_module("flowopt.storage.expressions").pack_formula(old["expression"], values, **groups)


def _schedule(old: State) -> State:
    if "values" in old:
        return _picked("values", old)
    return {"formula": import_module("flowopt.storage.expressions").pack(step=[old["expression"], old["k"]])}


def _runge_kutta(old: State) -> State:
    return _picked("name coordinates", old) | {"tableau": tuple(old["tableau"])}


def _trajectory(old: tuple[Any, ...]) -> State:
    motion, arrays, batch = vars(old[0]), dict(vars(old[1])), old[2]
    statuses = ["done", "left_domain", "diverged", "singular", "max_steps", "failed"]
    state = {"name": motion["name"], "batch": batch, "arrays": arrays, "statuses": statuses}
    if "options" not in motion:
        return state | _picked("problem schedule is_complete", motion)
    state["options"] = _named("method rtol atol max_steps is_relative", (*motion["options"][:4], False))
    if isinstance(motion["system"], partial):  # each run has its step as one more coordinate of its start
        problem, scheme, terms = motion["system"].args
        arrays["start"], step = arrays["start"][:, :-1], arrays["start"][:, -1]
        return state | {"problem": problem, "modified": {"scheme": scheme, "terms": terms, "step": step}}
    system = vars(motion["system"])
    modified = {name[1:]: value for name, value in _picked("_scheme _terms _step", system).items()}
    return state | {"problem": system["problem"], "modified": modified or None}


def _study(old: State) -> State:
    experiment = vars(old["_experiment"])
    starts, norm = vars(experiment["starts"]), vars(experiment["norm"])
    errors, fit = "error standard_error mean_error spread", "order standard_error exact converges is_settled"
    return {
        **_picked("problem t schemes at sampling", experiment),
        "rtol": 1e-12,
        "starts": starts["rows"].reshape(*starts["batch"], starts["d"]),
        "norm": norm.get("p", "bregman" if "potential" in norm else "objective"),
        "step": old["step"],
        "accuracy": _named("reference rounding motion", (*old["_accuracy"][:2], 0.0)),
        "outcomes": [
            {
                name: vars(outcome) | {"errors": _named(errors, vars(outcome)["errors"]), "is_exact": False}
                for name, outcome in level.items()
            }
            for level in old["_outcomes"]
        ],
        "fits": [
            {name: _named(fit, items) | {"floor": None} for name, items in fits.items()}
            for fits in _picked("fits mean_fits", old).values()
        ],
        "known": _picked("predicted predicted_spread", old),
    }


def _bifurcation(old: State) -> State:
    stepmap, known = vars(old["_unscaled"]), _picked("step steps points status ok lyapunov doublings", old)
    known |= _named("period", old.get("_limits", ()))
    return _picked("problem scheme", stepmap) | {"start": stepmap["w0"], "lead": old["_lead"], "known": known}


def _play(old: State) -> State:
    return _picked("problem rule", old) | {"known": _picked("w losses average best regrets", old)}


# For each class that had a state: the kind that it is now, and the conversion.
_STATES: dict[str, tuple[str, Callable[[Any], State]]] = {
    "Potential": ("Potential", lambda old: _formula(*old[:2], inverse=old[3] or ()) | {"domain": old[2]}),
    "Metric": ("Metric", lambda old: _formula(*old[:2], entries=old[2].flat()) | {"domain": old[3]}),
    "Objective": ("Objective", lambda old: _formula(*old)),
    "_CallableObjective": ("Objective", lambda old: {"functions": old}),
    "Schedule": ("Schedule", _schedule),
    "_FormulaSchedule": ("Schedule", _schedule),
    "RungeKutta": ("RungeKutta", _runge_kutta),
    "_MirrorProx": ("Scheme", partial(_picked, "name")),
    "_DualAveraging": ("Scheme", partial(_picked, "name")),
    "SteepestDescent": ("SteepestDescent", partial(_picked, "norm delta params name")),
    "Trajectory": ("Trajectory", _trajectory),
    "Study": ("Study", _study),
    "Bifurcation": ("Bifurcation", _bifurcation),
    "Play": ("Play", _play),
}
