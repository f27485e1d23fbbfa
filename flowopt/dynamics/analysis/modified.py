"""Modified equations: the flows that a scheme follows more closely than it follows its limit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import sympy as sp

from flowopt.dynamics.analysis.family import FlowFamily
from flowopt.dynamics.analysis.shift import ModifiedRule
from flowopt.dynamics.analysis.written import RuleWriter
from flowopt.dynamics.arguments import read_name, require_problem, whole_number
from flowopt.dynamics.breakdown import warn_of_breakdown
from flowopt.dynamics.classical import ProximalGradient
from flowopt.dynamics.flow import flow_options, follow
from flowopt.dynamics.names import as_scheme
from flowopt.dynamics.scheme import Scheme, read_terms
from flowopt.dynamics.system import GradientFlow, Variant
from flowopt.dynamics.trajectory import Trajectory
from flowopt.errors import FormulaError
from flowopt.kernels.blocks import Layout
from flowopt.kernels.chains import chain, combining
from flowopt.kernels.kernel import Kernel
from flowopt.kernels.routine import Routine
from flowopt.model.equations import MAX_COUPLED, written_out
from flowopt.model.faces import Faces
from flowopt.model.maps import Maps
from flowopt.model.points import as_floats
from flowopt.model.potential import Potential
from flowopt.model.problem import Problem
from flowopt.symbolic.arrays import axis_of
from flowopt.symbolic.formula import Values
from flowopt.symbolic.functions import Group, Stable
from flowopt.symbolic.rewrites.stabilize import stabilize
from flowopt.symbolic.rules.maps import THETA, Solve, W
from flowopt.symbolic.series.differentials import Differentials, Entries, FlowEquations
from flowopt.symbolic.series.forests import Forest, modified_series, nodes
from flowopt.symbolic.series.readable import MAX_SIZE, written_in_full

_TOLERANCES: dict[str, Any] = {"rtol": 1e-12, "default_atol": 1e-14}
# No parameter of a user's can have this name.
_STEP = sp.Symbol("[step]", real=True)

# A field's column for each power of the step, and what the symbols in those stand for.
_Written: TypeAlias = tuple[list[Entries], dict[sp.Symbol, sp.Expr]]


def modified_field(
    problem: Problem, scheme: Any, terms: int = 1, symbol: Any = "eta", *, dimension: int | None = None
) -> sp.ImmutableMatrix:
    """The right-hand side v + eta d1 + ... + eta^terms d_terms of a scheme's modified equation.

    Over a finite time, the iterates are within O(eta^(terms + 1)) of its solution.

    Parameters
    ----------
    problem : Problem
        With no constraint, or with equalities alone.
    scheme : name or scheme object
    terms : int
        The highest power of the step, from 0 to 5. A scheme of order p has no terms below eta^p.
    symbol : str or sympy.Symbol
        The step.
    dimension : int, optional
        For a problem in the vector form that does not fix it. The coordinates of `w` are w1, w2 and so on.

    Returns
    -------
    sympy.ImmutableMatrix of shape (d, 1)
        In the variables, the scalar parameters and the step. Arrays are written out as numbers. The rows of a
        scheme's slow states follow, and the coordinates of such a state z are z1, z2 and so on.

    Examples
    --------
    >>> modified_field(Problem("w*log(w)", "w"), "natural_gradient")[0]
    -eta*w/2 - w
    """
    scheme, terms = _checked(problem, scheme, terms)
    equations, values = written_out(problem._space, problem.objective, _dimension(problem, dimension))
    step = _step_symbol(symbol, [*problem.params, *scheme.params, *map(str, [*equations.variables, *values])])
    columns, definitions = (_by_trees if scheme._tableau else _by_rule)(problem, scheme, terms, equations, values)
    entries, rows = written_in_full(sum(columns, ()), definitions, equations.facts, MAX_SIZE), len(columns[0])
    return sp.ImmutableMatrix(
        [sp.Add(*(step**power * entry for power, entry in enumerate(entries[i::rows]))) for i in range(rows)]
    )


def _by_trees(problem: Problem, scheme: Scheme, terms: int, equations: FlowEquations, _: Values) -> _Written:
    series = _series(problem, scheme, terms)
    differentials = Differentials(equations, is_primal=scheme._coordinates == "primal", for_reading=True)
    columns = [
        differentials.velocity({forest: weight for forest, weight in series if nodes(forest) == power + 1})
        for power in range(terms + 1)
    ]
    return columns, differentials.definitions


def _by_rule(problem: Problem, scheme: Scheme, terms: int, equations: FlowEquations, shown: Values) -> _Written:
    if problem._space.has_equalities:
        scheme.dynamics(terms)._require_valid(problem)
    writer = RuleWriter(problem, equations, shown, scheme._values_for(problem, len(equations.variables)))
    columns: list[Entries] = [()] * (terms + 1)
    for symbol, rates in scheme._expansion(is_projected=bool(equations.levels)).limit(terms).rates.items():
        for power, rate in enumerate(rates):
            columns[power] += writer.column(Solve(W, rate) if symbol == THETA else rate, is_number=not axis_of(symbol))
    return columns, {}


def modified_flow(
    problem: Problem, scheme: Any, w0: Any, t: Any, *, step: Any, terms: int = 1, save: Any = "all", **options: Any
) -> Trajectory:
    """Follow a scheme's modified equation, whose right-hand side is `modified_field`.

    For a scheme with memory the start is shifted, so that the solution is within O(step^(terms + 1)) of the iterates
    once that has faded.

    Parameters
    ----------
    problem, scheme, terms
        As for `modified_field`.
    step : float or array-like
        The scheme's step size. An array is a batch, broadcast with the leading axes of `w0`.
    w0, t, save, **options
        As for `flow`. The distances of interest are so small that the defaults are rtol=1e-12 and atol=1e-14.

    Examples
    --------
    >>> modified_flow(Problem("w*log(w)", "w"), "natural_gradient", 1.0, t=1, step=0.1).final.round(6)
    array([0.349938])
    """
    scheme, terms = _checked(problem, scheme, terms)
    label = read_name(options.pop("name", None))
    settings, starts = flow_options(**_TOLERANCES | options), problem._starts(w0)
    steps, name = as_floats(step, "step"), f"{scheme.name}_modified"
    if not (steps.size and np.all((steps >= 0) & (steps < np.inf))):
        raise ValueError(f"step must be a finite number of at least 0, or an array of them, not {step!r}.")
    try:
        batch = np.broadcast_shapes(starts.batch, steps.shape)
    except ValueError:
        raise ValueError(
            f"There are {starts.batch} starts and {steps.shape} steps. For all pairs, pass w0[:, None]."
        ) from None
    system = partial(_modified_class(problem, scheme, terms, starts.d), problem, scheme, terms)
    if not (steps.ndim and starts.rows.size):
        return warn_of_breakdown(follow(system(float(steps.flat[0])), starts, t, settings, save, name)._named(label))
    family = FlowFamily(name, problem, system, settings, system(0.0).columns(starts.d))
    rows = np.broadcast_to(starts.rows.reshape(*starts.batch, -1), (*batch, starts.d)).reshape(-1, starts.d)
    record = family.follow(rows, np.broadcast_to(steps, batch).ravel(), t, save)
    return warn_of_breakdown(Trajectory(family, record, batch)._named(label))


def _modified_class(problem: Problem, scheme: Scheme, terms: int, d: int) -> type[ModifiedFlow | ModifiedRule]:
    """A tableau's terms come from its trees, written out in each coordinate, or from its rule, in whole vectors."""
    if not scheme._tableau:
        return ModifiedRule
    kinds: list[type[ModifiedFlow | ModifiedRule]] = [ModifiedFlow, ModifiedRule]
    refusals = {}
    # Trees keep the gradient flow's guards against underflow, but many entries of matrices take long to write out.
    for kind in reversed(kinds) if d > MAX_COUPLED and problem.objective._formula.blocks else kinds:
        try:
            if kind is ModifiedFlow:
                correction(problem, scheme, terms, 0.0, d)  # This derives, and compiles nothing.
            else:
                kind(problem, scheme, terms, 0.0).rate(Layout(d))
            return kind
        except ValueError as refusal:
            refusals[kind] = refusal
    raise refusals[ModifiedFlow]


