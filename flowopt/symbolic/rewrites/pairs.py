"""Sums of two terms that cancel, and forms of them that do not."""

from __future__ import annotations

from collections.abc import Callable

import sympy as sp

from flowopt.symbolic.functions import Expm1, ExpRemainder, Group, HeldExp, IfPositive, LogRatio, Sigmoid, Times
from flowopt.symbolic.rewrites.logistic import absorb_exponentials
from flowopt.symbolic.terms import (
    coefficient,
    distributed,
    exp,
    greatest,
    grouped,
    log,
    magnitude,
    multiply,
    powers,
    without,
)
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.trees import symbols_of

Positive = frozenset[sp.Symbol]

# f(u) - 1, by the head of f.
_LESS_ONE: dict[type, Callable[[sp.Expr], sp.Expr]] = {
    sp.exp: Expm1,
    HeldExp: Expm1,
    sp.cosh: lambda u: 2 * sp.sinh(u / 2) ** 2,
    sp.cos: lambda u: -2 * sp.sin(u / 2) ** 2,
    sp.tanh: lambda u: -2 * Sigmoid(-2 * u),
    sp.erf: lambda u: -sp.erfc(u, evaluate=False),
}


def merge(a: sp.Expr, b: sp.Expr, positive: Positive) -> sp.Expr | None:
    """a + b as one term that does not cancel, if a rule applies. Its parts are still to be rewritten."""
    common, x, y = _common_factor(a, b)
    for first, second in ((x, y), (y, x)):
        scale = coefficient(first)
        merged = _function_and_partner(first / scale, second / scale, positive)
        if merged is not None:
            return absorb_exponentials(sp.Mul(common, scale, merged))
    if (merged := _collapsed(x, y)) is not None:
        return common * merged
    return _logarithms(a, b) or _powers_of_one_base(a, b, positive) or rationalized(a, b) or rationalized(b, a)


def factored(a: sp.Expr, b: sp.Expr) -> sp.Expr | None:
    """A difference of two monomials as a product, so that 1 - w^2 and w - w^2 stay accurate near 1."""
    if coefficient(a) * coefficient(b) > 0:
        return None
    common, x, y = _common_factor(*((a, b) if coefficient(a) > 0 else (b, a)))
    if not all(exponent.is_Integer and exponent > 0 for exponent in powers(common).values()):
        return None
    scale = coefficient(x)
    left, right = _square_root(x / scale), _square_root(-y / scale)
    if left is not None and right is not None:
        if isinstance(hyperbolic := left * right, sp.tanh):
            return common * scale * (1 if left == 1 else -1) / sp.cosh(*hyperbolic.args) ** 2
        return sp.Mul(common, scale, left - right, left + right)
    return common * (x + y) if common != 1 and (x.is_Rational or y.is_Rational) else None


def less_one(node: sp.Expr, positive: Positive) -> sp.Expr | None:
    """node - 1, for a function or a power that passes through 1."""
    if type(node) in _LESS_ONE:
        return _LESS_ONE[type(node)](*node.args)
    if node.is_Pow and not node.exp.is_Rational and Signs(positive).sign(node.base) == 1:
        return Expm1(Times(node.exp, log(node.base)))
    if node.is_Pow and node.base.is_Add and 1 in node.base.args and node.exp not in (2, -1, sp.S.Half):
        near = Expm1(node.exp * log(node.base))
        return IfPositive(sp.S.Half - magnitude(node.base - 1), near, Group(node) - 1)
    return None


def _common_factor(a: sp.Expr, b: sp.Expr) -> tuple[sp.Expr, sp.Expr, sp.Expr]:
    """(k, x, y) with a = k*x and b = k*y, where k holds shared factors and whole denominators."""
    left, right, common = powers(a), powers(b), {}
    for base in {**left, **right}:
        p, q = left.get(base, sp.S.Zero), right.get(base, sp.S.Zero)
        if (p - q).is_Integer and (p.is_Rational or 0 not in (p, q)):
            common[base] = q if p - q > 0 else p
            left[base], right[base] = p - common[base], q - common[base]
    return multiply(common), coefficient(a) * multiply(left), coefficient(b) * multiply(right)


def _function_and_partner(f: sp.Expr, partner: sp.Expr, positive: Positive) -> sp.Expr | None:
    if partner == -1:
        return less_one(f, positive)
    if f.is_Mul and set(f.args) == {u := 1 - partner, log(u)}:
        return IfPositive(u - sp.S.Half, u * ExpRemainder(-log(u)), Group(f) + partner)
    if not isinstance(f, sp.Function):
        return None
    u = f.args[0]
    if partner == 1 and isinstance(f, sp.tanh | sp.erf):
        return -_LESS_ONE[type(f)](-u)
    if partner == 1 and isinstance(f, sp.cos):
        return 2 * sp.cos(u / 2) ** 2
    if isinstance(f, sp.atan) and (side := 2 * partner / sp.pi) in (1, -1):
        return IfPositive(-side * u, -sp.atan(1 / u, evaluate=False), Group(f) + partner)
    if isinstance(f, Expm1) and partner in (1, -u):
        return exp(u) if partner == 1 else ExpRemainder(u)
    if isinstance(f, sp.log) and u.is_Add and partner == 1 - u:
        return -ExpRemainder(f)
    return None


