"""The schemes: what each is called, its order, its coordinates, and which step it takes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from flowopt.arrays import read_array, read_only
from flowopt.dynamics.arguments import plain_spelling
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.dynamics.stepping.frozen import frozen_gradient_step
from flowopt.dynamics.stepping.implicit import proximal_step
from flowopt.dynamics.stepping.oracle import Oracle
from flowopt.dynamics.stepping.sparse import sparse_step
from flowopt.dynamics.stepping.tableau import Tableau, dual_step, primal_step
from flowopt.kernels.routine import Routine
from flowopt.model.metric import Metric
from flowopt.model.points import as_floats
from flowopt.model.problem import Problem
from flowopt.stored import Stored
from flowopt.symbolic.series.forests import order_of

_TABLEAUX = {
    "euler": ([[0]], [1]),
    "midpoint": ([[0, 0], [1 / 2, 0]], [0, 1]),
    "heun": ([[0, 0], [1, 0]], [1 / 2, 1 / 2]),
    "rk4": ([[0, 0, 0, 0], [1 / 2, 0, 0, 0], [0, 1 / 2, 0, 0], [0, 0, 1, 0]], [1 / 6, 1 / 3, 1 / 3, 1 / 6]),
}


class Scheme(ABC):
    """A rule for taking one step."""

    name: str
    # Gradients of the objective in one step. None if that varies.
    gradients: int | None = 1
    # Whether its step takes a stride above 1 when the problem does.
    in_lanes = True
    # Whether it projects the sum of all its gradients, so that projections do not feed back into its state.
    is_lazy = False
    # If its step is a Runge-Kutta step for the flow: the tableau, which may be implicit, and the coordinates.
    tableau: Tableau | None = None
    coordinates = "dual"

    @property
    def order(self) -> int | None:
        """The power of the step in its distance from a smooth flow. None if it follows another flow."""
        return None if self.tableau is None else order_of(*self.tableau)

    @abstractmethod
    def is_dual(self, problem: Problem) -> bool:
        """Whether its state is theta, and not the point."""

    @abstractmethod
    def require_defined(self, problem: Problem) -> None:
        """Raise, with the reason, if it is not defined for this problem."""

    @abstractmethod
    def bind(self, problem: Problem, oracle: Oracle, lanes: Lanes) -> Routine:
        """The driver's `advance`, which sees the objective, or a sample of its rows, through `oracle`."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class RungeKutta(Stored, Scheme):
    """An explicit Runge-Kutta method for the flow, in primal or in dual coordinates.

    Parameters
    ----------
    tableau : "euler", "midpoint", "heun", "rk4" or (A, b)
        A is strictly lower triangular, of shape (s, s), and b has shape (s,) and the sum 1.
    coordinates : "dual" or "primal"
        Euler's method is mirror descent in the first, and natural gradient descent in the second.
    name : str, optional
    """

    tableau: Tableau
    # Whether it is the same as projected or not, and so defined under inequalities, whatever its stages.
    _projects_stages = False

    def __init__(self, tableau: Any = "euler", coordinates: str = "dual", *, name: str | None = None) -> None:
        if coordinates not in ("dual", "primal"):
            raise ValueError(f"coordinates must be 'dual' or 'primal', not {coordinates!r}.")
        self.tableau = _read_tableau(tableau)
        self.coordinates = coordinates
        self.gradients = len(self.tableau.b)
        self.name = name or f"{tableau.lower() if isinstance(tableau, str) else 'runge_kutta'}_{coordinates}"

    def is_dual(self, problem: Problem) -> bool:
        return self.coordinates == "dual" and not isinstance(problem.geometry, Metric)

    def require_defined(self, problem: Problem) -> None:
        is_frozen = self.coordinates == "dual" and isinstance(problem.geometry, Metric)
        if is_frozen and (self.gradients != 1 or problem.space.has_inequalities):
            raise ValueError(
                f"{self.name} needs dual coordinates here, and a Metric has none. "
                "Use a Potential, or a scheme in primal coordinates such as natural_gradient."
            )
        if problem.space.has_inequalities and self.gradients != 1 and not self._projects_stages:
            raise ValueError(
                f"{self.name} is not defined under inequalities: its stages need a smooth field, and the flow's "
                "jumps at a face. Use mirror_descent, natural_gradient, mirror_prox or proximal_point."
            )

    def bind(self, problem: Problem, oracle: Oracle, lanes: Lanes) -> Routine:
        if self.gradients == 1 and (step := sparse_step(problem, oracle, lanes, is_dual=self.is_dual(problem))):
            return step
        if self.is_dual(problem):
            return dual_step(self.tableau, problem.space, oracle.gradient(), lanes)
        if self.coordinates == "dual":
            return frozen_gradient_step(problem, oracle.gradient(), lanes)
        return primal_step(self.tableau, problem.space, oracle.gradient(), lanes)


