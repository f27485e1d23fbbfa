"""Rewrite a formula, before it is differentiated, around its removable singularities and in its tails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import sympy as sp

from flowopt.symbolic.functions import IfPositive
from flowopt.symbolic.regular.arguments import images, inner_arguments, is_equal_where, vanishing_arguments
from flowopt.symbolic.regular.patches import EXPONENTIALS, Patch, can_vanish, is_nested, patches, singular_parts
from flowopt.symbolic.regular.quotients import Quotient
from flowopt.symbolic.regular.tails import SPECIAL, Fixed, by_cases, growing, has_tails, is_contest, log_apart
from flowopt.symbolic.regular.taylor import NoSeriesError
from flowopt.symbolic.rewrites.logistic import binomial, use_sigmoids
from flowopt.symbolic.rewrites.terms import exp, greatest, log, magnitude, powers, rebuild, unsigned
from flowopt.symbolic.trees import find, remembered, size, substitution, symbols_of
from flowopt.symbolic.unary import ARGUMENT, unary

_LARGEST = 200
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
    return by_cases(condition, fixed) if is_contest(condition, fixed) else regularize(condition, fixed)


@remembered
def _from_the_root(rule: Callable[[sp.Expr, Fixed], sp.Expr | None], node: sp.Expr, fixed: Fixed) -> sp.Expr:
    """Applies a rule to the largest parts that it takes."""
    if not (singular_parts(node) or _has_growth(node)):
        return node
    groups = sp.sift(node.args, lambda term: symbols_of(term) - fixed) if node.is_Add else {}
    keys = groups.keys() - {_NOTHING}
    is_tried = node.is_Mul or node.is_Pow or node.func == sp.log or (keys and frozenset.intersection(*keys))
    if is_tried and size(node) <= _LARGEST and (found := rule(node, fixed)) is not None:
        return found
    if len(keys) > 1:
        sums = [sp.Add(*terms) for terms in groups.values()]
        results = [_from_the_root(rule, total, fixed) for total in sums]
        return node if results == sums else sp.Add(*results)
    new = rebuild(node, lambda part: _from_the_root(rule, part, fixed))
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
    return isinstance(node, (*EXPONENTIALS, *SPECIAL)) or any(map(_has_growth, node.args))


def _without_singularities(node: sp.Expr, fixed: Fixed) -> sp.Expr | None:
    parts = [part for part in singular_parts(node) if not symbols_of(part) <= fixed and can_vanish(part)]
    below = [p.base for p in find(node, lambda p: p.is_Pow and p.base in parts and p.exp.is_negative)] if parts else []
    logs = [term for term in node.args if node.is_Add and term.as_coeff_Mul()[1].func == sp.log]
    if not (below or (parts and len(logs) > 1) or any(map(is_nested, parts))):
        return None
    factored = _with_expm1(node)
    for u, image in images(factored, inner_arguments(factored), fixed):
        own, rest = _separated(image)
        if found := patches(own):
            back = substitution({ARGUMENT: u})
            near = (sp.Mul if node.is_Mul else sp.Add)(_function(own, u), regularize(back(rest), fixed))
            if (factored == node or rest == 0) and not (node.is_Mul and growing(rest, fixed)):
                return near
            # Far out, the two parts would overflow or cancel.
            return _either(near, back(greatest(*(patch.test for patch in found))), node, fixed)
    for u, image in images(node, vanishing_arguments(below, fixed), fixed):
        own, rest = image.as_independent(ARGUMENT)[::-1] if node.is_Mul else (image, sp.S.One)
        with suppress(NoSeriesError):
            near, test, far = map(substitution({ARGUMENT: u}), (*Quotient(own).written(_function), own))
            return _either(near, test, far, fixed) * regularize(rest, fixed)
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
    if any(base.func == sp.Abs or not power.is_Integer for base, power in powers(u).items()) and _is_even(found):
        return unary(substitution({ARGUMENT: sp.sqrt(ARGUMENT)})(whole), u**2)
    return unary(whole, u)


def _is_even(found: Sequence[Patch]) -> bool:
    return any(patch.center == 0 and not patch.series.args[0].as_coeff_Mul()[1].is_Atom for patch in found)


def _in_tails(node: sp.Expr, fixed: Fixed) -> sp.Expr | None:
    if not has_tails(node, fixed) or not _needs_cases(use_sigmoids(node), fixed):
        return None
    # Terms in different symbols would multiply one another's cases.
    if len({symbols_of(term) - fixed for term in sp.Add.make_args(node) if has_tails(term, fixed)}) > 1:
        return None
    for u, image in images(node, inner_arguments(node), fixed):
        if symbols_of(image) == {ARGUMENT} and has_tails(image, _NOTHING):
            return unary(by_cases(image, _NOTHING), u)
    return by_cases(node, fixed)


def _needs_cases(node: sp.Expr, fixed: Fixed) -> bool:
    """Whether the tails are other than those that `stabilize` keeps right without branches."""
    if not has_tails(node, fixed):
        return False
    if node.is_Add or (node.is_Mul and sum(bool(growing(factor, fixed)) for factor in node.args) < 2):
        return any(_needs_cases(part, fixed) for part in node.args)
    inner = unsigned(node.args[0]) if node.func == sp.log else node
    parts = {part for part in growing(inner, fixed) if part.func != sp.tanh}
    if any(isinstance(part, SPECIAL) for part in parts):
        return True
    if inner.func == sp.cosh or binomial(inner) or len({symbols_of(part) - fixed for part in parts}) != 1:
        return False
    exponents = [part.args[0] for part in parts if part.func == sp.exp]
    return len(exponents) < len(parts) or not any(
        p.is_Pow and p.exp == 2 for e in exponents for p in sp.preorder_traversal(e)
    )
