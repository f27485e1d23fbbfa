"""Objectives: the functions to be minimized."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from flowopt.errors import DomainError, FormulaError
from flowopt.model.base import ScalarModel
from flowopt.model.callables import CallableRoutines
from flowopt.model.compiled import CompiledMap, CompiledObjective
from flowopt.model.data import DataRoutines, kernels_of, routines_of
from flowopt.model.kernels import SmoothKernels
from flowopt.model.points import Points, first_broken
from flowopt.model.routines import Smooth
from flowopt.model.symbolic import SymbolicObjective
from flowopt.model.typeset import equation
from flowopt.symbolic.arrays import Apply, Operation, Vector
from flowopt.symbolic.domains.domain import Domain, read_domain
from flowopt.symbolic.formula import DIMENSION, Block, Formula
from flowopt.symbolic.kinks import symmetrized
from flowopt.symbolic.reading.reader import read, rebind
from flowopt.symbolic.rearranging import rearranged
from flowopt.symbolic.rows import without_data
from flowopt.symbolic.selections import Selection, completed, symmetric_part
from flowopt.symbolic.trees import substitution


class Objective(ScalarModel[Smooth]):
    """A function to minimize, with its gradient and Hessian.

    Parameters
    ----------
    formula : str or SymPy expression
        In named variables or in one vector. With `data`, it is the loss of one row.
    variables : str, sequence or mapping, optional
        The order of the coordinates, or shapes by name, as in ``{"u": 20, "X": (3, 3), "b": ()}``. In a
        `Problem`, the geometry's order holds.
    params : mapping, optional
        Numbers, vectors and matrices by name. They are run-time arguments: see `with_params`.
    data : mapping or DataFrame, optional
        Columns of shape (m,) or (m, k), dense or sparse. The objective is the mean of the loss over the rows.

    Examples
    --------
    >>> Objective("(1 - x)^2 + a*y^2", params={"a": 5}).gradient([0, 1])
    array([-2., 10.])
    """

    kernels: SmoothKernels
    _routines: Smooth

    def __init__(
        self, formula: Any, *, variables: Any = None, params: Mapping[str, Any] | None = None, data: Any = None
    ) -> None:
        self._set_state(read(formula, variables=variables, params=params, data=data))

    @staticmethod
    def from_functions(
        value: Callable[..., Any], gradient: Callable[..., Any], hessian: Callable[..., Any] | None = None
    ) -> Objective:
        """An objective from Python or Numba functions of one point, an array of shape (d,).

        They return a number, shape (d,) and shape (d, d). Without `hessian`, differences of `gradient` serve.
        """
        return _CallableObjective(value, gradient, hessian)

    def _state(self) -> tuple[Any, ...]:
        return self._formula, self._values

    def _set_state(self, state: tuple[Any, ...]) -> None:
        self._formula, self._values = state
        self.domain = read_domain(self._formula, without_data(self._formula, self._values))
        self.kernels = kernels_of(self._formula, self.domain)
        self._routines = routines_of(self.kernels, self._values)

    @cached_property
    def _has_matrices(self) -> bool:
        return super()._has_matrices or (isinstance(self._routines, DataRoutines) and self._routines.has_matrices)

    def with_params(self, /, **params: Any) -> Objective:
        """A copy with other values for some parameters. It shares the compiled code."""
        return self._from_state(self._formula, rebind(self._formula, self._values, params=params))

    def with_data(self, /, **columns: Any) -> Objective:
        """The same loss on other rows, such as a held-out set."""
        return self._from_state(self._formula, rebind(self._formula, self._values, data=columns))

    def on_rows(self, rows: Any) -> Objective:
        """The same loss on some of its rows: a slice, which copies no dense data, indices, or a mask."""
        if not isinstance(self._routines, DataRoutines):
            raise ValueError("This objective has no rows. Give it data=.")
        subset = object.__new__(Objective)
        subset._routines = routines = self._routines.subset(rows)
        subset._formula, subset.domain, subset.kernels = self._formula, self.domain, self.kernels
        subset._values = routines.values
        return subset

    def _over(self, variables: tuple[sp.Symbol, ...]) -> Objective:
        """This objective in named variables, as a function of a geometry's variables."""
        if variables == self.variables:
            return self
        names = ", ".join(variable.name for variable in variables)
        used = self._formula.expression.free_symbols
        for name in (variable.name for variable in self.variables if variable in used - set(variables)):
            raise FormulaError(
                f"The objective uses {name!r}, which is not a variable of the geometry ({names}). "
                f"If it is a constant, give params={{{name!r}: ...}}."
            )
        for name in (symbol.name for symbol in self._values if symbol in variables):
            raise FormulaError(f"{name!r} is a variable of the geometry but has a value in the objective. Rename one.")
        assumed = tuple(margin for margin in self._formula.assumed if margin.free_symbols <= used | set(variables))
        entries = dict(zip(self.variables, self._formula.field, strict=False))
        field = tuple(entries.get(variable, sp.S.Zero) for variable in variables if entries)
        return self._from_state(replace(self._formula, variables=variables, assumed=assumed, field=field), self._values)

    def _among(self, blocks: tuple[Block, ...]) -> Objective:
        """This objective as a function of a geometry's blocks, which include its own variables."""
        old, places = self._formula, {block.name: block for block in blocks}
        if old.blocks == blocks:
            return self
        for own in (
            own for own in self._coordinates.as_blocks if own.shape != places.get(own.name, Block("", 0, (0,))).shape
        ):
            raise FormulaError(
                f"The objective has {own}, but the geometry has {', '.join(map(str, blocks))}. "
                f"Give {own.name!r} the same shape in both or, if it is a constant, give it in params=."
            )
        formula, values = rearranged(old, self._values, self._coordinates.as_blocks, blocks)
        return self._from_state(formula, values)

    def _on_symmetric(self, blocks: tuple[Block, ...], d: int) -> Objective:
        """This objective at the symmetric parts of some blocks, so that its gradient is symmetric in them."""
        if not self._formula.is_vector:
            own = self._coordinates.as_blocks
            return self._from_state(*rearranged(self._formula, self._values, own, own))._on_symmetric(blocks, d)
        if (average := symmetric_part(blocks)) in self._values:
            return self
        (w,), old = self._formula.variables, self._formula
        move = substitution({w: Apply(average, w)})
        field, assumed = tuple(Apply(average, move(entry)) for entry in old.field), tuple(map(move, old.assumed))
        formula = replace(old, expression=symmetrized(old, blocks), field=field, assumed=assumed)
        added = dict.fromkeys([average, *formula.expression.atoms(Selection).difference(self._values)])
        return self._from_state(formula, completed({**added, DIMENSION: d, **self._values}))

    def _require_closure(self, points: Points) -> None:
        super()._require_closure(points)
        if data := self._restricting_data:
            inside = self._evaluate(partial(data.mean, "inside"), points.d, points.rows)
            if broken := first_broken(inside):
                raise self._outside(points, broken[0], "the formula")

    def _outside(self, points: Points, row: int, what: str) -> DomainError:
        point = points.rows[row : row + 1]
        is_plausible = np.isfinite(point).all() and super()._is_interior(point).all()
        if isinstance(self._routines, DataRoutines) and is_plausible:
            for data_row in np.flatnonzero(~np.isfinite(self._routines.losses(point[0])))[:1]:
                return DomainError(
                    f"{points.describe(row)}, where the loss of data row {data_row} is not finite. "
                    "Check that row, or give another point."
                )
        return super()._outside(points, row, what)

    def _is_interior(self, rows: np.ndarray) -> np.ndarray:
        interior = super()._is_interior(rows)
        if data := self._restricting_data:
            interior &= np.isfinite(self._evaluate(data.value, 1, rows)[:, 0])
        return interior

    @property
    def _restricting_data(self) -> DataRoutines | None:
        """The data, if their rows narrow the domain."""
        routines = self._routines
        return routines if isinstance(routines, DataRoutines) and routines.kernels.conditions else None

    @cached_property
    def compiled(self) -> CompiledObjective:
        """`value`, `gradient` and `hessian` of one point, which `numba.njit` code can call."""
        return CompiledObjective(*(CompiledMap(self, name) for name in CompiledObjective._fields))

    @cached_property
    def symbolic(self) -> SymbolicObjective | None:
        """The value, gradient and Hessian in SymPy: with data, those of one row's loss."""
        return SymbolicObjective(self.kernels)

    def _describe(self) -> list[str]:
        symbolic = self.symbolic
        assert symbolic is not None
        name, element = "f" if self._formula.columns else "F", "_i" if self._formula.is_vector else ""
        lines = [equation(name, symbolic.variables, symbolic.value)]
        if self._formula.expression.has(Selection, Operation) or self._formula.field:
            return lines
        return [*lines, equation(rf"\nabla {name}", symbolic.variables, symbolic.gradient, element)]


