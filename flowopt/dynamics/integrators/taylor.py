"""One step of Taylor's method on a block, generated whole from the graph of a smooth field in closed form.

The last coefficient chooses the step. Its error is then judged by the defect at its end: how far the slope of the
polynomial is from the field there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import sympy as sp

from flowopt.dynamics.integrators.review import Review, overrule
from flowopt.dynamics.integrators.segment import Method, Options
from flowopt.dynamics.integrators.tolerance import PEAK, Tolerance, own_tolerance, point_tolerances, remember
from flowopt.dynamics.rule_graphs import block_axes, velocities
from flowopt.dynamics.system import System, Variant
from flowopt.kernels import functions
from flowopt.kernels.blocks import Layout, copy, fill, lane_maxima
from flowopt.kernels.chains import chain
from flowopt.kernels.elementary import polynomial
from flowopt.kernels.graph import Column, Graph, Node, Place, below
from flowopt.kernels.jets import Jets, NoSeries
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.program import Program
from flowopt.kernels.routine import Routine, routine
from flowopt.kernels.schedule import Output
from flowopt.model.maps import Maps
from flowopt.model.structure import Structure
from flowopt.symbolic.rules.rule import Rule

# The error of a whole run is a few times that of a step.
_SAFETY = 0.1
# Beyond these, compiling takes seconds.
_LONGEST_STATE, _MOST_NODES = 16, 6000
_BRANCHES = (sp.Abs, sp.sign, sp.Piecewise, sp.Max, sp.Min)


def may_have_series(system: System, d: int) -> bool:
    """What can be told of `taylor_program` at no cost."""
    if d > _LONGEST_STATE or system.has_far_states or system.has_kinks or system.problem._space.has_inequalities:
        return False
    return (rule := system.rule) is not None and rule.is_dual == system.is_dual


def taylor_program(system: System, d: int, options: Options, *, is_dense: bool) -> Program | None:
    """`routine(results, state, limits)`: see `_attempt`. None if the method does not apply."""
    if not may_have_series(system, d):
        return None
    part = system.point_layout(Layout(d))
    structure = Structure.of(system.problem, part.d)
    if structure.d is None:
        structure = structure.written_out(system.problem, part.d)._replace(d=part.d)
    return _program(structure, system.rule, system.variant(d), d, _order(options), is_dense or system.has_features(d))


def _order(options: Options) -> int:
    return max(2 * int(2.1 - 0.45 * math.log10(options.rtol)), 8)


def taylor_method(program: Program, system: System, layout: Layout, options: Options, *, dense: bool) -> Method:
    tolerance, view, order = Tolerance(system, layout, options, _SAFETY), system.view(layout), _order(options)
    review, size, interpolate = Review(system, layout, options, tolerance, view), layout.d * layout.stride, None
    state, results = layout.block(), layout.rows(layout.d * (order + 5) + 2)
    if dense or review.has_features:
        evaluate, terms = _polynomial(layout.d, order).bind({}, layout), results[4 * size + layout.stride :]
        interpolate = chain(lambda w, state, fraction: [(evaluate, state, fraction, terms), (view, w, state)])
    attempt = _attempt(
        expand=program.bind(system.rule_values(system.point_layout(layout).d), layout),
        view=view,
        review=review,
        interpolate=interpolate,
        state=state,
        results=results,
        limits=layout.rows(3 * layout.d + 2),
        tolerance=tolerance,
        **layout._asdict(),
    )
    ends = results[:size], results[size : 2 * size]
    return Method(attempt, None, interpolate, state, *ends, layout.rows(), tolerance.scales, tolerance.first_reach)


@lru_cache(maxsize=64)
def _program(
    structure: Structure, rule: Rule, variant: Variant | None, count: int, order: int, is_dense: bool
) -> Program | None:
    """Its branches must all be ways of computing one analytic function, as those of `stabilize` are."""
    geometry, objective = structure.geometry, structure.objective
    if objective is None or (
        structure.has_constraint and not ((structure.is_softmax or structure.parts) and rule.is_dual)
    ):
        return None
    formulas = [rule.formulas, *geometry.computed, *objective.computed]
    if any(formula.has(*_BRANCHES) for formula in formulas):
        return None
    try:
        return _step(Maps(structure), rule, variant, count, order, is_dense)
    except NoSeries:
        return None


def _step(maps: Maps, rule: Rule, variant: Variant | None, count: int, order: int, is_dense: bool) -> Program:
    graph = maps.graph
    state, limits = (
        [graph.node("input", value=Place(b, i)) for i in range(n)] for b, n in ((1, count), (2, 2 * count + 2))
    )
    on_w, on_state, (step, left) = limits[:count], limits[count:-2], limits[-2:]

    w, _, slopes = _field(maps, rule, variant, state)
    guess = 0.1 / _largest(graph, [abs(slope) / (abs(x) + 0.1) for slope, x in zip(slopes, state, strict=True)])
    step = graph.where(step > 0, step, guess)
    if rule.has_clock:  # The series of 1/t would overflow.
        step = graph.apply(functions.minimum, step, 10 * state[-1] + 1e-18)
    step = graph.where(1.01 * step >= left, left, step)
    # In units of this step, no coefficient overflows or underflows.
    series: dict[Node, list[Any]] = {x: [] for x in state}
    jets = Jets(series)
    for k in range(order):
        for terms, slope in zip(series.values(), jets.coefficients(slopes, k), strict=True):
            terms.append(slope and slope * (step * (1 / (k + 1))))
        if len(graph.nodes) > _MOST_NODES:
            raise NoSeries
    rows = [[x, *(term or graph.number(0) for term in terms)] for x, terms in series.items()]

    last = [row[-1] for row in rows]
    pairs = zip([*_pushed(w, state, last), *last], [*on_w, *on_state], strict=True)
    excess = _largest(graph, [abs(term) / allowed for term, allowed in pairs])
    share = graph.where(excess > 1, graph.apply(functions.exp, graph.apply(functions.log, excess) * (-1 / order)), 1)

    ends, polynomial_slopes = zip(*(_horner(row, share) for row in rows), strict=True)
    new_w, new_state, new_slopes = _field(maps, rule, variant, ends)
    defects = zip(polynomial_slopes, new_slopes, strict=True)
    errors = [(own - step * true) * (share * (1 / (order + 1))) for own, true in defects]
    results = [*new_state, *new_w, *_pushed(new_w, ends, errors), *errors, step * share]
    results += [share, *(term for terms in zip(*rows, strict=True) for term in terms)] * is_dense
    outputs = [Output(Place(0, i), node, None) for i, node in enumerate(results)]
    return Program(outputs, may_overlap=False, is_wide=True)


@lru_cache(maxsize=64)
def _polynomial(count: int, order: int) -> Program:
    """`routine(state, fraction, terms)`, where the coefficients follow the share of their unit that the step took."""
    graph = Graph()
    share, *terms = (graph.node("input", value=Place(2, i)) for i in range(1 + count * (order + 1)))
    x = graph.read(Place(1)) * share
    values = [polynomial(x, terms[i::count]) for i in range(count)]
    return Program([Output(Place(0, i), value, None) for i, value in enumerate(values)])


def _field(
    maps: Maps, rule: Rule, variant: Variant | None, state: Sequence[Node]
) -> tuple[list[Node], list[Node], list[Node]]:
    """The point, the state without any multiplier, and its velocity, each entry by entry."""
    graph, entries, axes = maps.graph, iter(state), block_axes(rule)
    carrier, *others = (
        Column(graph, [next(entries) for _ in range(graph.d or 0)]) if axis else next(entries) for axis in axes
    )
    maps.point = carrier
    maps.point, carrier = maps.primal(carrier) if rule.is_dual else (maps.strictly_within(carrier), carrier)
    slopes = velocities(maps, rule, others)
    if variant:
        first = graph.entries(slopes[0])
        slopes[0] = variant(maps, slopes[0], lambda x: Column(graph, _pushed(graph.entries(x), state, first)))
    w = maps.inside(maps.point)
    flat: list[list[Any]] = [
        [
            entry
            for value, axis in zip(values, axes, strict=True)
            for entry in (graph.entries(value) if axis else [value])
        ]
        for values in ([w, *others], [carrier, *others], slopes)
    ]
    if any(node.op == "call" for node in below([*flat[0], *flat[2]])):
        raise NoSeries
    return flat[0], flat[1], flat[2]


def _pushed(w: Sequence[Node], state: Sequence[Node], change: Sequence[Node]) -> list[Any]:
    """The change of the point, to first order."""
    changes = Jets({x: [own] for x, own in zip(state, change, strict=True)}).coefficients(w, 1)
    return [own or w[0].graph.number(0) for own in changes]


def _horner(terms: Sequence[Any], x: Node) -> tuple[Any, Any]:
    """A polynomial's value and slope."""
    value, slope = terms[-1] * x + terms[-2], terms[-1]
    for term in terms[-3::-1]:
        value, slope = value * x + term, slope * x + value
    return value, slope


