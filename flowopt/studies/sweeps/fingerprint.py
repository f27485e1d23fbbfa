"""A digest of a value and of all that it refers to, which is the same in every process.

`joblib.hash` will not do: it knows functions and classes by name alone, and its digest depends on which
equal objects happen to be shared, and on the hash seed where there are frozen sets. Here libraries are known
by name and version, the user's code by its bytecode and references, and data by what pickle would keep.
"""

import copyreg
import hashlib
import inspect
import io
import pickle
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from flowopt.studies.sweeps.references import definitions, is_library, references

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which marks a class written in C

# What Python notes in a class: where it stands, how it is described, and caches that fill with use.
_CLASS_NOTES = {
    *("__module__", "__firstlineno__", "__dict__", "__weakref__", "__slotnames__", "_abc_impl"),
    *("__doc__", "__annotations__", "__annotations_cache__", "__annotate_func__"),
}


class OpaqueValueError(TypeError):
    """A value's contents cannot be read, so a change in it would go unseen."""


class Fingerprints:
    """Call it on a value for the digest. Values must not change while one instance is in use."""

    def __init__(self) -> None:
        # Both hold each value beside its digest, lest its id be used again.
        self._answers: dict[int, tuple[Any, str]] = {}
        self._seen: dict[int, tuple[Any, bytes]] = {}
        self._library_globals: dict[str, dict[int, str]] = {}

    def __call__(self, value: Any) -> str:
        if id(value) not in self._answers:
            self._seen = {}  # a digest made inside a cycle leaves out the rest of it, so it serves one walk
            try:
                self._answers[id(value)] = value, self._digest([value], 0).hex()
            except Exception as error:  # an object's own pickling code may raise anything
                raise OpaqueValueError(f"{type(error).__name__}: {error}") from error
        return self._answers[id(value)][1]

    def _digest(self, value: Any, depth: int) -> bytes:
        if type(value) in _ATOMS:
            return pickle.dumps(value, 4)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle to %d;" % depth
            parts = [self._digest(part, depth + 1) for part in self._parts(value)]
            if type(value) in (set, frozenset):
                parts.sort()
            self._seen[id(value)] = value, hashlib.sha256(b"".join(parts)).digest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterable[Any]:
        """The simpler values that determine this one."""
        kind = type(value)
        if kind in (tuple, list, set, frozenset, *_VIEWS):
            return kind.__name__, *value
        if kind in (dict, MappingProxyType):
            return "dict", *value.items()
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            content = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return "array", str(value.dtype), value.shape, content.digest()
        if kind is FunctionType:
            return _function_parts(value)
        if kind is CodeType:
            return _code_parts(value)
        if isinstance(value, ModuleType):
            if is_library(vars(value)):
                return _library_name(value.__name__, "")
            return "module", _by_name(definitions(vars(value)))
        if isinstance(value, type) and kind not in copyreg.dispatch_table:
            return _class_parts(value)
        # A library's own objects, such as its global random generator, differ from process to process.
        if name := self._globals_of(kind.__module__).get(id(value)):
            return _library_name(kind.__module__, name)
        return kind, *_object_parts(value)

    def _globals_of(self, module: str) -> dict[int, str]:
        if module not in self._library_globals:
            names = definitions(_library_namespace(module))
            names.pop("_", None)  # the prompt's last result
            self._library_globals[module] = {id(value): name for name, value in names.items()}
        return self._library_globals[module]


def _by_name(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, values[name]) for name in sorted(values)]


def _library_namespace(module: str) -> dict[str, Any]:
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    return namespace if is_library(namespace) else {}


def _library_name(module: str, name: str) -> tuple[str, ...]:
    version = _library_namespace(module.partition(".")[0]).get("__version__")
    return "library", module, name, str(version)


def _is_exported(value: Any) -> bool:
    """Whether a library offers this very function or class under its own name."""
    if not _library_namespace(value.__module__):
        return False
    found: Any = sys.modules[value.__module__]
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _function_parts(function: FunctionType) -> Iterable[Any]:
    if _is_exported(function):
        return *_library_name(function.__module__, function.__qualname__), function.__code__
    # What a library makes on request, such as a decorator's wrapper, holds the user's values in its closure.
    namespace = function.__globals__
    named = {} if is_library(namespace) else dict(references(function.__code__, namespace))
    defaults = function.__defaults__, function.__kwdefaults__
    return (function.__name__, function.__code__, defaults, function.__closure__, vars(function), _by_name(named))


def _code_parts(code: CodeType) -> Iterable[Any]:
    """All but the file and the line numbers."""
    constants = code.co_consts
    if "__firstlineno__" in code.co_names:  # since Python 3.13, a class's body stores its line
        constants = tuple(None if each == code.co_firstlineno else each for each in constants)
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, stars
    return "code", code.co_code, code.co_exceptiontable, constants, code.co_names, code.co_varnames, signature


def _class_parts(cls: type) -> Iterable[Any]:
    if cls.__flags__ & _IMMUTABLE_TYPE or _is_exported(cls):
        return _library_name(cls.__module__, cls.__qualname__)
    members = {name: member for name, member in vars(cls).items() if name not in _CLASS_NOTES}
    return "class", cls.__name__, type(cls), cls.__bases__, _by_name(members)


def _object_parts(value: Any) -> Iterable[Any]:
    """An object's state. Pickle refuses the special cases, or keeps too little or too much of them."""
    kind = type(value)
    if kind in _LOCKS:
        return ()
    if kind is CellType:
        with suppress(ValueError):  # not assigned yet
            return (value.cell_contents,)
        return ()
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind is weakref.ref:
        return (value(),)
    if isinstance(value, _FILES):
        return (str(getattr(value, "name", "")),)
    if isinstance(value, property):
        return value.fget, value.fset, value.fdel
    if isinstance(value, Enum):
        return value.name, value.value
    if str(kind.__module__).startswith("scipy.sparse") and hasattr(value, "tocoo"):
        entries = value.tocoo()  # without the flags that SciPy sets on first use
        return value.shape, entries.coords, entries.data
    if not isinstance(value, partial) and _library_namespace(kind.__module__) and hasattr(value, "__wrapped__"):
        # Compiled, vectorized and cached functions: the source counts, and what they have built does not.
        return value.__wrapped__, getattr(value, "targetoptions", None), getattr(value, "otypes", None)
    return _pickled_parts(value)


def _pickled_parts(value: Any) -> Iterable[Any]:
    reducer = copyreg.dispatch_table.get(type(value))
    recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(recipe, str):  # a global's name, which pickle checks
        return pickle.dumps(value, 4), getattr(value, "__wrapped__", None)
    build, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    if str(type(value).__module__).partition(".")[0] in ("flowopt", "sympy"):
        arguments, state = _unordered(arguments), _unordered(state)
    return build, arguments, state, list(items or ()), list(pairs or ())


def _unordered(state: Any) -> Any:
    """Forget the order of parameters and assumptions, which means nothing and may come from a set."""
    if type(state) is dict:
        return sorted(((key, _unordered(each)) for key, each in state.items()), key=lambda pair: str(pair[0]))
    return tuple(map(_unordered, state)) if type(state) is tuple else state
