"""The `.symbolic` member of each model: its formulas as ordinary SymPy, derived when first asked for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import sympy as sp

from flowopt.model.geometry_kernels import MetricKernels, PotentialKernels
from flowopt.model.kernels import FormulaKernels, SmoothKernels
from flowopt.symbolic.arrays import Vector
from flowopt.symbolic.bregman.divergence import divergence
from flowopt.symbolic.calculus import jacobian, partial
from flowopt.symbolic.display import conventional


class _Symbolic:
    """For named variables, vectors and matrices are SymPy matrices. In the vector form they are the typical
    element `i`, and a Hessian is a matrix expression."""

    def __init__(self, kernels: FormulaKernels) -> None:
        self._kernels = kernels
        blocks = kernels.formula.blocks
        self.variables = tuple(sp.Symbol(block.name, real=True) for block in blocks) or _plain(kernels.variables)

    def _scalar(self, expression: sp.Expr) -> sp.Expr:
        formula = self._kernels.formula
        return conventional(expression, [*formula.variables, *formula.parameters, *formula.columns])

    def _vector(self, entries: Sequence[sp.Expr]) -> Any:
        shown = [self._scalar(entry) for entry in entries]
        return shown[0] if self._kernels.formula.is_vector else sp.ImmutableMatrix(shown)


class SymbolicObjective(_Symbolic):
    _kernels: SmoothKernels

    @cached_property
    def value(self) -> sp.Expr | None:
        formula = self._kernels.formula
        return self._scalar(formula.expression) if formula.has_value else None

    @cached_property
    def gradient(self) -> Any:
        return self._vector(self._kernels.slopes)

    @cached_property
    def hessian(self) -> Any:
        """In the vector form: the entry (i, i) if the Hessian is diagonal, else entry i of its product with v."""
        kernels = self._kernels
        if kernels.formula.is_vector:
            return self._scalar(
                partial(kernels.rates[0], kernels.direction[0]) if kernels.separable else kernels.rates[0]
            )
        d = len(self.variables)
        if kernels.formula.field:
            entries = jacobian(kernels.slopes, kernels.variables)
        else:
            entries = {**kernels.hessian, **{(j, i): entry for (i, j), entry in kernels.hessian.items()}}
        return sp.ImmutableMatrix(sp.SparseMatrix(d, d, {at: self._scalar(entry) for at, entry in entries.items()}))


class SymbolicPotential(SymbolicObjective):
    _kernels: PotentialKernels

    @cached_property
    def dual_variables(self) -> tuple[sp.Basic, ...]:
        return _plain(self._kernels.derivation.dual_variables)

    @cached_property
    def base_variables(self) -> tuple[sp.Basic, ...]:
        return _plain(self._kernels.symbols("u"))

    @cached_property
    def inverse_gradient(self) -> Any:
        inverse = self._kernels.derivation.shown_inverse
        return self._vector(inverse) if isinstance(inverse, tuple) else inverse

    @cached_property
    def conjugate(self) -> sp.Expr | None:
        conjugate = self._kernels.derivation.shown_conjugate
        return None if conjugate is None else self._scalar(conjugate)

    @cached_property
    def divergence(self) -> sp.Expr:
        kernels = self._kernels
        return self._scalar(divergence(kernels.formula, kernels.slopes, kernels.symbols("u")))


class SymbolicMetric(_Symbolic):
    _kernels: MetricKernels

    @property
    def value(self) -> sp.ImmutableMatrix:
        return self._kernels.matrix


def _plain(symbols: Sequence[sp.Symbol]) -> tuple[sp.Basic, ...]:
    return tuple(conventional(symbol).base if isinstance(symbol, Vector) else symbol for symbol in symbols)
