"""Expressions multiplied out over one denominator, within a budget of work.

No greatest common divisor is ever sought, as that has no bound. Denominators are kept as products, and only
their own factors are cancelled.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import sympy as sp
from sympy.polys.rings import PolyRing

_MOST_GENERATORS = 16
_HIGHEST_POWER = 64
# A sum with no more terms than this is tried as a factor of the others.
_SHORT = 6


class Ratio(NamedTuple):
    """`number * numerator / denominator`, with polynomials that have whole coefficients."""

    number: Fraction
    numerator: Any
    # The powers of the denominator's factors.
    below: Counter[Any]


class _OverBudgetError(Exception):
    pass


class Ratios:
    """Converts some expressions and their parts, in which defined symbols stand for their definitions.

    The budget counts products of two monomials, which take about a third of a microsecond each.
    """

    def __init__(self, expressions: Iterable[sp.Expr], definitions: Mapping[sp.Symbol, sp.Expr], budget: int) -> None:
        self._definitions = definitions
        parts = (part for root in [*definitions.values(), *expressions] for part in _generators(root))
        found = sorted({part for part in parts if part not in definitions}, key=sp.default_sort_key)
        self.generators = found[:_MOST_GENERATORS]
        self._ring = PolyRing([f"g{k}" for k in range(len(self.generators) or 1)], sp.ZZ)
        self._budget = budget * (len(found) <= _MOST_GENERATORS)
        self._sums: dict[Any, None] = {}
        # None if there is no budget left for it.
        self.of = cache(self._convert)
        # By position: a power of a generator that is a polynomial in others, and that polynomial.
        self._roots: dict[int, tuple[int, Ratio]] = {}
        for position, root in enumerate(map(_as_root, self.generators)):
            if root and (value := self.of(root[1])) and not value.below and value.number.denominator == 1:
                self._roots[position] = root[0], value

    def factors(self, ratio: Ratio) -> Counter[Any]:
        """The powers of polynomials whose product is the ratio without its number. Some are negative."""
        powers = self._split(ratio.numerator)
        powers.subtract(ratio.below)
        return powers

    def _convert(self, node: sp.Expr) -> Ratio | None:
        if node in self._definitions:
            return self.of(self._definitions[node])
        if self._budget <= 0:
            return None
        if node.is_Rational:
            return Ratio(Fraction(node.p, node.q), self._ring.one, Counter())
        if node in self.generators:
            return Ratio(Fraction(1), self._ring.gens[self.generators.index(node)], Counter())
        parts = []
        try:
            for part, power in _parts(node):
                if (ratio := self.of(part)) is None:
                    return None
                parts += [ratio if power > 0 else self._inverted(ratio)] * abs(power)
            return self._reduced(self._sum(parts) if node.is_Add else self._product(parts))
        except (_OverBudgetError, ZeroDivisionError):
            return None

    def _sum(self, parts: list[Ratio]) -> Ratio:
        below: Counter[Any] = Counter()
        for part in parts:
            below |= part.below
        common = math.lcm(*(part.number.denominator for part in parts))
        total = self._ring.zero
        for part in parts:
            total += self._times(*(below - part.below).elements(), part.numerator) * int(part.number * common)
        return Ratio(Fraction(1, common), total, below)

    def _product(self, parts: list[Ratio]) -> Ratio:
        number = math.prod((part.number for part in parts), start=Fraction(1))
        numerator = self._times(*sorted((part.numerator for part in parts), key=len))
        return Ratio(number, numerator, sum((part.below for part in parts), Counter()))

    def _inverted(self, ratio: Ratio) -> Ratio:
        return Ratio(1 / ratio.number, self._times(*ratio.below.elements()), self._split(ratio.numerator))

    def _reduced(self, ratio: Ratio) -> Ratio:
        """With a numerator that leads with a plus, and shares no factor with the denominator."""
        number, numerator, below = self._with_simple_roots(ratio)
        if not numerator or not number:
            return Ratio(Fraction(0), self._ring.one, Counter())
        content = math.gcd(*numerator.values()) * (1 if numerator.LC > 0 else -1)
        numerator = numerator.quo_ground(content)
        for factor in below:
            while below[factor] and (quotient := self._quotient(numerator, factor)) is not None:
                numerator = quotient
                below[factor] -= 1
        if 1 < len(numerator) <= _SHORT and len(self._sums) < 50:
            self._sums.update(dict.fromkeys(factor for factor in self._split(numerator) if len(factor) > 1))
        return Ratio(number * content, numerator, +below)

    def _with_simple_roots(self, ratio: Ratio) -> Ratio:
        """With no root as a factor of the denominator, and none raised as high as its degree."""
        number, numerator, below = ratio.number, ratio.numerator, ratio.below.copy()
        for position, (degree, value) in self._roots.items():
            root = self._ring.gens[position]
            count = below.pop(root, 0)
            numerator *= root ** (-count % degree)
            for _ in range(math.ceil(count / degree)):
                number, below = number / value.number, below + self._split(value.numerator)
            while high := self._ring({m: c for m, c in numerator.items() if m[position] >= degree}):
                lowered = high.quo_term(((root**degree).LM, 1)) * value.number.numerator
                numerator += self._times(lowered, value.numerator) - high
        return Ratio(number, numerator, below)

    def _split(self, polynomial: Any) -> Counter[Any]:
        """A polynomial as powers of generators, of sums that were seen before, and of what is left."""
        exponents = tuple(map(min, zip(*polynomial.monoms(), strict=True)))
        powers = +Counter(dict(zip(self._ring.gens, exponents, strict=True)))
        rest = polynomial.quo_term((exponents, 1))
        for factor in sorted(self._sums, key=len):
            while len(rest) > 1 and (quotient := self._quotient(rest, factor)) is not None:
                rest = quotient
                powers[factor] += 1
        return powers if rest == 1 else powers + Counter([rest])

    def _times(self, *factors: Any) -> Any:
        product = self._ring.one
        for factor in factors:
            self._budget -= (len(product) + 4) * (len(factor) + 4)
            if self._budget < 0:
                raise _OverBudgetError
            product *= factor
        return product

    def _quotient(self, polynomial: Any, divisor: Any) -> Any | None:
        """None unless it divides exactly. SymPy's division would take quadratic time, and not stop early."""
        ring, (lowest, coefficient) = self._ring, min(divisor.items())
        quotient, rest, pending = ring.zero, dict(polynomial), [*polynomial]
        if (room := ring.monomial_div(_degrees(polynomial), _degrees(divisor))) is None:
            return None
        heapq.heapify(pending)
        while pending:
            if not rest[monomial := heapq.heappop(pending)]:
                continue
            exponents, (multiple, left) = (ring.monomial_div(monomial, lowest), divmod(rest[monomial], coefficient))
            self._budget -= 3 * len(divisor)
            if left or exponents is None or ring.monomial_div(room, exponents) is None:
                return None
            quotient[exponents] = multiple
            for other, weight in divisor.items():
                if (key := ring.monomial_mul(exponents, other)) not in rest:
                    heapq.heappush(pending, key)
                rest[key] = rest.get(key, 0) - multiple * weight
        return quotient


