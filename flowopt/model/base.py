"""What all models share: their coordinates and parameters, and evaluation with errors that name the cause."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property, partial
from types import MethodType
from typing import Any, Generic, Self, TypeVar

import numpy as np
import sympy as sp

from flowopt.arrays import read_only
from flowopt.errors import DomainError, FormulaError
from flowopt.kernels.batch import Binder, apply
from flowopt.kernels.blocks import Layout
from flowopt.kernels.pool import Pool
from flowopt.memory import require_memory
from flowopt.model.kernels import FormulaKernels
from flowopt.model.matching import in_order_of
from flowopt.model.points import Coordinates, Points, first_broken
from flowopt.model.routines import DomainRoutines, MetricRoutines, Smooth, hessians
from flowopt.model.typeset import summary, typeset, typeset_settings, typeset_variables
from flowopt.stored import Stored
from flowopt.symbolic.arrays import Matrix, Vector, axis_of, outer_contractions
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.evaluate import evaluator_at
from flowopt.symbolic.formula import DIMENSION, Block, Formula, Values
from flowopt.symbolic.rows import without_data
from flowopt.symbolic.selections import block_axes, block_selections

Routines = TypeVar("Routines", bound=Smooth | MetricRoutines, covariant=True)

# Fewer points than this do not repay compiling a kernel for lanes.
_FEWEST_FOR_LANES = 256


class Model(Stored, Generic[Routines]):
    """A formula with values for its parameters."""

    _formula: Formula
    _values: Values
    domain: Domain
    kernels: FormulaKernels
    _routines: Routines
    # The blocks that are symmetric matrices.
    _symmetric: tuple[Block, ...] = ()

    @classmethod
    def _from_state(cls, *state: Any) -> Self:
        """A model from what `_state` gives, without reading its formula again."""
        model = object.__new__(cls)
        model._set_state(state)
        return model

    def _state(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _set_state(self, state: tuple[Any, ...]) -> None:
        raise NotImplementedError

    @property
    def variables(self) -> tuple[sp.Symbol, ...]:
        """The variables, in the order of a point's coordinates."""
        if self._formula.blocks:
            return tuple(sp.Symbol(block.name, real=True) for block in self._formula.blocks)
        return self._formula.variables

    @property
    def labels(self) -> Any:
        """Those of a vector variable's entries, in the order of a point's coordinates, if its arrays have any."""
        return self._coordinates.labels

    @property
    def params(self) -> dict[str, Any]:
        """The values of the parameters, by name. Arrays are read-only."""
        formula, values = self._as_read
        return {symbol.name: read_only(values[symbol]) for symbol in formula.parameters}

    @property
    def _as_read(self) -> tuple[Formula, Values]:
        """The formula and its values, with the names, shapes and labels that the user gave."""
        return self._formula, self._values

    @cached_property
    def _domain_routines(self) -> DomainRoutines:
        return DomainRoutines(self.kernels, self._values)

    @cached_property
    def _pool(self) -> Pool:
        return Pool()

    @cached_property
    def _coordinates(self) -> Coordinates:
        formula, values = self._as_read
        names = [variable.name for variable in formula.variables]
        lengths = {(block, k): values[axis] for axis, block, k in block_axes(values, formula.blocks)}
        blocks = tuple(
            block._replace(shape=tuple(lengths.get((block, k), n) for k, n in enumerate(block.shape)))
            for block in formula.blocks
        )
        dimension = values.get(DIMENSION) if formula.is_vector else len(names)
        return Coordinates(names, formula.is_vector, dimension, blocks, self._symmetric)

    def _matched(self, coordinates: Coordinates) -> tuple[Coordinates, Self]:
        """The coordinates with any labels that this model adds, and the model with its arrays in their order."""
        formula, old = self._as_read
        coordinates, values = in_order_of(coordinates, formula, old, f"the {self._kind.lower()}'s arrays")
        return coordinates, self if values is old else self._from_state(formula, values, *self._state()[2:])

    @cached_property
    def _has_matrices(self) -> bool:
        """Whether lanes would share products with a constant matrix."""
        return any(type(symbol) is Matrix for symbol in self._values) and not self.kernels.has_operations

    def bounds(self, d: int) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper corners (d,) of the box around the domain."""
        return self.domain.with_values(self._values).box(d)

    def _describe(self) -> list[str]:
        """The model's formulas, for typesetting."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{self._kind}({summary(self._formula.expression, self._coordinates, self.params, self._remark)})"

    @property
    def _kind(self) -> str:
        return type(self).__name__

    @property
    def _remark(self) -> str:
        """A variable beside arrays may have been meant as an array too."""
        formula = self._formula
        has_arrays = any(isinstance(symbol, Vector | Matrix) for symbol in (*formula.parameters, *formula.columns))
        if formula.is_vector or not (has_arrays and formula.variables):
            return ""
        return f"{'each ' * (len(formula.variables) > 1)}a scalar; for arrays, give shapes in variables="

    def _repr_latex_(self) -> str:
        return typeset([*self._describe(), *typeset_settings(self.domain, self.params), *self._typeset_variables()])

    def _typeset_variables(self) -> list[str]:
        return typeset_variables(self._coordinates, self._remark)

    def _evaluate(self, bind: Binder, length: int, *rows: np.ndarray) -> np.ndarray:
        """One of `routines` on arrays (count, d), giving (count, length), with NaN outside the domain."""
        count, d = rows[0].shape
        in_lanes = self._routines.in_lanes and count >= _FEWEST_FOR_LANES
        # Only a method is the same binder at each call.
        pool = self._pool if isinstance(bind, MethodType) else None
        return apply(
            bind,
            Layout.suited_to(count, d, in_lanes, has_matrices=count > 1 and self._has_matrices),
            length,
            *rows,
            pool=pool,
        )

    def _require_inside(self, points: Points, results: np.ndarray, what: str) -> np.ndarray:
        """The results at some points, if they are finite or have merely overflowed."""
        if first_broken(results) is None:
            return results
        flat = results.reshape(len(results), -1)
        suspects = np.flatnonzero(~np.isfinite(flat).all(axis=1))
        rows = points.rows[suspects]
        overflowed = self._is_interior(rows) & np.isfinite(rows).all(axis=1) & ~np.isnan(flat[suspects]).any(axis=1)
        if not overflowed.all():
            raise self._outside(points, int(suspects[overflowed.argmin()]), what)
        return results

    def _require_closure(self, points: Points) -> None:
        """Raise unless all points are in the domain or on its edge."""
        if self.domain.conditions:
            inside = self._evaluate(self._domain_routines.closure, points.d, points.rows)
            if broken := first_broken(inside):
                raise self._outside(points, broken[0], "the formula")

    def _require_interior(self, points: Points) -> None:
        """Raise if any point is on an edge where this geometry's metric is infinite."""

        if self.domain.conditions and first_broken(
            self._evaluate(self._domain_routines.strictly_inside, points.d, points.rows)
        ):
            interior = self._evaluate(partial(self.kernels.interior.bind, self._values), points.d, points.rows)
            if broken := first_broken(interior):
                raise self._outside(points, broken[0], "the metric")

    def _outside(self, points: Points, row: int, what: str) -> DomainError:
        """The error for a point at which `what` is not finite."""
        point = points.rows[row]
        if broken := first_broken(point[None]):
            return DomainError(f"{points.describe(row, broken[1])}. Every coordinate must be a finite number.")
        owner = f"the {self._kind.lower()}'s domain ({self.domain})"
        margins = list(zip(self.domain.conditions, self._margins(point[None]), strict=True))
        for fails, verdict in (
            (np.less, f"which is outside {owner}"),
            (np.less_equal, f"on the edge of {owner}, where {what} is not finite"),
        ):
            for condition, margin in margins:
                if (failing := fails(margin[0], 0)).any():
                    involved = [i for i, variable in enumerate(self._formula.variables) if condition.has(variable)]
                    if self._formula.is_vector:
                        involved = [*(np.flatnonzero(failing) if axis_of(condition) == DIMENSION else range(points.d))]
                    if len(own := block_selections(dict.fromkeys(condition.atoms(Matrix)))) == 1:
                        block = Block(*own[0].recipe[1:])
                        is_own = all(node.args[0] == own[0] for node in outer_contractions(condition))
                        involved = [*(block.start + np.flatnonzero(failing if is_own else np.ones(block.size)))]
                    return DomainError(f"{points.describe(row, involved)}, {verdict}. Give a point inside it.")
        return DomainError(f"{points.describe(row)}, where {what} is not finite. Give another point.")

    def _margins(self, rows: np.ndarray) -> list[np.ndarray]:
        """For each condition of the domain, its values (count, any) at some points."""
        evaluator = evaluator_at(self._formula, without_data(self._formula, self._values), rows)
        return [np.atleast_2d(np.transpose(evaluator(condition))).T for condition in self.domain.conditions]

    def _is_interior(self, rows: np.ndarray) -> np.ndarray:
        interior = np.ones(len(rows), bool)
        for margin in self._margins(rows):
            interior &= (margin > 0).all(axis=1)
        return interior

    def _at(self, w: Any, bind: Binder, what: str, *, is_scalar: bool = False) -> Any:
        points = Points(w, self._coordinates, "w")
        results = self._evaluate(bind, 1 if is_scalar else points.d, points.rows)
        return points.restore(self._require_inside(points, results[:, 0] if is_scalar else results, what))

    def _matrices_at(self, w: Any, what: str) -> Any:
        points = Points(w, self._coordinates, "w")
        count, d = points.rows.shape
        require_memory(4 * count * d * d, f"{count:,} dense {d:,} by {d:,} matrices", "Ask for fewer or smaller.")
        self._require_closure(points)
        if self._routines.separable:
            matrices = np.zeros((count, d, d))
            matrices[:, range(d), range(d)] = self._evaluate(
                self._routines.product, d, points.rows, np.ones((count, d))
            )
        else:
            in_lanes = self._routines.in_lanes and count * d >= _FEWEST_FOR_LANES
            matrices = hessians(self._routines.product, points.rows, in_lanes=in_lanes)
        return points.restore(self._require_inside(points, matrices, what))


