"""The schemes that discretize the gradient flow itself: a tableau writes its rule."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from flowopt.arrays import read_only
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.dynamics.stepping.frozen import FROZEN, frozen_flow
from flowopt.dynamics.stepping.implicit import projection_step, proximal, proximal_step
from flowopt.dynamics.stepping.step import Recipe
from flowopt.kernels.routine import Routine
from flowopt.model.data import Sample
from flowopt.model.kinks import kinks_of, may_have_kinks, stray_kink_of
from flowopt.model.metric import Metric
from flowopt.model.points import as_floats
from flowopt.model.problem import Problem
from flowopt.model.routines import Smooth
from flowopt.symbolic.rules.rule import EULER
from flowopt.symbolic.series.forests import Tableau, order_of

TABLEAUX = {
    "euler": ([[0]], [1]),
    "midpoint": ([[0, 0], [1 / 2, 0]], [0, 1]),
    "heun": ([[0, 0], [1, 0]], [1 / 2, 1 / 2]),
    "rk4": ([[0, 0, 0, 0], [1 / 2, 0, 0, 0], [0, 1 / 2, 0, 0], [0, 0, 1, 0]], [1 / 6, 1 / 3, 1 / 3, 1 / 6]),
}


class RungeKutta(Scheme):
    """An explicit Runge-Kutta method for the flow, in primal or in dual coordinates.

    Parameters
    ----------
    tableau : "euler", "midpoint", "heun", "rk4" or (A, b)
        A is strictly lower triangular, of shape (s, s), and b has shape (s,) and the sum 1.
    coordinates : "dual" or "primal"
        Euler's method is mirror descent in the first, and natural gradient descent in the second.
    name : str, optional
    """

    _tableau: Tableau
    _has_own_limit = False
    # Whether it is the same as projected or not, and so defined under inequalities, whatever its stages.
    _projects_stages = False

    def __init__(self, tableau: Any = "euler", coordinates: str = "dual", *, name: str | None = None) -> None:
        if coordinates not in ("dual", "primal"):
            raise ValueError(f"coordinates must be 'dual' or 'primal', not {coordinates!r}.")
        self._tableau = _read_tableau(tableau)
        name = name or f"{tableau.lower() if isinstance(tableau, str) else 'runge_kutta'}_{coordinates}"
        super().__init__(_rule_of(self._tableau, coordinates), name=name)

    @property
    def order(self) -> int | None:
        """The power of the step in its distance from a smooth flow."""
        return order_of(*self._tableau)

    @property
    def _gradients(self) -> int | None:
        return len(self._tableau.b)

    def _require_defined(self, problem: Problem) -> None:
        super()._require_defined(problem)
        if problem._space.has_inequalities and self._gradients != 1 and not self._projects_stages:
            raise ValueError(
                f"{self.name} is not defined under inequalities: its stages need a smooth field, and the flow's "
                "jumps at a face. Use mirror_descent, natural_gradient, mirror_prox or a proximal scheme."
            )

    def _recipe(self, problem: Problem) -> Recipe:
        is_frozen = isinstance(problem.geometry, Metric) and not problem._space.has_inequalities
        if is_frozen and self._coordinates == "dual" and self._gradients == 1:
            return FROZEN
        return Recipe(self._rule, tuple(self._tableau.b.tolist()) if self._gradients != 1 else ())

    def _routine(self, name: str, problem: Problem, objective: Smooth, lanes: Lanes) -> Routine | None:
        return frozen_flow(problem, lanes) if name == "frozen" else None


class MirrorProx(RungeKutta):
    _projects_stages = True

    def __init__(self) -> None:
        super().__init__(([[0, 0], [1, 0]], [0, 1]), name="mirror_prox")


class DualAveraging(RungeKutta):
    _is_lazy = True

    def __init__(self) -> None:
        super().__init__(name="dual_averaging")
        self._plain = self._rule
        self._read("z = z - step*grad(w); theta = z", {"z": "theta"}, None, self.name, is_flow=False)

    def _recipe(self, problem: Problem) -> Recipe:
        # Equalities make no difference from MD, whose theta does not drift along their normals.
        recipe = super()._recipe(problem)
        return recipe if problem._space.has_inequalities or recipe is FROZEN else Recipe(self._plain)


class ProximalPoint(Scheme):
    _tableau, _has_own_limit, order = Tableau(np.ones((1, 1)), np.ones(1)), False, 1

    def __init__(self) -> None:
        self._read("theta = proximal(theta, step)", None, None, "proximal_point", is_flow=False, solvers=["proximal"])

    def dynamics(self, terms: int = 0) -> Dynamics:
        """Its step undoes an explicit one of the opposite sign, so the odd terms of MD's equation change theirs."""
        return _implicit_euler(terms).dynamics(terms)

    def _require_defined(self, problem: Problem) -> None:
        if isinstance(problem.geometry, Metric):
            raise ValueError(
                f"{self.name} needs a divergence, and a Metric has none. Use a Potential, or natural_gradient."
            )

    def _recipe(self, problem: Problem) -> Recipe:
        return Recipe(self._rule, solvers=proximal)

    def _routine(self, name: str, problem: Problem, objective: Smooth, lanes: Lanes) -> Routine | None:
        return proximal_step(problem, objective, lanes) if name == "proximal" else None


