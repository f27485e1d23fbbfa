"""The conditions that an inverse really needs, in their cheapest form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import sympy as sp

from flowopt.symbolic.tidying.fractions import lowest_terms
from flowopt.symbolic.tidying.signs import Signs

# Kernels take cube roots of negative numbers too.
_THIRD = sp.Rational(1, 3)


def needed(conditions: Iterable[sp.Expr], expressions: Sequence[sp.Expr], signs: Signs) -> tuple[sp.Expr, ...]:
    """Less those that always hold, and those whose failure already makes an expression NaN."""
    cores = [core for c in conditions if signs.sign(core := _core(c, signs)) not in (0, 1)]
    if not cores:
        return ()
    implied = {_core(argument, signs) for argument in _real_only_if_non_negative(sp.Tuple(*expressions), set())}
    return tuple(core for core in dict.fromkeys(cores) if core not in implied)


def _core(expression: sp.Expr, signs: Signs) -> sp.Expr:
    """An expression of the same sign, without the factors whose sign is known."""
    core = sp.S.One
    for factor in sp.Mul.make_args(lowest_terms(expression)):
        base, exponent = factor.as_base_exp()
        core *= signs.sign(factor) or (base if exponent.is_odd else factor)
    return core.as_content_primitive()[1] if core.is_Add else core


def _real_only_if_non_negative(node: sp.Basic, seen: set[sp.Basic]) -> Iterator[sp.Expr]:
    if node in seen or isinstance(node, sp.Piecewise | sp.Max | sp.Min):
        return
    seen.add(node)
    is_root = node.is_Pow and node.exp.is_Rational and not node.exp.is_Integer and abs(node.exp) != _THIRD
    if is_root or isinstance(node, sp.log | sp.acosh):
        yield node.args[0]
    for argument in node.args:
        yield from _real_only_if_non_negative(argument, seen)
