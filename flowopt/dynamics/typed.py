"""What typed schemes and typed flows share: their text, their states and their parameters."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import copy
from typing import Any, Self

from flowopt.arrays import read_only
from flowopt.errors import FormulaError
from flowopt.labels import Length, labels_along
from flowopt.model.metric import Metric
from flowopt.model.problem import Problem
from flowopt.model.typeset import short, typeset, typeset_parameters
from flowopt.stored import Stored
from flowopt.symbolic.arrays import axis_of
from flowopt.symbolic.formula import DIMENSION, Formula, Values
from flowopt.symbolic.reading.inputs import by_name, reordered
from flowopt.symbolic.reading.reader import rebind
from flowopt.symbolic.rules.printing import as_latex, as_text
from flowopt.symbolic.rules.reader import read_rule
from flowopt.symbolic.rules.rule import Rule
from flowopt.symbolic.rules.statements import statements


class Typed(Stored):
    """Lines of formulas in a problem's maps."""

    name: str

    def _read(
        self, text: str, state: Any, params: Any, name: Any, *, is_flow: bool, solvers: Collection[str] = ()
    ) -> None:
        if not (isinstance(name, str) and name.strip()):
            raise ValueError(f"name must be some text, not {name!r}.")
        params = by_name(params, "params")
        unset = {name: 1.0 for name, value in params.items() if value is None}
        self._rule, values = read_rule(text, state, params | unset, is_flow=is_flow, solvers=solvers)
        self._values: Values = {symbol: value for symbol, value in values.items() if symbol.name not in unset}
        self.name, self._text = name, "\n".join(line.text for line in statements(text))
        given = by_name(state, "state").values()
        self._state = {
            line.target.name: " ".join(value.split()) if isinstance(value, str) else as_text(line.formula)
            for line, value in zip(self._rule.states, given, strict=True)
        }

    @property
    def params(self) -> dict[str, Any]:
        """The values of the parameters, by name. Arrays are read-only."""
        return {symbol.name: read_only(self._values.get(symbol)) for symbol in self._rule.parameters}

    def with_params(self, /, **params: Any) -> Self:
        """A copy with other values for some parameters. It shares the compiled code."""
        twin, symbols = copy(self), self._rule.parameters
        values = {symbol: self._values.get(symbol, 0.0) for symbol in symbols} | dict(self._values)
        values = rebind(Formula(self._rule.formulas, (), symbols), values, params=params)
        names = {*by_name(params, "params"), *(symbol.name for symbol in self._values)}
        twin._values = {key: value for key, value in values.items() if key not in symbols or key.name in names}
        return twin

    def _require_values(self) -> None:
        for name in (symbol.name for symbol in self._rule.parameters if symbol not in self._values):
            raise FormulaError(
                f"{self.name} has the parameter {name!r}. Give its value, as in .with_params({name}=0.1)."
            )

    def _values_for(self, problem: Problem, d: int) -> Values:
        """Those of the parameters, with any arrays in the order of a problem's coordinates."""
        self._require_values()
        if (length := self._values.get(DIMENSION)) is None:
            return self._values
        if length != d:
            raise FormulaError(f"The arrays of {self.name} are for {length} coordinates, but a point has {d}.")
        order = problem._coordinates.match(labels := self._labels, f"the arrays of {self.name}")[1]
        return self._values if order is None else reordered(self._values, (), order, labels[order])

    @property
    def _key(self) -> tuple[Rule, str]:
        """Equal for those that compute the same thing."""
        from joblib import hash as digest

        return self._rule, digest(self.params)

    @property
    def _labels(self) -> Any:
        return labels_along(self._values.get(DIMENSION))

    def _labelled(self, labels: Any) -> Self:
        if labels is not None and DIMENSION in self._values:
            self._values = {**self._values, DIMENSION: Length.of(len(labels), labels)}
        return self

    def _require_geometry(self, rule: Rule, problem: Problem) -> None:
        if rule.needs_potential and isinstance(problem.geometry, Metric):
            raise ValueError(
                f"{self.name} needs dual coordinates here, and a Metric has none: no theta, dual or primal. "
                "Use a Potential, or a rule in w such as natural_gradient."
            )

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        settings = [f"{name} starts at {first}" for name, first in self._state.items()]
        settings += [f"{name} = {short(value)}" for name, value in self.params.items() if value is not None]
        head = f"{type(self).__name__}({'; '.join([repr(self.name), *settings])})"
        return "\n    ".join([head, *self._text.splitlines()])

    def _repr_latex_(self) -> str:
        params = {name: value for name, value in self.params.items() if value is not None}
        lines = [as_latex(line) for line in self._rule.lines] + [as_latex(line, "_0 &=") for line in self._rule.states]
        return typeset([*lines, *typeset_parameters(params)])


def qualifiers(named: Sequence[tuple[str, Typed | None]]) -> list[str]:
    """What to put after each name so that different rules are told apart: " (beta = 0.5)", " (2)" or nothing."""
    keys = [typed and typed._key for _, typed in named]
    namesakes: dict[str, dict[Any, dict[str, Any]]] = {}
    for (name, typed), key in zip(named, keys, strict=True):
        namesakes.setdefault(name, {})[key] = typed.params if typed else {}
    found = {}
    for name, group in namesakes.items():
        settings = [[f"{p} = {v:.15g}" for p, v in own.items() if isinstance(v, float)] for own in group.values()]
        shared = set.intersection(*map(set, settings))
        texts = [", ".join(setting for setting in own if setting not in shared) for own in settings]
        for number, (key, text) in enumerate(zip(group, texts, strict=True), 1):
            found[name, key] = f" ({text if text and texts.count(text) == 1 else number})" * (len(group) > 1)
    return [found[name, key] for (name, _), key in zip(named, keys, strict=True)]


def columns_of(rule: Rule, d: int) -> dict[str, slice | int]:
    """Where each declared state lies among the rows that they take together."""
    columns: dict[str, slice | int] = {}
    start = 0
    for line in rule.states:
        columns[line.target.name] = slice(start, start + d) if axis_of(line.target) else start
        start += d if axis_of(line.target) else 1
    return columns


def rows_of(rule: Rule, d: int) -> int:
    return sum(d if axis_of(line.target) else 1 for line in rule.states)
