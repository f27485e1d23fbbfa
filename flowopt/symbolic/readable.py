"""Lists of definitions, put back together as formulas for people to read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import sympy as sp


def written_in_full(
    expressions: Sequence[sp.Expr], definitions: Mapping[sp.Symbol, sp.Expr], facts: Sequence[sp.Expr]
) -> list[sp.Expr]:
    meanings: dict[sp.Symbol, sp.Expr] = {}
    for symbol, definition in definitions.items():
        meanings[symbol] = definition.xreplace(meanings)
    return [expression.xreplace(meanings) for expression in expressions]
