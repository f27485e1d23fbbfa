"""The fields that forests stand for in a given problem, as a list of short definitions.

Every sum gets a name, so the list grows by a constant factor with each derivative. Near an edge where the
metric is infinite, velocities vanish while derivatives overflow. So a velocity is held as `scale * z`, where
the scale is the vanishing factor of H^-1, and that factor cancels in formulas before any number is computed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import TypeAlias

import sympy as sp

from flowopt.errors import TooLargeError
from flowopt.symbolic.arrays import Derivative
from flowopt.symbolic.calculus import directional, partial
from flowopt.symbolic.functions import IfPositive
from flowopt.symbolic.series.forests import Forest
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.tidying.tidy import Tidier
from flowopt.symbolic.trees import symbols_of

MAX_PRODUCTS = 20_000
_LARGEST_BY_COFACTORS = 4

Entries: TypeAlias = tuple[sp.Expr, ...]
_Solver: TypeAlias = Callable[[list[sp.Expr]], list[sp.Expr]]


@dataclass(frozen=True)
class FlowEquations:
    """A flow in named variables: `metric @ w' = -gradient + normals.T @ y`, with `normals @ w' = 0`."""

    variables: tuple[sp.Symbol, ...]
    metric: sp.ImmutableMatrix
    gradient: Entries
    # The equalities normals @ w = levels, which are linearly independent.
    normals: sp.ImmutableMatrix
    levels: Entries
    # Expressions that are known not to be negative.
    facts: tuple[sp.Expr, ...]


class Differentials:
    """The fields of forests, in the primal frame or in the dual one, which under a metric is `H^-1 g`.

    If they are `for_reading`, small coupled systems are solved by cofactors. Elimination is more accurate,
    but its pivots would stay in the formulas.
    """

    def __init__(self, equations: FlowEquations, *, is_primal: bool, for_reading: bool = False) -> None:
        self._equations, self._is_primal = equations, is_primal
        self._index = {variable: i for i, variable in enumerate(equations.variables)}
        self._signs = Signs(equations.facts)
        # In the order of their use.
        self.definitions: dict[sp.Symbol, sp.Expr] = {}
        self._names: dict[tuple[sp.Expr, object], sp.Symbol] = {}
        # For symbols that are held fixed: None, or the coordinate whose scale is held fixed with them.
        self._held: dict[sp.Symbol, int | None] = {}
        self._products = 0
        self._along, self._slope = cache(self._derivative), cache(self._tree_slope)
        self._own_rate, self._support = cache(self._scaled_partial), cache(self._moving_symbols)
        self._direction = cache(self._held_direction)

        metric = equations.metric
        self._scales = [self._tidy(_scale(metric[i, i], w, self._index)) for w, i in self._index.items()]
        self._scaled_metric = {
            (i, j): self._tidy(sp.Add(*(term * self._scales[j] for term in sp.Add.make_args(entry))))
            for (i, j), entry in metric.todok().items()
        }
        sides = equations.normals * sp.Matrix(equations.variables)
        self._equalities = [*zip(sides, equations.levels, strict=True)]
        rows = self._saddle_point_rows()
        is_small = len(rows) <= _LARGEST_BY_COFACTORS and not metric.is_diagonal()
        self._inverse = self._by_cofactors(rows) if for_reading and is_small else self._by_elimination(rows)

    def velocity(self, series: Mapping[Forest, sp.Expr]) -> Entries:
        """The rate of w under a weighted sum of forests."""
        return tuple(scale * z for scale, z in zip(self._scales, self._scaled(series), strict=True))

    def motion(self, force: Entries) -> Entries:
        """The rate of w when theta has this one."""
        return tuple(scale * z for scale, z in zip(self._scales, self._solve(force), strict=True))

    def dual_velocity(self, series: Mapping[Forest, sp.Expr]) -> Entries:
        """The rate of theta, up to the constraint's normals. For a potential only."""
        if not self._is_primal:
            return self._sum((weight, self._slope(tree)) for (tree,), weight in series.items())
        z, rates = self._scaled(series), [sp.S.Zero] * len(self._index)
        for (i, j), entry in self._scaled_metric.items():
            rates[i] += entry * z[j]
        return tuple(rates)

    def _scaled(self, series: Mapping[Forest, sp.Expr]) -> Entries:
        trees = {forest: weight for forest, weight in series.items() if len(forest) == 1}
        slope = self._sum((weight, self._slope(tree)) for (tree,), weight in trees.items())
        parts = [(sp.S.One, slope if self._is_primal else self._solve(slope))]
        for forest in (forest for forest in series if forest not in trees):
            z = reduce(self._velocity_change, reversed(forest[:-1]), self._direction(forest[-1]))
            parts.append((series[forest], z))
        return self._sum(parts)

    def _tree_slope(self, tree: Forest) -> Entries:
        """A tree's coefficients in the frame: a rate of theta, or a scaled velocity."""
        if not tree:
            descent = tuple(-entry for entry in self._equations.gradient)
            return self._solve(descent) if self._is_primal else descent
        inner = self._slope(tree[1:])
        return self._velocity_change(inner, tree[0]) if self._is_primal else (*map(self._along(tree[0]), inner),)

    def _held_direction(self, tree: Forest) -> Entries:
        """A tree's scaled velocity, with its coefficients in the frame held fixed."""
        slope = self._slope(tree)
        held = tuple(self._hold(entry, i if self._is_primal else None) for i, entry in enumerate(slope))
        return held if self._is_primal else self._solve(held)

    def _velocity_change(self, z: Entries, tree: Forest) -> Entries:
        """The derivative of a velocity along a tree, both of them scaled."""
        derive = self._along(tree)
        return tuple(self._name(derive(entry) + entry * self._stretch(i, tree)) for i, entry in enumerate(z))

    def _stretch(self, i: int, tree: Forest) -> sp.Expr:
        """The relative rate of a coordinate's scale along a tree."""
        w = self._equations.variables[i]
        return self._own_rate(self._scales[i], w, sp.S.One) * self._direction(tree)[i]

    def _derivative(self, tree: Forest) -> Derivative:
        direction = self._direction(tree)

        @cache
        def derive(node: sp.Expr) -> sp.Expr:
            if node in self._held:
                return sp.S.Zero if (i := self._held[node]) is None else -node * self._stretch(i, tree)
            if node in self.definitions:
                return derive(self.definitions[node])
            support = self._support(node)
            is_simple = len(support) < 2 and support <= self._index.keys()
            if is_simple or isinstance(node, sp.Piecewise | IfPositive | sp.Max | sp.Min):
                return self._name(by_variables(node))
            if node.is_Mul and any(map(_is_exponential_divisor, node.args)):
                # Taken apart, the exponentials would overflow where their quotient does not.
                quotient, rest = (sp.Mul(*part) for part in sp.sift(node.args, _has_exp, binary=True))
                return self._name(rest * self._name(by_variables(quotient)) + quotient * derive(rest))
            return self._name(directional(node, {part: derive(part) for part in node.args}))

        def by_variables(formula: sp.Expr) -> sp.Expr:
            moves = ((w, self._index[w]) for w in self._support(formula))
            return sp.Add(*(self._own_rate(formula, w, self._scales[i]) * direction[i] for w, i in moves))

        return derive

    def _scaled_partial(self, node: sp.Expr, w: sp.Symbol, scale: sp.Expr) -> sp.Expr:
        return self._tidy(sp.Add(*(scale * term for term in sp.Add.make_args(partial(node, w)))))

    def _moving_symbols(self, node: sp.Basic) -> frozenset[sp.Symbol]:
        return frozenset(symbol for symbol in symbols_of(node) if symbol in self._index or symbol in self.definitions)

    def _saddle_point_rows(self) -> list[dict[int, sp.Expr]]:
        """The matrix that takes a scaled velocity and the multipliers to a rate of theta and zeros."""
        d, normals = len(self._index), self._equations.normals
        rows: list[dict[int, sp.Expr]] = [{} for _ in range(d + normals.rows)]
        for (i, j), entry in self._scaled_metric.items():
            rows[i][j] = entry
        for (k, i), entry in normals.todok().items():
            rows[i][d + k], rows[d + k][i] = entry, entry * self._scales[i]
        return rows

    def _by_cofactors(self, rows: list[dict[int, sp.Expr]]) -> _Solver:
        def minor(kept: tuple[int, ...], columns: tuple[int, ...]) -> sp.Expr:
            terms = (
                (-1) ** k * rows[kept[0]].get(j, 0) * minor(kept[1:], columns[:k] + columns[k + 1 :])
                for k, j in enumerate(columns)
            )
            return self._name(sp.Add(*terms)) if kept else sp.S.One

        every = tuple(range(len(rows)))
        others = [every[:k] + every[k + 1 :] for k in every]
        adjugate = sp.Matrix([[(-1) ** (i + j) * minor(others[j], others[i]) for j in every] for i in every])
        return lambda right: [self._name(entry) / minor(every, every) for entry in adjugate * sp.Matrix(right)]

    def _by_elimination(self, rows: list[dict[int, sp.Expr]]) -> _Solver:
        """The rows become the LU factors, with reciprocals on the diagonal."""
        for k, pivot_row in enumerate(rows):
            pivot_row.update({j: self._name(self._on_constraint(pivot_row[j])) for j in pivot_row if j >= k})
            pivot_row[k] = 1 / pivot_row[k]
            for row in (row for row in rows[k + 1 :] if k in row):
                row[k] = self._name(self._on_constraint(row[k])) * pivot_row[k]
                for j in (j for j in pivot_row if j > k):
                    row[j] = row.get(j, 0) - row[k] * pivot_row[j]

        def solve(z: list[sp.Expr]) -> list[sp.Expr]:
            for i, row in enumerate(rows):
                z[i] = self._name(z[i] - sp.Add(*(row[j] * z[j] for j in row if j < i)))
            for i, row in reversed([*enumerate(rows)]):
                z[i] = row[i] * self._name(z[i] - sp.Add(*(row[j] * z[j] for j in row if j > i)))
            return z

        return solve

    def _on_constraint(self, expression: sp.Expr) -> sp.Expr:
        """The value of an expression that an equality fixes, such as the sum of the weights. Others stay."""
        for side, level in self._equalities:
            weight, w = sp.Add.make_args(side)[0].as_coeff_Mul()
            multiple = expression.as_coefficients_dict().get(w, 0) / weight
            if expression == multiple * side:
                return multiple * level
        return expression

    def _solve(self, right: Entries) -> Entries:
        """The scaled velocity that a rate of theta causes."""
        return tuple(self._inverse([*right, *[sp.S.Zero] * len(self._equalities)])[: len(right)])

    def _sum(self, parts: Iterable[tuple[sp.Expr, Entries]]) -> Entries:
        rows: list[Sequence[sp.Expr]] = [[weight * entry for entry in column] for weight, column in parts]
        return tuple(self._name(sp.Add(*(row[i] for row in rows))) for i in range(len(self._index)))

    def _tidy(self, expression: sp.Expr) -> sp.Expr:
        return Tidier(self._signs)(expression)

    def _name(self, expression: sp.Expr) -> sp.Expr:
        return self._define(expression, "moving") if expression.is_Add else expression

    def _hold(self, expression: sp.Expr, coordinate: int | None) -> sp.Expr:
        if expression == 0:
            return expression
        symbol = self._define(expression, coordinate)
        self._held[symbol] = coordinate
        return symbol

    def _define(self, expression: sp.Expr, kind: object) -> sp.Symbol:
        if (expression, kind) not in self._names:
            self._products += len(sp.Add.make_args(expression))
            if self._products > MAX_PRODUCTS:
                raise TooLargeError(
                    f"Written out, these equations need more than {MAX_PRODUCTS:,} products. "
                    "Use fewer terms, fewer variables or fewer rows of data."
                )
            symbol = self._names[expression, kind] = sp.Symbol(f"[{len(self.definitions)}]", real=True)
            self.definitions[symbol] = expression
        return self._names[expression, kind]


def _has_exp(factor: sp.Expr) -> bool:
    return bool(factor.has(sp.exp))


def _is_exponential_divisor(factor: sp.Expr) -> bool:
    return bool(factor.is_Pow) and len(factor.base.atoms(sp.exp)) > 1


def _scale(curvature: sp.Expr, w: sp.Symbol, variables: Iterable[sp.Symbol]) -> sp.Expr:
    """A function of `w` alone that takes the poles in `w` out of its diagonal entry of the metric."""

    def own_factors(term: sp.Expr) -> list[sp.Expr]:
        return [factor for factor in sp.Mul.make_args(term) if factor.free_symbols.intersection(variables) == {w}]

    if not curvature.is_Add:
        return 1 / sp.Mul(*own_factors(curvature))
    poles: dict[sp.Expr, sp.Expr] = {}
    for base, power in (factor.as_base_exp() for term in curvature.args for factor in own_factors(term)):
        if power.is_Rational and power < 0:
            poles[base] = max(poles.get(base, 0), -power)
    return sp.Mul(*(base**power for base, power in poles.items()))
