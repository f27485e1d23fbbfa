"""A rule whose point is held at a minimizer, and the values at which its memory comes to rest there."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import sympy as sp

from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.typed import columns_of, rows_of
from flowopt.kernels.blocks import Layout
from flowopt.model.potential import Potential
from flowopt.model.structure import Structure, values_of
from flowopt.solvers.convex import Curvature
from flowopt.studies.orbits.autonomous import LATE
from flowopt.studies.orbits.clocks import clocks_of, late_clocks, restless
from flowopt.studies.orbits.kkt import KKT, at_point
from flowopt.studies.orbits.spectrum import ReducedMetric
from flowopt.symbolic.arrays import ACROSS_ELEMENTS, Operation, Vector, axis_of
from flowopt.symbolic.calculus import directional
from flowopt.symbolic.evaluate import Evaluator, evaluate
from flowopt.symbolic.formula import DIMENSION, Values
from flowopt.symbolic.rules.maps import STEP, THETA, Dual, Grad, K, Primal, Solve, T, Value, W
from flowopt.symbolic.rules.printing import as_text

_ROUNDS, _DEPTH = 40, 6
_MAPS = (Grad, Dual, Solve, Primal, Value)


class FixedPoint:
    """At `w`, which is the minimizer or just inside its edge. The gradient is taken without the KKT residual."""

    def __init__(self, scheme: Scheme, kkt: KKT, w: np.ndarray, curvature: Curvature) -> None:
        problem, geometry = kkt.problem, kkt.problem.geometry
        self.name, self.rule, self.kkt, self.w = scheme.name, scheme._rule, kkt, w
        normal = kkt.gradient - kkt.lagrangian_gradient
        is_noise = np.abs(normal).max() <= (1e-9 + 10 * kkt.error) * kkt.unit
        self.gradient = normal * (not is_noise) + np.where(kkt.free, 0, kkt.lagrangian_gradient)
        rows = kkt.normals[: len(kkt.normals) * (kkt.region.rows is not None)]
        self._equalities = ReducedMetric(curvature, w, np.ones(len(w), bool), rows)
        self.metric = self._equalities.product
        self.theta: Any = at_point(geometry._routines.gradient, w)() if isinstance(geometry, Potential) else 0 * w
        # Coordinates that are held, and that only the objective ties to the others, cannot sway those.
        is_apart = curvature.separable and not (len(kkt.normals) or self.rule.formulas.has(*ACROSS_ELEMENTS, Value))
        self.coupled = kkt.free | (not (is_apart and kkt.free.any()))
        self._given = {DIMENSION: len(w), **scheme._values_for(problem, len(w)), W: w, THETA: self.theta}
        self._clocks, self._late_clocks, self._is_watched = clocks_of(self.rule), late_clocks(scheme), False

    def settled(self, step: float, nudge: float = 0.0) -> list[LineValues]:
        """The lines of a step from rest. A `nudge` is added to the first values, and lets memory drift for long."""
        rule, d = self.rule, len(self.w)
        columns = {line.target: own for line, own in zip(rule.states, columns_of(rule, d).values(), strict=True)}
        known, first = self._given | {STEP: step, K: 1, T: 0}, np.empty(rows_of(rule, d))
        for target, formula, _ in rule.states:
            first[columns[target]] = LineValues(self, known)(formula) + nudge
            known[target] = first[columns[target]]
        known |= {K: LATE, T: LATE}
        for clock, end in self._late_clocks(step).items():
            first[columns[clock]] = end
        for counter, rise in self._clocks.counters.items():
            first[columns[counter]] += LATE * evaluate(rise, known | {STEP: 1})

        def run(memory: np.ndarray) -> tuple[np.ndarray, list[LineValues]]:
            now, lines = known | {state: memory[own] for state, own in columns.items()}, []
            for target, formula, _ in rule.lines:
                lines.append(LineValues(self, now.copy()))
                if not np.isfinite(value := lines[-1](formula)).all():
                    raise self.no_derivative(f"{as_text(formula)} has no value there")
                if target not in (W, THETA):
                    now[target] = value + np.zeros(d if axis_of(target) == DIMENSION else ())
            return np.hstack([[], *(now[state] for state in columns)]), lines

        def refuse(states: Collection[sp.Symbol], is_moving: np.ndarray) -> None:
            for state, own in columns.items():
                if state in states and is_moving[own].any():
                    raise restless(self.name, state)

        if not (nudge or self._is_watched):
            # Extrapolation would take the middle of a cycle for its end.
            self._is_watched = True
            refuse(columns, _cycling(lambda x: run(x)[0], first))
        memory = _limit(lambda x: run(x)[0], first, len(columns) + _DEPTH)
        if memory is None:
            raise self.no_rest()
        after, lines = run(memory)
        if self._clocks.tested and nudge:
            # Memory that drifts may yet come to a jump.
            refuse(self._clocks.tested, np.abs(after - memory) > 1e-9 * np.maximum(np.abs(first), np.abs(after)))
        return run(memory + 1e3 * (after - memory))[1] if nudge else lines

    def require_fixed(self, lines: list[LineValues]) -> None:
        """Raise unless the point would stay without being held, and the maps are taken there."""
        for (target, formula, _), values in zip(self.rule.lines, lines, strict=True):
            for node in [*formula.atoms(*_MAPS), *{THETA: [Primal(formula)], W: [formula]}.get(target, [])]:
                is_projected = target == W and node is formula
                x = values(node if is_projected else node.args[0])
                centre = self.theta if isinstance(node, Primal) and not is_projected else self.w
                if (np.abs(offset := x - centre) <= 1e-13 * np.abs(centre)).all():
                    continue
                if centre is self.w and not is_projected:
                    cause = f"takes {as_text(node)} at another point"
                elif not self._is_absorbed(self.metric(offset) if is_projected else offset):
                    cause = "moves away from it"
                else:
                    continue
                raise ValueError(
                    f"{self.name} has no critical step at this minimizer: with its memory at rest, a step {cause}. "
                    "To see where its orbits end, use bifurcation."
                )

    def _is_absorbed(self, push: np.ndarray) -> bool:
        """Whether the constraints that hold the minimizer take up a change of theta."""
        kkt = self.kkt
        multipliers, _, rank, _ = np.linalg.lstsq(kkt.normals[:, kkt.free].T, push[kkt.free])
        left = push - multipliers @ kkt.normals
        slack = 1e-7 * np.abs(push).max() + 1e-12 * (np.abs(self.theta) + np.abs(self.theta[kkt.free]).max(initial=0))
        # At a vertex the multipliers are not unique, and only the push as a whole can be judged.
        is_pressed = (left * np.sign(kkt.lagrangian_gradient) <= slack)[~kkt.free] if rank == len(kkt.normals) else True
        is_downhill = push @ self.gradient <= slack @ np.abs(self.gradient)
        return bool((np.abs(left) <= slack)[kkt.free].all() and np.all(is_pressed) and is_downhill)

    def multiplier(self, push: np.ndarray) -> float:
        """Of the curved face, when it takes up a change of theta."""
        normal = self.kkt.normals[0] * self.kkt.free if self.kkt.is_on_curved_face else None
        return 0.0 if normal is None else float(push @ normal / (normal @ normal))

    def solve(self, v: np.ndarray) -> np.ndarray:
        whole, within = map(self._equalities.solve, (v, self._equalities.reduce(v)))
        return np.where(np.abs(within) <= 1e-11 * np.abs(whole), 0, within)

    def third(self, head: type, *vectors: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The derivative of the product of Hess F or H with one vector, as a function of the direction."""
        problem, owner = self.kkt.problem, "objective" if head is Grad else "geometry"
        kernels = getattr(Structure.of(problem, len(self.w)), owner)
        if kernels is None or len(vectors) > 1:
            raise ValueError(
                f"The critical step of {self.name} needs a higher derivative of the {owner} than is known."
            )
        routine = kernels.derivative(2).bind(values_of(problem)[owner], Layout(len(self.w)))

        def along(direction: np.ndarray) -> np.ndarray:
            routine(1, out := np.empty(len(self.w)), *(np.array(x) for x in (self.w, *vectors, direction)))
            return out

        return along

    def no_derivative(self, cause: str) -> ValueError:
        return ValueError(
            f"A step of {self.name} has no derivative at the minimizer: {cause}. So no eigenvalue decides its "
            "stability. Smooth the rule, as in g/(norm(g) + eps), or measure its threshold with bifurcation."
        )

    def no_rest(self) -> ValueError:
        return ValueError(
            f"{self.name} has no critical step: its memory of earlier steps does not fade, and changes the steps near "
            "the minimizer. So stability depends on the way there. Use bifurcation from your start."
        )


