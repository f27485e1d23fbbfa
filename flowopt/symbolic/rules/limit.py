"""The flow that a rule follows as its step shrinks, and its modified equation, by backward error analysis.

A step is s+ = M(s, h). The point is slow, and so is any state that a step of size 0 leaves free. The rest is memory,
which relaxes to a function of the slow part x. We seek x' = f0 + h f1 + ... and m = m0 + h m1 + ..., such that flowing
for the time h is one step. m0 is the memory's fixed point at h = 0, and each later order is linear in its unknowns.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import sympy as sp

from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import Largest, Matrix, Operation, Vector, axis_of
from flowopt.symbolic.evaluate import evaluate
from flowopt.symbolic.formula import Values
from flowopt.symbolic.rules.first_steps import FirstSteps
from flowopt.symbolic.rules.maps import STEP, THETA, Dual, K, Primal, Solve, T, W
from flowopt.symbolic.rules.normal import NormalForm, Terms
from flowopt.symbolic.rules.phases import Phase
from flowopt.symbolic.rules.rule import JUMPS
from flowopt.symbolic.rules.step import Formulas, NoLimit, coefficient, one_step, power_series
from flowopt.symbolic.selections import Entries, Selection
from flowopt.symbolic.trees import find, symbols_of

# By a map and its count of leading arguments.
_INVERSES = {(Primal, 0): Dual, (Dual, 0): Primal, (Solve, 1): Dual, (Dual, 1): Solve}


class Limit(NamedTuple):
    # For the point and then each slow state: f0, f1, ..., in `w`, `theta` and the slow states.
    rates: dict[sp.Symbol, list[sp.Expr]]
    # The first values of the slow states. None where the first steps change one for too long to be followed.
    starts: dict[sp.Symbol, sp.Expr | None]
    normal: NormalForm


class Memory(NamedTuple):
    """What the parameters' values decide."""

    # The bases b of the terms b^k, which must vanish.
    bases: tuple[sp.Expr, ...]
    # The characteristic polynomial of a step of size 0, without the slow variables' roots at 1.
    polynomial: tuple[sp.Expr, ...]
    # The n of the terms b^(k - n).
    delays: tuple[sp.Expr, ...]

    def steps_to(self, share: float, values: Values) -> int:
        """How many steps leave only this share of it."""
        delay = max([0.0, *(np.max(evaluate(n, values)) for n in self.delays)])
        return math.ceil(delay + math.log(share) / math.log(decay)) if (decay := self.decay(values)) else 0

    def decay(self, values: Values) -> float:
        """The factor by which the memory of the start fades in a step, or 0 if there is none to speak of."""
        numbers = [[np.abs(evaluate(base, values)).max()] for base in self.bases]
        coefficients = np.broadcast_arrays(*(np.ravel(evaluate(c, values)) for c in self.polynomial))
        roots = [np.abs(np.roots(row)) for row in np.unique(np.transpose(coefficients), axis=0)]
        if not (decay := float(np.concatenate([[0.0], *numbers, *roots]).max())) < 1 - 1e-9:
            raise NoLimit(f"its memory does not fade: a step of size 0 multiplies it by {decay:.6g}")
        return decay


