"""The problems in named variables. flowopt gets two strings; the peers get maps that were worked out by hand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import sympy as sp

import flowopt as fo


@dataclass
class Case:
    name: str
    w: tuple[sp.Symbol, ...]
    potential: sp.Expr
    objective: sp.Expr
    # The gradient, its inverse with w standing for theta, and the inverse Hessian times a vector.
    to_dual: list[sp.Expr]
    to_primal: list[sp.Expr]
    solve: Callable[[list[sp.Expr]], list[sp.Expr]]
    box: tuple[float, float]

    @property
    def gradient(self) -> list[sp.Expr]:
        return [self.objective.diff(x) for x in self.w]

    @property
    def field(self) -> list[sp.Expr]:
        return [-entry for entry in self.solve(self.gradient)]

    def problem(self) -> Any:
        return fo.Problem(str(self.potential), str(self.objective))

    def starts(self, count: int) -> np.ndarray:
        return np.random.default_rng(0).uniform(*self.box, (count, len(self.w)))

    def function(self, expressions: Any, module: str) -> Callable[..., Any]:
        """A function of a sequence of coordinates."""
        return sp.lambdify([self.w], expressions, module, cse=True)


def cases(d: int) -> Iterator[Case]:
    w = sp.symbols(f"w1:{d + 1}")
    valley = sum((1 - x) ** 2 + 5 * (y - x**2) ** 2 for x, y in pairwise(w))
    yield Case("polynomial", w, sum(x**2 for x in w) / 2, valley, list(w), list(w), list, (0.2, 1.5))
    yield Case(
        "transcendental",
        w,
        sum(x * sp.log(x) - x for x in w),
        valley,
        [sp.log(x) for x in w],
        [sp.exp(x) for x in w],
        lambda g: [x * slope for x, slope in zip(w, g, strict=True)],
        (0.2, 1.5),
    )
    rest = 1 - sum(w)
    yield Case(
        "coupled",
        w,
        sum(x * sp.log(x) for x in (*w, rest)),
        sum((k + 1) * (d * x - sp.Rational(1, 2)) ** 2 for k, x in enumerate(w)) / d**2 + w[0] * w[-1],
        [sp.log(x / rest) for x in w],
        [sp.exp(x) / (1 + sum(map(sp.exp, w))) for x in w],
        lambda g: [x * (slope - sum(a * b for a, b in zip(w, g, strict=True))) for x, slope in zip(w, g, strict=True)],
        (0.1 / d, 0.9 / d),
    )
