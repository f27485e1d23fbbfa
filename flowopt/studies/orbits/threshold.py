"""The step size at which the eigenvalues of a rule's derivative at a minimizer first leave the unit circle."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from flowopt.dynamics.typed import rows_of
from flowopt.studies.orbits.linearized import Quadratic, jacobian
from flowopt.studies.orbits.rest import Rest

# The numbers in a state, up to which its whole derivative is used from the first, and at all.
_FEW, _MOST = 48, 512
# How far outside the circle an eigenvalue must be. Those of a line of minimizers lie on it.
_MARGIN = 1e-6


def threshold(rest: Rest, least: float, largest: float) -> float:
    """The extreme eigenvalues of H^-1 Hess F along the constraints are given."""
    d, unit = len(rest.w), 1 / largest if largest > 0 else 1.0
    size = d + rows_of(rest.rule, d)
    if size > _FEW and (found := _by_modes(rest, max(least, 0), largest, unit)) is not None:
        return found
    if size > _MOST:
        rest.require_fixed(rest.settled(unit))
        raise ValueError(
            f"Here a step of {rest.name} does not act on each eigenvector of H^-1 Hess F alone, or has no derivative. "
            f"Its critical step then needs a state of at most {_MOST} numbers, and this one has {size:,}."
        )
    at, units = rest.at, np.eye(d)
    hessian, metric = (np.array([*map(product, units)]) for product in (at.hessian, rest.metric))
    bend = (np.array([*map(at.curving(1), units)]) - hessian) / at.multiplier if at.is_curved else None
    whole = Quadratic(hessian, metric, at.free, at.normals, at.region.rows is not None, bend, is_whole=True)
    if math.isnan(found := _first_unstable(rest, whole, unit)):
        raise rest.no_derivative("it has a kink or an infinite slope there")
    return found


def _by_modes(rest: Rest, least: float, largest: float, unit: float) -> float | None:
    """From the extreme eigenvalues, if the rule is the same recurrence along each eigenvector. Otherwise None."""
    at, random = rest.at, np.random.default_rng(0)
    probe = random.uniform(1, 2, len(rest.w))
    ratios = rest.metric(probe) / probe
    is_uniform = np.allclose(ratios, ratios[0], rtol=1e-13, atol=0)
    scale = ratios[0] if is_uniform else 1.0

    def modes(values: np.ndarray) -> Quadratic:
        return Quadratic(scale * values[:, None, None], np.array([[scale]]), np.ones(1, bool), np.zeros((0, 1)))

    if at.is_curved or math.isnan(found := _first_unstable(rest, modes(np.array([least, largest])), unit)):
        return None
    # A small problem of the same kind, with no structure to hide behind, must split into its modes.
    hessian, metric = (root @ root.T + np.eye(4) for root in random.standard_normal((2, 4, 4)))
    normals, free = random.uniform(1, 2, (min(len(at.normals), 1), 4)), np.append([True] * 3, at.free.all())
    small = Quadratic(hessian, scale * np.eye(4) if is_uniform else metric, free, normals, at.region.rows is not None)
    values = np.linalg.eigvals(small.flat @ hessian).real
    small.hessian, values = (
        hessian / (unit * values.max()),
        values[values > 1e-9 * values.max()] / (unit * values.max()),
    )
    spectrum = partial(_spectrum, rest, step=0.99 * found if 0 < found < math.inf else unit)
    together, apart = spectrum(small), spectrum(modes(values))
    is_split = (np.abs(apart[:, None] - together).min(axis=1) < 1e-6).all()
    radius = np.abs([*together, *spectrum(modes(np.linspace(least, largest, 64)))]).max()
    return found if is_split and (found == 0 or radius <= 1 + _MARGIN) else None


def _spectrum(rest: Rest, near: Quadratic, step: float, nudge: float = 0.0) -> np.ndarray:
    """The eigenvalues of the step's derivative, or NaN."""
    lines = rest.settled(step, nudge)
    if not nudge:
        rest.require_fixed(lines)
    matrix = jacobian(rest, near, lines)
    return np.linalg.eigvals(matrix).ravel() if np.isfinite(matrix).all() else np.array([np.nan])


def _first_unstable(rest: Rest, near: Quadratic, unit: float) -> float:
    """NaN if there is no derivative."""
    from scipy.optimize import minimize_scalar

    moduli = cache(lambda step: np.sort(np.abs(_spectrum(rest, near, step))))

    def radius(step: float) -> float:
        return float(moduli(step)[-1])

    steps = [1e-30 * unit]
    while radius(above := steps[-1]) <= 1 + 2 * _MARGIN and above < 1e12 * unit:
        # A peak between two strides may reach beyond the circle.
        if len(steps) > 2 and radius(steps[-2]) > max(radius(steps[-3]), radius(above)) + 1e-3:
            peak = minimize_scalar(lambda step: -radius(step), tuple(steps[-3:]), tol=1e-4).x
            if radius(peak) > 1 + 2 * _MARGIN:
                steps[-2:] = [peak]
                continue
        # Long strides while the step size makes no difference, and then short ones.
        steps.append(above * np.clip(np.sqrt(1e-2 / np.abs(moduli(above) - moduli(steps[0])).max()), 1.2, 1e4))
    if math.isnan(radius(above)):
        return math.nan
    if rest.rule.states:
        other = np.sort(np.abs(_spectrum(rest, near, step := min(above, 1e3 * unit), nudge=1.0)))
        if not np.allclose(other, moduli(step), rtol=1e-4, atol=1e-3):
            raise rest.no_rest()
    if radius(above) <= 1 + 2 * _MARGIN:
        return math.inf
    stable = [step for step in steps if radius(step) <= 1 + _MARGIN]
    return _crossing(radius, stable[-1], above) if stable else 0.0


def _crossing(radius: Callable[[float], float], below: float, above: float) -> float:
    """Where the radius reaches 1, extrapolated from two margins. It is 0 if it only ever grows with the step size."""
    from scipy.optimize import brentq

    near, far = (
        brentq(lambda step, limit: radius(step) - limit, below, above, (1 + margin,), xtol=1e-300, rtol=1e-12)
        for margin in (_MARGIN, 2 * _MARGIN)
    )
    return float(2 * near - far) if far < 1.1 * near else 0.0
