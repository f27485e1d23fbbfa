"""Ordinary SymPy for users to see: indexed sums for the vector form, and symbols that never clash."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sympy as sp
from sympy.printing.latex import LatexPrinter
from sympy.printing.precedence import PRECEDENCE

from flowopt.symbolic.arrays import (
    UNIT,
    Apply,
    ApplyTransposed,
    Axis,
    Matrix,
    Operation,
    Reduction,
    Total,
    Vector,
    operand_axis,
)
from flowopt.symbolic.selections import Entries, Selection
from flowopt.symbolic.trees import with_arguments


def conventional(expression: sp.Expr, taken: Iterable[object] = ()) -> sp.Expr:
    """An expression with `Indexed` and `Sum` in place of the vector form's nodes.

    A vector becomes its element i. Indices and lengths avoid the expression's names and those in `taken`.
    An expression in named variables comes back unchanged, as does one with blocks, slices or matrix algebra.
    """
    symbols = expression.atoms(sp.Symbol)
    if expression.has(Selection, Entries, Operation) or not any(isinstance(s, Vector | Matrix | Axis) for s in symbols):
        return expression
    names = _names(taken) | {symbol.name for symbol in symbols if not isinstance(symbol, Axis)}
    axes = sorted((symbol for symbol in symbols if isinstance(symbol, Axis)), key=str)
    arrays = [symbol for symbol in symbols if isinstance(symbol, Vector | Matrix)]
    axes += sorted({axis for array in arrays for axis in array.axes}.difference(axes), key=str)
    lengths = {axis: sp.Symbol(_claim(axis.name, names), integer=True, positive=True) for axis in axes}
    indices: list[sp.Symbol] = []
    unused = (name for name in _index_names() if name not in names)

    def index(level: int) -> sp.Symbol:
        while len(indices) <= level:
            indices.append(sp.Symbol(next(unused), integer=True))
        return indices[level]

    def element(array: sp.Symbol, *levels: int) -> sp.Expr:
        return sp.IndexedBase(array.name, real=True)[tuple(map(index, levels))]

    def convert(node: sp.Basic, level: int) -> sp.Basic:
        if isinstance(node, Vector):
            return element(node, level)
        if isinstance(node, Total | Apply | ApplyTransposed):
            body = convert(node.operand, level + 1)
            if not isinstance(node, Total):
                levels = (level, level + 1) if isinstance(node, Apply) else (level + 1, level)
                body *= element(node.matrix, *levels)
            return sp.Sum(body, (index(level + 1), 0, lengths[operand_axis(node)] - 1))
        if not node.args:
            return lengths.get(node, node)
        return with_arguments(node, [convert(arg, level) for arg in node.args])

    return convert(expression, 0)


class ArrayPrinter(LatexPrinter):
    """Typesets the vector form as it is typed, without indices."""

    def _print(self, node: Any, exp: str | None = None, **options: Any) -> str:
        if isinstance(node, Reduction):
            text = self._print(node.operand)
            head = "sum" if isinstance(node, Total) else "max"
            text = text if node.args[1] == UNIT else rf"\{head}\left({text}\right)"
        elif isinstance(node, Apply | ApplyTransposed):
            text = self._spelled(node.matrix.spelled("@0", transposed=type(node) is not Apply), [node.operand])
        elif isinstance(node, Operation):
            holes = ("1" if operand == 1 else f"@{k}" for k, operand in enumerate(node.operands))
            text = self._spelled(node.spelled(*holes), node.operands)
        else:
            return str(super()._print(node, **options, **({} if exp is None else {"exp": exp})))
        return text if exp is None else f"{{{text}}}^{{{exp}}}"

    def _spelled(self, text: str, operands: Sequence[sp.Expr]) -> str:
        """A node's text, in which @0 and @1 stand for its operands."""

        def part(found: re.Match[str]) -> str:
            if found["hole"]:
                return str(self.parenthesize(operands[int(found["hole"])], PRECEDENCE["Pow"]))
            if name := found["name"]:
                return rf"\operatorname{{{name}}}(" if found["call"] else self._print(sp.Symbol(name))
            return {".T": r"^\top", " @ ": r"\,"}[found[0]]

        return re.sub(r"@(?P<hole>\d)|\.T\b| @ |(?P<name>[^\W\d]\w*)(?P<call>\()?", part, text)


def fresh_symbols(stem: str, variables: Sequence[sp.Symbol], taken: Iterable[object]) -> tuple[sp.Symbol, ...]:
    """A new symbol like each variable: `theta` for one or for a Vector, `theta_x`, `theta_y` for several.

    No name is that of a variable, or among `taken`, which holds names or symbols.
    """
    names = _names([*taken, *variables])
    suffixes = [""] if len(variables) == 1 else [f"_{variable.name}" for variable in variables]
    stem = next(s for s in _variants(stem) if names.isdisjoint(s + suffix for suffix in suffixes))
    return tuple(
        Vector(stem, variable.axis) if isinstance(variable, Vector) else sp.Symbol(stem + suffix, real=True)
        for variable, suffix in zip(variables, suffixes, strict=True)
    )


def _names(items: Iterable[object]) -> set[str]:
    return {str(getattr(item, "name", item)) for item in items if not isinstance(item, Axis)}


def _variants(stem: str) -> Iterator[str]:
    # SymPy typesets the ending "prime" as a prime.
    return (stem + "prime" * count for count in itertools.count())


def _claim(stem: str, names: set[str]) -> str:
    name = next(name for name in _variants(stem) if name not in names)
    names.add(name)
    return name


def _index_names() -> Iterator[str]:
    yield from "ijkl"
    yield from (f"i{number}" for number in itertools.count(1))