class ModifiedFlow(GradientFlow):
    """The gradient flow, in its own coordinates and with its own guards, plus a scheme's terms."""

    def __init__(self, problem: Problem, scheme: Scheme, terms: int, step: float) -> None:
        super().__init__(problem)
        self.has_jacobian = self.sticks = False
        self._scheme, self._terms, self._step = scheme, terms, step

    def rate(self, layout: Layout, faces: Faces | None = None) -> Routine:
        kernel, values = self._correction(layout.d)
        flow, correct, terms = super().rate(layout, faces), kernel.bind(values, layout), layout.block()
        add = combining(1, 1, len(terms))
        return chain(lambda rate, state, w: [(flow, rate, state, w), (correct, terms, w), (add, rate, rate, terms)])

    def variant(self, d: int) -> Variant:
        return _Corrected(self._correction(d)[0])

    def rule_values(self, d: int) -> dict[str, Values]:
        return super().rule_values(d) | {"correction": self._correction(d)[1]}

    def _correction(self, d: int) -> tuple[Kernel, Values]:
        return correction(self.problem, self._scheme, self._terms, self._step, d, is_dual=self.is_dual)


@dataclass(frozen=True)
class _Corrected:
    kernel: Kernel

    def __call__(self, maps: Maps, velocity: Any, rate_of: Any) -> Any:
        return velocity + self.kernel.inline(maps.graph, "correction", maps.point)


