"""The bifurcation diagram: where a scheme's orbits end, against its step size."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from flowopt.plot import style
from flowopt.plot.legend import place_legend

# Later doublings crowd too closely to be marked.
_MARKED = 3


def diagram(
    name: str,
    step: np.ndarray,
    points: np.ndarray,
    label: str,
    doublings: np.ndarray,
    lyapunov: np.ndarray | None,
    ax: Any,
) -> Any:
    """`points` (n, any) is one coordinate of each orbit's end. Exponents (n,) get a second panel, below."""
    if ax is None and lyapunov is not None:
        from matplotlib import pyplot

        size = style.figure_size((6.4, 6.0))
        ax = pyplot.subplots(2, sharex=True, height_ratios=(3, 1), figsize=size, layout="constrained")[1]
    drawn = style.axes(ax, panels=1 if lyapunov is None else 2)
    panels, color = np.ravel(drawn), style.color(name)
    top, is_dense = panels[0], len(step) > 200
    top.plot(
        np.repeat(step, points.shape[1]),
        points.ravel(),
        linestyle="none",
        marker=".",
        markersize=style.dot(np.clip(600 / len(step), 0.9, 6)),
        markeredgewidth=0,
        alpha=0.45 if is_dense else 1,
        color=color,
        rasterized=is_dense,
    )
    top.set(ylabel=label, title=style.label(name))
    if lyapunov is not None:
        _exponents(panels[1], step, lyapunov, color)
    panels[-1].set_xlabel("step size")
    for panel in panels:
        _mark(panel, step, doublings[:_MARKED], np.isnan(points[:, -1]))
        panel.margins(x=0.01)
    place_legend(top)
    return drawn


def _exponents(ax: Axes, step: np.ndarray, lyapunov: np.ndarray, color: str) -> None:
    order = np.argsort(step)
    ax.axhline(0, color=style.ink(0.6), linewidth=style.width(0.6))
    ax.plot(step[order], lyapunov[order], color=color, linewidth=style.width(0.8), marker="." if len(step) < 50 else "")
    ax.set_ylabel("Lyapunov exponent")
    if len(finite := lyapunov[np.isfinite(lyapunov)]):
        # The exponent plunges wherever a multiplier passes through zero.
        high = max(finite.max(), 0) + 0.1
        ax.set_ylim(max(finite.min() - 0.1, min(2 * np.median(finite), -2 * high, -1)), high)


def _mark(ax: Axes, step: np.ndarray, doublings: np.ndarray, is_broken: np.ndarray) -> None:
    """Lines at the doublings, and a band over the step sizes at which the run broke down."""
    across = ax.get_xaxis_transform()
    if len(doublings):
        text = "period doubles: " + ", ".join(f"{doubling:.4g}" for doubling in doublings)
        ax.vlines(doublings, 0, 1, style.ink(0.6), ":", label=text, linewidth=style.width(0.8), transform=across)
    if is_broken.any():
        order = np.argsort(step)
        edges = np.interp(np.arange(len(step) + 1) - 0.5, np.arange(len(step)), step[order])
        sides, shaded = np.repeat(edges, 2)[1:-1], np.repeat(is_broken[order], 2).tolist()
        ax.fill_between(sides, 0, 1, shaded, color=style.ink(0.1), linewidth=0, label="broke down", transform=across)
