"""Equations in several logarithms, and those that Wright's omega or Lambert's W solve."""

from __future__ import annotations

import math

import sympy as sp

from flowopt.symbolic.functions import WrightOmega
from flowopt.symbolic.inverse.witness import Equation, NoClosedForm, Witness
from flowopt.symbolic.terms import affine, collect, combine, common_factor, exponent_of, exponentials_apart, split
from flowopt.symbolic.tidying.fractions import lowest_terms
from flowopt.symbolic.tidying.identities import exponential
from flowopt.symbolic.tidying.powers import power
from flowopt.symbolic.trees import find

_HIGHEST_POWER = 6


def merge_logarithms(equation: Equation, x: sp.Symbol, witness: Witness) -> Equation | None:
    """c (m log(u) + n log(v)) = y becomes u**m v**n = exp(y/c)."""
    terms = collect(equation.left, x)
    if len(terms) < 2 or not all(isinstance(part, sp.log) for part in terms):
        return None
    unit = min(terms.values(), key=lambda c: (witness.sign(c) != 1, sp.default_sort_key(c)))
    ratios = [lowest_terms(coefficient / unit) for coefficient in terms.values()]
    if not all(ratio.is_Rational for ratio in ratios):
        return None
    scale = math.lcm(*(ratio.q for ratio in ratios))
    if max(map(abs, ratios)) * scale > _HIGHEST_POWER:
        return None
    merged = sp.Mul(*(part.args[0] ** (ratio * scale) for part, ratio in zip(terms, ratios, strict=True)))
    return equation.becomes(merged, exponential(equation.right * scale / unit, witness))


def merge_equal_logarithms(equation: Equation, x: sp.Symbol, witness: Witness) -> Equation | None:
    """log(a u**k) becomes log(a) + k log(u), which may let terms merge."""
    rules = {}
    for node in find(equation.left, lambda node: isinstance(node, sp.log) and node.has(x)):
        constant, varying = split(node.args[0], x, sp.Mul)
        base, exponent = varying.as_base_exp()
        if node.args[0] != base and witness.sign(constant) == witness.sign(base) == 1:
            rules[node] = sp.log(constant) + exponent * sp.log(base)
    return equation.becomes(equation.left.xreplace(rules), equation.right) if rules else None


def omega(equation: Equation, x: sp.Symbol, witness: Witness) -> Equation | None:
    """a z + b log(z) = y, where z is an exponential, or a power of what is under the logarithm."""
    terms = collect(equation.left, x)
    if sp.S.One in terms:
        return None
    for node, coefficient in terms.items():
        others = combine({part: c for part, c in terms.items() if part != node})
        if (t := exponent_of(node, x)) is not None:
            z, line = node, _affine_in(others, t, x)
            if line is None:
                continue
            a, (b, offset) = coefficient, line
        elif isinstance(node, sp.log) and (found := _power_of(others, node.args[0], x, witness)) is not None:
            z, exponent, a, offset = found
            b = coefficient / exponent
        else:
            continue
        ratio, y = lowest_terms(a / b), (equation.right - offset) / b
        scaled = _product_logarithm(ratio, y, z, witness)
        if t is None:
            return equation.becomes(z, scaled / ratio)
        return equation.becomes(t, _logarithm_of(scaled, ratio, y))
    return None


def _product_logarithm(ratio: sp.Expr, y: sp.Expr, z: sp.Expr, witness: Witness) -> sp.Expr:
    """The value of `ratio * z`, given ratio z + log(z) = y."""
    if witness.sign(ratio) == 1:
        return WrightOmega(y + sp.log(ratio))
    return _lambert(ratio * z, ratio * exponential(y, witness), witness)


def _logarithm_of(scaled: sp.Expr, ratio: sp.Expr, y: sp.Expr) -> sp.Expr:
    """The value of log(z). The difference cancels where omega is large, and a small omega underflows."""
    if not isinstance(scaled, WrightOmega):
        return y - scaled
    is_small = sp.Lt(scaled.args[0], 1, evaluate=False)
    return sp.Piecewise((y - scaled, is_small), (sp.log(scaled / ratio), True), evaluate=False)


def lambert(equation: Equation, x: sp.Symbol, witness: Witness) -> Equation | None:
    """(a t + b) exp(t) = y, where t may be the logarithm of a power."""
    left = equation.left
    if left.is_Add:
        left = sp.Mul(*common_factor(left), evaluate=False)
    if not left.is_Mul:
        return None
    for factor in left.args:
        base, exponent = factor.as_base_exp()
        t = exponent_of(factor, x)
        if t is None and not exponent.has(x) and left.has(sp.log(base)):
            t = exponent * sp.log(base)
        if t is None:
            continue
        others, right = left / factor, equation.right
        conditions = []
        # A power of both sides may bring the other factor to the form of t.
        base, exponent = others.as_base_exp()
        found = _power_of(t, base, x, witness) if witness.sign(base) == 1 and not exponent.has(x) else None
        if found is not None and (ratio := found[1] / exponent) != 1:
            others, t, right, conditions = found[0], t * ratio, power(right, ratio, witness), [right]
        if (line := _affine_in(others, t, x)) is not None:
            a, b = line
            shift = lowest_terms(b / a)
            value = _lambert(t + shift, right * exponential(shift, witness) / a, witness)
            return equation.becomes(t, value - shift, *conditions)
    return None


def _lambert(target: sp.Expr, argument: sp.Expr, witness: Witness) -> sp.Expr:
    """The branch of W(argument) that is the target."""
    argument = witness.tidy(argument)
    exponent, rest = exponentials_apart(argument)
    if not witness.is_constant(exponent):
        if witness.sign(argument) != 1:
            # On the lower branch the exponential underflows long before W is large.
            return witness.matching(target, [sp.LambertW(argument)])
        return WrightOmega(exponent + sp.log(rest))
    return witness.matching(target, (sp.LambertW(argument, *branch) for branch in ((), (-1,))))


def _affine_in(expression: sp.Expr, inner: sp.Expr, x: sp.Symbol) -> tuple[sp.Expr, sp.Expr] | None:
    """The (a, b) of a*inner + b, however the two are written."""
    outer_terms, inner_terms = collect(expression, x), collect(inner, x)
    offsets = [terms.pop(sp.S.One, sp.S.Zero) for terms in (outer_terms, inner_terms)]
    if outer_terms.keys() != inner_terms.keys():
        return None
    ratios = {lowest_terms(outer_terms[part] / inner_terms[part]) for part in outer_terms}
    return (a := ratios.pop(), offsets[0] - a * offsets[1]) if len(ratios) == 1 else None


def _power_of(
    expression: sp.Expr, base: sp.Expr, x: sp.Symbol, witness: Witness
) -> tuple[sp.Expr, sp.Expr, sp.Expr, sp.Expr] | None:
    """The (z, k, a, b) of a*z + b, where z is base**k."""
    if (line := _affine_in(expression, base, x)) is not None:
        return base, sp.S.One, *line
    for part in collect(expression, x):
        its_base, exponent = part.as_base_exp()
        scale, offset = _affine_in(its_base, base, x) or (None, None)
        if offset == 0 and not exponent.has(x) and (line := affine(expression, part)) is not None:
            if line[1].has(x):
                raise NoClosedForm
            return (power(base, exponent, witness), exponent, line[0] * power(scale, exponent, witness), line[1])
    return None
