"""The saved states of models and constraints."""

from __future__ import annotations

from dataclasses import fields, replace
from functools import partial
from typing import Any

import sympy as sp

from flowopt.labels import Length, labels_along
from flowopt.model.constraints import Affine, Ball, Box, Constraint, Simplex, Sublevel, _assign
from flowopt.model.metric import Metric
from flowopt.model.objective import Objective, _CallableObjective
from flowopt.model.operator import Game, Operator
from flowopt.model.potential import BlockPotential, Potential
from flowopt.model.problem import Problem
from flowopt.model.spectral import SpectralPotential
from flowopt.storage.expressions import pack_formula, unpack
from flowopt.stored import State
from flowopt.symbolic.formula import Block, Formula, Values
from flowopt.symbolic.selections import completed

_GROUPS = ("variables", "parameters", "columns", "assumed")


def _save_formula(formula: Formula, values: Values, **groups: Any) -> State:
    groups |= {name: getattr(formula, name) for name in (*_GROUPS, *["field"] * bool(formula.field))}
    plain = {"blocks": [*map(tuple, formula.blocks)], "maximized": formula.maximized, "is_field": not formula.has_value}
    return pack_formula(formula.expression, values, **groups) | {name: each for name, each in plain.items() if each}


def _load_formula(
    formula: State, values: list[Any], labels: list[Any], blocks: Any = (), maximized: Any = (), is_field: bool = False
) -> tuple[Formula, Values, dict[str, Any]]:
    groups = unpack(formula)
    parts = (groups[name] for name in _GROUPS)
    values = [value if own is None else Length.of(value, own) for value, own in zip(values, labels, strict=True)]
    blocks, field = tuple(Block(*block) for block in blocks), groups.get("field", ())
    built = Formula(*groups["expression"], *parts)
    built = replace(built, blocks=blocks, field=field, has_value=not is_field, maximized=tuple(maximized))
    return built, completed(dict(zip(groups["given"], values, strict=True))), groups


def _save_potential(potential: Potential) -> State:
    formula, values, domain, inverse = potential._state()
    return _save_formula(formula, values, inverse=inverse or ()) | {"domain": domain}


def _load_potential(domain: Any, **packed: Any) -> Potential:
    formula, values, groups = _load_formula(**packed)
    return Potential._from_state(formula, values, domain, groups["inverse"] or None)


def _save_metric(metric: Metric) -> State:
    formula, values, matrix, domain = metric._state()
    return _save_formula(formula, values, entries=matrix.flat()) | {"domain": domain}


def _load_metric(domain: Any, **packed: Any) -> Metric:
    formula, values, groups = _load_formula(**packed)
    d = len(formula.variables)
    return Metric._from_state(formula, values, sp.ImmutableMatrix(d, d, groups["entries"]), domain)


def _save_objective(objective: Objective) -> State:
    state = objective._state()
    return {"functions": state} if isinstance(objective, _CallableObjective) else _save_formula(*state)


def _load_objective(cls: type[Objective], functions: Any = None, **packed: Any) -> Objective:
    return cls.from_functions(*functions) if functions else cls._from_state(*_load_formula(**packed)[:2])


def _save_problem(problem: Problem) -> State:
    constraint = dict(problem.constraint) if isinstance(problem.constraint, dict) else problem.constraint
    return {"geometry": problem.geometry, "objective": problem.objective, "constraint": constraint}


def _save_constraint(constraint: Any) -> State:
    state = {field.name.lstrip("_"): getattr(constraint, field.name) for field in fields(constraint)}
    if isinstance(constraint, Affine) and len(constraint._independent[1]) == len(constraint.b):
        del state["independent"]
    if constraint._shape:
        state["sides"] = [(int(length), labels_along(length)) for length in constraint._shape]
    dimension = constraint.dimension
    return state | {
        "dimension": dimension and int(dimension),
        "labels": labels_along(dimension),
        "rounding": constraint._rounding,
    }


def _load_constraint(cls: type[Constraint], dimension: int | None, labels: Any, **state: Any) -> Constraint:
    state["_rounding"] = state.pop("rounding", 0.0)
    if "sides" in state:
        state["_shape"] = tuple(Length.of(*side) for side in state.pop("sides"))
    if cls is Affine:
        state["_independent"] = state.pop("independent", (state["A"], state["b"]))
    constraint = object.__new__(cls)
    _assign(constraint, dimension=dimension and Length.of(dimension, labels), **state)
    return constraint


KINDS = {
    "Potential": (_save_potential, _load_potential),
    "BlockPotential": (
        lambda potential: {"blocks": [*map(tuple, potential._state()[0])], "parts": list(potential._parts)},
        lambda blocks, parts: BlockPotential._from_state(tuple(Block(*block) for block in blocks), parts),
    ),
    "SpectralPotential": (
        lambda potential: dict(zip(("scalar", "n"), potential._state(), strict=True)),
        lambda scalar, n: SpectralPotential._from_state(scalar, n),
    ),
    "Metric": (_save_metric, _load_metric),
    **{cls.__name__: (_save_objective, partial(_load_objective, cls)) for cls in (Objective, Operator, Game)},
    "Problem": (_save_problem, Problem),
    **{
        cls.__name__: (_save_constraint, partial(_load_constraint, cls))
        for cls in (Simplex, Affine, Box, Ball, Sublevel)
    },
}
