"""The average regret of an online rule, round by round."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowopt.plot import style

# Each rule's label, and the scheme whose colour it borrows, so that no two rules share one.
_LOOKS = {
    "ftl": ("follow the leader", "natural_gradient"),
    "btl": ("be the leader", "proximal_point"),
    "ftrl": ("FTRL", "mirror_prox"),
    "linearized_ftrl": ("linearized FTRL", "dual_averaging"),
    "mirror_descent": (style.label("mirror_descent"), "mirror_descent"),
}
# On linear losses these rules can play the same points, and dashes keep each visible.
_DASHES = {"linearized_ftrl": (4, 2), "mirror_descent": (1, 2)}


def regret_curve(rule: str, regrets: np.ndarray, ax: Any) -> Any:
    """`regrets` (m,) is the average regret after each round."""
    ax = style.axes(ax)
    if not ax.lines:
        ax.axhline(0, color="#666666", linewidth=0.6)
    label, scheme = _LOOKS[rule]
    rounds = np.arange(1, len(regrets) + 1)
    ax.plot(rounds, regrets, color=style.color(scheme), label=label, dashes=_DASHES.get(rule, (None, None)))
    ax.set(xscale="log", xlabel="round", ylabel="average regret")
    ax.legend(fontsize="small")
    return ax
