"""Flows that are typed as formulas."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from flowopt.dynamics.typed import Typed
from flowopt.model.problem import Problem


class Dynamics(Typed):
    """Differential equations for the point and for any further states, in any geometry.

    Parameters
    ----------
    equations : str
        Lines of ``name' = formula``, exactly one of them for `theta` or for `w`. A line without a prime names a
        formula for the later ones. The language is that of `Scheme`, with the time `t`.
    state : mapping, optional
        The first value of each further state: a number, or a formula such as ``"theta"``.
    params : mapping, optional
        Numbers and arrays by name. They are run-time arguments: see `with_params`.
    name : str, optional

    Examples
    --------
    >>> Dynamics("theta' = v; v' = -r/t*v - grad(w)", state={"v": 0}, params={"r": 3}, name="damped")
    Dynamics('damped'; v starts at 0; r = 3)
        theta' = v
        v' = -r/t*v - grad(w)
    """

    # A derived equation has another form under equalities, if its rule sets `w` or applies the metric.
    _projected: Dynamics | None = None
    # Or else none: see `sees_multipliers`.
    _takes_equalities = True

    def __init__(
        self,
        equations: str,
        *,
        state: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        name: str = "flow",
    ) -> None:
        self._read(equations, state, params, name, is_flow=True)

    def _require_valid(self, problem: Problem) -> None:
        if not self._takes_equalities and problem._space.has_equalities:
            raise ValueError(
                f"{self.name} cannot be derived under equalities: its rule depends on how their multipliers change, "
                "as one that is not linear in theta or dual(x) does. Write the flow as a Dynamics, or leave them out."
            )

    def with_params(self, /, **params: Any) -> Self:
        twin = super().with_params(**params)
        if projected := self._projected:
            twin._projected = projected.with_params(**{name: params[name] for name in params.keys() & projected.params})
        return twin
