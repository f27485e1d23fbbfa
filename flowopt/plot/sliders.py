"""The explorer's sliders, and their ranges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowopt.model.points import as_floats
from flowopt.model.problem import Problem
from flowopt.plot import sets

_NOTCHES = 200
# A positive number can be made this many times smaller or larger.
_FACTOR = 20


def make_sliders(
    problem: Problem,
    start: np.ndarray,
    step: float,
    names: Sequence[str],
    params: Sequence[str],
    visited: np.ndarray,
    ranges: Mapping[str, Any],
) -> dict[str, Any]:
    """Sliders for the step, the `names` of the start's first coordinates and some scalar `params`.

    A coordinate's range is a little more than that of the `visited` points (count, d).
    """
    if "step" in (*names, *params):
        raise ValueError("The problem uses the name 'step', which the step size's slider needs. Rename it.")
    low, high = np.minimum(visited.min(axis=0), start), np.maximum(visited.max(axis=0), start)
    room = 0.25 * np.where(high > low, high - low, 1 + np.abs(start))
    settings = {"step": (step, (step / _FACTOR, step * _FACTOR))}
    for i, name in enumerate(names):
        settings[name] = start[i], _feasible_span(problem, start, i, low[i] - room[i], high[i] + room[i])
    for name in params:
        value = float(problem.params[name])
        reach = 2 * abs(value) or 1.0
        span = (value / _FACTOR, value * _FACTOR) if value > 0 else (value - reach, value + reach)
        settings[name] = value, span
    for name in ranges.keys() - settings.keys():
        raise ValueError(f"ranges has {name!r}, but the sliders are {', '.join(settings)}.")
    return {name: _slider(name, value, ranges.get(name, span)) for name, (value, span) in settings.items()}


def _slider(name: str, value: float, span: Any) -> Any:
    import ipywidgets as widgets

    ends = as_floats(span, f"ranges[{name!r}]")
    if ends.shape != (2,) or not (np.isfinite(ends).all() and ends[0] <= value <= ends[1] > ends[0]):
        raise ValueError(f"ranges[{name!r}] must be (low, high), with the value {value:g} between, not {span!r}.")
    is_log = 0 < 100 * ends[0] < ends[1]
    low, high = np.log10(ends) if is_log else ends
    kind = widgets.FloatLogSlider if is_log else widgets.FloatSlider
    look = {"description": name, "readout_format": ".3g", "continuous_update": False}
    return kind(value=value, min=low, max=high, step=(high - low) / _NOTCHES, **look)


def _feasible_span(problem: Problem, start: np.ndarray, i: int, low: float, high: float) -> tuple[float, float]:
    """The part of a range within which one coordinate of the start stays in the domain."""
    if sets.is_simplex(problem):
        return min(0.01, start[i]), max(1.0, start[i])
    w = np.tile(start, (_NOTCHES, 1))
    w[:, i] = np.linspace(low, high, _NOTCHES)
    inside = np.append(w[sets.in_domain(problem, w), i], start[i])
    return (inside.min(), inside.max()) if np.ptp(inside) else (low, high)