def _degrees(polynomial: Any) -> tuple[int, ...]:
    return tuple(map(max, zip(*polynomial, strict=True)))


def _generators(node: sp.Expr) -> Iterator[sp.Expr]:
    """The parts in which an expression is rational."""
    for part, _ in (parts := _parts(node)):
        yield from _generators(part)
    if not parts and not node.is_Rational:
        yield node
        if root := _as_root(node):
            yield from _generators(root[1])


def _parts(node: sp.Expr) -> list[tuple[sp.Expr, int]]:
    """A sum's terms, or whole powers of simpler nodes whose product is the node. A generator has none."""
    if node.is_Add or node.is_Mul:
        return [(argument, 1) for argument in node.args]
    if isinstance(node, sp.sign):
        return [(node.args[0], 1), (sp.Abs(node.args[0], evaluate=False), -1)]
    base, exponent = node.as_base_exp()
    parts = []
    for multiple, rest in (term.as_coeff_Mul() for term in sp.Add.make_args(exponent)):
        if max(abs(multiple.p), multiple.q) > _HIGHEST_POWER:
            return []
        parts.append((base ** (rest / multiple.q), multiple.p))
    return [] if parts == [(node, 1)] else parts


def _as_root(generator: sp.Expr) -> tuple[int, sp.Expr] | None:
    """A power of a generator that is a simpler expression, and that expression."""
    if isinstance(generator, sp.Abs):
        return 2, generator.args[0] ** 2
    if generator.is_Pow and generator.exp.is_Rational and generator.exp.p == 1:
        return generator.exp.q, generator.base
    return None
