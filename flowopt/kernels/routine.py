"""Routines: compiled closures that all share one signature, so that they combine at run time.

A routine is machine code bound to a frame, which holds its settings, its scratch memory and the routines
that it calls. Kernels made from formulas are routines, and so are the hand-written loops above them. A loop
therefore compiles once, and only if it is used, whatever formulas and solvers it is later given.

A routine works in its own scratch memory, so each thread binds its own.
"""

from __future__ import annotations

import ctypes
import inspect
import struct
import types as python_types
from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from numba import types
from numba.extending import is_jitted

from flowopt.kernels.cache import machine_code
from flowopt.kernels.jit import inlined
from flowopt.kernels.pointers import BLOCKS

_C_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, *[ctypes.c_void_p] * BLOCKS)

# Called with arguments that are already converted, this takes half the time.
_UNCHECKED_FUNCTION = ctypes.CFUNCTYPE(None)
_read_pointer, _HEADER = ctypes.c_size_t.from_address, object.__basicsize__

_FLOAT = np.dtype(np.float64)
# The annotations that a setting may have: its type in Numba and, for an array, its type in NumPy.
KINDS: dict[str, tuple[Any, Any]] = {
    "int": (types.int64, None),
    "bool": (types.int64, None),
    "float": (types.float64, None),
    "Floats": (types.CPointer(types.float64), _FLOAT),
    "Ints": (types.CPointer(types.int64), np.dtype(np.int64)),
    "Routine": (types.int64, None),
    "Routine | None": (types.int64, None),
}


def signature(kinds: Sequence[str], blocks: Sequence[str] = ()) -> Any:
    """The C signature of a routine whose frame holds settings of these kinds. Its first `blocks` may be `Ints`."""
    frame = types.Tuple([types.int64, *(KINDS[kind][0] for kind in kinds)])
    return types.void(
        types.CPointer(frame), types.int64, *(KINDS[kind][0] for kind in [*blocks, *["Floats"] * BLOCKS][:BLOCKS])
    )


def address_of(array: np.ndarray) -> int:
    """Where an array's data lie: the first field of its C struct. NumPy's own accessors are 8 times slower."""
    return _read_pointer(id(array) + _HEADER).value


@lru_cache(maxsize=1024)
def _frame_format(kinds: tuple[str, ...]) -> tuple[Callable[..., bytes], list[Any]]:
    pack = struct.Struct("q" + "".join("d" if kind == "float" else "q" for kind in kinds)).pack
    return pack, [KINDS[kind][1] for kind in kinds]


class Routine:
    """Machine code with its frame. Compiled code runs it with `call`, and Python by calling it."""

    def __init__(self, code: int, kinds: Sequence[str], settings: Sequence[Any]) -> None:
        self._settings = settings  # The frame points into these.
        self._function = _UNCHECKED_FUNCTION(code)
        # The count of numbers that it touches, as a rough measure of the work in one call.
        size = 1
        # The same for the routines that it calls, without its own arrays.
        self.inner_size = 0
        # Whether it comes back to Python, which then need not be safe on several threads.
        self.callbacks: tuple[Callback, ...] = ()
        # Whether it writes all of its first block without reading it, and no other.
        self.is_function = False
        pack, dtypes = _frame_format(tuple(kinds))
        slots: list[Any] = [code]
        for dtype, setting in zip(dtypes, settings, strict=True):
            if dtype is not None:
                if not ((setting.dtype is dtype or setting.dtype == dtype) and setting.flags.c_contiguous):
                    raise TypeError(f"This setting must be a contiguous array of {dtype}.")
                slots.append(_read_pointer(id(setting) + _HEADER).value)
                size += setting.size
            elif isinstance(setting, Routine):
                slots.append(setting.frame)
                self.inner_size += setting.size
                self.callbacks += setting.callbacks
            else:
                slots.append(setting or 0)
        self.size: int = size + self.inner_size
        self._frame = np.frombuffer(pack(*slots), np.int64)
        self.frame: int = address_of(self._frame)

    def __call__(self, n: int, *blocks: np.ndarray) -> None:
        """Run on contiguous blocks, without the interpreter lock."""
        self.prepared(n, *blocks)()
        self.raise_pending()

    def prepared(self, n: int, *blocks: np.ndarray) -> Callable[[], None]:
        """The same call, made cheap to repeat. The caller keeps this routine and the blocks alive."""
        for block in blocks:
            if block.dtype != _FLOAT or not block.flags.c_contiguous:
                raise TypeError("A block must be a contiguous array of float64.")
        pointers = [*map(address_of, blocks), *[0] * (BLOCKS - len(blocks))]
        return partial(self._function, *map(ctypes.c_void_p.from_param, (self.frame, n, *pointers)))

    def raise_pending(self) -> None:
        """Raise what a Python function raised while compiled code was calling it."""
        for callback in self.callbacks:
            if (error := callback.error) is not None:
                callback.error = None
                raise error


