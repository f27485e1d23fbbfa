"""The largest step at which a scheme can converge to a given minimizer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from flowopt.dynamics.arguments import require_problem
from flowopt.dynamics.classical import ProximalGradient, ProximalPoint
from flowopt.dynamics.names import as_scheme
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.steepest import SteepestDescent
from flowopt.model.constraints import Affine, Box, parts_of
from flowopt.model.kinks import Kinks, kinks_of
from flowopt.model.points import Points, first_broken
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.model.region import nearest_edges
from flowopt.potentials import euclidean
from flowopt.solvers.convex import Curvature
from flowopt.studies.orbits.autonomous import pruned, require_autonomous
from flowopt.studies.orbits.optimality import SIZE_SHARE, Optimality, at_point
from flowopt.studies.orbits.rest import Rest
from flowopt.studies.orbits.spectrum import Face, all_eigenvalues, extreme_eigenvalues
from flowopt.studies.orbits.stepmap import StepMap
from flowopt.studies.orbits.threshold import threshold
from flowopt.symbolic.rules.maps import Dual, Solve, W
from flowopt.symbolic.series.forests import Tableau

# How far a minimizer may be off: what rounding to three digits, or to three decimals, can do.
_DIGITS, _DECIMALS = 6e-3, 6e-4
# The relative residuals at which refining stops, and beyond which it has failed.
_EXACT, _ACCEPTED = 1e-11, 1e-7 / SIZE_SHARE


def critical_step(problem: Problem, scheme: Any, minimizer: Any) -> Any:
    """The largest step size at which a minimizer is a stable fixed point of a scheme.

    For a tableau it is the length of the real stability interval, over the largest eigenvalue of H^-1 Hess F along
    the constraints that hold the minimizer. For any other rule it comes from the derivative of a step, with the
    rule's memory at rest. An inequality whose multiplier is zero is taken to be absent.

    For an `Operator` or a `Game` the point is an equilibrium, and the Jacobian takes the place of Hess F. All of its
    complex eigenvalues count, and every step below the result is stable.

    Parameters
    ----------
    problem : Problem
    scheme : str or scheme object
    minimizer : array-like (..., d)
        It may be rounded to three or four digits, and is refined first.

    Returns
    -------
    float or array (...)
        It is infinite if every step is stable, and 0 if none is.

    Examples
    --------
    >>> round(critical_step(Problem("w*log(w)", "(w - 4)^2/2"), "mirror_descent", 4), 9)
    0.5
    """
    scheme = as_scheme(scheme)
    scheme._require_defined(require_problem(problem))
    scheme._require_deterministic("critical_step")
    scheme = pruned(scheme)
    points = Points(minimizer, problem._coordinates, "minimizer")
    if broken := first_broken(points.rows):
        raise problem.geometry._outside(points, broken[0], "the point")
    require_autonomous(scheme, problem, points.d)
    if isinstance(scheme, SteepestDescent) and scheme.delta is None:
        if scheme._quadratic is None:
            raise ValueError(
                f"In the {scheme.norm:g}-norm, a step of {scheme.name} has no derivative at a minimizer, so "
                "no eigenvalue decides its stability. It descends for steps below 2/L, where L bounds the "
                "Hessian in that norm. To measure its threshold, use bifurcation."
            )
        problem = scheme._in_own_geometry(problem)
    is_proximal = isinstance(scheme, ProximalPoint | ProximalGradient)
    kinks = kinks_of(problem.objective._routines, points.d) if is_proximal else None
    with np.errstate(all="ignore"):
        found = [_critical_step(scheme, _refined(problem, points, row, kinks)) for row in range(len(points.rows))]
    return np.reshape(found, points.batch) if points.batch else float(found[0])


def _critical_step(scheme: Scheme, at: Optimality) -> float:
    curvature: Curvature = at.problem.geometry._routines
    rule, tableau = scheme._rule, scheme._tableau
    if isinstance(scheme, SteepestDescent) and scheme.delta is not None:
        curvature = scheme._cost(at.problem, at.w)
    if rule.is_euler or isinstance(scheme, SteepestDescent):
        tableau = as_scheme("natural_gradient")._tableau
    elif not (rule.needs_potential or rule.formulas.has(Dual, Solve) or at.is_held):
        curvature = euclidean()._routines
    # Where the metric is infinite, it is taken just inside the edge.
    edge, inward = nearest_edges(at.problem.geometry, at.w)
    w = np.where(at.w == edge, edge + inward * np.maximum(np.abs(np.spacing(edge)), 1e-100), at.w)
    face, is_gradient = Face(curvature, w, at.free, at.normals), at.problem.objective._routines.is_gradient
    values = np.array((extreme_eigenvalues if is_gradient else all_eigenvalues)(at.lagrangian_hessian(1), face))
    if (least := values.real.min(initial=0)) < -1e-6 * np.abs(values).max(initial=0):
        if is_gradient:
            raise ValueError(f"The point is a saddle or a maximum: H^-1 Hess F has the eigenvalue {least:.3g}.")
        raise ValueError(f"The point repels the flow: H^-1 J has an eigenvalue with the real part {least:.3g}.")
    if tableau and np.triu(tableau.a).any():
        return math.inf
    if np.isnan(values).any():
        return 0.0
    values = np.maximum(values, 0) if is_gradient else values
    if tableau is None:
        if any(line.target == W for line in rule.lines) and (at.on_edge & ~at.free).any():
            raise ValueError(
                f"The minimizer is on the edge of the geometry's domain, and {scheme.name} sets w itself. Its limit is "
                "the step at which it crosses that edge, which no eigenvalue decides. Measure it with bifurcation."
            )
        is_lost = _edge_rate(scheme, at, curvature) == math.inf
        return 0.0 if is_lost else threshold(Rest(scheme, at, w, curvature), values)
    *stages, factor = _amplifications(tableau)
    if at.is_on_curved_face and scheme._is_lazy:
        # Dual averaging never takes off its multiplier, which therefore damps the steps ever more.
        limit = math.inf
    elif at.is_on_curved_face and not is_gradient:
        typed = as_scheme("natural_gradient") if rule.has_solvers else scheme
        limit = threshold(Rest(typed, at, w, curvature), values)
    else:
        if at.is_on_curved_face or at.kinks:
            values = np.array(extreme_eigenvalues(at.lagrangian_hessian(-1), face)).clip(0) if is_gradient else values
        limit = min((_reach(factor, value / abs(value)) / abs(value) for value in values if value), default=math.inf)
    if rate := _edge_rate(scheme, at, curvature):
        # In primal coordinates the distance to the edge is multiplied too, and no stage may cross it.
        room = min(_reach(factor, 1), *map(_first_negative, [*stages, factor]))
        limit = min(limit, room / rate if scheme._coordinates == "primal" or rate == math.inf else math.inf)
    return float(limit)


def _amplifications(tableau: Tableau) -> list[Polynomial]:
    """For w' = -rate * w: what each stage and then the step multiply w by, as polynomials in step * rate."""
    factors = [Polynomial([1.0])]
    for row in tableau.rows:
        factors.append(1 - Polynomial([0, 1.0]) * sum(a * factor for a, factor in zip(row, factors, strict=False)))
    return factors


