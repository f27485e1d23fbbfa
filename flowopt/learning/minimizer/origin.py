"""Where the search starts: strictly inside both domains, near the constraint, at a moderate value."""

from __future__ import annotations

import numpy as np

from flowopt.errors import DomainError
from flowopt.learning.minimizer.limits import Limits
from flowopt.learning.minimizer.newton import descend
from flowopt.learning.minimizer.rounded import barriers, shortfalls
from flowopt.learning.minimizer.terms import Compiled, Sum, Tether
from flowopt.model.routines import PotentialRoutines, Smooth


def find_origin(objective: Smooth, psi: PotentialRoutines, limits: Limits, w0: np.ndarray | None) -> np.ndarray:
    """A point (d,) to start from, which is `w0` or close to it if that is given."""
    d = len(limits.low)
    loss, edges = Compiled(objective, d), Sum(barriers([objective, psi], d))

    def is_inside(w: np.ndarray) -> bool:
        return bool(np.isfinite(edges.value(w)) and np.isfinite(loss.value(w)))

    centre = psi.extent(d).centre
    if not np.isfinite(edges.value(centre)):
        centre = _enter_domains([objective, psi], edges, centre)
    choices = [np.zeros(d), _moderate(loss, edges, centre)]
    inner = next(filter(is_inside, choices if w0 is None else [w0, *choices]), None)
    if inner is None:
        raise DomainError("No point was found at which the objective is finite. Give one as w0=.")
    wanted = limits.project(inner[None])[0] if w0 is None else w0
    return next(filter(is_inside, (wanted + share * (inner - wanted) for share in (0, 0.01, 0.5))), inner)


def _moderate(loss: Compiled, edges: Sum, centre: np.ndarray) -> np.ndarray:
    """The centre, shrunk until its value levels off: large features inflate it."""
    for w in centre / 10.0 ** np.arange(20)[:, None]:
        if not np.isfinite(edges.value(w / 10)):
            break
        if abs(loss.value(w)) <= 5 * abs(loss.value(w / 10)) < np.inf:
            return w
    return centre


def _enter_domains(functions: list[Smooth], edges: Sum, w: np.ndarray) -> np.ndarray:
    for margin in 100.0 ** -np.arange(8):
        shortfall = Sum([*shortfalls(functions, len(w), margin), Tether(w, np.full(len(w), 1e-12))])
        w = descend(shortfall, w, 1e-6, margin**2).w
        if np.isfinite(edges.value(w)):
            return w
    raise DomainError(
        "No point was found strictly inside the domains of both the potential and the objective. "
        "Check their signs and the data, or give such a point as w0=."
    )
