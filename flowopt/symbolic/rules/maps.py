"""The problem's maps as a rule sees them: SymPy nodes that know their derivatives, and nothing of the problem."""

from __future__ import annotations

import sympy as sp
from sympy.printing.precedence import PRECEDENCE

from flowopt.symbolic.arrays import Derivative, Map, Total, Vector
from flowopt.symbolic.formula import DIMENSION

W, THETA = Vector("w", DIMENSION), Vector("theta", DIMENSION)
STEP, K, T = (sp.Symbol(name, positive=True) for name in ("step", "k", "t"))


class RuleMap(Map):
    """A function of the language of rules, as opposed to an `Operation` of any formula."""

    precedence = PRECEDENCE["Atom"]


class Multilinear(RuleMap):
    """`Multilinear(x, *vectors)`: a map at the point x that is linear in each vector."""

    axis = DIMENSION

    def change(self, derive: Derivative) -> sp.Expr:
        x, *vectors = self.args
        terms = [self.func(x, *vectors[:k], derive(v), *vectors[k + 1 :]) for k, v in enumerate(vectors)]
        return sp.Add(self.along(derive(x)), *terms)

    def along(self, motion: sp.Expr) -> sp.Expr:
        """The change when the point alone moves."""
        return self.func(*self.args, motion)

    @classmethod
    def eval(cls, _x: sp.Expr, *vectors: sp.Expr) -> sp.Expr | None:
        return sp.S.Zero if 0 in vectors else None


class Grad(Multilinear):
    """The objective's gradient, or its derivative along some vectors."""


class Dual(Multilinear):
    """The mirror map. With a vector it is the metric times that, and with more the derivative along those."""


class Solve(Multilinear):
    """`Solve(x, v)`: the inverse of the metric times v, within the equalities."""

    def along(self, motion: sp.Expr) -> sp.Expr:
        return -Solve(self.args[0], Dual(self.args[0], self, motion))


class Primal(RuleMap):
    axis = DIMENSION

    def change(self, derive: Derivative) -> sp.Expr:
        return Solve(self, derive(self.args[0]))


class Value(RuleMap):
    axis = None

    def change(self, derive: Derivative) -> sp.Expr:
        return Total(Grad(*self.args) * derive(self.args[0]), DIMENSION)


class Noise(RuleMap):
    """`Noise(number)` is a fresh normal vector, and `Noise(number, x)` one whose covariance is the metric at x."""

    axis = DIMENSION


class Solver(RuleMap):
    """`Solver(name, *arguments)`: what a built-in scheme's own routine gives. It has no derivative."""

    axis = DIMENSION


# For each function of the language: its node, and its fewest and most arguments.
MAPS: dict[str, tuple[type[RuleMap], int, int]] = {
    "grad": (Grad, 1, 1),
    "hess": (Grad, 2, 8),
    "value": (Value, 1, 1),
    "dual": (Dual, 1, 2),
    "third": (Dual, 3, 8),
    "primal": (Primal, 1, 1),
    "solve": (Solve, 2, 2),
    "noise": (Noise, 0, 1),
}


def spelling(node: RuleMap) -> str:
    if isinstance(node, Solver):
        return str(node.args[0])
    return next(
        name
        for name, (head, _, most) in MAPS.items()
        if isinstance(node, head) and len(node.args) - (head is Noise) <= most
    )
