"""Identities of the exponential, the logarithm and their relatives."""

from __future__ import annotations

import sympy as sp

from flowopt.symbolic.functions import WrightOmega
from flowopt.symbolic.terms import exponentials_apart
from flowopt.symbolic.tidying.fractions import RationalFunction, lowest_terms
from flowopt.symbolic.tidying.powers import power, product
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.trees import size

# 1 + sign * f(u)**2 = g(u)**exponent, as f: (sign, g, exponent).
_SQUARES = {
    sp.sinh: (1, sp.cosh, 2),
    sp.cosh: (-1, lambda u: sp.I * sp.sinh(u), 2),
    sp.tanh: (-1, sp.cosh, -2),
    sp.sin: (-1, sp.cos, 2),
    sp.cos: (-1, sp.sin, 2),
    sp.tan: (1, sp.cos, -2),
}


def exponential(argument: sp.Expr, signs: Signs) -> sp.Expr:
    """exp(a + c log(u)) is u**c exp(a)."""
    powers, others = [], []
    for term in sp.Add.make_args(argument):
        logarithms = [factor for factor in sp.Mul.make_args(term) if isinstance(factor, sp.log)]
        if len(logarithms) == 1 and (multiple := term / logarithms[0]).is_Rational:
            powers.append(power(logarithms[0].args[0], multiple, signs))
        else:
            others.append(term)
    return product([*powers, sp.exp(sp.Add(*others))], signs)


def logarithm(argument: sp.Expr, signs: Signs) -> sp.Expr:
    exponent, rest = exponentials_apart(argument)
    return exponent + _logarithm(rest, signs)


def _logarithm(argument: sp.Expr, signs: Signs) -> sp.Expr:
    if argument.is_Pow:
        base, exponent = argument.args
        if (exponent.is_Rational and not exponent.is_even) or signs.sign(base) == 1:
            return exponent * _logarithm(base, signs)
    if argument.is_Mul and (found := _inverse_hyperbolic_tangent(argument)) is not None:
        return found
    # 1 + tanh(u) is exp(u)/cosh(u).
    for side in (1, -1) if argument.is_Add else ():
        if isinstance(tangent := side * (argument - 1), sp.tanh):
            return side * tangent.args[0] - sp.log(sp.cosh(tangent.args[0]))
    if argument.is_Mul and all(f.is_Number or (f.is_Pow and f.exp == -1) for f in argument.args):
        return -sp.log(1 / argument)
    if argument.is_Add and (found := _inverse_hyperbolic_sine(argument, signs)) is not None:
        return found
    return sp.log(argument)


def _inverse_hyperbolic_sine(argument: sp.Expr, signs: Signs) -> sp.Expr | None:
    """log(a + sqrt(a**2 + c**2)) is asinh(a/c) + log(c)."""
    for root in argument.args:
        if not any(f.is_Pow and f.exp == sp.S.Half for f in sp.Mul.make_args(root)) or signs.sign(root) != 1:
            continue
        rest = argument - root
        gap = lowest_terms(root**2 - rest**2)
        if signs.sign(gap) == 1 and not rest.free_symbols <= gap.free_symbols:
            scale = power(gap, sp.S.Half, signs)
            return sp.asinh(lowest_terms(rest / scale)) + sp.log(scale)
    return None


def _inverse_hyperbolic_tangent(argument: sp.Expr) -> sp.Expr | None:
    """log((c + a)/(c - a)) is 2 atanh(a/c)."""
    above, below = sp.fraction(argument)
    if not (above.is_Add and below.is_Add and (above + below).is_number) or above + below == 0:
        return None
    return None if (above - below).as_coeff_Add()[0] else 2 * sp.atanh((above - below) / (above + below))


def merge_terms(total: sp.Expr) -> sp.Expr:
    """A sum in which pairs such as c + c sinh(u)**2, or omega(u) + log(omega(u)), have become one term."""
    terms = set(sp.Add.make_args(total))
    for term in sp.Add.make_args(total):
        for factor in sp.Mul.make_args(term):
            if term not in terms:
                break
            if factor.is_Pow and factor.exp == 2 and factor.base.func in _SQUARES:
                sign, function, exponent = _SQUARES[factor.base.func]
                partner = sign * term / factor
                merged = partner * function(*factor.base.args) ** exponent
            elif isinstance(factor, sp.log) and isinstance(omega := factor.args[0], WrightOmega):
                partner, merged = term / factor * omega, term / factor * omega.args[0]
            else:
                continue
            if partner in terms:
                terms -= {term, partner}
                total += merged - term - partner
    return total


def cancel(expression: sp.Expr, signs: Signs) -> sp.Expr:
    """The expression over one denominator, if that is clearly shorter."""
    if (fraction := RationalFunction.of(_plain_radicals(expression, signs))) is None:
        return expression
    cancelled = product([fraction.factored()], signs)
    # The square of a radical has only now turned into its radicand.
    if any(generator.is_Pow for generator in fraction.generators) and (again := RationalFunction.of(cancelled)):
        cancelled = min(cancelled, product([again.factored()], signs), key=size)
    return cancelled if size(cancelled) < 0.85 * size(expression) else expression


def _plain_radicals(node: sp.Expr, signs: Signs) -> sp.Expr:
    """With common factors and denominators taken out of radicals, so that equal radicals look alike."""
    if node.is_Add or node.is_Mul:
        return node.func(*(_plain_radicals(argument, signs) for argument in node.args))
    if not node.is_Pow or node.exp.is_Integer or not node.base.is_Add:
        return node
    if (fraction := RationalFunction.of(node.base)) is None:
        return node
    content, rest = fraction.content_and_rest()
    if content == 1 or not (sign := signs.sign(content)):
        return node
    return power(sign * content, node.exp, signs) * power(merge_terms(sign * rest), node.exp, signs)
