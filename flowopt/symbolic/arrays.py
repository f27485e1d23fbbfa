"""The SymPy nodes of the vector form.

An expression that holds a `Vector` stands for its typical element, so `w*log(w)` needs no index and all of
SymPy's scalar algebra applies to it. Only `Total`, `Apply`, `ApplyTransposed` and an `Operation` look across elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp
from sympy.printing.precedence import PRECEDENCE

Derivative = Callable[[sp.Expr], sp.Expr]


class Axis(sp.Symbol):
    """A length that arrays share. It is known only at run time."""

    __slots__ = ()

    def __new__(cls, name: str, **_: Any) -> Axis:
        return super().__new__(cls, name, integer=True, positive=True)


class _ArraySymbol(sp.Symbol):
    __slots__ = ("axes",)

    def __new__(cls, name: str, *axes: Axis, **assumptions: Any) -> Any:
        symbol = sp.Symbol.__xnew__(cls, name, **{"real": True, **assumptions})
        symbol.axes = axes
        return symbol

    def _hashable_content(self) -> tuple[Any, ...]:
        return (*super()._hashable_content(), *self.axes)

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.name, *self.axes), self._assumptions_orig


# The axis of one element.
UNIT = Axis("1")


class Grid(_ArraySymbol, Axis):
    """The axis of a matrix's entries, row by row. Its `axes` are those of the rows and of the columns."""

    __slots__ = ()

    @classmethod
    def of(cls, *axes: Axis) -> Axis:
        """That of an array with up to two axes."""
        kept = [axis for axis in axes if axis != UNIT] or [UNIT]
        return kept[0] if len(kept) == 1 else cls("*".join(map(str, kept)), *kept, integer=True, positive=True)


def sides(axis: Axis) -> tuple[Axis, ...]:
    """The axes of an array that is flattened along this one."""
    return axis.axes if isinstance(axis, Grid) else (axis,) * (axis != UNIT)


class Vector(_ArraySymbol):
    """`Vector(name, axis)`: the typical element of a one-dimensional array."""

    __slots__ = ()

    @property
    def axis(self) -> Axis:
        return self.axes[0]


class Matrix(_ArraySymbol):
    """`Matrix(name, rows, columns)`: a constant matrix, found only inside `Apply` and `ApplyTransposed`."""

    __slots__ = ()

    def spelled(self, operand: str, *, transposed: bool) -> str:
        return f"({self.name}{'.T' * transposed} @ {operand})"


class Reduction(sp.Function):
    """A scalar made from all elements of `body` along `axis`."""

    is_real = True

    @property
    def operand(self) -> sp.Expr:
        return self.args[0]

    def with_operand(self, operand: sp.Expr) -> sp.Expr:
        return self.func(operand, self.args[1])


class Total(Reduction):
    """`Total(body, axis)`: the sum."""

    @classmethod
    def eval(cls, body: sp.Expr, axis: Axis) -> sp.Expr | None:
        scalar, varying = split_scalar_factor(body)
        if varying == 1:
            return scalar * axis
        return None if scalar == 1 else scalar * cls(varying, axis)

    def _sympystr(self, printer: Any) -> str:
        return printer._print(self.operand) if self.args[1] == UNIT else f"sum({printer._print(self.operand)})"


class Largest(Reduction):
    """`Largest(body, axis)`: the maximum. It scales sums against overflow, and is never differentiated."""


class _Product(sp.Function):
    is_real = True

    @classmethod
    def eval(cls, matrix: Matrix, vector: sp.Expr) -> sp.Expr | None:
        scalar, varying = split_scalar_factor(vector)
        return None if scalar == 1 else scalar * cls(matrix, varying)

    @property
    def precedence(self) -> int:
        return PRECEDENCE["Func" if type(self.matrix) is Matrix else "Atom"]

    @property
    def matrix(self) -> Matrix:
        return self.args[0]

    @property
    def operand(self) -> sp.Expr:
        return self.args[1]

    def with_operand(self, operand: sp.Expr) -> sp.Expr:
        return self.func(self.matrix, operand)

    def _sympystr(self, printer: Any) -> str:
        return self.matrix.spelled(printer.parenthesize(self.operand, 100), transposed=type(self) is not Apply)


