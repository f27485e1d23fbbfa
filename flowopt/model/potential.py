"""Potentials: the strictly convex functions that define a mirror geometry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import sympy as sp

from flowopt.errors import DomainError, FormulaError
from flowopt.model.base import require_parameters
from flowopt.model.block_space import space_of
from flowopt.model.blocks import joined, separated
from flowopt.model.compiled import CompiledMap, CompiledPotential
from flowopt.model.conjugate import conjugates
from flowopt.model.constrained import ConstrainedSpace
from flowopt.model.geometry_kernels import PotentialKernels
from flowopt.model.intersections import matched
from flowopt.model.mirror import MirrorMap
from flowopt.model.points import Coordinates, Points, first_broken
from flowopt.model.routines import PotentialRoutines
from flowopt.model.symbolic import SymbolicPotential
from flowopt.model.typeset import equation
from flowopt.symbolic.derivation import Derivation, derive, dual_variables
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.formula import DIMENSION, Block, Formula, Values
from flowopt.symbolic.operations import OfSquare
from flowopt.symbolic.reading.reader import read, read_all, rebind
from flowopt.symbolic.selections import Selection, block_selections


class Potential(MirrorMap):
    """A strictly convex potential, with its gradient, Hessian, inverse gradient, conjugate and divergence.

    Parameters
    ----------
    formula : str or SymPy expression
        In named variables, as ``"x*log(x) + y^2/2"``, or in one vector, as ``"sum(w*log(w))"``.
    variables : str, sequence or mapping, optional
        The order of the coordinates. By default, the natural order of their names. A mapping gives shapes too.
    params : mapping, optional
        Numbers, vectors and matrices by name. They are run-time arguments: see `with_params`.
    domain : (low, high) or {name: (low, high)}, optional
        Narrows the domain that is read from the formula.
    inverse_gradient : formula or sequence of formulas, optional
        Your own inverse, in ``theta`` or in ``theta_x``, ``theta_y`` and so on. It is verified before use.

    Examples
    --------
    >>> psi = Potential("x*log(x) - x")
    >>> psi.symbolic.inverse_gradient[0]
    exp(theta)
    >>> float(psi.inverse_gradient(0))
    1.0
    """

    def __init__(
        self,
        formula: Any,
        *,
        variables: Any = None,
        params: Mapping[str, Any] | None = None,
        domain: Any = None,
        inverse_gradient: Any = None,
    ) -> None:
        parsed, values = read(formula, variables=variables, params=params)
        if not parsed.variables:
            raise FormulaError(f"The potential {parsed.expression} has no variable. Write one, as in 'w^2/2'.")
        if parsed.expression.has(OfSquare):
            raise FormulaError(
                "A potential cannot take det, logdet or inv. For a symmetric matrix, use potentials.log_det(n), "
                "von_neumann(n) or spectral(formula, n)."
            )
        if inverse_gradient is not None and block_selections(values):
            raise FormulaError(
                "inverse_gradient= is for one vector. Give Problem a dict with a Potential for each block."
            )
        inverse = None if inverse_gradient is None else _read_inverse(inverse_gradient, parsed, values)
        self._set_state((parsed, values, deepcopy(domain), inverse))

    def _state(self) -> tuple[Any, ...]:
        return self._given

    def _set_state(self, state: tuple[Any, ...]) -> None:
        self._given = formula, values, narrow, _ = state
        if parts := separated(formula, values, narrow):
            self._join(formula.blocks, [Potential._from_state(*part) for part in parts])
        else:
            derivation = derive(*state)
            self._adopt(PotentialRoutines(_kernels(derivation), values), derivation.domain)
            self._formula = formula

    def _join(self, blocks: Sequence[Block], parts: Sequence[Potential]) -> None:
        for block, part in zip(blocks, parts, strict=True):
            part._require_convex(block.size)
        self._adopt(routines := joined(blocks, parts), routines.kernels.domain)
        self._parts = parts
        self._symmetric = tuple(block for block, part in zip(blocks, parts, strict=True) if part._symmetric)

    def _adopt(self, routines: PotentialRoutines, domain: Domain) -> None:
        self._routines, self.kernels, self.domain = routines, routines.kernels, domain
        self._formula, self._values = routines.kernels.formula, routines.values
        self._convex_in = {self._values.get(DIMENSION)}

    @property
    def _kind(self) -> str:
        return "Potential" if type(self).__module__.startswith("flowopt.") else type(self).__name__

    @property
    def _as_read(self) -> tuple[Formula, Values]:
        return self._given[:2] if isinstance(self._given[0], Formula) else super()._as_read

    def with_params(self, /, **params: Any) -> Potential:
        """A copy with other values for some parameters. It is checked again, and shares the compiled code."""
        formula, values, *options = self._given
        return self._from_state(formula, rebind(formula, values, params=params), *options)

    def bounds(self, d: int) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper corners (d,) of the box around the domain."""
        return self._routines.extent(d)[:2] if self._parts else super().bounds(d)

    @cached_property
    def symbolic(self) -> SymbolicPotential:
        """The derived formulas in SymPy. `inverse_gradient` and `conjugate` are None without a closed form."""
        return SymbolicPotential(self.kernels)

    @cached_property
    def compiled(self) -> CompiledPotential:
        """`value`, `gradient`, `hessian` and `inverse_gradient` of one point, which `numba.njit` code can call."""
        return CompiledPotential(*(CompiledMap(self, name) for name in CompiledPotential._fields))

    def inverse_gradient(self, theta: Any) -> Any:
        """The point at which the gradient is `theta`, of shape (..., d)."""
        points = Points(theta, self._coordinates, "theta")
        w = self._primal_at(points.rows)
        if broken := first_broken(w):
            raise self._out_of_range(points, broken[0])
        return points.restore(w)

    def conjugate(self, theta: Any) -> Any:
        """The convex conjugate at `theta`, of shape (...). On the edge of the gradient's range, it is the limit."""
        points = Points(theta, self._coordinates, "theta")
        results = conjugates(self, points.rows)
        for row in np.flatnonzero(np.isnan(results)).tolist():
            raise self._out_of_range(points, row)
        return points.restore(results)

    def divergence(self, a: Any, b: Any) -> Any:
        """The Bregman divergence D(a, b) = psi(a) - psi(b) - <gradient(b), a - b>. Batches broadcast."""
        first = Points(a, self._coordinates, "a")
        second = Points(b, first.coordinates, "b")
        if first.d != second.d:
            raise ValueError(f"a has {first.d} coordinates and b has {second.d}. They must have as many.")
        pair = np.broadcast_arrays(*(points.rows.reshape(*points.batch, first.d) for points in (first, second)))
        results = self._divergences(*(rows.reshape(-1, first.d) for rows in pair))
        if first_broken(results):
            self._require_inside(first, self._values_at(first.rows), "the value")
            self._require_inside(second, self._gradients_at(second.rows), "the gradient")
        return results[0] if first.is_bare and second.is_bare else results.reshape(pair[0].shape[:-1])[()]

    def project(self, w: Any, constraint: Any) -> Any:
        """The point u of the constraint with the least D(u, w), of shape (..., d)."""
        points = Points(w, self._coordinates, "w")
        self._require_convex(points.d)
        space = space_of(self, matched(constraint, points.coordinates)[1], points.d)
        return points.restore(
            (space if isinstance(space, ConstrainedSpace) else ConstrainedSpace(self, (), points.d)).project(points)
        )

    def _out_of_range(self, points: Points, row: int) -> DomainError:
        theta = points.rows[[row]]
        _, involved = first_broken(theta) or first_broken(self._primal_at(theta)) or (0, None)
        cause = ": no finite point of the domain has this gradient, as far as float64 can evaluate the formula."
        if self.kernels.has_kinks and not (self._routines.has_closed_inverse or self.kernels.has_coordinate_kinks):
            cause = (
                ", or belongs to a kink in several coordinates, such as abs(x - y). For that, give inverse_gradient=."
            )
        return DomainError(
            f"{points.describe(row, involved)}, which is outside the range of the potential's gradient{cause}"
        )

    def _describe(self) -> list[str]:
        symbolic = self.symbolic
        if self.kernels.has_operations or self._formula.expression.has(Selection):
            return [equation(r"\Psi", symbolic.variables, symbolic.value)]
        w, theta = symbolic.variables, symbolic.dual_variables
        element = "_i" if self._formula.is_vector else ""
        hessian = [] if self._formula.is_vector else [equation(r"\nabla^2\Psi", w, symbolic.hessian)]
        return [
            equation(r"\Psi", w, symbolic.value),
            equation(r"\nabla\Psi", w, symbolic.gradient, element),
            *hessian,
            equation(r"(\nabla\Psi)^{-1}", theta, symbolic.inverse_gradient, element),
        ]


