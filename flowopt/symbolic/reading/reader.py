"""Read formulas, with their parameters and data."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy as sp

from flowopt.arrays import Given
from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import Axis, Matrix, Vector
from flowopt.symbolic.constants import exact
from flowopt.symbolic.formula import ROWS, Formula, Values
from flowopt.symbolic.reading import inputs
from flowopt.symbolic.reading.builder import build
from flowopt.symbolic.reading.from_sympy import Translator
from flowopt.symbolic.reading.parser import parse
from flowopt.symbolic.reading.shapes import ACROSS_ELEMENTS, Shapes, agreed_lengths, needs_vector
from flowopt.symbolic.reading.syntax import MAX_VARIABLES, USE_VECTORS, Node, natural_order, plain_name
from flowopt.symbolic.reading.vocabulary import resolve

_KINDS = ("a number", "a vector", "a matrix")


def read(
    source: Any, *, variables: Any = None, params: Any = None, data: Any = None
) -> tuple[Formula, dict[sp.Symbol, Any]]:
    """Read one scalar formula. See `read_all`."""
    (formula,), values = read_all([source], variables=variables, params=params, data=data)
    return formula, values


def read_all(
    sources: Sequence[Any], *, variables: Any = None, params: Any = None, data: Any = None, elementwise: bool = False
) -> tuple[list[Formula], dict[sp.Symbol, Any]]:
    """Read several formulas over one set of variables, parameters and data.

    Parameters
    ----------
    sources : sequence of str, SymPy expressions or numbers
    variables : str, or sequence of str or Symbol, optional
        The variables in order. By default, all other names in natural order.
        A `Vector` forces the vector form.
    params : mapping, optional
        Numbers, vectors of shape (n,), and dense or sparse matrices of shape (n, k). Unused ones are ignored.
    data : mapping or DataFrame, optional
        Columns of shape (m,) or (m, k). Unused ones are ignored.
    elementwise : bool
        Whether a formula may be a vector along the variable's axis, as an inverse gradient is.

    Returns
    -------
    formulas : list of Formula
        They all list the same variables, parameters and columns.
    values : dict
        The value of each parameter and column, and the length of each axis that has one.
    """
    params, data = inputs.by_name(params, "params"), inputs.by_name(data, "data")
    listed = _listed(variables)
    declared = [*map(plain_name, listed or ()), *params, *data]
    for name, count in Counter(declared).items():
        if count > 1:
            raise FormulaError(f"{name!r} is declared twice. Give it once, in variables=, params= or data=.")
    translator = Translator(set(declared))
    trees = [resolve(tree_of(source, translator), set(declared)) for source in sources]
    used = sorted(set().union(*(tree.names() for tree in trees)), key=natural_order)
    given = {name: inputs.parameter(name, params[name]) for name in used if name in params}
    columns = {name: inputs.column(name, data[name]) for name in used if name in data}
    if data and not columns:
        raise FormulaError(f"The formula uses none of the data's columns, which are {_some(data)}.")
    ranks = {name: found.array.ndim - (name in columns) for name, found in (given | columns).items()}
    names = _variable_names(trees, [name for name in used if name not in ranks], listed)
    for symbol in listed or ():
        if isinstance(symbol, sp.Basic):
            translator.note_sign(symbol)

    is_vector = _is_vector_form(trees, names, ranks, listed, translator.shapes)
    ranks |= dict.fromkeys(names, int(is_vector))
    for name, shape in translator.shapes.items():
        if len(shape) != ranks[name]:
            raise FormulaError(f"The formula uses {name!r} as {_KINDS[len(shape)]}, but it is {_KINDS[ranks[name]]}.")
    shapes = Shapes(trees, ranks, names[0] if is_vector else None)
    for tree in trees:
        _require_scalar(tree, shapes, names[0] if elementwise and is_vector else None)
    symbols = {name: symbol_for(name, rank, shapes) for name, rank in ranks.items()}

    signs = [sign * symbols[name] for name, sign in translator.signs.items() if ranks[name] < 2]
    groups = [tuple(symbols[name] for name in group) for group in (names, given, columns)]
    formulas = []
    for tree in trees:
        expression, forgotten = build(tree, symbols, shapes)
        formulas.append(Formula(expression, groups[0], groups[1], groups[2], tuple(dict.fromkeys(signs + forgotten))))
    stated = [
        (axis, int(length), f"the formula gives {name!r} length {length}")
        for name, shape in translator.shapes.items()
        for axis, length in zip(inputs.axes_of(symbols[name]), shape, strict=True)
        if length.is_Integer
    ]
    # The first labels along an axis set its order: those of the data, and then as the user listed them.
    arrays = given | columns
    new = {symbols[name]: arrays[name] for name in (*data, *params) if name in arrays}
    return formulas, with_lengths(new, groups[2], stated, {})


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
                raise FormulaError(f"The formula has no {kind} {name!r}. It has {_some(known) or 'none'}.")
            old, new = values[known[name]], convert(name, value)
            if new.array.ndim != np.ndim(old):
                raise FormulaError(
                    f"The {kind} {name!r} must stay {_KINDS[np.ndim(old)]}, but has shape {new.array.shape}."
                )
            updated[known[name]] = new
    return with_lengths(updated, formula.columns, [], values)


def tree_of(source: Any, translator: Translator) -> Node:
    if isinstance(source, str):
        return parse(source)
    if isinstance(source, sp.MatrixBase) and source.shape == (1, 1):
        source = source[0]
    if isinstance(source, sp.Basic):
        return translator.translate(source)
    if isinstance(source, numbers.Rational):
        return Node("number", value=sp.Rational(int(source.numerator), int(source.denominator)))
    if isinstance(source, numbers.Real):
        return Node("number", value=exact(float(source)))
    raise FormulaError(f"A formula is a string or a scalar SymPy expression, not a {type(source).__name__}.")


def _listed(variables: Any) -> list[Any] | None:
    if variables is None:
        return None
    if isinstance(variables, str):
        variables = variables.replace(",", " ").split()
    elif isinstance(variables, set | frozenset):
        raise FormulaError("variables= gives an order, so it must be a list and not a set.")
    symbol_types = sp.Symbol | sp.IndexedBase | sp.MatrixSymbol
    is_one = isinstance(variables, symbol_types) or not np.iterable(variables)
    listed = [variables] if is_one else list(variables)
    for item in listed:
        if not (isinstance(item, symbol_types) or (isinstance(item, str) and plain_name(item).isidentifier())):
            raise FormulaError(f"variables= takes names or Symbols, as in 'x, y', not {item!r}.")
    return listed


def _variable_names(trees: list[Node], free: list[str], listed: list[Any] | None) -> list[str]:
    names = free if listed is None else [plain_name(item) for item in listed]
    if len(names) > MAX_VARIABLES:
        raise FormulaError(f"The formula has more than {MAX_VARIABLES:,} named variables. {USE_VECTORS}")
    if unknown := set(free).difference(names):
        node = next(n for tree in trees for n in tree.walk() if n.op == "name" and n.value in unknown)
        raise node.error(
            f"{node.value!r} is not among the variables ({_some(names) or 'none'}). "
            f"If it is a constant, give params={{{node.value!r}: ...}}."
        )
    return names


def _is_vector_form(
    trees: list[Node],
    names: list[str],
    ranks: Mapping[str, int],
    listed: list[Any] | None,
    stated: Mapping[str, tuple[sp.Expr, ...]],
) -> bool:
    operand = next(filter(None, (needs_vector(tree, ranks, names) for tree in trees)), None)
    is_declared = any(isinstance(item, Vector) for item in listed or ()) or any(map(stated.get, names))
    if operand or is_declared:
        if len(names) > 1:
            raise (operand or trees[0]).error(
                f"A formula in the vector form has one variable, but this has {_some(names)}. "
                "Give the values of the others in params=."
            )
        return True
    if len(names) != 1 or names[0] in stated:
        return False
    return any(node.op in ACROSS_ELEMENTS and names[0] in node.names() for tree in trees for node in tree.walk())


def _require_scalar(tree: Node, shapes: Shapes, along: str | None) -> None:
    """Refuse an array, unless it is a vector along the variable `along`."""
    shape = shapes.of[tree]
    if not shape or (along and [shapes.axis(slot) for slot in shape] == [shapes.axis((along, 0))]):
        return
    node = tree
    while node.op != "@" and node.args:
        node = next(arg for arg in node.args if shapes.of[arg])
    subject = repr(node.value) if node.op == "name" else "This product"
    remedy = "Wrap it in sum()." if len(shapes.of[node]) == 1 else "Apply it to a vector, as in dot(w, Q @ w)."
    raise node.error(f"{subject} is {_KINDS[len(shapes.of[node])]}, but a formula must give one number. {remedy}")


def symbol_for(name: str, rank: int, shapes: Shapes) -> sp.Symbol:
    axes = [shapes.axis((name, position)) for position in range(rank)]
    return (Vector, Matrix)[rank - 1](name, *axes) if rank else sp.Symbol(name, real=True)


def with_lengths(
    new: Mapping[sp.Symbol, Given], columns: Sequence[sp.Symbol], stated: list[tuple[Axis, int, str]], old: Values
) -> dict[sp.Symbol, Any]:
    values = {**old, **{symbol: found.array for symbol, found in new.items()}}

    def claims() -> Iterator[tuple[Axis, int, str]]:
        for symbol, value in values.items():
            shape = np.shape(value)
            words = ("length {}",) if len(shape) == 1 else ("{} rows", "{} columns")
            for k, axis in enumerate(inputs.axes_of(symbol), start=symbol in columns):
                yield axis, shape[k], f"{symbol.name!r} has {words[k].format(shape[k])}"

    rows = {ROWS: inputs.count_rows({symbol.name: values[symbol] for symbol in columns})} if columns else {}
    return {**old, **inputs.aligned(new, agreed_lengths([*stated, *claims()]) | rows, columns, old)}


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:8]) + ", ..." * (len(names) > 8)
