"""Ways to take an expression apart by how it depends on an unknown."""

from __future__ import annotations

import sympy as sp


def split(expression: sp.Expr, x: sp.Expr, kind: type[sp.Add | sp.Mul]) -> tuple[sp.Expr, sp.Expr]:
    """A sum or a product as (the part without x, the part with it)."""
    varying, constant = sp.sift(kind.make_args(expression), lambda part: part.has(x), binary=True)
    return kind(*constant), kind(*varying)


def collect(expression: sp.Expr, *unknowns: sp.Expr) -> dict[sp.Expr, sp.Expr]:
    """The expression as a linear combination: {a part with unknowns, or 1: its coefficient}."""
    found: dict[sp.Expr, list[sp.Expr]] = {}
    pending = [(sp.S.One, expression)]
    while pending:
        scale, part = pending.pop()
        for term in sp.Add.make_args(part):
            varying, constant = sp.sift(sp.Mul.make_args(term), lambda f: f.has(*unknowns), binary=True)
            if len(varying) == 1 and varying[0].is_Add:
                pending.append((sp.Mul(scale, *constant), varying[0]))
            else:
                found.setdefault(sp.Mul(*varying), []).append(sp.Mul(scale, *constant))
    sums = {part: sp.Add(*coefficients) for part, coefficients in found.items()}
    return {part: coefficient for part, coefficient in sums.items() if coefficient != 0}


def combine(terms: dict[sp.Expr, sp.Expr]) -> sp.Expr:
    return sp.Add(*(coefficient * part for part, coefficient in terms.items()))


def affine(expression: sp.Expr, x: sp.Expr) -> tuple[sp.Expr, sp.Expr] | None:
    """The (a, b) of a*x + b, if the expression is that with a non-zero a."""
    terms = collect(expression, x)
    return (terms[x], terms.get(sp.S.One, sp.S.Zero)) if terms.keys() - {sp.S.One} == {x} else None


def exponent_of(node: sp.Expr, x: sp.Symbol) -> sp.Expr | None:
    """The t of a node that is exp(t)."""
    base, exponent = node.as_base_exp()
    return exponent * sp.log(base) if exponent.has(x) and not base.has(x) else None
