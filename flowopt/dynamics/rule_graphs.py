"""The graphs of a typed flow on a problem: its start, its field, and the survey of a step for hidden features.

A block holds the point or theta, then the declared states, and then the time if the equations use that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import sympy as sp

from flowopt.dynamics.stepping.step import axes_of, first_values, places
from flowopt.kernels.graph import COORDINATES, Name, Place
from flowopt.kernels.program import Program
from flowopt.kernels.schedule import Output
from flowopt.kernels.translation import Translation
from flowopt.model.maps import Maps
from flowopt.model.structure import Structure
from flowopt.symbolic.arrays import Map, Vector, axis_of
from flowopt.symbolic.features import excess, find_features
from flowopt.symbolic.rules.maps import THETA, Multilinear, T, Value, W
from flowopt.symbolic.rules.rule import Rule, require_small
from flowopt.symbolic.trees import find, substitution, symbols_of

# The time that the equations see at the start, so that a coefficient such as 3/t is finite.
FIRST_INSTANT = 1e-30
_OUT, _POINT, _STATE = range(3)
DIRECTION = Name("flow", sp.Symbol("direction"))


def block_axes(rule: Rule) -> list[Name | None]:
    return [COORDINATES, *axes_of(rule), *[None] * rule.has_clock]


def _inputs(structure: Structure, rule: Rule, is_dual: bool) -> tuple[Maps, list[tuple[Place, Name | None]], list[Any]]:
    """The maps at the point, the places of the outputs, and the entries of the point's block."""
    maps = Maps(structure)
    axes = block_axes(rule)
    entries = [maps.graph.read(*source) for source in places(maps, _POINT, axes)]
    maps.point = entries[0]
    if is_dual:
        maps.pair(maps.point, maps.graph.read(Place(_STATE), COORDINATES))
    return maps, [*places(maps, _OUT, axes)], entries


@lru_cache(maxsize=256)
def start_program(structure: Structure, rule: Rule, is_dual: bool) -> Program:
    """`routine(new state, point, state)`"""
    maps, targets, _ = _inputs(structure, rule, is_dual)
    zero = maps.graph.number(0)
    values = [maps.graph.read(Place(_STATE), COORDINATES), *first_values(rule, maps, {T: zero}), zero]
    return Program([Output(place, value, axis) for (place, axis), value in zip(targets, values, strict=False)])


@lru_cache(maxsize=256)
def field_program(structure: Structure, rule: Rule, is_dual: bool) -> Program:
    """`routine(rate, point, state)`. Theta's rate is a force, and so is the point's if a constraint may resist it."""
    maps, targets, (_, *entries) = _inputs(structure, rule, is_dual)
    first, *others = velocities(maps, rule, entries)
    first = maps.dual(maps.point, first) if structure.has_constraint and not rule.is_dual else first
    # The rate is NaN outside the domains, whether the equations look at the point or not.
    rates = zip(targets, [first + 0 * maps.inside(maps.point), *others], strict=True)
    backward = -maps.graph.parameter(DIRECTION)
    return Program([Output(place, backward * velocity, axis) for (place, axis), velocity in rates])


def velocities(maps: Maps, rule: Rule, entries: Sequence[Any]) -> list[Any]:
    """Those of all the parts of a block, at the present point and with these entries after it."""
    w, symbols = maps.point, [*(line.target for line in rule.states), *[T] * rule.has_clock]
    known = dict(zip(symbols, entries, strict=True)) | {W: w}
    if rule.has_clock:
        known[T] += FIRST_INSTANT
    found: dict[sp.Symbol, Any] = {symbol: maps.graph.number(symbol == T) for symbol in (rule.point, *symbols)}
    for target, formula, is_rate in rule.lines:
        translate = maps.translation(known | ({THETA: maps.dual(w)} if formula.has(THETA) else {}))
        (found if is_rate else known)[target] = translate(formula)
    found[rule.point] = maps.symmetrized(found[rule.point])
    return [*found.values()]


@lru_cache(maxsize=256)
def survey_program(structure: Structure, rule: Rule) -> Program | None:
    """`FormulaKernels.survey` for the equations' own formulas, in which each map's result is one more variable."""
    rates = _rates(rule)
    nodes = find(rates, lambda node: isinstance(node, Map))
    variables = [W, THETA, T, *(line.target for line in rule.states), *nodes]
    plain, *points = ([_like(node, f"[{j} {k}]") for k, node in enumerate(variables)] for j in range(5))
    formulas = sp.Tuple(*rates, *(argument for node in nodes for argument in node.args))
    found = find_features(substitution(dict(zip(variables, plain, strict=True)))(formulas), plain)
    if not any(found):
        return None
    maps, total, known = Maps(structure), excess(found, plain, points), dict[sp.Basic, Any]()
    for symbols, value_of in zip(points, _at_four_points(maps, rule), strict=True):
        known |= {own: value_of(node) for own, node in zip(symbols, variables, strict=True) if own in symbols_of(total)}
    return Program([Output(Place(_OUT), Translation(maps.graph, "rule", known)(total), None)])


@lru_cache(maxsize=256)
def argument_programs(structure: Structure, rule: Rule) -> list[Program]:
    """For each point at which the equations evaluate the problem: `routine(its four places, ends, middles)`."""
    nodes, programs = find(_rates(rule), lambda node: isinstance(node, Multilinear | Value)), []
    for point in dict.fromkeys([W, *(node.args[0] for node in nodes)]):
        maps = Maps(structure)
        pairs = zip(places(maps, _OUT, [COORDINATES] * 4), _at_four_points(maps, rule), strict=True)
        programs.append(Program([Output(place, value_of(point), axis) for (place, axis), value_of in pairs]))
    return programs


def _at_four_points(maps: Maps, rule: Rule) -> Iterator[Callable[[sp.Expr], Any]]:
    """The values of formulas at each point that a survey takes: two in each of two blocks."""
    axes = block_axes(rule)
    entries = [maps.graph.read(*source) for block in (1, 2) for source in places(maps, block, axes * 2)]
    for start in range(0, len(entries), len(axes)):
        known = dict(
            zip([W, *(line.target for line in rule.states), T], entries[start : start + len(axes)], strict=False)
        )
        maps.point = known[W]
        known |= {T: known[T] + FIRST_INSTANT} if T in known else {}
        yield maps.translation(known | ({THETA: maps.dual(maps.point)} if rule.formulas.has(THETA) else {}))


def _rates(rule: Rule) -> sp.Tuple:
    """Their formulas, without the names that hold for one instant."""
    names: dict[sp.Expr, sp.Expr] = {}
    rates = []
    for target, formula, is_rate in rule.lines:
        written = require_small(substitution(names)(formula), formula)
        rates += [written] * is_rate
        names |= {} if is_rate else {target: written}
    return sp.Tuple(*rates)


def _like(node: sp.Expr, name: str) -> sp.Symbol:
    return Vector(name, axis) if (axis := axis_of(node)) else sp.Symbol(name, real=True)
