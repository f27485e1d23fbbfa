"""The step size at which the eigenvalues of a rule's derivative at a minimizer first leave the unit circle."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from flowopt.arrays import generic_weights
from flowopt.dynamics.typed import rows_of
from flowopt.studies.orbits.fixed_point import FixedPoint
from flowopt.studies.orbits.linearized import Quadratic, jacobian
from flowopt.studies.orbits.spectrum import dense

# The numbers in a state, up to which its whole derivative is used from the first, and at all.
_FEW, _MOST = 48, 512
# How far outside the circle an eigenvalue must be. Those of a line of minimizers lie on it.
_MARGIN = 1e-6


def threshold(fixed: FixedPoint, eigenvalues: np.ndarray) -> float:
    """The eigenvalues of H^-1 Hess F along the constraints are given: the two extreme ones, or all if complex."""
    d, unit = len(fixed.w), 1 / (np.abs(eigenvalues).max(initial=0) or 1.0)
    size = d + rows_of(fixed.rule, d)
    if size > _FEW and (found := _by_modes(fixed, eigenvalues, unit)) is not None:
        return found
    if size > _MOST:
        fixed.require_fixed(fixed.settled(unit))
        raise ValueError(
            f"Here a step of {fixed.name} does not act on each eigenvector of H^-1 Hess F alone, or has no derivative. "
            f"Its critical step then needs a state of at most {_MOST} numbers, and this one has {size:,}."
        )
    kkt = fixed.kkt
    hessian, metric = (dense(product, d).T for product in (kkt.hessian, fixed.metric))
    face_hessian = (dense(kkt.lagrangian_hessian(1), d).T - hessian) / kkt.multiplier if kkt.is_on_curved_face else None
    whole = Quadratic(hessian, metric, kkt.free, kkt.normals, kkt.region.rows is not None, face_hessian, is_whole=True)
    if math.isnan(found := _first_unstable(fixed, whole, unit)):
        raise fixed.no_derivative("it has a kink or an infinite slope there")
    return found


def _by_modes(fixed: FixedPoint, eigenvalues: np.ndarray, unit: float) -> float | None:
    """From the eigenvalues, if the rule is the same recurrence along each eigenvector. Otherwise None."""
    kkt, probe = fixed.kkt, generic_weights(len(fixed.w))
    ratios = fixed.metric(probe) / probe
    is_uniform = np.allclose(ratios, ratios[0], rtol=1e-13, atol=0)
    scale = ratios[0] if is_uniform else 1.0

    def modes(values: np.ndarray) -> Quadratic:
        return Quadratic(scale * values[:, None, None], np.array([[scale]]), np.ones(1, bool), np.zeros((0, 1)))

    if kkt.is_on_curved_face:
        return None
    if math.isnan(found := _first_unstable(fixed, modes(eigenvalues if len(eigenvalues) else np.zeros(1)), unit)):
        return None
    # A small problem of the same kind, with no structure to hide behind, must split into its modes.
    random = np.random.default_rng(0)
    hessian, metric = (root @ root.T + np.eye(4) for root in random.standard_normal((2, 4, 4)))
    normals, free = random.uniform(1, 2, (min(len(kkt.normals), 1), 4)), np.append([True] * 3, kkt.free.all())
    small = Quadratic(hessian, scale * np.eye(4) if is_uniform else metric, free, normals, kkt.region.rows is not None)
    values = np.linalg.eigvals(small.reduced_inverse @ hessian).real
    small.hessian = hessian / (unit * values.max())
    values = values[values > 1e-9 * values.max()] / (unit * values.max())
    spectrum = partial(_spectrum, fixed, step=0.99 * found if 0 < found < math.inf else unit)
    together, apart = spectrum(small), spectrum(modes(values))
    is_paired = np.abs(apart[:, None] - together) < 1e-6
    others = [0, *together[~is_paired.any(axis=0)]]
    if np.isrealobj(eigenvalues):
        others += [*spectrum(modes(np.linspace(eigenvalues[0], eigenvalues[1], 64)))]
    radius = np.abs(others).max()
    return found if is_paired.any(axis=1).all() and (found == 0 or radius <= 1 + _MARGIN) else None


def _spectrum(fixed: FixedPoint, model: Quadratic, step: float, nudge: float = 0.0) -> np.ndarray:
    """The eigenvalues of the step's derivative, or NaN."""
    lines = fixed.settled(step, nudge)
    if not nudge:
        fixed.require_fixed(lines)
    matrix = jacobian(fixed, model, lines)
    return np.linalg.eigvals(matrix).ravel() if np.isfinite(matrix).all() else np.array([np.nan])


def _first_unstable(fixed: FixedPoint, model: Quadratic, unit: float) -> float:
    """NaN if there is no derivative."""
    from scipy.optimize import minimize_scalar

    spectrum = cache(partial(_spectrum, fixed, model))

    def moduli(step: float) -> np.ndarray:
        return np.sort(np.abs(spectrum(step)))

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
        turn = abs(spectrum(above).imag.max() - spectrum(steps[0]).imag.max())
        change = max(np.abs(moduli(above) - moduli(steps[0])).max(), turn)
        steps.append(above * np.clip(np.sqrt(1e-2 / change), 1.2, 1e4))
    if math.isnan(radius(above)):
        return math.nan
    if fixed.rule.states:
        other = np.sort(np.abs(_spectrum(fixed, model, step := min(above, 1e3 * unit), nudge=1.0)))
        if not np.allclose(other, moduli(step), rtol=1e-4, atol=1e-3):
            raise fixed.no_rest()
    if radius(above) <= 1 + 2 * _MARGIN:
        return math.inf
    return _crossing(radius, steps)


def _crossing(radius: Callable[[float], float], steps: list[float]) -> float:
    """Where the radius reaches 1, extrapolated from two margins. It is 0 if it only ever grows with the step size."""
    from scipy.optimize import brentq

    found = 0.0
    # Beside a rotation that is barely damped, the radius crosses so slowly that only a narrow margin will do.
    for margin in (_MARGIN, 1e-9, 1e-12):
        if not (stable := [step for step in steps if radius(step) <= 1 + margin]):
            break
        near, far = (
            brentq(lambda step, limit: radius(step) - limit, stable[-1], steps[-1], (limit,), xtol=1e-300, rtol=1e-12)
            for limit in (1 + margin, 1 + 2 * margin)
        )
        found = float(2 * near - far) if far < 1.1 * near else 0.0
        if far < (1 + 1e-4) * near:
            break
    return found
