"""Problems: an objective to minimize, in a geometry, within a constraint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import sympy as sp

from flowopt.errors import DomainError, FormulaError
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.kernels.pool import Pool
from flowopt.model.base import require_parameters
from flowopt.model.block_space import space_of
from flowopt.model.equations import symbolic_field
from flowopt.model.field import velocity
from flowopt.model.intersections import matched
from flowopt.model.metric import Metric
from flowopt.model.objective import Objective
from flowopt.model.points import Coordinates, Points, first_broken
from flowopt.model.potential import BlockPotential, Potential
from flowopt.model.space import Space
from flowopt.model.typeset import equation, typeset, typeset_settings
from flowopt.stored import Stored
from flowopt.symbolic.formula import Block, Formula, Values
from flowopt.symbolic.reading.from_sympy import Translator
from flowopt.symbolic.reading.inputs import by_name
from flowopt.symbolic.reading.reader import tree_of


class Problem(Stored):
    """Minimize an objective in a geometry, optionally within a constraint.

    Parameters
    ----------
    geometry : Potential, Metric, formula, or a dict with a potential for each block
    objective : Objective, Operator, Game, Potential or formula
        It may use only some of the geometry's variables. A side in the vector form takes the other's.
    constraint : a set, a list of an `Affine` and a `Box`, or a dict of those for some blocks, optional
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
        if not isinstance(geometry, Potential | Metric | Mapping):
            blocks = objective._formula.blocks if isinstance(objective, Objective) else ()
            geometry = _potential_for(blocks, geometry, params)
        if isinstance(objective, Potential):
            objective = Objective._from_state(*_as_objective(objective))
        if not isinstance(objective, Objective):
            objective = Objective(objective, variables=_shapes_for(objective, geometry), params=params)
        if isinstance(geometry, Mapping):
            geometry = _by_block(geometry, objective._coordinates, params)
        objective = _in_variables_of(geometry, objective)
        shared = _shared(geometry._coordinates, objective._coordinates)
        if shared.symmetric:
            objective = objective._on_symmetric(shared.symmetric, shared.dimension or 0)
        coordinates, objective = objective._matched(shared)
        coordinates, geometry = geometry._matched(coordinates)
        coordinates, self.constraint = matched(constraint, coordinates)
        self.geometry: Potential | Metric = geometry
        self.objective: Objective = objective
        self._space = space_of(geometry, self.constraint, coordinates.dimension)
        self._pool = Pool()
        self._coordinates = coordinates._replace(dimension=self._space.dimension)
        if isinstance(geometry, Potential) and self._space.dimension:
            geometry._require_convex(self._space.dimension)

    @property
    def variables(self) -> tuple[sp.Symbol, ...]:
        """The variables, in the order of a point's coordinates."""
        is_named = not self.objective._formula.is_vector or (
            0 < len(self.objective._formula.blocks) >= len(self.geometry._formula.blocks)
        )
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
        require_parameters("The problem", self.params, params)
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
        layout = self._layout(1 if self.objective._routines.has_kinks else count, d)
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
        if isinstance(self.geometry, Potential):
            self.geometry._leave_edges(points.rows)
        self.geometry._require_closure(points)
        self.objective._require_closure(points)
        self._space.require_feasible(points)
        return points

    def _layout(self, count: int, d: int, space: Space | None = None) -> Layout:
        """The faster layout for this many runs, in its own space or in another."""
        in_lanes = (space or self._space).in_lanes and self.objective._routines.in_lanes if count > 1 else False
        has_matrices = self.geometry._has_matrices or self.objective._has_matrices
        return Layout.suited_to(count, d, in_lanes, has_matrices=has_matrices)

    def __repr__(self) -> str:
        parts = [self.geometry, self.objective, *([] if self.constraint is None else [self.constraint])]
        return "Problem(\n" + "".join(f"    {part!r},\n" for part in parts) + ")"

    def _repr_latex_(self) -> str:
        lines = [self.geometry._describe()[0], self.objective._describe()[0]]
        if self.constraint is not None:
            lines.append(rf"\text{{within}} &: \text{{{str(self.constraint).strip('{}')}}}")
        elif not self._coordinates.is_vector and len(self.variables) <= 4 and self.symbolic.field is not None:
            lines.append(equation("v", self.variables, self.symbolic.field))
        return typeset(
            [*lines, *typeset_settings(self.geometry.domain, self.params), *self.objective._typeset_variables()]
        )


