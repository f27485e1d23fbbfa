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
    names: Mapping[int, str],
    params: Sequence[str],
    visited: np.ndarray,
    ranges: Mapping[str, Any],
    log: Sequence[int],
) -> dict[str, Any]:
    """Sliders for the step, the coordinates of the start that have `names`, and some scalar `params`.

    A coordinate's range is a little more than that of the `visited` points (count, d). Its slider has the scale of its
    axis, which is logarithmic for those in `log`.
    """
    if "step" in (*names.values(), *params):
        raise ValueError("The problem uses the name 'step', which the step size's slider needs. Rename it.")
    settings = {"step": (step, (step / _FACTOR, step * _FACTOR), True)}
    for i, name in names.items():
        is_log = i in log and start[i] > 0
        settings[name] = start[i], _start_range(problem, start, i, visited[:, i], is_log), is_log
    for name in params:
        value = float(problem.params[name])
        reach = 2 * abs(value) or 1.0
        span = (value / _FACTOR, value * _FACTOR) if value > 0 else (value - reach, value + reach)
        settings[name] = value, span, value > 0
    for name in ranges.keys() - settings.keys():
        raise ValueError(f"ranges has {name!r}, but the sliders are {', '.join(settings)}.")
    for name, span in ranges.items():
        ends, value = as_floats(span, f"ranges[{name!r}]"), settings[name][0]
        if ends.shape != (2,) or not (np.isfinite(ends).all() and ends[0] <= value <= ends[1] > ends[0]):
            raise ValueError(f"ranges[{name!r}] must be (low, high), with the value {value:g} between, not {span!r}.")
        settings[name] = value, tuple(ends), 0 < 100 * ends[0] < ends[1]
    return {name: _slider(name, *setting) for name, setting in settings.items()}


def _slider(name: str, value: float, ends: Any, is_log: bool) -> Any:
    import ipywidgets as widgets

    low, high = np.log10(ends) if is_log else ends
    kind = widgets.FloatLogSlider if is_log else widgets.FloatSlider
    look = {"description": name, "readout_format": ".3g", "continuous_update": False}
    # Narrow enough to stand beside the picture.
    look |= {"layout": {"width": "20em"}, "style": {"description_width": f"{max(3.5, 0.6 * len(name))}em"}}
    return kind(value=value, min=low, max=high, step=(high - low) / _NOTCHES, **look)


def _start_range(problem: Problem, start: np.ndarray, i: int, visited: np.ndarray, is_log: bool) -> tuple[float, float]:
    """A little more than the values that one coordinate has `visited`, as far as the start stays in the domain."""
    if sets.is_simplex(problem) or sets.simplex_sizes(problem):
        return min(0.01, start[i]), max(1.0, start[i])
    seen = np.append(visited, start[i])
    seen = np.log(seen[seen > 0]) if is_log else seen
    room = 0.25 * (np.ptp(seen) or 1 + abs(seen[-1]))
    w, values = np.tile(start, (_NOTCHES, 1)), np.linspace(seen.min() - room, seen.max() + room, _NOTCHES)
    w[:, i] = w[:, problem._coordinates.twins(len(start))[i]] = np.exp(values) if is_log else values
    inside = np.append(w[sets.can_start(sets.relaxed(problem, len(start)), w), i], start[i])
    return (inside.min(), inside.max()) if np.ptp(inside) else (w[0, i], w[-1, i])
