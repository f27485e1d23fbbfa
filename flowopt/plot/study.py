"""The pictures of a comparison: its errors against the step size, against time, and against their cost."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from flowopt.plot import style
from flowopt.plot.legend import place_legend
from flowopt.plot.window import space_labels


class Curve(NamedTuple):
    """One scheme's errors, with an entry for each step size."""

    name: str
    error: np.ndarray
    standard_error: np.ndarray | None
    order: float | None
    exact: bool = False
    predicted: np.ndarray | None = None
    # Whether these are the errors of the mean of stochastic runs.
    is_mean: bool = False


def against_step(step: np.ndarray, curves: Sequence[Curve], label: str, ax: Axes | None) -> Axes:
    ax = _logarithmic(ax, "step size", label)
    order = np.argsort(step)
    legend, looks = {}, _looks(curve.name for curve in curves)
    for position, curve in enumerate(curves):
        color = looks[curve.name].color
        verdict = "exact" if curve.exact else "no order" if curve.order is None else f"slope {curve.order:.2f}"
        look = _look(looks[curve.name], position, hollow=curve.is_mean)
        look["linestyle"] = ":" if curve.is_mean else "-"
        text = f"{looks[curve.name].label}{', mean' * curve.is_mean}: {verdict}"
        (legend[text],) = ax.plot(step[order], _positive(curve.error)[order], **look)
        if curve.standard_error is not None:
            ax.errorbar(step, curve.error, curve.standard_error, linestyle="none", color=color, capsize=2)
        if curve.predicted is not None and not curve.exact and (curve.predicted > 0).any():
            ax.plot(step[order], curve.predicted[order], color=color, linewidth=style.width(6), alpha=0.25, zorder=1)
    if any(line.get_alpha() for line in ax.lines):
        (legend["predicted"],) = ax.plot([], [], color="gray", linewidth=style.width(6), alpha=0.35)
    for position, curve in enumerate(curves):
        if len(broken := step[np.isnan(curve.error)]) and not curve.is_mean:
            height = np.full(len(broken), 0.96 - 0.04 * position)
            ax.plot(broken, height, "x", color=looks[curve.name].color, transform=ax.get_xaxis_transform())
            legend.pop("broke down", None)
            (legend["broke down"],) = ax.plot([], [], "x", color="gray")
    _leave_out_explosions(ax, [curve.error for curve in curves])
    ax.set_xlim(step.min() / 1.3, step.max() * 1.3)
    space_labels(ax.xaxis)
    for text, line in legend.items():
        line.set_label(text)  # For a legend that the user makes afresh.
    place_legend(ax, legend)
    return ax


def against_cost(
    costs: Mapping[str, np.ndarray], errors: Mapping[str, np.ndarray], unit: str, label: str, ax: Axes | None
) -> Axes:
    ax = _logarithmic(ax, "gradients in one run" if unit == "gradients" else unit, label)
    for position, (name, look) in enumerate(_looks(errors).items()):
        order = np.argsort(costs[name])
        ax.plot(costs[name][order], _positive(errors[name])[order], label=look.label, **_look(look, position))
    _leave_out_explosions(ax, errors.values())
    space_labels(ax.xaxis)
    place_legend(ax)
    return ax


def against_time(step: float, times: np.ndarray, errors: Mapping[str, np.ndarray], label: str, ax: Axes | None) -> Axes:
    ax = _logarithmic(ax, "time", label)
    ax.set(xscale="linear", title=f"step {step:.3g}")
    for name, look in _looks(errors).items():
        ax.plot(times, _positive(errors[name]), color=look.color, label=look.label)
    place_legend(ax)
    return ax


def _logarithmic(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = style.axes(ax)
    ax.set(xscale="log", yscale="log", xlabel=xlabel, ylabel=ylabel)
    ax.grid(alpha=0.25)
    return ax


def _leave_out_explosions(ax: Axes, errors: Iterable[np.ndarray]) -> None:
    """An unstable run can end 1e15 away, which would flatten all the others."""
    shown = [error[error > 0] for error in errors if (error > 0).any()]
    if shown and ax.get_ylim()[1] > (top := 1e4 * max(np.median(error) for error in shown)):
        ax.set_ylim(min(error.min() for error in shown) / 3, top)


def _looks(names: Iterable[str]) -> dict[str, style.Look]:
    names = list(names)
    return dict(zip(names, style.looks([(name, None) for name in names]), strict=True))


def _look(look: style.Look, position: int, *, hollow: bool = False) -> dict[str, Any]:
    """Later markers are smaller, so that curves which coincide can both be seen."""
    color = look.color
    face = style.ink(0) if hollow else color
    return {
        "color": color,
        "marker": look.marker,
        "markersize": style.dot(max(9.5 * 0.6**position, 4.5)),
        "markeredgewidth": style.width(1) * hollow,
        "markerfacecolor": face,
    }


def _positive(error: np.ndarray) -> np.ndarray:
    """Errors that a logarithmic axis can show. If all are zero, they stand at the level of rounding."""
    return np.where(error == 0, np.nan if (error > 0).any() else 1e-17, error)
