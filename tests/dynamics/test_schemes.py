"""One table of problems, crossed with every scheme."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.optimize import root

import flowopt as fo

C = np.array([0.6, 0.1, 0.3])
K = np.array([[2, 0.5, 0], [0.5, 1, 0.3], [0, 0.3, 1.5]])
# Each case has this objective, in the one form or the other.
VECTOR = "dot(w - c, K @ (w - c))/2 + sum(w^4)/4"
NAMED = "(x - 0.6)^2 + (x - 0.6)*(y - 0.1)/2 + (y - 0.1)^2/2 + 0.3*(y - 0.1)*(z - 0.3) + 0.75*(z - 0.3)^2"
NAMED += " + (x^4 + y^4 + z^4)/4"
W0 = np.array([0.2, 0.5, 0.3])


def gradient(w):
    return K @ (w - C) + w**3


def solved(equations, guess):
    found = root(equations, guess, tol=1e-14).x
    assert np.abs(equations(found)).max() < 1e-13
    return found


@dataclass
class Case:
    """A problem, and its geometry written out by hand."""

    geometry: Any
    objective: str
    dual: Any
    hessian: Any
    constraint: Any = None
    # The normal of the equality, or the Euclidean projection on the inequalities.
    normal: Any = None
    clip: Any = None

    @cached_property
    def problem(self):
        constraint = self.constraint and self.constraint()
        return fo.Problem(self.geometry(), self.objective, constraint, params={"K": K, "c": C})

    def velocity(self, w, g):
        v = -np.linalg.solve(self.hessian(w), g)
        if self.normal is None:
            return v
        lean = np.linalg.solve(self.hessian(w), self.normal)
        return v - lean * (self.normal @ v) / (self.normal @ lean)

    def mirror(self, theta):
        if self.clip:
            return self.clip(theta)
        if self.normal is None:
            return solved(lambda w: self.dual(w) - theta, W0)

        def conditions(z):
            return [*self.dual(z[:3]) - theta - z[3] * self.normal, self.normal @ (z[:3] - W0)]

        return solved(conditions, [*W0, 0])[:3]


def entropic(**options):
    return Case(fo.potentials.entropy, VECTOR, np.log, lambda w: np.diag(1 / w), **options)


def euclidean(**options):
    return Case(fo.potentials.euclidean, VECTOR, lambda w: w, lambda w: np.eye(3), **options)


CASES = {
    "separable": Case(
        lambda: "x*log(x) - x - log(y) + cosh(z)",
        NAMED,
        lambda w: np.array([np.log(w[0]), -1 / w[1], np.sinh(w[2])]),
        lambda w: np.diag([1 / w[0], w[1] ** -2, np.cosh(w[2])]),
    ),
    "coupled": Case(
        lambda: "x^2 + y^2 + z^2 + exp(x + 2*y - z)",
        NAMED,
        lambda w: 2 * w + np.exp(w @ [1, 2, -1]) * np.array([1, 2, -1]),
        lambda w: 2 * np.eye(3) + np.exp(w @ [1, 2, -1]) * np.outer([1, 2, -1], [1, 2, -1]),
    ),
    "vector": entropic(),
    "metric": Case(
        lambda: fo.Metric([["1 + y^2", "z/2", 0], ["z/2", "2 + z^2", 0], [0, 0, "1 + x^2"]]),
        NAMED,
        None,
        lambda w: np.array([[1 + w[1] ** 2, w[2] / 2, 0], [w[2] / 2, 2 + w[2] ** 2, 0], [0, 0, 1 + w[0] ** 2]]),
    ),
    "affine": entropic(constraint=lambda: fo.Affine([[1, 2, -1]], [0.9]), normal=np.array([1.0, 2, -1])),
    "simplex": entropic(constraint=lambda: fo.Simplex(), normal=np.ones(3)),
    # The start lies on a face that the path slides along, and the path reaches another.
    "box": euclidean(
        constraint=lambda: fo.Box([0, 0.4, 0], [0.2, 1, 1]), clip=lambda u: u.clip([0, 0.4, 0], [0.2, 1, 1])
    ),
    "ball": euclidean(
        constraint=lambda: fo.Ball(np.linalg.norm(W0)),
        clip=lambda u: u * min(1, np.linalg.norm(W0) / np.linalg.norm(u)),
    ),
}

EULER, PROX = ([[0]], [1]), ([[0, 0], [1, 0]], [0, 1])
TABLEAUX = {
    "euler": (EULER, 1),
    "midpoint": (([[0, 0], [0.5, 0]], [0, 1]), 2),
    "heun": (([[0, 0], [1, 0]], [0.5, 0.5]), 2),
    "rk4": ((np.diag([0.5, 0.5, 1], -1), np.array([1, 2, 2, 1]) / 6), 4),
}
KUTTA = ([[0, 0, 0], [0.5, 0, 0], [-1, 2, 0]], [1 / 6, 2 / 3, 1 / 6])
# By name: the scheme, its tableau, its coordinates and its order.
SCHEMES = {
    "mirror_descent": ("mirror_descent", EULER, "dual", 1),
    "natural_gradient": ("natural_gradient", EULER, "primal", 1),
    "mirror_prox": ("mirror_prox", PROX, "dual", 1),
    "proximal_point": ("proximal_point", None, "dual", 1),
    "dual_averaging": ("dual_averaging", EULER, "dual", 1),
}
for side in ("dual", "primal"):
    SCHEMES[f"kutta_{side}"] = (fo.RungeKutta(KUTTA, side), KUTTA, side, 3)
    for title, (table, order) in TABLEAUX.items():
        SCHEMES[f"{title}_{side}"] = (fo.RungeKutta(title, side), table, side, order)


def refusal(case, name):
    _, tableau, coordinates, _ = SCHEMES[name]
    if case == "metric" and coordinates == "dual" and tableau is not EULER:
        return "Metric"
    has_stages = tableau is not None and len(tableau[1]) > 1 and name != "mirror_prox"
    return "inequalities" if CASES[case].clip and has_stages else None


PAIRS = [(case, name) for case in CASES for name in SCHEMES]
DEFINED = [pair for pair in PAIRS if not refusal(*pair)]


def plain_step(case, tableau, coordinates, w, step):
    if tableau is None:
        u = w
        for _ in range(60):
            u = case.mirror(case.dual(w) - step * gradient(u))
        return u
    if coordinates == "dual" and case.dual is None:
        frozen = solve_ivp(lambda _, u: case.velocity(u, gradient(w)), (0, step), w, rtol=1e-13, atol=1e-15)
        return frozen.y[:, -1]
    slopes = []
    for row in (*tableau[0], tableau[1]):
        move = step * sum(weight * slope for weight, slope in zip(row, slopes, strict=False))
        if coordinates == "dual":
            u = case.mirror(case.dual(w) + move)
            slopes.append(-gradient(u))
        else:
            u = case.clip(w + move) if case.clip else w + move
            slopes.append(case.velocity(u, gradient(u)))
    return u


@cache
def reference(case):
    return fo.flow(CASES[case].problem, W0, np.linspace(0, 1, 5), rtol=1e-13, atol=1e-15).w


@pytest.mark.parametrize(("case", "name"), [pair for pair in PAIRS if refusal(*pair)])
def test_other_pairings_are_refused_with_the_reason(case, name):
    with pytest.raises(ValueError, match=refusal(case, name)):
        fo.run(CASES[case].problem, SCHEMES[name][0], W0, 0.1, steps=1)


@pytest.mark.parametrize(("case", "name"), DEFINED)
def test_one_step_is_the_definition(case, name):
    scheme, tableau, coordinates, _ = SCHEMES[name]
    found = fo.run(CASES[case].problem, scheme, W0, 0.125, steps=1).final
    assert_allclose(found, plain_step(CASES[case], tableau, coordinates, W0, 0.125), rtol=1e-11)


@pytest.mark.parametrize(("case", "name"), DEFINED)
def test_the_measured_order_is_the_declared_one(case, name):
    scheme, _, _, order = SCHEMES[name]
    assert fo.dynamics.names.as_scheme(scheme).order == order
    step = {1: 2.0**-9, 2: 2.0**-8, 3: 2.0**-7, 4: 2.0**-6}[order] * np.array([1, 2])
    points = fo.run(CASES[case].problem, scheme, W0, step, t=1)(np.linspace(0, 1, 5))
    errors = np.abs(points - reference(case)).max(axis=(1, 2))
    assert np.log2(errors[1] / errors[0]) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize(("case", "name"), DEFINED)
def test_batches_and_schedules_take_the_same_steps(case, name):
    problem, scheme, sizes = CASES[case].problem, SCHEMES[name][0], np.linspace(0.02, 0.1, 5)
    batch = fo.run(problem, scheme, W0, sizes, t=0.2)
    assert_allclose(batch.final[3], fo.run(problem, scheme, W0, sizes[3], t=0.2).final, rtol=1e-11)
    w = W0
    for k in (1, 2, 3):
        w = fo.run(problem, scheme, w, 0.1 / k, steps=1).final
    assert_allclose(fo.run(problem, scheme, [W0] * 5, "0.1/k", steps=3).final, [w] * 5, rtol=1e-11)
