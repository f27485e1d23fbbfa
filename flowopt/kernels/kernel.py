"""Kernels: expressions that compile when first used, and bind to the values of their parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy as sp

from flowopt.kernels import functions
from flowopt.kernels.blocks import Layout
from flowopt.kernels.cache import machine_code
from flowopt.kernels.pointers import add_to, at, call, larger, where
from flowopt.kernels.printer import Guarded, NonNegative
from flowopt.kernels.rolling import roll
from flowopt.kernels.routine import Routine, define, signature
from flowopt.kernels.source import Program, Source
from flowopt.symbolic.arrays import Axis, Largest, axis_of
from flowopt.symbolic.formula import DIMENSION, Values

_VOCABULARY = {function.__name__: function for function in (add_to, at, call, larger, where, math.sqrt)}
_VOCABULARY |= {"f": functions, "nan": math.nan, "inf": math.inf}


class Kernel:
    """`routine(out, *inputs)` for some expressions, whose results are NaN wherever a margin is negative.

    The arguments are those of `Program`. Every symbol that is neither an input nor defined is a parameter.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Sequence[sp.Symbol]],
        outputs: Sequence[sp.Expr],
        *,
        along: Axis | None = None,
        margins: Sequence[sp.Expr] = (),
        definitions: Mapping[sp.Symbol, sp.Expr] | None = None,
        iterates: bool = False,
    ) -> None:
        program = Program(name, inputs, outputs, along, definitions or {}, iterates)
        program, margins, self._constants = roll(program, margins)
        self.program = replace(program, outputs=guarded(program.outputs, margins, program.along))
        self.is_rolled = bool(self._constants)
        self._compiled: dict[int, tuple[int, Source]] = {}

    def source(self, stride: int = 1) -> str:
        """The Python source that Numba compiles."""
        return Source(self.program, stride).text

    def bind(self, values: Values, layout: Layout) -> Routine:
        if layout.stride not in self._compiled:
            self._compiled[layout.stride] = self._compile(Source(self.program, layout.stride))
        code, source = self._compiled[layout.stride]
        known = {**values, **self._constants, DIMENSION: layout.d}
        routine = Routine(code, _kinds(source), [get(known) for _, get in source.settings.values()])
        routine.size += (len(source.text) // 32 + layout.d) * layout.stride
        return routine

    @staticmethod
    def _compile(source: Source) -> tuple[int, Source]:
        def definition(key: str) -> tuple[Callable[..., None], Any]:
            return define(source.text, key, _VOCABULARY), signature(_kinds(source))

        return machine_code(source.text + repr(_kinds(source)), definition), source


def _kinds(source: Source) -> list[str]:
    return [kind for kind, _ in source.settings.values()]


def guarded(outputs: Sequence[sp.Expr], margins: Sequence[sp.Expr], along: Axis | None) -> Sequence[sp.Expr]:
    """Outputs that are NaN wherever a margin is negative."""
    inside = NonNegative(*(_least(margin, along) for margin in margins))
    return [Guarded(output, inside) for output in outputs] if margins else outputs


def _least(margin: sp.Expr, along: Axis | None) -> sp.Expr:
    """A margin that guards its own element if it varies along the results, and otherwise all of them."""
    axis = axis_of(margin)
    return margin if axis in (None, along) else -Largest(-margin, axis)
