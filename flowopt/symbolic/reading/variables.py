"""Which names of a formula are its variables, and what shapes they have."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import Vector
from flowopt.symbolic.formula import Block, packed
from flowopt.symbolic.reading.shapes import ON_ARRAYS, needs_vector
from flowopt.symbolic.reading.syntax import MAX_VARIABLES, USE_VECTORS, Tree, plain_name

MAX_BLOCKS = 100
_SYMBOLS = sp.Symbol | sp.IndexedBase | sp.MatrixSymbol


class Declared(NamedTuple):
    """What `variables=` says."""

    # Names or symbols, in order. None if it was not given.
    listed: list[Any] | None = None
    # If any has a shape that is not ().
    blocks: tuple[Block, ...] = ()
    # Whether all are said to be numbers.
    are_scalars: bool = False


def read_variables(variables: Any) -> Declared:
    if variables is None:
        return Declared()
    if isinstance(variables, str):
        variables = variables.replace(",", " ").split()
    elif isinstance(variables, set | frozenset):
        raise FormulaError("variables= gives an order, so it must be a list and not a set.")
    listed = [variables] if isinstance(variables, _SYMBOLS) or not np.iterable(variables) else list(variables)
    for item in listed:
        if not (isinstance(item, _SYMBOLS) or (isinstance(item, str) and plain_name(item).isidentifier())):
            raise FormulaError(f"variables= takes names or Symbols, as in 'x, y', not {item!r}.")
    if not isinstance(variables, Mapping):
        return Declared(listed)
    blocks = packed((plain_name(name), _shape(plain_name(name), shape)) for name, shape in variables.items())
    if not any(block.shape for block in blocks):
        return Declared(listed, (), are_scalars=True)
    if len(blocks) > MAX_BLOCKS:
        raise FormulaError(f"variables= has {len(blocks):,} shapes, and the limit is {MAX_BLOCKS}. Join some in one.")
    return Declared(listed, blocks)


def _shape(name: str, given: Any) -> tuple[int, ...]:
    try:
        lengths = list(given) if isinstance(given, tuple | list) else [given]
        shape = tuple(operator.index(n) if not isinstance(n, float) or n % 1 else int(n) for n in lengths)
    except (TypeError, ValueError):
        shape = (0,)
    if len(shape) > 2 or min(shape, default=1) < 1 or isinstance(given, bool):
        raise FormulaError(
            f"The shape of {name!r} must be (), a length such as 3, or (rows, columns), not {repr(given)[:40]}."
        )
    return shape


def variable_names(trees: list[Tree], free: list[str], declared: Declared) -> list[str]:
    names = free if declared.listed is None else [plain_name(item) for item in declared.listed]
    if len(names) > MAX_VARIABLES:
        raise FormulaError(f"The formula has more than {MAX_VARIABLES:,} named variables. {USE_VECTORS}")
    if unknown := set(free).difference(names):
        node = next(n for tree in trees for n in tree.walk() if n.op == "name" and n.value in unknown)
        raise node.error(
            f"{node.value!r} is not among the variables ({some(names) or 'none'}). "
            f"If it is a constant, give params={{{node.value!r}: ...}}."
        )
    return names


def variable_ranks(
    trees: list[Tree], names: list[str], ranks: Mapping[str, int], declared: Declared, stated: Mapping[str, Any]
) -> dict[str, int]:
    """The count of each variable's axes. `ranks` are those of the other names, and SymPy has `stated` some shapes."""
    if declared.blocks:
        return {block.name: len(block.shape) for block in declared.blocks}
    if declared.are_scalars:
        return dict.fromkeys(names, 0)
    operand = next(filter(None, (needs_vector(tree, ranks, names) for tree in trees)), None)
    if operand or any(isinstance(item, Vector) for item in declared.listed or ()) or any(map(stated.get, names)):
        if len(names) > 1:
            raise (operand or trees[0]).error(
                f"A formula in the vector form has one variable, but this has {some(names)}. Give the values of the "
                f"others in params=, or the shapes of all, as in variables={{{names[0]!r}: 3, {names[1]!r}: 3}}."
            )
        return dict.fromkeys(names, 1)
    if len(names) != 1 or names[0] in stated:
        return dict.fromkeys(names, 0)
    return {names[0]: any(node.op in ON_ARRAYS and names[0] in node.names() for tree in trees for node in tree.walk())}


def some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:8]) + ", ..." * (len(names) > 8)
