"""Which code is the user's own, and what a function of theirs refers to by name."""

import dis
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


@cache
def _is_installed(file: str) -> bool:
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    path = Path(file).resolve()
    return any(path.is_relative_to(Path(root).resolve()) for root in [*roots, str(Path(__file__).parents[2])])


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether the module with these globals belongs to Python, to an installed package or to flowopt."""
    name = str(namespace.get("__name__"))
    if name == "__main__":
        return False
    file = namespace.get("__file__")
    return _is_installed(file) if file else name.partition(".")[0] in sys.stdlib_module_names


def definitions(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """A module's globals, without those that Python keeps there for itself."""
    return {name: value for name, value in namespace.items() if not name.startswith("__")}


def references(code: CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Name and value of each global that `code` reads, and of what it imports from the user's modules.

    ``module.attribute`` gives that attribute alone, so that the rest of the module is free to change.
    """
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[index - 2 : index])
            yield from _imported(name, namespace, members, level)
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            if name in namespace:
                yield _follow_attributes(name, namespace[name], instructions[index + 1 :])
            elif name in ("globals", "eval", "exec"):  # any global may be read
                yield from definitions(namespace).items()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from references(constant, namespace)


def _follow_attributes(name: str, value: Any, following: list[dis.Instruction]) -> tuple[str, Any]:
    for instruction in following:
        if (
            instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD")
            or not isinstance(value, ModuleType)
            or is_library(vars(value))
            or not hasattr(value, instruction.argval)
        ):
            break
        name, value = f"{name}.{instruction.argval}", getattr(value, instruction.argval)
    return name, value


def _is_users_package(name: str) -> bool:
    # Decided without importing: a function may have to set something up before it loads a library.
    if name in sys.modules:
        return not is_library(vars(sys.modules[name]))
    spec = importlib.util.find_spec(name)
    return spec is not None and name not in sys.stdlib_module_names and not _is_installed(spec.origin or "/")


def _imported(
    name: str, namespace: dict[str, Any], members: tuple[str, ...] | None, level: int
) -> Iterator[tuple[str, Any]]:
    if level == 0 and not _is_users_package(name.partition(".")[0]):
        return
    with suppress(ImportError):  # the cell will report it, if it gets that far
        module = __import__(name, namespace, None, members or (), level)
        if members is None:
            yield name, module
        for member in members or ():
            yield f"{name}.{member}", getattr(module, member, None)
