"""The connected pieces into which poles and gaps cut a domain."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice, pairwise

import numpy as np
import sympy as sp

from flowopt.symbolic.arrays import outer_contractions
from flowopt.symbolic.calculus import directional, jacobian
from flowopt.symbolic.domains.chart import Chart
from flowopt.symbolic.domains.counterexamples import CounterexampleSearch
from flowopt.symbolic.domains.curvature import ScaledHessian
from flowopt.symbolic.domains.domain import Domain, EmptyDomainError, pruned
from flowopt.symbolic.domains.sampling import Sampler
from flowopt.symbolic.domains.zeros import sign_factors

_MOST_CHOICES = 64
_RAYS = 200
_WIDEST_CUT = 1000
_SEGMENT = np.linspace(0, 1, 33)[:, None, None]


def pieces(potential: sp.Expr, chart: Chart, domain: Domain, separators: Sequence[sp.Expr]) -> Iterator[Sampler]:
    """The pieces that are not empty, starting with that in which every separator is positive as it is written."""
    choices = (piece for side in _sides(domain, separators) for piece in _sides(side, _gaps(side)))
    for choice in islice(choices, max(2, _MOST_CHOICES // (1 + chart.width // 8))):
        try:
            yield _separated(potential, _one_period(potential, Sampler(chart, choice), separators))
        except EmptyDomainError:
            continue


def hole(region: Sampler) -> np.ndarray | None:
    """A point outside the region that lies between two inside it, if one is found."""
    if all(_is_affine(condition, region.chart) for condition in region.domain.beyond_bounds):
        return None
    points = _scatter(region)
    middles = np.vstack([points + region.center, points + np.roll(points, 1, axis=0)]) / 2
    outside = (region.chart.table(region.domain.conditions, middles) < 0).any(axis=1)
    # Rounding can put a middle just outside, but not a point a little nearer to the center.
    outside &= ~region.contains(middles + 1e-6 * (region.center - middles))
    return middles[outside][0] if outside.any() else None


def _sides(domain: Domain, separators: Sequence[sp.Expr]) -> Iterator[Domain]:
    """The domain on each side of each separator, with the fewest changes of sign first."""
    if not separators:
        yield domain
        return
    count = len(separators)
    flips = chain.from_iterable(combinations(range(count), k) for k in (0, count, *range(1, count)))
    for flipped in islice(flips, 4 * _MOST_CHOICES):
        sides = [-separator if k in flipped else separator for k, separator in enumerate(separators)]
        signs = {sign * c: sign for c in (sp.S.One, *domain.conditions, *sides) for sign in (1, -1)}
        # The sign of a product is now known if those of its factors are.
        products = {
            c: sp.prod(signs.get(f, 0) for f in sign_factors(c))
            for c in domain.conditions
            if c.is_Mul and len(c.as_coeff_Mul()[1].as_ordered_factors()) > 1
        }
        if -1 not in products.values():
            yield _with(domain, sides, without=[c for c, sign in products.items() if sign])


def _gaps(domain: Domain) -> list[sp.Expr]:
    """Separators through the gaps between a variable's intervals."""
    return [
        variable - (left[1] + right[0]) / 2
        for variable in domain.variables
        for left, right in pairwise(domain.intervals(variable))
    ]


def _with(domain: Domain, added: Sequence[sp.Expr], without: Sequence[sp.Expr] = ()) -> Domain:
    conditions = (*(condition for condition in domain.conditions if condition not in without), *added)
    return pruned(Domain(conditions, domain.variables, domain.closed - set(added), domain.values))