class Apply(_Product):
    """`Apply(A, v)`: the typical element of `A @ v`. A scalar `v` stands for a constant vector."""


class ApplyTransposed(_Product):
    """`ApplyTransposed(A, v)`: the typical element of `A.T @ v`."""


class Map(sp.Function):
    """A function of whole arrays. Its value lies along `axis`, and `change` is its derivative."""

    is_real = True
    axis: Axis | None

    def change(self, derive: Derivative) -> sp.Expr:
        raise NotImplementedError


class Operation(Map):
    """A map in a formula. Its arguments are `arity` arrays, which lie along `operand_axes`, and then its settings."""

    arity = 1
    precedence = PRECEDENCE["Atom"]

    @property
    def operands(self) -> tuple[sp.Expr, ...]:
        return self.args[: self.arity]

    @property
    def settings(self) -> tuple[Any, ...]:
        """Axes and whole numbers."""
        return self.args[self.arity :]

    @property
    def operand_axes(self) -> Sequence[Axis]:
        raise NotImplementedError

    def pull_back(self, weight: sp.Expr) -> Sequence[sp.Expr]:
        """The gradient of sum(weight * self) by each operand."""
        raise NotImplementedError

    def change(self, derive: Derivative) -> sp.Expr:
        """The adjoint gives it for a scalar, and for a gradient, whose Jacobian is symmetric."""
        (operand,), (axis,) = self.operands, self.operand_axes
        (rate,) = self.pull_back(derive(operand))
        return Total(rate, axis) if self.axis is None else rate

    def compute(self, settings: Sequence[int], *operands: np.ndarray) -> np.ndarray:
        """Its elements (..., length), from those of the operands and with the lengths in place of the axes."""
        raise NotImplementedError

    spelled: Callable[..., str]

    def _sympystr(self, printer: Any) -> str:
        return self.spelled(*(printer.parenthesize(operand, 100, strict=True) for operand in self.operands))


# All but Largest are linear in their `.operand`.
CONTRACTIONS = (Reduction, Apply, ApplyTransposed)
ACROSS_ELEMENTS = (*CONTRACTIONS, Operation)


@lru_cache(maxsize=4096)
def axis_of(expression: sp.Basic) -> Axis | None:
    """The axis along which an expression varies, or None for a scalar."""
    if isinstance(expression, Vector | Map):
        return expression.axis
    if isinstance(expression, Reduction):
        return None
    if isinstance(expression, _Product):
        return expression.matrix.axes[isinstance(expression, ApplyTransposed)]
    return next((axis for axis in map(axis_of, expression.args) if axis is not None), None)


def operand_axis(contraction: sp.Expr) -> Axis:
    """The axis that a contraction sums over."""
    if isinstance(contraction, Reduction):
        return contraction.args[1]
    return contraction.matrix.axes[isinstance(contraction, Apply)]


def split_scalar_factor(expression: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """A product as (its scalar factors, the others)."""
    varying, scalar = sp.sift(sp.Mul.make_args(expression), lambda f: axis_of(f) is not None, binary=True)
    return sp.Mul(*scalar), sp.Mul(*varying)


def outer_contractions(expression: sp.Basic) -> list[sp.Expr]:
    """The contractions and operations of an expression that lie inside no other, in a reproducible order."""
    found: dict[sp.Expr, None] = {}
    seen: set[sp.Basic] = set()
    pending = [expression]
    while pending:
        node = pending.pop()
        if isinstance(node, ACROSS_ELEMENTS):
            found[node] = None
        elif node not in seen:
            seen.add(node)
            pending.extend(node.args)
    return list(found)


def contractions_of(expression: sp.Basic, *symbols: sp.Symbol) -> list[sp.Expr]:
    """The outer contractions that mix the elements of any of the symbols."""
    return [node for node in outer_contractions(expression) if node.has(*symbols)]


def is_elementwise(expression: sp.Expr, *symbols: sp.Symbol) -> bool:
    """Whether no sum or matrix product mixes the symbols' elements."""
    return not contractions_of(expression, *symbols)
