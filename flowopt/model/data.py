"""An objective with data as compiled code sees it: the mean of a row's loss, over all rows or over some."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import sympy as sp

from flowopt.arrays import read_array
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout, fill
from flowopt.kernels.chains import chain
from flowopt.kernels.gather import ChosenRows, gather_batch, gather_row
from flowopt.kernels.kernel import Kernel
from flowopt.kernels.pointers import Floats, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.labels import Length, agree, labels_along
from flowopt.model.kernels import OperatorKernels, RowKernels, SmoothKernels
from flowopt.model.routines import FormulaRoutines
from flowopt.symbolic import calculus
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.formula import DIMENSION, ROWS, Formula, Values
from flowopt.symbolic.rows import LinearModel, along_rows, linear_model, mean_formula, row_conditions, stacked

Quantity = Literal["value", "gradient", "product", "inside", "survey"]

# In lanes, the vector form keeps a number for each row and lane: 130 MB at this count.
_MOST_ROWS_IN_LANES = 2**18
# A smaller dense sample is quicker row by row.
_FEWEST_TOGETHER = 4


class DataKernels(SmoothKernels):
    """The kernels of one row, as `routine(out, w, u, row)`, and those of the mean if it has a vector form."""

    @cached_property
    def conditions(self) -> tuple[sp.Expr, ...]:
        """What each row adds to the domain."""
        return row_conditions(self.formula)

    @cached_property
    def linear_model(self) -> LinearModel | None:
        return linear_model(self.formula)

    @cached_property
    def prediction_slope(self) -> Kernel:
        """`routine(out, prediction, labels)`: the derivative of a linear model's loss."""
        model = self.linear_model
        assert model is not None
        slope = self.stable(calculus.partial(self.regularized(model.loss), model.prediction))
        margins = [*map(self.margin, model.conditions)]
        return Kernel("slope", [[model.prediction], model.labels], [slope], margins=margins)

    @cached_property
    def mean(self) -> SmoothKernels | None:
        formula = mean_formula(self.formula)
        conditions = [along_rows(condition, self.formula.columns) for condition in self.conditions]
        if formula is None or None in conditions:
            return None
        return SmoothKernels(formula, replace(self.domain, conditions=(*self.domain.conditions, *conditions)))

    @cached_property
    def losses(self) -> Kernel | None:
        """`routine(out, w)`: the losses of all rows, if the mean has a vector form."""
        if self.mean is None:
            return None
        losses = self.stable(self.mean.regularized(along_rows(self.formula.expression, self.formula.columns)))
        return Kernel("losses", [self.variables], [losses], along=ROWS, margins=self.mean.margins)

    @cached_property
    def of_row(self) -> SmoothKernels:
        return RowKernels(self.formula, replace(self.domain, conditions=(*self.domain.conditions, *self.conditions)))


