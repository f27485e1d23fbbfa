"""The exact derivative of a rule's step at a minimizer, with the rule's memory at rest.

The graph's derivative (`tangent.py`) cannot serve here. It takes one branch at a kink, where a rule must be refused.
It takes differences of a projection, which straddle the face once the step size is small. And it needs a real problem,
while a large one is judged on a quadratic model for each eigenvalue.

Values come from `FixedPoint`. Changes of them are arrays (..., directions, coordinates), or None where nothing moves.
NaN marks a continuous function that has no derivative, which a factor of 0 removes: that is how Adam's
m/(sqrt(v) + eps) has one at 0.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import sympy as sp

from flowopt.arrays import generic_weights
from flowopt.dynamics.typed import columns_of, rows_of
from flowopt.studies.orbits.fixed_point import FixedPoint, LineValues
from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import ACROSS_ELEMENTS, Map, axis_of
from flowopt.symbolic.reading.elementwise import COMPLEX_PARTS, spelled_out
from flowopt.symbolic.rules.maps import THETA, Dual, Grad, Primal, Solve, Value, W
from flowopt.symbolic.rules.printing import as_text


@dataclass
class Quadratic:
    """A problem near its minimizer, as transposed matrices (..., m, m). For `free` and `normals`, see `KKT`."""

    hessian: np.ndarray
    metric: np.ndarray
    free: np.ndarray
    normals: np.ndarray
    has_equalities: bool = False
    # The Hessian of a curved face.
    face_hessian: np.ndarray | None = None
    # Unless it is the problem itself, it stands for any of its directions, and so takes no rule that tells them apart.
    is_whole: bool = False

    @cached_property
    def solve(self) -> np.ndarray:
        return _inverse(self.metric, self.free | True, self.normals[: len(self.normals) * self.has_equalities])

    @cached_property
    def reduced_inverse(self) -> np.ndarray:
        return _inverse(self.metric, self.free, self.normals)

    def mirror(self, multiplier: float) -> np.ndarray:
        """The derivative of a projection that meets the curved face with this multiplier."""
        if self.face_hessian is None:
            return self.reduced_inverse
        return _inverse(self.metric + multiplier * self.face_hessian, self.free, self.normals)


def _inverse(matrix: np.ndarray, free: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """In the free coordinates, and orthogonal to the normals."""
    is_kept = np.outer(free, free)
    whole = np.linalg.inv(np.where(is_kept, matrix, np.eye(len(free)))) * is_kept
    images = normals @ whole
    inverse = whole - images.mT @ np.linalg.pinv(images @ normals.T, hermitian=True) @ images
    # Long steps would magnify what rounding leaves of a direction that is held.
    return np.where(np.abs(inverse) < 1e-14 * np.abs(whole), 0, inverse)


def jacobian(fixed: FixedPoint, model: Quadratic, lines: list[LineValues]) -> np.ndarray:
    """Of the step whose `lines` have been run, by theta or the point and then the declared states, transposed."""
    rule, m = fixed.rule, len(model.free)
    start = np.eye(m + rows_of(rule, m))
    w = (start[:, :m] if rule.is_dual else start[:, :m] @ model.metric) @ model.reduced_inverse
    columns = columns_of(rule, m)
    moving = {line.target: start[:, m:][:, columns[line.target.name]].reshape(len(start), -1) for line in rule.states}
    lasting = {W, THETA, *moving}
    for (target, formula, _), values in zip(rule.lines, lines, strict=True):
        changes = _Changes(fixed, model, values, moving | {W: w, THETA: w @ model.metric})
        change = changes(formula)
        if target in lasting:
            change = _sum([change, 0 * w[..., : m if axis_of(target) else 1]])
        if target == THETA:
            w = changes.mirrored(formula, change)
        elif target == W:
            # The metric of the projection moves with the point.
            offset = values(formula) - fixed.w
            force = _sum([change @ model.metric, changes.third_order(Dual, [offset], w)])
            w = force @ model.mirror(fixed.multiplier(fixed.metric(offset))) if fixed.kkt.is_constrained else change
        else:
            moving[target] = change
    parts = [w @ model.metric if rule.is_dual else w, *(moving[line.target] for line in rule.states)]
    return np.concatenate([np.broadcast_to(part, (*w.shape[:-1], part.shape[-1])) for part in parts], axis=-1)


def _sum(terms: list[Any]) -> Any:
    terms = [term for term in terms if term is not None]
    return reduce(np.add, terms) if terms else None


class _Changes:
    """Forward differentiation of the formulas of one line."""

    def __init__(self, fixed: FixedPoint, model: Quadratic, values: LineValues, moving: dict[sp.Symbol, Any]) -> None:
        self._fixed, self._model, self._values, self._known = fixed, model, values, dict[sp.Basic, Any](moving)

    def __call__(self, node: sp.Expr) -> Any:
        if node not in self._known:
            self._known[node] = None if node.is_Atom else self._change(node)
        return self._known[node]

    def mirrored(self, theta: sp.Expr, change: np.ndarray) -> np.ndarray:
        push = self._values(theta) - self._fixed.theta
        return self._vector(change) @ self._model.mirror(self._fixed.multiplier(push))

    def third_order(self, head: type, vectors: list[np.ndarray], motion: Any) -> Any:
        """The change of the product of Hess F or of H with a vector, when the point alone moves."""
        if motion is None or not all(vector.any() for vector in vectors):
            return None
        third = self._fixed.third(head, *vectors)
        if self._model.is_whole:
            return motion @ np.array([*map(third, np.eye(len(self._fixed.w)))])
        return np.nan * motion if third(generic_weights(len(self._fixed.w))).any() else None

    def _change(self, node: sp.Expr) -> Any:
        if type(node).__name__ in COMPLEX_PARTS:
            return self(spelled_out(node))
        if isinstance(node, sp.Piecewise):
            return self._branches(node)
        changes = [*map(self, node.args)]
        if all(change is None for change in changes):
            return None
        if isinstance(node, ACROSS_ELEMENTS):
            return self._across(changes, partial(self._values.change, node))
        if isinstance(node, Map):
            return self._map(node, *changes)
        if isinstance(node, sp.sign | sp.floor):
            return self._require_apart(node, node.args[0], self._values(node) if isinstance(node, sp.floor) else 0)
        if isinstance(node, sp.Abs | sp.Max | sp.Min):
            if isinstance(node, sp.Abs):
                node, changes = sp.Max(node.args[0], -node.args[0], evaluate=False), [changes[0], -changes[0]]
            wins = [self._values(part) == self._values(node) for part in node.args]
            return _sum([*map(self._times, [np.where(sum(wins) > 1, np.nan, own) for own in wins], changes)])
        slopes = (
            (1.0 if node.is_Add else reduce(np.multiply, map(self._values, calculus.slope(node, k))), change)
            for k, change in enumerate(changes)
            if change is not None
        )
        return _sum([self._times(*pair) for pair in slopes])

    def _times(self, factor: Any, change: Any) -> Any:
        if change is None:
            return None
        if not self._model.is_whole:
            factor = np.ravel(factor)
            factor = factor[self._fixed.coupled] if len(factor) == len(self._fixed.w) else factor
            is_even = np.allclose(factor, factor[0], rtol=1e-11, atol=0) or (
                np.isfinite(factor).all() and not change.any()
            )
            factor = factor[np.abs(factor).argmax()] if is_even else np.nan
        return np.where(factor == 0, 0.0, factor * change)

    def _vector(self, change: np.ndarray) -> np.ndarray:
        return np.broadcast_to(change, (*change.shape[:-1], len(self._model.free)))

    def _across(self, changes: list[Any], derivative: Callable[[list[Any]], np.ndarray]) -> np.ndarray:
        """What mixes the coordinates has no derivative within one mode."""
        if self._model.is_whole:
            return derivative(changes)
        moves = (change.any(axis=-1, keepdims=True) for change in changes if change is not None)
        return np.where(reduce(np.logical_or, moves), np.nan, 0.0)

    def _map(self, node: Any, motion: Any, *changes: Any) -> Any:
        model, fixed = self._model, self._fixed
        if isinstance(node, Primal):
            return self.mirrored(node.args[0], motion)
        if isinstance(node, Value):
            return self._across([self._times(fixed.gradient, motion)], lambda u: u[0].sum(axis=-1, keepdims=True))
        vectors = [*map(self._values, node.args[1:])]
        if isinstance(node, Solve):
            force = _sum([changes[0], self.third_order(Dual, [-self._values(node)], motion)])
            return None if force is None else self._vector(force) @ model.solve
        terms = [self.third_order(type(node), vectors, motion)] if vectors else []
        if len(vectors) > 1:
            terms += [
                self.third_order(type(node), vectors[:k] + vectors[k + 1 :], own) for k, own in enumerate(changes)
            ]
        elif (change := changes[0] if vectors else motion) is not None:
            terms.append(self._vector(change) @ (model.hessian if isinstance(node, Grad) else model.metric))
        return _sum(terms)

    def _branches(self, node: sp.Piecewise) -> Any:
        terms, is_open = [], np.array(True)
        for piece, condition in node.args:
            for relation in condition.atoms(sp.Rel):
                self._require_apart(relation, relation.lhs - relation.rhs)
            is_met = np.asarray(self._values(condition), bool)
            terms.append(self._times(1.0 * (is_open & is_met), self(piece)))
            is_open = is_open & ~is_met
        return _sum(terms)

    def _require_apart(self, node: sp.Basic, test: sp.Expr, jump: Any = 0) -> None:
        if self(test) is not None and np.any(self._values(test) == jump):
            raise self._fixed.no_derivative(f"{as_text(node)} jumps there")
