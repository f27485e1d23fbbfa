"""The symmetries of a potential that make a projection a mere rescaling."""

from __future__ import annotations

import numpy as np
import sympy as sp

from flowopt.kernels.batch import apply
from flowopt.kernels.blocks import Layout
from flowopt.model.metric import Metric
from flowopt.model.mirror import MirrorMap
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.formula import DIMENSION


def exponential_rate(geometry: MirrorMap | Metric, d: int) -> float | None:
    """The k for which adding c to every theta multiplies the point by exp(k c), if there is one.

    That is so when the domain is w > 0 and the Hessian is diag(1 / (k w)).
    """
    if not (isinstance(geometry, MirrorMap) and geometry._routines.separable and geometry.kernels.inverse):
        return None
    kernels, (low, high, _) = geometry.kernels, geometry._routines.extent(d)
    if (low != 0).any() or (high != np.inf).any():
        return None
    rates = set()
    for w, v, rate in zip(kernels.variables, kernels.direction, kernels.rates, strict=True):
        constant = sp.expand_mul(rate.xreplace({v: 1}) * w)
        if constant.has(w):
            return None
        rates |= {*np.ravel(evaluate(constant, {**geometry._values, DIMENSION: d}))}
    return 1 / float(rates.pop()) if len(rates) == 1 else None


def is_isotropic(geometry: MirrorMap | Metric, d: int) -> bool:
    """Whether the gradient is one multiple of the point, everywhere."""
    if not isinstance(geometry, MirrorMap) or geometry.domain.conditions:
        return False
    if not (geometry._routines.separable and geometry._routines.is_quadratic):
        return False
    at_zero, at_one = apply(geometry._routines.gradient, Layout(d), d, np.array([[0.0], [1.0]]).repeat(d, 1))
    return not at_zero.any() and bool((at_one == at_one[0]).all())