class DataRoutines(FormulaRoutines):
    """The mean of a row's loss, as a `Smooth` function."""

    kernels: DataKernels

    @property
    def count(self) -> int:
        """The number of rows."""
        return int(self.values[ROWS])

    @property
    def columns(self) -> list[Any]:
        """The data, in the order of the formula's columns: arrays (m,) or (m, k), or CSR arrays (m, k)."""
        return [self.values[column] for column in self.kernels.formula.columns]

    @cached_property
    def labels(self) -> np.ndarray:
        """The scalar columns side by side, of shape (m, any)."""
        return np.column_stack([np.empty((self.count, 0)), *(c for c in self.columns if c.ndim == 1)])

    @property
    def is_sparse(self) -> bool:
        return not all(isinstance(column, np.ndarray) for column in self.columns)

    @property
    def linear_model(self) -> LinearModel | None:
        """The loss as `phi(dot(x, w), scalar columns) + penalty(w)`, if it has that form."""
        return self.kernels.linear_model

    @property
    def in_lanes(self) -> bool:
        return self.count <= _MOST_ROWS_IN_LANES or self.kernels.mean is None

    @property
    def has_matrices(self) -> bool:
        """Whether lanes share products with a matrix of data."""
        return self.kernels.mean is not None and any(column.ndim == 2 for column in self.columns)

    def value(self, layout: Layout) -> Routine:
        return self.mean("value", layout)

    def gradient(self, layout: Layout) -> Routine:
        return self.mean("gradient", layout)

    def product(self, layout: Layout) -> Routine:
        return self.mean("product", layout)

    def inside(self, layout: Layout) -> Routine | None:
        return self.mean("inside", layout) if self.kernels.conditions else self.inside_without_rows(layout)

    def inside_without_rows(self, layout: Layout) -> Routine | None:
        """`inside`, for the conditions that involve no data."""
        return super().inside(layout)

    def mean(self, quantity: Quantity, layout: Layout, selection: ChosenRows | None = None) -> Routine:
        """One of the routines of a `Smooth` function, for the mean over all rows or over a selection."""
        if self.kernels.mean is not None:
            kernel = getattr(self.kernels.mean, quantity)
            if selection is None:
                return kernel.bind(self.of_all_rows, layout)
            if layout.stride == 1 and (selection.size >= _FEWEST_TOGETHER or self.is_sparse):
                gather, batch = gather_batch(self.columns, selection)
                return chain(lambda out, w, u: [(gather,), (kernel.bind(self._stacked(batch), layout), out, w, u)])
        selection = selection or ChosenRows.listed(np.arange(self.count), layout.stride)
        length = 1 if quantity in ("value", "survey") else layout.d
        mean = _mean_of_rows(
            term=layout.rows(length), size=length * layout.stride, **self._row_by_row(quantity, layout, selection)
        )
        mean.size += selection.size * layout.d * layout.stride
        return mean

    def losses(self, w: np.ndarray, rows: Any = None) -> np.ndarray:
        """The losses (n,) of n rows, by default of all: at one point (d,), or each at its own (n, d)."""
        if rows is None and np.ndim(w) == 1 and (kernel := self.kernels.losses):
            values = self._stacked(self.columns)
            return apply(partial(kernel.bind, values), Layout(len(w)), self.count, self._points(w)[None])[0]
        return self._of_each_row("value", w, rows, 1)[:, 0]

    def gradients(self, w: np.ndarray, rows: Any = None) -> np.ndarray:
        """The gradients (n, d) of the same losses."""
        return self._of_each_row("gradient", w, rows, np.shape(w)[-1])

    def subset(self, rows: Any) -> DataRoutines:
        """The mean over a slice of the rows, which copies no dense data, or over indices or a mask."""
        labels = labels_along(self.values[ROWS])
        rows = rows if isinstance(rows, slice) else _positions(rows, labels)
        if not (chosen := np.arange(self.count)[rows]).size or chosen.ndim != 1:
            raise ValueError("Choose at least one row, by a slice, a list of indices or a mask.")
        columns = [column[rows] for column in self.columns]
        columns = [np.ascontiguousarray(c) if isinstance(c, np.ndarray) else c for c in columns]
        values = dict(zip(self.kernels.formula.columns, columns, strict=True))
        count = Length.of(len(chosen), None if labels is None else labels[rows])
        return DataRoutines(self.kernels, {**self.values, **values, ROWS: count})

    @cached_property
    def of_all_rows(self) -> Values:
        """The values for the kernels of the `mean`."""
        return self._stacked(self.columns)

    def _stacked(self, columns: list[Any]) -> Values:
        symbols = map(stacked, self.kernels.formula.columns)
        return {**self.values, **dict(zip(symbols, columns, strict=True)), ROWS: columns[0].shape[0]}

    def _row_by_row(self, quantity: Quantity, layout: Layout, selection: ChosenRows) -> dict[str, Any]:
        gather, row = gather_row(self.columns, selection.rows, layout.stride)
        kernel = getattr(self.kernels.of_row, quantity).bind(self.values, layout)
        return {"choose": selection.choose, "count": selection.size, "gather": gather, "row": row, "kernel": kernel}

    def _points(self, w: Any) -> np.ndarray:
        points, formula = np.ascontiguousarray(w, float), self.kernels.formula
        d = self.values.get(DIMENSION, points.shape[-1]) if formula.is_vector else len(formula.variables)
        if points.shape[-1] != d:
            raise ValueError(f"A point has {d} coordinates here, not {points.shape[-1]}.")
        return points

    def _of_each_row(self, quantity: Quantity, w: np.ndarray, rows: Any, length: int) -> np.ndarray:
        chosen = np.array(np.arange(self.count)[slice(None) if rows is None else rows], ndmin=1)
        points = self._points(w)
        d = points.shape[-1]
        if points.shape[:-1] not in ((), chosen.shape):
            raise ValueError(f"Give one point, or one for each of {len(chosen)} rows, not shape {points.shape}.")
        out = np.empty((len(chosen), length))
        parts = self._row_by_row(quantity, Layout(d), ChosenRows.listed(chosen))
        _each_row(length=length, spacing=d * (points.ndim - 1), **parts)(1, out, points)
        return out


