"""Lists of definitions, put back together as formulas for people to read.

Each part has two forms: nested as it was derived, and multiplied out over one denominator, where terms can
cancel. Their lengths are estimated from the leaves up, and only the shortest are then written.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import sympy as sp

from flowopt.errors import TooLargeError
from flowopt.symbolic.series.ratios import Ratio, Ratios
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.tidying.tidy import Tidier
from flowopt.symbolic.trees import size

# Names, numbers and operations in a field. SymPy takes many seconds to print or to substitute in so many.
MAX_SIZE = 2_000_000
_LARGEST_TIDIED = 150
# Arrays of floats lead to fractions with hundreds of digits. Those are rounded.
_LONGEST_EXACT = 10**15


def written_in_full(
    expressions: Sequence[sp.Expr], definitions: Mapping[sp.Symbol, sp.Expr], facts: Iterable[sp.Expr], limit: int
) -> list[sp.Expr]:
    """The expressions without the defined symbols. `facts` are known not to be negative.

    `limit` bounds the count of names, numbers and operations in the results, and the work in proportion.
    """
    ratios, tidy = Ratios(expressions, definitions, 4 * limit), Tidier(Signs(facts))
    sizes = [size(generator) for generator in ratios.generators]

    def length_of(ratio: Ratio) -> int:
        monomials = (monomial for factor in (ratio.numerator, *ratio.below) for monomial in factor)
        return sum(2 + sum(own + 2 * (k > 1) for own, k in zip(sizes, m, strict=False) if k) for m in monomials)

    @cache
    def shortest(node: sp.Expr) -> tuple[int, Ratio | None]:
        """A length, and the ratio if that is the form which has it."""
        if node in definitions:
            return shortest(definitions[node])
        if not _is_arithmetic(node):
            return size(node), None
        nested, ratio = 1 + sum(shortest(argument)[0] for argument in node.args), ratios.of(node)
        if ratio is None or 2 * len(ratio.numerator) > nested or (length := length_of(ratio)) > nested:
            return nested, None
        return length, ratio

    def factored(ratio: Ratio) -> sp.Expr:
        number, factors = sp.Rational(ratio.number), []
        for polynomial, power in ratios.factors(ratio).items():
            factor = polynomial.as_expr(*ratios.generators)
            if (largest := polynomial.max_norm()) > _LONGEST_EXACT:
                factor = sp.Add(*(term * sp.Float(sp.Rational(1, largest)) for term in factor.args))
                number *= sp.Integer(largest) ** power
            factors.append(factor**power)
        return sp.Mul(_shortened(number), *factors)

    @cache
    def write(node: sp.Expr) -> sp.Expr:
        if node in definitions:
            return write(definitions[node])
        if (ratio := shortest(node)[1]) is not None:
            return factored(ratio)
        return node.func(*map(write, node.args)) if _is_arithmetic(node) else _shortened(node)

    def polished(node: sp.Expr) -> sp.Expr:
        if shortest(node)[0] > _LARGEST_TIDIED:
            return write(node)
        forms = [write(node)]
        if (ratio := ratios.of(node)) is not None and length_of(ratio) <= 4 * _LARGEST_TIDIED:
            forms.insert(0, factored(ratio))
        return min([*forms, *(tidy(form) for form in forms if not form.has(sp.Float))], key=size)

    # In this order, the recursion stays shallow.
    for symbol in definitions:
        shortest(symbol)
    if (total := sum(shortest(expression)[0] for expression in expressions)) > limit:
        raise TooLargeError(
            f"Written out, the formula would have about {total:,} names, numbers and operations, and the "
            f"limit is {limit:,}. Use fewer terms or fewer variables, or modified_flow, which needs none."
        )
    return [*map(polished, expressions)]


def _shortened(node: sp.Expr) -> sp.Expr:
    return sp.Float(node, 15) if node.is_Rational and max(abs(node.p), node.q) > _LONGEST_EXACT else node


def _is_arithmetic(node: sp.Expr) -> bool:
    return bool(node.is_Add or node.is_Mul or (node.is_Pow and node.exp.is_Integer))
