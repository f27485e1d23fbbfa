"""The independent parts of a potential. Parts that differ only in their names share one solution."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy as sp

from flowopt.symbolic.domains.separation import independent_parts
from flowopt.symbolic.formula import Formula
from flowopt.symbolic.trees import substitution


@dataclass(frozen=True)
class Inverse:
    """The primal point as a function of the dual one.

    It is valid exactly where all `conditions` are non-negative and the result is finite and in the domain.
    """

    # One for each named variable, or the typical element in the vector form.
    expressions: tuple[sp.Expr, ...]
    conditions: tuple[sp.Expr, ...] = ()


@dataclass(frozen=True)
class Component:
    variables: tuple[sp.Symbol, ...]
    duals: tuple[sp.Symbol, ...]
    gradient: tuple[sp.Expr, ...]
    # Those of the domain.
    conditions: tuple[sp.Expr, ...]
    potential: sp.Expr = field(compare=False)


class Family(NamedTuple):
    """Components of one shape."""

    first: Component
    members: list[Component]

    def copies(self, expressions: Sequence[sp.Expr]) -> Iterator[tuple[Component, tuple[sp.Expr, ...]]]:
        """Each member, with its own version of expressions in the first one's dual variables."""
        for member in self.members:
            rename = substitution(dict(zip(self.first.duals, member.duals, strict=True)))
            yield member, tuple(map(rename, expressions))


def components_of(
    formula: Formula, duals: Sequence[sp.Symbol], gradient: Sequence[sp.Expr], conditions: tuple[sp.Expr, ...]
) -> list[Component]:
    dual_of, slope_of = (dict(zip(formula.variables, entries, strict=True)) for entries in (duals, gradient))
    return [
        Component(variables, tuple(map(dual_of.get, variables)), tuple(map(slope_of.get, variables)), own, part)
        for part, variables, own in independent_parts(formula.expression, formula.variables, conditions)
    ]


def families(components: Sequence[Component], parts: Callable[[Component], Sequence[sp.Expr]]) -> list[Family]:
    """Groups the components whose domains and `parts` are alike."""
    if len(components) == 1:
        return [Family(components[0], list(components))]
    found: dict[tuple[sp.Expr, ...], Family] = {}
    for component in components:
        symbols = (*component.variables, *component.duals)
        names = {symbol: sp.Symbol(f"[{k}]", real=True) for k, symbol in enumerate(symbols)}
        shape = tuple(map(substitution(names), (*parts(component), *component.conditions)))
        found.setdefault(shape, Family(component, [])).members.append(component)
    return list(found.values())