class BlockPotential(Potential):
    """The geometry that a dict stands for. Its state is the blocks, and a potential for each."""

    def _set_state(self, state: tuple[Any, ...]) -> None:
        self._given = state
        self._join(*state)

    @cached_property
    def _coordinates(self) -> Coordinates:
        coordinates = super()._coordinates
        for block, part in zip(*self._given, strict=True):
            coordinates = coordinates.including(block, part._coordinates)
        return coordinates

    def _matched(self, coordinates: Coordinates) -> tuple[Coordinates, Self]:
        parts = list(self._parts)
        for k, block in enumerate(coordinates.blocks):
            own, parts[k] = parts[k]._matched(coordinates.of(block))
            coordinates = coordinates.including(block, own)
        return coordinates, self if parts == list(self._parts) else self._from_state(self._given[0], parts)

    def with_params(self, /, **params: Any) -> Potential:
        require_parameters("The geometry", self.params, params)
        parts = []
        for block, part in zip(*self._given, strict=True):
            names = {own: own if own in self.params else f"{own}_{block.name}" for own in part.params}
            own = {own: params[name] for own, name in names.items() if name in params}
            parts.append(part.with_params(**own) if own else part)
        return self._from_state(self._given[0], parts)


@lru_cache(maxsize=64)
def _kernels(derivation: Derivation) -> PotentialKernels:
    return PotentialKernels(derivation)


def _read_inverse(given: Any, formula: Formula, values: Values) -> tuple[sp.Expr, ...]:
    """A user's inverse in the dual variables. Named ones may be called anything, as it is verified anyway."""
    sources = list(given) if isinstance(given, Sequence | sp.MatrixBase) and not isinstance(given, str) else [given]
    params = {symbol.name: values[symbol] for symbol in formula.parameters}
    duals = dual_variables(formula)
    variables = duals if formula.is_vector else None
    formulas, _ = read_all(sources, variables=variables, params=params, gives="field")
    used = formulas[0].variables
    if len(sources) == len(used) == 1:
        return tuple(formulas[0].expression.xreplace({used[0]: theta}) for theta in duals)
    if len(sources) != len(duals) or len(used) != len(duals):
        raise FormulaError(
            f"inverse_gradient= needs a formula for each of {', '.join(map(str, formula.variables))}, "
            f"in the dual variables {', '.join(map(str, duals))}."
        )
    order = next((own for own in (duals, formula.variables) if set(own) == set(used)), used)
    return tuple(parsed.expression.xreplace(dict(zip(order, duals, strict=True))) for parsed in formulas)
