"""The schemes that go by a name."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from flowopt.dynamics import catalogue
from flowopt.dynamics.arguments import plain_spelling
from flowopt.dynamics.classical import TABLEAUX, DualAveraging, MirrorProx, ProximalGradient, ProximalPoint, RungeKutta
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.scheme import Scheme

NAMED: dict[str, Callable[[], Scheme]] = {
    "mirror_descent": partial(RungeKutta, "euler", "dual", name="mirror_descent"),
    "natural_gradient": partial(RungeKutta, "euler", "primal", name="natural_gradient"),
    "mirror_prox": MirrorProx,
    "proximal_point": ProximalPoint,
    "proximal_gradient": ProximalGradient,
    "dual_averaging": DualAveraging,
    **{
        name: getattr(catalogue, name)
        for name in ("heavy_ball", "nesterov", "accelerated", "optimistic", "adam", "langevin")
    },
    **{f"{name}_{side}": partial(RungeKutta, name, side) for name in TABLEAUX for side in ("dual", "primal")},
}


def as_scheme(given: Any) -> Scheme:
    if isinstance(given, Scheme):
        return given
    if (name := plain_spelling(given)) in NAMED:
        return _named(name)
    if isinstance(given, str) and "=" in given:
        raise ValueError("This looks like a rule, and not a scheme's name. Give it as Scheme(rule).")
    if isinstance(given, Dynamics):
        raise TypeError("These are Dynamics, and not a scheme. Pass them to flow or compare as dynamics=.")
    if callable(given) and given in NAMED.values():
        raise TypeError(f"Call it to get the scheme, as in schemes.{given.__name__}().")
    raise ValueError(f"There is no scheme {given!r}. Choose from {', '.join(NAMED)}, or give a Scheme.")


def as_schemes(given: Any) -> list[Scheme]:
    """One scheme or several."""
    schemes = [as_scheme(one) for one in (given if np.iterable(given) and not isinstance(given, str) else [given])]
    if not schemes:
        raise ValueError("schemes is empty. Give at least one, such as 'mirror_descent'.")
    return schemes


@cache
def _named(name: str) -> Scheme:
    return NAMED[name]()