def _one_period(potential: sp.Expr, region: Sampler, separators: Sequence[sp.Expr]) -> Sampler:
    """Replaces each condition such as cos(u) by the bounds on u of the arch that holds the center."""
    waves = [c for c in region.domain.conditions if isinstance(c.as_coeff_Mul()[1], sp.sin | sp.cos)]
    if not waves:
        return region
    ends = []
    for condition in waves:
        wave = condition.as_coeff_Mul()[1]
        angle, first_zero = wave.args[0], -sp.pi / 2 if isinstance(wave, sp.cos) else sp.S.Zero
        turns = np.ravel(region.chart.at(region.center)((angle - first_zero) / sp.pi))
        start = first_zero + sp.pi * int(np.floor(turns[0]))
        for end in (angle - start, start + sp.pi - angle):
            # A removable singularity joins two arches.
            is_separator = condition in separators or -condition in separators
            whole = is_separator and CounterexampleSearch(
                potential, Sampler(region.chart, _with(region.domain, [], without=waves))
            )
            ends.append(end + sp.pi if whole and whole.is_convex_across(end) else end)
    return Sampler(region.chart, _with(region.domain, ends, without=waves))


def _separated(potential: sp.Expr, region: Sampler) -> Sampler:
    """Cuts off the parts that are not joined to the center, such as the other half of a double cone."""
    if region.chart.width > _WIDEST_CUT or hole(region) is None:
        return region
    chart, points = region.chart, np.vstack([_scatter(region) for _ in range(8)])
    # The part to keep is one where the potential curves upward.
    trials = np.vstack([region.center, points[: 10**5 // chart.width**2]])
    region.center = trials[np.argmax(ScaledHessian(potential, chart).least(trials) > 1e-6)]
    cuts, remaining = [], np.ones(len(points), dtype=bool)
    for candidate in _possible_cuts(region):
        cut = candidate if np.all(chart.at(region.center)(candidate) > 0) else -candidate
        kept = chart.satisfies([cut], points)
        is_useful = np.any(remaining & ~kept) and chart.satisfies([cut], region.center[None])[0]
        if is_useful and not _reaches(region, cut, points[~kept][:_RAYS]):
            cuts.append(cut)
            remaining &= kept
    return Sampler(chart, _with(region.domain, cuts)) if cuts else region


def _possible_cuts(region: Sampler) -> list[sp.Expr]:
    """Between two parts of a condition it has a minimum, where its derivatives vanish."""
    chart, conditions = region.chart, region.domain.beyond_bounds
    cuts: list[sp.Expr] = list(chart.variables)
    for wave in sp.ordered(sp.Tuple(*conditions).atoms(sp.sin, sp.cos)):
        quarter = int(np.ravel(chart.at(region.center)(wave.args[0]))[0] // (np.pi / 2))
        cuts += [wave.args[0] - (quarter + k) * sp.pi / 2 for k in (0, 1, -1, 2, -2, 3, -3, 4)]
    if chart.is_vector:
        cuts += outer_contractions(sp.Tuple(*conditions))
    else:
        cuts += [slope.as_content_primitive()[1] for slope in jacobian(conditions, chart.variables).values()]
    return list(dict.fromkeys(cuts))[:_MOST_CHOICES]


def _reaches(region: Sampler, cut: sp.Expr, ends: np.ndarray) -> bool:
    """Whether some segment from the center to one of `ends` crosses the cut before it leaves the region."""
    starts = np.broadcast_to(region.center, ends.shape)
    for _ in range(6):
        points = starts + _SEGMENT * (ends - starts)
        flat = points.reshape(-1, ends.shape[1])
        inside = region.contains(flat).reshape(points.shape[:2])
        crossed = (~region.chart.satisfies([cut], flat)).reshape(points.shape[:2]).argmax(axis=0)
        clear = np.flatnonzero(np.logical_and.accumulate(inside)[crossed, np.arange(len(ends))])
        starts, ends = points[crossed[clear] - 1, clear], points[crossed[clear], clear]
    # A closer look at the whole way, in case it stepped over a thin gap.
    shares = np.linspace(0, 1, 4000)[:, None]
    return any(region.contains(region.center + shares * (end - region.center)).all() for end in ends)


def _scatter(region: Sampler) -> np.ndarray:
    return region.spread(min(400, max(2, 10**5 // region.chart.width)), decades=3)


def _is_affine(condition: sp.Expr, chart: Chart) -> bool:
    rates = {variable: sp.Dummy(real=True) for variable in chart.variables}
    return not directional(condition, rates).has(*chart.variables)
