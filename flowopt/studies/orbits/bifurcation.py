"""Where a scheme's orbits end up as its step grows: at a point, on a cycle, in chaos, or nowhere."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from flowopt.dynamics import status as statuses
from flowopt.dynamics.arguments import require_problem, whole_number
from flowopt.dynamics.flow import states_of
from flowopt.dynamics.names import as_scheme
from flowopt.dynamics.run import run_quietly
from flowopt.dynamics.trajectory import Trajectory
from flowopt.dynamics.typed import rows_of
from flowopt.memory import require_memory
from flowopt.model.points import as_floats
from flowopt.model.problem import Problem
from flowopt.stored import Stored
from flowopt.studies.orbits.autonomous import reads_k_or_t, require_autonomous
from flowopt.studies.orbits.cycles import Tails
from flowopt.studies.orbits.doublings import doublings
from flowopt.studies.orbits.lyapunov import exponents
from flowopt.studies.orbits.stepmap import TAIL, StepMap

_FEWEST_STEPS = 8


def bifurcation(problem: Problem, scheme: Any, w0: Any, step: Any, *, steps: int = 10_000) -> Bifurcation:
    """Run a scheme at many constant step sizes, and see what each orbit settles into.

    Parameters
    ----------
    problem : Problem
    scheme : str or scheme object
    w0 : array-like (d,)
        The start of every orbit. It should not be a minimizer, where the orbit would stay.
    step : array-like (n,)
        The step sizes, in any order.
    steps : int
        The length of each orbit.

    Examples
    --------
    >>> logistic = Problem("w*log(w) - w", "(w - 1)^2/2")
    >>> diagram = bifurcation(logistic, "natural_gradient", 0.5, [1.5, 2.2, 2.5])
    >>> diagram.period, diagram.doublings.round(4)
    (array([1, 2, 4]), array([2.    , 2.4495]))
    """
    start, scheme = require_problem(problem)._starts(w0), as_scheme(scheme)
    if len(start.rows) != 1:
        raise ValueError(f"w0 must be one point, not a batch of shape {start.batch}. Make a diagram for each.")
    sizes = np.array(as_floats(step, "step"), ndmin=1)
    if sizes.ndim != 1:
        raise ValueError(f"step must be a list of step sizes, but it has shape {sizes.shape}.")
    steps = whole_number(steps, "steps", least=_FEWEST_STEPS)
    if problem._space.has_inequalities and scheme._is_lazy:
        raise ValueError(
            f"Under inequalities a step of {scheme.name} depends on all earlier gradients and not on the "
            "point alone, so its orbits have no cycles to follow. Use mirror_descent."
        )
    scheme._require_defined(problem)
    scheme._require_deterministic("bifurcation")
    stepmap = StepMap.starting_at(problem, scheme, start)
    require_autonomous(stepmap.pruned_scheme, problem, start.d)
    what = f"The ends of {len(sizes):,} orbits in {start.d:,} coordinates"
    require_memory(
        5.0 * TAIL * len(sizes) * (start.d + rows_of(stepmap.recipe.rule, start.d)), what, "Give fewer step sizes."
    )
    lead = run_quietly(problem, stepmap.pruned_scheme, start, sizes[None], steps=steps - _kept(steps), save="last")
    return Bifurcation(stepmap, sizes, steps, lead)


def _kept(steps: int) -> int:
    return min(TAIL, steps // 2)


class Bifurcation(Stored):
    """The ends of a scheme's orbits, for n step sizes. Periods, exponents and doublings come on demand.

    Attributes
    ----------
    step : (n,)
    points : (n, 128, d)
        The last points of each orbit, or NaN if it broke down. An orbit of few steps has fewer.
    ok, status : (n,)
        As for a `Trajectory`.
    """

    def __init__(self, stepmap: StepMap, step: np.ndarray, steps: int, lead: Trajectory) -> None:
        self._stepmap = stepmap
        self._lead = states_of(lead).reshape(len(step), -1)
        self.problem, self.name, self.step, self.steps = lead.problem, lead.name, step, steps
        self.points, status = stepmap.trace(self._lead, step, _kept(steps), steps - _kept(steps), as_points=True)
        self.status = np.where(lead.ok, statuses.NAMES[status], lead.status).ravel()
        self.ok = np.ravel(lead.ok) & (status == statuses.DONE)

    @cached_property
    def period(self) -> np.ndarray:
        """The period (n,) of the cycle that each orbit tends to, up to 64. It is 0 for chaos, for a breakdown
        and where the orbit is too short to tell."""
        with np.errstate(all="ignore"):
            return self._tails.attractors.period

    @cached_property
    def lyapunov(self) -> np.ndarray:
        """The largest Lyapunov exponent (n,), per step: positive for chaos, and NaN after a breakdown."""
        with np.errstate(all="ignore"):
            return np.where(self.ok, exponents(self._tails, self.steps), np.nan)

    @cached_property
    def doublings(self) -> np.ndarray:
        """The step sizes at which the period doubles, to about eight digits however coarse `step` is.

        They run from the smallest step size that has a cycle to the largest, or to the onset of chaos.
        """
        with np.errstate(all="ignore"):
            return doublings(self._tails)

    def plot(self, ax: Any = None, *, coordinate: int | str = 0, lyapunov: bool | None = None) -> Any:
        """Draw one coordinate of the last points against the step size.

        The exponents go in a panel below if `lyapunov` is true, or if `ax` is a pair of axes. It returns the
        axes, or the pair.
        """
        from flowopt.plot.bifurcation import diagram
        from flowopt.plot.plane import read_coordinate

        labels = [self.problem._coordinates.label(i) for i in range(self.points.shape[-1])]
        index = read_coordinate(coordinate, labels)
        has_panel = np.size(ax) == 2 if lyapunov is None else lyapunov
        points, rates = self.points[..., index], self.lyapunov if has_panel else None
        return diagram(self.name, self.step, points, labels[index], self.doublings, rates, ax)

    def __repr__(self) -> str:
        lines = [
            f"Bifurcation({self.name} in {self.problem._coordinates}; {len(self.step):,} step sizes from "
            f"{self.step.min():.6g} to {self.step.max():.6g}, {self.steps:,} steps each)"
        ]
        if len(self.doublings):
            listed = ", ".join(f"{step:.6g}" for step in self.doublings[:6])
            lines.append(f"Periods double at {listed}{', ...' * (len(self.doublings) > 6)}")
        kinds = {f"period {p}": self.period == p for p in np.unique(self.period[self.period > 0])[:4]}
        kinds["a longer period"] = (self.period > 0) & ~np.any([*kinds.values()], axis=0)
        kinds["chaotic or unresolved"] = self.ok & (self.period == 0)
        kinds |= {name: self.status == name for name in statuses.NAMES[1:]}
        lines += [
            f"{kind}: {rows.sum():,}, the first at {self.step[rows].min():.6g}"
            for kind, rows in kinds.items()
            if rows.any()
        ]
        return "\n    ".join(lines)

    @cached_property
    def _tails(self) -> Tails:
        """The states that go with `points`. Unlike those, they do not underflow."""
        stepmap, lead = self._stepmap, self._lead
        if reads_k_or_t(stepmap.recipe.rule):
            # What was left of its terms in k and t is gone at once, so the orbits must settle again.
            lead = stepmap.after(lead, self.step, self.steps)
        return Tails(stepmap, self.step, np.ascontiguousarray(stepmap.trace(lead, self.step, _kept(self.steps))[0]))
