"""Parse text into a syntax tree, with Python's precedence and `^` as a power. Nothing is evaluated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flowopt.errors import FormulaError
from flowopt.symbolic.constants import decimal
from flowopt.symbolic.reading.syntax import MAX_NESTING, TOO_DEEP, Node, Place
from flowopt.symbolic.reading.tokens import Token, tokenize

RELATIONS = ("<", "<=", ">", ">=", "==", "!=")
_COMMA = "A comma only separates a function's arguments. Write decimals with a point, as in 0.5."


def parse(text: str) -> Node:
    """The syntax tree of a formula."""
    return _Parser(text).formula()


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = tokenize(text)
        self.position = 0
        self.nesting = 0

    def formula(self) -> Node:
        if self.next.kind == "end":
            raise FormulaError("The formula is empty. Write one such as 'w*log(w) - w'.")
        tree = self.disjunction()
        if not self.take("end"):
            raise self.unexpected()
        return tree

    def disjunction(self) -> Node:
        return self.joined("or", "|", self.conjunction)

    def conjunction(self) -> Node:
        return self.joined("and", "&", self.negation)

    def joined(self, word: str, sign: str, operand: Callable[[], Node]) -> Node:
        parts, first = [operand()], self.next
        while token := self.take(word, sign):
            if token.kind == "|" and parts[0].op not in (*RELATIONS, "and", "or", "not", "call"):
                raise self.error(token, "Write abs(w) for |w|, and 'or' between conditions.")
            parts.append(operand())
        return parts[0] if len(parts) == 1 else self.node(word, first, *parts)

    def negation(self) -> Node:
        if token := self.take("not", "~"):
            return self.node("not", token, self.nested(self.negation))
        return self.comparison()

    def comparison(self) -> Node:
        left, links = self.sum(), []
        while token := self.take(*RELATIONS):
            right = self.sum()
            links.append(self.node(token.kind, token, left, right))
            left = right
        if len(links) > 1:
            return Node("and", *links, place=links[0].place)
        return links[0] if links else left

    def sum(self) -> Node:
        terms, first = [self.product()], self.next
        while token := self.take("+", "-"):
            term = self.product()
            terms.append(term if token.kind == "+" else self.node("negative", token, term))
        return terms[0] if len(terms) == 1 else self.node("+", first, *terms)

    def product(self) -> Node:
        factors, first = [self.signed()], self.next

        def so_far() -> Node:
            return factors[0] if len(factors) == 1 else self.node("*", first, *factors)

        while token := self.take("*", "/", "@"):
            factor = self.signed()
            if token.kind == "@":
                factors = [self.node("@", token, so_far(), factor)]
            else:
                factors.append(factor if token.kind == "*" else self.node("reciprocal", token, factor))
        return so_far()

    def signed(self) -> Node:
        token = self.take("+", "-", "√")
        if token is None:
            return self.power()
        operand = self.nested(self.signed)
        if token.kind == "√":
            return self.node("call", token, operand, value="sqrt")
        return operand if token.kind == "+" else self.node("negative", token, operand)

    def power(self) -> Node:
        base = self.atom()
        while token := self.take(".T"):
            base = self.node(".T", token, base)
        if token := self.take("raised"):
            return self.node("^", token, base, self.number(token))
        if token := self.take("^"):
            return self.node("^", token, base, self.nested(self.signed))
        return base

    def atom(self) -> Node:
        if token := self.take("number"):
            return self.number(token)
        if token := self.take("name"):
            if opening := self.take("("):
                return self.node("call", token, *self.bracketed(opening, token.text), value=token.text)
            return self.node("true" if token.text == "True" else "name", token, value=token.text)
        if token := self.take("("):
            items = self.bracketed(token)
            return items[0] if len(items) == 1 else self.node("pair", token, *items)
        if self.next.kind == "|":
            raise self.error(self.next, "Write abs(w) for |w|, and norm(w) for ||w||.")
        found = "The formula ends" if self.next.kind == "end" else f"Found {self.next.text!r}"
        raise self.error(self.next, f"{found} where a name, a number or '(' should come.")

    def bracketed(self, opening: Token, callee: str = "") -> list[Node]:
        items = [self.nested(self.disjunction)]
        while comma := self.take(","):
            if self.next.kind == ")":
                break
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

    def is_decimal_comma(self, before: Token, comma: Token) -> bool:
        return before.kind == self.next.kind == "number" and self.next.offset == comma.offset + 1

    def number(self, token: Token) -> Node:
        try:
            return self.node("number", token, value=decimal(token.text))
        except FormulaError as error:
            raise self.error(token, str(error)) from None

    def nested(self, rule: Callable[[], Node]) -> Node:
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

    def node(self, op: str, token: Token, *args: Node, value: Any = None) -> Node:
        return Node(op, *args, value=value, place=Place(self.text, token.offset))

    def error(self, token: Token, message: str) -> FormulaError:
        return Place(self.text, token.offset).error(message)

    def unexpected(self) -> FormulaError:
        """The error for a token that follows a complete expression."""
        before, token = self.tokens[self.position - 1], self.next
        if token.kind == ",":
            return self.error(token, _COMMA)
        if token.kind == ")":
            return self.error(token, "This bracket closes nothing. Remove it, or add '(' before it.")
        if token.text == "if":
            return self.error(token, "Write where(condition, a, b) for 'a if condition else b'.")
        if token.kind not in ("name", "number", "(", "√"):
            return self.error(token, f"Did not expect {token.text!r} here. Add brackets to show what it acts on.")
        left, right = before.text[:20], token.text[:20]
        call = f", or {left}({right}) for a function" if before.kind == "name" and token.kind != "(" else ""
        return self.error(token, f"An operator is missing. Write {left}*{right} for a product{call}.")
