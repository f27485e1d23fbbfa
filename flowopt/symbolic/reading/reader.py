"""Read formulas, with their parameters and data."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import sympy as sp

from flowopt.arrays import Given
from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import Axis, Grid, Matrix, Vector
from flowopt.symbolic.constants import exact
from flowopt.symbolic.formula import DIMENSION, ROWS, Block, Formula, Values
from flowopt.symbolic.reading import inputs
from flowopt.symbolic.reading.builder import Builder
from flowopt.symbolic.reading.from_sympy import Translator
from flowopt.symbolic.reading.parser import parse
from flowopt.symbolic.reading.shapes import ON_ARRAYS, Shapes, agreed_lengths
from flowopt.symbolic.reading.syntax import Tree, natural_order, plain_name
from flowopt.symbolic.reading.variables import read_variables, some, variable_names, variable_ranks
from flowopt.symbolic.reading.vocabulary import resolve
from flowopt.symbolic.selections import (
    block_selection,
    completed,
    derived_in,
    packed_vector,
    pending,
    selected,
    side_words,
    stated_lengths,
)

_KINDS = ("a number", "a vector", "a matrix")
Result = Literal["number", "field", "anything"]


def read(
    source: Any, *, variables: Any = None, params: Any = None, data: Any = None
) -> tuple[Formula, dict[sp.Symbol, Any]]:
    """Read one scalar formula. See `read_all`."""
    (formula,), values = read_all([source], variables=variables, params=params, data=data)
    return formula, values


def read_all(
    sources: Sequence[Any], *, variables: Any = None, params: Any = None, data: Any = None, gives: Result = "number"
) -> tuple[list[Formula], dict[sp.Symbol, Any]]:
    """Read several formulas over one set of variables, parameters and data.

    Parameters
    ----------
    sources : sequence of str, SymPy expressions or numbers
    variables : str, sequence of str or Symbol, or mapping, optional
        The variables in order, perhaps with their shapes. By default, all other names in natural order.
        A `Vector` forces the vector form.
    params : mapping, optional
        Numbers, vectors of shape (n,), and dense or sparse matrices of shape (n, k). Unused ones are ignored.
    data : mapping or DataFrame, optional
        Columns of shape (m,) or (m, k). Unused ones are ignored.
    gives : "number", "field" or "anything"
        In a field, each formula has the shape of the variable at its place.

    Returns
    -------
    formulas : list of Formula
        They all list the same variables, parameters and columns.
    values : dict
        The value of each parameter and column, and the length of each axis that has one.
    """
    params, data = inputs.by_name(params, "params"), inputs.by_name(data, "data")
    declared = read_variables(variables)
    known = [*map(plain_name, declared.listed or ()), *params, *data]
    for name, count in Counter(known).items():
        if count > 1:
            raise FormulaError(f"{name!r} is declared twice. Give it once, in variables=, params= or data=.")
    translator = Translator(set(known))
    trees = [resolve(tree_of(source, translator), set(known)) for source in sources]
    used = sorted(set().union(*(tree.names() for tree in trees)), key=natural_order)
    given = {name: inputs.parameter(name, params[name]) for name in used if name in params}
    columns = {name: inputs.column(name, data[name]) for name in used if name in data}
    if data and not columns:
        raise FormulaError(f"The formula uses none of the data's columns, which are {some(data)}.")
    ranks = {name: found.array.ndim - (name in columns) for name, found in (given | columns).items()}
    names = variable_names(trees, [name for name in used if name not in ranks], declared)
    for symbol in declared.listed or ():
        if isinstance(symbol, sp.Basic):
            translator.note_sign(symbol)

    ranks |= variable_ranks(trees, names, ranks, declared, translator.shapes)
    for name, shape in translator.shapes.items():
        if len(shape) != ranks[name]:
            raise FormulaError(f"The formula uses {name!r} as {_KINDS[len(shape)]}, but it is {_KINDS[ranks[name]]}.")
    shapes = Shapes(trees, ranks, names[0] if [ranks[name] for name in names] == [1] else None)
    for k, tree in enumerate(trees if gives != "anything" else ()):
        _require_shape(tree, shapes, names[k] if gives == "field" and k < len(names) else None)
    point, symbols = _variable_symbols(names, ranks, declared.blocks, shapes)
    derived = derived_in(*symbols.values())
    symbols |= {name: symbol_for(name, ranks[name], shapes) for name in given | columns}

    signs = [sign * symbols[name] for name, sign in translator.signs.items() if ranks[name] < 2]
    parameters, fields = (tuple(symbols[name] for name in group) for group in (given, columns))
    formulas = []
    for k, tree in enumerate(trees):
        shape = shapes.named(names[k]) if gives == "field" and k < len(names) else shapes.of[tree]
        builder = Builder(symbols, shapes)
        expression = builder.finished(tree, shape)
        # What must be non-negative, although the expression no longer shows it.
        forgotten = builder.algebra.forgotten(expression)
        assumed, axes = tuple(dict.fromkeys(signs + forgotten)), tuple(map(shapes.axis, shape))
        formulas.append(Formula(expression, point, parameters, fields, assumed, declared.blocks, shape=axes))
        derived |= builder.slices | derived_in(expression, *assumed, Grid.of(*axes))
    stated = [
        (axis, int(length), f"the formula gives {name!r} length {length}")
        for name, shape in translator.shapes.items()
        for axis, length in zip(map(shapes.axis, shapes.named(name)), shape, strict=True)
        if length.is_Integer
    ]
    # The first labels along an axis set its order: those of the data, and then as the user listed them.
    arrays = given | columns
    new = {symbols[name]: arrays[name] for name in (*data, *params) if name in arrays}
    return formulas, with_lengths(new, fields, stated + _whole(declared.blocks), derived)


def rebind(formula: Formula, values: Values, *, params: Any = None, data: Any = None) -> dict[sp.Symbol, Any]:
    """The values of a formula with some parameters or data columns replaced.

    Each keeps its number of dimensions. Lengths may change, as long as they still agree.
    """
    updated = {}
    for keyword, kind, given, symbols, convert in (
        ("params", "parameter", params, formula.parameters, inputs.parameter),
        ("data", "data column", data, formula.columns, inputs.column),
    ):
        known = {symbol.name: symbol for symbol in symbols}
        for name, value in inputs.by_name(given, keyword).items():
            if name not in known:
                raise FormulaError(f"The formula has no {kind} {name!r}. It has {some(known) or 'none'}.")
            old, new = values[known[name]], convert(name, value)
            if new.array.ndim != np.ndim(old):
                raise FormulaError(
                    f"The {kind} {name!r} must stay {_KINDS[np.ndim(old)]}, but has shape {new.array.shape}."
                )
            updated[known[name]] = new
    return with_lengths(updated, formula.columns, _whole(formula.blocks), values)


def tree_of(source: Any, translator: Translator) -> Tree:
    if isinstance(source, str):
        return parse(source)
    if isinstance(source, sp.MatrixBase) and source.shape == (1, 1):
        source = source[0]
    if isinstance(source, sp.Basic):
        return translator.translate(source)
    if isinstance(source, numbers.Rational):
        return Tree("number", value=sp.Rational(int(source.numerator), int(source.denominator)))
    if isinstance(source, numbers.Real):
        return Tree("number", value=exact(float(source)))
    raise FormulaError(f"A formula is a string or a scalar SymPy expression, not a {type(source).__name__}.")


def _variable_symbols(
    names: list[str], ranks: Mapping[str, int], blocks: Sequence[Block], shapes: Shapes
) -> tuple[tuple[sp.Symbol, ...], dict[str, sp.Expr]]:
    """The formula's variables, and what each name stands for."""
    if not blocks or shapes.axis(*shapes.named(names[0])) == DIMENSION:
        symbols = {name: symbol_for(name, ranks[name], shapes) for name in names}
        return tuple(symbols.values()), symbols
    point = packed_vector(blocks)
    selections = [block_selection(block, shapes.axis(*shapes.named(block.name))) for block in blocks]
    return (point,), {name: selected(own, point) for name, own in zip(names, selections, strict=True)}