def _reach(factor: Polynomial, direction: complex) -> float:
    """How far the stability region of a tableau reaches from 0, along a direction of modulus 1."""
    terms = np.array(factor.coef, complex) * direction ** np.arange(len(factor.coef))
    growth, sizes = np.convolve(terms, terms.conj()).real[1:], np.convolve(abs(terms), abs(terms))[1:]
    # Along the imaginary axis, the lowest powers cancel.
    return _first_negative(Polynomial(np.where(abs(growth) > 1e-14 * sizes, -growth, 0)))


def _first_negative(polynomial: Polynomial) -> float:
    """Where a polynomial first turns negative on the positive axis. Touching zero does not count."""
    terms = np.trim_zeros(np.array(polynomial.coef, float))
    polynomial, size = Polynomial(terms), Polynomial(abs(terms))
    found = np.asarray(polynomial.roots(), complex)
    roots = np.sort(np.append(0, found.real[(found.real > 0) & (np.abs(found.imag) < 1e-9)]))
    beyond = (roots + np.append(roots[1:], 2 * roots[-1:])) / 2
    return float(roots[polynomial(beyond) < -1e-12 * size(beyond)].min(initial=math.inf))


def _edge_rate(scheme: Scheme, at: Optimality, curvature: Curvature) -> float:
    """The largest relative speed at which the flow approaches an edge that holds the minimizer.

    It is infinite if the flow arrives in a finite time, where every step leaves the domain.
    """
    pressed = at.on_edge & ~at.free
    if not pressed.any():
        return 0.0
    edge, inward = nearest_edges(at.problem.geometry, at.w)
    least = np.maximum(1e-13 * at.sizes, 512 * np.abs(np.spacing(edge)))
    probes = [np.where(pressed, edge + inward * gap, at.w) for gap in (np.maximum(1e-7 * at.sizes, 1e4 * least), least)]
    far, near = (np.abs(at_point(curvature.product, w)(pressed * 1.0)) for w in probes)
    rates = [np.abs(at.force / (own * (w - edge))) for own, w in zip((far, near), probes, strict=True)]
    rate = np.where(rates[1] > 2 * rates[0], math.inf, np.where(rates[1] < rates[0] / 2, 0, rates[1]))
    # A face stops the step, but NGD cannot stand on one where the metric is infinite.
    is_stopped = at.on_face & ((near < 2 * far) | scheme._is_dual(at.problem))
    return float(rate.max(where=pressed & ~is_stopped, initial=0))


