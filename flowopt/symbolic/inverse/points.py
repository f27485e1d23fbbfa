"""The primal and dual points at which an inverse is put to the test."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import Matrix, Vector
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.evaluate import axis_lengths
from flowopt.symbolic.formula import DIMENSION, Values
from flowopt.symbolic.inverse.pieces import switching_nodes, trigger
from flowopt.symbolic.inverse.terms import affine

FEW_ELEMENTS = 3
_MOST_CORNERS = 24
_OFFSETS = np.array([0.0, *(sign * size for size in (1e-7, 1e-2, 0.7, 30) for sign in (1, -1))])
_SIZES = np.array([sign * size for size in (1e-9, 1e-3, 0.3, 0.9, 1.3, 2, 3.5, 5, 7, 20, 1e3, 1e9) for sign in (1, -1)])


def few_elements(values: Values) -> Values:
    """The values of a smaller problem like this one, which keeps the extreme elements of each array."""
    if any(isinstance(symbol, Matrix) for symbol in values) or axis_lengths(values).get(DIMENSION, 0) <= FEW_ELEMENTS:
        return values
    arrays = {s: value for s, value in values.items() if isinstance(s, Vector) and s.axis == DIMENSION}
    kept = {int(k) for a in arrays.values() for k in (a.argmin(), a.argmax(), abs(a).argmin())}
    indices = sorted(kept.union(range(FEW_ELEMENTS - len(kept) + 1) if kept else range(FEW_ELEMENTS)))
    return {**values, DIMENSION: len(indices), **{symbol: a[indices] for symbol, a in arrays.items()}}


def around_corners(
    expressions: Sequence[sp.Expr], symbols: Sequence[sp.Symbol], chart: Chart, center: np.ndarray
) -> np.ndarray:
    """Points at and on both sides of each place where the expressions change their formula: (n, d)."""
    rows = [np.empty((0, len(center)))]
    at = chart.at(center[None])
    for switch in switching_nodes(sp.Tuple(*expressions), *symbols)[:_MOST_CORNERS]:
        own = (level := trigger(switch)).free_symbols.intersection(symbols)
        if len(own) != 1 or (line := affine(level, symbol := own.pop())) is None:
            continue
        corner = np.ravel(at(-line[1] / line[0]))
        points = np.tile(center, (len(_OFFSETS), 1))
        columns = slice(None) if chart.is_vector else [symbols.index(symbol)]
        points[:, columns] = corner + _OFFSETS[:, None] * np.where(corner == 0, 1, abs(corner))
        rows.append(points)
    return np.vstack(rows)


def between(thetas: np.ndarray) -> np.ndarray:
    """Dual points well inside the convex hull of the given ones, of which the first is central."""
    # Beside a far larger point, the center's share would be lost to rounding.
    thetas = thetas[abs(thetas).max(axis=1) <= 1e9 * abs(thetas[0]).max() + 1e3]
    rows = [0.6 * thetas[1:] + 0.4 * thetas[0], 0.3 * thetas[1:-1] + 0.6 * thetas[2:] + 0.1 * thetas[0]]
    if thetas.shape[1] == 1:
        rows.append(np.array([[v] for v in (-1.0, 0.0, 1.0) if thetas.min() + 0.01 < v < thetas.max() - 0.01]))
    return np.vstack([row.reshape(-1, thetas.shape[1]) for row in rows])


def anywhere(thetas: np.ndarray) -> np.ndarray:
    """Dual points of all sizes and signs, and mirror images of the given ones in the edges of their range."""
    center, dimension = thetas[0], thetas.shape[1]
    mirrored = [2 * edge - thetas[::2] for edge in (thetas.min(axis=0), thetas.max(axis=0))]
    whole = np.vstack([np.tile(_SIZES[:, None], dimension), -thetas[::2], 2 * thetas[1::2] - center, *mirrored])
    if dimension == 1:
        return whole
    # One coordinate at a time too, since one that is caught would hide another that is not.
    single = np.arange(len(whole))[:, None] // 2 % dimension == np.arange(dimension)
    return np.vstack([whole, np.where(single, whole, center)])
