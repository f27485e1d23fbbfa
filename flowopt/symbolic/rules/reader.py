"""Read a scheme's rule or a flow's equations, with their states and parameters. The text is never run."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import Largest, Vector
from flowopt.symbolic.formula import DIMENSION, Values
from flowopt.symbolic.reading import inputs
from flowopt.symbolic.reading.builder import Builder
from flowopt.symbolic.reading.from_sympy import Translator
from flowopt.symbolic.reading.reader import symbol_for, tree_of, with_lengths
from flowopt.symbolic.reading.shapes import STAIRS, Shape, Shapes, rank_of
from flowopt.symbolic.reading.syntax import Tree
from flowopt.symbolic.reading.vocabulary import resolve
from flowopt.symbolic.rules.maps import MAPS, STEP, THETA, K, Noise, Solver, T, W
from flowopt.symbolic.rules.rule import Line, Rule
from flowopt.symbolic.rules.statements import Statement, statements
from flowopt.symbolic.selections import derived_in

MAX_STATES = 32

_POINT: Shape = (("w", 0),)
_HINTS = {
    **dict.fromkeys(["eta", "lr", "h", "dt", "learning_rate"], "The step size is called step."),
    "x": "The point is called w.",
    "g": "The gradient is grad(w).",
}


def read_rule(
    text: str, state: Any, params: Any, *, is_flow: bool, solvers: Collection[str] = ()
) -> tuple[Rule, Values]:
    """A rule and the values of its parameters. `solvers` are the further functions of a built-in scheme."""
    state, params = inputs.by_name(state, "state"), inputs.by_name(params, "params")
    given = {symbol.name: symbol for symbol in ((W, THETA, T) if is_flow else (W, THETA, STEP, K, T))}
    for name in (*state, *params):
        if name in given or not name.isidentifier() or (name in state and name in params):
            meaning = "has its own meaning in a rule" if name in given else "must be a name, in state= or in params="
            raise FormulaError(f"{name!r} {meaning}. Choose another name.")
    if len(state) > MAX_STATES:
        raise FormulaError(f"The rule has {len(state)} states, and the limit is {MAX_STATES}.")
    found = statements(text, is_flow=is_flow)
    known = {*given, *state, *params, *(line.name for line in found)}
    calls = {*MAPS, *STAIRS, *solvers}
    lines = [line._replace(tree=resolve(line.tree, known, calls)) for line in found]
    first = {name: _first_value(name, value, known, calls) for name, value in state.items()}
    _check_names(lines, first, given, params, is_flow)

    used = set().union(*(tree.names() for tree in (*first.values(), *(line.tree for line in lines))))
    arrays = {name: inputs.parameter(name, value) for name, value in params.items() if name in used}
    ranks = {name: int(isinstance(symbol, Vector)) for name, symbol in given.items()}
    ranks |= {name: found.array.ndim for name, found in arrays.items()}
    shapes = _Shapes(ranks, _state_ranks(lines, first, ranks))
    for name, tree in first.items():
        shapes.assign(name, tree, tree)
    for line in lines:
        shapes.assign(line.name, line.tree, line.place, is_rate=line.is_rate)

    symbols = given | {name: symbol_for(name, ranks[name], shapes) for name in arrays}
    parameters = tuple(symbols[name] for name in arrays)
    builder, built = _Builder(symbols, shapes), []
    for name, tree, is_rate in (
        *((*pair, False) for pair in first.items()),
        *((s.name, s.tree, s.is_rate) for s in lines),
    ):
        formula = builder.finished(tree)
        if name not in symbols or name not in (*given, *first):
            shape = shapes.targets[tree]
            symbols[name] = Vector(name, shapes.axis(shape[0])) if shape else sp.Symbol(name, real=True)
        built.append(Line(symbols[name], formula, is_rate))
    rule = Rule(tuple(built[len(first) :]), tuple(built[: len(first)]), parameters)
    for node in builder.noises if is_flow else ():
        raise node.error("Dynamics are ordinary differential equations. For noise(), write a Scheme.")
    if not is_flow and all(line.formula == line.target for line in rule.lines if line.target in (W, THETA)):
        raise lines[-1].place.error("This rule never moves the point. Set theta or w, as in 'theta = theta - step*v'.")
    try:
        values = with_lengths(
            {symbols[name]: array for name, array in arrays.items()}, (), [], builder.slices | derived_in(rule.formulas)
        )
    except FormulaError as error:
        vectors = [line.target.name for line in rule.states if isinstance(line.target, Vector)]
        remark = f" A state such as {vectors[0]!r} has the point's length: keep A.T @ y, and not y." if vectors else ""
        raise FormulaError(f"{error}{remark}") from None
    return rule, values


def _first_value(name: str, value: Any, known: Collection[str], calls: Collection[str]) -> Tree:
    try:
        return resolve(tree_of(value, Translator(set(known))), known, calls)
    except FormulaError as error:
        raise FormulaError(
            f"The first value of the state {name!r} must be a number, or a formula such as 'grad(w)' or the name of "
            f"an array in params=. {error}"
        ) from None


def _check_names(
    lines: list[Statement], first: Mapping[str, Tree], given: Collection[str], params: Collection[str], is_flow: bool
) -> None:
    known, later = {*given, *params}, {line.name for line in lines}
    for name, tree in first.items():
        _require_known(tree, known, {*later, *first}, f"The first value of {name!r} can use only earlier states.")
        known.add(name)
    rates: set[str] = set()
    remedy = "Move its line up, or " if is_flow else "To keep it from the last step, "
    remedy += "add it to state= with its first value."
    if later.isdisjoint(("w", "theta")):
        remedy = "If it is the point, call it w. " + remedy
    for name, is_rate, tree, place, _ in lines:
        _require_known(tree, known, later, remedy)
        is_state = name in ("w", "theta", *first)
        if name in params or (name in given and not is_state):
            advice = "To let it change, move it to state=." if name in params else "Put this in another name."
            raise place.error(f"{name!r} is a given number or array, and cannot be set. {advice}")
        if is_rate and not is_flow:
            raise place.error(f"A scheme sets {name} itself. For an equation with derivatives, use Dynamics.")
        if is_rate and not is_state:
            raise place.error(f"{name!r} has a derivative but no first value. Add it, as in state={{{name!r}: 0}}.")
        if is_flow and is_state and not is_rate:
            raise place.error(f"In Dynamics, give the derivative {name}'. For an update rule, use Scheme.")
        if is_rate and (name in rates or {name, *rates} >= {"w", "theta"}):
            raise place.error("Give each derivative once, and only one of theta' and w'.")
        rates |= {name} if is_rate else set()
        known.add(name)
    if is_flow and rates.isdisjoint(("w", "theta")):
        raise lines[-1].place.error("These equations never move the point. Give theta' or w'.")


def _require_known(tree: Tree, known: Collection[str], later: Collection[str], remedy: str) -> None:
    for node in tree.walk():
        if node.op == "name" and (name := node.value) not in known:
            if name in later:
                raise node.error(f"{name!r} is read before it is set. {remedy}")
            close = [f"Did you mean {match}?" for match in difflib.get_close_matches(name[:30], known, 1, 0.75)]
            hint = f"Write {name}(w)." if name in MAPS else _HINTS.get(name, "".join(close))
            raise node.error(
                f"{name!r} is not known. {hint} If it is a constant, give it in params=.".replace("  ", " ")
            )
        if node.op == "map" and node.value in MAPS and not MAPS[node.value][1] <= len(node.args) <= MAPS[node.value][2]:
            example = ", ".join(["w", "u", "v"][: MAPS[node.value][1]]).replace("w, u", "w, v", node.value != "third")
            raise node.error(f"{node.value} has the wrong number of arguments. Write {node.value}({example}).")
        if node.op == "map" and len(node.args) != STAIRS.get(node.value, len(node.args)):
            raise node.error(f"{node.value} has the wrong number of arguments. Write floor(a) or mod(a, b).")


def _state_ranks(lines: list[Statement], first: Mapping[str, Tree], given: Mapping[str, int]) -> dict[str, int]:
    """A state that starts as a constant is a vector if it is ever given one. Any other is what it starts as."""
    ranks = dict(given)
    for name, tree in first.items():
        ranks[name] = rank_of(tree, ranks)
    is_open = {name for name, tree in first.items() if all(given.get(own) == 0 for own in tree.names())}
    for _ in range(len(first)):
        for line in lines:
            if line.name not in (*given, *first):
                ranks[line.name] = rank_of(line.tree, ranks)
            elif line.name in is_open:
                ranks[line.name] = max(ranks[line.name], rank_of(line.tree, ranks))
    return {name: min(ranks[name], 1) for name in first}


class _Shapes(Shapes):
    """Names change their shapes as lines set them. Points and states lie along the coordinates."""

    def __init__(self, ranks: Mapping[str, int], states: Mapping[str, int]) -> None:
        super().__init__([], ranks, "w")
        self._fixed = {name: _POINT * rank for name, rank in {"w": 1, "theta": 1, **states}.items()}
        self._current = dict(self._fixed)
        # For the tree of each line, the shape of the name that it sets.
        self.targets: dict[Tree, Shape] = {}

    def assign(self, name: str, tree: Tree, blamed: Any, *, is_rate: bool = False) -> None:
        shape = self._infer(tree)
        if len(shape) == 2:
            raise blamed.error(f"This puts a matrix in {name!r}. Apply it to a vector, as in A @ w.")
        if shape and self._fixed.get(name) == ():
            raise blamed.error(
                f"This puts a vector in {name!r}, which starts as a number. Reduce it with sum, dot or norm, "
                "or start the state at a vector or at a constant."
            )
        if name in ("w", "theta") and not (shape or is_rate):
            raise blamed.error(
                f"This puts one number in {name!r}, which is a point. Give it a vector, such as {name} - step*grad(w)."
            )
        self.targets[tree] = self._current[name] = self._fixed.get(name, shape)
        if shape:
            self.join(*shape, *self.targets[tree])

    def _combine(self, node: Tree, shapes: list[Shape]) -> Shape:
        if node.op == "name" and node.value in self._current:
            return self._current[node.value]
        if node.op == "@" and len(shapes[0]) == 2 and node.args[1].value == 1:
            return shapes[0][:1]  # Derived equations have A @ 1 for the sums of the rows.
        if node.op != "map" or node.value in STAIRS:
            return super()._combine(node, shapes)
        for argument, shape in zip(node.args, shapes, strict=True):
            if len(shape) != 1 and node.value in MAPS:
                found = "a matrix" if shape else "a number"
                raise argument.error(f"This is {found}, but {node.value} takes vectors, as in grad(w) and hess(w, v).")
            self.join(*shape, *_POINT)
        return () if node.value in ("value", "largest") else _POINT


class _Builder(Builder):
    @cached_property
    def noises(self) -> dict[Tree, int]:
        """Each `noise()` in the text is a draw of its own."""
        return {}

    def operate(self, node: Tree, args: list[sp.Expr]) -> sp.Expr:
        if node.op == "^" and args[0].is_Number and args[0] < 0 and _is_whole(args[1]):
            # A negative base has no power that can be differentiated or taken through a logarithm.
            return self.algebra.multiply(sp.cos(sp.pi * args[1]), self.algebra.power(-args[0], args[1]))
        if node.op != "map":
            return super().operate(node, args)
        if node.value in STAIRS:
            whole = self.algebra.apply(sp.floor, self.algebra.divide(*args) if args[1:] else args[0])
            return self.algebra.add(args[0], -self.algebra.multiply(args[1], whole)) if args[1:] else whole
        if node.value == "largest":
            return Largest(*args, DIMENSION)
        if node.value == "noise":
            return Noise(self.noises.setdefault(node, len(self.noises)), *args)
        return MAPS[node.value][0](*args) if node.value in MAPS else Solver(sp.Symbol(node.value), *args)


def _is_whole(count: sp.Expr) -> bool:
    """Whether it depends on k, and is a whole number in every step."""
    return bool(count.has(K) and count.xreplace({K: sp.Dummy(integer=True)}).is_integer)