def _positions(rows: Any, labels: Any) -> np.ndarray:
    """Indices or a mask. If the data have labels, a pandas Index and a mask that is a Series go by label."""
    if labels is not None and hasattr(rows, "get_indexer") and rows.dtype != bool:
        if not (is_known := rows.isin(labels)).all():
            raise ValueError(f"No row of the data has the label {rows[~is_known].tolist()[0]!r}.")
        return np.asarray(labels.get_indexer_for(rows))
    found, kind = read_array(rows, "rows"), np.asarray(rows).dtype
    if kind.kind != "b" or found.array.ndim != 1:
        return np.asarray(rows, None if found.array.size else int)
    return found.in_order(agree([("the data", labels), ("the mask", found.labels[0])])[1][1]) > 0


class Sample(NamedTuple):
    """The mean loss of each lane's sample of rows, as a `Smooth` function. It stays the same until the step ends."""

    data: DataRoutines
    selection: ChosenRows

    @property
    def in_lanes(self) -> bool:
        return True

    @property
    def is_gradient(self) -> bool:
        return True

    @property
    def has_kinks(self) -> bool:
        return self.data.has_kinks

    @property
    def separable(self) -> bool:
        return self.data.separable

    def value(self, layout: Layout) -> Routine:
        return self.data.mean("value", layout, self.selection)

    def gradient(self, layout: Layout) -> Routine:
        return self.data.mean("gradient", layout, self.selection)

    def product(self, layout: Layout) -> Routine:
        return self.data.mean("product", layout, self.selection)

    def inside(self, layout: Layout) -> Routine | None:
        return self.data.inside_without_rows(layout)


@lru_cache(maxsize=128)
def kernels_of(formula: Formula, domain: Domain) -> SmoothKernels:
    """The kernels of a formula, with data or without."""
    return (DataKernels if formula.columns else OperatorKernels if formula.field else SmoothKernels)(formula, domain)


def routines_of(kernels: SmoothKernels, values: Values) -> FormulaRoutines:
    return (DataRoutines if isinstance(kernels, DataKernels) else FormulaRoutines)(kernels, values)


@routine
def _mean_of_rows(
    n: int,
    out: Floats,
    w: Floats,
    u: Floats,
    *,
    choose: Routine,
    count: int,
    gather: Routine,
    row: Floats,
    kernel: Routine,
    term: Floats,
    size: int,
) -> None:
    if count > 1:
        fill(out, 0.0, size)
    for j in range(count):
        call(choose, j)
        call(gather, n)
        call(kernel, n, term if count > 1 else out, w, u, row)
        if count > 1:
            for k in range(size):
                out[k] += term[k] * (1 / count)


@routine
def _each_row(
    _: int,
    out: Floats,
    points: Floats,
    *,
    choose: Routine,
    count: int,
    gather: Routine,
    row: Floats,
    kernel: Routine,
    length: int,
    spacing: int,
) -> None:
    for j in range(count):
        call(choose, j)
        call(gather, 1)
        call(kernel, 1, at(out, j * length), at(points, j * spacing), points, row)
