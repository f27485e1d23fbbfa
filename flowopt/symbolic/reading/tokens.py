"""Split the text of a formula into numbers, names and signs, each in its plain spelling."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from flowopt.errors import FormulaError
from flowopt.symbolic.reading.syntax import MAX_LENGTH, USE_VECTORS, Span, plain_name


class Token(NamedTuple):
    kind: str  # "number", "name", "dotted" (a name in a library), "raised", "index", "end", or the sign itself
    text: str
    offset: int


# All that Unicode calls a superscript in the Latin and Greek blocks, but for the sign of a transpose.
_RAISED = "".join(
    character
    for character in map(chr, [*range(0xAA, 0x2E5), *range(0x1D2C, 0x1DC0), *range(0x2070, 0x2080), 0x2C7D])
    if unicodedata.decomposition(character).startswith("<super>") and character != "ᵀ"
)
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_TOKEN = re.compile(
    rf"""(?P<space>[\s\u200b\ufeff]+)
    |(?P<number>(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+−]?[0-9]+)?)
    |(?P<raised>[{_RAISED}]+)
    |(?P<index>\[[^\[\]]{{0,200}}\])
    |(?P<transpose>\.T\b|ᵀ)
    |(?P<library>(?:(?:numpy|np|jnp|math|sympy|sp|scipy|special|linalg|torch)\.(?!T\b))*)
        (?P<name>[^\W\d{_RAISED}ᵀ][^\W{_RAISED}ᵀ]*)
    |(?P<sign>\*\*|//|[<>=!]=|.)""",
    re.VERBOSE | re.DOTALL,
)
_SIGNS = {sign: sign for sign in [*"+-*/%^@(),<>&|~√=", "//", "<=", ">=", "==", "!="]} | {
    **dict.fromkeys("−–", "-"),
    **dict.fromkeys("·⋅×∗∙", "*"),
    **dict.fromkeys("÷∕", "/"),
    "**": "^",
    "≤": "<=",
    "≥": ">=",
    "≠": "!=",
}
_WORDS = ("and", "or", "not")
SQUARE_BRACKETS = "Group with round brackets, and give arrays in params=. Square ones select, as in w[0] or w[1:]."
_ADVICE = {
    "\\": "LaTeX is not read. Write log(w) for \\log w, a/b for \\frac{a}{b} and beta for \\beta.",
    "$": "LaTeX is not read. Write the formula as in w*log(w) - w.",
    "[": SQUARE_BRACKETS,
    "{": "Use round brackets, as in w^(p - 1).",
    ".": "A name has no attributes other than .T. Write functions as in sum(w) or dot(u, v).",
    ":": "Give only the body of a function, as in w^2/2.",
    "'": "Write A.T for a transpose.",
    "!": "Write gamma(n + 1) for a factorial.",
    "‖": "Write norm(w) or norm(w, p).",
    "∑": "Write sum(...).",
}


def tokenize(text: str, start: int = 0, end: int = MAX_LENGTH) -> list[Token]:
    """The tokens of a formula in a part of the text, closed by one of kind "end"."""
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"The formula is longer than {MAX_LENGTH:,} characters. {USE_VECTORS}")
    tokens = []
    for match in _TOKEN.finditer(text, start, end):
        kind, offset = str(match.lastgroup), match.start()
        found = match[kind]
        if kind == "number":
            tokens.append(Token("number", found.replace("−", "-"), offset))
        elif kind == "raised":
            tokens += _exponent(found, Span(text, offset))
        elif kind in ("transpose", "index"):
            tokens.append(Token(".T" if kind == "transpose" else kind, found, offset))
        elif kind == "name" and (name := plain_name(found)).isidentifier():
            tokens.append(Token(name if name in _WORDS else "dotted" if match["library"] else "name", name, offset))
        elif found in _SIGNS:
            tokens.append(Token(_SIGNS[found], found, offset))
        elif kind != "space":
            advice = _ADVICE.get(found, "Use names, numbers, round brackets and + - * / ^ @.")
            raise Span(text, offset).error(f"Cannot read {found[:20]!r}. {advice}")
    return [*tokens, Token("end", "", len(text[:end].rstrip()))]


def _exponent(raised: str, place: Span) -> Iterator[Token]:
    """Superscripts as an exponent in brackets. There is no raised *, so a number multiplies what follows it."""
    lowered = unicodedata.normalize("NFKC", raised.replace("ᵅ", "α"))
    if re.search(r"[^\W\d]\w", lowered):
        raise place.error("These superscripts can be read in several ways. Use ^, as in e^(a*x), x^alpha or e^(x^2).")
    yield Token("raised", raised, place.offset)
    for token in tokenize("(" + re.sub(r"(?<=\w)(?=[^\d+−)])", "*", lowered) + ")")[:-1]:
        yield token._replace(offset=place.offset)
