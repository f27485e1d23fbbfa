"""Give each call and each undeclared constant of a syntax tree its meaning."""

from __future__ import annotations

import difflib
import inspect
import math
from collections.abc import Collection
from functools import cache

import numpy as np
import sympy as sp

from flowopt.symbolic.constants import rounded
from flowopt.symbolic.reading.elementwise import ALIASES, COMPLEX_PARTS, FUNCTIONS
from flowopt.symbolic.reading.shapes import OF_SQUARE, STAIRS
from flowopt.symbolic.reading.syntax import Tree

_CONSTANTS = {"pi": sp.pi, "E": sp.E}
_NOT_FINITE = ("inf", "oo", "nan")
_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
# Calls that are not elementwise functions of numbers, with their fewest and most arguments.
_FORMS: dict[str, tuple[int, float]] = {
    **dict.fromkeys(["sum", "mean", "logsumexp", "prod", "len", "not", "diag", *OF_SQUARE], (1, 1)),
    **dict.fromkeys(["dot", "outer", *_RELATIONS], (2, 2)),
    **dict.fromkeys(["piecewise", "and", "or"], (1, math.inf)),
    "norm": (1, 2),
    "where": (3, 3),
}
_SPELLINGS = [name for name in (*FUNCTIONS, *_FORMS, *ALIASES) if name not in COMPLEX_PARTS]
_NO_LARGEST = "The largest element of a vector is not supported. Use logsumexp(v) or norm(v, p) with a finite p."
_IN_RULES = {
    **dict.fromkeys(["gradient", "nabla", "df"], "The gradient is grad(w)."),
    **dict.fromkeys(["project", "proj", "prox"], "Setting w or theta projects on the problem's constraint."),
    **dict.fromkeys(["randn", "normal", "randn_like"], "A normal vector is noise()."),
    **dict.fromkeys(["zeros", "zeros_like", "ones", "ones_like"], "A number stands for a vector of it."),
}


def resolve(tree: Tree, declared: Collection[str], maps: Collection[str] = ()) -> Tree:
    """The tree with calls under their plain names, and with undeclared pi, E and e as numbers. A rule has `maps`."""
    # gamma(x - 1) beside a parameter gamma that is used nowhere else is probably a product.
    ambiguous = {"gamma", "Gamma"}.intersection(declared) - tree.names()

    def visit(node: Tree) -> Tree:
        if node.op == "name":
            return node if node.value in declared else _undeclared(node)
        if node.op == "^" and _is_exponential(node, declared):
            return Tree("call", visit(node.args[1]), value="exp", place=node.place)
        if node.op == "call" and node.value in maps:
            return Tree("map", *map(visit, node.args), value=node.value, place=node.place)
        if node.op == "call" and maps and not is_function(node.value):
            raise node.error(
                f"{node.value!r} is not a function. A rule has {', '.join(sorted(maps))}, and those of formulas."
                + (f" {_IN_RULES[node.value]}" if node.value in _IN_RULES else _guess(node.value, ""))
            )
        if node.op == "call":
            axes, args = sp.sift(node.args, lambda arg: arg.op == "axis", binary=True)
            name = _function_name(Tree("call", *args, value=node.value, place=node.place), ambiguous)
            return _call(node, name, [*map(visit, args)], axes[-1].value if axes else None)
        return Tree(node.op, *map(visit, node.args), value=node.value, place=node.place) if node.args else node

    return visit(tree)


def is_function(spelling: str) -> bool:
    return spelling.lower() in _SPELLINGS


def library_constant(name: Tree) -> Tree:
    """The meaning of a name such as np.e, whatever else is declared."""
    constants = {**_CONSTANTS, "e": sp.E, "tau": 2 * sp.pi, "euler_gamma": rounded(sp.EulerGamma)}
    if name.value in constants:
        return Tree("number", value=constants[name.value], place=name.place)
    if name.value in _NOT_FINITE:
        return name
    remedy = f"Write {name.value}(...)." if is_function(name.value) else "Write its value, or give it in params=."
    raise name.error(f"{name.value!r} is not a library's constant that flowopt knows. {remedy}")


def _undeclared(node: Tree) -> Tree:
    # A SymPy symbol has no place, and is never a constant.
    if node.place is None:
        return node
    if node.value in _CONSTANTS:
        return Tree("number", value=_CONSTANTS[node.value], place=node.place)
    if node.value == "e":
        raise node.error("'e' is ambiguous. Write E or exp(1) for the constant, or name it in variables= or params=.")
    if node.value in _NOT_FINITE:
        raise node.error(
            "A formula holds only finite numbers. To narrow the domain, use domain=. "
            f"If {node.value!r} is a name, put it in variables= or params=."
        )
    return node


