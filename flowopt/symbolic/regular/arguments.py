"""Changes of variable that may turn a part of a formula into a function of one argument."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import combinations, islice

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import ACROSS_ELEMENTS, outer_contractions
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.functions import Group
from flowopt.symbolic.trees import find, size, substitution, symbols_of, with_arguments
from flowopt.symbolic.unary import ARGUMENT

_MOST_TRIED = 12
_OPAQUE = (sp.Piecewise, *ACROSS_ELEMENTS)


def _inner_arguments(node: sp.Basic) -> list[sp.Expr]:
    """The arguments of functions and the bases of powers, largest first. Of 1 + u, it is u that may be small."""
    parts = find(node, lambda part: (part.is_Pow or part.is_Function) and not isinstance(part, _OPAQUE), _OPAQUE)
    found = (u - 1 if u.is_Add and 1 in u.args else u for part in parts[::-1] for u in part.args if not u.is_number)
    return sorted(dict.fromkeys(found), key=size, reverse=True)


def vanishing_arguments(denominators: Iterable[sp.Expr], fixed: frozenset[sp.Symbol]) -> list[sp.Expr]:
    """Expressions at whose zeros a denominator may vanish."""
    found = []
    for denominator in denominators:
        inner = _inner_arguments(denominator)[:3]
        found += [denominator, *inner, *(u - 1 for u in inner), *(u - v for u, v in combinations(inner, 2))]
    factors = (factor for u in found for factor in sp.Mul.make_args(sp.factor_terms(u)))
    return [u for u in dict.fromkeys(factors) if not (symbols_of(u) <= fixed or (u.is_Pow and u.exp.is_negative))]


def images(node: sp.Expr, arguments: list[sp.Expr], fixed: frozenset[sp.Symbol]) -> Iterator[tuple[sp.Expr, sp.Expr]]:
    """(u, image), where the image is the node if `ARGUMENT` is u."""
    for u in arguments[:_MOST_TRIED]:
        for leaf, value in _isolated(u, ARGUMENT, fixed):
            yield u, _replaced(node, leaf, value)


def inner_images(node: sp.Expr, fixed: frozenset[sp.Symbol]) -> Iterator[tuple[sp.Expr, sp.Expr]]:
    """`images` by the node's own arguments, for use far from their zeros as well."""
    for u, image in images(node, _inner_arguments(node), fixed):
        shift = sp.Add(*(term for term in sp.Add.make_args(u) if term.is_number))
        # To get x back from x - 1 would round it.
        if shift and find(image, lambda part: part.is_Add and ARGUMENT in (t.as_coeff_Mul()[1] for t in part.args)):
            yield from images(node, [u - shift], fixed)
        else:
            yield u, image


def is_equal_where(gap: sp.Expr, a: sp.Expr, b: sp.Expr, fixed: frozenset[sp.Symbol]) -> bool:
    """Whether two expressions agree where the gap is 0, judged at generic values of all else."""
    for leaf, value in islice(_isolated(gap, sp.S.Zero, fixed), 1):
        pair = sp.Tuple(*map(substitution({leaf: Group(value)}), (a, b)))
        others = [*outer_contractions(pair), *sp.ordered(symbols_of(pair))]
        for sign in (1, -1):
            numbers = {other: Group(sp.Float(sign * (k + 1.3) ** -0.5)) for k, other in enumerate(others)}
            left, right = (evaluate(substitution(numbers)(side), {}) for side in pair)
            if not np.isclose(left, right, rtol=1e-14, atol=0, equal_nan=sign < 0):
                return False
        return True
    return False


def _isolated(u: sp.Expr, value: sp.Expr, fixed: frozenset[sp.Symbol]) -> Iterator[tuple[sp.Expr, sp.Expr]]:
    """The equation u = value, solved for each part in which it is linear. SymPy hides u in sums and products."""
    if u.is_Add or u.is_Mul:
        for part in u.args[:4]:
            # In x/y it is x that vanishes, and y*log(1 + x/y) needs no help there.
            if part.is_Pow and part.exp.is_negative and symbols_of(part) - fixed < symbols_of(u) - fixed:
                continue
            rest = u.func(*(other for other in u.args if other != part))
            yield from _isolated(part, value - rest if u.is_Add else value / rest, fixed)
    elif not symbols_of(u) <= fixed:
        yield u, value


def _replaced(node: sp.Expr, leaf: sp.Expr, value: sp.Expr) -> sp.Expr:
    if node == leaf:
        return value
    if (leaf.is_Pow or leaf.func == sp.exp) and isinstance(node, sp.Expr):
        base, power = node.as_base_exp()
        if base == leaf.base and (count := power / leaf.exp).is_Integer:
            return value**count
    if isinstance(node, _OPAQUE):
        return node
    return with_arguments(node, [_replaced(part, leaf, value) for part in node.args])
