"""Sums of exponentials, with the largest exponent taken out before a logarithm or a division."""

from __future__ import annotations

from itertools import product

import sympy as sp

from flowopt.symbolic.arrays import CONTRACTIONS, Largest, Total, axis_of, operand_axis, split_scalar_factor
from flowopt.symbolic.functions import Expm1, Group, IfPositive, Log1p
from flowopt.symbolic.selections import Selection
from flowopt.symbolic.terms import (
    SEARCHED_TERMS,
    coefficient,
    distributed,
    exp,
    greatest,
    grouped,
    log,
    magnitude,
    powers,
)
from flowopt.symbolic.trees import rebuild, remembered

_GROWING = (sp.exp, sp.cosh, sp.sinh)


@remembered
def shift_exponentials(node: sp.Expr) -> sp.Expr:
    """Rewrite log-sum-exp, softmax and their like."""
    if node.is_Atom:
        return node
    if isinstance(node, sp.log):
        factors = sp.Mul.make_args(node.args[0])
        if any(_is_positive_sum(factor.base if factor.is_Pow else factor) for factor in factors):
            shift, rest = _split(node.args[0])
            return shift + _log_of_rest(rest, shift)
    elif node.is_Mul or node.is_Pow:
        growing = [factor for factor in sp.Mul.make_args(node) if _grows(factor)]
        sums = [f.exp for f in growing if f.is_Pow and (_is_positive_sum(f.base) or f.base.func == sp.cosh)]
        # A root or a quotient can be finite although its parts overflow.
        if any(not power.is_Integer or (power < 0 and len(growing) > 1) for power in sums):
            shift, rest = _split(node)
            return rest * exp(shift)
    elif node.is_Add and len(node.args) <= SEARCHED_TERMS and (relative := _relative_to_a_term(node)):
        return shift_exponentials(relative)
    elif node.is_Add and len(node.args) <= SEARCHED_TERMS and (centered := _less_its_mean(node)):
        return centered
    return rebuild(node, shift_exponentials)


def _relative_to_a_term(node: sp.Add) -> sp.Expr | None:
    """log(exp(u) + exp(v)) - u as log(1 + exp(v - u))."""
    for term in node.args:
        for factor in sp.Mul.make_args(term):
            if isinstance(factor, sp.log) and (total := factor.args[0]).is_Add and _is_positive_sum(total):
                weight = term / factor
                for u in (part.args[0] for part in total.args if isinstance(part, sp.exp)):
                    if set(sp.Add.make_args(-weight * u)) <= set(node.args):
                        ratio = sp.Add(*(sp.powsimp(part * exp(-u)) for part in total.args))
                        return node - term + weight * u + weight * log(ratio)
    return None


def _less_its_mean(node: sp.Add) -> sp.Expr | None:
    """k*(u - the mean of u under a softmax), which cancels at the entry that has nearly all the weight."""
    for term in node.args:
        factors = powers(term)
        masses = [base for base, power in factors.items() if power.is_Integer and power < -1 and _is_positive_sum(base)]
        moments = [base for base, power in factors.items() if power == 1 and _is_sum(base)] if masses else []
        for mass, moment, other in product(masses, moments, node.args):
            u = -other / term * moment / mass
            if not _grows(u) and (gap := _gap_to_the_mean(u, moment, mass)) is not None:
                return shift_exponentials(node - term - other) + shift_exponentials(other / u) * gap
    return None


def _gap_to_the_mean(u: sp.Expr, moment: sp.Expr, mass: sp.Expr) -> sp.Expr | None:
    """u - moment/mass, as a weighted sum of differences."""
    parts = sp.Add.make_args(mass)
    if not isinstance(moment, Total):
        entries = {part: sp.Add(*(t / part for t in moment.args if not _grows(t / part))) for part in parts}
        if len(parts) > SEARCHED_TERMS or distributed(sp.Add(*map(sp.Mul, entries, entries.values()))) != moment:
            return None
        return sp.Add(*(grouped(u - entry) * shift_exponentials(part / mass) for part, entry in entries.items()))
    scale, entry = split_scalar_factor(u)
    weight, axis = moment.operand / entry, moment.args[1]
    if scale != 1 or axis_of(weight) != axis or Total(weight, axis) not in parts:
        return None
    level = _split(weight)[0]
    top = Largest(IfPositive(Largest(level, axis) - grouped(level), -sp.oo, u), axis)
    gap, rest = Group(u - top), shift_exponentials((mass - Total(weight, axis)) / mass)
    return Group(gap - Total(gap * shift_exponentials(weight / mass), axis) + top * rest)


def _is_sum(node: sp.Expr) -> bool:
    return (node.is_Add or isinstance(node, Total)) and _grows(node)


def _log_of_rest(rest: sp.Expr, shift: sp.Expr) -> sp.Expr:
    one = exp(-shift)
    return Log1p(rest - one + Expm1(-shift)) if rest.is_Add and one in rest.args else log(rest)


@remembered
def _grows(node: sp.Expr) -> bool:
    """Whether a node is built from exponentials by sums, products and powers."""
    if node.is_Add or node.is_Mul:
        return any(map(_grows, node.args))
    if isinstance(node, CONTRACTIONS):
        # A slice may leave out the largest element.
        return not (isinstance(node, Largest) or isinstance(node.args[0], Selection)) and _grows(node.operand)
    return _grows(node.base) if node.is_Pow else isinstance(node, _GROWING) and not node.is_number


@remembered
def _is_positive_sum(node: sp.Expr) -> bool:
    return _is_sum(node) and all(coefficient(term) > 0 for term in sp.Add.make_args(node))


@remembered
def _split(node: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """(shift, rest) with node = exp(shift)*rest, where no exponential in the rest exceeds 1."""
    if not _grows(node):
        return sp.S.Zero, shift_exponentials(node)
    if isinstance(node, sp.exp):
        factor, exponent = shift_exponentials(node.args[0]).as_content_primitive()
        return factor * (grouped(exponent) if exponent.is_Add else exponent), sp.S.One
    if isinstance(node, sp.cosh | sp.sinh):
        u = shift_exponentials(node.args[0])
        size = magnitude(u)
        odd = -sp.sign(u, evaluate=False) * Expm1(-2 * size)
        return size, (odd if isinstance(node, sp.sinh) else 1 + exp(-2 * size)) / 2
    if node.is_Pow:
        shift, rest = _split(node.base)
        power = shift_exponentials(node.exp)
        return power * shift, rest**power
    if isinstance(node, CONTRACTIONS):
        shift, rest = _split(node.operand)
        top = shift if axis_of(shift) is None else Largest(shift, operand_axis(node))
        return top, node.with_operand(rest * exp(shift - top))
    shifts, rests = zip(*map(_split, node.args), strict=True)
    if node.is_Mul:
        return sp.Add(*shifts), sp.Mul(*rests)
    top = greatest(*shifts)
    # Of two opposed terms, one is exp(0), and expm1 keeps their difference.
    scaled = Expm1 if len(rests) == 2 and rests[0] == -rests[1] else exp
    return top, sp.Add(*(rest * scaled(shift - top) for shift, rest in zip(shifts, rests, strict=True)))
