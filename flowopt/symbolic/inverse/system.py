"""Several equations in as many unknowns, reduced to equations in one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import sympy as sp
from sympy.polys.matrices import DomainMatrix
from sympy.polys.matrices.exceptions import DMNonInvertibleMatrixError

from flowopt.symbolic.arrays import is_elementwise
from flowopt.symbolic.inverse import scalar
from flowopt.symbolic.inverse.shared import equation_of_a_sum, mask_shared_sums
from flowopt.symbolic.inverse.witness import Equation, NoClosedForm, Witness
from flowopt.symbolic.terms import collect, combine
from flowopt.symbolic.tidying.fractions import RationalFunction
from flowopt.symbolic.tidying.tidy import Tidier
from flowopt.symbolic.trees import find, size

_MOST_ELIMINATED = 3
_LARGEST_ELIMINATED = 120
_DEEPEST = 3
_MOST_UNKNOWNS = 12
# Of the determinant, once it is multiplied out.
_MOST_TERMS = 80


class Candidate(NamedTuple):
    values: dict[sp.Symbol, sp.Expr]
    conditions: tuple[sp.Expr, ...] = ()

    def after(self, replacements: Mapping[sp.Symbol, sp.Expr], witness: Witness) -> Candidate:
        put = Tidier(witness, replacements)
        return Candidate({x: put(value) for x, value in self.values.items()}, tuple(map(put, self.conditions)))

    def then(self, later: Candidate, witness: Witness) -> Candidate:
        """Both solutions, where this one is written in the unknowns of the later one."""
        values, conditions = self.after(later.values, witness)
        return Candidate(values | later.values, conditions + later.conditions)


def solve_system(
    equations: Sequence[Equation], unknowns: Sequence[sp.Symbol], witness: Witness, depth: int = 0
) -> Candidate:
    """The unknowns, on the witness's branch. A Vector counts as one unknown.

    Raises
    ------
    NoClosedForm
    """
    if depth <= _DEEPEST:
        for rule in (_one_by_one, _in_linear_forms, _linear_in_parts, _through_shared_sums, _by_elimination):
            with suppress(NoClosedForm):
                if (solution := rule(equations, unknowns, witness, depth + 1)) is not None:
                    return solution
    raise NoClosedForm


def _one_by_one(
    equations: Sequence[Equation], unknowns: Sequence[sp.Symbol], witness: Witness, depth: int
) -> Candidate | None:
    """Each equation has an unknown of its own. Equations of one shape are solved once."""
    wanted = set(unknowns)
    owners = [equation.left.free_symbols & wanted for equation in equations]
    if any(len(own) != 1 for own in owners) or set().union(*owners) != wanted:
        return None
    if not all(is_elementwise(equation.left, *unknowns) for equation in equations):
        return None
    values, conditions = {}, []
    shapes: dict[tuple[sp.Basic, ...], tuple[sp.Symbol, sp.Expr, Equation]] = {}
    for equation, (x,) in zip(equations, owners, strict=True):
        limits = (c for c in witness.conditions if c.free_symbols & wanted == {x})
        shape = sp.Tuple(equation.left, *limits).xreplace({x: unknowns[0]})
        key = shape, None if equation.right.is_Symbol else equation.right
        if key not in shapes:
            shapes[key] = x, equation.right, scalar.solve(equation, x, witness)
        _, right, solved = shapes[key]
        values[x], *own = (e.xreplace({right: equation.right}) for e in (solved.right, *solved.conditions))
        conditions += own
    return Candidate(values, tuple(conditions))


def _linear_in_parts(
    equations: Sequence[Equation], unknowns: Sequence[sp.Symbol], witness: Witness, depth: int
) -> Candidate | None:
    """The equations are linear in as many distinct parts as there are unknowns."""
    if not 1 < len(unknowns) <= _MOST_UNKNOWNS:
        return None
    rows = [collect(equation.left, *unknowns) for equation in equations]
    right = [equation.right - row.pop(sp.S.One, 0) for equation, row in zip(equations, rows, strict=True)]
    parts = list(dict.fromkeys(part for row in rows for part in row))
    if len(parts) != len(unknowns) or all(len(row) == 1 for row in rows):
        return None
    values = _solve_linear([[row.get(part, sp.S.Zero) for part in parts] for row in rows], right)
    if set(parts) == set(unknowns):
        return Candidate(dict(zip(parts, values, strict=True)))
    return solve_system(list(map(Equation, parts, values)), unknowns, witness, depth)


def _in_linear_forms(
    equations: Sequence[Equation], unknowns: Sequence[sp.Symbol], witness: Witness, depth: int
) -> Candidate | None:
    """The gradient of a potential that is separable in other coordinates u = A w. There, theta = A' eta."""
    if not 1 < len(unknowns) <= _MOST_UNKNOWNS:
        return None
    sides = [collect(equation.left, *unknowns) for equation in equations]
    inner = [form for side in sides for part in side if part not in unknowns for form in _linear_forms(part, unknowns)]
    if not inner:
        return None
    # A squared form leaves no trace but its multiples in the gradient.
    outer = [combine({x: side[x] for x in unknowns if x in side}) for side in sides if side.keys() & unknowns]
    forms: dict[tuple[sp.Expr, ...], sp.Expr] = {}
    for form in (*inner, *outer):
        if len(forms) < len(unknowns):
            row = [collect(form, *unknowns).get(x, sp.S.Zero) for x in unknowns]
            forms.setdefault(tuple(entry / next(c for c in row if c != 0) for entry in row), form)
    if len(forms) != len(unknowns) or all(len(form.free_symbols & {*unknowns}) == 1 for form in forms.values()):
        return None
    terms_of = [collect(form, *unknowns) for form in forms.values()]
    rows = [[terms.get(x, sp.S.Zero) for x in unknowns] for terms in terms_of]
    new = [witness.name(form) for form in forms.values()]
    old = _solve_linear(rows, [u - terms.get(sp.S.One, 0) for u, terms in zip(new, terms_of, strict=True)])
    change = Candidate(dict(zip(unknowns, old, strict=True)))
    put, columns = Tidier(witness, change.values), list(zip(*rows, strict=True))
    lefts = _solve_linear(columns, [put(equation.left) for equation in equations])
    rights = _solve_linear(columns, [equation.right for equation in equations])
    separate = [Equation(combine(collect(left, *new)), right) for left, right in zip(lefts, rights, strict=True)]
    solution = _one_by_one(separate, new, witness, depth)
    return solution and change.then(solution, witness)


