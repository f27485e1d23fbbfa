"""The convex conjugate, from a verified inverse."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Set

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import Total, Vector
from flowopt.symbolic.inverse.accuracy import keeps_its_digits
from flowopt.symbolic.inverse.verification import DIGITS, Verifier, convex_combinations, subsampled
from flowopt.symbolic.terms import common_factor, totals_joined
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.tidying.tidy import Tidier
from flowopt.symbolic.trees import size

_MOST_TERMS = 60


@np.errstate(all="ignore")
def find_conjugate(
    verifier: Verifier, inverse: tuple[sp.Expr, ...], signs: Signs, positive: Set[sp.Symbol]
) -> tuple[sp.Expr | None, bool]:
    """The shortest verified form of <theta, w> - potential(w) that float64 can evaluate, or any and False."""
    forms = _verified(sorted(dict.fromkeys(_forms(verifier, inverse, signs)), key=size), verifier, inverse)
    if (shortest := next(forms, None)) is None or verifier.has_matrix:
        return shortest, True
    accurate = (form for form in itertools.chain([shortest], forms) if keeps_its_digits([form], verifier, positive))
    return next(((form, True) for form in accurate), (shortest, False))


def _verified(forms: list[sp.Expr], verifier: Verifier, inverse: tuple[sp.Expr, ...]) -> Iterator[sp.Expr]:
    component = verifier.component
    thetas = convex_combinations(verifier.thetas)
    thetas = subsampled(thetas, thetas.size)
    digits = None if verifier.has_matrix else DIGITS
    points = verifier.at_duals(inverse, thetas, digits)
    potential = verifier.chart.table([component.potential], points, digits)[:, 0]
    wanted = (thetas * points).sum(axis=1) - potential
    known = np.isfinite(wanted.astype(float))
    for form in forms if known.any() else ():
        error = abs(verifier.at_duals([form], thetas[known], digits)[:, 0] - wanted[known])
        if np.all(error <= 1e-9 * (abs(wanted) + abs(potential))[known] + 1e-40):
            yield form


def _forms(verifier: Verifier, inverse: tuple[sp.Expr, ...], signs: Signs) -> Iterator[sp.Expr]:
    component = verifier.component
    tidy, put = Tidier(signs), Tidier(signs, dict(zip(component.variables, inverse, strict=True)))
    # With the gradient for theta, terms often cancel before the inverse is put in.
    for slopes in (component.gradient, component.duals):
        pairing = sp.Add(*(w * slope for w, slope in zip(component.variables, slopes, strict=True)))
        if isinstance(w := component.variables[0], Vector):
            pairing = Total(pairing, w.axis)
        plain = put(_simplest(pairing - component.potential, tidy))
        yield _simplest(plain, tidy)
    yield put(pairing - component.potential)


def _simplest(expression: sp.Expr, tidy: Tidier) -> sp.Expr:
    expanded = tidy(sp.Add(*_terms(expression, tidy)))
    return min(tidy(_gathered(expanded)), tidy(expression), key=size)


def _terms(node: sp.Expr, tidy: Tidier) -> list[sp.Expr]:
    """The terms after multiplying out, with each in a Total of its own."""
    if node.is_Add:
        return [term for argument in node.args for term in _terms(argument, tidy)]
    if isinstance(node, Total):
        return [node.with_operand(term) for term in _terms(node.operand, tidy)]
    if node.is_Mul or (node.is_Pow and node.exp == 2):
        factors = [_terms(factor, tidy) for factor in (node.args if node.is_Mul else [node.base] * 2)]
        if math.prod(map(len, factors)) <= _MOST_TERMS:
            return [tidy(sp.Mul(*choice)) for choice in itertools.product(*factors)]
    return [node]


def _gathered(expression: sp.Expr) -> sp.Expr:
    """With one Total for all that are added, and shared factors taken out."""
    merged = totals_joined(expression)
    return min(merged, sp.Mul(*common_factor(merged)), key=size)