def _refined(problem: Problem, points: Points, row: int, kinks: Kinks | None) -> Optimality:
    """The conditions at the minimizer that a row stands for."""
    given, violation = points.rows[row].copy(), _violation(problem, points, row)
    first = Optimality(problem, given, float(np.abs(given).max()) or 1.0, kinks)
    best = None if violation or math.isnan(first.error) else first
    tolerance = _DIGITS * np.abs(given) + _DECIMALS * max(first.scale, 1)
    candidates = takewhile(lambda w: (np.abs(w - given) <= tolerance).all(), _descent(first))
    while (best is None or best.error > _EXACT) and (w := next(candidates, None)) is not None:
        found = Optimality(problem, w, first.scale, kinks)
        if found.error < (best.error if best else math.inf):
            best = found
    if best is None and violation:
        raise violation
    if best and best.is_on_kink:
        raise ValueError(
            f"{points.describe(row)}, which is on a kink of the objective. There is no critical step: "
            "explicit schemes jitter around a kink at every step size. Use proximal_gradient, or a schedule."
        )
    if best is None or best.error > _ACCEPTED:
        shown = np.array2string(first.residual, formatter={"float": "{:.3g}".format}, threshold=8)
        is_gradient = problem.objective._routines.is_gradient
        what = "a minimizer" if is_gradient else "an equilibrium"
        how = "flow(problem, w0, t=inf)" if is_gradient else "run(problem, 'mirror_prox', ...)"
        raise ValueError(
            f"{points.describe(row)}, which is not {what}: the residual of the optimality conditions is "
            f"{shown}. Find one with {how}.final."
        )
    return best


def _descent(start: Optimality) -> Iterator[np.ndarray]:
    """The points that ever longer proximal steps lead to."""
    problem, given = start.problem, start.w
    edge, inward = nearest_edges(problem.geometry, given)
    inside = np.where(inward * (given - edge) > 0, given, edge + inward * 1e-8 * start.sizes)
    if not isinstance(problem.geometry, Potential):
        # Any potential leads to the same minimizers, if it is kept to the metric's domain.
        parts = [*parts_of(problem.constraint)]
        if all(isinstance(part, Affine) for part in parts):
            parts.append(Box(*problem.geometry.bounds(len(given))))
        problem = Problem(euclidean(), problem.objective, parts)
    stepmap = StepMap.starting_at(
        problem, as_scheme("proximal_point"), Points(inside, problem._coordinates, "minimizer")
    )
    # A run from a state starts by projecting it, which a rounded point needs.
    states = stepmap.state0
    usual = SIZE_SHARE * (np.abs(states).max() or 1.0) / (start.unit if 0 < start.unit < math.inf else 1)
    for step in usual * np.geomspace(1e-2, 1e18, 21):
        if not first_broken(moved := stepmap.after(states, np.array([step]), 3)):
            yield stepmap.points(states := moved)[0]


def _violation(problem: Problem, points: Points, row: int) -> ValueError | None:
    """Why a row is outside a domain or the constraint, if it is."""
    try:
        problem._starts(points.rows[row], points.name)
    except ValueError as error:
        return error
    return None