def _collapsed(x: sp.Expr, y: sp.Expr) -> sp.Expr | None:
    """Two products multiplied out, if most of that cancels: 1/w - 1/(1 + w) has the numerator 1."""
    lengths = [len(base.args) for term in (x, y) for base in powers(term) if base.is_Add]
    if not lengths:
        return None
    opened = [distributed(x), distributed(y)]
    longest = max(len(sp.Add.make_args(part)) for part in opened)
    total = sp.Add(*opened)
    return total if len(sp.Add.make_args(total)) < min(max(lengths), longest) else None


def _logarithms(a: sp.Expr, b: sp.Expr) -> sp.Expr | None:
    """p*log(u) - q*log(v), where u and v are close at large values or on both sides of 1."""
    logs = [[f for f in sp.Mul.make_args(term) if isinstance(f, sp.log)] for term in (a, b)]
    if len(logs[0]) != 1 or len(logs[1]) != 1:
        return None
    (p, u), (q, v) = ((term / f, f.args[0]) for term, (f,) in zip((a, b), logs, strict=True))
    gap, excess = u - v, p + q
    if u + v == 2 and excess != 0:
        # The even part of log(1 + t) is of second order.
        t = u - 1
        even = excess / 2 * log(1 - t**2)
        near = even + (p - q) * sp.atanh(t, evaluate=False)
        return even if p == q else IfPositive(sp.S.Half - magnitude(t), near, Group(a) + Group(b))
    if not (symbols_of(u) & symbols_of(v) and len(sp.Add.make_args(gap)) <= 2 and (u.is_Add or v.is_Add)):
        return None
    if excess == 0:
        return p * LogRatio(u, v, gap)
    if gap.is_Rational and excess.is_Rational:
        # The smaller argument may reach 0, so it must stay with its own weight.
        return p * LogRatio(u, v, gap) + excess * log(v) if gap < 0 else _logarithms(b, a)
    return None


def _powers_of_one_base(a: sp.Expr, b: sp.Expr, positive: Positive) -> sp.Expr | None:
    """c*w^p - k*w^q, which vanishes at every w as the parameters in p - q do."""
    left, right = powers(a), powers(b)
    for base in {**left, **right}:
        p, q = left.get(base, sp.S.Zero), right.get(base, sp.S.Zero)
        if not symbols_of(p - q) or Signs(positive).sign(base) != 1:
            continue
        shared, c, k = _common_factor(without(a, base), -without(b, base))
        if not ((c - k) / (p - q)).is_Rational and c - k not in (p - q, q - p):
            continue
        rate = Times(p - q, log(base))
        gap = -sp.sign(rate, evaluate=False) * greatest(base**p, base**q) * Expm1(-magnitude(rate))
        near = c * gap + grouped(c - k) * base**q
        return shared * IfPositive(1 - magnitude(rate), near, c * Group(base**p) - k * Group(base**q))
    return None


def _square_root(term: sp.Expr) -> sp.Expr | None:
    factors, root = powers(term), sp.sqrt(coefficient(term))
    if root.is_Rational and all(exponent.is_Integer and exponent % 2 == 0 for exponent in factors.values()):
        return root * multiply({base: exponent / 2 for base, exponent in factors.items()})
    return None


def conjugate_parts(term: sp.Expr, rest: sp.Expr) -> tuple[sp.Expr, sp.Expr, sp.Expr, sp.Expr] | None:
    """(k, root, r, n): term + rest = k*(root + r) and n = root^2 - r^2, if n is shorter than root^2."""
    for root in sp.Mul.make_args(term):
        if root.is_Pow and root.exp == sp.S.Half and root.base.is_Add:
            weight = term / root
            r = sp.Add(*(part / weight for part in sp.Add.make_args(rest)))
            short = root.base - r**2
            if len(sp.Add.make_args(short)) < len(root.base.args):
                return weight, root, r, short
            if not (short := distributed(short)).is_Add:
                return weight, root, r, short
    return None


def rationalized(term: sp.Expr, rest: sp.Expr) -> sp.Expr | None:
    """sqrt(r^2 + n) + r, which is n/(sqrt(r^2 + n) - r) where r is negative."""
    for base, exponent in powers(term).items():
        if base.is_Add and exponent == -sp.S.Half and not rest.is_Add and base not in powers(rest):
            numerator = rationalized(rest * sp.sqrt(base), without(term, base))
            return numerator and numerator * base**exponent
    parts = conjugate_parts(term, rest)
    if parts is None or (parts[2].is_Number and parts[2] > 0):
        return None
    weight, root, r, short = parts
    # One factor of a square meets the denominator first, since the square alone could overflow.
    half = _square_root(short / coefficient(short)) or sp.S.One
    quotient = sp.Mul(weight, short / half, Group(half / (Group(root) - r)))
    return quotient if r.is_Number else IfPositive(-r, quotient, weight * Group(Group(root) + r))
