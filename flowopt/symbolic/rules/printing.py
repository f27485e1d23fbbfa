"""Formulas in the problem's maps, written in the language of rules or typeset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy as sp
from sympy.printing.str import StrPrinter

from flowopt.symbolic.arrays import Axis, Map, Total, axis_of
from flowopt.symbolic.display import ArrayPrinter
from flowopt.symbolic.rules.maps import STEP, Dual, Grad, Noise, Primal, RuleMap, Solve, Solver, Value, W, spelling
from flowopt.symbolic.rules.normal import NormalForm
from flowopt.symbolic.rules.rule import Line


class _Text(StrPrinter):
    def _print(self, node: Any, **options: Any) -> str:
        if isinstance(node, RuleMap):
            return f"{spelling(node)}({', '.join(map(self._vector, node.args[isinstance(node, Solver | Noise) :]))})"
        if isinstance(node, sp.Abs | sp.Max | sp.Min):
            return f"{type(node).__name__.lower()}({self.stringify(node.args, ', ')})"
        if isinstance(node, sp.Piecewise) and node.args[-1].cond == sp.true:
            *branches, (last, _) = node.args
            opened = "".join(f"where({self._print(test)}, {self._print(piece)}, " for piece, test in branches)
            return opened + self._print(last) + ")" * len(branches)
        if isinstance(node, sp.Eq | sp.Ne):
            return f"({self._print(node.lhs)} {node.rel_op} {self._print(node.rhs)})"
        if isinstance(node, sp.Pow) and node.exp.is_Rational and node.exp.q == 2 and (x := _squared(node.base)):
            return self._print(sp.Symbol(f"norm({self._print(x)})") ** node.exp.p)
        if isinstance(node, Total) and node.operand.is_Mul and [*map(axis_of, node.operand.args)] == [node.args[1]] * 2:
            return f"dot({self.stringify(node.operand.args, ', ')})"
        if node is sp.E or node is sp.pi:  # A parameter may have either name.
            return "exp(1)" if node is sp.E else "np.pi"
        return "len(w)" if isinstance(node, Axis) else str(super()._print(node, **options))

    def _vector(self, node: sp.Expr) -> str:
        """A vector with equal entries is held as that number, which the reader would not take for a vector."""
        return self._print(node) + " + 0*w" * (axis_of(node) is None)


def _squared(total: sp.Expr) -> sp.Expr | None:
    """x, if this is the sum of the squares of a vector x."""
    is_square = isinstance(total, Total) and total.operand.is_Pow and total.operand.exp == 2
    return total.operand.base if is_square and axis_of(total.operand) else None


def as_text(formula: sp.Expr) -> str:
    return str(_Text({"order": "rev-lex"}).doprint(formula)).replace("**", "^")


def lengths_of(parameters: Sequence[sp.Symbol]) -> dict[Axis, sp.Symbol]:
    """For each axis of some arrays but the point's, a symbol that prints as its length."""
    found = {}
    for symbol in parameters:
        axes = getattr(symbol, "axes", ())
        for axis, vector in zip(axes, ("{}",) if len(axes) == 1 else ("{} @ 1", "{}.T @ 1"), strict=False):
            found[axis] = sp.Symbol(f"len({vector.format(symbol.name)})", positive=True)
    return {axis: length for axis, length in found.items() if axis != W.axis}


def series_as_text(rates: Sequence[sp.Expr], normal: NormalForm) -> str:
    """f0 + step*f1 + ..., with each coefficient as a paper would have it: 1 - beta, and not beta - 1."""
    text = ""
    for power, rate in enumerate(rates):
        groups: dict[tuple[sp.Expr, object], sp.Expr] = {}
        for product, coefficient in sorted(normal.terms(rate).items(), key=lambda term: sp.default_sort_key(term[0])):
            number, common = coefficient.as_coeff_Mul()
            key = (abs(number) * common, product if common == 1 else None)
            groups[key] = groups.get(key, 0) + sp.sign(number) * product
        for (coefficient, _), products in groups.items():
            sign, above, below = _fraction(sp.Mul(coefficient, products, evaluate=not products.is_Add))
            if power:
                above.insert(int(bool(above) and above[0].isdigit()), as_text(STEP**power))
            term = "*".join(above or ["1"]) + (
                "/" + (below[0] if len(below) == 1 else f"({'*'.join(below)})") if below else ""
            )
            text += (" - " if sign < 0 else " + ") + term
    return (text[3:] if text[1] == "+" else "-" + text[3:]) if text else "0"


def _fraction(term: sp.Expr) -> tuple[int, list[str], list[str]]:
    """The sign of a term, and its factors above and below the bar, with numbers first and maps last."""
    flat = [factor for part in sp.Mul.make_args(term) for factor in sp.Mul.make_args(part)]
    numbers, factors = sp.sift(flat, lambda factor: bool(factor.is_Rational), binary=True)
    number = sp.Mul(*numbers)
    parts: list[list[tuple[bool, str]]] = [[], []]
    for base, power in (factor.as_base_exp() for factor in factors):
        if (
            base.is_Add
            and power.is_Integer
            and (base.as_coeff_Add()[0] or -int(all(t.could_extract_minus_sign() for t in base.args))) < 0
        ):
            base, number = -base, number * (-1) ** power
        text = as_text(base ** (-power if power.is_negative else power))
        parts[bool(power.is_negative)].append((base.has(Map), f"({text})" if base.is_Add and abs(power) == 1 else text))
    above, below = (
        [str(n)] * (n != 1) + [text for _, text in sorted(part)]
        for n, part in zip((abs(number.p), number.q), parts, strict=True)
    )
    return int(sp.sign(number)), above, below


class _Latex(ArrayPrinter):
    def _print(self, node: Any, **options: Any) -> str:  # type: ignore[override]
        if not isinstance(node, RuleMap):
            return r"\eta" if getattr(node, "name", "") == STEP.name else super()._print(node, **options)
        x, *rest = map(self._print, node.args)
        if isinstance(node, Noise):
            text = "".join(rf"H\left({point}\right)^{{1/2}}" for point in rest) + rf"\xi_{{{node.args[0] + 1}}}"
        elif isinstance(node, Solver):
            text = rf"\operatorname{{{node.args[0]}}}\left({', '.join(rest)}\right)"
        else:
            order = f"^{{{len(rest) + 1}}}" * bool(rest)
            head = {
                Grad: rf"\nabla{order} F",
                Dual: rf"\nabla{order}\Psi",
                Primal: r"(\nabla\Psi)^{-1}",
                Value: "F",
                Solve: "H",
            }
            along = rf"\left[{', '.join(rest)}\right]" * bool(rest)
            text = rf"{head[type(node)]}\left({x}\right){'^{-1}' * isinstance(node, Solve)}{along}"
        return rf"\left({text}\right)^{{{options['exp']}}}" if options.get("exp") else text


def as_latex(line: Line, relation: str = r" &\leftarrow") -> str:
    printer = _Latex()
    relation = "' &=" if line.is_rate else relation
    formula = printer.doprint(line.formula)
    if line.formula.is_Add:
        terms = sorted(line.formula.as_ordered_terms(), key=_power_of_step)
        formula = printer._print_Add(sp.Add(*terms, evaluate=False), order="none")
    return f"{{{printer.doprint(line.target)}}}{relation} {formula}"


def _power_of_step(term: sp.Expr) -> int:
    powers = term.as_powers_dict().items()
    return sum(int(n) for base, n in powers if getattr(base, "name", "") == STEP.name and sp.S(n).is_Integer)