def _require_shape(tree: Tree, shapes: Shapes, like: str | None) -> None:
    """Refuse an array, unless it has the shape of the variable that it is `like`."""
    shape, wanted = shapes.of[tree], shapes.named(like) if like else ()
    if not shape or len(shape) == len(wanted):
        for slots in zip(shape, wanted, strict=False):
            shapes.join(*slots)
        return
    if like and (wanted or len(shape) == 2):
        raise tree.error(f"This is {_KINDS[len(shape)]}, but the formula for {like!r} must be {_KINDS[len(wanted)]}.")
    node = tree
    while node.op not in ON_ARRAYS and node.args:
        node = next(arg for arg in node.args if shapes.of[arg])
    subject = repr(node.value) if node.op == "name" else "This product" if node.op == "@" else "This"
    remedy = "Wrap it in sum()." if len(shapes.of[node]) == 1 else "Take its trace or sum, or write dot(w, Q @ w)."
    raise node.error(f"{subject} is {_KINDS[len(shapes.of[node])]}, but a formula must give one number. {remedy}")


def symbol_for(name: str, rank: int, shapes: Shapes) -> sp.Symbol:
    axes = [*map(shapes.axis, shapes.named(name))]
    return (Vector, Matrix)[rank - 1](name, *axes) if rank else sp.Symbol(name, real=True)


def with_lengths(
    new: Mapping[sp.Symbol, Given], columns: Sequence[sp.Symbol], stated: list[tuple[Axis, int, str]], old: Values
) -> dict[sp.Symbol, Any]:
    old = pending(old)
    given = {symbol: value for symbol, value in old.items() if value is not None}
    values = {**given, **{symbol: found.array for symbol, found in new.items()}}

    def claims() -> Iterator[tuple[Axis, int, str]]:
        for symbol, value in values.items():
            shape = np.shape(value)
            for k, axis in enumerate(inputs.axes_of(symbol), start=symbol in columns):
                yield axis, shape[k], f"{symbol.name!r} has {side_words(shape)[k]}"

    rows = {ROWS: inputs.count_rows({symbol.name: values[symbol] for symbol in columns})} if columns else {}
    lengths = agreed_lengths([*stated, *stated_lengths(old), *claims()]) | rows
    return dict(completed({**old, **inputs.aligned(new, lengths, columns, old)}))


def _whole(blocks: Sequence[Block]) -> list[tuple[Axis, int, str]]:
    """The claim of some blocks on the length of a point."""
    d, names = sum(block.size for block in blocks), ", ".join(repr(block.name) for block in blocks)
    return [(DIMENSION, d, f"{names} has length {d}")] * bool(blocks)
