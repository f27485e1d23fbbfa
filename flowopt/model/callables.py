"""Objectives that are given as Python or Numba functions, as compiled code sees them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError
from numba.extending import is_jitted

from flowopt.arrays import read_array
from flowopt.kernels.blocks import Layout, copy, count_broken
from flowopt.kernels.pointers import Floats, call
from flowopt.kernels.routine import Callback, Routine, signature

_NATIVE_KINDS = ("Routine", "Floats", "int")


class CallableRoutines:
    """A `Smooth` function given by Python callables of one point."""

    in_lanes = False
    has_kinks = is_gradient = True
    separable = False

    def __init__(
        self, value: Callable[..., Any], gradient: Callable[..., Any], hessian: Callable[..., Any] | None
    ) -> None:
        self._value, self._gradient, self._hessian = value, gradient, hessian

    def value(self, layout: Layout) -> Routine:
        return Callback(lambda w: _shaped(self._value(w), (1,), "value"), 1, [layout.d])

    def gradient(self, layout: Layout) -> Routine:
        in_python = Callback(self._slope, layout.d, [layout.d])
        if self._native_gradient is None:
            return in_python
        return Routine(self._native_gradient.address, _NATIVE_KINDS, [in_python, layout.block(), layout.d])

    def product(self, layout: Layout) -> Routine:
        return Callback(self._rate, layout.d, [layout.d] * 2)

    def inside(self, layout: Layout) -> None:
        return None

    @cached_property
    def _native_gradient(self) -> Any:
        """A Numba function, called without Python. If that goes wrong, Python calls it again and raises."""
        gradient = self._gradient
        if not is_jitted(gradient):
            return None

        def enter(frame: Any, n: int, out: Floats, w: Floats, _third: Floats, _fourth: Floats) -> None:
            _, in_python, scratch, d = frame[0]
            copy(scratch, w, d)
            is_done = False
            try:
                if not count_broken(w, 1, d, 1):
                    slope = gradient(numba.carray(scratch, d))
                    if is_done := len(slope) == d:
                        for i in range(d):
                            out[i] = slope[i]
            except Exception:
                is_done = False
            if not is_done:
                call(in_python, n, out, w)

        try:
            return numba.cfunc(signature(_NATIVE_KINDS))(enter)
        except NumbaError:
            return None  # It gives no vector. Through Python, a number will do for d = 1, or the error is clear.

    def _slope(self, w: np.ndarray) -> np.ndarray:
        return _shaped(self._gradient(w), w.shape, "gradient")

    def _rate(self, w: np.ndarray, u: np.ndarray) -> np.ndarray:
        if self._hessian is not None:
            return _shaped(self._hessian(w), w.shape * 2, "hessian") @ u
        if not u.any():
            return u
        # A central difference, as long as a millionth or so of the coordinates that it moves.
        length = 6e-6 * (np.abs(w) @ np.abs(u) / (u @ u) or 1 / np.abs(u).max())
        return (self._slope(w + length * u).copy() - self._slope(w - length * u)) / (2 * length)


def _shaped(result: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    if type(result) is np.ndarray and result.dtype == float and result.shape == shape:
        return result
    array = np.empty(0) if result is None else read_array(result, f"The {name} function's result").array
    if array.size != math.prod(shape):
        found = "None" if result is None else f"shape {array.shape}"
        wanted = "one number" if name == "value" else f"shape {shape}"
        raise ValueError(f"The {name} function returned {found}. For one point it must return {wanted}.")
    return array.reshape(shape)
