"""Numerical estimates of the constants in the guarantees: each is an extreme over points and directions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flowopt.dynamics.arguments import require_gradient, require_problem, whole_number
from flowopt.model.base import Model, ScalarModel
from flowopt.model.intersections import matched, parts_of
from flowopt.model.objective import Objective
from flowopt.model.points import Coordinates
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.routines import hessians
from flowopt.stored import reduce
from flowopt.studies.constants.directions import Directions
from flowopt.studies.constants.extremes import SearchRegion

# The number of coordinates where nothing fixes it, and the most: each point costs an eigendecomposition.
DEFAULT_DIMENSION = 3
LARGEST_DIMENSION = 200


class Modulus(NamedTuple):
    """An estimate, with the point (d,) and the direction (d,) that attain it.

    It is attained, so the true constant can only be worse: a search may miss a narrow extreme, or in an
    unbounded region one that is over 1e9 from the origin and from every edge.
    """

    value: float
    witness: np.ndarray
    direction: np.ndarray

    def __float__(self) -> float:
        return self.value

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce(self)


def strong_convexity(potential: Any, region: Any, norm: Any = 2, *, dimension: int | None = None) -> Modulus:
    """The largest alpha with u'H(w)u >= alpha |u|^2 throughout a region.

    Parameters
    ----------
    potential : Potential or formula
    region : a set, a list of an `Affine` and a `Box`, or None for the whole domain
        Only its part in the domain counts. Under equalities, so do only the directions that keep to them.
    norm : p >= 1, inf, or a positive definite matrix (d, d)
    dimension : int, optional
        The number of coordinates, if nothing else fixes it. By default 3, and at most 200.

    Examples
    --------
    >>> from flowopt import Simplex
    >>> round(strong_convexity("sum(w*log(w))", Simplex(), norm=1).value, 6)
    1.0
    """
    psi = potential if isinstance(potential, Model) else Potential(potential)
    require_gradient(psi, "strong_convexity bounds a Hessian")
    search, directions = _setting([psi], psi._coordinates, region, norm, dimension)
    value, w, u = search.maximize(
        lambda w, u: -_form(psi, w, u) / directions.length(u) ** 2,
        _on_finite(directions.flattest, lambda w: [_matrices(psi, w)]),
        lambda a, b: -_mean_form(psi, a, b) / directions.length(b - a) ** 2,
    )
    return Modulus(max(0.0, -value), w, u)


def lipschitz(objective: Any, region: Any, norm: Any = 2, *, dimension: int | None = None) -> Modulus:
    """The least G with <grad F(w), u> <= G |u| throughout a region: the largest dual norm of the gradient.

    For an `Operator` or a `Game` it is that of the field. The other arguments are those of `strong_convexity`.
    """
    function = objective if isinstance(objective, ScalarModel) else Objective(objective)
    search, directions = _setting([function], function._coordinates, region, norm, dimension)

    def rise(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if function._routines.is_gradient:
            return function._values_at(b) - function._values_at(a)
        return (function._gradients_at((a + b) / 2) * (b - a)).sum(axis=1)

    return Modulus(
        *search.maximize(
            lambda w, u: (function._gradients_at(w) * u).sum(axis=1) / directions.length(u),
            _on_finite(directions.steepest, lambda w: [function._gradients_at(w)]),
            lambda a, b: np.abs(rise(a, b)) / directions.length(b - a),
        )
    )


def relative_smoothness(problem: Problem, region: Any = None, *, dimension: int | None = None) -> Modulus:
    """The least L with Hess F(w) <= L H(w) throughout a region. MD converges for steps up to 1 / L.

    The region is by default the problem's constraint, and otherwise as for `strong_convexity`. The objective
    must have a continuous gradient: a kink is not seen.
    """
    geometry, objective = require_problem(problem).geometry, problem.objective
    require_gradient(objective, "relative_smoothness bounds the Hessian of an objective")
    region = problem.constraint if region is None else region
    search, directions = _setting([geometry, objective], problem._coordinates, region, 2, dimension)
    value, w, u = search.maximize(
        lambda w, u: _form(objective, w, u) / _form(geometry, w, u),
        _on_finite(directions.most_curved, lambda w: [_matrices(objective, w), _matrices(geometry, w)]),
        lambda a, b: _mean_form(objective, a, b) / _mean_form(geometry, a, b),
    )
    return Modulus(max(0.0, value), w, u)


def _setting(
    models: list[Model[Any]], coordinates: Coordinates, region: Any, norm: Any, dimension: int | None
) -> tuple[SearchRegion, Directions]:
    coordinates, region = matched(region, coordinates)
    sizes = {coordinates.dimension, *(part.dimension for part in parts_of(region)), *np.shape(norm)[:1]}
    sizes = {*sizes, None if dimension is None else whole_number(dimension, "dimension")}
    fixed = sorted(size for size in sizes if size is not None) or [DEFAULT_DIMENSION]
    if len(fixed) > 1:
        raise ValueError(f"The model, region, norm and dimension= disagree on the dimension: {fixed}.")
    if (d := fixed[0]) > LARGEST_DIMENSION:
        raise ValueError(f"Moduli are estimated in up to {LARGEST_DIMENSION} coordinates, not {d:,}.")
    search = SearchRegion(models, region, coordinates, d)
    return search, Directions(norm, search.normals, coordinates)


def _form(model: Model[Any], w: np.ndarray, u: np.ndarray) -> np.ndarray:
    return np.asarray((model._evaluate(model._routines.product, w.shape[1], w, u) * u).sum(axis=1))


def _mean_form(model: Model[Any], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The mean of `_form` along each chord. A metric has no gradient to tell it, and is taken at the middle."""
    if not isinstance(model, ScalarModel):
        return _form(model, (a + b) / 2, b - a)
    return np.asarray(((model._gradients_at(b) - model._gradients_at(a)) * (b - a)).sum(axis=1))


def _matrices(model: Model[Any], w: np.ndarray) -> np.ndarray:
    return hessians(model._routines.product, w, in_lanes=False)


def _on_finite(
    choose: Callable[..., np.ndarray], measure: Callable[[np.ndarray], list[np.ndarray]]
) -> Callable[[np.ndarray], np.ndarray]:
    """The function from points to directions, which are NaN where what is measured is not finite."""

    def directions(w: np.ndarray) -> np.ndarray:
        arrays, u = measure(w), np.full_like(w, np.nan)
        usable = np.isfinite(np.hstack([array.reshape(len(w), -1) for array in arrays])).all(axis=1)
        if usable.any():
            u[usable] = choose(*(array[usable] for array in arrays))
        return u

    return directions
