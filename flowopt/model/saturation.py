"""Theta at the ends of its range, where it is infinite or too coarse to hold the point."""

from __future__ import annotations

import numpy as np

from flowopt.errors import DomainError
from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.model.metric import Metric
from flowopt.model.points import Points, first_broken
from flowopt.model.potential import Potential
from flowopt.model.space import Space
from flowopt.solvers.search import EPSILON

# It stands for an infinite theta, which no solver takes. No step brings it back.
FAR_THETA = 1e150


def mirror_images(potential: Potential, starts: Points) -> np.ndarray:
    """The dual states (count, d) of some starts. One on a face where the slope is infinite stays on it."""
    theta = potential._gradients_at(starts.rows)
    if first_broken(theta) is None:
        return theta
    low, high = potential.bounds(starts.d)
    theta[(theta == -np.inf) & (starts.rows == low)] = -FAR_THETA
    theta[(theta == np.inf) & (starts.rows == high)] = FAR_THETA
    # A face in several coordinates has no theta, even with infinite entries: the way back shows that.
    back = potential._evaluate(potential._routines.inverse, starts.d, theta)
    is_lost = ~np.isclose(back, starts.rows, rtol=1e-9, atol=1e-290) & (np.abs(theta) == FAR_THETA)
    if broken := first_broken(np.where(is_lost | np.isnan(back), np.nan, theta)):
        raise potential._outside(starts, broken[0], "the gradient")
    return theta


def starts_on_a_face(geometry: Potential | Metric, starts: Points) -> bool:
    """Whether any start is on such a face. On any other edge where the metric is infinite, it raises."""
    try:
        geometry._require_interior(starts)
    except DomainError:
        if isinstance(geometry, Metric) or np.abs(mirror_images(geometry, starts)).max() < FAR_THETA:
            raise
        return True
    return False


def rounding_errors(space: Space, theta: np.ndarray, w0: np.ndarray) -> np.ndarray:
    """How far the rounding of the states (..., d) of runs from `w0` moves their points, for their size."""
    d = theta.shape[-1]
    pairs, layout = (
        np.stack([theta, theta * (1 - EPSILON)]),
        Layout.suited_to(theta.size // (64 * d), d, space.in_lanes),
    )
    w, moved = apply(space.mirror, layout, d, pairs.reshape(-1, d)).reshape(pairs.shape)
    largest = np.abs(w0).max(axis=-1, keepdims=True)
    sizes = np.abs(w) + np.where(w0, np.abs(w0), np.where(largest, largest, 1.0))
    if space.has_constraint or not space.geometry._routines.separable:
        sizes = sizes.max(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        rounding = np.fmax.reduce(np.abs(moved - w) / sizes, axis=-1, initial=0)
    # At the very end of its range theta has no point, though one is as near as rounding.
    is_lost = ~np.isfinite(w).all(axis=-1) & np.isfinite(moved).all(axis=-1)
    if space.has_inequalities and isinstance(space.geometry, Potential) and space.geometry.kernels.nearness:
        return np.asarray(rounding)  # Without a guess, a corner of a bound and a coupled edge can be missed.
    return np.where(is_lost, np.inf, rounding)
