"""A rule's first steps, taken symbolically. Its limit does not see them, but they decide where that starts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from operator import methodcaller

import sympy as sp

from flowopt.errors import TooLargeError
from flowopt.symbolic import calculus
from flowopt.symbolic.constants import bits, rounded
from flowopt.symbolic.rules.maps import STEP, K, T
from flowopt.symbolic.rules.normal import NormalForm
from flowopt.symbolic.rules.phases import Phase
from flowopt.symbolic.rules.rule import require_small
from flowopt.symbolic.rules.step import Formulas, NoLimit, coefficient, first_values, one_step, power_series
from flowopt.symbolic.trees import size

# A phase that keeps moving a slow state is followed for so many steps, while its formulas are no larger than this.
_MOST_STEPS, _LARGEST = 1000, 150
_MOST_BITS = 128


class FirstSteps:
    """Of each phase, as many as it takes for an effect to pass through all the states."""

    def __init__(self, phases: Sequence[Phase], normal: NormalForm, is_projected: bool, slow: list[sp.Symbol]) -> None:
        self._phases, self._slow, self._normal, self._is_projected = phases, slow, normal, is_projected
        self._rule = phases[0].rule
        self._depth = len(self._rule.states) + 2
        self.declared = {s: first.xreplace({STEP: sp.S.Zero}) for s, first in first_values(self._rule).items()}

    @cached_property
    def settled(self) -> Formulas:
        """Where steps of size 0 leave what is slow, unless they keep moving it, or move the point at all."""
        ends, moving, point = self.declared, set(), self._rule.point
        with suppress(NoLimit, TooLargeError):
            for iterates, is_whole in self._iterates(0):
                ends = iterates[-1]
                moving |= {s for s in self._slow if not is_whole and self._varies(s, iterates[-self._depth :])}
                moving |= {point} if self._varies(point, [self.declared, *iterates]) else set()
        return {symbol: ends[symbol] for symbol in self._slow if symbol not in moving}

    @property
    def unsettled(self) -> list[sp.Symbol]:
        return [symbol for symbol in self._slow if symbol not in self.settled]

    def depart(self, rates: Formulas, starts: Formulas, power: int) -> bool:
        """Whether they leave the solution of an equation, in this power of the step or a lower one."""
        derivatives = [{symbol: symbol for symbol in rates}]
        for _ in range(power):
            derivatives.append({s: calculus.directional(x, rates | {T: sp.S.One}) for s, x in derivatives[-1].items()})
        taylor = [{s: x.xreplace(starts | {T: sp.S.Zero}) for s, x in own.items()} for own in derivatives]
        try:
            for n, now in enumerate((now for iterates, _ in self._iterates(power) for now in iterates), 1):
                for symbol in rates:
                    flowed = power_series(own[symbol] * n**j / math.factorial(j) for j, own in enumerate(taylor))
                    if self._truncated(now[symbol] - flowed, power) != 0:
                        return True
        except (NoLimit, TooLargeError):
            return True
        return False

    def _iterates(self, power: int) -> Iterator[tuple[list[Formulas], bool]]:
        """For each phase, its first iterates up to a power of the step, and whether those are all that it has."""
        now, taken, most = first_values(self._rule), 0, (power + 1) * len(self._rule.states) + 3
        for (first, rule), end in zip(self._phases, [*(p.first for p in self._phases[1:]), math.inf], strict=True):
            iterates: list[Formulas] = []
            for k in range(first, int(min(end, first + max(most, _MOST_STEPS)))):
                if len(iterates) >= most and (power or not self._is_setting(iterates[-self._depth :])):
                    break
                clock, taken = {K: sp.Integer(k), T: taken * STEP}, taken + 1
                step = one_step(rule, self._is_projected, methodcaller("xreplace", clock))
                now = {s: self._truncated(require_small(new.xreplace(now), new), power) for s, new in step.items()}
                iterates.append(now)
            yield iterates, end == first + len(iterates)

    def _is_setting(self, iterates: list[Formulas]) -> bool:
        """Whether these steps move a slow state, and can be followed further."""
        is_small = size(sp.Tuple(*iterates[-1].values())) <= _LARGEST
        return is_small and any(self._varies(state, iterates) for state in self._slow[1:])

    def _truncated(self, formula: sp.Expr, power: int) -> sp.Expr:
        series = power_series(self._normal(coefficient(formula, j)) for j in range(power + 1))
        return series.xreplace({n: rounded(n) for n in series.atoms(sp.Rational) if bits(n) > _MOST_BITS})

    def _varies(self, symbol: sp.Symbol, iterates: list[Formulas]) -> bool:
        return any(self._normal(now[symbol] - iterates[0][symbol]) != 0 for now in iterates[1:])
