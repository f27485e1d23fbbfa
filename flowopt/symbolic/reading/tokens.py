"""Split the text of a formula into numbers, names and signs, each in its plain spelling."""

from __future__ import annotations

import re
from typing import NamedTuple

from flowopt.errors import FormulaError
from flowopt.symbolic.reading.syntax import MAX_LENGTH, USE_VECTORS, Place, plain_name


class Token(NamedTuple):
    kind: str  # "number", "name", "end", or the sign itself
    text: str
    offset: int


_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻"
_LOWERED = str.maketrans(_RAISED, "0123456789+-")
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_TOKEN = re.compile(
    rf"""(?P<space>[\s\u200b\ufeff]+)
    |(?P<number>(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+−]?[0-9]+)?)
    |(?P<raised>[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+)
    |(?P<transpose>\.T\b|ᵀ)
    |(?:(?:numpy|np|jnp|math|sympy|sp|scipy|special|linalg|torch)\.(?!T\b))*
        (?P<name>[^\W\d{_RAISED}ᵀ][^\W{_RAISED}ᵀ]*)
    |(?P<sign>\*\*|[<>=!]=|.)""",
    re.VERBOSE | re.DOTALL,
)
_SIGNS = {sign: sign for sign in [*"+-*/^@(),<>&|~√", "<=", ">=", "==", "!="]} | {
    **dict.fromkeys("−–", "-"),
    **dict.fromkeys("·⋅×∗∙", "*"),
    **dict.fromkeys("÷∕", "/"),
    "**": "^",
    "≤": "<=",
    "≥": ">=",
    "≠": "!=",
}
_WORDS = ("and", "or", "not")
_ADVICE = {
    "\\": "LaTeX is not read. Write log(w) for \\log w, a/b for \\frac{a}{b} and beta for \\beta.",
    "$": "LaTeX is not read. Write the formula as in w*log(w) - w.",
    "[": "Use round brackets to group. For coordinates, write w1, w2, or the vector form: sum(w^2).",
    "{": "Use round brackets, as in w^(p - 1).",
    ".": "A name has no attributes other than .T. Write functions as in sum(w) or dot(u, v).",
    "=": "Give only the right-hand side of a formula. To compare, write ==.",
    "'": "Write A.T for a transpose.",
    "!": "Write gamma(n + 1) for a factorial.",
    "‖": "Write norm(w) or norm(w, p).",
    "∑": "Write sum(...).",
}


def tokenize(text: str) -> list[Token]:
    """The tokens of a formula, closed by one of kind "end"."""
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"The formula is longer than {MAX_LENGTH:,} characters. {USE_VECTORS}")
    tokens = []
    for match in _TOKEN.finditer(text):
        kind, offset = str(match.lastgroup), match.start()
        found = match[kind]
        if kind == "number":
            tokens.append(Token("number", found.replace("−", "-"), offset))
        elif kind == "raised":
            tokens.append(Token("raised", found.translate(_LOWERED), offset))
        elif kind == "transpose":
            tokens.append(Token(".T", found, offset))
        elif kind == "name" and (name := plain_name(found)).isidentifier():
            tokens.append(Token(name if name in _WORDS else "name", name, offset))
        elif found in _SIGNS:
            tokens.append(Token(_SIGNS[found], found, offset))
        elif kind != "space":
            advice = _ADVICE.get(found, "Use names, numbers, round brackets and + - * / ^ @.")
            raise Place(text, offset).error(f"Cannot read {found[:20]!r}. {advice}")
    return [*tokens, Token("end", "", len(text.rstrip()))]
