"""Rewrite a formula, before it is differentiated, around its removable singularities and in its tails."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import sympy as sp

from flowopt.symbolic.functions import IfPositive, Polynomial, Sigmoid
from flowopt.symbolic.regular.arguments import images, inner_images, is_equal_where, vanishing_arguments
from flowopt.symbolic.regular.laurent import NoSeriesError
from flowopt.symbolic.regular.patches import Patch, logarithms_at_zero, patches, singular_parts
from flowopt.symbolic.regular.quotients import RemovablePole
from flowopt.symbolic.regular.tails import (
    GROWING,
    SLOW,
    SPECIAL,
    Fixed,
    by_cases,
    growing,
    has_opposed_growth,
    has_tails,
    log_apart,
)
from flowopt.symbolic.rewrites.logistic import binomial, use_sigmoids
from flowopt.symbolic.terms import exp, greatest, log, magnitude, powers, unsigned
from flowopt.symbolic.trees import find, rebuild, remembered, size, substitution, symbols_of
from flowopt.symbolic.unary import ARGUMENT, unary

_LARGEST = 200
_LARGE_LOGARITHM = 200
_NOTHING: Fixed = frozenset()


@remembered
def regularize(node: sp.Expr, fixed: Fixed) -> sp.Expr:
    """The same function, with its limits at removable singularities, and derivatives that float64 can evaluate.

    Parameters
    ----------
    node
        In the named or the vector form. A formula without such places comes back as it is.
    fixed
        The parameters. A denominator that holds only these is left alone.
    """
    return _from_the_root(_in_tails, _from_the_root(_without_singularities, node, fixed), fixed)


def has_removable_singularity(node: sp.Expr, fixed: Fixed) -> bool:
    return _from_the_root(_without_singularities, node, fixed) != node


def regular_margin(condition: sp.Expr, fixed: Fixed) -> sp.Expr:
    """`regularize` for a condition, which must also keep its sign where it overflows."""
    return by_cases(condition, fixed) if has_opposed_growth(condition, fixed) else regularize(condition, fixed)


@remembered
def _from_the_root(rule: Callable[[sp.Expr, Fixed], sp.Expr | None], node: sp.Expr, fixed: Fixed) -> sp.Expr:
    """Applies a rule to the largest parts that it takes."""
    if not (singular_parts(node) or _has_growth(node)):
        return node
    groups = sp.sift(node.args, lambda term: symbols_of(term) - fixed) if node.is_Add else {}
    keys = groups.keys() - {_NOTHING}
    is_tried = node.is_Mul or node.is_Pow or node.func in (sp.log, *SLOW) or (keys and frozenset.intersection(*keys))
    if is_tried and size(node) <= _LARGEST and (found := rule(node, fixed)) is not None:
        return found
    if len(keys) > 1:
        sums = [sp.Add(*terms) for terms in groups.values()]
        results = [_from_the_root(rule, total, fixed) for total in sums]
        return node if results == sums else sp.Add(*results)
    new = rebuild(node, lambda part: _from_the_root(rule, part, fixed))
    if new != node and node.func == sp.log and has_tails(node, fixed):
        # The part that was rewritten hides its growth from the logarithm.
        return _either(new, _LARGE_LOGARITHM - magnitude(new), node, fixed)
    return node if new == node else _without_points(new, fixed)


def _without_points(node: sp.Expr, fixed: Fixed) -> sp.Expr:
    """where(x == 0, 1, f) as f, if that is what f now is at 0."""
    if isinstance(node, sp.Piecewise) and len(node.args) == 2:
        (first, condition), (second, otherwise) = node.args
        is_point = otherwise == sp.true and condition.func in (sp.Eq, sp.Ne)
        if is_point and is_equal_where(condition.lhs - condition.rhs, first, second, fixed):
            return second if condition.func == sp.Eq else first
    return node


@remembered
def _has_growth(node: sp.Basic) -> bool:
    return isinstance(node, GROWING) or (node.is_Pow and not node.exp.is_number) or any(map(_has_growth, node.args))


def _without_singularities(node: sp.Expr, fixed: Fixed) -> sp.Expr | None:
    parts = {part: is_pole for part, is_pole in singular_parts(node).items() if not symbols_of(part) <= fixed}
    poles = [part for part, is_pole in parts.items() if is_pole]
    logs = [term for term in node.args if node.is_Add and term.as_coeff_Mul()[1].func in (sp.log, sp.loggamma)]
    # Where exp(u) underflows, these may be 0/0 or the logarithm of 0.
    underflowing = [*parts, *([node] if node.is_Mul and any(factor.func == sp.exp for factor in node.args) else [])]
    if not (poles or (parts and len(logs) > 1) or any(map(_is_nested, underflowing))):
        return None
    if (found := _by_series(node, fixed)) is not None:
        return found
    regular = [term for term in node.args if node.is_Add and not any(singular_parts(term).values())]
    if 0 < len(regular) < len(node.args) - 1:
        found = _without_singularities(node - sp.Add(*regular), fixed)
        return None if found is None else found + regularize(sp.Add(*regular), fixed)
    for u, image in images(node, vanishing_arguments(poles, fixed), fixed):
        own, rest = image.as_independent(ARGUMENT)[::-1] if node.is_Mul else (image, sp.S.One)
        with suppress(NoSeriesError):
            near, test, far = map(substitution({ARGUMENT: u}), (*RemovablePole(own).written(_function), own))
            return _either(near, test, far, fixed) * regularize(rest, fixed)
    return None


@remembered
def _is_nested(node: sp.Basic) -> bool:
    """Whether an exponential stands in another function or in a power of a sum."""
    is_outer = node.is_Function or (node.is_Pow and node.base.is_Add and node.exp != -1)
    return any(_has_growth(argument) if is_outer else _is_nested(argument) for argument in node.args)


def _by_series(node: sp.Expr, fixed: Fixed) -> sp.Expr | None:
    """The node with a part of it as a function of one argument, if that has a removable singularity."""
    factored = _with_expm1(node)
    for u, image in inner_images(factored, fixed):
        back = substitution({ARGUMENT: u})
        own, rest = _separated(image)
        rest = back(rest)
        may_underflow = any(factor.func == sp.exp for factor in sp.Mul.make_args(u))
        is_nested = may_underflow and any(part != ARGUMENT and _is_nested(back(part)) for part in singular_parts(own))
        if is_nested and not node.is_Mul and (count := logarithms_at_zero(own)):
            own, rest = own - count * log(magnitude(ARGUMENT)), rest + count * log_apart(u, is_signed=False)
        if found := patches(own):
            near = (sp.Mul if node.is_Mul else sp.Add)(_function(own, u), regularize(rest, fixed))
            # Far out, the argument or the two parts could overflow or cancel.
            is_unbounded = may_underflow or any(
                p.is_negative for b, p in powers(u).items() if not symbols_of(b) <= fixed
            )
            if is_unbounded or (factored != node and rest != 0) or (node.is_Mul and growing(rest, fixed)):
                return _either(near, back(greatest(*(patch.test for patch in found))), node, fixed)
            return near
    return None


def _either(near: sp.Expr, test: sp.Expr, far: sp.Expr, fixed: Fixed) -> sp.Expr:
    return near if test == 1 else IfPositive(test, near, by_cases(far, fixed))


def _with_expm1(node: sp.Expr) -> sp.Expr:
    """exp(p) - exp(q) as exp(q)*(exp(p - q) - 1), which vanishes with one argument."""
    factored = {}
    for total in find(node, lambda part: part.is_Add and len(part.args) == 2):
        (a, p), (b, q) = (term.as_coeff_Mul() for term in total.args)
        if a == -b and p.func == q.func == sp.exp and not (gap := sp.factor_terms(p.exp - q.exp)).is_number:
            factored[total] = a * q * (exp(gap) - 1) if not (p.exp / q.exp).is_number else total
    return substitution(factored)(node)


def _separated(image: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """The part that is a function of `ARGUMENT` alone, and the other factor or term."""
    if image.func == sp.log and image.args[0].is_Mul and symbols_of(image) != {ARGUMENT}:
        own, rest = _separated(image.args[0])
        return log(magnitude(own)), log_apart(rest, is_signed=False)
    parts, join = (image.args, image.func) if image.is_Add or image.is_Mul else ((image,), sp.Add)
    own, rest = sp.sift(parts, lambda part: symbols_of(part) <= {ARGUMENT}, binary=True)
    return join(*own), join(*rest)


def _function(body: sp.Expr, u: sp.Expr) -> sp.Expr:
    """A function of one argument at u, by its series near their centers and by cases in its tails."""
    found = patches(body)
    whole = by_cases(body, _NOTHING)
    for patch in found:
        whole = patch.series if patch.test == 1 else IfPositive(patch.test, patch.series, whole)
    # A norm has no derivative at 0, but an even function of it does.
    is_norm = any(base.func == sp.Abs or not power.is_Integer for base, power in powers(u).items())
    if is_norm and any(map(_is_even, found)):
        return unary(substitution({ARGUMENT: sp.sqrt(ARGUMENT)})(whole), u**2)
    return unary(whole, u)


def _is_even(patch: Patch) -> bool:
    return isinstance(patch.series, Polynomial) and patch.series.args[0].as_coeff_Mul()[1] == ARGUMENT**2


def _in_tails(node: sp.Expr, fixed: Fixed) -> sp.Expr | None:
    if not has_tails(node, fixed) or not _needs_cases(use_sigmoids(node), fixed):
        return None
    # Terms in different symbols would multiply one another's cases.
    if len({symbols_of(term) - fixed for term in sp.Add.make_args(node) if has_tails(term, fixed)}) > 1:
        return None
    for u, image in inner_images(node, fixed):
        if symbols_of(image) == {ARGUMENT} and has_tails(image, _NOTHING):
            return unary(by_cases(image, _NOTHING), u)
    return by_cases(node, fixed)


def _needs_cases(node: sp.Expr, fixed: Fixed) -> bool:
    """Whether the tails are other than those that `stabilize` keeps right without branches."""
    if node.func == sp.log and node.args[0].is_Add:
        weights, heads = zip(*(term.as_coeff_Mul() for term in node.args[0].args), strict=True)
        if sum(weights) == 0 and all(head.func in (Sigmoid, sp.tanh) for head in heads):
            return True
    if node.is_Add or (node.is_Mul and sum(bool(growing(factor, fixed)) for factor in node.args) < 2):
        return any(_needs_cases(part, fixed) for part in node.args)
    if not has_tails(node, fixed):
        return False
    inner = unsigned(node.args[0]) if node.func == sp.log else node
    parts = {part for part in growing(inner, fixed) if part.func != sp.tanh}
    if node.func in SLOW or any(isinstance(part, SPECIAL) for part in parts):
        return True
    is_simple = (inner.func == sp.cosh and not _is_nested(inner)) or binomial(inner)
    if is_simple or len({symbols_of(part) - fixed for part in parts}) != 1:
        return False
    # Sums of Gaussians are left to `stabilize`, which is right but for a share of their largest curvature.
    is_gaussian = all(part.func == sp.exp for part in parts) and any(find(part, _is_square) for part in parts)
    return not (is_gaussian and find(inner, lambda part: part.is_Add and bool(growing(part, fixed))))


def _is_square(node: sp.Basic) -> bool:
    return bool(node.is_Pow and node.exp == 2)
