"""SymPy expressions as a flat list of nodes, in which flowopt's own go by a name and not by their class."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import sympy as sp
from sympy.core.function import Application
from sympy.core.relational import Relational

from flowopt.stored import State
from flowopt.symbolic import operations
from flowopt.symbolic.arrays import Apply, ApplyTransposed, Axis, Grid, Matrix, Total, Vector
from flowopt.symbolic.functions import WrightOmega
from flowopt.symbolic.selections import Entries, Selection, pending

# Those that a formula or its `symbolic` may hold. Files hold these keys, so they stay as they are.
NODES: dict[str, Any] = {
    "Axis": Axis,
    "Vector": Vector,
    "Matrix": Matrix,
    "Total": Total,
    "Apply": Apply,
    "ApplyTransposed": ApplyTransposed,
    "WrightOmega": WrightOmega,
    "Grid": Grid,
    "Selection": Selection,
    "Entries": Entries,
    "MatrixProduct": operations.MatrixProduct,
    "Peak": operations.Peak,
    "InverseTransposed": operations.InverseTransposed,
    "Cofactors": operations.Cofactors,
    "Determinant": operations.Determinant,
    "LogDeterminant": operations.LogDeterminant,
    "Others": operations.Others,
    "ElementProduct": operations.ElementProduct,
}
_NAMES = {node: name for name, node in NODES.items()}
_EVALUATING = (sp.Add, sp.Mul, sp.Pow, Application, Relational)


def pack(**groups: Iterable[sp.Basic]) -> State:
    """The nodes, and for each group the places of its expressions among them.

    A node is an atom of SymPy's, or (head, the places of its arguments), with a name and assumptions if it is a symbol.
    """
    nodes: list[Any] = []
    places: dict[sp.Basic, int] = {}

    def place(node: Any) -> int:
        if node not in places:
            head = _NAMES.get(type(node), node.func)
            if isinstance(node, Axis | Vector | Matrix):
                assumptions = dict(sorted(node._assumptions_orig.items()))
                nodes.append((head, tuple(map(place, getattr(node, "axes", ()))), node.name, assumptions))
            else:
                nodes.append((head, tuple(map(place, node.args))) if node.args else node)
            places[node] = len(nodes) - 1
        return places[node]

    return {"nodes": nodes} | {name: tuple(map(place, group)) for name, group in groups.items()}


def unpack(packed: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """The groups. Nothing is evaluated again, since that could cancel what gives a formula its domain."""
    built: list[Any] = []
    for node in packed["nodes"]:
        if isinstance(node, tuple):
            head, places, *symbol = node
            head, arguments = NODES[head] if isinstance(head, str) else head, [built[place] for place in places]
            if symbol:
                node = head(symbol[0], *arguments, **symbol[1])
            else:
                node = head(*arguments, **({"evaluate": False} if issubclass(head, _EVALUATING) else {}))
        built.append(node)
    return {name: tuple(built[place] for place in group) for name, group in packed.items() if name != "nodes"}


def pack_formula(expression: sp.Expr, values: Mapping[sp.Symbol, Any], **groups: Iterable[sp.Basic]) -> State:
    """A formula with its groups of symbols, and the values of its symbols in an order that depends on nothing else."""
    values = pending(values)
    given = sorted(
        (key for key in values if values[key] is not None), key=lambda key: (isinstance(key, Axis), key.name)
    )
    # These follow from the others, each from those before it.
    given += [key for key in values if values[key] is None]
    return {
        "formula": pack(expression=[expression], given=given, **groups),
        "values": [int(values[symbol]) if type(symbol) is Axis else values[symbol] for symbol in given],
        "labels": [getattr(values[symbol], "labels", None) for symbol in given],
    }