def _cycling(advance: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """Which entries an iteration takes round a short cycle."""
    path = [x]
    while len(path) < 3 * _DEPTH and not np.array_equal(x := advance(x), path[-1]):
        path.append(x)
    if len(path) < 3 * _DEPTH:
        return np.zeros(len(x), bool)
    late = np.array(path[_DEPTH:])
    repeats = np.any([(late[p:] == late[:-p]).all(axis=0) for p in range(2, _DEPTH + 1)], axis=0)
    return np.asarray(repeats & (np.ptp(late, axis=0) > 1e-9 * np.abs(path).max(axis=0)))


def _limit(advance: Callable[[np.ndarray], np.ndarray], x: np.ndarray, depth: int) -> np.ndarray | None:
    """Where an iteration stops, or only drifts evenly, by reduced-rank extrapolation. None if it does neither."""
    size = np.abs(x)
    for _ in range(_ROUNDS):
        path = [x, advance(x)]
        if np.array_equal(x, path[1]):
            return x
        while len(path) < depth + 2:
            path.append(advance(path[-1]))
        size = np.maximum(size, np.abs(path).max(axis=0))
        moves = np.diff(path, axis=0)[1:] / np.where(size, size, 1)
        bends = np.diff(moves, axis=0)
        if not (bends := np.where(np.abs(bends) > 4e-15, bends, 0)).any():
            return path[-1]
        x = path[1] - np.linalg.lstsq(bends.T, moves[0], rcond=1e-10)[0] @ np.diff(path, axis=0)[1:-1]
        x[np.abs(x) < 1e-8 * size] = 0
    return None


class LineValues(Evaluator):
    """Those of the formulas in one line. The maps answer as they do at the minimizer."""

    def __init__(self, fixed: FixedPoint, values: Values) -> None:
        super().__init__(values)
        self._fixed = fixed

    def change(self, node: sp.Expr, changes: list[Any]) -> np.ndarray:
        """Of a contraction or an operation, from the changes (directions, any) of its arguments, or None."""
        if not isinstance(node, Operation):
            return self._contract(node, changes[node.args.index(node.operand)], self._values.get(node.args[0]))
        values, operands, rates = dict(self._values), [], {}
        for k, (operand, axis) in enumerate(zip(node.operands, node.operand_axes, strict=True)):
            operands.append(x := Vector(f"<operand {k}>", axis))
            values[x] = self._whole(self._walk(operand), axis)
            if changes[k] is not None:
                rates[x] = rate = Vector(f"<change {k}>", axis)
                values[rate] = self._whole(changes[k], axis)
        change = evaluate(directional(node.func(*operands, *node.settings), rates), values)
        return change.reshape(len(change), -1)

    def _branch(self, node: sp.Basic) -> np.ndarray:
        if not isinstance(node, _MAPS):
            return super()._branch(node)
        fixed = self._fixed
        if isinstance(node, Value):
            return at_point(fixed.kkt.problem.objective._routines.value, fixed.w)()[:1]
        if not (vectors := [self(part) + 0 * fixed.w for part in node.args[1:]]):
            return {Primal: fixed.w, Grad: fixed.gradient, Dual: fixed.theta}[type(node)]
        if not all(vector.any() for vector in vectors):
            return 0 * fixed.w
        if len(vectors) > 1:
            return fixed.third(type(node), *vectors[:-1])(vectors[-1])
        return {Grad: fixed.kkt.hessian, Dual: fixed.metric, Solve: fixed.solve}[type(node)](vectors[0])
