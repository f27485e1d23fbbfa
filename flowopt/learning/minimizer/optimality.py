"""The check of a minimizer, and the closer search that follows if it fails.

A path takes its units from the objective at its start, which an outlier, a constant or a far origin inflates. The check
uses only slopes around the result, so it sees none of these.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, orth

from flowopt.arrays import generic_weights
from flowopt.learning.errors import ConvergenceError, NoMinimizerError
from flowopt.learning.minimizer.continuation import STALLED, UNBOUNDED, PathPoint, follow, limit_of
from flowopt.learning.minimizer.newton import LARGEST_DENSE, newton
from flowopt.learning.minimizer.relaxation import Relaxation
from flowopt.model.routines import FormulaRoutines
from flowopt.symbolic.evaluate import axis_lengths

# The powers of larger units overflow, so they serve only if the minimizer is that far away.
_LARGEST = 1e50
# The share of a coordinate that counts as its rounding.
_ROUNDING = 4e-15
# The size that a coordinate at 0 is taken to have.
_LEAST = 1e-45
_MOST_STEPS = 30
# An error relative to both the point and its value: one worth a closer search, and the most if that fails.
_CLOSE, _ACCEPTABLE = 1e-11, 1e-5


class Minimum(NamedTuple):
    """A point, and what its check found."""

    w: np.ndarray
    # The problem in the units of the path to it, and the end of that path.
    relaxation: Relaxation
    last: PathPoint
    # Where Newton's method goes from it, with mu as small as its rounding.
    polished: PathPoint
    # How much the objective varies within that rounding.
    rounding: float = 0.0
    # How much lower the objective is at `polished`. It is 0 if the point has passed.
    gain: float = 0.0
    # The larger of the gain and the move, as shares of the value and of the point.
    error: float = 0.0
    # The coordinates that are pressed against their bounds, and that the check left there.
    active: np.ndarray | bool = False
    # Whether the objective keeps falling far beyond it.
    recedes: bool = False


def minimize(relaxation: Relaxation, start: np.ndarray, mu: float) -> list[Minimum]:
    """The ends of a path, and of others in ever smaller units, until no lower point is found beside the last."""
    if relaxation.scales.value > _LARGEST:
        with suppress(ConvergenceError, NoMinimizerError):
            return minimize(replace(relaxation, known=None, height=_LARGEST), start, mu)
    *_, found = ends = _refinements(_solve(relaxation, start, mu), mu)
    # A point and a value that both tend to 0 have no sizes of their own to be compared with.
    scales = relaxation.scales
    has_vanished = (abs(found.w) <= 1e-6 * scales.lengths).all() and abs(found.last.value) <= 1e-12 * scales.value
    if found.error > _ACCEPTABLE and not (found.gain < 100 * found.rounding or has_vanished):
        raise ConvergenceError(STALLED)
    return ends


def along_equalities(found: Minimum, mu: float) -> np.ndarray:
    """The point, or a lower one if the slope that equalities take up has hidden a gentler one from the check."""
    if (lagrangian := found.relaxation.lagrangian(w := found.w)) is None:
        return w
    other = _refinements(_checked(w, lagrangian, found.last), mu)[-1].w
    return other if lagrangian.exact.gradient((w + other) / 2) @ (other - w) < 0 else w


def _refinements(found: Minimum, mu: float) -> list[Minimum]:
    ends, boost = [found], 1.0
    while found.gain and boost <= 1e8 and not found.recedes:
        height = boost * max(1e4 * found.gain, 1e7 * found.rounding)
        closer = replace(found.relaxation, origin=found.polished.w, known=None, height=height, rounding=found.rounding)
        with suppress(ConvergenceError, NoMinimizerError):
            if (nearer := _solve(closer, closer.origin, mu if closer.is_local else 1.0)).gain < found.gain / 2:
                ends.append(found := nearer)
                continue
        boost *= 1e4  # The gain may have been a small part of what is left.
    if found.recedes:
        raise NoMinimizerError(UNBOUNDED)
    return ends


def _checked(w: np.ndarray, relaxation: Relaxation, last: PathPoint) -> Minimum:
    """Look for a lower point beside `w`."""
    exact, scales, feasible = relaxation.exact, relaxation.scales, relaxation.feasible
    perturbation = _ROUNDING * (abs(w) + _LEAST) * generic_weights(len(w))
    around = np.array([exact.gradient(point) for point in (w, w + perturbation, w - perturbation)])
    slopes = np.fmax(scales.jumps, np.nan_to_num(np.fmax.reduce(abs(around)), posinf=0))
    is_active = (w == np.where(around[0] > 0, feasible.low, feasible.high)) & (abs(around[0]) > scales.jumps)
    if not feasible.is_box:
        # The constraint's multipliers are of the size of the other slopes, and could release a lesser one.
        is_active &= slopes > 1e3 * slopes[~is_active].max(initial=0)
    slopes[is_active] = 0
    if not (rounding := float(slopes @ perturbation)):
        return Minimum(w, relaxation, last, last)  # Each coordinate is level, or pressed against its bound.
    if (mu := rounding / scales.value) > 1e-4:
        return Minimum(w, relaxation, last, last, rounding, 1e3 * rounding, 1.0)  # The units were too small.

    # Penalties that are stiffer than the slopes here call for would drown the curvature along them.
    height = min(scales.value, (slopes * scales.lengths).max())
    local = scales._replace(value=height, widths=tuple(height / scales.value * each for each in scales.widths))
    relaxed = replace(replace(relaxation, known=local).at(rounding / height, w), active=is_active)
    # Near its limit the path is straight, and inside the domains.
    starts = (w + share * (last.w - w) for share in (min(mu / last.mu, 1), 1e-4))
    start = next((point for point in starts if np.isfinite(relaxed(point).value)), last.w)
    lower, steps, converged = newton(relaxed, relaxed(start), 0.01, rounding, rounding, _MOST_STEPS)

    found = Minimum(w, relaxation, last, PathPoint(mu, lower, np.nan), rounding, active=is_active)
    size, extent = abs(np.float64(exact.value(w))), slopes @ (abs(w) + 1e20 * _LEAST)
    # Down an exponential tail, which takes many steps, the slope is gone long before the middle of the move.
    moves = np.outer([1, 1 / 16] if steps > 3 else [1], np.where(is_active, 0, lower - w))
    gain, error = max(_decrease(found, w + move, slopes, size, extent) for move in moves)
    if not (gain or converged) and (gap := last.mu * scales.value) > 1e-8 * min(size, extent):
        # Newton's method is lost among the kinks, so all that is known is the last mu of the path.
        gain, error = gap, gap / max(extent, height)
    return found._replace(gain=gain, error=error)


def _decrease(found: Minimum, lower: np.ndarray, slopes: np.ndarray, size: float, extent: float) -> tuple[float, float]:
    """The gain and the error that a lower point shows, or zeros if rounding can explain them."""
    w, relaxation, rounding = found.w, found.relaxation, found.rounding
    # The penalties give way, so a gain must outlast the return to the constraint.
    for returned in (np.asarray, relaxation.feasible.nearest):
        move = np.where(found.active, 0, returned(lower) - w)
        # Halfway, a convex function's slope shows a fall that its values may be too large to show.
        gain = -float(np.nan_to_num(relaxation.exact.gradient(w + move / 2), posinf=0, neginf=0) @ move)
        error = max(gain / size, 100 * (travel := slopes @ abs(move)) / extent)
        is_clear = gain > rounding / _count_kinked(relaxation) or (travel > 30 * rounding and gain > 1e-15 * size)
        if not is_clear or error <= _CLOSE:
            return 0.0, 0.0
    sizes = relaxation.exact.gradient_size(w + move / 2)
    return (gain, error) if gain > _ROUNDING * np.fmin(relaxation.scales.rates, sizes) @ abs(move) else (0.0, 0.0)


def _recedes(found: Minimum) -> bool:
    """Whether a way down from the point has still not turned up far beyond. With no kink, it is never level."""
    relaxation, w, exact, feasible = found.relaxation, found.w, found.relaxation.exact, found.relaxation.feasible
    if relaxation.has_kinks or relaxation.penalty or feasible.is_bounded:
        return False
    descents = [(found.polished.w - w, found.gain)]
    free = (feasible.low < w) & (w < feasible.high)
    if feasible.equalities and free.any() and len(w) <= LARGEST_DENSE and not relaxation.objective.routines.has_kinks:
        # Stiff penalties drown the curvature of a tail, and the KKT system on the free coordinates has none.
        hessian, normals = exact.hessian(w).dense()[np.ix_(free, free)], orth(feasible.normals[free])
        hessian += np.diag(1e-13 * hessian.diagonal() + 1e-300)
        system = np.block([[hessian, normals], [normals.T, np.zeros((normals.shape[1],) * 2)]])
        gradient, move = exact.gradient(w), np.zeros(len(w))
        move[free] = lapack.dgesv(system, np.pad(-gradient[free], (0, normals.shape[1])))[2][: free.sum()]
        descents.append((move, -gradient @ move - _ROUNDING * exact.gradient_size(w) @ abs(move)))
    for move, gain in descents:
        if gain > 0 and (length := abs(move).max()) >= 0.01 * abs(w).max():
            far = feasible.nearest(w + 100 * move)
            if abs(far - w).max() > 50 * length and abs(exact.gradient(far) @ move) < 0.01 * gain:
                return True
    return False


def _solve(relaxation: Relaxation, start: np.ndarray, mu: float) -> Minimum:
    path, feasible = follow(relaxation, start, mu), relaxation.feasible
    if _recedes(found := _checked(limit_of(relaxation, path), relaxation, path[-1])):
        return found._replace(recedes=True)
    if not found.gain:
        return found
    # Where nothing presses a coordinate to 0 or to a bound, every path nears it slowly and none arrives.
    lower = found.polished.w
    ends = feasible.snap(lower * np.nan, lambda end: abs(lower - end) < 0.01 * abs(found.last.w - end))
    snapped = feasible.restore(np.where(np.isnan(ends), lower, ends))
    if np.isnan(ends).all() or not np.isfinite(relaxation.exact.value(snapped)):
        return found
    arrived = _checked(snapped, relaxation, found.last)
    return arrived if arrived.gain < found.gain / 2 else found


def _count_kinked(relaxation: Relaxation) -> int:
    """How many terms may share one kink of the formula. Each of them changes a mean by little."""
    if not relaxation.has_kinks or not isinstance(objective := relaxation.objective.routines, FormulaRoutines):
        return 1
    return max([1, *axis_lengths(objective.values).values()])
