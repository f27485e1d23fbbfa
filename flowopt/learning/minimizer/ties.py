"""Among several minimizers, the one at which psi is least."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from flowopt.learning.errors import ConvergenceError, NoMinimizerError
from flowopt.learning.minimizer.continuation import PathPoint
from flowopt.learning.minimizer.newton import LARGEST_DENSE, Hessian, equilibrated
from flowopt.learning.minimizer.optimality import Minimum, minimize
from flowopt.learning.minimizer.relaxation import PROXIMAL, Relaxation

# Curvature below this share of the diagonal is rounding.
_FLAT = 1e-13
# A penalty below this share of the objective is too faint to break ties by itself.
_FAINT = 1e-11


def break_ties(found: Minimum, w: np.ndarray) -> np.ndarray:
    """`w` is any minimizer, and `found` the end of a path that led to it.

    The others differ from it only in directions with no curvature. Along those, a penalty is lowered until it
    no longer raises the objective.
    """
    relaxation, last = found.relaxation, found.last
    psi, exact, scales = relaxation.psi, relaxation.exact, relaxation.scales
    at_origin, scale = psi.value(relaxation.origin), scales.value * scales.share(last.w)
    # The path ends amid the minimizers, so if psi is infinite there, it is at all of them.
    spread = abs(at_origin) + abs(psi.value(w) - at_origin)
    if not relaxation.penalty * spread < _FAINT * scale or _is_on_strictly_convex_boundary(relaxation, last):
        return w
    hessian, fixed = exact.hessian(last.w), None
    diagonal = Hessian(abs(hessian.full_diagonal()))
    if not hessian.others and (hessian.diagonal > _FLAT * diagonal.diagonal).all():
        return w
    if len(w) <= LARGEST_DENSE:
        flat, curved = _directions(hessian)
        if not flat.size or _is_unique(relaxation, found.polished, flat):
            return w
        fixed = (curved, curved @ w) if len(curved) else None

    least = exact.value(w)
    reach = scales.lengths * min(abs(least) / scales.value, 1)
    for penalty in scale / (spread or 1) * 100.0 ** -np.arange(1, 7):
        tilted = replace(relaxation, penalty=penalty, known=None, fixed=fixed)
        try:
            other = minimize(tilted, tilted.origin, 1.0)[-1].w
        except (ConvergenceError, NoMinimizerError):
            break  # Psi need not have a least value among the minimizers.
        if (abs(move := other - w) <= 1e-6 * np.minimum(reach, abs(w).max()) + 1e-14 * abs(w)).all():
            break
        is_curved = fixed is None and hessian.norm(move) > 1e-6 * diagonal.norm(move)
        is_level = not is_curved and exact.value(other) <= least + 1e-12 * scale + 1e-15 * abs(least)
        if is_level and not _rises(relaxation, w, other):
            return other
    return w


def _rises(relaxation: Relaxation, w: np.ndarray, other: np.ndarray) -> bool:
    """Whether the objective slopes upward just short of `other`. Its values may be too large to show that."""
    move, scales, rounding = other - w, relaxation.scales, 1e-12 * abs(w).max()
    move[abs(move) <= min(rounding, 1e-7 * abs(move).max())] = 0  # A huge slope there would hide the others.
    slope = relaxation.exact.gradient(other - move * min(1e-7 + rounding / abs(move).max(), 0.5))
    doubt = 1e-7 * abs(move) + np.minimum(rounding, abs(move))
    return bool(slope @ move > (abs(slope) + scales.jumps) @ doubt + 1e-12 * scales.rates @ abs(move))


def _directions(hessian: Hessian) -> tuple[np.ndarray, np.ndarray]:
    """Columns that span the directions with no curvature, and rows that vanish on just those."""
    matrix, units = equilibrated(np.nan_to_num(hessian.dense(), posinf=0, neginf=0))
    curvatures, directions = np.linalg.eigh(matrix)
    is_flat = curvatures <= _FLAT * max(curvatures[-1], 1)
    return directions[:, is_flat] * units[:, None], directions[:, ~is_flat].T / units


def _is_on_strictly_convex_boundary(relaxation: Relaxation, last: PathPoint) -> bool:
    """If so, all minimizers lie on a surface that holds no segment, and there is only one."""
    feasible = relaxation.feasible
    if feasible.measure is None or not feasible.is_strictly_convex:
        return False
    room = feasible.bound - feasible.measure.value(last.w)
    return room < last.mu**0.75 * relaxation.scales.measure


def _is_unique(relaxation: Relaxation, last: PathPoint, flat: np.ndarray) -> bool:
    """Whether kinks and penalties resist every move in these directions (d, n). They stiffen as 1 / mu."""
    scales = relaxation.scales
    at_first = scales.hessian.dense() + np.diag(PROXIMAL * scales.value / scales.lengths**2)
    at_last = relaxation.at(last.mu, last.w)(last.w).hessian().dense()
    margin = flat.T @ (at_last * (1 - 1e-12 * np.eye(len(flat))) - at_first / last.mu**0.3) @ flat
    return bool(np.isfinite(margin).all()) and not lapack.dpotrf(margin)[1]
