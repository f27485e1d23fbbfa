"""Split the text of a rule into statements, each a name and the syntax tree of its formula."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from flowopt.errors import FormulaError
from flowopt.symbolic.reading.parser import parse
from flowopt.symbolic.reading.syntax import MAX_LENGTH, Span, Tree, plain_name

MAX_LINES = 200

_PRIMES = "'′’"
_HEAD = re.compile(rf"[\s\ufeff]*(?P<name>[^\W\d]\w*)\s*(?P<primes>[{_PRIMES}″]*)\s*(?P<sign>[-+*/−]?=(?!=)|←|:=)")
# A statement goes on past a line break after one of these, and inside brackets.
_CONTINUED = "+-−*/^@,="
_FIRST_ORDER = "Only first derivatives can be given. Write {0}' = v; v' = ..., with state={{'v': 0}}."
# For a line that does not begin with a name and its sign.
_HINTS = {
    r"(if|else|elif)\b": "For a condition, write name = where(condition, a, b).",
    rf"\w+\s*([{_PRIMES}]{{2}}|″)": _FIRST_ORDER.format("w"),
    r"\w+\s*,": "Set one name in each line.",
    r"\w+\s*\[": "A line sets a whole vector. To change a part of it, multiply by a mask from params=.",
    r"\w+[\u0300-\u036f]": "Spell an accent out, as in m_hat.",
}


class Statement(NamedTuple):
    name: str
    is_rate: bool
    tree: Tree
    place: Span
    # As typed, without its comment.
    text: str


def statements(text: str, *, is_flow: bool = False) -> list[Statement]:
    example = repr("w' = -grad(w)" if is_flow else "theta = theta - step*grad(w)")
    if not isinstance(text, str):
        raise FormulaError(f"A rule is text, such as {example}, not {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"The rule is longer than {MAX_LENGTH:,} characters. Give arrays in params=.")
    text = re.sub(r"#[^\n]*", lambda comment: " " * len(comment[0]), text.replace("\r\n", "\n").replace("\r", "\n"))
    spans = [(start, end) for start, end in _spans(text) if text[start:end].strip(" \t\n\ufeff\xa0")]
    if len(spans) > MAX_LINES:
        raise FormulaError(f"The rule has {len(spans):,} lines, and the limit is {MAX_LINES}. Join or drop some.")
    if not spans:
        raise FormulaError(f"The rule is empty. Write one such as {example}.")
    return [_statement(text, *span, example) for span in spans]


def _spans(text: str) -> Iterator[tuple[int, int]]:
    start, depth, last = 0, 0, ";"
    for offset, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        ends_line = character == "\n" and ((depth <= 0 and last not in _CONTINUED) or _begins_statement(text, offset))
        if character == ";" or ends_line:
            yield start, offset
            start, depth = offset + 1, 0
        last = last if character.isspace() else character
    yield start, len(text)


def _begins_statement(text: str, offset: int) -> bool:
    """So that an open bracket is blamed on its own line."""
    return _HEAD.match(text, offset, offset + 200) is not None


def _statement(text: str, start: int, end: int, example: str) -> Statement:
    if not (head := _HEAD.match(text, start, end)):
        first = Span(text, end - len(text[start:end].lstrip()))
        hint = next((hint for pattern, hint in _HINTS.items() if re.match(pattern, text[first.offset : end][:200])), "")
        raise first.error(f"Each line of a rule is 'name = formula', as in {example}. {hint}".strip())
    name, place = plain_name(head["name"]), Span(text, head.start("name"))
    if head["primes"] not in ("", *_PRIMES):
        raise place.error(_FIRST_ORDER.format(name))
    if prime := re.compile(f"[{_PRIMES}]").search(text, head.end(), end):
        raise Span(text, prime.start()).error("A derivative cannot be read. Give its formula a name, and use that.")
    if not text[head.end() : end].strip():
        raise place.error(f"The formula for {name} is missing.")
    tree = parse(text, head.end(), end)
    if (sign := head["sign"][0]) in "+-−*/":
        tree = tree if sign in "+*" else Tree("reciprocal" if sign == "/" else "negative", tree, place=place)
        tree = Tree("*" if sign in "*/" else "+", Tree("name", value=name, place=place), tree, place=place)
    return Statement(name, bool(head["primes"]), tree, place, " ".join(text[head.start("name") : end].split()))
