"""The order of a scheme, read from its errors where they follow a power of the step and nowhere else."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# An error counts if it is this many times the reference's error and rounding, and its standard error.
_ABOVE_FLOOR, _ABOVE_NOISE = 10, 4
# How far local slopes may stray from the fit: in the asymptotic range, and where faces make errors ragged.
_STRAIGHT, _RAGGED = 0.05, 0.25
_POINTS, _RAGGED_POINTS = 3, 6
# Slopes that agree this closely are within about 0.02 of their limit. One below _LEVEL is no convergence.
_SHARP, _LEVEL = 0.005, 0.15


class Fit(NamedTuple):
    order: float | None = None
    standard_error: float | None = None
    exact: bool = False
    converges: bool = False
    # Whether smaller steps would tell nothing new.
    is_settled: bool = False


def local_slopes(step: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The slope in logarithms from the next larger step to each. NaN for the largest."""
    order = np.argsort(-step)
    slopes = np.full(error.shape, np.nan)
    with np.errstate(all="ignore"):
        slopes[..., order[1:]] = np.diff(np.log(error[..., order])) / np.diff(np.log(step[order]))
    return np.where(np.isfinite(slopes), slopes, np.nan)


def fit_order(step: np.ndarray, error: np.ndarray, floor: np.ndarray, noise: np.ndarray) -> Fit:
    """Fit errors, each with the floor below which it is rounding, and with its sampling noise."""
    order = np.argsort(-step)
    # Only steps below every breakdown can be asymptotic.
    ran = np.flatnonzero(np.isfinite(error[order]))
    if not len(ran):
        return Fit()
    gaps = np.flatnonzero(np.diff(ran) > 1)
    order = order[ran[gaps[-1] + 1 :] if len(gaps) else ran]
    is_real = error[order] > _ABOVE_FLOOR * floor[order]
    if not is_real.any():
        is_exact = not (error > _ABOVE_FLOOR * floor).any()
        return Fit(exact=is_exact, converges=True, is_settled=True)
    used = order[is_real & (error[order] > _ABOVE_NOISE * noise[order])]
    at_floor = not is_real[-1]
    x, y, spread = np.log(step[used]), np.log(error[used]), noise[used] / error[used]
    is_noisy = bool(spread.any())
    if len(used) < 2:
        return Fit(converges=True, is_settled=at_floor)
    slopes = np.diff(y) / np.diff(x)
    slack = 2.5 * np.hypot(spread[1:], spread[:-1]) / -np.diff(x)
    if len(slopes) > 1 and not at_floor and (np.abs(slopes[-2:]) < _LEVEL).all():
        return Fit(is_settled=len(used) > 7)

    if not is_noisy and (limit := _limit(step[used], slopes)) is not None:
        return Fit(limit, 0.0, converges=True, is_settled=at_floor)

    # The smallest steps are the most asymptotic. More are taken only to average out noise.
    lines = {count: _line(x[-count:], y[-count:], spread[-count:]) for count in range(_POINTS, len(used) + 1)}
    enough = next((count for count, line in lines.items() if line[1] <= 3 * _SHARP), len(used))
    for count in range(enough, _POINTS - 1, -1):
        slope, standard_error = lines[count]
        deviation = np.abs(slopes[1 - count :] - slope) - slack[1 - count :]
        # Any curve looks straight over a short stretch, so an unusual order needs stronger evidence.
        is_usual = abs(slope - round(slope)) < 0.1 or is_noisy
        tolerance = _STRAIGHT * max(1, slope / 2) if is_usual else _SHARP * (x[-count] - x[-1]) ** 2
        if slope > _LEVEL > standard_error and (deviation <= min(tolerance, 2 * _STRAIGHT)).all():
            is_settled = at_floor or deviation.max() <= _SHARP
            return Fit(slope, standard_error, converges=True, is_settled=bool(is_settled))
    if len(used) == 2 and not is_noisy and round(slopes[0]) > 0 and abs(slopes[0] - round(slopes[0])) < 0.1:
        # One slope cannot show that it is asymptotic, except by being a whole number.
        return Fit(float(slopes[0]), 0.0, converges=True, is_settled=at_floor)
    if len(used) >= _RAGGED_POINTS and not is_noisy:
        x, y, used = x[-_RAGGED_POINTS:], y[-_RAGGED_POINTS:], used[-_RAGGED_POINTS:]
        slope, intercept = np.polyfit(x, y, 1)
        is_ragged = np.ptp(np.sign(np.diff(slopes[1 - _RAGGED_POINTS :]))) > 0
        if is_ragged and slope > _RAGGED and np.abs(y - slope * x - intercept).max() < _RAGGED:
            return Fit(float(slope), 0.0, converges=True, is_settled=at_floor)
    return Fit(converges=bool(at_floor or error[used[-1]] < error[used[:-1]].max()), is_settled=at_floor)


def _limit(step: np.ndarray, slopes: np.ndarray) -> float | None:
    """The whole order that slopes are closing in on, for rounding or the cost can come before they agree."""
    if len(slopes) < _POINTS:
        return None
    before, last = np.diff(slopes[-_POINTS:])
    # The slopes of C step^p (1 + a step) lie on a line that ends at p.
    middles = np.diff(step[-_POINTS:]) / np.diff(np.log(step[-_POINTS:]))
    limit = float(slopes[-1] - last * middles[1] / (middles[1] - middles[0]))
    is_closing = before * last > 0 and 2 * _SHARP < abs(last) < 0.75 * abs(before) and abs(limit - slopes[-1]) < _RAGGED
    return limit if is_closing and round(limit) > 0 and abs(limit - round(limit)) < _STRAIGHT else None


def _line(x: np.ndarray, y: np.ndarray, spread: np.ndarray) -> tuple[float, float]:
    """The least-squares slope, and its standard error given those of y."""
    weights = 1 / (spread**2 + 1e-4)
    centred = x - np.average(x, weights=weights)
    coefficients = weights * centred / (weights @ centred**2)
    return float(coefficients @ y), float(np.linalg.norm(coefficients * spread))
