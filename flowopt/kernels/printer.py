"""Expressions as straight-line Numba statements, each shared part computed once and no branch taken."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import sympy as sp

from flowopt.kernels.functions import NAMES
from flowopt.symbolic.functions import Polynomial
from flowopt.symbolic.reading.elementwise import spelled_out

_MULTIPLIED_OUT = 16  # The largest power that is cheaper by multiplication.
_TERMS_ON_A_LINE = 12
_LONGEST_LINE = 200


class Guarded(sp.Function):
    """`Guarded(value, condition)`: the value where the condition holds, and NaN elsewhere."""


class NonNegative(sp.Function):
    """`NonNegative(*margins)`: the condition that none is negative or NaN."""


def is_condition(node: sp.Basic) -> bool:
    return isinstance(node, NonNegative) or not isinstance(node, sp.Expr)


class Printer:
    """Writes the statements of one loop body.

    `places` gives source for the nodes that are already computed, and a name to load each into, if any.
    `definitions` gives the meaning of symbols that stand for other expressions.
    """

    def __init__(
        self,
        places: Mapping[sp.Basic, tuple[str, str | None]],
        definitions: Mapping[sp.Symbol, sp.Expr],
        counter: Iterator[int],
    ) -> None:
        self.lines: list[str] = []
        self._places = places
        self._definitions = definitions
        self._counter = counter
        self._uses: Counter[sp.Basic] = Counter()
        self._printed: dict[sp.Basic, str] = {}

    def compute(self, expressions: Sequence[sp.Basic]) -> list[str]:
        """Source for each expression, valid after `lines`."""
        pending = list(expressions)
        while pending:
            node = pending.pop()
            self._uses[node] += 1
            if self._uses[node] == 1 and node not in self._places:
                pending.extend([self._definitions[node]] if node in self._definitions else node.args)
        return [_bare(self._print(expression)) for expression in expressions]

    def _print(self, node: sp.Basic) -> str:
        if node not in self._printed:
            if node in self._places:
                source, name = self._places[node]
                self._printed[node] = self._store(source, name) if name else source
            elif node.is_Number or node.is_NumberSymbol:
                self._printed[node] = _literal(node)
            else:
                source = self._compose(node)
                shared = self._uses[node] > 1 or len(source) > _LONGEST_LINE
                self._printed[node] = self._store(source) if shared else source
        return self._printed[node]

    def _store(self, source: str, name: str | None = None) -> str:
        if source.isidentifier():
            return source
        name = name or f"t{next(self._counter)}"
        self.lines.append(f"{name} = {_bare(source)}")
        return name

    def _compose(self, node: sp.Basic) -> str:
        if node in self._definitions:
            return self._store(self._print(self._definitions[node]))
        if node.is_Add:
            return self._sum(node.args)
        if node.is_Mul or node.is_Pow:
            return self._product(node.args if node.is_Mul else [node])
        if isinstance(node, sp.Piecewise):
            source = "nan"
            for piece, condition in reversed(node.args):
                value = _bare(self._print(piece))
                if condition != sp.true:
                    value = f"where({_bare(self._print(condition))}, {value}, {source})"
                source = value
            return f"({source})"
        return self._apply(node, [self._print(argument) for argument in node.args])

    def _apply(self, node: sp.Basic, arguments: list[str]) -> str:
        if node.is_Relational:
            return f"({arguments[0]} {node.rel_op} {arguments[1]})"
        if isinstance(node, sp.And | sp.Or):
            return "(" + (" & " if isinstance(node, sp.And) else " | ").join(arguments) + ")"
        if isinstance(node, sp.Not):
            return f"(not {arguments[0]})"
        if isinstance(node, sp.ITE):
            return "(({0} & {1}) | ((not {0}) & {2}))".format(*arguments)
        if isinstance(node, NonNegative):
            return "(" + " & ".join(f"({argument} >= 0.0)" for argument in arguments) + ")"
        if node in (sp.true, sp.false):
            return str(node)
        arguments = [_bare(argument) for argument in arguments]
        if isinstance(node, Guarded):
            return f"where({arguments[1]}, {arguments[0]}, nan)"
        if isinstance(node, Polynomial):
            arguments[1:] = [f"({', '.join(arguments[1:])},)"]
        if isinstance(node, sp.Abs):
            return f"abs({arguments[0]})"
        if type(node) not in NAMES:
            return self._print(spelled_out(node))
        while isinstance(node, sp.Max | sp.Min) and len(arguments) > 2:
            arguments[-2:] = [self._store(self._apply(node, arguments[-2:]))]
        return f"f.{NAMES[type(node)]}({', '.join(arguments)})"

    def _sum(self, terms: Sequence[sp.Expr]) -> str:
        source = self._print(terms[0])
        for count, term in enumerate(terms[1:], start=1):
            if count % _TERMS_ON_A_LINE == 0:
                source = self._store(f"({source})")
            text = self._print(term)
            if term.is_Mul or term.is_Number:
                text = _bare(text)
            source += f" - {text[1:]}" if text.startswith("-") else f" + {text}"
        return f"({source})"

    def _product(self, factors: Sequence[sp.Expr]) -> str:
        sign, above, below = "", [], []
        for factor in factors:
            if factor is sp.S.NegativeOne:
                sign = "-"
            elif factor.is_Pow and factor not in self._places and _is_reciprocal(factor):
                below.append(self._power(factor.base, -factor.exp))
            elif factor.is_Pow and len(factors) == 1:
                above.append(self._power(*factor.args))
            else:
                above.append(self._print(factor))
        if above and factors[0].is_Number:
            above[0] = above[0] if sign else _bare(above[0])
        # Each divisor takes its turn, since their product could overflow where the result does not.
        return "(" + sign + " / ".join([" * ".join(above) or "1.0", *below]) + ")"

    def _power(self, base: sp.Expr, exponent: sp.Expr) -> str:
        source = self._print(base)
        if exponent == 1:
            return source
        if exponent == sp.Rational(1, 3):
            return f"f.cbrt({_bare(source)})"
        if not _is_simple(exponent):
            return f"f.{NAMES[sp.Pow]}({_bare(source)}, {_bare(self._print(exponent))})"
        if exponent.q == 1:
            return f"{source} ** {exponent}"
        if exponent.p == 1:
            return f"sqrt({_bare(source)})"
        source = self._store(source)
        whole = source if exponent.p == 3 else f"{source} ** {exponent.p // 2}"
        return f"({whole} * sqrt({source}))"


def _is_simple(exponent: sp.Expr) -> bool:
    return bool(exponent.is_Rational and exponent.q <= 2 and 0 < exponent.p <= _MULTIPLIED_OUT * exponent.q)


def _is_reciprocal(power: sp.Pow) -> bool:
    return bool(power.exp.is_Rational and _is_simple(-power.exp))


def _literal(number: sp.Expr) -> str:
    value = float(number)
    return f"({value!r})" if math.copysign(1, value) < 0 else repr(value)


def _bare(source: str) -> str:
    """Source without the brackets that enclose all of it."""
    while source.startswith("("):
        depth = 0
        for character in source[:-1]:
            depth += (character == "(") - (character == ")")
            if depth == 0:
                return source
        source = source[1:-1]
    return source
