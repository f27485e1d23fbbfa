"""Whatever is rational in 1 + exp(z), written with sigmoid(z) and sigmoid(-z).

Both lie in [0, 1] and keep their relative accuracy. They sum to 1, so a polynomial in them can be made
homogeneous, and in that form (Bernstein's) its cancellations at either end happen in the coefficients.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from math import comb

import sympy as sp

from flowopt.symbolic.functions import Expm1, Group, IfPositive, Sigmoid, Softplus
from flowopt.symbolic.terms import (
    SEARCHED_TERMS,
    coefficient,
    distributed,
    exp,
    exponentials_apart,
    log,
    magnitude,
    multiply,
    powers,
    without,
)
from flowopt.symbolic.trees import product, rebuild, remembered


@remembered
def use_sigmoids(node: sp.Expr) -> sp.Expr:
    """Rewrite ratios and logarithms of 1 ± exp(z), from the leaves up."""
    if node.is_Atom:
        return node
    node = rebuild(node, use_sigmoids)
    if node.is_Pow:
        return _reciprocal(node)
    if node.is_Mul:
        number, rest = node.as_coeff_Mul()
        return product(number, absorb_exponentials(_tangents(rest)))
    if node.is_Add:
        return _hyperbolic(node) or _cancel_asymptotes(_homogenize(node))
    return _logarithm(node) if isinstance(node, sp.log) else node


def binomial(node: sp.Expr) -> tuple[sp.Expr, int, sp.Expr] | None:
    """(c, sign, z) where the node is c*(exp(z) + sign)."""
    if node.is_Add and len(node.args) == 2:
        for constant, other in (node.args, node.args[::-1]):
            z, scale = exponentials_apart(other)
            if z != 0 and scale in (constant, -constant):
                return scale, 1 if scale == constant else -1, z
    return None


def _reciprocal(node: sp.Pow) -> sp.Expr:
    if node.exp.is_Integer and node.exp < 0 and (found := binomial(node.base)):
        scale, sign, z = found
        return scale**node.exp * (Sigmoid(-z) ** -node.exp if sign > 0 else Expm1(z) ** node.exp)
    return node


def _logarithm(node: sp.log) -> sp.Expr:
    (argument,) = node.args
    if (found := binomial(argument)) and found[0].is_Rational and found[0] > 0:
        scale, sign, z = found
        return log(scale) + Softplus(z) if sign > 0 else z + log(scale - scale * exp(-z))
    scale, rest = argument.as_coeff_Mul()
    if scale > 0 and isinstance(rest, sp.cosh):
        return log(scale) + log(rest)
    factors = powers(argument)
    sigmoids = [base for base in factors if isinstance(base, Sigmoid)]
    taken = [-factors.pop(base) * Softplus(-base.args[0]) for base in sigmoids]
    return sp.Add(*taken, log(coefficient(argument) * multiply(factors))) if taken else node


def _hyperbolic(node: sp.Add) -> sp.Expr | None:
    """exp(u) ± exp(-u) as cosh or sinh."""
    if len(node.args) == 2:
        (scale, rising), (other, falling) = (term.as_coeff_Mul() for term in node.args)
        if abs(scale) == abs(other) and isinstance(rising, sp.exp) and falling == exp(-rising.args[0]):
            return 2 * scale * (sp.cosh if scale == other else sp.sinh)(*rising.args)
    return None


def _tangents(node: sp.Expr) -> sp.Expr:
    """sinh/cosh as tanh."""
    factors = powers(node)
    for base, exponent in factors.items():
        if isinstance(base, sp.sinh) and exponent.is_Integer:
            partner = sp.cosh(*base.args, evaluate=False)
            if (factors.get(partner, sp.S.Zero) * exponent).is_negative:
                node *= (sp.tanh(*base.args, evaluate=False) * partner / base) ** exponent
    return node


@remembered
def absorb_exponentials(node: sp.Expr) -> sp.Expr:
    """Spend the exponentials of a product on its denominators."""
    for base, exponent in powers(node).items():
        if isinstance(base, Sigmoid):
            node = _in_sigmoids(node, base.args[0])
        elif isinstance(base, Expm1) and exponent.is_Integer:
            z = base.args[0]
            count, rest = _split_exponential(node, z)
            if 0 < count <= -exponent:
                node = rest * (-base / Expm1(-z)) ** count
    return node


def _split_exponential(term: sp.Expr, z: sp.Expr) -> tuple[int, sp.Expr]:
    """(k, rest) with term = exp(k*z)*rest, where k is an integer, and 0 unless it frees the rest of z."""
    exponent, rest = exponentials_apart(term)
    if exponent != 0:
        have = exponent.as_coefficients_dict()
        counts = {sp.S(have.get(part, 0)) / c for part, c in z.as_coefficients_dict().items() if part != 1}
        if len(counts) == 1 and (count := counts.pop()).is_Integer and count != 0:
            return int(count), rest * exp(exponent - count * z)
    return 0, term


def _in_sigmoids(term: sp.Expr, z: sp.Expr) -> sp.Expr:
    """A product with sigmoid(z)/sigmoid(-z) for exp(z), also in the sums among its factors."""
    count, rest = _split_exponential(term, z)
    factors: dict[sp.Expr, sp.Expr] = {}
    for base, exponent in powers(rest).items():
        if base.is_Add and exponent.is_Integer:
            changed = sp.Add(*(_in_sigmoids(part, z) for part in base.args))
            if changed != base:
                base = _bernstein(sp.Add.make_args(changed), z)
        factors[base] = factors.get(base, 0) + exponent
    if count == 0 and factors == powers(rest):
        return term
    return sp.Mul(coefficient(rest), multiply(factors), (Sigmoid(z) / Sigmoid(-z)) ** count)


def _homogenize(node: sp.Add) -> sp.Expr:
    groups: dict[sp.Expr, list[sp.Expr]] = defaultdict(list)
    free: list[sp.Expr] = []
    for term in node.args:
        arguments = _sigmoid_arguments(term)
        (groups[arguments.pop()] if len(arguments) == 1 else free).append(term)
    if not groups:
        return node
    for terms in groups.values():
        if len(terms) > 1:
            terms[:] = [part for term in terms for part in _opened(term)]
    if len(node.args) <= SEARCHED_TERMS:
        for terms in groups.values():
            opposed, free = sp.sift(free, partial(_opposes, terms), binary=True)
            terms += opposed
    return sp.Add(*free, *(_bernstein(terms, z) for z, terms in groups.items()))


def _sigmoid_arguments(term: sp.Expr) -> set[sp.Expr]:
    return {_unsigned(base.args[0]) for base in powers(term) if isinstance(base, Sigmoid)}


@remembered
def _unsigned(z: sp.Expr) -> sp.Expr:
    return -z if z.could_extract_minus_sign() else z


def _opened(term: sp.Expr) -> list[sp.Expr]:
    """A term multiplied out over a sum of sigmoids among its factors."""
    for base, exponent in powers(term).items():
        if base.is_Add and exponent == 1 and all(map(_sigmoid_arguments, base.args)):
            return [without(term, base) * part for part in base.args]
    return [term]


def _opposes(terms: list[sp.Expr], free: sp.Expr) -> bool:
    """Whether a term without sigmoids looks like minus the limit of one with them."""
    return any(
        coefficient(free) * coefficient(term) < 0
        and all(isinstance(base, Sigmoid) or base in powers(free) for base in powers(term))
        for term in terms
    )


def _bernstein(terms: Sequence[sp.Expr], z: sp.Expr) -> sp.Expr:
    rising, falling = Sigmoid(z), Sigmoid(-z)
    monomials = []
    for term in terms:
        factors = powers(term)
        a, b = factors.pop(rising, sp.S.Zero), factors.pop(falling, sp.S.Zero)
        if len(terms) == 1 or not (a.is_Integer and b.is_Integer and abs(a) + abs(b) <= 16):
            return sp.Add(*terms)
        monomials.append((int(a), int(b), coefficient(term) * multiply(factors)))
    low_a, low_b = min(a for a, _, _ in monomials), min(b for _, b, _ in monomials)
    degree = max(a + b for a, b, _ in monomials) - low_a - low_b
    weights = [sp.S.Zero] * (degree + 1)
    for a, b, weight in monomials:
        missing = degree - (a - low_a) - (b - low_b)
        for k in range(missing + 1):
            weights[a - low_a + k] += comb(missing, k) * weight
    kept = {k: weight for k, weight in enumerate(weights) if distributed(weight) != 0}
    if not kept:
        return sp.S.Zero
    first, last = min(kept), max(kept)
    if last == first + 1 and kept[first] + kept[last] == 0:
        core = kept[last] * sp.tanh(z / 2, evaluate=False)
    else:
        core = sp.Add(*(weight * rising ** (k - first) * falling ** (last - k) for k, weight in kept.items()))
    return core * rising ** (low_a + first) * falling ** (low_b + degree - last)


def _cancel_asymptotes(node: sp.Expr) -> sp.Expr:
    """softplus(z) - y*z: take the multiples of z together, before the small remainder is added."""
    terms = sp.Add.make_args(node)
    for term in terms if len(terms) <= SEARCHED_TERMS else ():
        for base, exponent in powers(term).items():
            if isinstance(base, Softplus) and exponent == 1:
                z, weight = base.args[0], term / base
                linear, others = sp.sift([t for t in terms if t != term], partial(_is_multiple, z), binary=True)
                if linear:
                    asymptote = IfPositive(z, _collected(linear, weight, z), sp.Add(*linear))
                    return sp.Add(*others, asymptote, weight * Group(Softplus(-magnitude(z))))
    return node


def _collected(terms: list[sp.Expr], weight: sp.Expr, z: sp.Expr) -> sp.Expr:
    """sum(terms) + weight*z, with z as a factor only once."""
    rest = []
    for term in terms:
        sign = next((s for s in (1, -1) if powers(s * z).items() <= powers(term).items()), 0)
        if sign:
            weight += sign * without(term, *powers(sign * z)) / coefficient(sign * z)
        else:
            rest.append(term)
    return sp.Add(weight * z, *rest)


def _is_multiple(z: sp.Expr, term: sp.Expr) -> bool:
    factors = powers(term).items()
    return any(powers(part) and powers(part).items() <= factors for part in (z, -z, *sp.Add.make_args(z)))
