"""How Numba compiles flowopt's loops: only as far as LLVM instructions, which `native.py` then optimizes once.

Left alone, Numba would make machine code of each helper, again of each function that inlines it, and again of that
function's C wrapper, which takes three times as long.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from numba import njit
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

Function = TypeVar("Function", bound=Callable[..., Any])


class _Instructions(JITCodeLibrary):
    """A library that is linked with those that it calls, and is neither optimized nor loaded."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda *_: None)


class _Pipeline(Compiler):
    def __init__(self, typing: Any, target: Any, _: Any, *others: Any) -> None:
        super().__init__(typing, target, _Instructions(target.codegen(), "flowopt"), *others)


OPTIONS: dict[str, Any] = {
    # Compiled code never raises: a failure is a NaN.
    "error_model": "numpy",
    # Full fastmath would delete the checks for NaN.
    "fastmath": {"contract"},
    # Python owns all memory, so nothing is allocated or reference counted.
    "_nrt": False,
    "pipeline_class": _Pipeline,
}


def inlined(function: Function) -> Function:
    """Compile a function for use inside other compiled code, where LLVM inlines it."""
    return njit(function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