class _MirrorProx(RungeKutta):
    _projects_stages = True

    def __init__(self) -> None:
        super().__init__(([[0, 0], [1, 0]], [0, 1]), name="mirror_prox")


class _DualAveraging(RungeKutta):
    is_lazy = True

    def __init__(self) -> None:
        super().__init__(name="dual_averaging")

    def bind(self, problem: Problem, oracle: Oracle, lanes: Lanes) -> Routine:
        # Equalities make no difference between the two, and MD's theta does not drift along their normals.
        if not problem.space.has_inequalities:
            return super().bind(problem, oracle, lanes)
        return dual_step(self.tableau, problem.space, oracle.gradient(), lanes, lazy=True)


class _ProximalPoint(Stored, Scheme):
    name, gradients, in_lanes = "proximal_point", None, False
    tableau = Tableau(np.ones((1, 1)), np.ones(1))

    def is_dual(self, problem: Problem) -> bool:
        return True

    def require_defined(self, problem: Problem) -> None:
        if isinstance(problem.geometry, Metric):
            raise ValueError(
                f"{self.name} needs a divergence, and a Metric has none. Use a Potential, or natural_gradient."
            )

    def bind(self, problem: Problem, oracle: Oracle, lanes: Lanes) -> Routine:
        return proximal_step(problem, oracle, lanes)


def _read_tableau(given: Any) -> Tableau:
    if isinstance(given, str):
        if given.lower() not in _TABLEAUX:
            raise ValueError(f"There is no tableau {given!r}. Choose from {', '.join(_TABLEAUX)}, or give (A, b).")
        given = _TABLEAUX[given.lower()]
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError("A tableau is a name or a pair (A, b).")
    a, b = as_floats(given[0], "A"), as_floats(given[1], "b").ravel()
    if a.shape != b.shape * 2 or not np.isfinite(a).all():
        raise ValueError(f"A must be a finite square matrix with a row for each of b's {b.size} weights.")
    if np.triu(a).any():
        raise ValueError(
            "A must be strictly lower triangular: tableaux are explicit. For implicit Euler, use 'proximal_point'."
        )
    rounding = read_array(given[1], "b").rounding
    if not abs(b.sum() - 1) <= 1e-12 + rounding:
        raise ValueError(f"The weights b must sum to 1, not {b.sum():.15g}, or the scheme would follow another flow.")
    return Tableau(read_only(a), read_only(b / b.sum() if rounding else b))


NAMED: dict[str, Scheme] = {
    scheme.name: scheme
    for scheme in (
        RungeKutta("euler", "dual", name="mirror_descent"),
        RungeKutta("euler", "primal", name="natural_gradient"),
        _MirrorProx(),
        _ProximalPoint(),
        _DualAveraging(),
        *(RungeKutta(tableau, coordinates) for tableau in _TABLEAUX for coordinates in ("dual", "primal")),
    )
}


def as_scheme(given: Any) -> Scheme:
    if isinstance(given, Scheme):
        return given
    name = plain_spelling(given)
    if name not in NAMED:
        raise ValueError(f"There is no scheme {given!r}. Choose from {', '.join(NAMED)}, or give a scheme object.")
    return NAMED[name]


def as_schemes(given: Any) -> list[Scheme]:
    """One scheme or several."""
    schemes = [as_scheme(one) for one in (given if np.iterable(given) and not isinstance(given, str) else [given])]
    if not schemes:
        raise ValueError("schemes is empty. Give at least one, such as 'mirror_descent'.")
    return schemes
