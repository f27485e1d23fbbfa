"""How models show themselves, as text and in a notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import sympy as sp

from flowopt.model.points import Coordinates
from flowopt.symbolic.display import ArrayPrinter
from flowopt.symbolic.domains.domain import Domain

_MOST_NODES = 1000
_MOST_VARIABLES = 12


def summary(expression: Any, coordinates: Coordinates, params: Mapping[str, Any], remark: str = "") -> str:
    """One line with a formula, the order of its variables, and its parameters."""
    formula = "a long formula" if _is_long(expression) else str(expression).replace("**", "^")
    settings = "".join(f"; {name} = {short(value)}" for name, value in params.items())
    return f"{formula}; variables: {coordinates}{f' ({remark})' * bool(remark)}{settings}"


def equation(name: str, variables: Sequence[sp.Basic], expression: Any, element: str = "") -> str:
    """One line of LaTeX for `typeset`. An expression of None is one that has no closed form."""
    names = [sp.latex(variable) for variable in variables]
    if len(names) > _MOST_VARIABLES:
        names[3:-1] = [r"\dots"]
    left = f"{name}({', '.join(names)}){element}"
    if expression is None or _is_long(expression):
        return left + rf"&\text{{ is {'computed numerically' if expression is None else 'too long to show'}}}"
    is_single = isinstance(expression, sp.MatrixBase) and expression.shape == (1, 1)
    return f"{left} &= {_latex(expression[0] if is_single else expression)}"


def typeset_parameters(params: Mapping[str, Any]) -> list[str]:
    return [rf"{sp.latex(sp.Symbol(name))} &= \text{{{short(value)}}}" for name, value in params.items()]


def typeset_settings(domain: Domain, params: Mapping[str, Any]) -> list[str]:
    lines = typeset_parameters(params)
    if 0 < len(domain.conditions) <= _MOST_VARIABLES:
        lines.append(rf"\text{{domain}} &: {_latex(domain.as_sympy())}")
    return lines


def typeset_variables(coordinates: Coordinates, remark: str) -> list[str]:
    """Their shapes, where the formulas do not show them."""
    lines = []
    for name, _, shape in coordinates.blocks:
        size = r" \times ".join(map(str, shape))
        lines.append(rf"{sp.latex(sp.Symbol(name))} &\in \mathbb{{R}}" + f"^{{{size}}}" * bool(shape))
    return [rf"\text{{variables}} &: \text{{{remark}}}"] if remark else lines


def typeset(lines: Sequence[str]) -> str:
    return r"$\displaystyle\begin{aligned}" + r" \\ ".join(lines) + r"\end{aligned}$"


def _latex(expression: Any) -> str:
    return str(ArrayPrinter().doprint(expression))


def short(value: Any) -> str:
    return f"{value:.15g}" if np.ndim(value) == 0 else f"an array of shape {np.shape(value)}"


def _is_long(expression: Any) -> bool:
    return any(True for _ in islice(sp.preorder_traversal(expression), _MOST_NODES, None))
