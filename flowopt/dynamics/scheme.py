"""Schemes: update rules that are typed as formulas."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import sympy as sp

from flowopt.dynamics.arguments import whole_number
from flowopt.dynamics.equations import Dynamics
from flowopt.dynamics.stepping.driver import Lanes
from flowopt.dynamics.stepping.step import Recipe
from flowopt.dynamics.typed import Typed
from flowopt.kernels.routine import Routine
from flowopt.model.problem import Problem
from flowopt.model.routines import Smooth
from flowopt.model.space import Space
from flowopt.symbolic.arrays import axis_of
from flowopt.symbolic.rules.limit import StepSeries
from flowopt.symbolic.rules.maps import STEP, Dual, Grad, W
from flowopt.symbolic.rules.multipliers import sees_multipliers
from flowopt.symbolic.rules.phases import Phase, phases_of
from flowopt.symbolic.rules.printing import as_text, lengths_of, series_as_text
from flowopt.symbolic.rules.step import NoLimit
from flowopt.symbolic.series.forests import Tableau

MAX_TERMS = 5


class Scheme(Typed):
    """An update rule, for any objective, geometry and constraint.

    Parameters
    ----------
    rule : str
        Lines of ``name = formula``, separated by line breaks or semicolons, which run in order. They may use the
        point `w`, its mirror image `theta`, `step`, its number `k` and time `t`, and the maps `grad`, `value`,
        `hess`, `dual`, `primal`, `solve`, `third` and `noise`. Setting `theta` or `w` moves the point.
    state : mapping, optional
        The names that last from step to step, with their first values: numbers, or formulas such as ``"grad(w)"``.
    params : mapping, optional
        Numbers and arrays by name. They are run-time arguments: see `with_params`.
    name : str, optional

    Examples
    --------
    >>> heavy_ball = Scheme("v = beta*v - step*grad(w); theta = theta + v", state={"v": 0}, params={"beta": 0.9})
    >>> print(heavy_ball.dynamics())
    theta' = -grad(w)/(1 - beta)
    """

    # If its step is a Runge-Kutta step for the gradient flow: the tableau, which may be implicit.
    _tableau: Tableau | None = None
    # Whether it projects the sum of all its gradients, so that projections do not feed back into its state.
    _is_lazy = False
    # Whether `compare` measures it against its own limit, and not the gradient flow.
    _has_own_limit = True

    def __init__(
        self,
        rule: str,
        *,
        state: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        name: str = "scheme",
    ) -> None:
        self._read(rule, state, params, name, is_flow=False)

    @property
    def order(self) -> int | None:
        """The power of the step in its distance from its limit, up to 3. None if it has no limit from its start."""
        self._require_values()
        try:
            return self._expansion().order()
        except ValueError:
            return None

    def dynamics(self, terms: int = 0) -> Dynamics:
        """The flow that it follows as `step` shrinks or, with `terms`, its modified equation up to step^terms.

        In a modified equation `step` is a parameter, which `with_params` sets.
        """
        dynamics = self._derived(terms := read_terms(terms), is_projected=False)
        dynamics._takes_equalities = not any(
            sees_multipliers(rule, terms) for _, rule in phases_of(self._rule, self._values)
        )
        # Under equalities a new w is projected, and `solve` does not undo the metric.
        sets_point = any(line.target == W for line in self._rule.lines)
        if terms > 0 if sets_point else self._rule.formulas.has(Dual):
            try:
                dynamics._projected = self._derived(terms, is_projected=True)
            except NoLimit:
                dynamics._takes_equalities = False
        return dynamics

    def _reference(self) -> Dynamics | None:
        """The flow that it is measured against by default. None stands for the gradient flow."""
        limit = self.dynamics() if self._has_own_limit else None
        return None if limit is None or limit._rule.is_gradient_flow else limit

    def _expansion(self, *, is_projected: bool = False) -> StepSeries:
        """Its step as a series in the step size, if it has a limit. That depends on its parameters."""
        self._require_values()
        with self._explaining():
            expansion = _expanded(phases_of(self._rule, self._values), is_projected)
            expansion.memory.decay(self._values)
        return expansion

    def _derived(self, terms: int, *, is_projected: bool) -> Dynamics:
        expansion = self._expansion(is_projected=is_projected)
        with self._explaining():
            rates, starts, normal = expansion.limit(terms)
        lengths = lengths_of(self._rule.parameters)
        rates = {symbol: [rate.xreplace(lengths) for rate in own] for symbol, own in rates.items()}
        text = "\n".join(f"{symbol.name}' = {series_as_text(own, normal)}" for symbol, own in rates.items())
        state, unset = {}, [STEP.name]
        for symbol, first in starts.items():
            if first is None:
                unset.append((first := sp.Symbol(f"settled_{symbol.name}")).name)
            # In Dynamics, only its first value or its rate can show that a state is a vector.
            is_hidden = bool(axis_of(symbol)) and not any(map(axis_of, (first, *rates[symbol])))
            state[symbol.name] = as_text(first.xreplace(lengths)) + " + 0*w" * is_hidden
        if "pi" not in (*self.params, *state):
            text = text.replace("np.pi", "pi")
        name = f"{self.name}_{'modified' if terms else 'flow'}"
        return Dynamics(text, state=state, params=self.params | dict.fromkeys(unset), name=name)._labelled(self._labels)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except NoLimit as reason:
            raise NoLimit(
                f"{self.name} has no flow that can be derived as its step shrinks: {reason}. If it follows one in "
                "another scaling, write that as a Dynamics, and pass it to flow or compare as dynamics=."
            ) from None

    @property
    def _coordinates(self) -> str:
        return "dual" if self._rule.is_dual else "primal"

    @property
    def _gradients(self) -> int | None:
        """How many a step takes. None if that varies."""
        lines = sp.Tuple(*(line.formula for line in self._rule.lines))
        return None if self._rule.has_solvers else sum(len(node.args) == 1 for node in lines.atoms(Grad))

    def _is_dual(self, problem: Problem) -> bool:
        """Whether its state is theta, and not the point."""
        return self._recipe(problem).rule.is_dual

    def _require_defined(self, problem: Problem) -> None:
        """Raise, with the reason, if it is not defined for this problem."""
        self._require_geometry(self._recipe(problem).rule, problem)

    def _require_deterministic(self, purpose: str) -> None:
        if self._rule.has_noise:
            raise ValueError(
                f"{self.name} draws noise(), and {purpose} needs a scheme without it. Study it with run(..., repeats=)."
            )

    def _takes_lanes(self, problem: Problem, d: int) -> bool:
        """Whether its step takes a stride above 1 when the problem does. A solver of its own may not."""
        return not self._rule.has_solvers

    def _recipe(self, problem: Problem) -> Recipe:
        """The rule that it runs on a problem."""
        return Recipe(self._rule)

    def _space(self, problem: Problem) -> Space:
        """Where it projects."""
        return problem._space

    def _routine(self, name: str, problem: Problem, objective: Smooth, lanes: Lanes) -> Routine | None:
        """What its recipe's own solver of this name calls."""
        return None


def read_terms(given: Any) -> int:
    if (terms := whole_number(given, "terms", 0)) > MAX_TERMS:
        raise ValueError(f"terms must be at most {MAX_TERMS}, not {terms}.")
    return terms


def by_reference(schemes: Sequence[Scheme], dynamics: Dynamics | None) -> list[tuple[Dynamics | None, list[Scheme]]]:
    """Each distinct flow, with the schemes that are measured against it: `dynamics`, or else their own."""
    if dynamics is not None:
        return [(dynamics, list(schemes))]
    groups: dict[Any, tuple[Dynamics | None, list[Scheme]]] = {}
    for scheme in schemes:
        limit = scheme._reference()
        groups.setdefault(limit and limit._key, (limit, []))[1].append(scheme)
    return list(groups.values())


@lru_cache(maxsize=64)
def _expanded(phases: tuple[Phase, ...], is_projected: bool) -> StepSeries:
    return StepSeries(phases, is_projected=is_projected)