class StepSeries:
    """A rule's late steps as a series in their size. With `is_projected`, `w` may need projecting on equalities."""

    def __init__(self, phases: Sequence[Phase], *, is_projected: bool = False) -> None:
        self.warm_up, rule = phases[-1].first - 1, phases[-1].rule
        if any(node.has(K) for node in rule.formulas.atoms(sp.floor)):
            raise NoLimit("it takes floor or mod of k, which jumps ever more often")
        if rule.has_solvers or rule.formulas.has(Largest):
            raise NoLimit("its step is no formula")
        if rule.formulas.has(Selection, Entries, Operation):
            raise NoLimit("it takes slices or matrix algebra, which are not expanded")
        if rule.has_noise:
            raise NoLimit("it draws noise(), so it follows a diffusion")
        scalars = [symbol for symbol in rule.parameters if not isinstance(symbol, Vector | Matrix)]
        self._rule, self._normal = rule, NormalForm([*scalars, T], is_projected=is_projected)
        self._bases: dict[sp.Expr, None] = {}
        self._delays: list[sp.Expr] = []
        self._step = one_step(rule, is_projected, self._late)
        still = {symbol: self._normal(coefficient(new, 0)) for symbol, new in self._step.items()}
        states = [line.target for line in rule.states]
        self._rest, unmet = self._solve({s: still[s] - s for s in (*states[::-1], rule.point)}, states[::-1])
        if unmet and not any(line.formula.has(STEP) for line in rule.lines):
            raise NoLimit("a step of size 0 moves as far as any other, until its learning rate is written as step")
        if unmet == [rule.point]:
            raise NoLimit("a step of size 0 can still move the point")
        if unmet:
            hint = " (to count steps, use k)" * (still[unmet[0]] == unmet[0] + 1)
            raise NoLimit(f"steps of size 0 keep changing its state {unmet[0].name}, or settle it on no formula{hint}")
        self._slow = [symbol for symbol in self._step if symbol not in self._rest]
        self._first_steps = partial(FirstSteps, phases, NormalForm(scalars, is_projected=is_projected), is_projected)
        self.memory = Memory(tuple(self._bases), self._polynomial(still), tuple(self._delays))
        starts_by_step = any(line.formula.has(STEP) for line in rule.states)
        self.has_memory = bool(self._rest or self._bases or self.warm_up or starts_by_step)
        self._rates: dict[sp.Symbol, list[sp.Expr]] = {symbol: [] for symbol in self._slow}
        self._manifold = {symbol: [self._rest.get(symbol, symbol)] for symbol in self._step}

    def limit(self, terms: int) -> Limit:
        while len(self._rates[self._rule.point]) <= terms:
            self._add_order()
        self._require_regular()
        if not any(rates[0] != 0 for rates in self._rates.values()):
            raise NoLimit("it moves ever less in a given time")
        plain = {Primal(THETA): W} if self._rule.is_dual else {Dual(W): THETA}
        rates = {symbol: [rate.xreplace(plain) for rate in own[: terms + 1]] for symbol, own in self._rates.items()}
        starts = {s: None if s in self._first.unsettled else self._start(s).xreplace(plain) for s in self._slow[1:]}
        return Limit(rates, starts, self._normal)

    def order(self) -> int | None:
        """The power of the step in the iterates' distance from the limit, up to 3. None if they never near it."""
        self.limit(0)
        if self._first.unsettled:
            return None
        rates = {symbol: own[0] for symbol, own in self._rates.items()}
        flags = {state: rest for state, rest in self._rest.items() if rest.is_Number}
        has_jumps = any(new.xreplace(flags).has(*JUMPS) for new in self._step.values())
        for power in (1, 2):
            # A jump falls anywhere in a step.
            if has_jumps or any(own[power] != 0 for own in self.limit(power).rates.values()):
                return power
            if self._first.depart(rates, self._first.declared | self._first.settled, power):
                return power
        return 3

    def is_singular(self, terms: int) -> bool:
        """Whether the modified equation is at t = 0, or any later term, whose sum over the first steps is not small."""
        rates = sp.Tuple(*(rate for own in self.limit(terms).rates.values() for rate in own))
        return self._divides_by({T}) or bool(rates.subs(T, 0).has(sp.zoo, sp.nan))

    @cached_property
    def _first(self) -> FirstSteps:
        point, *states = self._slow
        return self._first_steps([point, *(state for state in states if self._residue(state) == 0)])

    def _require_regular(self) -> None:
        """A state that the limit keeps at 0 is as small as the step, and so no series may divide by it."""
        small = [
            s for s in self._slow[1:] if self._rates[s][0].xreplace({s: sp.S.Zero}) == 0 == self._first.settled.get(s)
        ]
        if self._divides_by({*small}):
            names = " or ".join(state.name for state in small)
            raise NoLimit(f"it divides by its state {names}, or takes a root of it, which shrinks with the step")

    def _divides_by(self, small: set[sp.Symbol]) -> bool:
        """Whether a step divides by something that vanishes with these and the step size, or takes a root of it."""
        zeros = dict.fromkeys([*small, STEP], sp.S.Zero)
        return any(
            symbols_of(base) & small and not (power.is_Integer and power > 0) and base.xreplace(zeros) == 0
            for base, power in (node.args for node in sp.Tuple(*self._step.values()).atoms(sp.Pow))
        )

    def _start(self, state: sp.Symbol) -> sp.Expr:
        """That of a slow state. One that relaxes at a rate like 1/t, as a running mean does, forgets its own."""
        first, residue = self._first.declared | self._first.settled, self._residue(state)
        if self._normal(residue.xreplace(first)) != 0 and calculus.partial(residue, state).could_extract_minus_sign():
            return self._solve({state: residue}, [state])[0].get(state, state).xreplace(first)
        return first[state]

    def _residue(self, state: sp.Symbol) -> sp.Expr:
        """The factor of 1/t in its rate."""
        return self._normal(T * self._rates[state][0]).xreplace({T: sp.S.Zero})

    def _late(self, formula: sp.Expr) -> sp.Expr:
        """At a time t > 0, by which terms such as beta^k have faded."""
        formula = formula.replace(
            lambda node: isinstance(node, sp.tanh) and node.has(K), lambda node: 2 / (1 + sp.exp(-2 * node.args[0])) - 1
        )
        return formula.xreplace(dict.fromkeys(find(formula, self._is_fading), sp.S.Zero)).xreplace({K: T / STEP + 1})

    def _is_fading(self, node: sp.Basic) -> bool:
        if not ((node.is_Pow or isinstance(node, sp.exp)) and node.as_base_exp()[1].has(K)):
            return False
        base, exponent = node.as_base_exp()
        slope, parameters = calculus.partial(exponent, K), set(self._rule.parameters)
        if is_fading := symbols_of(factor := base**slope) <= parameters:
            self._bases[factor] = None
            if symbols_of(delay := -exponent.xreplace({K: sp.S.Zero}) / slope) <= parameters:
                self._delays.append(delay)
        return is_fading

    def _add_order(self) -> None:
        order = len(self._rates[self._rule.point]) + 1
        unknowns = {symbol: _like(symbol) for symbol in self._step}
        rates = {s: [*own, unknowns[s]] for s, own in self._rates.items()} | {T: [sp.S.One, *[sp.S.Zero] * order]}
        series = {s: [*own, unknowns[s] if s in self._rest else sp.S.Zero] for s, own in self._manifold.items()}
        states, equations = {symbol: power_series(own) for symbol, own in series.items()}, {}
        for symbol, own in series.items():
            # The Lie series of the flow: each term is the last one's derivative along it, times h/n.
            flowed = own[order]
            for n in range(1, order + 1):
                changes = [
                    [calculus.directional(c, {s: f[j] for s, f in rates.items()}) for j in range(order - i)]
                    for i, c in enumerate(own[:order])
                ]
                own = [sp.S.Zero] + [
                    self._normal(sp.Add(*(changes[i][j - i] for i in range(j + 1))) / n) for j in range(order)
                ]
                flowed += own[order]
            equations[symbol] = flowed - self._normal(coefficient(self._step[symbol].xreplace(states), order))
        found, unmet = self._solve(dict(reversed(equations.items())), [*unknowns.values()][::-1])
        if unmet or len(found) < len(unknowns):
            raise NoLimit("its memory acts on the point through the problem's own maps, which cannot be solved for")
        for symbol, unknown in unknowns.items():
            self._manifold[symbol].append(found[unknown] if symbol in self._rest else sp.S.Zero)
            self._rates.get(symbol, []).append(found[unknown])

    def _solve(self, equations: Formulas, unknowns: list[sp.Symbol]) -> tuple[Formulas, list[sp.Symbol]]:
        """Eliminate each unknown that some equation has element by element. Also gives the keys of those unmet."""
        found: Formulas = {}
        equations = {key: self._normal(equation) for key, equation in equations.items()}
        while pivot := next(self._pivots(equations, [u for u in unknowns if u not in found]), None):
            key, unknown, value = pivot
            del equations[key]
            found, equations = (
                {name: self._normal(old.xreplace({unknown: value})) for name, old in own.items()}
                for own in (found, equations)
            )
            found[unknown] = value
        return found, [key for key, equation in equations.items() if equation != 0]

    def _pivots(self, equations: Formulas, unknowns: list[sp.Symbol]) -> Iterator[tuple[sp.Symbol, sp.Symbol, sp.Expr]]:
        """The key of an equation, an unknown, and what that is by it."""
        for isolate, unknown, (key, equation) in itertools.product(
            (_alone, _under_map, _beside_projection), unknowns, equations.items()
        ):
            terms = self._normal.terms(equation)
            own = {product: c for product, c in terms.items() if unknown in symbols_of(product)}
            if own and axis_of(equation) == axis_of(unknown):
                value = isolate(own, unknown, -sp.Add(*(c * p for p, c in terms.items() if p not in own)), unknowns)
                if value is not None:
                    yield key, unknown, self._normal(value)

    def _polynomial(self, still: Mapping[sp.Symbol, sp.Expr]) -> tuple[sp.Expr, ...]:
        """What memory takes from the point through the objective does not change the eigenvalues."""
        # The mirror map and its inverse only change coordinates.
        plain = [
            new.replace(lambda n: isinstance(n, Primal | Dual) and len(n.args) == 1, lambda n: n.args[0])
            for new in still.values()
        ]
        rows = [[calculus.partial(new, symbol) for symbol in still] for new in plain]
        # SymPy's `charpoly` sorts the polynomials of blocks, which fails if it must compare formulas.
        matrix = sp.Matrix(rows).to_DM()
        coefficients = [*map(matrix.domain.to_sympy, matrix.charpoly_berk())]
        for _ in self._slow:  # Horner's division by x - 1.
            coefficients = [*map(sp.factor, itertools.accumulate(coefficients[:-1]))]
        if not symbols_of(sp.Tuple(*coefficients)) <= set(self._rule.parameters):
            raise NoLimit("how fast its memory fades depends on the point or the time")
        return tuple(coefficients)


