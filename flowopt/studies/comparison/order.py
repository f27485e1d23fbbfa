"""The order of a scheme: the power law that accounts best for the fall of its errors before they meet a floor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

# An error counts if it is this many times the reference's error and rounding, and its standard error.
_ABOVE_FLOOR, _ABOVE_NOISE = 10, 4
# Below this share of the flow's motion, errors may rest on a floor of the scheme's own, such as rounded weights.
_FINE = 1e-6
# The doubt that an order may have, and that at which smaller steps would add nothing.
_DOUBT, _SHARP = 0.1, 0.003
# A slope below this is no convergence.
_LEVEL = 0.15
_LONGEST_STRETCH = 8


class Fit(NamedTuple):
    order: float | None = None
    standard_error: float | None = None
    exact: bool = False
    # None if the reference cannot resolve the errors.
    converges: bool | None = False
    # Whether smaller steps would tell nothing new.
    is_settled: bool = False
    # The error at which the order ends, if smaller steps show that it does.
    floor: float | None = None


class _Law(NamedTuple):
    order: float
    standard_error: float
    # How far off the order may be for other reasons than noise.
    doubt: float
    # All that speaks against the law, over the fall in the logarithm of the error that it accounts for.
    weakness: float
    # The index at which its stretch ends.
    last: int


def local_slopes(step: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The slope in logarithms from the next larger step to each. NaN for the largest."""
    order = np.argsort(-step)
    slopes = np.full(error.shape, np.nan)
    with np.errstate(all="ignore"):
        slopes[..., order[1:]] = np.diff(np.log(error[..., order])) / np.diff(np.log(step[order]))
    return np.where(np.isfinite(slopes), slopes, np.nan)


def is_resolved(error: np.ndarray, floor: np.ndarray) -> np.ndarray:
    return error > _ABOVE_FLOOR * floor


def fit_order(step: np.ndarray, error: np.ndarray, floor: np.ndarray, noise: np.ndarray, motion: float) -> Fit:
    """Fit errors, each with the floor below which the reference cannot resolve it, and with its sampling noise."""
    order = np.argsort(-step)
    # Only steps below every breakdown can be asymptotic.
    ran = np.flatnonzero(np.isfinite(error[order]))
    if not len(ran):
        return Fit()
    gaps = np.flatnonzero(np.diff(ran) > 1)
    order = order[ran[gaps[-1] + 1 :] if len(gaps) else ran]
    is_real = is_resolved(error[order], floor[order])
    if not is_real.any():
        return Fit(converges=None, is_settled=True)
    used, at_floor = order[is_real & (error[order] > _ABOVE_NOISE * noise[order])], not is_real[-1]
    step, error, spread = step[used], error[used], noise[used] / error[used]

    last_coarse = int(np.flatnonzero(error > _FINE * motion).max(initial=0))
    if laws := [law for last in range(last_coarse, len(used)) for law in _laws(step, error, spread, last)]:
        law = min(laws, key=lambda law: law.weakness)
        extrapolated = error[law.last] * (step[-1] / step[law.last]) ** law.order
        own_floor = float(error[-1]) if error[-1] > 2 * extrapolated else None
        is_settled = bool(at_floor or own_floor or law.doubt <= _SHARP)
        return Fit(law.order, law.standard_error, converges=True, is_settled=is_settled, floor=own_floor)
    if len(used) > 2 and not at_floor and (np.abs(local_slopes(step, error)[-2:]) < _LEVEL).all():
        return Fit(is_settled=len(used) > 7)
    return Fit(converges=bool(at_floor or len(used) < 2 or error[-1] < error[:-1].max()), is_settled=at_floor)


@lru_cache(maxsize=1024)
def _least_squares(steps: tuple[float, ...], noise: tuple[float, ...], terms: int) -> tuple[np.ndarray, np.ndarray]:
    """The design matrix of a law, and what takes the logarithms of errors to its coefficients."""
    h, weights = np.array(steps), 1 / np.hypot(noise, 0.01)
    design = np.column_stack([np.log(h), np.ones(len(h)), h][:terms])
    return design, np.linalg.pinv(design * weights[:, None]) * weights


def _laws(step: np.ndarray, error: np.ndarray, spread: np.ndarray, last: int) -> Iterator[_Law]:
    """The credible fits of C step^p, and of C step^p exp(a step), to the stretches that end at an index."""
    from scipy.special import stdtrit

    for first in range(max(last + 1 - _LONGEST_STRETCH, 0), last):
        h, y, noise = step[first : last + 1], np.log(error[first : last + 1]), spread[first : last + 1]
        # A law that has a term for each point is tried only for want of more points.
        for terms in (terms for terms in (2, 3) if len(h) > terms or len(h) == terms >= len(step) / 2 + 1):
            design, solver = _least_squares(tuple((h / h[0]).tolist()), tuple(noise.tolist()), terms)
            fitted, spare = solver @ y, len(h) - terms
            order, standard_error = float(fitted[0]), float(math.hypot(*solver[0] * noise))
            # Student's interval from the scatter that noise does not explain, and a share of the correction.
            scatter = math.hypot(*np.maximum(np.abs(y - design @ fitted) - 2 * noise, 0))
            doubt = stdtrit(spare, 0.9) * scatter / spare**0.5 * math.hypot(*solver[0]) if spare else _DOUBT / 4
            doubt = float(doubt + 0.2 * abs(fitted[2:].sum()) * h[-1] / h[0])
            # Any curve looks straight over a short stretch, so an order that is no whole number needs more evidence.
            oddness = 0.0 if spare and noise.any() else min(abs(order - round(order)), _DOUBT)
            allowed = max(min(2 * (_DOUBT - oddness), _DOUBT), 2 * _SHARP * min(np.log(h[0] / h[-1]), 2) ** 2)
            if order > _LEVEL > standard_error and doubt <= allowed and y[0] > y[-1]:
                yield _Law(order, standard_error, doubt, (doubt + standard_error + oddness) / (y[0] - y[-1]), last)
