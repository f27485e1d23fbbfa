"""Smooth stand-ins for what Newton's method cannot cross: a formula's kinks and its domain's edges."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, reduce

import sympy as sp

from flowopt.model.data import DataKernels, kernels_of
from flowopt.model.kernels import SmoothKernels
from flowopt.symbolic.arrays import Total, axis_of
from flowopt.symbolic.domains.domain import Domain
from flowopt.symbolic.domains.ranges import Ranges

# No name of a user's holds a bracket.
MARGIN = sp.Symbol("[margin]", real=True)


@lru_cache(maxsize=128)
def domain_penalty(kernels: SmoothKernels, is_exterior: bool) -> SmoothKernels | None:
    """The logarithmic barrier of a domain or, if it `is_exterior`, a quadratic penalty within `MARGIN` of its edges."""
    formula, total = kernels.formula, sp.S.Zero
    for c in (*kernels.domain.conditions, *(kernels.conditions if isinstance(kernels, DataKernels) else ())):
        cost = sp.Max(MARGIN - c, 0, evaluate=False) ** 2 if is_exterior else -sp.log(c, evaluate=False)
        total += cost if (axis := axis_of(c)) is None else Total(cost, axis)
    columns = formula.columns if total.has(*formula.columns) else ()
    formula = replace(formula, expression=total, columns=columns, parameters=(*formula.parameters, MARGIN))
    return None if total == 0 else kernels_of(formula, Domain() if is_exterior else kernels.domain)


@lru_cache(maxsize=128)
def smoothed(kernels: SmoothKernels) -> tuple[SmoothKernels, tuple[sp.Symbol, ...]]:
    """The formula with a width for each kink, and those widths, which are new parameters.

    It is the original where they are 0. A convex formula made of `abs`, `max` and norms stays convex.
    """
    formula, variables = kernels.formula, kernels.formula.variables
    widths: list[sp.Symbol] = []

    def new_width() -> sp.Symbol:
        widths.append(sp.Symbol(f"[width {len(widths)}]", real=True))
        return widths[-1]

    @cache
    def visit(node: sp.Basic) -> sp.Basic:
        if node.is_Atom or not node.has(*variables):
            return node
        if isinstance(node, sp.Piecewise):
            if any(condition.has(*variables) for _, condition in node.args):
                return node if (ramps := _as_ramps(node, variables)) is None else visit(ramps)
            return sp.Piecewise(*((visit(piece), condition) for piece, condition in node.args), evaluate=False)
        args = [visit(arg) for arg in node.args]
        if isinstance(node, sp.Abs):
            return sp.sqrt(args[0] ** 2 + new_width() ** 2)
        if isinstance(node, sp.Max | sp.Min):
            sign, width = 1 if isinstance(node, sp.Max) else -1, new_width()
            args.sort(key=lambda arg: arg.has(*variables))
            return reduce(lambda best, other: best + sign * _ramp(sign * (other - best), width), args)
        if args == list(node.args):
            return (node.base + new_width() ** 2) ** node.exp if _is_cone(node) else node
        return node.func(*args)

    expression = visit(formula.expression)
    formula = replace(formula, expression=expression, parameters=(*formula.parameters, *widths))
    return kernels_of(formula, kernels.domain), tuple(widths)


def _ramp(u: sp.Expr, width: sp.Symbol) -> sp.Expr:
    """(u + sqrt(u^2 + width^2))/2, written so that its slope does not cancel where the ramp is flat."""
    root = sp.sqrt(u**2 + width**2)
    return sp.Piecewise(
        ((u + root) / 2, sp.Ge(u, 0, evaluate=False)), (width**2 / (root - u) / 2, True), evaluate=False
    )


def _is_cone(node: sp.Basic) -> bool:
    """Whether it is a root of something that can touch 0 but not cross it, as a norm is."""
    if not (node.is_Pow and node.exp.is_Number and 0 < node.exp < 1):
        return False
    ranges = Ranges()
    return ranges.sign(node.base) > 0 and not ranges.is_nonzero(node.base)


def _as_ramps(node: sp.Piecewise, variables: Sequence[sp.Symbol]) -> sp.Expr | None:
    """Branches that meet at an angle, as the last one plus multiples of `max(u, 0)`. Otherwise None."""
    *branches, (total, otherwise) = node.args
    if otherwise != sp.true:
        return None
    for k, (piece, condition) in enumerate(branches):
        if not isinstance(condition, sp.Gt | sp.Ge | sp.Lt | sp.Le):
            return None
        excess = condition.gts - condition.lts
        angles = (_angle(piece - neighbour, excess, variables) for neighbour, _ in node.args[k + 1 :])
        if (angle := next((angle for angle in angles if angle is not None), None)) is None:
            return None
        total += angle * sp.Max(excess, 0, evaluate=False)
    return total


def _angle(difference: sp.Expr, excess: sp.Expr, variables: Sequence[sp.Symbol]) -> sp.Expr | None:
    """`difference / excess`, if `excess` divides it exactly once."""

    def divides(quotient: sp.Expr) -> bool:
        return not sp.denom(quotient).has(*variables)

    angle = sp.cancel(difference / excess)
    return angle if divides(angle) and not divides(sp.cancel(angle / excess)) else None
