"""SymPy's constructors, kept real, quick and honest about the domain.

Left alone, SymPy answers with complex numbers, takes seconds over a long Max, and forgets that sqrt(x)^2
needs x >= 0.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import sympy as sp

from flowopt.errors import FormulaError
from flowopt.symbolic.arrays import Apply, ApplyTransposed, Largest, Map, Total, outer_contractions
from flowopt.symbolic.constants import MAX_BITS, NOT_REAL, bits, estimate, rounded
from flowopt.symbolic.domains.requirements import asked_by
from flowopt.symbolic.reading.masks import Masks
from flowopt.symbolic.reading.syntax import MAX_SIZE, TOO_LARGE
from flowopt.symbolic.tidying.signs import Signs
from flowopt.symbolic.trees import find, reachable, substitution

ELEMENTARY = (
    *(sp.exp, sp.log, sp.Abs, sp.sign, sp.erf, sp.erfc, sp.gamma, sp.loggamma),
    *(sp.sin, sp.cos, sp.tan, sp.asin, sp.acos, sp.atan),
    *(sp.sinh, sp.cosh, sp.tanh, sp.asinh, sp.acosh, sp.atanh),
)
_HEADS = (
    *(sp.Symbol, sp.Rational, type(sp.pi), type(sp.E), sp.Add, sp.Mul, sp.Pow, sp.Max, sp.Min),
    *(*ELEMENTARY, sp.polygamma, sp.LambertW, sp.floor, Total, Apply, ApplyTransposed, Largest, Map),
    *(sp.Piecewise, sp.Tuple, sp.Rel, sp.And, sp.Or, sp.Not, type(sp.true), type(sp.false)),
)
# Up to this many nodes, SymPy's simplifications are quick.
_SMALL = 12
# The largest root that is taken exactly. SymPy raises prime factors to powers of that size.
_MAX_ROOT = 100


class _Facts(NamedTuple):
    size: int
    is_constant: bool


class Algebra:
    """Builds one expression, and remembers what each step required to be non-negative."""

    def __init__(self) -> None:
        self._facts: dict[sp.Basic, _Facts] = {}
        self._required: list[sp.Expr] = []
        self._masks = Masks()

    def is_constant(self, expression: sp.Basic) -> bool:
        return self._inspect(expression).is_constant

    def checked(self, expression: sp.Expr) -> sp.Expr:
        """The expression, once it is known to be real and of bounded size."""
        size, is_constant = self._inspect(expression)
        return rounded(expression) if is_constant and size > 2 * _SMALL else expression

    def add(self, *terms: sp.Expr) -> sp.Expr:
        pairs = [part.as_coeff_Mul() for term in terms for part in sp.Add.make_args(term)]
        denominators: dict[sp.Expr, set[int]] = {}
        for number, rest in pairs:
            denominators.setdefault(rest, set()).add(number.q)
        if any(sum(map(int.bit_length, like)) > MAX_BITS for like in denominators.values()):
            terms = tuple(rounded(number) * rest for number, rest in pairs)
        return self.checked(sp.Add(*terms))

    def multiply(self, *factors: sp.Expr) -> sp.Expr:
        parts = [part for factor in factors for part in sp.Mul.make_args(factor)]
        radicals = [part for part in parts if _is_radical(part)]
        if len(radicals) > _SMALL or math.lcm(*(radical.exp.q for radical in radicals)) > _MAX_ROOT:
            factors = tuple(rounded(part) if _is_radical(part) else part for part in parts)
        numbers = [factor for factor in factors if factor.is_Rational]
        if sum(map(bits, numbers)) > MAX_BITS:
            product = rounded(sp.Mul(*(sp.Float(number, 60) for number in numbers)))
            factors = (product, *(factor for factor in factors if not factor.is_Rational))
        return self.checked(sp.Mul(*factors))

    def divide(self, numerator: sp.Expr, denominator: sp.Expr) -> sp.Expr:
        return self.multiply(numerator, self.power(denominator, sp.S.NegativeOne))

    def power(self, base: sp.Expr, exponent: sp.Expr) -> sp.Expr:
        if base is sp.E:
            return self.exp(exponent)
        if not exponent.is_Integer:
            if self.is_constant(base) and estimate(base) < 0:
                raise FormulaError("A negative number has only whole powers. For a real cube root, write cbrt().")
            self._required.append(base)
        pieces, others = sp.sift(sp.Mul.make_args(base), lambda factor: factor.is_Piecewise, binary=True)
        if len(pieces) == 1:
            # SymPy would raise each piece itself, with none of the guards below.
            with self.branch():
                bases = [(self.multiply(piece, *others), condition) for piece, condition in pieces[0].args]
                return self.piecewise((self.power(part, exponent), condition) for part, condition in bases)
        if pieces and exponent.is_Integer:
            return self.multiply(*(self.power(factor, exponent) for factor in base.args))
        if isinstance(base, sp.exp):
            return self.exp(self.multiply(base.exp, exponent))
        if base.is_Pow and self.is_constant(base.base) and base.base > 0:
            return self.power(base.base, self.multiply(base.exp, exponent))
        if self.is_constant(exponent) and base != 0:
            constants, others = sp.sift(sp.Mul.make_args(base), self.is_constant, binary=True)
            coefficient = sp.Mul(*constants)
            if coefficient not in (1, -1):
                size = abs(coefficient)
                value = sp.Pow(size, exponent, evaluate=False)
                estimate(value)
                if not _has_cheap_power(size, exponent):
                    rest = sp.Mul(sp.sign(estimate(coefficient)), *others)
                    return self.multiply(rounded(value), self.power(rest, exponent))
        return self.checked(sp.Pow(base, exponent))

    def exp(self, argument: sp.Expr) -> sp.Expr:
        # SymPy would turn exp(c*log(u)) into u^c with no regard for the cost.
        powers, others = [], []
        for term in sp.Add.make_args(argument):
            constants, rest = term.as_coeff_Mul()
            if isinstance(rest, sp.log):
                powers.append(self.power(rest.args[0], constants))
            else:
                others.append(term)
        remainder = sp.Add(*others) if powers else argument
        if self.is_constant(remainder):
            estimate(sp.exp(remainder, evaluate=False))
        return self.multiply(*powers, sp.exp(remainder))

    def apply(self, head: type[sp.Function], *arguments: sp.Expr) -> sp.Expr:
        """One of SymPy's functions. It simplifies only where that is quick and stays real."""
        if head is sp.exp:
            return self.exp(*arguments)
        held = head(*arguments, evaluate=False)
        self._required.extend(_requirements(held))
        if all(map(self.is_constant, arguments)):
            return self._constant_call(held)
        operand = arguments[0]
        if head is sp.log and isinstance(operand, sp.exp):
            return operand.exp
        if head is sp.Abs and operand.could_extract_minus_sign():
            held = sp.Abs(-operand, evaluate=False)
        if head in (sp.sinh, sp.cosh, sp.tanh):
            # Asked for their sign, SymPy expands the argument into real and imaginary parts, without limit.
            mask = self._masks.hide(held, **({"positive": True} if head is sp.cosh else {}))
            self._facts[mask] = self._inspect(held)
            return mask
        return self.checked(held)

    def extremum(self, head: type[sp.Max | sp.Min], *arguments: sp.Expr) -> sp.Expr:
        flat = [part for arg in arguments for part in (arg.args if isinstance(arg, head) else [arg])]
        constants, others = sp.sift(dict.fromkeys(flat), self.is_constant, binary=True)
        if constants:
            others.append((max if head is sp.Max else min)(constants, key=estimate))
        return others[0] if len(others) == 1 else self.checked(head(*others, evaluate=False))

    def compare(self, relation: str, left: sp.Expr, right: sp.Expr) -> sp.Basic:
        sides = sp.Tuple(*map(self._masks.reveal, (left, right)))
        if sides.has(sp.Piecewise):
            return self._compare_pieces(relation, sides)
        if self.is_constant(left) and self.is_constant(right):
            return sp.Rel(estimate(left - right), 0, relation)
        return sp.Rel(left, right, relation, evaluate=False)

    def _compare_pieces(self, relation: str, sides: sp.Tuple) -> sp.Basic:
        """A condition cannot hold a Piecewise, so each piece is compared where it is taken."""
        if any(node.has(sp.Piecewise) for node in outer_contractions(sides)):
            raise FormulaError(
                "A condition, or an argument of atan2 or heaviside, cannot hold a sum, slice or matrix product of "
                "something with branches: where, Piecewise, atan2 or heaviside. Write that with max, min, abs or atan."
            )
        outermost, result = find(sides, lambda node: isinstance(node, sp.Piecewise))[-1], sp.false
        for piece, is_taken in reversed(outermost.args):
            holds = self.compare(relation, *map(self.checked, map(substitution({outermost: piece}), sides)))
            result = self.checked(sp.Or(sp.And(is_taken, holds), sp.And(sp.Not(is_taken), result)))
        return result

    def piecewise(self, branches: Iterable[tuple[sp.Expr, sp.Basic]]) -> sp.Expr:
        if not (kept := reachable(branches)):
            raise FormulaError("No condition of this piecewise expression can hold. Add a branch (value, True).")
        if kept[0][1] is sp.true:
            return kept[0][0]
        return self.checked(sp.Piecewise(*kept, evaluate=False))

    @contextmanager
    def branch(self) -> Iterator[None]:
        """What a branch requires does not bind the points that take another."""
        count = len(self._required)
        yield
        del self._required[count:]

    def finished(self, expression: sp.Expr) -> sp.Expr:
        """An expression of this algebra in the form that may leave it."""
        return self._masks.reveal(expression)

    def forgotten(self, expression: sp.Expr) -> list[sp.Expr]:
        """What had to be non-negative on the way, and no longer shows in the finished expression."""
        nodes = find(expression, lambda node: bool(node.args), opaque=(sp.Piecewise,)) if self._required else []
        shown = {bound for node in nodes for bound in _requirements(node)}
        lost = [bound for bound in map(self.finished, dict.fromkeys(self._required)) if bound not in shown]
        if lost:
            shown = {bound.primitive()[1] for bound in shown}
        bounds = [bound.primitive()[1] for bound in lost if not self.is_constant(bound)]
        return [bound for bound in bounds if bound not in shown and Signs().sign(bound) != 1]

    def _constant_call(self, held: sp.Expr) -> sp.Expr:
        estimate(held)
        # SymPy works out the gamma family at rationals by recurrence.
        by_recurrence = isinstance(held, sp.gamma | sp.loggamma | sp.polygamma)
        if by_recurrence and any(bits(number) > 5 for number in held.atoms(sp.Rational)):
            return rounded(held)
        value = held.func(*held.args)
        if value.has(sp.zoo, sp.oo, -sp.oo, sp.nan):
            raise FormulaError(NOT_REAL)
        is_plain = all(isinstance(node, _HEADS) for node in sp.preorder_traversal(value))
        return self.checked(value) if is_plain else rounded(held)

    def _inspect(self, node: sp.Basic) -> _Facts:
        facts = self._facts.get(node)
        if facts is None:
            if not isinstance(node, _HEADS):
                raise FormulaError(NOT_REAL)
            inner = [self._inspect(arg) for arg in node.args]
            is_constant = not isinstance(node, sp.Symbol | Map) and all(part.is_constant for part in inner)
            facts = self._facts[node] = _Facts(1 + sum(part.size for part in inner), is_constant)
            if facts.size > MAX_SIZE:
                raise FormulaError(TOO_LARGE)
            if node.is_Rational and bits(node) > 2 * MAX_BITS:
                raise FormulaError("The exact value of a constant has too many digits. Give it as a decimal.")
            if is_constant and isinstance(node, sp.Expr) and not (node.is_Rational and bits(node) < 1000):
                estimate(node)
        return facts


def _requirements(node: sp.Basic) -> list[sp.Expr]:
    """What must be non-negative for a node to be real."""
    return [need.expression for need in asked_by(node) if need.relation != "!="]


def _is_radical(factor: sp.Expr) -> bool:
    return factor.is_Pow and factor.base.is_Rational and factor.exp.is_Rational


def _has_cheap_power(constant: sp.Expr, exponent: sp.Expr) -> bool:
    if not exponent.is_Rational:
        return True
    length = sum(map(bits, constant.atoms(sp.Rational)))
    if exponent.is_Integer:
        return length * abs(exponent.p) <= MAX_BITS
    root = exponent.q * math.lcm(*(part.exp.q for part in sp.Mul.make_args(constant) if _is_radical(part)))
    return length <= 64 and root <= _MAX_ROOT and length * max(abs(exponent.p), root) <= MAX_BITS
