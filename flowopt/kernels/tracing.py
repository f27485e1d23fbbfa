"""Straight-line float64 code, written as Python and emitted as LLVM instructions.

A `@traced` function runs once for each module that calls it, on `Real` arguments whose operators emit
instructions. It cannot branch on them, so loops that call it vectorize. It also skips Numba's type inference
and has nothing to cache, which keeps a first run short.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

_DOUBLE, _WORD = ir.DoubleType(), ir.IntType(64)


def _operator(instruction: str, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def emit(self: _Value, other: Any) -> Any:
        operands = (self.value, self.operand(other))
        value = getattr(self.builder, instruction)(*(operands[::-1] if reflected else operands))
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
        return other.value if isinstance(other, _Value) else self.value.type(other)

    def __bool__(self) -> bool:
        raise TypeError("traced code cannot branch on a value: use where()")


class Bits(_Value):
    """An unsigned 64-bit word, or the one bit of a condition."""

    __add__, __sub__, __rsub__ = _operator("add"), _operator("sub"), _operator("sub", reflected=True)
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    def __invert__(self) -> Bits:
        return Bits(self.builder, self.builder.not_(self.value))

    def as_real(self) -> Real:
        return Real(self.builder, self.builder.bitcast(self.value, _DOUBLE))


class Real(_Value):
    """A float64. Comparisons with NaN are false."""

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", reflected=True)
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __neg__(self) -> Real:
        return Real(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> Real:
        return call("llvm.fabs.f64", self)

    def as_bits(self) -> Bits:
        return Bits(self.builder, self.builder.bitcast(self.value, _WORD))


def where(condition: Bits, chosen: Real | float, otherwise: Real | float) -> Real:
    """One of two values, both of which are computed."""
    options = (x.value if isinstance(x, Real) else _DOUBLE(x) for x in (chosen, otherwise))
    return Real(condition.builder, condition.builder.select(condition.value, *options))


def call(name: str, *arguments: Real) -> Real:
    """An LLVM intrinsic or a function of the C library, by name."""
    builder = arguments[0].builder
    function = _declare(builder.module, name, len(arguments))
    return Real(builder, builder.call(function, [x.value for x in arguments]))


def traced(function: Callable[..., Real]) -> Callable[..., Real]:
    """Let compiled code call a function of `Real`s, with any numbers as arguments. It is always inlined."""
    type_callable(function)(lambda context: wraps(function)(lambda *arguments: types.float64))

    @lower_builtin(function, types.VarArg(types.Any))
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        definition = _declare(builder.module, f"flowopt.{function.__name__}.{len(arguments)}", len(arguments))
        if definition.is_declaration:
            definition.linkage = "internal"
            definition.attributes.add("alwaysinline")
            body = ir.IRBuilder(definition.append_basic_block())
            body.ret(function(*(Real(body, x) for x in definition.args)).value)
        pairs = zip(arguments, signature.args, strict=True)
        return builder.call(definition, [context.cast(builder, x, kind, types.float64) for x, kind in pairs])

    return function


def _declare(module: ir.Module, name: str, arity: int) -> ir.Function:
    return cgutils.get_or_insert_function(module, ir.FunctionType(_DOUBLE, [_DOUBLE] * arity), name)
