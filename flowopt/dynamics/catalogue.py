"""Schemes with momentum and their relatives, each written as its rule. `step` is always the time that a step takes."""

from __future__ import annotations

import numpy as np

from flowopt.dynamics.scheme import Scheme


def heavy_ball(beta: float = 0.9) -> Scheme:
    """Polyak's momentum, in dual coordinates."""
    rule = "v = beta*v - step*grad(w); theta = theta + v"
    return Scheme(rule, state={"v": 0}, params={"beta": beta}, name="heavy_ball")


def nesterov(beta: float = 0.9) -> Scheme:
    """Momentum with the gradient taken where that alone would lead."""
    rule = "v = beta*v - step*grad(primal(theta + beta*v)); theta = theta + v"
    return Scheme(rule, state={"v": 0}, params={"beta": beta}, name="nesterov")


def accelerated(r: float = 3) -> Scheme:
    """Accelerated mirror descent. For a convex objective and r >= 2, its flow converges like 1/t^2."""
    rule = """
        a = r*step/(t + r*step)
        y = (1 - a)*w + a*primal(z)
        z = z - step^2*grad(y)/a
        w = (1 - a)*w + a*primal(z)
    """
    return Scheme(rule, state={"z": "theta"}, params={"r": r}, name="accelerated")


def optimistic() -> Scheme:
    """Mirror descent that expects the gradient to change as it did in the last step."""
    rule = "g = grad(w); theta = theta - step*(2*g - previous); previous = g"
    return Scheme(rule, state={"previous": "grad(w)"}, name="optimistic")


def adam(beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8) -> Scheme:
    """Kingma and Ba's method, with its correction of the bias, acting on theta."""
    rule = """
        g = grad(w)
        m = beta1*m + (1 - beta1)*g
        v = beta2*v + (1 - beta2)*g^2
        c1 = 1/(1 - beta1^k)
        c2 = 1/(1 - beta2^k)
        theta = theta - step*c1*m/(sqrt(c2*v) + eps)
    """
    return Scheme(rule, state={"m": 0, "v": 0}, params={"beta1": beta1, "beta2": beta2, "eps": eps}, name="adam")


def langevin(temperature: float = 1) -> Scheme:
    """Mirror Langevin sampling. As the step shrinks, w has the stationary density exp(-F/temperature)."""
    if not np.all(np.greater_equal(temperature, 0)):
        raise ValueError(f"temperature must be at least 0, not {temperature}.")
    rule = "theta = theta - step*grad(w) + sqrt(2*step*temperature)*noise(w)"
    return Scheme(rule, params={"temperature": temperature}, name="langevin")
