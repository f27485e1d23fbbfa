"""Pictures. Each function takes `ax=` and returns what it drew on."""

from flowopt.plot.portrait import history, portrait

__all__ = ["history", "portrait"]
