"""Pictures. Each drawing function takes a problem first, takes `ax=`, and returns what it drew on."""

from flowopt.plot.animation import animate
from flowopt.plot.closer import closer
from flowopt.plot.cloud import cloud
from flowopt.plot.explorer import explore
from flowopt.plot.geometry import balls, ellipses
from flowopt.plot.portrait import history, portrait
from flowopt.plot.series import distance, objective
from flowopt.plot.steps import modified, step
from flowopt.plot.style import look

__all__ = [
    "animate",
    "balls",
    "closer",
    "cloud",
    "distance",
    "ellipses",
    "explore",
    "history",
    "look",
    "modified",
    "objective",
    "portrait",
    "step",
]
