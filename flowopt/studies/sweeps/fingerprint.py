"""A digest of a value and of all that it refers to, which is the same in every process.

`joblib.hash` will not do: it knows functions and classes by name alone, and its digest depends on which
equal objects happen to be shared, and on the hash seed where there are frozen sets. Here libraries are known
by name and version, the user's code by its bytecode and references, and data by what pickle would keep.
"""

import copyreg
import dis
import hashlib
import inspect
import io
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial, reduce
from itertools import pairwise
from pathlib import PurePath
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
    *("__doc__", "__annotations__", "__annotations_cache__", "__annotate_func__", "__classdictcell__"),
}


class OpaqueValueError(TypeError):
    """A value's contents cannot be read, so a change in it would go unseen."""


class Fingerprints:
    """Call it on a value for the digest. Values must not change while one instance is in use.

    Unless `strict`, a part that cannot be read counts by its type.
    """

    def __init__(self, strict: bool = True) -> None:
        self.strict = strict
        # What the values lead to: the attributes of modules by module and dotted name, the globals of the user's
        # functions, and the environment variables that their text names.
        self.attributes: dict[tuple[str, str], Any] = {}
        self.namespaces: dict[int, dict[str, Any]] = {}
        self.environment: dict[str, str] = {}
        self._paths: set[str] = set()
        self._variables = {name: text for name, text in os.environ.items() if name != "_"}
        # Both hold each value beside its digest, lest its id be used again.
        self._answers: dict[int, tuple[Any, str, set[str]]] = {}
        self._seen: dict[int, tuple[Any, bytes]] = {}
        self._library_globals: dict[str, dict[int, str]] = {}

    def __call__(self, value: Any) -> str:
        if id(value) not in self._answers:
            self._seen = {}  # a digest made inside a cycle leaves out the rest of it, so it serves one walk
            self._paths = set()
            try:
                self._answers[id(value)] = value, self._digest([value], 0).hex(), self._paths
            except Exception as error:  # an object's own pickling code may raise anything
                raise OpaqueValueError(f"{type(error).__name__}: {error}") from error
        return self._answers[id(value)][1]

    def paths(self, value: Any) -> set[str]:
        """Any text in the value that may be a path."""
        self(value)
        return self._answers[id(value)][2]

    def _digest(self, value: Any, depth: int) -> bytes:
        if isinstance(value, PurePath) or (type(value) is str and "." in value):
            self._paths.add(str(value))
        if type(value) is str and value in self._variables:
            self.environment[value] = self._variables[value]
            return pickle.dumps(f"{value}={self._variables[value]}", 3)
        if type(value) in _ATOMS:
            return pickle.dumps(value, 4)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle to %d;" % depth
            parts = [type(value).__name__.encode()]
            with suppress(*() if self.strict else (Exception,)):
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
            return self._function_parts(value)
        if kind is CodeType:
            return _code_parts(value)
        if isinstance(value, ModuleType):
            if is_library(vars(value)):
                return _library_name(value.__name__, "")
            return "module", self._noted({(value.__name__, name): v for name, v in definitions(vars(value)).items()})
        if isinstance(value, type) and kind not in copyreg.dispatch_table:
            return self._class_parts(value)
        # A library's own objects, such as its global random generator, differ from process to process.
        if name := self._globals_of(kind.__module__).get(id(value)):
            return _library_name(kind.__module__, name)
        return kind, *_object_parts(value)

    def _function_parts(self, function: FunctionType) -> Iterable[Any]:
        namespace, named = function.__globals__, []
        own = {name: getattr(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")}
        own |= vars(function)
        # What a library makes on request, such as a decorator's wrapper, holds the user's values in its closure.
        if not is_library(namespace):
            self.namespaces[id(namespace)] = namespace
            # A lambda or a local function is pickled with the globals that it reads.
            copied = namespace.get("__name__") if "<" in function.__qualname__ else None
            named = self._noted(dict(references(function.__code__, namespace)), copied)
            self._note_members(function, own)
        elif _is_exported(function):
            return *_library_name(function.__module__, function.__qualname__), function.__code__
        return function.__name__, own, function.__closure__, named

    def _class_parts(self, cls: type) -> Iterable[Any]:
        if cls.__flags__ & _IMMUTABLE_TYPE or _is_exported(cls):
            return _library_name(cls.__module__, cls.__qualname__)
        members = {name: member for name, member in vars(cls).items() if name not in _CLASS_NOTES}
        self._note_members(cls, definitions(members))
        return "class", cls.__name__, type(cls), cls.__bases__, _by_name(members)

    def _noted(self, named: dict[tuple[str, str], Any], unless_in: str | None = None) -> list[Any]:
        self.attributes |= {key: value for key, value in named.items() if key[0] in sys.modules and key[0] != unless_in}
        return _by_name(named)

    def _note_members(self, owner: Any, members: dict[str, Any]) -> None:
        if _is_named(owner):
            self._noted({(owner.__module__, f"{owner.__qualname__}.{name}"): each for name, each in members.items()})

    def _globals_of(self, module: str) -> dict[int, str]:
        if module not in self._library_globals:
            names = definitions(_library_namespace(module))
            names.pop("_", None)  # the prompt's last result
            self._library_globals[module] = {id(value): name for name, value in names.items()}
        return self._library_globals[module]


def _by_name(values: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    return [(name, values[name]) for name in sorted(values)]


def _library_namespace(module: str) -> dict[str, Any]:
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    return namespace if is_library(namespace) else {}


def _library_name(module: str, name: str) -> tuple[str, ...]:
    version = _library_namespace(module.partition(".")[0]).get("__version__")
    return "library", module, name, str(version)


def _is_named(value: Any) -> bool:
    """Whether a module offers this very function or class under its own name."""
    path = value.__qualname__.split(".")
    return reduce(lambda owner, name: getattr(owner, name, None), path, sys.modules.get(value.__module__)) is value


def _is_exported(value: Any) -> bool:
    return bool(_library_namespace(value.__module__)) and _is_named(value)


def _code_parts(code: CodeType) -> Iterable[Any]:
    """All but the file, the line numbers and the docstring."""
    steps = [
        (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.arg)
        for step in dis.get_instructions(code)
    ]
    if "__firstlineno__" in code.co_names:  # since Python 3.13, a class's body stores its line
        store = ("STORE_NAME", code.co_names.index("__firstlineno__"))
        steps = [step for step, following in pairwise([*steps, steps[0]]) if following != store]
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, stars
    return "code", steps, code.co_exceptiontable, code.co_names, code.co_varnames, signature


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
        return (os.fsencode(str(getattr(value, "name", ""))),)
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