def _largest(graph: Graph, values: Sequence[Any]) -> Any:
    return reduce(lambda a, b: graph.where(a < b, b, a), values)


@routine
def _attempt(
    n: int,
    step: Floats,
    left: Floats,
    error: Floats,
    *,
    expand: Routine,
    view: Routine,
    review: Review,
    interpolate: Routine | None,
    state: Floats,
    results: Floats,
    limits: Floats,
    tolerance: Tolerance,
    d: int,
    stride: int,
) -> None:
    size = d * stride
    # The limits are the tolerances on the point and on the state, the longest step, and the time that is left.
    on_w, on_state, row, w = limits, at(limits, size), at(limits, 2 * size), at(limits, 2 * (size + stride))
    # The results are the new state and point, their errors, the step, and the polynomial.
    new_w, errors = at(results, size), at(results, 2 * size)
    call(view, n, w, state)
    remember(tolerance, state, w, size)
    point_tolerances(on_w, tolerance, w, size)
    for k in range(size):
        on_state[k] = own_tolerance(tolerance, tolerance.scales[PEAK * size + k])
    copy(row, step, n)
    copy(at(row, stride), left, n)
    call(expand, n, results, state, limits)
    copy(step, at(results, 4 * size), n)

    point_tolerances(on_w, tolerance, new_w, size)
    for k in range(2 * size):
        errors[k] = abs(errors[k]) / limits[k]
    lane_maxima(error, errors, n, 2 * d, stride)
    for lane in range(n):
        # The next step is chosen afresh, so one that has passed need not hold it back.
        error[lane] = where(error[lane] < 1.0, error[lane] ** 4, error[lane])
    if review.has_features:
        copy(review.start, w, size)
        fill(row, 0.5, n)
        call(interpolate, n, w, review.middle, row)
    if review.routine:
        call(review.routine, n, row, results, new_w, on_w)
        overrule(error, row, n)
