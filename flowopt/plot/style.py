"""How things look: one colour, marker and label for each scheme, and sizes and greys that follow the user's style."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from matplotlib import rcParams, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.font_manager import FontProperties

from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.typed import Typed, qualifiers
from flowopt.symbolic.rules.step import NoLimit

# Okabe and Ito's palette, and then mostly Paul Tol's: colour-blind readers can tell their colours apart.
_LOOKS = {
    "flow": ("#111111", "o"),
    "mirror_descent": ("#0072B2", "o"),
    "natural_gradient": ("#D55E00", "s"),
    "mirror_prox": ("#009E73", "^"),
    "proximal_point": ("#CC79A7", "D"),
    "proximal_gradient": ("#661100", "X"),
    "dual_averaging": ("#E69F00", "v"),
    "steepest_descent": ("#56B4E9", "P"),
    "heun_dual": ("#332288", "<"),
    "heun_primal": ("#882255", ">"),
    "midpoint_dual": ("#44AA99", "p"),
    "midpoint_primal": ("#999933", "h"),
    "rk4_dual": ("#117733", "d"),
    "rk4_primal": ("#AA4499", "*"),
    "heavy_ball": ("#EE3377", "D"),
    "nesterov": ("#33BBEE", "^"),
    "accelerated": ("#6F4C9B", "P"),
    "optimistic": ("#9944CC", "v"),
    "adam": ("#228833", "h"),
    "scheme": ("#009988", "<"),
    "path": ("#EE3377", "o"),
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
_OTHER_COLORS = ("#EE3377", "#33BBEE", "#AA4499", "#228833", "#CCBB44", "#6F4C9B", "#009988")
_OTHER_MARKERS = "^vD<>Pph"
# For a name whose own colour is taken.
_SPARES = [*zip(["#33BBEE", "#228833", "#E69F00", "#6F4C9B"], "^hvP", strict=True), *list(_LOOKS.values())[1:]]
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

# How the names of a scheme's modified flow and of its limit end, and what joins schemes that share a limit.
MODIFIED, LIMIT, AND = "_modified", "_flow", "_and_"
STREAM, CONSTRAINT = "#7C8793", "#7458A8"
# Figures' sizes in inches, in Matplotlib's default style: with a legend below, and with two such panels.
TALL, WIDE = (6.4, 5.6), (11.0, 5.4)


class Look(NamedTuple):
    color: str
    marker: str
    label: str


def look(name: str | Typed) -> dict[str, str]:
    """The colour, marker and label of the flow, a scheme or an online rule, for pictures of your own.

    Use it as in ``ax.plot(x, y, **look("mirror_descent"))``. Any other name gets a fixed look too.

    >>> look("natural_gradient")
    {'color': '#D55E00', 'marker': 's', 'label': 'natural gradient'}
    """
    return {"color": color(name), "marker": marker(name), "label": label(name)}


def color(name: str | Typed) -> str:
    """The colour of the flow or of a scheme. Any name has one, which is the same in every picture."""
    return _shade(_name(name), _look(_name(name))[0])


def marker(name: str | Typed) -> str:
    """The marker of a scheme's points, which tells it apart in print too."""
    return _look(_name(name))[1]


def label(name: str | Typed) -> str:
    """A name as a legend shows it: "mirror descent" for "mirror_descent"."""
    if (name := _name(name)).endswith(MODIFIED):
        return f"modified flow of {label(name.removesuffix(MODIFIED))}"
    words = [_SPELLINGS.get(word, word) for word in name.split("_") if word]
    if len(words) > 1 and words[-1] in ("dual", "primal"):
        words[-1] = f"({words[-1]})"
    return " ".join(words)


def looks(named: Sequence[tuple[str, Typed | None]], labels: Sequence[str | None] = ()) -> list[Look]:
    """For all that one picture shows, by name, by any rule of its own and by any label that it was given.

    No two get one colour or label, except that a scheme's flows have its colour, and its limit a darker shade.
    """
    labels = labels or [None] * len(named)
    owners = [(*_owner(*one, named), text) for one, text in zip(named, labels, strict=True)]
    given: dict[tuple[str, Any, str | None], tuple[str, str]] = {}
    for owner in sorted(dict.fromkeys(owners), key=lambda o: (bool(o[2]), o[0] not in _LOOKS | _SAME, bool(o[1]))):
        (name, key, text), taken = owner, {color for color, _ in given.values()}
        free = (one for one in (_look(name), *_SPARES) if one[0] not in taken)
        is_alias = name in _SAME and not (key or text)
        given[owner] = _look(name) if is_alias else next(free, _SPARES[len(given) % len(_SPARES)])
    if any(isinstance(typed, Dynamics) for _, typed in named):
        named = [("gradient flow" if (name, typed) == ("flow", None) else name, typed) for name, typed in named]
    ends = qualifiers(named)
    inherited = {owner: end for (name, _), owner, end in zip(named, owners, ends, strict=True) if name == owner[0]}
    return [
        Look(
            _shade(name, given[owner][0]), given[owner][1], owner[2] or label(name) + (end or inherited.get(owner, ""))
        )
        for (name, _), owner, end in zip(named, owners, ends, strict=True)
    ]


