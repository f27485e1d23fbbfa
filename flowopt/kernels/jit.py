"""The options with which all of flowopt's code is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {
    # Compiled code never raises: a failure is a NaN.
    "error_model": "numpy",
    # Full fastmath would delete the checks for NaN.
    "fastmath": {"contract"},
    # Python owns all memory, so nothing is allocated or reference counted.
    "_nrt": False,
}


def inlined(function: Function) -> Function:
    """Compile a function for use inside other compiled code, where LLVM inlines it."""
    return njit(function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
