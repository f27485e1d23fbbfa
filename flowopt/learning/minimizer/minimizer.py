"""Minimizing one problem's objective, or its mean over some of the rows, again and again."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import one_start, require_gradient
from flowopt.errors import DomainError
from flowopt.learning.errors import ConvergenceError
from flowopt.learning.minimizer.convexity import is_convex
from flowopt.learning.minimizer.feasible import FeasibleSet, require_dimension, require_potential
from flowopt.learning.minimizer.functions import Function, Sum, is_linear
from flowopt.learning.minimizer.newton import newton
from flowopt.learning.minimizer.optimality import along_equalities, minimize
from flowopt.learning.minimizer.relaxation import Relaxation, Subproblem
from flowopt.learning.minimizer.ties import break_ties
from flowopt.model.problem import Problem
from flowopt.model.routines import Smooth

# The mu at which a path begins: from the origin; and from there if nothing needs smoothing, or for a local minimizer.
_COLD, _DIRECT = 1.0, 1e-4


class Minimizer:
    """Checks a problem and measures its scales once, for penalties like this one."""

    @np.errstate(all="ignore")
    def __init__(self, problem: Problem, penalty: float, w0: Any = None) -> None:
        potential = require_potential(problem)._routines
        require_gradient(problem.objective, "erm minimizes a function")
        if problem._coordinates.symmetric and problem.geometry.domain.conditions:
            raise ValueError(
                "erm has no barrier for bounds on eigenvalues, so it does not take this spectral potential. "
                "Find the minimizer with flow(problem, w0, t=inf).final."
            )
        start = None if w0 is None else one_start(problem, w0).copy()
        d = require_dimension(problem) if start is None else len(start)
        objective, psi, feasible = (
            Function(problem.objective._routines, d),
            Function(potential, d),
            FeasibleSet(problem, d),
        )
        origin = _find_origin(objective, psi, potential.extent(d).centre, feasible, start)
        whole = Relaxation(objective, psi, penalty, feasible, origin)
        self._whole = replace(whole, known=whole.scales, is_local=not is_convex(whole))
        if self._whole.is_local and w0 is None:
            raise ValueError(
                "The objective is not convex, so a search may end at a point that is only locally the least. "
                "Only erm looks for such a point, when it is given a start as w0=."
            )

    @np.errstate(all="ignore")
    def __call__(self, objective: Smooth, penalty: float, near: np.ndarray | None = None) -> np.ndarray:
        """The minimizer (d,) of `objective + penalty * psi`. `near` is that of a similar problem."""
        origin, ends = self._whole.origin, []
        relaxation = replace(self._whole, objective=Function(objective, len(origin)), penalty=penalty)
        if penalty and is_linear(objective):
            w = relaxation.feasible.mirror(-relaxation.objective.gradient(origin)[None] / penalty)[0]
            if np.isfinite(w).all():
                return w
        if near is not None:
            mu = _warm_start(relaxation)
            with suppress(ConvergenceError):  # The start may be outside the domain of a new row's loss.
                ends = minimize(relaxation, near + mu * (origin - near), mu)
        if relaxation.needs_continuation and not relaxation.is_local and not ends:
            with suppress(ConvergenceError):  # Outside a constraint that gives way, it need not be convex.
                ends = minimize(relaxation, origin, _COLD)
        ends = ends or minimize(relaxation, origin, _DIRECT)
        w = along_equalities(ends[-1], _DIRECT)
        if not relaxation.is_local:
            # Ties may span the first path's units, or lie within what those cannot resolve.
            return next((best for end in ends[:: max(len(ends) - 1, 1)] if (best := break_ties(end, w)) is not w), w)
        nearby = w + 1e-3 * (abs(w) + 1)
        if not (relaxation.has_kinks or any(relaxation.exact.gradient(point).any() for point in (w, nearby))):
            raise ConvergenceError(
                "The search ended on a plateau, where the objective's slope is 0 in float64. "
                "Give a start w0= that is nearer to a minimizer."
            )
        return w


def _warm_start(relaxation: Relaxation) -> float:
    """The mu at which to begin from the minimizer of a similar problem."""
    if relaxation.needs_continuation:
        return 1e-4 if relaxation.has_kinks else 1e-6
    # With no penalty there may be no minimizer, which only a longer path shows.
    return 1e-12 if relaxation.penalty else 1e-9


def _find_origin(
    loss: Function, psi: Function, centre: np.ndarray, feasible: FeasibleSet, w0: np.ndarray | None
) -> np.ndarray:
    """A start (d,) strictly inside both domains: near `w0`, or else near the constraint and at a moderate value."""
    edges = Sum((1, loss.barrier), (1, psi.barrier))

    def is_inside(w: np.ndarray) -> bool:
        return bool(np.isfinite(edges.value(w)) and np.isfinite(loss.value(w)))

    if not np.isfinite(edges.value(centre)):
        centre = _phase_one(loss, psi, edges, centre)
    choices = [np.zeros(len(centre)), _moderate(loss, edges, centre)]
    inner = next(filter(is_inside, choices if w0 is None else [w0, *choices]), None)
    if inner is None:
        raise DomainError("No point was found at which the objective is finite. Give one as w0=.")
    wanted = w0 if w0 is not None else feasible.project(inner)
    return next(filter(is_inside, (wanted + share * (inner - wanted) for share in (0, 0.01, 0.5))), inner)


def _moderate(loss: Function, edges: Sum, centre: np.ndarray) -> np.ndarray:
    """The centre, shrunk until its value levels off: large features inflate it."""
    for w in centre / 10.0 ** np.arange(20)[:, None]:
        if not np.isfinite(edges.value(w / 10)):
            break
        if abs(loss.value(w)) <= 5 * abs(loss.value(w / 10)) < np.inf:
            return w
    return centre


def _phase_one(loss: Function, psi: Function, edges: Sum, w: np.ndarray) -> np.ndarray:
    for margin in 100.0 ** -np.arange(8):
        violation = Subproblem(
            Sum((1, loss.domain_penalty(margin)), (1, psi.domain_penalty(margin))), w, np.full(len(w), 1e-12)
        )
        w = newton(violation, violation(w), 1e-6, margin**2)[0]
        if np.isfinite(edges.value(w)):
            return w
    raise DomainError(
        "No point was found strictly inside the domains of both the potential and the objective. "
        "Check their signs and the data, or give such a point as w0=."
    )
