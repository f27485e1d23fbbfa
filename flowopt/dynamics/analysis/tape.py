"""Long lists of sums of products, evaluated from tables.

Numba takes a millisecond for each operation of a kernel, and a modified equation has thousands. But nearly
all of them only add and multiply earlier results, so just the few factors that are formulas need compiling.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import sympy as sp

from flowopt.kernels.blocks import LANES, Layout, copy, fill
from flowopt.kernels.kernel import Kernel
from flowopt.kernels.pointers import Floats, Ints, at, call
from flowopt.kernels.routine import Routine, routine
from flowopt.symbolic.formula import Values
from flowopt.symbolic.functions import Stable
from flowopt.symbolic.rewrites.stabilize import stabilize


class Tape:
    """`routine(out, w)` for some expressions, in which defined symbols occur only to whole powers.

    The definitions are in the order of their use. `positive` holds symbols that are at least 0.
    """

    def __init__(
        self,
        variables: Sequence[sp.Symbol],
        outputs: Sequence[sp.Expr],
        definitions: Mapping[sp.Symbol, sp.Expr],
        positive: frozenset[sp.Symbol],
    ) -> None:
        # The slots hold the outputs, then the definitions, and then the formulas.
        self._slots = {symbol: len(outputs) + k for k, symbol in enumerate(definitions)}
        self._sums = len(outputs) + len(definitions)
        self._formulas: dict[sp.Expr, int] = {}
        code: list[int] = []
        weights = []
        for slot, total in [*zip(self._slots.values(), definitions.values(), strict=True), *enumerate(outputs)]:
            for weight, product in (term.as_coeff_Mul() for term in sp.Add.make_args(total)):
                factors = self._factors(product)
                code += [slot, len(factors), *factors]
                weights.append(float(weight))
        self._code, self._weights = np.array(code, np.int64), np.array(weights)
        formulas = [stabilize(f, positive) if f.has(sp.exp, Stable) else f for f in self._formulas]
        self._kernel = Kernel("factors", [variables], formulas or [sp.S.One])

    def _factors(self, product: sp.Expr) -> list[int]:
        """The slots to multiply by. A slot `k` to divide by is written `~k`."""
        slots, exponential = [], []
        for factor in sp.Mul.make_args(product):
            base, power = factor.as_base_exp()
            if base in self._slots:
                slots += [self._slots[base] if power > 0 else ~self._slots[base]] * abs(int(power))
            elif factor.has(sp.exp):
                exponential.append(factor)
            elif factor != 1:
                slots.append(self._formula(factor))
        # These stay together, since each may overflow where their product does not.
        return [*slots, self._formula(sp.Mul(*exponential))] if exponential else slots

    def _formula(self, formula: sp.Expr) -> int:
        return self._formulas.setdefault(formula, self._sums + len(self._formulas))

    def bind(self, values: Values, layout: Layout) -> Routine:
        return _play(
            formulas=self._kernel.bind(values, layout),
            code=self._code,
            weights=self._weights,
            slots=layout.rows(self._sums + len(self._formulas) + 1),
            product=layout.rows(),
            terms=len(self._weights),
            sums=self._sums,
            d=layout.d,
            stride=layout.stride,
        )


@routine
def _play(
    n: int,
    out: Floats,
    w: Floats,
    *,
    formulas: Routine,
    code: Ints,
    weights: Floats,
    slots: Floats,
    product: Floats,
    terms: int,
    sums: int,
    d: int,
    stride: int,
) -> None:
    fill(slots, 0.0, sums * stride)
    call(formulas, n, at(slots, sums * stride), w)
    end = 0
    for term in range(terms):
        target, start = code[end], end + 2
        end = start + code[end + 1]
        if stride == 1:
            value = weights[term]
            for k in range(start, end):
                value = value * slots[code[k]] if code[k] >= 0 else value / slots[~code[k]]
            slots[target] += value
            continue
        fill(product, weights[term], n)
        for k in range(start, end):
            slot = code[k]
            if slot >= 0:
                for lane in range(n):
                    product[lane] *= slots[slot * LANES + lane]
            else:
                for lane in range(n):
                    product[lane] /= slots[~slot * LANES + lane]
        for lane in range(n):
            slots[target * LANES + lane] += product[lane]
    copy(out, slots, d * stride)
