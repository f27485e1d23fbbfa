"""The modified equation of a typed rule, from the start that its memory calls for.

Memory that starts away from its rest moves the point by O(step) before it has faded. So the iterates settle on another
solution than the one through w0. To find it, run the rule until its memory has faded, and follow the equation back to
t = 0. That is well conditioned only for tiny steps, so the shift is fitted there as a polynomial in the step.
"""

from __future__ import annotations

import numpy as np
from numpy.polynomial import polynomial

from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.flow import flow_options, states_of
from flowopt.dynamics.integrators.segment import THRIFTY, Request
from flowopt.dynamics.integrators.solve import solve
from flowopt.dynamics.rule_flow import RuleFlow
from flowopt.dynamics.run import run_quietly
from flowopt.dynamics.scheme import Scheme
from flowopt.dynamics.status import DONE
from flowopt.dynamics.typed import columns_of
from flowopt.model.points import Points
from flowopt.model.problem import Problem
from flowopt.symbolic.rules.maps import STEP

# What is left of the memory when it counts as faded, and the most steps to wait for that.
_FADED, _LONGEST_WAIT = 1e-14, 10**6
# A run is short enough to be followed back if it bends by less than this share of its length.
_BEND = 0.05
_OPTIONS = flow_options(rtol=1e-14, default_atol=1e-16)._replace(method=THRIFTY)


def transient_steps(scheme: Scheme, power: int) -> int:
    """How many steps a rule's memory takes to fade, up to this power of the step, or 0 if it has none."""
    expansion = scheme._expansion()
    fading = expansion.memory.steps_to(_FADED, scheme._values)
    # Each pass of an error through all the states multiplies it by the step.
    return (2 + (power + 1) * len(scheme._rule.states) + expansion.warm_up + fading) * expansion.has_memory


class ModifiedRule(RuleFlow):
    def __init__(self, problem: Problem, scheme: Scheme, terms: int, step: float) -> None:
        derived, is_singular = scheme.dynamics(terms), scheme._expansion().is_singular(terms)
        # The run finds the first values that could not be derived.
        unset = [name for name, value in derived.params.items() if value is None and not is_singular]
        self._derived = derived.with_params(**dict.fromkeys(unset, 0)) if {*unset} - {STEP.name} else derived
        super().__init__(problem, _at_step(self._derived, step))
        self._scheme, self._terms, self._step = scheme, terms, step
        if is_singular and terms:
            raise ValueError(
                f"The modified equation of {scheme.name} is singular at t = 0, where its first steps are not short "
                "beside t, so no solution of it can be matched to a start. Use terms=0."
            )
        self._wait = transient_steps(scheme, terms)
        self._is_shifted = self._wait > 0 and not is_singular and step > 0
        if self._is_shifted and self._wait > _LONGEST_WAIT:
            raise ValueError(
                f"The memory of {scheme.name} takes {self._wait:,} steps to fade, and the limit is {_LONGEST_WAIT:,}. "
                "For the equation from w0 itself, pass scheme.dynamics(terms).with_params(step=...) to flow."
            )

    def initial_state(self, starts: Points) -> np.ndarray:
        states = super().initial_state(starts)
        if not (self._is_shifted and len(states)):
            return states
        # The last step is as good as 0, and the limit needs no other.
        ends = self._settled(starts, self._step * np.append(0.5 ** np.arange(40 if self._terms else 0), 1e-30))
        states[:, : ends.shape[-1]] = ends[-1]
        if not self._terms:
            return states
        moves = ends[:-1] - ends[-1]
        bends = np.abs(moves[:-1] - 2 * moves[1:]).max(axis=2)
        is_bent = ~(bends <= _BEND * np.abs(moves[:-1]).max(axis=2) + 1e-11 * np.abs(ends[-1]).max(axis=1))
        is_bent = is_bent[:, np.isfinite(moves[-1]).all(axis=1)].any(axis=1)
        largest = self._step * 0.5 ** int(np.argmin(is_bent | np.append(is_bent[1:], False)))

        degree = self._terms + 3
        nodes = np.sin(np.linspace(0, np.pi / 2, degree + 1)[1:]) ** 2
        settled = self._settled(starts, largest * nodes)
        shifts = np.array([self._followed_back(*pair) - states for pair in zip(settled, largest * nodes, strict=True)])
        weights = (self._step / largest) ** np.arange(1, self._terms + 1)
        weights = weights @ np.linalg.inv(polynomial.polyvander(nodes, degree)[:, 1:])[: self._terms]
        states[:, : ends.shape[-1]] += np.tensordot(weights, shifts, 1)[:, : ends.shape[-1]]
        return states

    def initial_points(self, starts: Points, states: np.ndarray) -> np.ndarray:
        if not self._is_shifted:
            return super().initial_points(starts, states)
        if len(points := self.points_at(states)) and not np.isfinite(points).all(axis=1).any():
            raise ValueError(
                f"The step {self._step:g} is too large for the modified equation of {self._scheme.name}, whose memory "
                f"takes {self._wait:,} steps to fade: its start would leave the domain. Take a smaller step."
            )
        return points

    def _settled(self, starts: Points, steps: np.ndarray) -> np.ndarray:
        """The point's state and the slow ones (steps, starts, any), once the memory has faded."""
        rows = Points(starts.rows, starts.coordinates, starts.name)
        run = run_quietly(self.problem, self._scheme, rows, steps[:, None], steps=self._wait, save="last")
        carriers, declared = np.split(states_of(run)[:, :, 0], [starts.d], axis=-1)
        columns = columns_of(self._scheme._recipe(self.problem).rule, starts.d)
        slow = [np.atleast_3d(declared[..., columns[name]]) for name in self.columns(starts.d)]
        return np.concatenate([carriers, *slow], axis=-1)

    def _followed_back(self, states: np.ndarray, step: float) -> np.ndarray:
        backward, time = RuleFlow(self.problem, _at_step(self._derived, step)), step * self._wait
        backward.direction = -1.0
        states = np.hstack([states, np.full((len(states), int(self.has_clock)), time)])
        segment = solve(backward, backward.points_at(states), states, Request(time), _OPTIONS)
        return np.where(segment.outcome[:, None] == DONE, segment.last_state, np.nan)


def _at_step(dynamics: Dynamics, step: float) -> Dynamics:
    return dynamics.with_params(step=step) if STEP.name in dynamics.params else dynamics
