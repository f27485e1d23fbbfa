"""Products that are finite although their factors are not: norms, and zero times infinity."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import permutations

import sympy as sp

from flowopt.symbolic.arrays import CONTRACTIONS, Largest, Total, axis_of
from flowopt.symbolic.functions import Expm1, Group, HeldExp, Hypot, IfPositive, Log1p, LogRatio, Sigmoid, Times
from flowopt.symbolic.terms import coefficient, greatest, magnitude, multiply, powers, unsigned, without
from flowopt.symbolic.trees import product, rebuild, remembered, symbols_of


@dataclass(frozen=True)
class _Norm:
    """A sum of powers, as size**degree * rest with a rest of moderate size."""

    size: sp.Expr
    degree: sp.Expr
    rest: sp.Expr
    # The size, or 1 at the origin.
    divisor: sp.Expr
    # The bases that grow with the size.
    bases: frozenset[sp.Expr]


@remembered
def scale_norms(node: sp.Expr) -> sp.Expr:
    """Take the largest entry out of each root of a sum of powers, and out of the factors that it divides."""
    if not (node.is_Mul or node.is_Pow):
        return _scale_logarithm(rebuild(node, scale_norms))
    # The powers of a product must be seen together.
    old = sp.Mul.make_args(node)
    new = tuple(rebuild(factor, scale_norms) if factor.is_Pow else scale_norms(factor) for factor in old)
    return _scale_product(_merge_magnitudes(node if new == old else product(*new)))


@remembered
def divide_first(node: sp.Expr) -> sp.Expr:
    """Pair each denominator that is a sum with a factor that grows with it, so that neither overflows alone."""
    node = rebuild(node, divide_first)
    factors = powers(node) if node.is_Mul else {}
    whole = [base for base, exponent in factors.items() if exponent.is_Integer]
    is_lone = sum(factors[base] for base in whole if factors[base] > 0) == 1
    quotients = []
    for above, below in permutations(whole, 2):
        count = min(factors[above], -factors[below])
        if count > 0 and below.is_Add and (quotient := _quotient(above, below, is_lone=is_lone)) is not None:
            quotients.append(Group(quotient) ** count)
            factors[above] -= count
            factors[below] += count
    return sp.Mul(coefficient(node), multiply(factors), *quotients) if quotients else node


def _quotient(above: sp.Expr, below: sp.Add, *, is_lone: bool) -> sp.Expr | None:
    """u/(1 + u^2) as 1/(1/u + u), and u/(1 + u) as it is if there are more factors to keep apart."""
    constant, rest = below.as_coeff_Add()
    if not any(exponent.is_Integer and exponent > 1 for term in below.args for exponent in powers(term).values()):
        return None if is_lone or symbols_of(above).isdisjoint(symbols_of(below)) else above / below
    if constant * coefficient(rest) > 0 and powers(rest).keys() == {above}:
        return 1 / (constant / above + rest / above)
    return None


@remembered
def take_limits(node: sp.Expr) -> sp.Expr:
    """Make u*log(v) and sign(u)*|u|^p vanish where u does."""
    node = rebuild(node, take_limits)
    return _vanish(node) if node.is_Mul else node


def _merge_magnitudes(node: sp.Expr) -> sp.Expr:
    """u*|u|^p as sign(u)*|u|^(p + 1)."""
    factors = powers(node)
    for base, exponent in factors.items():
        count = factors.get(base.args[0]) if isinstance(base, sp.Abs) else None
        if count is not None and count.is_Integer and not (exponent.is_Rational and exponent * count > 0):
            (u,) = base.args
            sign = sp.sign(u, evaluate=False) ** (count % 2)
            node = without(node, u, base) * sign * base ** (exponent + count)
    return node


def _scale_logarithm(node: sp.Expr) -> sp.Expr:
    """log(1 + u^2) as 2*log(1 + |u|) where the square would overflow, with one logarithm for both."""
    if isinstance(node, Log1p) and (power := node.args[0]).is_Pow and power.exp.is_Integer and power.exp > 1:
        overflows = Group(power) - 2**1000
        return IfPositive(overflows, power.exp, 1) * Log1p(IfPositive(overflows, magnitude(power.base), power))
    return node


def _scale_product(node: sp.Expr) -> sp.Expr:
    for base in powers(node):
        # An earlier norm may have scaled this one away.
        exponent = powers(node).get(base, sp.S.Zero)
        if not exponent.is_Integer and (norm := _norm(base)):
            others, degree = without(node, base), sp.S.Zero
            if not (exponent.is_Rational and exponent > 0):
                others, degree = _scaled(others, norm)
            degree += norm.degree * exponent
            node = others * norm.rest**exponent * norm.size ** (degree if degree.is_Atom else sp.cancel(degree))
    return node


def _scaled(term: sp.Expr, norm: _Norm) -> tuple[sp.Expr, sp.Expr]:
    """(scaled, degree) with term = scaled * size**degree."""
    factors, degree = [coefficient(term)], sp.S.Zero
    for base, exponent in powers(term).items():
        if unsigned(base) in norm.bases and not exponent.is_negative:
            base, degree = Group(base / norm.divisor), degree + exponent
        elif exponent.is_Integer and exponent > 0:
            base, inner = _scaled_sum(base, norm)
            degree += exponent * inner
        factors.append(base**exponent)
    return sp.Mul(*factors), degree


def _scaled_sum(node: sp.Expr, norm: _Norm) -> tuple[sp.Expr, sp.Expr]:
    """`_scaled` for a sum whose terms have one degree, or a sum over an axis."""
    if node.is_Add:
        terms, degrees = zip(*(_scaled(term, norm) for term in node.args), strict=True)
        if len(set(degrees)) == 1 and degrees[0] != 0:
            return sp.Add(*terms), degrees[0]
        # Where the size is never 0, the terms of lower degree can be divided by it.
        if norm.divisor == norm.size and all(coefficient(t) > 0 for t in terms) and all(k.is_Integer for k in degrees):
            top = max(degrees)
            return sp.Add(*(term * norm.size ** (k - top) for term, k in zip(terms, degrees, strict=True))), top
    if isinstance(node, CONTRACTIONS) and not isinstance(node, Largest) and axis_of(norm.size) is None:
        operand, degree = _scaled(node.operand, norm)
        return node.with_operand(operand), degree
    return node, sp.S.Zero


@remembered
def _norm(radicand: sp.Expr) -> _Norm | None:
    """Read a sum, also over an axis, as weighted powers of one degree plus constants."""
    terms = sp.Add.make_args(radicand)
    if not (radicand.is_Add or isinstance(radicand, Total)) or any(coefficient(t) < 0 for t in terms):
        return None
    totals = [next((f for f in sp.Mul.make_args(term) if isinstance(f, Total)), None) for term in terms]
    bodies = [term if total is None else total.operand for term, total in zip(terms, totals, strict=True)]
    exponents = (e for body in bodies for e in _folded_powers(body).values())
    degree = next((e for e in exponents if not (e.is_Rational and e <= 1)), None)
    if degree is None:
        return None
    weights, entries = zip(*(_weighted_power(body, degree) for body in bodies), strict=True)
    bases = frozenset(unsigned(b) for entry in entries for b, e in powers(entry).items() if e > 0)
    constants = [term for term, entry in zip(terms, entries, strict=True) if entry == 1]
    if any(symbols_of(term) & symbols_of(entry) for term in constants for entry in entries):
        return None
    is_hypot = degree == 2 and totals == [None, None] and all(weight.is_Rational for weight in weights)
    if is_hypot:
        size = Hypot(*(sp.sqrt(weight) * entry for weight, entry in zip(weights, entries, strict=True)))
    else:
        sizes = zip(map(magnitude, entries), totals, strict=True)
        size = greatest(*(s if total is None or s == 1 else Largest(s, total.args[1]) for s, total in sizes))
    divisor = size if constants else IfPositive(size, size, 1)
    if is_hypot:
        return _Norm(size, degree, sp.S.One, divisor, bases)
    parts = [weight * Group(entry / divisor) ** degree for weight, entry in zip(weights, entries, strict=True)]
    rest = sp.Add(
        *(
            part if total is None else term / total * total.with_operand(part)
            for part, term, total in zip(parts, terms, totals, strict=True)
        )
    )
    return _Norm(size, degree, rest if constants else IfPositive(size, rest, 1), divisor, bases)


def _weighted_power(term: sp.Expr, degree: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """(weight, u) with term = weight * u**degree."""
    counts = {base: exponent / degree for base, exponent in _folded_powers(term).items()}
    if degree.is_Integer:
        counts = {base: count for base, count in counts.items() if count.is_Integer}
    else:
        # Only whole powers of a product are sure to split.
        counts = dict([(base, count) for base, count in counts.items() if count == 1][:1])
    taken = {*counts, *(unsigned(base) for base in counts if unsigned(base) not in _folded_powers(term))}
    return without(term, *taken), multiply(counts)


def _folded_powers(term: sp.Expr) -> dict[sp.Expr, sp.Expr]:
    """The powers of a term that are not numbers, with |u|^3 where SymPy writes u^2*|u|."""
    factors = {base: exponent for base, exponent in powers(term).items() if not base.is_number}
    for base in list(factors):
        if isinstance(base, sp.Abs) and factors.get(base.args[0], sp.S.One).is_even:
            factors[base] += factors.pop(base.args[0])
    return factors


def _vanish(node: sp.Expr) -> sp.Expr:
    factors = powers(node)
    singular = {base: e for base, e in factors.items() if e.is_Integer and e > 0 and _is_logarithmic(base)}
    zeros = {b: e for b, e in factors.items() if b not in singular and not (e.is_negative or b.is_number)}
    if singular and zeros:
        others = {base: e for base, e in factors.items() if base not in singular and base not in zeros}
        return coefficient(node) * multiply(others) * Times(multiply(zeros), multiply(singular))
    fading = {base: e for base, e in factors.items() if _fades_doubly(base, e)}
    if fading and any(base.has(sp.exp, HeldExp, sp.sinh, sp.cosh) for base in factors.keys() - fading.keys()):
        return Times(multiply(fading), without(node, *fading))
    for base, exponent in factors.items():
        if isinstance(base, sp.Abs) and not (exponent.is_Rational and exponent > 0):
            sign = sp.sign(*base.args, evaluate=False)
            if factors.get(sign) == 1:
                node = without(node, sign, base) * Times(sign, base**exponent)
                continue
        # The factor that the power rule brought down, as in (p - 1)*u^(p - 2).
        if symbols_of(exponent) and factors.get(exponent + 1) == 1 and base in powers(node):
            node = without(node, exponent + 1, base) * Times(exponent + 1, base**exponent)
    return node


def _fades_doubly(base: sp.Expr, exponent: sp.Expr) -> bool:
    """Whether a factor is like exp(-exp(u)), which no overflow of exp(u) makes up for."""
    heads = (sp.sinh, sp.cosh, Expm1) if exponent.is_negative else (sp.exp, HeldExp, Sigmoid, sp.erfc)
    return isinstance(base, heads) and base.args[0].has(sp.exp, HeldExp, sp.sinh, sp.cosh)


@remembered
def _is_logarithmic(node: sp.Expr) -> bool:
    """Whether a factor can be infinite, but only as slowly as a logarithm."""
    if node.is_Add:
        factors = [item for term in node.args for item in powers(term).items()]
        tame = all(exponent.is_Integer and exponent > 0 for _, exponent in factors)
        return tame and any(_is_logarithmic(base) for base, _ in factors)
    if isinstance(node, Group):
        return _is_logarithmic(node.args[0])
    return isinstance(node, sp.log | Log1p | LogRatio | sp.atanh) and bool(symbols_of(node))
