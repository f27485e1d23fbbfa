"""Minimizing one problem's objective, or its mean over some of the rows, again and again."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from flowopt.dynamics.arguments import one_start
from flowopt.learning.errors import ConvergenceError
from flowopt.learning.minimizer.convexity import is_convex
from flowopt.learning.minimizer.limits import Limits, require_dimension, require_potential
from flowopt.learning.minimizer.linear import is_linear
from flowopt.learning.minimizer.optimality import minimize
from flowopt.learning.minimizer.origin import find_origin
from flowopt.learning.minimizer.relaxation import Relaxation
from flowopt.learning.minimizer.terms import Compiled
from flowopt.learning.minimizer.ties import break_ties
from flowopt.model.problem import Problem
from flowopt.model.routines import Smooth

# The softness at which a path begins: from the origin; from there if nothing needs softening, or if a local
# minimizer is wanted; and from the minimizer of a similar problem, with kinks or without.
_COLD, _DIRECT, _WARM_KINKS, _WARM = 1.0, 1e-4, 1e-4, 1e-6


class Minimizer:
    """Checks a problem and measures its scales once, for penalties like this one."""

    @np.errstate(all="ignore")
    def __init__(self, problem: Problem, penalty: float, w0: Any = None) -> None:
        psi, objective = require_potential(problem).routines, problem.objective.routines
        start = None if w0 is None else one_start(problem, w0).copy()
        limits = Limits(problem, require_dimension(problem) if start is None else len(start))
        whole = Relaxation(objective, psi, penalty, limits, find_origin(objective, psi, limits, start))
        self._whole = replace(whole, known=whole.scales, is_local=not is_convex(whole))
        if self._whole.is_local and w0 is None:
            raise ValueError(
                "The objective is not convex, so a search may end at a point that is only locally the least. "
                "Only erm looks for such a point, when it is given a start as w0=."
            )

    @np.errstate(all="ignore")
    def __call__(self, objective: Smooth, penalty: float, near: np.ndarray | None = None) -> np.ndarray:
        """The minimizer (d,) of `objective + penalty * psi`. `near` is that of a similar problem."""
        relaxation = replace(self._whole, objective=objective, penalty=penalty)
        origin, ends = relaxation.origin, []
        if penalty and is_linear(objective):
            w = relaxation.limits.mirror(-Compiled(objective, len(origin)).gradient(origin)[None] / penalty)[0]
            if np.isfinite(w).all():
                return w
        if near is not None:
            softness = _WARM_KINKS if relaxation.has_kinks else _WARM
            with suppress(ConvergenceError):  # The start may be outside the domain of a new row's loss.
                ends = minimize(relaxation, near + softness * (origin - near), softness)
        if relaxation.is_sharp and not relaxation.is_local and not ends:
            with suppress(ConvergenceError):  # Outside a constraint that gives way, it need not be convex.
                ends = minimize(relaxation, origin, _COLD)
        ends = ends or minimize(relaxation, origin, _DIRECT)
        w = ends[-1].w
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
