"""One step of a rule on a problem, as one graph.

A run's block holds the point; theta or, for a rule that moves w, the point before it was checked; the declared states;
and perhaps the sum for the average. A step reads one block and writes another, or else the same if they may overlap.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import sympy as sp

from flowopt.kernels.graph import COORDINATES, Name, Place, Value, axis_name
from flowopt.kernels.program import Program
from flowopt.kernels.schedule import Output
from flowopt.model.maps import Maps
from flowopt.model.structure import Structure
from flowopt.symbolic.arrays import axis_of
from flowopt.symbolic.rules.maps import STEP, THETA, K, Solve, T, W
from flowopt.symbolic.rules.rule import Rule

_NEW, _OLD, _LANES = 0, 1, 2
# The rows of a step's third block.
ALARM, SIZE, TIME = range(3)
# The numbers that all lanes share: how many steps to take, and how many went before.
COUNT, CLOCK = range(2)


class Recipe(NamedTuple):
    """A rule, and all else that the graph of its step depends on beside the problem."""

    rule: Rule
    # The weights in the average of the points where it takes gradients. By default the last of them has it all.
    weights: tuple[float, ...] = ()
    solvers: Callable[..., Value] | None = None
    # Whether a new `w` may lie on an edge where the metric is infinite.
    is_closed: bool = False


class State(NamedTuple):
    w: Any
    # Theta, or the point before it was checked.
    carrier: Any
    declared: tuple[Any, ...]


Clock = dict[sp.Symbol, Any]
# Gives the next state, and the point that counts in the average.
Transition = Callable[[Recipe, Maps, State, Clock], tuple[State, Any]]


def advance(recipe: Recipe, maps: Maps, state: State, clock: Clock) -> tuple[State, Any]:
    """Run the lines of a rule."""
    rule, w, carrier = recipe.rule, state.w, state.carrier
    known = clock | {line.target: value for line, value in zip(rule.states, state.declared, strict=True)}
    maps.point, maps.visited, earlier = w, [], len(maps.mirrored)
    if rule.is_dual:
        maps.pair(w, carrier)
    for number, (target, formula, _) in enumerate(rule.lines, start=1):
        translate = maps.translation(known | {W: w} | ({THETA: maps.dual(w)} if formula.has(THETA) else {}))
        if target == THETA:
            w, carrier = maps.primal(translate(formula))
        elif target == W:
            carrier = maps.project(_natural_step(maps, translate, formula) or translate(formula))
            is_closed = recipe.is_closed or rule.is_dual
            # The driver has a last point looked at again, if it is on an edge.
            is_reviewed = number == len(rule.lines) and not is_closed
            w = maps.strictly_within(carrier) if is_reviewed else maps.within(carrier, closed=is_closed)
            carrier = maps.dual(w) if rule.is_dual else carrier
        else:
            known[target] = translate(formula)
        maps.point = w

    weighted = [*zip(recipe.weights, maps.visited, strict=False)] or [(1, (maps.visited or [state.w])[-1])]
    terms = [point if weight == 1 else weight * point for weight, point in weighted if weight]
    # A gradient that does not depend on the point would hide a stage that has left the domain.
    for stage, _ in [*maps.mirrored.values()][earlier:]:
        if stage not in (w, state.w):
            w += 0 * stage
    return State(maps.inside(w), carrier, tuple(known[line.target] for line in rule.states)), sum(terms[1:], terms[0])


def _natural_step(maps: Maps, translate: Callable[[sp.Expr], Any], formula: sp.Expr) -> Any:
    """`w + c*solve(w, v)` without the equalities, which the projection that follows restores at half the cost."""
    solves = [factor for factor in sp.Mul.make_args(formula - W) if axis_of(factor)]
    if not (maps.structure.has_equalities and len(solves) == 1 and type(solves[0]) is Solve and solves[0].args[0] == W):
        return None
    free = maps.solve(translate(W), translate(solves[0].args[1]), is_free=True)
    return translate(W) + translate((formula - W) / solves[0]) * free


def axes_of(rule: Rule) -> list[Name | None]:
    """For each declared state, the coordinates, or None for a number."""
    return [axis_name("rule", axis_of(line.target)) for line in rule.states]


def places(maps: Maps, block: int, axes: Sequence[Name | None]) -> Iterator[tuple[Place, Name | None]]:
    """Where arrays with these axes lie, one after another."""
    place = Place(block)
    for axis in axes:
        yield place, axis
        place = maps.graph.after(place, axis)


@lru_cache(maxsize=256)
def step_program(
    structure: Structure,
    recipe: Recipe,
    transition: Transition = advance,
    more: tuple[Name | None, ...] = (),
    has_average: bool = True,
) -> Program:
    """`routine(new, old, lanes, shared)`. Another `transition` may keep `more` states after the rule's own."""
    maps, axes = Maps(structure, recipe.solvers), [COORDINATES, COORDINATES, *axes_of(recipe.rule), *more, COORDINATES]
    sources = [*places(maps, _OLD, axes)]
    w, carrier, *declared, total = (maps.graph.read(*source) for source in sources)
    clock = _clock(maps)
    state, averaged = transition(recipe, maps, State(w, carrier, tuple(declared)), clock)

    def program(*values: Value, may_overlap: bool = False) -> Program:
        rows = enumerate(zip(places(maps, _NEW, axes), sources, values, strict=False))
        outputs = [
            Output(new, x, axis, old, k in (0, len(axes) - 1 if has_average else 1))
            for k, ((new, axis), (old, _), x) in rows
        ]
        return Program(outputs, repeats=True, may_overlap=may_overlap)

    # Among many steps, a point that is not finite must leave a trace: in the sum, or else in theta.
    total += clock[STEP] * (averaged if averaged == w else averaged + 0 * w)
    values = [state.w, state.carrier, *state.declared, *[total] * has_average]
    if (step := program(*values)).schedule.is_flat:
        return step if has_average or state.w == state.carrier else program(state.w, state.carrier + 0 * w, *values[2:])
    # Passes over memory are quicker in place. Nothing looks back at an old theta, if steps are taken one by one.
    is_plain = recipe.rule.is_dual and {*axes} == {COORDINATES} and all(n.op != "call" for n in step.schedule.nodes)
    return program(*values, may_overlap=True) if is_plain else step


