"""Backward error analysis of a tableau, as arithmetic on series of forests. No problem is involved.

A field is `f(w)` in a frame: constant vectors of primal or dual coordinates, or the fields `-H(w)^-1 g` for
constant g. A tree is the tuple of its children, and stands for the derivative of `f` along their fields, with
each child's coefficients in the frame held fixed. A forest is a tuple of trees too, and stands for those
derivatives of any function of the point, the leftmost taken last. A power of the step goes with each node.

A step is then an exponential under concatenation, and a flow is one under composition. So the modified field
is the logarithm, under composition, of the step. Where the frame's fields commute, this gives the B-series.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
import sympy as sp

Forest: TypeAlias = tuple["Forest", ...]
Series: TypeAlias = dict[Forest, float]
_ForestProduct: TypeAlias = Callable[[Forest, Forest], Iterable[Forest]]

# Tableaux are often printed to eight or ten digits, and then meet their order conditions no better.
_NEGLIGIBLE = 1e-8
_HIGHEST_ORDER = 12


class Tableau(NamedTuple):
    """The stages' weights `a` (stages, stages), and the step's weights `b`."""

    a: np.ndarray
    b: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        """The weights that lead to each stage after the first, and then to the new point."""
        return np.vstack([self.a[1:], self.b])


@cache
def nodes(forest: Forest) -> int:
    return sum(1 + nodes(tree) for tree in forest)


def order_of(a: np.ndarray, b: np.ndarray) -> int:
    """The order of a Runge-Kutta tableau, by Butcher's conditions."""

    @cache
    def stages(tree: Forest) -> np.ndarray:
        return math.prod((a @ stages(child) for child in tree), start=np.ones(len(b)))

    def density(tree: Forest) -> int:
        return (1 + nodes(tree)) * math.prod(map(density, tree))

    trees: set[Forest] = {()}
    for order in range(_HIGHEST_ORDER):
        if any(abs(b @ stages(tree) * density(tree) - 1) > 10 * _NEGLIGIBLE for tree in trees):
            return order
        trees = {_sorted(larger) for tree in trees for larger in _composed(((),), tree)}
    return _HIGHEST_ORDER


def modified_series(a: np.ndarray, b: np.ndarray, terms: int, *, commuting: bool) -> dict[Forest, sp.Rational]:
    """The modified field of a tableau, which may be implicit, up to the power `terms` of the step."""
    limit = terms + 1

    def moved(weights: Sequence[float], slopes: Sequence[Series], limit: int) -> Series:
        increment = _combined(zip(weights, slopes, strict=True))
        return _power_series(increment, lambda k: 1 / math.factorial(k), _concatenated, limit)

    # Each round makes the stages' slopes right to one more power.
    slopes: list[Series] = [{} for _ in b]
    for known in range(limit):
        stages = ({(): 1.0, **moved(row, slopes, known)} for row in a)
        slopes = [{(forest,): weight for forest, weight in stage.items()} for stage in stages]
    series = _power_series(moved(list(b), slopes, limit), lambda k: (-1) ** (k + 1) / k, _composed, limit)
    if commuting:
        series = _combined((weight, {_sorted(forest): 1.0}) for forest, weight in series.items())
    return {forest: _rational(weight) for forest, weight in series.items() if abs(weight) > _NEGLIGIBLE}


def _power_series(series: Series, coefficient: Callable[[int], float], product: _ForestProduct, limit: int) -> Series:
    """The sum over k >= 1 of coefficient(k) * series^k, without forests of more than `limit` nodes."""
    powers: list[Series] = [{(): 1.0}]
    for _ in range(limit):
        pairs = itertools.product(series.items(), powers[-1].items())
        powers.append(
            _combined(
                (x * y, {forest: 1.0})
                for (first, x), (second, y) in pairs
                if nodes(first) + nodes(second) <= limit
                for forest in product(first, second)
            )
        )
    return _combined((coefficient(k), powers[k]) for k in range(1, limit + 1))


def _combined(parts: Iterable[tuple[float, Series]]) -> Series:
    total: Series = defaultdict(float)
    for factor, series in parts:
        for forest, weight in series.items():
            total[forest] += factor * weight
    return total


def _concatenated(first: Forest, second: Forest) -> list[Forest]:
    return [first + second]


def _composed(outer: Forest, inner: Forest) -> Iterator[Forest]:
    """Leibniz's rule: each outer tree differentiates the function itself, or one of the inner trees."""
    for targets in itertools.product(range(len(inner) + 1), repeat=len(outer)):
        own, *shares = (
            tuple(tree for tree, target in zip(outer, targets, strict=True) if target == k)
            for k in range(len(inner) + 1)
        )
        for trees in itertools.product(*map(_composed, shares, inner)):
            yield own + trees


def _sorted(forest: Forest) -> Forest:
    return tuple(sorted(map(_sorted, forest)))


def _rational(weight: float) -> sp.Rational:
    simple = sp.Rational(weight).limit_denominator(100_000)
    return simple if abs(simple - weight) < 1e-14 else sp.Rational(repr(float(weight)))
