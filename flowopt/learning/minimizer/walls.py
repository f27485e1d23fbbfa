"""A constraint as terms that give way a little, so that no path needs a feasible start or an interior.

An inequality c >= 0 costs the least of (c - s)^2 / (2 give) - push log(s) over its slack s > 0. An
equality c = 0 costs c^2 / (2 give). Both become the constraint as `give` and `push` fall to 0.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from flowopt.learning.minimizer.hessian import Hessian
from flowopt.learning.minimizer.terms import Term


class Planes(NamedTuple):
    """matrix @ w = target"""

    matrix: Any
    target: np.ndarray
    give: np.ndarray

    def value(self, w: np.ndarray) -> float:
        return float(((self.matrix @ w - self.target) ** 2 / self.give).sum()) / 2

    def gradient(self, w: np.ndarray) -> np.ndarray:
        return (self.matrix @ w - self.target) / self.give @ self.matrix

    def hessian(self, w: np.ndarray) -> Hessian:
        return Hessian(np.zeros(len(w)), ((self.matrix, 1 / self.give),))


class Sides(NamedTuple):
    """sign * (w[coordinate] - bound) >= 0. Beyond its `length`, a side pulls more than it pushes."""

    coordinate: np.ndarray
    sign: np.ndarray
    bound: np.ndarray
    length: np.ndarray
    give: float
    push: float

    def value(self, w: np.ndarray) -> float:
        return self._contact(w).cost + self.push * float((self.sign / self.length) @ w[self.coordinate])

    def gradient(self, w: np.ndarray) -> np.ndarray:
        return np.bincount(self.coordinate, self.sign * (self.push / self.length - self._contact(w).force), len(w))

    def hessian(self, w: np.ndarray) -> Hessian:
        return Hessian(np.bincount(self.coordinate, self._contact(w).stiffness, len(w)))

    def _contact(self, w: np.ndarray) -> _Contact:
        return _Contact(self.sign * (w[self.coordinate] - self.bound), self.give * self.length**2, self.push)


class Ceiling(NamedTuple):
    """measure(w) <= bound"""

    measure: Term
    bound: float
    give: float
    push: float

    def value(self, w: np.ndarray) -> float:
        return self._contact(w).cost

    def gradient(self, w: np.ndarray) -> np.ndarray:
        return self._contact(w).force * self.measure.gradient(w)

    def hessian(self, w: np.ndarray) -> Hessian:
        contact, (diagonal, grams, others) = self._contact(w), self.measure.hessian(w)
        force = contact.force[0]
        return Hessian(
            force * diagonal,
            ((self.measure.gradient(w)[None], contact.stiffness), *((a, force * s) for a, s in grams)),
            (lambda u: force * sum(other(u) for other in others),) if others else (),
        )

    def _contact(self, w: np.ndarray) -> _Contact:
        return _Contact(np.array([self.bound - self.measure.value(w)]), self.give, self.push)


class _Contact:
    """The cost of inequalities that have this much room left, and its derivatives."""

    def __init__(self, room: np.ndarray, give: Any, push: float) -> None:
        larger = (abs(room) + np.sqrt(room**2 + 4 * give * push)) / 2
        self._slack = np.where(room > 0, larger, give * push / larger)
        self._give, self._push = give, push
        self.force = push / self._slack

    @property
    def cost(self) -> float:
        return float((self._give * self.force**2 / 2 - self._push * np.log(self._slack)).sum())

    @property
    def stiffness(self) -> np.ndarray:
        return 1 / (self._give + self._slack / self.force)
