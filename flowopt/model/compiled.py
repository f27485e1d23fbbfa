"""A model's maps as functions of one point, for Python and for a user's own Numba code.

A routine has its own scratch memory and a fixed length. So each map keeps a slot for each thread and length, in a
hash table that compiled code reads. It comes back to Python only to have a missing slot made.
"""

from __future__ import annotations

import math
import threading
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.core.imputils import impl_ret_new_ref, lower_constant
from numba.core.typing.templates import signature
from numba.core.typing.typeof import Purpose
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_jitable,
    register_model,
    typeof_impl,
    unbox,
)

from flowopt.kernels.blocks import Layout, copy, count_broken, fill
from flowopt.kernels.pointers import BLOCKS, Floats, at, call
from flowopt.kernels.routine import Callback, Routine, address_of, routine
from flowopt.memory import require_memory
from flowopt.model.base import ScalarModel
from flowopt.model.points import Points

# How many axes the result of each map has.
_RANKS = {"value": 0, "gradient": 1, "hessian": 2, "inverse_gradient": 1}
# A table holds the first slot of each bucket, and then the routine that asks Python for a slot.
_BUCKETS = 251
_NEXT, _THREAD, _LENGTH, _ROUTINE, _POINT, _OUT, _CALLS_BACK = range(7)
# A user's cached function holds this file's code, so it must go stale when the file changes.
_EDITION = f"{crc32(Path(__file__).read_bytes()):x}.{BLOCKS}"
# Machine code is never unloaded, so the maps whose addresses it holds must stay too.
_FROZEN: set[CompiledMap] = set()
_LOCK = threading.Lock()


class CompiledMap:
    """A function of one point, a 1-D array. Call it from Python, or inside a `numba.njit` function."""

    def __init__(self, model: ScalarModel[Any], name: str) -> None:
        self._model, self.__name__, self._numba_type_ = model, name, _MapType(_RANKS[name])
        self._slots: dict[tuple[int, int], tuple[Routine, np.ndarray, np.ndarray, np.ndarray]] = {}
        self._ask = Callback(self._answer, 1, [1])
        self._table = np.array([0] * _BUCKETS + [self._ask.frame], np.int64)
        self._address = address_of(self._table)

    def __call__(self, w: Any, /) -> Any:
        points = Points(w, self._model._coordinates, "The point")
        if points.batch or points.is_bare:
            raise ValueError(f"A compiled map takes one point as a 1-D array, not the shape {np.shape(w)}.")
        bound, point, out, _ = self._slot(points.d)
        point[:] = points.rows[0]
        bound(1, out, point)
        return out.reshape((points.d,) * _RANKS[self.__name__]).copy()[()]

    def __repr__(self) -> str:
        return f"<compiled {self.__name__} of {self._model!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return attrgetter(f"compiled.{self.__name__}"), (self._model,)

    def _slot(self, d: int) -> tuple[Routine, np.ndarray, np.ndarray, np.ndarray]:
        if (key := (threading.get_ident(), d)) not in self._slots:
            Points(np.zeros(d), self._model._coordinates, "The point")
            layout, size = Layout(d), d ** _RANKS[self.__name__]
            require_memory(2.0 * size, f"A dense {self.__name__} in {d:,} coordinates", "Use fewer.")
            bound, point, out = _bind(self._model, self.__name__, layout), layout.block(), layout.rows(size)
            slot = np.array([0, *key, bound.frame, address_of(point), address_of(out), len(bound.callbacks)], np.int64)
            self._slots[key], bucket = (bound, point, out, slot), _bucket(*key)
            with _LOCK:
                slot[_NEXT] = self._table[bucket]
                self._table[bucket] = address_of(slot)
        return self._slots[key]

    def _answer(self, length: np.ndarray) -> float:
        """For compiled code: 1 if this thread now has a slot of this length, with no error pending in it."""
        try:
            self._slot(int(length[0]))[0].raise_pending()
        except BaseException:  # It cannot cross compiled code, which raises its own.
            return 0
        return 1


class CompiledObjective(NamedTuple):
    """An objective's maps. Each gives NaN outside the domain."""

    value: CompiledMap
    gradient: CompiledMap
    hessian: CompiledMap


class CompiledPotential(NamedTuple):
    """A potential's maps. Each gives NaN outside its domain."""

    value: CompiledMap
    gradient: CompiledMap
    hessian: CompiledMap
    inverse_gradient: CompiledMap


def _bind(model: Any, name: str, layout: Layout) -> Routine:
    """`routine(out, w)`, which may write to `w`."""
    routines, d = model._routines, layout.d
    if isinstance(model.compiled, CompiledPotential):
        model._require_convex(d)
    if name == "hessian":
        parts = {"product": routines.product(layout), "inside": routines.inside(layout), "work": layout.block(3)}
        inner = _hessian(separable=routines.separable, d=d, **parts)
    else:
        inner = getattr(routines, name.removesuffix("_gradient"))(layout)
    return _all_or_nothing(inner=inner, d=d, size=d ** _RANKS[name])


@routine
def _all_or_nothing(_: int, out: Floats, w: Floats, *, inner: Routine, d: int, size: int) -> None:
    # NaN also tells an iterative routine not to start from the last answer, so no call depends on another.
    fill(out, math.nan, size)
    if not count_broken(w, 1, d, 1):
        call(inner, 1, out, w)
        lost = 0
        for k in range(size):
            lost += math.isnan(out[k])
        fill(out, math.nan, size if lost else 0)