class ProximalGradient(RungeKutta):
    """An MD step that is implicit in the terms with kinks in single coordinates."""

    def __init__(self) -> None:
        super().__init__(name="proximal_gradient")
        self._plain, rule = self._rule, "theta = proximal(theta - step*smooth_grad(w), step)"
        self._read(rule, None, None, self.name, is_flow=False, solvers=["proximal", "smooth_grad"])

    def dynamics(self, terms: int = 0) -> Dynamics:
        """That of MD, which it is where the objective has no kink."""
        return RungeKutta(name=self.name).dynamics(terms)

    def _require_defined(self, problem: Problem) -> None:
        super()._require_defined(problem)
        if term := stray_kink_of(problem.objective._routines):
            raise ValueError(
                f"{self.name} has no proximal step for the term {term.expression}. It solves kinks where one "
                "coordinate passes a constant and the slope jumps by a finite amount, as in sum(abs(w - c)), but not "
                "cusps, or kinks in several coordinates or in data. Smooth the term, as sqrt(u^2 + eps) does abs(u); "
                "or write its proximal step in a Scheme; or take subgradient steps with mirror_descent and a "
                "decreasing step."
            )

    def _is_smooth(self, problem: Problem) -> bool:
        return not may_have_kinks(problem.objective._routines, problem._space.dimension)

    def _recipe(self, problem: Problem) -> Recipe:
        if not self._is_smooth(problem):
            return Recipe(self._rule, solvers=proximal)
        return recipe if (recipe := super()._recipe(problem)) is FROZEN else Recipe(self._plain)

    def _routine(self, name: str, problem: Problem, objective: Smooth, lanes: Lanes) -> Routine | None:
        kinks = kinks_of(problem.objective._routines, lanes.layout.d)
        if name == "proximal":
            return proximal_step(problem, kinks.kinked, lanes) if kinks else projection_step(problem, lanes)
        if name != "smooth_grad":
            return super()._routine(name, problem, objective, lanes)
        if kinks:
            smooth: Any = kinks.smooth
            objective = objective._replace(data=smooth) if isinstance(objective, Sample) else smooth
        return objective.gradient(lanes.layout)


@cache
def _implicit_euler(terms: int) -> Scheme:
    """Each round of fixed-point iteration gets one more power of the step right."""
    rounds = "u = primal(theta - step*grad(u))\n" * min(terms, 6)
    return Scheme(f"u = w\n{rounds}theta = theta - step*grad(u)", name="proximal_point")


def _rule_of(tableau: Tableau, coordinates: str) -> str:
    if len(tableau.b) == 1:
        return EULER[coordinates]
    state, lines = "theta" if coordinates == "dual" else "w", list[str]()
    for stage, row in enumerate([*tableau.a, tableau.b], start=1):
        slopes = " + ".join(
            f"{weight!r}*g{j}".removeprefix("1.0*") for j, weight in enumerate(row.tolist(), 1) if weight
        )
        moved = f"{state} - step*{f'({slopes})' if ' ' in slopes else slopes}".replace("+ -", "- ")
        if stage > len(tableau.b):
            return "\n".join([*lines, f"{state} = {moved}"])
        lines += [f"u{stage} = {f'primal({moved})' if coordinates == 'dual' else moved}"] * bool(slopes)
        point = f"u{stage}" if slopes else "w"
        lines.append(f"g{stage} = {f'grad({point})' if coordinates == 'dual' else f'solve({point}, grad({point}))'}")
    raise AssertionError


def _read_tableau(given: Any) -> Tableau:
    if isinstance(given, str):
        if given.lower() not in TABLEAUX:
            raise ValueError(f"There is no tableau {given!r}. Choose from {', '.join(TABLEAUX)}, or give (A, b).")
        given = TABLEAUX[given.lower()]
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError("A tableau is a name or a pair (A, b).")
    a, b = read_only(as_floats(given[0], "A")), read_only(as_floats(given[1], "b").ravel())
    if a.shape != b.shape * 2 or not np.isfinite(a).all():
        raise ValueError(f"A must be a finite square matrix with a row for each of b's {b.size} weights.")
    if np.triu(a).any():
        raise ValueError(
            "A must be strictly lower triangular: tableaux are explicit. For implicit Euler, use 'proximal_point'."
        )
    if not abs(b.sum() - 1) <= 1e-12:
        raise ValueError(f"The weights b must sum to 1, not {b.sum():.15g}, or the scheme would follow another flow.")
    return Tableau(a, b)
