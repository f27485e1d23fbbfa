"""Find which nodes are scalars, vectors and matrices, and which of their axes are the same.

Arrays share an axis only when they meet in the formula, never because their lengths happen to agree. So one
compiled formula serves arrays of any size.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import UNIT, Axis, Grid
from flowopt.symbolic.formula import DIMENSION
from flowopt.symbolic.reading.syntax import Tree
from flowopt.symbolic.selections import spell_key

# One axis of one named array, or of a slice.
Slot = tuple[str, int]
Shape = tuple[Slot, ...]
# The axis that None adds in an index. It stretches to any length.
NEW_AXIS: Slot = ("", 0)

# Each has an axis for its value, or None for all of them. "norm" is the sum in a norm with a given order.
REDUCTIONS = ("sum", "len", "prod", "logsumexp", "norm")
# Elementwise functions with their counts of arguments. They jump, so only rules have them.
STAIRS = {"floor": 1, "mod": 2}
OF_SQUARE = ("trace", "logdet", "det", "inv")
ON_ARRAYS = (*REDUCTIONS, *OF_SQUARE, "@", "index", "diag", "outer")
_DECLARE = "Give arrays in params=, or variables with shapes, as in variables={'u': 3, 'X': (3, 3)}."


class Shapes:
    """The shape of every node of some trees, given the number of axes of each name."""

    def __init__(self, trees: Iterable[Tree], ranks: Mapping[str, int], vector_variable: str | None) -> None:
        self._ranks = ranks
        self._variable = vector_variable
        self._joined: dict[Slot, Slot] = {}
        self.of: dict[Tree, Shape] = {}
        for tree in trees:
            self._infer(tree)

    def axis(self, *slots: Slot) -> Axis:
        """That of one slot, or along which an array with these is flattened."""
        if len(slots) != 1:
            return Grid.of(*map(self.axis, slots))
        name, position = self._root(*slots)
        return UNIT if not name else DIMENSION if name == self._variable else Axis(f"{'nk'[position]}_{name}")

    def named(self, name: str) -> Shape:
        return tuple((name, position) for position in range(self._ranks[name]))

    def join(self, *slots: Slot) -> Slot:
        """Make them one axis."""
        roots = {self._root(slot) for slot in slots} - {NEW_AXIS}
        first, *others = sorted(roots, key=lambda slot: (slot[0] != self._variable, slot)) or [NEW_AXIS]
        self._joined.update(dict.fromkeys(others, first))
        return first

    def _root(self, slot: Slot) -> Slot:
        while slot in self._joined:
            slot = self._joined[slot]
        return slot

    def _infer(self, node: Tree) -> Shape:
        if node not in self.of:
            self.of[node] = self._combine(node, [self._infer(arg) for arg in node.args])
        return self.of[node]

    def _combine(self, node: Tree, shapes: list[Shape]) -> Shape:
        if node.op == "name":
            return self.named(node.value)
        if node.op in ON_ARRAYS and () in shapes:
            raise node.args[shapes.index(())].error(
                f"This is a scalar, but sum, dot, @ and the like need a vector. {_DECLARE}"
            )
        if node.op in ON_ARRAYS:
            return _reduced(node, *shapes) if node.op in REDUCTIONS else self._of_arrays(node, *shapes)
        if node.op == ".T":
            return shapes[0][::-1]
        # As in NumPy, the last axes meet.
        rank = max(map(len, shapes), default=0)
        return tuple(self.join(*(shape[k] for shape in shapes if len(shape) >= -k)) for k in range(-rank, 0))

    def _of_arrays(self, node: Tree, first: Shape, second: Shape = ()) -> Shape:
        if node.op == "index":
            return _indexed(node, first)
        if node.op == "outer":
            if len(first + second) > 2:
                raise node.error("outer takes two vectors. For matrices, write X @ Y.T.")
            return first + second
        if node.op == "diag" and len(first) == 1:
            return first * 2
        if node.op != "@" and len(first) == 1:
            raise node.error(f"{node.op} takes a square matrix, but this is a vector. {_DECLARE}")
        meeting = (first[-1], second[0]) if node.op == "@" else first
        if meeting.count(NEW_AXIS) == 1:
            raise node.error("An axis that None adds has length 1, which does not fit here. Leave it out.")
        self.join(*meeting)
        return {"@": first[:-1] + second[1:], "diag": first[:1], "inv": first}.get(node.op, ())


def _reduced(node: Tree, shape: Shape) -> Shape:
    axis = node.value
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise node.error("A vector has one axis, so leave out axis=. For a matrix, write A @ v.")
    if len(shape) == 2 and node.op == "norm" and axis is None:
        raise node.error("norm(X) is the Frobenius norm, and takes no order. For entries, write sum(abs(X)^p).")
    if len(shape) == 2 and node.op == "prod" and axis is not None:
        raise node.error("prod takes no axis. For positive entries, write exp(sum(log(X), axis=0)).")
    return () if axis is None or node.op == "len" or len(shape) == 1 else (shape[1 - axis % 2],)


def _indexed(node: Tree, shape: Shape) -> Shape:
    slots, kept = list(shape), []
    for part in node.value:
        if part is not None and not slots:
            raise node.error(
                f"There are too many indices for a {'vector' if len(shape) == 1 else 'matrix'}. {_DECLARE}"
            )
        slot = NEW_AXIS if part is None else slots.pop(0)
        if slot == NEW_AXIS and part not in (None, 0, (None, None, None)):
            raise node.error("An axis that None adds has length 1. Index it with 0 or a colon.")
        if not isinstance(part, int):
            kept.append(slot if part in (None, (None, None, None)) else (slot[0] + spell_key((part,)), slot[1]))
    if len(kept + slots) > 2:
        raise node.error("This has three axes, and an array has at most two. Leave out a None.")
    return (*kept, *slots)


def rank_of(node: Tree, ranks: Mapping[str, int], scalars: list[Tree] | None = None) -> int:
    """The count of a node's axes. Operands that are `scalars`, though they must be vectors, are appended."""
    if node.op == "name":
        return ranks.get(node.value, 0)
    inner = [rank_of(arg, ranks, scalars) for arg in node.args]
    if node.op == "map" and node.value not in STAIRS:
        return int(node.value not in ("value", "largest"))
    if node.op not in ON_ARRAYS:
        return max(inner, default=0)
    if scalars is not None:
        scalars.extend(arg for arg, k in zip(node.args, inner, strict=True) if not k)
    if node.op == "index":
        return max(inner[0] + sum((part is None) - isinstance(part, int) for part in node.value), 0)
    if node.op in REDUCTIONS:
        return int(inner[0] == 2 and node.value is not None and node.op != "len")
    return {"@": max(sum(inner) - 2, 0), "diag": 1 if inner[0] == 2 else 2, "outer": 2, "inv": 2}.get(node.op, 0)


def needs_vector(tree: Tree, ranks: Mapping[str, int], variables: Iterable[str]) -> Tree | None:
    """An operand that must be a vector, and can be one only if a variable is."""
    unknown, scalars = set(variables), list[Tree]()
    rank_of(tree, ranks, scalars)
    return next((node for node in scalars if node.names() & unknown), None)


def agreed_lengths(claims: Iterable[tuple[Axis, int, str]]) -> dict[Axis, int]:
    """The length of each axis, from (axis, length, the words for who says so)."""
    first: dict[Axis, tuple[int, str]] = {}
    for axis, length, words in claims:
        known, other = first.setdefault(axis, (length, words))
        if known != length:
            raise FormulaError(f"Lengths do not match: {other}, but {words}. The formula needs them equal.")
    return {axis: length for axis, (length, _) in first.items()}
