"""A schedule as LLVM vector instructions.

With lanes, a vector holds one coordinate of several runs. With one lane it holds neighbouring coordinates. A step that
is a single loop keeps its state in registers, and works on several vectors at once to hide their latency.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from flowopt.kernels import functions
from flowopt.kernels.blocks import VECTOR
from flowopt.kernels.graph import Name, Node, Place
from flowopt.kernels.native import register_width
from flowopt.kernels.pointers import BLOCKS
from flowopt.kernels.schedule import Invocation, Loop, LoopOrder
from flowopt.kernels.team import CHUNK, JOB
from flowopt.kernels.tracing import DOUBLE, WORD, Bits, Real, constant, declare, intrinsic, splat, where, widened

_FLOATS = DOUBLE.as_pointer()
_ROUTINE = ir.FunctionType(ir.VoidType(), [WORD.as_pointer(), WORD, *[_FLOATS] * BLOCKS])
_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    "==": Real.equals,
    "!=": lambda a, b: ~a.equals(b),
    "&": operator.and_,
    "|": operator.or_,
    "not": operator.invert,
    "negative": operator.neg,
    "abs": abs,
    "sqrt": lambda x: intrinsic("sqrt", x),
    "where": where,
}
# LLVM's time grows faster than the length of a block of code, so long ones are cut.
_LONGEST_BLOCK = 100


class Form(NamedTuple):
    """All that a routine's code depends on beside its schedule."""

    stride: int
    # The most lanes in one vector.
    widest: int
    # If so, its third block begins with the alarm of each lane. Its fourth is "shared" by all the lanes, and begins
    # with how many steps to take, which is 1 unless the schedule is flat.
    repeats: bool
    # If so, threads share its passes, and its settings end with a "team" and room for the "partials" of each chunk.
    is_long: bool
    # If so, it takes two vectors of lanes at a time, and may write to lanes that are not in use.
    is_wide: bool


def emit(name: str, schedule: LoopOrder, settings: Sequence[Any], form: Form) -> ir.Module:
    """A routine whose frame holds the settings: names of parameters and axes, of scratch memory, and calls."""
    module = ir.Module()
    emitter = _Emitter(ir.Function(module, _ROUTINE, name), settings, form)
    carried: Any = {o.source: o.value for o in schedule.outputs if o.source}
    carried = carried if form.repeats and schedule.is_flat else None
    if form.repeats:
        emitter.clear_alarm()
    for k, step in enumerate(schedule.steps):
        if isinstance(step, Invocation):
            emitter.invoke(step)
        elif form.is_long and step.axis:
            chunk = _Emitter(function := ir.Function(module, _ROUTINE, f"{name}_{k}"), settings, form, is_chunk=True)
            chunk.loop(step, carried)
            chunk.builder.ret_void()
            emitter.share(function, step)
        else:
            emitter.loop(step, carried)
    emitter.builder.ret_void()
    return module


