"""A graph with its outputs, which compiles when first used and binds to the values of its parameters."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

from flowopt.kernels.blocks import LANES, VECTOR, Layout
from flowopt.kernels.cache import emitted_code
from flowopt.kernels.emission import Form, emit
from flowopt.kernels.graph import COORDINATES, Builtin, Name, Node
from flowopt.kernels.matrices import multiply
from flowopt.kernels.operations import BINDERS
from flowopt.kernels.routine import Routine
from flowopt.kernels.schedule import Loop, LoopOrder, Output
from flowopt.kernels.team import CHUNK, SHORTEST_SHARED, dispatcher
from flowopt.kernels.threads import thread_count
from flowopt.symbolic.arrays import Matrix
from flowopt.symbolic.formula import DIMENSION, Values
from flowopt.symbolic.selections import completed, is_complete

Routines = Callable[[Hashable], Routine]


class Program:
    """A routine that stores some outputs. If it `repeats`, it is a step: see `emission.Form`."""

    def __init__(
        self, outputs: Sequence[Output], *, repeats: bool = False, may_overlap: bool = True, is_wide: bool = False
    ) -> None:
        self.schedule, self._repeats, self._is_wide = LoopOrder(outputs, may_overlap=may_overlap), repeats, is_wide
        self._code: dict[Form, int] = {}

    def bind(
        self, values: Mapping[str, Values], layout: Layout, routines: Routines | None = None, count: int = LANES
    ) -> Routine:
        """`values` are those of each owner, and `routines` binds the target of each call.

        At most `count` lanes will be in use.
        """
        if self._needs_shapes and not all(map(is_complete, values.values())):
            values = {owner: completed({DIMENSION: layout.d, **own}) for owner, own in values.items()}

        def length(axis: Name) -> int:
            return layout.d if axis == COORDINATES else int(values[axis.owner][axis.symbol])

        stride, longest = layout.stride, max(map(length, self._shared_axes), default=0)
        is_few = stride > 1 and count <= 2 * VECTOR and self._repeats and self.schedule.is_flat
        is_long, is_wide = stride == 1 and longest >= SHORTEST_SHARED, stride > 1 and self._is_wide
        form = Form(stride, 2 * VECTOR if is_few else LANES, self._repeats, is_long, is_wide)
        keys, kinds = list(self._settings), self._kinds
        if form.is_long:
            keys, kinds = [*keys, "team", "partials"], (*kinds, "Routine", "Floats")
        if form not in self._code:
            identity, size = f"{self._identity} {form}", len(self.schedule.nodes)
            self._code[form] = emitted_code(identity, lambda name: emit(name, self.schedule, keys, form), size)

        def setting(key: Any, kind: str) -> Any:
            if kind == "int":
                return length(key)
            if isinstance(key, Name):
                return values[key.owner][key.symbol]
            if isinstance(key, str):
                return layout.rows(self.schedule.rows if key == "numbers" else length(self.schedule.scratch[key]))
            if isinstance(target := key.value.target, Builtin):
                return BINDERS[target.name](stride, *(n if isinstance(n, int) else length(n) for n in target.settings))
            if isinstance(target, tuple) and isinstance(matrix := target[0], Name):
                return multiply(values[matrix.owner][matrix.symbol], target[1], stride)
            assert routines is not None
            return routines(target)

        settings = [setting(*item) for item in self._settings.items()]
        if form.is_long:
            settings += [dispatcher(thread_count()), layout.rows((longest // CHUNK + 1) * len(self.schedule.nodes))]
        routine = Routine(self._code[form], kinds, settings)
        routine.size += (len(self.schedule.nodes) // 2 + layout.d) * stride
        return routine

    @cached_property
    def _settings(self) -> dict[Any, str]:
        """What the frame holds, and the kind of each."""
        kinds = {"parameter": "float", "array": "Floats", "length": "int"}
        settings: dict[Any, str] = {node.value: kinds[node.op] for node in self.schedule.nodes if node.op in kinds}
        settings |= {node: "Routine" for node in self.schedule.nodes if node.op == "call"}
        settings |= dict.fromkeys([*self.schedule.scratch, *["numbers"] * bool(self.schedule.rows)], "Floats")
        axes = [step.axis for step in self.schedule.steps if isinstance(step, Loop) and step.axis]
        axes += [axis for node in self.schedule.nodes if node.op == "input" for axis in node.value.axes]
        return settings | dict.fromkeys([*axes, COORDINATES], "int")

    @cached_property
    def _shared_axes(self) -> set[Name]:
        """Those of the passes that threads may share. There are none beside BLAS, which has threads of its own."""
        targets = [node.value.target for node in self.schedule.nodes if node.op == "call"]
        matrices = [target[0].symbol for target in targets if isinstance(target, tuple) and isinstance(target[0], Name)]
        if any(isinstance(target, Builtin) for target in targets) or Matrix in map(type, matrices):
            return set()
        return {step.axis for step in self.schedule.steps if isinstance(step, Loop) and step.axis}

    @cached_property
    def _needs_shapes(self) -> bool:
        """Whether it makes calls, or has another length than the point's."""
        return "Routine" in self._kinds or self._kinds.count("int") > 1

    @cached_property
    def _kinds(self) -> tuple[str, ...]:
        return tuple(self._settings.values())

    @cached_property
    def _identity(self) -> str:
        """All that the code depends on. Names do not count, so formulas that differ only in those share it."""
        numbers = {key: k for k, key in enumerate((*self._settings, *self.schedule.nodes))}

        def plain(value: Any) -> Any:
            if isinstance(value, Name | Node):
                return numbers.get(value)
            return [*map(plain, value)] if isinstance(value, tuple) else getattr(value, "__name__", value)

        nodes = [(n.op, n.args, n.value.blocks if n.op == "call" else n.value, n.axis) for n in self.schedule.nodes]
        return repr(plain((self._kinds, *nodes, *self.schedule.outputs, self.schedule.may_overlap)))
