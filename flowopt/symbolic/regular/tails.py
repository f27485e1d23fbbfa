"""Logarithms and quotients of terms that overflow or underflow, with the dominant term taken out.

Which term dominates depends on the point, so the result has a branch for each case. Within a branch the
exponents cancel exactly, and so do those of every derivative.
"""

from __future__ import annotations

from collections.abc import Mapping

import sympy as sp

from flowopt.symbolic.domains.ranges import Ranges
from flowopt.symbolic.functions import ErfcTail, HeldExp, IfPositive
from flowopt.symbolic.terms import coefficient, distributed, exp, greatest, log, magnitude, powers, unsigned
from flowopt.symbolic.trees import product, remembered, symbols_of, with_arguments

Fixed = frozenset[sp.Symbol]

SPECIAL = (sp.erf, sp.erfc, sp.gamma)
# These stay finite where their argument overflows.
SLOW = (sp.asinh, sp.acosh, sp.atan)
_BOUNDED = (sp.tanh, sp.erf, sp.erfc)
GROWING = (sp.exp, sp.sinh, sp.cosh, sp.tanh, *SPECIAL)
_MOST_TESTS = 6
# While exponents are within this of one another, or the argument of erf of 0, the formula serves as it is.
_NEAR = 2


class _UndecidedError(Exception):
    """The sign of `args[0]` matters."""


@remembered
def growing(node: sp.Expr, fixed: Fixed) -> frozenset[sp.Expr]:
    """The exponentials and their like from which a node is built by sums, products and powers."""
    if symbols_of(node) <= fixed:
        return frozenset()
    if isinstance(node, GROWING) or (node.is_Pow and not symbols_of(node.exp) <= fixed):
        return frozenset([node] if not node.is_Pow or symbols_of(node.base) <= fixed else [])
    parts = node.args if node.is_Add or node.is_Mul else node.args[:1] if node.is_Pow else ()
    return frozenset().union(*(growing(part, fixed) for part in parts))


@remembered
def has_tails(node: sp.Expr, fixed: Fixed) -> bool:
    """Whether a node can be moderate where parts of it overflow or underflow."""
    if isinstance(node, (sp.log, *SLOW)):
        return bool(growing(unsigned(node.args[0]), fixed))
    if has_opposed_growth(node, fixed):
        return True
    if node.is_Pow and not (node.exp.is_Integer and node.exp > 0) and node.base.is_Add and growing(node.base, fixed):
        return True
    if node.is_Mul and sum(bool(growing(factor, fixed)) for factor in node.args) > 1:
        return True
    return (node.is_Add or node.is_Mul or node.is_Pow) and any(has_tails(part, fixed) for part in node.args)


def has_opposed_growth(node: sp.Expr, fixed: Fixed) -> bool:
    """Whether a node is a sum in which terms that overflow have both signs."""
    unbounded = (t for t in sp.Add.make_args(node) if any(f.func not in _BOUNDED for f in growing(t, fixed)))
    return (
        node.is_Add
        and len({coefficient(term) > 0 for term in unbounded}) > 1
        and not any(has_tails(t, fixed) for t in node.args)
    )


def by_cases(node: sp.Expr, fixed: Fixed) -> sp.Expr:
    """A node that `has_tails`, in branches. If it would take too many cases, the node itself."""
    gaps: dict[sp.Expr, None] = {}

    def cases(signs: Mapping[sp.Expr, bool]) -> sp.Expr:
        case = _Case(signs, fixed)
        try:
            return case.whole(node)
        except _UndecidedError as undecided:
            if len(signs) == _MOST_TESTS:
                raise
            gaps[test := undecided.args[0]] = None
        above, below = (cases({**signs, test: sign}) for sign in (True, False))
        return IfPositive(test, above, below)

    try:
        far = cases({})
    except _UndecidedError:
        return node
    if not gaps:
        return far
    far = _held(far)
    if node.has(*SPECIAL, *SLOW, sp.tanh):
        return far
    return IfPositive(_NEAR - greatest(*map(magnitude, gaps)), node, far)


@remembered
def _held(node: sp.Basic) -> sp.Basic:
    node = with_arguments(node, [*map(_held, node.args)])
    return HeldExp(*node.args) if isinstance(node, sp.exp) else node