class _CallableObjective(Objective):
    symbolic = None

    def __init__(self, *functions: Callable[..., Any] | None) -> None:
        for name, function in zip(("value", "gradient", "hessian"), functions, strict=True):
            if not callable(function) and (name, function) != ("hessian", None):
                raise TypeError(f"{name} must be a function of one point, not a {type(function).__name__}.")
        self._set_state(functions)

    def _state(self) -> tuple[Any, ...]:
        return self._functions

    def _set_state(self, state: tuple[Any, ...]) -> None:
        self._functions = state
        w = Vector("w", DIMENSION)
        self._formula, self._values, self.domain = Formula(sp.Function("F")(w), (w,)), {}, Domain((), (w,))
        self._routines = CallableRoutines(*state)

    def with_params(self, /, **params: Any) -> Objective:
        raise ValueError("An objective made from functions has no parameters or data. Make a new one instead.")

    with_data = with_params

    def _on_symmetric(self, blocks: tuple[Block, ...], d: int) -> Objective:
        value, gradient, hessian = self._functions
        if isinstance(gradient, _Symmetrized):
            return self
        average = symmetric_part(blocks).matrix_for([d])
        return self._from_state(value, _Symmetrized(gradient, average), hessian and _Symmetrized(hessian, average))

    def _describe(self) -> list[str]:
        return [equation("F", self.variables, None)]


class _Symmetrized(NamedTuple):
    """A function's gradient or Hessian, with X[i, j] and X[j, i] averaged."""

    function: Callable[..., Any]
    average: Any

    def __call__(self, w: np.ndarray) -> np.ndarray:
        result = np.asarray(self.function(w), float)
        return self.average @ result.ravel() if result.size == w.size else self.average @ result @ self.average
