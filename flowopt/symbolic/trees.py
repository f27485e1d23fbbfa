"""Walking and rebuilding the tree of an expression, without the work that SymPy would add."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

import sympy as sp

from flowopt.symbolic.arrays import CONTRACTIONS
from flowopt.symbolic.functions import Group

Rewrite = Callable[[sp.Expr], sp.Expr]
Branch = tuple[sp.Expr, sp.Basic]

# The entries of a gradient or a Hessian share most of their parts, so results outlive a call.
remembered = lru_cache(maxsize=2**15)
_LONG_SUM = 12
_LONG_EXPONENT = 1000
SWITCHES = (sp.Abs, sp.sign, sp.Max, sp.Min, sp.Rel)


@remembered
def size(node: sp.Basic) -> int:
    """The number of nodes."""
    return 1 + sum(map(size, node.args))


@remembered
def depth(node: sp.Basic) -> int:
    return 1 + max(map(depth, node.args), default=0)


@remembered
def symbols_of(node: sp.Basic) -> frozenset[sp.Symbol]:
    return frozenset([node]) if node.is_Symbol else frozenset().union(*map(symbols_of, node.args))


def find(expression: sp.Basic, is_wanted: Callable[[sp.Basic], bool], opaque: tuple[type, ...] = ()) -> list[sp.Expr]:
    """The distinct wanted nodes, each after those inside it, in a reproducible order. It stops at `opaque` ones."""
    seen: dict[sp.Basic, None] = {}

    def visit(node: sp.Basic) -> None:
        if node not in seen:
            for argument in () if isinstance(node, opaque) else node.args:
                visit(argument)
            seen[node] = None

    visit(expression)
    return [node for node in seen if is_wanted(node)]


def switching_nodes(expression: sp.Basic, *symbols: sp.Symbol) -> list[sp.Basic]:
    """The nodes that change their formula with the symbols, inner ones first."""
    return find(expression, lambda node: isinstance(node, SWITCHES) and node.has(*symbols))


def trigger(switch: sp.Basic) -> sp.Expr:
    """The expression at whose zeros a switch changes."""
    return switch.args[0] if len(switch.args) == 1 else switch.args[0] - switch.args[1]


def triggers(switch: sp.Basic, rivals: int | None = None) -> list[sp.Expr]:
    """All of them, where a long max or min has one for each argument and each of so many `rivals` before it."""
    if not isinstance(switch, sp.Max | sp.Min):
        return [trigger(switch)]
    return [a - b for k, a in enumerate(switch.args) for b in switch.args[:k][-(rivals or k) :]]


def with_arguments(node: sp.Basic, arguments: Sequence[sp.Basic]) -> sp.Basic:
    """A node with new arguments. Functions and relations stay as written: simplifying them is slow, and not real."""
    if tuple(arguments) == node.args:
        return node
    if node.is_Mul:
        return product(*arguments)
    if node.is_Pow and _is_costly_power(*arguments):
        return Group(arguments[0]) ** arguments[1]
    is_held = isinstance(node, sp.Function | sp.Max | sp.Min | sp.Rel) and not isinstance(node, CONTRACTIONS)
    return node.func(*arguments, evaluate=False) if is_held else node.func(*arguments)


def _is_costly_power(base: sp.Expr, exponent: sp.Expr) -> bool:
    """Whether SymPy would raise a number in the base exactly, by way of a huge whole power."""
    is_long = isinstance(exponent, sp.Rational) and max(abs(exponent.p), exponent.q) > _LONG_EXPONENT
    return is_long and sp.S(base).as_coeff_Mul()[0] not in (-1, 0, 1)


def rebuild(node: sp.Expr, rewrite: Rewrite) -> sp.Expr:
    """A node with its arguments rewritten. Conditions stay as they were typed."""
    if isinstance(node, sp.Piecewise):
        return sp.Piecewise(*((rewrite(piece), condition) for piece, condition in node.args), evaluate=False)
    return with_arguments(node, tuple(map(rewrite, node.args)))


def substitution(replacements: Mapping[sp.Expr, sp.Expr], kept: Iterable[sp.Expr] = ()) -> Rewrite:
    """`xreplace` that visits shared parts once, simplifies no function, and does not look inside what is `kept`."""
    known = {**replacements, **{node: node for node in kept}}

    def substitute(node: sp.Expr) -> sp.Expr:
        if node not in known:
            known[node] = with_arguments(node, [substitute(argument) for argument in node.args])
        return known[node]

    return substitute


def reachable(branches: Iterable[Branch]) -> list[Branch]:
    """The (value, condition) pairs of a Piecewise that can be taken. It reads no further than one that must."""
    kept = []
    for value, condition in branches:
        if condition is not sp.false:
            kept.append((value, condition))
        if condition is sp.true:
            break
    return kept


def product(*factors: sp.Expr) -> sp.Expr:
    """`Mul`, but a number stays outside a long sum, which the entries of a gradient can then still share."""
    others = [factor for factor in factors if not factor.is_Number]
    if len(others) == 1 and others[0].is_Add and len(others[0].args) > _LONG_SUM:
        number = math.prod((factor for factor in factors if factor.is_Number), start=sp.S.One)
        if number not in (0, 1):
            return sp.Mul(number, *others, evaluate=False)
    return sp.Mul(*factors)