class _Case:
    """Rewrites expressions where some tests have known signs, and raises if it needs another."""

    def __init__(self, signs: Mapping[sp.Expr, bool], fixed: Fixed) -> None:
        self._signs, self._fixed = signs, fixed

    def whole(self, node: sp.Expr) -> sp.Expr:
        if not has_tails(node, self._fixed):
            return node
        if node.is_Add and not has_opposed_growth(node, self._fixed):
            return self._collected(sp.Add(*map(self.whole, node.args)))
        if isinstance(node, sp.log):
            shift, rest = self._split(self._opened(inner := unsigned(node.args[0])))
            return self._collected(shift) + log_apart(rest, is_signed=inner == node.args[0])
        if isinstance(node, SLOW):
            return self._slow(node)
        shift, rest = self._split(self._opened(node))
        return rest * exp(self._collected(shift))

    def _slow(self, node: sp.Expr) -> sp.Expr:
        """For a large u, a function of 1/u."""
        for sign in (1, -1):
            if self._is_positive((u := sign * node.args[0]) - 10 * _NEAR):
                shift, rest = self._split(self._opened(u))
                small = exp(-shift) / rest
                if isinstance(node, sp.atan):
                    return sign * (sp.pi / 2 - sp.atan(small, evaluate=False))
                root = sp.sqrt(1 + small**2 if isinstance(node, sp.asinh) else 1 - small**2)
                return sign * (shift + log_apart(rest) + log(1 + root))
        return node

    def _is_positive(self, test: sp.Expr) -> bool:
        if known := Ranges().sign(test):
            return known > 0
        test = test.as_content_primitive()[1]
        sign = -1 if test.could_extract_minus_sign() else 1
        if sign * test not in self._signs:
            raise _UndecidedError(sign * test)
        return self._signs[sign * test] == (sign > 0)

    def _opened(self, node: sp.Expr) -> sp.Expr:
        """The node with no function that grows or saturates but exp."""
        if node.is_Add or node.is_Mul:
            node = node.func(*map(self._opened, node.args))
            factors = (factor for term in node.args if node.is_Add for factor in powers(term).items())
            if any(base.is_Add and power.is_negative and growing(base, self._fixed) for base, power in factors):
                # Terms that tend to one limit cancel only over a common denominator.
                above, below = sp.fraction(sp.together(node), exact=True)
                return distributed(above) / below
            return node
        if node not in growing(node, self._fixed):
            return self._opened(node.base) ** node.exp if node.is_Pow else self.whole(node)
        if node.is_Pow:
            return exp(node.exp * log(node.base))
        (u,) = node.args
        if isinstance(node, sp.sinh | sp.cosh):
            return (exp(u) + (1 if node.func == sp.cosh else -1) * exp(-u)) / 2
        if isinstance(node, sp.gamma):
            return exp(sp.loggamma(u, evaluate=False)) if self._is_positive(u - 10 * _NEAR) else node
        for sign in (1, -1) if isinstance(node, _BOUNDED) else ():
            if self._is_positive(sign * u - _NEAR):
                if isinstance(node, sp.tanh):
                    return sign - 2 * sign * exp(-2 * sign * u) / (1 + exp(-2 * sign * u))
                value = sign - exp(-(u**2)) * ErfcTail(0, u**-2) / u
                return value if isinstance(node, sp.erf) else 1 - value
        return node

    def _split(self, node: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
        """(shift, rest) with node = exp(shift)*rest, where each sum in the rest is led by a term that does not grow."""
        if not growing(node, self._fixed):
            return sp.S.Zero, node
        if isinstance(node, sp.exp):
            return node.args[0], sp.S.One
        if node.is_Pow:
            shift, rest = self._split(node.base)
            return node.exp * shift, rest**node.exp
        if not (node.is_Add or node.is_Mul):
            return sp.S.Zero, node
        shifts, rests = zip(*map(self._split, node.args), strict=True)
        if node.is_Mul:
            return sp.Add(*shifts), product(*rests)
        weights: dict[sp.Expr, sp.Expr] = {}
        for shift, rest in zip(shifts, rests, strict=True):
            weights[shift] = weights.get(shift, 0) + rest
        top, *others = weights
        for shift in others:
            if self._is_positive(self._gap(shift, top, weights[shift] / weights[top])):
                top = shift
        return top, sp.Add(*(weight * exp(self._collected(shift - top)) for shift, weight in weights.items()))

    def _gap(self, shift: sp.Expr, top: sp.Expr, ratio: sp.Expr) -> sp.Expr:
        """Positive where a term outweighs another, as far as their exponents and a constant ratio tell."""
        gap = self._collected(shift - top)
        if ratio.is_number:
            # Roughly, so that more terms share a test.
            return gap + 8 * round(float(sp.log(abs(ratio))) / 8)
        return gap + log(magnitude(ratio)) if symbols_of(ratio) <= self._fixed else gap

    def _collected(self, total: sp.Expr) -> sp.Expr:
        """A sum with its squares multiplied out, if they then cancel."""
        squares = [term for term in sp.Add.make_args(total) if self._is_square(term)]
        opened = sp.Add(*(sp.expand_mul(sp.expand_multinomial(term)) for term in squares if len(squares) > 1))
        is_gone = len(squares) > 1 and not any(map(self._is_square, sp.Add.make_args(opened)))
        return total - sp.Add(*squares) + opened if is_gone else total

    def _is_square(self, term: sp.Expr) -> bool:
        return any(power == 2 and not symbols_of(base) <= self._fixed for base, power in powers(term).items())


def log_apart(node: sp.Expr, *, is_signed: bool = True) -> sp.Expr:
    """The logarithm of a product as a sum, in which nothing overflows and 1 + u is left for `log1p`."""
    scale, terms, bases = sp.S.One, [], {}
    for factor in sp.Mul.make_args(node):
        base, power = factor.as_base_exp()
        if factor.is_number:
            scale *= factor
        elif base == sp.E:
            terms.append(power)
        else:
            lead = (power.is_Integer and base.as_coeff_Add()[0]) or 1
            scale, bases[base / lead] = scale * lead**power, power
    is_signed = is_signed and len(bases) == 1 and scale.is_positive and {*bases.values()} <= {1, -1}
    return sp.Add(log(abs(scale)), *terms, *(p * log(b if is_signed else magnitude(b)) for b, p in bases.items()))
