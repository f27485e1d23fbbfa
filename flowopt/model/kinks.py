"""An objective's kinks in single coordinates. With any bounds, they cut the space into boxes in which it is smooth."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from flowopt.model.data import kernels_of, routines_of
from flowopt.model.routines import FormulaRoutines, Smooth
from flowopt.solvers.convex import Bounds, Extent
from flowopt.solvers.search import EPSILON
from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import Matrix
from flowopt.symbolic.evaluate import evaluator_at
from flowopt.symbolic.formula import DIMENSION, Values
from flowopt.symbolic.kinks import Break, Term, part_of, split_terms
from flowopt.symbolic.roughness import stray_kink
from flowopt.symbolic.rows import without_data
from flowopt.symbolic.selections import completed, is_complete

# This far from a kink at 0, a formula has chosen its branch, and has not underflowed.
_LEAST_OFFSET = 1e-100

_known: WeakKeyDictionary[FormulaRoutines, dict[int, Kinks]] = WeakKeyDictionary()
_strays: WeakKeyDictionary[FormulaRoutines, Term | None] = WeakKeyDictionary()


def kinks_of(objective: Smooth, d: int) -> Kinks | None:
    if not (isinstance(objective, FormulaRoutines) and objective.has_kinks):
        return None
    if d not in (known := _known.setdefault(objective, {})):
        known[d] = Kinks(objective, d)
    return known[d] if known[d].terms else None


def may_have_kinks(objective: Smooth, d: int | None) -> bool:
    """With no dimension, a formula with slices cannot be probed, and any of its breaks counts."""
    if not isinstance(objective, FormulaRoutines) or d or is_complete(objective.values):
        return kinks_of(objective, d or 1) is not None
    return objective.has_kinks and any(term.breaks for term in split_terms(objective.kernels.formula))


def stray_kink_of(objective: Smooth) -> Term | None:
    """A term with a kink that is none of `kinks_of`."""
    if not isinstance(objective, FormulaRoutines):
        return None
    if objective not in _strays:
        _strays[objective] = stray_kink(objective.kernels.formula, objective.values)
    return _strays[objective]


class Kinks:
    """The `terms` that have them, and their `places` (any, d), NaN where a coordinate has fewer.

    At `offsets` from those, the formula is on one side of the kink whatever its rounding.
    """

    def __init__(self, objective: FormulaRoutines, d: int) -> None:
        self._kernels, self._values, self._d = objective.kernels, objective.values, d
        formula = self._kernels.formula
        known, split = completed({**without_data(formula, objective.values), DIMENSION: d}), split_terms(formula)
        # A weight of 0 makes no other structure, so that changing it compiles nothing.
        ones = {
            symbol: value + 1 for symbol, value in known.items() if not (isinstance(symbol, Matrix) or np.any(value))
        }
        cases = [known, {**known, **ones}] if ones else [known]
        self.terms = [term for term in split if term.breaks and any(self._jumps(term, case) for case in cases)]
        self._others = [term for term in split if term not in self.terms]
        self.is_separable = all(term.is_separable for term in self.terms)
        self.places, self.offsets = self._table({one for term in self.terms for one in term.breaks}, known)

    @cached_property
    def kinked(self) -> FormulaRoutines:
        """The sum of the terms."""
        return self._part(self.terms, columns=())

    @cached_property
    def smooth(self) -> FormulaRoutines:
        """The rest of the objective."""
        return self._part(self._others)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the terms are at most quadratic between their kinks, and so can hide nothing there."""
        kernels = self.kinked.kernels
        motion = dict(zip(kernels.variables, kernels.direction, strict=True))
        return all(third == 0 for third in calculus.directionals(kernels.rates, motion))

    def _part(self, terms: list[Term], **changes: Any) -> FormulaRoutines:
        formula = replace(part_of(self._kernels.formula, terms), **changes)
        return routines_of(kernels_of(formula, self._kernels.domain), self._values)

    def _table(self, breaks: Iterable[Break], known: Values) -> np.ndarray:
        # At this point each coordinate is its own number.
        evaluate = evaluator_at(self._kernels.formula, known, np.arange(float(self._d)))
        found = [np.reshape(np.broadcast_arrays(*map(evaluate, one)), (3, -1)) for one in breaks]
        entries = np.hstack([np.empty((3, 0)), *found])
        numbers, places, scales = entries[:, entries[0].argsort(kind="stable")]
        rows = np.arange(len(numbers)) - numbers.searchsorted(numbers)
        table = np.full((2, rows.max(initial=-1) + 1, self._d), np.nan)
        table[:, rows, numbers.astype(int)] = places, 16 * EPSILON * scales + _LEAST_OFFSET
        return table

    def _jumps(self, term: Term, known: Values) -> bool:
        """Whether its slope jumps by a finite amount. Huber's loss has breaks too, but no kink."""
        formula, (places, offsets) = part_of(self._kernels.formula, [term]), self._table(term.breaks, known)
        # Every other coordinate stays off its kink, which could switch the whole term off.
        is_probed = (np.arange(self._d) % 2 == np.arange(2)[:, None, None]) & np.isfinite(places)
        reach = np.array([offsets, 100 * offsets, 1e-3 * np.abs(places) + 1e-3])
        points = np.where(is_probed, places + np.array([reach, -reach])[:, :, None], np.nan_to_num(places) + 0.37)
        evaluate, slopes = (
            evaluator_at(self._kernels.formula, known, points),
            formula.field or calculus.gradient(term.expression, formula.variables),
        )
        entries = np.stack([*map(evaluate, slopes)], axis=-1)
        right, left = np.broadcast_to(entries.reshape(*points.shape[:-1], -1), points.shape)
        with np.errstate(invalid="ignore"):
            near, further, far = np.abs(right - left)[:, is_probed]
            return bool(((np.abs(near - further) < 1e-3 * near) & (near > 1e-6 * far)).any())


class Breaks(NamedTuple):
    """For each coordinate, in increasing order (any, d): its floor, its kinks, and its ceiling in all other rows.

    `below` and `above` are the nearest points on either side, and are infinite beyond the floor and the ceiling.
    """

    places: np.ndarray
    below: np.ndarray
    above: np.ndarray

    @classmethod
    def of(cls, kinks: Kinks | None, bounds: Bounds | None, extent: Extent) -> Breaks:
        far = np.full(len(extent.low), np.inf)
        floor, ceiling = bounds[:2] if bounds else (-far, far)
        places, offsets = (kinks.places, kinks.offsets) if kinks else np.empty((2, 0, len(far)))
        left, right = places - offsets, places + offsets
        low, high = np.maximum(floor, extent.low), np.minimum(ceiling, extent.high)
        # A kink on an edge only has to be seen from within.
        first = np.maximum(floor, right.max(axis=0, where=left <= low, initial=-np.inf))
        last = np.minimum(ceiling, left.min(axis=0, where=right >= high, initial=np.inf))
        end = np.array([ceiling, last, far])[:, None]
        inner = np.where((low < left) & (right < high), [places, left, right], end)
        inner = np.take_along_axis(inner, inner[:1].argsort(axis=1), axis=1)
        is_repeated = inner[1, 1:] <= inner[2, :-1]
        inner[:, 1:] = np.where(is_repeated, end, inner[:, 1:])
        inner = np.take_along_axis(inner, inner[:1].argsort(axis=1), axis=1)
        table = np.hstack([np.array([floor, -far, first])[:, None], inner, end])
        return cls(table[0], np.where(table[0] == floor, -far, table[1]), np.where(table[0] == ceiling, far, table[2]))
