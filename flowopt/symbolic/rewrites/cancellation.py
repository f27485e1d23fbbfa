"""Find the terms of a sum that cancel, and the logarithms of numbers near 1."""

from __future__ import annotations

from itertools import combinations

import sympy as sp

from flowopt.symbolic.functions import Group, IfPositive, Log1p, LogRatio
from flowopt.symbolic.rewrites import pairs
from flowopt.symbolic.rewrites.pairs import Positive
from flowopt.symbolic.rewrites.stirling import by_stirling
from flowopt.symbolic.terms import coefficient, distributed, exp, greatest, log, magnitude, multiply, powers
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.trees import rebuild, remembered, symbols_of

# Every pair of terms is tried in a sum of this length. A longer one is first split by its terms' symbols.
_PAIRED_TERMS = 6


@remembered
def avoid_cancellation(node: sp.Expr, positive: Positive) -> sp.Expr:
    """Rewrite from the root down, so that each rule sees its operands as they were typed."""
    if node.is_Atom:
        return node
    better = None
    if node.is_Add:
        better = by_stirling(node) or _sum(node, positive)
    elif isinstance(node, sp.log):
        better = _logarithm(node.args[0], positive)
    elif node.is_Pow and not node.exp.is_Rational:
        better = _compound_growth(*node.args)
    if better is not None:
        return avoid_cancellation(better, positive)
    node = rebuild(node, lambda part: avoid_cancellation(part, positive))
    if node.is_Add:
        return _restore_differences(node)
    return _divide_branches(node) if node.is_Mul else node


def _sum(node: sp.Add, positive: Positive) -> sp.Expr | None:
    terms = node.args
    if len(terms) == 3:
        for term in filter(_is_curved, terms):
            if (merged := pairs.rationalized(term, node - term)) is not None:
                return merged
    groups = sp.sift(terms, lambda term: symbols_of(term) if len(terms) > _PAIRED_TERMS else None)
    merges: dict[sp.Expr, sp.Expr] = {}
    for group in groups.values():
        for a, b in combinations(group if len(group) <= _PAIRED_TERMS else (), 2):
            if a not in merges and b not in merges and _may_cancel(a, b):
                merged = pairs.merge(a, b, positive)
                if merged is not None:
                    merges |= {a: merged, b: sp.S.Zero}
    if merges:
        return sp.Add(*(merges.get(term, term) for term in terms))
    return pairs.factored(*terms) if len(terms) == 2 else _share_constant(node, positive)


def _is_curved(term: sp.Expr) -> bool:
    """Whether a term is more than a polynomial, and so could meet one of the rules for pairs."""
    return any(
        isinstance(base, sp.Function) or not (exponent.is_Integer and (exponent > 0 or base.is_Atom))
        for base, exponent in powers(term).items()
    )


def _may_cancel(a: sp.Expr, b: sp.Expr) -> bool:
    left, right = symbols_of(a), symbols_of(b)
    return (not left or not right or not left.isdisjoint(right)) and (_is_curved(a) or _is_curved(b))


def _share_constant(node: sp.Add, positive: Positive) -> sp.Expr | None:
    """cosh(x) + cosh(y) - 2, where SymPy has added up the constants of the differences."""
    constant, terms = node.as_coeff_add()
    if constant == 0:
        return None
    lowered = {term: pairs.less_one(term.as_coeff_Mul()[1], positive) for term in terms}
    if sum(coefficient(term) for term in terms if lowered[term] is not None) != -constant:
        return None
    return sp.Add(*(term if less is None else coefficient(term) * less for term, less in lowered.items()))


