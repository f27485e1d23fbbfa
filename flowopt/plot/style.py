"""How things look: one colour, marker and label for each scheme, and the axes to draw on."""

from __future__ import annotations

from typing import Any
from zlib import crc32

import numpy as np
from matplotlib.axes import Axes

# Okabe and Ito's palette, and then Paul Tol's: colour-blind readers can tell their colours apart.
_LOOKS = {
    "flow": ("#111111", "o"),
    "mirror_descent": ("#0072B2", "o"),
    "natural_gradient": ("#D55E00", "s"),
    "mirror_prox": ("#009E73", "^"),
    "proximal_point": ("#CC79A7", "D"),
    "dual_averaging": ("#E69F00", "v"),
    "steepest_descent": ("#56B4E9", "P"),
    "heun_dual": ("#332288", "<"),
    "heun_primal": ("#882255", ">"),
    "midpoint_dual": ("#44AA99", "p"),
    "midpoint_primal": ("#999933", "h"),
    "rk4_dual": ("#117733", "d"),
    "rk4_primal": ("#AA4499", "*"),
}
# The online rules borrow the looks of schemes that they never stand beside.
_SAME = {
    "euler_dual": "mirror_descent",
    "euler_primal": "natural_gradient",
    "ftl": "natural_gradient",
    "btl": "proximal_point",
    "ftrl": "mirror_prox",
    "linearized_ftrl": "dual_averaging",
}
_OTHER_COLORS = ("#EE3377", "#33BBEE", "#663333", "#228833", "#CCBB44", "#6F4C9B", "#225555")
_OTHER_MARKERS = "^vD<>Pph"
_SPELLINGS = {
    "rk4": "RK4",
    "heun": "Heun",
    "euler": "Euler",
    "runge": "Runge",
    "kutta": "Kutta",
    "ftl": "follow the leader",
    "btl": "be the leader",
    "ftrl": "FTRL",
}

# How the name of a scheme's modified flow ends.
MODIFIED = "_modified"
STREAM, EDGE, OUTSIDE, CONSTRAINT = "#7C8793", "#555555", "#DDDDDD", "#5B3F8C"
# Figures' sizes in inches: the usual one, with a legend below, and with two such panels.
SIZE, TALL, WIDE = (6.4, 4.8), (6.4, 5.6), (11.0, 5.4)


def look(name: str) -> dict[str, str]:
    """The colour, marker and label of the flow, a scheme or an online rule, for pictures of your own.

    Use it as in ``ax.plot(x, y, **look("mirror_descent"))``. Any other name gets a fixed look too.

    >>> look("natural_gradient")
    {'color': '#D55E00', 'marker': 's', 'label': 'natural gradient'}
    """
    return {"color": color(name), "marker": marker(name), "label": label(name)}


def color(name: str) -> str:
    """The colour of the flow or of a scheme. Any name has one, which is the same in every picture."""
    return _look(name)[0]


def marker(name: str) -> str:
    """The marker of a scheme's points, which tells it apart in print too."""
    return _look(name)[1]


def label(name: str) -> str:
    """A name as a legend shows it: "mirror descent" for "mirror_descent"."""
    if name.endswith(MODIFIED):
        return f"modified flow of {label(name.removesuffix(MODIFIED))}"
    words = [_SPELLINGS.get(word, word) for word in name.split("_") if word]
    if len(words) > 1 and words[-1] in ("dual", "primal"):
        words[-1] = f"({words[-1]})"
    return " ".join(words)


def axes(ax: Any = None, *, panels: int = 1, size: tuple[float, float] | None = None, **options: Any) -> Any:
    """`ax`, or else the axes of a new figure. Several `panels` are side by side, and come as an array.

    `size` is the figure's, in inches. The other options are those of `pyplot.subplots`.
    """
    if ax is None:
        from matplotlib import pyplot

        size = size or (SIZE[0] if panels == 1 else 5.2 * panels, SIZE[1])
        return pyplot.subplots(1, panels, figsize=size, layout="constrained", **options)[1]
    given = np.ravel(np.asarray(ax, object))
    if len(given) != panels or not all(isinstance(one, Axes) for one in given):
        wanted = "one Matplotlib Axes" if panels == 1 else f"{panels} Matplotlib Axes, one for each panel"
        raise TypeError(f"ax must be {wanted}, not {ax!r}.")
    return given[0] if panels == 1 else given


def _look(name: str) -> tuple[str, str]:
    name = name.removesuffix(MODIFIED)
    if (known := _SAME.get(name, name)) in _LOOKS:
        return _LOOKS[known]
    # Python's own hash of a string differs from one process to the next.
    code = crc32(name.encode())
    return _OTHER_COLORS[code % len(_OTHER_COLORS)], _OTHER_MARKERS[code % len(_OTHER_MARKERS)]