# Each solves `sum of the terms = right` for an unknown that they all have, or gives None.


def _alone(terms: Terms, part: sp.Expr, right: sp.Expr, unknowns: Collection[sp.Symbol]) -> sp.Expr | None:
    weight = sp.Add(*(c * product / part for product, c in terms.items()))
    return right / weight if symbols_of(weight).isdisjoint(unknowns) else None


def _under_map(terms: Terms, unknown: sp.Expr, right: sp.Expr, unknowns: Collection[sp.Symbol]) -> sp.Expr | None:
    """Where they hold only its image under a map that has an inverse."""
    part = next(iter(terms))
    *point, inner = part.args or [None]
    inverse = _INVERSES.get((type(part), len(point)))
    if inverse is None or inner != unknown or not symbols_of(sp.Tuple(*point)).isdisjoint(unknowns):
        return None
    return None if (image := _alone(terms, part, right, unknowns)) is None else inverse(*point, image)


def _beside_projection(terms: Terms, u: sp.Expr, right: sp.Expr, _: Collection[sp.Symbol]) -> sp.Expr | None:
    """Where they are a u + b P u, and P projects on the equalities."""
    projected = next((p for p in terms if isinstance(p, Solve) and p.args[1] == Dual(p.args[0], u)), None)
    if terms.keys() != {u, projected} or (total := sp.factor(terms[u] + terms[projected])) == 0:
        return None
    return (right - terms[projected] / total * projected.xreplace({u: right})) / terms[u]  # type: ignore[union-attr]


def _like(symbol: sp.Symbol) -> sp.Symbol:
    name = f"[{symbol.name}]"
    return Vector(name, symbol.axis) if isinstance(symbol, Vector) else sp.Symbol(name, real=True)