def _restore_differences(node: sp.Add) -> sp.Expr:
    """5*x - 5 as 5*(x - 1). SymPy distributes numbers, and then the products round before they cancel."""
    constant, terms = node.as_coeff_add()
    sizes = {abs(coefficient(term)) for term in terms}
    if len(sizes) == 1 and 10**20 % (constant / (size := sizes.pop())).q == 0 and _rounds(size):
        return size * Group(node / size)
    groups = sp.sift(node.args, lambda term: abs(coefficient(term)))
    shared = {size: group for size, group in groups.items() if len(group) == 2 and _rounds(size)}
    if not shared:
        return node
    return sp.Add(
        *(size * Group(sp.Add(*group) / size) for size, group in shared.items()),
        *(term for term in node.args if abs(coefficient(term)) not in shared),
    )


def _rounds(factor: sp.Expr) -> bool:
    return factor.is_Rational and (factor.p * factor.q).bit_count() > 1


def _divide_branches(node: sp.Mul) -> sp.Expr:
    """Take denominators inside a choice, where one of its branches may cancel them."""
    for factor in node.args:
        if isinstance(factor, IfPositive):
            test, chosen, otherwise = factor.args
            shared = {b: e for b, e in powers(node).items() if e.is_Integer and e < 0 and b in powers(chosen)}
            if shared:
                divisor = multiply(shared)
                return node / (factor * divisor) * IfPositive(test, chosen * divisor, otherwise * divisor)
    return node


def _compound_growth(base: sp.Expr, exponent: sp.Expr) -> sp.Expr | None:
    """(1 + r*u)^(1/r), where a small r would magnify the rounding of the base."""
    rates = {rate for rate, power in powers(exponent).items() if power == -1}
    if not rates or base.is_Atom or sp.count_ops(base) > 12 or not base.is_rational_function():
        return None
    excess = sp.factor(base - 1)
    if not any(rate in powers(excess) or -rate in powers(excess) for rate in rates):
        return None
    # Grouping the exponent keeps this rule from applying again.
    near = exp(exponent * Log1p(excess))
    return IfPositive(sp.S.Half - magnitude(excess), near, base ** Group(exponent))


def _logarithm(argument: sp.Expr, positive: Positive) -> sp.Expr | None:
    if argument.is_Atom:
        return None
    if isinstance(argument, sp.cosh):
        # Past 20, log(cosh(u)) is linear to rounding.
        size = magnitude(argument.args[0])
        return Log1p(2 * sp.sinh(sp.Min(size, 20, evaluate=False) / 2) ** 2) + greatest(size - 20, sp.S.Zero)
    if argument.is_Pow and argument.exp.is_Rational and not argument.exp.is_Integer:
        return argument.exp * log(argument.base)
    if (inner := _sinh_of_logarithm(argument, positive)) is not None:
        return sp.asinh(inner, evaluate=False)
    if argument.is_Add and 1 in argument.args:
        if avoid_cancellation(argument, positive).is_Add:
            return Log1p(argument - 1)
        # The argument has its own form for where it nears 0.
        return LogRatio(argument, 1, argument - 1)
    excess = _ratio_less_one(argument) if argument.is_Mul else pairs.less_one(argument, positive)
    return None if excess is None or argument.is_Pow else LogRatio(argument, 1, excess)


def _sinh_of_logarithm(argument: sp.Expr, positive: Positive) -> sp.Expr | None:
    """u, if the argument is u + sqrt(u^2 + 1)."""
    terms = sp.Add.make_args(distributed(argument) if argument.is_Mul else argument)
    for term, rest in (terms, terms[::-1]) if len(terms) == 2 else ():
        if parts := pairs.conjugate_parts(term, rest):
            weight, _, _, short = parts
            if weight**2 * short == 1 and Signs(positive).sign(weight) == 1:
                return rest
    return None


def _ratio_less_one(ratio: sp.Mul) -> sp.Expr | None:
    below = multiply({b: -e for b, e in powers(ratio).items() if e.is_Integer and e < 0})
    above = ratio * below
    if symbols_of(above) & symbols_of(below) and len(sp.Add.make_args(above - below)) <= 2:
        return (above - below) / below if above.is_Add or below.is_Add else None
    return None
