"""The few machine operations that compiled code needs and Numba does not spell."""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# In compiled code these are bare pointers: no length, no bounds check. Python binds them to NumPy arrays.
Floats: TypeAlias = Any
Ints: TypeAlias = Any

# Every routine is `void routine(frame, n, block, block, block, block)`, and `frame[0]` is its address.
BLOCKS = 4

_BYTES = ir.IntType(8).as_pointer()
_INT = ir.IntType(64)


@intrinsic(prefer_literal=False)
def call(_: Any, routine: Any, n: Any, *blocks: Any) -> Any:
    """`call(routine, n, *blocks)` runs a bound routine on the first `n` lanes of up to four blocks or addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        frame = builder.inttoptr(arguments[0], _BYTES)
        given = cgutils.unpack_tuple(builder, arguments[2])
        pointers = [(builder.inttoptr if block.type == _INT else builder.bitcast)(block, _BYTES) for block in given]
        pointers += [_BYTES(None)] * (BLOCKS - len(pointers))
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT, *[_BYTES] * BLOCKS])
        function = builder.load(builder.bitcast(frame, kind.as_pointer().as_pointer()))
        builder.call(function, [frame, arguments[1], *pointers])

    return types.void(types.int64, types.int64, types.StarArgTuple.from_types(blocks)), generate


@intrinsic(prefer_literal=False)
def call_address(_: Any, address: Any, *pointers: Any) -> Any:
    """Call the C function at an address, as one of BLAS or LAPACK. Its arguments are pointers or words."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = cgutils.unpack_tuple(builder, arguments[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), values)

    return types.void(types.int64, types.StarArgTuple.from_types(pointers)), generate


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    """The pointer that lies `offset` elements further on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]], inbounds=True)

    return pointer(pointer, types.int64), generate


@intrinsic
def where(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """A choice between two floats without a branch, which is quick to compile and always vectorizes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*arguments)

    return types.float64(types.boolean, types.float64, types.float64), generate


@intrinsic
def add_to(_: Any, total: Any, term: Any) -> Any:
    """`total + term`, for a running sum whose terms LLVM may reorder, and so vectorize."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=("reassoc",))

    return types.float64(types.float64, types.float64), generate


@intrinsic
def larger(_: Any, first: Any, second: Any) -> Any:
    """The larger of two floats, or NaN if either is. A running maximum of this kind vectorizes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()] * 2)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.maximum.f64"), arguments)

    return types.float64(types.float64, types.float64), generate


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Ask for memory that will soon be read."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(arguments[0], _BYTES), flag(0), flag(3), flag(1)])

    return types.void(pointer), generate


@intrinsic
def advance_counter(_: Any, counter: Any, amount: Any) -> Any:
    """Add to a counter that threads share, and return what it was before."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], arguments[1], "seq_cst")

    return types.int64(counter, types.int64), generate


@intrinsic
def exchange(_: Any, word: Any, value: Any) -> Any:
    """Set a word that threads share, and return what it was before."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("xchg", arguments[0], arguments[1], "seq_cst")

    return types.int64(word, types.int64), generate


@intrinsic
def peek(_: Any, word: Any) -> Any:
    """Read a word that threads share."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(arguments[0], "acquire", 8)

    return types.int64(word), generate