@lru_cache(maxsize=256)
def start_program(structure: Structure, rule: Rule) -> Program:
    """`routine(new, old, lanes, shared)`: the first values of the declared states. The blocks may be the same."""
    maps = Maps(structure)
    w, carrier, *targets = places(maps, _NEW, [COORDINATES, COORDINATES, *axes_of(rule)])
    maps.point, theta = (maps.graph.read(place._replace(block=_OLD), axis) for place, axis in (w, carrier))
    if rule.is_dual:
        maps.pair(maps.point, theta)
    values = first_values(rule, maps, _clock(maps))
    return Program([Output(place, value, axis) for (place, axis), value in zip(targets, values, strict=True)])


def first_values(rule: Rule, maps: Maps, clock: Clock) -> list[Any]:
    """Those of the declared states, at the present point."""
    known = clock | {W: maps.point}
    for target, formula, _ in rule.states:
        known[target] = maps.translation(known | ({THETA: maps.dual(maps.point)} if formula.has(THETA) else {}))(
            formula
        )
    return [known[line.target] for line in rule.states]


def _clock(maps: Maps) -> Clock:
    graph = maps.graph
    step, time, turn = graph.read(Place(_LANES, SIZE)), graph.read(Place(_LANES, TIME)), graph.node("turn")
    return {STEP: step, T: time + turn * step, K: graph.read(Place("shared", CLOCK)) + (turn + 1)}
