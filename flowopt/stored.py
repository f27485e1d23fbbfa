"""What a pickle of a model or a result holds: a call of `flowopt.restore` with a kind, a version and a plain state.

The states are written and read in `storage/`, which knows every layer. So it is imported only when a pickle needs it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from pickle import UnpicklingError
from types import FunctionType
from typing import Any, Self, TypeAlias

State: TypeAlias = dict[str, Any]

# Raise it when older code would misread a new state, and convert the older states in `restore`.
VERSION = 1
# For each kind, the module of `storage/` that has it in its `KINDS`.
_MODULES = {
    **dict.fromkeys(["Potential", "Metric", "Objective", "Problem"], "models"),
    **dict.fromkeys(["BlockPotential", "SpectralPotential", "Operator", "Game"], "models"),
    **dict.fromkeys(["Simplex", "Affine", "Box", "Ball", "Sublevel"], "models"),
    **dict.fromkeys(["Schedule", "Dynamics", "Scheme", "RungeKutta", "SteepestDescent", "Trajectory"], "runs"),
    **dict.fromkeys(["Study", "Bifurcation", "Modulus", "Play"], "results"),
}


def restore(kind: str, version: int, state: State, subclass: type | None = None, own: State | None = None) -> Any:
    """Build a model or a result from its saved state. Pickles call this, and you need not.

    An instance of your own subclass also brings that class and its own attributes.
    """
    if version > VERSION or kind not in _MODULES:
        raise UnpicklingError(
            f"This {kind} was saved by a newer flowopt, in format {version}. This one is "
            f"{import_module('flowopt').__version__}, with format {VERSION}. Upgrade flowopt to open it."
        )
    value = _codec(kind)[1](**state)
    return value if subclass is None else become(object.__new__(subclass), value, own)


def public(value: Any, module: str = "flowopt") -> Any:
    """Make pickles name a function by the module that exports it, since its own may move."""
    if isinstance(value, FunctionType):
        value.__module__ = module
    return value


public(restore)


def reduce(value: Any) -> tuple[Any, ...]:
    """`__reduce__` for an instance of a class that has the name of a kind, or of its subclasses."""
    base = next(cls for cls in type(value).__mro__ if cls.__name__ in _MODULES and _is_ours(cls))
    arguments = base.__name__, VERSION, _codec(base.__name__)[0](value)
    if _is_ours(type(value)):
        return restore, arguments
    return restore, (*arguments, type(value), _added(vars(value), restore(*arguments)))


def become(blank: Any, value: Any, own: State | None = None) -> Any:
    """Make an empty instance the same as `value`. One of a user's subclass keeps its class and its `own` attributes."""
    if _is_ours(type(blank)):
        object.__setattr__(blank, "__class__", type(value))
    elif own:
        vars(blank).update(_added(own, value))
    vars(blank).update(vars(value))
    return blank


class Stored:
    """The base of the public models and results. It comes first among bases, or `become` meets another layout."""

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce(self)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __setstate__(self, state: Any) -> None:
        """Only pickles without a version come this way."""
        import_module("flowopt.storage.unversioned").migrate(self, state)


class Relic:
    """An inert stand-in for an internal class that a pickle without a version names. It only holds attributes."""


def takes_relics(init: Callable[..., None]) -> Callable[..., None]:
    """For an `__init__` that pickles without a version call with their own arguments, whatever it takes today."""

    @wraps(init)
    def either(self: Stored, *arguments: Any, **keywords: Any) -> None:
        if arguments and isinstance(arguments[0], Relic):
            self.__setstate__(arguments)
        else:
            init(self, *arguments, **keywords)

    return either


def _codec(kind: str) -> Any:
    return import_module(f"flowopt.storage.{_MODULES[kind]}").KINDS[kind]


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "flowopt"


def _added(attributes: State, plain: Any) -> State:
    return {name: each for name, each in attributes.items() if name not in dir(plain)}
