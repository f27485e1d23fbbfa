"""A rule once it has been read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import sympy as sp

from flowopt.errors import TooLargeError
from flowopt.symbolic.rules.maps import STEP, THETA, Dual, Grad, Noise, Primal, Solve, Solver, T, W
from flowopt.symbolic.trees import depth, find, size

_LARGEST, _DEEPEST, _MOST_BITS = 50_000, 80, 10_000
JUMPS = (sp.sign, sp.floor, sp.Piecewise)

# Mirror descent and natural gradient descent.
EULER = {"dual": "theta = theta - step*grad(w)", "primal": "w = w - step*solve(w, grad(w))"}


class Line(NamedTuple):
    target: sp.Symbol
    formula: sp.Expr
    # Whether it gives the target's derivative in time.
    is_rate: bool = False


@dataclass(frozen=True)
class Rule:
    """Lines that run in order. Rules that compute the same thing in the same names are equal."""

    lines: tuple[Line, ...]
    # The declared states with their first values, each of which may use the earlier ones.
    states: tuple[Line, ...]
    parameters: tuple[sp.Symbol, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.lines, self.states))

    @cached_property
    def is_dual(self) -> bool:
        """Whether it moves theta, which is then its state."""
        return any(line.target == THETA for line in self.lines)

    @cached_property
    def point(self) -> sp.Symbol:
        return THETA if self.is_dual else W

    @cached_property
    def needs_potential(self) -> bool:
        is_mirror_map = any(len(node.args) == 1 for node in self.formulas.atoms(Dual))
        return self.is_dual or is_mirror_map or bool(self.formulas.has(THETA, Primal))

    @cached_property
    def formulas(self) -> sp.Tuple:
        return sp.Tuple(*(line.formula for line in (*self.lines, *self.states)))

    @cached_property
    def is_euler(self) -> bool:
        """Whether it is one of `EULER`, however that was typed."""
        return self.lines == (Line(self.point, self.point + STEP * GRADIENT_FLOWS[self.is_dual].lines[0].formula),)

    @cached_property
    def is_gradient_flow(self) -> bool:
        return not self.states and self.lines == GRADIENT_FLOWS[self.is_dual].lines

    @cached_property
    def divides_by_metric(self) -> bool:
        return not self.is_dual and bool(self.formulas.has(Solve))

    @property
    def may_divide_by_zero(self) -> bool:
        return any(power.exp.is_negative for power in self.formulas.atoms(sp.Pow))

    @cached_property
    def has_jumps(self) -> bool:
        return bool(self.formulas.has(*JUMPS))

    @cached_property
    def has_clock(self) -> bool:
        return any(line.formula.has(T) for line in self.lines)

    @cached_property
    def has_noise(self) -> bool:
        return bool(self.formulas.has(Noise))

    @cached_property
    def takes_root(self) -> bool:
        """Whether it needs a square root of the metric."""
        return any(len(node.args) > 1 for node in self.formulas.atoms(Noise))

    @cached_property
    def has_solvers(self) -> bool:
        return bool(self.formulas.has(Solver))


def require_small(written: sp.Expr, typed: sp.Expr) -> sp.Expr:
    """A line with the earlier ones written into it, which can double its size or its digits at every line."""
    if size(written) > max(_LARGEST, size(typed)):
        excess = f"has over {_LARGEST:,} operations"
    elif depth(written) > max(_DEEPEST, depth(typed)):
        excess = f"is over {_DEEPEST} operations deep"
    elif any(max(abs(n.p), n.q).bit_length() > _MOST_BITS for n in find(written, lambda node: node.is_Rational)):
        excess = "has a number with thousands of digits"
    else:
        return written
    raise TooLargeError(f"With each name written out, this rule {excess}. Build fewer lines on one another.")


# By whether theta moves.
GRADIENT_FLOWS = {
    True: Rule((Line(THETA, -Grad(W), is_rate=True),), (), ()),
    False: Rule((Line(W, -Solve(W, Grad(W)), is_rate=True),), (), ()),
}
