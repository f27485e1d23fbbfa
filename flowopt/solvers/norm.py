"""A p-norm as the measure of a ball, and minimizing with the 1-norm as a penalty."""

from __future__ import annotations

import numbers
from functools import cache
from typing import Any

import numpy as np
import sympy as sp

from flowopt.kernels.blocks import Layout, count_broken, fill
from flowopt.kernels.kernel import Kernel
from flowopt.kernels.pointers import Floats, at, call, where
from flowopt.kernels.routine import Routine, routine
from flowopt.solvers.bounds import Bounded
from flowopt.solvers.convex import Bounds, Convex
from flowopt.symbolic.arrays import Total, Vector
from flowopt.symbolic.formula import DIMENSION

_P, _SCALE = sp.symbols("p scale", positive=True)


def read_p(given: Any) -> float | None:
    """The p of a norm as users give it: a number of at least 1, or "inf". None for anything else."""
    is_valid = given == "inf" if isinstance(given, str) else isinstance(given, numbers.Real) and float(given) >= 1
    return float(given) if is_valid else None


class PNorm:
    """The value is the p-norm over `radius`. The derivatives are those of its p-th power over p."""

    separable = True

    def __init__(self, radius: float, p: float) -> None:
        self.radius, self.p = radius, p
        self._kernels = _kernels(sp.Integer(p) if p in (1, 2) else _P)
        self._values = {_P: p, _SCALE: 1 / radius}

    def value(self, layout: Layout) -> Routine:
        return self._kernels[0].bind(self._values, layout)

    def gradient(self, layout: Layout) -> Routine:
        return self._kernels[1].bind(self._values, layout)

    def product(self, layout: Layout) -> Routine:
        return self._kernels[2].bind(self._values, layout)


@cache
def _kernels(p: sp.Expr) -> tuple[Kernel, Kernel, Kernel]:
    w, u, size = (Vector(name, DIMENSION) for name in ("w", "u", "size"))
    # A definition keeps SymPy from moving the scale out of the power, which would then overflow.
    named = {size: _SCALE * sp.Abs(w)}
    slope = _SCALE**2 * w if p == 2 else _SCALE * sp.sign(w) * size ** (p - 1)
    rate = _SCALE**2 * (p - 1) * size ** (p - 2) * u
    return (
        Kernel("norm", [[w]], [Total(size**p, DIMENSION) ** (1 / p)], definitions=named),
        Kernel("norm_gradient", [[w]], [slope], along=DIMENSION, definitions=named),
        Kernel("norm_product", [[w], [u]], [rate], along=DIMENSION, definitions=named),
    )


def sparse_inverse(
    function: Convex, norm: PNorm, weight: np.ndarray, bounds: Bounds | None, layout: Layout
) -> tuple[Bounded, Routine]:
    """`routine(w, normal, theta)` minimizes `function + weight * norm - <theta, w>`, and what it works in.

    In an orthant the norm is linear. Each change of orthant lowers the minimum, so none is visited twice.
    """
    d = layout.d
    low, high, _ = function.extent(d)
    outer = bounds or Bounds(np.full(d, -np.inf), np.full(d, np.inf))
    orthant = Bounds(outer.floor.copy(), outer.ceiling.copy(), move=True)
    inner = Bounded(function, orthant, layout)
    return inner, _through_orthants(
        inverse=inner.inverse,
        gradient=function.gradient(layout),
        weight=weight,
        scale=1 / norm.radius,
        fixed_sign=np.where(np.maximum(low, outer.floor) >= 0, 1.0, 0.0 - (np.minimum(high, outer.ceiling) <= 0)),
        outer=np.concatenate([outer.floor, outer.ceiling]),
        floor=orthant.floor,
        ceiling=orthant.ceiling,
        work=np.zeros(2 * d),
        d=d,
    )


@routine
def _through_orthants(
    _: int,
    w: Floats,
    normal: Floats,
    theta: Floats,
    *,
    inverse: Routine,
    gradient: Routine,
    weight: Floats,
    scale: float,
    fixed_sign: Floats,
    outer: Floats,
    floor: Floats,
    ceiling: Floats,
    work: Floats,
    d: int,
) -> None:
    shifted, slope = work, at(work, d)
    for i in range(d):
        side = where(fixed_sign[i] != 0.0, fixed_sign[i], where(w[i] != 0.0, w[i], theta[i]))
        normal[i] = where(side < 0.0, -scale, scale)
    for _ in range(100 + d):
        for i in range(d):
            floor[i] = where(fixed_sign[i] == 0.0 and normal[i] > 0.0, 0.0, outer[i])
            ceiling[i] = where(fixed_sign[i] == 0.0 and normal[i] < 0.0, 0.0, outer[d + i])
            shifted[i] = theta[i] - weight[0] * normal[i]
        call(inverse, 1, w, shifted)
        if count_broken(w, 1, d, 1):
            return
        call(gradient, 1, slope, w)
        flips = 0
        for i in range(d):
            pull = (slope[i] - theta[i]) * where(normal[i] < 0.0, -1.0, 1.0)
            if w[i] == 0.0 and fixed_sign[i] == 0.0 and pull > weight[0] * scale:
                normal[i] = -normal[i]
                flips += 1
        if not flips:
            return
    fill(w, np.nan, d)