def flow_name(flows: Sequence[Dynamics | None]) -> str:
    """What some runs are measured against, as in "distance to the flow". None is the gradient flow."""
    if len({flow and flow._key for flow in flows}) > 1:
        return "its own flow"
    name = flows[0].name if flows[0] else "flow"
    if name.endswith(LIMIT):
        return f"the flow of {label(name.removesuffix(LIMIT))}"
    return f"the {label(name)} flow".replace("flow flow", "flow")


def width(points: float) -> float:
    """A line's width in Matplotlib's default style, scaled to the user's."""
    return float(points * rcParams["lines.linewidth"] / rcParamsDefault["lines.linewidth"])


def dot(points: float) -> float:
    """The same for a marker's size."""
    return float(points * rcParams["lines.markersize"] / rcParamsDefault["lines.markersize"])


def font_size(setting: Any = "font.size") -> float:
    return FontProperties(size=rcParams[setting]).get_size_in_points()


def blend(color: str, share: float, under: str | None = None) -> str:
    """Some share of a colour over another, by default over the axes' background."""
    under = under or (rcParams["axes.facecolor"] if rcParams["axes.facecolor"] != "none" else "white")
    return to_hex(share * np.array(to_rgb(color)) + (1 - share) * np.array(to_rgb(under)))


def ink(share: float = 1.0) -> str:
    """A grey between the background, at 0, and the colour of text."""
    return blend(rcParams["text.color"], share)


def figure_size(usual: tuple[float, float] | None, columns: int = 1) -> tuple[float, float]:
    """The user's size for each column of panels. If they have set none, a picture's `usual` one."""
    width, height = rcParams["figure.figsize"]
    return usual if usual and [width, height] == rcParamsDefault["figure.figsize"] else (columns * width, height)


def axes(ax: Any = None, *, panels: int = 1, size: tuple[float, float] | None = None) -> Any:
    """`ax`, or else the axes of a new figure of a usual `size`. Several `panels` are side by side, in an array."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(1, panels, figsize=figure_size(size, panels), layout="constrained")[1]
    given = np.ravel(np.asarray(ax, object))
    if len(given) != panels or not all(isinstance(one, Axes) for one in given):
        wanted = "one Matplotlib Axes" if panels == 1 else f"{panels} Matplotlib Axes, one for each panel"
        raise TypeError(f"ax must be {wanted}, not {ax!r}.")
    return given[0] if panels == 1 else given


def as_png(artist: Any, **options: Any) -> bytes:
    """The whole figure that holds an artist, at its size on the screen. The options are Pillow's."""
    figure, picture = artist.figure.figure, BytesIO()
    figure.savefig(picture, format="png", dpi="figure", bbox_inches=figure.bbox_inches, pil_kwargs=options)
    return picture.getvalue()


def _owner(name: str, typed: Typed | None, named: Sequence[tuple[str, Typed | None]]) -> tuple[str, Any]:
    """Whose colour something has: for a limit, that of the first scheme that it is named for and follows from."""
    stem, key = _stem(name), typed and typed._key
    for other, scheme in named if name.endswith(LIMIT) else ():
        if other in (stem, stem.partition(AND)[0]) and isinstance(scheme, Scheme):
            with suppress(NoLimit):
                if ((limit := scheme._reference()) and limit._key) == key:
                    return other, scheme._key
    return stem, key


def _name(given: str | Typed) -> str:
    return given.name if isinstance(given, Typed) else given


def _stem(name: str) -> str:
    return name.removesuffix(MODIFIED).removesuffix(LIMIT)


def _shade(name: str, color: str) -> str:
    if color == _LOOKS["flow"][0]:
        return ink(14 / 15)
    return blend(rcParams["text.color"], 0.45, color) if name.endswith(LIMIT) else color


def _look(name: str) -> tuple[str, str]:
    name = _stem(name)
    if (known := _SAME.get(name, name)) in _LOOKS:
        return _LOOKS[known]
    # Python's own hash of a string differs from one process to the next.
    code = crc32(name.encode())
    return _OTHER_COLORS[code % len(_OTHER_COLORS)], _OTHER_MARKERS[code % len(_OTHER_MARKERS)]
