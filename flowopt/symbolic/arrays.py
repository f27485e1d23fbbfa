"""The SymPy nodes of the vector form.

An expression that holds a `Vector` stands for its typical element, so `w*log(w)` needs no index and all of
SymPy's scalar algebra applies to it. Only `Total`, `Apply` and `ApplyTransposed` look across elements.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import sympy as sp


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


class Vector(_ArraySymbol):
    """`Vector(name, axis)`: the typical element of a one-dimensional array."""

    __slots__ = ()

    @property
    def axis(self) -> Axis:
        return self.axes[0]


class Matrix(_ArraySymbol):
    """`Matrix(name, rows, columns)`: a constant matrix, found only inside `Apply` and `ApplyTransposed`."""

    __slots__ = ()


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
        return f"sum({printer._print(self.operand)})"


class Largest(Reduction):
    """`Largest(body, axis)`: the maximum. It scales sums against overflow, and is never differentiated."""


class _Product(sp.Function):
    is_real = True

    @classmethod
    def eval(cls, matrix: Matrix, vector: sp.Expr) -> sp.Expr | None:
        scalar, varying = split_scalar_factor(vector)
        return None if scalar == 1 else scalar * cls(matrix, varying)

    @property
    def matrix(self) -> Matrix:
        return self.args[0]

    @property
    def operand(self) -> sp.Expr:
        return self.args[1]

    def with_operand(self, operand: sp.Expr) -> sp.Expr:
        return self.func(self.matrix, operand)


class Apply(_Product):
    """`Apply(A, v)`: the typical element of `A @ v`. A scalar `v` stands for a constant vector."""

    def _sympystr(self, printer: Any) -> str:
        return f"({self.matrix} @ {printer.parenthesize(self.operand, 100)})"


class ApplyTransposed(_Product):
    """`ApplyTransposed(A, v)`: the typical element of `A.T @ v`."""

    def _sympystr(self, printer: Any) -> str:
        return f"({self.matrix}.T @ {printer.parenthesize(self.operand, 100)})"


class Map(sp.Function):
    """One of a problem's own maps, in a rule. Its value lies along `axis`, and `change` is its derivative."""

    is_real = True
    axis: Axis | None

    def change(self, derive: Callable[[sp.Expr], sp.Expr]) -> sp.Expr:
        raise NotImplementedError


# The nodes that look across elements. All but Largest are linear in their `.operand`.
CONTRACTIONS = (Reduction, Apply, ApplyTransposed)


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
    """The contractions of an expression that lie inside no other, in a reproducible order."""
    found: dict[sp.Expr, None] = {}
    seen: set[sp.Basic] = set()
    pending = [expression]
    while pending:
        node = pending.pop()
        if isinstance(node, CONTRACTIONS):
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
