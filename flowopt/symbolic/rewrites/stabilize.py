"""Rewrite an expression so that float64 keeps its relative accuracy."""

from __future__ import annotations

import sympy as sp

from flowopt.symbolic.rewrites.cancellation import avoid_cancellation
from flowopt.symbolic.rewrites.logistic import use_sigmoids
from flowopt.symbolic.rewrites.products import divide_first, scale_norms, take_limits
from flowopt.symbolic.rewrites.shifts import shift_exponentials
from flowopt.symbolic.terms import grouped
from flowopt.symbolic.trees import remembered, substitution, with_arguments
from flowopt.symbolic.unary import ARGUMENT, Unary


def stabilize(expression: sp.Expr, positive: frozenset[sp.Symbol] = frozenset()) -> sp.Expr:
    """The same value, in a form that neither cancels nor overflows where a general rule can prevent it.

    Parameters
    ----------
    expression
        In the named or the vector form.
    positive
        Symbols that are known to be at least 0.

    Returns
    -------
    sympy.Expr
        For printing only: it may hold `Largest` and the `Stable` functions, which have no derivatives.
        Removable singularities such as `w*log(w)` at 0 take their limits.
    """
    bounded = shift_exponentials(use_sigmoids(expression))
    return with_bodies(divide_first(take_limits(scale_norms(avoid_cancellation(bounded, positive)))))


@remembered
def with_bodies(node: sp.Basic) -> sp.Basic:
    """Each `Unary` replaced by its body, which is stabilized on its own."""
    node = with_arguments(node, [*map(with_bodies, node.args)])
    if not isinstance(node, Unary):
        return node
    return grouped(substitution({ARGUMENT: grouped(node.args[0])})(stabilize(node.body)))
