"""What each function in a formula asks of its argument."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import sympy as sp

from flowopt.symbolic.formula import Formula
from flowopt.symbolic.operations import DeterminantSign
from flowopt.symbolic.trees import find


@dataclass(frozen=True)
class Requirement:
    """`expression relation 0` must hold wherever `guard` does."""

    expression: sp.Expr
    relation: Literal[">", ">=", "!="]
    guard: sp.Basic = sp.true
    # For the base of a power whose exponent is a parameter: what is needed depends on its value.
    exponent: sp.Expr | None = None

    def guarded(self, condition: sp.Expr) -> sp.Expr:
        """A condition that is met wherever the guard fails."""
        return condition if self.guard is sp.true else sp.Piecewise((condition, self.guard), (1, True), evaluate=False)


@lru_cache(maxsize=256)
def requirements(formula: Formula) -> tuple[Requirement, ...]:
    """All that the formula asks of its variables, innermost first. What involves data is left out."""
    variables, columns = set(formula.variables), set(formula.columns)
    found: dict[Requirement, None] = {}
    seen: set[tuple[sp.Basic, sp.Basic]] = set()

    def visit(node: sp.Basic, guard: sp.Basic) -> None:
        if node.is_Atom or (node, guard) in seen:
            return
        seen.add((node, guard))
        if isinstance(node, sp.And):
            # Where a part that is defined everywhere fails, the others are not needed.
            parts = [part for part in node.args if not find(part, lambda inner: bool(asked_by(inner, variables)))]
            guard &= sp.And(*parts)
        if not isinstance(node, sp.Piecewise):
            for argument in node.args:
                visit(argument, guard)
            found.update(dict.fromkeys(replace(need, guard=guard) for need in asked_by(node, variables)))
            return
        untaken, defined = sp.true, sp.false
        for piece, truth in node.args:
            visit(truth, guard & untaken)
            if piece not in (sp.oo, -sp.oo, sp.zoo, sp.nan):
                visit(piece, guard & untaken & truth)
                defined |= untaken & truth
            untaken &= ~truth
        if node.args[-1].cond is not sp.true or any(piece.is_Number and not piece.is_finite for piece, _ in node.args):
            found[Requirement(margin(defined), ">=", guard)] = None

    visit(formula.expression, sp.true)
    found.update(dict.fromkeys(Requirement(assumed, ">=") for assumed in formula.assumed))
    return tuple(
        need
        for need in found
        if (symbols := need.expression.free_symbols | need.guard.free_symbols) & variables and not symbols & columns
    )


def asked_by(node: sp.Basic, variables: Set[sp.Symbol] = frozenset()) -> list[Requirement]:
    """What the outermost function of a node needs to be real and finite."""
    u = node.args[-1 if isinstance(node, sp.polygamma) else 0] if node.args else node
    match type(node).__name__:
        case "Pow":
            return _asked_by_power(u, node.args[1], variables)
        case "log" | "loggamma":
            return [Requirement(u, ">")]
        case "LogDeterminant":
            return [Requirement(DeterminantSign(*node.args), ">")]
        case "asin" | "acos":
            return [Requirement(1 + u, ">="), Requirement(1 - u, ">=")]
        case "atanh":
            return [Requirement(1 + u, ">"), Requirement(1 - u, ">")]
        case "acosh":
            return [Requirement(u - 1, ">=")]
        case "LambertW":
            lower_branch = [Requirement(-u, ">")] if node.args[1:] == (-1,) else []
            return [Requirement(u + sp.exp(-1), ">="), *lower_branch]
        case "tan":
            return [Requirement(sp.cos(u), "!=")]
        case "cot":
            return [Requirement(sp.sin(u), "!=")]
        case "gamma" | "polygamma":
            return [Requirement(u, "!=")]
    return []


def _asked_by_power(base: sp.Expr, exponent: sp.Expr, variables: Set[sp.Symbol]) -> list[Requirement]:
    if exponent.is_Integer:
        return [Requirement(base, "!=")] if exponent < 0 else []
    if exponent.is_number:
        return [Requirement(base, ">" if exponent < 0 else ">=")]
    if exponent.free_symbols & variables:
        return [Requirement(base, ">")]
    return [Requirement(base, ">=", exponent=exponent)]


def margin(truth: sp.Basic, holds: bool = True) -> sp.Expr:
    """An expression that is positive where a Boolean holds (or fails), apart from a set without volume."""
    if isinstance(truth, sp.Not):
        return margin(truth.args[0], not holds)
    if isinstance(truth, sp.ITE):
        return margin(truth.to_nnf(simplify=False), holds)
    if isinstance(truth, sp.And | sp.Or):
        extremum, neutral = (sp.Min, 1) if isinstance(truth, sp.And) == holds else (sp.Max, -1)
        parts = {margin(part, holds) for part in truth.args} - {sp.Integer(neutral)} or {sp.Integer(neutral)}
        return sp.Integer(-neutral) if -neutral in parts else extremum(*parts, evaluate=False)
    if isinstance(truth, sp.Gt | sp.Ge | sp.Lt | sp.Le):
        return truth.gts - truth.lts if holds else truth.lts - truth.gts
    return sp.S.One if (truth is sp.true or isinstance(truth, sp.Ne)) == holds else sp.S.NegativeOne
