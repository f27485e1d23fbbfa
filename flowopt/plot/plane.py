"""The two coordinates that a picture shows, and the way back from them to a point."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from flowopt.kernels.batch import apply
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.plot import sets

# Where the simplex's three corners are drawn.
CORNERS = np.array([[0, 0], [1, 0], [0.5, np.sqrt(0.75)]])
_MOST_SEARCHED = 12


@dataclass(frozen=True)
class Plane:
    """A linear picture of the states: the points w, or their mirror images theta.

    The state `origin + xy @ basis` is drawn at `xy = state @ matrix.T`.
    """

    problem: Problem
    is_dual: bool
    matrix: np.ndarray
    basis: np.ndarray
    origin: np.ndarray
    labels: tuple[str, str]
    # Two directions (2, d) in which the point w moves as xy does.
    tangents: np.ndarray
    # Whether the problem has more freedom than the plane shows, so that paths are only shadows on it.
    is_slice: bool = False
    is_triangle: bool = False

    @property
    def d(self) -> int:
        return len(self.origin)

    @property
    def is_unit_square(self) -> bool:
        """Whether it shows two players' chances of one of their two actions."""
        return not (self.is_dual or self.is_slice) and sets.simplex_sizes(self.problem) == [2, 2]

    def project(self, states: np.ndarray) -> np.ndarray:
        """Where states (..., d) are drawn: (..., 2)."""
        shown = self.matrix.any(axis=0)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(states[..., shown] @ self.matrix[:, shown].T)

    def states_of(self, w: np.ndarray) -> np.ndarray:
        return sets.mirror_images(self.problem, w) if self.is_dual else w

    def place(self, w: np.ndarray) -> np.ndarray:
        """Where points (..., d) are drawn: (..., 2)."""
        return self.project(self.states_of(w))

    def lift(self, xy: np.ndarray) -> np.ndarray:
        """The points (count, d) that are drawn at `xy` (count, 2). They are NaN where there is none."""
        states = self.origin + xy @ self.basis
        if not self.is_dual:
            return states
        if self.d == 2 or self.is_slice:
            return sets.preimages(self.problem, states)
        # With two free coordinates out of more, theta is known only up to the equalities' multipliers.
        problem = sets.relaxed(self.problem, self.d)
        return apply(problem._space.mirror, problem._layout(len(states) // 64, self.d), self.d, states)

    def in_domain(self, xy: np.ndarray) -> np.ndarray:
        return sets.in_domain(self.problem, self.lift(xy))

    def is_feasible(self, xy: np.ndarray) -> np.ndarray:
        """Whether what is drawn at `xy` (count, 2) is in the domain and meets the inequalities."""
        return sets.is_feasible(self.problem, self.lift(xy))


def is_planar(problem: Problem, d: int) -> bool:
    """Whether a plane can show everything."""
    return d == 2 or sets.freedom(problem, d) == 2


def choose_plane(problem: Problem, anchor: np.ndarray, coordinates: str = "primal", pair: Any = None) -> Plane:
    """The plane of a pair of coordinates. Any others that they do not settle are those of `anchor` (d,)."""
    d = len(anchor)
    is_dual = wants_dual(problem, coordinates)
    if d < 2:
        raise ValueError("This picture needs two variables or more. For one, use plot.history.")
    names = [problem._coordinates.label(i) for i in range(d)]
    if d == 3 and sets.is_simplex(problem) and pair is None and not is_dual:
        basis = np.linalg.inv(np.column_stack([CORNERS, np.ones(3)]))
        labels = f"{names[1]} + {names[2]}/2", f"{names[2]} √3/2"
        return Plane(problem, False, CORNERS.T, basis[:2], basis[2], labels, basis[:2], is_triangle=True)

    free = _free_directions(problem, d) if d > 2 and sets.freedom(problem, d) == 2 else None
    chosen = _best_pair(free) if pair is None else [read_coordinate(one, names) for one in _two(pair)]
    twins = problem._coordinates.twins(d)
    if chosen[0] in (chosen[1], twins[chosen[1]]):
        raise ValueError(f"pair must be two different coordinates, not {pair!r}.")
    picks = np.zeros((2, d))
    picks[[0, 1], chosen] = 1
    is_settled = free is not None and abs(np.linalg.det(free[:, chosen])) > 1e-9
    moves = np.maximum(picks, picks[:, twins])
    tangents = np.linalg.solve(free[:, chosen], free) if free is not None and is_settled else moves
    matrix, basis = (tangents, moves / moves.sum(axis=1, keepdims=True)) if is_dual else (picks, tangents)
    first, second = (_dual_label(row, names) if is_dual else names[row.argmax()] for row in matrix)
    plane = Plane(problem, is_dual, matrix, basis, np.zeros(d), (first, second), tangents, d > 2 and not is_settled)
    if plane.is_slice or (is_settled and not is_dual):
        state = plane.states_of(anchor)
        plane.origin[:] = state - plane.project(state) @ basis
    return plane


def wants_dual(problem: Problem, coordinates: str) -> bool:
    if coordinates not in ("primal", "dual"):
        raise ValueError(f"coordinates must be 'primal', 'dual' or, in a portrait, 'both', not {coordinates!r}.")
    if coordinates == "dual" and not isinstance(problem.geometry, Potential):
        raise ValueError("A Metric has no dual coordinates. Use coordinates='primal', or a Potential.")
    return coordinates == "dual"


def read_coordinate(given: Any, names: list[str]) -> int:
    """The position of a coordinate that is given by its name, its symbol or its index."""
    if isinstance(given, int | np.integer) and -len(names) <= given < len(names):
        return int(given) % len(names)
    name, spellings = str(given).replace(" ", ""), [name.replace(" ", "") for name in names]
    if name not in spellings:
        shown = ", ".join(names) if len(names) <= 8 else f"{names[0]} to {names[-1]}"
        raise ValueError(f"There is no coordinate {given!r}. Give an index, or a name: {shown}.")
    return spellings.index(name)


def _two(pair: Any) -> list[Any]:
    if np.shape(np.array(pair, object)) != (2,):
        raise ValueError(f"pair must be two coordinates, such as ('x', 'z') or (0, 2), not {pair!r}.")
    return list(pair)


def _free_directions(problem: Problem, d: int) -> np.ndarray:
    return np.asarray(np.linalg.svd(sets.equalities(problem, d)[0])[2][-2:])


def _best_pair(free: np.ndarray | None) -> list[int]:
    """The first two coordinates that settle the others well."""
    if free is None:
        return [0, 1]
    pairs = np.array(list(combinations(range(min(free.shape[1], _MOST_SEARCHED)), 2)))
    areas = np.abs(np.linalg.det(free.T[pairs]))
    return list(pairs[np.argmax(areas >= 0.2 * areas.max())])


def _dual_label(weights: np.ndarray, names: list[str]) -> str:
    terms = [
        f"{'−' if weight < 0 else '+'} {'' if np.isclose(abs(weight), 1) else f'{abs(weight):.3g} '}θ({name})"
        for weight, name in zip(weights, names, strict=True)
        if abs(weight) > 1e-9
    ]
    return " ".join(terms if len(terms) <= 3 else [*terms[:3], "…"]).removeprefix("+ ")
