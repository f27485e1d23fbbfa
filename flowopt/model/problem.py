"""Problems: an objective to minimize, in a geometry, within a constraint."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import sympy as sp

from flowopt.errors import DomainError, FormulaError
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.model.constrained import restrict
from flowopt.model.constraints import matched
from flowopt.model.field import symbolic_field, velocity
from flowopt.model.metric import Metric
from flowopt.model.objective import Objective
from flowopt.model.points import Coordinates, Points, first_broken
from flowopt.model.potential import Potential
from flowopt.model.typeset import equation, typeset, typeset_settings
from flowopt.stored import Stored


class Problem(Stored):
    """Minimize an objective in a geometry, optionally within a constraint.

    Parameters
    ----------
    geometry : Potential, Metric or formula
    objective : Objective, Potential or formula
        It may use only some of the geometry's variables. A side in the vector form takes the other's.
    constraint : a set, or a list of an `Affine` and a `Box`, optional
    params : mapping, optional
        The parameters of whichever of the two are given as formulas.

    Examples
    --------
    >>> Problem("x*log(x) + y*log(y)", "x + 2*y").field([1, 3])
    array([-1., -6.])
    """

    def __init__(
        self, geometry: Any, objective: Any, constraint: Any = None, *, params: Mapping[str, Any] | None = None
    ) -> None:
        if isinstance(geometry, Objective) or isinstance(objective, Metric):
            raise TypeError("Problem takes the geometry (a Potential or a Metric) first, and then the Objective.")
        if not isinstance(geometry, Potential | Metric):
            geometry = Potential(geometry, params=params)
        if isinstance(objective, Potential):
            objective = Objective._from_state(objective._formula, objective._values)
        if not isinstance(objective, Objective):
            objective = Objective(objective, params=params)
        if (not objective.variables and geometry._formula.is_vector) or not (
            geometry._formula.is_vector or objective._formula.is_vector
        ):
            objective = objective._over(geometry.variables)
        coordinates, objective = objective._matched(_shared(geometry._coordinates, objective._coordinates))
        coordinates, geometry = geometry._matched(coordinates)
        coordinates, self.constraint = matched(constraint, coordinates)
        self.geometry: Potential | Metric = geometry
        self.objective: Objective = objective
        self._space = restrict(geometry, self.constraint, coordinates.dimension)
        self._coordinates = coordinates._replace(dimension=self._space.dimension)
        if isinstance(geometry, Potential) and self._space.dimension:
            geometry._require_convex(self._space.dimension)

    @property
    def variables(self) -> tuple[sp.Symbol, ...]:
        """The variables, in the order of a point's coordinates."""
        is_named = not self.objective._formula.is_vector
        return (self.objective if is_named else self.geometry).variables

    @property
    def labels(self) -> Any:
        """Those of a vector variable's entries, in the order of a point's coordinates, if its arrays have any."""
        return self._coordinates.labels

    @property
    def params(self) -> dict[str, Any]:
        """The values of the geometry's and the objective's parameters, by name."""
        return self.geometry.params | self.objective.params

    def with_params(self, /, **params: Any) -> Problem:
        """A copy with other values for some parameters, on whichever sides have them."""
        for name in params.keys() - self.params.keys():
            raise FormulaError(f"The problem has no parameter {name!r}. It has {', '.join(self.params) or 'none'}.")
        parts = []
        for part in (self.geometry, self.objective):
            own = {name: value for name, value in params.items() if name in part.params}
            parts.append(part.with_params(**own)._matched(self._coordinates)[1] if own else part)
        return Problem(parts[0], parts[1], self.constraint)

    def field(self, w: Any) -> Any:
        """The velocity of the flow at `w`, of shape (..., d)."""
        self._space.require_flow()
        points = self._starts(w, "w")
        count, d = points.rows.shape
        layout = self._layout(count, d)
        results = apply(lambda _: velocity(self._space, self.objective._routines, layout), layout, d, points.rows)
        if broken := first_broken(results):
            raise DomainError(
                f"{points.describe(broken[0])}, where the metric is singular or the objective's gradient infinite."
            )
        return points.restore(results)

    @cached_property
    def symbolic(self) -> SymbolicProblem:
        return SymbolicProblem(self)

    def _starts(self, w0: Any, name: str = "w0") -> Points:
        """Points from which a run can start: in both domains and in the constraint. They are a copy."""
        points = Points(w0, self._coordinates, name)
        points.rows = points.rows.copy()
        if broken := first_broken(points.rows):
            raise self.geometry._outside(points, broken[0], "the point")
        self._space.settle(points)
        self.geometry._require_closure(points)
        self.objective._require_closure(points)
        self._space.require_feasible(points)
        return points

    def _layout(self, count: int, d: int) -> Layout:
        """The faster layout for this many runs."""
        in_lanes = self._space.in_lanes and self.objective._routines.in_lanes if count > 1 else False
        has_matrices = self.geometry._has_matrices or self.objective._has_matrices
        return Layout.suited_to(count, d, in_lanes, has_matrices=has_matrices)

    def __repr__(self) -> str:
        parts = [self.geometry, self.objective, *([] if self.constraint is None else [self.constraint])]
        return "Problem(\n" + "".join(f"    {part!r},\n" for part in parts) + ")"

    def _repr_latex_(self) -> str:
        lines = [self.geometry._describe()[0], self.objective._describe()[0]]
        if self.constraint is not None:
            lines.append(rf"\text{{within}} &: \text{{{self.constraint}}}")
        elif not self._coordinates.is_vector and len(self.variables) <= 4 and self.symbolic.field is not None:
            lines.append(equation("v", self.variables, self.symbolic.field))
        return typeset([*lines, *typeset_settings(self.geometry.domain, self.params)])


class SymbolicProblem:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.variables = (problem.geometry.symbolic if problem._coordinates.is_vector else problem).variables

    @cached_property
    def field(self) -> Any:
        """The flow's velocity as a SymPy matrix, or None where it has no closed form."""
        return symbolic_field(self._problem._space, self._problem.objective, self._problem._coordinates)


def _shared(geometry: Coordinates, objective: Coordinates) -> Coordinates:
    dimensions = {geometry.dimension, objective.dimension} - {None}
    if len(dimensions) > 1:
        raise FormulaError(
            f"The geometry has {geometry.dimension} coordinates ({geometry}), but the objective has "
            f"{objective.dimension} ({objective}). If a name is a constant, give it in params=."
        )
    named = objective if geometry.is_vector and not objective.is_vector else geometry
    return named._replace(dimension=next(map(int, filter(None, dimensions)), None))
