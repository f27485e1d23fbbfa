"""The order in which a graph is computed: which loops there are, and what is kept in memory between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from flowopt.kernels.graph import CONDITIONS, REDUCTIONS, Column, Name, Node, Place, Value, below

# A node that takes more simple operations than this is kept for later loops, and not computed again.
_CHEAP = 4
_COSTS = {"function": 20, "sqrt": 10, "/": 10}
LEAVES = ("number", "parameter", "length", "array", "element", "turn")


class Output(NamedTuple):
    place: Place
    value: Value
    # None stands for one row.
    axis: Name | None
    # Where the same quantity is read from, if the graph is a step that can be repeated.
    source: Place | None = None
    # Whether the alarm is NaN unless this is finite.
    is_checked: bool = False


@dataclass
class Loop:
    """One pass along an axis, or with no axis one over the runs alone."""

    axis: Name | None
    stores: list[tuple[Place, Node]] = field(default_factory=list)
    # What is stored once, in one row, although the loop has an axis.
    numbers: list[tuple[Place, Node]] = field(default_factory=list)
    reductions: list[tuple[Place, Node]] = field(default_factory=list)
    checked: list[Node] = field(default_factory=list)
    # The nodes to compute, in order, and where those of them lie that an earlier loop has left in memory.
    nodes: list[Node] = field(default_factory=list)
    kept: dict[Node, Place] = field(default_factory=dict)

    @property
    def roots(self) -> list[Node]:
        return [*(node for _, node in self.stores), *(node.args[0] for _, node in self.reductions), *self.checked]


class Invocation(NamedTuple):
    call: Node
    blocks: list[Place]


class LoopOrder:
    """Loops and calls. Unless inputs and outputs `may_overlap`, each output is stored as soon as it is known."""

    def __init__(self, outputs: Sequence[Output], *, may_overlap: bool) -> None:
        self.steps: list[Loop | Invocation] = []
        # The scratch arrays by name, with their axes, and the count of rows in the one that holds all the numbers.
        self.scratch: dict[str, Name] = {}
        self.rows, self.may_overlap = 0, may_overlap
        self.outputs = [part for output in outputs for part in _parts(output)]
        self.nodes = below([output.value for output in self.outputs])  # type: ignore[misc]
        self._kept: dict[Node, Place] = {node: node.value for node in self.nodes if node.op == "input"}
        self._homes = {} if may_overlap else {(o.value, o.axis): o.place for o in reversed(self.outputs)}
        self._results = {(node.args[0], node.value): node for node in self.nodes if node.op == "result"}

        last = max(node.level for node in self.nodes)
        for level in range(1, last + 1):
            self._add_level([node for node in self.nodes if node.level == level and node.op in (*REDUCTIONS, "call")])
        loops: dict[Name | None, Loop] = {}
        for place, node, axis, _, is_checked in self.outputs:
            assert isinstance(node, Node)
            loop = loops.setdefault(axis, Loop(axis))
            loop.stores += [(place, node)] * (self._kept.get(node) != place)
            loop.checked += [node] * is_checked
        self._add_loops(list(loops.values()), [])
        if may_overlap and all(isinstance(step, Loop) for step in self.steps):
            for name in list(self.scratch):
                self._move_into_output(Place(name))

    @property
    def is_flat(self) -> bool:
        """Whether it is one loop, which can then take many steps without going through memory."""
        return len(self.steps) == 1

    def _move_into_output(self, scratch: Place) -> None:
        """Keep a scratch array where an output will lie, if what was there is no longer read."""
        loops: Any = self.steps
        first, node = next((k, node) for k, loop in enumerate(loops) for place, node in loop.stores if place == scratch)
        axis = self.scratch[str(scratch.block)]
        *earlier, final = (loop for loop in loops if loop.axis == axis)
        busy = {place for loop in loops[first + 1 :] for place in loop.kept.values()}
        busy |= {place for loop in earlier for place, _ in loop.stores}
        free = [o for o in self.outputs if o.source and o.axis == axis and busy.isdisjoint((o.source, o.place))]
        if not free:
            return
        home = min(free, key=lambda output: output.value != node)
        final.stores = [store for store in final.stores if store != (home.place, node)]
        for loop in loops:
            loop.stores = [(home.place if place == scratch else place, stored) for place, stored in loop.stores]
            loop.kept = {kept: home.place if place == scratch else place for kept, place in loop.kept.items()}
        del self.scratch[str(scratch.block)]

    def _add_level(self, nodes: list[Node]) -> None:
        loops: dict[Name | None, Loop] = {}
        invocations, found = [], {}

        def store(place: Place, node: Node, axis: Name | None) -> None:
            if node.op != "stack":
                loops.setdefault(axis, Loop(axis)).stores.append((place, node))
            for i, entry in enumerate(node.args if node.op == "stack" else ()):
                store(place.after(i), entry, None)

        for node in nodes:
            if node.op in REDUCTIONS:
                found[node] = self._room(None, None)
                loops.setdefault(node.value, Loop(node.value)).reductions.append((found[node], node))
                continue
            blocks = []
            for k, (axis, is_written, position) in enumerate(node.value.blocks):
                content, result = None if position is None else node.args[position], self._results.get((node, k))
                if content is None or is_written or not (place := self._holding(content, axis, found)):
                    place = self._room(result if is_written else content, axis)
                    if content is not None:
                        store(place, content, axis)
                        found |= {} if is_written or content.axis != axis else {content: place}
                found |= {result: place} if result else {}
                blocks.append(place)
            invocations.append(Invocation(node, blocks))
        ahead = [node for node in self.nodes if node.level > nodes[0].level and node.op in (*REDUCTIONS, "call")]
        later = [*(arg for node in ahead for arg in node.args), *(output.value for output in self.outputs)]
        self._add_loops(list(loops.values()), later, found)  # type: ignore[arg-type]
        self.steps += invocations
        self._kept |= found

    def _add_loops(self, loops: list[Loop], later: list[Node], coming: dict[Node, Place] | None = None) -> None:
        coming = coming or {}
        for k, loop in enumerate(loops):
            loop.nodes = below(loop.roots, self._is_known)
            loop.kept = {node: self._kept[node] for node in loop.nodes if node in self._kept}
            loop.kept |= {n: self._kept[n.args[0]].after(n.value) for n in loop.nodes if _is_row_of_result(n)}
            costs = self._costs(loop.nodes)
            worth = {node for node, cost in costs.items() if cost > _CHEAP and node.op not in CONDITIONS}
            worth |= {node for node, cost in costs.items() if cost and (node, node.axis) in self._homes}
            needed = [*later, *(root for other in loops[k + 1 :] for root in other.roots)]
            ends = worth | set(coming)
            for node in below(needed, partial(self._is_at_hand, ends)):
                # What was kept a moment ago may have made it cheap.
                is_worth = node in worth and (
                    (node, node.axis) in self._homes or not (node.axis and self._is_cheap(node))
                )
                if is_worth and node not in coming:
                    self._kept[node] = self._room(node, node.axis)
                    (loop.stores if node.axis else loop.numbers).append((self._kept[node], node))
            self.steps += [loop] * bool(loop.roots)

    def _is_known(self, node: Node) -> bool:
        return node in self._kept or node.op in LEAVES

    def _is_at_hand(self, ends: set[Node], node: Node) -> bool:
        return node in ends or self._is_known(node)

    def _is_cheap(self, node: Node) -> bool:
        return self._costs(below([node], self._is_known))[node] <= _CHEAP

    def _costs(self, nodes: list[Node]) -> dict[Node, int]:
        costs: dict[Node, int] = {}
        for node in nodes:
            costs[node] = 0 if self._is_known(node) else _COSTS.get(node.op, 1) + sum(map(costs.__getitem__, node.args))
        return costs

    def _holding(self, node: Node, axis: Name | None, found: dict[Node, Place]) -> Place | None:
        """Where a block with this content lies already."""
        if node.op == "stack":
            rows = [
                self._kept[n.args[0]].after(n.value) if _is_row_of_result(n) else self._kept.get(n) for n in node.args
            ]
            return rows[0] if rows[0] and all(row == rows[0].after(i) for i, row in enumerate(rows)) else None
        return self._kept.get(node, found.get(node)) if node.axis == axis else None

    def _room(self, node: Node | None, axis: Name | None) -> Place:
        if (home := self._homes.pop((node, axis), None)) is not None:
            return home
        if axis is None:
            self.rows += 1
            return Place("numbers", self.rows - 1)
        self.scratch[name := f"array{len(self.scratch)}"] = axis
        return Place(name)


def _is_row_of_result(node: Node) -> bool:
    return node.op == "element" and node.args[0].op == "result"


def _parts(output: Output) -> list[Output]:
    """An output along coordinates that are written out is one for each of them."""
    graph = output.value.graph
    if not (isinstance(output.value, Column) or graph.is_unrolled(output.axis)):
        return [output]
    place, value, _, source, is_checked = output
    rows = enumerate(graph.entries(value))
    return [Output(place.after(i), entry, None, source and source.after(i), is_checked) for i, entry in rows]