class SymbolicProblem:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        is_plain = problem._coordinates.is_vector and not problem._coordinates.blocks
        self.variables = (problem.geometry.symbolic if is_plain else problem).variables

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
    is_lone = geometry.is_vector and len(geometry.blocks) < 2
    named = objective if is_lone and (objective.blocks or not objective.is_vector) else geometry
    symmetric = tuple(block for block in named.blocks if block[1:] in [own[1:] for own in geometry.symmetric])
    if geometry.matrix and objective.is_packed and objective.matrix != geometry.matrix:
        raise FormulaError(
            f"The geometry is for one matrix ({geometry}), but the objective has {objective}. "
            "Give them one shape, or give a dict with a geometry for each block."
        )
    if len(symmetric) < len(geometry.symmetric):
        named, symmetric = geometry, geometry.symmetric
    # Labels come with matching, in which the objective's are first.
    named = named._replace(blocks=_plain(named.blocks))
    return named._replace(dimension=next(map(int, filter(None, dimensions)), None), symmetric=symmetric)


def _plain(blocks: Sequence[Block]) -> tuple[Block, ...]:
    """Without their labels."""
    return tuple(block._replace(shape=tuple(map(int, block.shape))) for block in blocks)


def _potential_for(blocks: Sequence[Block], formula: Any, params: Any) -> Potential:
    """A formula that names all of some blocks takes their shapes. Any other is in named variables or in one vector."""
    shapes = {block.name: block.shape for block in _plain(blocks)}
    is_shaped = [*map(len, shapes.values())] not in ([], [1]) and any(shapes.values())
    if not (is_shaped and shapes.keys() <= tree_of(formula, Translator(())).names()):
        return Potential(formula, params=params)
    potential = Potential(formula, variables=shapes, params=params)
    # Where nothing has the shape of the matrix, the vector form has more closed forms.
    is_flat = len(potential._parts) == 1 and not any(map(np.ndim, potential.params.values()))
    return cast(Potential, potential._parts[0]) if is_flat else potential


def _as_objective(potential: Potential) -> tuple[Formula, Values]:
    if potential._symmetric:
        raise FormulaError(
            "A spectral potential serves only as a geometry. As an objective, write it with logdet or trace."
        )
    return potential._state()[:2] if type(potential) is not BlockPotential else (potential._formula, potential._values)


def _shapes_for(formula: Any, geometry: Any) -> dict[str, tuple[int, ...]] | None:
    """Those of the geometry's blocks, if a formula uses any of their names."""
    blocks = () if isinstance(geometry, Mapping) else geometry._formula.blocks
    names = tree_of(formula, Translator(())).names() if blocks else set()
    return {block.name: block.shape for block in blocks} if any(block.name in names for block in blocks) else None


def _by_block(given: Mapping[Any, Any], coordinates: Coordinates, params: Any) -> Potential:
    """The geometry that a dict stands for, in the order of the objective's variables."""
    named, blocks, parts = by_name(given, "geometry"), coordinates.as_blocks, []
    for name in sorted(named.keys() ^ {block.name for block in blocks}, key=lambda name: (name in named, name)):
        fault = f"names {name!r}, which is not a variable" if name in named else f"lacks the block {name!r}"
        remedy = f"exactly these: {coordinates}" if blocks else "the objective shapes, as in variables={'x': 3, 'y': 4}"
        raise FormulaError(f"The geometry {fault}. Give {remedy}.")
    for block in blocks:
        if isinstance(part := named[block.name], Metric | Objective):
            raise TypeError(
                f"The geometry of {block.name!r} must be a Potential or its formula, not {type(part).__name__}."
            )
        part = part if isinstance(part, Potential) else _potential_for([block], part, params)
        own = part._coordinates
        if own.dimension not in (None, block.size) or own.matrix not in ((), block.shape):
            raise FormulaError(
                f"The geometry of {block.name!r} is for {own}, but the objective has {block}. "
                "For any length, write it in the vector form, as in 'sum(w*log(w))'."
            )
        parts.append(part._matched(coordinates.of(block))[1])
    return parts[0] if len(parts) == 1 else BlockPotential._from_state(_plain(blocks), parts)


def _in_variables_of(geometry: Potential | Metric, objective: Objective) -> Objective:
    """Names are matched where both sides have several. A lone vector takes the other side's, by position."""
    formula, blocks = geometry._formula, geometry._formula.blocks
    if len(blocks) > 1 and objective.variables:
        is_named = not objective._formula.is_vector and {*objective.variables} <= {*geometry.variables}
        is_same = is_named and objective._coordinates.as_blocks == blocks
        return objective._among(blocks) if (objective._formula.blocks or is_named) and not is_same else objective
    if (not objective.variables and formula.is_vector) or not (formula.is_vector or objective._formula.is_vector):
        return objective._over(formula.variables)
    return objective
