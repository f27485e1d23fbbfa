"""Equations that a substitution, or one squaring, turns into a polynomial of low degree."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce

import sympy as sp

from flowopt.symbolic.inverse.roots import root
from flowopt.symbolic.inverse.witness import Equation, NoClosedForm, Witness
from flowopt.symbolic.terms import affine, exponent_of, split
from flowopt.symbolic.tidying.fractions import RationalFunction, lowest_terms
from flowopt.symbolic.tidying.powers import power
from flowopt.symbolic.trees import find

_HIGHEST_POWER = 12
_IN_EXPONENTIALS = {
    sp.exp: lambda e: e,
    sp.sinh: lambda e: (e - 1 / e) / 2,
    sp.cosh: lambda e: (e + 1 / e) / 2,
    sp.tanh: lambda e: (e**2 - 1) / (e**2 + 1),
}


def coefficients(expression: sp.Expr, x: sp.Symbol) -> dict[int, sp.Expr] | None:
    """By degree, those of the numerator of an expression that is rational in x."""
    fraction = RationalFunction.of(expression)
    if fraction is None or [g for g in fraction.generators if g.has(x)] != [x]:
        return None
    numerator, index = fraction.numerator, fraction.generators.index(x)
    degrees = sorted({monomial[index] for monomial in numerator.monoms()})
    return {k: fraction.expression(numerator.coeff_wrt(index, k)) for k in degrees}


def rational(equation: Equation, x: sp.Symbol, witness: Witness) -> Equation | None:
    """A rational function of x that is of degree three or less in some power of x."""
    if not equation.left.is_rational_function(x):
        return None
    y = equation.right if witness.is_constant(equation.right) else witness.name(equation.right)
    for origin in _origins(equation.left, x):
        t = witness.name(x - origin)
        terms = coefficients(equation.left.xreplace({x: t + origin}) - y, t)
        if terms is None or len(terms) < 2:
            return None
        low, high = min(terms), max(terms)
        stride = math.gcd(*(degree - low for degree in terms))
        dense = [terms.get(degree, sp.S.Zero) for degree in range(high, low - 1, -stride)]
        if len(dense) != 3 or witness.is_constant(dense[0]) or witness.is_constant(dense[-1]):
            break
    if (
        len(dense) == 2
        and y != equation.right
        and (value := _logistic(dense[0], dense[1], y, equation.right, witness)) is not None
    ):
        return equation.becomes((x - origin) ** stride, value)
    if len(dense) == 2 and stride == 2:
        dense, stride = [dense[0], sp.S.Zero, dense[1]], 1
    value = root(dense, t**stride, witness).xreplace({y: equation.right})
    return equation.becomes((x - origin) ** stride, value)


def _origins(expression: sp.Expr, x: sp.Symbol) -> Iterator[sp.Expr]:
    """Zero, and then the poles. Seen from a pole, a root has no removable singularity."""
    yield sp.S.Zero
    for node in find(expression, lambda node: node.is_Pow and node.exp.is_negative):
        if (line := affine(node.base, x)) is not None:
            yield -line[1] / line[0]


def _logistic(a: sp.Expr, b: sp.Expr, y: sp.Symbol, right: sp.Expr, witness: Witness) -> sp.Expr | None:
    """-b/a where both are linear in an exponential y, written with one exponential that may overflow."""
    scale, exponential = split(right, sp.exp, sp.Mul)
    above, below = affine(-b, y), affine(a, y)
    if not isinstance(exponential, sp.exp) or above is None or below is None or below[1] == 0:
        return None
    first, last = lowest_terms(above[1] / below[1]), lowest_terms(above[0] / below[0])
    weight = lowest_terms(below[1] / (below[0] * scale))
    if witness.sign(weight) == 1 and (first + last == 0 or witness.sign(first * last) == -1):
        return (first + last) / 2 + (last - first) / 2 * sp.tanh((exponential.exp - sp.log(weight)) / 2)
    # From the end that is nearer to zero, where relative accuracy is hardest to keep.
    if witness.sign(last**2 - first**2) == -1:
        return last + (first - last) / (1 + exponential / weight)
    return first + (last - first) / (1 + weight / exponential)


def in_exponentials(equation: Equation, x: sp.Symbol, witness: Witness) -> tuple[sp.Expr, ...] | None:
    """(t, the left side in t, what t stands for), if x comes only in exponentials of multiples of one u."""
    nodes = find(equation.left, lambda node: _exponent(node, x) is not None)
    if not nodes:
        return None
    offsets, varying = zip(*(split(sp.expand_mul(_exponent(n, x), deep=False), x, sp.Add) for n in nodes), strict=True)
    ratios = [lowest_terms(part / varying[0]) for part in varying]
    if (unit := _common_unit(ratios)) is None:
        return None
    # The first offset goes into t, so that a shifted function has the coefficients of the plain one.
    exponent = unit * (varying[0] + offsets[0])
    if exponent.could_extract_minus_sign():
        exponent, unit = -exponent, -unit
    t = witness.name(sp.exp(exponent))
    powers = (t ** (r / unit) * sp.exp(offset - r * offsets[0]) for r, offset in zip(ratios, offsets, strict=True))
    rules = {n: _IN_EXPONENTIALS.get(n.func, sp.Id)(e) for n, e in zip(nodes, powers, strict=True)}
    return t, equation.left.xreplace(rules), sp.exp(exponent)


def _exponent(node: sp.Basic, x: sp.Symbol) -> sp.Expr | None:
    if node.func in _IN_EXPONENTIALS and node.has(x):
        return node.args[0]
    return exponent_of(node, x) if node.is_Pow else None


def in_a_power(equation: Equation, x: sp.Symbol, witness: Witness) -> tuple[sp.Expr, ...] | None:
    """(t, the left side in t, what t stands for), if all powers of a linear base are whole powers of one."""
    powers = find(equation.left, lambda node: node.is_Pow and affine(node.base, x) is not None)
    base = next((node.base for node in powers if not node.exp.is_Integer), None)
    if base is None:
        return None
    nodes = [node for node in powers if node.base == base]
    exponents = [node.exp for node in nodes]
    if equation.left.xreplace(dict.fromkeys(nodes, sp.Dummy())).has(x):
        exponents.append(sp.S.One)
    if (unit := _common_unit([lowest_terms(e / exponents[0]) for e in exponents])) is None:
        return None
    unit *= exponents[0] * (witness.sign(exponents[0]) or 1)
    t = witness.name(base**unit, sign=1)
    a, b = affine(base, x)  # type: ignore[misc]
    rules = {node: t ** lowest_terms(node.exp / unit) for node in nodes}
    return t, witness.tidy(equation.left, {**rules, x: (t ** (1 / unit) - b) / a}), base**unit


def _common_unit(ratios: list[sp.Expr]) -> sp.Rational | None:
    """The largest number of which all are whole multiples, if those are small."""
    if not all(ratio.is_Rational for ratio in ratios):
        return None
    unit = reduce(lambda a, b: sp.Rational(math.gcd(a.p, b.p), math.lcm(a.q, b.q)), ratios, ratios[0])
    return abs(unit) if max(map(abs, ratios)) <= _HIGHEST_POWER * abs(unit) else None


def square(equation: Equation, x: sp.Symbol, witness: Witness) -> Equation | None:
    """a + b r = y, with r a square root and a and b rational, becomes b**2 r**2 = (y - a)**2."""
    nodes = find(equation.left, lambda n: n.is_Pow and n.exp.is_Rational and n.exp.q == 2 and n.has(x))
    if len({node.base for node in nodes}) != 1:
        return None
    radicand = nodes[0].base
    r, y = witness.name(sp.sqrt(radicand)), witness.name(equation.right)
    left = equation.left.xreplace({node: r ** (2 * node.exp) for node in nodes})
    if (in_radical := coefficients(left - y, r)) is None:
        return None
    even, odd = (sp.Add(*(c * radicand ** (k // 2) for k, c in in_radical.items() if k % 2 == j)) for j in (0, 1))
    solved = rational(Equation(even**2 - odd**2 * radicand, sp.S.Zero), x, witness)
    # The squared equation is no longer one-to-one, so it cannot tell the sign of an even root.
    if solved is None or (solved.left.is_Pow and not witness.sign(solved.left.base)):
        return None
    # Squaring lets in the solutions for the other sign of the radical.
    right, condition = (part.xreplace({y: equation.right}) for part in (solved.right, -even * odd))
    return equation.becomes(solved.left, right, condition)


def quadratic_zeros(expression: sp.Expr, x: sp.Symbol, witness: Witness) -> list[sp.Expr]:
    """All zeros, real or not, of a rational function whose numerator is of degree two or less."""
    terms = coefficients(expression, x)
    if terms is None or max(terms) - min(terms) > 2:
        raise NoClosedForm
    c, b, a = (terms.get(min(terms) + k, sp.S.Zero) for k in range(3))
    zeros = [sp.S.Zero] if min(terms) else []
    if a == 0:
        return [*zeros, -c / b] if b != 0 else zeros
    radical = power(b**2 - 4 * a * c, sp.S.Half, witness)
    return [*zeros, (radical - b) / (2 * a), (-radical - b) / (2 * a)]
