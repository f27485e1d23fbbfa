"""Find which nodes are scalars, vectors and matrices, and which of their axes are the same.

Arrays share an axis only when they meet in the formula, never because their lengths happen to agree. So one
compiled formula serves arrays of any size.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import Axis
from flowopt.symbolic.formula import DIMENSION
from flowopt.symbolic.reading.syntax import Node

# One axis of one named array.
Slot = tuple[str, int]
Shape = tuple[Slot, ...]

ACROSS_ELEMENTS = ("sum", "len", "@")
_MATRIX_USE = "A matrix can be scaled, added to a matrix, transposed, and applied to a vector, as in A @ w."


class Shapes:
    """The shape of every node of some trees, given the number of axes of each name."""

    def __init__(self, trees: Iterable[Node], ranks: Mapping[str, int], vector_variable: str | None) -> None:
        self._ranks = ranks
        self._variable = vector_variable
        self._joined: dict[Slot, Slot] = {}
        self.of: dict[Node, Shape] = {}
        for tree in trees:
            self._infer(tree)

    def axis(self, slot: Slot) -> Axis:
        name, position = self._root(slot)
        return DIMENSION if name == self._variable else Axis(f"{'nk'[position]}_{name}")

    def _root(self, slot: Slot) -> Slot:
        while slot in self._joined:
            slot = self._joined[slot]
        return slot

    def _join(self, *slots: Slot) -> None:
        roots = sorted({self._root(slot) for slot in slots}, key=lambda slot: (slot[0] != self._variable, slot))
        self._joined.update(dict.fromkeys(roots[1:], roots[0]))

    def _infer(self, node: Node) -> Shape:
        if node not in self.of:
            self.of[node] = self._combine(node, [self._infer(arg) for arg in node.args])
        return self.of[node]

    def _combine(self, node: Node, shapes: list[Shape]) -> Shape:
        if node.op == "name":
            return tuple((node.value, position) for position in range(self._ranks[node.value]))
        arrays = [shape for shape in shapes if shape]
        if node.op in ACROSS_ELEMENTS and len(arrays) < len(shapes):
            raise node.args[shapes.index(())].error(
                "This is a scalar, but sum, dot, @ and the like need a vector. Give arrays in params=."
            )
        if node.op == "@":
            left, right = shapes
            self._join(left[-1], right[0])
            return left[:-1] + right[1:]
        if not arrays:
            return ()
        if node.op == ".T":
            return shapes[0][::-1]
        if any(len(shape) == 2 for shape in arrays):
            is_scaling = node.op in ("*", "negative") and len(arrays) == 1
            if not (is_scaling or (node.op == "+" and all(len(shape) == 2 for shape in shapes))):
                raise node.error(f"{_MATRIX_USE} Give a vector as a one-dimensional array.")
        for slots in zip(*arrays, strict=True):
            self._join(*slots)
        return () if node.op in ACROSS_ELEMENTS else arrays[0]


def rank_of(node: Node, ranks: Mapping[str, int], scalars: list[Node] | None = None) -> int:
    """The count of a node's axes. Operands that are `scalars`, though they must be vectors, are appended."""
    if node.op == "name":
        return ranks.get(node.value, 0)
    inner = [rank_of(arg, ranks, scalars) for arg in node.args]
    if node.op == "map":
        return int(node.value not in ("value", "largest"))
    if node.op not in ACROSS_ELEMENTS:
        return max(inner, default=0)
    if scalars is not None:
        scalars.extend(arg for arg, k in zip(node.args, inner, strict=True) if not k)
    return max(sum(inner) - 2, 0) if node.op == "@" else 0


def needs_vector(tree: Node, ranks: Mapping[str, int], variables: Iterable[str]) -> Node | None:
    """An operand that must be a vector, and can be one only if a variable is."""
    unknown, scalars = set(variables), list[Node]()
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