def correction(
    problem: Problem, scheme: Scheme, terms: int, step: float, d: int, *, is_dual: bool = True
) -> tuple[Kernel, Values]:
    """`routine(out, w)`, and its values: what a scheme's terms add to the velocity of the gradient flow's state."""
    equations, values = written_out(problem._space, problem.objective, d, regular=True)
    frame = scheme._coordinates == "primal", is_dual and isinstance(problem.geometry, Potential)
    return _correction_kernel(equations, _series(problem, scheme, terms), *frame), {**values, _STEP: step}


@lru_cache(maxsize=64)
def _correction_kernel(
    equations: FlowEquations, series: tuple[tuple[Forest, sp.Rational], ...], is_primal: bool, is_dual_state: bool
) -> Kernel:
    differentials = Differentials(equations, is_primal=is_primal)
    weights = {forest: weight * _STEP ** (nodes(forest) - 1) for forest, weight in series if nodes(forest) > 1}
    outputs = (differentials.dual_velocity if is_dual_state else differentials.velocity)(weights)
    positive = frozenset(fact for fact in equations.facts if fact.is_Symbol)

    def stable(term: sp.Expr) -> sp.Expr:
        """Exponentials stay together, since each may overflow where their product does not."""
        growing, others = sp.sift(sp.Mul.make_args(term), lambda factor: factor.has(sp.exp, Stable), binary=True)
        return Group(stabilize(sp.Mul(*growing), positive)) * sp.Mul(*others) if growing else term

    def stable_sum(total: sp.Expr) -> sp.Expr:
        return sp.Add(*map(stable, sp.Add.make_args(total)))

    definitions = {symbol: stable_sum(total) for symbol, total in differentials.definitions.items()}
    return Kernel("correction", [equations.variables], [*map(stable_sum, outputs)], definitions=definitions)


def require_expansion(problem: Problem, scheme: Scheme) -> None:
    """Raise, with the reason, unless the scheme has a modified equation on this problem."""
    if not (scheme._tableau or scheme._has_own_limit):
        raise ValueError(
            f"{scheme.name} has no modified equation: it does not discretize this problem's flow, and its "
            "direction need not be smooth. Use a scheme such as mirror_descent or natural_gradient."
        )
    if problem._space.has_inequalities:
        raise ValueError(
            "There is no modified equation under inequalities that can bind, since the field jumps at a "
            "face. For a path that touches no face, leave the inequalities out of the problem."
        )
    if isinstance(scheme, ProximalGradient) and not scheme._is_smooth(problem):
        raise ValueError(
            f"{scheme.name} has no modified equation where the objective has kinks, since the field jumps there. "
            "For a path that meets none, use mirror_descent."
        )
    scheme._require_defined(problem)


def _checked(problem: Problem, scheme: Any, terms: Any) -> tuple[Scheme, int]:
    require_expansion(require_problem(problem), scheme := as_scheme(scheme))
    return scheme, read_terms(terms)


def _series(problem: Problem, scheme: Scheme, terms: int) -> tuple[tuple[Forest, sp.Rational], ...]:
    assert scheme._tableau is not None
    # The frame commutes if it is that of some coordinates.
    commuting = scheme._coordinates == "primal" or isinstance(problem.geometry, Potential)
    return tuple(modified_series(*scheme._tableau, terms, commuting=commuting).items())


def _dimension(problem: Problem, given: Any) -> int:
    known = problem._coordinates.dimension
    if given is None and known is None:
        raise ValueError("This problem has any number of coordinates. Choose one, as in dimension=3.")
    d = whole_number(known if given is None else given, "dimension")
    if known not in (None, d):
        raise ValueError(f"dimension is {d}, but the problem has {known} coordinates. Leave it out.")
    return d


def _step_symbol(given: Any, taken: Iterable[str]) -> sp.Symbol:
    if not (isinstance(given, sp.Symbol) or (isinstance(given, str) and given.isidentifier())):
        raise ValueError(f"symbol must be a name such as 'eta', or a SymPy symbol, not {given!r}.")
    if str(given) in taken:
        raise FormulaError(f"The problem already uses the name {str(given)!r}. Give the step another, by symbol=.")
    return sp.Symbol(given, real=True) if isinstance(given, str) else given