class Callback(Routine):
    """A Python function `out = function(*inputs)` of vectors, as a routine for one lane.

    An exception cannot cross compiled code. It is kept for `raise_pending`, and NaN ends the loop meanwhile.
    """

    def __init__(self, function: Callable[..., Any], out_length: int, input_lengths: Sequence[int]) -> None:
        self.error: BaseException | None = None

        @lru_cache(maxsize=256)
        def view(address: int, length: int) -> np.ndarray:
            return np.ctypeslib.as_array((ctypes.c_double * length).from_address(address))

        def enter(_frame: int, _n: int, out: int, *inputs: int) -> None:
            result = view(out, out_length)
            try:
                points = [view(*pair).copy() for pair in zip(inputs, input_lengths, strict=False)]
                usable = self.error is None and np.isfinite(points[0]).all()
                result[:] = function(*points) if usable else np.nan
            except BaseException as error:
                self.error = error
                result[:] = np.nan

        self._entry = _C_FUNCTION(enter)
        super().__init__(ctypes.cast(self._entry, ctypes.c_void_p).value or 0, (), ())
        self.callbacks = (self,)


class routine:
    """Decorate `function(n, *blocks, *, **settings)`. Calling the result with the settings binds a Routine.

    The blocks are `Floats`, `Ints` or addresses. Each setting is annotated with one of `KINDS`, or with a class whose
    fields all are, which the function then sees as a named tuple. An absent routine is false.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self.__doc__ = function.__doc__
        self._names = inspect.getfullargspec(function).kwonlyargs
        # The kind of each slot of the frame, by the setting or the field of one that fills it.
        self._slots: dict[str, Any] = {}
        self._groups: dict[str, Any] = {}
        for name in self._names:
            if (kind := function.__annotations__[name]) in KINDS:
                self._slots[name] = kind
            else:
                fields: dict[str, Any] = inspect.get_annotations(function.__globals__[kind])
                self._groups[name] = _group(kind, tuple(fields))
                self._slots |= {f"{name}.{key}": getattr(own, "__forward_arg__", own) for key, own in fields.items()}
        self._kinds = tuple(self._slots.values())

    def __call__(self, *reached: Routine | np.ndarray, **settings: Any) -> Routine:
        """It keeps alive, and counts as its own, any routines and arrays that are `reached` by their addresses."""
        if len(settings) != len(self._names):
            raise TypeError(f"{self._function.__name__} takes the settings {self._names}.")
        values: list[Any] = []
        for name in self._names:
            if group := self._groups.get(name):
                values += attrgetter(*group._fields)(settings[name])
            else:
                values.append(settings[name])
        kinds = self._kinds + tuple(["Routine" if isinstance(one, Routine) else "Floats" for one in reached])
        return Routine(self._code, kinds, [*values, *reached])

    @cached_property
    def _code(self) -> int:
        sources = _sources(self._function.__globals__, {})
        return machine_code(f"{self._function.__name__} {self._slots}" + "".join(sources.values()), self._define)

    def _define(self, key: str) -> tuple[Callable[..., None], Any]:
        code = self._function.__code__
        # Numba calls by position only.
        positional = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
        body = python_types.FunctionType(positional, self._function.__globals__)
        blocks = [f"_block{k}" for k in range(BLOCKS)]
        arguments = ["_lanes", *blocks[: code.co_argcount - 1]]
        for name in self._names:
            group = self._groups.get(name)
            arguments.append(f"{name}({', '.join(f'{name}_{key}' for key in group._fields)})" if group else name)
        kinds = [self._function.__annotations__[name] for name in code.co_varnames[1 : code.co_argcount]]
        source = (
            f"def {self._function.__name__}(_frame, _lanes, {', '.join(blocks)}):\n"
            f"    _, {''.join(slot.replace('.', '_') + ', ' for slot in self._slots)} = _frame[0]\n"
            f"    _body({', '.join(arguments)})\n"
        )
        return define(source, key, {"_body": inlined(body), **self._groups}), signature(self._kinds, kinds)


_group = cache(namedtuple)


def _sources(module: dict[str, Any], found: dict[str, str]) -> dict[str, str]:
    """By file: the text and the constants of a module, and of the modules whose functions it inlines."""
    if (file := module["__file__"]) not in found:
        constants = [value for value in module.values() if isinstance(value, int | float)]
        found[file] = Path(file).read_text(encoding="utf-8") + repr(constants)
        for value in module.values():
            if is_jitted(value):
                _sources(value.py_func.__globals__, found)
    return found


def define(source: str, key: str, names: dict[str, Any]) -> Callable[..., None]:
    """The one function in generated source. Its module is named by `key`, so linker symbols never clash."""
    defined: dict[str, Any] = {}
    exec(compile(source, f"<flowopt {key}>", "exec"), {"__name__": f"flowopt_{key}", **names}, defined)
    (function,) = defined.values()
    return function
