"""The Bregman divergence D(w, base) = psi(w) - psi(base) - <grad psi(base), w - base>."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

import sympy as sp

from flowopt.symbolic.arrays import Total
from flowopt.symbolic.bregman.remainders import Remainders
from flowopt.symbolic.formula import DIMENSION, Formula
from flowopt.symbolic.functions import Group, IfPositive
from flowopt.symbolic.terms import add_up, by_axis, distributed
from flowopt.symbolic.trees import substitution, symbols_of


def divergence(formula: Formula, gradient: Sequence[sp.Expr], base_variables: Sequence[sp.Symbol]) -> sp.Expr:
    """The divergence, tidied for reading.

    Parameters
    ----------
    formula
        The potential.
    gradient, base_variables
        One expression and one symbol for each of its variables.
    """
    to_base = dict(zip(formula.variables, base_variables, strict=True))
    rise = formula.expression - formula.expression.xreplace(to_base)
    slopes = zip(gradient, to_base.items(), strict=True)
    tangent = sp.Add(*(slope.xreplace(to_base) * (w - base) for slope, (w, base) in slopes))
    if not formula.is_vector:
        return _tidy(rise - tangent, to_base)
    bodies = by_axis(distributed(rise))
    if DIMENSION not in bodies:
        return rise - Total(tangent, DIMENSION)
    bodies[DIMENSION] = _tidy(bodies[DIMENSION] - tangent, to_base)
    return sp.Add(*map(add_up, bodies.values(), bodies))


def stable_divergence(
    formula: Formula, base_variables: Sequence[sp.Symbol], positive: frozenset[sp.Symbol] = frozenset()
) -> sp.Expr:
    """The divergence of a convex potential, ready to print: never negative, and accurate for close points.

    Parameters
    ----------
    formula
        The potential.
    base_variables
        The symbols of the second point, one for each variable.
    positive
        Symbols that are known to be at least 0.
    """
    remainder = Remainders(formula.variables, base_variables, positive).change(formula.expression).remainder
    return IfPositive(-Group(remainder), 0, remainder)


def _tidy(plain: sp.Expr, to_base: Mapping[sp.Symbol, sp.Symbol]) -> sp.Expr:
    """The shorter of a sum and its multiplied-out form, for each set of variables on its own."""
    bases = frozenset(to_base.values())
    groups = sp.sift(
        sp.Add.make_args(plain), lambda term: bases.intersection(to_base.get(s, s) for s in symbols_of(term))
    )
    # Coupled terms cancel across groups, so those are tidied as one.
    parts = [plain] if any(len(key) > 1 for key in groups) else [sp.Add(*terms) for terms in groups.values()]
    return sp.Add(*(min(_opened(part, to_base), part, key=sp.count_ops) for part in parts))


def _opened(part: sp.Expr, to_base: Mapping[sp.Symbol, sp.Symbol]) -> sp.Expr:
    opened = distributed(distributed(part))
    if opened.atoms(sp.Function) or not all(power.exp.is_Integer for power in opened.atoms(sp.Pow)):
        return _merge_logarithms(opened, to_base)
    # A quadratic's divergence is a form in the differences alone.
    at_zero = substitution(dict.fromkeys(to_base.values(), sp.S.Zero))(opened)
    form = at_zero.xreplace({w: w - base for w, base in to_base.items()})
    return form if distributed(form) == opened else opened


def _merge_logarithms(total: sp.Expr, variables: Iterable[sp.Symbol]) -> sp.Expr:
    """c*log(u) - c*log(v) as c*log(u/v), once the terms of each logarithm are collected."""
    weights: dict[sp.Expr, sp.Expr] = defaultdict(lambda: sp.S.Zero)
    for term in sp.Add.make_args(total):
        factor = next((f for f in sp.Mul.make_args(term) if isinstance(f, sp.log)), sp.S.One)
        weights[factor] += term / factor
    merged = []
    for a, b in combinations([factor for factor in weights if factor != 1], 2):
        if a in weights and b in weights and weights[a] == -weights[b]:
            a, b = (b, a) if symbols_of(a).isdisjoint(variables) else (a, b)
            merged.append(weights.pop(a) * sp.log(a.args[0] / b.args[0]))
            del weights[b]
    return sp.Add(*merged, *(weight * factor for factor, weight in weights.items()))
