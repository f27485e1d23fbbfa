"""The average regret of an online rule, round by round."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.plot import style
from flowopt.plot.legend import place_legend

# On linear losses these rules can play the same points, and dashes keep each visible.
_DASHES = {"linearized_ftrl": (4, 2), "mirror_descent": (1, 2)}


def regret_curve(rule: str, regrets: np.ndarray, ax: Any) -> Any:
    """`regrets` (m,) is the average regret after each round."""
    ax = style.axes(ax)
    if not ax.lines:
        ax.axhline(0, color=style.ink(0.6), linewidth=style.width(0.6))
    color, label = style.color(rule), style.label(rule)
    rounds = np.arange(1, len(regrets) + 1)
    ax.plot(rounds, regrets, color=color, label=label, dashes=_DASHES.get(rule, (None, None)))
    ax.set(xscale="log", xlabel="round", ylabel="average regret")
    place_legend(ax)
    return ax