def _linear_forms(node: sp.Expr, unknowns: Sequence[sp.Symbol]) -> Iterator[sp.Expr]:
    """The largest parts that are affine in the unknowns."""
    if isinstance(node, sp.Expr) and node.has(*unknowns) and collect(node, *unknowns).keys() <= {1, *unknowns}:
        yield node
    else:
        for argument in node.args:
            yield from _linear_forms(argument, unknowns)


def _through_shared_sums(
    equations: Sequence[Equation], unknowns: Sequence[sp.Symbol], witness: Witness, depth: int
) -> Candidate | None:
    lefts, sums = mask_shared_sums([equation.left for equation in equations], unknowns, witness)
    masked = [Equation(left, equation.right) for left, equation in zip(lefts, equations, strict=True)]
    elements = _one_by_one(masked, unknowns, witness, depth)
    if elements is None:
        return None
    put, symbols = Tidier(witness, elements.values), list(sums)
    closures = [equation_of_a_sum(name - put(node), symbols, witness) for name, node in sums.items()]
    meanings = {name: meaning for *_, own in closures for name, meaning in own.items()}
    totals = solve_system([Equation(left, right) for left, right, _ in closures], symbols, witness, depth)
    return _filled(elements, totals, meanings, witness).after(meanings, witness)


def _filled(
    elements: Candidate, totals: Candidate, meanings: Mapping[sp.Symbol, sp.Expr], witness: Witness
) -> Candidate:
    """The two joined. A norm's kink leaves a hole in the gradient's range, where the norm stays at zero."""
    solution = elements.then(totals, witness)
    at_center = dict.fromkeys((name for name in meanings if witness.sign(name) == 1), sp.S.Zero)
    edges = [c for c in totals.conditions if witness.sign(witness.tidy(c, at_center)) == -1 and not witness.sign(c)]
    if not edges:
        return solution
    if len(edges) > 1 or len(totals.values) > 1:
        raise NoClosedForm
    is_outside, t = sp.Gt(edges[0], 0, evaluate=False), witness.name(sp.S.One)
    values = {}
    for x, value in elements.values.items():
        if (fraction := RationalFunction.of(witness.tidy(value, {min(totals.values): t**2}))) is None:
            raise NoClosedForm
        limit = witness.tidy(fraction.factored(), {t: sp.S.Zero})
        values[x] = sp.Piecewise((solution.values[x], is_outside), (limit, True), evaluate=False)
    return Candidate(values, tuple(c for c in solution.conditions if c != edges[0]))


