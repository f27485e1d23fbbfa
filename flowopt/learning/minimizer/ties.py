"""Among several minimizers, the one at which psi is least."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from flowopt.learning.errors import ConvergenceError, NoMinimizerError
from flowopt.learning.minimizer.finish import finish
from flowopt.learning.minimizer.hessian import LARGEST_DENSE, equilibrated
from flowopt.learning.minimizer.path import Stop, follow
from flowopt.learning.minimizer.relaxation import Relaxation
from flowopt.learning.minimizer.terms import Compiled

# Curvature below this share of the diagonal is rounding.
_FLAT = 1e-13
# A penalty below this share of the objective is too faint to break ties by itself.
_FAINT = 1e-11


def break_ties(relaxation: Relaxation, last: Stop, w: np.ndarray) -> np.ndarray:
    """`w` is any minimizer, and `last` the end of the path to it.

    The others differ from it only in directions with no curvature. Along those, a penalty is lowered until it
    no longer raises the objective.
    """
    psi, exact, scales = Compiled(relaxation.psi, len(w)), relaxation.exact, relaxation.scales
    at_origin, scale = psi.value(relaxation.origin), scales.value * scales.share(last.w)
    # The path ends amid the minimizers, so if psi is infinite there, it is at all of them.
    spread = abs(at_origin) + abs(psi.value(w) - at_origin)
    if not relaxation.penalty * spread < _FAINT * scale or _presses_on_round_wall(relaxation, last):
        return w
    held = None
    if len(w) <= LARGEST_DENSE:
        matrix, units = equilibrated(np.nan_to_num(relaxation.exact.hessian(last.w).dense(), posinf=0, neginf=0))
        curvatures, directions = np.linalg.eigh(matrix)
        is_flat = curvatures <= _FLAT * max(curvatures[-1], 1)
        if not is_flat.any() or _is_pinned(relaxation, last, directions[:, is_flat] * units[:, None]):
            return w
        if len(rows := directions[:, ~is_flat].T / units):
            held = rows, rows @ w

    unit, least = scale / (spread or 1), exact.value(w)
    for penalty in unit * 100.0 ** -np.arange(1, 7):
        tilted = replace(relaxation, penalty=penalty, known=None, held=held)
        try:
            other = finish(tilted, follow(tilted, tilted.origin, 1.0))
        except (ConvergenceError, NoMinimizerError):
            break  # Psi need not have a least value among the minimizers.
        if (abs(other - w) <= 1e-6 * np.minimum(scales.lengths, abs(w).max())).all():
            break
        if exact.value(other) <= least + 1e-12 * scale + 1e-15 * abs(least):
            return other
    return w


def _presses_on_round_wall(relaxation: Relaxation, last: Stop) -> bool:
    """If so, all minimizers lie on a surface that holds no segment, and there is only one."""
    limits = relaxation.limits
    if limits.measure is None or not limits.is_round:
        return False
    room = limits.bound - Compiled(limits.measure, len(last.w)).value(last.w)
    return room < last.softness**0.75 * relaxation.scales.measure


def _is_pinned(relaxation: Relaxation, last: Stop, flat: np.ndarray) -> bool:
    """Whether kinks and walls resist every move in these directions (d, n). They stiffen as 1 / softness."""
    scales = relaxation.scales
    at_first = scales.bend.dense() + np.diag(1e-4 * scales.value / scales.lengths**2)
    at_last = relaxation.at(last.softness, last.w).hessian(last.w).dense()
    margin = flat.T @ (at_last * (1 - 1e-12 * np.eye(len(flat))) - at_first / last.softness**0.3) @ flat
    return bool(np.isfinite(margin).all()) and not lapack.dpotrf(margin)[1]
