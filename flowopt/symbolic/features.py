"""Where a formula can hide a feature from an integrator, and how close one step comes to passing it unseen.

An error estimate knows only the points at which the field was evaluated. Between them a bump needs a function that
fades (exp, erf, tanh, a high power), a pole close by, or branches that cancel. Each of these has an argument that
is tame where the function is not, so the arguments are watched, and each may travel only so far in a step.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import sympy as sp

from flowopt.symbolic import calculus
from flowopt.symbolic.arrays import CONTRACTIONS, Axis, Largest, Total, axis_of, contractions_of
from flowopt.symbolic.formula import ROWS
from flowopt.symbolic.functions import Group, IfPositive
from flowopt.symbolic.operations import Eigenvalues
from flowopt.symbolic.terms import greatest, magnitude
from flowopt.symbolic.trees import SWITCHES, find, substitution, symbols_of, trigger

# By what an argument is multiplied, to fade as that of exp does.
_FADING = {sp.exp: 1, sp.sinh: 1, sp.cosh: 1, sp.tanh: 2, sp.erf: 5, sp.erfc: 5}
# Beyond this an exponential has faded. Within it, its argument may travel `_STRIDE`.
FADED, _STRIDE = 30, 4
_HIGH_POWER = 8
# A step's excess grows as this power of its length, as does the error that it is compared with.
ORDER = 8


class Features(NamedTuple):
    """The arguments to watch."""

    # Those of functions that fade.
    exponents: list[sp.Expr]
    # Those that must not dip towards zero unseen.
    denominators: list[sp.Expr]
    # Those whose sign chooses a branch.
    switches: list[sp.Expr]
    # Inside the others: those that could fold a path, so that different points look alike, and those of waves.
    folds: list[sp.Expr]
    phases: list[sp.Expr]


def find_features(expression: sp.Basic, variables: Sequence[sp.Symbol]) -> Features:
    moving, found = frozenset(variables), Features([], [], [], [], [])
    moves, is_affine = partial(_moves, moving=moving), partial(_is_affine, moving=moving)

    def may_dip(base: sp.Expr, exponent: sp.Expr) -> bool:
        if is_affine(base, leaves=tuple(_FADING)):
            return False
        if is_affine(base, leaves=(sp.Symbol, Eigenvalues)):
            return bool(exponent.is_Integer and exponent < 0)  # Otherwise its zero is an edge of the domain.
        is_gentle = isinstance(base, sp.Abs | sp.Max) and exponent.is_negative is not True and exponent != 0
        return not (is_gentle or (exponent.is_Integer and exponent > 0))

    for node in find(expression, lambda node: bool(node.args) and moves(node)):
        u = node.args[0]
        if type(node) in _FADING:
            found.exponents.append(_FADING[type(node)] * u)
        elif isinstance(node, sp.log) and may_dip(u, sp.S.Zero):
            found.denominators.append(u)
        elif node.is_Pow:
            power = node.exp if moves(node.exp) else greatest(magnitude(node.exp) - _HIGH_POWER, 0)
            if not node.exp.is_Number or abs(node.exp) > _HIGH_POWER:
                found.exponents.append(power * sp.log(magnitude(u), evaluate=False))
            if moves(u) and may_dip(u, node.exp):
                found.denominators.append(u)
        elif isinstance(node, sp.atan | sp.asinh):
            found.denominators.append(1 + u**2)
        elif isinstance(node, sp.tan):
            found.denominators.append(sp.cos(u, evaluate=False))
        elif isinstance(node, sp.Max | sp.Min) and len(node.args) > 2:
            found.folds.extend(argument - node for argument in node.args)
        elif isinstance(node, SWITCHES) and not isinstance(node, sp.Eq | sp.Ne):
            found.switches.append(trigger(node))

    for node in find(sp.Tuple(*found.exponents, *found.denominators, *found.switches), moves):
        if isinstance(node, sp.sin | sp.cos):
            found.phases.append(node.args[0])
        elif node.is_Pow and node.exp.is_Integer and moves(node.base) and not is_affine(node.base):
            found.folds.append(node.base)
        elif node.is_Mul and len(factors := [*filter(moves, node.args)]) > 1:
            found.switches.extend(filter(is_affine, (factor.as_base_exp()[0] for factor in factors)))
    found.switches[:] = map(_up_to_a_factor, found.switches)
    return Features(*([*dict.fromkeys(filter(moves, kind))] for kind in found))


def excess(found: Features, variables: Sequence[sp.Symbol], points: Sequence[Sequence[sp.Symbol]]) -> sp.Expr:
    """At most 1 if a step has seen all that lies on its way.

    The points are the step's start, end and middle, and the middle moved by the tolerance.
    """
    chord = [Group((a + b) / 2) for a, b in zip(points[0], points[1], strict=True)]
    places = [substitution(dict(zip(variables, point, strict=True))) for point in (*points, chord)]
    moving = frozenset(variables)

    def samples(u: sp.Expr) -> _Samples:
        start, end, middle, nudged, on_chord = (Group(place(u)) for place in places)
        on_chord = Group((start + end) / 2) if _is_affine(u, moving) else on_chord
        return _Samples(start, end, middle, on_chord, magnitude(nudged - middle))

    ratios = [_over(s.travel, greatest(s.gap - FADED, 0) + _STRIDE) for s in map(samples, found.exponents)]
    ratios += [_over(s.travel, 3 * s.gap / 2 + s.resolution) for s in map(samples, found.denominators)]
    ratios += [s.travel / 2 for s in map(samples, found.phases)]
    ratios += [IfPositive(samples(u).graze, 2, 0) for u in (*found.switches, *found.folds)]
    # One switch changes the field for good, which the error estimate sees. Another close by may undo it.
    groups: dict[Axis | None, list[list[sp.Expr]]] = {}
    for u in found.switches:
        s, axis = samples(u), axis_of(u)
        counts = [s.flips, greatest(s.flips, IfPositive(s.travel - 4 * s.gap - s.resolution, 1, 0))]
        if axis not in (None, ROWS) and axis_of(variables[0]) is None:
            counts, axis = [Total(count, axis) for count in counts], None
        groups.setdefault(axis, []).append(counts)
    for group in groups.values():
        flips, near = (sp.Add(*counts) for counts in zip(*group, strict=True))
        ratios.append(IfPositive(flips, IfPositive(near - 1, 2, 0), 0))
    return sp.Add(*(_worst(IfPositive(ratio, ratio, 0)) ** ORDER for ratio in ratios))


def may_regrow(slopes: Sequence[sp.Expr], variables: Sequence[sp.Symbol]) -> list[bool]:
    """For each slope, whether it is in proportion to its own variable, with a sign that the others can change.

    Such a coordinate can decay far below any absolute tolerance, and then grow back.
    """

    def regrows(slope: sp.Expr, own: sp.Symbol) -> bool:
        sums = {node: sp.Dummy(real=True) for node in contractions_of(slope, own)}
        slope, others = slope.xreplace(sums), {*variables, *sums.values()} - {own}
        # Any numbers will do for the others, and SymPy is much quicker with them.
        point = {symbol: sp.Float(0.3 + k / 97) for k, symbol in enumerate(symbols_of(slope) & others)}
        if not point or not slope.xreplace({**point, own: sp.S.Zero}).is_zero:
            return False
        growth = calculus.partial(slope, own).xreplace({own: sp.S.Zero})
        return not (others.isdisjoint(symbols_of(growth)) or growth.is_nonnegative)

    return [*map(regrows, slopes, variables)]


class _Samples(NamedTuple):
    """An argument along one step: on the path, and halfway along the chord, where the speed does not matter."""

    start: sp.Expr
    end: sp.Expr
    middle: sp.Expr
    on_chord: sp.Expr
    # How much the tolerance moves it.
    resolution: sp.Expr

    @property
    def travel(self) -> sp.Expr:
        return Group(greatest(*self[:4]) - _min(*self[:4]))

    @property
    def gap(self) -> sp.Expr:
        """Its least distance from zero."""
        return greatest(_min(*self[:4]), -greatest(*self[:4]), 0)

    @property
    def graze(self) -> sp.Expr:
        """Positive if it may have turned back between the samples, beyond zero."""
        bend, kink = (magnitude(self.start + self.end - 2 * middle) for middle in (self.middle, self.on_chord))
        turn = IfPositive(4 * bend - magnitude(self.end - self.start), bend, 0)
        is_one_side = IfPositive(self.gap, 1, IfPositive(4 * kink - self.travel, 1, 0))
        return greatest(turn, is_one_side * kink) - self.gap - self.resolution

    @property
    def flips(self) -> sp.Expr:
        halves = (IfPositive(sp.sign(end, evaluate=False) * self.middle, 0, 1) for end in (self.start, self.end))
        return IfPositive(self.travel - self.resolution, sp.Add(*halves), 0)


def _moves(node: sp.Basic, moving: frozenset[sp.Symbol]) -> bool:
    return not moving.isdisjoint(symbols_of(node))


def _is_affine(node: sp.Basic, moving: frozenset[sp.Symbol], leaves: tuple[type, ...] = (sp.Symbol,)) -> bool:
    """Whether a node is an affine function of some kinds of leaf."""
    parts = [part for part in node.args if _moves(part, moving)]
    is_linear = node.is_Add or isinstance(node, CONTRACTIONS) or (node.is_Mul and len(parts) == 1)
    return isinstance(node, leaves) or (is_linear and all(_is_affine(part, moving, leaves) for part in parts))


def _up_to_a_factor(u: sp.Expr) -> sp.Expr:
    u = u.primitive()[1]
    return -u if u.could_extract_minus_sign() else u


def _worst(ratio: sp.Expr) -> sp.Expr:
    return ratio if (axis := axis_of(ratio)) is None else Largest(ratio, axis)


def _over(u: sp.Expr, v: sp.Expr) -> sp.Expr:
    """SymPy's own quotient asks whether each term of `v` is infinite, which is slow."""
    return sp.Mul(u, sp.Pow(v, -1, evaluate=False), evaluate=False)


def _min(*arguments: sp.Expr) -> sp.Expr:
    return sp.Min(*arguments, evaluate=False)
