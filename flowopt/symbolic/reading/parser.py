"""Parse text into a syntax tree, with Python's precedence and `^` as a power. Nothing is evaluated."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from flowopt.errors import FormulaError
from flowopt.symbolic.constants import decimal
from flowopt.symbolic.reading.syntax import MAX_LENGTH, MAX_NESTING, TOO_DEEP, Span, Tree
from flowopt.symbolic.reading.tokens import SQUARE_BRACKETS, Token, tokenize
from flowopt.symbolic.reading.vocabulary import is_function, library_constant

RELATIONS = ("<", "<=", ">", ">=", "==", "!=")
_COMMA = "A comma only separates a function's arguments. Write decimals with a point, as in 0.5."
_OPERANDS = ("name", "dotted", "number", "(", "√")
_REDUCTIONS = ("sum", "mean", "logsumexp", "norm", "prod")
_POSITION = r"\s*([-+]?\s*[0-9]{1,15})?\s*"
_SLICE = re.compile(f"{_POSITION}(:{_POSITION}(?::{_POSITION})?)?")


def parse(text: str, start: int = 0, end: int = MAX_LENGTH) -> Tree:
    """The syntax tree of a formula, which may be a part of the text."""
    return _Parser(text, tokenize(text, start, end)).formula()


class _Parser:
    def __init__(self, text: str, tokens: list[Token]) -> None:
        self.text = text
        self.tokens = tokens
        self.position = 0
        self.nesting = 0

    def formula(self) -> Tree:
        if self.next.kind == "end":
            raise FormulaError("The formula is empty. Write one such as 'w*log(w) - w'.")
        tree = self.disjunction()
        if not self.take("end"):
            raise self.unexpected()
        return tree

    def disjunction(self) -> Tree:
        return self.joined("or", "|", self.conjunction)

    def conjunction(self) -> Tree:
        return self.joined("and", "&", self.negation)

    def joined(self, word: str, sign: str, operand: Callable[[], Tree]) -> Tree:
        parts, first = [operand()], self.next
        while token := self.take(word, sign):
            if token.kind == "|" and parts[0].op not in (*RELATIONS, "and", "or", "not", "call"):
                raise self.error(token, "Write abs(w) for |w|, and 'or' between conditions.")
            parts.append(operand())
        return parts[0] if len(parts) == 1 else self.node(word, first, *parts)

    def negation(self) -> Tree:
        if token := self.take("not", "~"):
            return self.node("not", token, self.nested(self.negation))
        return self.comparison()

    def comparison(self) -> Tree:
        left, links = self.sum(), []
        while token := self.take(*RELATIONS):
            right = self.sum()
            links.append(self.node(token.kind, token, left, right))
            left = right
        if len(links) > 1:
            return Tree("and", *links, place=links[0].place)
        return links[0] if links else left

    def sum(self) -> Tree:
        terms, first = [self.product()], self.next
        while token := self.take("+", "-"):
            term = self.product()
            terms.append(term if token.kind == "+" else self.node("negative", token, term))
        return terms[0] if len(terms) == 1 else self.node("+", first, *terms)

    def product(self) -> Tree:
        factors, first = [self.signed()], self.next

        def so_far() -> Tree:
            return factors[0] if len(factors) == 1 else self.node("*", first, *factors)

        while token := self.take("*", "/", "@", "%", "//"):
            factor = self.signed()
            if token.kind == "@":
                factors = [self.node("@", token, so_far(), factor)]
            elif token.kind == "%":
                factors = [self.node("call", token, so_far(), factor, value="mod")]
            else:
                factors.append(factor if token.kind == "*" else self.node("reciprocal", token, factor))
                factors = [self.node("call", token, so_far(), value="floor")] if token.kind == "//" else factors
        return so_far()

    def signed(self) -> Tree:
        token = self.take("+", "-", "√")
        if token is None:
            return self.power()
        operand = self.nested(self.signed)
        if token.kind == "√":
            return self.node("call", token, operand, value="sqrt")
        return operand if token.kind == "+" else self.node("negative", token, operand)

    def power(self) -> Tree:
        base = self.atom()
        while token := self.take(".T", "index"):
            base = self.node(token.kind, token, base, value=self.key(token) if token.kind == "index" else None)
        if not (token := self.take("^", "raised")):
            return base
        exponent = self.nested(self.signed if token.kind == "^" else self.atom)
        if base.op == "name" and is_function(name := base.value) and self.next.kind in _OPERANDS:
            # sin²(x) is the square of sin(x), but sin⁻¹(x) may be either an inverse or a reciprocal.
            if exponent.op == "negative" or not (opening := self.take("(")):
                raise self.error(token, f"Write {name}(...)^n for a power, or an inverse by its name, such as asin.")
            base = Tree("call", *self.bracketed(opening, name), value=name, place=base.place)
        return self.node("^", token, base, exponent)

    def key(self, token: Token) -> tuple[Any, ...]:
        """For each part of an index: a position, the (start, stop, step) of a slice, or None for a new axis."""
        parts: list[Any] = []
        for text in token.text[1:-1].replace("−", "-").strip().removesuffix(",").split(","):
            found = _SLICE.fullmatch(text)
            if not (found and text.strip()) and text.strip() != "None":
                raise self.error(token, f"An index holds only whole numbers and colons. {SQUARE_BRACKETS}")
            ends = [end and int("".join(end.split())) for end in found.group(1, 3, 4)] if found else [None]
            if ends[2:] == [0]:
                raise self.error(token, "The step of a slice cannot be 0. Leave it out for every element.")
            parts.append(tuple(ends) if found and found[2] else ends[0])
        return tuple(parts)

    def atom(self) -> Tree:
        if token := self.take("number"):
            return self.number(token)
        if token := self.take("name", "dotted"):
            if opening := self.take("("):
                return self.node("call", token, *self.bracketed(opening, token.text), value=token.text)
            name = self.node("true" if token.text == "True" else "name", token, value=token.text)
            return (
                name
                if token.kind == "name" or (self.next.kind in ("^", "raised") and is_function(token.text))
                else library_constant(name)
            )
        if token := self.take("("):
            items = self.bracketed(token)
            return items[0] if len(items) == 1 else self.node("pair", token, *items)
        if self.next.kind == "index":
            raise self.error(self.next, SQUARE_BRACKETS)
        if self.next.kind == "|":
            raise self.error(self.next, "Write abs(w) for |w|, and norm(w) for ||w||.")
        found = "The formula ends" if self.next.kind == "end" else f"Found {self.next.text!r}"
        raise self.error(self.next, f"{found} where a name, a number or '(' should come.")

    def bracketed(self, opening: Token, callee: str = "") -> list[Tree]:
        is_empty = callee and self.next.kind == ")" and not is_function(callee)  # As noise() is.
        items = [] if is_empty else [self.nested(self.disjunction)]
        while comma := self.take(","):
            if self.next.kind == ")":
                break
            is_named = self.next.kind == "name" and self.tokens[self.position + 1].kind == "="
            if is_named and callee:
                items += self.keyword(callee.lower())
                continue
            before = self.tokens[self.position - 2]
            # In log(0,5*w) the comma would silently make a second argument. max(0,5*w) means what it says.
            if callee.lower() in ("log", "ln") and self.is_decimal_comma(before, comma):
                raise self.error(comma, f"{_COMMA} For a base, put a space after the comma.")
            items.append(self.nested(self.disjunction))
        if self.next.kind == "end":
            raise self.error(opening, "This bracket is never closed. Add ')'.")
        if not self.take(")"):
            raise self.unexpected()
        return items

    def keyword(self, callee: str) -> list[Tree]:
        """The argument that `name=value` stands for."""
        name = self.next
        self.position += 2
        start, value = self.position, self.nested(self.disjunction)
        if callee == "norm" and name.text in ("ord", "p"):
            return [value]
        if callee not in _REDUCTIONS or name.text not in ("axis", "dim"):
            raise self.error(name, "Give arguments in order, without names, and leave out options such as dtype=.")
        if (axis := "".join(token.text for token in self.tokens[start : self.position])) == "None":
            return []
        if axis not in ("0", "1", "-1", "-2"):
            raise self.error(name, f"An array has at most two axes, so {name.text}= must be 0 or 1.")
        return [self.node("axis", name, value=int(axis))]

    def is_decimal_comma(self, before: Token, comma: Token) -> bool:
        return before.kind == self.next.kind == "number" and self.next.offset == comma.offset + 1

    def number(self, token: Token) -> Tree:
        try:
            return self.node("number", token, value=decimal(token.text))
        except FormulaError as error:
            raise self.error(token, str(error)) from None

    def nested(self, rule: Callable[[], Tree]) -> Tree:
        self.nesting += 1
        if self.nesting > MAX_NESTING:
            raise self.error(self.next, TOO_DEEP)
        node = rule()
        self.nesting -= 1
        return node

    @property
    def next(self) -> Token:
        return self.tokens[self.position]

    def take(self, *kinds: str) -> Token | None:
        token = self.tokens[self.position]
        if token.kind not in kinds:
            return None
        self.position += 1
        return token

    def node(self, op: str, token: Token, *args: Tree, value: Any = None) -> Tree:
        return Tree(op, *args, value=value, place=Span(self.text, token.offset))

    def error(self, token: Token, message: str) -> FormulaError:
        return Span(self.text, token.offset).error(message)

    def unexpected(self) -> FormulaError:
        """The error for a token that follows a complete expression."""
        before, token = self.tokens[self.position - 1], self.next
        if token.kind == ",":
            return self.error(token, _COMMA)
        if token.kind == ")":
            return self.error(token, "This bracket closes nothing. Remove it, or add '(' before it.")
        if token.text == "if":
            return self.error(token, "Write where(condition, a, b) for 'a if condition else b'.")
        if token.kind == "=":
            return self.error(token, "Give only the right-hand side of a formula. To compare, write ==.")
        if token.kind not in _OPERANDS:
            return self.error(token, f"Did not expect {token.text!r} here. Add brackets to show what it acts on.")
        left = re.split(r"[\s()*/+^,-]", self.text[: token.offset].rstrip())[-1][-20:] or "(...)"
        product = f"{left}*{self.spelled(self.position)} for a product"
        if before.kind == "number" or not is_function(before.text):
            return self.error(token, f"An operator is missing. Write {product}.")
        also = f", or {product}" if before.text.lower() == "gamma" else ""
        return self.error(token, f"A function needs brackets. Write {self.spelled(self.position - 1)}{also}.")

    def spelled(self, position: int) -> str:
        """The operand that starts here, as it should be written."""
        first, second, third = [*self.tokens[position : position + 3], self.tokens[-1]][:3]
        if first.kind in ("(", "√"):
            return "(...)"
        if first.kind == "number" or not (second.kind == "(" or (is_function(first.text) and second.kind in _OPERANDS)):
            return first.text[:20]
        is_whole = second.kind in ("name", "number") and third.kind in ("+", "-", ",", ")", "end")
        return f"{first.text[:20]}({second.text[:20] if is_whole else '...'})"