class _Emitter:
    """If it `is_chunk`, the function takes the number of a chunk in place of a count of lanes."""

    def __init__(self, function: ir.Function, settings: Sequence[Any], form: Form, *, is_chunk: bool = False) -> None:
        function.attributes.add("nounwind")
        # Or else each register that is spilled would straddle two cache lines.
        function.attributes.alignstack = 8 * register_width()
        self._entry = ir.IRBuilder(function.append_basic_block())
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        self._entry.position_before(self._entry.branch(builder.block))
        self._frame, self._n, *self._blocks = function.args
        self._slots = {
            key: builder.load(builder.gep(self._frame, [WORD(k)])) for k, key in enumerate(settings, start=1)
        }
        self._stride, self._widest, self._is_chunk = form.stride, form.widest, is_chunk
        self._is_wide = form.is_wide
        # Where the code being emitted works: its first lane and coordinate, its width, and which elements count.
        self._lane, self._i, self._width, self._mask = WORD(0), WORD(0), 1, None

    def invoke(self, invocation: Invocation) -> None:
        self._lane = WORD(0)
        self._call(invocation.call, self._n, [self._address(place, None) for place in invocation.blocks])

    def share(self, function: ir.Function, loop: Loop) -> None:
        """Have the team run a pass on each chunk, and then join their results in order."""
        builder, job, self._width = self.builder, self._entry.alloca(WORD, JOB), 1
        for k, pointer in enumerate((function, self._frame, *self._blocks)):
            builder.store(builder.ptrtoint(pointer, WORD), builder.gep(job, [WORD(k)]))
        chunks = builder.udiv(builder.add(self._slots[loop.axis], WORD(CHUNK - 1)), WORD(CHUNK))
        self._call("team", chunks, [builder.bitcast(job, _FLOATS)])
        for k, (op, place) in enumerate(sinks := _sinks(loop)):
            cell = self._cell(self._first(op, place))
            with self._counting(WORD(0), chunks, 1) as chunk:
                part = self._load(self._partial(chunk, k, len(sinks)))
                builder.store(_combined(op, Real(builder, builder.load(cell)), part).value, cell)
            self._store(Real(builder, builder.load(cell)), self._address(place, None))

    def _call(self, setting: Any, n: ir.Value, blocks: list[ir.Value]) -> None:
        frame = self.builder.inttoptr(self._slots[setting], WORD.as_pointer())
        function = self.builder.inttoptr(self.builder.load(frame), _ROUTINE.as_pointer())
        self.builder.call(function, [frame, n, *blocks, *[_FLOATS(None)] * (BLOCKS - len(blocks))])

    def _partial(self, chunk: ir.Value, k: int, count: int) -> ir.Value:
        offset = self.builder.add(self.builder.mul(chunk, WORD(count)), WORD(k))
        return self.builder.gep(self.builder.inttoptr(self._slots["partials"], _FLOATS), [offset])

    def _first(self, op: str, place: Place) -> Real:
        """What a reduction starts from. Several passes may raise the alarm."""
        return self._load(self._address(place, None)) if op == "check" and not self._is_chunk else self._neutral(op)

    def clear_alarm(self) -> None:
        self._width = self._stride
        self._store(Real(self.builder, constant(DOUBLE, 0, self._stride)), self._address(Place(2), None))

    def loop(self, loop: Loop, carried: dict[Place, Node] | None) -> None:
        """If it repeats, `carried` gives what each input is in the next turn."""
        is_serial = any(node.op == "function" and node.value[0] in functions.SERIAL for node in loop.nodes)
        interleaved = 1 if carried is None or is_serial else _interleaved(len(carried))
        width = min(register_width() * interleaved, self._widest)
        if self._stride > 1:
            if carried is None:
                # A long formula waits on its own results. Callers pad lanes to one vector, so the rest is only scratch.
                width = min(width, VECTOR) * (2 if self._is_wide and not is_serial else 1)
            with self._counting(WORD(0), self._n, width) as self._lane:
                self._pass(loop, carried, width, [width])
        elif carried is None:
            # A masked store stalls a scalar load that follows it, which only a costly function makes up for.
            tail = min(width, 4) if any(node.op == "function" for node in loop.nodes) else 1
            self._pass(loop, carried, 1, [1] if is_serial else [2 * width, tail])
        else:
            self._pass(
                loop, carried, 1, [1] if is_serial else [*dict.fromkeys([width, min(width, 2 * register_width())])]
            )

    def _pass(self, loop: Loop, carried: dict[Place, Node] | None, lanes: int, widths: list[int]) -> None:
        """One group of so many lanes. The coordinates are taken by each of the `widths` in turn."""
        builder, self._width = self.builder, lanes
        sinks = _sinks(loop)
        results = [self._first(*sink) for sink in sinks]
        values: dict[Node, Any] = {}
        if carried is None:
            self._compute(loop, [node for node in loop.nodes if not node.axis], values)
            self._store_all(loop.numbers, values, None)
        start, length = WORD(0), WORD(1) if loop.axis is None else self._slots[loop.axis]
        if self._is_chunk:
            start = builder.mul(self._n, WORD(CHUNK))
            end = builder.add(start, WORD(CHUNK))
            length = builder.select(builder.icmp_signed("<", end, length), end, length)
        for width in widths if loop.axis else [lanes]:
            self._width, step = width, width if self._stride == 1 else 1
            is_masked = step > 1 and width == widths[-1] and loop.axis is not None
            end = length if is_masked else builder.and_(length, WORD(-step))
            cells = [self._cell(self._neutral(op)) for op, _ in sinks]
            with self._counting(start, end, step) as self._i:
                self._mask = self._within(length) if is_masked else None
                own, traces = dict(values), []
                if carried is None:
                    self._compute(loop, [node for node in loop.nodes if node.axis], own)
                else:
                    traces.append(self._repeat(loop, carried, own))
                self._store_all(loop.stores, own, loop.axis)
                terms = [self._counted(node.op, self._wide(own[node.args[0]])) for _, node in loop.reductions]
                terms += [self._not_finite([*map(own.__getitem__, loop.checked), *traces])] if loop.checked else []
                for (op, _), cell, term in zip(sinks, cells, terms, strict=True):
                    builder.store(_combined(op, Real(builder, builder.load(cell)), term).value, cell)
            start, self._mask = end, None
            parts = [self._across(op, builder.load(cell), lanes) for (op, _), cell in zip(sinks, cells, strict=True)]
            results = [_combined(op, *pair) for (op, _), *pair in zip(sinks, results, parts, strict=True)]
        self._width = lanes
        for k, ((_, place), result) in enumerate(zip(sinks, results, strict=True)):
            self._store(result, self._partial(self._n, k, len(sinks)) if self._is_chunk else self._address(place, None))

    def _repeat(self, loop: Loop, carried: dict[Place, Node], values: dict[Node, Any]) -> Real:
        """Take the turns. The guards of checked values hold up no later turn, and leave a NaN in the result instead."""
        builder, guards = self.builder, list[Node]()
        self._compute(loop, [node for node in loop.nodes if node.op in ("input", "array", "element")], values)
        inputs = {node: carried[node.value] for node in values if node.op == "input" and node.value in carried}
        for node in [node for node, new in inputs.items() if new in loop.checked]:
            while (new := inputs[node]).op == "where" and new.args[2].op == "number" and math.isnan(new.args[2].value):
                guard, inputs[node], _ = new.args
                guards += [guard] * (guard not in guards)
        trace = self._cell(self._neutral("sum"))
        cells = {node: self._cell(self._wide(values[node])) for node in inputs}
        ends = {node: self._cell(self._neutral("sum")) for node in loop.roots}
        with self._counting(WORD(0), builder.fptosi(builder.load(self._blocks[3]), WORD), 1) as turn:
            own = values | {node: Real(builder, builder.load(cell)) for node, cell in cells.items()}
            own |= {node: Real(builder, builder.sitofp(turn, DOUBLE)) for node in loop.nodes if node.op == "turn"}
            self._compute(loop, loop.nodes, own)
            for node, cell in (*((inputs[node], cell) for node, cell in cells.items()), *ends.items()):
                builder.store(self._wide(own[node]).value, cell)
            for guard in guards:
                builder.store(where(self._wide(own[guard]), Real(builder, builder.load(trace)), math.nan).value, trace)
        values |= {node: Real(builder, builder.load(cell)) for node, cell in ends.items()}
        return Real(builder, builder.load(trace))

    def _compute(self, loop: Loop, nodes: list[Node], values: dict[Node, Any]) -> None:
        builder = self.builder
        for count, node in enumerate(nodes, start=1):
            if node in values:
                continue
            if node in loop.kept:
                values[node] = self._read(loop.kept[node], node.axis)
            elif node.op in _OPERATORS or node.op == "function":
                args = [values[arg] for arg in node.args]
                is_uniform = not any(map(_is_vector, args))
                args = args if is_uniform else [*map(self._wide, args)]
                function, constants = node.value or (_OPERATORS[node.op], ())
                values[node] = function(*constants, *args)
            else:
                values[node] = self._leaf(node)
            if count % _LONGEST_BLOCK == 0 and len(nodes) > 10 * _LONGEST_BLOCK:
                builder.branch(following := builder.append_basic_block())
                builder.position_at_end(following)

    def _leaf(self, node: Node) -> Real:
        builder = self.builder
        if node.op in ("number", "turn"):
            return Real(builder, DOUBLE(node.value if node.op == "number" else 0.0))
        if node.op in ("parameter", "length"):
            return Real(
                builder, (builder.sitofp if node.op == "length" else builder.bitcast)(self._slots[node.value], DOUBLE)
            )
        array, index = (node, self._i) if node.op == "array" else (node.args[0], WORD(node.value))
        address = builder.gep(builder.inttoptr(self._slots[array.value], _FLOATS), [index])
        return self._load(address) if node.op == "array" and self._stride == 1 else Real(builder, builder.load(address))

    def _read(self, place: Place, axis: Name | None) -> Real:
        address = self._address(place, axis)
        is_uniform = axis is None and (self._stride == 1 or place.block == "shared")
        return Real(self.builder, self.builder.load(address)) if is_uniform else self._load(address)

    def _store_all(self, stores: list[tuple[Place, Node]], values: dict[Node, Any], axis: Name | None) -> None:
        for place, node in stores:
            self._store(self._wide(values[node]), self._address(place, axis))

    def _address(self, place: Place, axis: Name | None) -> ir.Value:
        builder, (block, rows, axes) = self.builder, place
        if block == "shared":
            return builder.gep(self._blocks[3], [WORD(rows)])
        base = self._blocks[block] if isinstance(block, int) else builder.inttoptr(self._slots[block], _FLOATS)
        offset = builder.add(self._i, WORD(rows)) if axis else WORD(rows)
        for skipped in axes:
            offset = builder.add(offset, self._slots[skipped])
        return builder.gep(base, [builder.add(builder.mul(offset, WORD(self._stride)), self._lane)])

    def _load(self, address: ir.Value) -> Real:
        builder, kind = self.builder, widened(DOUBLE, self._width)
        address = builder.bitcast(address, kind.as_pointer())
        if self._mask is None:
            return Real(builder, builder.load(address, align=8))
        return Real(builder, self._masked("load", kind, address, self._mask, constant(DOUBLE, 1, self._width)))

    def _store(self, x: Real, address: ir.Value) -> None:
        address = self.builder.bitcast(address, x.value.type.as_pointer())
        if self._mask is None:
            self.builder.store(x.value, address, align=8)
        else:
            self._masked("store", ir.VoidType(), x.value, address, self._mask)

    def _masked(self, action: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        position = arguments.index(self._mask)
        arguments = (*arguments[:position], ir.IntType(32)(8), *arguments[position:])
        name = f"llvm.masked.{action}.v{self._width}f64.p0"
        return self.builder.call(declare(self.builder.module, name, result, *arguments), arguments)

    def _within(self, length: ir.Value) -> ir.Value:
        left = splat(self.builder, self.builder.sub(length, self._i), self._width)
        return self.builder.icmp_signed("<", ir.VectorType(WORD, self._width)(list(range(self._width))), left)

    def _not_finite(self, values: list[Real]) -> Real:
        """NaN where any is not finite, and otherwise 0."""
        return self._counted("sum", sum((self._wide(x) * 0.0 for x in values[1:]), self._wide(values[0]) * 0.0))

    def _counted(self, op: str, terms: Real) -> Real:
        """The terms of a reduction, without those past the end."""
        return terms if self._mask is None else where(Bits(self.builder, self._mask), terms, self._neutral(op))

    def _across(self, op: str, vector: ir.Value, width: int) -> Real:
        """A vector reduced by halves to a width."""
        builder = self.builder
        while isinstance(vector.type, ir.VectorType) and (half := vector.type.count // 2) >= width:
            parts = [builder.shuffle_vector(vector, vector, _positions(k, half)) for k in (0, half)]
            parts = [builder.extract_element(part, WORD(0)) for part in parts] if half == 1 else parts
            vector = _combined(op, *(Real(builder, part) for part in parts)).value
        return Real(builder, vector)

    def _wide(self, x: Any) -> Any:
        return type(x)(self.builder, splat(self.builder, x.value, self._width))

    def _neutral(self, op: str) -> Real:
        return Real(self.builder, constant(DOUBLE, {"max": -math.inf, "prod": 1.0}.get(op, 0.0), self._width))

    def _cell(self, first: Real) -> ir.Value:
        self.builder.store(first.value, cell := self._entry.alloca(first.value.type))
        return cell

    @contextmanager
    def _counting(self, start: ir.Value, end: ir.Value, step: int) -> Iterator[ir.Value]:
        builder, before = self.builder, self.builder.block
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", start, end), body, after)
        builder.position_at_end(body)
        counter = builder.phi(WORD)
        counter.add_incoming(start, before)
        yield counter
        counter.add_incoming(following := builder.add(counter, WORD(step)), builder.block)
        builder.cbranch(builder.icmp_signed("<", following, end), body, after)
        builder.position_at_end(after)


def _sinks(loop: Loop) -> list[tuple[str, Place]]:
    """The reductions of a pass, with where they go."""
    return [*((node.op, place) for place, node in loop.reductions), *[("check", Place(2))] * bool(loop.checked)]


def _interleaved(carried: int) -> int:
    """How many vectors of so many carried values to work on at once. AVX-512 has twice the registers."""
    return 8 if carried <= 3 and register_width() == 8 else 4 if carried <= 6 else 2 if carried <= 12 else 1


def _is_vector(x: Real | Bits | None) -> bool:
    return x is not None and isinstance(x.value.type, ir.VectorType)


def _positions(start: int, count: int) -> ir.Constant:
    return ir.VectorType(ir.IntType(32), count)(list(range(start, start + count)))


def _combined(op: str, a: Real, b: Real) -> Real:
    return functions.maximum(a, b) if op == "max" else a * b if op == "prod" else a + b