@routine
def _hessian(
    _: int, out: Floats, w: Floats, *, product: Routine, inside: Routine | None, work: Floats, separable: bool, d: int
) -> None:
    column, point, direction = work, at(work, d), at(work, 2 * d)
    if inside:
        copy(point, w, d)
        call(inside, 1, column, point)
        if count_broken(column, 1, d, 1):
            return
    fill(out, 0.0, d * d)
    for j in range(1 if separable else d):
        copy(point, w, d)
        fill(direction, 1.0 if separable else 0.0, d)
        direction[j] = 1.0
        call(product, 1, column, point, direction)
        for i in range(d):
            out[i * d + (i if separable else j)] = column[i]


@register_jitable
def _bucket(thread: int, d: int) -> int:
    return (thread + d) % _BUCKETS


_thread = types.ExternalFunction("PyThread_get_thread_ident", types.ulong())


@intrinsic
def _pointer(_: Any, address: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, typed: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(typed.return_type))

    return types.CPointer(kind.dtype)(types.int64, kind), generate


@register_jitable
def _is_served(table: Any, d: int) -> bool:
    cell = np.full(1, float(d))
    call(table[_BUCKETS], 1, _pointer(cell.ctypes.data, np.float64), _pointer(cell.ctypes.data, np.float64))
    return bool(cell[0] == 1)


@register_jitable
def _evaluate(compiled: Any, w: Any) -> Floats:
    table, thread, d = _pointer(compiled._address, np.int64), np.int64(_thread()), len(w)
    address = table[_bucket(thread, d)]
    while True:
        if not address:
            if not _is_served(table, d):
                raise ValueError("The point has the wrong length for this map. For details, call it from Python.")
            address = table[_bucket(thread, d)]
        slot = _pointer(address, np.int64)
        if slot[_THREAD] == thread and slot[_LENGTH] == d:
            break
        address = slot[_NEXT]
    point, out = _pointer(slot[_POINT], np.float64), _pointer(slot[_OUT], np.float64)
    for i in range(d):
        point[i] = w[i]
    call(slot[_ROUTINE], 1, out, point)
    if slot[_CALLS_BACK] and math.isnan(out[0]) and not _is_served(table, d):
        raise ValueError("A function that was given to from_functions failed. For details, call this map from Python.")
    return out


def _number(compiled: Any, w: Any) -> float:
    return _evaluate(compiled, w)[0]


def _vector(compiled: Any, w: Any) -> np.ndarray:
    out, vector = _evaluate(compiled, w), np.empty(len(w))
    for i in range(len(w)):
        vector[i] = out[i]
    return vector


def _matrix(compiled: Any, w: Any) -> np.ndarray:
    out, matrix = _evaluate(compiled, w), np.empty((len(w), len(w)))
    for k in range(matrix.size):
        matrix.flat[k] = out[k]
    return matrix


class _MapType(types.Callable):
    """It holds no address, so a function that takes a map as an argument serves every model, and can be cached."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        super().__init__(f"flowopt_map({rank}, {_EDITION})")

    def get_call_type(self, _: Any, arguments: Any, keywords: Any) -> Any:
        w = arguments[0] if len(arguments) == 1 and not keywords else None
        if not (isinstance(w, types.Array) and w.ndim == 1 and isinstance(w.dtype, types.Integer | types.Float)):
            raise TypingError(f"A compiled map takes one point, as a 1-D array of real numbers, not {arguments}.")
        return signature(types.Array(types.float64, self.rank, "C") if self.rank else types.float64, w, recvr=self)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, _: Any) -> Any:
        return _MapType


_MEMBERS = [("table", types.int64), ("owner", types.MemInfoPointer(types.voidptr))]
register_model(_MapType)(lambda manager, kind: models.StructModel(manager, kind, _MEMBERS))
make_attribute_wrapper(_MapType, "table", "_address")


@lower_builtin(_MapType, _MapType, types.Array)
def _lower_call(context: Any, builder: Any, typed: Any, arguments: Any) -> Any:
    result = context.compile_internal(builder, (_number, _vector, _matrix)[typed.args[0].rank], typed, arguments)
    return impl_ret_new_ref(context, builder, typed.return_type, result)


@lower_constant(_MapType)
def _freeze(context: Any, builder: Any, kind: Any, compiled: CompiledMap) -> Any:
    """Numba declines to cache a function that holds a dynamic address, or calls one that does."""
    _FROZEN.add(compiled)
    value = context.make_helper(builder, kind)
    address = context.add_dynamic_addr(builder, compiled._address, info=kind.name)
    value.table = builder.ptrtoint(address, value.table.type)
    return value._getvalue()


@unbox(_MapType)
def _unbox(kind: Any, compiled: Any, c: Any) -> Any:
    """The value owns a reference to the map, since compiled code may keep it after the call."""
    value, address = c.context.make_helper(c.builder, kind), c.pyapi.object_getattr_string(compiled, "_address")
    value.table = c.unbox(types.int64, address).value
    value.owner = c.pyapi.nrt_meminfo_new_from_pyobject(compiled, compiled)
    c.pyapi.decref(address)
    return NativeValue(value._getvalue())


class _ModelType(types.Type):
    """In compiled code, a model has the one member `compiled`."""

    def __init__(self, maps: Any) -> None:
        self.maps = maps
        super().__init__(f"flowopt_model({maps})")


@typeof_impl.register(ScalarModel)
def _type_of_model(model: Any, c: Any) -> Any:
    return _ModelType(typeof_impl(model.compiled, c)) if c.purpose == Purpose.constant else None


register_model(_ModelType)(lambda manager, kind: models.StructModel(manager, kind, [("compiled", kind.maps)]))
make_attribute_wrapper(_ModelType, "compiled", "compiled")


@lower_constant(_ModelType)
def _freeze_model(context: Any, builder: Any, kind: Any, model: Any) -> Any:
    value = context.make_helper(builder, kind)
    value.compiled = context.get_constant_generic(builder, kind.maps, model.compiled)
    return value._getvalue()