def _is_exponential(power: Tree, declared: Collection[str]) -> bool:
    base, exponent = power.args
    if (base.op, base.value) != ("name", "e") or base.place is None or "e" in declared:
        return False
    return any(name in declared or name not in _CONSTANTS for name in exponent.names())


def _function_name(call: Tree, ambiguous: Collection[str]) -> str:
    spelling = call.value
    name = ALIASES.get(spelling.lower(), spelling.lower())
    if not is_function(name) and (call.place or name not in COMPLEX_PARTS):
        product = f" If it is a factor, write {spelling}*(...)." if call.place else ""
        product = " Only a rule has floor, mod, // and %." if name in STAIRS else product
        raise call.error(f"{spelling!r} is not a function that flowopt knows.{_guess(spelling)}{product}")
    if call.place and spelling in ambiguous:
        raise call.error(
            f"{spelling!r} is both a function and one of your names. Write {spelling}*(...) for a product, "
            f"or {spelling[0].swapcase() + spelling[1:]}(...) for the function."
        )
    fewest, most = _FORMS.get(name) or _argument_counts(name)
    if len(call.args) == 1 and name in ("max", "min"):
        raise call.error(f"{spelling} takes two or more arguments. {_NO_LARGEST}")
    if name == "norm" and call.args[-1].value in _NOT_FINITE:
        raise call.error(_NO_LARGEST)
    if not fewest <= len(call.args) <= most:
        wanted = f"{fewest} argument{'s' * (fewest > 1)}" if fewest == most else f"{fewest} or {most} arguments"
        is_split = any(arg.op == "number" for arg in call.args[:-1])
        remedy = "Write decimals with a point: 0.5." if is_split else "Check its commas and brackets."
        remedy = "Give one array, and any axis as axis=0." if name in ("sum", "mean", "logsumexp", "prod") else remedy
        raise call.error(f"{spelling} takes {wanted}, not {len(call.args)}. {remedy}")
    return name


def _guess(spelling: str, otherwise: str = ", or use Objective.from_functions") -> str:
    """Advice on an unknown function. One that other libraries have is no slip for a function with a similar name."""
    from scipy import special

    if len(spelling) > 2 and any(spelling in dir(library) for library in (np, np.linalg, sp, special)):
        return f" Write it out in elementary functions{otherwise}."
    close = difflib.get_close_matches(spelling.lower()[:30], _SPELLINGS, n=1, cutoff=0.8)
    if len(spelling) > 3 and is_function(spelling[1:]):
        close = [f"{spelling[0]}*{spelling[1:]}(...)"]
    return f" Did you mean {close[0]}?" if close else ""


@cache
def _argument_counts(name: str) -> tuple[int, float]:
    _, *parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    named = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_POSITIONAL]
    required = sum(parameter.default is parameter.empty for parameter in named)
    return required, len(named) if named == parameters else math.inf


def _call(call: Tree, name: str, args: list[Tree], axis: int | None) -> Tree:
    """A call in the few operations that the later passes know."""

    def node(op: str, *operands: Tree, value: object = None) -> Tree:
        return Tree(op, *operands, value=value, place=call.place)

    def function(name: str, *operands: Tree) -> Tree:
        return node("call", *operands, value=name)

    match name:
        case "dot":
            return node("@", *args)
        case "mean":
            return node("*", node("sum", *args, value=axis), node("reciprocal", node("len", *args, value=axis)))
        case "sum" | "prod" | "logsumexp" | "len":
            return node(name, *args, value=0 if name == "len" else axis)
        case "norm":
            order = args[1] if len(args) > 1 else node("number", value=sp.Integer(2))
            total = node("norm" if args[1:] else "sum", node("^", function("abs", args[0]), order), value=axis)
            return node("^", total, node("reciprocal", order))
        case "where":
            return node("piecewise", args[1], args[0], args[2], node("true"))
        case "piecewise":
            for branch in args:
                if branch.op != "pair" or len(branch.args) != 2:
                    raise branch.error("Write each branch as a pair, as in Piecewise((a, w < 1), (b, True)).")
            return node("piecewise", *(part for branch in args for part in branch.args))
    return function(name, *args) if name in FUNCTIONS else node(_RELATIONS.get(name, name), *args)