def _by_elimination(
    equations: Sequence[Equation], unknowns: Sequence[sp.Symbol], witness: Witness, depth: int
) -> Candidate | None:
    """One equation is solved for an unknown that it holds once, which then leaves the others."""
    if not 1 < len(unknowns) <= _MOST_ELIMINATED or any(size(e.left) > _LARGEST_ELIMINATED for e in equations):
        return None
    choices = [
        (e, x) for e in equations for x in unknowns if e.left.count(x) == 1 or e.left.free_symbols & {*unknowns} == {x}
    ]
    choices.sort(key=lambda choice: (len(choice[0].left.free_symbols & {*unknowns}), size(choice[0].left)))
    for equation, x in choices[:2]:
        with suppress(NoClosedForm):
            solved = scalar.solve(equation, x, witness)
            if find(solved.right, lambda node: isinstance(node, sp.Piecewise) and node.has(*unknowns)):
                continue
            rest = [Equation(witness.tidy(e.left, {x: solved.right}), e.right) for e in equations if e is not equation]
            later = solve_system(rest, [other for other in unknowns if other != x], witness, depth)
            return Candidate({x: solved.right}, solved.conditions).then(later, witness)
    return None


def _solve_linear(rows: Sequence[Sequence[sp.Expr]], right: Sequence[sp.Expr]) -> list[sp.Expr]:
    """The solution of a square system with exact or symbolic entries, by elimination without fractions."""
    count = len(rows)
    # Whatever in an entry is not a rational number becomes a generator.
    masks: dict[sp.Expr, sp.Symbol] = {}

    def masked(term: sp.Expr) -> sp.Expr:
        number, rest = term.as_coeff_Mul()
        return term if rest == 1 else number * masks.setdefault(rest, sp.Symbol(f"[entry {len(masks)}]"))

    entries = [[sp.Add(*map(masked, sp.Add.make_args(entry))) for entry in row] for row in rows]
    degree = sum(not all(entry.is_number for entry in row) for row in entries)
    if (count > 3 and math.comb(degree + len(masks), degree) > _MOST_TERMS) or len(masks) > 3 * _MOST_UNKNOWNS:
        raise NoClosedForm
    ring = sp.QQ[tuple(masks.values())] if masks else sp.QQ
    matrix = DomainMatrix([list(map(ring.from_sympy, row)) for row in entries], (count, count), ring)
    try:
        adjugate, determinant = matrix.inv_den()
    except DMNonInvertibleMatrixError:
        raise NoClosedForm from None
    meanings = {symbol: expression for expression, symbol in masks.items()}
    products = adjugate.to_Matrix().xreplace(meanings) * sp.Matrix(right)
    return [entry / ring.to_sympy(determinant).xreplace(meanings) for entry in products]
