"""A potential's convex conjugate, inside the range of its gradient and on the edge of that range."""

from __future__ import annotations

from functools import partial

import numpy as np

from flowopt.model.mirror import MirrorMap

# Shares of the way from a dual point to the middle of the range, at which its limit is measured.
_APPROACH = 2.0 ** -np.arange(28, 44, 4)


@np.errstate(all="ignore")
def conjugates(psi: MirrorMap, theta: np.ndarray) -> np.ndarray:
    """The values (count,) at dual points (count, d). They are NaN outside the range, or if a limit is infinite."""
    w, kernel = psi._primal_at(theta), psi.kernels.conjugate
    on_edge = ~np.isfinite(w).all(axis=1)
    if kernel is None:
        results = (theta * w).sum(axis=1) - psi._values_at(w)
        results[np.isnan(results)] = np.inf  # Both terms overflowed.
        # Far enough out, a gradient rounds to the end of its range, and stays there.
        on_edge |= ((abs(w) > 1) & (abs(psi._gradients_at(2 * w) - theta) < 1e-15 * abs(theta))).any(axis=1)
    else:
        results = psi._evaluate(partial(kernel.bind, psi._values), 1, theta)[:, 0]
    if on_edge.any():
        limits, tolerance = _limits(psi, theta[on_edge])
        results[on_edge] = np.where(
            abs(results[on_edge] - limits) <= tolerance * (kernel is not None), results[on_edge], limits
        )
    return results


def _limits(psi: MirrorMap, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The supremum of <theta, w> - psi(w) along the points whose gradients approach theta, and its accuracy."""
    d = theta.shape[1]
    centre = psi._routines.extent(d).centre
    middle = psi._gradients_at(centre)
    w = psi._primal_at((theta + _APPROACH[:, None, None] * (middle - theta)).reshape(-1, d)).reshape(-1, *theta.shape)
    values = (theta * w).sum(axis=2) - psi._values_at(w)
    size = abs(values[-1]) + abs(values[-1] - theta @ centre + psi._values_at(centre))
    rises = np.diff(values, axis=0)
    ratios = np.where(abs(rises[1:]) > 1e-13 * size, rises[1:] / rises[:-1], 0)
    # Aitken's rule: the rises shrink like a power of the distance.
    earlier, limits = values[2:] + rises[1:] * ratios / (1 - ratios)
    is_found = (ratios < 0.95).all(axis=0) & (abs(limits - earlier) <= 1e-7 * size)
    if psi._routines.separable:
        within_rounding = theta + np.sign(middle - theta) * (1e-14 * abs(theta) + 1e-100)
        is_found &= ~np.isnan(psi._primal_at(within_rounding)).any(axis=1)
    return np.where(is_found, limits, np.nan), 1e-7 * size
