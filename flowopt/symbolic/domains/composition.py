"""Proofs of convexity by the rules of disciplined convex programming, which hold in any dimension."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import sympy as sp

from flowopt.symbolic.arrays import CONTRACTIONS, Total
from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.trees import symbols_of

# 1 for convex, -1 for concave, 0 for affine, and None where the rules show none of these.
Curvature = int | None


def is_proved_convex(expression: sp.Expr, variables: Sequence[sp.Symbol], ranges: Ranges) -> bool:
    """Whether the rules show the expression, and so its domain, to be convex. If not, it may still be."""

    def varies(node: sp.Basic) -> bool:
        return not symbols_of(node).isdisjoint(variables)

    def scaled(factor: sp.Expr, inner: Curvature) -> Curvature:
        return inner and (inner * ranges.sign(factor) or None)

    def composed(outer: int, slope: int, inner: Curvature) -> Curvature:
        return outer if inner is not None and inner in (0, outer * slope or None) else None

    @cache
    def curvature(node: sp.Expr) -> Curvature:
        if node.is_Atom or not varies(node):
            return 0
        if node.is_Add:
            return _agreed(map(curvature, node.args))
        if isinstance(node, sp.Max | sp.Min):
            return _agreed([1 if isinstance(node, sp.Max) else -1, *map(curvature, node.args)])
        if isinstance(node, CONTRACTIONS):
            return curvature(node.operand) if isinstance(node, Total) or curvature(node.operand) == 0 else None
        if node.is_Mul:
            factors, constants = sp.sift(node.args, varies, binary=True)
            return scaled(sp.Mul(*constants), curvature(factors[0]) if len(factors) == 1 else entropy(*factors))
        if node.is_Pow:
            return None if varies(node.exp) else power(*node.args)
        if isinstance(node, sp.log):
            return log_curvature(node.args[0])
        if isinstance(node, sp.exp | sp.Abs | sp.cosh):
            return composed(1, 1 if isinstance(node, sp.exp) else ranges.sign(node.args[0]), curvature(node.args[0]))
        return None

    def entropy(*factors: sp.Expr) -> Curvature:
        """1 for u*log(u), where u is affine."""
        is_entropy = any({*factors} == {u, sp.log(u, evaluate=False)} and curvature(u) == 0 for u in factors)
        return 1 if is_entropy else None

    def power(base: sp.Expr, exponent: sp.Expr) -> Curvature:
        (low, high), sign, inner = ranges(exponent), ranges.sign(base), curvature(base)
        if low == high > 0 and low % 2 == 0:
            return composed(1, sign, inner)
        if low > 0 and (order := norm_order(base)) and order * low >= 1 - 1e-15:
            return 1
        if low >= 1:
            return composed(1, 1, inner) if sign > 0 else None
        if low > 0 and high <= 1:
            return composed(-1, 1, inner)
        return composed(1, -1, inner) if high < 0 and ranges(base)[0] > 0 else None

    def norm_order(node: sp.Expr) -> float | None:
        """The p for which it is the p-th power of a p-norm of convex sizes and constants. 0 for a constant."""
        if not varies(node):
            return 0 if ranges.sign(node) > 0 else None
        if node.is_Add or isinstance(node, Total) or (node.is_Mul and sum(map(varies, node.args)) == 1):
            return _agreed(map(norm_order, [node.operand] if isinstance(node, Total) else node.args))
        if node.is_Pow and curvature(node) == 1 and (ends := ranges(node.exp))[0] == ends[1] >= 1:
            return ends[0] if curvature(node.base) is not None else None
        return None

    @cache
    def log_curvature(node: sp.Expr) -> Curvature:
        """That of the logarithm."""
        if not varies(node):
            return 0 if ranges.sign(node) > 0 else None
        if isinstance(node, sp.exp):
            return curvature(node.args[0])
        if curvature(node) in (0, -1):
            return -1
        if isinstance(node, sp.cosh):
            return curvature(node)
        if node.is_Pow and not varies(node.exp) and ranges.sign(node.base) > 0:
            return scaled(node.exp, log_curvature(node.base))
        if node.is_Mul and all(ranges.sign(factor) > 0 for factor in node.args):
            return _agreed(map(log_curvature, node.args))
        if node.is_Add or isinstance(node, Total):
            return _agreed([1, *map(log_curvature, node.args if node.is_Add else [node.operand])])
        return None

    return curvature(expression) in (0, 1)


def _agreed(values: Iterable[Any]) -> Any:
    """The one value beside 0, or None if there are several."""
    kinds = set(values) - {0}
    return None if len(kinds) > 1 else next(iter(kinds), 0)
