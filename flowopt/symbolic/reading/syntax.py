"""The syntax tree that both text and SymPy input become, and the limits on its size."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from flowopt.errors import FormulaError

MAX_LENGTH = 200_000  # characters of text
MAX_SIZE = 100_000  # names, numbers and operations
MAX_NESTING = 60  # operations inside one another
MAX_VARIABLES = 2_000

_EXCERPT = 35
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho "
    "sigma sigma tau upsilon phi chi psi omega"
)
_GREEK = {
    ord(first) + offset: spell(name)
    for offset, name in enumerate(_GREEK_NAMES.split())
    for first, spell in (("α", str.lower), ("Α", str.capitalize))
}


@dataclass(frozen=True)
class Span:
    """A position in the text of a formula."""

    text: str
    offset: int

    def error(self, message: str) -> FormulaError:
        before = self.text[: self.offset].rpartition("\n")[2]
        after = self.text[self.offset :].partition("\n")[0]
        if len(before) > _EXCERPT:
            before = "..." + before[-_EXCERPT:]
        if len(after) > _EXCERPT:
            after = after[:_EXCERPT] + "..."
        line = "".join(character if character.isprintable() else " " for character in before + after)
        return FormulaError(f"{message}\n    {line}\n    {' ' * len(before)}^")


class Tree:
    """An operation on other nodes. A `name`, `number` or `call` keeps its spelling or number in `value`."""

    __slots__ = ("args", "depth", "op", "place", "size", "value")

    def __init__(self, op: str, *args: Tree, value: Any = None, place: Span | None = None) -> None:
        self.op, self.args, self.value, self.place = op, args, value, place
        self.depth: int = 1 + max((arg.depth for arg in args), default=0)
        self.size: int = 1 + sum(arg.size for arg in args)
        if self.depth > MAX_NESTING:
            raise self.error(TOO_DEEP)
        if self.size > MAX_SIZE:
            raise self.error(TOO_LARGE)

    def error(self, message: str) -> FormulaError:
        return self.place.error(message) if self.place else FormulaError(message)

    def walk(self) -> Iterator[Tree]:
        """This node and all inside it, in reading order."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.args))

    def names(self) -> set[str]:
        return {node.value for node in self.walk() if node.op == "name"}


USE_VECTORS = "Use the vector form, as in sum(w^2), with arrays in params=."
TOO_DEEP = f"The formula is nested more than {MAX_NESTING} levels deep. Write it flatter."
TOO_LARGE = f"The formula has more than {MAX_SIZE:,} names, numbers and operations. {USE_VECTORS}"


def plain_name(name: object) -> str:
    """The one spelling of a name or a Symbol: β is beta, and x₁ is x1."""
    return unicodedata.normalize("NFKC", str(getattr(name, "name", name))).translate(_GREEK)


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key that puts x2 before x10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part.lstrip("0")), part.lstrip("0")) if k % 2 else part for k, part in enumerate(parts)], name
