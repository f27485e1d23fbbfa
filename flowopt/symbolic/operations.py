"""The nodes that look across elements and are not constant linear maps: matrix algebra, and the product of elements.

Each knows its derivative, its adjoint, and its value in NumPy. `kernels/operations.py` has the compiled forms.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import UNIT, Axis, Derivative, Grid, Operation, Total, split_scalar_factor


class MatrixProduct(Operation):
    """`MatrixProduct(a, b, rows, inner, columns, a_is_transposed, b_is_transposed)`. A vector has a `UNIT` side."""

    arity = 2

    @classmethod
    def eval(cls, a: sp.Expr, b: sp.Expr, *settings: sp.Basic) -> sp.Expr | None:
        (first, a), (second, b) = split_scalar_factor(a), split_scalar_factor(b)
        return None if first == second == 1 else first * second * cls(a, b, *settings)

    @property
    def axis(self) -> Axis:  # type: ignore[override]
        return Grid.of(self.args[2], self.args[4])

    @property
    def operand_axes(self) -> Sequence[Axis]:
        rows, inner, columns, first, second = self.settings
        return [Grid.of(*pair[:: 1 - 2 * int(t)]) for pair, t in (((rows, inner), first), ((inner, columns), second))]

    def change(self, derive: Derivative) -> sp.Expr:
        a, b = self.operands
        return self.func(derive(a), b, *self.settings) + self.func(a, derive(b), *self.settings)

    def pull_back(self, weight: sp.Expr) -> Sequence[sp.Expr]:
        a, b, m, k, n, first, second = self.args
        return [
            self.func(b, weight, k, n, m, second, 1) if first else self.func(weight, b, m, n, k, 0, 1 - second),
            self.func(weight, a, n, m, k, 1, first) if second else self.func(a, weight, k, m, n, 1 - first, 0),
        ]

    def compute(self, settings: Sequence[int], *operands: np.ndarray) -> np.ndarray:
        m, k, n, first, second = settings
        a, b = (
            _matrices(flat, *shape[::-1]).swapaxes(-1, -2) if is_transposed else _matrices(flat, *shape)
            for flat, shape, is_transposed in zip(operands, ((m, k), (k, n)), (first, second), strict=True)
        )
        return _flat(a @ b)

    def spelled(self, a: str, b: str) -> str:
        rows, inner, columns, first, second = self.settings
        if inner == UNIT:
            return f"{b}[None, :]" if a == "1" else f"{a}[:, None]" if b == "1" else f"outer({a}, {b})"
        a, b = a + ".T" * bool(first and rows != UNIT), b + ".T" * bool(second and columns != UNIT)
        is_sum = (a == "1" and rows == UNIT) or (b == "1" and columns == UNIT)
        return (f"sum({b}, axis=0)" if a == "1" else f"sum({a}, axis=1)") if is_sum else f"({a} @ {b})"


def square_product(n: Axis, *factors: tuple[sp.Expr, bool]) -> sp.Expr:
    """The product of some n by n matrices, each with whether it is transposed."""
    (product, is_transposed), *others = factors
    for factor, other in others:
        product, is_transposed = MatrixProduct(product, factor, n, n, n, int(is_transposed), int(other)), False
    return product


class Peak(Operation):
    """`Peak(X, rows, columns, axis)`: the maxima along axis 0 or 1, as a shift that does not change the result."""

    @property
    def axis(self) -> Axis:  # type: ignore[override]
        return self.args[2 - int(self.args[3])]

    @property
    def operand_axes(self) -> Sequence[Axis]:
        return [Grid.of(*self.args[1:3])]

    def pull_back(self, weight: sp.Expr) -> Sequence[sp.Expr]:
        return [sp.S.Zero]

    def compute(self, settings: Sequence[int], *operands: np.ndarray) -> np.ndarray:
        matrices = _matrices(operands[0], *settings[:2])
        return np.max(0 * matrices if isinstance(matrices.flat[0], sp.Basic) else matrices, axis=settings[2] - 2)

    def spelled(self, x: str) -> str:
        return f"max({x}, axis={self.args[3]})"


class OfSquare(Operation):
    """`Head(X, n)` for an n by n matrix."""

    # What formulas call it.
    spelling: str

    @property
    def side(self) -> Axis:
        return self.args[1]

    @property
    def operand_axes(self) -> Sequence[Axis]:
        return [Grid.of(self.side, self.side)]

    @property
    def axis(self) -> Axis | None:  # type: ignore[override]
        return self.operand_axes[0]

    def compute(self, settings: Sequence[int], *operands: np.ndarray) -> np.ndarray:
        matrices = _matrices(operands[0], settings[0], settings[0])
        if isinstance(matrices.flat[0], sp.Basic):
            return np.array(sp.flatten([self.exactly(sp.Matrix(matrices))]), object)
        is_finite = np.isfinite(matrices := matrices.astype(float)).all(axis=(-1, -2))[..., None]
        results = self.in_floats(np.where(is_finite[..., None], matrices, np.eye(settings[0])))
        return np.where(is_finite, results.reshape(*matrices.shape[:-2], -1), np.nan)

    def in_floats(self, matrices: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def exactly(self, matrix: sp.Matrix) -> Any:
        raise FormulaError(f"{self.spelling}() cannot be written out in the entries of its matrix.")

    def spelled(self, x: str) -> str:
        return f"{self.spelling}({x})"


class _Scalar(OfSquare):
    axis = None
    # The class of its gradient.
    slope: type[OfSquare]

    def pull_back(self, weight: sp.Expr) -> Sequence[sp.Expr]:
        return [weight * self.slope(*self.args)]


class InverseTransposed(OfSquare):
    spelling = "inv"

    def pull_back(self, weight: sp.Expr) -> Sequence[sp.Expr]:
        return [-square_product(self.side, (self, False), (weight, True), (self, False))]

    def in_floats(self, matrices: np.ndarray) -> np.ndarray:
        u, sizes, v = np.linalg.svd(matrices)  # Unlike `inv`, it does not raise for a singular one in a batch.
        return np.asarray(u / sizes[..., None, :] @ v)

    def exactly(self, matrix: sp.Matrix) -> Any:
        return _small(matrix).cofactor_matrix() / matrix.det(method="berkowitz")

    def spelled(self, x: str) -> str:
        return f"inv({x}).T"


class Cofactors(OfSquare):
    """The gradient of the determinant, which singular matrices have too."""

    spelling = "cofactors"

    def pull_back(self, weight: sp.Expr) -> Sequence[sp.Expr]:
        swapped = square_product(self.side, (self, False), (weight, True), (self, False))
        return [(Total(self * weight, self.axis) * self - swapped) / Determinant(*self.args)]

    def in_floats(self, matrices: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.det(matrices)[..., None, None] * InverseTransposed.in_floats(self, matrices))


class Determinant(_Scalar):
    spelling, slope = "det", Cofactors

    def in_floats(self, matrices: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.det(matrices))

    def exactly(self, matrix: sp.Matrix) -> Any:
        return _small(matrix).det(method="berkowitz")


class DeterminantSign(Determinant):
    """It bounds the domain of `LogDeterminant`, where the determinant itself may underflow."""

    def pull_back(self, weight: sp.Expr) -> Sequence[sp.Expr]:
        return [sp.S.Zero]

    def in_floats(self, matrices: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.slogdet(matrices)[0])


class LogDeterminant(_Scalar):
    spelling, slope = "logdet", InverseTransposed

    def in_floats(self, matrices: np.ndarray) -> np.ndarray:
        signs, logarithms = np.linalg.slogdet(matrices)
        return np.where(signs < 0, np.nan, logarithms)

    def exactly(self, matrix: sp.Matrix) -> Any:
        return sp.log(_small(matrix).det(method="berkowitz"), evaluate=False)


class Eigenvectors(OfSquare):
    """Those of a symmetric matrix, as rows. `model/spectral.py` has the derivatives that hold where values coincide."""

    spelling = "eigenvectors"

    def change(self, derive: Derivative) -> sp.Expr:
        return sp.S.Zero if derive(self.args[0]) == 0 else self.pull_back(sp.S.One)[0]

    def pull_back(self, weight: sp.Expr) -> Sequence[sp.Expr]:
        raise FormulaError(
            "This differentiates eigenvalues in formulas, and a spectral potential has only its gradient and Hessian. "
            "Write the potential in the entries of a small matrix instead."
        )

    def in_floats(self, matrices: np.ndarray) -> np.ndarray:
        return np.linalg.eigh(matrices)[1].swapaxes(-1, -2)


class Eigenvalues(Eigenvectors):
    spelling = "eigenvalues"

    @property
    def axis(self) -> Axis:  # type: ignore[override]
        return self.side

    def in_floats(self, matrices: np.ndarray) -> np.ndarray:
        return np.linalg.eigvalsh(matrices)


class Others(Operation):
    """`Others(v, *directions, axis)`: the product of all the other elements of v, or its derivative along vectors."""

    @classmethod
    def eval(cls, *args: sp.Expr) -> sp.Expr | None:
        return sp.S.Zero if 0 in args[1:] else None

    @property
    def arity(self) -> int:  # type: ignore[override]
        return len(self.args) - 1

    @property
    def axis(self) -> Axis:  # type: ignore[override]
        return self.args[-1]

    @property
    def operand_axes(self) -> Sequence[Axis]:
        return [self.axis] * self.arity

    def change(self, derive: Derivative) -> sp.Expr:
        return sp.Add(*(self._along(k, derive(operand)) for k, operand in enumerate(self.operands)))

    def pull_back(self, weight: sp.Expr) -> Sequence[sp.Expr]:
        return [self._along(k, weight) for k in range(self.arity)]

    def _along(self, k: int, vector: sp.Expr) -> sp.Expr:
        """With this vector in place of a direction or, for k = 0, as one more."""
        v, *directions = self.operands
        return self.func(v, *(u for j, u in enumerate(directions, start=1) if j != k), vector, self.axis)

    def compute(self, settings: Sequence[int], *operands: np.ndarray) -> np.ndarray:
        v, *directions = np.broadcast_arrays(*operands)
        if directions:
            # It is affine in each element, so a derivative replaces one element at a time.
            u, terms = directions.pop(), []
            for is_own in np.eye(settings[0], dtype=bool):
                rest = self.compute(settings, np.where(is_own, u, v), *(np.where(is_own, 0, x) for x in directions))
                terms.append(np.where(is_own, 0, rest))
            return np.asarray(sum(terms))
        before, after = (np.cumprod(np.insert(x[..., :-1], 0, 1, axis=-1), axis=-1) for x in (v, v[..., ::-1]))
        return np.asarray(before * after[..., ::-1])

    def spelled(self, *operands: str) -> str:
        return f"others({', '.join(operands)})"


class ElementProduct(Operation):
    """`ElementProduct(v, axis)`"""

    axis = None

    @property
    def operand_axes(self) -> Sequence[Axis]:
        return self.settings

    def pull_back(self, weight: sp.Expr) -> Sequence[sp.Expr]:
        return [weight * Others(*self.args)]

    def compute(self, settings: Sequence[int], *operands: np.ndarray) -> np.ndarray:
        return np.prod(operands[0], axis=-1, keepdims=True)

    def spelled(self, x: str) -> str:
        return f"prod({x})"


def _matrices(flat: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return flat.reshape(*flat.shape[:-1], rows, columns)


def _flat(matrices: np.ndarray) -> np.ndarray:
    return matrices.reshape(*matrices.shape[:-2], math.prod(matrices.shape[-2:]))


def _small(matrix: sp.Matrix) -> sp.Matrix:
    if matrix.rows > 4:
        raise FormulaError("A determinant or an inverse is written out only up to 4 by 4. Use smaller matrices.")
    return matrix
