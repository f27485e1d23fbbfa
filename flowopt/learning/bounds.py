"""The guarantees of learning by convex optimization, and the settings that earn them.

The losses f(w, z) are convex, and runs start at the minimizer of psi over the constraint. Every argument is a
keyword and may be an array. The names mean the same throughout:

samples, steps
    The numbers of independent rows, and of steps.
lipschitz, smoothness
    Bounds on each loss's slope and curvature, in a norm in which psi is strongly convex.
convexity
    That modulus of strong convexity.
radius
    A bound on the l2 norm of the best point w*.
psi_range
    A bound on psi(w*) - min psi.
divergence
    The Bregman divergence D(w*, w0).

An excess is the expected risk less the least risk. An average is over the points where gradients were taken.

>>> sgd_excess(radius=1, lipschitz=2, samples=400)
0.1
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from flowopt.model.points import as_floats

__all__ = [
    "erm_excess",
    "online_regret",
    "online_step",
    "online_to_batch_excess",
    "optimistic_excess",
    "optimistic_step",
    "projected_sgd_excess",
    "rerm_excess",
    "rerm_penalty",
    "rerm_stability",
    "sgd_excess",
    "sgd_step",
    "smooth_excess",
    "smooth_step",
]

_MAY_BE_ZERO = ("noise", "least_risk")


def _checked(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Check the arguments, and give a float unless some are arrays."""

    @wraps(formula)
    def evaluate(*unnamed: Any, **given: Any) -> Any:
        arrays = {name: as_floats(value, name) for name, value in given.items()}
        for name, array in arrays.items():
            is_large_enough, wanted = (array > 0, "positive")
            if name in _MAY_BE_ZERO:
                is_large_enough, wanted = (array >= 0, "at least 0")
            elif name in ("samples", "steps"):
                is_large_enough, wanted = (array >= 1, "at least 1")
            for bad in array[~(is_large_enough & (array < np.inf))]:
                raise ValueError(f"{name} must be finite and {wanted}, not {bad:g}.")
        result = formula(*unnamed, **arrays)
        return result if np.ndim(result) else float(result)

    return evaluate


@_checked
def sgd_step(*, radius: Any, lipschitz: Any, steps: Any) -> Any:
    """B / (G sqrt n): the step of SGD from 0. In one pass, `steps` is the number of samples."""
    return radius / (lipschitz * np.sqrt(steps))


@_checked
def sgd_excess(*, radius: Any, lipschitz: Any, samples: Any) -> Any:
    """B G / sqrt m: the excess of averaged one-pass SGD with `sgd_step`."""
    return radius * lipschitz / np.sqrt(samples)


@_checked
def erm_excess(*, radius: Any, lipschitz: Any, samples: Any) -> Any:
    """2 B G / sqrt m: the excess of ERM over the l2 ball, for linear prediction."""
    return 2 * sgd_excess(radius=radius, lipschitz=lipschitz, samples=samples)


@_checked
def projected_sgd_excess(*, radius: Any, lipschitz: Any, samples: Any, steps: Any) -> Any:
    """2 B G / sqrt m + B G / sqrt n: the excess of averaged projected SGD on that ERM, with `sgd_step`."""
    ball = {"radius": radius, "lipschitz": lipschitz}
    return erm_excess(samples=samples, **ball) + sgd_excess(samples=steps, **ball)


@_checked
def rerm_stability(*, lipschitz: Any, samples: Any, penalty: Any, convexity: Any = 1.0) -> Any:
    """2 G^2 / (m lambda alpha): the leave-one-out stability of regularized ERM."""
    return 2 * lipschitz**2 / (samples * penalty * convexity)


@_checked
def rerm_penalty(*, lipschitz: Any, psi_range: Any, samples: Any, convexity: Any = 1.0) -> Any:
    """G sqrt(2 / (alpha m Delta)): the penalty that balances stability against bias."""
    return lipschitz * np.sqrt(2 / (convexity * samples * psi_range))


@_checked
def rerm_excess(*, lipschitz: Any, psi_range: Any, samples: Any, convexity: Any = 1.0) -> Any:
    """G sqrt(8 Delta / (alpha m)): the excess of regularized ERM with `rerm_penalty`."""
    return lipschitz * np.sqrt(8 * psi_range / (convexity * samples))


@_checked
def online_step(*, lipschitz: Any, psi_range: Any, samples: Any, convexity: Any = 1.0) -> Any:
    """sqrt(2 alpha Delta / m) / G: the step of FTRL, linearized FTRL, and online or stochastic MD."""
    return np.sqrt(2 * convexity * psi_range / samples) / lipschitz


@_checked
def online_regret(*, lipschitz: Any, psi_range: Any, samples: Any, convexity: Any = 1.0) -> Any:
    """G sqrt(2 Delta / (alpha m)): the average regret of those rules with `online_step`, on any sequence."""
    return lipschitz * np.sqrt(2 * psi_range / (convexity * samples))


def online_to_batch_excess(*, lipschitz: Any, psi_range: Any, samples: Any, convexity: Any = 1.0) -> Any:
    """The same bound, on the excess of the average of the points played if the rows are independent."""
    return online_regret(lipschitz=lipschitz, psi_range=psi_range, samples=samples, convexity=convexity)


@_checked
def smooth_step(*, smoothness: Any, divergence: Any, noise: Any, steps: Any) -> Any:
    """min(1 / (2 L), sqrt(D / (s^2 n))): the step of stochastic MD on smooth losses, with convexity 1.

    `noise` is s, the root-mean-square dual norm of a row's gradient at the unconstrained w*.
    """
    return 1 / np.maximum(2 * smoothness, noise * np.sqrt(steps / divergence))


@_checked
def smooth_excess(*, smoothness: Any, divergence: Any, noise: Any, steps: Any) -> Any:
    """2 L D / n + 2 s sqrt(D / n): the excess of the average with `smooth_step`.

    Each loss must be smooth in the norm. Smoothness relative to psi is not enough.
    """
    return 2 * smoothness * divergence / steps + 2 * noise * np.sqrt(divergence / steps)


@_checked
def optimistic_step(*, smoothness: Any, divergence: Any, least_risk: Any, steps: Any) -> Any:
    """1 / (L (1 + sqrt(1 + n F* / (L D)))): the step for smooth losses that are never negative."""
    return 1 / (smoothness * (1 + np.sqrt(1 + steps * least_risk / (smoothness * divergence))))


@_checked
def optimistic_excess(*, smoothness: Any, divergence: Any, least_risk: Any, steps: Any) -> Any:
    """4 L D / n + 2 sqrt(L F* D / n): the excess of the average with `optimistic_step`."""
    fast = smoothness * divergence / steps
    return 4 * fast + 2 * np.sqrt(fast * least_risk)
