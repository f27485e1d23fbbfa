"""Straight-line float64 code, written as Python and emitted as LLVM instructions on scalars or on vectors.

A `@traced` function runs on `Real` arguments whose operators emit instructions. It cannot branch on them, so the one
definition serves any width.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from llvmlite import ir

DOUBLE, WORD = ir.DoubleType(), ir.IntType(64)


def widened(kind: ir.Type, width: int) -> ir.Type:
    return ir.VectorType(kind, width) if width > 1 else kind


def width_of(value: ir.Value) -> int:
    return value.type.count if isinstance(value.type, ir.VectorType) else 1


def constant(kind: ir.Type, number: float, width: int) -> ir.Value:
    return _Splat(ir.VectorType(kind, width), kind(number)) if width > 1 else kind(number)


class _Splat(ir.Value):
    """A vector of one constant. llvmlite would write out each element, which takes most of the time to compile."""

    def __init__(self, kind: ir.Type, element: ir.Constant) -> None:
        self.type, self._reference = kind, f"splat ({element})"

    def get_reference(self) -> str:
        return self._reference


def splat(builder: ir.IRBuilder, value: ir.Value, width: int) -> ir.Value:
    if width_of(value) == width:
        return value
    first = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, WORD(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), width)(None))


def _operator(instruction: str, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    flags = ("contract",) if instruction.startswith("f") else ()

    def emit(self: _Value, other: Any) -> Any:
        operands = (self.value, self.operand(other))
        value = getattr(self.builder, instruction)(*(operands[::-1] if reflected else operands), flags=flags)
        return type(self)(self.builder, value)

    return emit


def _comparison(relation: str) -> Callable[[Any, Any], Bits]:
    def emit(self: Real, other: Real | float) -> Bits:
        return Bits(self.builder, self.builder.fcmp_ordered(relation, self.value, self.operand(other)))

    return emit


@dataclass(eq=False)
class _Value:
    builder: ir.IRBuilder
    value: ir.Value

    def operand(self, other: Any) -> ir.Value:
        if isinstance(other, _Value):
            return other.value
        return constant(getattr(self.value.type, "element", self.value.type), other, width_of(self.value))

    def _cast(self, kind: ir.Type) -> ir.Value:
        return self.builder.bitcast(self.value, widened(kind, width_of(self.value)))

    def __bool__(self) -> bool:
        raise TypeError("traced code cannot branch on a value: use where()")


class Bits(_Value):
    """An unsigned 64-bit word, or the one bit of a condition."""

    __add__, __sub__, __rsub__ = _operator("add"), _operator("sub"), _operator("sub", reflected=True)
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    def __invert__(self) -> Bits:
        return Bits(self.builder, self.builder.xor(self.value, self.operand(-1)))

    def as_real(self) -> Real:
        return Real(self.builder, self._cast(DOUBLE))


class Real(_Value):
    """A float64. Comparisons with NaN are false."""

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", reflected=True)
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __neg__(self) -> Real:
        return Real(self.builder, self.builder.fneg(self.value, flags=("contract",)))

    def __abs__(self) -> Real:
        return intrinsic("fabs", self)

    def as_bits(self) -> Bits:
        return Bits(self.builder, self._cast(WORD))


def where(condition: Bits, chosen: Real | float, otherwise: Real | float) -> Real:
    """One of two values, both of which are computed."""
    width = width_of(condition.value)
    options = (x.value if isinstance(x, Real) else constant(DOUBLE, x, width) for x in (chosen, otherwise))
    return Real(condition.builder, condition.builder.select(condition.value, *options))


def rarely(condition: Bits, chosen: Callable[[], Real], otherwise: Real) -> Real:
    """`where`, for a value that is computed only if some element needs it."""
    builder, before = condition.builder, condition.builder.block
    bits = builder.bitcast(condition.value, ir.IntType(width_of(condition.value)))
    with builder.if_then(builder.icmp_unsigned("!=", bits, bits.type(0)), likely=False):
        mixed, branch = where(condition, chosen(), otherwise).value, builder.block
    result = builder.phi(mixed.type)
    result.add_incoming(mixed, branch)
    result.add_incoming(otherwise.value, before)
    return Real(builder, result)


def declare(module: ir.Module, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Function:
    return module.globals.get(name) or ir.Function(module, ir.FunctionType(result, [x.type for x in arguments]), name)


def intrinsic(name: str, *arguments: Real) -> Real:
    builder, values = arguments[0].builder, [x.value for x in arguments]
    suffix = f"v{width}f64" if (width := width_of(values[0])) > 1 else "f64"
    return Real(
        builder, builder.call(declare(builder.module, f"llvm.{name}.{suffix}", values[0].type, *values), values)
    )


def from_c_library(name: str, x: Real) -> Real:
    """A function that takes the elements one at a time."""
    builder, result = x.builder, x.value
    function = declare(builder.module, name, DOUBLE, DOUBLE(0))
    if width_of(result) == 1:
        return Real(builder, builder.call(function, [result]))
    for k in map(WORD, range(width_of(result))):
        result = builder.insert_element(result, builder.call(function, [builder.extract_element(x.value, k)]), k)
    return Real(builder, result)


def traced(function: Callable[..., Real]) -> Callable[..., Real]:
    """Emit a function once in each module for each width, and call it. Plain numbers are compiled into it."""

    @wraps(function)
    def call(*arguments: Any) -> Real:
        reals = [x for x in arguments if isinstance(x, Real)]
        builder, values = reals[0].builder, [x.value for x in reals]
        variant = ",".join(str(width_of(x.value)) + "x" if isinstance(x, Real) else repr(x) for x in arguments)
        definition = declare(builder.module, f"{function.__name__}({variant})", values[0].type, *values)
        if definition.is_declaration:
            definition.linkage = "internal"
            definition.attributes.add("alwaysinline")
            body, own = ir.IRBuilder(definition.append_basic_block()), iter(definition.args)
            body.ret(function(*(Real(body, next(own)) if isinstance(x, Real) else x for x in arguments)).value)
        return Real(builder, builder.call(definition, values))

    return call