class ScalarModel(Model[Routines]):
    """A model with a value and derivatives. A point has shape (..., d), and leading axes are a batch."""

    _routines: Any

    def __call__(self, w: Any) -> Any:
        """The value at `w`, of shape (...)."""
        return self._at(w, self._routines.value, "the value", is_scalar=True)

    def gradient(self, w: Any) -> Any:
        """The gradient at `w`, of shape (..., d)."""
        return self._at(w, self._routines.gradient, "the gradient")

    def hessian(self, w: Any) -> Any:
        """The Hessian at `w`, of shape (..., d, d)."""
        return self._matrices_at(w, "the Hessian")

    def _values_at(self, w: np.ndarray) -> np.ndarray:
        """The values (...) at points (..., d), unchecked: NaN outside the domain and for the NaN of a breakdown."""
        rows = w.reshape(-1, w.shape[-1])
        values = self._evaluate(self._routines.value, 1, rows)[:, 0]
        return np.where(np.isnan(rows[:, 0]), np.nan, values).reshape(w.shape[:-1])

    def _gradients_at(self, w: np.ndarray) -> np.ndarray:
        """The gradients (..., d) at points (..., d), unchecked: NaN outside the domain."""
        d = w.shape[-1]
        return self._evaluate(self._routines.gradient, d, w.reshape(-1, d)).reshape(w.shape)

    def contains(self, w: Any) -> Any:
        """Whether `w` is in the domain, as booleans of shape (...). An edge counts if the value is finite."""
        points = Points(w, self._coordinates, "w")
        finite = np.isfinite(self._values_at(points.rows))
        return points.restore((finite | self._is_interior(points.rows)) & np.isfinite(points.rows).all(axis=1))


def require_parameters(owner: str, known: Collection[str], given: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise FormulaError(f"{owner} has no parameter {unknown[0]!r}. It has {', '.join(known) or 'none'}.")
