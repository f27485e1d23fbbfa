"""Equations that are coupled only through sums that they share, such as a norm or a partition function.

With the sums taken as known, each equation is solved alone. Putting those solutions into the sums leaves one
equation for each sum.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import sympy as sp

from flowopt.symbolic.arrays import Total, axis_of, contractions_of, is_elementwise
from flowopt.symbolic.inverse.witness import NoClosedForm, Witness
from flowopt.symbolic.terms import affine, collect, combine, common_factor
from flowopt.symbolic.tidying.fractions import lowest_terms
from flowopt.symbolic.trees import find, size, switching_nodes

_MOST_SUMS = 3
_MOST_PRODUCTS = 64

Terms = dict[sp.Expr, sp.Expr]


def mask_shared_sums(
    lefts: Sequence[sp.Expr], unknowns: Sequence[sp.Symbol], witness: Witness
) -> tuple[sp.Tuple, dict[sp.Symbol, sp.Expr]]:
    """The left sides with a name for each innermost sum over several unknowns, and what the names mean.

    A name takes in the constants that always come with its sum: for a barrier it is 1 - sum(w**2).
    """
    sums = _innermost_sums(lefts, unknowns)
    if not 0 < len(sums) <= _MOST_SUMS:
        raise NoClosedForm
    masks = {node: witness.name(node) for node in sums}
    whole = sp.Tuple(*(combine(collect(left.xreplace(masks), *unknowns)) for left in lefts))
    meanings = {}
    for node, mask in masks.items():
        line = _with_its_constants(mask, whole, witness)
        meaning = line.xreplace({mask: node})
        name = witness.name(meaning, sign=1 if _is_base_of_root(line, whole) else None)
        whole, meanings[name] = whole.xreplace({line: name}), meaning
    return whole, meanings


def _innermost_sums(lefts: Sequence[sp.Expr], unknowns: Sequence[sp.Symbol]) -> list[sp.Expr]:
    if axis_of(unknowns[0]) is None:
        wanted, sides = set(unknowns), set(lefts)
        sums = find(sp.Tuple(*lefts), lambda n: n.is_Add and n not in sides and len(n.free_symbols & wanted) > 1)
        innermost: list[sp.Expr] = []
        for node in sums:
            if len(innermost) <= _MOST_SUMS and not node.has_xfree(set(innermost)):
                innermost.append(node)
        return innermost
    totals = contractions_of(sp.Tuple(*lefts), *unknowns)
    if not all(is_elementwise(total.operand, *unknowns) for total in totals):
        raise NoClosedForm
    return totals


def _with_its_constants(mask: sp.Symbol, whole: sp.Tuple, witness: Witness) -> sp.Expr:
    for node in find(whole, lambda node: node.is_Add and axis_of(node) is None and node.has(mask)):
        line = affine(node, mask)
        if line and all(map(witness.is_constant, line)) and not whole.xreplace({node: sp.Dummy()}).has(mask):
            return node
    return mask


def _is_base_of_root(node: sp.Expr, whole: sp.Tuple) -> bool:
    """Whether the equations are real only where the node is non-negative."""
    roots = find(whole, lambda n: n.func is sp.log or (n.is_Pow and not n.exp.is_Integer))
    return any(root.args[0] == node for root in roots)


def equation_of_a_sum(
    difference: sp.Expr, sums: Sequence[sp.Symbol], witness: Witness
) -> tuple[sp.Expr, sp.Expr, Terms]:
    """`difference = 0` as (left, right, meanings), with a short name for each coefficient."""
    terms, meanings = {}, {}
    for part, coefficient in _separated(difference, sums, witness).items():
        if switching_nodes(part, *sums) or axis_of(part) is not None:
            raise NoClosedForm
        factor, rest = common_factor(coefficient)
        totals, others = sp.sift(sp.Mul.make_args(factor), lambda f: f.has(Total), binary=True)
        rest, factor = sp.Mul(rest, *totals), sp.Mul(*others)
        content, rest = rest.as_content_primitive()
        if witness.sign(rest) == -1:
            content, rest = -content, -rest
        if size(rest) > 1 and not witness.is_constant(rest):
            meanings[name := witness.name(rest)] = rest
            rest = name
        terms[part] = content * factor * rest
    constant = terms.pop(sp.S.One, sp.S.Zero)
    if constant == 0 and len(terms) == 2:
        (first, a), (second, b) = terms.items()
        if not witness.is_constant(a):
            first, a, second, b = second, b, first, a
        return witness.tidy(first / second), lowest_terms(-b / a), meanings
    return sp.Add(*(part * coefficient for part, coefficient in terms.items())), -constant, meanings


def _separated(node: sp.Expr, sums: Sequence[sp.Symbol], witness: Witness) -> Terms:
    """The node as a linear combination of functions of the sums: {function: coefficient}."""
    if not node.has(*sums):
        return {sp.S.One: node}
    if isinstance(node, Total):
        inside = _separated(node.operand, sums, witness)
        return {part: _total(coefficient, node) for part, coefficient in inside.items()}
    if node.is_Add:
        pairs = [pair for term in node.args for pair in _separated(term, sums, witness).items()]
    elif node.is_Mul or (node.is_Pow and node.exp.is_Integer and 1 < node.exp <= 4):
        factors = node.args if node.is_Mul else [node.base] * int(node.exp)
        choices = itertools.product(*(_separated(factor, sums, witness).items() for factor in factors))
        pairs = []
        for choice in choices:
            parts, coefficients = zip(*choice, strict=True)
            pairs.append((witness.tidy(sp.Mul(*parts)), sp.Mul(*coefficients)))
            if len(pairs) > _MOST_PRODUCTS:
                raise NoClosedForm
    elif isinstance(node, sp.exp):
        inside = _separated(node.exp, sums, witness)
        constant = inside.pop(sp.S.One, sp.S.Zero)
        return {sp.exp(sp.Add(*(part * c for part, c in inside.items()))): sp.exp(constant)}
    else:
        return {node: sp.S.One}
    gathered = sp.sift(pairs, lambda pair: pair[0])
    totals = {part: sp.Add(*(pair[1] for pair in group)) for part, group in gathered.items()}
    return {part: coefficient for part, coefficient in totals.items() if coefficient != 0}


def _total(operand: sp.Expr, like: Total) -> sp.Expr:
    factor, rest = common_factor(operand)
    return like.with_operand(factor * rest)
