"""Small expressions as fractions of polynomials, in whatever parts of them are not rational."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import sympy as sp
from sympy.polys.fields import FracField

from flowopt.symbolic.trees import remembered, size

_LARGEST_SIZE = 150
_HIGHEST_DEGREE = 12
_MOST_TERMS = 400
_MOST_GENERATORS = 10


class RationalFunction:
    """An expression in lowest terms. Use `RationalFunction.of`, which refuses what could take long."""

    def __init__(self, expression: sp.Expr, generators: list[sp.Expr]) -> None:
        self.generators = generators
        self._field = FracField([f"g{k}" for k in range(len(generators))], sp.QQ)
        self._elements = dict(zip(generators, self._field.gens, strict=True))
        element = self._convert(expression)
        self.numerator, self.denominator = element.numer, element.denom

    @staticmethod
    @remembered
    def of(expression: sp.Expr) -> RationalFunction | None:
        if size(expression) > _LARGEST_SIZE:
            return None
        generators = list(dict.fromkeys(_generators(expression)))
        degree, terms = _growth(expression)
        if not 0 < len(generators) <= _MOST_GENERATORS or degree > _HIGHEST_DEGREE:
            return None
        if min(terms, math.comb(degree + len(generators), degree)) > _MOST_TERMS:
            return None
        try:
            return RationalFunction(expression, generators)
        except ZeroDivisionError:
            return None

    def factored(self) -> sp.Expr:
        """The fraction, with the sums of the original expression taken out wherever they divide it."""
        return sp.Mul(*self._factors(self.numerator), *(1 / f for f in self._factors(self.denominator)))

    def content_and_rest(self) -> tuple[sp.Expr, sp.Expr]:
        """The fraction as a product whose second factor is a sum with no common factor or denominator."""
        content, rest = self._without_content(self.numerator)
        return sp.Mul(*content, *(1 / f for f in self._factors(self.denominator))), self.expression(rest)

    def expression(self, polynomial: Any) -> sp.Expr:
        return polynomial.as_expr(*self.generators)

    def _factors(self, polynomial: Any) -> list[sp.Expr]:
        if not polynomial:
            return [sp.S.Zero]
        factors, polynomial = self._without_content(polynomial)
        for node, element in self._elements.items():
            if node.is_Add and element.denom.is_ground and len(element.numer) > 1:
                divisor = element.numer.quo_ground(element.denom.LC)
                while len(polynomial) > 1 and not (division := divmod(polynomial, divisor))[1]:
                    polynomial = division[0]
                    factors.append(node)
        return [*factors, self.expression(polynomial)]

    def _without_content(self, polynomial: Any) -> tuple[list[sp.Expr], Any]:
        if not polynomial:
            return [], polynomial
        monomial = tuple(map(min, zip(*polynomial.monoms(), strict=True)))
        content = polynomial.content()
        powers = (generator**power for generator, power in zip(self.generators, monomial, strict=True))
        return [sp.QQ.to_sympy(content), *powers], polynomial.quo_term((monomial, content))

    def _convert(self, node: sp.Expr) -> Any:
        if node not in self._elements:
            if node.is_Rational:
                return self._field(sp.QQ(node.p, node.q))
            if node.is_Add or node.is_Mul:
                element = reduce(operator.add if node.is_Add else operator.mul, map(self._convert, node.args))
            else:
                element = math.prod(self._convert(base) ** power for base, power in _whole_powers(node))
            self._elements[node] = element
        return self._elements[node]


def _whole_powers(node: sp.Expr) -> list[tuple[sp.Expr, int]]:
    """A node as a product of whole powers of simpler nodes, or nothing if it is a generator."""
    if node.is_Pow and node.exp.is_Integer:
        return [(node.base, int(node.exp))]
    if node.is_Pow and node.base.is_Add and node.exp.is_Rational and (whole := node.exp.p // node.exp.q):
        return [(node.base, whole), (node.base ** (node.exp - whole), 1)]
    if isinstance(node, sp.exp):
        multiple, rest = node.exp.as_coeff_Mul()
        if multiple.is_Rational and multiple.p != 1 and abs(multiple.p) <= _HIGHEST_DEGREE:
            return [(sp.exp(rest / multiple.q), multiple.p)]
    return []


def _generators(node: sp.Expr) -> Iterator[sp.Expr]:
    parts = node.args if node.is_Add or node.is_Mul else [base for base, _ in _whole_powers(node)]
    for part in parts:
        yield from _generators(part)
    if not parts and not node.is_Rational:
        yield node


def _growth(node: sp.Expr) -> tuple[int, int]:
    """Estimates of the degree and of the number of terms after multiplying out."""
    if node.is_Add or node.is_Mul:
        degrees, terms = zip(*map(_growth, node.args), strict=True)
        if node.is_Mul:
            return sum(degrees), math.prod(terms)
        # Each distinct sum in a denominator multiplies all other terms.
        below = {
            base: _growth(base)
            for term in node.args
            for factor in sp.Mul.make_args(term)
            for base, power in _whole_powers(factor)
            if power < 0 and base.is_Add
        }
        degree = max(*degrees, sum(degree for degree, _ in below.values()))
        return degree, sum(terms) * math.prod(count for _, count in below.values())
    degree, count = int(not node.is_Rational and not _whole_powers(node)), 1
    for base, power in _whole_powers(node):
        its_degree, its_count = _growth(base)
        power = min(abs(power), _HIGHEST_DEGREE + 1)
        degree, count = degree + its_degree * power, count * math.comb(its_count + power - 1, power)
    return degree, count


def has_low_degree(expression: sp.Expr) -> bool:
    """Whether it stays small when it is multiplied out."""
    return _growth(expression)[0] <= _HIGHEST_DEGREE


def lowest_terms(expression: sp.Expr) -> sp.Expr:
    """A small rational expression, such as an exponent, with all cancelled that can be."""
    if size(expression) <= 3 or (fraction := RationalFunction.of(expression)) is None:
        return expression
    return min(expression, fraction.factored(), key=size)
