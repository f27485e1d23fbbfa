"""The largest step at which a scheme can converge to a given minimizer."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from flowopt.dynamics.arguments import require_problem
from flowopt.dynamics.classical import ProximalGradient, ProximalPoint
from flowopt.dynamics.names import as_scheme
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.steepest import SteepestDescent
from flowopt.model.kinks import kinks_of
from flowopt.model.points import Points, first_broken
from flowopt.model.problem import Problem
from flowopt.model.region import nearest_edges
from flowopt.potentials import euclidean
from flowopt.solvers.convex import Curvature
from flowopt.studies.orbits.autonomous import pruned, require_autonomous
from flowopt.studies.orbits.fixed_point import FixedPoint
from flowopt.studies.orbits.kkt import KKT, at_point, refined
from flowopt.studies.orbits.spectrum import ReducedMetric, all_eigenvalues, extreme_eigenvalues
from flowopt.studies.orbits.threshold import threshold
from flowopt.symbolic.rules.maps import Dual, Solve, W
from flowopt.symbolic.series.forests import Tableau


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
        found = [_critical_step(scheme, refined(problem, points, row, kinks)) for row in range(len(points.rows))]
    return np.reshape(found, points.batch) if points.batch else float(found[0])


def _critical_step(scheme: Scheme, kkt: KKT) -> float:
    curvature: Curvature = kkt.problem.geometry._routines
    rule, tableau, is_gradient = scheme._rule, scheme._tableau, kkt.problem.objective._routines.is_gradient
    if isinstance(scheme, SteepestDescent) and scheme.delta is not None:
        curvature = scheme._cost(kkt.problem, kkt.w, len(kkt.w))
    if rule.is_euler or isinstance(scheme, SteepestDescent):
        tableau = as_scheme("natural_gradient")._tableau
    elif not (rule.needs_potential or rule.formulas.has(Dual, Solve) or kkt.is_constrained):
        curvature = euclidean()._routines
    # Where the metric is infinite, it is taken just inside the edge.
    edge, inward = nearest_edges(kkt.problem.geometry, kkt.w)
    w = np.where(kkt.w == edge, edge + inward * np.maximum(np.abs(np.spacing(edge)), 1e-100), kkt.w)
    metric = ReducedMetric(curvature, w, kkt.free, kkt.normals)
    values = _eigenvalues(kkt, metric, is_gradient)
    if tableau and np.triu(tableau.a).any():
        return math.inf
    if np.isnan(values).any():
        return 0.0
    edge_rate = _edge_rate(scheme, kkt, curvature)

    if tableau is None:
        if any(line.target == W for line in rule.lines) and (kkt.on_edge & ~kkt.free).any():
            raise ValueError(
                f"The minimizer is on the edge of the geometry's domain, and {scheme.name} sets w itself. Its limit is "
                "the step at which it crosses that edge, which no eigenvalue decides. Measure it with bifurcation."
            )
        return 0.0 if edge_rate == math.inf else threshold(FixedPoint(scheme, kkt, w, curvature), values)

    *stages, factor = _stability_polynomials(tableau)
    if kkt.is_on_curved_face and scheme._is_lazy:
        # Dual averaging never takes off its multiplier, which therefore damps the steps ever more.
        limit = math.inf
    elif kkt.is_on_curved_face and not is_gradient:
        typed = as_scheme("natural_gradient") if rule.has_solvers else scheme
        limit = threshold(FixedPoint(typed, kkt, w, curvature), values)
    else:
        if is_gradient and (kkt.is_on_curved_face or kkt.kinks):
            values = np.array(extreme_eigenvalues(kkt.lagrangian_hessian(-1), metric)).clip(0)
        limit = min((_reach(factor, value / abs(value)) / abs(value) for value in values if value), default=math.inf)
    if edge_rate == math.inf or (edge_rate and scheme._coordinates == "primal"):
        # In primal coordinates the distance to the edge is multiplied too, and no stage may cross it.
        limit = min(limit, min(_reach(factor, 1), *map(_first_negative, [*stages, factor])) / edge_rate)
    return float(limit)


def _eigenvalues(kkt: KKT, metric: ReducedMetric, is_gradient: bool) -> np.ndarray:
    """Those of H^-1 Hess F, or of H^-1 J, that decide stability. Raise if the flow itself is unstable."""
    values = np.array((extreme_eigenvalues if is_gradient else all_eigenvalues)(kkt.lagrangian_hessian(1), metric))
    if (least := values.real.min(initial=0)) < -1e-6 * np.abs(values).max(initial=0):
        if is_gradient:
            raise ValueError(f"The point is a saddle or a maximum: H^-1 Hess F has the eigenvalue {least:.3g}.")
        raise ValueError(f"The point repels the flow: H^-1 J has an eigenvalue with the real part {least:.3g}.")
    return np.maximum(values, 0) if is_gradient else values


def _stability_polynomials(tableau: Tableau) -> list[Polynomial]:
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


def _edge_rate(scheme: Scheme, kkt: KKT, curvature: Curvature) -> float:
    """The largest relative speed at which the flow approaches an edge that holds the minimizer.

    It is infinite if the flow arrives in a finite time, where every step leaves the domain.
    """
    pressed = kkt.on_edge & ~kkt.free
    if not pressed.any():
        return 0.0
    edge, inward = nearest_edges(kkt.problem.geometry, kkt.w)
    least = np.maximum(1e-13 * kkt.sizes, 512 * np.abs(np.spacing(edge)))
    gaps = np.maximum(1e-7 * kkt.sizes, 1e4 * least), least
    probes = [np.where(pressed, edge + inward * gap, kkt.w) for gap in gaps]
    far, near = (np.abs(at_point(curvature.product, w)(pressed * 1.0)) for w in probes)
    rates = [np.abs(kkt.lagrangian_gradient / (own * (w - edge))) for own, w in zip((far, near), probes, strict=True)]
    rate = np.where(rates[1] > 2 * rates[0], math.inf, np.where(rates[1] < rates[0] / 2, 0, rates[1]))
    # A face stops the step, but NGD cannot stand on one where the metric is infinite.
    is_stopped = kkt.on_face & ((near < 2 * far) | scheme._is_dual(kkt.problem))
    return float(rate.max(where=pressed & ~is_stopped, initial=0))
