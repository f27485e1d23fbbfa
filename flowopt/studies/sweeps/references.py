"""Which code is the user's own, and what a function of theirs refers to by name."""

import dis
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# A module's name and one of its attributes, and that attribute's value.
Reference = tuple[tuple[str, str], Any]

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_DATA = (bool, int, float, complex, str, bytes, tuple, list, dict, set, frozenset, np.ndarray, np.generic)


@cache
def is_installed(file: str) -> bool:
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    path = Path(file).resolve()
    return any(path.is_relative_to(Path(root).resolve()) for root in [*roots, str(Path(__file__).parents[2])])


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether the module with these globals belongs to Python, to an installed package or to flowopt."""
    name = str(namespace.get("__name__"))
    if name == "__main__":
        return False
    file = namespace.get("__file__")
    return is_installed(file) if file else name.partition(".")[0] in sys.stdlib_module_names


def definitions(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """A module's globals, without those that Python keeps there for itself."""
    return {name: value for name, value in namespace.items() if not name.startswith("__")}


def references(code: CodeType, namespace: dict[str, Any]) -> Iterator[Reference]:
    """Each global that `code` reads, and what it imports from the user's modules.

    ``module.attribute`` gives that attribute alone, so that the rest of the module is free to change.
    """
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    home = str(namespace.get("__name__"))
    for index, instruction in enumerate(instructions):
        name, is_load = instruction.argval, instruction.opname in _LOADS
        if instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[index - 2 : index])
            yield from _imported(name, namespace, members, level)
        elif instruction.opname == "LOAD_CONST" and isinstance(name, str):  # as in a query of pandas
            yield from (((home, word), namespace[word]) for word in re.findall(r"@(\w+)", name) if word in namespace)
        elif not isinstance(name, str):
            continue
        elif name in ("__import__", "import_module"):
            raise TypeError(f"{name} may load any module")
        elif is_load and name in namespace:
            yield from _follow_attributes(((home, name), namespace[name]), instructions[index + 1 :])
        elif name in (("globals", "eval", "exec") if is_load else ("__globals__", "f_globals")):  # any may be read
            yield from (((home, word), value) for word, value in definitions(namespace).items())
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from references(constant, namespace)


def _follow_attributes(reference: Reference, following: list[dis.Instruction]) -> Iterator[Reference]:
    """A library counts by its version, and by what may have been assigned to it: data, and the user's functions."""
    value = reference[1]
    for instruction in following:
        if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD") or not isinstance(value, ModuleType):
            break
        owner, name = value, instruction.argval
        if is_library(vars(owner)):
            value = vars(owner).get(name)
            if isinstance(value, _DATA) or (isinstance(value, FunctionType) and not is_library(value.__globals__)):
                yield (owner.__name__, name), value
        elif hasattr(owner, name):
            reference = (owner.__name__, name), (value := getattr(owner, name))
        else:
            break
    yield reference


def _is_users_package(name: str) -> bool:
    # Decided without importing: a function may have to set something up before it loads a library.
    if name in sys.modules:
        return not is_library(vars(sys.modules[name]))
    spec = importlib.util.find_spec(name)
    return spec is not None and name not in sys.stdlib_module_names and not is_installed(spec.origin or "/")


def _imported(name: str, namespace: dict[str, Any], members: tuple[str, ...] | None, level: int) -> Iterator[Reference]:
    if level == 0 and not _is_users_package(name.partition(".")[0]):
        return
    with suppress(ImportError):  # the cell will report it, if it gets that far
        module = __import__(name, namespace, None, members or (), level)
        if members is None:
            yield ("", name), module
        for member in members or ():
            yield (module.__name__, member), getattr(module, member, None)
